import itertools

import pytest
from endings import DIVERGED, judge

from plateau_jax.verdict.rules import fewest_orders

EARLY, LATE, NEVER = [1000, 750, 2500], [9000, 9250, 13_500], [None] * 3


def ending_at(final, takeoffs):
    return [(takeoff, final) for takeoff in takeoffs]


OUTCOMES = {
    "a control diverged": ([DIVERGED, 1, 2], [DIVERGED, 8, 9], {}, "void", "control_diverged"),
    "a treated branch diverged": (
        [1, 2, DIVERGED],
        LATE,
        {"undelivered": "x"},
        "fail",
        "arm_diverged",
    ),
    "not delivered": ([1, 2], [8, 9], {"undelivered": "x"}, "not_delivered", "not_delivered"),
    "two a side": ([1, 2], [8, 9], {}, "inconclusive", "too_few_branches"),
    "two on one side": ([1, 2], list(range(3, 20)), {}, "inconclusive", "too_few_branches"),
    "nobody took off": (NEVER, NEVER, {}, "inconclusive", "short_runs"),
    "one treated branch censored": ([1, 2, None], NEVER, {}, "inconclusive", "short_runs"),
    "later": (LATE, EARLY, {}, "fail", "later"),
    "never, beside controls that did": (NEVER, LATE, {}, "fail", "later"),
    "one overlap": ([1, 2, 6], [5, 7, 8], {}, "inconclusive", "not_sooner"),
    "a tie at the border": ([1, 2, 3], [3, 4, None], {}, "inconclusive", "not_sooner"),
    "within a few percent": ([100, 103, 101], [102, 99, 104], {}, "fail", "no_gain"),
    "no retention check": (EARLY, LATE, {"floor": None}, "inconclusive", "no_retention_check"),
    "the post's repeats": (EARLY, LATE, {}, "pass", "retained"),
    "ties within a side": ([2, 2, 2], [5, 5, 5], {}, "pass", "retained"),
    "censored controls": (EARLY, NEVER, {}, "pass", "retained"),
    "exactly at the floor": (ending_at(0.95, EARLY), LATE, {}, "pass", "retained"),
    "a second level": (
        ending_at(0.77, EARLY),
        ending_at(0.77, LATE),
        {},
        "inconclusive",
        "floor_out_of_reach",
    ),
    "a lower floor": (ending_at(0.77, EARLY), LATE, {"floor": 0.7}, "pass", "retained"),
    "fell back": ([1, 2, (3, 0.2)], ending_at(0.77, LATE), {}, "fail", "not_retained"),
    "under a floor that controls reach": ([1, 2, (3, 0.944)], LATE, {}, "fail", "not_retained"),
    "a floor under the threshold": (
        ending_at(0.2, EARLY),
        LATE,
        {"floor": 0},
        "fail",
        "not_retained",
    ),
    "one in five may miss": (
        [1, 2, 3, 4, (5, 0.5)],
        [6, 7, 8, 9, 10],
        {},
        "pass",
        "mostly_retained",
    ),
    "two may not": ([1, 2, 3, (4, 0.5), (5, 0.5)], [6, 7, 8, 9, 10], {}, "fail", "not_retained"),
}


@pytest.mark.parametrize(
    ("treated", "control", "options", "outcome", "cause"), OUTCOMES.values(), ids=list(OUTCOMES)
)
def test_outcome(treated, control, options, outcome, cause):
    verdict = judge(treated, control, **options)
    assert (verdict.outcome, verdict.cause) == (outcome, cause)


def test_three_against_three_passes_exactly_where_the_posts_rule_does():
    sides = list(itertools.combinations_with_replacement([1, 2, 3, 4, None], 3))
    for treated, control in itertools.product(sides, repeat=2):
        rule = None not in treated and all(c is None or max(treated) < c for c in control)
        verdict = judge(treated, control)
        assert (verdict.outcome == "pass") == (verdict.p_value == 0.05) == verdict.separated == rule


def test_more_orders_pass_without_complete_separation():
    verdict = judge([1, 2, 3, 4, 7], [5, 6, 8, 9, 10])
    assert (verdict.outcome, verdict.separated) == ("pass", False)
    assert verdict.p_value == pytest.approx(4 / 252)


def test_retained_is_none_with_nothing_to_check():
    assert judge(EARLY, LATE, floor=None).retained is None
    assert judge(NEVER, NEVER).retained is None


def test_several_arms_share_the_five_percent():
    verdict = judge(EARLY, LATE, arms=7)
    assert (verdict.outcome, verdict.cause) == ("inconclusive", "unconfirmed")
    assert verdict.separated and verdict.p_family == pytest.approx(0.35)
    assert judge(LATE, EARLY, arms=7).reading == "harms"


