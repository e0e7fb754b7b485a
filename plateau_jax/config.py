"""Defines frozen settings that check themselves, and dotted paths into them (`model.width`)."""

import ast
import dataclasses
import math
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from plateau_jax.errors import UsageError, unknown

OPAQUE = "<opaque>"  # stands for a value that JSON cannot hold, such as an optax transform
LEFT_OUT_IF_NONE = "left_out_if_none"
_S = TypeVar("_S", bound="Settings")
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def setting(
    default: Any = dataclasses.MISSING,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    static: bool = False,
    typed: bool = True,
    added: bool = False,
    is_pattern: bool = False,
) -> Any:
    """Declares a dataclass field that `Settings` holds to these bounds.

    Args:
        static: For a lever, whether the field shapes the compiled program. Its others are traced.
        typed: For a lever, whether a user types the field. If not, the lever fills it in, and it
            is no part of an arm's name.
        added: Whether an earlier release lacked the field. Its default must then keep that
            release's behaviour, and while it has that default it is no part of a job's identity.
        is_pattern: For a lever, whether it is a regular expression, in which `/` lists no doses.
    """
    bounds = {"at least": at_least, "above": above, "at most": at_most}
    metadata = {"bounds": bounds, "static": static, "typed": typed, "added": added}
    return dataclasses.field(default=default, metadata=metadata | {"is_pattern": is_pattern})


def optional() -> Any:
    """Declares a field that only some results have. The JSON leaves it out where it is None."""
    return dataclasses.field(default=None, metadata={LEFT_OUT_IF_NONE: True})


@dataclasses.dataclass(frozen=True)
class Settings:
    """A dataclass that converts each field to its annotated type, and checks its bounds."""

    def __post_init__(self) -> None:
        kinds = typing.get_type_hints(type(self))
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kind = kinds[field.name]
            bounds = field.metadata.get("bounds", {})
            try:
                object.__setattr__(self, field.name, _coerce(value, kind, bounds))
            except TypeError:
                expected = _describe(kind, bounds)
                raise UsageError(f"{field.name} must be {expected}, not {value!r}.") from None
        self.validate()

    def validate(self) -> None:
        """Raises `UsageError` if the fields do not fit each other."""


def parse_value(text: str) -> Any:
    """Parses a typed value: a Python literal, true, false, none, or else plain text."""
    text = text.strip()
    words = {"true": True, "false": False, "none": None, "null": None}
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return words.get(text.lower(), text)


def flatten(settings: Settings) -> dict[str, Any]:
    """Returns every field by its dotted path. A value that is not plain data becomes `OPAQUE`."""
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            flat |= {f"{field.name}.{path}": leaf for path, leaf in flatten(value).items()}
        else:
            flat[field.name] = value if _is_plain(value) else OPAQUE
    return flat


def added_defaults(settings: Settings) -> dict[str, Any]:
    """Returns the default of each `added` field, by path: what a run stored without it had."""
    defaults: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            defaults |= {f"{field.name}.{path}": v for path, v in added_defaults(value).items()}
        elif field.metadata.get("added"):
            defaults[field.name] = field.default
    return defaults


def idle_additions(settings: Settings) -> set[str]:
    """Returns the paths of the `added` fields that still have their default."""
    flat = flatten(settings)
    return {path for path, default in added_defaults(settings).items() if flat[path] == default}


def changes_from(usual: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Returns the settings, by path, that `usual` has with another value."""
    flat = flatten(settings)
    return {path: value for path, value in flat.items() if usual.get(path, value) != value}


def settable(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps those of the flattened settings that `override` can change."""
    return {path: value for path, value in flat.items() if value != OPAQUE}


def override(settings: _S, changes: Mapping[str, Any]) -> _S:
    """Returns a copy with the fields at these dotted paths replaced. They are checked together."""
    paths = settable(flatten(settings))
    fields = {}
    changes_by_part: dict[str, dict[str, Any]] = {}
    for path, value in changes.items():
        if path not in paths:
            raise unknown("setting", path, paths)
        name, _, rest = path.partition(".")
        if rest:
            changes_by_part.setdefault(name, {})[rest] = value
        else:
            fields[name] = value
    for part, inner_changes in changes_by_part.items():
        try:
            fields[part] = override(getattr(settings, part), inner_changes)
        except UsageError as error:
            raise UsageError(f"{part}.{error}") from None
    return dataclasses.replace(settings, **fields) if fields else settings


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def _coerce(value: Any, kind: Any, bounds: Mapping[str, Any]) -> Any:
    """Converts a value to the annotated type. Raises `TypeError` if it does not fit."""
    origin = typing.get_origin(kind)
    args = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if callable(value) and any(typing.get_origin(each) is Callable for each in args):
            return value
        return None if value is None else _coerce(value, args[0], bounds)
    if origin is tuple:
        items = value if isinstance(value, list | tuple | range) else [value]
        return tuple(_coerce(item, args[0], bounds) for item in items)
    if kind in (int, float):
        if not _is_in_bounds(value, bounds) or (kind is int and value != int(value)):
            raise TypeError
        return kind(value)
    if origin is Literal and value not in args:
        raise TypeError
    if kind in (bool, str) and not isinstance(value, kind):
        raise TypeError
    return value


def _is_in_bounds(value: Any, bounds: Mapping[str, Any]) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        return False
    least, above, most = (bounds.get(name) for name in ("at least", "above", "at most"))
    return (
        (least is None or value >= least)
        and (above is None or value > above)
        and (most is None or value <= most)
    )


def _describe(kind: Any, bounds: Mapping[str, Any]) -> str:
    """Says what a field accepts, as in "a whole number (at least 1)"."""
    origin = typing.get_origin(kind)
    args = typing.get_args(kind)
    if origin is Literal:
        return f"one of {', '.join(args)}"
    if origin is tuple:
        return f"a list, each item {_describe(args[0], bounds)}"
    if args:
        return _describe(args[0], bounds)
    limits = [f"{words} {limit:,}" for words, limit in bounds.items() if limit is not None]
    if not limits:
        return _KIND_NAMES[kind]
    return f"{_KIND_NAMES[kind]} ({', '.join(limits)})"
