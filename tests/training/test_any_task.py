"""`Experiment.from_loss` and `Start`, as a researcher uses them."""

import json
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from helpers import assert_same_path, flat

import plateau_jax as pj
from plateau_jax.engine.scoring import evaluate_once

X = np.random.default_rng(0).normal(size=(48, 3))
QUICK = {"evaluation.every": 5, "evaluation.rows": 16}


def sample(key):
    x = jax.random.normal(key, (3,))
    return x, x.sum()


def squared_error(params, batch, key):
    x, y = batch
    return jnp.square(x @ (params["u"] * params["v"]) - y).mean()


def lines(**changes):
    """A product of two small weights, which sits at a saddle for about 100 updates."""
    given = {
        "init": lambda key: {"u": jnp.full(3, 1e-3), "v": jnp.full(3, 1e-3)},
        "loss": squared_error,
        "sample": sample,
        "optimizer": optax.sgd(0.03),
        "metric": pj.Metric("loss", goal=0.0),
        "batch_size": 16,
    }
    return pj.Experiment.from_loss(**given | changes).override(QUICK)


def test_a_falling_metric_goes_through_every_command(tmp_path):
    experiment = lines().override({"baseline.checkpoint_every": 10, "baseline.branch_at": 20})
    run = pj.train(experiment, seeds=[1], cap=200, out=tmp_path / "run")
    assert 90 <= run.details.runs[0].takeoff <= 140
    diagnosis = pj.diagnose(run, out=tmp_path / "diagnosis")
    assert "its loss was flat at 4.27" in repr(diagnosis) and "rate:factor=3" in repr(diagnosis)

    limits = {"cap": 200, "retention": 30, "settings": {"test.keep_every": 50}}
    test = pj.branch_test(run, "rate", out=tmp_path / "test", **limits)
    assert test.details.branch_point.state == "on_plateau"
    assert test.verdicts[0].outcome == "pass"
    assert "accuracy" not in repr(test) + repr(run) + repr(diagnosis)
    assert test.plot().axes[0].get_ylabel() == "loss"
    assert pj.pool([test.path], out=tmp_path / "pool").verdicts[0].reason == test.verdicts[0].reason
    other = shutil.copytree(test.path, tmp_path / "other")  # as if another machine had run it
    rounded = test.result | {"threshold": test.details.threshold + 1e-7}
    (other / "result.json").write_text(json.dumps(rounded))
    assert len(pj.pool([test.path, other], out=tmp_path / "both").details.tests) == 1
    assert pj.diagnose(test, out=tmp_path / "again").diagnoses[0]["state"] == "took_off"
    judged = pj.judge(test, out=tmp_path / "judged")
    assert judged.verdicts[0].reason == test.verdicts[0].reason
    sooner = pj.judge(test, threshold=1.8 * test.details.threshold, out=tmp_path / "sooner")
    assert sooner.branches[0].takeoff < test.branches[0].takeoff

    loaded = pj.load(test.path, experiment)
    losses = test.to_frame().set_index(["arm", "order", "update"]).loss
    takeoff = test.branches[4].takeoff
    for arm, asked, update in (("rate", "takeoff", takeoff), ("control", 50, 50)):
        loss = evaluate_once(loaded.params(arm, 2, asked), experiment)["loss"]
        assert loss == pytest.approx(losses[arm, 2, update], rel=1e-4)
    with pytest.raises(pj.UsageError, match="no weights at update"):
        loaded.params("control", 2, takeoff)
    with pytest.raises(pj.UsageError, match="taken off"):
        pj.branch_test(pj.Start(test.params("rate", 1), update=9), "rate", experiment=experiment)


def test_only_weights_that_do_not_move_have_stood_still(tmp_path):
    params = {"u": np.full(3, 1e-6, "f"), "v": np.full(3, 1e-6, "f")}
    experiment = lines(optimizer=optax.sgd(lambda step: 0.03 * (step < 20)))
    limits = {"orders": 1, "cap": 30, "retention": 0, "out": tmp_path}
    test = pj.branch_test(pj.Start(params, update=0), "placebo", experiment=experiment, **limits)
    assert test.to_frame().loss.nunique() == 1  # at a saddle, float32 hides the training
    assert [branch.still_in_wait for branch in test.branches] == [10, 10]


def test_undoing_weights_that_are_worse_than_untrained_is_no_takeoff(tmp_path):
    experiment = lines(optimizer=optax.sgd(1e-6), learning_rate=1e-6)
    start = pj.Start({"u": np.full(3, 5.0), "v": np.full(3, 5.0)}, update=jnp.int32(0))
    limits = {"orders": 1, "cap": 500, "retention": 0, "out": tmp_path}
    test = pj.branch_test(start, "weight_decay:decay=1000", experiment=experiment, **limits)
    assert test.branches[1].final < test.to_frame().loss[0] / 4
    assert test.details.threshold < 3 and test.branches[1].takeoff is None


