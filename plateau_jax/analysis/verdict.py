"""Decides the outcome of one arm against its controls, from how their branches ended."""

import collections
import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Mapping
from fractions import Fraction

import numpy as np

from plateau_jax.analysis.curves import TREATMENT
from plateau_jax.analysis.metric import Metric
from plateau_jax.analysis.permutation import p_range, sooner_p_value
from plateau_jax.analysis.results import (
    Bounds,
    BranchResult,
    Cause,
    Finals,
    Gain,
    Method,
    Outcome,
    Side,
    Status,
)
from plateau_jax.analysis.rules import (
    ALPHA,
    BRANCHES_PER_MISS,
    FEWEST_BRANCHES,
    FEWEST_PAIRS,
    seeds_to_reach,
)
from plateau_jax.analysis.speedup import Takeoffs, p_of_ratio, p_with_hidden_harm

_Time = Callable[[BranchResult], float]
_NEVER = 1e300  # a cap so far off that one censored control outweighs all takeoffs

OUTCOMES = {
    Cause.CONTROL_DIVERGED: Outcome.VOID,
    Cause.ARM_DIVERGED: Outcome.FAIL,
    Cause.NOT_DELIVERED: Outcome.NOT_DELIVERED,
    Cause.NO_TEST: Outcome.INCONCLUSIVE,
    Cause.TOO_FEW_BRANCHES: Outcome.INCONCLUSIVE,
    Cause.TOO_MANY_COPIES: Outcome.INCONCLUSIVE,
    Cause.UNEVEN_RUNS: Outcome.INCONCLUSIVE,
    Cause.SHORT_RUNS: Outcome.INCONCLUSIVE,
    Cause.HIDDEN_HARM: Outcome.INCONCLUSIVE,
    Cause.LATER: Outcome.FAIL,
    Cause.NOT_SOONER: Outcome.FAIL,
    Cause.NO_RETENTION_CHECK: Outcome.INCONCLUSIVE,
    Cause.STILL_IN_RETENTION: Outcome.INCONCLUSIVE,
    Cause.FLOOR_OUT_OF_REACH: Outcome.INCONCLUSIVE,
    Cause.NOT_RETAINED: Outcome.FAIL,
    Cause.MOSTLY_RETAINED: Outcome.PASS,
    Cause.RETAINED: Outcome.PASS,
}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One arm against its controls.

    Any unfinished branches must have been evaluated last at the same update, so that a takeoff
    which is unknown by then comes after every known one.

    Attributes:
        treated: How the arm's branches ended.
        control: How its controls ended.
        metric: What decides takeoff.
        floor: What treated branches must end at, as `Metric.level` reads it. None with no
            retention check.
        not_delivered: How the arm's manipulation check failed, if it did.
        no_test: Why the branches make no test, if they make none.
        is_paired: Whether branches of one order saw the same data. A table may name no orders.
        cap: The last update at which a takeoff could be seen.
        level: The largest p that counts as sooner.
        seeds: Across seeds: the metric of each, which has its own threshold.
    """

    treated: Side
    control: Side
    metric: Metric
    floor: float | None
    not_delivered: str | None = None
    no_test: str | None = None
    is_paired: bool = True
    cap: float = math.inf
    level: float = ALPHA
    seeds: Mapping[int | None, Metric] = dataclasses.field(default_factory=dict)

    @property
    def pairs(self) -> list[tuple[BranchResult, BranchResult]]:
        """Each treated branch that has one, with the control of its own start and data order."""
        controls = {(b.seed, b.order): b for b in self.control if self.is_paired}
        return [
            (b, controls[b.seed, b.order]) for b in self.treated if (b.seed, b.order) in controls
        ]

    @property
    def method(self) -> Method:
        """The paired test needs every branch in a pair, since no run may be dropped."""
        is_whole = len(self.treated) == len(self.control) == len(self.pairs) >= FEWEST_PAIRS
        return Method.PAIRED if self.seeds or is_whole else Method.RANK_SUM

    def takeoffs(self, of_treated: _Time, of_control: _Time) -> Takeoffs:
        """Returns the arrays that its test takes, with the takeoffs that these functions give."""
        if self.method == Method.RANK_SUM:
            treated, control, units = self.treated, self.control, None
        else:
            treated, control = zip(*self.pairs, strict=True)
            names = [(branch.seed if self.seeds else branch.order) or 0 for branch in treated]
            _, units = np.unique(names, return_inverse=True)
        ours = np.array([of_treated(branch) for branch in treated], float)
        theirs = np.array([of_control(branch) for branch in control], float)
        return Takeoffs(ours, theirs, self.cap, units)

    def swapped(self) -> "Comparison":
        """Returns the comparison that asks whether the control is sooner."""
        return dataclasses.replace(self, treated=self.control, control=self.treated)

    def counted(self) -> "Comparison":
        """Returns it with each run counted once, and no control waiting while it stood still."""
        treated = [branch for branch in self.treated if branch.copy_of is None]
        control = [_without_standstill(b) for b in self.control if b.copy_of is None]
        return dataclasses.replace(self, treated=treated, control=control)

    def supposing(self, *, takes_off: bool, final: float, control_final: float) -> "Comparison":
        """Returns it as it would be if the unfinished branches ended in one of the extreme ways.

        Treated ones take off at once and end at `final`. Controls do so if `takes_off`.
        """
        treated = [_finish(branch, True, final) for branch in self.treated]
        control = [_finish(branch, takes_off, control_final) for branch in self.control]
        return dataclasses.replace(self, treated=treated, control=control)

    def at_best(self) -> "Comparison":
        """Returns it as it would be if the unfinished branches ended in the arm's favour."""
        best = self.metric.sign * math.inf
        return self.supposing(takes_off=False, final=best, control_final=best)

    @property
    def is_open(self) -> bool:
        """Whether some branch may still take off."""
        return any(branch.stopped_in == TREATMENT for branch in (*self.treated, *self.control))

    @property
    def is_cut_short(self) -> bool:
        """Whether a treated branch has not finished its retention check."""
        return any(branch.stopped_in for branch in self.treated)

    @property
    def p_bounds(self) -> tuple[float, float]:
        """The least and the most that p can become. They are equal once all takeoffs are known."""
        if self.method == Method.PAIRED and self.pairs:
            most = p_of_ratio(self.takeoffs(lambda b: b.time, lambda b: b.least_time))
            if not self.is_open:
                return most, most
            return p_of_ratio(self.takeoffs(lambda b: b.least_time, lambda b: b.time)), most
        treated = [branch.time for branch in self.treated]
        control = [branch.soonest for branch in self.control]
        if self.is_open:
            return p_range(treated, control)
        p = sooner_p_value(treated, control)
        return p, p

    @property
    def is_separated(self) -> bool:
        return max(b.time for b in self.treated) < min(b.soonest for b in self.control)

    @property
    def misses(self) -> Side:
        """The treated branches that count against retention."""
        low = [b for b in self.treated if b.takeoff is not None and self.ended_low(b)]
        stuck = [branch for branch in self.treated if branch.takeoff is None]
        # As large a share of them may stay stuck as of the controls.
        stuck_controls = [branch for branch in self.control if branch.soonest == math.inf]
        share = self._count(stuck_controls, self.control) / self._count(self.control, self.control)
        allowed = share * self._count(self.treated)
        while stuck and self._count(stuck[:1]) <= allowed:
            allowed -= self._count([stuck.pop(0)])
        return low + stuck

    def _count(self, branches: Side, side: Side | None = None) -> Fraction:
        """Counts treated branches, or those of `side`. Across seeds, a seed's orders share a 1."""
        if not self.seeds:
            return Fraction(len(branches))
        orders = collections.Counter(branch.seed for branch in side or self.treated)
        return sum((Fraction(1, orders[branch.seed]) for branch in branches), Fraction())

    @property
    def is_retained(self) -> bool | None:
        """Whether the skill stayed with the levers off. None with nothing to check."""
        if self.floor is None:
            return None
        if self._count(self.misses) > self._count(self.treated) // BRANCHES_PER_MISS:
            return False
        if count_stuck(self.treated) == len(self.treated) or self.stood_still:
            return None
        return True

    @property
    def stood_still(self) -> bool:
        """Whether the weights of a branch that took off did not move in its retention check."""
        return any(b.still_in_retention for b in self.treated if b.takeoff is not None)

    @property
    def lost_the_skill(self) -> bool:
        """Whether a treated branch took off, and ended back short of the threshold."""
        return any(b.takeoff is not None and self.ended_stuck(b) for b in self.treated)

    def ended_stuck(self, branch: BranchResult) -> bool:
        metric = self.seeds.get(branch.seed, self.metric)
        return branch.final is None or metric.sign * branch.final <= metric.sign * metric.threshold

    def ended_low(self, branch: BranchResult) -> bool:
        if self.ended_stuck(branch):
            return True
        if self.floor is None:
            return False
        metric = self.seeds.get(branch.seed, self.metric)
        return metric.sign * (branch.final or 0) < metric.sign * metric.level(self.floor)


