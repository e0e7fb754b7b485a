"""`train`: trains seeds from scratch, side by side, and keeps checkpoints to branch from.

A test that names no checkpoint gets its baseline from here too: trained once, shared through the
cache, and rebuilt if it is damaged.
"""

import contextlib
import dataclasses
import os
import pathlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import filelock
import jax
import numpy as np

from plateau_jax import devices, keys
from plateau_jax.commands import experiments, jobs, presets
from plateau_jax.commands.arms import Arm
from plateau_jax.commands.jobs import check_arm, describe_doses
from plateau_jax.commands.runs import TrainRun, write_run
from plateau_jax.commands.spec import Arms, Spec, specify_training, with_shorthands
from plateau_jax.commands.start import Catalogue, Start
from plateau_jax.diagnosis.rules import training_leg
from plateau_jax.diagnosis.seeds import SeedResult, TrainResult, measure_recipe, measure_seed
from plateau_jax.engine import checkpoints, runner
from plateau_jax.engine.program import Branch, Program
from plateau_jax.engine.step import State
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import Damaged, UsageError, spell_argument, spell_command, spell_setting
from plateau_jax.experiment import Experiment
from plateau_jax.levers.weights import movement, weight_rms
from plateau_jax.report.progress import Watcher, say, watcher
from plateau_jax.report.text import Preview
from plateau_jax.report.verdicts import describe_weights
from plateau_jax.store.run_folder import PathLike, fingerprint
from plateau_jax.verdict.curves import CONTROL, Curve, join_curves
from plateau_jax.verdict.results import Timing


def train(
    experiment: Experiment | PathLike | None = None,
    *,
    arms: Arms = (),
    task: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    cap: int | None = None,
    early_check: Sequence[Any] | None = None,
    out: PathLike | None = None,
    time_limit: float | str | None = None,
    tensorboard: bool = False,
    dry_run: bool = False,
) -> TrainRun | Preview:
    """Trains several seeds from scratch in one program, and keeps their checkpoints.

    The same call resumes the run, or returns its result if it has finished.

    Args:
        experiment: An experiment, or a file that defines `experiment()`. Default: the preset that
            `task` and `preset` name.
        arms: Recipes to train beside the control, on the same seeds, with their levers always on.
        task: A built-in task. Default: the only one that the arms fit, else `mqar`.
        preset: Its size. Default: `small`.
        settings: Changes to the experiment by dotted path, as in `{"model.width": 64}`.
        seeds: Each sets the initial weights and the rows. Default: `baseline.seeds`.
        cap: How many updates, takeoff or not. Default: `baseline.updates`. A larger one extends
            an earlier run in the same folder.
        early_check: A metric, a floor and an update, as in `("verbatim_accuracy", 0.9, 10_000)`.
            A seed that has not reached the floor by that update stops there.
        out: The run folder. Default: one under `runs/`, named by the settings.
        time_limit: When to save and stop: seconds, or text such as `"9m"`.
        tensorboard: Whether to write the curves under `tensorboard/` in the run folder too.
        dry_run: Whether only to time a few updates, and keep nothing.

    Returns:
        The finished run. For a dry run, the plan as text.

    Raises:
        UsageError: On bad input, before any training.
        Stopped: After saving, at the time limit or on SIGTERM.

    Example:
        >>> import plateau_jax as pj
        >>> run = pj.train(task="mqar", seeds=[1], cap=1000)
        >>> run.plateau_checkpoint().state
        'on_plateau'
    """
    stopper = Stopper(time_limit)
    spec = specify_training(
        experiment,
        arms,
        task=task,
        preset=preset,
        settings=with_shorthands(settings, {"baseline.seeds": seeds, "baseline.updates": cap}),
        early_check=early_check,
        out=out,
    )
    if dry_run:
        return _preview(spec)
    return run_training(spec, stopper, watcher(spec.folder, tensorboard))