@pytest.mark.parametrize(("arms", "orders"), [(1, 3), (2, 4), (3, 4), (4, 5), (12, 5), (24, 9)])
def test_the_default_orders_are_the_fewest_at_which_an_arm_can_pass(arms, orders):
    assert fewest_orders(arms) == orders
    outcomes = [judge([10] * n, [1000] * n, arms=arms).outcome for n in (orders - 1, orders)]
    assert outcomes == ["inconclusive", "pass"]


@pytest.mark.parametrize(
    ("treated", "control", "updates", "ratio"),
    [
        (EARLY, LATE, (8250, 8250), (9.25, 9.25)),
        (EARLY, [9000, 9250, None], (8250, 8250), (9.25, 9.25)),
        (EARLY, [9000, None, None], (19_000, None), (20, None)),
        (NEVER, [4000, 5000, 6000], (None, -15_000), (0, 0.25)),
        (NEVER, NEVER, (None, None), (0, None)),
        ([1000, 3000], [5000, None], (10_500, None), (6.25, None)),
    ],
)
def test_the_gain_is_of_medians_with_bounds_where_censored(treated, control, updates, ratio):
    gain = judge(treated, control).gain
    assert (gain.updates, gain.ratio) == (updates, ratio)


def test_the_gain_in_tokens_charges_for_longer_rows():
    gain = judge([1000] * 3, [1500] * 3).gain
    assert (gain.ratio.low, gain.tokens, gain.token_ratio.low) == (1.5, (-5000, -5000), 0.75)


def test_end_accuracies_separate_in_the_posts_graded_muon_test_which_has_no_takeoff():
    muon, control = ([(None, a) for a in s] for s in ([0.738, 0.746, 0.741], [0.506, 0.517, 0.51]))
    verdict = judge(muon, control)
    assert verdict.outcome == "inconclusive"
    assert vars(verdict.finals) == {
        "treated": (0.738, 0.746),
        "control": (0.506, 0.517),
        "separated": True,
    }
    assert not judge(EARLY, LATE).finals.separated
    assert judge([1, 2, DIVERGED], LATE).finals is None


# Takeoffs by data order, as E. Dmitriev's post prints them, and whether its timing rule held.
NOISE_CONTROL, HALVES_CONTROL = [11_250, 11_750, 16_000], [13_500, 11_500, 13_250]
POST = {
    "repeats, width 256": ([2750] * 3, [24_750, 28_500, None], True),
    "muon": ([3750, 5000, 4250], [11_000, 8500, 15_250], True),
    "fresh AdamW 3e-4": (NEVER, [11_000, 8500, 15_250], False),
    "ramp": ([6500, 7000, 7250], [10_250, 10_500, 18_000], True),
    "weight noise 1e-3": ([11_000, 18_750, 11_000], NOISE_CONTROL, False),
    "weight noise 3e-3": ([12_000, 11_750, 19_250], NOISE_CONTROL, False),
    "constant weight noise": ([12_250, 11_250, 13_750], NOISE_CONTROL, False),
    "score noise 0.5": ([17_000, 11_750, 16_750], NOISE_CONTROL, False),
    "score noise 1.0": ([20_250, 13_000, 10_750], NOISE_CONTROL, False),
    "attention dropout": ([17_000, 13_500, 13_000], NOISE_CONTROL, False),
    "shrink and perturb": ([18_250, 13_500, 22_250], NOISE_CONTROL, False),
    "copy half 10x": (NEVER, HALVES_CONTROL, False),
    "copy half 3x": ([13_750, 25_250, 19_750], HALVES_CONTROL, False),
    "match half 10x": ([None, 19_500, 21_750], HALVES_CONTROL, False),
    "swapped copy half": ([5750, 6500, 5500], HALVES_CONTROL, True),
    "swapped match half": ([6750, 7750, 7250], HALVES_CONTROL, True),
    "swapped all": ([3500, 3750, 3750], HALVES_CONTROL, True),
    "denser restatements": ([13_000, 13_000, 15_000], [15_000, 14_000, 14_000], False),
    "reused words": (NEVER, [15_000, 14_000, 14_000], False),
}


@pytest.mark.parametrize(("treated", "control", "held"), POST.values(), ids=list(POST))
def test_p_reaches_the_bar_exactly_where_the_posts_timing_rule_held(treated, control, held):
    verdict = judge(treated, control)
    assert (verdict.p_value <= 0.05) == verdict.separated == held
    assert (verdict.outcome == "pass") == held


def test_a_branch_that_diverged_leaves_the_gain_unknown():
    assert set(vars(judge([1000, DIVERGED, 1200], LATE).gain).values()) == {(None, None)}
