"""A pre-norm causal transformer: RMSNorm, QK-norm, rotary positions, SwiGLU and no biases.

Shapes: B rows, L tokens a row, Q queries a row, D width, H heads, K size of a head, V logits.
"""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError
from plateau_jax.models.base import Matrices, Model, Params, Scores, Tap, attend, shapes_by_path
from plateau_jax.models.products import look_up, project


@dataclasses.dataclass(frozen=True)
class Transformer(Settings, Model):
    """The built-in model. Its embeddings are untied.

    Attributes:
        mlp_ratio: The MLP's hidden size over the width. Zero leaves the MLP out.
        qk_rank: The size of each head's queries and keys, which bounds the rank of their
            product. None is the head's full size.
        learned_positions: How many positions have a learned embedding, which takes the place of
            rotary positions. None keeps those.
    """

    layers: int = setting(4, at_least=1, at_most=256)
    width: int = setting(128, at_least=2, at_most=65_536)
    heads: int = setting(4, at_least=1)
    mlp_ratio: int = setting(3, at_least=0, at_most=64)
    qk_rank: int | None = setting(None, at_least=2)
    rotary_base: float = setting(10_000.0, above=1)
    init_std: float = setting(0.02, above=0)
    learned_positions: int | None = setting(None, at_least=1, at_most=1_000_000)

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
        if length > (self.learned_positions or length):
            raise UsageError(
                f"Rows have {length} tokens, and the model has {self.learned_positions} learned "
                f"positions. Train it with --set=model.learned_positions={length}."
            )

    def init(self, key: jax.Array, vocab_size: int, output_size: int) -> Params:
        one = jnp.zeros((1, 1), jnp.int32)
        return _Network(self, vocab_size, output_size).init(key, one, one, attend)["params"]

    def logits(
        self, params: Params, tokens_BxL: jax.Array, at_BxQ: jax.Array, tap: Tap = attend
    ) -> jax.Array:
        sizes = params["embed"]["embedding"].shape[0], params["unembed"]["kernel"].shape[1]
        return jnp.asarray(
            _Network(self, *sizes).apply({"params": params}, tokens_BxL, at_BxQ, tap)
        )

    def hidden_matrices(self, params: Params, vocab_size: int, output_size: int) -> Matrices:
        shapes = shapes_by_path(params)
        return {
            k: shape for k, shape in shapes.items() if k.startswith("block") and len(shape) == 2
        }


class _Network(nn.Module):
    config: Transformer
    vocab_size: int
    output_size: int

    @nn.compact
    def __call__(self, tokens_BxL: jax.Array, at_BxQ: jax.Array, tap: Tap) -> jax.Array:
        config, width = self.config, self.config.width
        x = _Weight("embedding", (self.vocab_size, width), config.init_std, name="embed")()
        tokens: jax.Array | None = tokens_BxL
        # What the first layer makes of a token does not depend on its place, so with a small
        # vocabulary that is computed once for each token, and then looked up.
        if config.learned_positions or config.layers == 1 or 2 * self.vocab_size > tokens_BxL.size:
            x, tokens = look_up(x, tokens_BxL), None
        if config.learned_positions:
            config.require_positions(length := tokens_BxL.shape[1])
            shape = config.learned_positions, width
            x += _Weight("embedding", shape, config.init_std, name="positions")()[:length]
        for layer in range(config.layers):
            # Nothing reads the last layer except where logits are wanted.
            at = at_BxQ if layer == config.layers - 1 else None
            x = _Block(config, layer, name=f"block_{layer}")(x, None if layer else tokens, at, tap)
        unembed = _gain("final_norm", width)[:, None] * _kernel(
            config, "unembed", width, self.output_size
        )
        return project(_normalise(x), unembed)


