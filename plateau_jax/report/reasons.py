"""Adds to a test's result the sentences that it stores. Nothing is decided here."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from plateau_jax.errors import spell_argument
from plateau_jax.report.calls import changed
from plateau_jax.verdict.curves import UPDATES
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import (
    BranchResult,
    Cause,
    CheckResult,
    Method,
    Origin,
    Outcome,
    Reading,
    Result,
    Setup,
    Side,
    Skill,
    Status,
    Verdict,
)
from plateau_jax.verdict.rules import (
    BRANCHES_PER_MISS,
    FEWEST_BRANCHES,
    FEWEST_PAIRS,
    fewest_orders,
    fewest_pairs,
)
from plateau_jax.verdict.waits import median_wait

UNPROVEN = (
    "Logs cannot prove that the branches shared one stuck checkpoint, or that the fix was on. "
    "Nothing in these contradicts it."
)
UNLIKE_CONTROLS = (
    "The controls of one order ended differently in different jobs, whose programs round "
    "differently. Each arm is judged against those of its own job."
)
UNPAIRED = "Some branches have no control of their own data order, so the test is not paired."
DOUBTS = "Where a log leaves a takeoff in doubt, p counts that against the treatment."
_DOSE_EXAMPLE = 'branch.report(..., dose={"lr": optimizer.param_groups[0]["lr"]})'


def _remedy(kind: str, origin: Origin) -> str:
    """Returns what an inconclusive verdict tells the user to do, in the caller's own terms."""
    flag = spell_argument
    remedies = {
        "more_runs": f"raise {flag('orders')}",
        "longer_runs": f"raise {flag('cap')}",
        "retention": f"set {flag('retention')} to {{length}} or more",
        "other_rows": "let orders differ in their rows, with a batch_size under the data set's",
    }
    if origin == Origin.LOOP:
        remedies["other_rows"] = "draw the data with branch.data_seed, and report an unrounded loss"
    if origin in (Origin.LOGS, Origin.TABLE):
        remedies = {
            "more_runs": "log more runs of each arm",
            "longer_runs": "train them for longer",
            "retention": "log {hold} or more evaluations with the fix off, and mark them with "
            f"{flag('retention_from')} or a column `phase`",
            "other_rows": "seed each branch's data by its order, and log an unrounded loss",
        }
    if origin == Origin.TABLE:
        remedies["retention"] = f"add a column `final`, and pass {flag('retention_floor')}"
    return remedies[kind]


def with_reasons(result: Result) -> Result:
    """Returns the result with each verdict's reason, notes and next commands, and its own notes."""
    verdicts = [_Arm(result, verdict).explained() for verdict in result.verdicts]
    notes = list(result.notes)
    is_from_logs = result.origin in (Origin.LOGS, Origin.TABLE)
    if is_from_logs and any(verdict.outcome == Outcome.PASS for verdict in verdicts):
        notes.append(UNPROVEN)
    if len({(b.arm, b.seed, b.order) for b in result.branches}) < len(result.branches):
        notes.append(UNLIKE_CONTROLS)
    if is_from_logs and any(branch.doubt for branch in result.branches):
        notes.append(DOUBTS)
    notes += family_notes(result)
    return dataclasses.replace(result, verdicts=verdicts, notes=list(dict.fromkeys(notes)))


def family_notes(setup: Setup) -> list[str]:
    """Returns the note on testing several arms at once or looking several times, if it did."""
    causes = [f"all {len(setup.arms)} arms, by Holm's method"] if len(setup.arms) > 1 else []
    if setup.looks:
        draws = "seeds" if setup.starts else "data orders"
        causes.append(f"looks at {', '.join(map(str, setup.looks))} {draws}")
    if setup.branch_points:
        causes.append(f"{setup.branch_points} branch points")
    note = (
        "A pass needs a corrected p of 0.05 or less. It is corrected for "
        f"{', and for '.join(causes)}."
    )
    return [note] if causes else []


