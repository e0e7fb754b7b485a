"""The levers that people try first, on any task. All keep the optimizer's state."""

import dataclasses
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import optax

from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers import following
from plateau_jax.levers.arguments import (
    REPLACES,
    SCALES,
    Check,
    Evidence,
    Moment,
    Observation,
    mean,
)
from plateau_jax.levers.base import DECAY, Lever
from plateau_jax.levers.weights import part_names, put, require_part, rms, take, weight_rms
from plateau_jax.models.base import Params
from plateau_jax.tasks.examples import count_examples


def rate_gain(seen: Observation) -> jax.Array:
    """Returns the size of the step, over that of the step which the optimizer proposed."""
    return rms(seen.updates.scaled) / rms(seen.updates.replaced)


@dataclasses.dataclass(frozen=True)
class Rate(Lever):
    """Multiplies the learning rate by `factor`. The schedule and the optimizer's moments are kept.

    Attributes:
        factor: The multiplier of every step, its weight decay included.
    """

    name = "rate"
    examples = ("factor=10/0.3",)
    stage = SCALES
    measures = (rate_gain,)
    sets = ("the rate",)

    factor: float = setting(3.0, above=0, at_most=1000)

    def validate(self) -> None:
        if self.factor == 1:
            raise UsageError("factor=1 is the control. Choose another, such as 3.")

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        return jax.tree.map(lambda step: (self.factor * step).astype(step.dtype), updates), ()

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        return [evidence.near(rate_gain, self.factor, 0.01)]


def _decayed(experiment: Experiment) -> list[str]:
    """Returns the paths of the weights that the optimizer decays, or with none, of all."""
    trained = part_names(experiment, "all")
    return [path for path in trained if following.decay_of(experiment, path)] or trained


def _peak_rate(experiment: Experiment, path: str) -> float | None:
    if experiment.behaviour.trained[path].adam:
        return following.adam_rate(experiment, [path])
    return following.stated_rate(experiment)


def decay_applied(seen: Observation) -> jax.Array:
    """Returns the weight decay that the step holds: the optimizer's, and what was added to it."""
    experiment = seen.experiment
    added = take(optax.tree.sub(seen.updates.replaced, seen.updates.untouched), experiment, "all")
    params = take(seen.params, experiment, "all")
    decayed = size = jnp.zeros(())
    for path in _decayed(experiment):
        rate = cast(float, _peak_rate(experiment, path)) * following.rate_share(seen)
        squares = jnp.square(params[path]).sum()
        decayed += following.decay_of(experiment, path) * squares
        decayed -= jnp.vdot(added[path], params[path]) / rate  # NaN, so no reading, at a rate of 0
        size += squares
    return decayed / size


@dataclasses.dataclass(frozen=True)
class WeightDecay(Lever):
    """Sets the decoupled weight decay to `decay`, as in AdamW. The optimizer's moments are kept.

    It acts on the weights that the optimizer decays, or on all of them if it decays none.

    Attributes:
        decay: The new decay. By default, ten times the optimizer's, and 0.1 if that is 0.
    """

    name = "weight_decay"
    examples = ("decay=1/0",)
    stage = REPLACES
    measures = (decay_applied, weight_rms)
    sets = (DECAY,)

    decay: float | None = setting(None, at_least=0, at_most=1000)

    def resolve(self, experiment: Experiment) -> Self:
        require_part(experiment, "all")
        following.require_known_decay(experiment, part_names(experiment, "all"))
        paths = _decayed(experiment)
        if not all(_peak_rate(experiment, path) for path in paths):
            raise UsageError(
                "decay is a multiple of the learning rate, which this optimizer hides. "
                "Pass learning_rate= to the Experiment."
            )
        decays = {following.decay_of(experiment, path) for path in paths}
        if decays == {self.decay}:
            raise UsageError(f"decay={self.decay:g} is the control. Choose another.")
        usual = float(f"{10 * max(decays):.6g}") or 0.1
        return dataclasses.replace(self, decay=usual if self.decay is None else self.decay)

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        experiment = now.experiment
        steps = take(updates, experiment, "all")
        params = take(seen.params, experiment, "all")
        for path in _decayed(experiment):
            rate = cast(float, _peak_rate(experiment, path)) * following.rate_share(seen)
            more = cast(float, self.decay) - following.decay_of(experiment, path)
            steps[path] -= (rate * more * params[path]).astype(steps[path].dtype)
        return put(updates, experiment, "all", steps), ()

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        decay = cast(float, self.decay)
        change = abs(decay - mean(decay_applied, evidence.control))
        is_near = abs(mean(decay_applied, evidence.treated) - decay) < 0.02 * change
        return [
            evidence.require(decay_applied, f"about {decay:.3g}", is_near),
            evidence.report(weight_rms),
        ]


