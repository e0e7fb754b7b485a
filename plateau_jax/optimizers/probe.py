"""Finds out what a user's optax transform does, by running it on made-up gradients.

A lever that brings its own optimizer must keep the user's schedule, clipping, accumulation, weight
decay and frozen weights. Otherwise it would differ from the control in more than its update rule.
Each trial is one step from fresh moments, with one value in every gradient and one in every weight.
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
from plateau_jax.errors import users_code
from plateau_jax.models.base import Params, by_path
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.verdict.settings import MOST_UPDATES

# The updates at which a schedule is sampled.
CLOCKS = np.unique(np.append(0, np.geomspace(1, MOST_UPDATES, 96)).astype(np.int32))
_LARGE = 1e3  # a gradient that any clipping would cut
_MOST_ACCUMULATED = 4096
_SECOND_MOMENTS = ("nu", "sum_of_squares", "e_g", "v_row")
# The indices of the trials that `_trials` lists.
_SMALL_GRADIENT, _TWICE_SMALL, _WEIGHT_ONLY, _LARGE_GRADIENT, _TWICE_LARGE, _BOTH, _LATE = range(7)


class Adam(NamedTuple):
    """The hyperparameters of Adam."""

    rate: float  # at the clock `Behaviour.busiest`
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8


class LeafRule(NamedTuple):
    """What the optimizer does to one array of weights.

    Attributes:
        adam: Adam's hyperparameters, or None if the rule is not Adam.
        decay: The decoupled weight decay, or None if there is some but its size is unknown.
        sizes: The size of its step at each of `CLOCKS`.
        intake: Where the gradient can be read after any clipping and accumulation: in the first
            `moment`, or in the `step`. It is `raw` if nothing changes it, else `hidden`.
        gain: What the intake holds for a gradient of 1.
        is_partly_frozen: Whether some of the array's entries never move.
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
        trained: The rule of each array of weights that is not frozen, by path.
        accumulates: How many batches make one step.
        busiest: The clock at which its steps are largest.
    """

    trained: Mapping[str, LeafRule]
    accumulates: int = 1
    busiest: int = 0

    @property
    def is_adam(self) -> bool:
        """Whether every trained array gets Adam, at a rate above zero."""
        return all(rule.adam and rule.adam.rate for rule in self.trained.values())

    @property
    def adam(self) -> Adam:
        """The hyperparameters of its first Adam. If it has none, the usual ones at rate zero."""
        return next((rule.adam for rule in self.trained.values() if rule.adam), Adam(0.0))


class _Outcome(NamedTuple):
    """What a trial did to one array of weights, averaged over it. A missing moment is NaN."""

    step: Any  # positive for a step against the gradient
    least_step: Any  # the smallest absolute step of any entry
    first_moment: Any
    second_moment: Any


def probe(optimizer: optax.GradientTransformationExtraArgs, shapes: Params) -> Behaviour:
    """Returns what the optimizer does to parameters of these shapes. The result is cached."""
    leaves, structure = jax.tree.flatten(shapes)
    return _probe(optimizer, structure, tuple(leaves))


@functools.lru_cache(maxsize=8)
def _probe(optimizer: Any, structure: Any, leaves: tuple[Any, ...]) -> Behaviour:
    shapes = jax.tree.unflatten(structure, leaves)
    state = jax.eval_shape(optimizer.init, shapes)
    has_schedule = bool(optimizer_state.find(state, optimizer_state.is_clock))
    clocks = CLOCKS if has_schedule else CLOCKS[:1]
    small = 1e-3 / math.sqrt(sum(leaf.size for leaf in leaves))  # a gradient that no clipping cuts
    one_step = functools.partial(_one_step, optimizer, shapes)

    def run_trials() -> Any:
        # Sample the schedule, and then run every trial where the steps are largest.
        _, by_clock = jax.lax.map(lambda clock: one_step(clock, _LARGE, 1.0, 0), clocks)
        largest = jnp.argmax(sum(abs(outcome.step) for outcome in by_clock.values()))
        busiest = jnp.asarray(clocks)[largest]
        batches, by_trial = jax.lax.map(lambda trial: one_step(busiest, *trial), _trials(small))
        return by_clock, busiest, batches[0], by_trial

    with users_code("The optimizer"):
        by_clock, busiest, batches, by_trial = devices.run_once(run_trials)

    moments = optimizer_state.find(state, optimizer_state.is_moments)
    has_adam = {type(node) for node in moments} == {optax.ScaleByAdamState}
    trained = {}
    for path, trials in by_trial.items():
        sizes = np.broadcast_to(abs(by_clock[path].step), CLOCKS.shape)
        if sizes.any():
            trained[path] = _infer_rule(trials, sizes, small, int(batches), has_adam)
    return Behaviour(trained, int(batches), int(busiest))


def _trials(small: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each trial's gradient, its weight, and the age of its moments in updates."""
    trials = [
        (small, 0, 0),
        (2 * small, 0, 0),  # is the rule linear in the gradient?
        (0, 1, 0),  # does it decay the weights?
        (_LARGE, 0, 0),
        (2 * _LARGE, 0, 0),  # does it clip?
        (_LARGE, 1, 0),  # is the decay added to the step?
        (_LARGE, 0, MOST_UPDATES),  # what is the step once bias correction has faded?
    ]
    gradients, weights, ages = zip(*trials, strict=True)
    return np.array(gradients, np.float32), np.array(weights, np.float32), np.array(ages, np.int32)


