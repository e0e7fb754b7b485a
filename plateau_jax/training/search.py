"""Runs a search on the engine: a short test for each round of the race, then one of the winner.

Each round and each look has a folder with its saves. A search that resumes goes through them all
again, and finds the finished ones there.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from plateau_jax.engine import checkpoints
from plateau_jax.engine.stopping import Stopper
from plateau_jax.levers.arms import Arm
from plateau_jax.report.changes import describe_change
from plateau_jax.report.progress import say
from plateau_jax.report.reasons import with_reasons
from plateau_jax.report.text import Preview
from plateau_jax.training import jobs
from plateau_jax.training.across_seeds import find_starts, run_looks
from plateau_jax.training.branch_test import find_branch_point, keeper, preview_test
from plateau_jax.training.branching import RunningTest
from plateau_jax.training.seed_starts import name_passed_over, require_enough
from plateau_jax.training.spec import Spec
from plateau_jax.training.start import Start
from plateau_jax.verdict import race
from plateau_jax.verdict.conclude import conclude
from plateau_jax.verdict.curves import CONTROL, BranchId
from plateau_jax.verdict.looks import next_look
from plateau_jax.verdict.results import SearchResult
from plateau_jax.verdict.source import Source


class _Round(RunningTest):
    """One round of the race. It has one control, and no manipulation check or retention."""

    title = "Race"
    measures = ()
    next_legs = staticmethod(race.next_legs)

    def __init__(self, search: Spec, stopper: Stopper, arms: Sequence[str], orders: range) -> None:
        spec = dataclasses.replace(
            search,
            experiment=search.experiment.override({"test.keep_every": 0, "test.retention": 0}),
            arms=[arm for arm in search.arms if arm.label in arms],
            job={"arms": list(arms)},
            orders=orders,
        )
        super().__init__(spec, stopper)

    def _branches(self, seeds: Iterable[Any], arms: Sequence[str]) -> list[BranchId]:
        control, *others = super()._branches(seeds, arms)
        return [control, *(branch for branch in others if branch.arm != CONTROL)]

    def _show(self, *_: Any) -> None:
        """Shows nothing, as the search's own curves are those of the confirmation."""


def run_search(test: RunningTest) -> SearchResult:
    """Races the arms, and then turns `test` into a test of the winner alone."""
    spec, stopper = test.spec, test.stopper
    plan = [range(*ends) for ends in spec.job["rounds"]]
    first = _Round(spec, stopper, spec.job["arms"], plan[0])
    jobs.begin(spec, first.program([1], spec.job["arms"]))
    start = _find_race_start(test)
    keep = keeper(spec, start)

    def train_round(arms: Sequence[str], orders: range) -> Source:
        number = plan.index(orders) + 1
        say(f"Round {number} of {len(plan)}: {len(arms)} arms, on {len(orders)} data order(s).")
        each = _Round(spec, stopper, arms, orders)
        each.train({start.seed: start}, arms, spec.folder.round(number), keep)
        test.timings += each.timings
        return each.source()

    rounds = race.race(spec.job["arms"], plan, train_round)
    ranking = race.rank(rounds)
    say(f"The race's winner is {ranking[0]}. Testing it against controls, on new data.")
    winner = [arm for arm in spec.arms if arm.label == ranking[0]]
    test.spec = dataclasses.replace(spec, arms=winner, job={**spec.job, "arms": ranking[:1]})
    if spec.is_across_seeds:
        run_looks(test)
    else:
        _run_looks_at_orders(test, start, keep)
    result = with_reasons(conclude(test.source()))
    change = _describe_change(test.spec.arms[0], result.doses[ranking[0]])
    return SearchResult(
        **vars(result), winner=ranking[0], ranking=ranking, rounds=rounds, change=change
    )


def _find_race_start(test: RunningTest) -> Start:
    """Across seeds, the race takes the first stuck seed, and the winner's test leaves it out."""
    spec = test.spec
    if not spec.is_across_seeds:
        return find_branch_point(test)
    if checkpoints.Store(spec.folder.branch_point).updates():
        start = find_branch_point(test)
    else:
        stuck, others = find_starts(test, 1 if test.looks else None)
        if not (stuck and test.looks):
            reasons = ["One more seed is needed for the race.", *map(name_passed_over, others)]
            require_enough(max(len(stuck) - 1, 0), reasons, arms=1, looks=None)
        start = next(iter(stuck.values()))
    seed = 1 if start.seed is None else start.seed
    test.passed_over[seed] = (
        f"Seed {seed} chose the winner, so it is left out of the winner's test."
    )
    return start


def _run_looks_at_orders(test: RunningTest, start: Start, keep: Callable[[], None]) -> None:
    """Trains the winner and controls on more data orders, until a look decides or none is left."""
    orders, taken = test.spec.orders, 0
    assert orders and test.looks
    for number, count in enumerate(test.looks, 1):
        test.spec = dataclasses.replace(test.spec, orders=orders[taken:count])
        test.train({start.seed: start}, test.spec.job["arms"], test.spec.folder.look(number), keep)
        taken = count
        if next_look(test.source()) is None:
            return


def _describe_change(arm: Arm, doses: dict[str, Any]) -> str:
    summaries = {
        lever.name: (inspect.getdoc(type(lever)) or "").partition("\n\n")[0] for lever in arm.levers
    }
    return describe_change(doses, summaries, arm.until)


def preview_search(spec: Spec, stopper: Stopper) -> Preview:
    plan = [range(*ends) for ends in spec.job["rounds"]]
    draws = "seeds" if spec.is_across_seeds else "data orders"
    looks = f"up to {spec.looks[-1]}" if spec.looks else "the other"
    return preview_test(
        _Round(spec, stopper, spec.job["arms"], plan[0]),
        f"The time is for the first of {len(plan)} round(s), if nothing takes off. Data orders in "
        f"each round: {', '.join(str(len(orders)) for orders in plan)}.",
        f"The winner is then tested on {looks} new {draws}.",
    )
