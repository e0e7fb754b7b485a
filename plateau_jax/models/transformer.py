"""The built-in model: its settings, then its parameters, then its forward pass.

Rows of all lengths lie end to end, so each per-token layer runs once. Attention runs by length.

Shapes: N tokens of all rows, B rows, L tokens a row, Q queries a row, D width, H heads, K size of
a head, V logits.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError, spell_setting
from plateau_jax.models import kernels
from plateau_jax.models.base import Block, Model, Params, Tap
from plateau_jax.models.kernels import look_up, normalise, project
from plateau_jax.models.tap import Scores, attend

_NUMBERS_IN_CACHE = 3 * 2**14  # in one activation; about a dozen such are in use at a time
_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Transformer(Settings, Model):
    """The built-in model: a pre-norm causal transformer.

    It has RMSNorm, QK-norm, rotary positions, SwiGLU and no biases.

    Attributes:
        layers: The number of layers.
        width: The size of the residual stream. It must be a multiple of twice the heads.
        heads: The number of attention heads in a layer.
        mlp_ratio: The MLP's hidden size over the width. Zero leaves the MLP out.
        qk_rank: The size of each head's queries and keys, which bounds the rank of their
            product. It must be even. None is the head's full size.
        rotary_base: The base of the rotary positions' wavelengths.
        init_std: The standard deviation of the initial kernels and embeddings.
        learned_positions: How many positions have a learned embedding, in place of rotary
            positions. None keeps the rotary ones.
        tied_embeddings: Whether the output layer shares the embedding's weights. It then gives a
            logit for every token of the vocabulary.

    Raises:
        UsageError: If a setting is out of range, or the width, heads and rank do not fit together.

    Examples:
        >>> import plateau_jax as pj
        >>> attention_only = pj.Transformer(layers=2, width=32, heads=2, mlp_ratio=0)
    """

    layers: int = setting(4, at_least=1, at_most=256)
    width: int = setting(128, at_least=2, at_most=65_536)
    heads: int = setting(4, at_least=1)
    mlp_ratio: int = setting(3, at_least=0, at_most=64)
    qk_rank: int | None = setting(None, at_least=2)
    rotary_base: float = setting(10_000.0, above=1)
    init_std: float = setting(0.02, above=0)
    learned_positions: int | None = setting(None, at_least=1, at_most=1_000_000)
    tied_embeddings: bool = setting(False, added=True)

    def validate(self) -> None:
        if self.width % (2 * self.heads):
            raise UsageError(
                f"width must be a multiple of {2 * self.heads} (twice the heads, since rotary "
                f"positions turn pairs), not {self.width}."
            )
        size = self.width // self.heads
        if self.qk_rank and (self.qk_rank % 2 or self.qk_rank > size):
            raise UsageError(f"qk_rank must be even and at most {size}, not {self.qk_rank}.")

    def require_positions(self, length: int) -> None:
        """Raises `UsageError` if rows of this length run past the learned positions."""
        if self.learned_positions and length > self.learned_positions:
            raise UsageError(
                f"Rows have {length} tokens, and the model has {self.learned_positions} learned "
                f"positions. Train it with {spell_setting('model.learned_positions', length)}."
            )

    def init(self, key: jax.Array, vocab_size: int, output_size: int) -> Params:
        return _Parameters(self, vocab_size, output_size).init(key, jnp.float32)["params"]

    def logits(
        self, params: Params, tokens_BxL: jax.Array, at_BxQ: jax.Array, tap: Tap = attend
    ) -> jax.Array:
        weights = self.prepare(params, jnp.float32, tokens_BxL.size)
        logits_NxV = self.forward(weights, [Block(tokens_BxL, at_BxQ, tap)])
        return logits_NxV.reshape(*at_BxQ.shape, -1)

    def prepare(self, params: Params, dtype: DTypeLike, tokens: int) -> "Weights":
        vocab_size = params["embed"]["embedding"].shape[0]
        output_size = vocab_size if self.tied_embeddings else params["unembed"]["kernel"].shape[1]
        module = _Parameters(self, vocab_size, output_size)
        weights = cast(Weights, module.apply({"params": params}, dtype))
        # The first layer's projections depend on the token alone, and not on its position. So with
        # a small vocabulary they are computed once for each token, and then looked up.
        if self.layers > 1 and not self.learned_positions and 2 * vocab_size <= tokens:
            qkv = _project_qkv(weights.layers[0], weights.embedding.astype(dtype))
            return dataclasses.replace(weights, first_qkv=jax.tree.map(jnp.float32, qkv))
        return weights

    def forward(self, prepared: "Weights", blocks: Sequence[Block]) -> jax.Array:
        for block in blocks:
            self.require_positions(block.tokens.shape[1])
        return _forward(prepared, blocks)

    @property
    def tokens_in_cache(self) -> int | None:
        # A wider model's weights fill the cache themselves.
        return _NUMBERS_IN_CACHE // self.width if self.width <= 256 else None


class Mlp(NamedTuple):
    gate_and_up: jax.Array
    down: jax.Array


class Layer(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    output: jax.Array
    query_gain: jax.Array  # includes the scores' scale
    key_gain: jax.Array
    mlp: Mlp | None


class Qkv(NamedTuple):
    """Queries, keys and values before rotary positions are applied. Each is NxHK."""

    query: jax.Array
    key: jax.Array
    value: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """The parameters as the forward pass takes them, in float32. It computes in `dtype`."""

    embedding: jax.Array
    positions: jax.Array | None  # learned ones, in place of rotary ones
    layers: list[Layer]
    unembed: jax.Array
    first_qkv: Qkv | None  # the first layer's, for each token of the vocabulary
    heads: int = dataclasses.field(metadata=_STATIC)
    rotary_base: float = dataclasses.field(metadata=_STATIC)
    dtype: DTypeLike = dataclasses.field(metadata=_STATIC)


class _Parameters(nn.Module):
    """Declares the parameters, and returns them as `Weights`.

    Each norm's gain is folded into the kernels after it, which are far smaller than activations.
    """

    config: Transformer
    vocab_size: int
    output_size: int

    @nn.compact
    def __call__(self, dtype: DTypeLike) -> Weights:
        config = self.config
        embedding = _embedding(config, "embed", self.vocab_size)
        positions = None
        if config.learned_positions:
            positions = _embedding(config, "positions", config.learned_positions)
        layers = [_LayerParameters(config, name=f"block_{i}")() for i in range(config.layers)]
        if config.tied_embeddings:
            unembed = embedding.T
        else:
            unembed = _kernel(config, "unembed", config.width, self.output_size)
        unembed *= _gain("final_norm", config.width)[:, None]
        return Weights(
            embedding, positions, layers, unembed, None, config.heads, config.rotary_base, dtype
        )


class _LayerParameters(nn.Module):
    config: Transformer

    @nn.compact
    def __call__(self) -> Layer:
        config = self.config
        width = config.width
        rank = config.qk_rank or width // config.heads
        gain = _gain("attention_norm", width)[:, None]
        mlp = None
        if config.mlp_ratio:
            hidden = config.mlp_ratio * width
            gate = _kernel(config, "mlp_gate", width, hidden)
            up = _kernel(config, "mlp_up", width, hidden)
            mlp = Mlp(
                gate_and_up=_gain("mlp_norm", width)[:, None] * jnp.hstack([gate, up]),
                down=_kernel(config, "mlp_down", hidden, width),
            )
        return Layer(
            query=gain * _kernel(config, "query", width, config.heads * rank),
            key=gain * _kernel(config, "key", width, config.heads * rank),
            value=gain * _kernel(config, "value", width, width),
            output=_kernel(config, "output", width, width),
            query_gain=_gain("query_norm", rank) * rank**-0.5,
            key_gain=_gain("key_norm", rank),
            mlp=mlp,
        )


class _Parameter(nn.Module):
    """Declares one array, under the path that Flax's own layer would give it."""

    kind: str
    shape: tuple[int, ...]
    std: float | None = None  # None starts it at ones

    @nn.compact
    def __call__(self) -> jax.Array:
        init = nn.initializers.normal(self.std) if self.std else nn.initializers.ones_init()
        return jnp.asarray(self.param(self.kind, init, self.shape, jnp.float32))


