"""The outcome of one arm against the control."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from plateau_jax.analysis.endings import (
    Bounds,
    BranchResult,
    Finals,
    Gain,
    Side,
    as_counted,
    compare_finals,
    measure_gain,
    median_wait,
)
from plateau_jax.analysis.permutation import p_range, sooner_p_value
from plateau_jax.analysis.rules import TREATMENT

ALPHA = 0.05
FEWEST_BRANCHES = 3  # with fewer on both sides, p cannot reach ALPHA
_BRANCHES_PER_MISS = 5

Outcome = Literal["pass", "fail", "inconclusive", "not_delivered", "void"]


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a test says about one arm.

    Attributes:
        separated: Whether every treated takeoff was seen to come strictly before every control's.
        retained: Whether few enough branches missed retention; None with nothing to check.
        p_value: The exact one-sided permutation p of the takeoffs' rank sum.
        p_family: `p_value` times the number of arms, at most 1. It does not change the outcome.
        p_is_bound: Some takeoffs were not waited for, and p is the largest still possible.
        notes: Reasons to read the gain with care.
        confirm: For a pass, the command that tests the arm again on fresh data orders.
        no_test: Why the branches make no test of a fix, as with a start off the plateau.
    """

    arm: str
    outcome: Outcome
    separated: bool
    retained: bool | None
    p_value: float
    p_family: float
    reason: str
    p_is_bound: bool
    gain: Gain
    finals: Finals | None
    notes: tuple[str, ...] = ()
    confirm: str | None = None
    no_test: str | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Verdict":
        gain = Gain(**{name: Bounds(*ends) for name, ends in stored["gain"].items()})
        finals = stored["finals"] and Finals(
            Bounds(*stored["finals"]["treated"]),
            Bounds(*stored["finals"]["control"]),
            stored["finals"]["separated"],
        )
        return cls(**{**stored, "gain": gain, "finals": finals, "notes": tuple(stored["notes"])})


def family_p(p: float, arms: int) -> float:
    """Bonferroni's correction, which holds however the arms depend on their shared controls."""
    return min(1.0, arms * p)


def family_note(arms: int) -> list[str]:
    note = f"Each p is for one arm, and p_family allows for all {arms}. "
    return [note + "Trust a pass once it is confirmed on fresh orders."] if arms > 1 else []


def confirming(verdict: Verdict, command: str, orders: int, first_fresh: int) -> Verdict:
    """A pass gets the command that tests its arm alone, on as many fresh orders."""
    if verdict.outcome != "pass":
        return verdict
    flags, words = " --orders={} --first_order={}", ", with orders={} and first_order={}"
    fresh = (flags if command.startswith("python ") else words).format(orders, first_fresh)
    return dataclasses.replace(verdict, confirm=command + fresh)


class Fixes(NamedTuple):
    """What an inconclusive verdict tells the user to do."""

    more_branches: str = "raise --orders"
    longer_runs: str = "raise --cap"
    evener_runs: str = "keep the learning rate above 0 for longer"
    retention: str = "set --retention above 0"
    longer_retention: str = "lengthen --retention"
    other_rows: str = "let orders differ in their rows, with a batch_size under the data set's"


