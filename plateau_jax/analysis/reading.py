"""How much an arm helps: the interval for its speed-up, and what that reads as."""

import math

from plateau_jax.analysis.results import BranchResult, Reading, Speedup, Status
from plateau_jax.analysis.speedup import Takeoffs, least_speedup, p_of_ratio, paired_estimate
from plateau_jax.analysis.verdict import Comparison, measure_gain

UNKNOWN = Speedup(None, None, None)


def measure_speedup(comparison: Comparison, interval: float) -> Speedup:
    """Returns the estimate, and the ratios that the test rejects from neither side.

    Args:
        comparison: An arm and its controls.
        interval: The updates between evaluations. A takeoff may have come that much sooner.
    """
    low = least_speedup(_at_worst(comparison, interval), comparison.level)
    inverse = least_speedup(_at_worst(comparison.swapped(), interval), comparison.level)
    high = inverse and float(f"{1 / inverse:.5g}")
    return Speedup(_estimate(comparison.counted()), low, high)


def read(comparison: Comparison, speedup: Speedup, p_value: float, worthwhile: float) -> Reading:
    """Returns the first reading that fits. `p_value` is that of "the arm is no sooner"."""
    if p_value <= comparison.level:
        return Reading.HELPS
    if p_of_ratio(_at_worst(comparison.swapped(), interval=0)) <= comparison.level:
        return Reading.HARMS
    if speedup.high is not None and speedup.high <= worthwhile:
        return Reading.NO_GAIN
    return Reading.UNCLEAR


def _at_worst(comparison: Comparison, interval: float) -> Takeoffs:
    """Returns the takeoffs with all that is unknown about them counted against the treated side."""

    def soonest(branch: BranchResult) -> float:
        if branch.status == Status.DIVERGED:
            return math.inf
        return min(branch.least_time, max(branch.time - interval, branch.time / 2))

    def latest(branch: BranchResult) -> float:
        return math.inf if branch.status == Status.DIVERGED else branch.time

    return comparison.counted().takeoffs(latest, soonest)


def _estimate(counted: Comparison) -> float | None:
    """Returns the paired estimate, or under the rank sum, the ratio of the medians if known."""
    takeoffs = counted.takeoffs(lambda branch: branch.time, lambda branch: branch.time)
    if takeoffs.units is None:
        low, high = measure_gain(counted.treated, counted.control).ratio
        return low if low == high else None
    branches = (*counted.treated, *counted.control)
    is_known = all(b.least_time >= b.time or b.takeoff is not None for b in branches)
    has_diverged = any(branch.status == Status.DIVERGED for branch in branches)
    return paired_estimate(takeoffs) if is_known and not has_diverged else None
