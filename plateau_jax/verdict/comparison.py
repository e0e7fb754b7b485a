"""Compares one arm with its controls, and decides its outcome."""

import collections
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from plateau_jax.verdict import validity
from plateau_jax.verdict.branch import (
    first_crossing,
    first_reaches,
    has_levelled_off,
    in_retention,
    is_still,
    judge_skill,
    measure_branch,
)
from plateau_jax.verdict.curves import TREATMENT, UPDATES, BranchId, Curve
from plateau_jax.verdict.legs import next_leg
from plateau_jax.verdict.results import (
    BranchResult,
    Cause,
    CheckResult,
    Origin,
    Outcome,
    Reading,
    RunState,
    Side,
    Skill,
    Speedup,
    Status,
)
from plateau_jax.verdict.rules import (
    ALPHA,
    BRANCHES_PER_MISS,
    FEWEST_BRANCHES,
    FEWEST_PAIRS,
    fewest_pairs,
)
from plateau_jax.verdict.source import Source, name_of
from plateau_jax.verdict.validity import Dose
from plateau_jax.verdict.waits import Wait, Waits, cost_of_an_update, spent

OFF_PLATEAU = {
    RunState.BEFORE_PLATEAU: "the checkpoint had not reached the plateau; branch from a later one",
    RunState.RISING: "the checkpoint was already leaving the plateau; branch from an earlier one",
}
_UNDER_THE_CONTROLS = 0.01  # of the range: how far a lowered floor lies under their final value
_UNDER_THE_BETTER = 0.05  # of the range: likewise for the level that counts as finishing
_OUTCOMES = {
    Cause.CONTROL_DIVERGED: Outcome.VOID,
    Cause.NOT_DELIVERED: Outcome.NOT_DELIVERED,
    **dict.fromkeys([Cause.RETAINED, Cause.MOSTLY_RETAINED], Outcome.PASS),
    **dict.fromkeys(
        [Cause.ARM_DIVERGED, Cause.NOT_RETAINED, Cause.LATER, Cause.NO_GAIN], Outcome.FAIL
    ),
}


class Decision(NamedTuple):
    cause: Cause
    reading: Reading = Reading.UNCLEAR
    speedup: Speedup = Speedup(None, None, None)

    @property
    def outcome(self) -> Outcome:
        return _OUTCOMES.get(self.cause, Outcome.INCONCLUSIVE)