def failed_check(checks: Sequence[CheckResult]) -> str | None:
    """Describes the first line of a manipulation check that failed, if one did."""
    for check in checks:
        if check.delivered is False:
            found = "missing" if check.treated is None else f"{check.treated:.3g}"
            where = f"order {check.order}" if check.seed is None else f"seed {check.seed}"
            return (
                f"the lever {check.lever} did not act as asked: on {where}, "
                f"{check.measure} was {found} and should be {check.wanted}"
            )
    return None


class _Arm:
    """One verdict, with the branches that it counted."""

    def __init__(self, result: Result, verdict: Verdict) -> None:
        assert result.rules and result.origin
        self.result, self.verdict, self.rules = result, verdict, result.rules
        self.metric: Metric = result.rules.metric
        self.remedy = functools.partial(_remedy, origin=result.origin)
        self.draw = "seed" if result.starts else "order"
        self.treated = self._runs_of(verdict.arm)
        self.control = self._runs_of(result.control)
        if result.starts or self.treated[0].run:
            own = {(branch.seed, branch.order) for branch in self.treated}
            beside = {(b.seed, b.order): b for b in reversed(self.control)}
            self.control = [branch for place, branch in beside.items() if place in own][::-1]

    def explained(self) -> Verdict:
        result, verdict = self.result, self.verdict
        info = result.arms[verdict.arm]
        is_local_pass = verdict.outcome == Outcome.PASS and not result.starts
        confirm = None
        if (
            info.command
            and not result.looks
            and (is_local_pass or verdict.cause == Cause.UNCONFIRMED)
        ):
            is_alone = len(result.arms) == 1 and not result.branch_points
            orders = len(self.treated) if is_alone else fewest_orders(arms=1)
            first = 1 + max(branch.order for branch in result.branches)
            confirm = f"{info.command} --orders={orders} --first_order={first}"
            if info.call:  # which earlier releases did not store
                confirm = str(changed(info.call, orders=orders, first_order=first))
        suggests_seeds = is_local_pass or verdict.cause == Cause.NOT_SOONER
        return dataclasses.replace(
            verdict,
            reason=self._reason(),
            notes=tuple(dict.fromkeys([*info.notes, *self._notes()])),
            confirm=confirm,
            next_test=info.across_command if suggests_seeds else None,
        )

    def _reason(self) -> str:
        verdict, treated, control, fix = self.verdict, self.treated, self.control, self.remedy
        in_updates = "" if verdict.unit == UPDATES else " updates"
        medians = f"median takeoff {_median(treated)} against {_median(control)}{in_updates}"
        counted_in = "" if verdict.unit == UPDATES else f" in {verdict.unit}"
        sooner = f"it took off sooner than the control{counted_in} ({medians})"
        match verdict.cause:
            case Cause.CONTROL_DIVERGED:
                return f"the control diverged on {self._diverged(self.result.control)}"
            case Cause.ARM_DIVERGED:
                return f"it diverged on {self._diverged(verdict.arm)}"
            case Cause.NOT_DELIVERED:
                checks = [check for check in self.result.checks if check.arm == verdict.arm]
                stated = failed_check(checks) or self.result.arms[verdict.arm].not_delivered
                return (
                    stated or "its curves or its doses equal the controls', so the fix was not on"
                )
            case Cause.NO_TEST:
                return f"this is no test of a fix, since {verdict.no_test}"
            case Cause.TOO_FEW_BRANCHES | Cause.TOO_MANY_COPIES if self.result.starts:
                return f"it has run on too few distinct seeds; use {fewest_pairs()} or more"
            case Cause.TOO_FEW_BRANCHES:
                return f"fewer than {FEWEST_BRANCHES} branches a side; {fix('more_runs')}"
            case Cause.TOO_MANY_COPIES:
                return (
                    f"runs with equal values count once, which leaves {len(treated)} treated and "
                    f"{len(control)} control, and a side needs {FEWEST_BRANCHES}; "
                    f"{fix('other_rows')}"
                )
            case Cause.STILL_IN_WAIT | Cause.STILL_IN_RETENTION:
                is_wait = verdict.cause == Cause.STILL_IN_WAIT
                when = "while a control still waited" if is_wait else "in the retention check"
                return (
                    f"training stood still {when}: the weights did not move, or the learning rate "
                    "was under 1% of its first value; lengthen the schedule"
                )
            case Cause.FIX_STAYED_ON:
                return (
                    "the fix was not off in the retention check, where its dose or learning rate "
                    "differs from the control's; undo the fix there"
                )
            case Cause.NEEDS_DOSE:
                return (
                    "nothing shows that the fix went on and off again; report what the loop used, "
                    f"as in {_DOSE_EXAMPLE}, and pass another `out`"
                )
            case Cause.NOT_RETAINED:
                return f"the skill did not stay with the fix off: {self._misses()}"
            case Cause.CONFLICT:
                is_sooner = verdict.reading == Reading.HELPS
                first, then = ("sooner", "later") if is_sooner else ("no sooner", "sooner")
                assert verdict.finish
                goal = self.metric.show(verdict.finish.level)
                ends = [f"{end:,.0f}" if end else "never" for end in verdict.finish[1:]]
                return (
                    f"it takes off {first} than the control ({medians}), but reaches {goal} {then} "
                    f"(median {ends[0]} against {ends[1]}); judge "
                    "it again with the threshold that matters to you"
                )
            case Cause.LATER:
                return f"later than the control{counted_in} ({medians})"
            case Cause.NO_GAIN:
                return f"no worthwhile gain{counted_in} ({medians})"
            case Cause.RETAINED:
                return f"{sooner}, and the skill stayed with the fix off{self._where_kept()}"
            case Cause.MOSTLY_RETAINED:
                return (
                    f"{sooner}; {self._misses()}, which is within the one in {BRANCHES_PER_MISS} "
                    "allowed"
                )
            case Cause.NEEDS_GOAL:
                return (
                    f"its {self.metric.name} moved and no control's did, but with no goal that "
                    f"need not mean that it learned the task; pass {spell_argument('goal')}"
                )
            case Cause.NO_RETENTION_CHECK:
                hold = self.rules.hold
                length = (
                    f"{hold * self.rules.every:,}" if self.rules.every else f"{hold} evaluations"
                )
                remedy = fix("retention").format(hold=hold, length=length)
                return (
                    f"{sooner}, but nothing shows that the skill stays with the fix off; {remedy}"
                )
            case Cause.FLOOR_OUT_OF_REACH:
                return (
                    f"{sooner}, but {self._misses()}; {fix('longer_runs')}, or choose another "
                    f"{spell_argument('retention_floor')}"
                )
            case Cause.HIDDEN_HARM:
                stuck = ", ".join(self._name(b) for b in treated if b.takeoff is None)
                return (
                    f"it never took off on {stuck}, and a delay there as large as its best gain "
                    f"would cancel its gains; {fix('longer_runs')}"
                )
            case Cause.UNCONFIRMED:
                return (
                    f"{sooner}, but one of "
                    f"{len(self.result.arms) * (self.result.branch_points or 1)} arms may be so by "
                    "chance; "
                    "confirm it alone, on fresh data orders"
                )
            case Cause.UNEVEN_RUNS:
                doubts = [
                    f"{b.arm}, order {b.order}, {b.doubt}" for b in (*control, *treated) if b.doubt
                ]
                named = "; ".join(doubts[:3]) + "; and more" * (len(doubts) > 3)
                return (
                    f"the runs are too short or too uneven to say ({named}); {fix('longer_runs')}"
                )
            case Cause.SHORT_RUNS:
                ours, theirs = (sum(b.takeoff is None for b in side) for side in (treated, control))
                return (
                    f"the runs were too short: {ours} of {len(treated)} treated branches and "
                    f"{theirs} of {len(control)} controls never took off; {fix('longer_runs')}"
                )
        more = "test it on more seeds" if self.result.starts else fix("more_runs")
        if self.result.looks:
            more = "test it across seeds" if not self.result.starts else more
        return f"the test cannot tell whether it is faster{counted_in} ({medians}); {more}"

    def _where_kept(self) -> str:
        length = self.rules.retention
        kept = sum(branch.takeoff is not None for branch in self.treated)
        some = f" in the {kept} of {len(self.treated)} that took off" * (kept < len(self.treated))
        return (f" for {length:,} updates" if length else "") + some

    def _misses(self) -> str:
        def describe(branch: BranchResult) -> str:
            final = branch.final or 0
            if (
                self.metric.is_accuracy
            ):  # rounded down, so that a near miss is not shown as the floor
                final = math.floor(round(final * 1000, 6)) / 1000
            fell = "" if branch.fell_at is None else f"fell back at {branch.fell_at:,} and "
            is_at_floor = self.metric.sign * (final - (self.verdict.floor or 0)) >= 0
            falling = ", still falling" * (is_at_floor and branch.skill == Skill.UNFINISHED)
            return f"{self._name(branch)} {fell}ended at {self.metric.show(final)}{falling}"

        misses = [b for b in self.treated if b.skill in (Skill.LOST, Skill.UNFINISHED)]
        return (
            f"{len(misses)} of {len(self.treated)} treated branches did not end at "
            f"{self.metric.show(self.verdict.floor)} ({'; '.join(map(describe, misses))})"
        )

    def _notes(self) -> list[str]:
        """Returns what a reader would not guess about the comparison."""
        verdict, rules = self.verdict, self.rules
        notes = []
        if verdict.floor is not None and self.metric.sign * verdict.floor < rules.floor:
            notes.append(
                f"The controls levelled off, so the floor is {self.metric.show(verdict.floor)}."
            )
        orders = {b.order for b in self.treated} & {b.order for b in self.control}
        if verdict.test == Method.RANK_SUM and len(orders) >= FEWEST_PAIRS:
            notes += [UNPAIRED] * self.result.has_orders
        grid = math.gcd(*(branch.takeoff or 0 for branch in (*self.treated, *self.control)))
        if self.result.origin == Origin.TABLE and grid > 1:
            notes.append(f"The interval supposes an evaluation every {grid:,} updates.")

        # Takeoff moves this much with no fix at all.
        limits = {"one evaluation interval": rules.every} if rules.every else {}
        controls = {(branch.seed, branch.order): branch for branch in self.control}
        for label, info in self.result.arms.items():
            reruns = [b for b in self._runs_of(label) if (b.seed, b.order) in controls]
            if info.is_rerun and len(reruns) == len(controls):
                shifts = [_known_shift(b, controls[b.seed, b.order]) for b in reruns]
                limits[f"the spread of {label}"] = max(shifts)
        low, high = verdict.gain.updates
        for name, limit in ({} if self.result.arms[verdict.arm].is_rerun else limits).items():
            if low is not None and high is not None and -limit <= low <= high <= limit:
                notes.append(f"The gain is within {name}, {limit:,} updates.")
            elif verdict.reading == Reading.HELPS and (low is None or low <= limit):
                notes.append(f"The gain may be within {name}, {limit:,} updates.")
        return notes

    def _runs_of(self, arm: str) -> Side:
        return [b for b in self.result.branches if b.arm == arm and b.copy_of is None]

    def _name(self, branch: BranchResult) -> str:
        return f"{self.draw} {getattr(branch, self.draw)}"

    def _diverged(self, arm: str) -> str:
        branches = [b for b in self.result.branches if b.arm == arm and b.status == Status.DIVERGED]
        return f"{self.draw} {', '.join(str(getattr(branch, self.draw)) for branch in branches)}"


def _known_shift(one: BranchResult, other: BranchResult) -> int:
    """Returns how far apart two takeoffs are known to be."""
    earlier, later = sorted([one, other], key=lambda branch: branch.waited)
    return 0 if earlier.takeoff is None else later.waited - earlier.waited


def _median(side: Side) -> str:
    least, most = median_wait(side)
    if least == most:
        return f"{least:,.0f}"
    return f"{least:,.0f} or later" if least else "not seen"
