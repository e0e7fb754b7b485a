"""How long one branch trains. It depends on its curve alone, so a resumed test does the same."""

from typing import NamedTuple

import numpy as np

from plateau_jax.verdict.branch import find_takeoff, in_retention, judge_skill, last_fall
from plateau_jax.verdict.curves import RETENTION, TREATMENT, Curve, first_streak
from plateau_jax.verdict.results import Skill
from plateau_jax.verdict.rules import Rules


class Leg(NamedTuple):
    """What a branch does next: it trains in this phase until its next evaluation."""

    phase: str
    until: int
    latest_end: int  # if nothing ends the branch sooner; for the ETA


def next_leg(curve: Curve, rules: Rules, is_control: bool) -> Leg | None:
    """Returns what a branch does next, or None if it has ended.

    A branch is treated until it crosses the threshold for `hold` evaluations, or reaches the cap.
    Then comes the retention check, which lasts longer for a branch that is short of the floor.
    A control that falls back waits for its takeoff again.
    """
    assert rules.every and rules.cap
    metric, hold, retention = rules.metric, rules.hold, rules.retention or 0
    now = int(curve.updates[-1]) if curve else 0
    first = last_fall(curve, metric, hold) if is_control else 0
    updates, is_past = curve.updates[first:], metric.is_past(curve)[first:]
    # A streak that is open at the cap runs until it is confirmed or broken.
    ends = curve.updates[~metric.is_past(curve) & (curve.updates >= rules.cap)][:1]
    crossing = first_streak(is_past, hold)
    if crossing is not None:
        ends = np.append(ends, updates[crossing + hold - 1])
    if not ends.size:
        stop = rules.cap if now < rules.cap else now + rules.every
        return leg_toward(curve, TREATMENT, rules.every, stop, stop + retention)

    stop = int(ends.min()) + retention
    if now >= stop and in_retention(curve).any():
        skill = judge_skill(curve, rules, rules.floor)
        has_takeoff = find_takeoff(curve, metric, hold, by=rules.cap) is not None
        if has_takeoff and (skill == Skill.UNFINISHED or (is_control and skill == Skill.LOST)):
            stop = rules.cap + retention
    return leg_toward(curve, RETENTION, rules.every, stop, stop)


def leg_toward(curve: Curve, phase: str, every: int, stop: int, latest_end: int) -> Leg | None:
    """Returns the leg to the next evaluation on the way to `stop`, or None once it is there."""
    if not curve:
        return Leg(phase, 0, latest_end)  # the evaluation before any training
    now = curve.records[-1]["update"]
    if curve.diverged or now >= stop:
        return None
    return Leg(phase, min(stop, (now // every + 1) * every), latest_end)
