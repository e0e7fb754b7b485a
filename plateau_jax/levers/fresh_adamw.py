"""A fresh AdamW at another rate: the control for "Muon only takes larger steps"."""

import dataclasses
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import optax

from plateau_jax.config import setting
from plateau_jax.experiment import Experiment
from plateau_jax.levers import following
from plateau_jax.levers.arguments import Check, Evidence, Moment, Observation, mean
from plateau_jax.levers.optimizer import OptimizerLever
from plateau_jax.levers.weights import hidden_or_all, movement, part_names, put, take


def first_step(seen: Observation) -> jax.Array:
    """The largest change to a hidden weight in the first step. A fresh Adam's is its rate.

    Under a schedule it is scaled to the peak rate, and a warm-up may make it the second step.
    """
    steps = jax.tree.leaves(hidden_or_all(seen.updates.replaced, seen.experiment))
    largest = jnp.stack([jnp.abs(step).max() for step in steps]).max()
    share = following.rate_share(seen)
    window = 2 * seen.experiment.accumulate if following.is_paced(seen.experiment) else 1
    return jnp.where((seen.clock < window) & (share > 0), largest / share, jnp.nan)


@dataclasses.dataclass(frozen=True)
class FreshAdamW(OptimizerLever):
    """A new AdamW at the rate `lr`, on `all` weights or on the `hidden` ones that Muon takes."""

    name = "fresh_adamw"
    examples = ("lr=1e-4", "leaves=hidden")
    measures = (movement, first_step)

    leaves: Literal["all", "hidden"] = setting("all", static=True)

    @property
    def part(self) -> str:
        return self.leaves

    def transform(self, experiment: Experiment) -> optax.GradientTransformation:
        if _is_fresh_adam(experiment):
            return optax.identity()
        adam = experiment.behaviour.adam
        return optax.adamw(1.0, adam.b1, adam.b2, adam.eps, weight_decay=0.0)

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        experiment = now.experiment
        if not _is_fresh_adam(experiment):
            return super().update(updates, seen, now)
        # The control's optimizer is this one but for its rate, so at that rate nothing differs.
        ratio = cast(float, self.lr) / _rate_of(experiment)
        factor = jnp.where(abs(ratio - 1) < 0.01, 1, ratio)
        steps = take(updates, experiment, self.part)
        return put(updates, {path: factor * step for path, step in steps.items()}), now.state

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        target = cast(float, self.lr)
        if _is_fresh_adam(experiment):  # whose eps or decay may move its first step off its rate
            target *= mean(first_step, evidence.control) / _rate_of(experiment)
        return [evidence.near(first_step, target, 0.1), evidence.report(movement)]


def _is_fresh_adam(experiment: Experiment) -> bool:
    return experiment.behaviour.is_adam and experiment.test.fresh_optimizer is not False


def _rate_of(experiment: Experiment) -> float:
    paths = part_names(experiment, "hidden") or part_names(experiment, "all")
    return following.adam_rate(experiment, paths)
