"""Folders that release 0.2.0 wrote. Every later one must open them. Never remake them."""

import json
import pathlib
import shutil

import pytest

import plateau_jax as pj

STORED = pathlib.Path(__file__).parents[1] / "release_0_2"
JOB = {"seeds": [1], "cap": 6}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "elsewhere"))


@pytest.mark.parametrize("name", ["train", "test", "loop", "verdict", "diagnosis", "pool"])
def test_each_kind_opens_whole_and_is_drawn_again(name):
    run = pj.load(name)
    lines = (run.path / "metrics.jsonl").read_text().splitlines()
    assert run.details and len(run.to_frame()) == len(lines)
    run.redraw()
    assert "<img" in (run.path / "report.html").read_text()


def test_a_stored_verdict_is_kept_and_can_be_judged_again():
    for name in ("loop", "verdict"):
        assert pj.load(name).verdicts[0].outcome == pj.judge(name).verdicts[0].outcome == "pass"
    assert pj.load("test").params("faster", 1)["embed"].shape == (8, 4)


def test_an_unfinished_job_with_a_users_code_resumes_in_its_default_folder():
    run = pj.train("mine.py", arms="faster", **JOB)
    assert run.result["timing"]["resumed_from"] == [3]
    expected = map(json.loads, pathlib.Path("mine_to_its_end.jsonl").read_text().splitlines())
    assert run.to_frame().loss.tolist() == pytest.approx([line["loss"] for line in expected], 2e-4)


def test_a_job_whose_lever_now_finds_other_weights_is_not_spliced_on():
    with pytest.raises(pj.UsageError, match="a rule of training has changed"):
        pj.train("mine.py", arms="weight_noise", out="noise", **JOB)


def test_code_that_cannot_be_checked_is_not_spliced_on():
    (folder,) = pathlib.Path("runs").iterdir()
    (folder / "experiment.py").write_text("# another file")
    with pytest.raises(pj.UsageError, match=r"is not the file.*checkpoints stay usable"):
        pj.train("mine.py", arms="faster", out=folder, **JOB)
