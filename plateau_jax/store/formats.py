"""Turns results into JSON and back, and copies a test's findings onto its curves."""

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from plateau_jax.config import LEFT_OUT_IF_NONE
from plateau_jax.verdict.comparison import OFF_PLATEAU
from plateau_jax.verdict.curves import NO_TEST, NOT_DELIVERED, Curve
from plateau_jax.verdict.results import Cause, Outcome, PoolResult, Result

_T = TypeVar("_T")
_field_types = functools.cache(typing.get_type_hints)


def to_json(value: Any) -> Any:
    """Returns a result, or a part of one, as plain dictionaries, lists, numbers and text."""
    if dataclasses.is_dataclass(value):
        fields = {}
        if isinstance(value, PoolResult) and len(value.tests) == 1:
            fields = to_json(value.tests[0])  # so that scripts can read it as one job's result
        for field in dataclasses.fields(value):
            held = getattr(value, field.name)
            if held is not None or not field.metadata.get(LEFT_OUT_IF_NONE):
                fields[field.name] = to_json(held)
        return fields
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return value.value if isinstance(value, enum.Enum) else value


def from_json(kind: type[_T], stored: Any) -> _T:
    """Rebuilds a dataclass from its JSON. A field that the JSON lacks gets its default.

    Raises:
        KeyError: For a missing field that has no default.
        TypeError, ValueError: For a value of the wrong kind.
    """
    return typing.cast(_T, _parse(kind, stored))


def _parse(kind: Any, stored: Any) -> Any:
    container, parts = typing.get_origin(kind), typing.get_args(kind)
    if container in (types.UnionType, typing.Union):  # always of one type and None
        return None if stored is None else _parse(parts[0], stored)
    if container is Mapping:
        return {key: _parse(parts[1], item) for key, item in dict(stored).items()}
    if container in (Sequence, tuple):
        items = [_parse(parts[0], item) for item in stored]
        return tuple(items) if container is tuple else items
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {}
        for field in dataclasses.fields(kind):
            is_required = field.default is field.default_factory  # neither is given
            if is_required or field.name in stored:
                fields[field.name] = _parse(_field_types(kind)[field.name], stored[field.name])
        return kind(**fields)
    if issubclass(kind, enum.Enum):
        return kind(stored)
    return kind(*stored) if issubclass(kind, tuple) else stored


def marks_of_arm(test: Result, arm: str) -> dict[str, Any]:
    """Returns what a test found wrong with an arm that its curves do not show, by column."""
    marks = {}
    no_test = test.branch_point and OFF_PLATEAU.get(test.branch_point.state)
    if test.has_one_order and not test.starts:
        no_test = no_test or "every data order trained on the same rows; test across seeds"
    for verdict in test.verdicts:
        if verdict.arm == arm and verdict.outcome == Outcome.NOT_DELIVERED:
            marks[NOT_DELIVERED] = verdict.reason
        if verdict.arm == arm and (verdict.no_test or no_test):
            marks[NO_TEST] = verdict.no_test or no_test or ""
        if verdict.arm == arm and verdict.cause == Cause.NEEDS_DOSE:
            marks[NO_TEST] = "its loop reported no dose"
    return marks


def with_marks(test: Result, curve: Curve) -> Curve:
    """Adds the marks to each record, so that they hold in a CSV file that is made from it."""
    marks = marks_of_arm(test, curve.arm)
    return Curve(tuple(record | marks for record in curve.records)) if marks else curve