class Comparison:
    """One arm against its controls.

    Attributes:
        branches: How the controls and then the arm's branches ended, duplicates included.
        treated: The arm's distinct runs.
        control: The distinct controls.
        checks: The arm's manipulation check.
    """

    def __init__(self, arm: str, source: Source) -> None:
        self.source, self.rules, self.info = source, source.rules, source.setup.arms[arm]
        ours, theirs = source.branches_of(arm), source.controls_of(arm)
        self.checks: Sequence[CheckResult] = source.check(
            arm, *map(source.curves_of, (ours, theirs))
        )
        control, treated = self._measure(theirs), self._measure(ours)
        self._horizon = self._find_horizon([*control, *treated])
        self._is_one_grid = _share_a_grid(source.curves_of([*theirs, *ours]))
        control = [self._with_doubt(branch) for branch in control]
        self.control = [branch for branch in control if branch.copy_of is None]
        treated = [self._with_skill(self._with_doubt(branch)) for branch in treated]
        self.treated = [branch for branch in treated if branch.copy_of is None]
        self.branches = [*control, *treated]

    def decide(self, level: float = ALPHA, is_sooner: bool | None = None) -> Decision:
        """Returns the first rule of the outcome that fits.

        Args:
            level: That of each end of the interval, and of the test for harm.
            is_sooner: Whether `p` is significant beside the other arms'. Default: at `level`.
        """
        obstacle = self.obstacle
        if obstacle and obstacle != Cause.ARM_DIVERGED:
            return Decision(obstacle)
        speedup = self.takeoffs.speedup(level)
        if self.p <= level if is_sooner is None else is_sooner:
            reading = Reading.HELPS
        elif self.takeoffs.swapped().p <= level:
            reading = Reading.HARMS
        elif speedup.high is not None and speedup.high <= self.rules.worthwhile:
            reading = Reading.NO_GAIN
        else:
            reading = Reading.UNCLEAR
        return Decision(obstacle or self._cause(reading, level), reading, speedup)

    def _cause(self, reading: Reading, level: float) -> Cause:
        if not self._are_few([branch for branch in self.treated if branch.skill == Skill.LOST]):
            return Cause.NOT_RETAINED
        if reading != Reading.UNCLEAR and self.opposite_finishes(reading).p <= ALPHA:
            return Cause.CONFLICT
        if reading in (Reading.HARMS, Reading.NO_GAIN):
            return Cause.LATER if reading == Reading.HARMS else Cause.NO_GAIN

        if reading == Reading.HELPS:
            if self.rules.metric.goal_is_inferred and not _took_off(self.control):
                return Cause.NEEDS_GOAL
            if self.is_retained:
                return Cause.MOSTLY_RETAINED if self.misses else Cause.RETAINED
            is_checked = all(branch.skill for branch in _took_off(self.treated))
            return Cause.FLOOR_OUT_OF_REACH if is_checked else Cause.NO_RETENTION_CHECK

        if self.takeoffs.p <= level < self.p:
            return Cause.HIDDEN_HARM
        if self.p <= ALPHA and not (self.source.setup.starts or self.source.setup.looks):
            return Cause.UNCONFIRMED
        if any(branch.doubt for branch in (*self.treated, *self.control)):
            return Cause.UNEVEN_RUNS
        are_censored = [len(_took_off(side)) < len(side) for side in (self.treated, self.control)]
        return Cause.SHORT_RUNS if all(are_censored) else Cause.NOT_SOONER

    @functools.cached_property
    def p(self) -> float:
        """The p-value that decides whether the arm is sooner, before allowing for other arms."""
        return 1.0 if self.obstacle else self.takeoffs.p_with_hidden_harm

    # Is it a valid test?

    @functools.cached_property
    def obstacle(self) -> Cause | None:
        """What stands in the way of comparing the takeoffs at all."""
        setup, hold = self.source.setup, self.rules.hold
        control_name = setup.control
        diverged = {branch.arm for branch in self.branches if branch.status == Status.DIVERGED}
        if diverged:
            return Cause.CONTROL_DIVERGED if control_name in diverged else Cause.ARM_DIVERGED
        has_failed_check = any(check.delivered is False for check in self.checks)
        if self.info.not_delivered or has_failed_check or Dose.NEVER_ON in self._doses:
            return Cause.NOT_DELIVERED
        if setup.origin != Origin.ENGINE and self._repeats_the_controls():
            return Cause.NOT_DELIVERED
        if self.no_test:
            return Cause.NO_TEST
        if self._is_too_small(self.treated, self.control):
            sides = [[b for b in self.branches if (b.arm == control_name) == s] for s in (0, 1)]
            return Cause.TOO_FEW_BRANCHES if self._is_too_small(*sides) else Cause.TOO_MANY_COPIES

        for branch, curve in self._with_curves(self.control):
            if branch.takeoff is None and is_still(curve.until(branch.waited))[-hold:].all():
                return Cause.STILL_IN_WAIT
        for _, curve in self._with_curves(_took_off(self.treated)):
            is_off = in_retention(curve)
            if (is_off & ~is_still(curve)).sum() < hold <= is_off.sum():
                return Cause.STILL_IN_RETENTION
        if Dose.STAYED_ON in self._doses:
            return Cause.FIX_STAYED_ON
        is_shown = Dose.ON_AND_OFF in self._doses or self.info.rerun_shows_dose
        return Cause.NEEDS_DOSE if setup.origin == Origin.LOOP and not is_shown else None

    @functools.cached_property
    def no_test(self) -> str | None:
        """How it shows that the branches did not leave one plateau, if it does."""
        source = self.source
        stated = self.info.no_test or OFF_PLATEAU.get(source.setup.start)
        if stated or source.setup.start != RunState.UNKNOWN:
            return stated
        by_seed = collections.defaultdict(list)
        for branch in map(name_of, self.control):
            by_seed[branch.seed].append(branch)
        problems = [
            validity.unstuck_controls(source.curves_of(own), source.rules_of(own[0]))
            for own in by_seed.values()
        ]
        found = [problem for problem in problems if problem]
        return found[0] if 2 * len(found) > len(problems) else None

    @functools.cached_property
    def _doses(self) -> set[Dose]:
        """What each branch's doses show. In the engine, the manipulation checks do that."""
        if self.source.setup.origin == Origin.ENGINE:
            return set()
        controls = {(b.seed, b.order): curve for b, curve in self._with_curves(self.control)}
        return {
            validity.compare_doses(
                curve, controls.get((b.seed, b.order), next(iter(controls.values())))
            )
            for b, curve in self._with_curves(self.treated)
        }

    def _repeats_the_controls(self) -> bool:
        metric = self.rules.metric
        treated, control = (
            [c for _, c in self._with_curves(s)] for s in (self.treated, self.control)
        )
        return any(validity.varies(curve, [metric.name, "loss"]) for curve in treated) and all(
            any(validity.are_duplicates(curve, other, metric) for other in control)
            for curve in treated
        )

    def _is_too_small(self, treated: Side, control: Side) -> bool:
        if self.source.setup.starts:
            return len({b.seed for b in treated} & {b.seed for b in control}) < fewest_pairs()
        return min(len(treated), len(control)) < FEWEST_BRANCHES

    # Was it sooner?

    @functools.cached_property
    def pairs(self) -> list[tuple[BranchResult, BranchResult]]:
        """Each treated branch that has one, with the control of its own start and data order."""
        controls = {(b.seed, b.order): b for b in self.control if self.source.setup.has_orders}
        return [
            (b, controls[b.seed, b.order]) for b in self.treated if (b.seed, b.order) in controls
        ]

    @functools.cached_property
    def unit(self) -> str:
        """Tokens or examples if the arm's updates use more of them than the control's."""
        sides = [[curve for _, curve in self._with_curves(s)] for s in (self.treated, self.control)]
        return cost_of_an_update(*sides)[0]

    @functools.cached_property
    def takeoffs(self) -> Waits:
        """The waits for takeoff."""
        grid = self.rules.every or math.gcd(*(branch.takeoff or 0 for branch in self.branches))

        def wait_of(branch: BranchResult) -> Wait:
            if branch.status == Status.DIVERGED:
                return Wait(math.inf, math.inf, math.inf)
            seen = math.inf if branch.takeoff is None else branch.takeoff
            is_open = branch.stopped_in == TREATMENT and branch.takeoff is None
            earliest = branch.waited + 1 if is_open else branch.earliest or seen
            curve = self.source.curves.get(name_of(branch))
            previous = seen - grid
            if curve and branch.takeoff is not None:
                previous = curve.updates[curve.updates < seen].max(initial=0)
            return Wait(seen, earliest, min(earliest, max(previous, seen / 2)), is_open)

        return self._waits(wait_of, self._horizon)

    @functools.cached_property
    def finish_line(self) -> float:
        """The floor, signed. If neither side ends there, just under where the better one ends."""
        metric = self.rules.metric
        finals = [_median_final(side, metric.sign) for side in (self.treated, self.control)]
        if max(finals) == -math.inf or any(branch.stopped_in for branch in self.branches):
            return self.rules.floor
        lowered = max(finals) - _UNDER_THE_BETTER * metric.range
        return self.rules.floor if max(finals) >= self.rules.floor else lowered

    def finish_of(self, branch: BranchResult) -> float:
        curve = self.source.curves.get(name_of(branch))
        return first_reaches(curve, self.rules, self.finish_line) if curve else math.inf

    def opposite_finishes(self, reading: Reading) -> Waits:
        """Returns waits for the floor. The side that would contradict the reading is first."""
        ends = {name_of(b): int(curve.updates[-1]) for b, curve in self._with_curves(self.branches)}
        horizon = (
            max(ends.values(), default=1) if self.rules.every is None else self.rules.last_update
        )

        def wait_of(branch: BranchResult) -> Wait:
            seen = self.finish_of(branch)
            end = ends.get(name_of(branch), horizon)
            earliest = min(seen, end + 1 if end < horizon else math.inf)
            return Wait(seen, earliest, earliest, bool(branch.stopped_in))

        finishes = self._waits(wait_of, horizon)
        return finishes.swapped() if reading == Reading.HELPS else finishes

    def _waits(self, wait_of: Callable[[BranchResult], Wait], cap: float) -> Waits:
        """Returns the waits in the arm's unit, paired if every branch has a partner."""
        is_across_seeds = bool(self.source.setup.starts)
        treated, control, units = self.treated, self.control, None
        is_whole = len(treated) == len(control) == len(self.pairs) >= FEWEST_PAIRS
        if self.pairs and (is_whole or is_across_seeds):
            treated, control = map(list, zip(*self.pairs, strict=True))
            draws = [(branch.seed if is_across_seeds else branch.order) or 0 for branch in treated]
            _, units = np.unique(draws, return_inverse=True)

        def in_unit(branch: BranchResult, update: float) -> float:
            if self.unit == UPDATES:
                return update
            return spent(self.source.curves[name_of(branch)], self.unit, update)

        def convert(branch: BranchResult) -> Wait:
            *times, is_open = wait_of(branch)
            seen, earliest, before = (in_unit(branch, time) for time in times)
            return Wait(seen, earliest, before, bool(is_open))

        budget = min(in_unit(branch, cap) for branch in control)  # theirs is the smaller one
        return Waits([*map(convert, treated)], [*map(convert, control)], budget, units)

    # Did the skill stay?

    @functools.cached_property
    def _lowered_floor(self) -> float:
        """Just under the controls' final value, if they reached the floor or have levelled off."""
        metric = self.rules.metric
        controls = [branch for branch in _took_off(self.control) if not branch.stopped_in]
        are_level = [
            has_levelled_off(c, self.rules, b.takeoff or 0) for b, c in self._with_curves(controls)
        ]
        final = _median_final(controls, metric.sign)
        if final < self.rules.floor and 2 * sum(are_level) < (len(are_level) or 1):
            return math.inf
        return final - _UNDER_THE_CONTROLS * metric.range

    @property
    def floor(self) -> float:
        """The value that treated branches must end at, in the metric's own units."""
        return self.rules.metric.sign * min(self.rules.floor, self._lowered_floor)

    def _with_skill(self, branch: BranchResult) -> BranchResult:
        name = name_of(branch)
        rules, curve = self.source.rules_of(name), self.source.curves.get(name)
        sign, floor = rules.metric.sign, min(rules.floor, self._lowered_floor)
        is_back = not rules.metric.passes(np.array(branch.final or 0.0))
        is_short = is_back or sign * (branch.final or 0.0) < floor
        if curve:
            skill = judge_skill(curve, rules, floor)
            has_had_its_time = rules.every and curve.updates[-1] >= rules.last_update
        else:
            is_checked = branch.takeoff is not None and rules.retention != 0
            skill = None if not is_checked else Skill.UNFINISHED if is_short else Skill.KEPT
            skill, has_had_its_time = branch.skill or skill, not branch.skill
        is_in_reach = _median_final(self.control, sign) >= floor
        if skill == Skill.UNFINISHED and is_short and has_had_its_time and (is_in_reach or is_back):
            skill = Skill.LOST
        return dataclasses.replace(branch, skill=skill)

    @property
    def misses(self) -> Side:
        """The treated branches that lost the skill, or have not shown that they keep it."""
        return [b for b in self.treated if b.skill in (Skill.LOST, Skill.UNFINISHED)]

    @property
    def is_retained(self) -> bool | None:
        """Whether the skill stayed with the fix off. None if that was not settled."""
        took_off = _took_off(self.treated)
        if not self._are_few([branch for branch in self.treated if branch.skill == Skill.LOST]):
            return False
        is_checked = took_off and all(branch.skill for branch in took_off)
        is_still = self.obstacle == Cause.STILL_IN_RETENTION
        return True if is_checked and not is_still and self._are_few(self.misses) else None

    def _are_few(self, branches: Side) -> bool:
        """Says whether they are at most one in five. Across seeds, a seed's orders count as one."""
        orders = collections.Counter(b.seed for b in self.treated if self.source.setup.starts)
        count = sum(Fraction(1, orders[branch.seed] or 1) for branch in branches)
        return count <= (len(orders) or len(self.treated)) // BRANCHES_PER_MISS

    # Measuring the branches.

    def _measure(self, side: Sequence[BranchId]) -> list[BranchResult]:
        """Returns how one side's branches ended, with duplicates marked."""
        source = self.source
        if source.table:
            return [source.table[name] for name in side]
        endings = []
        originals: list[BranchId] = []
        for name in side:
            curve, rules = source.curves[name], source.rules_of(name)
            twins = (
                other.order
                for other in originals
                if (source.setup.has_one_order and other.seed == name.seed)
                or validity.are_duplicates(curve, source.curves[other], rules.metric)
            )
            copy_of = next(twins, None)
            if copy_of is None:
                originals.append(name)
            leg = rules.stops_when_decided and next_leg(
                curve, rules, name.arm == source.setup.control
            )
            marks = {"copy_of": copy_of, "stopped_in": leg.phase if leg else None}
            endings.append(dataclasses.replace(measure_branch(name, curve, rules), **marks))  # type: ignore[arg-type]
        return endings

    def _find_horizon(self, branches: Side) -> float:
        """Returns the cap, or if logs end sooner with a branch still waiting, the longest wait."""
        if self.rules.every or len(_took_off(branches)) == len(branches):
            return self.rules.censoring_time
        ends = [curve.updates[-1] for b, curve in self._with_curves(branches) if b.takeoff is None]
        return int(min(self.rules.censoring_time, max([1, *ends, *(b.waited for b in branches)])))

    def _with_doubt(self, branch: BranchResult) -> BranchResult:
        """Adds the earliest that a takeoff can have been, if its curve leaves that in doubt."""
        curve = self.source.curves.get(name_of(branch))
        if branch.status == Status.DIVERGED or branch.stopped_in:
            return branch
        if branch.takeoff is None and branch.waited < self._horizon:
            end = int(curve.updates[-1]) if curve else branch.waited
            unconfirmed = ", past the threshold but unconfirmed" * (end > branch.waited)
            doubt, earliest = f"ends at {end:,}{unconfirmed}", branch.waited + 1
        elif curve and branch.takeoff and (crossing := self._before_a_dip(curve, branch.takeoff)):
            doubt, earliest = f"had crossed at {crossing:,}, before a brief dip", crossing
        elif curve and branch.takeoff and not (self.rules.every or self._is_one_grid):
            doubt = "is evaluated at other steps than some others"
            earliest = int(curve.updates[curve.updates < branch.takeoff].max(initial=0)) + 1
        else:
            return branch
        return dataclasses.replace(branch, earliest=earliest, doubt=doubt)

    def _before_a_dip(self, curve: Curve, takeoff: int) -> int | None:
        """Returns an earlier crossing, if the curve was mostly past the threshold since then."""
        crossing = first_crossing(curve, self.rules.metric, self.rules.hold) or takeoff
        between = self.rules.metric.is_past(curve)[
            (crossing <= curve.updates) & (curve.updates < takeoff)
        ]
        return crossing if 2 * between.sum() > len(between) else None

    def _with_curves(self, branches: Side) -> list[tuple[BranchResult, Curve]]:
        curves = self.source.curves
        return [(branch, curves[name_of(branch)]) for branch in branches if curves]


def _took_off(side: Side) -> Side:
    return [branch for branch in side if branch.takeoff is not None]


def _median_final(side: Side, sign: int) -> float:
    """Returns the signed median final value of the branches that took off, or `-inf`."""
    finals = [sign * branch.final for branch in _took_off(side) if branch.final is not None]
    return statistics.median(finals or [-math.inf])


def _share_a_grid(curves: Sequence[Curve]) -> bool:
    # Each curve's last evaluation is left out, since a loop often adds one off its grid.
    grid = np.unique(np.concatenate([[0], *(curve.updates[:-1] for curve in curves)]))[1:]
    return all(np.isin(grid[grid < curve.updates[-1]], curve.updates).all() for curve in curves)
