"""A `Spec` is everything that a job is. Bad input is refused here, before any training."""

import dataclasses
import functools
import pathlib
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from plateau_jax.config import Settings, setting
from plateau_jax.engine import checkpoints
from plateau_jax.engine.scoring import metric_names
from plateau_jax.errors import (
    UsageError,
    blaming,
    spell_argument,
    spell_command,
    spell_lever_list,
    unknown,
)
from plateau_jax.experiments import presets
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers.arms import (
    Arm,
    ArmLike,
    default_task,
    known_levers,
    read_arms,
    resolve_arms,
    spell_arms,
)
from plateau_jax.levers.base import DECAY, FROM_CHECKPOINT, FROM_SCRATCH, OPTIMIZER, Lever
from plateau_jax.models import probing
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.report.calls import call_of
from plateau_jax.store.run_folder import PathLike, RunFolder
from plateau_jax.tasks.examples import count_examples, take
from plateau_jax.training import identity, sources, validation
from plateau_jax.training.catalogue import is_foreign, later_start, open_start
from plateau_jax.training.seed_starts import (
    Checkpoints,
    list_checkpoints,
    name_passed_over,
    open_foreign_starts,
    open_seeds,
    require_distinct,
    require_enough,
)
from plateau_jax.training.start import IN_MEMORY, Start
from plateau_jax.verdict.curves import CONTROL, Record
from plateau_jax.verdict.looks import LOOKS, ORDER_LOOKS, useful_looks
from plateau_jax.verdict.race import plan_rounds
from plateau_jax.verdict.results import Call
from plateau_jax.verdict.rules import MOST_ORDERS, fewest_orders
from plateau_jax.verdict.settings import MOST_BRANCHES, EarlyCheck

Arms = Sequence[ArmLike] | str | Lever


@dataclasses.dataclass(frozen=True)
class Spec:
    """A branch test or a run from scratch, checked and ready to run.

    Attributes:
        experiment: What is trained, and the method's settings.
        arms: The treated arms, with every dose resolved.
        job: All that shapes the result, as JSON. Its hash names the default folder, and a folder
            resumes only the job that it holds.
        folder: Where it runs.
        call: The call that asked for it, without its arms' doses filled in or its folder.
        orders: The data orders of a test from one checkpoint. Other jobs have seeds instead.
        starts: The checkpoints of a test. There are none if a baseline will supply them.
        passed_over: The checkpoints that a test across seeds leaves out, as they are not stuck.
        early_check: What stops a seed from scratch early.
    """

    experiment: Experiment
    arms: Sequence[Arm]
    job: Mapping[str, Any]
    folder: RunFolder
    call: Call
    orders: range | None = None
    starts: Sequence[Start] = ()
    passed_over: Sequence[Start] = ()
    early_check: EarlyCheck | None = None

    @property
    def start(self) -> Start | None:
        """The first checkpoint, which stands for all where a dose or a setting needs one."""
        return self.starts[0] if self.starts else None

    @property
    def is_across_seeds(self) -> bool:
        return self.job.get("across") == "seeds"

    @property
    def looks(self) -> Sequence[int] | None:
        """The numbers of seeds or data orders at which it may look. None if that is fixed."""
        return self.job.get("looks")

    @property
    def branches(self) -> list[tuple[Arm, int]]:
        """From scratch: each arm with each seed, the control first."""
        seeds = self.experiment.baseline.seeds
        return [(arm, seed) for arm in (Arm(CONTROL), *self.arms) for seed in seeds]

    @property
    def names(self) -> list[Record]:
        """The fields that identify each of those in `metrics.jsonl`."""
        return [{"arm": arm.label, "seed": seed} for arm, seed in self.branches]

    @property
    def borrowed(self) -> list[int]:
        """The updates of the later checkpoints that arms take weights from."""
        return sorted({lever.borrows for arm in self.arms for lever in arm.levers if lever.borrows})

    @functools.cached_property
    def accumulates(self) -> int:
        """How many updates make one step of the optimizer."""
        if optimizer_state.find(self.experiment.shapes[1], optimizer_state.is_accumulator):
            return self.experiment.behaviour.accumulates
        return 1

    @functools.cached_property
    def has_one_order(self) -> bool:
        """Whether every order trains alike: on the whole data set at each step, with no dropout."""
        experiment = self.experiment
        if not experiment.task.is_finite:
            return False
        rows = experiment.task.training_rows
        batches, spare = divmod(count_examples(rows), experiment.batch_size)
        if spare or self.accumulates % batches:
            return False
        some = take(rows.tokens if experiment.has_rows else rows, slice(16))
        return not probing.has_dropout(experiment.model, experiment.shapes[0], some)


