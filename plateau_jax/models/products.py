"""Products and lookups whose gradients are written out, since XLA's own are slow.

Each takes float32 weights and gives them a float32 gradient, whatever type it computes in.
Shapes: N tokens, D and F features, V rows of a table.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_NARROW = 64
_SMALL_TABLE = 1024


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def project(x_NxD: jax.Array, kernel_DxF: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`x @ kernel`, computed in the type of `x`. The result has `dtype`, or else that type.

    Autodiff transposes the output's gradient to get the kernel's, and the CPU backend fuses all
    that led up to it into that strided copy. That was a third of an update.
    """
    return jnp.matmul(x_NxD, kernel_DxF.astype(x_NxD.dtype), preferred_element_type=dtype)


def _project_forward(x_NxD: jax.Array, kernel_DxF: jax.Array, dtype: Any) -> tuple[jax.Array, Any]:
    return project(x_NxD, kernel_DxF, dtype), (x_NxD, kernel_DxF)


def _project_back(_: Any, inputs: Any, g_NxF: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_NxD, kernel_DxF = inputs
    g_NxF, x_DxN = g_NxF.astype(x_NxD.dtype), x_NxD.T
    if len(x_DxN) <= _NARROW:  # a CPU's small products are faster from a real copy
        copy = jax.lax.optimization_barrier
        x_DxN = jax.lax.platform_dependent(x_DxN, cpu=copy, default=lambda x: x)
    for_kernel = jnp.matmul(x_DxN, g_NxF, preferred_element_type=jnp.float32)
    return g_NxF @ kernel_DxF.astype(x_NxD.dtype).T, for_kernel


project.defvjp(_project_forward, _project_back)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def look_up(table_VxD: jax.Array, index_N: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`table[index]`, in `dtype` or else in the table's type."""
    return jnp.take(table_VxD, index_N, axis=0, mode="clip").astype(dtype or table_VxD.dtype)


def _look_up_forward(table_VxD: jax.Array, index_N: jax.Array, dtype: Any) -> tuple[jax.Array, Any]:
    return look_up(table_VxD, index_N, dtype), (table_VxD, index_N)


def _look_up_back(_: Any, inputs: Any, g_NxD: jax.Array) -> tuple[jax.Array, None]:
    table_VxD, index_N = inputs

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


look_up.defvjp(_look_up_forward, _look_up_back)


def sum_by_index(rows_NxD: jax.Array, index_N: jax.Array, size: int, run: int = 128) -> jax.Array:
    """VxD in float32: the sum of the rows with each index, added up in a fixed order.

    The rows are sorted by index and cut into R runs of S. A small product sums equal neighbours
    within a run. An index then takes its sum from the run where it first appears, and from each
    later run that opens with it.
    """
    count = len(index_N)
    padded = jnp.pad(index_N, (0, -count % run), constant_values=size)
    sorted_N, order_N = jax.lax.sort_key_val(padded, jnp.arange(len(padded)))
    sorted_RxS = sorted_N.reshape(-1, run)
    rows_RxSxD = jnp.take(rows_NxD, order_N.reshape(-1, run), axis=0, mode="clip")
    is_same_RxSxS = (sorted_RxS[:, :, None] == sorted_RxS[:, None, :]).astype(rows_NxD.dtype)
    sums_RxSxD = jnp.matmul(is_same_RxSxS, rows_RxSxD, preferred_element_type=jnp.float32)

    index_V = jnp.arange(size)
    first_run_V = jnp.maximum((sorted_RxS[:, 0] < index_V[:, None]).sum(axis=1) - 1, 0)
    first_V = run * first_run_V + (sorted_RxS[first_run_V] < index_V[:, None]).sum(axis=1)
    starts_inside_V = (jnp.take(sorted_N, first_V, mode="clip") == index_V) & (first_V % run > 0)
    inside_VxD = jnp.take(sums_RxSxD.reshape(len(padded), -1), first_V, axis=0, mode="clip")
    opens_VxR = (index_V[:, None] == sorted_RxS[:, 0]).astype(jnp.float32)
    return jnp.where(starts_inside_V[:, None], inside_VxD, 0) + opens_VxR @ sums_RxSxD[:, 0]