def examples_per_batch(seen: Observation) -> jax.Array:
    """Returns how many examples the batch has. A task of tokens may have several blocks of rows."""
    blocks = seen.batch if seen.experiment.has_rows else [seen.batch]
    return jnp.float32(sum(map(count_examples, blocks)))


@dataclasses.dataclass(frozen=True)
class BatchSize(Lever):
    """Trains on batches of `size` examples, at the same learning rate.

    With a larger batch, the verdict compares the examples or tokens that takeoff needed.

    Attributes:
        size: The batch size. By default, twice the experiment's.
    """

    name = "batch_size"
    examples = ("size=48/8",)
    measures = (examples_per_batch,)
    sets = ("the batch size",)

    size: int | None = setting(None, at_least=1, at_most=65_536, static=True)

    def resolve(self, experiment: Experiment) -> Self:
        size = self.size or 2 * experiment.batch_size
        if size == experiment.batch_size:
            raise UsageError(f"size={size} is the control. Choose another.")
        task = experiment.task
        if task.is_finite and size >= count_examples(task.training_rows):
            raise UsageError(
                f"size must be under {count_examples(task.training_rows):,}, the examples to train "
                f"on, not {size:,}. With all of them in each batch, every data order is the same."
            )
        task.check_count("size", size)
        return dataclasses.replace(self, size=size)

    def resize(self, batch_size: int) -> int:
        return cast(int, self.size)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        return [evidence.near(examples_per_batch, cast(int, self.size), 1e-3)]


def slow_share(seen: Observation) -> jax.Array:
    """Returns the size of what was added to the gradients, over their own size."""
    added = optax.tree.sub(seen.gradients, seen.untouched_gradients)
    return rms(added) / rms(seen.untouched_gradients)


def first_slow_share(seen: Observation) -> jax.Array:
    """Returns that share in the first update, where the running mean is the gradient itself."""
    return jnp.where(seen.clock == 0, slow_share(seen), jnp.nan)


@dataclasses.dataclass(frozen=True)
class Grokfast(Lever):
    """Amplifies the slow part of the gradients, by adding `gain` times their running mean.

    This is Grokfast-EMA (Lee et al. 2024). The mean starts at the first gradient.

    Attributes:
        gain: The multiplier of the running mean: the paper's lambda.
        momentum: The decay of the running mean: the paper's alpha.
    """

    name = "grokfast"
    examples = ("gain=5", "gain=2,momentum=0.9")
    measures = (first_slow_share, slow_share)

    gain: float = setting(2.0, above=0, at_most=1000)
    momentum: float = setting(0.98, above=0, at_most=0.9999)

    def init(self, params: Params, experiment: Experiment) -> Any:
        return optax.tree.zeros_like(params)

    def gradients(self, gradients: Params, seen: Observation, now: Moment) -> Any:
        kept = jnp.where(now.clock == 0, 0, self.momentum)

        def blend(slow: jax.Array, gradient: jax.Array) -> jax.Array:
            return (kept * slow + (1 - kept) * gradient).astype(gradient.dtype)

        def amplify(slow: jax.Array, gradient: jax.Array) -> jax.Array:
            return (gradient + self.gain * slow).astype(gradient.dtype)

        means = jax.tree.map(blend, now.state, gradients)
        return jax.tree.map(amplify, means, gradients), means

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        return [evidence.near(first_slow_share, self.gain, 0.01), evidence.report(slow_share)]
