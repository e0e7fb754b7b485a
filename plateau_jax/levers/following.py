"""How a lever's own optimizer keeps to the experiment's: its schedule, clipping and decay."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from plateau_jax import devices
from plateau_jax.analysis.rules import MOST_UPDATES
from plateau_jax.errors import UsageError, users_code
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Observation
from plateau_jax.models.base import Params, by_path
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.optimizers.probe import CLOCKS

_OTHER_LEVER = "Or write a lever that changes the optimizer's steps, in its hook `update`."


def stated_rate(experiment: Experiment) -> float | None:
    """The experiment's learning rate, or its schedule's peak. None if it does not say."""
    stated = experiment.stated_rate
    return _peak(stated) if callable(stated) else stated


def adam_rate(experiment: Experiment, paths: Sequence[str]) -> float:
    """The peak rate that the experiment's Adam really gives these weights."""
    behaviour, schedule = experiment.behaviour, experiment.learning_rate
    rate = max(adam.rate for path in paths if (adam := behaviour.trained[path].adam))
    if callable(schedule):
        rate *= _peak(schedule) / _rates(schedule)[behaviour.busiest == CLOCKS].item()
    stated = stated_rate(experiment)
    return stated if stated and abs(rate / stated - 1) < 0.02 else rate


def is_paced(experiment: Experiment) -> bool:
    """Whether some updates step at less than the peak rate."""
    return callable(experiment.learning_rate) or experiment.accumulate > 1


def rate_share(seen: Observation) -> jax.Array:
    """This update's rate over the peak rate. It is 0 while gradients accumulate."""
    schedule, share = seen.experiment.learning_rate, jnp.ones(())
    if callable(schedule):
        clocks = optimizer_state.find(seen.optimizer, optimizer_state.is_clock)
        share = jnp.asarray(schedule(clocks[0].count if clocks else seen.update)) / _peak(schedule)
    return share * takes_step(seen)


def takes_step(seen: Observation) -> Any:
    """Whether this batch completes an accumulation."""
    return optimizer_state.batches_held(seen.optimizer) == seen.experiment.accumulate - 1


def decay_of(experiment: Experiment, path: str) -> float:
    found = experiment.behaviour.trained[path].decay
    return (experiment.weight_decay or 0.0) if found is None else found


def gradients_as_taken(seen: Observation) -> Params:
    """The gradients after the experiment's clipping and accumulation, as its own rule gets them.

    One step from fresh moments leaves a multiple of them in the first moment.
    """
    experiment, trained = seen.experiment, seen.experiment.behaviour.trained
    if all(treatment.intake == "raw" for treatment in trained.values()):
        return seen.gradients
    fresh = optimizer_state.restart(experiment.transform, seen.optimizer, seen.params)
    steps, state = experiment.transform.update(
        seen.gradients, fresh, seen.params, value=seen.metrics["loss"]
    )
    moments, gradients = optimizer_state.moments_by_path(state), by_path(seen.gradients)
    for path, step in by_path(steps).items():
        if path in trained and trained[path].intake == "moment":
            gradients[path] = moments[path].astype(step.dtype) / trained[path].gain
        elif path in trained and trained[path].intake == "step":
            scale = trained[path].gain * rate_share(seen)
            gradients[path] = jnp.where(scale == 0, gradients[path], -step / scale)
    return jax.tree.unflatten(jax.tree.structure(steps), gradients.values())


def require_followable(experiment: Experiment, paths: Sequence[str]) -> None:
    """Raises `UsageError` unless another optimizer can take these weights and change no more."""
    _require_accumulation(experiment)
    _require_schedule(experiment, paths)
    for path in paths:
        treatment = experiment.behaviour.trained[path]
        if treatment.decay is None and experiment.weight_decay is None:
            raise UsageError(
                "the optimizer decays the weights by an amount that it hides, and the arm must "
                "keep that. State it: pj.Experiment(..., weight_decay=0.01)."
            )
        if treatment.intake == "hidden" or treatment.is_partly_frozen:
            does = "freezes part of" if treatment.is_partly_frozen else "clips or accumulates for"
            raise UsageError(
                f"the optimizer {does} {path} in a way that the arm cannot keep. Use Adam or SGD, "
                f"and freeze whole arrays. {_OTHER_LEVER}"
            )


def _require_accumulation(experiment: Experiment) -> None:
    if optimizer_state.find(experiment.shapes[1], lambda node: isinstance(node, optax.ApplyEvery)):
        raise UsageError(
            f"the arm cannot follow optax.apply_every. Use optax.MultiSteps. {_OTHER_LEVER}"
        )
    batches = experiment.behaviour.accumulates
    if batches != experiment.accumulate:
        raise UsageError(
            f"the optimizer accumulates the gradients of {batches} batch(es) for each step, and "
            f"the arm must too. State it: pj.Experiment(..., accumulate={batches}). Every count "
            "of updates is then one of batches."
        )


def _require_schedule(experiment: Experiment, paths: Sequence[str]) -> None:
    state, schedule = experiment.shapes[1], experiment.learning_rate
    reacts = optax.contrib.ReduceLROnPlateauState
    if optimizer_state.find(state, lambda node: isinstance(node, reacts)):
        raise UsageError(
            "the optimizer's rate follows the loss, which the arm cannot. Give it a schedule. "
            + _OTHER_LEVER
        )
    how = "pj.Experiment(..., learning_rate=SCHEDULE), with the one that the optimizer has"
    if any(leaf.ndim == 0 for leaf in optimizer_state.unknown_leaves(state)):
        if not callable(schedule):
            raise UsageError(
                "the optimizer has state that may change its rate, and the arm must follow that. "
                f"State it: {how}. For a fixed rate, that is optax.constant_schedule(RATE)."
            )
        return
    wanted = _rates(schedule) if callable(schedule) else np.ones(len(CLOCKS))
    for path in paths:
        sizes = experiment.behaviour.trained[path].sizes
        is_off = abs(sizes / sizes.max() - wanted / wanted.max()) > 0.005
        if is_off.any() and not callable(schedule):
            raise UsageError(
                f"the optimizer hides a schedule, and the arm must follow it. State it: {how}."
            )
        if is_off.any():
            raise UsageError(
                f"learning_rate is not the schedule that the optimizer gives {path}: they part "
                f"by its step {CLOCKS[is_off.argmax()]:,}. State that one: {how}."
            )


@functools.lru_cache(maxsize=8)
def _rates(schedule: optax.Schedule) -> np.ndarray:
    return _evaluate(schedule, CLOCKS)


@functools.lru_cache(maxsize=8)
def _peak(schedule: optax.Schedule) -> float:
    clocks = np.append(np.arange(2**18), np.geomspace(2**18, MOST_UPDATES, 2**14))
    peak = _evaluate(schedule, clocks.astype(np.int32)).max()
    if not 0 < peak < np.inf:
        raise UsageError(f"the schedule in learning_rate must have a peak above 0, not {peak:g}.")
    return float(f"{peak:.6g}")


def _evaluate(schedule: optax.Schedule, clocks: np.ndarray) -> np.ndarray:
    with users_code("The schedule in learning_rate"):
        return np.asarray(devices.run_once(jax.vmap(schedule), clocks), float)
