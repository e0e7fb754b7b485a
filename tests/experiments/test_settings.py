import dataclasses
import json

import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plateau_jax as pj
from plateau_jax import config
from plateau_jax.engine.stopping import parse_duration
from plateau_jax.experiments import presets
from plateau_jax.levers import arms as arm_names
from plateau_jax.levers.arms import resolve_arms
from plateau_jax.verdict.settings import Evaluation


def read_arms(arms):
    return arm_names.read_arms(arms, "branch_test")


@pytest.mark.parametrize("task", ["mqar", "graded"])
@pytest.mark.parametrize("size", ["small", "paper"])
def test_an_experiment_comes_back_from_json(task, size):
    experiment = pj.preset(task, size, {"model.qk_rank": 8, "baseline.seeds": [4, 2]})
    rebuilt = presets.rebuild(task, json.loads(json.dumps(experiment.describe())))
    assert vars(rebuilt.task) == vars(experiment.task)
    assert rebuilt.describe() == experiment.describe()


def test_settings_that_only_fit_together_can_change_together():
    model = pj.preset("mqar", "small", {"model.heads": 3, "model.width": 48.0}).model
    assert (model.heads, model.width, type(model.width)) == (3, 48, int)


@given(st.floats(1e-12, 1), st.floats(1.5, 1e20), st.sampled_from(["all", "hidden"]))
def test_a_printed_label_parses_back(lr, sightings, leaves):
    (arm,) = read_arms([[pj.levers.Repeats(sightings), pj.levers.FreshAdamW(lr, leaves)]])
    assert read_arms([arm.label]) == [arm]


def test_dose_lists_multiply_out_and_their_labels_keep_what_was_typed():
    assert [arm.label for arm in read_arms("muon:lr=1e-4/1e+0+sharpen:factor=4/12,fade=0")] == [
        f"muon:lr={lr}+sharpen:fade=0,factor={factor}" for lr in (0.0001, 1) for factor in (4, 12)
    ]


def test_default_doses_follow_the_experiment_and_typed_ones_are_literal():
    arms = read_arms(["control", "muon", "muon:lr=1e-3", "more_mentions"])
    resolved = resolve_arms(arms, pj.preset("graded", "paper"))
    assert [(arm.label, vars(arm.levers[0])) for arm in resolved] == [
        ("muon", {"lr": 3e-4}),
        ("muon:lr=0.001", {"lr": 1e-3}),
        ("more_mentions", {"mentions": 24}),
    ]


def test_a_relative_dose_needs_the_rate_of_an_optax_transform():
    experiment = dataclasses.replace(pj.preset(), optimizer=optax.sgd(0.1), weight_decay=0)
    with pytest.raises(pj.UsageError, match="pass learning_rate="):
        resolve_arms(read_arms("muon"), experiment)
    stated = dataclasses.replace(experiment, learning_rate=0.1)
    assert resolve_arms(read_arms("muon"), stated)[0].levers[0].lr == 0.3


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("9m", 540), ("1h30m", 5400), ("90", 90), (2.5, 2.5), (0, 0), (1e-05, 1e-05)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_an_added_setting_is_part_of_a_job_only_once_it_is_changed():
    @dataclasses.dataclass(frozen=True)
    class Later(Evaluation):
        smoothing: float = config.setting(0.0, added=True)

    before = dataclasses.replace(pj.preset(), evaluation=Evaluation())
    after = dataclasses.replace(before, evaluation=Later())
    assert after.identity() == before.identity() != after.describe()
    assert after.override({"evaluation.smoothing": 1}).identity()["evaluation.smoothing"] == 1


def test_bfloat16_is_refused_for_a_users_model():
    model = pj.Model.from_functions(lambda key: {}, lambda params, tokens: tokens)
    with pytest.raises(pj.UsageError, match="bfloat16 is for the built-in model"):
        dataclasses.replace(pj.preset(), model=model, precision="bfloat16")