class _Block(nn.Module):
    config: Transformer
    layer: int

    @nn.compact
    def __call__(
        self, x: jax.Array, tokens_BxL: jax.Array | None, at_BxQ: jax.Array | None, tap: Tap
    ) -> jax.Array:
        """`x` is BxLxD, or with `tokens_BxL`, a row for each token of the vocabulary."""
        config, width, heads = self.config, self.config.width, self.config.heads
        rank, gain = config.qk_rank or width // heads, _gain("attention_norm", width)[:, None]

        def spread(array: jax.Array) -> jax.Array:
            return array if tokens_BxL is None else look_up(array, tokens_BxL)

        def for_each_head(name: str, h: jax.Array, size: int) -> jax.Array:
            # A norm's gain goes into the kernel after it, which is far smaller than `h`.
            y = project(h, gain * _kernel(config, name, width, heads * size))
            if name != "value":
                y = _normalise(y.reshape(*y.shape[:-1], heads, size)).reshape(y.shape)
            return spread(y).reshape(len(x_BxQxD), -1, heads, size)

        x_BxQxD, asking = spread(x), (h := _normalise(x))
        length = x_BxQxD.shape[1]
        if at_BxQ is None:
            at_BxQ = jnp.arange(length)[None]
        else:
            x_BxQxD = jax.vmap(look_up)(x_BxQxD, jnp.asarray(at_BxQ))
            asking = _normalise(x_BxQxD)

        angle_LxK = np.outer(np.arange(length), config.rotary_base ** -np.arange(0, 1, 2 / rank))
        if config.learned_positions:
            angle_LxK[:] = 0
        turn_LxK = jnp.asarray(np.hstack([np.cos(angle_LxK), np.sin(angle_LxK)]), jnp.float32)
        q_BxQxHxK = for_each_head("query", asking, rank) * (_gain("query_norm", rank) * rank**-0.5)
        k_BxLxHxK = for_each_head("key", h, rank) * _gain("key_norm", rank)
        v_BxLxHxK = for_each_head("value", h, width // heads)
        scores_BxHxQxL = jnp.einsum(
            "bqhk,blhk->bhql",
            _rotate(q_BxQxHxK, turn_LxK[at_BxQ]),
            _rotate(k_BxLxHxK, turn_LxK[None]),
        )
        visible = jnp.arange(length) <= at_BxQ[:, None, :, None]
        weights_BxHxQxL = tap(Scores(self.layer, scores_BxHxQxL, visible, at_BxQ))
        read = jnp.einsum("bhql,blhk->bqhk", weights_BxHxQxL, v_BxLxHxK).reshape(x_BxQxD.shape)
        x_BxQxD += project(read, _kernel(config, "output", width, width))

        if hidden := config.mlp_ratio * width:
            h, gain = _normalise(x_BxQxD), _gain("mlp_norm", width)[:, None]
            gate, up = (
                project(h, gain * _kernel(config, name, width, hidden))
                for name in ("mlp_gate", "mlp_up")
            )
            x_BxQxD += project(nn.silu(gate) * up, _kernel(config, "mlp_down", hidden, width))
        return x_BxQxD


class _Weight(nn.Module):
    """One array, under the path that Flax's own layer would give it. With no `std`, ones."""

    kind: str
    shape: tuple[int, ...]
    std: float | None = None

    @nn.compact
    def __call__(self) -> jax.Array:
        init = nn.initializers.normal(self.std) if self.std else nn.initializers.ones_init()
        return jnp.asarray(self.param(self.kind, init, self.shape, jnp.float32))


def _kernel(config: Transformer, name: str, inputs: int, outputs: int) -> jax.Array:
    return _Weight("kernel", (inputs, outputs), config.init_std, name=name)()


def _gain(name: str, size: int) -> jax.Array:
    return _Weight("scale", (size,), name=name)()


def _normalise(x: jax.Array) -> jax.Array:
    """RMSNorm, but for its gain."""
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + 1e-6)


def _rotate(x_BxLxHxK: jax.Array, turn_BxLxK: jax.Array) -> jax.Array:
    """Rotary positions. Coordinate i pairs with i + K/2; `turn` holds cosines, then sines."""
    a, b = jnp.split(x_BxLxHxK, 2, axis=-1)
    cos, sin = jnp.split(turn_BxLxK[:, :, None], 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
