"""Noise on the weights, as in perturbed gradient descent."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import optax

from plateau_jax.config import setting
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import ADDS, Check, Evidence, Measure, Moment, Observation
from plateau_jax.levers.fading import FadingLever
from plateau_jax.levers.weights import (
    difference,
    movement,
    normal_like,
    put,
    require_part,
    rms,
    take,
)


def _noise(seen: Observation) -> dict[str, jax.Array]:
    return take(difference(seen.updates.final, seen.updates.scaled), seen.experiment, "hidden")


def noise_rms(seen: Observation) -> jax.Array:
    """On the scale of `movement`."""
    return rms(_noise(seen))


@functools.cache  # one function a part, so that arms share it
def _relative_noise(part: str) -> Measure:
    def measure(seen: Observation) -> jax.Array:
        noise, matrices = _noise(seen), take(seen.params, seen.experiment, part)
        return jnp.nanmean(jnp.stack([rms(noise[k]) / rms(v) for k, v in matrices.items()]))

    measure.__name__ = f"{part}_noise"
    return measure


@dataclasses.dataclass(frozen=True)
class WeightNoise(FadingLever):
    """With each update, adds Gaussian noise at `size` times each matrix's RMS, to the `hidden`
    matrices or to those of the `match` half (Q, K) or the `copy` half (V, O).

    It fades out over `fade` updates. With `fade=0` it stays.
    """

    name = "weight_noise"
    examples = ("size=3e-3", "fade=0", "leaves=match")
    stage = ADDS

    size: float = setting(1e-3, at_least=1e-6, at_most=1)
    leaves: Literal["hidden", "match", "copy"] = setting("hidden", static=True)

    @property
    def measures(self) -> Sequence[Measure]:
        return _relative_noise(self.leaves), noise_rms, movement

    def resolve(self, experiment: Experiment) -> Self:
        require_part(experiment, self.leaves)
        return super().resolve(experiment)

    def _size(self, clock: Any) -> Any:
        return self.size * self.strength(clock)

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        steps = take(updates, now.experiment, self.leaves)
        matrices = take(seen.params, now.experiment, self.leaves)
        noise, size = normal_like(now.key, steps), self._size(now.clock)
        return put(updates, {k: steps[k] + size * rms(matrices[k]) * noise[k] for k in steps}), ()

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        size = evidence.follows(_relative_noise(self.leaves), self._size, 0.1)
        return [size, evidence.report(noise_rms), evidence.report(movement)]
