"""The built-in model's causal attention: through a tap, or with no tap in fewer passes.

Shapes: B rows, L tokens a row, Q queries a row, H heads, K size of a head.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from plateau_jax.models.base import Scores, Tap

_exact_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def read(
    query_BxQxHxK: jax.Array,
    key_BxLxHxK: jax.Array,
    value_BxLxHxK: jax.Array,
    at_BxQ: jax.Array | None,
    layer: int,
    tap: Tap | None,
) -> jax.Array:
    """BxQxHxK: what each query reads. `at` holds their positions, unless every token asks."""
    places = jnp.arange(key_BxLxHxK.shape[1])
    at_BxQ = places[None] if at_BxQ is None else at_BxQ
    query, key, value = (x.swapaxes(1, 2) for x in (query_BxQxHxK, key_BxLxHxK, value_BxLxHxK))
    if tap is None:
        return _untapped(query, key, value, at_BxQ).swapaxes(1, 2)
    scores = _exact_einsum("bhqk,bhlk->bhql", query, key)
    weights = tap(Scores(layer, scores, places <= at_BxQ[:, None, :, None], at_BxQ))
    return (weights.astype(value.dtype) @ value).swapaxes(1, 2)


@jax.custom_vjp
def _untapped(query: jax.Array, key: jax.Array, value: jax.Array, at: jax.Array) -> jax.Array:
    """Heads come before positions. The gradient keeps one QxL array, in the type of `value`."""
    return _forward(query, key, value, at)[0]


def _forward(query: jax.Array, key: jax.Array, value: jax.Array, at: jax.Array) -> Any:
    visible = jnp.arange(key.shape[2]) <= at[:, None, :, None]
    scores = _exact_einsum("bhqk,bhlk->bhql", query, key)

    def in_one_kernel() -> tuple[jax.Array, jax.Array]:
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        return weights.astype(value.dtype), jnp.ones_like(scores[..., :1])

    def in_few_passes() -> tuple[jax.Array, jax.Array]:
        # Any shift near the largest score will do, and the largest integer is found far sooner.
        shift = scores.astype(jnp.int32).max(-1, keepdims=True, where=visible, initial=-(2**31))
        odds = jnp.where(visible, jnp.exp(scores - shift), 0).astype(value.dtype)
        return odds, 1 / odds.sum(axis=-1, keepdims=True, dtype=jnp.float32)

    # The weights are `odds * scale`.
    odds, scale = jax.lax.platform_dependent(cpu=in_few_passes, default=in_one_kernel)
    result = ((odds @ value) * scale).astype(value.dtype)
    return result, (query, key, value, odds, scale, result)


def _backward(kept: Any, gradient: jax.Array) -> tuple[Any, ...]:
    query, key, value, odds, scale, result = kept
    scaled = (gradient * scale).astype(value.dtype)

    def in_one_kernel() -> tuple[jax.Array, ...]:
        for_weights = jnp.einsum("bhqk,bhlk->bhql", scaled, value).astype(jnp.float32)
        mean = (for_weights * odds).sum(axis=-1, keepdims=True)
        for_scores = (odds * (for_weights - mean)).astype(value.dtype)
        by_key = functools.partial(jnp.einsum, "bhql,bhqk->bhlk")
        return for_scores @ key, by_key(for_scores, query), by_key(odds, scaled)

    def in_few_passes() -> tuple[jax.Array, ...]:
        # The mean comes from the small arrays, as in FlashAttention (Dao et al. 2022).
        mean = (scaled.astype(jnp.float32) * result).sum(axis=-1, keepdims=True)
        for_odds = _exact_einsum("bhqk,bhlk->bhql", scaled, value)
        for_scores = (odds * (for_odds - mean)).astype(value.dtype)
        # In this order only the small arrays are transposed.
        return for_scores @ key, (query.mT @ for_scores).mT, (scaled.mT @ odds).mT

    return *jax.lax.platform_dependent(cpu=in_few_passes, default=in_one_kernel), None


_untapped.defvjp(_forward, _backward)
