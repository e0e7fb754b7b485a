"""A curve: the evaluations of one branch, in order."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Record = dict[str, Any]  # one line of metrics.jsonl
CONTROL = "control"
TRAINING, TREATMENT, RETENTION = "training", "treatment", "retention"  # the phases

# Names of columns.
TRAIN_LOSS, TRAIN_TOKENS = "train_loss", "train_tokens"
ACTED, ACTED_AT_START = "acted", "acted_at_start"  # logged beside a user's lever
NOT_DELIVERED, NO_TEST, COPY_OF = MARKS = ("not_delivered", "no_test", "copy_of")
STOOD_STILL = "stood_still"

LEAST_LOSS = 1e-5  # under this, float32 can hide training that goes on
_LIVELY = 5  # evaluations


class BranchId(NamedTuple):
    """Names one branch of a test.

    `run` is set only in a pool, where each job has its controls. `seed` names the start that the
    branch left, if that is known.
    """

    arm: str
    order: int
    run: str | None = None
    seed: int | None = None


class Columns(Sequence[Record]):
    """Records that are held as arrays, since a log may have millions."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return len(self.arrays["update"])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[each] for each in range(len(self))[index])
        return {name: array[[index]].tolist()[0] for name, array in self.arrays.items()}


@dataclasses.dataclass(frozen=True)
class Curve:
    """The evaluations of one branch. `curve["loss"]` gives that metric as an array."""

    records: Sequence[Record] = ()

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, metric: str) -> np.ndarray:
        """Returns a metric at each evaluation, with NaN where it has no value."""
        if metric not in self._cache:
            values = np.asarray(self._column(metric), float).view()
            values.flags.writeable = False
            self._cache[metric] = values
        return self._cache[metric]

    @property
    def arm(self) -> str:
        """The label of its arm."""
        return str(self.records[0]["arm"])

    @property
    def number(self) -> int:
        """Its data order in a test, and otherwise its seed."""
        first = self.records[0]
        return int(first["order"] if "order" in first else first["seed"])

    @functools.cached_property
    def updates(self) -> np.ndarray:
        """The update of each evaluation."""
        return np.asarray(self._column("update"), int)

    @functools.cached_property
    def is_treated(self) -> np.ndarray:
        """Marks the evaluations that are not in the retention check."""
        return np.asarray(self._column("phase") != RETENTION, bool)

    @property
    def treated_until(self) -> int:
        """The update of the last evaluation before any retention check."""
        return int(self.updates[self.is_treated].max(initial=0))

    @property
    def diverged(self) -> bool:
        """Whether a loss or a weight stopped being finite. The curve ends there."""
        return bool(self.records and self.records[-1].get("diverged"))

    def final(self, metric: str) -> float | None:
        """Returns a metric's last value, or None if the branch diverged."""
        return None if self.diverged else self.records[-1][metric]

    def tokens_by(self, update: int) -> int | None:
        """Returns how many tokens it had trained on by this update, if the curve says."""
        if np.isnan(self[TRAIN_TOKENS]).all():
            return None
        gaps = np.diff(self.updates, prepend=0)
        spent = np.cumsum(np.nan_to_num(self[TRAIN_TOKENS]) * gaps)
        return round(np.interp(update, self.updates, spent))

    def until(self, update: int) -> "Curve":
        """Returns the curve as it stood at this update."""
        return Curve(tuple(record for record in self.records if record["update"] <= update))

    def _column(self, name: str) -> Any:
        if isinstance(self.records, Columns):
            return self.records.arrays.get(name, np.broadcast_to(np.nan, len(self)))
        return np.array([record.get(name) for record in self.records], object)

    @functools.cached_property
    def _cache(self) -> dict[str, np.ndarray]:
        return {}


def split_curves(records: Iterable[Record]) -> dict[tuple[str, int], Curve]:
    """Groups the records of one job into curves, by arm and by order or seed."""
    branches: dict[tuple[str, int], list[Record]] = {}
    for record in records:
        number = record["order"] if "order" in record else record["seed"]
        branches.setdefault((record["arm"], number), []).append(record)
    return {branch: Curve(tuple(lines)) for branch, lines in branches.items()}


def join_curves(curves: Iterable[Curve]) -> list[Record]:
    """Returns the records of these curves, one curve after another."""
    return [record for curve in curves for record in curve.records]


def first_streak(flags: np.ndarray, length: int) -> int | None:
    """Returns the index at which `length` true values first stand in a row."""
    counts = np.append(0, np.cumsum(flags))
    starts = np.flatnonzero(counts[length:] - counts[:-length] == length)
    return int(starts[0]) if starts.size else None


def mark_repeats(accuracy: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Marks each evaluation that equals the one before it, to the last digit."""
    is_same = (loss[1:] == loss[:-1]) & (accuracy[1:] == accuracy[:-1])
    return np.append(False, is_same) & (loss > LEAST_LOSS)


def find_logged_standstill(accuracy: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Marks the evaluations of a log at which the weights had not moved, as at a rate of 0.

    A log's numbers are rounded. So they must repeat twice, to four digits, and vary elsewhere.
    Three digits will do if the loss had changed at every evaluation until then.
    """
    varies = len(np.unique(loss[np.isfinite(loss)])) > 3
    is_repeat = mark_repeats(accuracy, loss) & varies
    is_repeat &= np.roll(is_repeat, 1) | np.roll(is_repeat, -1)
    first = int(is_repeat.argmax())
    too_few = 2 if first > _LIVELY and np.diff(loss[:first]).all() else 3
    for index in np.flatnonzero(is_repeat):
        rounded = float(f"{loss[index]:.{too_few}g}")
        is_repeat[index] = not math.isclose(rounded, loss[index])
    return is_repeat


def updates_stood_still(curve: Curve, after: float, until: float, least: int = 1) -> int:
    """Counts the updates between `after` and `until` that moved no weight.

    A pause of under `least` updates does not count, since gradients may accumulate for that long.
    """
    is_still = curve[STOOD_STILL] == 1
    if np.isnan(curve[STOOD_STILL]).all():  # token tasks log no such column while they run
        is_still = mark_repeats(curve["accuracy"], curve["loss"])
    if not is_still.any():
        return 0
    gaps = np.diff(curve.updates, prepend=curve.updates[0])
    pause = np.cumsum(~is_still)  # the evaluations of one pause share a number
    is_still &= np.bincount(pause, gaps * is_still)[pause] >= least
    is_still &= (after < curve.updates) & (curve.updates <= until)
    return int(gaps[is_still].sum())


def still_in_retention(
    curve: Curve, start: float, controls: Sequence[Curve], least: int = 1
) -> int:
    """Counts the updates from `start` on that moved no weight."""
    witnesses = [curve]
    if not abs(curve["loss"][-1]) > LEAST_LOSS:
        # A loss near 0 hides a standstill. The controls are on the same schedule, and show it.
        witnesses += controls
    return max(updates_stood_still(each, start, curve.updates[-1], least) for each in witnesses)
