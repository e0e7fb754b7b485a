"""`launch.report`: jobs over parts of a test give the verdict of one job over all of it."""

import dataclasses
import json
import shutil

import jax
import pandas as pd
import pytest
from helpers import STUCK, launch, tiny

import plateau_jax as pj

ARMS = ["half_rate:half=match", "nudge"]
# The threshold is set below, in reach of this stuck model, so that there are takeoffs to rank.
SHORT = {
    "test.cap": 30,
    "test.retention": 10,
    "evaluation.every": 10,
    "evaluation.hold": 1,
    "tile_width": 1,
}


@dataclasses.dataclass(frozen=True)
class Halved(pj.Lever):
    name = "halved"

    def update(self, updates, seen, now):
        return jax.tree.map(lambda step: step / 2, updates), now.state


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    run = pj.train(tiny(**STUCK | SHORT), seeds=[1], cap=50, out=folder / "baseline")
    start = run.checkpoint(1, 50)
    with pytest.MonkeyPatch.context() as patch:
        level = run.to_frame().accuracy.iloc[-1] + 0.01
        patch.setattr("plateau_jax.verdict.metric.Metric.threshold", level)
        for name, arms, options in [
            ("whole", ARMS, {"orders": 4}),
            ("first", ARMS, {"orders": 2}),
            ("second", [ARMS[0], "nudge:size=1e-6"], {"orders": 2, "first_order": 3}),
            ("longer", ARMS, {"orders": 2, "cap": 40}),
            ("own", Halved(), {"orders": 2}),
        ]:
            pj.branch_test(start, arms, out=folder / name, **options)
    return folder


@pytest.fixture(autouse=True)
def among_the_jobs(jobs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(jobs, tmp_path / "jobs"))
    threshold = pj.load("whole").details.threshold
    monkeypatch.setattr("plateau_jax.verdict.metric.Metric.threshold", threshold)


def test_disjoint_orders_give_the_verdict_of_one_job():
    whole, pooled = pj.load("whole"), pj.load(pj.pool(["first", "second"]).path)
    assert any(branch.takeoff for branch in whole.branches)
    assert (pooled.verdicts, pooled.branches) == (whole.verdicts, whole.branches)
    assert pooled.verdicts != pj.load("first").verdicts
    for name in ("format", "copy_level", "threshold", "notes"):
        assert pooled.result[name] == whole.result[name]
    assert pooled.result["timing"]["branch_updates"] == whole.result["timing"]["branch_updates"]
    frames = pooled.to_frame().drop(columns=["run", "test"]), whole.to_frame()
    pd.testing.assert_frame_equal(*frames, rtol=1e-5)  # other programs round differently


def test_an_arms_note_is_kept_only_if_every_job_has_it(tmp_path):
    for name, others in [("first", ["In one."]), ("second", [])]:
        file = tmp_path / "jobs" / name / "result.json"
        result = json.loads(file.read_text())
        for label, arm in result["arms"].items():
            arm["notes"] = [f"{label} in both.", *others]
        file.write_text(json.dumps(result))
    notes = pj.pool(["first", "second"]).verdicts[1].notes
    assert "nudge in both." in notes and "In one." not in notes


def test_p_family_counts_the_arms_of_every_job_and_a_repeated_order_counts_once():
    pooled = pj.pool(["first", "whole", "own", "first/"])
    assert [v.p_value for v in pooled.verdicts[:2]] == [
        v.p_value for v in pj.load("whole").verdicts
    ]
    assert [v.p_family for v in pooled.verdicts] == [min(1, 3 * v.p_value) for v in pooled.verdicts]
    assert pooled.result["duplicates"] == [
        {"run": "whole", "arm": a, "orders": [1, 2]} for a in ARMS
    ]
    page = (pooled.path / "report.html").read_text()
    assert "Duplicate: whole" in page and "all 3 arms" in page


@pytest.mark.parametrize(
    ("file", "change", "reason"),
    [
        ("result", lambda r: r["branch_point"].update(checksum="0"), "the checkpoint is"),
        ("result", lambda r: r["doses"][ARMS[0]]["half_rate"].update(factor=9), "the dose of"),
        ("config", lambda c: c["job"].update(levers={ARMS[0]: "0"}), "the code of"),
    ],
)
def test_jobs_that_differ_in_what_they_ran_are_not_joined(file, change, reason):
    path = pj.load("second").path / f"{file}.json"
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    lines = pj.pool(["first", "second"]).result["inputs"]
    assert [line["test"] for line in lines] == [1, 2] and reason in lines[1]["remark"]


def test_the_command_tabulates_other_runs_apart_and_names_an_unfinished_one(monkeypatch, capsys):
    (pj.load("own").path / "result.json").unlink()
    names = ["baseline", "first", "longer", "own", "second"]
    launch(monkeypatch, "report", [*names, "--out=report"])
    said, report = " ".join(capsys.readouterr().out.split()), pj.load("report")
    assert [line["test"] for line in report.result["inputs"]] == [None, 1, 2, None, 1]
    assert "test.cap is 30 there and 40 here" in said and "own. It has not finished" in said
    alone = pj.load("whole").verdicts + pj.load("longer").verdicts
    assert [(v.cause, v.p_value, v.gain) for v in report.verdicts] == [
        (v.cause, v.p_value, v.gain) for v in alone
    ]
    assert "verdicts" not in report.result
    assert (report.path / "report.html").read_text().count("<img") == 3  # and one of intervals


def test_one_run_is_redrawn_in_place_and_a_damaged_one_is_left_out(monkeypatch):
    page, metrics = (pj.load("first").path / name for name in ("report.html", "metrics.jsonl"))
    before = page.read_text()
    page.unlink()
    launch(monkeypatch, "report", ["first"])
    assert page.read_text() == before
    metrics.write_text("\n".join(metrics.read_text().splitlines()[:-1]))
    pooled = pj.pool(["first", "second", "missing"])
    problems = [line.get("problem", "") for line in pooled.result["inputs"]]
    assert "lacks curves" in problems[1] and "does not exist" in problems[2]
    assert pooled.verdicts == pj.load("second").verdicts
