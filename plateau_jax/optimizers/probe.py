"""What a user's optax transform does, found by running it on made-up gradients.

A lever that brings its own optimizer must keep all of this, or it would differ from the control
by more than itself. Each trial is one step from fresh moments, with one value in every gradient
and one in every weight.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from plateau_jax import devices
from plateau_jax.analysis.rules import MOST_UPDATES
from plateau_jax.errors import users_code
from plateau_jax.models.base import Params, by_path
from plateau_jax.optimizers import state as optimizer_state

CLOCKS = np.unique(np.append(0, np.geomspace(1, MOST_UPDATES, 96)).astype(np.int32))
_LARGE = 1e3  # a gradient that any clipping would cut
_MOST_ACCUMULATED = 4096


class Adam(NamedTuple):
    rate: float  # at the clock `Behaviour.busiest`
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8


class Treatment(NamedTuple):
    """What the optimizer does to one array of weights.

    Attributes:
        adam: None if the rule is another.
        decay: The decoupled weight decay, or None if there is some and its size does not show.
        sizes: The size of its step at each of `CLOCKS`.
        intake: Where the gradient can be read after any clipping and accumulation: in the first
            `moment`, or in the `step`. It is `raw` if nothing changes it, else `hidden`.
        gain: What the intake holds for a gradient of 1.
    """

    adam: Adam | None
    decay: float | None
    sizes: np.ndarray
    intake: str = "raw"
    gain: float = 1.0
    is_partly_frozen: bool = False


@dataclasses.dataclass(frozen=True)
class Behaviour:
    """What an optimizer does.

    Attributes:
        trained: By path, for each array of weights that is not frozen.
        accumulates: How many batches make one step.
        busiest: The clock at which its steps are largest.
    """

    trained: Mapping[str, Treatment]
    accumulates: int = 1
    busiest: int = 0

    @property
    def is_adam(self) -> bool:
        return all(treatment.adam and treatment.adam.rate for treatment in self.trained.values())

    @property
    def adam(self) -> Adam:
        """The settings of its Adam, or the usual ones."""
        return next((each.adam for each in self.trained.values() if each.adam), Adam(0.0))


class _Outcome(NamedTuple):
    """Means over one array of weights. A moment that it does not have is NaN."""

    step: Any
    least_step: Any
    first_moment: Any
    second_moment: Any


def probe(optimizer: optax.GradientTransformationExtraArgs, shapes: Params) -> Behaviour:
    leaves, structure = jax.tree.flatten(shapes)
    return _probe(optimizer, structure, tuple(leaves))


@functools.lru_cache(maxsize=8)
def _probe(optimizer: Any, structure: Any, leaves: tuple[Any, ...]) -> Behaviour:
    shapes = jax.tree.unflatten(structure, leaves)
    state = jax.eval_shape(optimizer.init, shapes)
    clocks = CLOCKS if optimizer_state.find(state, optimizer_state.is_clock) else CLOCKS[:1]
    small = 1e-3 / math.sqrt(sum(leaf.size for leaf in leaves))  # which no clipping cuts
    gradients = np.array([small, 2 * small, 0, _LARGE, 2 * _LARGE, _LARGE, _LARGE], np.float32)
    weights = np.array([0, 0, 1, 0, 0, 1, 0], np.float32)
    ages = np.array([0, 0, 0, 0, 0, 0, MOST_UPDATES], np.int32)  # old moments correct no bias
    one_step = functools.partial(_one_step, optimizer, shapes)

    def run_trials() -> Any:
        _, by_clock = jax.lax.map(lambda clock: one_step(clock, _LARGE, 1.0, 0), clocks)
        busiest = jnp.argmax(sum(abs(outcome.step) for outcome in by_clock.values()))
        busiest = jnp.asarray(clocks)[busiest]
        trials = gradients, weights, ages
        batches, by_trial = jax.lax.map(lambda trial: one_step(busiest, *trial), trials)
        return by_clock, busiest, batches[0], by_trial

    with users_code("The optimizer"):
        by_clock, busiest, batches, by_trial = devices.run_once(run_trials)
    moments = optimizer_state.find(state, optimizer_state.is_moments)
    has_adam = {type(node) for node in moments} == {optax.ScaleByAdamState}
    trained = {}
    for path, trials in by_trial.items():
        sizes = np.broadcast_to(abs(by_clock[path].step), CLOCKS.shape)
        if sizes.any():
            trained[path] = _read_trials(trials, sizes, small, int(batches), has_adam)
    return Behaviour(trained, int(batches), int(busiest))


def _one_step(
    optimizer: Any, shapes: Params, clock: Any, gradient: Any, weight: Any, age: Any
) -> tuple[jax.Array, dict[str, _Outcome]]:
    """How many batches the optimizer takes before it steps, and what that step does."""

    def filled(value: Any) -> Params:
        return jax.tree.map(lambda leaf: jnp.full(leaf.shape, value, leaf.dtype), shapes)

    def take_batch(carried: Any) -> Any:
        count, _, state = carried
        return count + 1, *optimizer.update(filled(gradient), state, params, value=jnp.ones(()))

    def is_accumulating(carried: Any) -> Any:
        count, _, state = carried
        return (optimizer_state.batches_held(state) > 0) & (count < _MOST_ACCUMULATED)

    def aged(node: Any) -> Any:
        return node._replace(count=node.count + age) if _is_adams(node) else node

    params = filled(weight)
    start = optimizer_state.start_at(optimizer, params, clock)
    first = take_batch((0, None, jax.tree.map(aged, start, is_leaf=_is_adams)))
    batches, steps, state = jax.lax.while_loop(is_accumulating, take_batch, first)
    firsts = optimizer_state.moments_by_path(state)
    seconds = optimizer_state.moments_by_path(state, ("nu", "sum_of_squares", "e_g", "v_row"))
    outcomes = {}
    for path, step in by_path(steps).items():
        arrays = -step, abs(step).min(), firsts.get(path, np.nan), seconds.get(path, np.nan)
        outcomes[path] = _Outcome(*(jnp.mean(jnp.float32(array)) for array in arrays))
    return batches, outcomes


def _read_trials(
    trials: _Outcome, sizes: np.ndarray, small: float, batches: int, has_adam: bool
) -> Treatment:
    def is_near(one: float, other: float) -> bool:
        return math.isclose(one, other, rel_tol=1e-3)

    _, _, of_weights, of_large, _, of_both, of_late = trials.step.tolist()
    has_moment = np.isfinite(trials.first_moment).all()
    taken = (trials.first_moment if has_moment else trials.step).tolist()
    gain, is_linear = taken[0] / small, bool(taken[0]) and is_near(taken[1], 2 * taken[0])
    is_decay_in_gradient = is_linear and bool(taken[2])
    if not is_linear:
        is_clipped = is_near(*trials.second_moment[3:5])
        intake = "hidden" if is_clipped or batches > 1 else "raw"
    elif batches == 1 and not is_decay_in_gradient and is_near(taken[4], 2 * _LARGE * gain):
        intake = "raw"
    else:
        intake = "moment" if has_moment else "step"

    adam = _fit_adam(trials, small, gain) if has_adam and has_moment and is_linear else None
    if adam:
        rate, b1, b2, eps = adam
        large = taken[3] / gain
        excess = of_late / (rate * (1 - b1) * large / (math.sqrt(1 - b2) * large + eps)) - 1
        adds_decay = is_decay_in_gradient or is_near(of_both, of_large + of_weights)
        intake = "hidden" if excess < -0.01 else intake  # its steps are clipped
        adam = adam if adds_decay and abs(excess) <= 0.01 else None
    decay = None
    if is_decay_in_gradient or not of_weights:
        decay = 0.0
    elif adam:
        decay = float(f"{of_weights / adam.rate:.4g}")
    is_partly_frozen = bool(of_both and not trials.least_step[5])
    return Treatment(adam, decay, sizes, intake, gain, is_partly_frozen)


def _fit_adam(trials: _Outcome, small: float, gain: float) -> Adam | None:
    """From Adam's first step, which is `rate * g / (g + eps)`."""
    of_small, of_large = float(trials.step[0]), float(trials.step[3])
    large = float(trials.first_moment[3]) / gain  # after any clipping
    b2 = 1 - float(trials.second_moment[0]) / small**2
    if not (of_small > 0 and of_large > 0 and large > 2 * small and 0 <= b2 < 1):
        return None
    slope = (1 / of_small - 1 / of_large) / (1 / small - 1 / large)
    if (inverse_rate := 1 / of_large - slope / large) <= 0:
        return None
    eps = float(f"{max(slope / inverse_rate, 1e-12):.3g}")
    return Adam(1 / inverse_rate, round(1 - gain, 5), round(b2, 7), eps)


def _is_adams(node: Any) -> bool:
    return isinstance(node, optax.ScaleByAdamState)
