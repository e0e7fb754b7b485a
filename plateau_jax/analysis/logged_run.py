"""The facts about one logged run: its stalls, its takeoff, and how near its goal it is."""

import dataclasses
import functools
import math

import numpy as np

from plateau_jax.analysis.outline import Outline, Stall, noise_behind
from plateau_jax.analysis.rules import PlateauRule
from plateau_jax.verdict.curves import TRAIN_LOSS, Curve, first_streak
from plateau_jax.verdict.metric import SHARE_RETAINED, LoggedMetric

TRAIN_ACCURACY = "train_accuracy"  # a column of a logged curve

_FEWEST_EVALUATIONS = 5
_NEAR = 0.8  # with no stated goal, an accuracy that levels off here may be as good as it gets
_FAR = 3  # a loss that is so many times its goal is not near it
_SETBACK = 0.1  # of a loss, or of an accuracy or the way that it has left
# Of `plateau.flatness`: the share by which a flat curve may be off its level.
_ACCURACY_SLACK, _LOSS_SLACK = 0.5, 0.1
_CREEP = 0.03  # of the way left, at each doubling of the steps: a stuck accuracy may gain as much
_STILL_FALLING = 0.15  # of the whole fall of a loss, shed in the latter half of a run
_GUESSING = 0.5  # a cross-entropy that is above this may still be a guess between two
_MEMORISED = 0.5  # the gap between the accuracies on training's rows and on held-out ones
_QUESTIONS = 500  # the most that an evaluation is taken to score, beside a copy level


