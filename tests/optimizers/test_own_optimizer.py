"""The control is the user's training, continued, and an optimizer arm keeps all but its rule."""

import itertools

import chex
import jax
import numpy as np
import optax
import pytest
import table_model
from helpers import Driver, branch, ready

import plateau_jax as pj
from plateau_jax.engine.checkpoints import select

FIRST, LAST = 7, 27  # the branch point falls inside an accumulation
FEATURES = ("schedule", "clipping", "injected", "accumulating", "frozen")
DECAYED = {"table": True, "other": True, "bias": False}


def cases(count):
    """All features, each alone, and seeded draws of the rest."""
    subsets = [s for size in range(2, 5) for s in itertools.combinations(FEATURES, size)]
    drawn = [subsets[index] for index in np.random.default_rng(0).permutation(len(subsets))]
    quick = [FEATURES, *drawn[:count]]
    slow = [(), *((feature,) for feature in FEATURES), *drawn[count:]]
    return [
        pytest.param(each, id="+".join(each), marks=[pytest.mark.slow] * (each in slow))
        for each in quick + slow
    ]


def build(features, rule=None, peak=0.02):
    """An optimizer with these features around `rule`, and what a user states about it."""
    rate = optax.warmup_cosine_decay_schedule(0, peak, 4, 40) if "schedule" in features else peak

    def adamw(learning_rate):
        return optax.adamw(learning_rate, b2=0.9, weight_decay=0.1, mask=DECAYED)

    def make(learning_rate):
        optimizer = (rule or adamw)(learning_rate)
        if "clipping" in features:
            optimizer = optax.chain(optax.clip(0.01), optimizer)
        return optimizer

    optimizer = optax.inject_hyperparams(make)(rate) if "injected" in features else make(rate)
    if "frozen" in features:
        still = {"table": False, "other": True, "bias": False}
        optimizer = optax.chain(optimizer, optax.masked(optax.set_to_zero(), still))
    stated = {"learning_rate": rate}
    if "accumulating" in features:
        optimizer, stated["accumulate"] = optax.MultiSteps(optimizer, 3), 3
    return optimizer, stated


def without_moments(state):
    def is_adam(node):
        return isinstance(node, optax.ScaleByAdamState)

    def clear(node):
        return jax.tree.map(np.zeros_like, node) if is_adam(node) else node

    return jax.tree.map(clear, state, is_leaf=is_adam)


@pytest.mark.parametrize("features", cases(1))
def test_the_control_is_a_plain_loop_that_restarts_only_if_asked(features, tmp_path):
    optimizer, stated = build(features)
    params, state = table_model.train(optimizer, range(FIRST))
    if "injected" in features and "schedule" not in features:  # the user lowered it on the way
        state = optax.tree.set(state, learning_rate=np.float32(0.004))
    saved = table_model.save(tmp_path / "saved", params=params, opt_state=state, step=FIRST)
    options = {"experiment": table_model.experiment(optimizer, **stated), "orders": 1}
    for restarts, start in {True: without_moments(state), False: state}.items():
        options |= {
            "out": tmp_path / str(restarts),
            "settings": {"test.fresh_optimizer": restarts or None},
        }
        test = pj.branch_test(saved, "muon", cap=20, retention=0, **options)
        expected, _ = table_model.train(optimizer, range(FIRST, LAST), (params, start), order=1)
        chex.assert_trees_all_close(test.params("control", 1), expected, rtol=1e-7, atol=2e-6)
        assert test.result["fresh_optimizer"] == restarts
    assert not any(check["delivered"] is False for check in test.result["checks"])
    assert test.result["doses"]["muon"]["muon"]["lr"] in (0.06, 0.012)


def muon_by_hand(learning_rate):
    """Three times the rate on the two matrices, and AdamW as it was on the bias."""
    rules = {
        "hidden": optax.chain(pj.muon(learning_rate, weight_decay=0.1), optax.scale(3)),
        "rest": optax.adamw(learning_rate, b2=0.9, weight_decay=0),
    }
    return optax.partition(rules, {"table": "hidden", "other": "hidden", "bias": "rest"})


