"""Verdicts on a loss, an error or any other logged metric, and with other rules on a result."""

import itertools

import logged
import numpy as np
import pytest

import plateau_jax as pj
from plateau_jax.logs.branches import as_test
from plateau_jax.logs.options import LogOptions
from plateau_jax.logs.runs import read_logs

CLEAN = logged.curves().assign(phase=lambda t: np.where(t.step > 5000, "retention", "treatment"))
TAKEOFFS = [3000, 4000, 3500, 1000, 2000, 1500]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_metric(name="val_loss", stuck=4.85, learned=4.6, table=CLEAN):
    """The same runs, with another metric in place of their accuracy."""
    share = (table.accuracy.mask(table.step == 0, 0.1) - 0.1) / 0.89
    return table.drop(columns="accuracy").assign(**{name: stuck + share * (learned - stuck)})


def rules_of(table, **options):
    return as_test(read_logs([table], LogOptions(**options)), LogOptions(**options)).rules


@pytest.mark.parametrize(
    ("table", "options", "threshold"),
    [
        (as_metric(), {}, 4.725),
        (as_metric("mse", 9e-4, 1e-5), {"goal": 0}, 4.5e-4),
        (as_metric("reward", -20, 180), {}, 80),
        (as_metric("gap", 30, 2), {"threshold": 10}, 10),
        (CLEAN.assign(accuracy=60 * CLEAN.accuracy), {"goal": 60}, 0.33),
    ],
)
def test_any_metric_gives_the_verdict_and_keeps_it_when_judged_again(table, options, threshold):
    judged = pj.judge(table, **options)
    for each in (judged, pj.judge(judged)):
        assert [branch.takeoff for branch in each.branches] == TAKEOFFS
        assert each.verdicts[0].outcome == "pass"
        assert each.details.threshold == pytest.approx(threshold, rel=0.01)


def test_the_threshold_does_not_depend_on_which_arm_is_which():
    table = as_metric()
    table = table[table.step > 0].assign(val_loss=lambda t: t.val_loss - 0.01 * t.order)
    runs = table.arm + table.order.astype(str)
    thresholds = set()
    for controls in itertools.islice(itertools.combinations(runs.unique(), 3), 0, None, 4):
        relabelled = table.assign(arm=np.where(runs.isin(controls), "control", "fix"))
        thresholds.add(rules_of(relabelled.assign(order=runs.factorize()[0])).metric.threshold)
    assert len(thresholds) == 1


def test_where_no_run_dropped_there_is_no_takeoff():
    stuck = as_metric(table=logged.curves({"control": [None] * 3, "fix": [None] * 3}))
    drifting = stuck.assign(val_loss=stuck.val_loss - (stuck.arm == "fix") * stuck.step / 1e5)
    judged = pj.judge(drifting, retention=1000)
    assert {branch.takeoff for branch in judged.branches} == {None}
    assert judged.verdicts[0].outcome == "inconclusive" and "no takeoff" in str(judged)


def test_a_loss_that_comes_back_or_blows_up_earns_no_pass():
    table = as_metric()
    is_late = (table.arm == "fix") & (table.step > 5250)
    lost = pj.judge(table.assign(val_loss=table.val_loss.mask(is_late, 4.85))).verdicts[0]
    assert lost.cause == "not_retained"
    blown = table.assign(val_loss=table.val_loss.mask(is_late, np.nan))
    assert pj.judge(blown).verdicts[0].cause == "arm_diverged"


def test_a_result_is_judged_by_another_threshold_in_one_line():
    slow = CLEAN.assign(accuracy=CLEAN.groupby(["arm", "order"]).accuracy.shift(1).fillna(0.1))
    halfway = CLEAN.assign(accuracy=(CLEAN.accuracy + slow.accuracy) / 2)
    judged = pj.judge(halfway, threshold=0.4)
    assert [branch.takeoff for branch in judged.branches] == TAKEOFFS
    later = pj.judge(judged, threshold=0.8)
    assert [branch.takeoff - 250 for branch in later.branches] == TAKEOFFS


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"goal": 5}, "no worse than the goal"),
        ({"threshold": 5}, "no worse than the threshold"),
        ({"goal": 4.7, "threshold": 4.6}, "short of the goal"),
        ({"percent": True}, "is for an accuracy"),
    ],
)
def test_levels_that_do_not_fit_the_metric_are_refused(options, cause):
    with pytest.raises(pj.UsageError, match=cause):
        rules_of(as_metric(), **options)