@dataclasses.dataclass(frozen=True)
class LoggedRun:
    """The facts about one logged run. Its values are signed, so that higher is better."""

    curve: Curve
    metric: LoggedMetric
    rule: PlateauRule
    hold: int
    stated_level: float | None  # the copy level

    @functools.cached_property
    def values(self) -> np.ndarray:
        logged = self.curve[self.metric.column]
        return self.metric.sign * (logged[:-1] if self.curve.diverged else logged)

    @property
    def steps(self) -> np.ndarray:
        return self.curve.updates[: len(self.values)]

    @property
    def is_too_short(self) -> bool:
        """A copy level says what stuck looks like, so with one a shorter log will do."""
        return len(self.values) < (_FEWEST_EVALUATIONS if self.stated_level is None else 3)

    @functools.cached_property
    def outline(self) -> Outline:
        if not self.metric.is_accuracy:
            return Outline.of(self.steps, self.values, self.rule.flatness * _LOSS_SLACK)
        creep = _CREEP * max(0, (self.goal or 1) - self.values[-1])
        return Outline.of(self.steps, self.values, self.rule.flatness * _ACCURACY_SLACK, creep)

    @functools.cached_property
    def loss(self) -> Outline | None:
        """The outline of the loss, if one was logged. An error is its own."""
        loss = self.curve["loss"]
        is_logged = np.isfinite(loss)
        if is_logged.sum() < 3:
            return self.outline if self.metric.sign < 0 and not self.is_too_short else None
        slack = self.rule.flatness * _LOSS_SLACK
        return Outline.of(self.curve.updates[is_logged], -loss[is_logged], slack)

    @property
    def stall(self) -> Stall | None:
        return None if self.is_too_short else self.outline.last_stall

    @property
    def error(self) -> float | None:
        """The jitter of the latest evaluations."""
        return None if self.is_too_short else float(self.outline.jitter[-1])

    @property
    def goal(self) -> float | None:
        goal = self.metric.known_goal
        return None if goal is None else self.metric.sign * goal

    @property
    def is_goal_stated(self) -> bool:
        """Whether the user has said, in some way, that the task can be solved."""
        stated = (self.metric.goal, self.metric.threshold, self.stated_level)
        return any(value is not None for value in stated)

    def progress(self, value: float) -> float:
        """Returns the share of the way to the goal: from 0 for an accuracy, else from the start."""
        if self.goal is None:
            return math.nan
        start = 0 if self.metric.is_accuracy else self.values[0]
        if self.goal - value <= max(2 * self.outline.jitter[-1], self.outline.slack[-1]):
            return 1.0
        if value < _FAR * self.goal < 0:  # a first fall can be of any size
            return 0.0
        return (value - start) / (self.goal - start) if self.goal > start else 0.0

    def is_near_goal(self, level: float) -> bool:
        """Says whether a run that stays at this level has learned."""
        if self.metric.threshold is not None:
            return level > self.metric.sign * self.metric.threshold
        if not self.metric.is_accuracy:
            return self.progress(level) >= SHARE_RETAINED
        return self.progress(level) >= (self.rule.solved if self.is_goal_stated else _NEAR)

    def may_still_guess(self, level: float) -> bool:
        """Says whether a loss is too large to call near a goal of 0, however far it has fallen."""
        is_by_share = self.metric.sign < 0 and self.metric.threshold is None and self.goal == 0
        return is_by_share and -level > _GUESSING and self.progress(level) < 1

    def threshold_from(self, level: float | None) -> float | None:
        """Returns the value that a run which was stuck at this level must pass."""
        if self.metric.threshold is not None:
            return self.metric.sign * self.metric.threshold
        if self.stated_level is not None:
            level = self.stated_level
        if level is None:
            return None
        if not self.metric.is_accuracy:  # undoing overfitting is no takeoff
            level = max(level, self.values[0])
        if self.goal is not None:
            return (level + self.goal) / 2
        return (level + self._settled) / 2 if self.earlier_stalls else None

    @functools.cached_property
    def _settled(self) -> float:
        """The level that the run came to at its best, which stands in for a missing goal."""
        outline = self.outline
        is_there = outline.values >= outline.values[outline.best] - 4 * outline.jitter
        return float(np.median(outline.values[is_there]))

    @functools.cached_property
    def earlier_stalls(self) -> list[Stall]:
        if self.is_too_short:
            return []
        stalls = self.outline.earlier_stalls()
        if not self.metric.is_accuracy and self.metric.threshold is None:
            # The drop that follows shows that a loss was stuck, however far it had fallen.
            return [stall for stall in stalls if self.progress(stall.level) != 1]
        return [stall for stall in stalls if not self.is_near_goal(stall.level)]

    @functools.cached_property
    def left_plateau(self) -> Stall | None:
        """The plateau that the run has risen from. A stall past its threshold is a second level."""
        plateau = None
        for stall in self.earlier_stalls:
            if plateau is None or stall.level <= (self.threshold_from(plateau.level) or 0):
                plateau = stall
        return plateau

    @property
    def passed_level(self) -> Stall | None:
        """A second level that the run has left behind."""
        is_second = self.earlier_stalls and self.earlier_stalls[-1] != self.left_plateau
        return self.earlier_stalls[-1] if is_second else None

    @functools.cached_property
    def threshold(self) -> float | None:
        """What takeoff must pass, or None if the run was never seen stuck."""
        if self.left_plateau:
            return self.threshold_from(self.left_plateau.level)
        was_at_the_level = self.stated_level is not None and (self.values <= self.ceiling).any()
        return self.threshold_from(None) if was_at_the_level else None

    @functools.cached_property
    def takeoff(self) -> int | None:
        if self.threshold is None:
            return None
        is_past = self.values > self.threshold
        if self.left_plateau and self.stated_level is None:
            is_past &= self.steps > self.left_plateau.first
        start = first_streak(is_past, self.hold)
        return None if start is None else int(self.steps[start])

    @property
    def margin(self) -> float:
        """How far sampling error can move an accuracy from the copy level."""
        level = np.clip(self.stated_level or 0, 1 / _QUESTIONS, 1)
        error = math.sqrt(level * (1 - level) / _QUESTIONS)
        stuck = self.values[self.values < (level + 1) / 2]
        if len(stuck) > 10:
            error = max(error, noise_behind(np.diff(stuck)))
        return self.rule.standard_errors * error

    @property
    def ceiling(self) -> float:
        """The highest accuracy that the copy level explains."""
        return (self.stated_level or 0) + self.margin

    def has_come_up_to(self, level: float) -> bool:
        """Says whether the run began clearly short of this level."""
        rise = level - self.values[0]
        is_large = rise > self.rule.least_fall * abs(self.values[0])
        return is_large and self.outline.is_clear(rise, 0)

    @property
    def is_rising(self) -> bool:
        return not self.stall and any(map(self.outline.has_risen_since, (1 / 2, 3 / 4)))

    @property
    def has_fallen_back(self) -> bool:
        """Whether the run ends clearly worse than it once was."""
        outline = self.outline
        best = outline.values[outline.best]
        size = _SETBACK * abs(best)
        if self.metric.is_accuracy:
            size = min(best / 2, _SETBACK * max(best, 1 - best))
        setback = best - np.median(self.values[-3:])
        return setback > size and outline.is_clear(best - outline.now, outline.best)

    @property
    def overfits(self) -> bool:
        """Whether the training loss ends far under the best evaluation loss.

        Or else, whether training's accuracy ends far above the best held-out one.
        """
        return self.has_a_loss_gap or self._has_an_accuracy_gap

    @property
    def _has_an_accuracy_gap(self) -> bool:
        training = np.median(self.curve[TRAIN_ACCURACY][-self.rule.window :])
        return bool(training - self.outline.values.max() > _MEMORISED)

    @property
    def has_a_loss_gap(self) -> bool:
        training = self.curve[TRAIN_LOSS][-self.rule.window :]
        if self.loss is None or not np.isfinite(training).all():
            return False
        best = -self.loss.values.max()
        least = min(self.rule.memorising_gap * abs(self.loss.values[0]), abs(best) / 2)
        return bool(best - np.median(training) > least)

    @property
    def loss_has_fallen(self) -> bool:
        if self.loss is None:
            return False
        fall = self.loss.now - self.loss.values[0]
        is_large = fall >= self.rule.least_fall * abs(self.loss.values[0])
        return is_large and fall > 3 * self.loss.jitter[0]

    @property
    def loss_has_slowed(self) -> bool:
        """Whether the loss is flat, or has lately moved by a mere share of its fall."""
        loss = self.loss
        assert loss
        since = min(0.9 * loss.steps[-1], *loss.steps[-self.rule.window :])
        lately = loss.values[loss.steps >= since]
        fall = loss.now - loss.values[0]
        return bool(loss.last_stall or np.ptp(lately) <= self.rule.flatness * fall)

    @property
    def loss_is_falling(self) -> bool:
        """Whether the loss shed, in the latter half of the run, a clear part of its whole fall."""
        loss = self.loss
        if loss is None or loss.last_stall or not self.loss_has_fallen:
            return False
        lately = loss.now - loss.at(loss.steps[-1] / 2)
        is_large = lately > _STILL_FALLING * (loss.now - loss.values[0])
        return is_large and loss.has_risen_since(1 / 2)

    def unsigned(self, value: float | None) -> float | None:
        return None if value is None else self.metric.sign * float(value)

    def show(self, value: float) -> str:
        return self.metric.show(self.metric.sign * value)

    @property
    def now(self) -> str:
        return f"{self.metric.name} is {self.show(self.values[-1])}"

    def flat(self, stall: Stall) -> str:
        return f"{self.metric.name} is flat at {self.show(stall.level)} since step {stall.first:,}"
