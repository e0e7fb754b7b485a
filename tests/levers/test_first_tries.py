"""Any optax optimizer, freezing, re-initialising, `until`, and the logits in a loss."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
import two_layers
from helpers import Driver, assert_same_path, branch, flat, tiny

import plateau_jax as pj
from plateau_jax import keys
from plateau_jax.levers.arms import read_arms, resolve_arms

SCHEDULE = optax.warmup_cosine_decay_schedule(1e-4, 1e-3, 5, 40)
FROZEN = {"first": {"kernel": "trained"}, "second": {"kernel": "frozen"}}


def arms_of(experiment, *typed):
    return resolve_arms(read_arms(typed, "branch_test"), experiment)


def clipped(optimizer):
    return optax.chain(optax.clip_by_global_norm(0.02), optimizer)


def plain_loop(experiment, optimizer, params, updates):
    @jax.jit
    def step(params, state, update):
        key = keys.stream(jax.random.fold_in(keys.root("order", 1), update), "rows")
        batch = experiment.task.draw(key, experiment.batch_size, {})
        steps, state = optimizer.update(
            jax.grad(two_layers.loss)(params, batch, None), state, params
        )
        return optax.apply_updates(params, steps), state

    state = optimizer.init(params)
    for update in range(updates):
        params, state = step(params, state, update)
    return params


def test_an_optax_arm_takes_the_steps_of_a_plain_loop():
    own = clipped(optax.adamw(SCHEDULE, weight_decay=0.5))
    experiment = two_layers.experiment(own, learning_rate=SCHEDULE, weight_decay=0.5)

    def lion(rate, **more):
        return optax.lion(lambda count: SCHEDULE(count) * rate / 1e-3, **more)

    plain = {
        "optax:rule=adamw": own,
        "optax:rule=adamw,b2=0.5,weight_decay=0": clipped(optax.adam(SCHEDULE, b2=0.5)),
        "optax:rule=lion,lr=3e-4": clipped(lion(3e-4, weight_decay=0.5)),
        "optax:rule=lamb": clipped(optax.lamb(SCHEDULE, weight_decay=0.5)),
        pj.levers.Optimizer(lambda rate: optax.sgd(rate, 0.9)): clipped(optax.sgd(SCHEDULE, 0.9)),
    }
    driver = Driver(experiment, [branch(1, *arm.levers) for arm in arms_of(experiment, *plain)])
    state, _ = driver.run(20)
    start = driver.shared[0]
    for index, optimizer in enumerate(plain.values()):
        moved = flat(plain_loop(experiment, optimizer, start, 20)) - flat(start)
        ours = flat(state.params, index) - flat(start)
        assert np.linalg.norm(ours - moved) < 1e-3 * np.linalg.norm(moved)


def test_sgd_as_an_arm_is_the_control_under_clipping_and_a_sharp_schedule():
    schedule = optax.warmup_exponential_decay_schedule(0, 1e-2, 750, 200, 0.5)
    experiment = two_layers.experiment(clipped(optax.sgd(schedule)), learning_rate=schedule)
    (arm,) = arms_of(experiment, "optax:rule=sgd")
    driver = Driver(experiment, [branch(1), branch(1, *arm.levers)])
    control, treated = (flat(driver.run(300)[0].params, index) for index in (0, 1))
    assert_same_path(treated, control, flat(driver.shared[0]))


def test_only_the_chosen_weights_change():
    both = {"trained": optax.adam(1e-3), "frozen": optax.set_to_zero()}
    partly = two_layers.experiment(optax.multi_transform(both, FROZEN), learning_rate=1e-3)
    (lion,) = arms_of(partly, "optax:rule=lion")
    whole = two_layers.experiment()
    freeze, reinit = arms_of(whole, "freeze:leaves=s.+d/kernel", "reinit:leaves=first/")
    for experiment, arm, updates in [(partly, lion, 5), (whole, freeze, 5), (whole, reinit, 0)]:
        driver = Driver(experiment, [branch(1, *arm.levers)])
        params, start = driver.run(updates)[0].params, driver.shared[0]
        assert np.array_equal(params["second"]["kernel"][0], start["second"]["kernel"])
        assert (params["first"]["kernel"][0] != start["first"]["kernel"]).all()


def test_until_switches_an_arm_off_between_two_evaluations(tmp_path):
    experiment = two_layers.experiment()
    typed = ["rate:factor=4", pj.levers.Rate(4).until(15), "batch_size:until=15"]
    run = pj.train(experiment, arms=typed, cap=30, out=tmp_path)
    assert all(check.delivered is not False for check in run.details.checks)
    curves = run.to_frame().set_index(["arm", "update"])
    always, timed = (curves.loss[arm] for arm in ("rate:factor=4", "rate:factor=4,until=15"))
    assert always[10] == timed[10]
    assert curves.rate_gain["rate:factor=4,until=15"].tolist()[1:3] == pytest.approx([4, 4])
    assert curves.train_examples["batch_size:until=15"].tolist()[1:] == [16, 12, 8]


def test_label_smoothing_from_the_logits_is_that_of_optax():
    def smoothed(seen):
        labels = optax.smooth_labels(jax.nn.one_hot(seen.targets, seen.logits.shape[1]), 0.1)
        return optax.softmax_cross_entropy(seen.logits, labels).mean(where=seen.in_loss)

    def trained_on(seen):
        return seen.metrics["loss"] + seen.added_loss

    @dataclasses.dataclass(frozen=True)
    class Smooth(pj.Lever):
        name = "smooth"
        measures = (smoothed, trained_on)

        def loss(self, added, seen, now):
            uniform = -jax.nn.log_softmax(seen.logits).mean(where=seen.in_loss[:, None])
            return added + 0.1 * (uniform - seen.metrics["loss"])

    _, found = Driver(tiny(**{"model.init_std": 0.5}), [branch(1, Smooth())]).run(2)
    assert found["trained_on"] == pytest.approx(found["smoothed"], rel=1e-5)
    assert abs(found["trained_on"] - found["train_loss"]) > 1e-3


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        (["optax:rule=loin"], "Did you mean 'lion'"),
        (["optax:rule=clip"], "Unknown optimizer"),
        (["optax"], "name the optimizer"),
        (["optax:rule=adamw,beta2=0.9"], "Unknown argument of adamw.*b2"),
        (["optax:rule=lbfgs"], "cannot be used"),
        (["optax:rule=schedule_free_adamw"], "eval_params"),
        (["freeze"], "leaves=REGEX.*first/kernel"),
        (["freeze:leaves=third"], "no trained array.*first/kernel"),
        (["reinit:leaves=(first"], "no regular expression"),
        (["reinit:leaves=first,until=5"], "only once"),
        (["rate:until=0"], "until must be"),
        (["rate:until=5+grokfast"], "Write it last"),
        ([pj.levers.Optimizer(lambda r, b=b: optax.adam(r, b)) for b in (0.5, 0.9)], "label="),
    ],
)
def test_a_bad_arm_gets_its_fix(arms, message):
    with pytest.raises(pj.UsageError, match=message):
        arms_of(two_layers.experiment(), *arms)
