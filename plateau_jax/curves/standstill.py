"""Stretches in which the weights did not move, as at a learning rate of 0."""

import math
from collections.abc import Sequence

import numpy as np

from plateau_jax.curves.curve import Curve

STOOD_STILL = "stood_still"
_LIVELY = 5  # evaluations
_LEAST_LOSS = 1e-5  # under this, float32 can hide training that goes on


def find_logged_standstill(accuracy: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """A log's numbers are rounded, so they must repeat twice, to 4 digits, and vary elsewhere.

    Three digits will do in a log whose loss changed at every evaluation until then.
    """
    is_repeat = _repeats(accuracy, loss) & (len(np.unique(loss[np.isfinite(loss)])) > 3)
    is_repeat &= np.roll(is_repeat, 1) | np.roll(is_repeat, -1)
    first = int(is_repeat.argmax())
    too_few = 2 if first > _LIVELY and np.diff(loss[:first]).all() else 3
    for index in np.flatnonzero(is_repeat):
        is_repeat[index] = not math.isclose(float(f"{loss[index]:.{too_few}g}"), loss[index])
    return is_repeat


def updates_stood_still(curve: Curve, after: float, until: float, least: int = 1) -> int:
    """How many of the updates between two evaluations moved nothing.

    A pause of under `least` updates is none, since gradients may accumulate for that long.
    """
    is_still = curve[STOOD_STILL] == 1
    if np.isnan(curve[STOOD_STILL]).all():  # a log's reader fills that in, or a finished test
        is_still = _repeats(curve["accuracy"], curve["loss"])
    if not is_still.any():
        return 0
    lengths, pause = np.diff(curve.updates, prepend=curve.updates[0]), np.cumsum(~is_still)
    is_still &= np.bincount(pause, lengths * is_still)[pause] >= least
    is_still &= (after < curve.updates) & (curve.updates <= until)
    return int(lengths[is_still].sum())


def still_in_retention(
    curve: Curve, start: float, controls: Sequence[Curve], least: int = 1
) -> int:
    """A loss near 0 hides a standstill, but the controls are on the same schedule and show it."""
    end = curve.updates[-1]
    beside = controls if not curve["loss"][-1] > _LEAST_LOSS else ()
    return max(updates_stood_still(each, start, end, least) for each in (curve, *beside))


def _repeats(accuracy: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Marks each evaluation that is the one before it, to the last digit."""
    is_same = (loss[1:] == loss[:-1]) & (accuracy[1:] == accuracy[:-1])
    return np.append(False, is_same) & (loss > _LEAST_LOSS)
