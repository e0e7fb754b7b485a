"""A pre-norm causal transformer: RMSNorm, QK-norm, rotary positions, SwiGLU and no biases.

This file has its settings and its parameters. `network.py` has its forward pass.
"""

import dataclasses
from collections.abc import Sequence
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError
from plateau_jax.models import network
from plateau_jax.models.base import Block, Matrices, Model, Params, Tap, attend, shapes_by_path

_NUMBERS_IN_CACHE = 3 * 2**14  # in one activation; about a dozen such are in use at a time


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
        return _Network(self, vocab_size, output_size).init(key, jnp.float32)["params"]

    def logits(
        self, params: Params, tokens_BxL: jax.Array, at_BxQ: jax.Array, tap: Tap = attend
    ) -> jax.Array:
        weights = self.prepare(params, jnp.float32, tokens_BxL.size)
        logits_NxV = self.forward(weights, [Block(tokens_BxL, at_BxQ, tap)])
        return logits_NxV.reshape(*at_BxQ.shape, -1)

    def prepare(self, params: Params, dtype: DTypeLike, tokens: int) -> network.Weights:
        vocab_size = params["embed"]["embedding"].shape[0]
        module = _Network(self, vocab_size, params["unembed"]["kernel"].shape[1])
        weights = cast(network.Weights, module.apply({"params": params}, dtype))
        # What the first layer makes of a token does not depend on its place. So with a small
        # vocabulary that is computed once for each token, and then looked up.
        if self.layers > 1 and not self.learned_positions and 2 * vocab_size <= tokens:
            return network.with_first_layer(weights)
        return weights

    def forward(self, prepared: network.Weights, blocks: Sequence[Block]) -> jax.Array:
        for block in blocks:
            self.require_positions(block.tokens.shape[1])
        return network.forward(prepared, blocks)

    @property
    def tokens_in_cache(self) -> int | None:
        # A wider model's weights fill the cache themselves.
        return _NUMBERS_IN_CACHE // self.width if self.width <= 256 else None

    def hidden_matrices(self, params: Params, vocab_size: int, output_size: int) -> Matrices:
        shapes = shapes_by_path(params)
        return {
            k: shape for k, shape in shapes.items() if k.startswith("block") and len(shape) == 2
        }


class _Network(nn.Module):
    """Declares the parameters, and returns them as the forward pass takes them.

    Each norm's gain goes into the kernels after it, which are far smaller than the activations.
    """

    config: Transformer
    vocab_size: int
    output_size: int

    @nn.compact
    def __call__(self, dtype: DTypeLike) -> network.Weights:
        config, width = self.config, self.config.width
        embedding = _embedding(config, "embed", self.vocab_size)
        positions = None
        if config.learned_positions:
            positions = _embedding(config, "positions", config.learned_positions)
        layers = [_Block(config, name=f"block_{layer}")() for layer in range(config.layers)]
        unembed = _kernel(config, "unembed", width, self.output_size)
        unembed *= _gain("final_norm", width)[:, None]
        return network.Weights(
            embedding, positions, layers, unembed, None, config.heads, config.rotary_base, dtype
        )


class _Block(nn.Module):
    config: Transformer

    @nn.compact
    def __call__(self) -> network.Layer:
        config, width, heads = self.config, self.config.width, self.config.heads
        rank, gain = config.qk_rank or width // heads, _gain("attention_norm", width)[:, None]
        mlp = None
        if hidden := config.mlp_ratio * width:
            both = [_kernel(config, name, width, hidden) for name in ("mlp_gate", "mlp_up")]
            mlp = network.Mlp(
                gate_and_up=_gain("mlp_norm", width)[:, None] * jnp.hstack(both),
                down=_kernel(config, "mlp_down", hidden, width),
            )
        return network.Layer(
            query=gain * _kernel(config, "query", width, heads * rank),
            key=gain * _kernel(config, "key", width, heads * rank),
            value=gain * _kernel(config, "value", width, width),
            output=_kernel(config, "output", width, width),
            query_gain=_gain("query_norm", rank) * rank**-0.5,
            key_gain=_gain("key_norm", rank),
            mlp=mlp,
        )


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


def _embedding(config: Transformer, name: str, rows: int) -> jax.Array:
    return _Weight("embedding", (rows, config.width), config.init_std, name=name)()
