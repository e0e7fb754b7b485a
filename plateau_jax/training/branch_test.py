"""Runs a branch test on the engine: finds its start, trains, concludes and writes."""

import functools
import os
import shutil
from collections.abc import Callable, Sequence

from plateau_jax import devices, keys
from plateau_jax.engine import checkpoints
from plateau_jax.engine.stopping import Stopper
from plateau_jax.report.progress import Watcher, say
from plateau_jax.report.reasons import with_reasons
from plateau_jax.report.summary import name_origin
from plateau_jax.report.text import Preview
from plateau_jax.store.formats import to_json
from plateau_jax.store.run_folder import Publisher
from plateau_jax.training import jobs
from plateau_jax.training.across_seeds import run_looks
from plateau_jax.training.baseline import choose_start, with_baseline
from plateau_jax.training.branching import RunningTest
from plateau_jax.training.catalogue import Catalogue, with_borrowed
from plateau_jax.training.spec import Spec
from plateau_jax.training.start import Start
from plateau_jax.verdict.conclude import conclude
from plateau_jax.verdict.curves import join_curves
from plateau_jax.verdict.looks import useful_looks
from plateau_jax.verdict.results import BranchPoint, Result, RunState


def run_test(
    spec: Spec,
    stopper: Stopper,
    watch: Watcher,
    publish: Publisher,
    run: Callable[[RunningTest], Result] | None = None,
) -> None:
    """Runs a test, or what is left of it. `watch` gets its records at each save.

    A search passes its own `run`, which trains the branches and concludes.
    """
    folder = spec.folder
    jobs.announce(jobs.title(spec.experiment))
    folder.check(spec.job)
    if folder.path.is_dir() and folder.is_finished and not os.access(folder.path, os.W_OK):
        return
    with folder.claim(spec.job):
        if folder.is_finished:
            watch(join_curves(folder.curves(repair=True)))
        else:
            folder.require_saves()
            test = RunningTest(spec, stopper, watch)
            result = (run or _run)(test)
            folder.finish(result, list(test.source().curves.values()), publish)
        # The final weights are kept apart.
        for spent in (folder.saves, folder.pilots, *folder.path.glob("*/[0-9]*/resume")):
            shutil.rmtree(spent, ignore_errors=True)


def _run(test: RunningTest) -> Result:
    """Restores the start, trains every branch, and concludes."""
    spec = test.spec
    jobs.begin(spec, test.program(_planned_seeds(spec), spec.job["arms"]))
    if spec.is_across_seeds:
        run_looks(test)
    else:
        start = find_branch_point(test)
        test.train({start.seed: start}, spec.job["arms"], spec.folder, keeper(spec, start))
    return with_reasons(conclude(test.source()))


def keeper(spec: Spec, start: Start) -> Callable[[], None]:
    """Returns a function that copies the start into the folder, so that it outlasts the cache."""
    say(f"Branching from {name_origin(start.point)}: {start.point.reason}.")
    kept = checkpoints.Store(spec.folder.branch_point)
    return functools.partial(kept.save, start.update, start.arrays, to_json(start.point))


def find_branch_point(test: RunningTest) -> Start:
    """Returns the shared checkpoint: the folder's own copy, the one named, or a baseline's."""
    spec = test.spec
    kept = checkpoints.Store(spec.folder.branch_point).newest()
    if kept:
        arrays, point = kept
        return Start.restored(spec.folder.parse(BranchPoint, point), arrays)
    if spec.start:
        return with_borrowed(spec.start, spec.borrowed)

    def read(baseline: Catalogue) -> Start:
        return with_borrowed(choose_start(baseline, spec.experiment), spec.borrowed)

    return with_baseline(spec, test.stopper, read, meanwhile=test.compile_ahead)


def _planned_seeds(spec: Spec) -> Sequence[int]:
    """Returns a stand-in for each start of the test's first program."""
    if not spec.is_across_seeds:
        return [1]
    count = len(spec.starts or spec.experiment.baseline.seeds)
    if spec.looks:
        count = min(useful_looks(len(spec.arms)))
    return range(1, count + 1)


def preview_test(test: RunningTest, *plan: str) -> Preview:
    """Says what the test would do and cost. Fresh weights stand in for the checkpoint's."""
    spec, experiment = test.spec, test.spec.experiment
    jobs.announce(jobs.title(experiment))
    params, optimizer = devices.run_once(lambda: experiment.init(keys.root("weights")))
    point = BranchPoint("", None, 0, RunState.ON_PLATEAU, "", "")
    points = dict.fromkeys(_planned_seeds(spec), point)
    job = test.job(points, spec.job["arms"], spec.folder)
    state = job.program.shared_state(params, optimizer, dict.fromkeys(spec.borrowed, params))
    baseline = experiment.baseline
    seeds = "1, 2, 3 and so on" if spec.looks else list(baseline.seeds)
    trained = f"seeds {seeds} to update {baseline.branch_at:,}, trained first unless cached"
    more = [f"Checkpoint: {', '.join(map(str, spec.starts)) or trained}"]
    if spec.looks:
        more.append(
            f"The time is for the first look. The test may continue to {spec.looks[-1]} seeds."
        )
    return jobs.preview(spec, job, state, *more, *plan)
