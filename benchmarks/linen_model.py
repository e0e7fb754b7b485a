"""A transformer of the post's size, written in plain Linen as a user would write it."""

from typing import Any

import flax.linen as nn
import jax
import optax

import plateau_jax as pj

_VOCABULARY, _LENGTH, _WIDTH = 256, 34, 128


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(_VOCABULARY, _WIDTH)(tokens)
        x += self.param("positions", nn.initializers.normal(0.02), (tokens.shape[1], _WIDTH))
        for _ in range(4):
            attend = nn.MultiHeadDotProductAttention(num_heads=4)
            x += attend(nn.RMSNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(_WIDTH)(nn.gelu(nn.Dense(4 * _WIDTH)(nn.RMSNorm()(x))))
        return nn.Dense(_VOCABULARY)(nn.RMSNorm()(x))


def sample(key: jax.Array) -> jax.Array:
    return jax.numpy.tile(jax.random.randint(key, (_LENGTH // 2,), 0, _VOCABULARY), 2)


def loss(params: Any, tokens: jax.Array, key: jax.Array | None) -> tuple[jax.Array, dict[str, Any]]:
    logits = Transformer().apply(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(), {}


def experiment() -> pj.Experiment:
    return pj.Experiment.from_loss(
        init=lambda key: Transformer().init(key, sample(key)[None, :-1]),
        loss=loss,
        sample=sample,
        optimizer=optax.adamw(1e-4),
        metric=pj.Metric("loss", goal=2.7),
        batch_size=64,
    )
