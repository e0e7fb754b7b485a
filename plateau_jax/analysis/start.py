"""Whether a test began on a plateau. One that did not says nothing about a fix for a plateau."""

from collections.abc import Sequence

import numpy as np

from plateau_jax.analysis.curves import Curve, first_streak, updates_stood_still
from plateau_jax.analysis.plateau import BEFORE, MEMORISING, ON, RISING
from plateau_jax.analysis.rules import PlateauRule

UNKNOWN = "unknown"  # the state of a checkpoint that came with no curve
_OFF_PLATEAU = {
    BEFORE: "the checkpoint had not reached the plateau; branch from a later one",
    RISING: "the checkpoint was already leaving the plateau; branch from an earlier one",
}
# Over the first third of its wait, a steady rise covers a third of the way to the threshold.
_EARLY_SHARE, _MOST_OF_THE_WAY = 1 / 3, 0.3
_CLEAR_RISE = 0.25  # of the way


def off_plateau(state: str) -> str | None:
    """Why a checkpoint in this state makes no test, if it makes none."""
    return _OFF_PLATEAU.get(state)


def as_known(state: str, *, level_is_fitted: bool) -> str:
    """`UNKNOWN` where a run's own curve cannot tell a plateau from a slow, steady rise."""
    return UNKNOWN if state == MEMORISING or (state == ON and level_is_fitted) else state


def unstuck_controls(controls: Sequence[Curve], threshold: float, hold: int) -> str | None:
    """The same, from how the controls begin, for a checkpoint with no curve of its own."""
    usable = [curve for curve in controls if len(curve) > 1 and not curve.diverged]
    if not usable:
        return None
    early = np.median([_early_figures(curve, threshold, hold) for curve in usable], axis=0)
    update, first, later, last, first_loss, later_loss, last_loss = early
    # Controls that were cut short are held to as much of the way as they went, if that is clear.
    way = threshold - first
    way = min(way, last - first) if last - first > _CLEAR_RISE * way else way
    if later - first > _MOST_OF_THE_WAY * way or first > threshold:
        return (
            f"the controls were not stuck: their accuracy went from {first:.3f} to {later:.3f} by "
            f"update {update:,.0f}; branch from an earlier checkpoint, or evaluate more often"
        )
    fall = first_loss - later_loss
    if fall > PlateauRule.least_fall * first_loss and fall > 3 * (later_loss - last_loss):
        return (
            f"the controls had not reached the plateau: their loss fell from {first_loss:.3g} to "
            f"{later_loss:.3g} before it levelled off; branch from a later checkpoint"
        )
    return None


def _early_figures(curve: Curve, threshold: float, hold: int) -> list[float]:
    """The end of the early stretch, and accuracy and the loss before it, after it and later."""
    updates, accuracy = curve.updates, curve["accuracy"]
    takeoff = first_streak(accuracy > threshold, hold)
    wait = updates[-1 if takeoff is None else takeoff] - updates[0]
    wait -= updates_stood_still(curve, 0, updates[0] + wait)  # or a schedule's end levels it off
    end = max(updates[1], updates[0] + _EARLY_SHARE * wait)
    ends = [updates[0], end, 2 * end - updates[0]]
    has_loss, losses = np.isfinite(curve["loss"]), np.full(3, np.nan)
    if has_loss.any():  # many loops log none at their first step
        losses = np.interp(ends, updates[has_loss], curve["loss"][has_loss], right=np.nan)
    last = np.interp(updates[0] + wait, updates, accuracy)
    return [end, accuracy[0], np.interp(end, updates, accuracy), last, *losses]