@dataclasses.dataclass(frozen=True)
class _Orders(Settings):
    orders: int | None = setting(at_least=1, at_most=MOST_ORDERS)
    first_order: int = setting(at_least=0, at_most=1_000_000_000)
    across: Literal["orders", "seeds"] = "orders"


def specify_test(
    checkpoint: Checkpoints,
    arms: Arms,
    *,
    experiment: Experiment | PathLike | None = None,
    task: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    across: str = "orders",
    orders: int | None = None,
    first_order: int = 1,
    out: PathLike | None = None,
    kind: str = "branch_test",
    branch_points: int = 1,
) -> Spec:
    """Checks the arguments of `branch_test` or `search`, and returns the job that they describe.

    `branch_points` counts the checkpoints that are tested together with this one.
    """
    settings = settings or {}
    is_search = kind == "search"
    asked = _Orders(orders, first_order, typing.cast(Any, across))
    named = list_checkpoints(checkpoint, is_across_seeds=asked.across == "seeds")
    from_elsewhere = any(map(is_foreign, named))
    typed = {"experiment": experiment, "task": task, "preset": preset, "settings": settings}
    starts: list[Start] = []
    passed_over: list[Start] = []
    if not from_elsewhere and asked.across == "orders":
        starts = [open_start(each) for each in named]
    elif not from_elsewhere:
        starts, passed_over = open_seeds(named)
    given = _given_experiment(experiment, next(iter([*starts, *passed_over]), None), task)
    typed_arms = _read_test_arms(arms, given)
    rounds = _plan_race(typed_arms, asked) if is_search else []
    judged = 1 if is_search else len(typed_arms)  # the arms that get a verdict
    numbers = None  # the data orders of a test from one checkpoint
    if asked.across == "orders" and is_search:
        numbers = range(rounds[-1].stop, rounds[-1].stop + ORDER_LOOKS[-1])
    elif asked.across == "orders":
        count = asked.orders or fewest_orders(judged * branch_points)
        numbers = range(asked.first_order, asked.first_order + count)
    elif not is_search and (asked.orders, asked.first_order) != (None, 1):
        raise UsageError(
            "Across seeds, each seed has one data order of its own. Leave out "
            f"{spell_argument('orders')} and {spell_argument('first_order')}."
        )
    if from_elsewhere and not (given or task):
        what = "in memory" if isinstance(named[0], Start) else "an Orbax checkpoint from elsewhere"
        raise UsageError(
            f"{named[0]} is {what}, so it cannot say what its model and task are. "
            f"Pass {spell_argument('experiment', 'FILE.py')}."
        )

    experiment = _choose_experiment(given, typed_arms, task, preset)
    experiment = presets.with_settings(experiment, settings, out)
    has_looks = not (numbers or named or "baseline.seeds" in settings)
    seeds = len(starts or named or experiment.baseline.seeds)
    if has_looks:
        seeds = min(useful_looks(judged))
    each_arm = len(rounds[0]) if rounds else len(numbers) if numbers else seeds
    _require_room(experiment, (len(typed_arms) + 1) * each_arm)
    validation.check_experiment(experiment)
    if from_elsewhere:
        starts, experiment = open_foreign_starts(named, experiment)
    else:
        for run in dict.fromkeys(start.run for start in starts):
            sources.require_fit(run, experiment)
    if not numbers:
        require_distinct(starts)
        most_seeds = LOOKS[-1] if has_looks else len(starts) if named else seeds
        reasons = [name_passed_over(start) for start in passed_over]
        if is_search:
            most_seeds, reasons = (
                most_seeds - 1,
                ["One more seed is needed for the race.", *reasons],
            )
        require_enough(most_seeds, reasons, judged, LOOKS if has_looks else None)
    if starts:
        _refuse_baseline_settings(settings, starts[0])
        if any({OPTIMIZER, DECAY} & {*lever.sets} for arm in typed_arms for lever in arm.levers):
            experiment = _with_saved_hyperparameters(experiment, starts)

    restarts = bool(experiment.test.fresh_optimizer)
    experiment = experiment.override({"test.fresh_optimizer": restarts})
    if is_search and "test.stop" not in settings:  # only the winner needs a retention check
        experiment = experiment.override({"test.stop": "decided"})
    usual_update = experiment.next_checkpoint(experiment.baseline.branch_at)
    branch_at = starts[0].update if starts else usual_update
    resolved = resolve_arms(typed_arms, experiment.override({"baseline.branch_at": branch_at or 1}))
    validation.require_no_second_schedule(experiment, resolved)

    labels = [arm.label for arm in resolved]
    job: dict[str, Any] = {"kind": kind, "arms": labels}
    # By content, so that the checkpoint's run can be moved, and cannot be swapped.
    checksums = [checkpoints.checksum(start.arrays) for start in starts]
    updates = [start.update for start in starts]
    if numbers:
        job |= {"orders": list(numbers), "checkpoint": checksums[0] if starts else "baseline"}
    else:
        job |= {"across": "seeds", "checkpoint": checksums or "baseline"}
    if has_looks:
        job["looks"] = list(LOOKS)
    if is_search:
        job["rounds"] = [[each.start, each.stop] for each in rounds]
        job |= {"looks": list(ORDER_LOOKS)} if numbers else {}
    if branch_points > 1:
        job["branch_points"] = branch_points
    job |= experiment.identity()
    job |= identity.code_of(experiment, resolved, with_file=True)
    if from_elsewhere:
        job["first_update"] = updates[0] if numbers else updates
    name = kind if is_search else "-".join(labels)
    job, folder = identity.find_folder(job, experiment, resolved, name=name, out=out)
    names = [start if start.run == IN_MEMORY else str(start) for start in (*starts, *passed_over)]
    if starts and not (typed["experiment"] or presets.task_flag(experiment)):  # the start has it
        typed["experiment"] = experiment
    call = call_of(
        kind,
        arms=spell_arms(resolved, experiment),
        checkpoint=names[0] if len(names) == 1 else names,
        **typed,
        across=None if numbers else "seeds",
        orders=orders,
        first_order=None if first_order == 1 else first_order,
    )
    spec = Spec(experiment, resolved, job, folder, call, numbers, starts, passed_over)
    _require_borrowed_weights(spec)
    return spec