def test_a_start_after_a_huge_first_fall_has_not_taken_off(tmp_path):
    def loss(params, batch, key):
        return squared_error(params, batch, key) + jnp.square(params["bias"] - 15)

    small = {"u": jnp.full(3, 1e-3), "v": jnp.full(3, 1e-3)}
    experiment = lines(init=lambda key: small | {"bias": 0.0}, loss=loss)
    start = pj.Start(small | {"bias": 15.0}, update=100)
    assert "Checkpoint" in pj.branch_test(start, "rate", experiment=experiment, dry_run=True)


def test_each_lever_is_the_optax_loop_that_it_claims_to_be(tmp_path):
    schedule = optax.linear_schedule(0.01, 0.001, 40)
    data = (X[:16], X[:16].sum(1)), (X[16:], X[16:].sum(1))  # one batch, so that no order matters

    def adamw(factor=1, decay=0.1):
        return optax.adamw(lambda step: factor * schedule(step), weight_decay=decay)

    def train(optimizer, params, state, updates, gain=0):
        slow = None
        for _ in range(updates):
            gradients = jax.jit(jax.grad(squared_error))(params, data[0], None)
            slow = jax.tree.map(lambda s, g: 0.8 * s + 0.2 * g, slow or gradients, gradients)
            gradients = optax.tree.add_scale(gradients, gain, slow)
            steps, state = optimizer.update(gradients, state, params)
            params = optax.apply_updates(params, steps)
        return params, state

    fresh = {"u": jnp.full(3, 0.1), "v": jnp.full(3, 0.2)}
    start = train(adamw(), fresh, adamw().init(fresh), 5)
    loops = {
        "control": train(adamw(), *start, 10),
        "rate:factor=0.5": train(adamw(factor=0.5), *start, 10),
        "weight_decay:decay=2": train(adamw(decay=2), *start, 10),
        "grokfast:gain=3,momentum=0.8": train(adamw(), *start, 10, gain=3),
    }
    experiment = lines(sample=None, data=data, optimizer=adamw(), learning_rate=schedule)
    limits = {"orders": 2, "cap": 10, "retention": 0, "out": tmp_path}
    arms = [*list(loops)[1:], "batch_size:size=4"]
    test = pj.branch_test(pj.Start(*start, update=5), arms, experiment=experiment, **limits)
    for arm, (params, _) in loops.items():
        assert_same_path(flat(test.params(arm, 1)), flat(params), flat(start[0]))
    assert {check.delivered for check in test.details.checks} - {None} == {True}


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(1)(x)[0]


class NnxModel(nnx.Module):
    def __init__(self, key):
        self.out = nnx.Linear(3, 1, rngs=nnx.Rngs(key))

    def __call__(self, x):
        return self.out(x)[0]


class EquinoxModel(eqx.Module):
    """It is written for one example, as is usual there, with the tap under the caller's vmap."""

    query: jax.Array
    out: eqx.nn.MLP
    order: jax.Array

    def __init__(self, key):
        self.query = jnp.ones(())
        self.out = eqx.nn.MLP(3, "scalar", 4, 1, key=key)
        self.order = jax.random.permutation(key, 3)

    def __call__(self, x):
        weights = pj.tap(self.query * jnp.outer(x, x)[None], causal=False)
        return self.out(weights[0] @ x[self.order])


