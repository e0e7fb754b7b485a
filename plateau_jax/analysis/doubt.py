"""Logs from elsewhere may stop early, or be evaluated at other steps. That must not win a pass.

A branch whose takeoff such a log leaves open gets `earliest`, the soonest that it can have been.
The judge ranks a control there, and a treated branch at its takeoff or last.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plateau_jax.analysis.curves import Curve, first_streak, status_of, updates_stood_still
from plateau_jax.analysis.endings import BranchResult


class Watched(NamedTuple):
    """A branch's ending, and when it was looked at while a takeoff would have counted.

    Attributes:
        seen: The updates of those evaluations.
        last_low: The last of them before any takeoff that was under the threshold; else -1.
    """

    ending: BranchResult
    seen: np.ndarray
    last_low: int


def watch(curve: Curve, treated_until: float, threshold: float, hold: int) -> Watched:
    """A streak must start in treatment. Later evaluations may confirm it."""
    updates, is_high, first = curve.updates, curve["accuracy"] > threshold, curve.records[0]
    start, seen = first_streak(is_high, hold), updates[updates <= treated_until]
    takeoff = int(updates[start]) if start is not None and start < len(seen) else None
    before = slice(len(seen) if takeoff is None else start)
    last_low = int(updates[before][~is_high[before]].max(initial=-1))
    waited = max(last_low, 0) if takeoff is None else takeoff
    fallen = updates[(updates > waited) & ~is_high & (takeoff is not None)]
    ending = BranchResult(
        first["arm"],
        first["order"],
        takeoff,
        curve.final,
        status_of(curve, takeoff),
        fell_at=int(fallen[0]) if fallen.size and not curve.diverged else None,
        waited=waited,
        tokens=curve.tokens_by(waited) or None,
        still_in_wait=updates_stood_still(curve, 0, waited),
    )
    return Watched(ending, seen, last_low)


def watch_table(ending: BranchResult) -> Watched:
    """A table of takeoff times is taken to come from one grid."""
    return Watched(ending, np.array([ending.waited]), ending.waited)


def with_doubts(branches: Sequence[Watched]) -> list[BranchResult]:
    """The endings of one arm and its controls."""
    longest = max(branch.seen.max(initial=0) for branch in branches)
    # A loop often adds one last evaluation off its grid.
    grid = np.unique(np.concatenate([branch.seen[:-1] for branch in branches]))
    is_one_grid = all(
        np.isin(grid[(grid > 0) & (grid < branch.seen.max(initial=0))], branch.seen).all()
        for branch in branches
    )

    def doubt(branch: Watched) -> str | None:
        ending, end = branch.ending, branch.seen.max(initial=0)
        if ending.status == "diverged":
            return None
        if ending.takeoff is not None:
            is_open = not is_one_grid and branch.last_low + 1 < ending.takeoff
            return "is evaluated at other steps than some others" if is_open else None
        if branch.last_low < end:
            return f"ends at {end:,}, above the threshold but unconfirmed"
        return f"ends at {end:,}" if end < longest else None

    return [
        dataclasses.replace(branch.ending, earliest=branch.last_low + 1, doubt=reason)
        if (reason := doubt(branch))
        else branch.ending
        for branch in branches
    ]
