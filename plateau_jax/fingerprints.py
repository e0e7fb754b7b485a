"""Hashes what settings cannot describe: data, and what a user's code computes.

Run folders store these hashes to detect an edit. Changing one stops their jobs from resuming.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core


def of_arrays(*trees: Any) -> str:
    """Hashes the dtype, shape and bytes of every leaf."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(trees):
        is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


def as_shapes(tree: Any) -> Any:
    """Replaces each traced array in a tree by its shape. Other leaves stay."""

    def shape_of(leaf: Any) -> Any:
        is_traced = isinstance(leaf, jax.core.Tracer)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_traced else leaf

    return jax.tree.map(shape_of, tree)


def of_computation(function: Callable[..., Any], *inputs: Any, with_gradient: bool = False) -> str:
    """Hashes what a function computes, by tracing it. Another JAX may give another hash.

    Args:
        inputs: Trees whose `jax.ShapeDtypeStruct` leaves are traced.
        with_gradient: Whether its gradient counts too, as `stop_gradient` changes nothing else.
    """
    shapes = {}
    for path, leaf in jax.tree.leaves_with_path(inputs):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            shapes[jax.tree_util.keystr(path)] = leaf

    def forward(arrays: dict[str, jax.Array]) -> Any:
        def fill(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
            return arrays.get(jax.tree_util.keystr(path), leaf)

        return function(*jax.tree.map_with_path(fill, inputs))

    def forward_and_back(arrays: dict[str, jax.Array]) -> Any:
        floats = {}
        for name in arrays:
            if jnp.issubdtype(arrays[name].dtype, jnp.floating):
                floats[name] = arrays[name]
        result, pull_back = jax.vjp(lambda floats: forward(arrays | floats), floats)
        return result, pull_back(result)

    traced = jax.jit(forward_and_back if with_gradient else forward).trace(shapes)
    # A jaxpr is the same on every platform, and holds kernels that only a GPU can lower.
    text = re.sub(r" at 0x[0-9a-f]+", "", str(traced.jaxpr))
    # The text leaves out the inputs' names, and large arrays that the function closes over.
    return of_arrays(f"{sorted(shapes)}{text}".encode(), list(_constants(traced.jaxpr)))


def _constants(node: Any) -> Iterator[Any]:
    """Yields every constant and literal in a jaxpr, and in those that it calls."""
    if isinstance(node, list | tuple):
        for item in node:
            yield from _constants(item)
    elif isinstance(node, core.Literal):
        yield node.val
    elif hasattr(node, "eqns"):  # a jaxpr, closed or not
        yield from getattr(node, "consts", ())
        jaxpr = getattr(node, "jaxpr", node)
        yield from _constants(jaxpr.outvars)
        for equation in jaxpr.eqns:
            yield from _constants([equation.invars, *equation.params.values()])
