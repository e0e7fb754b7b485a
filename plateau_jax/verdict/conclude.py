"""From a test's curves to its result. The engine, loops, logs and pools all end in `conclude`."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from plateau_jax.verdict.branch import has_reached_floor
from plateau_jax.verdict.comparison import Comparison
from plateau_jax.verdict.curves import RETENTION, TREATMENT, BranchId, Curve
from plateau_jax.verdict.legs import Leg, next_leg
from plateau_jax.verdict.looks import Look, take_looks
from plateau_jax.verdict.results import (
    Bounds,
    BranchResult,
    Cause,
    Finals,
    Finish,
    Method,
    Outcome,
    Reading,
    Result,
    RunState,
    Side,
    Verdict,
)
from plateau_jax.verdict.rules import ALPHA
from plateau_jax.verdict.source import Source, name_of
from plateau_jax.verdict.waits import measure_gain


def conclude(source: Source) -> Result:
    """Returns the result of a test that has ended. `report.reasons` then adds its sentences."""
    looks = take_looks(source)
    endings: dict[BranchId, BranchResult] = {}
    for look in looks.values():
        for ending in look.comparison.branches:
            # Arms share the controls. One that is in doubt beside any arm is shown so.
            if ending.doubt or name_of(ending) not in endings:
                endings[name_of(ending)] = ending
    # A control that several jobs of a pool ran, and that ended alike, is listed once.
    branches: dict[BranchResult, BranchResult] = {}
    for name in filter(endings.__contains__, source.curves or source.table):
        branches.setdefault(dataclasses.replace(endings[name], run=None), endings[name])

    metric = source.rules.metric
    return Result(
        **vars(source.setup),
        threshold=None if metric.stuck is None else metric.threshold,
        branches=list(branches.values()),
        checks=[check for look in looks.values() for check in look.comparison.checks],
        verdicts=[_verdict(arm, look) for arm, look in looks.items()],
        notes=source.notes,
    )


def _verdict(arm: str, look: Look) -> Verdict:
    comparison, decision = look.comparison, look.decision
    treated, control = comparison.treated, comparison.control
    waits = comparison.takeoffs
    soonest_controls = [
        branch.waited + 1 if branch.takeoff is None else branch.earliest or branch.takeoff
        for branch in control
    ]
    finishes = [statistics.median(map(comparison.finish_of, side)) for side in (treated, control)]
    finish_line = comparison.rules.metric.sign * comparison.finish_line
    return Verdict(
        arm=arm,
        outcome=decision.outcome,
        cause=decision.cause,
        reason="",
        separated=all(b.takeoff is not None and b.takeoff < min(soonest_controls) for b in treated),
        retained=comparison.is_retained,
        p_value=waits.p,
        p_family=look.p_family,
        p_is_bound=any(branch.stopped_in == TREATMENT for branch in (*treated, *control)),
        reading=decision.reading,
        speedup=decision.speedup,
        test=Method.RANK_SUM if waits.units is None else Method.PAIRED,
        confidence=1 - 2 * look.level,
        seeds=len(comparison.source.setup.starts or ()) or None,
        gain=measure_gain(treated, control),
        finals=_compare_finals(treated, control),
        no_test=comparison.no_test,
        unit=comparison.unit,
        finish=Finish(finish_line, *(time if time < math.inf else None for time in finishes)),
        acted_on=list(comparison.info.acted_on),
        floor=comparison.floor if any(branch.skill for branch in treated) else None,
    )


def _compare_finals(treated: Side, control: Side) -> Finals | None:
    """Returns the ranges of the final values. None if a branch diverged or was cut short."""
    if any(branch.final is None or branch.stopped_in for branch in (*treated, *control)):
        return None
    ours, theirs = ([branch.final or 0.0 for branch in side] for side in (treated, control))
    separated = min(ours) > max(theirs) or max(ours) < min(theirs)
    return Finals(Bounds(min(ours), max(ours)), Bounds(min(theirs), max(theirs)), separated)


def next_legs(source: Source) -> list[Leg | None]:
    """Returns what each branch of a test in lockstep does next, or None for one that has ended."""
    rules, setup = source.rules, source.setup
    assert rules.every
    # Every running branch was evaluated here, so one that was not has ended for good.
    now = max(int(curve.updates[-1]) if curve else 0 for curve in source.curves.values())
    now -= now % rules.every
    legs = {
        name: next_leg(curve, source.rules_of(name), name.arm == setup.control)
        if not curve or curve.updates[-1] >= now
        else None
        for name, curve in source.curves.items()
    }
    if not (rules.stops_when_decided and now):
        return list(legs.values())

    source = dataclasses.replace(source, curves={n: c.until(now) for n, c in source.curves.items()})
    going, is_order_known = list(setup.arms), False
    if not setup.looks:  # a later look needs every takeoff
        looks = take_looks(source)
        going = [arm for arm, look in looks.items() if not _is_settled(look)]
        is_order_known = all(looks[arm].decision.reading == Reading.HELPS for arm in going)
    # Past their takeoff, controls only show what the floor should be, and who reaches it first.
    is_at_floor = all(
        has_reached_floor(curve, source.rules_of(name))
        for name, curve in source.curves.items()
        if name.arm in going
    )
    # With no curve before them, only whole controls show whether the start was stuck.
    may_stop_waiting = is_order_known and setup.start != RunState.UNKNOWN

    def goes_on(name: BranchId, leg: Leg) -> bool:
        if name.arm != setup.control:
            return name.arm in going
        return not (is_at_floor and (may_stop_waiting or leg.phase == RETENTION))

    return [leg if leg and goes_on(name, leg) else None for name, leg in legs.items()]


def _is_settled(look: Look) -> bool:
    """Says whether the arm's outcome stands, unless a branch later diverges or falls back."""
    comparison: Comparison = look.comparison
    decision = look.decision
    if all(branch.stopped_in == TREATMENT for branch in comparison.branches):
        return False  # the manipulation check is not over until one branch leaves treatment
    if decision.outcome == Outcome.PASS and any(b.stopped_in for b in comparison.treated):
        return False
    if decision.outcome == Outcome.PASS or decision.cause in (Cause.LATER, Cause.NO_GAIN):
        return comparison.opposite_finishes(decision.reading).least_p > ALPHA
    is_waiting = any(branch.stopped_in == TREATMENT for branch in comparison.branches)
    has_no_skill = all(branch.takeoff is None for branch in comparison.treated)
    is_clear = decision.reading != Reading.UNCLEAR
    return decision.outcome != Outcome.INCONCLUSIVE or (
        has_no_skill and not (is_waiting or is_clear)
    )


def while_treated(
    treated: Sequence[Curve], control: Sequence[Curve]
) -> tuple[list[Curve], list[Curve]]:
    """Cuts the curves where the first of them left treatment. A manipulation check sees these.

    Up to there no takeoff has told the branches apart for long, and stopping early changes nothing.
    """
    end = min(curve.treated_until for curve in (*treated, *control))
    return [curve.until(end) for curve in treated], [curve.until(end) for curve in control]
