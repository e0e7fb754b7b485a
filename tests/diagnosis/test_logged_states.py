"""The state of a logged run, with nothing assumed about its curve."""

import re

import numpy as np
import pytest
import shapes

from plateau_jax.diagnosis.plateau import Levels, copy_range
from plateau_jax.diagnosis.results import diagnosis_of
from plateau_jax.diagnosis.rules import PlateauRule
from plateau_jax.diagnosis.states import Facts, classify
from plateau_jax.report.states import explain
from plateau_jax.verdict.curves import Columns, Curve
from plateau_jax.verdict.metric import LoggedMetric

NOISE = np.random.default_rng(0).standard_normal(200)
TIME = np.arange(40)


def diagnose(first=0, copy_level=None, goal=None, threshold=None, **logged):
    """Diagnoses the first of these metrics, which is logged every 100 steps."""
    name, values = next(iter(logged.items()))
    count = len(values)
    columns = {"arm": np.full(count, "run"), "seed": np.ones(count, int)}
    columns |= {"update": first + 100 * np.arange(count)}
    columns |= {key: np.broadcast_to(each, count).astype(float) for key, each in logged.items()}
    is_accuracy = name == "accuracy"
    metric = LoggedMetric(name, 1 if is_accuracy else -1, is_accuracy, goal, threshold)
    level = copy_level and copy_range(Levels(copy_level, copy_level, 500), PlateauRule())
    standing = classify(Curve(Columns(columns)), Facts(metric, **level or {}))
    return diagnosis_of(standing, explain(standing, "step"), threshold=standing.threshold)


def stairs(*steps, noise=0.003):
    """Takes pairs of a level and how many evaluations stay at it."""
    values = np.repeat(steps[::2], steps[1::2])
    return values + noise * NOISE[: len(values)]


def test_seeded_curves_of_each_shape_get_their_state_and_only_a_plateau_is_one():
    found = shapes.measure(range(60))
    right = sum(states[shapes.RIGHT_STATE[shape]] for shape, states in found.items())
    false_plateaus = sum(found[shape]["on_plateau"] for shape in found if shape != "plateau")
    assert right >= 0.9 * 8 * 60 and false_plateaus <= 0.01 * 7 * 60


GROKKING = {"loss": np.minimum(4 + 10 * TIME, 14), "train_loss": 4 * 0.001**TIME}
OVERFITTING = {"loss": 0.45 + 0.7**TIME, "train_loss": 1.7 * 0.7**TIME}
CASES = {
    "solved at once": ({"accuracy": stairs(0.97, 1, 0.98, 9)}, "learned", "no plateau"),
    "solved and creeping": ({"accuracy": 0.995 - 0.025 * 0.8**TIME}, "learned", "0.995"),
    "overfits near the goal": (
        {"accuracy": stairs(0.87, 40) - 0.4 * 0.5**TIME, **OVERFITTING},
        "learned",
        "no plateau",
    ),
    "overfits short of it": (
        {"accuracy": stairs(0.7, 40) - 0.4 * 0.7**TIME, **OVERFITTING},
        "learned",
        "it overfits",
    ),
    "levels off high": (
        {"accuracy": stairs(0.3, 1, 0.7, 20)},
        "other",
        "may be stuck, or have learned",
    ),
    "and a goal says that it is stuck": (
        {"accuracy": stairs(0.3, 1, 0.7, 20), "goal": 1},
        "on_plateau",
        "flat at 0.(699|70)",
    ),
    "a slow, steady rise": (
        {"accuracy": stairs(0.15, 40, noise=3e-4) + 0.04 * np.log1p(TIME)},
        "improving",
        "from",
    ),
    "memorises": ({"accuracy": stairs(0.02, 40), **GROKKING}, "other", "memorising"),
    "groks": (
        {"accuracy": 0.02 + 0.4 * 0.6 ** TIME[::-1], **GROKKING},
        "improving",
        "leaving the plateau",
    ),
    "dead": ({"accuracy": [0.02] * 25, "loss": stairs(3.94, 1, 3.91, 24)}, "other", "never fell"),
    "dead or stuck, in a log that begins late": (
        {"accuracy": stairs(0.1, 25), "loss": stairs(2.3, 25), "first": 1000},
        "on_plateau",
        "cannot tell a plateau at chance from a dead run",
    ),
    "stuck, in a log that begins late": (
        {"accuracy": stairs(0.1, 25), "loss": stairs(4, 1, 2.3, 24), "first": 100},
        "on_plateau",
        "has yet to reach 1",
    ),
    "a loss with two evaluations": ({"loss": [4, 3]}, "other", "too short"),
    "a guess between two of many tokens": (
        {"loss": stairs(10.8, 1, 0.69, 20), "goal": 0},
        "other",
        "flat at 0.6.*pass `goal`",
    ),
    "frozen": ({"accuracy": [0.02] * 25}, "on_plateau", "dead run"),
    "at chance, then copying": (
        {"accuracy": stairs(0.001, 20, 0.02, 2, 0.04, 18, noise=3e-4)},
        "on_plateau",
        "flat at 0.040",
    ),
    "flat while its loss falls": (
        {"accuracy": stairs(0.02, 40), "loss": 4 - TIME / 20},
        "improving",
        "not yet fallen and gone flat",
    ),
    "collapsed": ({"accuracy": stairs(0.1, 1, 0.5, 3, 0.1, 30)}, "other", "got worse"),
    "fell back": ({"accuracy": stairs(0.1, 10, 0.9, 5, 0.1, 20)}, "other", "fell back"),
    "stalled again": ({"accuracy": stairs(0.1, 10, 0.7, 20)}, "second_level", "step 1,000"),
    "too short": ({"accuracy": [0.35, 0.5, 0.8]}, "other", "too short"),
    "a flat loss": ({"loss": stairs(4, 1, 2.3, 20)}, "other", "flat at 2.*`goal`.*1/N"),
    "far from its goal": ({"loss": stairs(4, 1, 2.3, 20), "goal": 0.1}, "on_plateau", "reach 0.1"),
    "after a huge first fall": (
        {"loss": stairs(90, 1, 2.3, 20), "goal": 0.1},
        "on_plateau",
        "at 2.[23]",
    ),
    "an error that never fell": ({"mse": stairs(2.3, 20), "goal": 0}, "other", "never fell"),
    "at its goal": ({"loss": stairs(4, 1, 2.3, 20), "goal": 2.25}, "learned", "no plateau"),
    "past a threshold": ({"loss": stairs(4, 1, 2.3, 20), "threshold": 3}, "learned", "no plateau"),
    "a loss that blew up": ({"loss": stairs(4, 1, 2, 10, 40, 10), "goal": 0}, "other", "worse"),
    "creeping up to a known copy level": (
        {"accuracy": TIME / 400, "loss": stairs(5.5, 1, 4.85, 39), "copy_level": 0.1},
        "on_plateau",
        "guessing one of the input",
    ),
    "under it with no loss": (
        {"accuracy": stairs(0.01, 20), "copy_level": 0.1},
        "on_plateau",
        "not copying yet",
    ),
    "solved beside it": ({"accuracy": stairs(0.98, 10), "copy_level": 0.1}, "learned", "no plat"),
}