def run_training(
    spec: Spec, stopper: Stopper, watch: Watcher = lambda _: None, *, test_updates: int = 0
) -> TrainRun:
    """Trains to the length asked for. For a test's baseline, `test_updates` will follow."""
    folder = spec.folder
    length = spec.experiment.baseline.updates
    if not test_updates:
        jobs.announce(jobs.title(spec.experiment))
    folder.check(spec.job)
    result = folder.result(TrainResult)
    if result and result.updates == length and not os.access(folder.path, os.W_OK):
        return TrainRun(folder.path, spec.experiment)
    with folder.claim(spec.job):
        result = folder.result(TrainResult)
        curves = folder.curves(mend=True)
        reached = max((int(curve.updates[-1]) for curve in curves), default=0)
        cap, out = spell_argument("cap"), spell_argument("out")
        # A run that was stopped between two evaluations is further on than its curves.
        trained = max([reached, *checkpoints.Store(folder.saves).updates()])
        if trained > length and not test_updates:
            raise UsageError(
                f"{folder.path} is already at update {trained:,}, past "
                f"{spell_argument('cap', length)}. Raise {cap}, or pass another {out}."
            )
        if reached > length or (result and result.updates >= length):
            watch(join_curves(curves))
        else:
            folder.require_saves()
            _run(spec, stopper, test_updates, watch)
        return TrainRun(folder.path, spec.experiment)


def _checksum(curves: Sequence[Curve]) -> str:
    """Returns the hash by which a cached baseline notices damage to its curves."""
    return fingerprint({"records": join_curves(curves)})


def _run(spec: Spec, stopper: Stopper, test_updates: int, watch: Watcher) -> None:
    jobs.begin(spec, _job(spec).program)
    fresh = _fresh_weights(spec.experiment)
    pilots = jobs.Pilots(spec, checkpoints.select(fresh, 0), 0, stopper)
    spec = pilots.calibrate()
    job = dataclasses.replace(_job(spec, test_updates), after_save=watch)
    _, log = runner.run(job, _first_state(spec, job.program, fresh), spec.folder, stopper)
    times = pilots.time_alone([Arm(CONTROL), *spec.arms]) if spec.arms else {}
    result = summarise(spec, log.curves, times, Timing(**log.timing))
    if test_updates:
        result = dataclasses.replace(result, metrics=_checksum(log.curves))
    # Nobody waits for a cached baseline's report.
    write_run(TrainRun(spec.folder.path), result, log.curves, with_report=not test_updates)


def _preview(spec: Spec) -> Preview:
    spec.folder.check(spec.job)
    jobs.announce(jobs.title(spec.experiment))
    job = _job(spec)
    return jobs.preview(spec, job, _first_state(spec, job.program, _fresh_weights(spec.experiment)))


def _job(spec: Spec, test_updates: int = 0) -> runner.Job:
    experiment, check = spec.experiment, spec.early_check
    length = experiment.baseline.updates
    every = experiment.evaluation.every
    store = checkpoints.Store(spec.folder.checkpoints)

    def keep_checkpoint(log: runner.Log, fetch: Callable[[], State]) -> None:
        clock = log.clock
        due = experiment.next_checkpoint(clock), length, check and check.update
        if clock and clock in due:
            state = fetch()
            arrays = {"params": state.params, "optimizer": state.optimizer}
            store.save(clock, arrays, {"branches": spec.names})

    branches = []
    for arm, seed in spec.branches:
        branches.append(Branch(keys.raw_roots("seed", [seed])[0], arm.levers))
    measures = [each for arm in spec.arms for lever in arm.levers for each in lever.measures]
    if spec.arms:
        measures += [movement, weight_rms]  # by which recipes are compared
    return runner.Job(
        title="Baseline" if test_updates else "Training",
        program=Program(experiment, branches, measures=measures),
        names=spec.names,
        next_legs=lambda curves: [training_leg(curve, every, length, check) for curve in curves],
        after_evaluation=keep_checkpoint,
        updates_after=test_updates,
    )


