"""The built-in model's operations, most with a written-out gradient that beats autodiff's speed.

Weights and their gradients are float32, whatever type the activations have. Sums are taken in
float32. Where a CPU and a GPU prefer different forms, `jax.lax.platform_dependent` picks one.

Shapes: N tokens, D and F features, V rows of a table, B rows, L tokens a row, Q queries a row,
H heads, K size of a head.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_NARROW = 64  # up to this width, a CPU's product is faster from a real transposed copy
_SMALL_TABLE = 1024  # up to this many rows, a GPU takes a lookup's gradient by a one-hot product

einsum_float32 = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def project(x_NxD: jax.Array, kernel_DxF: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Returns `x @ kernel`, computed in the type of `x`, as `dtype` or else in that type.

    Autodiff transposes the output's gradient to get the kernel's, and the CPU backend fuses all
    that led up to it into that strided copy. That costs a third of an update.
    """
    return jnp.matmul(x_NxD, kernel_DxF.astype(x_NxD.dtype), preferred_element_type=dtype)


def _project_forward(x_NxD: jax.Array, kernel_DxF: jax.Array, dtype: Any) -> tuple[jax.Array, Any]:
    return project(x_NxD, kernel_DxF, dtype), (x_NxD, kernel_DxF)


def _project_backward(_: Any, saved: Any, g_NxF: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_NxD, kernel_DxF = saved
    g_NxF = g_NxF.astype(x_NxD.dtype)
    x_DxN = x_NxD.T
    if len(x_DxN) <= _NARROW:
        copy = jax.lax.optimization_barrier
        x_DxN = jax.lax.platform_dependent(x_DxN, cpu=copy, default=lambda x: x)
    g_kernel = jnp.matmul(x_DxN, g_NxF, preferred_element_type=jnp.float32)
    g_x = g_NxF @ kernel_DxF.astype(x_NxD.dtype).T
    return g_x, g_kernel


project.defvjp(_project_forward, _project_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def look_up(table_VxD: jax.Array, index_N: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Returns `table[index]`, as `dtype` or else in the table's type."""
    return jnp.take(table_VxD, index_N, axis=0, mode="clip").astype(dtype or table_VxD.dtype)


def _look_up_forward(table_VxD: jax.Array, index_N: jax.Array, dtype: Any) -> tuple[jax.Array, Any]:
    return look_up(table_VxD, index_N, dtype), (table_VxD, index_N)


def _look_up_backward(_: Any, saved: Any, g_NxD: jax.Array) -> tuple[jax.Array, None]:
    table_VxD, index_N = saved

    def by_scatter() -> jax.Array:
        addends = g_NxD.astype(table_VxD.dtype)
        return jnp.zeros_like(table_VxD).at[index_N].add(addends, mode="promise_in_bounds")

    def by_product() -> jax.Array:
        is_row_VxN = jax.nn.one_hot(index_N, len(table_VxD), axis=0, dtype=g_NxD.dtype)
        return jnp.matmul(is_row_VxN, g_NxD, preferred_element_type=table_VxD.dtype)

    def by_sorting() -> jax.Array:
        return sum_by_index(g_NxD, index_N, len(table_VxD)).astype(table_VxD.dtype)

    # Under exact replay, a GPU's scatter takes dozens of kernels, or one row at a time.
    default = by_product if len(table_VxD) <= _SMALL_TABLE else by_sorting
    return jax.lax.platform_dependent(cpu=by_scatter, default=default), None


look_up.defvjp(_look_up_forward, _look_up_backward)


def sum_by_index(rows_NxD: jax.Array, index_N: jax.Array, size: int, run: int = 128) -> jax.Array:
    """Returns the sum of the rows with each index, as VxD in float32, added in a fixed order.

    The rows are sorted by index and cut into R runs of S. A small product sums equal neighbours
    within a run. An index then takes its sum from the run where it first appears, and from each
    later run that opens with it.
    """
    padded_N = jnp.pad(index_N, (0, -len(index_N) % run), constant_values=size)
    sorted_N, order_N = jax.lax.sort_key_val(padded_N, jnp.arange(len(padded_N)))
    sorted_RxS = sorted_N.reshape(-1, run)
    rows_RxSxD = jnp.take(rows_NxD, order_N.reshape(-1, run), axis=0, mode="clip")
    is_same_RxSxS = (sorted_RxS[:, :, None] == sorted_RxS[:, None, :]).astype(rows_NxD.dtype)
    sums_RxSxD = jnp.matmul(is_same_RxSxS, rows_RxSxD, preferred_element_type=jnp.float32)

    index_V = jnp.arange(size)
    first_run_V = jnp.maximum((sorted_RxS[:, 0] < index_V[:, None]).sum(axis=1) - 1, 0)
    first_V = run * first_run_V + (sorted_RxS[first_run_V] < index_V[:, None]).sum(axis=1)
    starts_inside_V = (jnp.take(sorted_N, first_V, mode="clip") == index_V) & (first_V % run > 0)
    inside_VxD = jnp.take(sums_RxSxD.reshape(len(padded_N), -1), first_V, axis=0, mode="clip")
    opens_VxR = (index_V[:, None] == sorted_RxS[:, 0]).astype(jnp.float32)
    return jnp.where(starts_inside_V[:, None], inside_VxD, 0) + opens_VxR @ sums_RxSxD[:, 0]


@jax.custom_vjp
def normalise(x: jax.Array) -> jax.Array:
    """Applies RMSNorm with no gain."""
    return _normalise_forward(x)[0]


def _normalise_forward(x: jax.Array) -> tuple[jax.Array, Any]:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(axis=-1, keepdims=True)
    scale = jax.lax.rsqrt(mean_square + 1e-6)
    unit = (x * scale).astype(x.dtype)
    return unit, (unit, scale)


def _normalise_backward(saved: Any, g: jax.Array) -> tuple[jax.Array]:
    unit, scale = saved
    along_unit = (g.astype(jnp.float32) * unit).mean(axis=-1, keepdims=True)
    g_x = (g - unit * along_unit) * scale
    return (g_x.astype(g.dtype),)


normalise.defvjp(_normalise_forward, _normalise_backward)


@jax.custom_vjp
def scale_by(x_NxHxK: jax.Array, gain_K: jax.Array) -> jax.Array:
    """Returns `x * gain`, in the type of `x`."""
    return (x_NxHxK * gain_K).astype(x_NxHxK.dtype)


def _scale_by_forward(x_NxHxK: jax.Array, gain_K: jax.Array) -> tuple[jax.Array, Any]:
    return scale_by(x_NxHxK, gain_K), (x_NxHxK, gain_K)


def _scale_by_backward(saved: Any, g_NxHxK: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_NxHxK, gain_K = saved
    terms_NxHxK = g_NxHxK.astype(jnp.float32) * x_NxHxK

    def by_product() -> jax.Array:
        # A CPU adds up columns one number at a time, and turns a product with one row into that.
        ones = jax.lax.optimization_barrier(jnp.ones((2, len(x_NxHxK))))
        sums = ones @ terms_NxHxK.reshape(len(x_NxHxK), -1)
        return sums[0].reshape(-1, len(gain_K)).sum(axis=0)

    g_gain = jax.lax.platform_dependent(cpu=by_product, default=lambda: terms_NxHxK.sum((0, 1)))
    return scale_by(g_NxHxK, gain_K), g_gain


scale_by.defvjp(_scale_by_forward, _scale_by_backward)


@jax.custom_vjp
def swiglu(x_Nx2xF: jax.Array) -> jax.Array:
    """Returns `silu(gate) * up`, from the two stacked on axis 1."""
    gate = x_Nx2xF[:, 0]
    up = x_Nx2xF[:, 1]
    return gate * up * jax.nn.sigmoid(gate)


def _swiglu_forward(x_Nx2xF: jax.Array) -> tuple[jax.Array, jax.Array]:
    return swiglu(x_Nx2xF), x_Nx2xF


def _swiglu_backward(x_Nx2xF: jax.Array, g_NxF: jax.Array) -> tuple[jax.Array]:
    gate = x_Nx2xF[:, :1]
    up = x_Nx2xF[:, 1:]
    sigmoid = jax.nn.sigmoid(x_Nx2xF[:, 0])[:, None]
    g_gated = g_NxF[:, None] * sigmoid
    slope = up * (1 + gate * (1 - sigmoid))
    # A GPU would copy the two gradients to stack them, and a CPU is slow to choose between them.
    g_x = jax.lax.platform_dependent(
        cpu=lambda: jnp.concatenate([g_gated * slope, g_gated * gate], axis=1),
        default=lambda: g_gated * jnp.where(jnp.arange(2)[:, None] == 0, slope, gate),
    )
    return (g_x,)


swiglu.defvjp(_swiglu_forward, _swiglu_backward)


def rotate(x_NxHK: jax.Array, cos_and_sin: jax.Array) -> jax.Array:
    """Applies rotary positions from 2xNx(K/2) cosines and sines. Entry i pairs with i + K/2."""
    cos, sin = cos_and_sin[:, :, None]
    x_NxHxK = x_NxHK.reshape(len(x_NxHK), -1, 2 * cos.shape[-1])
    first, second = jnp.split(x_NxHxK, 2, axis=-1)
    halves = [first * cos - second * sin, first * sin + second * cos]
    return jnp.concatenate(halves, axis=-1, dtype=x_NxHK.dtype).reshape(x_NxHK.shape)


@jax.custom_vjp
def causal_attention(
    query_BxHxQxK: jax.Array, key_BxHxLxK: jax.Array, value_BxHxLxK: jax.Array, at_BxQ: jax.Array
) -> jax.Array:
    """Returns the BxHxQxK attention output for scaled queries at the positions `at`.

    The backward pass keeps one QxL array for each head, in the type of `value`.
    """
    return _attention_forward(query_BxHxQxK, key_BxHxLxK, value_BxHxLxK, at_BxQ)[0]


def _attention_forward(query: jax.Array, key: jax.Array, value: jax.Array, at: jax.Array) -> Any:
    visible = jnp.arange(key.shape[2]) <= at[:, None, :, None]
    scores = einsum_float32("bhqk,bhlk->bhql", query, key)

    def in_one_kernel() -> tuple[jax.Array, jax.Array]:
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        return weights.astype(value.dtype), jnp.ones_like(scores[..., :1])

    def in_few_passes() -> tuple[jax.Array, jax.Array]:
        # Any shift near the largest score will do, and the largest integer is found far sooner.
        shift = scores.astype(jnp.int32).max(-1, keepdims=True, where=visible, initial=-(2**31))
        odds = jnp.where(visible, jnp.exp(scores - shift), 0).astype(value.dtype)
        return odds, 1 / odds.sum(axis=-1, keepdims=True, dtype=jnp.float32)

    # The attention weights are `odds * scale`.
    odds, scale = jax.lax.platform_dependent(cpu=in_few_passes, default=in_one_kernel)
    output = ((odds @ value) * scale).astype(value.dtype)
    return output, (query, key, value, odds, scale, output)


def _attention_backward(saved: Any, g_output: jax.Array) -> tuple[Any, ...]:
    query, key, value, odds, scale, output = saved
    g_scaled = (g_output * scale).astype(value.dtype)

    def in_one_kernel() -> tuple[jax.Array, ...]:
        g_weights = jnp.einsum("bhqk,bhlk->bhql", g_scaled, value).astype(jnp.float32)
        mean = (g_weights * odds).sum(axis=-1, keepdims=True)
        g_scores = (odds * (g_weights - mean)).astype(value.dtype)
        sum_over_queries = functools.partial(jnp.einsum, "bhql,bhqk->bhlk")
        return g_scores @ key, sum_over_queries(g_scores, query), sum_over_queries(odds, g_scaled)

    def in_few_passes() -> tuple[jax.Array, ...]:
        # The mean comes from the small arrays, as in FlashAttention (Dao et al. 2022).
        mean = (g_scaled.astype(jnp.float32) * output).sum(axis=-1, keepdims=True)
        g_odds = einsum_float32("bhqk,bhlk->bhql", g_scaled, value)
        g_scores = (odds * (g_odds - mean)).astype(value.dtype)
        # In this order only the small arrays are transposed.
        return g_scores @ key, (query.mT @ g_scores).mT, (g_scaled.mT @ odds).mT

    g_query, g_key, g_value = jax.lax.platform_dependent(cpu=in_few_passes, default=in_one_kernel)
    return g_query, g_key, g_value, None


causal_attention.defvjp(_attention_forward, _attention_backward)
