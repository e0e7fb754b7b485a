"""A linear network of two layers from tiny weights. It has a plateau, and compiles in a moment."""

import jax
import jax.numpy as jnp
import optax

import plateau_jax as pj


def sample(key):
    x = jax.random.normal(key, (4,))
    return x, x.sum() / 2


def init(key):
    first, second = jax.random.normal(key, (2, 4, 4)) / 1e4
    return {"first": {"kernel": first}, "second": {"kernel": second}}


def loss(params, batch, key):
    x, y = batch
    return jnp.square(
        (x @ params["first"]["kernel"] @ params["second"]["kernel"]).sum(1) - y
    ).mean()


def experiment(optimizer=None, **stated):
    settings = {"evaluation.every": 10, "evaluation.rows": 64, "batch_size": 8}
    settings |= {"baseline.checkpoint_every": 50, "baseline.branch_at": 100, "baseline.seeds": 1}
    settings |= {"test.cap": 1500, "test.retention": 200}
    return pj.Experiment.from_loss(
        init,
        loss,
        sample=sample,
        optimizer=optimizer or optax.sgd(0.003),
        metric=pj.Metric("loss", goal=0.0),
        **{"learning_rate": 0.003} | stated,
    ).override(settings)
