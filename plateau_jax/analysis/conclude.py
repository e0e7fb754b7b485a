"""From a test's curves to its result. The engine, logs and pools all end in `conclude`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from plateau_jax.analysis import reasons
from plateau_jax.analysis.curves import TRAIN_LOSS, BranchId, Curve
from plateau_jax.analysis.results import (
    BranchResult,
    CheckResult,
    Outcome,
    Result,
    RunState,
    Setup,
    Side,
    Verdict,
)
from plateau_jax.analysis.rules import ALPHA, Leg, Rules
from plateau_jax.analysis.states import unstuck_controls
from plateau_jax.analysis.takeoff import add_doubts, measure_branch, usual_interval
from plateau_jax.analysis.verdict import (
    OUTCOMES,
    Comparison,
    compare_finals,
    decide,
    measure_gain,
    rerun_spread,
)

Curves = Mapping[BranchId, Curve]
# Takes an arm's label, its curves and its controls', and returns its manipulation check.
Checker = Callable[[str, Sequence[Curve], Sequence[Curve]], Sequence[CheckResult]]


@dataclasses.dataclass(frozen=True)
class Source:
    """The curves of a test, and what their source knows that they do not show.

    Attributes:
        curves: One for each branch, the controls first.
        setup: The fields of the result that describe the test. It lists the treated arms.
        start: The state of the checkpoint. If it is unknown, the controls must show a plateau.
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
        """Returns the controls that an arm is judged against. In a pool, those of its own jobs."""
        treated = self.branches_of(arm)
        if treated[0].run is None:
            return self.branches_of(self.setup.control)
        return [branch._replace(arm=self.setup.control) for branch in treated]

    def curves_of(self, branches: Sequence[BranchId]) -> list[Curve]:
        return [self.curves[branch] for branch in branches if branch in self.curves]


def conclude(source: Source, rules: Rules) -> Result:
    """Returns the result of a test in which every branch has ended."""
    endings: dict[BranchId, BranchResult] = {}
    checks: list[CheckResult] = []
    verdicts = []
    for arm in source.setup.arms:
        arm_checks = _check(arm, source)
        comparison = _compare(arm, source, rules, arm_checks)
        checks += arm_checks
        verdicts.append(_judge(arm, comparison, source, rules))
        for ending in (*comparison.control, *comparison.treated):
            branch = BranchId(ending.arm, ending.order, ending.run)
            # Arms share the controls. One that is in doubt beside any arm is shown so.
            if ending.doubt or branch not in endings:
                endings[branch] = ending

    branches = _without_twins([endings[branch] for branch in source.curves or source.table])
    return Result(
        **vars(source.setup),
        threshold=None if rules.metric.stuck is None else rules.metric.threshold,
        branches=branches,
        checks=checks,
        verdicts=verdicts,
        notes=_gather_notes(source, branches, verdicts),
    )


def next_legs(source: Source, rules: Rules) -> list[Leg | None]:
    """Returns what each branch does next, or None for one that has ended.

    This depends on the curves alone, so a resumed test stops where an unbroken one would.
    """
    going = {branch.arm for branch in source.curves}
    if rules.stops_when_decided and all(source.curves.values()):
        going = {arm for arm in source.setup.arms if not _is_decided(arm, source, rules)}
        # With no curve before them, only whole controls show whether the start was stuck.
        if going or source.start == RunState.UNKNOWN:
            going.add(source.setup.control)
    return [
        rules.next_leg(curve) if branch.arm in going else None
        for branch, curve in source.curves.items()
    ]


def while_treated(
    treated: Sequence[Curve], control: Sequence[Curve]
) -> tuple[list[Curve], list[Curve]]:
    """Cuts the curves where the first of them left treatment. A manipulation check sees these.

    Up to there no takeoff has told the branches apart for long, and stopping early changes nothing.
    """
    end = min(curve.treated_until for curve in (*treated, *control))
    return [curve.until(end) for curve in treated], [curve.until(end) for curve in control]


