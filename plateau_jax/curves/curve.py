"""One branch's evaluations, and the takeoff in them."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

Record = dict[str, Any]  # one line of metrics.jsonl
CONTROL = "control"
TRAIN_LOSS, TRAIN_TOKENS = "train_loss", "train_tokens"


@dataclasses.dataclass(frozen=True)
class Curve:
    """The records of one branch, in order."""

    records: tuple[Record, ...] = ()

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, metric: str) -> np.ndarray:
        """A metric at each evaluation, with NaN where it has no value."""
        if metric not in self._columns:
            self._columns[metric] = np.array([r.get(metric) for r in self.records], float)
            self._columns[metric].flags.writeable = False
        return self._columns[metric]

    @functools.cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        return {}

    @property
    def updates(self) -> np.ndarray:
        return self["update"].astype(int)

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