def _fresh_weights(experiment: Experiment) -> Any:
    """Returns weights and optimizer states, stacked by seed."""

    def init(raw_key: jax.Array) -> Any:
        return experiment.init(keys.wrap(raw_key))

    # One seed at a time, so that a seed's weights do not depend on its company.
    raw_keys = keys.raw_roots("weights", experiment.baseline.seeds)
    return devices.run_once(lambda raw: jax.lax.map(init, raw), raw_keys)


def _first_state(spec: Spec, program: Program, fresh: Any) -> State:
    copies = len(spec.arms) + 1
    return program.initial_state(*jax.tree.map(lambda a: np.concatenate([a] * copies), fresh))


def summarise(
    spec: Spec, curves: Sequence[Curve], times: Mapping[str, float], timing: Timing
) -> TrainResult:
    """Returns what these curves show. `times` has the seconds an update of each timed recipe."""
    experiment = spec.experiment

    def curves_of(arm: str) -> list[Curve]:
        return [curve for curve in curves if curve.arm == arm]

    plateau = experiments.plateau_of(experiment).fitted_to(curves_of(CONTROL))
    runs = [measure_seed(c.arm, c.number, c, plateau, spec.early_check) for c in curves]
    recipes = []
    for arm, seconds in times.items():
        own = [run for run in runs if run.arm == arm]
        recipes.append(measure_recipe(own, curves_of(arm), seconds))
    checks = []
    for each in spec.arms:
        checks += check_arm(each, curves_of(each.label), curves_of(CONTROL), experiment)
    return TrainResult(
        copy_level=plateau.levels.copy,
        shortcut_level=plateau.shortcut_level,
        level_is_fitted=plateau.is_fitted,
        threshold=plateau.metric.threshold,
        **plateau.metric.as_fields(),
        updates=experiment.baseline.updates,
        runs=runs,
        learned_level=plateau.metric.level(plateau.rule.solved),
        recipes=recipes,
        doses=describe_doses(spec.arms, experiment),
        checks=checks,
        notes=_notes(spec, runs),
        timing=timing,
    )


def _notes(spec: Spec, runs: Sequence[SeedResult]) -> list[str]:
    baseline, check = spec.experiment.baseline, spec.early_check
    notes = jobs.setting_notes(spec.experiment)
    acted = [each for arm in spec.arms for each in jobs.acted_on(arm, spec.experiment)]
    notes += dict.fromkeys(map(describe_weights, acted))
    if baseline.updates < baseline.branch_at and not any(run.takeoff for run in runs):
        usual = baseline.branch_at
        notes.append(f"Smoke test: it ended before the usual branch point, update {usual:,}.")
    if check:
        asked = f"The early check asks for {check.metric} of {check.floor:g} by {check.update:,}"
        is_too_late = check.update > baseline.updates
        notes.append(f"{asked}, after this run's end." if is_too_late else f"{asked}.")
    return notes


_T = TypeVar("_T")
# The last release that changed how a baseline trains, rounding aside. Later ones share its cache.
_RULE = {"plateau_jax": "0.1.0"}


