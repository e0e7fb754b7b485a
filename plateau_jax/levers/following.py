"""Makes a lever's optimizer follow the experiment's schedule, clipping, accumulation and decay.

Otherwise the arm would differ from the control by more than its update rule. What the experiment's
optimizer does is known from `experiment.behaviour`, which runs it on made-up gradients.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from plateau_jax import devices
from plateau_jax.errors import UsageError, users_code
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers.arguments import Observation
from plateau_jax.models.base import Params, by_path
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.optimizers.probe import CLOCKS
from plateau_jax.verdict.settings import MOST_UPDATES

_OTHER_LEVER = "Or write a lever that changes the optimizer's steps, in its hook `update`."


def stated_rate(experiment: Experiment) -> float | None:
    """Returns the experiment's learning rate or its schedule's peak, or None if it states none."""
    stated = experiment.stated_rate
    return _peak(stated) if callable(stated) else stated


def adam_rate(experiment: Experiment, paths: Sequence[str]) -> float:
    """Returns the peak rate that the experiment's Adam really gives these weights."""
    behaviour = experiment.behaviour
    adams = [behaviour.trained[path].adam for path in paths]
    rate = max(adam.rate for adam in adams if adam)
    rate *= _to_peak(experiment)
    stated = stated_rate(experiment)
    if stated and abs(rate / stated - 1) < 0.02:
        return stated  # which has no error of measurement
    return rate


def _to_peak(experiment: Experiment) -> float:
    """Returns the schedule's peak, over its rate at the update where the optimizer was measured."""
    schedule = experiment.schedule
    if not schedule:
        return 1.0
    return float(_peak(schedule) / _rates(schedule)[experiment.behaviour.busiest == CLOCKS].item())


def is_paced(experiment: Experiment) -> bool:
    """Returns whether some updates step at less than the peak rate."""
    return experiment.schedule is not None or experiment.accumulate > 1


def rate_share(seen: Observation) -> jax.Array:
    """Returns this update's rate over the peak rate. It is 0 while gradients accumulate."""
    schedule = seen.experiment.schedule
    share = jnp.ones(())
    if schedule:
        clocks = optimizer_state.find(seen.optimizer, optimizer_state.is_clock)
        count = clocks[0].count if clocks else seen.update
        share = jnp.asarray(schedule(count)) / _peak(schedule)
    return share * takes_step(seen)


def takes_step(seen: Observation) -> Any:
    """Returns whether this batch completes an accumulation."""
    return optimizer_state.batches_held(seen.optimizer) == seen.experiment.accumulate - 1


def decay_of(experiment: Experiment, path: str) -> float:
    """Returns the weight decay of one leaf: as measured, or else as the experiment states it."""
    measured = experiment.behaviour.trained[path].decay
    if measured is not None:
        return measured
    return experiment.weight_decay or 0.0


def gradients_as_taken(seen: Observation) -> Params:
    """Returns the gradients after the experiment's clipping and accumulation.

    An optax chain does not show them. But one step from fresh moments leaves a known multiple of
    them in the first moment, or, for plain SGD, in the step.
    """
    transform = seen.experiment.transform
    trained = seen.experiment.behaviour.trained
    if all(treatment.intake == "raw" for treatment in trained.values()):
        return seen.gradients
    fresh = optimizer_state.restart(transform, seen.optimizer, seen.params)
    steps, state = transform.update(seen.gradients, fresh, seen.params, value=seen.metrics["loss"])
    moments = optimizer_state.moments_by_path(state)
    gradients = by_path(seen.gradients)
    for path, step in by_path(steps).items():
        if path not in trained:
            continue
        treatment = trained[path]
        if treatment.intake == "moment":
            gradients[path] = moments[path].astype(step.dtype) / treatment.gain
        elif treatment.intake == "step":
            scale = treatment.gain * _to_peak(seen.experiment) * rate_share(seen)
            gradients[path] = jnp.where(scale == 0, gradients[path], -step / scale)
    return jax.tree.unflatten(jax.tree.structure(steps), gradients.values())


