"""What a branch does next. This is a pure function of its curve, so a resumed run agrees."""

import dataclasses
from typing import NamedTuple

from plateau_jax.analysis.curves import Curve, find_takeoff
from plateau_jax.analysis.rules import Branching, EarlyCheck, Evaluation

TRAINING, TREATMENT, RETENTION = "training", "treatment", "retention"


class Leg(NamedTuple):
    """The stretch up to a branch's next evaluation."""

    phase: str
    until: int
    latest_end: int  # if nothing ends the branch sooner; for the ETA


def training_leg(
    curve: Curve, every: int, length: int, check: EarlyCheck | None = None
) -> Leg | None:
    """A run from scratch goes to its length, takeoff or not. None means that it has ended."""
    return None if has_missed(curve, check) else _leg(curve, TRAINING, every, length, length)


def has_missed(curve: Curve, check: EarlyCheck | None) -> bool:
    """Whether the curve has come to the check's update and never reached its floor."""
    if check is None or curve.diverged or check.update not in curve.updates:
        return False
    return not (curve.until(check.update)[check.metric] >= check.floor).any()


@dataclasses.dataclass(frozen=True)
class Phases:
    """Treatment until a confirmed takeoff or the cap, then retention. Controls get the same."""

    threshold: float
    evaluation: Evaluation
    test: Branching

    def treatment_end(self, curve: Curve) -> int | None:
        """The update at which the levers go off, once the curve has reached it."""
        streak = 0
        for update, accuracy in zip(curve.updates, curve["accuracy"], strict=True):
            streak = streak + 1 if accuracy > self.threshold else 0
            # A streak that is open at the cap runs until it is confirmed or broken.
            if streak == self.evaluation.hold or (streak == 0 and update >= self.test.cap):
                return int(update)
        return None

    def takeoff(self, curve: Curve) -> int | None:
        """The confirmed takeoff. A rise during retention is none."""
        end = self.treatment_end(curve)
        if end is None:
            return None
        return find_takeoff(curve.until(end), self.threshold, self.evaluation.hold)

    def waited(self, curve: Curve) -> int:
        """The takeoff, or with none, the update that it cannot come before."""
        if (takeoff := self.takeoff(curve)) is not None:
            return takeoff
        treatment = curve.until(self.treatment_end(curve) or self.test.cap)
        low = treatment.updates[~(treatment["accuracy"] > self.threshold)]
        return int(low.max(initial=0))

    def fall(self, curve: Curve) -> int | None:
        """The first evaluation after takeoff that is not above the threshold."""
        takeoff = self.takeoff(curve)
        if takeoff is None:
            return None
        fallen = curve.updates[(curve.updates > takeoff) & (curve["accuracy"] <= self.threshold)]
        return int(fallen[0]) if fallen.size else None

    def next_leg(self, curve: Curve) -> Leg | None:
        """None means that the branch has ended."""
        every, cap, retention = self.evaluation.every, self.test.cap, self.test.retention
        end = self.treatment_end(curve)
        if end is not None:
            return _leg(curve, RETENTION, every, end + retention, end + retention)
        now = curve.records[-1]["update"] if curve else 0
        stop = cap if now < cap else now + every
        return _leg(curve, TREATMENT, every, stop, stop + retention)


def _leg(curve: Curve, phase: str, every: int, stop: int, latest_end: int) -> Leg | None:
    if not curve:
        return Leg(phase, 0, latest_end)
    now = curve.records[-1]["update"]
    if curve.diverged or now >= stop:
        return None
    return Leg(phase, min(stop, (now // every + 1) * every), latest_end)
