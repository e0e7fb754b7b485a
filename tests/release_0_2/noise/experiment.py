"""A user's own task, model, optimizer and lever."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

import plateau_jax as pj

VOCAB, WIDTH = 8, 4


def sample(key):
    shown = jax.random.randint(key, (3,), 0, VOCAB)
    return jnp.concatenate([shown, shown]), jnp.arange(6) > 3


def init(key):
    shapes = {"embed": (VOCAB, WIDTH), "query": (WIDTH, WIDTH), "unembed": (WIDTH, VOCAB)}
    keys = dict(zip(shapes, jax.random.split(key, 3), strict=True))
    return {name: jax.random.normal(keys[name], shape) for name, shape in shapes.items()}


def apply(params, tokens):
    x = params["embed"][tokens]
    weights = pj.tap(x @ params["query"] @ x.swapaxes(1, 2))
    return (x + weights @ x) @ params["unembed"]


@dataclasses.dataclass(frozen=True)
class Faster(pj.Lever):
    name = "faster"

    factor: float = 2.0

    def update(self, updates, seen, now):
        return jax.tree.map(lambda step: self.factor * step, updates), now.state


def experiment():
    return pj.Experiment(
        task=pj.Task.from_sampler(sample, VOCAB, name="echo"),
        model=pj.Model.from_functions(init, apply),
        optimizer=optax.adam(optax.linear_schedule(0.05, 0.01, 6)),
        batch_size=4,
    ).override({"evaluation.rows": 8, "evaluation.every": 2, "baseline.checkpoint_every": 2})
