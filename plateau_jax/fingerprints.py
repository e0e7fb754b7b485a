"""Hashes what settings cannot describe: data, and what a user's code computes.

Run folders store these hashes to detect an edit. Changing one stops their jobs from resuming.
"""

import argparse
import functools
import hashlib
import inspect
import pathlib
import re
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


def of_class(kind: type) -> str:
    """Hashes the bytecode of a user's class, and the values that it refers to.

    This covers the methods that run on the host, which `of_computation` cannot trace.
    """
    seen: dict[int, Any] = {}

    def describe(value: Any, names: Collection[str] = ()) -> Any:
        """Turns a value into plain data. Of a module, it takes only the attributes in `names`."""
        if value is None or isinstance(value, int | float | complex | str | bytes | pathlib.Path):
            return repr(value)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return of_arrays(value)
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, [*map(describe, value.co_consts)]
        if isinstance(value, types.ModuleType):
            if not _is_users_module(value):
                return []
            return [describe(vars(value)[name]) for name in names if name in vars(value)]
        if id(value) in seen:
            return None
        seen[id(value)] = value  # kept alive, so that its id is not reused
        return [describe(part, _names_used(value) or names) for part in _parts_of(value)]

    # What it inherits from our classes is left out, so that they can gain members.
    members: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("plateau_jax."):
            for name in list(vars(base)):
                if not name.startswith("__"):
                    members[name] = describe(getattr(kind, name))
    return of_arrays(repr(sorted(members.items())).encode())


def mentions(function: Any, name: str) -> bool:
    """Returns whether this name is in a function's code, or in a user's function that it calls."""
    waiting = [function]
    seen = []
    while waiting:
        current = waiting.pop()
        seen.append(current)
        if name in _names_used(current):
            return True
        for part in _parts_of(current):
            if inspect.isfunction(part) and part not in seen:
                waiting.append(part)
    return False


def _parts_of(value: Any) -> list[Any]:
    """Returns what a container, function or object holds. It does not look inside libraries."""
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        return _parts_of_function(value)
    return _parts_of_object(value)


def _parts_of_function(function: types.FunctionType) -> list[Any]:
    if is_library(function.__code__.co_filename):
        return [getattr(function, "__wrapped__", None)]  # a decorator may hold a user's function
    scope = function.__globals__
    named = [scope[name] for name in _names_used(function) if name in scope]
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *named, *enclosed]


def _parts_of_object(value: Any) -> list[Any]:
    """Returns the attributes of a namespace, or of a user's class or object, and its class."""
    kind = value if isinstance(value, type) else type(value)
    is_users = kind.__module__ == "__main__" or _is_users_module(sys.modules.get(kind.__module__))
    if not (is_users or isinstance(value, types.SimpleNamespace | argparse.Namespace)):
        return []
    attributes = {}
    for name, part in getattr(value, "__dict__", {}).items():
        if not name.startswith(("__", "_abc")):
            attributes[name] = part
    return [attributes, kind] if is_users and kind is not value else [attributes]


def _is_users_module(module: types.ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return not is_library(file or np.__file__)  # a module with no file counts as a library


def _names_used(value: Any) -> list[str]:
    """Lists the globals and attributes that a function names, also in its nested functions."""
    code = value.__code__ if inspect.isfunction(value) else value
    if not isinstance(code, types.CodeType):
        return []
    names = list(code.co_names)
    for constant in code.co_consts:
        names += _names_used(constant)
    return names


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
