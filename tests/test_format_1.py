"""Folders that the first release wrote. Every later one must open them. Never remake them."""

import pathlib
import shutil

import pytest
from helpers import flat

import plateau_jax as pj

STORED = pathlib.Path(__file__).parent / "format_1"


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
