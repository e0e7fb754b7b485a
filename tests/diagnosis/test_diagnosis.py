import dataclasses

import numpy as np
import pytest
from helpers import curve

from plateau_jax.diagnosis.plateau import Levels, Plateau
from plateau_jax.diagnosis.results import diagnosis_of, stuck_stretch
from plateau_jax.diagnosis.rules import PlateauRule
from plateau_jax.diagnosis.states import classify
from plateau_jax.report.states import explain

PLATEAU = Plateau(Levels(0.1, 0.15, 900), PlateauRule(), hold=2, prerequisites={}, ordinary_from=0)
FALL, CLIMB = [5.5, 5.1, *[4.85] * 5], [0, 0.02, 0.05, *[0.1] * 4]


def stage(accuracy, loss, plateau=PLATEAU, **metrics):
    length = len(accuracy)
    run = curve(accuracy, loss=loss, arm=["control"] * length, seed=[1] * length, **metrics)
    standing = classify(run, plateau.facts())
    return diagnosis_of(standing, explain(standing))


def stuck(accuracy, loss):
    return stuck_stretch(stage(accuracy, loss), curve(accuracy, loss=loss))


@pytest.mark.parametrize(
    ("accuracy", "loss", "state", "words"),
    [
        ([0], [5.5], "before_plateau", "too short"),
        ([0, 0.01], [5.5, 5.49], "before_plateau", "too short"),
        ([0.1] * 7, [5.5, 5, 4.5, 4, 3.5, 3, 2.5], "before_plateau", "gone flat"),
        (CLIMB, FALL, "on_plateau", "levelled off at update 200"),
        ([0] * 7, FALL, "on_plateau", "accuracy is 0.000"),
        ([*CLIMB, 0.1], [*FALL, 4.95], "on_plateau", "levelled off at update 200"),
        ([*CLIMB, 0.3], [*FALL, 4.8], "improving", "may be leaving"),
        ([*CLIMB, 0.9], [*FALL, 4.6], "took_off", "no takeoff was confirmed"),
        ([*CLIMB, 0.9, 1], [*FALL, 4.6, 4.5], "took_off", "at update 700"),
        ([*CLIMB, 0.9, 1, 0.1], [*FALL, 4.6, 4.5, 4.85], "other", "fell back"),
        ([*CLIMB, *[0.77, 0.78] * 3], [*FALL, *[4.6] * 6], "second_level", "since update 700"),
        ([*CLIMB, *[0.4] * 8], [*FALL, *[4.7] * 8], "second_level", "since update 700"),
        ([*CLIMB, *np.linspace(0.8, 0.87, 6)], [*FALL, *[4.6] * 6], "took_off", "0.870"),
        ([*CLIMB, *[0.97] * 6], [*FALL, *[4.6] * 6], "took_off", "0.970"),
        ([0.1] * 7, [5.5, *[5.49] * 6], "before_plateau", "it was 5.5 and is 5.49"),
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
    ("accuracy", "loss", "began_stuck", "state"),
    [
        ([0.1, 0.1], [4.85, 4.85], True, "on_plateau"),
        ([0.1, 0.1], [5.4, 5.3], False, "before_plateau"),
        ([0.1, 0.01, 0.01], [4.85, 6.5, 6.5], True, "other"),
        ([0.1, 0.9, 1], [4.85, 4.6, 4.5], True, "took_off"),
        ([0.1, 0.2, 0.4], [4.85, 4.8, 4.7], True, "improving"),
    ],
)
def test_where_a_branch_ends(accuracy, loss, began_stuck, state):
    facts = PLATEAU.facts(began_stuck=began_stuck)
    assert classify(curve(accuracy, loss=loss), facts).state == state


def test_weights_that_stand_still_are_not_training():
    found = stage(CLIMB, FALL, stood_still=[0] * 4 + [1] * 3)
    assert found.state == "other" and "not training" in found.reason
