"""One experiment's plateau: the levels of a stuck model, and the tests for being at them."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np

from plateau_jax.analysis.rules import PlateauRule
from plateau_jax.config import optional
from plateau_jax.verdict.curves import TRAIN_LOSS, Curve, Record, first_streak
from plateau_jax.verdict.metric import Metric

_NOTHING_LEFT = 1e-3  # of the way from untrained weights to the goal
_CLOSE_IN_SIZE = 0.25  # of the goal itself


@dataclasses.dataclass(frozen=True)
class Levels:
    """What a model that copies from the row, but cannot match, scores on the evaluation rows."""

    copy: float  # guessing evenly among the candidates shown
    shortcut: float  # the best guess that needs no lookup, such as the most frequent one
    questions: int  # how many answers an evaluation scores
    # Where a description has several words: matching all but one of them, and just one.
    partial_match: float | None = None
    one_word: float | None = None


@dataclasses.dataclass(frozen=True)
class Plateau:
    """What it means to be stuck in one experiment. `config.json` stores it.

    Attributes:
        levels: The accuracies of a stuck model.
        rule: The tolerances.
        hold: How many evaluations in a row make a takeoff.
        prerequisites: Floors on other metrics, such as verbatim accuracy.
        ordinary_from: Before this update a curriculum is still under way.
        is_fitted: Whether the rows give no levels, so that `fitted_to` takes them from curves.
        may_memorise: Whether training may see the same rows again.
        stated: The user's own metric, with the value of untrained weights as its stuck level.
            The levels are then in its units.
    """

    levels: Levels
    rule: PlateauRule
    hold: int
    prerequisites: Mapping[str, float]
    ordinary_from: int
    is_fitted: bool = False
    may_memorise: bool = False
    stated: Metric | None = optional()

    @property
    def metric(self) -> Metric:
        return (self.stated or Metric.accuracy(None)).stuck_at(self.levels.copy)

    @property
    def shortcut_level(self) -> float | None:
        return None if self.is_fitted else self.levels.shortcut

    @property
    def ceiling(self) -> float:
        """The highest accuracy that still counts as stuck."""
        level = max(self.levels.copy, self.levels.shortcut)
        return level + self._margin(level)

    @property
    def floor(self) -> float:
        """The lowest accuracy that counts as at the copy level."""
        return self.levels.copy - self._margin(self.levels.copy)

    @property
    def near_goal(self) -> float:
        """For a stated metric: the distance from the goal within which a run has learned.

        A share of the whole way is not enough, since a first fall can be of any size.
        """
        assert self.stated and self.stated.stuck is not None
        way = abs(self.stated.goal - self.stated.stuck)
        small = max(_NOTHING_LEFT * way, _CLOSE_IN_SIZE * abs(self.stated.goal))
        return min((1 - self.rule.solved) * way, small)

    def metric_from(self, value: float) -> Metric:
        """Returns the metric of a test whose checkpoint has this value."""
        # A metric may get far worse than untrained, and coming back from there is no takeoff.
        return self.metric.stuck_at(self.stated.no_worse(value) if self.stated else value)

    def standard_error(self, accuracy: float) -> float:
        return math.sqrt(accuracy * (1 - accuracy) / self.levels.questions)

    def fitted_to(self, curves: Iterable[Curve]) -> "Plateau":
        """Fills in missing levels with the median value between a first stall and takeoff."""
        if not self.is_fitted:
            return self
        find = self._stuck_values if self.stated else self._stuck_accuracies
        stuck = [find(curve) for curve in curves]
        if not stuck:
            return self
        level = float(np.median(np.concatenate(stuck)))
        levels = dataclasses.replace(self.levels, copy=level, shortcut=level)
        return dataclasses.replace(self, levels=levels)

    def is_flat(self, curve: Curve) -> np.ndarray:
        """Marks the evaluations that lie in a stretch where the loss has fallen and stays put."""
        loss = curve["loss"]
        window = self.rule.window
        is_flat = np.zeros(len(curve), bool)
        for start in np.flatnonzero(curve.updates[: 1 - window] >= self.ordinary_from):
            stretch = loss[start : start + window]
            fall = loss[0] - stretch.max()
            has_fallen = fall >= self.rule.least_fall * loss[0]
            if has_fallen and np.ptp(stretch) <= self.rule.flatness * fall:
                is_flat[start : start + window] = True
        return is_flat

    def find_stalls(self, curve: Curve) -> np.ndarray:
        """For a stated metric: returns where each evaluation's stall began, as an index, or -1.

        A run is stalled if the latter half of its updates brought it hardly nearer to the goal,
        and it is still far from there. The metric may get worse, as in grokking.
        """
        assert self.stated
        distance = self.stated.distance(curve)
        halfway = np.searchsorted(curve.updates, curve.updates / 2, side="right") - 1
        start = np.minimum(halfway, np.arange(len(curve)) + 1 - self.rule.window)
        is_flat = distance >= (1 - self.rule.flatness) * distance[np.maximum(start, 0)]
        return np.where((start >= 0) & is_flat & (distance > self.near_goal), start, -1)

    def is_memorising(self, curve: Curve) -> bool:
        """Says whether the training loss ends far under the best evaluation loss."""
        loss = curve["loss"]
        gap = np.fmin.reduce(loss) - np.median(curve[TRAIN_LOSS][-self.rule.window :])
        return bool(self.may_memorise and gap > self.rule.memorising_gap * loss[0])

    def unmet_prerequisite(self, record: Record) -> str | None:
        """Returns the first metric that is under its floor at this evaluation."""
        for metric, floor in self.prerequisites.items():
            if (record[metric] or 0) < floor:
                return metric
        return None

    def find_onset(self, curve: Curve, takeoff: int | None) -> tuple[int | None, int | None]:
        """Returns the updates at which the loss went flat, and accuracy settled at the level."""
        early = curve if takeoff is None else curve.until(takeoff - 1)
        if self.stated:
            stalls = self.find_stalls(early)
            began = stalls[stalls >= 0]
            return None, int(early.updates[began[0]]) if began.size else None
        flat = early.updates[self.is_flat(early)]
        is_settled = (self.floor <= early["accuracy"]) & (early["accuracy"] <= self.ceiling)
        is_settled &= early.updates >= self.ordinary_from
        settled = first_streak(is_settled, self.rule.window)
        flat_from = int(flat[0]) if flat.size else None
        return flat_from, None if settled is None else int(early.updates[settled])

    def find_second_level(self, curve: Curve) -> tuple[int, int] | None:
        """Returns the ends of the latest stall between the plateau and a solved task."""
        if self.stated:
            return None
        accuracy = curve["accuracy"]
        is_between = (self.ceiling < accuracy) & (accuracy < self.rule.solved)
        is_between &= curve.updates >= self.ordinary_from

        def is_level(start: int, stop: int) -> bool:
            if not is_between[start:stop].all():
                return False
            values = accuracy[start:stop]
            error = self.standard_error(values.mean())
            half = len(values) // 2
            drift = abs(values[half:].mean() - values[:half].mean())
            return bool(np.ptp(values) <= self.rule.standard_errors * error and drift <= error)

        length = 2 * self.rule.window
        for stop in range(len(curve), length - 1, -1):
            start = stop - length
            if is_level(start, stop):
                while start and is_level(start - 1, stop):
                    start -= 1
                return int(curve.updates[start]), int(curve.updates[stop - 1])
        return None

    def describe_accuracy(self, accuracy: float) -> str:
        """Sets an accuracy beside the levels, in words."""
        copy = self.levels.copy
        if self.is_fitted:
            return f"accuracy is {accuracy:.3f} against a stuck level of {copy:.3f}"
        beside = f"accuracy is {accuracy:.3f} against a copy level of {copy:.3f}"
        if accuracy < self.floor:
            return f"{beside} (not copying: the early stretch, or a collapse at too high a rate)"
        return f"{beside} (copying explains up to {self.ceiling:.3f})"

    def _margin(self, level: float) -> float:
        """Returns how far sampling error can move an accuracy from this level."""
        least = 1 / (self.levels.questions + 1)  # at a level of 0, one right answer is no sign
        return self.rule.standard_errors * self.standard_error(min(max(level, least), 1 - least))

    def _stuck_accuracies(self, curve: Curve) -> np.ndarray:
        accuracy = curve["accuracy"][np.isfinite(curve["accuracy"])]
        window = self.rule.window
        for start in range(len(accuracy) - window + 1):
            stall = accuracy[start : start + window]
            if stall.max() < self.rule.solved and np.ptp(stall) <= self._margin(stall.mean()):
                later = accuracy[start:]
                threshold = Metric.accuracy(stall.mean()).threshold
                return later[: first_streak(later > threshold, self.hold)]
        return np.append(accuracy, 0)[:1]  # it never stalled, so all that is known is its start

    def _stuck_values(self, curve: Curve) -> np.ndarray:
        """For a stated metric: returns its values where it stalled before any takeoff."""
        assert self.stated and self.stated.stuck is not None
        values = curve[self.stated.name]
        stalled = np.flatnonzero(self.find_stalls(curve) >= 0)
        if not stalled.size:  # all that is known is its start
            return np.array([self.stated.stuck])
        values = self.stated.stuck_at(values[0]).no_worse(values)  # as in `metric_from`
        takeoff = first_streak(self.stated.stuck_at(values[stalled[0]]).is_past(curve), self.hold)
        early = stalled[stalled < (takeoff or len(curve))]
        return values[early if early.size else stalled[:1]]
