"""Frozen settings that check themselves, and dotted paths into them (`model.width`)."""

import ast
import dataclasses
import math
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from plateau_jax.errors import UsageError, unknown

OPAQUE = "<opaque>"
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
) -> Any:
    """A field with bounds.

    A lever's `static` field shapes the program, and its others are traced. One that is not
    `typed` is filled in by the lever, and is no part of an arm's name. A field that a
    release lacked must be `added`, with the default that keeps that release's behaviour.
    """
    bounds = {"at least": at_least, "above": above, "at most": at_most}
    metadata = {"bounds": bounds, "static": static, "typed": typed, "added": added}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Coerces each field to its annotated type and holds it to its bounds."""

    def __post_init__(self) -> None:
        kinds = typing.get_type_hints(type(self))
        for field in dataclasses.fields(self):
            value, kind = getattr(self, field.name), kinds[field.name]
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
    """A value as typed on a command line: a Python literal, true, false, none, or else a word."""
    words = {"true": True, "false": False, "none": None, "null": None}
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        return words.get(text.strip().lower(), text.strip())


def flatten(settings: Settings) -> dict[str, Any]:
    """Every field by its dotted path. A part that is not plain data shows as `OPAQUE`."""
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            flat |= {f"{field.name}.{path}": leaf for path, leaf in flatten(value).items()}
        else:
            flat[field.name] = value if _is_plain(value) else OPAQUE
    return flat


def idle_additions(settings: Settings) -> set[str]:
    """The paths of the `added` fields that have their default, and so are no part of a job."""
    paths = set()
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            paths |= {f"{field.name}.{path}" for path in idle_additions(value)}
        elif field.metadata.get("added") and value == field.default:
            paths.add(field.name)
    return paths


def changes_from(usual: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Those of `flatten`'s settings that `usual` has with another value."""
    return {path: v for path, v in flatten(settings).items() if usual.get(path, v) != v}


def settable(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `flatten`'s settings that `override` takes."""
    return {path: value for path, value in flat.items() if value != OPAQUE}


def override(settings: _S, changes: Mapping[str, Any]) -> _S:
    """A copy with the fields at these dotted paths replaced, and checked together."""
    paths = settable(flatten(settings))
    for path in changes:
        if path not in paths:
            raise unknown("setting", path, paths)
    fields = {path: value for path, value in changes.items() if "." not in path}
    for part in dict.fromkeys(path.partition(".")[0] for path in changes if "." in path):
        prefix = f"{part}."
        inner = {p.removeprefix(prefix): v for p, v in changes.items() if p.startswith(prefix)}
        try:
            fields[part] = override(getattr(settings, part), inner)
        except UsageError as error:
            raise UsageError(f"{prefix}{error}") from None
    return dataclasses.replace(settings, **fields) if fields else settings


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def _coerce(value: Any, kind: Any, bounds: Mapping[str, Any]) -> Any:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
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
    if (origin is Literal and value not in args) or (
        kind in (bool, str) and not isinstance(value, kind)
    ):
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
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return f"one of {', '.join(args)}"
    if origin is tuple:
        return f"a list, each item {_describe(args[0], bounds)}"
    if args:
        return _describe(args[0], bounds)
    limits = [f"{k} {v:,}" for k, v in bounds.items() if v is not None]
    return " ".join([_KIND_NAMES[kind], *([f"({', '.join(limits)})"] if limits else [])])