def specify_training(
    experiment: Experiment | PathLike | None,
    arms: Arms = (),
    *,
    task: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    early_check: Sequence[Any] | None = None,
    out: PathLike | None = None,
) -> Spec:
    """Checks the arguments of `train`, and returns the job that they describe."""
    typed = {"experiment": experiment, "task": task, "preset": preset, "settings": settings}
    given = None if experiment is None else sources.open_experiment(experiment)
    typed_arms = read_arms(arms, FROM_SCRATCH, given)
    experiment = _choose_experiment(given, typed_arms, task, preset)
    experiment = presets.with_settings(experiment, settings or {}, out)
    branches = (len(typed_arms) + 1) * len(experiment.baseline.seeds)
    if branches > MOST_BRANCHES:
        raise UsageError(f"A job takes at most {MOST_BRANCHES} runs. Split the seeds or arms.")
    validation.require_room(experiment, branches)
    validation.check_experiment(experiment)
    resolved = resolve_arms(typed_arms, experiment)
    check = None if early_check is None else _read_early_check(early_check, experiment)

    doses = {arm.label: [identity.doses_of(lever) for lever in arm.levers] for arm in resolved}
    job: dict[str, Any] = {"kind": "train", "arms": doses}
    # The length is left out, so that a run can be extended. So is what only a test reads.
    unused = ("test.", "baseline.updates", "baseline.branch_at")
    job |= {path: v for path, v in experiment.identity().items() if not path.startswith(unused)}
    if check:
        job["early_check"] = dataclasses.astuple(check)
    job |= identity.code_of(experiment, resolved, with_file=False)
    job, folder = identity.find_folder(
        job, experiment, resolved, name=experiment.task.name, out=out
    )
    call = call_of("train", **typed, arms=spell_arms(resolved, experiment), early_check=early_check)
    return Spec(experiment, resolved, job, folder, call, early_check=check)


def with_shorthands(
    settings: Mapping[str, Any] | None, shorthands: Mapping[str, Any]
) -> dict[str, Any]:
    """Adds the arguments that stand for one setting each, where they were given."""
    given = {path: value for path, value in shorthands.items() if value is not None}
    return {**(settings or {}), **given}


def _given_experiment(
    experiment: Experiment | PathLike | None, start: Start | None, task: str | None
) -> Experiment | None:
    """Returns the experiment that the caller named, or else the checkpoint's."""
    if experiment is None:
        if start is None:
            return None
        return start._experiment or sources.rebuild(start.run, task)
    opened = sources.open_experiment(experiment)
    return sources.as_trained(opened, start.run) if start else opened


