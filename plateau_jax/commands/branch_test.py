"""`branch_test`: trains treated and control branches from one stuck checkpoint."""

import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax import devices, keys
from plateau_jax.commands import jobs
from plateau_jax.commands.across_seeds import run_looks
from plateau_jax.commands.branching import Restored, RunningTest, restore
from plateau_jax.commands.runs import BranchTest, write_run
from plateau_jax.commands.seed_starts import Checkpoints
from plateau_jax.commands.spec import Arms, Spec, specify_test, with_shorthands
from plateau_jax.commands.start import Catalogue
from plateau_jax.commands.train import choose_start, with_baseline
from plateau_jax.engine import checkpoints
from plateau_jax.engine.stopping import Stopper
from plateau_jax.experiment import Experiment
from plateau_jax.report.progress import Watcher, say, watcher
from plateau_jax.report.reasons import with_reasons
from plateau_jax.report.summary import name_origin
from plateau_jax.report.text import Preview
from plateau_jax.store.formats import to_json
from plateau_jax.store.run_folder import PathLike
from plateau_jax.verdict.conclude import conclude
from plateau_jax.verdict.curves import join_curves
from plateau_jax.verdict.looks import useful_looks
from plateau_jax.verdict.results import BranchPoint, RunState


def branch_test(
    checkpoint: Checkpoints = None,
    arms: Arms = (),
    *,
    experiment: Experiment | PathLike | None = None,
    task: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    across: str = "orders",
    orders: int | None = None,
    first_order: int = 1,
    cap: int | None = None,
    retention: int | None = None,
    retention_floor: float | None = None,
    stop: str | None = None,
    out: PathLike | None = None,
    time_limit: float | str | None = None,
    tensorboard: bool = False,
    dry_run: bool = False,
) -> BranchTest | Preview:
    """Tests whether fixes end a plateau sooner than leaving it alone.

    Every arm, and the control, trains on from the same checkpoint on the same data orders. The same
    call resumes the test, or returns its result if it has finished.

    Args:
        checkpoint: A checkpoint, a `train` run to pick one from, or either's name, as in
            `"runs/mqar:seed=2,update=750"`; the path of your own Orbax checkpoint; or a
            `pj.Start` of weights in memory. Across seeds, a `train` run or a list of any of
            these. Default: a baseline is trained once and cached.
        arms: The fixes. Each is a name such as `"muon:lr=1e-3/3e-3"`, a lever, or a list of levers
            to apply together.
        experiment: An experiment, or a file that defines `experiment()`. Default: the
            checkpoint's, else the preset that `task` and `preset` name.
        task: A built-in task. Default: the only one that the arms fit, else `mqar`.
        preset: Its size. Default: `small`.
        settings: Changes to the experiment by dotted path, as in `{"evaluation.hold": 5}`.
        seeds: Those of the baseline, if one is trained. Default: `baseline.seeds`.
        across: `"seeds"` branches once from each stuck seed, to see whether a fix holds on others.
            With no checkpoint and no `seeds`, it trains as many as it takes to tell, up to 18.
        orders: How many data orders each arm runs on. Default: the fewest at which an arm can
            pass, which is 3 for one arm, 4 for up to 3 arms, and 5 for up to 12.
        first_order: The number of the first of them.
        cap: The most updates of treatment. Default: `test.cap`.
        retention: Updates of the retention check; 0 skips it. Default: `test.retention`.
        retention_floor: What a treated branch must end at. Default: `test.retention_floor`.
        stop: `"decided"` ends an arm once nothing can change its outcome. Default: `"finished"`.
        out: The run folder. Default: one under `runs/`, named by the arms and the settings.
        time_limit: When to save and stop: seconds, or text such as `"9m"`.
        tensorboard: Whether to write the curves under `tensorboard/` in the run folder too.
        dry_run: Whether only to time a few updates, and keep nothing.

    Returns:
        The finished test, with a verdict for each arm. For a dry run, the plan as text.

    Raises:
        UsageError: On bad input, before any training.
        Stopped: After saving, at the time limit or on SIGTERM.

    Example:
        >>> import plateau_jax as pj
        >>> test = pj.branch_test(arms=["muon"])
        >>> [(verdict.arm, verdict.outcome) for verdict in test.verdicts]
        [('muon', 'pass')]
    """
    stopper = Stopper(time_limit)
    shorthands = {
        "baseline.seeds": seeds,
        "test.cap": cap,
        "test.retention": retention,
        "test.retention_floor": retention_floor,
        "test.stop": stop,
    }
    spec = specify_test(
        checkpoint,
        arms,
        experiment=experiment,
        task=task,
        preset=preset,
        settings=with_shorthands(settings, shorthands),
        across=across,
        orders=orders,
        first_order=first_order,
        out=out,
    )
    if dry_run:
        return _preview(spec, stopper)
    return run_test(spec, stopper, watcher(spec.folder, tensorboard))