@dataclasses.dataclass(frozen=True)
class Judge:
    """The rules of one test.

    Branches that are cut short must all have been evaluated last at one update. A takeoff that is
    unknown by then comes after every known one.

    Attributes:
        floor: The accuracy that treated branches must end at; None with no retention check.
        arms: How many treated arms share the controls.
        no_test: Why the branches make no test, if they make none.
        retention: How many updates the retention check took, if that is known.
    """

    threshold: float
    floor: float | None
    arms: int = 1
    fixes: Fixes = dataclasses.field(default_factory=Fixes)
    no_test: str | None = None
    retention: int | None = None

    def verdict(self, treated: Side, control: Side, undelivered: str | None = None) -> Verdict:
        """Judges an arm whose outcome is decided. `undelivered` says how its check failed."""
        decided = self.decide(treated, control, undelivered)
        if decided is None:
            raise ValueError(f"The outcome of {treated[0].arm} is not decided yet.")
        treated, control = as_counted(treated, control)
        p = _p_range(treated, control)[1]
        is_checked = not any(branch.stopped_in for branch in treated)
        return Verdict(
            arm=treated[0].arm,
            outcome=decided[0],
            separated=max(_times(treated)) < min(_soonest(control)),
            retained=self._is_retained(treated, control) if is_checked else None,
            p_value=p,
            p_family=family_p(p, self.arms),
            reason=decided[1],
            p_is_bound=_is_any_open(treated, control),
            gain=measure_gain(treated, control),
            finals=compare_finals(treated, control),
            no_test=self.no_test,
        )

    def decide(
        self, treated: Side, control: Side, undelivered: str | None = None
    ) -> tuple[Outcome, str] | None:
        """The outcome and its reason, if they hold however the unfinished branches end."""
        if obstacle := self._obstacle(treated, control, undelivered):
            return obstacle
        treated, control = as_counted(treated, control)
        least, most = _p_range(treated, control)
        if least > ALPHA:
            return _not_sooner(treated, control, self.fixes)
        if most > ALPHA:
            return None
        # Each rule of retention moves one way with each ending, so the extremes stand for all.
        # The one most favourable to the arm comes first, and its reason holds for every other.
        outcomes = [
            self._sooner(ours, _ended(control, takes_off, final), _medians(treated, control))
            for ours in (_ended(treated, True, 1.0), _ended(treated, True, 0.0))
            for takes_off, final in itertools.product((False, True), (1.0, 0.0))
        ]
        if len({outcome for outcome, _ in outcomes}) > 1:
            return None
        is_unchecked = outcomes[0][0] == "pass" and any(branch.stopped_in for branch in treated)
        return None if is_unchecked else outcomes[0]

    def _obstacle(
        self, treated: Side, control: Side, undelivered: str | None
    ) -> tuple[Outcome, str] | None:
        """What stands in the way of comparing takeoffs at all."""
        if orders := _diverged_orders(control):
            return "void", f"the control diverged on order {orders}"
        if orders := _diverged_orders(treated):
            return "fail", f"it diverged on order {orders}"
        if undelivered:
            return "not_delivered", undelivered
        if self.no_test:
            return "inconclusive", f"this is no test of a fix, since {self.no_test}"
        if min(len(treated), len(control)) < FEWEST_BRANCHES:
            few = f"fewer than {FEWEST_BRANCHES} branches a side; {self.fixes.more_branches}"
            return "inconclusive", few
        ours, theirs = map(len, as_counted(treated, control))
        if min(ours, theirs) < FEWEST_BRANCHES:
            return "inconclusive", (
                f"copies of one run count once, which leaves {ours} treated and {theirs} control, "
                f"and a side needs {FEWEST_BRANCHES}; {self.fixes.other_rows}"
            )
        return None

    def _misses(self, treated: Side, control: Side) -> Side:
        """The branches that count against retention."""
        low = [branch for branch in treated if branch.takeoff is not None and self._is_low(branch)]
        stuck = [branch for branch in treated if branch.takeoff is None]
        excused = _soonest(control).count(math.inf) * len(treated) // len(control)
        return low + stuck[excused:]

    def _is_low(self, branch: BranchResult) -> bool:
        """However low the floor, a branch that is back under the threshold has lost the skill."""
        return (branch.final or 0) < (self.floor or 0) or self._fell_back(branch)

    def _fell_back(self, branch: BranchResult) -> bool:
        return (branch.final or 0) <= self.threshold

    def _is_retained(self, treated: Side, control: Side) -> bool | None:
        if self.floor is None:
            return None
        if len(self._misses(treated, control)) > len(treated) // _BRANCHES_PER_MISS:
            return False
        return None if _count_stuck(treated) == len(treated) or _stood_still(treated) else True

    def _sooner(self, treated: Side, control: Side, medians: str) -> tuple[Outcome, str]:
        sooner = f"sooner than the control ({medians})"
        retained, misses = self._is_retained(treated, control), self._misses(treated, control)
        if retained is None:
            fix = self.fixes.retention
            if self.floor is not None and _stood_still(treated):
                fix = "the weights stood still in it, as at a rate of 0, so lengthen the schedule"
            return "inconclusive", f"{sooner}, but with no retention check; {fix}"
        if not misses:
            return "pass", f"{sooner}, and {self._how_it_held(treated)}"
        missed = (
            f"{len(misses)} of {len(treated)} treated branches missed the retention floor of "
            f"{self.floor:g} ({', '.join(map(self._end_of, misses))})"
        )
        if retained:
            return "pass", f"{sooner}; {missed}, and one in {_BRANCHES_PER_MISS} may"
        fell_back = any(b.takeoff is not None and self._fell_back(b) for b in treated)
        if 2 * sum(map(self._is_low, control)) > len(control) and not fell_back:
            return "inconclusive", (
                f"{sooner}, but {missed}, as most controls did; the floor is out of reach, so "
                f"{self.fixes.longer_retention} or choose another --retention_floor"
            )
        lost = "the skill did not stay: " if fell_back else ""
        return "fail", f"{sooner}, but {lost}{missed}"

    def _how_it_held(self, treated: Side) -> str:
        length = (
            f" for {self.retention:,} update{'s' * (self.retention > 1)}" if self.retention else ""
        )
        if fallen := [b for b in treated if b.takeoff is not None and b.fell_at is not None]:
            falls = ", ".join(f"order {branch.order} at {branch.fell_at:,}" for branch in fallen)
            return (
                f"it ended at {self.floor:g} or more with the levers off{length}, though "
                f"{len(fallen)} of {len(treated)} fell under the threshold on the way ({falls})"
            )
        stuck = _count_stuck(treated)
        which = f" in the {len(treated) - stuck} of {len(treated)} that took off" if stuck else ""
        return f"the skill stayed with the levers off{length}{which}"

    def _end_of(self, branch: BranchResult) -> str:
        if branch.takeoff is None:
            return f"order {branch.order} never took off"
        # Rounded down, so that a near miss is not shown as the floor itself.
        final = math.floor(round((branch.final or 0) * 1000, 6)) / 1000
        under = ", back under the threshold" if self._fell_back(branch) else ""
        return f"order {branch.order} ended at {final:.3f}{under}"


