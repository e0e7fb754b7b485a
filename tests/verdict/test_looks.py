"""Looks and Holm's method, on simulated takeoffs that have ties and censoring.

`pytest -n0 -s -m slow tests/verdict/test_looks.py` prints the rates of `docs/statistics.md`.
"""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from endings import table_test, verdicts_of

from plateau_jax.verdict.looks import LOOKS, holm, next_look

CAP, EVERY = 4000, 125


def run(arms, control, looks=LOOKS):
    """Takes seeds as a job does: an arm gets those of a look only if it is still undecided."""
    if not looks:
        return verdicts_of(table_test(arms, control, CAP, EVERY, across_seeds=True))
    seen = dict.fromkeys(arms, 0)
    while True:
        so_far = {arm: takeoffs[: seen[arm]] for arm, takeoffs in arms.items()}
        test = table_test(so_far, control[: max(seen.values())], CAP, EVERY, True, looks)
        look = next_look(test)
        if look is None:
            return verdicts_of(test)
        seen |= dict.fromkeys(look.arms, look.draws)


def draw(rng, speedups, seeds=18):
    """Log-normal takeoffs on the evaluation grid. About one control in five is censored."""
    own_wait = 2200 * rng.lognormal(0, 0.6, seeds)

    def observe(speedup):
        waits = np.ceil(own_wait * rng.lognormal(0, 0.25, seeds) / speedup / EVERY) * EVERY
        return [int(wait) if wait <= CAP else None for wait in waits]

    return {f"arm{n}": observe(speedup) for n, speedup in enumerate(speedups)}, observe(1)


def test_holm_by_hand():
    found = holm({"a": 0.01, "b": 0.04, "c": 0.03, "d": 0.005}, 0.05)
    assert [found[name][1] for name in "abcd"] == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert [found[name][0] for name in "abcd"] == pytest.approx([0.05 / 3, 0.025, 0.025, 0.0125])


def test_an_arm_stops_at_the_first_look_that_decides_it():
    control = [2000 + 125 * (seed % 5) for seed in range(18)]
    (fast,) = run({"fix": [500] * 18}, control)
    assert (fast.outcome, fast.seeds, fast.p_value) == ("pass", 6, 1 / 64)
    assert (fast.p_family, fast.confidence) == pytest.approx((3 / 64, 1 - 0.1 / 3))
    (late,) = run({"fix": [2500, *[500] * 17]}, control)
    assert (late.outcome, late.seeds) == ("pass", 12)
    (slow,) = run({"fix": [3500] * 18}, control)
    assert (slow.outcome, slow.reading, slow.seeds) == ("fail", "harms", 6)
    (mixed,) = run({"fix": [1000, 4000] * 9}, control)
    assert (mixed.outcome, mixed.reading, mixed.seeds) == ("inconclusive", "unclear", 18)


def test_across_seeds_holms_method_decides_the_outcome():
    control, fix = [2000] * 7, [2125, 1000, 1000, 1000, 1000, 1000, 1000]
    (alone,) = run({"fix": fix}, control, looks=None)
    assert (alone.outcome, alone.p_value, alone.confidence) == ("pass", 2 / 128, 0.9)
    among = run({"fix": fix, "a": control, "b": control, "c": control}, control, looks=None)[0]
    assert (among.outcome, among.p_value, among.p_family) == ("inconclusive", 2 / 128, 8 / 128)


def test_seeds_too_few_for_holms_level_are_no_fail():
    verdicts = run({"a": [500] * 5, "b": [500] * 5}, [2000] * 5, looks=None)
    assert {v.outcome for v in verdicts} == {"inconclusive"}


def test_a_pass_does_not_rest_on_harm_that_the_cap_hides():
    (verdict,) = run({"fix": [1000] * 6 + [None]}, [2000] * 6 + [3875], looks=None)
    assert (verdict.reading, verdict.p_value, verdict.cause) == ("unclear", 2 / 128, "hidden_harm")
    assert verdict.outcome == "inconclusive" and "on seed 7" in verdict.reason
    (verdict,) = run({"fix": [1000] * 11 + [None]}, [2000] * 11 + [3875], looks=None)
    assert verdict.outcome == "pass"


def test_more_orders_of_one_seed_do_not_outvote_the_seeds_that_lost_the_skill():
    source = table_test({"fix": [(500, 0.9)] * 2 + [500] * 5}, [2000] * 7, CAP, EVERY, True)
    table = dict(source.table)
    for branch, order in itertools.product([b for b in source.table if b.seed == 3], range(11, 17)):
        table[branch._replace(order=order)] = dataclasses.replace(table[branch], order=order)
    for each in (source, dataclasses.replace(source, table=table)):
        (verdict,) = verdicts_of(each)
        assert (verdict.cause, verdict.p_value, verdict.seeds) == ("not_retained", 1 / 128, 7)


def half_and_half(rng):
    return [rng.choice([0.5, 2], 18)]


# The speed-up of each arm, by seed if it varies; the looks; the arms that must not pass.
NULLS = {
    "looks": (lambda _: [1], LOOKS, slice(None)),
    "helps half, harms half": (half_and_half, LOOKS, slice(None)),
    "Holm, one look": (lambda _: [1, 1, 1], None, slice(None)),
    "Holm and looks, beside an arm that helps": (lambda _: [1, 1, 3], LOOKS, slice(2)),
}
SIZES = [60, pytest.param(1000, marks=pytest.mark.slow)]


def margin(rate, trials):
    return 2 * math.sqrt(rate * (1 - rate) / trials)


@pytest.mark.parametrize("trials", SIZES)
@pytest.mark.parametrize("name", NULLS)
def test_false_passes_are_at_most_one_in_twenty(name, trials):
    speedups, looks, useless = NULLS[name]
    rng = np.random.default_rng(0)
    passes, helps = [], []
    for _ in range(trials):
        verdicts = run(*draw(rng, speedups(rng), 18 if looks else 8), looks)[useless]
        passes.append(any(verdict.outcome == "pass" for verdict in verdicts))
        helps.append(any(verdict.reading == "helps" for verdict in verdicts))
    print(f"\n{name}: {np.mean(passes):.3f} pass, and {np.mean(helps):.3f} read as helping")
    most = 0.05 + margin(0.05, trials)
    assert np.mean(passes) <= np.mean(helps) <= most


@pytest.mark.parametrize("trials", SIZES)
@pytest.mark.parametrize("name", ["3 orders", "8 orders", "looks"])
def test_the_interval_covers_the_true_speedup(name, trials):
    rng = np.random.default_rng(1)
    covered, found = [], []
    for _ in range(trials):
        if name == "looks":
            (verdict,) = run(*draw(rng, [1.5]))
        else:
            test = table_test(*draw(rng, [1.5], int(name[0])), CAP, EVERY)
            (verdict,) = verdicts_of(test)
        covered.append((verdict.speedup.low or 0) <= 1.5 <= (verdict.speedup.high or math.inf))
        found.append(verdict.reading == "helps")
    print(f"\n{name}: coverage {np.mean(covered):.3f}, power {np.mean(found):.3f}")
    assert np.mean(covered) >= 0.9 - margin(0.9, trials)
    assert name == "3 orders" or np.mean(found) > 0.5  # so the intervals are not just wide