def decide(comparison: Comparison) -> Cause | None:
    """Returns what decides the outcome, or None while unfinished branches could change it."""
    obstacle = find_obstacle(comparison)
    if obstacle:
        return obstacle
    counted = comparison.counted()
    least_p, most_p = counted.p_bounds
    if least_p > counted.level:
        return _why_not_sooner(counted)
    if most_p > counted.level:
        return None

    # The arm is sooner. Each rule of retention moves one way with each branch's ending, so the
    # extreme endings stand for all.
    cause = _judge_retention(counted.at_best())
    extremes = (math.inf, -math.inf)
    for takes_off, final, control_final in itertools.product((False, True), extremes, extremes):
        supposed = counted.supposing(takes_off=takes_off, final=final, control_final=control_final)
        if OUTCOMES[_judge_retention(supposed)] != OUTCOMES[cause]:
            return None
    if OUTCOMES[cause] == Outcome.PASS and counted.is_cut_short:
        return None  # a pass always waits for its retention check
    if OUTCOMES[cause] == Outcome.PASS and counted.seeds:
        takeoffs = counted.takeoffs(lambda branch: branch.time, lambda branch: branch.time)
        if p_with_hidden_harm(takeoffs) > counted.level:
            return Cause.HIDDEN_HARM
    return cause


