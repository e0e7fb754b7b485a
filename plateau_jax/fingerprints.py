"""Hashes of what settings cannot describe: data, and what a user's code computes."""

import hashlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from plateau_jax.errors import is_library


def of_arrays(*trees: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(trees):
        is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


def as_shapes(tree: Any) -> Any:
    """The tree with each traced array replaced by its shape. Other leaves stay."""

    def shape_of(leaf: Any) -> Any:
        is_traced = isinstance(leaf, jax.core.Tracer)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_traced else leaf

    return jax.tree.map(shape_of, tree)


def of_computation(function: Callable[..., Any], *inputs: Any, with_gradient: bool = False) -> str:
    """Traces the function, and compiles nothing. Another JAX may give another hash.

    Args:
        inputs: Trees whose `jax.ShapeDtypeStruct` leaves are traced. Those that the function does
            not use leave no mark, so a tree can gain fields.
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
        floats = {k: arrays[k] for k in used if jnp.issubdtype(arrays[k].dtype, jnp.floating)}
        result, pull_back = jax.vjp(lambda floats: forward(arrays | floats), floats)
        return result, pull_back(result)

    traced = jax.jit(forward).trace(shapes)
    used = _used_inputs(traced.jaxpr.jaxpr, sorted(shapes))
    if with_gradient:
        traced = jax.jit(forward_and_back).trace(shapes)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    # The text leaves out the inputs' names, and large arrays that the function closes over.
    return of_arrays(f"{used}{text}".encode(), list(_constants(traced.jaxpr)))


def of_class(kind: type) -> str:
    """Its methods that run on the host and are never traced, with the names that they use."""
    seen: list[Any] = []

    def describe(value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, [*map(describe, value.co_consts)]
        if isinstance(value, list | tuple):
            return [*map(describe, value)]
        if not inspect.isfunction(value):
            return value if isinstance(value, int | float | str) else None
        # Our functions, and libraries', do not change with a user's edit.
        if value in seen or is_library(value.__code__.co_filename):
            return None
        seen.append(value)
        used = inspect.getclosurevars(value)
        return describe([value.__code__, *used.globals.values(), *used.nonlocals.values()])

    # What it inherits from our classes is left out, so that they can gain members.
    members: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("plateau_jax."):
            names = [name for name in vars(base) if not name.startswith("__")]
            members |= {name: describe(getattr(kind, name)) for name in names}
    return of_arrays(repr(sorted(members.items())).encode())


def _used_inputs(jaxpr: core.Jaxpr, names: list[str]) -> list[str]:
    read = {id(variable) for variable in jaxpr.outvars}
    for equation in jaxpr.eqns:
        read.update(map(id, equation.invars))
    return [name for name, value in zip(names, jaxpr.invars, strict=True) if id(value) in read]


def _constants(node: Any) -> Iterator[Any]:
    if isinstance(node, list | tuple):
        for item in node:
            yield from _constants(item)
    elif isinstance(node, core.Literal):
        yield node.val
    elif hasattr(node, "eqns"):  # a jaxpr, closed or not
        yield from getattr(node, "consts", ())
        jaxpr = getattr(node, "jaxpr", node)
        yield from _constants(
            [jaxpr.outvars, *([e.invars, *e.params.values()] for e in jaxpr.eqns)]
        )
