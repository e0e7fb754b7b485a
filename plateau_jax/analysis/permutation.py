"""The exact permutation test of the rank sum, and its range while some takeoffs are unknown.

A relabelling trades k treated branches for k controls. It counts toward p if those controls' ranks
sum to no more than those treated branches'. So p needs one table for each side: how many of its
subsets have each size and sum. Ranks are doubled throughout, which makes mid-ranks whole.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

_Ranks = tuple[int, ...]
_MOST_WORK = 2**18  # in ways to tie, times branches squared: about a tenth of a second


def sooner_p_value(treated: Sequence[float], control: Sequence[float]) -> float:
    """The share of relabellings whose treated rank sum is at most the observed one.

    Ties share their mid-rank. Pass `inf` for a censored branch: it ranks last, tied with its kind.
    """
    return _p_of_ranks(*_ranks(treated, control))


def p_range(treated: Sequence[float], control: Sequence[float]) -> tuple[float, float]:
    """The least and the most that p can become, if each `inf` may yet be any later time or none.

    Moving an unknown control before an unknown treated branch never lowers p, so the extremes have
    one side's unknowns before the other's, and only their ties remain to be tried. Where there
    are too many ways to tie, the range is a little wider than it need be, and never too narrow.
    """
    known = _ranks(*([t for t in side if t < math.inf] for side in (treated, control)))
    unknown = len(treated) - len(known[0]), len(control) - len(known[1])
    return _extreme(known, unknown, most=False), _extreme(known, unknown, most=True)


def _ranks(treated: Sequence[float], control: Sequence[float]) -> tuple[_Ranks, _Ranks]:
    times = np.array([*treated, *control], float)
    ranks = 2 * (times[:, None] > times).sum(axis=1) + (times[:, None] == times).sum(axis=1) + 1
    ours, theirs = (tuple(sorted(side.tolist())) for side in np.split(ranks, [len(treated)]))
    return ours, theirs


@functools.lru_cache(maxsize=4096)
def _p_of_ranks(treated: _Ranks, control: _Ranks) -> float:
    return _p(_subsets(treated), _subsets(control))


@functools.lru_cache(maxsize=4096)
def _extreme(known: tuple[_Ranks, _Ranks], unknown: tuple[int, int], *, most: bool) -> float:
    seen = sum(map(len, known))
    # The places that each side's unknowns take.
    firsts = (seen + unknown[1], seen) if most else (seen, seen + unknown[0])
    places = [range(first + 1, first + n + 1) for first, n in zip(firsts, unknown, strict=True)]
    if 2 ** sum(unknown) * (seen + sum(unknown)) ** 2 <= _MOST_WORK:
        tables = [
            [_subsets(ranks + tied) for tied in _ways_to_tie(side)]
            for ranks, side in zip(known, places, strict=True)
        ]
        return (max if most else min)(itertools.starmap(_p, itertools.product(*tables)))
    # However they tie, j of them sum to between the first j places and the last j.
    ours, theirs = (places[0][::-1], places[1]) if most else (places[0], places[1][::-1])
    return _p(_subsets(known[0], ours), _subsets(known[1], theirs))


def _ways_to_tie(places: range) -> Iterator[_Ranks]:
    for count in range(max(1, len(places))):
        for cuts in itertools.combinations(places[1:], count):
            blocks = itertools.pairwise([places.start, *cuts, places.stop])
            yield tuple(start + stop - 1 for start, stop in blocks for _ in range(start, stop))


def _subsets(ranks: _Ranks, places: Sequence[int] = ()) -> np.ndarray:
    """Counts by size and sum. Any j of the further `places` count as their first j."""
    ways = np.zeros((len(ranks) + 1, sum(ranks) + 1))
    ways[0, 0], reach = 1, 1
    for size, rank in enumerate(ranks, 1):
        ways[1 : size + 1, rank : rank + reach] += ways[:size, :reach].copy()
        reach += rank
    table = np.zeros((len(ways) + len(places), reach + 2 * sum(places)))
    for j, shift in enumerate(itertools.accumulate(places, initial=0)):
        table[j : j + len(ways), 2 * shift : 2 * shift + reach] += math.comb(len(places), j) * ways
    return table


def _p(treated: np.ndarray, control: np.ndarray) -> float:
    trades = min(len(treated), len(control))
    sums = np.minimum(np.arange(treated.shape[1]), control.shape[1] - 1)
    counted = (treated[:trades] * control[:trades].cumsum(axis=1)[:, sums]).sum()
    return min(1.0, float(counted / math.comb(len(treated) + len(control) - 2, len(treated) - 1)))
