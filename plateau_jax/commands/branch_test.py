"""`branch_test`: trains treated and control branches from one stuck checkpoint."""

import dataclasses
import functools
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from plateau_jax import devices, keys
from plateau_jax.analysis.conclude import conclude, next_legs
from plateau_jax.analysis.curves import BranchId, Curve, join_curves
from plateau_jax.analysis.results import ArmInfo, Borrowed, BranchPoint, RunState, Setup, Timing
from plateau_jax.analysis.rules import Rules
from plateau_jax.analysis.source import Source
from plateau_jax.analysis.states import trusted_state
from plateau_jax.commands import experiments, flags, jobs, weights
from plateau_jax.commands.arms import Arm
from plateau_jax.commands.jobs import check_arm, describe_doses
from plateau_jax.commands.runs import BranchTest, TrainRun, write_run
from plateau_jax.commands.spec import Arms, Spec, specify_test, with_shorthands
from plateau_jax.commands.start import Start, later_start
from plateau_jax.commands.train import with_baseline
from plateau_jax.engine import checkpoints, runner
from plateau_jax.engine.program import Branch, Program
from plateau_jax.engine.step import State
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import UsageError, spell_setting
from plateau_jax.experiment import Experiment
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.report.progress import Watcher, say, watcher
from plateau_jax.report.summary import name_origin
from plateau_jax.report.text import Preview
from plateau_jax.store.formats import to_json
from plateau_jax.store.provenance import software
from plateau_jax.store.run_folder import PathLike, RunFolder, differences, without_home

_START_NOTES = {
    RunState.BEFORE_PLATEAU: (
        "Smoke test: the checkpoint had not reached the plateau, so this is no test of a fix."
    ),
    RunState.MEMORISING: "The checkpoint was memorising its rows, so takeoff here is generalising.",
    RunState.UNKNOWN: (
        "The checkpoint came with no curve, so the controls show whether it was stuck."
    ),
}


def branch_test(
    checkpoint: Start | TrainRun | PathLike | None = None,
    arms: Arms = (),
    *,
    experiment: Experiment | PathLike | None = None,
    task: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    orders: int = 3,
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
            `pj.Start` of weights in memory.
            Default: a baseline is trained once and cached.
        arms: The fixes. Each is a name such as `"muon:lr=1e-3/3e-3"`, a lever, or a list of levers
            to apply together.
        experiment: An experiment, or a file that defines `experiment()`. Default: the
            checkpoint's, else the preset that `task` and `preset` name.
        task: A built-in task. Default: the only one that the arms fit, else `mqar`.
        preset: Its size. Default: `small`.
        settings: Changes to the experiment by dotted path, as in `{"evaluation.hold": 5}`.
        seeds: Those of the baseline, if one is trained. Default: `baseline.seeds`.
        orders: How many data orders each arm runs on.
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
    if isinstance(checkpoint, TrainRun):
        checkpoint = checkpoint.plateau_checkpoint()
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
        orders=orders,
        first_order=first_order,
        out=out,
    )
    return _preview(spec) if dry_run else run_test(spec, stopper, tensorboard=tensorboard)


def run_test(spec: Spec, stopper: Stopper, *, tensorboard: bool = False) -> BranchTest:
    """Runs a test, or what is left of it."""
    folder = spec.folder
    watch = watcher(folder, tensorboard)
    jobs.announce(jobs.title(spec.experiment))
    with folder.claim(spec.job):
        if folder.is_finished:
            watch(join_curves(folder.curves(mend=True)))
        else:
            _run(spec, stopper, watch)
        for spent in (folder.saves, folder.pilots):  # the final weights are kept apart
            shutil.rmtree(spent, ignore_errors=True)
        return BranchTest(folder.path, spec.experiment)


def _run(spec: Spec, stopper: Stopper, watch: Watcher) -> None:
    """Restores the start, trains every branch, concludes, and writes the result."""
    folder = spec.folder
    jobs.begin(spec, _program(spec))
    arrays, origin = _find_branch_point(spec, stopper)
    say(f"Branching from {name_origin(origin)}: {origin.reason}.")
    shapes = spec.experiment.shapes[0]
    fitted = checkpoints.fit(
        arrays, {"params": shapes, "later": dict.fromkeys(spec.borrowed, shapes)}
    )
    optimizer = _first_optimizer_state(spec.experiment, arrays, fitted["params"], origin.update)
    # The folder keeps its own copy, so it outlasts the cache and shows what it branched from.
    checkpoints.Store(folder.branch_point).save(origin.update, arrays, to_json(origin))
    spec = jobs.Pilots(spec, (fitted["params"], optimizer), origin.update, stopper).calibrate()

    test = _Test(spec, origin)
    job = dataclasses.replace(test.job(), after_save=watch)
    first_state = job.program.shared_state(fitted["params"], optimizer, fitted["later"])
    state, log = runner.run(job, first_state, folder, stopper)
    final = checkpoints.Store(folder.final_weights)
    final.save(log.clock, {"params": state.params}, {"branches": spec.names})

    result = conclude(test.source(log.curves, Timing(**log.timing)), test.rules(log.curves))
    write_run(BranchTest(folder.path), result, log.curves)


