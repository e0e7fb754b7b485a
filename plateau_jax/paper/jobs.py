"""What a study runs. Studies that name the same job share it.

A setting or a dose such as `{2*width}` is relative to the preset: see `Scale`.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, TypedDict

from plateau_jax.config import parse_value


class Scale(TypedDict, total=False):
    """The preset's own sizes. The last four belong to one task."""

    rate: float
    width: int
    head: int  # the size of one
    wait: int  # about how long a control waits
    cap: int
    branch_at: int
    updates: int  # the baseline's length
    ramp: int  # updates between the default ramp's steps
    verbatim: int  # the verbatim stage's length
    properties: int
    words: int  # of each property


def scaled(text: str, scale: Mapping[str, Any]) -> str:
    """Turns each `{factor*size}` into a number."""

    def product(found: re.Match[str]) -> str:
        value = float(found[1]) * (size := scale[found[2]])
        return str(round(value)) if isinstance(size, int) else f"{value:.6g}"

    return re.sub(r"\{([\d.]+)\*(\w+)\}", product, text)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Trained:
    """Arms by the names that claims know them by, and the metrics whose curves are kept."""

    arms: Mapping[str, str] = dataclasses.field(default_factory=dict)
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    curves: tuple[str, ...] = ()

    def arms_at(self, scale: Scale) -> list[str]:
        return [scaled(arm, scale) for arm in self.arms.values()]

    def settings_at(self, scale: Scale) -> dict[str, Any]:
        return {path: parse_value(scaled(text, scale)) for path, text in self.settings.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class Seeds(_Trained):
    """Seeds 1 to `count` from scratch."""

    name: str
    task: str
    count: int


@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    """A baseline's checkpoint on the plateau, at the update `at` or else before it."""

    name: str
    baseline: Seeds
    at: str = "{1*branch_at}"
    lends: bool = False  # the later checkpoint that `swap_half` borrows is kept with it


@dataclasses.dataclass(frozen=True, eq=False)
class Test(_Trained):
    """A branch test on three data orders."""

    name: str
    start: Start

    @property
    def baseline(self) -> Seeds:
        return self.start.baseline


@dataclasses.dataclass(frozen=True, eq=False)
class Reads:
    """Both reads, on every checkpoint of a baseline."""

    name: str
    baseline: Seeds


Job = Seeds | Test | Reads

MQAR = Seeds("mqar_seeds", "mqar", 8, curves=("accuracy", "loss"))
GRADED = Seeds("graded_seeds", "graded", 3, curves=("accuracy", "verbatim_accuracy"))
MQAR_START = Start("mqar", MQAR, lends=True)
GRADED_START = Start("graded", GRADED)


def origin_of(job: Job) -> Seeds:
    return job if isinstance(job, Seeds) else job.baseline