def find_obstacle(
    comparison: Comparison, *, ignores_treated_divergence: bool = False
) -> Cause | None:
    """Returns what stands in the way of comparing takeoffs at all."""
    if any(branch.status == Status.DIVERGED for branch in comparison.control):
        return Cause.CONTROL_DIVERGED
    has_diverged = any(branch.status == Status.DIVERGED for branch in comparison.treated)
    if has_diverged and not ignores_treated_divergence:
        return Cause.ARM_DIVERGED
    if comparison.not_delivered:
        return Cause.NOT_DELIVERED
    if comparison.no_test:
        return Cause.NO_TEST
    if _is_too_small(comparison):
        return Cause.TOO_FEW_BRANCHES
    if _is_too_small(comparison.counted()):
        return Cause.TOO_MANY_COPIES
    return None


def _is_too_small(comparison: Comparison) -> bool:
    if comparison.seeds:
        return len({branch.seed for branch, _ in comparison.pairs}) < seeds_to_reach(
            comparison.level
        )
    return min(len(comparison.treated), len(comparison.control)) < FEWEST_BRANCHES


def _why_not_sooner(comparison: Comparison) -> Cause | None:
    treated, control = comparison.treated, comparison.control
    if _p_with_longer_runs(comparison) <= comparison.level:
        if comparison.is_open and comparison.method == Method.PAIRED:
            return None  # a control that still takes off could make it a fail
        has_doubt = any(branch.doubt for branch in (*treated, *control))
        return Cause.UNEVEN_RUNS if has_doubt else Cause.SHORT_RUNS
    later = [ours for ours, theirs in comparison.pairs if ours.soonest > theirs.time]
    return Cause.LATER if len(later) == len(treated) else Cause.NOT_SOONER


def _p_with_longer_runs(comparison: Comparison) -> float:
    """Returns p if censored treated branches took off next, and censored controls after them."""
    if comparison.method == Method.PAIRED:
        best = comparison.takeoffs(lambda b: min(b.least_time, comparison.cap), lambda b: b.time)
        return p_of_ratio(best._replace(cap=_NEVER))
    treated, control = comparison.treated, comparison.control
    times = [branch.soonest for branch in treated] + [branch.time for branch in control]
    last = max((time for time in times if time < math.inf), default=0)
    ranked = [time if time < math.inf else last + 1 + index for index, time in enumerate(times)]
    return sooner_p_value(ranked[: len(treated)], ranked[len(treated) :])


