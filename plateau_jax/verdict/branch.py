"""Measures one branch: its takeoff, its final value, and whether it kept the skill."""

import math

import numpy as np

from plateau_jax.verdict.curves import (
    LEARNING_RATE,
    STOOD_STILL,
    TOKENS,
    BranchId,
    Curve,
    first_streak,
    streak_starts,
)
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import BranchResult, Skill, Status
from plateau_jax.verdict.rules import Rules

_LEAST_RATE = 0.01  # of the learning rate at the branch point; under it, training stands still
# These are shares of the range from the stuck level to the goal.
_MOVING = 0.02
_DECLINED = 0.05
_NOISES = 6  # lower quartiles of the second differences, or about five standard deviations


def last_fall(curve: Curve, metric: Metric, hold: int) -> int:
    """Returns the index of the last `hold` evaluations in a row short of the threshold, or 0."""
    return int(streak_starts(metric.is_short(curve), hold).max(initial=0))


def find_takeoff(curve: Curve, metric: Metric, hold: int, by: float = math.inf) -> int | None:
    """Returns the update from which a curve stays past the threshold, unless that is after `by`.

    That is the first of `hold` evaluations in a row past it, with no `hold` in a row short of it
    afterwards.
    """
    fall = last_fall(curve, metric, hold)
    start = first_streak(metric.is_past(curve)[fall:], hold)
    if start is None or curve.updates[fall + start] > by:
        return None
    return int(curve.updates[fall + start])


def first_crossing(curve: Curve, metric: Metric, hold: int, by: float = math.inf) -> int | None:
    """Like `find_takeoff`, but whether or not the curve falls back afterwards."""
    start = first_streak(metric.is_past(curve), hold)
    return None if start is None or curve.updates[start] > by else int(curve.updates[start])


def status_of(curve: Curve, takeoff: int | None) -> Status:
    if curve.diverged:
        return Status.DIVERGED
    return Status.CENSORED if takeoff is None else Status.TOOK_OFF


def final_value(curve: Curve, name: str, hold: int) -> float | None:
    """Returns the median of the last `hold` evaluations, or None if the branch diverged."""
    return None if curve.diverged else float(np.median(curve[name][-hold:]))


def measure_branch(branch: BranchId, curve: Curve, rules: Rules) -> BranchResult:
    """Returns how a branch ended, or how it stands if it is unfinished."""
    metric, updates, cap = rules.metric, curve.updates, rules.censoring_time
    takeoff = find_takeoff(curve, metric, rules.hold, by=cap)
    crossing = first_crossing(curve, metric, rules.hold, by=cap)
    shorts = updates[metric.is_short(curve)]
    falls = shorts[:0] if crossing is None else shorts[shorts > crossing]

    waited = int(shorts.max(initial=0)) if takeoff is None else takeoff
    following = updates[updates > waited][:1]
    if takeoff is None and (following > cap).any():  # it rose, but too late to count
        waited = int(cap)
    waited = int(min(waited, cap))

    tokens = curve.spent(TOKENS)
    still = np.diff(updates, prepend=updates[0]) * is_still(curve)
    stated_end = _stated_end(curve, rules)
    return BranchResult(
        **branch._asdict(),
        takeoff=takeoff,
        final=final_value(curve, metric.name, rules.hold),
        status=status_of(curve, takeoff),
        fell_at=int(falls[0]) if falls.size else None,
        waited=waited,
        tokens=None if tokens is None else round(np.interp(waited, updates, tokens)),
        still_in_wait=int(still[updates <= waited].sum()),
        still_in_retention=int(still[~curve.is_treated].sum()),
        after_retention=None if stated_end is None else curve.until(stated_end).last(metric.name),
    )