@pytest.mark.parametrize("features", cases(0))
def test_an_optimizer_arm_is_the_same_loop_with_its_rule_swapped_in(features):
    optimizer, stated = build(features)
    experiment = table_model.experiment(optimizer, **stated)
    arms = [ready(experiment, name) for name in ("muon", "fresh_adamw", "fresh_adamw:lr=0.02")]
    driver = Driver(experiment, [branch(1, *levers) for levers in (*arms, ())])
    found, params = driver.run(LAST)[0].params, driver.shared[0]
    for index, swapped in enumerate([build(features, muon_by_hand), build(features, peak=0.06)]):
        start = params, swapped[0].init(params)
        expected, _ = table_model.train(swapped[0], range(LAST), start, order=1)
        chex.assert_trees_all_close(select(found, index), expected, rtol=1e-7, atol=2e-4)
    chex.assert_trees_all_equal(select(found, 2), select(found, 3))


@pytest.mark.parametrize("momentum", [None, 0.9])
def test_a_fresh_adamw_beside_sgd_gets_the_clipped_gradients(momentum):
    def clipped(rule):
        return optax.chain(optax.clip(0.01), rule)

    schedule = optax.linear_schedule(1.0, 0.1, 20)
    optimizer = clipped(optax.sgd(schedule, momentum))
    experiment = table_model.experiment(optimizer, learning_rate=schedule)
    driver = Driver(experiment, [branch(1, *ready(experiment, "fresh_adamw:lr=0.05"))])
    swapped, params = clipped(optax.adam(lambda count: schedule(count) / 20)), driver.shared[0]
    expected, _ = table_model.train(swapped, range(20), (params, swapped.init(params)), order=1)
    state, _ = driver.run(20)
    chex.assert_trees_all_close(select(state.params, 0), expected, rtol=1e-7, atol=1e-4)


def test_no_built_in_lever_moves_a_frozen_leaf():
    experiment = table_model.experiment(build(["frozen"])[0])
    arms = [ready(experiment, name) for name in ("nudge", "shrink_perturb", "weight_noise")]
    driver = Driver(experiment, [branch(1, *levers) for levers in arms])
    assert (driver.run(3)[0].params["other"] == driver.shared[0]["other"]).all()


def test_adam_is_told_from_its_kin_and_its_settings_are_found():
    clipped = optax.chain(optax.clip_by_global_norm(0.25), optax.adamw(3e-3, 0.8, 0.95, 1e-3))
    behaviour = table_model.experiment(clipped).behaviour
    assert behaviour.adam == pytest.approx((3e-3, 0.8, 0.95, 1e-3), rel=2e-3)
    assert behaviour.trained["table"].decay == pytest.approx(1e-4, rel=2e-3)
    for kin in (optax.nadam, optax.adamax, optax.yogi):
        assert not table_model.experiment(kin(0.01)).behaviour.is_adam


COSINE = optax.cosine_decay_schedule(0.01, 1000)
REFUSED = {
    "hides a schedule.*learning_rate=SCHEDULE": (optax.adam(COSINE), {"learning_rate": 0.01}),
    "is not the schedule": (
        optax.adam(COSINE),
        {"learning_rate": optax.cosine_decay_schedule(0.01, 2000)},
    ),
    "accumulate=4": (optax.MultiSteps(optax.adam(0.01), 4), {}),
    "weight_decay=": (optax.lion(0.01, weight_decay=0.1), {}),
    "follows the loss": (optax.chain(optax.adam(0.01), optax.contrib.reduce_on_plateau()), {}),
    "clips or accumulates for": (optax.chain(optax.adam(0.01), optax.clip(0.004)), {}),
    "clips or accumulates": (optax.chain(optax.clip(1.0), optax.rmsprop(0.01)), {}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_an_arm_cannot_follow_is_refused_with_what_to_state(cause):
    optimizer, stated = REFUSED[cause]
    with pytest.raises(pj.UsageError, match=cause):
        ready(table_model.experiment(optimizer, **stated), "muon:lr=0.01")
