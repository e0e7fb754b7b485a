"""The sentences that a test's result stores. Nothing is decided here, or by reading them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from plateau_jax.analysis.results import (
    BranchResult,
    Cause,
    CheckResult,
    Gain,
    RunState,
    Setup,
    Side,
    Status,
)
from plateau_jax.analysis.rules import BRANCHES_PER_MISS, FEWEST_BRANCHES, seeds_to_reach
from plateau_jax.analysis.verdict import Comparison, count_stuck, median_wait

OFF_PLATEAU = {
    RunState.BEFORE_PLATEAU: "the checkpoint had not reached the plateau; branch from a later one",
    RunState.RISING: "the checkpoint was already leaving the plateau; branch from an earlier one",
}
UNPROVEN = (
    "Nothing in the logs speaks against one stuck checkpoint, or a fix that was on at its dose. "
    "They cannot prove either."
)
UNLIKE_CONTROLS = (
    "The controls of one order ended differently in different jobs, whose programs round "
    "differently. Each arm is judged against those of its own job."
)
UNPAIRED = (
    "Some branches have no partner of their data order, so p is the rank sum's, and not the paired "
    "test's."
)
DOUBTS = "Where a log leaves a takeoff in doubt, p counts that against the treatment."


class Remedies(NamedTuple):
    """What an inconclusive verdict tells the user to do.

    A stored result reads the same whoever asked for it, so these name flags for every caller.
    """

    more_branches: str = "raise --orders"
    longer_runs: str = "raise --cap"
    evener_runs: str = "keep the learning rate above 0 for longer"
    retention: str = "set --retention above 0"
    longer_retention: str = "lengthen --retention"
    other_floor: str = "choose another --retention_floor"
    other_rows: str = "let orders differ in their rows, with a batch_size under the data set's"


def explain(cause: Cause, comparison: Comparison, remedies: Remedies, retention: int | None) -> str:
    """Returns a verdict's reason. `retention` is the length of its check, if that is known."""
    counted = comparison.counted()
    treated, control = counted.treated, counted.control
    medians = f"median takeoff {_median(treated)} against {_median(control)}"
    match cause:
        case Cause.CONTROL_DIVERGED:
            return f"the control diverged on {_name_diverged(comparison.control, comparison)}"
        case Cause.ARM_DIVERGED:
            return f"it diverged on {_name_diverged(comparison.treated, comparison)}"
        case Cause.NOT_DELIVERED:
            return str(comparison.not_delivered)
        case Cause.NO_TEST:
            return f"this is no test of a fix, since {comparison.no_test}"
        case Cause.TOO_FEW_BRANCHES | Cause.TOO_MANY_COPIES if comparison.seeds:
            fewest = seeds_to_reach(comparison.level)
            return f"it has run on too few seeds to pass; use {fewest} or more"
        case Cause.TOO_FEW_BRANCHES:
            return f"fewer than {FEWEST_BRANCHES} branches a side; {remedies.more_branches}"
        case Cause.TOO_MANY_COPIES:
            return (
                f"copies of one run count once, which leaves {len(treated)} treated and "
                f"{len(control)} control, and a side needs {FEWEST_BRANCHES}; {remedies.other_rows}"
            )
        case Cause.UNEVEN_RUNS:
            doubts = _name_doubts([*control, *treated])
            return f"the runs are too short or too uneven to say ({doubts}); {remedies.evener_runs}"
        case Cause.SHORT_RUNS:
            return (
                f"the runs were too short: {count_stuck(treated)} of {len(treated)} treated "
                f"branches and {count_stuck(control)} of {len(control)} controls never took off; "
                f"{remedies.longer_runs}"
            )
        case Cause.HIDDEN_HARM:
            stuck = [b for b, beside in counted.pairs if b.takeoff is None and beside.takeoff]
            return (
                f"sooner than the control ({medians}), but it never took off on "
                f"{', '.join(_name(branch, counted) for branch in stuck)}, where the control did, "
                f"and harm there the size of its best gain would undo that; {remedies.longer_runs}"
            )
        case Cause.LATER:
            return f"later than the control on every {_unit(comparison)} ({medians})"
        case Cause.NOT_SOONER:
            return f"not clearly sooner than the control ({medians})"
    held = _explain_retention(cause, counted.at_best(), remedies, retention)
    return f"sooner than the control ({medians}){held}"


def _explain_retention(
    cause: Cause, comparison: Comparison, remedies: Remedies, retention: int | None
) -> str:
    match cause:
        case Cause.NO_RETENTION_CHECK:
            return f", but with no retention check; {remedies.retention}"
        case Cause.STILL_IN_RETENTION:
            return (
                ", but with no retention check; the weights stood still in it, as at a rate of 0, "
                "so lengthen the schedule"
            )
        case Cause.RETAINED:
            return f", and {_how_it_held(comparison, retention)}"
        case Cause.MOSTLY_RETAINED:
            return f"; {_name_misses(comparison)}, and one in {BRANCHES_PER_MISS} may"
        case Cause.FLOOR_OUT_OF_REACH if not comparison.metric.is_accuracy:
            return (
                f", but {_name_misses(comparison)}, as most controls did; if they have levelled "
                f"off, the goal of {comparison.metric.goal:g} is out of reach, so state one that "
                f"they reach, and otherwise {remedies.longer_retention}"
            )
        case Cause.FLOOR_OUT_OF_REACH:
            return (
                f", but {_name_misses(comparison)}, as most controls did; the floor is out of "
                f"reach, so {remedies.longer_retention} or {remedies.other_floor}"
            )
    lost = "the skill did not stay: " if comparison.lost_the_skill else ""
    return f", but {lost}{_name_misses(comparison)}"


