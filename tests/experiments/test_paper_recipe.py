"""The settings of the `paper` recipe, and folders that were begun on the recipe before it."""

import dataclasses
import json

import jax
import numpy as np
import optax
import pytest
from helpers import TINY, TINY_TASKS, Driver, branch, flat, metrics, ready, tiny

import plateau_jax as pj
from plateau_jax import keys
from plateau_jax.optimizers import AdamW

FIRST = {"model.tied_embeddings": False, "optimizer.warmup": 0, "optimizer.weight_decay": 0.01}
SMALL_PAPER = TINY | TINY_TASKS["mqar"] | {"model.heads": 2}


def test_the_warm_up_is_linear_and_then_flat():
    optimizer = AdamW(0.1, weight_decay=0, warmup=4).transform()
    params = np.zeros(1, "float32")
    state, steps = optimizer.init(params), []
    for _ in range(6):
        step, state = optimizer.update(np.ones(1, "float32"), state, params)
        steps.append(-step.item())
    assert steps == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1, 0.1], rel=1e-4)


def test_optimizer_arms_follow_the_warm_up_as_they_follow_a_stated_schedule():
    built_in = tiny(**{"optimizer.warmup": 8, "optimizer.learning_rate": 1e-3})
    schedule = optax.linear_schedule(1e-3 / 8, 1e-3, 7)
    stated = dataclasses.replace(
        built_in, optimizer=optax.adamw(schedule, weight_decay=0.01), learning_rate=schedule
    )

    def weights(experiment):
        arms = [ready(experiment, arm) for arm in ("muon", "fresh_adamw", "weight_decay:decay=5")]
        driver = Driver(experiment, [branch(1, *levers) for levers in arms])
        return flat(driver.run(5)[0].params)

    np.testing.assert_allclose(weights(built_in), weights(stated), atol=2e-6)


@pytest.mark.parametrize("loss_on", ["answers", "names", "all"])
def test_the_graded_loss_covers_what_its_setting_says(loss_on):
    task = tiny("graded", **{"task.loss_on": loss_on, "task.entity_mix": [(2, 6, 1)]}).task
    (rows,) = jax.device_get(jax.jit(lambda: task.draw(keys.root("rows"), 16, task.knobs()))())
    expected = {
        "answers": rows.is_answer,
        "names": rows.is_real & (rows.tokens < task.names),
        "all": rows.is_real & (np.arange(rows.tokens.shape[1]) > 0),
    }[loss_on]
    np.testing.assert_array_equal(rows.in_loss, expected)
    assert np.take_along_axis(rows.in_loss, rows.slots, axis=1).sum() == expected.sum()
    assert rows.tokens[rows.in_loss].max() < task.output_size


def test_a_run_of_the_first_recipe_resumes_and_is_branched_from_with_its_own_settings(tmp_path):
    def train(out, cap, settings):
        return pj.train(preset="paper", settings=SMALL_PAPER | settings, cap=cap, out=out)

    old = train(tmp_path / "old", 10, FIRST)
    config = old.config
    for path in ("model.tied_embeddings", "optimizer.warmup"):  # release 0.2.0 had neither
        del config["experiment"][path]
    (old.path / "config.json").write_text(json.dumps(config))

    test = pj.branch_test(
        f"{old.path}:seed=1,update=10", "rate", cap=10, retention=0, out=tmp_path / "test"
    )
    assert {path: test.config["experiment"][path] for path in FIRST} == FIRST
    assert metrics(train(old.path, 20, {})) == metrics(train(tmp_path / "whole", 20, FIRST))
    assert train(tmp_path / "new", 10, {}).config["experiment"]["model.tied_embeddings"]


def test_campaigns_of_two_recipes_are_never_joined(tmp_path):
    old = tmp_path / "old"
    old.mkdir()
    job = {"kind": "reproduce", "preset": "paper"}
    (old / "config.json").write_text(json.dumps({"format": 1, "plateau_jax": "0.2.0", "job": job}))
    with pytest.raises(pj.UsageError, match="recipe"):
        pj.reproduce(preset="paper", join=[old], out=tmp_path / "new")