def _kernel(config: Transformer, name: str, inputs: int, outputs: int) -> jax.Array:
    return _Parameter("kernel", (inputs, outputs), config.init_std, name=name)()


def _gain(name: str, size: int) -> jax.Array:
    return _Parameter("scale", (size,), name=name)()


def _embedding(config: Transformer, name: str, rows: int) -> jax.Array:
    return _Parameter("embedding", (rows, config.width), config.init_std, name=name)()


def _forward(weights: Weights, blocks: Sequence[Block]) -> jax.Array:
    """Returns NxV float32 logits at each block's positions `at`, one block after another."""
    tokens_N = jnp.concatenate([block.tokens for block in blocks], axis=None)
    x_NxD = look_up(weights.embedding, tokens_N, weights.dtype)
    if weights.positions is not None:
        x_NxD += look_up(weights.positions, jnp.asarray(_positions(blocks)), weights.dtype)

    for number, layer in enumerate(weights.layers):
        is_last = number == len(weights.layers) - 1
        if is_last:  # nothing reads its output except where logits are wanted
            wanted_NxD = _take_wanted(x_NxD, blocks)
            qkv = _project_qkv(layer, x_NxD, queries_from=wanted_NxD)
            x_NxD = wanted_NxD
        elif number == 0 and weights.first_qkv is not None:
            qkv = Qkv(*(look_up(table, tokens_N, weights.dtype) for table in weights.first_qkv))
        else:
            qkv = _project_qkv(layer, x_NxD)
        x_NxD += project(_attention(weights, number, qkv, blocks, is_last), layer.output)
        if layer.mlp is not None:
            hidden = project(normalise(x_NxD), layer.mlp.gate_and_up).reshape(len(x_NxD), 2, -1)
            x_NxD += project(kernels.swiglu(hidden), layer.mlp.down)
    return project(normalise(x_NxD), weights.unembed, jnp.float32)