MODELS = {
    "linen": (lambda key: LinenModel().init(key, X[0]), LinenModel().apply, "rate"),
    "nnx": (NnxModel, lambda model, x: model(x), "rate"),
    "equinox": (EquinoxModel, lambda model, x: model(x), "sharpen"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_comes_back_in_its_own_type(kind, tmp_path):
    init, apply, arm = MODELS[kind]

    def loss(model, batch, key):
        return jnp.square(jax.vmap(lambda x: apply(model, x))(batch[0]) - batch[1]).mean()

    held_out = X[32:], X[32:].sum(1)
    experiment = lines(init=init, loss=loss, sample=None, data=((X[:32], X[:32].sum(1)), held_out))
    model = init(jax.random.key(5))
    limits = {"orders": 1, "cap": 5, "retention": 0, "out": tmp_path}
    test = pj.branch_test(pj.Start(model, update=0), arm, experiment=experiment, **limits)
    trained = test.params("control", 1)
    assert type(trained) is type(model)
    logged = test.to_frame().query("arm == 'control'").loss.iloc[[0, -1]].tolist()
    assert logged == pytest.approx(
        [float(loss(m, held_out, None)) for m in (model, trained)], rel=1e-4
    )
    assert {check.delivered for check in test.details.checks} - {None} == {True}


def test_an_nnx_optimizer_gives_its_moments(tmp_path):
    def loss(model, batch, key):
        return jnp.square(model.out(batch[0])[:, 0] - batch[1]).mean()

    data = X[:16], X[:16].sum(1)
    model, adam = NnxModel(jax.random.key(0)), optax.adam(0.01)
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    for update in range(8):
        if update == 3:
            start, first = pj.Start(model, optimizer, update=3), flat(nnx.state(model))
        optimizer.update(model, nnx.grad(loss)(model, data, None))
    experiment = lines(init=NnxModel, loss=loss, sample=None, data=(data, data), optimizer=adam)
    limits = {"orders": 1, "cap": 5, "retention": 0, "out": tmp_path}
    test = pj.branch_test(start, "rate", experiment=experiment, **limits)
    assert_same_path(flat(nnx.state(test.params("control", 1))), flat(nnx.state(model)), first)


def with_metrics(**metrics):
    return lambda params, batch, key: (squared_error(params, batch, key), metrics)


BAD = {
    "is no scalar": {"loss": lambda params, batch, key: batch[0] @ params["u"]},
    "'r2' is missing": {"metric": pj.Metric("r2", 0.9)},
    "r2 of untrained weights is not finite": {
        "metric": pj.Metric("r2", 0.9),
        "loss": with_metrics(r2=np.nan),
    },
    "wrong side of the start": {"metric": pj.Metric("loss", 50)},
    "unequal lengths: 48, 47": {"sample": None, "data": ((X, X[1:, 0]), (X, X[:, 0]))},
    "State what decides takeoff": {"metric": None},
    "Give either sample=": {"data": (X, X)},
    "key is None in evaluation": {"loss": lambda params, batch, key: jax.random.normal(key)},
    "flat dictionary": {"loss": with_metrics(norms={"u": 1.0})},
    "params alone": {
        "init": lambda key: TrainState.create(apply_fn=0, params={"u": X}, tx=optax.sgd(1))
    },
    "called update": {"loss": with_metrics(update=1.0)},
    "batch statistics": {
        "init": lambda key: linen.BatchNorm(use_running_average=False).init(key, X)
    },
    "eqx.nn.State": {"init": lambda key: eqx.nn.BatchNorm(3, "batch", mode="batch")},
    "keeps batch statistics": {
        "init": lambda key: nnx.BatchNorm(3, rngs=nnx.Rngs(key)),
        "loss": lambda model, batch, key: model(batch[0]).mean() + 1,
    },
}


@pytest.mark.parametrize("message", BAD)
def test_check_names_what_is_wrong(message):
    with pytest.raises(pj.UsageError, match=message):
        pj.check(lines(**BAD[message]))


@pytest.mark.parametrize(
    ("arm", "message"),
    [("repeats", "mqar"), ("sharpen", "pj.tap"), ("supervise_attention", "roles|pj.tap")],
)
def test_a_lever_that_the_task_cannot_take_is_named(arm, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.branch_test(arms=arm, experiment=lines(), dry_run=True)


def test_a_start_must_fit_its_experiment():
    params = {"u": np.ones(3), "v": np.ones(3)}
    moments = optax.adam(0.1).init(params)
    for start, message in (
        (pj.Start({"u": np.ones(3), "v": np.ones(4)}, update=1), r"v has shape \(4,\)"),
        (pj.Start(params, moments, update=1), "does not fit the optimizer"),
    ):
        with pytest.raises(pj.UsageError, match=message):
            pj.branch_test(start, "rate", experiment=lines())
    with pytest.raises(pj.UsageError, match="in memory"):
        pj.branch_test(pj.Start(params, update=1), "rate")
    with pytest.raises(pj.UsageError, match="update=2000"):
        pj.Start(params, moments)


def noisy_weight(loss, optimizer, **more):
    return pj.Experiment.from_loss(
        init=lambda key: {"w": jnp.zeros((2, 2))},
        loss=loss,
        sample=jax.random.normal,
        optimizer=optimizer,
        metric=pj.Metric("accuracy", goal=1.0),
        **more,
    ).override({"evaluation.every": 20, "test.cap": 2000, "test.retention": 100})


def at_zero(experiment):
    return pj.Start(experiment.init(jax.random.key(0))[0], update=0)


def test_a_larger_batch_is_charged_for_its_examples(tmp_path):
    def loss(params, batch, key):
        weight = params["w"].mean()
        noise = 30 * batch.mean() * (weight - jax.lax.stop_gradient(weight))
        return 9 - weight + noise, {"accuracy": 0.1 + 0.9 * jax.nn.sigmoid(20 * (weight - 1.5))}

    experiment = noisy_weight(loss, optax.adam(1e-2), batch_size=16)
    test = pj.branch_test(
        at_zero(experiment), "batch_size:size=256", experiment=experiment, out=tmp_path
    )
    (verdict,) = test.verdicts
    assert verdict.separated and (verdict.unit, verdict.reading) == ("examples", "harms")


def test_a_fresh_optimizer_is_compared_with_the_run_left_alone(tmp_path):
    def loss(params, batch, key):  # an early burst of gradient leaves Adam's steps small
        weight = params["w"].mean()
        pull = (1 + batch.mean()) * weight + 100 * jnp.minimum(weight, 0.1)
        return 20 - pull, {"accuracy": 0.1 + 0.9 * jax.nn.sigmoid(20 * (weight - 2))}

    experiment = noisy_weight(loss, optax.adam(1e-2, b2=0.9999), learning_rate=1e-2)
    start = pj.train(experiment, seeds=[1], cap=100, out=tmp_path / "run").checkpoint(1, 100)
    test = pj.branch_test(start, "fresh_adamw:lr=5e-3", out=tmp_path / "test")
    assert test.verdicts[0].outcome == "pass" and not test.details.fresh_optimizer
