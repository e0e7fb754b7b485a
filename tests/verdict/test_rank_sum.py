import itertools
import math

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from plateau_jax.verdict.rank_sum import rank_sum_p

times = st.lists(st.sampled_from([1, 2, 3, 4, 5, 6, math.inf]), min_size=1, max_size=5)


@given(times, times)
def test_p_is_the_share_of_relabellings(treated, control):
    ranks = scipy.stats.rankdata(treated + control)
    sums = [sum(chosen) for chosen in itertools.combinations(ranks, len(treated))]
    expected = np.mean(np.array(sums) <= ranks[: len(treated)].sum())
    assert rank_sum_p(treated, control) == pytest.approx(expected, rel=1e-12)


@given(times, times)
def test_p_agrees_with_scipys_permutation_test_with_ties_and_censoring(treated, control):
    def rank_sum(ours, theirs, axis):
        ranks = scipy.stats.rankdata(np.concatenate([ours, theirs], axis), axis=axis)
        return ranks[..., : ours.shape[-1]].sum(axis)

    sides = [2, *treated], [math.inf, *control]  # SciPy wants two a side
    expected = scipy.stats.permutation_test(sides, rank_sum, alternative="less", n_resamples=np.inf)
    assert rank_sum_p(*sides) == pytest.approx(expected.pvalue, rel=1e-12)


@pytest.mark.parametrize("orders", [30, 100])
def test_p_agrees_with_scipy_at_sizes_beyond_brute_force(orders):
    treated, control = np.random.default_rng(0).normal([[0], [0.5]], size=(2, orders))
    expected = scipy.stats.mannwhitneyu(treated, control, alternative="less", method="exact")
    assert rank_sum_p(treated, control) == pytest.approx(expected.pvalue, rel=1e-9)
