import dataclasses

import pytest
from helpers import curve

from plateau_jax.diagnosis.plateau import Levels, Plateau
from plateau_jax.diagnosis.rules import PlateauRule
from plateau_jax.diagnosis.seeds import measure_seed
from plateau_jax.diagnosis.states import classify

PLATEAU = Plateau(Levels(0.1, 0.15, 900), PlateauRule(), hold=2, prerequisites={}, ordinary_from=0)
LOSS = [5.5, 5.1, 4.86, 4.85, 4.85, 4.85, 4.84, 4.75, 4.6, 4.57]
ACCURACY = [0.0, 0.01, 0.02, 0.05, 0.1, 0.11, 0.17, 0.4, 0.9, 1.0]
TYPICAL = curve(ACCURACY, loss=LOSS)
STUCK = curve([0, *[0.1] * 9], loss=[5.5, *[4.85] * 9])


def states(run, plateau=PLATEAU):
    return [classify(run.until(update), plateau.facts()).checkpoint_state for update in run.updates]


def test_a_typical_run_is_on_the_plateau_from_its_flat_loss_until_it_rises():
    expected = ["before_plateau"] * 4 + ["on_plateau"] * 3 + ["rising"] + ["took_off"] * 2
    assert states(TYPICAL) == expected
    assert (
        vars(measure_seed("control", 1, TYPICAL, PLATEAU)).items()
        >= {
            "loss_flat_from": 200,
            "plateau_start": 400,
            "takeoff": 800,
            "final": 1.0,
            "status": "took_off",
        }.items()
    )


@pytest.mark.parametrize("loss", [[5.5] * 6, [5.5, 5, 4.5, 4, 3.5, 3], [5.5, 6, 7, 7, 7, 7]])
def test_a_loss_that_never_fell_or_never_settled_is_no_plateau(loss):
    assert "on_plateau" not in states(curve([0.1] * 6, loss=loss))


def test_a_fall_after_takeoff_an_unconfirmed_rise_and_divergence_are_past_the_plateau():
    fell = curve([0, 0.9, 0.9, 0.1, 0.1, 0.1], loss=[5.5, 4, 4, 4.85, 4.85, 4.85])
    assert states(fell)[-1] == states(TYPICAL.until(800))[-1] == "took_off"
    diverged = curve([0, 0.0], loss=[5.5, None], diverged=[False, True])
    assert (
        states(diverged)[-1] == measure_seed("control", 1, diverged, PLATEAU).status == "diverged"
    )


def test_the_curriculum_must_be_over_and_its_prerequisite_met():
    staged = dataclasses.replace(PLATEAU, prerequisites={"verbatim": 0.95}, ordinary_from=200)
    run = curve([0.1] * 6, loss=[5.5, *[2] * 5], verbatim=[0, 1, 1, 0.9, 0.95, None])
    assert [state == "on_plateau" for state in states(run, staged)] == [0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("curves", "preferred", "chosen"),
    [
        ({1: TYPICAL, 2: STUCK}, 500, (1, 500)),
        ({1: TYPICAL, 2: STUCK, 3: STUCK}, 800, (2, 800)),
        ({1: TYPICAL}, 900, (1, 600)),
        ({1: TYPICAL}, 100, (1, 400)),
        ({1: TYPICAL.until(300)}, 300, None),
    ],
)
def test_choosing_a_checkpoint(curves, preferred, chosen):
    saved = [(seed, update) for seed, run in curves.items() for update in run.updates.tolist()]
    assert PLATEAU.choose_checkpoint(curves, saved, preferred) == chosen