def require_known_decay(experiment: Experiment, paths: Sequence[str]) -> None:
    """Raises `UsageError` unless the rate and the decay of these weights are known at each step."""
    _require_accumulation(experiment)
    _require_schedule(experiment, paths)
    for path in paths:
        if experiment.behaviour.trained[path].decay is None and experiment.weight_decay is None:
            raise UsageError(
                "the optimizer decays the weights by an amount that it hides, and the arm must "
                "keep that. State it: pj.Experiment(..., weight_decay=0.01)."
            )


def require_followable(experiment: Experiment, paths: Sequence[str]) -> None:
    """Raises `UsageError` unless a lever can replace the update rule of these weights alone."""
    if any("rng_key" in path for path in by_path(experiment.shapes[1])):
        raise UsageError(f"the optimizer adds noise, which the arm cannot keep. {_OTHER_LEVER}")
    require_known_decay(experiment, paths)
    for path in paths:
        treatment = experiment.behaviour.trained[path]
        if treatment.intake == "hidden" or treatment.is_partly_frozen:
            does = "freezes part of" if treatment.is_partly_frozen else "clips or accumulates for"
            raise UsageError(
                f"the optimizer {does} {path} in a way that the arm cannot keep. Use Adam or SGD, "
                f"and freeze whole arrays. {_OTHER_LEVER}"
            )


def _require_accumulation(experiment: Experiment) -> None:
    _, state = experiment.shapes
    if optimizer_state.find(state, lambda node: isinstance(node, optax.ApplyEvery)):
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
    _, state = experiment.shapes
    schedule = experiment.schedule
    follows_loss = optax.contrib.ReduceLROnPlateauState
    if optimizer_state.find(state, lambda node: isinstance(node, follows_loss)):
        raise UsageError(
            "the optimizer's rate follows the loss, which the arm cannot. Give it a schedule. "
            + _OTHER_LEVER
        )
    how = "pj.Experiment(..., learning_rate=SCHEDULE), with the one that the optimizer has"
    if any(leaf.ndim == 0 for leaf in optimizer_state.unknown_leaves(state)):
        if not schedule:
            raise UsageError(
                "the optimizer has state that may change its rate, and the arm must follow that. "
                f"State it: {how}. For a fixed rate, that is optax.constant_schedule(RATE)."
            )
        return
    stated = _rates(schedule) if schedule else np.ones(len(CLOCKS))
    for path in paths:
        measured = experiment.behaviour.trained[path].sizes
        is_off = abs(measured / measured.max() - stated / stated.max()) > 0.005
        if is_off.any() and not schedule:
            raise UsageError(
                f"the optimizer hides a schedule, and the arm must follow it. State it: {how}."
            )
        if is_off.any():
            raise UsageError(
                f"learning_rate is not the schedule that the optimizer gives {path}: they differ "
                f"by its step {CLOCKS[is_off.argmax()]:,}. State that one: {how}."
            )


@functools.lru_cache(maxsize=8)
def _rates(schedule: optax.Schedule) -> np.ndarray:
    """Returns the schedule's rates at the updates where the optimizer was measured."""
    return _evaluate(schedule, CLOCKS)


@functools.lru_cache(maxsize=8)
def _peak(schedule: optax.Schedule) -> float:
    """Returns the schedule's highest rate, over every early update and a sample of later ones."""
    clocks = np.append(np.arange(2**18), np.geomspace(2**18, MOST_UPDATES, 2**14))
    peak = _evaluate(schedule, clocks.astype(np.int32)).max()
    if not 0 < peak < np.inf:
        raise UsageError(f"the schedule in learning_rate must have a peak above 0, not {peak:g}.")
    return float(f"{peak:.6g}")


def _evaluate(schedule: optax.Schedule, clocks: np.ndarray) -> np.ndarray:
    with users_code("The schedule in learning_rate"):
        return np.asarray(devices.run_once(jax.vmap(schedule), clocks), float)
