"""The built-in model's forward pass.

Rows of all lengths lie end to end, so each per-token layer runs once. Attention runs by length.
Shapes: N tokens of all rows, B rows, L tokens a row, Q queries a row, D width, H heads, K size of
a head, V logits.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from plateau_jax.models import attention
from plateau_jax.models.base import Block
from plateau_jax.models.pointwise import normalise, rotate, scale_by, swiglu
from plateau_jax.models.products import look_up, project

_STATIC = {"static": True}


class Mlp(NamedTuple):
    gate_and_up: jax.Array
    down: jax.Array


class Layer(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    output: jax.Array
    query_gain: jax.Array  # with the scores' scale
    key_gain: jax.Array
    mlp: Mlp | None


class Heads(NamedTuple):
    """What attention takes, before positions come in. Each is NxHK."""

    query: jax.Array
    key: jax.Array
    value: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """All that the forward pass needs, in float32. It computes in `dtype`."""

    embedding: jax.Array
    positions: jax.Array | None  # learned ones, in place of rotary ones
    layers: list[Layer]
    unembed: jax.Array
    first_heads: Heads | None  # the first layer's, for each token of the vocabulary
    heads: int = dataclasses.field(metadata=_STATIC)
    rotary_base: float = dataclasses.field(metadata=_STATIC)
    dtype: DTypeLike = dataclasses.field(metadata=_STATIC)


def with_first_layer(weights: Weights) -> Weights:
    heads = _project_heads(weights.layers[0], weights.embedding.astype(weights.dtype))
    return dataclasses.replace(weights, first_heads=jax.tree.map(jnp.float32, heads))


def forward(weights: Weights, blocks: Sequence[Block]) -> jax.Array:
    """Float32 logits for each block's positions `at`, one block after another."""
    tokens_N = jnp.concatenate([block.tokens for block in blocks], axis=None)
    x = look_up(weights.embedding, tokens_N, weights.dtype)
    if weights.positions is not None:
        x += look_up(weights.positions, jnp.asarray(_places(blocks)), weights.dtype)

    for number, layer in enumerate(weights.layers):
        # Nothing reads the last layer except where logits are wanted.
        is_last = number == len(weights.layers) - 1
        if is_last:
            x, everywhere = _pick(x, blocks), x
            heads = _project_heads(layer, everywhere, asking=x)
        elif number == 0 and weights.first_heads is not None:
            heads = Heads(*(look_up(h, tokens_N, weights.dtype) for h in weights.first_heads))
        else:
            heads = _project_heads(layer, x)
        x += project(_attend(weights, number, heads, blocks, is_last), layer.output)
        if layer.mlp is not None:
            hidden = project(normalise(x), layer.mlp.gate_and_up).reshape(len(x), 2, -1)
            x += project(swiglu(hidden), layer.mlp.down)
    return project(normalise(x), weights.unembed, jnp.float32)


def _project_heads(layer: Layer, x_NxD: jax.Array, asking: jax.Array | None = None) -> Heads:
    """The queries are those of `asking`, or else of every token."""

    def normalise_heads(y_NxHK: jax.Array, gain_K: jax.Array) -> jax.Array:
        y_NxHxK = y_NxHK.reshape(len(y_NxHK), -1, len(gain_K))
        return scale_by(normalise(y_NxHxK), gain_K).reshape(y_NxHK.shape)

    h = normalise(x_NxD)
    query = project(h if asking is None else normalise(asking), layer.query)
    return Heads(
        query=normalise_heads(query, layer.query_gain),
        key=normalise_heads(project(h, layer.key), layer.key_gain),
        value=project(h, layer.value),
    )


def _attend(
    weights: Weights, number: int, heads: Heads, blocks: Sequence[Block], is_last: bool
) -> jax.Array:
    """NxD: what each query of this layer reads. The last layer's are at the positions `at`."""
    tokens = [block.tokens for block in blocks]
    asking = [block.at for block in blocks] if is_last else tokens
    key_places = _places(blocks)
    query_places = jnp.concatenate(asking, axis=None) if is_last else key_places
    turns = _turns(weights, key_places.max() + 1)
    queries = _split(rotate(heads.query, turns[:, query_places]), asking, weights.heads, -1)
    keys = _split(rotate(heads.key, turns[:, key_places]), tokens, weights.heads, -1)
    values = _split(heads.value, tokens, weights.heads, -1)

    reads = []
    for block, query, key, value in zip(blocks, queries, keys, values, strict=True):
        at = jnp.asarray(block.at) if is_last else None
        read_BxQxHxK = attention.read(query, key, value, at, number, block.tap)
        reads.append(read_BxQxHxK.reshape(-1, heads.value.shape[1]))
    return jnp.concatenate(reads)


def _places(blocks: Sequence[Block]) -> np.ndarray:
    """N: each token's position in its row."""
    return np.concatenate([np.indices(block.tokens.shape)[1] for block in blocks], axis=None)


def _turns(weights: Weights, length: int) -> jax.Array:
    """2xLx(K/2): the cosines and the sines of rotary positions."""
    size = len(weights.layers[0].key_gain)
    angle = np.outer(np.arange(length), weights.rotary_base ** -np.arange(0, 1, 2 / size))
    if weights.positions is not None:
        angle[:] = 0
    return jnp.asarray(np.stack([np.cos(angle), np.sin(angle)]), jnp.float32)


def _split(x: jax.Array, like: Sequence[jax.Array], *features: int) -> list[jax.Array]:
    """From rows end to end to an array for each block, whose first axes are those of `like`."""
    parts = jax.lax.split(x, [each.size for each in like])
    return [part.reshape(*each.shape, *features) for part, each in zip(parts, like, strict=True)]


def _pick(x_NxD: jax.Array, blocks: Sequence[Block]) -> jax.Array:
    """The rows of `x` at each block's positions `at`."""
    picked, by_block = [], _split(x_NxD, [block.tokens for block in blocks], -1)
    for block, x_BxLxD in zip(blocks, by_block, strict=True):
        x_BxQxD = jax.vmap(look_up)(x_BxLxD, jnp.asarray(block.at))
        picked.append(x_BxQxD.reshape(block.at.size, -1))
    return jnp.concatenate(picked)
