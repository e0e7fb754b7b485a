"""Takeoff, and how a branch ended. Every source of curves is measured by these functions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plateau_jax.analysis.curves import (
    BranchId,
    Curve,
    first_streak,
    still_in_retention,
    updates_stood_still,
)
from plateau_jax.analysis.metric import Metric
from plateau_jax.analysis.results import BranchResult, Side, Status
from plateau_jax.analysis.rules import Rules


def find_takeoff(curve: Curve, metric: Metric, hold: int, by: float = math.inf) -> int | None:
    """Returns the first update of the first `hold` evaluations in a row past the threshold.

    The streak must start by the update `by`. Later evaluations may confirm it.
    """
    start = first_streak(metric.is_past(curve), hold)
    if start is None or curve.updates[start] > by:
        return None
    return int(curve.updates[start])


def status_of(curve: Curve, takeoff: int | None) -> Status:
    if curve.diverged:
        return Status.DIVERGED
    return Status.CENSORED if takeoff is None else Status.TOOK_OFF


def measure_branch(
    branch: BranchId, curve: Curve, controls: Sequence[Curve], rules: Rules
) -> BranchResult:
    """Returns how a branch ended, or how it stands if it is unfinished."""
    takeoff, _, last_low = _watch(curve, rules)
    waited = max(last_low, 0) if takeoff is None else takeoff
    leg = rules.next_leg(curve)
    return BranchResult(
        arm=branch.arm,
        order=branch.order,
        run=branch.run,
        seed=branch.seed,
        takeoff=takeoff,
        final=curve.final(rules.metric.name),
        status=status_of(curve, takeoff),
        fell_at=None if takeoff is None else _first_fall(curve, rules.metric, takeoff),
        waited=waited,
        tokens=curve.tokens_by(waited),
        stopped_in=leg.phase if leg else None,
        still_in_wait=updates_stood_still(curve, 0, waited, rules.accumulates),
        still_in_retention=still_in_retention(
            curve, curve.treated_until, controls, rules.accumulates
        ),
    )


def add_doubts(endings: Side, curves: Sequence[Curve], rules: Rules) -> list[BranchResult]:
    """Bounds each takeoff when logs end early or use different evaluation steps.

    Such a branch gets `earliest`, the soonest that it can have taken off. A verdict ranks a
    control there, so that a gap in the logs cannot win a pass.

    Args:
        endings: Those of one arm and its controls.
        curves: Their curves. A table of takeoff times has none, and is taken to share one grid.
        rules: The test's rules.
    """
    watches = [_watch(curve, rules) for curve in curves]
    if not curves:
        watches = [_Watch(b.takeoff, np.array([b.waited]), b.waited) for b in endings]
    longest = max(watch.end for watch in watches)
    is_one_grid = _share_a_grid(watches)
    doubted = []
    for ending, watch in zip(endings, watches, strict=True):
        doubt = _doubt(ending, watch, longest, is_one_grid)
        if doubt:
            ending = dataclasses.replace(ending, earliest=watch.last_low + 1, doubt=doubt)
        doubted.append(ending)
    return doubted


def usual_interval(curves: Sequence[Curve], rules: Rules) -> float | None:
    """Returns the median number of updates between evaluations, or None with no curves."""
    if rules.every is not None:
        return rules.every
    gaps = [np.diff(_watch(curve, rules).seen) for curve in curves]
    return float(np.median(np.concatenate(gaps))) if sum(map(len, gaps)) else None


class _Watch(NamedTuple):
    """What a curve showed for as long as a takeoff would have counted."""

    takeoff: int | None
    seen: np.ndarray  # the updates of those evaluations
    last_low: int  # the last one before any takeoff that was not past the threshold, or -1

    @property
    def end(self) -> int:
        return int(self.seen.max(initial=0))


def _watch(curve: Curve, rules: Rules) -> _Watch:
    last_chance = min(curve.treated_until, rules.cap)
    takeoff = find_takeoff(curve, rules.metric, rules.hold, by=last_chance)
    seen = curve.updates[curve.updates <= last_chance]
    lows = curve.updates[~rules.metric.is_past(curve)]
    before = last_chance if takeoff is None else takeoff
    last_low = int(lows[lows <= before].max(initial=-1))
    if takeoff is None and seen.size and last_low < seen[-1]:
        # A streak was open at the cap. If it broke under treatment, the wait lasted until then.
        breaks = lows[(lows > last_chance) & (lows <= curve.treated_until)]
        last_low = int(breaks[0]) if breaks.size else last_low
    return _Watch(takeoff, seen, last_low)


def _first_fall(curve: Curve, metric: Metric, takeoff: int) -> int | None:
    falls = curve.updates[metric.is_short(curve) & (curve.updates > takeoff)]
    return int(falls[0]) if falls.size else None


def _share_a_grid(watches: Sequence[_Watch]) -> bool:
    # Each curve's last evaluation is left out, since a loop often adds one off its grid.
    grid = np.unique(np.concatenate([watch.seen[:-1] for watch in watches]))
    for watch in watches:
        expected = grid[(grid > 0) & (grid < watch.end)]
        if not np.isin(expected, watch.seen).all():
            return False
    return True


def _doubt(ending: BranchResult, watch: _Watch, longest: int, is_one_grid: bool) -> str | None:
    if ending.status == Status.DIVERGED:
        return None
    if ending.takeoff is not None:
        has_gap = watch.last_low + 1 < ending.takeoff
        if has_gap and not is_one_grid:
            return "is evaluated at other steps than some others"
        return None
    if watch.last_low < watch.end:
        return f"ends at {watch.end:,}, above the threshold but unconfirmed"
    return f"ends at {watch.end:,}" if watch.end < longest else None
