"""Writes a call's arguments as its caller would type them, for results to suggest the next call."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from plateau_jax.errors import caller_is_python, program
from plateau_jax.verdict.results import Call

# The settings that have an argument of their own.
SHORTHANDS = {f"test.{name}": name for name in ("cap", "retention", "retention_floor", "stop")}
SHORTHANDS["baseline.seeds"] = "seeds"
_REPEATED = {"arms": "arm", "checkpoint": "checkpoint"}  # flags that are given once for each item


def call_of(function: str, **arguments: Any) -> Call:
    """Returns a call with these arguments, leaving out those that are None or empty."""
    return changed(Call(function, caller_is_python(), {}, program()), **arguments)


def changed(call: Call, **arguments: Any) -> Call:
    """Returns the call with other arguments. None removes one."""
    words = dict(call.words)
    if "settings" in arguments:
        settings = dict(arguments.pop("settings") or {})
        short = {name: settings.pop(path) for path, name in SHORTHANDS.items() if path in settings}
        arguments = arguments | {"settings": settings} | short | arguments
    for name, value in arguments.items():
        if value is None or (isinstance(value, list | tuple | dict) and not value):
            words.pop(name, None)
        else:
            words[name] = (
                f"{name}={_as_python(name, value)}"
                if call.in_python
                else shlex.join(_as_flags(name, value))
            )
    return Call(call.function, call.in_python, words, call.program)


def setting_flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--set={path}={str(value).replace(' ', '')}" for path, value in settings.items()]


def _as_python(name: str, value: Any) -> str:
    """An object that has no literal stands as a variable of the argument's name."""
    if isinstance(value, list | tuple):
        items = [_as_python(name, item) for item in value]
        return name if name in items else f"[{', '.join(items)}]"
    if isinstance(value, str | os.PathLike):
        return repr(os.fspath(value))
    return repr(value) if isinstance(value, int | float | dict) else name


def _as_flags(name: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return setting_flags(value)
    items = value if isinstance(value, list | tuple) else [value]
    if name in ("run", "runs", "logs", "models"):
        return [str(item) for item in items]
    if name in _REPEATED:
        return [f"--{_REPEATED[name]}={item}" for item in items]
    return [f"--{name}={','.join(map(str, items))}"]
