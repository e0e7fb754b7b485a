"""Optimizers that hold a random key, or other weights than those to be scored."""

import dataclasses

import chex
import jax
import optax
import pytest
import table_model
from helpers import metrics, stop_at

import plateau_jax as pj
from plateau_jax.engine.scoring import evaluate_once

SHORT = {"evaluation.every": 10}


def test_a_state_with_a_random_key_trains_as_a_plain_loop_and_resumes(tmp_path, monkeypatch):
    optimizer = optax.noisy_sgd(0.05, key=jax.random.key(3))
    experiment = table_model.experiment(optimizer).override(SHORT)
    first = table_model.train(optimizer, range(5))
    start = pj.Start(*first, update=5)
    options = {"experiment": experiment, "orders": 1, "cap": 20, "retention": 0}
    whole = pj.branch_test(start, "rate", out=tmp_path / "whole", **options)
    expected, _ = table_model.train(optimizer, range(5, 25), first, order=1)
    chex.assert_trees_all_close(whole.params("control", 1), expected, atol=1e-5)
    with monkeypatch.context() as patch, pytest.raises(pj.Stopped):
        stop_at(patch, 13)
        pj.branch_test(start, "rate", out=tmp_path / "parts", **options)
    assert metrics(pj.branch_test(start, "rate", out=tmp_path / "parts", **options)) == metrics(
        whole
    )


def test_a_schedule_free_optimizer_is_scored_at_its_average(tmp_path):
    optimizer = optax.contrib.schedule_free_sgd(0.5, b1=0.5)
    with pytest.raises(pj.UsageError, match="Give the experiment eval_params="):
        pj.check(table_model.experiment(optimizer))
    average = optax.contrib.schedule_free_eval_params
    experiment = table_model.experiment(optimizer, eval_params=average).override(SHORT)
    first = table_model.train(optimizer, range(5))
    options = {"experiment": experiment, "orders": 1, "cap": 10, "retention": 0, "out": tmp_path}
    with pytest.raises(pj.UsageError, match="keeps its own copy of the weights"):
        pj.branch_test(pj.Start(*first, update=5), "rate", **options)
    test = pj.branch_test(pj.Start(*first, update=5), "grokfast", **options)
    params, state = table_model.train(optimizer, range(5, 15), first, order=1)
    chex.assert_trees_all_close(test.params("control", 1), average(state, params), atol=1e-5)
    logged = test.to_frame().query("arm == 'control'").loss.iloc[-1]
    scored, trained = (
        evaluate_once(p, experiment)["loss"] for p in (average(state, params), params)
    )
    assert logged == pytest.approx(scored, rel=1e-5) and logged != pytest.approx(trained, rel=1e-4)


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.lookahead(optax.sgd(0.1), 5, 0.5)])
def test_one_that_does_not_fit_the_contract_is_told_so(optimizer):
    with pytest.raises(pj.UsageError, match="An optimizer is called as"):
        pj.check(table_model.experiment(optimizer))


def test_weights_to_evaluate_must_be_shaped_like_the_weights():
    experiment = table_model.experiment(optax.adam(0.05))
    with pytest.raises(pj.UsageError, match="a tree like the weights"):
        pj.check(dataclasses.replace(experiment, eval_params=lambda state, _: state))
