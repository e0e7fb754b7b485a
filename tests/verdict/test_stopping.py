"""Whole tests played out on scripted curves, to the end and with `--stop=decided`."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plateau_jax.report.reasons import with_reasons
from plateau_jax.verdict.conclude import conclude, next_legs, while_treated
from plateau_jax.verdict.curves import BranchId, Curve
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import ArmInfo, CheckResult, Origin, Result, Setup
from plateau_jax.verdict.rules import Rules
from plateau_jax.verdict.source import Source


@dataclasses.dataclass
class Script:
    """A branch that rises to `level` at `rise`, and to `later` from 40 updates after that."""

    rise: float
    level: float = 0.99
    later: float = 0.99
    spike: float = math.inf  # one good evaluation on its own
    slips: float = math.inf  # from here on, its lever is off its dose
    diverges: float = math.inf

    def at(self, update):
        risen = self.level if update < self.rise + 40 else self.later
        accuracy = 0.9 if update == self.spike else risen if update >= self.rise else 0.1
        is_diverged = update >= self.diverges
        return {
            "accuracy": None if is_diverged else accuracy,
            "on_dose": update < self.slips,
            "diverged": is_diverged,
            "train_tokens": 5,
        }


@dataclasses.dataclass
class Played:
    curves: dict
    result: Result

    def verdict(self, arm):
        return next(verdict for verdict in self.result.verdicts if verdict.arm == arm)

    def endings(self, arm):
        return [branch for branch in self.result.branches if branch.arm == arm]


def check(arm, treated, control):
    is_on_dose = all(curve["on_dose"].all() for curve in while_treated(treated, control)[0])
    figures = {"measure": "dose", "treated": 0, "control": 0, "wanted": "1"}
    return [CheckResult(arm=arm, lever=arm, delivered=is_on_dose, **figures)]


def play(scripts, stop, cap=100, retention=50, hold=3):
    """Drives a test as the runner does."""
    rules = Rules(
        Metric.accuracy(0.1), hold, 10, cap, retention, stops_when_decided=stop == "decided"
    )
    arms = {arm: ArmInfo(is_rerun=arm == "nudge") for arm in scripts if arm != "control"}
    branches = {BranchId(arm, n): s for arm, own in scripts.items() for n, s in enumerate(own, 1)}
    records, clock = {branch: [] for branch in branches}, 0
    while True:
        curves = {branch: Curve(tuple(own)) for branch, own in records.items()}
        setup = Setup(
            copy_level=0.1, arms=arms, rules=rules, origin=Origin.ENGINE, start="on_plateau"
        )
        source = Source(curves, setup, check)
        legs = next_legs(source)
        if not any(legs):
            by_arm = {arm: source.curves_of(source.branches_of(arm)) for arm in scripts}
            return Played(by_arm, with_reasons(conclude(source)))
        until = min(leg.until for leg in legs if leg)
        assert until >= clock  # a stopped branch never starts again
        clock = until
        for (branch, script), leg in zip(branches.items(), legs, strict=True):
            if leg and leg.until == clock:
                records[branch].append(
                    {"update": clock, "phase": leg.phase, "loss": branch.order} | script.at(clock)
                )


def rising(*updates):
    return [Script(update) for update in updates]


def spent(test):
    return {arm: [c.records[-1]["update"] for c in own] for arm, own in test.curves.items()}


def contains(outer, inner):
    (low, high), (inner_low, inner_high) = (
        (-math.inf if a is None else a, math.inf if b is None else b) for a, b in (outer, inner)
    )
    return (low <= inner_low and inner_high <= high) or outer == inner


def random_scripts(seed, orders):
    rng = np.random.default_rng(seed)

    def arm(is_treated):
        centre, level = rng.uniform(0, 130), rng.choice([0.99, 0.77], p=[0.7, 0.3])
        return [
            Script(
                rise=max(1, rng.normal(centre, 15)),
                level=level,
                later=rng.choice([level, 0.9], p=[0.85, 0.15]),
                spike=10 * rng.integers(1, 30),
                slips=rng.integers(0, 1500) if is_treated else math.inf,
            )
            for _ in range(orders)
        ]

    return {"control": arm(False), "one": arm(True), "two": arm(True)}


@settings(max_examples=250)
@given(
    seed=st.integers(0, 2**32),
    orders=st.sampled_from([3, 3, 3, 2, 4, 5, 8]),
    cap=st.sampled_from([100, 95, 40]),
    retention=st.sampled_from([50, 50, 15, 0]),
    hold=st.integers(2, 3),
)
@pytest.mark.slow
def test_stopping_when_decided_changes_no_outcome_if_no_branch_falls_back(
    seed, orders, cap, retention, hold
):
    scripts = random_scripts(seed, orders)
    whole, early = (play(scripts, stop, cap, retention, hold) for stop in ("finished", "decided"))
    for arm in ("one", "two"):
        full, cut = whole.verdict(arm), early.verdict(arm)
        assert cut.outcome == full.outcome
        assert (
            cut.p_value >= full.p_value - 1e-12 if cut.p_is_bound else cut.p_value == full.p_value
        )
        assert all(map(contains, vars(cut.gain).values(), vars(full.gain).values()))
        assert cut.retained or cut.outcome != "pass"
    for arm, curves in early.curves.items():
        for ours, theirs in zip(curves, whole.curves[arm], strict=True):
            assert ours.records == theirs.records[: len(ours)]


def test_those_scripts_reach_every_outcome_but_void_and_stop_early():
    tests = [play(random_scripts(seed, 4), "decided") for seed in range(60)]
    cut = [r.verdict("one") for r in tests if any(b.stopped_in for b in r.endings("control"))]
    assert {v.outcome for v in cut} == {"pass", "fail", "inconclusive", "not_delivered"}


def test_a_pass_finishes_its_retention_but_does_not_wait_for_the_controls():
    test = play({"control": rising(900, 950, 990), "fix": rising(10, 20, 30)}, "decided", 1000)
    assert spent(test) == {"control": [60] * 3, "fix": [80, 90, 100]}
    verdict = test.verdict("fix")
    assert (verdict.outcome, verdict.p_value, verdict.p_is_bound) == ("pass", 0.05, True)
    assert (verdict.gain.updates, verdict.gain.tokens) == ((40, None), (200, None))


def test_a_later_arm_stops_while_the_controls_train_on_for_another():
    scripts = {
        "control": rising(40, 50, 60, 60),
        "lost": rising(*[900] * 4),
        "close": rising(10, 50, 500, 990),
    }
    test = play(scripts, "decided", 1000)
    assert max(spent(test)["lost"]) < 200 < max(spent(test)["close"])
    lost = test.verdict("lost")
    assert (lost.outcome, lost.retained, lost.finals) == ("fail", None, None)


def test_a_control_that_diverges_voids_an_arm_that_had_already_stopped():
    control = [Script(40), Script(60), Script(80, diverges=70)]
    test = play(
        {"control": control, "lost": rising(90, 90, 90), "won": rising(10, 10, 20)}, "decided"
    )
    assert [test.verdict(arm).outcome for arm in ("lost", "won")] == ["void"] * 2
    assert max(spent(test)["won"]) == 70


@pytest.mark.parametrize(
    ("takeoffs", "notes"),
    [
        (
            (50, 50, 50),
            ["is within one evaluation interval, 10", "is within the spread of nudge, 20"],
        ),
        ((40, 40, 40), ["is within the spread of nudge, 20"]),
        ((10, 10, 10), []),
    ],
)
def test_a_small_gain_gets_a_note(takeoffs, notes):
    scripts = {"control": rising(60, 60, 70), "nudge": rising(60, 80, 60), "fix": rising(*takeoffs)}
    verdict = play(scripts, "finished").verdict("fix")
    assert verdict.separated
    assert list(verdict.notes) == [f"The gain {note} updates." for note in notes]