def _check(arm: str, source: Source) -> Sequence[CheckResult]:
    treated = source.curves_of(source.branches_of(arm))
    control = source.curves_of(source.controls_of(arm))
    return source.check(arm, treated, control)


def _compare(arm: str, source: Source, rules: Rules, checks: Sequence[CheckResult]) -> Comparison:
    """Measures an arm's branches and its controls."""
    ours = source.branches_of(arm)
    theirs = source.controls_of(arm)
    controls = source.curves_of(theirs)
    treated = _measure(ours, controls, source, rules)
    control = _measure(theirs, controls, source, rules)
    if rules.every is None:  # another loop chose when to evaluate, and when to stop
        both = add_doubts([*control, *treated], source.curves_of([*theirs, *ours]), rules)
        control, treated = both[: len(theirs)], both[len(theirs) :]

    unchecked = [b for b in treated if BranchId(b.arm, b.order) in source.without_retention]
    has_retention = rules.retention != 0 and len(unchecked) < len(treated)
    has_retention &= all(branch.takeoff is None for branch in unchecked)
    info = source.setup.arms[arm]
    no_test = info.no_test or reasons.OFF_PLATEAU.get(source.start)
    if source.start == RunState.UNKNOWN:
        no_test = no_test or unstuck_controls(controls, rules)
    return Comparison(
        treated,
        control,
        metric=rules.metric,
        floor=rules.metric.level(rules.retention_floor) if has_retention else None,
        not_delivered=info.not_delivered or reasons.failed_check(checks),
        no_test=no_test,
        is_paired=source.has_orders,
    )


def _measure(
    branches: Sequence[BranchId], controls: Sequence[Curve], source: Source, rules: Rules
) -> list[BranchResult]:
    """Returns how the branches of one side ended, with any copies among them marked."""
    copies = _find_copies(branches, source) if source.copies is None else source.copies
    endings = []
    for branch in branches:
        if branch in source.table:
            ending = source.table[branch]
        else:
            ending = measure_branch(branch, source.curves[branch], controls, rules)
        endings.append(dataclasses.replace(ending, copy_of=copies.get(branch)))
    return endings


def _find_copies(branches: Sequence[BranchId], source: Source) -> dict[BranchId, int]:
    """Returns the order that each copy repeats. Other rows would give other losses at once."""
    first_with: dict[Any, int] = {}
    copies = {}
    for branch in branches:
        curve = source.curves[branch]
        losses = np.append(curve["loss"][1:2], curve[TRAIN_LOSS][1:2])
        if source.setup.has_one_order:
            key = b""
        elif losses.size and np.isfinite(losses).all():
            key = losses.tobytes()
        else:
            continue
        original = first_with.setdefault(key, branch.order)
        if original != branch.order:
            copies[branch] = original
    return copies


def _judge(arm: str, at_the_end: Comparison, source: Source, rules: Rules) -> Verdict:
    """Returns the verdict on one arm.

    The outcome and p go by `counted`: the branches as they stood when the arm was decided.
    Estimates go by `whole`: all that they showed by the end. Neither counts a copy of a run.
    """
    comparison = at_the_end
    if rules.stops_when_decided:
        then = _compare(arm, _when_last_seen(arm, source, rules), rules, checks=())
        comparison = dataclasses.replace(at_the_end, treated=then.treated, control=then.control)
    cause = decide(comparison)
    if cause is None:
        raise ValueError(f"The outcome of {arm} is not decided yet.")
    counted = comparison.counted()
    p_value = counted.p_bounds[1]

    # The controls may have gone on for another arm, which narrows the gain.
    whole = at_the_end.counted()
    gain = measure_gain(whole.treated, whole.control)
    info = source.setup.arms[arm]
    notes = list(info.notes)
    if not info.is_rerun:
        limits = _small_gains(arm, at_the_end.control, source, rules)
        notes += reasons.small_gain_notes(gain, limits, is_sooner=p_value <= ALPHA)
    confirm = None
    if OUTCOMES[cause] == Outcome.PASS and info.command:
        first_fresh = 1 + max(branch.order for branch in source.curves)
        confirm = reasons.on_fresh_orders(info.command, len(comparison.treated), first_fresh)

    return Verdict(
        arm=arm,
        outcome=OUTCOMES[cause],
        cause=cause,
        reason=reasons.explain(cause, comparison, source.remedies, rules.retention),
        separated=counted.is_separated,
        retained=None if counted.is_cut_short else counted.is_retained,
        p_value=p_value,
        # Bonferroni's correction holds however the arms depend on their shared controls.
        p_family=min(1.0, len(source.setup.arms) * p_value),
        p_is_bound=counted.is_open,
        gain=gain,
        finals=compare_finals(whole.treated, whole.control),
        notes=tuple(dict.fromkeys(notes)),
        confirm=confirm,
        no_test=comparison.no_test,
    )


