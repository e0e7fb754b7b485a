"""Tests of "the speed-up is at most r", and the interval that inverting them gives.

The speed-up is a control's takeoff over a treated branch's. Everything here takes plain arrays.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from plateau_jax.verdict.rank_sum import rank_sum_p

_MOST_EXACT = 24  # pairs
_DRAWS = 19_999
_ROUNDING = 1e-10  # sums of logarithms that differ by less are tied
_SOONEST = 0.5  # stands for a takeoff at update 0, which has no logarithm
_FARTHEST = 2.0**32  # no two takeoffs have a larger ratio
_HALVINGS = 30


class Takeoffs(NamedTuple):
    """The takeoffs of two sides. A branch that has none by the cap has `inf`.

    Attributes:
        treated: Those of the side that is claimed to be sooner.
        control: Those of the other side.
        cap: The last update at which a takeoff could be seen.
        units: For the paired test: the number, from 0, of the independent draw that each pair
            belongs to. Pairs of one seed share it. None for the rank sum.
    """

    treated: np.ndarray
    control: np.ndarray
    cap: float
    units: np.ndarray | None = None


def p_of_ratio(takeoffs: Takeoffs, ratio: float = 1.0) -> float:
    """Returns the one-sided p of "the speed-up is at most `ratio`"."""
    if takeoffs.units is not None:
        return sign_flip_p(log_ratios(takeoffs, ratio))
    treated, control = (np.where(t > takeoffs.cap, np.inf, t) for t in _slowed(takeoffs, ratio))
    return rank_sum_p(treated.tolist(), control.tolist())


def p_with_hidden_harm(takeoffs: Takeoffs) -> float:
    """Returns the paired p if each delay that ran past the cap were as large as the best gain.

    The cap cuts a harm short and a gain hardly, which flatters a lever that does both.
    """
    treated, control, cap, _ = takeoffs
    best_gain = np.max(np.minimum(control, cap) / np.clip(treated, _SOONEST, cap))
    is_hidden = np.isinf(treated) & np.isfinite(control)
    supposed = np.where(is_hidden, np.maximum(cap, control * best_gain), np.minimum(treated, cap))
    return p_of_ratio(Takeoffs(supposed, np.minimum(control, cap), math.inf, takeoffs.units))


def log_ratios(takeoffs: Takeoffs, ratio: float) -> np.ndarray:
    """Returns each unit's mean log speed-up beyond `ratio`, as far as the cap lets it show."""
    assert takeoffs.units is not None
    treated, control = np.log(np.minimum(_slowed(takeoffs, ratio), takeoffs.cap))
    return np.bincount(takeoffs.units, control - treated) / np.bincount(takeoffs.units)


def sign_flip_p(differences: np.ndarray) -> float:
    """Returns the share of sign flips whose sum is at least the observed one.

    Those are the flips of a subset that sums to 0 or less. Beyond 24 pairs, seeded draws stand in.
    """
    differences = differences[differences != 0]  # flipping these changes no sum
    count = len(differences)
    if count > _MOST_EXACT:
        hits = (_drawn_subsets(count) @ differences <= _ROUNDING).sum()
        return float(hits + 1) / (_DRAWS + 1)
    half = count // 2
    first = _all_subsets(half) @ differences[:half]
    second = np.sort(_all_subsets(count - half) @ differences[half:])
    return float(np.searchsorted(second, _ROUNDING - first, side="right").sum()) / 2**count


def least_speedup(takeoffs: Takeoffs, level: float) -> float | None:
    """Returns the largest ratio that the test rejects at this level, or None if it rejects none."""
    return _last_ratio(lambda ratio: p_of_ratio(takeoffs, ratio) <= level)


def paired_estimate(takeoffs: Takeoffs) -> float | None:
    """Returns the ratio at which the pairs' log speed-ups sum to zero.

    It is None if one side never took off, since the cap then hides where that is.
    """
    if np.isinf(takeoffs.treated).all() or np.isinf(takeoffs.control).all():
        return None
    return _last_ratio(lambda ratio: log_ratios(takeoffs, ratio).sum() > 0)


def _slowed(takeoffs: Takeoffs, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Slows the faster side by the ratio. Speeding one up would need takeoffs past the cap."""
    treated = np.maximum(takeoffs.treated, _SOONEST) * max(ratio, 1)
    control = np.maximum(takeoffs.control, _SOONEST) / min(ratio, 1)
    return treated, control


def _last_ratio(holds: Callable[[float], bool]) -> float | None:
    """Finds, by bisection, where something that holds for small ratios ceases to."""
    low, high = 1 / _FARTHEST, _FARTHEST
    if not holds(low):
        return None
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        if holds(middle):
            low = middle
        else:
            high = middle
    return float(f"{low:.6g}")


@functools.cache
def _all_subsets(count: int) -> np.ndarray:
    return (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(float)


@functools.lru_cache(maxsize=2)
def _drawn_subsets(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 2, (_DRAWS, count)).astype(float)
