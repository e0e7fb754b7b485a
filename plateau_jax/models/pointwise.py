"""The built-in model's work on one token at a time. Written-out gradients save passes over memory.

Each gives its result in its input's type, and takes its sums in float32.
Shapes: N tokens, H heads, K size of a head.
"""

from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_vjp
def normalise(x: jax.Array) -> jax.Array:
    """RMSNorm, but for its gain."""
    return _normalise_forward(x)[0]


def _normalise_forward(x: jax.Array) -> tuple[jax.Array, Any]:
    square = jnp.square(x.astype(jnp.float32)).mean(axis=-1, keepdims=True)
    scale = jax.lax.rsqrt(square + 1e-6)
    unit = (x * scale).astype(x.dtype)
    return unit, (unit, scale)


def _normalise_back(kept: Any, g: jax.Array) -> tuple[jax.Array]:
    unit, scale = kept
    along = (g.astype(jnp.float32) * unit).mean(axis=-1, keepdims=True)
    return (((g - unit * along) * scale).astype(g.dtype),)


normalise.defvjp(_normalise_forward, _normalise_back)


@jax.custom_vjp
def scale_by(x_NxHxK: jax.Array, gain_K: jax.Array) -> jax.Array:
    """`x * gain`."""
    return (x_NxHxK * gain_K).astype(x_NxHxK.dtype)


def _scale_back(inputs: Any, g_NxHxK: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_NxHxK, gain_K = inputs
    terms_NxHxK = g_NxHxK.astype(jnp.float32) * x_NxHxK

    def by_product() -> jax.Array:
        # A CPU adds up columns one number at a time, and turns a product with one row into that.
        ones = jax.lax.optimization_barrier(jnp.ones((2, len(x_NxHxK))))
        sums = ones @ terms_NxHxK.reshape(len(x_NxHxK), -1)
        return sums[0].reshape(-1, len(gain_K)).sum(axis=0)

    for_gain = jax.lax.platform_dependent(cpu=by_product, default=lambda: terms_NxHxK.sum((0, 1)))
    return scale_by(g_NxHxK, gain_K), for_gain


scale_by.defvjp(lambda *inputs: (scale_by(*inputs), inputs), _scale_back)


@jax.custom_vjp
def swiglu(x_Nx2xF: jax.Array) -> jax.Array:
    """`silu(gate) * up`, from the two stacked."""
    gate, up = x_Nx2xF[:, 0], x_Nx2xF[:, 1]
    return gate * up * jax.nn.sigmoid(gate)


def _swiglu_back(x_Nx2xF: jax.Array, g_NxF: jax.Array) -> tuple[jax.Array]:
    gate, up = x_Nx2xF[:, :1], x_Nx2xF[:, 1:]
    opening = jax.nn.sigmoid(x_Nx2xF[:, 0])[:, None]
    passed, slope = g_NxF[:, None] * opening, up * (1 + gate * (1 - opening))
    # A GPU would copy the two gradients to stack them, and a CPU is slow to choose between them.
    gradient = jax.lax.platform_dependent(
        cpu=lambda: jnp.concatenate([passed * slope, passed * gate], axis=1),
        default=lambda: passed * jnp.where(jnp.arange(2)[:, None] == 0, slope, gate),
    )
    return (gradient,)


swiglu.defvjp(lambda x: (swiglu(x), x), _swiglu_back)


def rotate(x_NxHK: jax.Array, turns: jax.Array) -> jax.Array:
    """Rotary positions, from 2xNx(K/2) cosines and sines. Coordinate i pairs with i + K/2."""
    cos, sin = turns[:, :, None]
    a, b = jnp.split(x_NxHK.reshape(len(x_NxHK), -1, 2 * cos.shape[-1]), 2, axis=-1)
    halves = [a * cos - b * sin, a * sin + b * cos]
    return jnp.concatenate(halves, axis=-1, dtype=x_NxHK.dtype).reshape(x_NxHK.shape)
