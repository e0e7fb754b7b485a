"""One branch's evaluations, and the takeoff in them."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Record = dict[str, Any]  # one line of metrics.jsonl
CONTROL = "control"
TRAIN_LOSS, TRAIN_TOKENS = "train_loss", "train_tokens"
ACTED, ACTED_AT_START = "acted", "acted_at_start"  # logged beside a user's lever


class Columns(Sequence[Record]):
    """Records that are held as arrays, since a log may have millions."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays

    def __len__(self) -> int:
        return len(self._arrays["update"])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[each] for each in range(len(self))[index])
        return {name: array[[index]].tolist()[0] for name, array in self._arrays.items()}

    def column(self, name: str) -> Any:
        return self._arrays.get(name, np.broadcast_to(np.nan, len(self)))


@dataclasses.dataclass(frozen=True)
class Curve:
    """The records of one branch, in order."""

    records: Sequence[Record] = ()

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, metric: str) -> np.ndarray:
        """A metric at each evaluation, with NaN where it has no value."""
        if metric not in self._columns:
            self._columns[metric] = np.asarray(self.labels(metric), float).view()
            self._columns[metric].flags.writeable = False
        return self._columns[metric]

    def labels(self, field: str) -> Sequence[Any]:
        """A field of any type at each evaluation."""
        if isinstance(self.records, Columns):
            return self.records.column(field)
        return [record.get(field) for record in self.records]

    @functools.cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        return {}

    @functools.cached_property
    def updates(self) -> np.ndarray:
        return np.asarray(self.labels("update"), int)

    @property
    def diverged(self) -> bool:
        """A branch ends at the evaluation that finds it diverged."""
        return bool(self.records and self.records[-1].get("diverged"))

    @property
    def final(self) -> float | None:
        return None if self.diverged else self.records[-1]["accuracy"]

    def tokens_by(self, update: int) -> int:
        """How many tokens it had trained on by this update, or by its last."""
        spent = np.cumsum(np.nan_to_num(self[TRAIN_TOKENS]) * np.diff(self.updates, prepend=0))
        return round(np.interp(update, self.updates, spent))

    def until(self, update: int) -> "Curve":
        return Curve(tuple(record for record in self.records if record["update"] <= update))


def split_curves(records: Iterable[Record], *also_by: str) -> dict[tuple[Any, ...], Curve]:
    """Curves by arm, by order or seed, and by any other fields."""
    branches: dict[tuple[Any, ...], list[Record]] = {}
    for record in records:
        fields = ("arm", "order" if "order" in record else "seed", *also_by)
        branches.setdefault(tuple(map(record.__getitem__, fields)), []).append(record)
    return {branch: Curve(tuple(lines)) for branch, lines in branches.items()}


def midway_threshold(stuck_level: float) -> float:
    """The accuracy that takeoff must pass."""
    return (stuck_level + 1) / 2


def first_streak(flags: np.ndarray, length: int) -> int | None:
    """The index where `length` true values first stand in a row."""
    run = 0
    for index, flag in enumerate(flags):
        run = run + 1 if flag else 0
        if run == length:
            return index - length + 1
    return None


def find_takeoff(curve: Curve, threshold: float, hold: int) -> int | None:
    """The update that starts the earliest streak of `hold` evaluations above the threshold."""
    start = first_streak(curve["accuracy"] > threshold, hold)
    return None if start is None else int(curve.updates[start])


def status_of(curve: Curve, takeoff: int | None) -> str:
    return "diverged" if curve.diverged else "censored" if takeoff is None else "took_off"
