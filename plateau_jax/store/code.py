"""Hashes a user's function or class with the code and the settings that it refers to.

This covers what runs on the host. What JAX traces is hashed by `fingerprints.py`.
"""

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import pathlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from plateau_jax.errors import is_library

_NOT_BEHAVIOUR = ("__module__", "__doc__", "__firstlineno__", "__dataclass_fields__")
_MOST_ITEMS = 1000  # a longer list is data, and no setting


def fingerprint(thing: Any, *, is_loop: bool = False) -> str:
    """Returns a hash that is the same in another process, until the thing is edited.

    A training loop's hash is only a reason to run kept branches again and compare. So it takes in
    the whole text of the user's files, and leaves out arrays, which training changes.
    """
    digest = hashlib.sha256()
    waiting = [thing]
    seen: dict[int, Any] = {}  # it holds the objects too, so that no id is used again
    while waiting:
        item = waiting.pop()
        if item is None or isinstance(item, int | float | str | bytes | pathlib.PurePath):
            digest.update(repr(item).encode())
        elif isinstance(item, np.ndarray | np.generic) or (
            type(item).__module__.startswith("jaxlib") and hasattr(item, "shape")
        ):
            digest.update(b"" if is_loop else repr(item.shape).encode() + _bytes_of(item))
        elif id(item) not in seen:
            seen[id(item)] = item
            waiting += _parts(item)
            if is_loop and isinstance(item, types.CodeType):
                waiting.append(_text(item.co_filename))
    return digest.hexdigest()[:16]


def _bytes_of(array: Any) -> bytes:
    is_key = "key" in str(array.dtype)  # a JAX random key, which NumPy cannot hold
    return repr(array).encode() if is_key else np.asarray(array).tobytes()


def _parts(item: Any) -> list[Any]:
    """Returns what an object's behaviour depends on, as far as it is the user's."""
    if isinstance(item, list | tuple):
        return list(item[:_MOST_ITEMS])
    if isinstance(item, set | frozenset):
        return sorted(map(repr, item))
    if isinstance(item, property | classmethod | staticmethod):
        return [item.fget if isinstance(item, property) else item.__func__]
    if isinstance(item, dict):
        return list(item.items())[:_MOST_ITEMS]
    if isinstance(item, types.CodeType):
        return [item.co_code, item.co_names, item.co_consts]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, types.FunctionType) and not is_library(item.__code__.co_filename):
        return list(_function_parts(item))
    if isinstance(item, types.ModuleType):
        return [_text(getattr(item, "__file__", None))]
    if isinstance(item, type):
        # A module's name and a line's number may change while the code stays the same.
        own = [part for name, part in vars(item).items() if name not in _NOT_BEHAVIOUR]
        return [*own, *item.__bases__] if _is_users(item) else []
    is_namespace = isinstance(item, argparse.Namespace | types.SimpleNamespace)
    if is_namespace or dataclasses.is_dataclass(type(item)) or _is_users(type(item)):
        return [type(item), getattr(item, "__dict__", None)]
    return [getattr(item, "__wrapped__", None)] if callable(item) else []  # under a decorator


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    code = function.__code__
    yield from (code, function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents
    for name in _names(code):
        yield (named := function.__globals__.get(name))
        if isinstance(named, types.ModuleType) and _text(getattr(named, "__file__", None)):
            yield [vars(named).get(attribute) for attribute in _names(code)]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or not (file is None or is_library(file))


def _text(file: str | None) -> bytes | None:
    """Returns the content of a user's file. A notebook's cell has none."""
    if file is None or is_library(file) or not pathlib.Path(file).is_file():
        return None
    return pathlib.Path(file).read_bytes()