def _choose_experiment(
    given: Experiment | None, arms: Sequence[Arm], task: str | None, preset: str | None
) -> Experiment:
    if given is None:
        return presets.preset(task or default_task(arms), preset or "small")
    task = task and pathlib.Path(task).name  # a file of rows is known by its name
    for name, asked, has in (("task", task, given.task.name), ("preset", preset, given.preset)):
        if asked not in (None, has):
            raise UsageError(
                f"The experiment's {name} is {has}, not {asked}. Leave {spell_argument(name)} out."
            )
    return given


def _read_test_arms(arms: Arms, experiment: Experiment | None) -> list[Arm]:
    read = read_arms(arms, FROM_CHECKPOINT, experiment)
    if not read:
        choices = ", ".join(known_levers(experiment))
        raise UsageError(
            f"A branch test needs an arm: pass {spell_argument('arms')}. "
            f"Choices: {choices}. {spell_lever_list()} describes them."
        )
    return read


def _require_room(experiment: Experiment, branches: int) -> None:
    if branches > MOST_BRANCHES:
        raise UsageError(f"A job takes at most {MOST_BRANCHES} branches. Split the arms or orders.")
    validation.require_room(experiment, branches)


def _plan_race(arms: Sequence[Arm], asked: _Orders) -> list[range]:
    if len(arms) < 2:
        raise UsageError(
            "A search needs two arms or more, as in "
            f"{spell_argument('arms', 'rate:factor=2/4/8')}. "
            f"To test {arms[0].label} alone, use {spell_command('branch_test')}."
        )
    return plan_rounds(len(arms), asked.orders, asked.first_order)


def _refuse_baseline_settings(settings: Mapping[str, Any], start: Start) -> None:
    for path in settings:
        if path.startswith(("baseline.", "plateau.")):
            raise UsageError(
                f"{path} shapes a baseline, and this test has a checkpoint. "
                f"To choose within its run, name one: {spell_argument('checkpoint', str(start))}"
            )


def _with_saved_hyperparameters(experiment: Experiment, starts: Sequence[Start]) -> Experiment:
    """Makes levers go by the checkpoint's rate and decay, under `optax.inject_hyperparams`."""
    shapes = experiment.shapes[1]
    if not optimizer_state.find(shapes, optimizer_state.is_injected):
        return experiment
    try:
        states = [checkpoints.fit(s.arrays, {"optimizer": shapes})["optimizer"] for s in starts]
    except UsageError:  # another optimizer saved it, so the experiment's starts afresh
        return experiment
    stated = _saved_hyperparameters(states[0])
    for start, state in zip(starts, states, strict=True):
        if _saved_hyperparameters(state) != stated:
            raise UsageError(
                f"{start} was saved with {_saved_hyperparameters(state)}, and {starts[0]} with "
                f"{stated}. An arm has one dose for all seeds, so pass checkpoints that agree."
            )
    optimizer = optimizer_state.with_hyperparameters(experiment.transform, states[0])
    return experiment.with_parts(optimizer=optimizer, **stated)


def _saved_hyperparameters(state: Any) -> dict[str, Any]:
    injected = optimizer_state.find(state, optimizer_state.is_injected)
    stated = {}
    for name in ("learning_rate", "weight_decay"):
        nodes = [node for node in injected if name in node.hyperparams]
        if len(nodes) == 1 and name not in getattr(nodes[0], "hyperparams_states", ()):
            stated[name] = float(f"{nodes[0].hyperparams[name]:.6g}")
    return stated


def _require_borrowed_weights(spec: Spec) -> None:
    for update in spec.borrowed:
        kept = spec.experiment.next_checkpoint(update)
        for start in spec.starts:
            later_start(start, update)
        if not spec.starts and update != kept:
            raise UsageError(
                f"The baseline keeps no checkpoint at {update}. The next is at={kept}."
            )


def _read_early_check(given: Sequence[Any], experiment: Experiment) -> EarlyCheck:
    if not isinstance(given, list | tuple) or len(given) != 3:
        example = spell_argument("early_check", ("verbatim_accuracy", 0.9, 10_000))
        raise UsageError(
            f"early_check takes a metric, a floor and an update, as in {example}, not {given!r}."
        )
    with blaming("early_check"):
        check = EarlyCheck(*given)
    accuracies = [name for name in metric_names(experiment) if name != "loss"]
    if check.metric not in accuracies:
        raise unknown("early_check metric", str(check.metric), accuracies)
    every = experiment.evaluation.every
    if check.update % every:
        raise UsageError(
            f"early_check needs an update with an evaluation, which is every {every}. "
            f"The next is {check.update + every - check.update % every}."
        )
    return check
