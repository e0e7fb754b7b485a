import itertools
import math

import numpy as np
import pytest
from endings import DIVERGED, judge, judge_all, side

from plateau_jax.analysis.verdict import rerun_spread

EARLY, LATE, NEVER = [1000, 750, 2500], [9000, 9250, 13_500], [None] * 3


def ending_at(final, takeoffs):
    return [(takeoff, final) for takeoff in takeoffs]


OUTCOMES = {
    "a control diverged": ([DIVERGED, 1, 2], [DIVERGED, 8, 9], {}, "void", "control diverged"),
    "a treated branch diverged": ([1, 2, DIVERGED], LATE, {"undelivered": "x"}, "fail", "order 3"),
    "not delivered": ([1, 2], [8, 9], {"undelivered": "no dose"}, "not_delivered", "no dose"),
    "two a side": ([1, 2], [8, 9], {}, "inconclusive", "--orders"),
    "two on one side": ([1, 2], list(range(3, 20)), {}, "inconclusive", "--orders"),
    "nobody took off": (NEVER, NEVER, {}, "inconclusive", "--cap"),
    "one treated branch censored": ([1, 2, None], NEVER, {}, "inconclusive", "too short"),
    "censored, but already beaten": ([1, 2, None], [5, None, None], {}, "fail", "not clearly"),
    "later": (LATE, EARLY, {}, "fail", "later than the control on every order"),
    "never, beside controls that did": (NEVER, LATE, {}, "fail", "later than the control"),
    "one overlap": ([1, 2, 6], [5, 7, 8], {}, "fail", "not clearly"),
    "a tie at the border": ([1, 2, 3], [3, 4, None], {}, "fail", "not clearly"),
    "all tied": ([4, 4, 4], [4, 4, 4], {}, "fail", "not clearly"),
    "no retention check": (EARLY, LATE, {"floor": None}, "inconclusive", "no retention check"),
    "the post's repeats": (EARLY, LATE, {}, "pass", "median takeoff 1,000 against 9,250"),
    "ties within a side": ([2, 2, 2], [5, 5, 5], {}, "pass", "sooner"),
    "censored controls": (EARLY, NEVER, {}, "pass", "1,000 against 20,000 or later"),
    "exactly at the floor": (ending_at(0.95, EARLY), LATE, {}, "pass", "stayed"),
    "a second level": (
        ending_at(0.77, EARLY),
        ending_at(0.77, LATE),
        {},
        "inconclusive",
        "--retention_floor",
    ),
    "a second level, with a lower floor": (
        ending_at(0.77, EARLY),
        LATE,
        {"floor": 0.7},
        "pass",
        "",
    ),
    "fell back": ([1, 2, (3, 0.2)], ending_at(0.77, LATE), {}, "fail", "did not stay"),
    "under the floor alone": ([1, 2, (3, 0.944)], LATE, {}, "fail", "but 1 of 3 treated"),
    "just under the floor": ([1, 2, (3, 0.9499)], LATE, {}, "fail", "order 3 ended at 0.949"),
    "a floor under the threshold": (ending_at(0.2, EARLY), LATE, {"floor": 0}, "fail", "did not"),
    "half the controls are not most": (
        [1, 2, 3, (4, 0.9)],
        [7, 8, (9, 0.9), (9, 0.9)],
        {},
        "fail",
        "but 1 of 4 treated branches missed",
    ),
    "one in five may miss": ([1, 2, 3, 4, (5, 0.5)], [6, 7, 8, 9, 10], {}, "pass", "at 0.500"),
    "two in five may not": ([1, 2, 3, (4, 0.5), (5, 0.5)], [6, 7, 8, 9, 10], {}, "fail", "2 of 5"),
}


@pytest.mark.parametrize(
    ("treated", "control", "options", "outcome", "words"), OUTCOMES.values(), ids=list(OUTCOMES)
)
def test_outcome(treated, control, options, outcome, words):
    verdict = judge(treated, control, **options)
    assert verdict.outcome == outcome
    assert words in verdict.reason


def test_the_skill_is_said_to_stay_only_if_none_missed_and_to_be_lost_only_if_one_fell_back():
    assert "stay" not in judge([1, 2, 3, 4, (5, 0.1)], [6, 7, 8, 9, 10]).reason
    assert "stay" not in judge([1, 2, (3, 0.94)], LATE).reason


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


@pytest.mark.parametrize(("stuck_controls", "retained"), [(0, False), (1, True)])
def test_stuck_treated_branches_miss_only_beyond_the_controls_share(stuck_controls, retained):
    control = [20] * (8 - stuck_controls) + [None] * stuck_controls
    assert judge([1] * 6 + [None] * 2, control).retained is retained


def test_retained_is_none_with_nothing_to_check():
    assert judge(EARLY, LATE, floor=None).retained is None
    assert judge(NEVER, NEVER).retained is None
    assert judge(NEVER, LATE).retained is False


def test_p_family_counts_the_arms_and_leaves_the_outcome():
    verdict = judge(EARLY, LATE, arms=7)
    assert (verdict.outcome, verdict.p_family) == ("pass", pytest.approx(0.35))
    assert judge(LATE, EARLY, arms=7).p_family == 1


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


def test_the_spread_of_reruns_is_the_most_that_one_order_is_known_to_have_moved():
    assert rerun_spread(side("fix", [900, 2000, None]), side("control", [1000, 1500, None])) == 500
    assert rerun_spread(side("fix", [900, None]), side("control", [1000, 18_000])) == 2000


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
    assert verdict.outcome == ("pass" if held else "fail")


@pytest.mark.parametrize("orders", [3, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("every", "cap"), [(1, math.inf), (1000, 14_000)], ids=["exact", "coarse"])
def test_useless_arms_pass_no_more_often_than_p_says(orders, every, cap, monkeypatch):
    # No outcome depends on the intervals, which would take most of the time.
    monkeypatch.setattr("plateau_jax.analysis.reading.least_speedup", lambda *_: None)
    monkeypatch.setattr("plateau_jax.analysis.reading.paired_estimate", lambda *_: None)
    trials, arms = 1000, 7
    waits = np.random.default_rng(orders).lognormal(9.3, 0.3, (trials, 1 + arms, orders))
    takeoffs = np.where(waits > cap, None, np.ceil(waits / every) * every)
    screens = [judge_all(treated, control) for control, *treated in takeoffs]
    one = np.mean([screen[0].outcome == "pass" for screen in screens])
    family = np.mean([any(v.p_family <= 0.05 for v in screen) for screen in screens])
    uncorrected = np.mean([any(v.outcome == "pass" for v in screen) for screen in screens])
    print(f"\n{orders} orders, every {every}: {one=:.3f} {uncorrected=:.3f} {family=:.3f}")
    bar = 0.05 + 3 * math.sqrt(0.05 * 0.95 / trials)
    assert 0 < one <= bar and family <= bar < uncorrected
    if (orders, every) == (3, 1):
        assert uncorrected == pytest.approx(0.2, abs=0.04)


def test_a_branch_that_diverged_leaves_the_gain_unknown():
    assert set(vars(judge([1000, DIVERGED, 1200], LATE).gain).values()) == {(None, None)}
