"""A curve: the evaluations of one branch, in order."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Record = dict[str, Any]  # one line of metrics.jsonl
CONTROL = "control"
TRAINING, TREATMENT, RETENTION = "training", "treatment", "retention"  # the phases

# Names of columns.
TRAIN_LOSS, TRAIN_ACCURACY, LEARNING_RATE = "train_loss", "train_accuracy", "learning_rate"
TRAIN_TOKENS, TRAIN_EXAMPLES = "train_tokens", "train_examples"  # in one update
ACTED, ACTED_AT_START = "acted", "acted_at_start"  # logged beside a user's lever
NOT_DELIVERED, NO_TEST, COPY_OF = MARKS = ("not_delivered", "no_test", "copy_of")
STOOD_STILL = "stood_still"  # 1 if no weight has moved since the last evaluation
DOSE = "dose/"  # the prefix of each dose that a loop reports

UPDATES, TOKENS, EXAMPLES = "updates", "tokens", "examples"  # the units of time
SPELLINGS = {
    TOKENS: ("tokens", "tokens_seen", "num_tokens", "num_input_tokens_seen", f"{DOSE}tokens"),
    EXAMPLES: ("examples", "examples_seen", "samples", "batch_size", f"{DOSE}batch_size"),
}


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
            return Columns({name: array[index] for name, array in self.arrays.items()})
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
            values = np.asarray(self.raw(metric), float).view()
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
        """The update of each evaluation. A log that counts epochs may have fractions."""
        updates = np.asarray(self.raw("update"), float)
        return updates if (updates % 1).any() else updates.astype(int)

    @functools.cached_property
    def is_treated(self) -> np.ndarray:
        """Marks the evaluations that are not in the retention check."""
        return np.asarray(self.raw("phase") != RETENTION, bool)

    @property
    def treated_until(self) -> int:
        """The update of the last evaluation before any retention check."""
        return int(self.updates[self.is_treated].max(initial=0))

    @property
    def diverged(self) -> bool:
        """Whether a loss or a weight stopped being finite. The curve ends there."""
        return bool(self.records and self.records[-1].get("diverged"))

    @functools.cached_property
    def columns(self) -> list[str]:
        """The names of its values."""
        if isinstance(self.records, Columns):
            return list(self.records.arrays)
        return list({name: None for record in self.records for name in record})

    def last(self, metric: str) -> float | None:
        """Returns a metric's last value, or None if the branch diverged."""
        return None if self.diverged else self.records[-1][metric]

    def spent(self, unit: str) -> np.ndarray | None:
        """Returns the `tokens` or `examples` trained on by each evaluation, if it logs them.

        They are logged for one update, as `train_tokens`, or as a running total, as `tokens`.
        """
        logged = [name for name in SPELLINGS[unit] if np.isfinite(self[name]).any()]
        each, total = self[f"train_{unit}"], self[(logged or [unit])[0]]
        is_logged = np.isfinite(total)
        if is_logged.sum() > 1 and (np.diff(total[is_logged]) > 0).all():
            updates = self.updates[is_logged]
            rates = np.diff(total[is_logged]) / np.diff(updates)
            each = np.interp(self.updates, updates[1:], rates)
        elif is_logged.any():
            each = total
        is_logged = np.isfinite(each)
        if not is_logged.any():
            return None
        each = np.interp(self.updates, self.updates[is_logged], each[is_logged])
        return np.cumsum(each * np.diff(self.updates, prepend=0))

    def extended(self, record: Record) -> "Curve":
        """Returns the curve with one more evaluation. Columns that were read are carried over."""
        longer, alone = Curve((*self.records, record)), Curve([record])
        for name, values in self._cache.items():
            longer._cache[name] = np.append(values, alone[name])
        for name in {"updates", "is_treated"} & vars(self).keys():
            vars(longer)[name] = np.append(getattr(self, name), getattr(alone, name))
        return longer

    def until(self, update: int) -> "Curve":
        """Returns the curve as it stood at this update."""
        count = int(np.searchsorted(self.updates, update, side="right"))
        return self if count == len(self) else Curve(self.records[:count])

    def raw(self, name: str) -> Any:
        """Returns a column as it was logged, which may be text."""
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


def streak_starts(flags: np.ndarray, length: int) -> np.ndarray:
    """Returns each index from which `length` true values stand in a row."""
    counts = np.append(0, np.cumsum(flags))
    return np.flatnonzero(counts[length:] - counts[:-length] == length)


def first_streak(flags: np.ndarray, length: int) -> int | None:
    """Returns the first such index, if there is one."""
    starts = streak_starts(flags, length)
    return int(starts[0]) if starts.size else None