def _one_step(
    optimizer: Any, shapes: Params, clock: Any, gradient: Any, weight: Any, age: Any
) -> tuple[jax.Array, dict[str, _Outcome]]:
    """Returns how many batches the optimizer takes before it steps, and what that step does."""

    def filled(value: Any) -> Params:
        return jax.tree.map(lambda leaf: jnp.full(leaf.shape, value, leaf.dtype), shapes)

    def take_batch(carried: Any) -> Any:
        count, _, state = carried
        return count + 1, *optimizer.update(filled(gradient), state, params, value=jnp.ones(()))

    def is_accumulating(carried: Any) -> Any:
        count, _, state = carried
        return (optimizer_state.batches_held(state) > 0) & (count < _MOST_ACCUMULATED)

    def aged(node: Any) -> Any:
        return node._replace(count=node.count + age) if _is_adam_state(node) else node

    params = filled(weight)
    state = optimizer_state.start_at(optimizer, params, clock)
    state = jax.tree.map(aged, state, is_leaf=_is_adam_state)
    after_one_batch = take_batch((0, None, state))
    batches, steps, state = jax.lax.while_loop(is_accumulating, take_batch, after_one_batch)

    firsts = optimizer_state.moments_by_path(state)
    seconds = optimizer_state.moments_by_path(state, _SECOND_MOMENTS)
    outcomes = {}
    for path, step in by_path(steps).items():
        arrays = _Outcome(
            step=-step,
            least_step=abs(step).min(),
            first_moment=firsts.get(path, np.nan),
            second_moment=seconds.get(path, np.nan),
        )
        outcomes[path] = jax.tree.map(lambda array: jnp.mean(jnp.float32(array)), arrays)
    return batches, outcomes


def _infer_rule(
    trials: _Outcome, sizes: np.ndarray, small: float, batches: int, has_adam: bool
) -> LeafRule:
    """Works out one array's rule. Each field of `trials` has an entry for each trial."""
    steps = trials.step.tolist()

    # Where can the gradient be read, after any clipping and accumulation?
    has_moment = np.isfinite(trials.first_moment).all()
    taken = trials.first_moment.tolist() if has_moment else steps
    of_small = taken[_SMALL_GRADIENT]
    gain = of_small / small
    is_linear = bool(of_small) and _is_near(taken[_TWICE_SMALL], 2 * of_small)
    is_decay_in_gradient = is_linear and bool(taken[_WEIGHT_ONLY])
    if is_linear:
        is_unclipped = _is_near(taken[_TWICE_LARGE], 2 * _LARGE * gain)
        if is_unclipped and batches == 1 and not is_decay_in_gradient:
            intake = "raw"
        else:
            intake = "moment" if has_moment else "step"
    else:
        second_moments = trials.second_moment
        is_clipped = _is_near(second_moments[_LARGE_GRADIENT], second_moments[_TWICE_LARGE])
        intake = "hidden" if is_clipped or batches > 1 else "raw"

    # Is it Adam? Its first step gives the hyperparameters, which must then predict a late step.
    adam = _fit_adam(trials, small, gain) if has_adam and has_moment and is_linear else None
    if adam:
        rate, b1, b2, eps = adam
        large = taken[_LARGE_GRADIENT] / gain
        predicted = rate * (1 - b1) * large / (math.sqrt(1 - b2) * large + eps)
        excess = steps[_LATE] / predicted - 1
        if excess < -0.01:  # its steps are clipped
            intake = "hidden"
        is_decay_in_step = _is_near(steps[_BOTH], steps[_LARGE_GRADIENT] + steps[_WEIGHT_ONLY])
        is_adam = (is_decay_in_gradient or is_decay_in_step) and abs(excess) <= 0.01
        if not is_adam:
            adam = None

    decay = None
    if is_decay_in_gradient or not steps[_WEIGHT_ONLY]:
        decay = 0.0
    elif adam:
        decay = float(f"{steps[_WEIGHT_ONLY] / adam.rate:.4g}")
    is_partly_frozen = bool(steps[_BOTH] and not trials.least_step[_BOTH])
    return LeafRule(adam, decay, sizes, intake, gain, is_partly_frozen)


def _fit_adam(trials: _Outcome, small: float, gain: float) -> Adam | None:
    """Solves for Adam's hyperparameters, or returns None if none fit.

    Adam's first step is `rate * g / (g + eps)`. So `1 / step` is a line in `1 / g`, with the
    intercept `1 / rate` and the slope `eps / rate`, and two gradients give both.
    """
    small_step = float(trials.step[_SMALL_GRADIENT])
    large_step = float(trials.step[_LARGE_GRADIENT])
    large = float(trials.first_moment[_LARGE_GRADIENT]) / gain  # after any clipping
    b2 = 1 - float(trials.second_moment[_SMALL_GRADIENT]) / small**2
    if not (small_step > 0 and large_step > 0 and large > 2 * small and 0 <= b2 < 1):
        return None
    slope = (1 / small_step - 1 / large_step) / (1 / small - 1 / large)
    intercept = 1 / large_step - slope / large
    if intercept <= 0:
        return None
    eps = float(f"{max(slope / intercept, 1e-12):.3g}")
    return Adam(rate=1 / intercept, b1=round(1 - gain, 5), b2=round(b2, 7), eps=eps)


def _is_near(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-3)


def _is_adam_state(node: Any) -> bool:
    return isinstance(node, optax.ScaleByAdamState)
