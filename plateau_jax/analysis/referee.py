"""A whole test, from its curves alone: which branches go on, and what each arm's verdict is."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from plateau_jax.analysis.curves import (
    CONTROL,
    TRAIN_LOSS,
    Curve,
    status_of,
    still_in_retention,
    updates_stood_still,
)
from plateau_jax.analysis.endings import (
    BranchResult,
    Gain,
    Side,
    as_counted,
    caution,
    compare_finals,
    measure_gain,
    rerun_spread,
)
from plateau_jax.analysis.plateau import ON
from plateau_jax.analysis.rules import RETENTION, Leg, Phases
from plateau_jax.analysis.start import UNKNOWN, off_plateau, unstuck_controls
from plateau_jax.analysis.verdict import ALPHA, Judge, Verdict

Curves = Sequence[Curve]


@dataclasses.dataclass(frozen=True)
class Referee:
    """The state of a test. It is a pure function of the curves, so a resumed test agrees.

    Attributes:
        curves: By arm and then by data order, the control first.
        undelivered: How an arm's check failed, if it did, from its label and `while_treated`.
        reruns: The arms that only stand in for a rerun.
        start: The state of the checkpoint.
        has_one_order: Whether nothing in training depends on the data order.
        accumulates: How many updates make one step of the optimizer.
    """

    phases: Phases
    curves: Mapping[str, Curves]
    undelivered: Callable[[str, Curves, Curves], str | None]
    reruns: Sequence[str] = ()
    start: str = ON
    has_one_order: bool = False
    accumulates: int = 1

    @functools.cached_property
    def _judge(self) -> Judge:
        floor = self.phases.test.retention_floor if self.phases.test.retention else None
        return Judge(
            self.phases.threshold,
            floor,
            len(self._arms),
            no_test=off_plateau(self.start),
            retention=self.phases.test.retention,
        )

    @property
    def _arms(self) -> list[str]:
        return [arm for arm in self.curves if arm != CONTROL]

    def next_legs(self) -> list[Leg | None]:
        """For each branch, in the order of `curves`. None means that it has ended."""
        going = list(self.curves)
        if self.phases.test.stop == "decided" and all(self.curves[CONTROL]):
            undecided = [arm for arm in self._arms if not self._is_decided(arm)]
            # With no curve before them, only whole controls show whether the start was stuck.
            going = [CONTROL, *undecided] if undecided or self.start == UNKNOWN else []
        return [
            self.phases.next_leg(curve) if arm in going else None
            for arm, curves in self.curves.items()
            for curve in curves
        ]

    def endings(self, arm: str) -> Side:
        return self._endings(self.curves[arm])

    def verdict(self, arm: str) -> Verdict:
        """Once `next_legs` has ended every branch."""
        treated, control = self._as_decided(arm)
        failure = self.undelivered(arm, *while_treated(treated, control))
        judge = self._judge
        if self.start == UNKNOWN:
            rules = self.phases.threshold, self.phases.evaluation.hold
            unstuck = unstuck_controls(self.curves[CONTROL], *rules)
            judge = dataclasses.replace(judge, no_test=unstuck)
        verdict = judge.verdict(self._endings(treated), self._endings(control), failure)
        # The controls may have gone on for another arm, which narrows the gain.
        sides = as_counted(self.endings(arm), self.endings(CONTROL))
        gain = measure_gain(*sides)
        notes = () if arm in self.reruns else self._cautions(gain, verdict.p_value <= ALPHA)
        return dataclasses.replace(verdict, gain=gain, finals=compare_finals(*sides), notes=notes)

    def _is_decided(self, arm: str) -> bool:
        treated, control = self._as_decided(arm)
        both = [*treated, *control]
        # The manipulation check is settled once one branch has left treatment.
        if not any(c.diverged or self.phases.treatment_end(c) is not None for c in both):
            return False
        failure = self.undelivered(arm, *while_treated(treated, control))
        return bool(self._judge.decide(self._endings(treated), self._endings(control), failure))

    def _as_decided(self, arm: str) -> tuple[Curves, Curves]:
        """The arm's curves and the controls', as they stood when the arm was last looked at."""
        treated, control = self.curves[arm], self.curves[CONTROL]
        unfinished = [c for c in treated if self.phases.next_leg(c)] or [
            c for c in control if self.phases.next_leg(c)
        ]
        if not unfinished:
            return treated, control
        # Only at regular evaluations has every running branch just been seen.
        every = self.phases.evaluation.every
        now = min(curve.records[-1]["update"] for curve in unfinished) // every * every
        # A control's divergence voids the test, also for an arm that stopped before it.
        if any(curve.diverged for curve in control):
            return treated, control
        return [c.until(now) for c in treated], [c.until(now) for c in control]

    def _endings(self, curves: Curves) -> Side:
        endings, firsts = [], dict[Any, int]()
        for curve in curves:
            phases, first = self.phases, curve.records[0]
            takeoff, waited = phases.takeoff(curve), phases.waited(curve)
            leg, end = phases.next_leg(curve), phases.treatment_end(curve)
            original = firsts.setdefault(self._run_of(curve), first["order"])
            ending = BranchResult(
                first["arm"],
                first["order"],
                takeoff,
                curve.final,
                status_of(curve, takeoff),
                fell_at=phases.fall(curve),
                waited=waited,
                tokens=curve.tokens_by(waited),
                stopped_in=leg.phase if leg else None,
                copy_of=None if original == first["order"] else original,
                still_in_wait=updates_stood_still(curve, 0, waited, self.accumulates),
                still_in_retention=still_in_retention(
                    curve, end or math.inf, self.curves[CONTROL], self.accumulates
                ),
            )
            endings.append(ending)
        return endings

    def _run_of(self, curve: Curve) -> Any:
        """Equal for copies of one run: other rows give other losses from the first update on."""
        if self.has_one_order:
            return ()
        losses = np.append(curve["loss"][1:2], curve[TRAIN_LOSS][1:2])
        return losses.tobytes() if losses.size and np.isfinite(losses).all() else id(curve)

    def _cautions(self, gain: Gain, is_sooner: bool) -> tuple[str, ...]:
        limits = {"one evaluation interval": float(self.phases.evaluation.every)}
        for arm in self.reruns:
            limits[f"the spread of {arm}"] = rerun_spread(self.endings(arm), self.endings(CONTROL))
        return caution(gain, limits, is_sooner=is_sooner)


def shortfall(lines: Sequence[Mapping[str, Any]]) -> str | None:
    """The first line of a manipulation check that was not delivered, in words."""
    for line in lines:
        if line["delivered"] is False:
            found = "missing" if line["treated"] is None else f"{line['treated']:.3g}"
            return (
                f"the lever {line['lever']} did not act as asked: on order {line['order']}, "
                f"{line['measure']} was {found} and should be {line['wanted']}"
            )
    return None


def while_treated(treated: Curves, control: Curves) -> tuple[Curves, Curves]:
    """The curves up to where the first of them left treatment: what a manipulation check sees.

    No takeoff can tell two branches' measures apart for long there, and stopping cannot change it.
    """
    end = min(
        max(record["update"] for record in curve.records if record["phase"] != RETENTION)
        for curve in (*treated, *control)
    )
    return [curve.until(end) for curve in treated], [curve.until(end) for curve in control]
