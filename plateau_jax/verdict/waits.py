"""Compares the times at which two sides reached a level, when some are known only as a range."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from plateau_jax.verdict.curves import EXAMPLES, TOKENS, UPDATES, Curve
from plateau_jax.verdict.results import Bounds, BranchResult, Gain, Side, Speedup, Status
from plateau_jax.verdict.speedup import (
    Takeoffs,
    least_speedup,
    p_of_ratio,
    p_with_hidden_harm,
    paired_estimate,
)

_COSTLIER = 1.05  # times the control's tokens or examples, from which on time is counted in those


class Wait(NamedTuple):
    """When one branch reached a level. `inf` stands for "not by the cap"."""

    seen: float  # the evaluation that showed it
    earliest: float  # the soonest that this could have been, had it been watched like the others
    before: float  # the soonest that it can really have happened, between two evaluations
    is_open: bool = False  # whether the branch may yet show it


@dataclasses.dataclass(frozen=True)
class Waits:
    """The waits of an arm and its controls. Whatever is unknown counts against a claim."""

    treated: Sequence[Wait]
    control: Sequence[Wait]
    cap: float
    units: np.ndarray | None  # as in `Takeoffs`: None for the rank sum

    def swapped(self) -> "Waits":
        return dataclasses.replace(self, treated=self.control, control=self.treated)

    @property
    def p(self) -> float:
        """The p-value of "the treated side is no sooner"."""
        return p_of_ratio(self._takeoffs(lambda wait: wait.earliest))

    @property
    def p_with_hidden_harm(self) -> float:
        """`p`, or if it is larger, the paired p with delays past the cap at their likely size."""
        if self.units is None:
            return self.p
        return max(self.p, p_with_hidden_harm(self._takeoffs(lambda wait: wait.earliest)))

    @property
    def least_p(self) -> float:
        """The least that `p` can become, once the open waits are known."""
        treated = [wait.earliest if wait.is_open else wait.seen for wait in self.treated]
        control = [wait.seen if wait.is_open else wait.earliest for wait in self.control]
        return p_of_ratio(Takeoffs(np.array(treated), np.array(control), self.cap, self.units))

    def speedup(self, level: float) -> Speedup:
        """Returns the estimate, and the ratios that the test rejects from neither side."""
        low, inverse = (
            least_speedup(each._takeoffs(lambda wait: wait.before), level)
            for each in (self, self.swapped())
        )
        return Speedup(self._estimate(), low, inverse and float(f"{1 / inverse:.5g}"))

    def _estimate(self) -> float | None:
        """Returns the paired estimate, or under the rank sum, the ratio of the medians if known."""
        if self.units is not None:
            waits = (*self.treated, *self.control)
            is_known = all(wait.seen < math.inf or wait.earliest == math.inf for wait in waits)
            return paired_estimate(self._takeoffs(lambda wait: wait.seen)) if is_known else None
        medians = []
        for side in (self.control, self.treated):
            most = statistics.median(wait.seen for wait in side)
            least = statistics.median(w.seen if w.seen < math.inf else w.earliest for w in side)
            medians.append(most if 0 < least == most < math.inf else math.nan)
        return None if math.isnan(sum(medians)) else medians[0] / medians[1]

    def _takeoffs(self, of_control: Callable[[Wait], float]) -> Takeoffs:
        treated = np.array([wait.seen for wait in self.treated])
        return Takeoffs(treated, np.array([*map(of_control, self.control)]), self.cap, self.units)


def cost_of_an_update(treated: Sequence[Curve], control: Sequence[Curve]) -> tuple[str, float]:
    """Returns the unit to count an arm's time in, and its update's cost over the control's."""
    end = min((curve.treated_until for curve in (*treated, *control)), default=0)
    for unit in (TOKENS, EXAMPLES) if end else ():
        ours, theirs = (np.mean([spent(c, unit, end) for c in side]) for side in (treated, control))
        if ours > _COSTLIER * theirs:
            return unit, float(ours / theirs)
    return UPDATES, 1.0


def spent(curve: Curve, unit: str, update: float) -> float:
    """Returns the tokens or examples that a branch had used by an update, or would have."""
    totals = curve.spent(unit)
    if totals is None:
        return math.nan
    if update > curve.updates[-1]:
        return float(totals[-1] * update / curve.updates[-1])
    return float(np.interp(update, curve.updates, totals))


def _waited(branch: BranchResult) -> float:
    return branch.waited


def median_wait(side: Side, wait: Callable[[BranchResult], float] = _waited) -> tuple[float, float]:
    """Returns the least and the most that the median wait for takeoff can be."""
    most = [math.inf if branch.takeoff is None else wait(branch) for branch in side]
    return statistics.median(map(wait, side)), statistics.median(most)


def measure_gain(treated: Side, control: Side) -> Gain:
    """Returns bounds on how much less the arm's median branch waited than the control's."""
    unknown = Bounds(None, None)
    if any(branch.status == Status.DIVERGED for branch in (*treated, *control)):
        return Gain(unknown, unknown, unknown, unknown)  # such a branch was not waiting

    def bounds(*ends: float) -> Bounds:
        return Bounds(*(end if math.isfinite(end) else None for end in ends))

    def compare(wait: Callable[[BranchResult], float]) -> tuple[Bounds, Bounds]:
        arm_least, arm_most = median_wait(treated, wait)
        control_least, control_most = median_wait(control, wait)
        low_ratio = control_least / arm_most if arm_most else math.inf
        high_ratio = control_most / arm_least if arm_least else math.inf
        difference = bounds(control_least - arm_most, control_most - arm_least)
        return difference, bounds(low_ratio, high_ratio)

    if any(branch.tokens is None for branch in (*treated, *control)):
        return Gain(*compare(_waited), unknown, unknown)
    return Gain(*compare(_waited), *compare(lambda branch: branch.tokens or 0))
