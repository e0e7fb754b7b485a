"""A search on made-up curves, through the race, the looks and the verdict that a real one uses.

`pytest -n0 -s -m slow tests/verdict/test_race.py` prints the rates of the manual.
"""

import dataclasses
import math
import types

import numpy as np
import pytest
from drawn import rise

from plateau_jax.verdict import race
from plateau_jax.verdict.conclude import conclude, next_legs
from plateau_jax.verdict.curves import BranchId, Columns, Curve
from plateau_jax.verdict.looks import ORDER_LOOKS, next_look
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import ArmInfo, Origin, RunState, Setup
from plateau_jax.verdict.rules import Rules
from plateau_jax.verdict.source import Source

WAIT = 2000  # the control's median
RULES = Rules(
    Metric.accuracy(0.1), every=125, cap=3 * WAIT, retention=WAIT, stops_when_decided=True
)
UPDATES = np.arange(0, 5 * WAIT, RULES.every)
MIXED = [2, 1.4, 1.2, *[1] * 8, *[0.7] * 5]


class Trainer:
    """Stands in for the engine: it trains in lockstep, by the legs that the real code asks for."""

    blips = types.MappingProxyType({})  # by arm: an evaluation that is high by chance

    def __init__(self, speedups, spread, seed, costs=()):
        self.rng, self.spread = np.random.default_rng(seed), spread
        self.speedups = {"control": 1} | {f"arm{n}": s for n, s in enumerate(speedups)}
        self.arms = list(self.rng.permutation(list(self.speedups)[1:]))
        self.costs, self.updates, self.orders, self.rules = dict(costs), 0, [], RULES

    def source(self, arms, curves):
        arms = dict.fromkeys(arms, ArmInfo())
        facts = {"origin": Origin.ENGINE, "start": RunState.ON_PLATEAU, "looks": ORDER_LOOKS}
        return Source(curves, Setup(copy_level=0.1, arms=arms, rules=self.rules, **facts))

    def train(self, arms, orders, legs_of=race.next_legs):
        self.orders += orders
        columns = {}
        for arm in ("control", *arms):
            for order in orders[:1] if (arm, legs_of) == ("control", race.next_legs) else orders:
                at = WAIT * self.rng.lognormal(0, self.spread) / self.speedups[arm]
                columns[BranchId(arm, order)] = {
                    "update": UPDATES,
                    "accuracy": self.rng.binomial(4096, rise(UPDATES, at)) / 4096,
                    "phase": np.full(len(UPDATES), "", "U9"),
                    "train_examples": np.full(len(UPDATES), self.costs.get(arm, 1.0)),
                }
                columns[BranchId(arm, order)]["accuracy"][self.blips.get(arm, [])] = 0.9
        curves = dict.fromkeys(columns, Curve())
        while any(legs := legs_of(self.source(arms, curves))):
            for (name, curve), leg in zip(dict(curves).items(), legs, strict=True):
                if leg:
                    assert leg.until == UPDATES[len(curve)]
                    columns[name]["phase"][len(curve)] = leg.phase
                    curves[name] = Curve(Columns(columns[name])[: len(curve) + 1])
        self.updates += sum(curve.updates[-1] for curve in curves.values())
        return self.source(arms, curves)

    def race(self):
        return race.race(self.arms, race.plan_rounds(len(self.arms), None, 1), self.train)

    def search(self):
        winner = race.rank(self.race())[0]
        source = self.source([winner], {})
        while look := next_look(source):
            first = 1 + max(self.orders)
            orders = range(first, first + look.draws - len(source.draws))
            more = self.train([winner], orders, next_legs).curves
            source = dataclasses.replace(source, curves=source.curves | more)
        return conclude(source).verdicts[0]


def slack(rate, trials):
    """Two standard errors for a quick run, and none for the long one that checks the target."""
    return 2 * math.sqrt(rate * (1 - rate) / trials) * (trials < 100)


def sizes(quick):
    return pytest.mark.parametrize("trials", [quick, pytest.param(300, marks=pytest.mark.slow)])


@sizes(12)
@pytest.mark.parametrize(("spread", "target"), [(0.25, 0.97), (0.4, 0.72)])
def test_the_best_of_sixteen_arms_is_found_and_passes_in_fewer_updates(spread, target, trials):
    found, used, screened = [], 0, 0
    for seed in range(trials):
        search, screen = Trainer(MIXED, spread, seed), Trainer(MIXED, spread, seed)
        verdict = search.search()
        found.append((verdict.arm, verdict.outcome) == ("arm0", "pass"))
        assert len(set(search.orders)) == len(search.orders)  # no order is used twice
        screen.rules = dataclasses.replace(RULES, stops_when_decided=False)
        screen.train(screen.arms, range(3), next_legs)
        used, screened = used + search.updates, screened + screen.updates
    print(f"\nSpread {spread}: {np.mean(found):.3f} found, in {used / screened:.3f} of the updates")
    assert np.mean(found) >= target - slack(target, trials)
    assert used / screened <= 0.6 + 0.03 * (trials < 100)


@sizes(12)
@pytest.mark.parametrize("spread", [0.25, 0.4])
def test_the_winner_among_useless_arms_rarely_passes(spread, trials):
    passes = [Trainer([1] * 16, spread, seed).search().outcome == "pass" for seed in range(trials)]
    print(f"\nSpread {spread}: {np.mean(passes):.3f} of useless searches pass")
    assert np.mean(passes) <= 0.05 + slack(0.05, trials)


def test_a_round_does_not_wait_for_its_slow_half():
    trainer = Trainer([4, 4, 0.5, 0.5], spread=0.01, seed=0)
    source = trainer.train(trainer.arms, range(2))
    assert max(curve.updates[-1] for curve in source.curves.values()) < WAIT / 2


def test_an_arm_is_charged_for_larger_batches():
    rounds = Trainer([3, 1.5], 0.01, 0, costs={"arm0": 4.0}).race()
    assert race.rank(rounds) == ["arm1", "arm0"]


def test_the_race_ends_if_nothing_takes_off():
    trainer = Trainer([0.1] * 8, 0.01, 0)
    trainer.speedups["control"] = 0.1
    rounds = trainer.race()
    assert len(rounds) == 1 and sorted(race.rank(rounds)) == sorted(trainer.arms)


def test_one_lucky_evaluation_stops_no_rival():
    trainer = Trainer([2, 0.4], 0.01, 0)
    trainer.blips = {"arm0": 4}
    assert race.rank(trainer.race()) == ["arm0", "arm1"]
