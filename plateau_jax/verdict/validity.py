"""Whether branches make a valid test: distinct runs, a fix that went on and off, a stuck start."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from plateau_jax.verdict.branch import first_crossing, in_retention, is_still
from plateau_jax.verdict.curves import DOSE, LEARNING_RATE, TRAIN_LOSS, Curve
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.rules import Rules

# Over the first third of its wait, a steady rise covers a third of the way to the threshold.
_EARLY_SHARE = 1 / 3
_MOST_OF_THE_WAY = 0.3
_CLEAR_RISE = 0.25  # of the way
_LEAST_FALL = 0.05  # of the loss


def are_duplicates(one: Curve, other: Curve, metric: Metric) -> bool:
    """Says whether two runs logged equal values at every evaluation that they share.

    With a loss to go by, the wait alone counts, since a fix may give every order the same rows.
    """
    if varies(one, ["loss"]):
        one = one.until(one.treated_until)
    shared, ours, theirs = np.intersect1d(one.updates, other.updates, True, return_indices=True)
    return shared.max(initial=0) > 0 and all(
        np.array_equal(one[name][ours], other[name][theirs], equal_nan=True)
        for name in (metric.name, "loss", TRAIN_LOSS)
    )


def varies(curve: Curve, names: Sequence[str]) -> bool:
    """Says whether any of these columns takes more than one value."""
    return any(len(np.unique(curve[name][np.isfinite(curve[name])])) > 1 for name in names)


class Dose(enum.Enum):
    """What a treated branch's doses show, beside its control's at the same updates."""

    NOT_REPORTED = enum.auto()
    NEVER_ON = enum.auto()
    STAYED_ON = enum.auto()
    ON_AND_OFF = enum.auto()


def compare_doses(treated: Curve, control: Curve) -> Dose:
    """Compares the reported doses. A learning rate counts as one if it differs anywhere."""
    reported = [name for name in {*treated.columns, *control.columns} if name.startswith(DOSE)]
    theirs = np.searchsorted(control.updates, treated.updates).clip(max=len(control) - 1)
    ours = np.flatnonzero(control.updates[theirs] == treated.updates)
    theirs = theirs[ours]
    rates = treated[LEARNING_RATE][ours], control[LEARNING_RATE][theirs]
    differs = abs(rates[0] - rates[1]) > 1e-6 * np.fmax(*rates)
    for name in reported:
        pairs = zip(
            (treated.records[i].get(name) for i in ours.tolist()),
            (control.records[i].get(name) for i in theirs.tolist()),
            strict=True,
        )
        differs |= np.array([_differ(*pair) for pair in pairs], bool)
    if (differs & in_retention(treated)[ours]).any():
        return Dose.STAYED_ON
    if differs.any():
        return Dose.ON_AND_OFF
    return Dose.NEVER_ON if reported else Dose.NOT_REPORTED


def _differ(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return not (math.isclose(one, other, rel_tol=1e-6) or math.isnan(one + other))
    return bool(one != other)


def unstuck_controls(controls: Sequence[Curve], rules: Rules) -> str | None:
    """Says how the controls show that their checkpoint was not on a plateau, if they do."""
    usable = [curve for curve in controls if len(curve) > 1 and not curve.diverged]
    if not usable:
        return None
    figures = np.median([_early_figures(curve, rules) for curve in usable], axis=0)
    end, first, later, last, first_loss, later_loss, last_loss = figures
    metric = rules.metric
    threshold = metric.sign * metric.threshold
    way = threshold - first
    if last - first > _CLEAR_RISE * way:
        way = min(way, last - first)  # controls that were cut short went only so far
    if later - first > _MOST_OF_THE_WAY * way or first > threshold:
        begin, then = (metric.show(metric.sign * value) for value in (first, later))
        return (
            f"the controls were not stuck: their {metric.name} went from {begin} to {then} by "
            f"update {end:,.0f}; branch from an earlier checkpoint, or evaluate more often"
            + (", though this task may have no plateau" if metric.is_stated else "")
        )
    fall = first_loss - later_loss
    has_levelled_off = fall > 3 * (later_loss - last_loss)
    if not metric.is_stated and fall > _LEAST_FALL * first_loss and has_levelled_off:
        return (
            f"the controls had not reached the plateau: their loss fell from {first_loss:.3g} to "
            f"{later_loss:.3g} before it levelled off; branch from a later checkpoint"
        )
    return None


def _early_figures(curve: Curve, rules: Rules) -> list[float]:
    """Returns the end of the first third of a control's wait, then its metric and its loss."""
    updates = curve.updates
    crossing = first_crossing(curve, rules.metric, rules.hold)
    last = updates[~is_still(curve)].max(initial=updates[0]) if crossing is None else crossing
    end = max(updates[1], updates[0] + _EARLY_SHARE * (last - updates[0]))
    rising = rules.metric.sign * curve[rules.metric.name]
    values = np.interp([updates[0], end, last], updates, rising)
    losses = np.full(3, np.nan)
    has_loss = np.isfinite(curve["loss"])  # many loops log none at their first step
    if has_loss.any():
        ends = [updates[0], end, 2 * end - updates[0]]
        losses = np.interp(ends, updates[has_loss], curve["loss"][has_loss], right=np.nan)
    return [end, *values, *losses]
