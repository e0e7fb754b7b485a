"""Error rates and properties of the whole verdict, on noisy curves with ties and censoring.

`pytest -n0 -s -m slow tests/verdict/test_simulations.py` prints the rates of `docs/statistics.md`.
"""

import math

import numpy as np
import pytest
from drawn import UPDATES, draw, result_on, rise

from plateau_jax.verdict.results import Origin
from plateau_jax.verdict.rules import fewest_orders

SOURCES = pytest.mark.parametrize("origin", [Origin.ENGINE, Origin.LOOP, Origin.LOGS])
RANKS = {"fail": 0, "inconclusive": 1, "pass": 2}
slow = pytest.mark.slow


def most(rate, trials):
    return rate + 2 * math.sqrt(rate * (1 - rate) / trials)


@pytest.mark.parametrize(
    ("arms", "trials"),
    [
        (1, 60),
        (6, 15),
        *(pytest.param(*size, marks=slow) for size in [(1, 2000), (6, 1000), (24, 300)]),
    ],
)
def test_at_most_one_screen_of_useless_arms_in_twenty_has_a_pass(arms, trials):
    rng, orders = np.random.default_rng(arms), fewest_orders(arms)
    passes = []
    for _ in range(trials):
        screen = {arm: draw(rng, orders) for arm in ["control", *map(str, range(arms))]}
        passes.append(any(v.outcome == "pass" for v in result_on(screen, Origin.ENGINE).verdicts))
    print(f"\n{arms} arms: {np.mean(passes):.3f} of {trials} screens have a pass")
    assert np.mean(passes) <= most(0.05, trials)


@pytest.mark.parametrize("trials", [40, pytest.param(1000, marks=slow)])
@pytest.mark.parametrize("top", [0.99, 0.96, 0.95])
def test_a_twofold_gain_hardly_ever_fails(top, trials):
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(trials):
        test = {"control": draw(rng, 3, top=top), "fix": draw(rng, 3, 2, top)}
        outcomes.append(result_on(test, Origin.ENGINE).verdicts[0].outcome)
    fails, passes = (outcomes.count(outcome) / trials for outcome in ("fail", "pass"))
    print(f"\nTop {top}: {fails:.3f} fail, and {passes:.3f} pass")
    assert fails <= (0.02 if trials > 100 else most(0.02, trials)) and passes > 0.3


@SOURCES
@pytest.mark.parametrize("trials", [25, pytest.param(500, marks=slow)])
def test_earlier_curves_never_make_an_outcome_worse(origin, trials):
    rng = np.random.default_rng(1)
    seen = set()
    for _ in range(trials):
        orders, top = rng.choice([3, 4, 7]), rng.choice([0.99, 0.9])
        control = rise(UPDATES, 3500 * rng.lognormal(0, 0.3, (orders, 1)), top)
        at = rng.uniform(1500, 6000) * rng.lognormal(0, 0.3, (orders, 1))
        outcomes = [
            result_on({"control": control, "fix": rise(UPDATES, times, top)}, origin)
            .verdicts[0]
            .outcome
            for times in (at, at * rng.uniform(0.5, 1, at.shape))
        ]
        assert RANKS[outcomes[0]] <= RANKS[outcomes[1]]
        seen.add(outcomes[0])
    assert seen == RANKS.keys()


@SOURCES
@pytest.mark.parametrize("trials", [25, pytest.param(500, marks=slow)])
def test_rounding_to_three_decimals_changes_no_outcome(origin, trials):
    rng = np.random.default_rng(2)
    seen = set()
    for _ in range(trials):
        test = {"control": draw(rng, 3), "fix": draw(rng, 3, rng.choice([0.4, 1, 3]))}
        if min(abs(values - 0.55).min() for values in test.values()) < 1e-3:
            continue  # at the threshold
        rounded = {arm: values.round(3) for arm, values in test.items()}
        exact, coarse = (result_on(each, origin).verdicts[0].outcome for each in (test, rounded))
        assert exact == coarse
        seen.add(exact)
    assert seen == RANKS.keys()
