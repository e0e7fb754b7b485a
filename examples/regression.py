"""In-context linear regression: a transformer predicts 0 for a while, and then learns to regress.

python examples/regression.py
"""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import plateau_jax as pj

SIZE, POINTS, HEADS = 4, 16, 2


def sample(key, noise=0.0):
    """Returns points of one random line, and the last point's value, which is hidden."""
    x_key, w_key, noise_key = jax.random.split(key, 3)
    x = jax.random.normal(x_key, (POINTS + 1, SIZE))
    y = x @ jax.random.normal(w_key, (SIZE,)) / SIZE**0.5
    shown = y + noise * jax.random.normal(noise_key, y.shape)
    return jnp.column_stack([x, shown.at[-1].set(0)]), y[-1]


class Regressor(nn.Module):
    """One layer of linear attention, from small weights."""

    @nn.compact
    def __call__(self, points):
        small = nn.initializers.normal(0.03)
        heads = nn.DenseGeneral((3, HEADS, SIZE + 1), use_bias=False, kernel_init=small)
        query, key, value = jnp.unstack(heads(points), axis=2)
        scores = jnp.einsum("bhd,bnhd->bnh", query[:, -1], key[:, :-1]) / POINTS
        mixed = jnp.einsum("bnh,bnhd->bhd", scores, value[:, :-1])
        return nn.DenseGeneral(1, (1, 2), use_bias=False, kernel_init=small)(mixed)[:, 0]


def loss(params, batch, key):
    points, y = batch
    error = jnp.square(Regressor().apply(params, points) - y).mean()
    return error, {"r2": 1 - error / jnp.square(y).mean()}


def experiment():
    return pj.Experiment.from_loss(
        init=lambda key: Regressor().init(key, jnp.zeros((1, POINTS + 1, SIZE + 1))),
        loss=loss,
        sample=sample,
        optimizer=optax.sgd(0.02, momentum=0.9),
        metric=pj.Metric("loss", goal=0.25),
        name="regression",
    ).override({"evaluation.every": 50, "baseline.branch_at": 500, "test.cap": 5000})


if __name__ == "__main__":
    pj.setup()
    print(pj.branch_test(experiment=experiment(), arms=["rate:factor=3"], out="runs/regression"))