def with_baseline(
    test: Spec, stopper: Stopper, read: Callable[[Catalogue], _T], seeds: Sequence[int] = ()
) -> _T:
    """Trains the baseline unless the cache has it, and holds it while `read` takes its weights.

    A test across seeds names the `seeds`, and may ask for several baselines.
    """
    experiment = test.experiment.override({"baseline.seeds": seeds}) if seeds else test.experiment
    length = experiment.next_checkpoint(experiment.baseline.branch_at)
    out = test.folder.own_baseline / (f"from_seed_{seeds[0]}" if seeds else "")
    if presets.task_flag(experiment) in presets.TASKS:  # no user's code or rows, so it is shared
        key = fingerprint({**specify_training(experiment).job, **jobs.platform(), **_RULE})
        out = devices.cache_folder() / "baselines" / f"{experiment.task.name}-{key}"
    settings = {"baseline.updates": max([length, *test.borrowed])}
    baseline = specify_training(experiment, settings=settings, out=out)
    branches = (len(test.arms) + 1) * len(test.orders or seeds)
    test_updates = branches * (experiment.test.cap + experiment.test.retention)

    def train_and_read() -> _T:
        run_training(baseline, stopper, test_updates=test_updates)
        # The cache may hold a longer run. What came after the branch point must not sway a choice.
        return read(Catalogue(out, experiment, until=length, preferred=length))

    say(f"Baseline: {out}")
    with _holding(out, stopper):
        try:
            _require_whole(baseline)
            return train_and_read()
        except Damaged as error:
            say(f"Warning: the baseline will be trained again. {str(error).partition('. ')[0]}.")
            if not out.is_relative_to(devices.cache_folder()):
                shutil.copytree(out, out.with_suffix(".damaged"), dirs_exist_ok=True)
            shutil.rmtree(out)
            return train_and_read()


@contextlib.contextmanager
def _holding(entry: pathlib.Path, stopper: Stopper) -> Iterator[None]:
    """Waits for the lock on a cache entry. It lies beside the entry, to outlast a rebuild."""
    path = entry.with_name(f".{entry.name}.lock")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        if not entry.is_relative_to(devices.cache_folder()):
            raise
        raise UsageError(
            f"The cache of baselines cannot be written ({error}). Set PLATEAU_JAX_CACHE to a "
            "folder that can."
        ) from error
    lock = filelock.FileLock(path)
    has_waited = False
    while not lock.is_locked:
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            if stopper.should_stop(1):
                stopper.stop(f"while another job trained {entry}")
            if not has_waited:
                say("Baseline: another job is training it. Waiting.")
            has_waited = True
    try:
        yield
    finally:
        lock.release()


def _require_whole(baseline: Spec) -> None:
    """Finds damage that would not stop a test, but might change which checkpoint it takes."""
    folder = baseline.folder
    try:
        folder.check(baseline.job)
        curves = folder.curves()
        result = folder.result(TrainResult)
        is_cached = folder.path.is_relative_to(devices.cache_folder())  # so nobody's work
        if is_cached and (not result or result.updates < baseline.experiment.baseline.updates):
            folder.require_saves()
    except UsageError as error:  # the entry's name is its job's hash, so it can hold no other
        raise Damaged(str(error)) from None
    if result and result.metrics not in (None, _checksum(curves)):
        raise Damaged(f"{folder.path / 'metrics.jsonl'} is damaged: its checksum does not match")
    evaluated = {update for curve in curves for update in curve.updates.tolist()}
    kept = checkpoints.Store(folder.checkpoints).updates()
    for update in evaluated.difference([0, *kept]):
        if update == baseline.experiment.next_checkpoint(update):
            raise Damaged(f"The checkpoint {folder.checkpoints / str(update)} is missing")


def choose_start(catalogue: Catalogue, experiment: Experiment) -> Start:
    """Returns a baseline's checkpoint on the plateau, or says what to do about having none."""
    length = experiment.next_checkpoint(experiment.baseline.branch_at)
    start = catalogue.on_plateau()
    if start:
        return start
    seeds = experiment.baseline.seeds
    others = [max(seeds) + 1 + index for index in range(max(3, len(seeds)))]
    raise UsageError(
        f"{catalogue.why_none()}\nRepeat the command with other seeds, "
        f"{spell_argument('seeds', others)}, or with a longer baseline, "
        f"{spell_setting('baseline.branch_at', 2 * length)}. If it took off, or memorises, see its "
        f"curves with {spell_command('diagnose')}, and name a checkpoint."
    )