def _project_qkv(layer: Layer, x_NxD: jax.Array, queries_from: jax.Array | None = None) -> Qkv:
    """Projects `x` to queries, keys and values. `queries_from` replaces it for the queries."""

    def normalise_heads(y_NxHK: jax.Array, gain_K: jax.Array) -> jax.Array:
        y_NxHxK = y_NxHK.reshape(len(y_NxHK), -1, len(gain_K))
        return kernels.scale_by(normalise(y_NxHxK), gain_K).reshape(y_NxHK.shape)

    normed_NxD = normalise(x_NxD)
    query = project(normed_NxD if queries_from is None else normalise(queries_from), layer.query)
    return Qkv(
        query=normalise_heads(query, layer.query_gain),
        key=normalise_heads(project(normed_NxD, layer.key), layer.key_gain),
        value=project(normed_NxD, layer.value),
    )


def _attention(
    weights: Weights, number: int, qkv: Qkv, blocks: Sequence[Block], is_last: bool
) -> jax.Array:
    """Returns layer `number`'s NxD attention output. The last has queries only at each `at`."""
    key_layout = [block.tokens for block in blocks]
    key_positions = _positions(blocks)
    query_layout = [block.at for block in blocks] if is_last else key_layout
    query_positions = jnp.concatenate(query_layout, axis=None) if is_last else key_positions

    rotary = _rotary_table(weights, key_positions.max() + 1)
    rotated_queries = kernels.rotate(qkv.query, rotary[:, query_positions])
    queries = _split(rotated_queries, query_layout, weights.heads, -1)
    rotated_keys = kernels.rotate(qkv.key, rotary[:, key_positions])
    keys = _split(rotated_keys, key_layout, weights.heads, -1)
    values = _split(qkv.value, key_layout, weights.heads, -1)

    outputs = []
    for block, query, key, value in zip(blocks, queries, keys, values, strict=True):
        at = jnp.asarray(block.at) if is_last else None
        output_BxQxHxK = _attention_in_block(query, key, value, at, number, block.tap)
        outputs.append(output_BxQxHxK.reshape(-1, qkv.value.shape[1]))
    return jnp.concatenate(outputs)


def _attention_in_block(
    query_BxQxHxK: jax.Array,
    key_BxLxHxK: jax.Array,
    value_BxLxHxK: jax.Array,
    at_BxQ: jax.Array | None,
    layer: int,
    tap: Tap | None,
) -> jax.Array:
    """Returns the BxQxHxK output for queries at `at`, or at every position if that is None."""
    positions_L = jnp.arange(key_BxLxHxK.shape[1])
    if at_BxQ is None:
        at_BxQ = positions_L[None]
    query, key, value = (x.swapaxes(1, 2) for x in (query_BxQxHxK, key_BxLxHxK, value_BxLxHxK))
    if tap is None:
        return kernels.causal_attention(query, key, value, at_BxQ).swapaxes(1, 2)
    scores_BxHxQxL = kernels.einsum_float32("bhqk,bhlk->bhql", query, key)
    visible = positions_L <= at_BxQ[:, None, :, None]
    weights_BxHxQxL = tap(Scores(layer, scores_BxHxQxL, visible, at_BxQ))
    return (weights_BxHxQxL.astype(value.dtype) @ value).swapaxes(1, 2)


def _positions(blocks: Sequence[Block]) -> np.ndarray:
    """Returns each of the N tokens' position in its row."""
    return np.concatenate([np.indices(block.tokens.shape)[1] for block in blocks], axis=None)


def _rotary_table(weights: Weights, length: int) -> jax.Array:
    """Returns the cosines and the sines of rotary positions, as 2xLx(K/2)."""
    size = len(weights.layers[0].key_gain)
    frequencies = weights.rotary_base ** -np.arange(0, 1, 2 / size)
    angles = np.outer(np.arange(length), frequencies)
    if weights.positions is not None:
        angles[:] = 0
    return jnp.asarray(np.stack([np.cos(angles), np.sin(angles)]), jnp.float32)


def _split(x: jax.Array, layout: Sequence[jax.Array], *features: int) -> list[jax.Array]:
    """Splits rows that lie end to end into blocks, whose first axes have the shapes in `layout`."""
    parts = jax.lax.split(x, [like.size for like in layout])
    return [part.reshape(*like.shape, *features) for part, like in zip(parts, layout, strict=True)]


def _take_wanted(x_NxD: jax.Array, blocks: Sequence[Block]) -> jax.Array:
    """Returns the rows of `x` at each block's positions `at`."""
    by_block = _split(x_NxD, [block.tokens for block in blocks], -1)
    wanted = []
    for block, x_BxLxD in zip(blocks, by_block, strict=True):
        x_BxQxD = jax.vmap(look_up)(x_BxLxD, jnp.asarray(block.at))
        wanted.append(x_BxQxD.reshape(block.at.size, -1))
    return jnp.concatenate(wanted)
