"""The one classifier: where a run stands, whether it is a log, one of our runs or a checkpoint.

A plateau is a flat stretch that lies well short of the goal. `trend.py` defines flat. What else is
known of a run, such as its copy level, comes as `Facts`. `report/states.py` has the sentences.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from plateau_jax.diagnosis.rules import PlateauRule
from plateau_jax.diagnosis.trend import Trend
from plateau_jax.verdict.curves import (
    LEARNING_RATE,
    STOOD_STILL,
    TRAIN_ACCURACY,
    TRAIN_LOSS,
    Curve,
    first_streak,
)
from plateau_jax.verdict.metric import SHARE_RETAINED, LoggedMetric
from plateau_jax.verdict.results import RunState

_FEWEST_EVALUATIONS = 5  # with no stated level or goal
# With no stated goal, an accuracy that is flat under the first is stuck. One that is flat over the
# second may be as good as the task allows, so a later gain is no takeoff.
_WELL_SHORT, _NEAR = 0.6, 0.8
_CLEAR = 5  # standard deviations, which make a change more than noise
_LEAST_DROP = 0.03  # of a loss: the post's drops by 0.05 of it
_LASTS = 1.4  # a past plateau stayed flat while the run became so many times as long
_SETBACK = 0.1  # of an accuracy, or of another metric's best value
_UNSTABLE = 0.25  # of the first loss
_RUN_DOWN = 0.01  # of the highest learning rate
_MEMORISED = 0.5  # the gap between the training and the held-out accuracy


class Finding(enum.Enum):
    """What a curve shows. Several findings share a state."""

    DIVERGED = enum.auto()
    TOO_SHORT = enum.auto()
    CURRICULUM = enum.auto()
    PREREQUISITE_UNMET = enum.auto()
    LOSS_NOT_FLAT = enum.auto()
    LOSS_ROSE = enum.auto()
    GOT_WORSE = enum.auto()
    NOT_TRAINING = enum.auto()
    DEAD_OR_AT_CHANCE = enum.auto()
    STUCK_OR_CONVERGED = enum.auto()
    STUCK = enum.auto()
    MEMORISING = enum.auto()
    IMPROVING = enum.auto()
    LEAVING = enum.auto()
    TOOK_OFF = enum.auto()
    SECOND_LEVEL = enum.auto()
    FELL_BACK = enum.auto()
    LEARNED = enum.auto()
    OVERFITS = enum.auto()


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of a run besides its curve."""

    metric: LoggedMetric
    rule: PlateauRule = dataclasses.field(default_factory=PlateauRule)
    hold: int = 3
    copy_level: float | None = None
    floor: float = -math.inf  # the lowest and the highest accuracy that the copy level explains
    ceiling: float = -math.inf
    is_ours: bool = False  # its experiment has a plateau, so flat and short of the goal is that
    loss_falls_first: bool = False  # its plateau comes after a first fall of the loss
    began_stuck: bool = False  # it is a branch from a checkpoint on the plateau
    may_memorise: bool = True
    ordinary_from: int = 0  # the end of its curriculum
    prerequisites: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def has_stated_goal(self) -> bool:
        """Whether the user has said, in some way, that the task can be solved."""
        stated = (self.metric.goal, self.metric.threshold, self.copy_level)
        return self.is_ours or any(value is not None for value in stated)


@dataclasses.dataclass(frozen=True)
class Standing:
    """Where a run stands. Values are in the metric's own units, and times in the curve's steps."""

    finding: Finding
    facts: Facts
    curve: Curve
    level: float | None = None  # of the plateau that it is on, or has left
    plateau_start: Any = None
    branch_at: Any = None  # a step on that plateau
    threshold: float | None = None
    takeoff: Any = None
    flat_level: float | None = None  # if it ends flat, on a plateau or not
    flat_since: Any = None
    second_level_from: Any = None
    best: tuple[float, Any] | None = None  # a value and its step
    loss_flat_from: Any = None
    never_moved: bool = False  # neither the metric nor a loss has, since the first evaluation

    @property
    def state(self) -> RunState:
        """The state of the run, as a diagnosis reports it."""
        expects_plateau = self.facts.is_ours or self.facts.copy_level is not None
        if self.finding in _EARLY and expects_plateau:
            return RunState.BEFORE_PLATEAU
        return _STATES.get(self.finding, RunState.OTHER)

    @property
    def checkpoint_state(self) -> RunState:
        """The state of a checkpoint at the curve's end, which decides whether a test takes it."""
        if self.takeoff is not None and self.finding != Finding.DIVERGED:
            return RunState.TOOK_OFF
        return _CHECKPOINT_STATES.get(self.finding, RunState.BEFORE_PLATEAU)