def _small_gains(arm: str, control: Side, source: Source, rules: Rules) -> dict[str, float]:
    """Returns the numbers of updates by which takeoff moves with no fix at all, by name."""
    ours = source.branches_of(arm)
    controls = source.curves_of(source.controls_of(arm))
    limits = {}
    interval = usual_interval([*controls, *source.curves_of(ours)], rules)
    if interval is not None:
        limits["one evaluation interval"] = interval
    orders = {branch.order for branch in ours}
    for label, info in source.setup.arms.items():
        reruns = [branch for branch in source.branches_of(label) if branch.order in orders]
        if info.is_rerun and len(reruns) == len(orders):
            endings = _measure(reruns, controls, source, rules)
            limits[f"the spread of {label}"] = rerun_spread(endings, control)
    return limits


def _is_decided(arm: str, source: Source, rules: Rules) -> bool:
    """Says whether the arm's outcome is the same however its unfinished branches end."""
    then = _when_last_seen(arm, source, rules)
    # The manipulation check is settled once one branch has left treatment.
    if not any(c.diverged or rules.treatment_end(c) is not None for c in then.curves.values()):
        return False
    if source.start == RunState.UNKNOWN:  # unfinished controls cannot show that it was not stuck
        then = dataclasses.replace(then, start=RunState.ON_PLATEAU)
    return decide(_compare(arm, then, rules, _check(arm, then))) is not None


def _when_last_seen(arm: str, source: Source, rules: Rules) -> Source:
    """Returns an arm and its controls as they stood when the arm was last looked at."""
    treated = {branch: source.curves[branch] for branch in source.branches_of(arm)}
    control = {branch: source.curves[branch] for branch in source.controls_of(arm)}
    curves = control | treated
    unfinished = [curve for curve in treated.values() if rules.next_leg(curve)]
    unfinished = unfinished or [curve for curve in control.values() if rules.next_leg(curve)]
    # A control's divergence voids the test, also for an arm that stopped before it.
    if unfinished and rules.every and not any(curve.diverged for curve in control.values()):
        # Only at regular evaluations has every running branch just been seen.
        now = min(curve.updates[-1] for curve in unfinished) // rules.every * rules.every
        curves = {branch: curve.until(now) for branch, curve in curves.items()}
    return dataclasses.replace(source, curves=curves)


def _without_twins(endings: Side) -> list[BranchResult]:
    """Lists a control once, if several jobs of a pool ran it and it ended alike."""
    first_of_kind: dict[BranchResult, BranchResult] = {}
    for ending in endings:
        first_of_kind.setdefault(dataclasses.replace(ending, run=None), ending)
    return list(first_of_kind.values())


def _gather_notes(source: Source, branches: Side, verdicts: Sequence[Verdict]) -> list[str]:
    notes = []
    if source.is_unproven and any(verdict.outcome == Outcome.PASS for verdict in verdicts):
        notes.append(reasons.UNPROVEN)
    notes += source.notes
    if len({(branch.arm, branch.order) for branch in branches}) < len(branches):
        notes.append(reasons.UNLIKE_CONTROLS)
    notes += reasons.family_notes(len(verdicts))
    if any(branch.doubt for branch in branches):
        notes.append(reasons.DOUBTS)
    notes += source.closing_notes
    return list(dict.fromkeys(notes))
