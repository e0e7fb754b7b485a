"""Users' models behind the adapters, and the tap."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Driver, assert_same_path, branch, flat, tiny

import plateau_jax as pj
from plateau_jax import keys
from plateau_jax.models.tap import Scores, attend

VOCAB = tiny().task.vocab_size
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(3, 9))
EVERYWHERE = np.broadcast_to(np.arange(9), TOKENS.shape)


def init(key):
    shapes = {"embed": (VOCAB, 8), "query": (8, 8), "value": (8, 8), "head": (8, VOCAB)}
    each = jax.random.split(key, 4)
    return {n: jax.random.normal(k, s) / 3 for (n, s), k in zip(shapes.items(), each, strict=True)}


def functions(rate=0.0, softmax=pj.tap):
    def apply(params, tokens, key=None):
        x = params["embed"][tokens]
        x += softmax(x @ params["query"] @ x.mT) @ x @ params["value"]
        if key is not None:
            x *= jax.random.bernoulli(key, 1 - rate, x.shape)
        return x @ params["head"]

    return pj.Model.from_functions(init, apply, parts={"match": "query", "copy": "value"})


class Net(nn.Module):
    rate: float
    attention_fn: object = pj.tapped_attention

    @nn.compact
    def __call__(self, tokens, deterministic):
        x = nn.Embed(VOCAB, 8)(tokens)
        attention = nn.MultiHeadDotProductAttention(2, attention_fn=self.attention_fn)
        x += attention(x, mask=nn.make_causal_mask(tokens))
        return nn.Dense(VOCAB)(nn.Dropout(self.rate)(x, deterministic))


def linen(rate=0.0):
    return pj.Model.from_linen(Net(rate))


def with_nnx(rate=0.0):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Module(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.head = nnx.Embed(VOCAB, 8, rngs=rngs), nnx.Linear(8, VOCAB, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(
                2, 8, decode=False, attention_fn=pj.tapped_attention, rngs=rngs
            )
            self.dropout = nnx.Dropout(rate, rng_collection="drop_path", rngs=rngs)

        def __call__(self, tokens):
            x = self.embed(tokens)
            return self.head(self.dropout(x + self.attention(x)))

    return pj.Model.from_nnx(Module)


def of(model, optimizer=None):
    optimizer = optimizer or optax.sgd(0.1)
    return dataclasses.replace(tiny(), model=model, optimizer=optimizer, learning_rate=0.1)


@pytest.mark.parametrize("make", [functions, linen, with_nnx])
def test_dropout_is_on_in_training_alone_and_fresh_for_each_key(make):
    experiment = of(make(0.5))
    params = jax.jit(experiment.init)(keys.root("seed"))[0]

    def logits(model, key=None):
        model = model if key is None else model.in_training(keys.root("dropout", key))
        return jax.jit(model.logits)(params, TOKENS, EVERYWHERE)

    evaluated, once, again, other = (logits(experiment.model, key) for key in (None, 1, 1, 2))
    np.testing.assert_allclose(evaluated, logits(make(0.0), 1), atol=1e-6)
    assert (once == again).all() and (once != other).any() and (once != evaluated).any()


@pytest.mark.parametrize("make", [functions, linen, with_nnx])
def test_a_tapped_model_takes_the_levers_on_attention_and_on_its_halves(make):
    report = str(pj.check(of(make(0.1)), ["sharpen", "half_rate:half=match"]))
    assert report.count("its check holds") == 2 and "both halves" in report


def test_tapped_attention_is_flaxs_own_until_a_tap_changes_it():
    params = Net(0).init(keys.root("seed"), TOKENS, True)
    theirs = Net(0, nn.dot_product_attention).apply(params, TOKENS, True)
    np.testing.assert_allclose(Net(0).apply(params, TOKENS, True), theirs, atol=1e-5)

    def only_itself(scores: Scores):
        return attend(scores._replace(visible=jnp.eye(9, dtype=bool)))

    forced = linen().logits(params["params"], TOKENS, EVERYWHERE, only_itself)
    alone = Net(0).apply(params, TOKENS.reshape(-1, 1), True).reshape(theirs.shape)
    np.testing.assert_allclose(forced, alone, atol=1e-5)


def test_the_engine_trains_a_linen_model_as_a_plain_loop_does():
    experiment = of(linen(), optax.adam(optax.linear_schedule(0, 0.01, 5)))
    driver, task = Driver(experiment, [branch(1)]), experiment.task

    @jax.jit
    def update(params, state, number):
        key = keys.stream(jax.random.fold_in(keys.root("order", 1), number), "rows")
        (rows,) = task.draw(key, experiment.batch_size, task.knobs())

        def loss(params):
            logits = Net(0).apply({"params": params}, rows.tokens, True)[:, :-1]
            each = optax.softmax_cross_entropy_with_integer_labels(logits, rows.tokens[:, 1:])
            return each.mean(where=rows.in_loss[:, 1:])

        steps, state = experiment.optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, steps), state

    params, state = driver.shared
    for number in range(8):
        params, state = update(params, state, number)

    # Attention's key bias has no gradient but rounding, which Adam would blow up.
    def weights(tree):
        return [leaf for path, leaf in jax.tree.leaves_with_path(tree) if "bias" not in str(path)]

    ours = flat(weights(driver.run(8)[0].params), 0)
    assert_same_path(ours, flat(weights(params)), flat(weights(driver.shared[0])))


def test_an_optimizer_may_accumulate_gradients_and_watch_the_loss():
    watching = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())
    driver = Driver(of(functions(), optax.MultiSteps(watching, 3)), [branch(1)])
    start = flat(driver.shared[0])
    assert [(flat(driver.run(n)[0].params, 0) != start).any() for n in (2, 3)] == [False, True]


def from_apply(apply):
    return pj.Model.from_functions(init, apply)


class Stateful(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return nn.BatchNorm(False)(nn.Embed(VOCAB, VOCAB)(tokens))


BAD_MODELS = {
    "depend on the answer at position 15": from_apply(
        lambda p, t: (p["embed"][t].at[:, -2].add(p["embed"][t[:, -1]])) @ p["head"]
    ),
    "is not causal": functions(softmax=jax.nn.softmax),
    r"returns \(\d+, 32\)": from_apply(lambda p, t: p["embed"][t[:, -1]] @ p["head"]),
    "returns tuple": from_apply(lambda p, t: (p["embed"][t] @ p["head"],)),
    r"pj\.tap takes scores of shape": functions(softmax=lambda scores: pj.tap(scores[..., :1])),
    "gives 8 logits, and the task has 32": from_apply(lambda p, t: p["embed"][t]),
    "one row depend on the others": from_apply(lambda p, t: p["embed"][t].cumsum(0) @ p["head"]),
    r"test_own_model\.py, line \d+: KeyError": from_apply(lambda p, t: p["typo"]),
    "gives probabilities": from_apply(lambda p, t: jax.nn.softmax(p["embed"][t] @ p["head"])),
    "keeps batch_stats": pj.Model.from_linen(Stateful()),
}


@pytest.mark.parametrize(("cause", "model"), BAD_MODELS.items(), ids=list(BAD_MODELS))
def test_a_bad_model_is_refused_before_anything_is_written(cause, model, tmp_path):
    with pytest.raises(pj.UsageError, match=cause):
        pj.train(of(model), out=tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_a_model_with_no_tap_is_told_what_that_locks():
    experiment = of(from_apply(lambda p, t: p["embed"][t] @ p["value"] @ p["head"]))
    with pytest.raises(pj.UsageError, match=r"pj\.tap"):
        pj.check(experiment, "sharpen")
    assert "The two reads need pj.tap" in str(pj.check(experiment))
