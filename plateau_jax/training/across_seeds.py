"""Runs a test across seeds: it finds stuck seeds, and trains one program for each look.

A look's folder keeps its starts and its saves. A test that resumes after a stop goes through the
looks again, and finds the finished ones there.
"""

import functools
from collections.abc import Sequence

from plateau_jax.engine import checkpoints
from plateau_jax.report.progress import say
from plateau_jax.store.formats import to_json
from plateau_jax.training.baseline import with_baseline
from plateau_jax.training.branching import RunningTest
from plateau_jax.training.catalogue import Catalogue, with_borrowed
from plateau_jax.training.seed_starts import is_stuck, name_passed_over, require_enough
from plateau_jax.training.start import Start
from plateau_jax.verdict.looks import MOST_SEEDS, next_look
from plateau_jax.verdict.results import BranchPoint

_SEEDS_A_BASELINE = 6


def run_looks(test: RunningTest) -> None:
    """Trains branches from more seeds until every arm is decided, or there is no look left."""
    if not test.looks:
        _run_look(test, 1, None, test.spec.job["arms"])
        return
    for number in range(1, len(test.looks) + 1):
        look = next_look(test.source())
        if look is None:
            return
        _run_look(test, number, look.draws - len(test.points), look.arms)
        if len(test.points) < look.draws:  # no stuck seed is left
            return


def _run_look(test: RunningTest, number: int, wanted: int | None, arms: Sequence[str]) -> None:
    """Trains these arms from `wanted` more seeds, or with None, from all of the fixed ones."""
    folder = test.spec.folder.look(number)
    # The folder keeps its starts, so that it outlasts the cache and shows what it branched from.
    store = checkpoints.Store(folder.branch_point)
    if kept := store.newest():
        arrays, info = kept
        points = {seed: folder.parse(BranchPoint, point) for seed, point in info["points"]}
        stuck = {seed: Start.restored(point, arrays[str(seed)]) for seed, point in points.items()}
        passed_over = dict(info["passed_over"])
    else:
        stuck, others = find_starts(test, wanted)
        passed_over = {start.seed or 0: name_passed_over(start) for start in others}
    test.passed_over |= passed_over
    if number == 1 and len(stuck) != wanted:
        test.looks = None  # there are no more seeds, so there is one look
        require_enough(len(stuck), list(passed_over.values()), len(arms), looks=None)
    if not stuck:
        return
    for reason in passed_over.values():
        say(reason)
    say(f"Look {number}: branching from seeds {', '.join(map(str, stuck))}.")
    arrays = {str(seed): start.arrays for seed, start in stuck.items()}
    info = {
        "points": [(seed, to_json(start.point)) for seed, start in stuck.items()],
        "passed_over": list(passed_over.items()),
    }
    test.train(stuck, arms, folder, lambda: store.save(0, arrays, info))


def find_starts(test: RunningTest, wanted: int | None) -> tuple[dict[int, Start], list[Start]]:
    """Returns the given checkpoints or the next stuck seeds, and the seeds that are passed over."""
    spec = test.spec
    stuck: dict[int, Start] = {}
    others = list(spec.passed_over)
    for number, start in enumerate(spec.starts, 1):
        stuck[number if start.seed is None else start.seed] = with_borrowed(start, spec.borrowed)
    if stuck:
        return {seed: stuck[seed] for seed in stuck if seed not in test.passed_over}, others

    def take(after: int, baseline: Catalogue) -> None:
        for start in baseline.each_seed():
            assert start.seed is not None
            if start.seed <= after or start.seed in test.passed_over or len(stuck) == wanted:
                continue
            if is_stuck(start):
                stuck[start.seed] = with_borrowed(start, spec.borrowed)
            else:
                others.append(start)

    if wanted is None:
        with_baseline(
            spec, test.stopper, functools.partial(take, -1), spec.experiment.baseline.seeds
        )
        return stuck, others
    last = max([0, *test.points, *test.passed_over])
    # Baselines hold fixed sets of seeds, so that every test finds them in the cache.
    for before in range(last - last % _SEEDS_A_BASELINE, MOST_SEEDS, _SEEDS_A_BASELINE):
        if len(stuck) < wanted:
            seeds = tuple(range(before + 1, before + 1 + _SEEDS_A_BASELINE))
            with_baseline(spec, test.stopper, functools.partial(take, last), seeds)
    return stuck, others
