"""From a test's curves to its result. The engine, logs and pools all end in `conclude`."""

import dataclasses
from collections.abc import Sequence

from plateau_jax.analysis import reading, reasons
from plateau_jax.analysis.across import Look, take_looks
from plateau_jax.analysis.curves import BranchId, Curve
from plateau_jax.analysis.results import (
    BranchResult,
    Cause,
    CheckResult,
    Method,
    Outcome,
    Reading,
    Result,
    RunState,
    Side,
    Verdict,
)
from plateau_jax.analysis.rules import FEWEST_PAIRS, Leg, Rules
from plateau_jax.analysis.source import Source, compare, evaluation_gap, measure, unstuck_starts
from plateau_jax.analysis.takeoff import usual_interval
from plateau_jax.analysis.verdict import (
    OUTCOMES,
    Comparison,
    compare_finals,
    decide,
    find_obstacle,
    measure_gain,
    rerun_spread,
)


def conclude(source: Source, rules: Rules) -> Result:
    """Returns the result of a test in which every branch has ended."""
    endings: dict[BranchId, BranchResult] = {}
    checks: list[CheckResult] = []
    verdicts = []
    looks = take_looks(source, rules) if source.setup.starts else {}
    for arm in source.setup.arms:
        arm_checks = source.checks_of(arm)
        comparison = compare(arm, source, rules, arm_checks)
        checks += arm_checks
        verdicts.append(_judge(arm, source, rules, comparison, looks.get(arm)))
        for ending in (*comparison.control, *comparison.treated):
            branch = BranchId(ending.arm, ending.order, ending.run, ending.seed)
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
        source.rules_of(branch, rules).next_leg(curve) if branch.arm in going else None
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


def _judge(
    arm: str, source: Source, rules: Rules, at_the_end: Comparison, look: Look | None
) -> Verdict:
    """Returns the verdict on one arm. Across seeds, it is that of the arm's last `look`.

    The outcome and p go by `counted`: the branches as they stood when the arm was decided.
    Estimates go by `whole`: all that they showed by the end. Neither counts a copy of a run.
    """
    if look:
        source = source.first_seeds(look.seeds)
        at_the_end = dataclasses.replace(compare(arm, source, rules), level=look.level)
    comparison = at_the_end
    if rules.stops_when_decided:
        then = compare(arm, _when_last_seen(arm, source, rules), rules, checks=())
        comparison = dataclasses.replace(at_the_end, treated=then.treated, control=then.control)
    cause = decide(comparison)
    if cause is None:
        raise ValueError(f"The outcome of {arm} is not decided yet.")
    counted = comparison.counted()
    p_value = counted.p_bounds[1]

    # The controls may have gone on for another arm, which narrows the estimates.
    whole = at_the_end.counted()
    gain = measure_gain(whole.treated, whole.control)
    speedup, found = reading.UNKNOWN, Reading.UNCLEAR
    is_a_test = find_obstacle(at_the_end, ignores_treated_divergence=True) is None
    if is_a_test:
        speedup = reading.measure_speedup(at_the_end, evaluation_gap(arm, source, rules))
        best_p = p_value if cause != Cause.ARM_DIVERGED else 1.0
        found = reading.read(at_the_end, speedup, best_p, rules.worthwhile)

    info = source.setup.arms[arm]
    notes = list(info.notes)
    if not info.is_rerun:
        limits = _small_gains(arm, at_the_end.control, source, rules)
        notes += reasons.small_gain_notes(gain, limits, is_sooner=p_value <= comparison.level)
    if is_a_test:
        notes += _notes_on_the_test(arm, whole, source, rules)
    confirm = None
    is_local_pass = OUTCOMES[cause] == Outcome.PASS and not look
    if is_local_pass and info.command:
        first_fresh = 1 + max(branch.order for branch in source.curves)
        confirm = reasons.on_fresh_orders(info.command, len(comparison.treated), first_fresh)
    # An inconclusive verdict's reason has its own remedy.
    cannot_tell = found == Reading.UNCLEAR and cause in (Cause.LATER, Cause.NOT_SOONER)

    return Verdict(
        arm=arm,
        outcome=OUTCOMES[cause],
        cause=cause,
        reason=reasons.explain(cause, comparison, source.remedies, rules.retention),
        separated=counted.is_separated,
        retained=None if counted.is_cut_short else counted.is_retained,
        p_value=p_value,
        # Bonferroni's correction holds however the arms depend on their shared controls.
        p_family=look.p_family if look else min(1.0, len(source.setup.arms) * p_value),
        p_is_bound=counted.is_open,
        reading=found,
        speedup=speedup,
        test=counted.method,
        confidence=1 - 2 * comparison.level,
        seeds=len(comparison.seeds) or None,
        gain=gain,
        finals=compare_finals(whole.treated, whole.control),
        notes=tuple(dict.fromkeys(notes)),
        confirm=confirm,
        next_test=info.across_command if is_local_pass or cannot_tell else None,
        no_test=comparison.no_test,
    )


def _notes_on_the_test(arm: str, counted: Comparison, source: Source, rules: Rules) -> list[str]:
    """Returns what a reader would not guess about how the takeoffs were compared."""
    notes = []
    if counted.seeds and source.start == RunState.UNKNOWN:
        notes += reasons.unstuck_notes(unstuck_starts(source.controls_of(arm), source, rules))
    if counted.method == Method.RANK_SUM and len(counted.pairs) >= FEWEST_PAIRS:
        notes.append(reasons.UNPAIRED)
    if source.table and rules.every is None:
        notes += reasons.grid_notes(evaluation_gap(arm, source, rules))
    return notes


def _small_gains(arm: str, control: Side, source: Source, rules: Rules) -> dict[str, float]:
    """Returns the numbers of updates by which takeoff moves with no fix at all, by name."""
    ours = source.branches_of(arm)
    controls = source.curves_of(source.controls_of(arm))
    limits = {}
    interval = usual_interval([*controls, *source.curves_of(ours)], rules)
    if interval is not None:
        limits["one evaluation interval"] = interval
    orders = {(branch.seed, branch.order) for branch in ours}
    for label, info in source.setup.arms.items():
        reruns = [b for b in source.branches_of(label) if (b.seed, b.order) in orders]
        if info.is_rerun and len(reruns) == len(orders):
            endings = measure(reruns, controls, source, rules)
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
    return decide(compare(arm, then, rules)) is not None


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
    if len({(branch.arm, branch.seed, branch.order) for branch in branches}) < len(branches):
        notes.append(reasons.UNLIKE_CONTROLS)
    notes += reasons.family_notes(source.setup)
    if any(branch.doubt for branch in branches):
        notes.append(reasons.DOUBTS)
    notes += source.closing_notes
    return list(dict.fromkeys(notes))
