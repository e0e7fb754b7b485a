"""A lookup table that learns x -> x + 1, and a plain loop that trains it. It compiles at once."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import plateau_jax as pj
from plateau_jax import keys

VOCAB, BATCH = 16, 16


def sample(key):
    shown = jax.random.randint(key, (), 0, VOCAB)
    return jnp.stack([shown, (shown + 1) % VOCAB]), jnp.array([False, True])


def init(key):
    """Every right answer starts far behind, so accuracy stays at 0 for a long while."""
    handicap = 3 * jnp.roll(jnp.eye(VOCAB), 1, axis=1)
    tables = 0.05 * jax.random.normal(key, (2, VOCAB, VOCAB))
    return {"table": tables[0] - handicap, "other": tables[1], "bias": jnp.full(VOCAB, 0.1)}


def apply(params, tokens):
    return params["table"][tokens] + params["other"][tokens] / 4 + params["bias"]


TASK = pj.Task.from_sampler(sample, VOCAB)
MODEL = pj.Model.from_functions(init, apply, parts={"hidden": "table|other"})


def experiment(optimizer, **stated):
    settings = {"evaluation.every": 20, "evaluation.rows": 64, "test.cap": 600}
    whole = pj.Experiment(TASK, MODEL, optimizer, BATCH, **stated)
    return whole.override(settings | {"test.retention": 100})


def gradient(params, order, update):
    """On the rows that this data order has at this update."""
    key = keys.stream(jax.random.fold_in(keys.root("order", order), update), "rows")
    tokens, _ = jax.vmap(sample)(jax.random.split(key, BATCH))

    def loss(params):
        logits = apply(params, tokens)[:, 0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1]).mean()

    return jax.grad(loss)(params)


def train(optimizer, updates, start=None, order=0):
    """The weights and the optimizer's state after the `updates`, which are a range."""

    def update(carried, number):
        params, state = carried
        steps, state = optimizer.update(gradient(params, order, number), state, params)
        return (optax.apply_updates(params, steps), state), None

    if start is None:
        params = init(jax.random.key(0))
        start = params, optimizer.init(params)
    return jax.device_get(jax.lax.scan(update, start, jnp.array(updates))[0])


def save(path, **tree):
    with ocp.StandardCheckpointer() as saver:
        saver.save(path, tree)
    return path


def checkpoint(folder, optimizer, updates=10):
    params, state = train(optimizer, range(updates))
    return save(folder / "checkpoint", params=params, opt_state=state, step=updates)