def _how_it_held(comparison: Comparison, retention: int | None) -> str:
    treated = comparison.treated
    length = f" for {retention:,} update{'s' * (retention > 1)}" if retention else ""
    fallen = [b for b in treated if b.takeoff is not None and b.fell_at is not None]
    if fallen:
        falls = ", ".join(f"{_name(b, comparison)} at {b.fell_at:,}" for b in fallen)
        better, fell = (
            ("more", "fell under") if comparison.metric.sign > 0 else ("less", "rose over")
        )
        return (
            f"it ended at {_floor(comparison)} or {better} with the levers off{length}, though "
            f"{len(fallen)} of {len(treated)} {fell} the threshold on the way ({falls})"
        )
    stuck = count_stuck(treated)
    which = f" in the {len(treated) - stuck} of {len(treated)} that took off" if stuck else ""
    return f"the skill stayed with the levers off{length}{which}"


def _name_misses(comparison: Comparison) -> str:
    def describe(branch: BranchResult) -> str:
        if branch.takeoff is None:
            return f"{_name(branch, comparison)} never took off"
        metric, final = comparison.metric, branch.final
        if metric.is_accuracy:  # rounded down, so that a near miss is not shown as the floor
            final = math.floor(round((final or 0) * 1000, 6)) / 1000
        side = "under" if metric.sign > 0 else "over"
        back = f", back {side} the threshold" if comparison.ended_stuck(branch) else ""
        return f"{_name(branch, comparison)} ended at {metric.show(final)}{back}"

    misses = comparison.misses
    return (
        f"{len(misses)} of {len(comparison.treated)} treated branches missed the retention floor "
        f"of {_floor(comparison)} ({', '.join(map(describe, misses))})"
    )


def _floor(comparison: Comparison) -> str:
    metric, floor = comparison.metric, comparison.floor or 0
    if metric.is_accuracy:
        return f"{floor:g}"
    return f"{floor:.0%} of the way" if comparison.seeds else metric.show(metric.level(floor))


def _name_doubts(branches: Side) -> str:
    doubts = [f"{b.arm}, order {b.order}, {b.doubt}" for b in branches if b.doubt]
    return "; ".join(doubts[:3]) + ("; and more" if len(doubts) > 3 else "")


def _unit(comparison: Comparison) -> str:
    return "seed" if comparison.seeds else "order"


def _name(branch: BranchResult, comparison: Comparison) -> str:
    return f"seed {branch.seed}" if comparison.seeds else f"order {branch.order}"


def _name_diverged(side: Side, comparison: Comparison) -> str:
    numbers = [b.seed if comparison.seeds else b.order for b in side if b.status == Status.DIVERGED]
    return f"{_unit(comparison)} {', '.join(map(str, numbers))}"


def _median(side: Side) -> str:
    least, most = median_wait(side)
    if least == most:
        return f"{least:,.0f}"
    return f"{least:,.0f} or later" if least else "not seen"


def failed_check(checks: Sequence[CheckResult]) -> str | None:
    """Describes the first line of a manipulation check that was not delivered, if any."""
    for check in checks:
        if check.delivered is False:
            found = "missing" if check.treated is None else f"{check.treated:.3g}"
            where = f"order {check.order}" if check.seed is None else f"seed {check.seed}"
            return (
                f"the lever {check.lever} did not act as asked: on {where}, "
                f"{check.measure} was {found} and should be {check.wanted}"
            )
    return None


def small_gain_notes(gain: Gain, limits: Mapping[str, float], *, is_sooner: bool) -> list[str]:
    """Returns a note for each named limit that the gain is, or may be, within."""
    low, high = gain.updates
    notes = []
    for name, limit in limits.items():
        if low is not None and high is not None and -limit <= low <= high <= limit:
            notes.append(f"The gain is within {name}, {limit:,.0f} updates.")
        elif is_sooner and (low is None or low <= limit):
            notes.append(f"The gain may be within {name}, {limit:,.0f} updates.")
    return notes


def unstuck_notes(seeds: Collection[int | None]) -> list[str]:
    """Returns the note on the seeds whose controls show that they were not stuck, if any."""
    note = (
        f"By its control, seed {', '.join(map(str, seeds))} may not have been stuck. It counts, "
        "since seeds are not chosen by how their branches did."
    )
    return [note] if seeds else []


def grid_notes(gap: float) -> list[str]:
    """Returns the note on the evaluation interval that a table of takeoffs suggests."""
    note = f"The interval supposes an evaluation every {gap:,.0f} updates, as the takeoffs suggest."
    return [note] if gap > 1 else []


def family_notes(setup: Setup) -> list[str]:
    """Returns the note on testing several arms at once or looking several times, if it did."""
    arms = len(setup.arms)
    if setup.starts:
        causes = [f"all {arms} arms, by Holm's method"] if arms > 1 else []
        if setup.looks:
            causes.append(f"looks at {', '.join(map(str, setup.looks))} seeds")
        allowed = ", and for ".join(causes)
        note = f"p_family decides the outcome. It and the interval allow for {allowed}."
        return [note] if causes else []
    if arms == 1:
        return []
    return [
        f"Each p is for one arm, and p_family allows for all {arms}. "
        "Trust a pass once it is confirmed on fresh orders."
    ]


def on_fresh_orders(command: str, orders: int, first_order: int) -> str:
    """Extends a shell command, or the words for a Python call, to run on other data orders."""
    if command.startswith("python "):
        return f"{command} --orders={orders} --first_order={first_order}"
    return f"{command}, with orders={orders} and first_order={first_order}"
