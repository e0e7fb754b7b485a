"""A test's curves with what their source knows, and the comparison of one arm that they give."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from plateau_jax.analysis import reasons
from plateau_jax.analysis.curves import TRAIN_LOSS, BranchId, Curve
from plateau_jax.analysis.results import (
    BranchResult,
    CheckResult,
    RunState,
    Setup,
    Side,
    Status,
)
from plateau_jax.analysis.rules import Rules
from plateau_jax.analysis.states import unstuck_controls
from plateau_jax.analysis.takeoff import add_doubts, find_takeoff, measure_branch
from plateau_jax.analysis.verdict import Comparison

Curves = Mapping[BranchId, Curve]
# Takes an arm's label, its curves and its controls', and returns its manipulation check.
Checker = Callable[[str, Sequence[Curve], Sequence[Curve]], Sequence[CheckResult]]


@dataclasses.dataclass(frozen=True)
class Source:
    """The curves of a test, and what their source knows that they do not show.

    Attributes:
        curves: One for each branch, the controls first.
        setup: The fields of the result that describe the test. It lists the treated arms.
        start: The state of the checkpoint, or of the least certain of several. If it is unknown,
            the controls must show a plateau.
        check: Runs an arm's manipulation check.
        notes: Caveats that open the result's notes.
        closing_notes: Caveats that close them.
        remedies: What an inconclusive verdict should tell the user to do.
        table: For a table of takeoff times, which has no curves: how each branch ended.
        copies: For logs: the order that a branch repeats. None to find copies in the curves.
        without_retention: For logs: the branches that had no retention check.
        is_unproven: For logs: whether we must trust that they share a checkpoint and a dose.
        has_orders: For logs: whether they name their data orders. If not, we numbered them.
    """

    curves: Curves
    setup: Setup
    start: RunState = RunState.UNKNOWN
    check: Checker = lambda *_: ()
    notes: Sequence[str] = ()
    closing_notes: Sequence[str] = ()
    remedies: reasons.Remedies = dataclasses.field(default_factory=reasons.Remedies)
    table: Mapping[BranchId, BranchResult] = dataclasses.field(default_factory=dict)
    copies: Mapping[BranchId, int] | None = None
    without_retention: Collection[BranchId] = ()
    is_unproven: bool = False
    has_orders: bool = True

    def branches_of(self, arm: str) -> list[BranchId]:
        return [branch for branch in self.curves or self.table if branch.arm == arm]

    def controls_of(self, arm: str) -> list[BranchId]:
        """Returns the controls that an arm is judged against. Those of its own jobs and seeds."""
        treated = self.branches_of(arm)
        if treated[0].run is None and not self.setup.starts:
            return self.branches_of(self.setup.control)
        return [branch._replace(arm=self.setup.control) for branch in treated]

    def curves_of(self, branches: Sequence[BranchId]) -> list[Curve]:
        return [self.curves[branch] for branch in branches if branch in self.curves]

    def checks_of(self, arm: str) -> Sequence[CheckResult]:
        treated = self.curves_of(self.branches_of(arm))
        return self.check(arm, treated, self.curves_of(self.controls_of(arm)))

    def rules_of(self, branch: BranchId, rules: Rules) -> Rules:
        """Returns the rules of one branch. Across seeds, each start has its own stuck level."""
        if branch.seed not in self._stuck_levels:
            return rules
        metric = rules.metric.stuck_at(self._stuck_levels[branch.seed])
        return dataclasses.replace(rules, metric=metric)

    def first_seeds(self, count: int) -> "Source":
        """Returns a test across seeds as it stood when it had so many."""
        starts = (self.setup.starts or ())[:count]
        seeds = {start.seed for start in starts}
        return dataclasses.replace(
            self,
            curves={branch: c for branch, c in self.curves.items() if branch.seed in seeds},
            table={branch: e for branch, e in self.table.items() if branch.seed in seeds},
            setup=dataclasses.replace(self.setup, starts=starts),
        )

    @functools.cached_property
    def _stuck_levels(self) -> dict[int | None, float]:
        return {start.seed: start.stuck for start in self.setup.starts or ()}


def compare(
    arm: str, source: Source, rules: Rules, checks: Sequence[CheckResult] | None = None
) -> Comparison:
    """Measures an arm's branches and its controls. `checks` defaults to the arm's own."""
    if checks is None:
        checks = source.checks_of(arm)
    ours = source.branches_of(arm)
    theirs = source.controls_of(arm)
    controls = source.curves_of(theirs)
    treated = measure(ours, controls, source, rules)
    control = measure(theirs, controls, source, rules)
    if rules.every is None:  # another loop chose when to evaluate, and when to stop
        both = add_doubts([*control, *treated], source.curves_of([*theirs, *ours]), rules)
        control, treated = both[: len(theirs)], both[len(theirs) :]

    unchecked = [b for b in treated if BranchId(b.arm, b.order) in source.without_retention]
    has_retention = rules.retention != 0 and len(unchecked) < len(treated)
    has_retention &= all(branch.takeoff is None for branch in unchecked)
    info = source.setup.arms[arm]
    no_test = info.no_test or reasons.OFF_PLATEAU.get(source.start)
    if source.start == RunState.UNKNOWN:
        no_test = no_test or _unstuck(theirs, source, rules)
    seeds = {b.seed: source.rules_of(b, rules).metric for b in ours if source.setup.starts}
    return Comparison(
        treated,
        control,
        metric=rules.metric,
        floor=rules.retention_floor if has_retention else None,
        not_delivered=info.not_delivered or reasons.failed_check(checks),
        no_test=no_test,
        is_paired=source.has_orders,
        cap=_last_chance([*treated, *control], rules),
        seeds=seeds,
    )


def evaluation_gap(arm: str, source: Source, rules: Rules) -> float:
    """Returns how long before it was seen a takeoff of the arm or its controls may have come."""
    if rules.every is not None:
        return rules.every
    branches = [*source.branches_of(arm), *source.controls_of(arm)]
    if source.table:  # the coarsest grid that its takeoffs lie on
        return math.gcd(*(source.table[branch].takeoff or 0 for branch in branches))
    gaps = [0]
    for branch in branches:
        curve = source.curves[branch]
        takeoff = find_takeoff(curve, source.rules_of(branch, rules).metric, rules.hold)
        if takeoff is not None:
            gaps.append(takeoff - int(curve.updates[curve.updates < takeoff].max(initial=0)))
    return max(gaps)


def _last_chance(endings: Side, rules: Rules) -> float:
    """Returns the cap. Logs may have none, and then a censored one waited as long as any."""
    is_unknown = rules.every is None or rules.cap == math.inf
    if is_unknown and any(branch.status != Status.TOOK_OFF for branch in endings):
        return max(1, min(rules.cap, max(branch.takeoff or branch.waited for branch in endings)))
    return rules.cap


def _unstuck(controls: Sequence[BranchId], source: Source, rules: Rules) -> str | None:
    """Says how the controls show that their start, or most of their starts, was not stuck."""
    problems = list(unstuck_starts(controls, source, rules).values())
    starts = {branch.seed for branch in controls}
    return problems[0] if 2 * len(problems) > len(starts) else None


def unstuck_starts(
    controls: Sequence[BranchId], source: Source, rules: Rules
) -> dict[int | None, str]:
    """Returns, by seed, how its controls show that a start was not stuck."""
    problems = {}
    for seed in dict.fromkeys(branch.seed for branch in controls):
        own = [branch for branch in controls if branch.seed == seed]
        problem = unstuck_controls(source.curves_of(own), source.rules_of(own[0], rules))
        if problem:
            problems[seed] = problem
    return problems


def measure(
    branches: Sequence[BranchId], controls: Sequence[Curve], source: Source, rules: Rules
) -> list[BranchResult]:
    """Returns how the branches of one side ended, with any copies among them marked."""
    copies = _find_copies(branches, source) if source.copies is None else source.copies
    endings = []
    for branch in branches:
        if branch in source.table:
            ending = source.table[branch]
        else:
            own_rules = source.rules_of(branch, rules)
            ending = measure_branch(branch, source.curves[branch], controls, own_rules)
        endings.append(dataclasses.replace(ending, copy_of=copies.get(branch)))
    return endings


def _find_copies(branches: Sequence[BranchId], source: Source) -> dict[BranchId, int]:
    """Returns the order that each copy repeats. Other rows would give other losses at once."""
    first_with: dict[Any, int] = {}
    copies = {}
    for branch in branches:
        curve = source.curves[branch]
        losses = np.append(curve["loss"][1:2], curve[TRAIN_LOSS][1:2])
        key: Any
        if source.setup.has_one_order:
            key = branch.seed
        elif losses.size and np.isfinite(losses).all():
            key = losses.tobytes()
        else:
            continue
        original = first_with.setdefault(key, branch.order)
        if original != branch.order:
            copies[branch] = original
    return copies
