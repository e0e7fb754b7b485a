"""The race of a search: successive halving (Karnin et al. 2013) on the time to takeoff.

Each round runs the arms that are left on new data orders, and drops the slower half. The race only
chooses an arm, and gives no p-value. The winner is then tested on orders that the race never saw.
"""

import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from plateau_jax.verdict.branch import find_takeoff
from plateau_jax.verdict.curves import TREATMENT, BranchId, Curve
from plateau_jax.verdict.legs import Leg, next_leg
from plateau_jax.verdict.results import Heat, Round, Status
from plateau_jax.verdict.source import Source
from plateau_jax.verdict.waits import cost_of_an_update

_BRANCHES_A_ROUND = 8  # with fewer arms than this, each gets more orders
_MOST_ORDERS = 4
_UNSEEN_WAIT = 1.25  # a branch that was stopped counts as this much slower than its last update

# Trains these arms on these data orders, by `next_legs`. One control runs too, on the first order.
TrainRound = Callable[[Sequence[str], range], Source]


def plan_rounds(arms: int, orders: int | None, first_order: int) -> list[range]:
    """Returns each round's data orders. By default a round has more of them as arms drop out."""
    rounds = []
    while arms > 1:
        count = orders or min(math.ceil(_BRANCHES_A_ROUND / arms), _MOST_ORDERS)
        rounds.append(range(first_order, first_order + count))
        first_order += count
        arms = math.ceil(arms / 2)
    return rounds


def race(arms: Sequence[str], plan: Sequence[range], train: TrainRound) -> list[Round]:
    """Runs the rounds. The winner is the first arm of the last round's `ranking`."""
    rounds: list[Round] = []
    heats: list[Heat] = []
    for orders in plan:
        source = train(arms, orders)
        latest = [_measure(source, branch) for branch in source.curves]
        heats += latest
        ranking = sorted(arms, key=lambda arm: _score([h for h in heats if h.arm == arm]))
        rounds.append(Round(ranking, latest))
        if not any(heat.status == Status.TOOK_OFF for heat in latest):
            break  # more rounds would only run to the cap again
        arms = ranking[: math.ceil(len(arms) / 2)]
    return rounds


def rank(rounds: Sequence[Round]) -> list[str]:
    """Returns every arm, best first: by the round that it reached, and then by its place there."""
    return list(dict.fromkeys(arm for each in reversed(rounds) for arm in each.ranking))


def next_legs(source: Source) -> list[Leg | None]:
    """Returns what each branch of a round does next, or None for one that has ended.

    A branch ends at its takeoff, or once half of the arms' branches took off sooner than it can.
    """
    heats = {branch: _measure(source, branch) for branch, curve in source.curves.items() if curve}
    waits = sorted(
        heat.wait if heat.status == Status.TOOK_OFF else math.inf
        for heat in heats.values()
        if heat.arm != source.setup.control
    )
    cutoff = waits[(len(waits) - 1) // 2] if waits else math.inf
    now = max((curve.updates[-1] for curve in source.curves.values() if curve), default=0)
    legs: list[Leg | None] = []
    for branch, curve in source.curves.items():
        rules = source.rules_of(branch)
        leg = next_leg(curve, rules, is_control=False)
        is_beaten = curve and heats[branch].wait >= cutoff and rules.metric.is_short(curve)[-1]
        has_ended = leg is None or leg.phase != TREATMENT or (curve and curve.updates[-1] < now)
        legs.append(None if has_ended or is_beaten else leg)
    return legs


def _measure(source: Source, branch: BranchId) -> Heat:
    curve: Curve = source.curves[branch]
    rules = source.rules_of(branch)
    metric = rules.metric
    takeoff = find_takeoff(curve, metric, rules.hold, by=rules.censoring_time)
    wait = float(min(curve.updates[-1], rules.censoring_time))
    status = Status.DIVERGED if curve.diverged else Status.CENSORED
    if takeoff is not None and not curve.diverged:
        # Many arms share an evaluation, so the crossing is interpolated between two.
        around = curve.until(takeoff)
        values = metric.sign * around[metric.name][-2:]
        wait = float(np.interp(metric.sign * metric.threshold, values, around.updates[-2:]))
        status = Status.TOOK_OFF
    _, cost = cost_of_an_update([curve], source.curves_of(source.branches_of(source.setup.control)))
    last = curve.last(metric.name)
    margin = 0.0 if last is None else metric.sign * (last - metric.threshold)
    return Heat(branch.arm, branch.order, status, round(cost * wait, 1), margin)


def _score(heats: Sequence[Heat]) -> tuple[bool, float, float]:
    """Returns a key by which the best arm comes first. Its mean log wait mostly decides."""
    logs = [
        math.log(max(heat.wait, 1) * (1 if heat.status == Status.TOOK_OFF else _UNSEEN_WAIT))
        for heat in heats
    ]
    has_diverged = any(heat.status == Status.DIVERGED for heat in heats)
    return has_diverged, statistics.fmean(logs), -statistics.fmean(heat.margin for heat in heats)
