"""The branch test: treated and control runs from one stuck checkpoint."""

import dataclasses
import functools
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax import devices, keys
from plateau_jax.analysis.curves import Curve
from plateau_jax.analysis.plateau import ON
from plateau_jax.analysis.rules import Leg
from plateau_jax.commands import recording
from plateau_jax.commands.arms import ArmLike
from plateau_jax.commands.baseline import with_baseline
from plateau_jax.commands.concluding import conclude, referee_of
from plateau_jax.commands.flags import Start
from plateau_jax.commands.piloting import Pilots
from plateau_jax.commands.runs import BranchTest, finish
from plateau_jax.commands.spec import Plan, plan_test
from plateau_jax.commands.start import CheckpointLike, arrays_of, later_checkpoint
from plateau_jax.engine import checkpoints, runner
from plateau_jax.engine.program import Branch, Program
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.base import Lever
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.report.board import Watcher, watcher
from plateau_jax.report.progress import say
from plateau_jax.report.summary import name_origin
from plateau_jax.store.run_folder import PathLike, without_home


def branch_test(
    checkpoint: CheckpointLike | None = None,
    arms: Sequence[ArmLike] | str | Lever = (),
    *,
    experiment: Experiment | PathLike | None = None,
    task: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    orders: int = 3,
    first_order: int = 1,
    cap: int | None = None,
    retention: int | None = None,
    retention_floor: float | None = None,
    stop: str | None = None,
    out: PathLike | None = None,
    time_limit: float | str | None = None,
    tensorboard: bool = False,
) -> BranchTest:
    """Tests arms against the control. The same call resumes the test, or returns its result.

    Args:
        checkpoint: A checkpoint, a `train` run to pick one from, or either's name, as in
            `"runs/mqar:seed=2,update=750"`; or the path of your own Orbax checkpoint.
            Default: a baseline is trained once and cached.
        arms: Each a name such as `"muon:lr=1e-3/3e-3"`, a lever, or levers to apply together.
        experiment: An experiment, or a file that defines `experiment()`. Default: the
            checkpoint's, else the preset that `task` and `preset` name.
        task: Default: the only task that the arms fit, else `mqar`.
        preset: Default: `small`.
        settings: Changes to the experiment by dotted path, as in `{"evaluation.hold": 5}`.
        orders: How many data orders each arm runs on, counted from `first_order`.
        cap: The most updates of treatment. Default: `test.cap`.
        retention: Updates of the retention check; 0 skips it. Default: `test.retention`.
        retention_floor: What a treated branch must end at. Default: `test.retention_floor`.
        stop: `"decided"` ends an arm once nothing can change its outcome. Default: `"finished"`.
        out: The run folder. Default: one under `runs/`, named by the arms and the settings.
        time_limit: Seconds, or text such as `"9m"`.
        tensorboard: Whether to write the curves under `tensorboard/` in the run folder too.

    Raises:
        UsageError: On bad input, before any training.
        Stopped: After saving, at the time limit or on SIGTERM.
    """
    stopper = Stopper(time_limit)
    limits = {"test.cap": cap, "test.retention": retention, "test.retention_floor": retention_floor}
    chosen: dict[str, Any] = limits | {"test.stop": stop}
    plan = plan_test(
        checkpoint,
        arms,
        experiment=experiment,
        task=task,
        preset=preset,
        settings={**(settings or {}), **{k: v for k, v in chosen.items() if v is not None}},
        orders=orders,
        first_order=first_order,
        out=out,
    )
    return run_test(plan, stopper, tensorboard=tensorboard)


def run_test(plan: Plan, stopper: Stopper, *, tensorboard: bool = False) -> BranchTest:
    watch = watcher(plan.folder, tensorboard)
    recording.announce(plan.experiment)
    with plan.folder.claim(plan.job):
        if plan.folder.result() is None:
            _run(plan, stopper, watch)
        else:
            plan.folder.mend_records()
            watch(plan.folder.records())
        for spent in (plan.folder.saves, plan.folder.pilots):  # the final weights are kept apart
            shutil.rmtree(spent, ignore_errors=True)
        return BranchTest(plan.folder.path, plan.experiment)


def preview_test(plan: Plan) -> str:
    """What `run_test` would do and cost. Fresh weights stand in for the checkpoint's."""
    plan.folder.check(plan.job)
    experiment, program = plan.experiment, _program(plan)
    recording.announce(experiment)
    params, optimizer = devices.run_once(lambda: experiment.init(keys.root("weights")))
    start = program.shared_state(params, optimizer, dict.fromkeys(plan.borrowed, params))
    seeds, branch_at = list(experiment.baseline.seeds), experiment.baseline.branch_at
    source = (
        plan.checkpoint or f"seeds {seeds} to update {branch_at:,}, trained first unless cached"
    )
    return (
        f"{recording.preview(_job(plan, program, 0, ON), start, plan.folder)}\nCheckpoint: {source}"
    )