def _preview(spec: Spec) -> Preview:
    """Says what the test would do and cost. Fresh weights stand in for the checkpoint's."""
    experiment = spec.experiment
    spec.folder.check(spec.job)
    jobs.announce(jobs.title(experiment))
    params, optimizer = devices.run_once(lambda: experiment.init(keys.root("weights")))
    job = _Test(spec, BranchPoint("", None, 0, RunState.ON_PLATEAU, "", "")).job()
    state = job.program.shared_state(params, optimizer, dict.fromkeys(spec.borrowed, params))
    baseline = experiment.baseline
    trained = f"seeds {list(baseline.seeds)} to update {baseline.branch_at:,}"
    source = spec.start or f"{trained}, trained first unless cached"
    return jobs.preview(spec, job, state, f"Checkpoint: {source}")


def _program(spec: Spec) -> Program:
    branches = []
    for arm, order in spec.branches:
        branches.append(Branch(keys.raw_roots("order", [order])[0], arm.levers))
    test = spec.experiment.test
    stops = spec.experiment.evaluation.every, test.cap, test.retention
    return Program(spec.experiment, branches, stops)


def _find_branch_point(spec: Spec, stopper: Stopper) -> tuple[checkpoints.Arrays, BranchPoint]:
    """Returns the shared checkpoint: the folder's own copy, the one named, or a baseline's."""
    kept = checkpoints.Store(spec.folder.branch_point).newest()
    if kept:
        arrays, origin = kept
        return arrays, spec.folder.parse(BranchPoint, origin)
    read = functools.partial(_read_start, spec.borrowed)
    return read(spec.start) if spec.start else with_baseline(spec, stopper, read)


def _read_start(borrowed: Sequence[int], start: Start) -> tuple[checkpoints.Arrays, BranchPoint]:
    later = [later_start(start, update) for update in borrowed]
    origin = BranchPoint(
        run=without_home(str(start.run)),
        seed=start.seed,
        update=start.update,
        state=start.state,
        reason=start.reason,
        checksum=checkpoints.checksum(start.arrays),
        borrowed=[Borrowed(each.update, each.state, each.reason) for each in later],
    )
    by_update = {str(each.update): each.arrays["params"] for each in later}
    return start.arrays | {"later": by_update}, origin


def _first_optimizer_state(
    experiment: Experiment, arrays: checkpoints.Arrays, params: Any, update: int
) -> Any:
    """Returns the optimizer state that every branch starts with."""
    transform = experiment.transform
    try:
        state = checkpoints.fit(arrays, {"optimizer": experiment.shapes[1]})["optimizer"]
    except UsageError as error:
        if not experiment.test.fresh_optimizer:
            restart = spell_setting("test.fresh_optimizer", True)
            raise UsageError(f"{error} Or start afresh: {restart}") from None
        steps = update // experiment.behaviour.accumulates  # which is what a schedule counts
        return devices.run_once(lambda p: optimizer_state.start_at(transform, p, steps), params)
    if experiment.test.fresh_optimizer:
        return devices.run_once(
            functools.partial(optimizer_state.restart, transform), state, params
        )
    return state


