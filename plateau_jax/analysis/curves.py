"""One branch's evaluations, and the takeoff in them."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Record = dict[str, Any]  # one line of metrics.jsonl
CONTROL = "control"
NOT_DELIVERED, NO_TEST, COPY_OF = MARKS = ("not_delivered", "no_test", "copy_of")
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


STOOD_STILL = "stood_still"
_LIVELY = 5  # evaluations
_LEAST_LOSS = 1e-5  # under this, float32 can hide training that goes on


def find_logged_standstill(accuracy: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """A log's numbers are rounded, so they must repeat twice, to 4 digits, and vary elsewhere.

    Three digits will do in a log whose loss changed at every evaluation until then.
    """
    is_repeat = _repeats(accuracy, loss) & (len(np.unique(loss[np.isfinite(loss)])) > 3)
    is_repeat &= np.roll(is_repeat, 1) | np.roll(is_repeat, -1)
    first = int(is_repeat.argmax())
    too_few = 2 if first > _LIVELY and np.diff(loss[:first]).all() else 3
    for index in np.flatnonzero(is_repeat):
        is_repeat[index] = not math.isclose(float(f"{loss[index]:.{too_few}g}"), loss[index])
    return is_repeat


def updates_stood_still(curve: Curve, after: float, until: float, least: int = 1) -> int:
    """How many of the updates between two evaluations moved nothing.

    A pause of under `least` updates is none, since gradients may accumulate for that long.
    """
    is_still = curve[STOOD_STILL] == 1
    if np.isnan(curve[STOOD_STILL]).all():  # a log's reader fills that in, or a finished test
        is_still = _repeats(curve["accuracy"], curve["loss"])
    if not is_still.any():
        return 0
    lengths, pause = np.diff(curve.updates, prepend=curve.updates[0]), np.cumsum(~is_still)
    is_still &= np.bincount(pause, lengths * is_still)[pause] >= least
    is_still &= (after < curve.updates) & (curve.updates <= until)
    return int(lengths[is_still].sum())


def still_in_retention(
    curve: Curve, start: float, controls: Sequence[Curve], least: int = 1
) -> int:
    """A loss near 0 hides a standstill, but the controls are on the same schedule and show it."""
    end = curve.updates[-1]
    beside = controls if not curve["loss"][-1] > _LEAST_LOSS else ()
    return max(updates_stood_still(each, start, end, least) for each in (curve, *beside))


def _repeats(accuracy: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Marks each evaluation that is the one before it, to the last digit."""
    is_same = (loss[1:] == loss[:-1]) & (accuracy[1:] == accuracy[:-1])
    return np.append(False, is_same) & (loss > _LEAST_LOSS)