def _stood_still(treated: Side) -> bool:
    return any(branch.still_in_retention for branch in treated if branch.takeoff is not None)


def _ended(side: Side, takes_off: bool, final: float) -> Side:
    """The side as it would be if its unfinished branches ended like this."""

    def end(branch: BranchResult) -> BranchResult:
        is_new = takes_off and branch.stopped_in == TREATMENT
        takeoff = branch.waited if is_new else branch.takeoff
        return dataclasses.replace(branch, takeoff=takeoff, final=final)

    return [end(branch) if branch.stopped_in else branch for branch in side]


def _is_any_open(treated: Side, control: Side) -> bool:
    return any(branch.stopped_in == TREATMENT for branch in (*treated, *control))


def _p_range(treated: Side, control: Side) -> tuple[float, float]:
    if _is_any_open(treated, control):
        return p_range(_times(treated), _soonest(control))
    p = sooner_p_value(_times(treated), _soonest(control))
    return p, p


def _not_sooner(treated: Side, control: Side, fixes: Fixes) -> tuple[Outcome, str]:
    times = _soonest(treated) + _times(control)
    # At best, the censored treated branches take off next and the censored controls after them.
    last = max((time for time in times if time < math.inf), default=0)
    best = [time if time < math.inf else last + 1 + i for i, time in enumerate(times)]
    if sooner_p_value(best[: len(treated)], best[len(treated) :]) <= ALPHA:
        if doubts := [b for b in (*control, *treated) if b.doubt]:
            named = "; ".join(f"{b.arm}, order {b.order}, {b.doubt}" for b in doubts[:3])
            return "inconclusive", (
                f"the runs are too short or too uneven to say ({named}"
                f"{'; and more' if doubts[3:] else ''}); {fixes.evener_runs}"
            )
        return "inconclusive", (
            f"the runs were too short: {_count_stuck(treated)} of {len(treated)} treated branches "
            f"and {_count_stuck(control)} of {len(control)} controls never took off; "
            f"{fixes.longer_runs}"
        )
    by_order = {branch.order: branch.time for branch in control}
    if all(branch.soonest > by_order.get(branch.order, math.inf) for branch in treated):
        return "fail", f"later than the control on every order ({_medians(treated, control)})"
    return "fail", f"not clearly sooner than the control ({_medians(treated, control)})"


def _soonest(branches: Side) -> list[float]:
    return [branch.soonest for branch in branches]


def _times(branches: Side) -> list[float]:
    return [branch.time for branch in branches]


def _count_stuck(branches: Side) -> int:
    return sum(branch.takeoff is None for branch in branches)


def _diverged_orders(branches: Side) -> str:
    return ", ".join(str(branch.order) for branch in branches if branch.status == "diverged")


def _medians(treated: Side, control: Side) -> str:
    ours, theirs = (
        f"{least:,.0f}" if least == most else f"{least:,.0f} or later" if least else "not seen"
        for least, most in map(median_wait, (treated, control))
    )
    return f"median takeoff {ours} against {theirs}"
