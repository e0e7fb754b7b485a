"""The checkpoint that a test starts from: a named one, a run's, or one from elsewhere."""

import dataclasses
import os
from typing import Any

import numpy as np

from plateau_jax import devices
from plateau_jax.analysis.plateau import DIVERGED
from plateau_jax.commands import experiments as origins
from plateau_jax.commands import recording
from plateau_jax.commands.catalogue import (
    PAST_THE_PLATEAU,
    Catalogue,
    Checkpoint,
    open_checkpoint,
    restore,
    split_name,
)
from plateau_jax.commands.flags import Start
from plateau_jax.commands.foreign_checkpoint import ForeignCheckpoint, read_foreign
from plateau_jax.commands.runs import TrainRun
from plateau_jax.engine import checkpoints
from plateau_jax.engine.scoring import evaluate, evaluation_rows
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.store.run_folder import PathLike, RunFolder
from plateau_jax.tasks.base import Finite

CheckpointLike = Checkpoint | TrainRun | PathLike


def is_foreign(given: CheckpointLike | None) -> bool:
    """Whether it names an Orbax checkpoint that is no part of a run of ours."""
    if not isinstance(given, str | os.PathLike):
        return False
    path = split_name(given, ("seed", "update"))[0]
    return checkpoints.is_orbax(path) and not RunFolder(path).is_run


def foreign_checkpoint(given: Any, experiment: Experiment) -> tuple[ForeignCheckpoint, Experiment]:
    """Reads it. With no curve to go by, one evaluation says whether it has taken off.

    Returns:
        The checkpoint, and the experiment with the checkpoint's variables in its model.
    """
    path, named = split_name(given, ("update",))
    if isinstance(experiment.task, Finite) and not experiment.task.has_own_split:
        raise UsageError(
            f"{path} was trained on your split of the rows, and the task draws another, so it "
            "would be scored on rows that it has seen. Mark the held-out rows: "
            "pj.Task.from_rows(..., held_out=MASK), or an array is_held_out in the .npz."
        )
    start = read_foreign(path, named.get("update"), experiment)
    experiment = origins.with_variables(experiment, start.arrays)
    plateau = recording.plateau_of(experiment)
    metrics = devices.run_once(
        lambda p, rows: evaluate(p, experiment, rows),
        start.arrays["params"],
        evaluation_rows(experiment),
    )
    accuracy = float(metrics["accuracy"])
    if not np.isfinite(metrics["loss"]):
        raise UsageError(
            f"Cannot branch from {start}: its loss is not finite. Name an earlier one."
        )
    if accuracy > (plateau.rule.solved if plateau.is_fitted else plateau.threshold):
        raise UsageError(
            f"Cannot branch from {start}: its accuracy is {accuracy:.3f}, so it has taken off. "
            "Name an earlier one."
        )
    reason = f"accuracy is {accuracy:.3f}" if plateau.is_fitted else plateau.beside_levels(accuracy)
    return dataclasses.replace(start, reason=reason), experiment


def with_saved_hyperparameters(experiment: Experiment, start: Start) -> Experiment:
    """Under `inject_hyperparams`, levers must go by the checkpoint's rate and decay."""
    if not optimizer_state.find(experiment.shapes[1], optimizer_state.is_injected):
        return experiment
    try:
        (state,) = checkpoints.fit(arrays_of(start), {"optimizer": experiment.shapes[1]}).values()
    except UsageError:  # another optimizer saved it, so the experiment's starts afresh
        return experiment
    optimizer = optimizer_state.with_hyperparameters(experiment.transform, state)
    injected = optimizer_state.find(state, optimizer_state.is_injected)
    stated = {}
    for name in ("learning_rate", "weight_decay"):
        nodes = [node for node in injected if name in node.hyperparams]
        if len(nodes) == 1 and name not in getattr(nodes[0], "hyperparams_states", ()):
            stated[name] = float(f"{nodes[0].hyperparams[name]:.6g}")
    return experiment.with_parts(optimizer=optimizer, **stated)


def arrays_of(start: Start) -> checkpoints.Arrays:
    """Its `params`, its `optimizer`, and any `variables`."""
    return start.arrays if isinstance(start, ForeignCheckpoint) else restore(start)


def find_checkpoint(given: CheckpointLike) -> Checkpoint:
    """The checkpoint that `given` stands for. One that has taken off or diverged is refused."""
    if isinstance(given, TrainRun):
        return given.plateau_checkpoint()
    if not isinstance(given, Checkpoint | str) and not hasattr(given, "__fspath__"):
        raise UsageError(
            f"checkpoint must be a checkpoint, a train run or a path, not {type(given).__name__}. "
            "To train a baseline, leave it out and pass experiment=."
        )
    checkpoint = given if isinstance(given, Checkpoint) else open_checkpoint(given)
    if checkpoint.state in PAST_THE_PLATEAU:
        better = Catalogue(checkpoint.run).on_plateau()
        fix = (
            f"This one is on the plateau: --checkpoint={better}"
            if better
            else "Name an earlier one."
        )
        raise UsageError(f"Cannot branch from {checkpoint}: {checkpoint.reason}. {fix}")
    return checkpoint


def later_checkpoint(checkpoint: Start, update: int) -> Checkpoint:
    """The same seed at a later update, for a lever that borrows its weights."""
    if isinstance(checkpoint, ForeignCheckpoint):
        raise UsageError("An arm borrows later weights, so it needs a run of launch.train.")
    try:
        later = Catalogue(checkpoint.run).pick(checkpoint.seed, update)
    except UsageError as error:
        raise UsageError(
            f"{error} An arm borrows that one: give it another at=, or train with --cap={update}."
        ) from None
    if later.state == DIVERGED:
        raise UsageError(f"Cannot borrow weights from {later}: {later.reason}.")
    return later
