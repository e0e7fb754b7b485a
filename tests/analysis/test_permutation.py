import itertools
import math

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from plateau_jax.analysis import permutation
from plateau_jax.analysis.permutation import p_range, sooner_p_value

times = st.lists(st.sampled_from([1, 2, 3, 4, 5, 6, math.inf]), min_size=1, max_size=5)
known = st.lists(st.integers(1, 4), min_size=1, max_size=3)


@given(times, times)
def test_p_is_the_share_of_relabellings(treated, control):
    ranks = scipy.stats.rankdata(treated + control)
    sums = [sum(chosen) for chosen in itertools.combinations(ranks, len(treated))]
    expected = np.mean(np.array(sums) <= ranks[: len(treated)].sum())
    assert sooner_p_value(treated, control) == pytest.approx(expected, rel=1e-12)


@given(times, times)
def test_p_agrees_with_scipys_permutation_test_with_ties_and_censoring(treated, control):
    def rank_sum(ours, theirs, axis):
        ranks = scipy.stats.rankdata(np.concatenate([ours, theirs], axis), axis=axis)
        return ranks[..., : ours.shape[-1]].sum(axis)

    sides = [2, *treated], [math.inf, *control]  # SciPy wants two a side
    expected = scipy.stats.permutation_test(sides, rank_sum, alternative="less", n_resamples=np.inf)
    assert sooner_p_value(*sides) == pytest.approx(expected.pvalue, rel=1e-12)


@pytest.mark.parametrize("orders", [30, 100])
def test_p_agrees_with_scipy_at_sizes_beyond_brute_force(orders):
    treated, control = np.random.default_rng(0).normal([[0], [0.5]], size=(2, orders))
    expected = scipy.stats.mannwhitneyu(treated, control, alternative="less", method="exact")
    assert sooner_p_value(treated, control) == pytest.approx(expected.pvalue, rel=1e-9)


@settings(max_examples=60)
@given(known, known, st.integers(0, 3), st.integers(0, 2))
def test_the_range_of_p_is_that_of_every_possible_ending(treated, control, ours, theirs):
    later = itertools.product(range(10, 10 + ours + theirs), repeat=ours + theirs)
    possible = [sooner_p_value([*treated, *t[:ours]], [*control, *t[ours:]]) for t in later]
    sides = treated + [math.inf] * ours, control + [math.inf] * theirs
    assert p_range(*sides) == pytest.approx((min(possible), max(possible)), rel=1e-12)

    with pytest.MonkeyPatch.context() as patch:  # as with too many ways to tie
        patch.setattr(permutation, "_MOST_WORK", 0)
        patch.setattr(permutation, "_extreme", permutation._extreme.__wrapped__)
        least, most = p_range(*sides)
    assert least - 1e-12 <= min(possible) and max(possible) <= most + 1e-12
    assert max(ours, theirs) > 1 or (least, most) == pytest.approx((min(possible), max(possible)))
