"""Grokking: a network memorises two thirds of all sums modulo 41, and generalises later.

python examples/grokking.py
"""

import jax
import numpy as np
import optax

import plateau_jax as pj

PRIME, WIDTH = 41, 96


def init(key):
    a, b, out = jax.random.normal(key, (3, PRIME, WIDTH))
    return {"a": a, "b": b, "out": out.T / WIDTH**0.5}


def loss(params, batch, key):
    a, b, total = batch
    logits = jax.nn.relu(params["a"][a] + params["b"][b]) @ params["out"]
    error = optax.softmax_cross_entropy_with_integer_labels(logits, total).mean()
    return error, {"accuracy": (logits.argmax(-1) == total).mean()}


def experiment():
    a, b = np.divmod(np.random.RandomState(0).permutation(PRIME**2), PRIME)
    sums = np.stack([a, b, (a + b) % PRIME])
    training, held_out = np.split(sums, [PRIME**2 * 2 // 3], axis=1)
    return pj.Experiment.from_loss(
        init=init,
        loss=loss,
        data=(tuple(training), tuple(held_out)),
        optimizer=optax.adamw(1e-2, b2=0.98, weight_decay=0.3),
        batch_size=128,
        metric=pj.Metric("accuracy", goal=1.0),
        name="grokking",
    ).override({"evaluation.every": 50, "baseline.branch_at": 500, "test.cap": 5000})


if __name__ == "__main__":
    pj.setup()
    arms = ["weight_decay:decay=1"]
    print(pj.branch_test(experiment=experiment(), arms=arms, out="runs/grokking"))
