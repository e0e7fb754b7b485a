"""Recipes from scratch: who learned, when, and at what cost."""

import numpy as np
import pytest
from helpers import curve, tiny

import plateau_jax as pj
from plateau_jax.diagnosis.plateau import Levels, Plateau
from plateau_jax.diagnosis.rules import PlateauRule
from plateau_jax.diagnosis.seeds import measure_recipe, measure_seed

PLATEAU = Plateau(Levels(0.39, 0.39, 500), PlateauRule(), 3, {"verbatim_accuracy": 0.95}, 20_000)


def seed(learned_at, level=0.39):
    updates = np.arange(0, 60_001, 2000)
    accuracy = np.where(updates >= (learned_at or np.inf), 0.99, level)
    ones = np.ones(len(updates))
    return curve(accuracy, 2000, verbatim_accuracy=updates / 1e5, movement=ones, weight_rms=ones)


def test_the_posts_seeds_give_its_eightfold_saving():
    def cost(*curves):
        runs = [measure_seed("a", 1, each, PLATEAU) for each in curves]
        return vars(measure_recipe(runs, curves, 1 / 35.5))

    adamw, muon = cost(seed(48_000), seed(None), seed(None)), cost(*[seed(22_000)] * 3)
    assert (adamw["learned"], adamw["first_learned"], muon["learned"]) == (1, 48_000, 3)
    assert adamw["seconds_per_learned"] == pytest.approx(168_000 / 35.5)
    assert round(adamw["seconds_per_learned"] / muon["seconds_per_learned"]) == 8
    assert cost(seed(None))["seconds_per_learned"] is None


def test_a_second_level_is_a_takeoff_and_is_not_learning():
    stalled = measure_seed("a", 1, seed(None, level=0.77), PLATEAU)
    assert stalled.takeoff is not None and stalled.learned_at is None
    assert stalled.ends == {"verbatim_accuracy": 0.6}
    assert stalled.at_switch == {"verbatim_accuracy": 0.2}


@pytest.mark.slow
def test_a_comparison_reports_movement_norms_buckets_and_each_recipes_own_time(tmp_path):
    changes = {"task.reported_buckets": [(4, 6)], "task.verbatim_until": 10, "evaluation.every": 5}
    experiment = tiny("graded", **changes | {"baseline.checkpoint_every": 5, "model.qk_rank": 4})
    run = pj.train(experiment, arms="fresh_adamw", seeds=[1], cap=20, out=tmp_path)
    control, faster = run.result["recipes"]
    assert faster["movement"] / control["movement"] == pytest.approx(3, rel=0.3)
    assert min(control["seconds_per_update"], faster["seconds_per_update"]) > 0
    hidden = run.checkpoint(1, 20).params()["block_0"]
    weights = np.concatenate([v["kernel"].ravel() for v in hidden.values() if "kernel" in v])
    assert control["last_weight_rms"] == pytest.approx(np.sqrt(np.mean(weights**2)), rel=0.05)
    assert all(text in str(run) for text in ("restatement 4-6", "verbatim at the switch", "0 of 1"))
