"""Verdicts and diagnoses on logs from other training loops."""

import json
import subprocess
import sys

import logged
import numpy as np
import pandas as pd
import pytest

import plateau_jax as pj
from plateau_jax.api.results import Run
from plateau_jax.verdict.conclude import conclude
from plateau_jax.verdict.curves import BranchId, Curve
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import ArmInfo, Setup
from plateau_jax.verdict.rules import Rules
from plateau_jax.verdict.source import Source

CLEAN = logged.curves()


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outcome(table, **options):
    (verdict,) = pj.judge(table, copy_level=0.1, **options).verdicts
    return verdict.outcome, verdict.p_value, verdict.reason


def test_the_command_gives_a_verdict_a_figure_and_its_reading_without_jax(tmp_path):
    logged.wandb(CLEAN, tmp_path)
    code = (
        "import runpy, sys; runpy.run_module('launch.judge', run_name='__main__', alter_sys=True);"
        "assert 'jax' not in sys.modules"
    )
    words = ["export.csv", "--retention_from=5e3", "--out=out"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "PASS" in done.stdout and "Weights & Biases" in done.stdout
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["threshold"] == pytest.approx(0.55, abs=0.005)
    assert [b["takeoff"] for b in result["branches"]] == [3000, 4000, 3500, 1000, 2000, 1500]
    assert result["verdicts"][0]["p_value"] == pytest.approx(0.05) and "timing" not in result
    assert (tmp_path / "out/figures/curves.png").stat().st_size > 10_000
    assert (tmp_path / "out/figures/curves.pdf").read_bytes().startswith(b"%PDF")
    assert pj.load("out").verdicts[0].retained is True


def test_a_pass_needs_a_retention_check_that_holds():
    assert outcome(CLEAN)[0] == "inconclusive"
    phases = np.where(CLEAN.step > 5000, "retention", "treatment")
    assert outcome(CLEAN.assign(phase=phases))[0] == "pass"
    is_lost = (CLEAN.arm == "fix") & (CLEAN.step > 5000)
    assert outcome(CLEAN.assign(accuracy=CLEAN.accuracy.mask(is_lost, 0.1)), retention=1000)[0] == (
        "fail"
    )


@pytest.mark.parametrize("later", [1.0, np.nan])
def test_a_loss_that_dropped_and_did_not_stay_there_is_no_pass(later, monkeypatch):
    monkeypatch.setattr(Run, "_publish", lambda _: None)  # drawing takes longest
    table = logged.curves({"control": [None] * 3, "fix": [1000, 1250, 1500]})
    table["val_loss"] = 2.5 * (1 - table.pop("accuracy"))
    assert pj.judge(table, goal=0, retention=1000).verdicts[0].outcome == "pass"
    table.loc[(table.arm == "fix") & (table.step > 3000), "val_loss"] = later
    assert pj.judge(table, goal=0, retention=1000).verdicts[0].outcome != "pass"


def test_takeoffs_count_from_the_branch_point_and_a_spike_is_none():
    spiked = CLEAN.assign(accuracy=CLEAN.accuracy.mask(CLEAN.step == 500, 0.9))
    judged = pj.judge(spiked.assign(step=spiked.step + 5500), copy_level=0.1, branch_at=5500)
    assert [b.takeoff for b in judged.branches] == [3000, 4000, 3500, 1000, 2000, 1500]
    with pytest.raises(pj.UsageError, match="so it was not stuck"):
        pj.judge(CLEAN, copy_level=0.1, branch_at=3250)


def test_controls_that_stopped_early_cannot_lose():
    short = CLEAN[(CLEAN.arm == "fix") | (CLEAN.step <= 750)]
    verdict, p, reason = outcome(short, retention=250)
    assert (verdict, p) == ("inconclusive", 1) and "control, order 1, ends at" in reason


def test_a_glance_at_retention_is_no_check():
    glanced = CLEAN[(CLEAN.arm == "control") | (CLEAN.step <= 5250)]
    verdict, _, reason = outcome(glanced, retention_from=5000)
    assert verdict == "inconclusive" and "nothing shows that the skill stays" in reason


def test_a_finer_grid_is_no_head_start():
    times = [1100, 1200, 1300]
    fine, coarse = (
        logged.curves({"fix": times}, every=100),
        logged.curves({"control": times}, every=1000),
    )
    verdict, _, reason = outcome(pd.concat([fine, coarse]), retention=1000)
    assert verdict == "inconclusive" and "other steps" in reason


def test_with_no_effect_uneven_logs_pass_at_most_one_time_in_twenty():
    random, trials = np.random.default_rng(0), 600

    def logged_curve(every, end):
        at = random.uniform(0, 3000)
        return Curve([{"update": u, "accuracy": float(u >= at)} for u in range(0, end, every)])

    def is_sooner():
        every, end = random.choice([100, 500, 1000]), random.choice([1500, 3000, 6000])
        curves = {BranchId("control", order): logged_curve(every, end) for order in range(3)}
        curves |= {BranchId("fix", order): logged_curve(100, 6000) for order in range(3)}
        facts = {"rules": Rules(Metric.accuracy(0.1)), "origin": "logs", "start": "on_plateau"}
        source = Source(curves, Setup(copy_level=0.1, arms={"fix": ArmInfo()}, **facts))
        return conclude(source).verdicts[0].p_value <= 0.05

    assert 0 < sum(is_sooner() for _ in range(trials)) <= 0.05 * trials


def test_a_table_of_takeoffs_may_have_arms_of_any_size(tmp_path):
    lines = ["arm,takeoff", *(f"control,{t}" for t in ("9000", "never", '"8,000"', "7500"))]
    lines += [f"fix,{t}" for t in (100, 200, 300)] + [f"worse,{t}" for t in (9500, 9600, 9700)]
    (tmp_path / "times.csv").write_text("\n".join(lines))
    fix, worse = pj.judge("times.csv").verdicts
    assert (fix.outcome, fix.p_value) == ("inconclusive", pytest.approx(1 / 35))
    assert fix.p_family == pytest.approx(2 / 35) and worse.outcome == "inconclusive"


def test_a_name_stays_text_in_the_page_and_the_figure():
    name = r"<b>$\oops$</b>"
    judged = pj.judge(CLEAN.replace({"fix": name}), copy_level=0.1)
    page = (judged.path / "report.html").read_text()
    assert name not in page and "&lt;b&gt;" in page


def test_the_same_call_reads_a_grown_log_anew(tmp_path):
    logged.long_csv(CLEAN[CLEAN.step <= 1000], tmp_path)
    assert outcome("all.csv", retention=750)[0] == "inconclusive"
    logged.long_csv(CLEAN, tmp_path)
    assert outcome("all.csv", retention=750)[0] == "pass"


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (CLEAN[CLEAN.arm == "fix"], "hold one arm"),
        (CLEAN.replace({"control": "adamw"}), "Which arm is the control.*adamw"),
        (CLEAN.assign(step=CLEAN.step + 5500 * (CLEAN.arm == "fix")), "`branch_at`"),
    ],
)
def test_logs_that_make_no_test_are_refused_and_nothing_is_written(table, cause, tmp_path):
    with pytest.raises(pj.UsageError, match=cause):
        pj.judge(table)
    assert not any(tmp_path.iterdir())


