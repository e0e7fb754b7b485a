"""A stated metric, which may fall, or end far from 1."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plateau_jax as pj
from plateau_jax.diagnosis.plateau import Levels, Plateau
from plateau_jax.diagnosis.rules import PlateauRule
from plateau_jax.diagnosis.seeds import measure_seed
from plateau_jax.diagnosis.states import classify
from plateau_jax.verdict.conclude import conclude
from plateau_jax.verdict.curves import BranchId, Curve
from plateau_jax.verdict.results import ArmInfo, Setup
from plateau_jax.verdict.rules import Rules
from plateau_jax.verdict.source import Source


def curve(values, salt=0.0, **columns):
    records = []
    for index, value in enumerate(values):
        record = {"update": 10 * index, "score": value, "loss": 5 + salt - index / 1000}
        records.append(record | {name: column[index] for name, column in columns.items()})
    return Curve(tuple(records))


def plateau(fresh, goal):
    metric = pj.Metric("score", goal).stuck_at(fresh)
    return Plateau(Levels(fresh, fresh, 64), PlateauRule(), 3, {}, 0, True, stated=metric)


def branch_test(endings, stuck, goal):
    """Each branch waits, jumps to the goal, and ends at its own share of the way."""
    curves = {}
    for index, (wait, share) in enumerate(endings):
        way = np.array([0] * wait + [1] * 3 + [share] * 3)
        phases = ["treatment"] * (wait + 3) + ["retention"] * 3
        name = BranchId("control" if index < 3 else "fix", index % 3)
        curves[name] = curve(stuck + way * (goal - stuck), index, phase=phases)
    metric = pj.Metric("score", goal).stuck_at(stuck)
    rules = Rules(metric, every=10, cap=1000, retention=30, retention_floor=0.9)
    return conclude(Source(curves, Setup(copy_level=stuck, arms={"fix": ArmInfo()}, rules=rules)))


ending = st.tuples(st.integers(3, 12), st.sampled_from([0.2, 0.7, 0.92, 1.3]))


@given(
    st.lists(ending, min_size=6, max_size=6),
    st.sampled_from([(4.0, 0.0), (1.0, -1.0), (-300.0, -100.0), (2e-6, 1e-6), (0.0, 50.0)]),
)
def test_a_verdict_is_the_same_in_any_units_and_either_direction(endings, levels):
    endings = [(wait + 6 * (index < 3), share) for index, (wait, share) in enumerate(endings)]
    ours, plain = branch_test(endings, *levels), branch_test(endings, 0.0, 1.0)
    assert [b.takeoff for b in ours.branches] == [
        10 * wait if end > 0.5 else None for wait, end in endings
    ]
    assert [b.fell_at is not None for b in ours.branches] == [end < 0.5 for _, end in endings]
    assert ours.verdicts[0].cause == plain.verdicts[0].cause


@pytest.mark.parametrize(("share", "cause"), [(0.92, "retained"), (0.85, "not_retained")])
def test_retention_asks_for_nine_tenths_of_the_way(share, cause):
    (verdict,) = branch_test([(9, 1)] * 3 + [(4, share)] * 3, stuck=4.0, goal=0.0).verdicts
    assert (verdict.cause, verdict.floor) == (cause, pytest.approx(0.4))


def test_controls_that_fall_steadily_were_not_stuck():
    steady = {BranchId("control", k): curve(np.linspace(4, 0, 30), k) for k in range(3)}
    sooner = {BranchId("fix", k): curve(np.linspace(4, 0, 12), k) for k in range(3)}
    rules = Rules(pj.Metric("score", 0).stuck_at(4))
    source = Source(steady | sooner, Setup(copy_level=4, arms={"fix": ArmInfo()}, rules=rules))
    (verdict,) = conclude(source).verdicts
    assert verdict.cause == "no_test" and "their score went from 4 to" in verdict.no_test


SHAPES = {
    "flat from the start": ([1.0] * 9, "on_plateau"),
    "flat after a first fall": ([3.0] + [1.0] * 8, "on_plateau"),
    "worse, as in grokking": (np.linspace(1, 3, 9), "on_plateau"),
    "still falling": (np.linspace(1, 0.6, 9), "before_plateau"),
    "leaving": ([1.0] * 8 + [0.8], "rising"),
    "at the goal": ([1.0] + [1e-4] * 8, "took_off"),
    "flat after a huge first fall": ([233.0] + [8.7] * 8, "on_plateau"),
    "dropped": ([1.0] * 6 + [0.3] * 3, "took_off"),
}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("shape", SHAPES)
def test_flat_and_far_short_of_the_goal_is_the_plateau(shape, sign):
    values, state = SHAPES[shape]
    run = curve(sign * np.array(values))
    fitted = plateau(sign * values[0], goal=0.0).fitted_to([run])
    assert classify(run, fitted.facts()).checkpoint_state == state


def test_coming_back_from_worse_than_untrained_is_no_takeoff():
    run = curve([4.0, 9, 12, 12, 12, 12, 8, 5, 5, 5, 3, 1, 0.1, 0.1, 0.1])
    seed = measure_seed("control", 1, run, plateau(4.0, goal=0.0).fitted_to([run]))
    assert (seed.takeoff, seed.learned_at) == (110, 120)


@pytest.mark.parametrize(("loss", "still"), [([5.0] * 9, 1), (np.linspace(5, 50, 9), 0)])
def test_a_dead_or_unstable_run_is_no_plateau(loss, still):
    run = curve([1.0] * 9, loss=loss, train_loss=loss, stood_still=[still] * 9)
    fitted = dataclasses.replace(plateau(1.0, goal=0.0), is_fitted=False)
    assert classify(run, fitted.facts()).checkpoint_state == "before_plateau"


@pytest.mark.parametrize("arguments", [("loss",), ("loss", "0"), ("loss", np.inf), (0.0, 0.0)])
def test_the_goal_is_never_guessed(arguments):
    with pytest.raises(pj.UsageError, match="finite goal"):
        pj.Metric(*arguments)


@pytest.mark.parametrize(("fresh", "end", "goal"), [(1.1, 0.27, 0.25), (0.0, 0.98, 1.0)])
def test_flat_and_close_to_the_goal_is_no_plateau(fresh, end, goal):
    run = curve([fresh] + [end] * 8)
    assert (
        classify(run, plateau(fresh, goal).fitted_to([run]).facts()).checkpoint_state == "took_off"
    )


def test_the_digits_shown_follow_the_way_to_the_goal():
    assert pj.Metric("loss", 1000).stuck_at(1000.5).show(1000.25) == "1000.25"