_EARLY = (
    *(Finding.TOO_SHORT, Finding.CURRICULUM, Finding.PREREQUISITE_UNMET),
    *(Finding.LOSS_NOT_FLAT, Finding.IMPROVING),
)
_STATES = {
    Finding.STUCK: RunState.ON_PLATEAU,
    Finding.TOOK_OFF: RunState.TOOK_OFF,
    Finding.SECOND_LEVEL: RunState.SECOND_LEVEL,
    **dict.fromkeys((Finding.LEARNED, Finding.OVERFITS), RunState.LEARNED),
    **dict.fromkeys((Finding.IMPROVING, Finding.LEAVING), RunState.IMPROVING),
    Finding.LOSS_NOT_FLAT: RunState.IMPROVING,
}
_CHECKPOINT_STATES = {
    Finding.STUCK: RunState.ON_PLATEAU,
    Finding.MEMORISING: RunState.MEMORISING,
    Finding.DIVERGED: RunState.DIVERGED,
    **dict.fromkeys((Finding.LEAVING, Finding.SECOND_LEVEL), RunState.RISING),
    **dict.fromkeys((Finding.TOOK_OFF, Finding.LEARNED), RunState.TOOK_OFF),
}


def classify(curve: Curve, facts: Facts) -> Standing:
    """Returns where a run stands at the end of its curve."""
    if curve.updates[-1] < facts.ordinary_from and not curve.diverged:
        return Standing(Finding.CURRICULUM, facts, curve)
    run = _Run(curve, facts)
    if not len(run.trend.values):
        return Standing(Finding.DIVERGED, facts, curve)
    trend, plateau, sign = run.trend, run.plateau, facts.metric.sign
    finding = Finding.DIVERGED if curve.diverged else run.find()
    found: dict[str, Any] = {"takeoff": run.takeoff, "loss_flat_from": run.loss_flat_from}
    flat = run.second_level if finding == Finding.SECOND_LEVEL else trend if run.is_flat else None
    if flat:
        found |= {"flat_level": sign * flat.level, "flat_since": flat.flat_since}
    if run.second_level:
        found["second_level_from"] = run.second_level.flat_since
    if plateau and finding not in _NO_PLATEAU:
        is_on_it = finding in (Finding.STUCK, Finding.MEMORISING)
        found |= {
            "level": sign * plateau.level,
            "plateau_start": run.plateau_start,
            "branch_at": (trend if is_on_it else run.stuck[len(run.stuck) // 2]).steps[-1].item(),
        }
    if finding == Finding.NOT_TRAINING:  # it may have been stuck while its rate was still high
        rates = curve[LEARNING_RATE]
        high = curve.updates[rates >= np.fmax.reduce(rates) / 4]
        steps = [each.steps[-1].item() for each in run.stuck if each.steps[-1] in high]
        found["branch_at"] = steps[-1] if steps else None
    if run.threshold is not None and (facts.is_ours or finding not in _NO_PLATEAU):
        found["threshold"] = sign * run.threshold
    best = (sign * trend.best[0], trend.best[1])
    return Standing(finding, facts, curve, best=best, never_moved=run.never_moved, **found)


_NO_PLATEAU = (
    *(Finding.IMPROVING, Finding.LEARNED, Finding.OVERFITS, Finding.STUCK_OR_CONVERGED),
    *(Finding.GOT_WORSE, Finding.LOSS_ROSE, Finding.NOT_TRAINING, Finding.TOO_SHORT),
)


def is_past_plateau(value: float, untrained: float, facts: Facts) -> bool:
    """Says whether one evaluation shows that a checkpoint, which has no curve, is not stuck."""
    sign, threshold = facts.metric.sign, facts.metric.threshold
    if facts.copy_level is not None and threshold is not None and sign * value > sign * threshold:
        return True
    return has_learned(value, untrained, facts)


def has_learned(value: float, first: float, facts: Facts) -> bool:
    """Says whether a value is at the goal, or as good as there. `first` is the untrained value."""
    goal, solved = facts.metric.perfect, facts.rule.solved
    if goal is None:
        return False
    left = facts.metric.sign * (goal - value)
    if facts.metric.full_scale:
        return left <= (1 - solved) * facts.metric.full_scale
    # A share of the whole way is not enough, since a first fall can be of any size.
    way = abs(goal - first)
    return left <= min((1 - solved) * way, max(way / 1000, abs(goal) / 4))


class _Run:
    """The measurements of one curve. Its values are signed, so that higher is better."""

    def __init__(self, curve: Curve, facts: Facts) -> None:
        self.curve, self.facts, self.metric = curve, facts, facts.metric
        values = self.metric.sign * curve[self.metric.column]
        is_kept = np.isfinite(values) & (curve.updates >= facts.ordinary_from)
        is_kept[-1] &= not curve.diverged
        self.trend = trend = Trend(curve.updates[is_kept], values[is_kept])
        if not is_kept.any():
            return
        self.first = float(trend.values[0])
        # A checkpoint is judged by its own evaluation, and a log without its last spike.
        self.now = float(trend.values[-1]) if facts.is_ours else trend.now
        self.fewest = facts.rule.window if facts.has_stated_goal else _FEWEST_EVALUATIONS
        self.goal = None if self.metric.perfect is None else self.metric.sign * self.metric.perfect
        self.is_flat = self._is_flat(trend, self._distance_left(trend))
        self._measure_loss()
        self._find_plateau()

    def find(self) -> Finding:
        """Decides, from the most certain finding to the least."""
        facts, trend = self.facts, self.trend
        if self.threshold is not None and self.was_stuck:
            is_past = self.now > self.threshold
            if self.takeoff is not None and not (is_past or trend.values[-1] > self.threshold):
                return Finding.FELL_BACK
            if self.takeoff is not None or (is_past and self.goal is not None):
                return Finding.SECOND_LEVEL if self.is_on_second_level else Finding.TOOK_OFF
        if self.curve[STOOD_STILL][-1] == 1 and not self._has_learned(trend.now):
            return Finding.NOT_TRAINING
        if len(trend.values) < self.fewest and not (facts.began_stuck or facts.ordinary_from):
            return Finding.TOO_SHORT
        if self._has_learned(trend.now):
            return Finding.LEARNED
        if self._got_worse():
            kept_most = trend.now - self.first > (trend.best[0] - self.first) / 2
            return Finding.OVERFITS if kept_most and self._overfits() else Finding.GOT_WORSE
        if self.loss_fall < -_UNSTABLE and not self._has_moved():
            return Finding.LOSS_ROSE
        if self.is_on_second_level:
            return Finding.SECOND_LEVEL
        if not self.is_flat:
            left_one = self.plateau or facts.began_stuck or facts.copy_level is not None
            return Finding.LEAVING if left_one and self.was_stuck else Finding.IMPROVING

        # It is flat, and short of the goal.
        rates = self.curve[LEARNING_RATE][np.isfinite(self.curve[LEARNING_RATE])]
        has_run_down = len(rates) and rates[-1] <= _RUN_DOWN * rates.max()
        is_low = self._share(trend.level) < _WELL_SHORT
        is_held_to_goal = facts.is_ours or (facts.has_stated_goal and self.metric.full_scale)
        if not (is_low or is_held_to_goal) and self._has_moved() and self._overfits():
            return Finding.OVERFITS
        if has_run_down:
            return Finding.NOT_TRAINING
        if any(not self.curve[name][-1] >= least for name, least in facts.prerequisites.items()):
            return Finding.PREREQUISITE_UNMET
        if facts.may_memorise and self._memorises():
            return Finding.MEMORISING
        if facts.began_stuck:
            return Finding.STUCK
        if self.loss_flat_from is None if facts.loss_falls_first else self._loss_is_falling():
            return Finding.LOSS_NOT_FLAT
        if facts.is_ours:
            return Finding.STUCK
        begins_untrained = trend.steps[0] <= 2 * (trend.steps[1] - trend.steps[0])
        if self.never_moved and begins_untrained and not math.isnan(self.loss_fall):
            return Finding.DEAD_OR_AT_CHANCE
        # No loss reaches a goal of 0, so one that has come most of the way may have converged.
        is_nearly_0 = self.metric.goal == 0 and self._share(trend.level) > SHARE_RETAINED
        is_short = is_low or (facts.has_stated_goal and not is_nearly_0)
        return Finding.STUCK if is_short else Finding.STUCK_OR_CONVERGED

    # The plateau, and the takeoff from it.

    def _is_flat(self, trend: Trend, distance_left: float) -> bool:
        if self.facts.copy_level is not None:  # what copying explains is flat, however it creeps
            return bool(trend.values[-1] <= self.facts.ceiling)
        if len(trend.values) < self.fewest:
            return self.facts.began_stuck
        # Among all the earlier stretches of a noisy curve, some look flat by chance.
        return trend.is_flat(distance_left, beyond_doubt=trend is not self.trend)

    def _distance_left(self, trend: Trend) -> float:
        """With no goal, a curve is taken to have as far to go as it has come."""
        if self.goal is not None:
            return self.goal - trend.level
        come = trend.level - self.first
        if self.metric.sign < 0 < -trend.level:  # a loss ends at 0
            come = min(come, -trend.level)
        return max(come, abs(trend.level) / 20, _CLEAR * trend.noise)

    def _find_plateau(self) -> None:
        """Finds the last flat stretch before a takeoff, or before the end."""
        trend, facts = self.trend, self.facts
        history = list(trend.history(min(self.fewest, len(trend.values))))
        goal, stated = self.goal, None
        if goal is None:  # the level that the run came to stands in for it
            top = max(history, key=lambda each: each.now)
            goal = float(
                np.median([e.now for e in history if e.now >= top.now - _CLEAR * top.noise])
            )
        if self.metric.threshold is not None:
            stated = self.metric.sign * self.metric.threshold
        elif facts.copy_level is not None:
            stated = (facts.copy_level + goal) / 2

        self.stuck: list[Trend] = []  # the curve, as it stood at each evaluation on the plateau
        self.threshold, self.takeoff = stated, None
        moved_until = 0.0
        for each in history:
            # Coming back from worse than untrained is no takeoff.
            level = each.level if self.metric.full_scale else max(each.level, self.first)
            if self.goal is None:  # only a large drop after a long wait shows that it was stuck
                least = max(
                    _LEAST_DROP * abs(level), _CLEAR * each.spread, (goal - self.first) / 10
                )
                is_short = goal - level > least and 20 * each.length >= trend.length
            else:
                is_near = self._share(level) >= _NEAR and not facts.has_stated_goal
                is_short = not (
                    is_near or self._has_learned(level) or level > facts.ceiling > -math.inf
                )
            is_past = (
                self.threshold is not None
                and (self.goal is not None or stated is not None)
                and (
                    each.now > self.threshold
                    or (self.takeoff is not None and self.takeoff <= each.steps[-1])
                )
            )
            if not (is_short and not is_past and self._is_flat(each, goal - each.level)):
                moved_until = each.length
            elif (
                each.length >= _LASTS * moved_until or each is trend or facts.copy_level is not None
            ):
                self.stuck.append(each)
                self.threshold = (level + goal) / 2 if stated is None else stated
                self.takeoff = self._first_crossing(each.late if stated is None else 0)
                # A pause that is brief beside the climb after it, such as a warm-up, is no plateau.
                end = trend.steps[-1] if self.takeoff is None else self.takeoff
                if stated is None and 3 * each.length < end - trend.steps[0]:
                    self.stuck, self.threshold, self.takeoff = [], None, None
        if facts.is_ours and stated is not None:
            self.takeoff = self._first_crossing(0)
        self.plateau = self.stuck[-1] if self.stuck else None
        self.was_stuck = bool(self.stuck) or facts.is_ours

    def _first_crossing(self, start: int) -> Any:
        index = first_streak(self.trend.values[start:] > self.threshold, self.facts.hold)
        return None if index is None else self.trend.steps[start + index].item()

    @property
    def plateau_start(self) -> Any:
        assert self.plateau
        if self.facts.copy_level is None:
            return self.plateau.flat_since
        values = self.plateau.values
        is_settled = (self.facts.floor <= values) & (values <= self.facts.ceiling)
        start = first_streak(is_settled, self.facts.rule.window)
        return None if start is None else self.plateau.steps[start].item()

    @functools.cached_property
    def second_level(self) -> Trend | None:
        """The curve from the plateau's end to its last flat stretch short of the goal, if any."""
        trend, facts = self.trend, self.facts
        if self.metric.known_goal is None or self.goal is None or self.threshold is None:
            return None
        if facts.copy_level is not None:
            start = np.flatnonzero(trend.values <= facts.ceiling).max(initial=-1) + 1
        else:
            start = (
                len(trend.steps) if self.takeoff is None else trend.steps.searchsorted(self.takeoff)
            )
        if self.metric.full_scale:
            left = (
                1 - (facts.rule.solved if facts.has_stated_goal else _NEAR)
            ) * self.metric.full_scale
        else:
            left = (1 - SHARE_RETAINED) * 2 * (self.goal - self.threshold)
        since, fewest = Trend(trend.steps[start:], trend.values[start:]), 2 * facts.rule.window
        flat = [
            each
            for each in since.history(fewest)
            if len(each.values) >= fewest
            and self.goal - each.level > left
            and each.is_flat(self.goal - each.level, beyond_doubt=True)
        ]
        return flat[-1] if flat else None

    @property
    def is_on_second_level(self) -> bool:
        level = self.second_level
        return bool(
            level
            and level.steps[-1] == self.trend.steps[-1]
            and (
                not self.facts.is_ours or self.now - level.level <= _CLEAR * level.noise + _SETBACK
            )
        )

    # Levels.

    def _share(self, value: float) -> float:
        """Returns how much of the way to the goal a value is: from 0 for an accuracy."""
        if self.goal is None:
            return math.nan
        return 1 - (self.goal - value) / (self.metric.full_scale or self.goal - self.first or 1)

    def _has_learned(self, value: float) -> bool:
        sign, threshold = self.metric.sign, self.metric.threshold
        if threshold is not None and not self.facts.is_ours:
            return value > sign * threshold
        return has_learned(sign * value, sign * self.first, self.facts)

    def _has_moved(self) -> bool:
        return self.trend.now - self.first > _CLEAR * self.trend.noise

    def _got_worse(self) -> bool:
        if self.facts.is_ours and not self.loss_fall < 0:  # as in the wait before grokking
            return False
        best = self.trend.best[0]
        size = self.metric.full_scale or max(abs(best), (best - self.first) / 5)
        return best - self.trend.now > max(_SETBACK * size, _CLEAR * self.trend.noise)

    # What the losses add.

    def _measure_loss(self) -> None:
        """Finds by what share the loss has fallen, and where its first fall ended."""
        facts, rule, curve = self.facts, self.facts.rule, self.curve
        loss = curve["loss"]
        if self.metric.sign < 0 and not (self.metric.full_scale or np.isfinite(loss).any()):
            loss = curve[self.metric.column]
        is_logged = np.isfinite(loss)
        if not (self.metric.sign < 0 or self.metric.full_scale or facts.is_ours):
            is_logged[:] = False  # beside a reward, a loss says nothing about progress
        loss, steps = loss[is_logged], curve.updates[is_logged]
        self.loss, self.loss_steps, self.loss_fall, self.loss_flat_from = (
            loss,
            steps,
            math.nan,
            None,
        )
        if len(loss) >= rule.window and loss[0]:
            # The held-out loss may rise while training goes well.
            latest = np.fmin(np.median(loss[-rule.window :]), curve[TRAIN_LOSS][-1])
            self.loss_fall = float((loss[0] - latest) / abs(loss[0]))
            stretches = sliding_window_view(loss, rule.window)
            falls = loss[0] - stretches.max(axis=1)
            is_flat = np.ptp(stretches, axis=1) <= rule.flatness * falls
            is_flat &= falls >= rule.least_fall * loss[0]
            is_flat &= steps[: len(is_flat)] >= facts.ordinary_from
            self.loss_flat_from = steps[is_flat.argmax()].item() if is_flat.any() else None
        self.never_moved = not (self._has_moved() or self.loss_fall >= rule.least_fall)

    def _loss_is_falling(self) -> bool:
        """Says whether the loss beside a flat accuracy is still in its first fall."""
        if not (self.metric.full_scale and len(self.loss) >= self.facts.rule.window):
            return False
        trend = Trend(self.loss_steps, -self.loss)
        fall, (gain, error) = self.loss[0] + trend.now, trend.gain
        return bool(fall > self.facts.rule.least_fall * self.loss[0] and gain - error > fall / 3)

    def _overfits(self) -> bool:
        """Says whether the model fits its training rows, and clearly better than held-out ones."""
        window = self.facts.rule.window
        training = np.median(self.curve[TRAIN_LOSS][-window:])
        has_gap = len(self.loss) and training < self.loss.min() / 2
        return bool(
            has_gap or np.median(self.curve[TRAIN_ACCURACY][-window:]) >= self.facts.rule.solved
        )

    def _memorises(self) -> bool:
        """Says whether training goes on well while the held-out accuracy stays low."""
        rule = self.facts.rule
        gap = np.median(self.curve[TRAIN_ACCURACY][-rule.window :]) - self.trend.level
        if gap > _MEMORISED or not (self.metric.full_scale and len(self.loss)):
            return bool(gap > _MEMORISED)
        training = np.median(self.curve[TRAIN_LOSS][-rule.window :])
        return bool(self.loss.min() - training > rule.memorising_gap * self.loss[0])


def trusted_state(state: RunState, *, level_is_fitted: bool) -> RunState:
    """Returns UNKNOWN where a checkpoint's curve cannot tell a plateau from a slow, steady rise."""
    if state == RunState.MEMORISING or (state == RunState.ON_PLATEAU and level_is_fitted):
        return RunState.UNKNOWN
    return state