def first_reaches(curve: Curve, rules: Rules, level: float) -> float:
    """Returns the update at which the running median reaches a signed level, or `inf`."""
    reached = np.flatnonzero(_running_median(curve, rules) >= level)
    return int(curve.updates[reached[0] + rules.hold // 2]) if reached.size else math.inf


def has_reached_floor(curve: Curve, rules: Rules) -> bool:
    """Says whether a treated branch is at the floor now, and its fix is off."""
    return bool(in_retention(curve)[-1] and _running_median(curve, rules)[-1] >= rules.floor)


def is_still(curve: Curve) -> np.ndarray:
    """Marks the evaluations before which the weights did not move, or the rate was near zero."""
    rates = curve[LEARNING_RATE]
    first_rate = np.append(rates[rates > 0], math.nan)[0]
    return (curve[STOOD_STILL] == 1) | (rates < _LEAST_RATE * first_rate)


def in_retention(curve: Curve) -> np.ndarray:
    """Marks the evaluations after the fix last went off."""
    return curve.updates > curve.treated_until


def judge_skill(curve: Curve, rules: Rules, floor: float) -> Skill | None:
    """Says what became of a treated branch's skill. None if it had none, or no whole check.

    `floor` has the sign that makes higher better.
    """
    metric, hold = rules.metric, rules.hold
    crossing = first_crossing(curve, metric, hold, by=rules.censoring_time)
    if crossing is None or curve.diverged:
        return None
    fallen_by = curve.updates[streak_starts(metric.is_short(curve), hold) + hold - 1]
    if (fallen_by > max(crossing, curve.treated_until)).any():
        return Skill.LOST
    stated_end = _stated_end(curve, rules)
    took_off = find_takeoff(curve, metric, hold, by=rules.censoring_time) is not None
    if stated_end is None or not took_off or in_retention(curve.until(stated_end)).sum() < hold:
        return None

    values = metric.sign * curve[metric.name]
    medians = _running_median(curve, rules)
    treated = max(hold, (~in_retention(curve)).sum())
    best = medians[treated - hold :].max()  # a fix often goes off while the curve still rises
    noise = np.quantile(np.abs(np.diff(values[-8 * hold :], 2)), 0.25) if len(values) > 2 else 0
    if medians[-1] < floor and best - medians[-1] > max(_DECLINED * metric.range, _NOISES * noise):
        return Skill.LOST
    # The check is over at the first evaluation, from its stated end on, that shows the skill.
    windows = np.lib.stride_tricks.sliding_window_view(np.append(values[0], values), hold + 1)
    is_falling = (np.diff(windows) < 0).all(axis=1)
    is_falling &= windows[:, 0] - windows[:, -1] > _MOVING * metric.range
    is_kept = (medians >= floor) & ~is_falling & (curve.updates[hold - 1 :] >= stated_end)
    return Skill.KEPT if is_kept.any() else Skill.UNFINISHED


def has_levelled_off(curve: Curve, rules: Rules, takeoff: int) -> bool:
    """Says whether the last third of a curve since its takeoff is as good as the one before."""
    values = rules.metric.sign * curve[rules.metric.name][curve.updates >= takeoff]
    third = max(rules.hold, len(values) // 3)
    if len(values) < 2 * third:
        return False
    change = np.median(values[-third:]) - np.median(values[-2 * third : -third])
    return bool(abs(change) <= _MOVING * rules.metric.range)


def _stated_end(curve: Curve, rules: Rules) -> int | None:
    """Returns the update at which the retention check was due to end, if the curve got there."""
    last = int(curve.updates[-1])
    end = last if rules.every is None else curve.treated_until + (rules.retention or 0)
    return end if curve.treated_until < end <= last else None


def _running_median(curve: Curve, rules: Rules) -> np.ndarray:
    """Returns the median of each `hold` evaluations in a row, signed so that higher is better."""
    values = rules.metric.sign * curve[rules.metric.name]
    if len(values) < rules.hold:
        return np.full(1, math.nan)
    return np.median(np.lib.stride_tricks.sliding_window_view(values, rules.hold), axis=1)
