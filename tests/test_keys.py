import jax
import numpy as np
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from plateau_jax import keys
from plateau_jax.keys import SHUFFLE_BITS, chance, draw_bits, shuffled

shuffle_many = jax.jit(jax.vmap(shuffled, (0, None, None, None)))


def random_bits(seed, rows):
    return np.random.default_rng(seed).integers(2**32, size=(rows, SHUFFLE_BITS), dtype=np.uint32)


@settings(max_examples=40)
@given(seed=st.integers(0, 999), size=st.integers(1, 64) | st.integers(65, 2**30 - 1))
def test_a_shuffle_never_repeats_or_leaves_its_range(seed, size):
    for row in np.asarray(shuffle_many(random_bits(seed, 4), np.arange(64), size, 0))[:, :size]:
        assert len(set(row)) == len(row)
        assert row.min() >= 0 and row.max() < size


def test_ordered_triples_are_even():
    drawn = np.asarray(shuffle_many(random_bits(0, 40_000), np.arange(3), 7, 0))
    counts = np.unique(drawn, axis=0, return_counts=True)[1]
    assert len(counts) == 7 * 6 * 5
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_lanes_are_independent():
    drawn = np.asarray(shuffle_many(random_bits(1, 40_000), np.zeros(2, int), 9, np.arange(2)))
    assert scipy.stats.chisquare(np.bincount(drawn[:, 0] * 9 + drawn[:, 1])).pvalue > 0.001


def test_chance_is_exact_at_its_ends():
    extremes = np.array([0, 2**32 - 1], np.uint32)
    assert not chance(extremes, 0.0).any()
    assert chance(extremes, 1.0).all()


def test_bits_added_last_change_no_others():
    before, after = (draw_bits(keys.root("x"), 3, a=2, **more) for more in ({}, {"b": 5}))
    np.testing.assert_array_equal(before["a"], after["a"])


def test_seeds_and_orders_have_separate_keys():
    raw = np.concatenate([keys.raw_roots(space, range(50)) for space in ("seed", "order")])
    assert len(np.unique(raw, axis=0)) == 100
