"""Noise on attention scores: preferences that the model has never tried."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from plateau_jax.config import setting
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import ADDS, Check, Evidence, Moment, Observation
from plateau_jax.levers.attention import attention_entropy, first_entropy, require_tap, total
from plateau_jax.levers.fading import FadingLever


def _variance(scores: jax.Array, visible: jax.Array) -> jax.Array:
    """Of each query's own scores. A softmax ignores their mean, so that is left out."""
    count = jnp.maximum(visible.sum(axis=-1, keepdims=True), 1)
    centred = scores - jnp.where(visible, scores, 0).sum(axis=-1, keepdims=True) / count
    return jnp.where(visible, jnp.square(centred), 0).sum(axis=-1, keepdims=True) / count


def score_jitter(seen: Observation) -> jax.Array:
    """What was added to the scores, in their own spread."""
    added = total(seen, lambda layer: jnp.square(layer.scores.final - layer.scores.scaled))
    return jnp.sqrt(
        added / total(seen, lambda layer: _variance(layer.scores.scaled, layer.visible))
    )


@dataclasses.dataclass(frozen=True)
class ScoreNoise(FadingLever):
    """Adds Gaussian noise to each query's attention scores, at `size` times their own spread.

    It fades out over `fade` updates. With `fade=0` it stays.
    """

    name = "score_noise"
    examples = ("size=1",)
    stage = ADDS
    measures = (score_jitter, first_entropy, attention_entropy)

    size: float = setting(0.5, at_least=1e-3, at_most=100)

    def resolve(self, experiment: Experiment) -> Self:
        require_tap(experiment)
        return super().resolve(experiment)

    def _size(self, clock: Any) -> Any:
        return self.size * self.strength(clock)

    def scores(self, scores: jax.Array, visible: jax.Array, now: Moment) -> jax.Array:
        # The model is not taught to shrink the noise by flattening its scores.
        spread = jnp.sqrt(_variance(jax.lax.stop_gradient(scores), visible))
        noise = spread * jax.random.normal(now.key, scores.shape)
        return jnp.asarray(scores + self._size(now.clock) * noise)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        jitter = evidence.follows(score_jitter, self._size, 0.1)
        return [jitter, evidence.report(first_entropy), evidence.report(attention_entropy)]
