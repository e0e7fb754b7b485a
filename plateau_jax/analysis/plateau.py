"""Where a run from scratch is stuck, and which of its checkpoints to branch from."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from plateau_jax.analysis.curves import (
    TRAIN_LOSS,
    Curve,
    Record,
    find_takeoff,
    first_streak,
    midway_threshold,
    status_of,
)
from plateau_jax.analysis.rules import PlateauRule

BEFORE, ON, RISING = "before_plateau", "on_plateau", "rising"
TOOK_OFF, DIVERGED = "took_off", "diverged"
MEMORISING = "memorising"


class Levels(NamedTuple):
    """What a model that copies without matching scores on the evaluation rows."""

    copy: float  # guessing evenly among the candidates shown
    shortcut: float  # answering with the most frequent one
    questions: int
    # Where a description has several words: matching all but one of them, and just one.
    partial_match: float | None = None
    one_word: float | None = None


class Standing(NamedTuple):
    """Where a run stands at one evaluation, and the figures that say so."""

    state: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Plateau:
    """Reads curves against one experiment's levels.

    Attributes:
        prerequisites: Floors on other metrics, such as verbatim accuracy.
        ordinary_from: Before this update a curriculum is still under way.
        is_fitted: The rows give no levels, so `fitted_to` takes them from the curves.
        may_memorise: Training may see the same rows again.
    """

    levels: Levels
    rule: PlateauRule
    hold: int
    prerequisites: Mapping[str, float]
    ordinary_from: int
    is_fitted: bool = False
    may_memorise: bool = False

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "levels": self.levels._asdict(),
            "rule": vars(self.rule),
            "prerequisites": dict(self.prerequisites),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Plateau":
        parts = {"levels": Levels(**stored["levels"]), "rule": PlateauRule(**stored["rule"])}
        return cls(**{**stored, **parts})

    def fitted_to(self, curves: Iterable[Curve]) -> "Plateau":
        """With no levels of its own, the median accuracy between a first stall and takeoff."""
        stuck = [self._stuck_accuracies(curve) for curve in curves] if self.is_fitted else []
        if not stuck:
            return self
        level = float(np.median(np.concatenate(stuck)))
        return dataclasses.replace(self, levels=self.levels._replace(copy=level, shortcut=level))

    def _stuck_accuracies(self, curve: Curve) -> np.ndarray:
        accuracy, window = curve["accuracy"][np.isfinite(curve["accuracy"])], self.rule.window
        for start in range(len(accuracy) - window + 1):
            stall = accuracy[start : start + window]
            if stall.max() < self.rule.solved and np.ptp(stall) <= self._error(stall.mean()):
                later = accuracy[start:]
                return later[: first_streak(later > midway_threshold(stall.mean()), self.hold)]
        return np.append(accuracy, 0)[:1]  # it never stalled, so all that is known is its start

    def to_result(self) -> dict[str, Any]:
        """The levels, as `result.json` has them."""
        shortcut = None if self.is_fitted else self.levels.shortcut
        return {
            "copy_level": self.levels.copy,
            "shortcut_level": shortcut,
            "level_is_fitted": self.is_fitted,
            "threshold": self.threshold,
        }

    @property
    def explained(self) -> str:
        """What the ceiling stands for."""
        return "being stuck explains" if self.is_fitted else "copying explains"

    @property
    def threshold(self) -> float:
        return midway_threshold(self.levels.copy)

    @property
    def ceiling(self) -> float:
        """The highest accuracy that still counts as stuck."""
        level = max(self.levels.copy, self.levels.shortcut)
        return level + self._error(level)

    @property
    def floor(self) -> float:
        """The lowest accuracy that counts as at the copy level."""
        return self.levels.copy - self._error(self.levels.copy)

    def standard_error(self, accuracy: float) -> float:
        return math.sqrt(accuracy * (1 - accuracy) / self.levels.questions)

    def _error(self, level: float) -> float:
        # At a level of 0, one right answer is no sign of leaving it.
        least = 1 / (self.levels.questions + 1)
        return self.rule.standard_errors * self.standard_error(min(max(level, least), 1 - least))

    def beside_levels(self, accuracy: float) -> str:
        copy = self.levels.copy
        if self.is_fitted:
            return f"accuracy is {accuracy:.3f} against a stuck level of {copy:.3f}"
        beside = f"accuracy is {accuracy:.3f} against a copy level of {copy:.3f}"
        if accuracy < self.floor:
            return f"{beside} (not copying: the early stretch, or a collapse at too high a rate)"
        return f"{beside} (copying explains up to {self.ceiling:.3f})"

    def unmet(self, record: Record) -> str | None:
        """The first prerequisite that this evaluation misses, in words."""
        for metric, floor in self.prerequisites.items():
            if (record[metric] or 0) < floor:
                return f"{_reading(record, metric)}, under {floor}"
        return None

    def memorising(self, curve: Curve) -> str | None:
        """The figures, if the training loss ends far under the best that evaluation has seen."""
        loss, trained = curve["loss"], curve[TRAIN_LOSS][-self.rule.window :]
        gap = np.fmin.reduce(loss) - np.median(trained)
        if not (self.may_memorise and gap > self.rule.memorising_gap * loss[0]):
            return None
        return (
            f"it is memorising its rows: the training loss has fallen to {trained[-1]:.2f}, while "
            f"the evaluation loss is {loss[-1]:.2f} and accuracy {curve['accuracy'][-1]:.3f}"
        )

    def is_flat(self, curve: Curve) -> np.ndarray:
        """Marks the evaluations that lie in a stretch where the loss has fallen and stays put."""
        loss, window = curve["loss"], self.rule.window
        is_flat = np.zeros(len(curve), bool)
        for start in np.flatnonzero(curve.updates[: 1 - window] >= self.ordinary_from):
            stretch = loss[start : start + window]
            fall = loss[0] - stretch.max()
            if (
                fall >= self.rule.least_fall * loss[0]
                and np.ptp(stretch) <= self.rule.flatness * fall
            ):
                is_flat[start : start + window] = True
        return is_flat

    def summarise(self, curve: Curve) -> dict[str, Any]:
        """A seed's line in `result.json`."""
        takeoff = find_takeoff(curve, self.threshold, self.hold)
        early = curve if takeoff is None else curve.until(takeoff - 1)
        accuracy = early["accuracy"]
        flat = early.updates[self.is_flat(early)]
        is_settled = (self.floor <= accuracy) & (accuracy <= self.ceiling)
        settled = first_streak(is_settled & (early.updates >= self.ordinary_from), self.rule.window)
        return {
            "loss_flat_from": int(flat[0]) if flat.size else None,
            "plateau_start": None if settled is None else int(early.updates[settled]),
            "takeoff": takeoff,
            "final": curve.final,
            "status": status_of(curve, takeoff),
        }

    def standing(self, curve: Curve, update: int) -> Standing:
        """Where the run stands at one of its evaluations."""
        index = curve.updates.tolist().index(update)
        record, takeoff = curve.records[index], find_takeoff(curve, self.threshold, self.hold)
        if record.get("diverged"):
            return Standing(DIVERGED, f"it diverged by update {update:,}")
        if takeoff is not None and takeoff <= update:
            return Standing(TOOK_OFF, f"it took off at update {takeoff:,}")
        accuracy = f"accuracy is {record['accuracy']:.3f}"
        if record["accuracy"] > self.threshold:
            return Standing(TOOK_OFF, f"{accuracy}, above the threshold of {self.threshold:.3f}")
        if memorising := self.memorising(curve.until(update)):
            return Standing(MEMORISING, memorising)
        if update < self.ordinary_from:
            return Standing(BEFORE, f"its curriculum runs until update {self.ordinary_from:,}")
        if record["accuracy"] > self.ceiling:
            return Standing(RISING, f"{accuracy}, more than {self.explained} ({self.ceiling:.3f})")
        if unmet := self.unmet(record):
            return Standing(BEFORE, unmet)
        is_flat = self.is_flat(curve)
        if not is_flat[index]:
            return Standing(BEFORE, f"its loss ({record['loss']:.2f}) has not fallen and gone flat")
        since = curve.records[np.flatnonzero(~is_flat[:index])[-1] + 1]
        loss = f"update {since['update']:,} ({since['loss']:.2f}, now {record['loss']:.2f})"
        met = "".join(f", and {_reading(record, metric)}" for metric in self.prerequisites)
        level = self.beside_levels(record["accuracy"])
        return Standing(ON, f"its loss levelled off at {loss}, {level}{met}")

    def choose(
        self, curves: Mapping[int, Curve], saved: Iterable[tuple[int, int]], preferred: int
    ) -> tuple[int, int] | None:
        """Picks among `saved` (seed, update) pairs one that is on the plateau.

        The preferred update comes first, then earlier ones from the latest, then later ones.
        At each update the lowest seed wins.
        """
        ranked = sorted(saved, key=lambda s: (s[1] > preferred, abs(s[1] - preferred), s[0]))
        return next((s for s in ranked if self.standing(curves[s[0]], s[1]).state == ON), None)


def _reading(record: Record, metric: str) -> str:
    return f"{metric.replace('_', ' ')} is {record[metric] or 0:.3f}"