class _Test:
    """The engine as a source of curves. They are given in the order of `spec.branches`."""

    def __init__(self, spec: Spec, origin: BranchPoint) -> None:
        self._spec = spec
        self._origin = origin
        self._plateau = experiments.plateau_of(spec.experiment)
        self._arms = {arm.label: self._describe_arm(arm) for arm in spec.arms}

    def job(self) -> runner.Job:
        return runner.Job(
            title="Test",
            program=_program(self._spec),
            names=self._spec.names,
            next_legs=lambda curves: next_legs(self._so_far(curves), self.rules(curves)),
            first_update=self._origin.update,
            after_evaluation=self._keep_weights,
        )

    def _keep_weights(self, log: runner.Log, fetch: Callable[[], State]) -> None:
        every = self._spec.experiment.test.keep_every
        if every:
            weights.keep(self._spec.folder, every, self.rules(log.curves).metric, log, fetch)

    def rules(self, curves: Sequence[Curve]) -> Rules:
        experiment = self._spec.experiment
        metric = self._plateau.metric
        if curves[0] and (self._plateau.is_fitted or experiment.task.threshold_from_checkpoint):
            metric = self._plateau.metric_from(curves[0][metric.name][0])
        return Rules.from_settings(
            metric, experiment.evaluation, experiment.test, self._spec.accumulates
        )

    def source(self, curves: Sequence[Curve], timing: Timing) -> Source:
        """Returns the finished test, with everything that its result records."""
        spec, plateau = self._spec, self._plateau
        source = self._so_far(curves)
        metric = self.rules(curves).metric
        setup = dataclasses.replace(
            source.setup,
            copy_level=metric.stuck if plateau.is_fitted else plateau.levels.copy,
            **metric.as_fields(),
            shortcut_level=plateau.shortcut_level,
            level_is_fitted=plateau.is_fitted,
            doses=describe_doses(spec.arms, spec.experiment),
            branch_point=self._origin,
            fresh_optimizer=spec.experiment.test.fresh_optimizer,
            accumulates=spec.accumulates,
            takeoff_kind=spec.experiment.task.takeoff_kind,
            timing=timing,
        )
        closing_notes = jobs.setting_notes(spec.experiment)
        return dataclasses.replace(
            source, setup=setup, notes=self._notes(), closing_notes=closing_notes
        )

    def _so_far(self, curves: Sequence[Curve]) -> Source:
        """Returns as much of the source as it takes to say which branches go on."""
        spec = self._spec
        arms = {arm.label: arm for arm in spec.arms}
        names = [BranchId(arm.label, order) for arm, order in spec.branches]
        return Source(
            curves=dict(zip(names, curves, strict=True)),
            setup=Setup(copy_level=None, arms=self._arms, has_one_order=spec.has_one_order),
            start=trusted_state(self._origin.state, level_is_fitted=self._plateau.is_fitted),
            check=lambda arm, ours, theirs: check_arm(arms[arm], ours, theirs, spec.experiment),
        )

    def _describe_arm(self, arm: Arm) -> ArmInfo:
        notes = []
        for later in self._origin.borrowed:
            is_used = any(lever.borrows == later.update for lever in arm.levers)
            if is_used and later.state not in (RunState.BEFORE_PLATEAU, RunState.ON_PLATEAU):
                notes.append(
                    f"The weights borrowed from update {later.update:,} had left the plateau: "
                    f"{later.reason}."
                )
        return ArmInfo(
            command=flags.command_for_arm(self._spec.experiment, self._spec.start, arm),
            is_rerun=all(lever.is_rerun for lever in arm.levers),
            notes=notes,
        )

    def _notes(self) -> list[str]:
        spec = self._spec
        notes = [_START_NOTES[self._origin.state]] if self._origin.state in _START_NOTES else []
        if spec.start and not spec.start.has_optimizer:
            fresh = "No optimizer state was restored, so every branch began with fresh moments."
            return [*notes, fresh]
        is_injected = optimizer_state.find(spec.experiment.shapes[1], optimizer_state.is_injected)
        changes = _changes_since_training(spec, has_saved_hyperparameters=bool(is_injected))
        if changes:
            notes.append(f"The control is not the checkpoint's run, continued: {changes}.")
        if spec.experiment.test.fresh_optimizer:
            notes.append("Every branch, the controls included, restarted its optimizer's moments.")
        if is_injected:
            notes.append("The optimizer's hyperparameters are part of its state, and were kept.")
        return notes


def _changes_since_training(spec: Spec, *, has_saved_hyperparameters: bool) -> str:
    """Describes how the test's training differs from that of the run that it branches from."""
    stored = spec.start and spec.start.seed is not None and RunFolder(spec.start.run).config()
    if not stored:
        return ""
    names = [name for name in spec.job if name.startswith(("optimizer.", "batch_size"))]
    then = {name: stored["job"].get(name) for name in names}
    changes = differences(then, {name: spec.job[name] for name in names})
    # Other software hashes the same code differently, and saved hyperparameters change a hash.
    is_comparable = stored["versions"] == software()["versions"] and not has_saved_hyperparameters
    hashes = {stored["job"].get("optimizer_code"), spec.job.get("optimizer_code")} - {None}
    return changes or ("its optimizer has been edited" if is_comparable and len(hashes) > 1 else "")
