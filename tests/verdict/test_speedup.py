"""Intervals and readings: worked examples, and the paired test against independent ones."""

import itertools
import math

import numpy as np
import pytest
from endings import table_test, verdicts_of
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from plateau_jax.report.verdicts import state_verdict
from plateau_jax.verdict.speedup import Takeoffs, p_of_ratio, sign_flip_p

CAP, EVERY = 4000, 125
# Treated, control, the test, p, the interval, the reading, and words of the verdict.
WORKED = [
    (
        [875, 1000, 750],
        [1750, 3125, 2125],
        ("rank_sum", 1 / 20, 1.625, 5.0, "helps"),
        "(90% interval: 1.6 to 5.0; p = 0.05)",
    ),
    (
        [1750, 1750, 1750],
        [1375, 1375, 1375],
        ("rank_sum", 1, 0.714, 0.846, "harms"),
        "1.3 times as slow as the control to end the plateau (90% interval: 1.2 to 1.4)",
    ),
    (
        [2750, 2375, None],
        [1500, 4000, 2375],
        ("rank_sum", 17 / 20, None, 1.778, "unclear"),
        "INCONCLUSIVE. The test cannot tell whether it is faster",
    ),
    (
        [875, 1000, 750, 875, 875, 875],
        [1750, 3125, 2125, 2500, 2125, 2250],
        ("paired", 1 / 64, 2.124, 3.450, "helps"),
        "PASS. It ends the plateau 2.6 times as fast as the control (90% interval: 2.1 to 3.5;",
    ),
    (
        [1000, 1500, None, 750, 2000, 1250, 2500, 1000],
        [2000, None, None, 1250, 1750, 3000, None, 1000],
        ("paired", 8 / 256, 1.101, 2.667, "helps"),
        "PASS. It ends the plateau 1.6 times as fast as the control (90% interval: 1.1 to 2.7;",
    ),
    (
        [2000, 2000, 2125],
        [2000, 2000, 2000],
        ("rank_sum", 1, 0.882, 1.067, "no_gain"),
        "FAIL. It ends the plateau at most 1.07 times as fast",
    ),
]


def verdict_on(treated, control):
    return verdicts_of(table_test({"fix": treated}, control, cap=CAP, every=EVERY))[0]


@pytest.mark.parametrize(("treated", "control", "expected", "words"), WORKED)
def test_worked_examples(treated, control, expected, words):
    verdict = verdict_on(treated, control)
    speedup = verdict.speedup
    found = verdict.test, verdict.p_value, speedup.low, speedup.high, verdict.reading
    assert found == pytest.approx(expected, abs=6e-4)
    assert words in state_verdict(verdict)


def test_the_paired_estimate_is_where_the_differences_sum_to_zero():
    estimates = [verdict_on(*WORKED[row][:2]).speedup.estimate for row in (3, 4)]
    assert estimates == pytest.approx([2.610, 1.629], abs=6e-4)


def test_an_arm_that_is_a_quarter_sooner_on_every_order_is_seen_by_the_paired_test():
    control = [500, 1000, 1500, 2000, 2500, 3000, 3500, 4000]
    assert verdict_on([takeoff * 3 // 4 for takeoff in control], control).p_value == 1 / 256


def test_a_branch_with_no_partner_brings_back_the_rank_sum_and_says_so():
    verdict = verdict_on([500] * 6, [2000] * 7)
    assert verdict.test == "rank_sum" and "not paired" in " ".join(verdict.notes)


def test_an_arm_that_diverged_is_not_led_by_its_speed():
    verdict = verdict_on(["diverged", *[500] * 7], [2000] * 8)
    assert verdict.reading == "unclear" and state_verdict(verdict).startswith("fix: FAIL")


TAKEOFF = st.one_of(st.integers(1, CAP // 500).map(lambda n: 500 * n), st.just(math.inf))


@settings(max_examples=60)
@given(
    st.lists(st.tuples(TAKEOFF, TAKEOFF), min_size=2, max_size=9), st.sampled_from([0.5, 1, 1.7])
)
def test_the_paired_p_is_that_of_brute_force_and_of_scipy(pairs, ratio):
    differences = [
        math.log(min(control / min(ratio, 1), CAP)) - math.log(min(treated * max(ratio, 1), CAP))
        for treated, control in pairs
    ]
    flips = itertools.product((1, -1), repeat=len(pairs))
    brute = np.mean([np.dot(signs, differences) >= sum(differences) - 1e-9 for signs in flips])
    scipys = stats.permutation_test(
        (np.array(differences),),
        lambda sample, axis: sample.sum(axis).round(9),
        permutation_type="samples",
        alternative="greater",
    )
    treated, control = np.array(pairs, float).T
    ours = p_of_ratio(Takeoffs(treated, control, CAP, np.arange(len(pairs))), ratio)
    assert ours == pytest.approx(brute) and ours == pytest.approx(scipys.pvalue)


def test_beyond_24_pairs_seeded_draws_come_close_to_the_binomial():
    signs = np.array([1.0] * 20 + [-1.0] * 10)
    assert sign_flip_p(signs) == sign_flip_p(signs)
    assert sign_flip_p(signs) == pytest.approx(stats.binom.sf(19, 30, 0.5), abs=0.005)