def _run(plan: Plan, stopper: Stopper, watch: Watcher) -> None:
    experiment, folder = plan.experiment, plan.folder
    recording.begin(folder, plan.job, _program(plan), plan.flags)
    arrays, origin = _branch_point(plan, stopper)
    say(f"Branching from {name_origin(origin)}: {origin['reason']}.")
    weights = experiment.shapes[0]
    shared = checkpoints.fit(
        arrays, {"params": weights, "later": dict.fromkeys(plan.borrowed, weights)}
    )
    params, optimizer = shared["params"], _optimizer(experiment, arrays, shared["params"], origin)
    # The folder keeps its own copy, so it outlasts the cache and shows what it branched from.
    checkpoints.Store(folder.branch_point).save(origin["update"], arrays, origin)
    pilots = Pilots(experiment, (params, optimizer), origin["update"], folder, stopper)
    plan = dataclasses.replace(plan, arms=pilots.calibrate(plan.arms))
    job = _job(plan, _program(plan), origin["update"], origin["state"])
    job = dataclasses.replace(job, after_save=watch)
    start = job.program.shared_state(params, optimizer, shared["later"])
    state, log = runner.run(job, start, folder, stopper)
    final = checkpoints.Store(folder.final_weights)
    final.save(log.clock, {"params": state.params}, {"branches": list(job.names)})
    result = conclude(plan, log.curves, recording.plateau_of(experiment).levels, origin)
    finish(folder, result | {"timing": log.timing})


def _optimizer(
    experiment: Experiment, arrays: checkpoints.Arrays, params: Any, origin: Mapping[str, Any]
) -> Any:
    """The state that every branch starts with."""
    transform, is_fresh = experiment.transform, experiment.test.fresh_optimizer
    try:
        (state,) = checkpoints.fit(arrays, {"optimizer": experiment.shapes[1]}).values()
    except UsageError as error:
        if not is_fresh:
            raise UsageError(f"{error} Or start afresh: --set=test.fresh_optimizer=true") from None
        steps = origin["update"] // experiment.behaviour.accumulates  # which a schedule counts
        return devices.run_once(lambda p: optimizer_state.start_at(transform, p, steps), params)
    if is_fresh:
        restart = functools.partial(optimizer_state.restart, transform)
        return devices.run_once(restart, state, params)
    return state


def _branch_point(plan: Plan, stopper: Stopper) -> tuple[checkpoints.Arrays, dict[str, Any]]:
    """The shared checkpoint with the later weights that arms borrow, and where they came from."""
    if kept := checkpoints.Store(plan.folder.branch_point).newest():
        return kept
    read = functools.partial(_read_start, plan)
    return read(plan.checkpoint) if plan.checkpoint else with_baseline(plan, stopper, read)


def _read_start(plan: Plan, start: Start) -> tuple[checkpoints.Arrays, dict[str, Any]]:
    later = [later_checkpoint(start, update) for update in plan.borrowed]
    arrays = arrays_of(start)
    origin = {name: getattr(start, name) for name in ("seed", "update", "state", "reason")}
    origin["checksum"] = checkpoints.checksum(arrays)
    arrays = arrays | {"later": {str(c.update): c.params() for c in later}}
    borrowed = [{"update": c.update, "state": c.state, "reason": c.reason} for c in later]
    return arrays, {"run": without_home(str(start.run))} | origin | {"borrowed": borrowed}


def _program(plan: Plan) -> Program:
    experiment, test = plan.experiment, plan.experiment.test
    order_keys = dict(zip(plan.orders, keys.raw_roots("order", plan.orders), strict=True))
    branches = [Branch(order_keys[order], arm.levers) for arm, order in plan.branches]
    return Program(
        experiment, branches, stops=(experiment.evaluation.every, test.cap, test.retention)
    )


def _job(plan: Plan, program: Program, first_update: int, start: str) -> runner.Job:
    levels = recording.plateau_of(plan.experiment).levels
    names = [{"arm": arm.label, "order": order} for arm, order in plan.branches]

    def next_legs(curves: Sequence[Curve]) -> list[Leg | None]:
        return referee_of(plan, curves, levels, start).next_legs()

    return runner.Job("Test", program, names, next_legs, first_update)