def _judge_retention(comparison: Comparison) -> Cause:
    is_retained = comparison.is_retained
    if is_retained is None:
        stood_still = comparison.floor is not None and comparison.stood_still
        return Cause.STILL_IN_RETENTION if stood_still else Cause.NO_RETENTION_CHECK
    if is_retained:
        return Cause.MOSTLY_RETAINED if comparison.misses else Cause.RETAINED
    low_controls = sum(map(comparison.ended_low, comparison.control))
    if 2 * low_controls > len(comparison.control) and not comparison.lost_the_skill:
        return Cause.FLOOR_OUT_OF_REACH
    return Cause.NOT_RETAINED


def _finish(branch: BranchResult, takes_off: bool, final: float) -> BranchResult:
    if not branch.stopped_in:
        return branch
    if takes_off and branch.stopped_in == TREATMENT:
        return dataclasses.replace(branch, takeoff=branch.waited, final=final)
    return dataclasses.replace(branch, final=final)


def _without_standstill(branch: BranchResult) -> BranchResult:
    """Returns the branch with only the updates that moved its weights in its wait."""
    still = branch.still_in_wait
    if not still:
        return branch
    waited = _waited(branch) - still
    tokens = branch.tokens and branch.tokens * waited // _waited(branch)
    trained = dataclasses.replace(branch, waited=waited, tokens=tokens, still_in_wait=0)
    if branch.takeoff is None:
        doubt = f"stood still after {waited:,} updates of training"
        return dataclasses.replace(trained, earliest=waited + 1, doubt=doubt)
    earliest = branch.earliest and max(0, branch.earliest - still)
    return dataclasses.replace(trained, takeoff=waited, earliest=earliest)


def count_stuck(side: Side) -> int:
    return sum(branch.takeoff is None for branch in side)


def _waited(branch: BranchResult) -> int:
    return branch.waited if branch.takeoff is None else branch.takeoff


def median_wait(side: Side, wait: Callable[[BranchResult], float] = _waited) -> tuple[float, float]:
    """Returns the least and the most that the median wait for takeoff can be."""
    least = [wait(branch) for branch in side]
    most = [math.inf if branch.takeoff is None else wait(branch) for branch in side]
    return statistics.median(least), statistics.median(most)


def measure_gain(treated: Side, control: Side) -> Gain:
    """Returns bounds on how much less the arm waited than the control."""
    unknown = Bounds(None, None)
    if any(branch.status == Status.DIVERGED for branch in (*treated, *control)):
        return Gain(unknown, unknown, unknown, unknown)  # such a branch was not waiting

    def compare(wait: Callable[[BranchResult], float]) -> tuple[Bounds, Bounds]:
        arm_least, arm_most = median_wait(treated, wait)
        control_least, control_most = median_wait(control, wait)
        difference = _bounds(control_least - arm_most, control_most - arm_least)
        low_ratio = control_least / arm_most if arm_most else math.inf
        high_ratio = control_most / arm_least if arm_least else math.inf
        return difference, _bounds(low_ratio, high_ratio)

    if any(branch.tokens is None for branch in (*treated, *control)):
        return Gain(*compare(_waited), unknown, unknown)
    return Gain(*compare(_waited), *compare(lambda branch: branch.tokens or 0))


def _bounds(low: float, high: float) -> Bounds:
    return Bounds(low if math.isfinite(low) else None, high if math.isfinite(high) else None)


def compare_finals(treated: Side, control: Side) -> Finals | None:
    """Returns the ranges of the final values. None if a branch diverged or was cut short."""
    if any(branch.final is None or branch.stopped_in for branch in (*treated, *control)):
        return None
    ours = [branch.final or 0.0 for branch in treated]
    theirs = [branch.final or 0.0 for branch in control]
    separated = min(ours) > max(theirs) or max(ours) < min(theirs)
    return Finals(Bounds(min(ours), max(ours)), Bounds(min(theirs), max(theirs)), separated)


def rerun_spread(rerun: Side, control: Side) -> float:
    """Returns the most that a rerun is known to have moved the takeoff of one data order."""
    # Where one has no takeoff, only what it waited beyond the other is known.
    return max(
        max(_waited(one) - other.time, _waited(other) - one.time, 0)
        for one, other in zip(rerun, control, strict=True)
    )
