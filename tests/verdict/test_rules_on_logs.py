"""Each rule of the verdict, on a made-up log that needs it."""

import numpy as np
import pandas as pd
import pytest
from drawn import log, rise

import plateau_jax as pj
from plateau_jax.api.results import Judgement


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch, tmp_path):
    monkeypatch.setattr(Judgement, "_figures", dict)
    monkeypatch.chdir(tmp_path)


def late(updates, order, top=0.99):
    return rise(updates, 4000 + 300 * order, top)


def early(updates, order, top=0.99):
    return rise(updates, 900 + 100 * order, top)


def per_arm(control, fix):
    return lambda arm, updates: (fix if arm == "fix" else control)(updates)


CASES = {
    "falls to chance with the fix off, and learns again later": (
        log(late, lambda t, o: np.where(t <= 2000, early(t, o), late(t - 2000, o)), 2000, 8000),
        "not_retained",
    ),
    "one bad evaluation at the end": (
        log(late, lambda t, o: np.where((t == 8000) & (o == 2), 0.9, early(t, o)), 6000, 8000),
        "retained",
    ),
    "half the updates, at eight times the tokens": (
        log(
            late,
            lambda t, o: late(2 * t, o),
            6000,
            7000,
            tokens=per_arm(lambda t: t, lambda t: 8 * t),
        ),
        "later",
    ),
    "a quarter of the updates, at twice the batch": (
        log(
            late,
            early,
            6000,
            7000,
            batch_size=lambda arm, t: np.where((t <= 6000) & (arm == "fix"), 64, 32),
        ),
        "retained",
    ),
    "a plateau that is rounded to a constant": (
        log(late, early, 6000, 7000, noise=0, val_loss=lambda arm, t: 2.3).round(2),
        "retained",
    ),
    "no learning rate in retention": (
        log(late, early, 6000, 7000, lr=lambda arm, t: np.where(t > 6000, 1e-12, 1e-3)),
        "still_in_retention",
    ),
    "no learning rate while the controls wait": (
        log(
            lambda t, o: 0.1 + 0 * t,
            early,
            2000,
            7000,
            lr=lambda arm, t: np.where(t > 3000, 0, 1e-3),
        ),
        "still_in_wait",
    ),
    "a learning rate that stays high": (
        log(late, early, 6000, 7000, lr=lambda arm, t: 3e-3 if arm == "fix" else 1e-3),
        "fix_stayed_on",
    ),
    "one evaluation of retention": (log(late, early, 6000, 6100), "no_retention_check"),
    "still falling at the end": (
        log(
            late, lambda t, o: early(t, o, 1) - (t - 6000).clip(0) * 1.5e-4, 6000, 6300, noise=5e-4
        ),
        "floor_out_of_reach",
    ),
    "a task that tops out under the floor": (
        log(lambda t, o: late(t, o, 0.93), lambda t, o: early(t, o, 0.93), 6000, 8000),
        "retained",
    ),
    "declines, beside controls that never took off": (
        log(
            lambda t, o: 0.1 + 0 * t, lambda t, o: np.where(t > 6000, 0.6, early(t, o)), 6000, 8000
        ),
        "not_retained",
    ),
    "takes off sooner and finishes later": (
        log(late, lambda t, o: early(t, o, 0.6) + late(t - 3000, o, 0.49) - 0.1, 8500, 10_000),
        "conflict",
    ),
    "takes off later, and alone finishes": (
        log(lambda t, o: early(t, o, 0.6), late, 6000, 8000),
        "conflict",
    ),
    "takes off later, and alone gets near a low ceiling": (
        log(lambda t, o: early(t, o, 0.62), lambda t, o: late(t, o, 0.9), 6000, 8000),
        "conflict",
    ),
    "is slower, and ends before the controls dip": (
        log(
            lambda t, o: np.where(abs(t - 5000) < 200, 0.1, early(t, o)),
            lambda t, o: early(t - 500, o),
            3000,
            6000,
        ).query("arm == 'control' or step <= 4000"),
        "uneven_runs",
    ),
    "decays, beside controls that climb slowly": (
        log(
            lambda t, o: late(t, o, 0.6) + (t - 4000).clip(0) * 4e-5,
            lambda t, o: early(t, o) - (t - 2000).clip(0) * 3e-5,
            2000,
            8000,
        ),
        "not_retained",
    ),
    "a small drop of a loss with no goal": (
        log(
            lambda t, o: 2.3 + 0 * t,
            lambda t, o: 2.3 - early(t, o) / 9 + 0.1 / 9,
            6000,
            7000,
            "val_loss",
        ),
        "needs_goal",
    ),
    "twice as fast on each order, with overlap": (
        log(lambda t, o: rise(t, 1500 * o), lambda t, o: rise(t, 750 * o), 6000, 8000),
        "not_sooner",
    ),
}


@pytest.mark.parametrize(("frame", "cause"), CASES.values(), ids=list(CASES))
def test_the_cause_and_that_judging_again_changes_nothing(frame, cause):
    test = pj.judge(frame)
    assert test.verdicts[0].cause == cause
    assert pj.judge(test).result == test.result


def test_a_fix_that_stops_two_orders_in_ten_does_not_help():
    takeoffs = [*range(8100, 9100, 100), *range(6600, 7400, 100), ">10000", ">10000"]
    table = pd.DataFrame({"arm": ["control"] * 10 + ["fix"] * 10, "order": [*range(10)] * 2})
    table = table.assign(takeoff=takeoffs, final=[0.99] * 18 + [0.1] * 2)
    (verdict,) = pj.judge(table, retention_floor=0.95).verdicts
    assert verdict.outcome != "pass" and verdict.reading != "helps"


def test_the_unit_is_named():
    test = pj.judge(CASES["half the updates, at eight times the tokens"][0])
    assert test.verdicts[0].unit == "tokens" and "counted in tokens" in str(test)
    assert test.verdicts[0].speedup.estimate is None or test.verdicts[0].speedup.estimate < 0.3
