"""The exact Wilcoxon rank-sum test, with mid-ranks for ties.

A relabelling trades k treated branches for k controls. It counts toward p if those controls' ranks
sum to no more than those treated branches'. So p needs one table for each side: how many of its
subsets have each size and sum. Ranks are doubled throughout, which makes mid-ranks whole.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

_Ranks = tuple[int, ...]


def rank_sum_p(treated: Sequence[float], control: Sequence[float]) -> float:
    """Returns the one-sided p-value of "the treated times are no smaller".

    Pass `inf` for a censored branch: it ranks last, tied with its kind.
    """
    times = np.array([*treated, *control], float)
    ranks = 2 * (times[:, None] > times).sum(axis=1) + (times[:, None] == times).sum(axis=1) + 1
    return _p(*(tuple(sorted(side.tolist())) for side in np.split(ranks, [len(treated)])))


@functools.lru_cache(maxsize=4096)
def _p(treated: _Ranks, control: _Ranks) -> float:
    ours, theirs = _subsets(treated), _subsets(control)
    trades = min(len(ours), len(theirs))
    sums = np.minimum(np.arange(ours.shape[1]), theirs.shape[1] - 1)
    counted = (ours[:trades] * theirs[:trades].cumsum(axis=1)[:, sums]).sum()
    return min(1.0, float(counted / math.comb(len(treated) + len(control), len(treated))))


def _subsets(ranks: _Ranks) -> np.ndarray:
    """Counts the subsets of these ranks, by size and by sum."""
    ways = np.zeros((len(ranks) + 1, sum(ranks) + 1))
    ways[0, 0], reach = 1, 1
    for size, rank in enumerate(ranks, 1):
        ways[1 : size + 1, rank : rank + reach] += ways[:size, :reach].copy()
        reach += rank
    return ways
