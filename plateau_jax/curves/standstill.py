"""Stretches in which the weights did not move, as at a learning rate of 0."""

import math

import numpy as np

from plateau_jax.curves.curve import Curve

STOOD_STILL = "stood_still"
_LEAST_LOSS = 1e-5  # under this, float32 can hide training that goes on


def find_logged_standstill(accuracy: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """A log's numbers are rounded, so they must repeat twice, to 4 digits, and vary elsewhere."""
    is_repeat = _repeats(accuracy, loss) & (len(np.unique(loss[np.isfinite(loss)])) > 3)
    is_repeat &= np.roll(is_repeat, 1) | np.roll(is_repeat, -1)
    for index in np.flatnonzero(is_repeat):
        is_repeat[index] = not math.isclose(float(f"{loss[index]:.3g}"), loss[index])
    return is_repeat


def updates_stood_still(curve: Curve, after: float, until: float) -> int:
    """How many of the updates between two evaluations moved nothing."""
    is_still = curve[STOOD_STILL] == 1
    if np.isnan(curve[STOOD_STILL]).all():  # a log's reader fills that in, or a finished test
        is_still = _repeats(curve["accuracy"], curve["loss"])
    is_still &= (after < curve.updates) & (curve.updates <= until)
    return int(np.diff(curve.updates, prepend=curve.updates[0])[is_still].sum())


def _repeats(accuracy: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Marks each evaluation that is the one before it, to the last digit."""
    is_same = (loss[1:] == loss[:-1]) & (accuracy[1:] == accuracy[:-1])
    return np.append(False, is_same) & (loss > _LEAST_LOSS)
