"""Runs a test across seeds: it finds stuck seeds, and trains one program for each look.

A look's folder keeps its starts and its saves. A test that goes on after a stop goes through the
looks again, and finds the finished ones there.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from plateau_jax.commands.branching import Restored, RunningTest, restore
from plateau_jax.commands.seed_starts import is_stuck, name_passed_over, require_enough
from plateau_jax.commands.start import Catalogue, Start
from plateau_jax.commands.train import with_baseline
from plateau_jax.engine import checkpoints
from plateau_jax.report.progress import say
from plateau_jax.store.formats import to_json
from plateau_jax.store.run_folder import RunFolder
from plateau_jax.verdict.looks import MOST_SEEDS, next_look
from plateau_jax.verdict.results import BranchPoint

_SEEDS_A_BASELINE = 6


class _Found(NamedTuple):
    """The starts of one look, and why any seeds before or among them are left out."""

    stuck: dict[int, Restored]
    passed_over: dict[int, str]


def run_looks(test: RunningTest) -> None:
    """Trains branches from more seeds until every arm is decided, or there is no look left."""
    if not test.looks:
        _run_look(test, 1, None, test.spec.job["arms"])
        return
    for number in range(1, len(test.looks) + 1):
        look = next_look(test.source())
        if look is None:
            return
        _run_look(test, number, look.seeds - len(test.points), look.arms)
        if len(test.points) < look.seeds:  # no stuck seed is left
            return


def _run_look(test: RunningTest, number: int, wanted: int | None, arms: Sequence[str]) -> None:
    """Trains these arms from `wanted` more seeds, or with None, from all of the fixed ones."""
    folder = test.spec.folder.look(number)
    found = _kept(folder) or _find(test, wanted)
    test.passed_over |= found.passed_over
    if number == 1 and len(found.stuck) != wanted:
        test.looks = None  # there are no more seeds, so there is one look
        require_enough(len(found.stuck), list(found.passed_over.values()), len(arms), looks=None)
    if not found.stuck:
        return
    for reason in found.passed_over.values():
        say(reason)
    say(f"Look {number}: branching from seeds {', '.join(map(str, found.stuck))}.")
    weights = {seed: test.first_weights(start) for seed, start in found.stuck.items()}
    _keep(found, folder)
    test.train(weights, arms, folder)


def _find(test: RunningTest, wanted: int | None) -> _Found:
    """Returns the given checkpoints, or the next stuck seeds of baselines."""
    spec = test.spec
    found = _Found({}, {})
    if spec.starts:
        for number, start in enumerate(spec.starts, 1):
            seed = number if start.seed is None else start.seed
            found.stuck[seed] = restore(start, spec.borrowed)
        found.passed_over.update(map(_passed_over, spec.passed_over))
        return found

    def take(after: int, baseline: Catalogue) -> None:
        for start in baseline.each_seed():
            assert start.seed is not None
            if start.seed <= after or len(found.stuck) == wanted:
                continue
            if is_stuck(start):
                found.stuck[start.seed] = restore(start, spec.borrowed)
            else:
                found.passed_over.update([_passed_over(start)])

    if wanted is None:
        seeds = spec.experiment.baseline.seeds
        with_baseline(spec, test.stopper, functools.partial(take, -1), seeds)
        return found
    last = max([0, *test.points, *test.passed_over])
    # Baselines hold fixed sets of seeds, so that every test finds them in the cache.
    for before in range(last - last % _SEEDS_A_BASELINE, MOST_SEEDS, _SEEDS_A_BASELINE):
        if len(found.stuck) < wanted:
            seeds = tuple(range(before + 1, before + 1 + _SEEDS_A_BASELINE))
            with_baseline(spec, test.stopper, functools.partial(take, last), seeds)
    return found


def _passed_over(start: Start) -> tuple[int, str]:
    return start.seed or 0, name_passed_over(start)


def _keep(found: _Found, folder: RunFolder) -> None:
    """Stores a look's starts, so that it outlasts the cache and shows what it branched from."""
    arrays = {str(seed): start.arrays for seed, start in found.stuck.items()}
    points = [(seed, to_json(start.point)) for seed, start in found.stuck.items()]
    info = {"points": points, "passed_over": list(found.passed_over.items())}
    checkpoints.Store(folder.branch_point).save(0, arrays, info)


def _kept(folder: RunFolder) -> _Found | None:
    kept = checkpoints.Store(folder.branch_point).newest()
    if kept is None:
        return None
    arrays, info = kept
    stuck = {}
    for seed, point in info["points"]:
        stuck[seed] = Restored(folder.parse(BranchPoint, point), arrays[str(seed)])
    return _Found(stuck, dict(info["passed_over"]))