def test_diagnose_reads_the_same_logs(tmp_path):
    logged.tensorboard_csv(logged.curves({"run": [3000, None]}), tmp_path)
    diagnosis = pj.diagnose(tmp_path, copy_level=0.1)
    found = [(d["state"], d["takeoff"], d["slow_half"]) for d in diagnosis.diagnoses]
    assert found == [("took_off", 3000, "unclear"), ("on_plateau", None, "unclear")]
    assert "<img" in diagnosis._repr_html_() and len(diagnosis.to_frame()) == 50


def test_logged_reads_name_the_slow_half_and_a_logged_gap_shows_memorising():
    stuck = logged.curves({"run": [None]})
    read = stuck.assign(forced_lead=stuck.step / 2000, preference=0.02)
    assert pj.diagnose(read, copy_level=0.1).diagnoses[0]["slow_half"] == "match"
    prefixed = read.rename(
        columns={"forced_lead": "eval_forced_lead", "preference": "val_preference"}
    )
    assert pj.diagnose(prefixed, copy_level=0.1).diagnoses[0]["slow_half"] == "match"
    gap = stuck.assign(val_loss=2.3, train_loss=2.3 * np.exp(-stuck.step / 1000))
    (diagnosis,) = pj.diagnose(gap, copy_level=0.1).diagnoses
    assert diagnosis["state"] == "other" and "memoris" in diagnosis["reason"]


def test_rows_with_no_orders_are_not_paired():
    table = pd.DataFrame({"arm": ["control"] * 6 + ["fix"] * 6, "takeoff": range(1, 13)})
    assert pj.judge(table).verdicts[0].test == "rank_sum"
    assert pj.judge(table.assign(order=[*range(6)] * 2)).verdicts[0].test == "paired"