def run_test(spec: Spec, stopper: Stopper, watch: Watcher) -> BranchTest:
    """Runs a test, or what is left of it. `watch` gets its records at each save."""
    folder = spec.folder
    jobs.announce(jobs.title(spec.experiment))
    folder.check(spec.job)
    if folder.path.is_dir() and folder.is_finished and not os.access(folder.path, os.W_OK):
        return BranchTest(folder.path, spec.experiment)
    with folder.claim(spec.job):
        if folder.is_finished:
            watch(join_curves(folder.curves(mend=True)))
        else:
            folder.require_saves()
            _run(RunningTest(spec, stopper, watch))
        # The final weights are kept apart.
        for spent in (folder.saves, folder.pilots, *folder.path.glob("looks/*/resume")):
            shutil.rmtree(spent, ignore_errors=True)
        return BranchTest(folder.path, spec.experiment)


def _run(test: RunningTest) -> None:
    """Restores the start, trains every branch, concludes, and writes the result."""
    spec = test.spec
    jobs.begin(spec, test.program(_planned_seeds(spec), spec.job["arms"]))
    if spec.is_across_seeds:
        run_looks(test)
    else:
        start = _find_branch_point(spec, test.stopper)
        say(f"Branching from {name_origin(start.point)}: {start.point.reason}.")
        weights = test.first_weights(start)  # which refuses a checkpoint that does not fit
        # The folder keeps its own copy, so it outlasts the cache and shows what it branched from.
        kept = checkpoints.Store(spec.folder.branch_point)
        kept.save(start.point.update, start.arrays, to_json(start.point))
        test.train({start.point.seed: weights}, spec.job["arms"], spec.folder)
    source = test.source()
    result = with_reasons(conclude(source))
    write_run(BranchTest(spec.folder.path), result, list(source.curves.values()))


def _find_branch_point(spec: Spec, stopper: Stopper) -> Restored:
    """Returns the shared checkpoint: the folder's own copy, the one named, or a baseline's."""
    kept = checkpoints.Store(spec.folder.branch_point).newest()
    if kept:
        arrays, point = kept
        return Restored(spec.folder.parse(BranchPoint, point), arrays)
    if spec.start:
        return restore(spec.start, spec.borrowed)

    def read(baseline: Catalogue) -> Restored:
        return restore(choose_start(baseline, spec.experiment), spec.borrowed)

    return with_baseline(spec, stopper, read)


def _planned_seeds(spec: Spec) -> Sequence[int]:
    """Returns a stand-in for each start of the test's first program."""
    if not spec.is_across_seeds:
        return [1]
    count = len(spec.starts or spec.experiment.baseline.seeds)
    if spec.looks:
        count = min(useful_looks(len(spec.arms)))
    return range(1, count + 1)


def _preview(spec: Spec, stopper: Stopper) -> Preview:
    """Says what the test would do and cost. Fresh weights stand in for the checkpoint's."""
    experiment = spec.experiment
    spec.folder.check(spec.job)
    jobs.announce(jobs.title(experiment))
    params, optimizer = devices.run_once(lambda: experiment.init(keys.root("weights")))
    point = BranchPoint("", None, 0, RunState.ON_PLATEAU, "", "")
    points = dict.fromkeys(_planned_seeds(spec), point)
    job = RunningTest(spec, stopper).job(points, spec.job["arms"], spec.folder)
    state = job.program.shared_state(params, optimizer, dict.fromkeys(spec.borrowed, params))
    baseline = experiment.baseline
    seeds = "1, 2, 3 and so on" if spec.looks else list(baseline.seeds)
    trained = f"seeds {seeds} to update {baseline.branch_at:,}, trained first unless cached"
    more = [f"Checkpoint: {', '.join(map(str, spec.starts)) or trained}"]
    if spec.looks:
        more.append(
            f"The time is for the first look. The test may go on to {spec.looks[-1]} seeds."
        )
    return jobs.preview(spec, job, state, *more)
