"""Hashes of what settings cannot describe: data, and what a user's code computes."""

import argparse
import functools
import hashlib
import inspect
import pathlib
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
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
    seen: dict[int, Any] = {}

    def describe(value: Any, names: Collection[str] = ()) -> Any:
        """`names` are those that the code at hand uses, and so may look up in a module."""
        if value is None or isinstance(value, int | float | complex | str | bytes | pathlib.Path):
            return repr(value)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return of_arrays(value)
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, [*map(describe, value.co_consts)]
        if isinstance(value, types.ModuleType):
            is_theirs = not is_library(getattr(value, "__file__", None) or np.__file__)
            used = [name for name in names if is_theirs and name in vars(value)]
            return [describe(vars(value)[name]) for name in used]
        if id(value) in seen:
            return None
        seen[id(value)] = value  # kept alive, so that its id is not reused
        return [describe(part, _names_used(value) or names) for part in _parts_of(value)]

    # What it inherits from our classes is left out, so that they can gain members.
    members: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("plateau_jax."):
            names = [name for name in vars(base) if not name.startswith("__")]
            members |= {name: describe(getattr(kind, name)) for name in names}
    return of_arrays(repr(sorted(members.items())).encode())


def mentions(function: Any, name: str) -> bool:
    """Whether a function, or one of the user's that it names, has this name in its code."""
    waiting, seen = [function], []
    while waiting:
        seen.append(waiting.pop())
        if name in _names_used(seen[-1]):
            return True
        waiting += [f for f in _parts_of(seen[-1]) if inspect.isfunction(f) and f not in seen]
    return False


def _parts_of(value: Any) -> list[Any]:
    """What a function or an object holds. Our code, and libraries', holds nothing of a user's."""
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value) if isinstance(value, list | tuple) else sorted(map(repr, value))
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        if is_library(value.__code__.co_filename):
            return [getattr(value, "__wrapped__", None)]
        named = [value.__globals__[n] for n in _names_used(value) if n in value.__globals__]
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *named, *enclosed]
    kind = value if isinstance(value, type) else type(value)
    module = sys.modules.get(kind.__module__)
    is_theirs = kind.__module__ == "__main__" or not is_library(
        getattr(module, "__file__", None) or np.__file__
    )
    holds_settings = is_theirs or isinstance(value, types.SimpleNamespace | argparse.Namespace)
    if not holds_settings:
        return []
    held = getattr(value, "__dict__", {})
    own = [{name: part for name, part in held.items() if not name.startswith(("__", "_abc"))}]
    return [*own, kind] if is_theirs and kind is not value else own


def _names_used(value: Any) -> list[str]:
    """The global names and attributes in a function, also in its comprehensions and lambdas."""
    code = value.__code__ if inspect.isfunction(value) else value
    if not isinstance(code, types.CodeType):
        return []
    return [*code.co_names, *(name for inner in code.co_consts for name in _names_used(inner))]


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
