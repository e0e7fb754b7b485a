import dataclasses

import numpy as np
import pytest
from helpers import curve

from plateau_jax.analysis.diagnosis import diagnose_curve, stuck_stretch
from plateau_jax.analysis.plateau import Levels, Plateau
from plateau_jax.analysis.rules import PlateauRule
from plateau_jax.analysis.states import Context
from plateau_jax.verdict.branch import find_takeoff

PLATEAU = Plateau(Levels(0.1, 0.15, 900), PlateauRule(), hold=2, prerequisites={}, ordinary_from=0)
FALL, CLIMB = [5.5, 5.1, *[4.85] * 5], [0, 0.02, 0.05, *[0.1] * 4]


def stage(accuracy, loss, plateau=PLATEAU, **metrics):
    run = curve(accuracy, loss=loss, **metrics)
    takeoff = find_takeoff(run, plateau.metric, plateau.hold)
    context = Context(plateau.metric, takeoff, expected_by=500)
    return diagnose_curve(run, plateau, context, arm="control", seed=1)


def stuck(accuracy, loss):
    return stuck_stretch(stage(accuracy, loss), curve(accuracy, loss=loss))


@pytest.mark.parametrize(
    ("accuracy", "loss", "state", "words"),
    [
        ([0], [5.5], "before_plateau", "not fallen"),
        ([0, 0.01], [5.5, 5.49], "before_plateau", "not fallen"),
        ([0.1] * 7, [5.5, 5, 4.5, 4, 3.5, 3, 2.5], "before_plateau", "gone flat"),
        (CLIMB, FALL, "on_plateau", "levelled off at update 200"),
        ([0] * 7, FALL, "on_plateau", "accuracy is 0.000"),
        ([*CLIMB, 0.1], [*FALL, 4.95], "on_plateau", "went flat at update 200"),
        ([*CLIMB, *[0.1] * 3], [*FALL, 4.7, 4.5, 4.3], "other", "moving again"),
        ([*CLIMB, 0.3], [*FALL, 4.8], "other", "may be leaving"),
        ([*CLIMB, 0.9], [*FALL, 4.6], "took_off", "no takeoff was confirmed"),
        ([*CLIMB, 0.9, 1], [*FALL, 4.6, 4.5], "took_off", "at update 700"),
        ([*CLIMB, 0.9, 1, 0.1], [*FALL, 4.6, 4.5, 4.85], "other", "fell back"),
        ([*CLIMB, *[0.77, 0.78] * 3], [*FALL, *[4.6] * 6], "second_level", "since update 700"),
        ([*CLIMB, *[0.4] * 8], [*FALL, *[4.7] * 8], "second_level", "since update 700"),
        ([*CLIMB, *np.linspace(0.8, 0.835, 6)], [*FALL, *[4.6] * 6], "took_off", "0.835"),
        ([*CLIMB, *[0.97] * 6], [*FALL, *[4.6] * 6], "took_off", "0.970"),
        ([0.1] * 3, [5.5] * 3, "other", "learning rate of zero"),
        ([0.1] * 7, [5.5, *[5.49] * 6], "other", "hardly under"),
        ([0.1] * 7, [5.5, *[90] * 6], "other", "unstable"),
    ],
)
def test_where_a_run_from_scratch_ends(accuracy, loss, state, words):
    found = stage(accuracy, loss)
    assert found.state == state and words in found.reason


def test_divergence_is_no_plateau():
    found = stage([*CLIMB, 0], [*FALL, None], diverged=[False] * 7 + [True])
    assert (found.state, found.reason) == ("other", "it diverged by update 700")


def test_the_halves_are_compared_where_the_run_was_stuck():
    assert stuck(CLIMB, FALL) == (300, 600)
    assert stuck([*CLIMB, 0.9, 1], [*FALL, 4.6, 4.5]) == (300, 500)
    assert stuck([*CLIMB, *[0.77] * 6], [*FALL, *[4.6] * 6]) == (700, 1200)
    passed = stage([*CLIMB, *[0.77] * 6, 1], [*FALL, *[4.6] * 7])
    assert (passed.state, passed.second_level_from) == ("took_off", 700)
    assert stuck([*CLIMB, *[0.77] * 6, 1], [*FALL, *[4.6] * 7]) == (300, 500)


def test_a_curriculum_may_raise_the_evaluation_loss_and_must_be_learned():
    staged = dataclasses.replace(PLATEAU, prerequisites={"verbatim": 0.95}, ordinary_from=200)
    early = stage([0, 0.3], [5.5, 9], staged, train_loss=[None, 1], verbatim=[0, 1])
    unmet = stage(CLIMB, FALL, staged, verbatim=[0.7] * 7)
    assert (early.state, unmet.state) == ("before_plateau",) * 2 and "under 0.95" in unmet.reason


@pytest.mark.parametrize(
    ("accuracy", "loss", "takeoff", "began", "state"),
    [
        ([0.1, 0.1], [4.85, 4.85], None, "on_plateau", "on_plateau"),
        ([0.1, 0.1], [5.4, 5.3], None, "before_plateau", "before_plateau"),
        ([0.1, 0.01], [4.85, 5.5], None, "on_plateau", "other"),
        ([0.1, 0.9, 1], [4.85, 4.6, 4.5], 100, "on_plateau", "took_off"),
        ([0.1, 0.2, 0.4], [4.85, 4.8, 4.7], None, "on_plateau", "other"),
    ],
)
def test_where_a_branch_ends(accuracy, loss, takeoff, began, state):
    run, context = curve(accuracy, loss=loss), Context(PLATEAU.metric, takeoff, began=began)
    assert diagnose_curve(run, PLATEAU, context, arm="fix", seed=1, order=1).state == state