@pytest.mark.parametrize(("logged", "state", "words"), CASES.values(), ids=list(CASES))
def test_each_kind_of_curve_gets_its_state(logged, state, words):
    found = diagnose(**logged)
    assert found.state == state, found.reason
    assert re.search(words, found.reason)
    assert (found.takeoff is None) == ("took off" not in found.reason and state != "second_level")


@pytest.mark.parametrize(
    ("logged", "takeoff", "threshold"),
    [
        ({"loss": stairs(4, 1, 2.3, 7, 0.1, 5)}, 800, 1.2),
        ({"loss": stairs(5.5, 1, 4.85, 30, 4.6, 9)}, 3100, 4.725),
        ({"loss": stairs(4, 1, 2.3, 7, 1.5, 3, 0.1, 5), "threshold": 2}, 800, 2),
        ({"loss": stairs(90, 1, 2.3, 7, 1.5, 1, 0.1, 5), "goal": 0}, 900, 1.15),
        ({"accuracy": stairs(0.0, 10, 0.4, 20, 0.6, 1, 0.99, 9)}, 3100, 0.7),
        ({"accuracy": np.clip(0.9 ** (115.0 - np.arange(125)), 0.005, 1)}, 10_900, 0.5025),
    ],
)
def test_takeoff_is_midway_from_the_runs_own_plateau(logged, takeoff, threshold):
    found = diagnose(**logged)
    assert (found.state, found.takeoff, found.second_level_from) == ("took_off", takeoff, None)
    assert found.threshold == pytest.approx(threshold, abs=0.005)


def test_noise_on_a_steady_curve_seldom_makes_a_plateau():
    took_off = stuck = 0
    for seed in range(60):
        noise = np.random.default_rng(seed).standard_normal(60)
        time = np.arange(60)
        took_off += diagnose(loss=np.exp(0.25 * noise - time / 12)).state == "took_off"
        rising = 0.05 + 0.08 * np.log1p(time) + 0.003 * noise
        stuck += diagnose(accuracy=rising).state == "on_plateau"
    assert took_off <= 15 and stuck <= 10  # of 60 curves that are made to look flat


def test_an_early_plateau_and_a_late_takeoff_are_seen_in_a_long_log():
    noise = 0.01 * np.random.default_rng(0).standard_normal(20_000)
    for at in (100, 19_995):
        found = diagnose(accuracy=np.where(np.arange(20_000) < at, 0.1, 0.95) + noise)
        assert (found.state, found.takeoff) == ("took_off", 100 * at)


@pytest.mark.parametrize(
    ("accuracy", "state"),
    [
        (np.r_[np.full(20, 0.001), np.linspace(0.001, 0.008, 20)], "on_plateau"),
        (
            np.r_[np.full(18, 0.01), np.linspace(0.01, 0.1, 4), np.linspace(0.1, 0.13, 12)],
            "on_plateau",
        ),
        (np.r_[0.7, 0.75, 0.8, np.linspace(0, 0.01, 30)], "other"),
        (np.r_[0.002, 0.003, 0.004, 0.97 - 0.9 * 0.8**TIME], "learned"),
        (np.r_[0.5, np.full(40, 0.85)], "other"),
    ],
)
def test_a_creep_is_judged_against_the_distance_left(accuracy, state):
    assert diagnose(accuracy=accuracy).state == state


def test_the_step_to_branch_from_is_on_the_plateau_as_the_run_stood_then():
    for seed in range(40):
        curve, metric = shapes.draw("staircase", 2 * seed)
        step = classify(curve, Facts(metric)).branch_at
        assert classify(curve.until(step), Facts(metric)).state == "on_plateau"
