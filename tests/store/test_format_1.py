"""Folders that the first release wrote. Every later one must open them. Never remake them."""

import json
import pathlib
import shutil

import pytest
from helpers import flat

import plateau_jax as pj
from plateau_jax.training.sources import rebuild
from plateau_jax.training.spec import specify_training

STORED = pathlib.Path(__file__).parents[1] / "format_1"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "elsewhere"))


@pytest.mark.parametrize("name", ["train", "test", "diagnosis", "verdict", "pool"])
def test_each_kind_opens_and_is_drawn_again(stored, name):
    run = pj.load(name)
    assert run.result["format"] == 1 and len(run.to_frame()) and "format" not in run.to_frame()
    run.redraw()
    assert "<img" in (run.path / "report.html").read_text()


def test_a_kind_from_a_later_release_is_refused(stored):
    config = pathlib.Path("pool/config.json")
    config.write_text(config.read_text().replace('"report"', '"sweep"'))
    with pytest.raises(pj.UsageError, match="unknown kind, 'sweep'"):
        pj.load("pool")


def test_a_test_keeps_its_verdict_its_weights_and_where_it_began(stored):
    shutil.rmtree("train")
    test = pj.load("test")
    assert [(v.arm, v.outcome, v.p_value) for v in test.verdicts] == [
        ("repeats", "inconclusive", 1)
    ]
    start = test.result["branch_point"]
    assert (start["run"], start["seed"], start["update"]) == ("train", 1, 2)
    assert flat(test.params("repeats", 1)).sum() == pytest.approx(15.8576, abs=1e-4)


def test_a_run_is_extended_and_branched_from(stored):
    test = pj.branch_test("train:seed=1,update=2", "repeats", orders=1, out="again")
    old = pj.load("test")
    assert test.result["branch_point"]["checksum"] == old.result["branch_point"]["checksum"]
    assert test.to_frame().loss.tolist() == pytest.approx(old.to_frame().loss.tolist(), rel=1e-4)
    settings = pj.load("train").config["experiment"]
    changes = {p: v for p, v in settings.items() if "." in p} | {
        "batch_size": settings["batch_size"]
    }
    longer = pj.train(pj.preset("mqar", "small", changes), cap=4, out="train")
    assert longer.result["timing"]["resumed_from"] == [2]


@pytest.fixture
def unfinished(tmp_path, monkeypatch):
    """Two jobs that were stopped at update 3 of 6, and what that release went on to log."""
    monkeypatch.chdir(shutil.copytree(STORED / "unfinished", tmp_path / "elsewhere"))


def assert_ends_as_it_would_have(run, logged):
    assert run.result["timing"]["resumed_from"] == [3]
    expected = map(json.loads, pathlib.Path(logged).read_text().splitlines())
    found = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    for ours, theirs in zip(found, expected, strict=True):
        for name, value in theirs.items():
            if isinstance(value, float):
                theirs[name] = pytest.approx(value, rel=2e-4, abs=1e-6)
        assert {name: ours[name] for name in theirs} == theirs


def test_settings_added_since_leave_a_job_the_same_job(stored):
    for run in ("train", "unfinished/graded"):
        job = specify_training(rebuild(run)).job
        assert json.loads(json.dumps(job)) == pj.load(run).config["job"]


def test_an_unfinished_test_goes_on_in_its_default_folder(unfinished):
    arm = "muon+score_noise:size=2,fade=0+reuse_words"
    options = {"orders": 1, "cap": 6, "retention": 0, "settings": {"test.fresh_optimizer": True}}
    test = pj.branch_test("graded:seed=1,update=2", arm, **options)
    assert test.path.name.endswith("1401edfd74")
    assert_ends_as_it_would_have(test, "test_to_its_end.jsonl")


def test_a_job_with_a_users_code_is_not_spliced_onto_the_first_releases_rules(unfinished, capsys):
    folder, job = pathlib.Path("runs/echo-5789e060da"), {"seeds": [1], "cap": 6, "arms": "faster"}
    with pytest.raises(pj.UsageError, match=r"a rule of training has changed.*checkpoints stay"):
        pj.train("mine.py", out=folder, **job)
    assert pj.train("mine.py", **job).path != folder and "afresh" in capsys.readouterr().err
    assert pj.load(folder).checkpoint(seed=1, update=2).params()["embed"].shape == (8, 4)
