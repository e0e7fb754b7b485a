"""From names and flags to the branches of a test. Bad input is refused here, before training."""

import dataclasses
import functools
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax.analysis.curves import CONTROL
from plateau_jax.analysis.rules import MOST_BRANCHES, MOST_ORDERS
from plateau_jax.commands import experiments as origins
from plateau_jax.commands import identity, presets
from plateau_jax.commands import identity as recognising
from plateau_jax.commands import start as branch_point
from plateau_jax.commands import validation as vetting
from plateau_jax.commands.arms import (
    Arm,
    ArmLike,
    changes_optimizer,
    default_task,
    known_levers,
    read_arms,
    resolve_arms,
)
from plateau_jax.commands.experiments import open_experiment
from plateau_jax.commands.flags import Retest, Start
from plateau_jax.config import Settings, setting
from plateau_jax.engine import checkpoints
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.base import FROM_CHECKPOINT, OPTIMIZER, Lever
from plateau_jax.models import probing
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.store.run_folder import PathLike, RunFolder


@dataclasses.dataclass(frozen=True)
class _Orders(Settings):
    orders: int = setting(at_least=1, at_most=MOST_ORDERS)
    first_order: int = setting(at_least=0, at_most=1_000_000_000)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A test, checked and ready to run.

    Attributes:
        checkpoint: None if a baseline will supply it.
        arms: The treated ones.
        job: All that shapes the result. A folder resumes only the job that it holds.
    """

    experiment: Experiment
    checkpoint: Start | None
    arms: Sequence[Arm]
    orders: range
    job: Mapping[str, Any]
    folder: RunFolder

    @property
    def branches(self) -> list[tuple[Arm, int]]:
        return [(arm, order) for arm in (Arm(CONTROL), *self.arms) for order in self.orders]

    @functools.cached_property
    def has_one_order(self) -> bool:
        """Whether every order trains alike: on the whole data set at each step, with no dropout."""
        experiment, task = self.experiment, self.experiment.task
        if not task.is_finite:
            return False
        batches, spare = divmod(len(task.training_rows.tokens), experiment.batch_size)
        if spare or self.accumulates % batches:
            return False
        rows = task.training_rows.tokens[:16]
        return not probing.has_dropout(experiment.model, experiment.shapes[0], rows)

    @functools.cached_property
    def accumulates(self) -> int:
        """How many updates make one step of the optimizer."""
        does = optimizer_state.find(self.experiment.shapes[1], optimizer_state.is_accumulator)
        return self.experiment.behaviour.accumulates if does else 1

    @functools.cached_property
    def retest(self) -> Retest:
        return Retest(self.experiment, self.checkpoint)

    @property
    def flags(self) -> list[str] | None:
        """Those of `launch.branch_test` that give this test."""
        flags = self.retest.flags(self.arms)
        return flags and [*flags, f"--orders={len(self.orders)}", f"--first_order={self.orders[0]}"]

    @property
    def borrowed(self) -> list[int]:
        """The updates of the later checkpoints that arms take weights from."""
        return sorted({v.borrows for arm in self.arms for v in arm.levers if v.borrows})


def plan_test(
    checkpoint: branch_point.CheckpointLike | None,
    arms: Sequence[ArmLike] | str | Lever,
    *,
    experiment: Experiment | PathLike | None = None,
    task: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any],
    orders: int,
    first_order: int,
    out: PathLike | None,
) -> Plan:
    """Takes the arguments of `branch_test`."""
    counted, is_foreign = _Orders(orders, first_order), branch_point.is_foreign(checkpoint)
    ours = None if checkpoint is None or is_foreign else branch_point.find_checkpoint(checkpoint)
    given = getattr(ours, "experiment", None) if experiment is None else open_experiment(experiment)
    if given is None and ours:
        given = origins.rebuild(ours.run, task)
    elif experiment is not None and given and ours:
        given = origins.as_trained(given, ours.run)
    typed_arms = read_arms(arms, FROM_CHECKPOINT, given)
    if not typed_arms:
        raise UsageError(
            f"A branch test needs an arm: pass --arm. Choices: {', '.join(known_levers(given))}. "
            "--arm=help describes them."
        )
    if (branches := (len(typed_arms) + 1) * counted.orders) > MOST_BRANCHES:
        raise UsageError(f"A job takes at most {MOST_BRANCHES} branches. Split the arms or orders.")
    if is_foreign and not (given or task):
        raise UsageError(
            f"{checkpoint} is an Orbax checkpoint from elsewhere, so it cannot say what its model "
            "and task are. Pass --experiment=FILE.py."
        )
    experiment = _choose_experiment(given, typed_arms, task, preset).override(settings)
    vetting.vet_experiment(experiment)
    vetting.require_room(experiment, branches)
    start: Start | None = ours
    if is_foreign:
        start, experiment = branch_point.foreign_checkpoint(checkpoint, experiment)
    if ours:
        origins.require_fit(ours.run, experiment)
    if start and (unused := [p for p in settings if p.startswith(("baseline.", "plateau."))]):
        raise UsageError(
            f"{unused[0]} shapes a baseline, and this test has a checkpoint. "
            f"To choose within its run, name one: --checkpoint={start}"
        )
    branch_at = start.update if start else experiment.next_checkpoint(experiment.baseline.branch_at)
    if start and any(OPTIMIZER in lever.sets for arm in typed_arms for lever in arm.levers):
        experiment = branch_point.with_saved_hyperparameters(experiment, start)
    resolved = resolve_arms(typed_arms, experiment.override({"baseline.branch_at": branch_at or 1}))
    vetting.require_no_second_schedule(experiment, resolved)
    if experiment.test.fresh_optimizer is None:
        restarts = changes_optimizer(resolved, experiment)
        if restarts:
            vetting.require_restartable(experiment)
        experiment = experiment.override({"test.fresh_optimizer": restarts})

    numbers = range(counted.first_order, counted.first_order + counted.orders)
    job = {
        "kind": "branch_test",
        "arms": [arm.label for arm in resolved],
        "orders": list(numbers),
        # By content, so that the checkpoint's run can be moved, and cannot be swapped.
        "checkpoint": checkpoints.checksum(branch_point.arrays_of(start)) if start else "baseline",
    } | experiment.identity()
    job |= identity.code_of(experiment, resolved, with_file=True)
    job |= identity.rule_of(experiment, resolved, restarts=bool(experiment.test.fresh_optimizer))
    if is_foreign:
        job["first_update"] = branch_at
    name = "-".join(arm.label for arm in resolved)
    job, folder = recognising.find_folder(job, experiment, resolved, name=name, out=out)
    plan = Plan(experiment, start, resolved, numbers, job, folder)
    for update in plan.borrowed:
        if start:
            branch_point.later_checkpoint(start, update)
        elif update != (kept := experiment.next_checkpoint(update)):
            raise UsageError(
                f"The baseline keeps no checkpoint at {update}. The next is at={kept}."
            )
    return plan


def _choose_experiment(
    given: Experiment | None, arms: Sequence[Arm], task: str | None, preset: str | None
) -> Experiment:
    if given is None:
        return presets.preset(task or default_task(arms), preset or "small")
    name = task and pathlib.Path(task).name  # a file of rows is known by its name
    for flag, asked, has in (("task", name, given.task.name), ("preset", preset, given.preset)):
        if asked not in (None, has):
            raise UsageError(f"The experiment's {flag} is {has}, not {asked}. Leave --{flag} out.")
    return given
