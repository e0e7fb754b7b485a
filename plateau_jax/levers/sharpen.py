"""Sharper attention: the same preferences, held more strongly."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from plateau_jax.config import setting
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import SCALES, Check, Evidence, Moment, Observation
from plateau_jax.levers.attention import attention_entropy, first_entropy, require_tap, total
from plateau_jax.levers.fading import FadingLever


def score_gain(seen: Observation) -> jax.Array:
    """By how much the scores were multiplied."""
    after = total(seen, lambda layer: jnp.square(layer.scores.scaled))
    return jnp.sqrt(after / total(seen, lambda layer: jnp.square(layer.scores.replaced)))


@dataclasses.dataclass(frozen=True)
class Sharpen(FadingLever):
    """Multiplies attention scores by `factor`, which falls back to 1 over `fade` updates.

    With `fade=0` it stays.
    """

    name = "sharpen"
    examples = ("factor=12/24",)
    stage = SCALES
    measures = (score_gain, first_entropy, attention_entropy)
    usual_fade = 3 / 8

    factor: float = setting(4.0, above=1, at_most=1000)

    def resolve(self, experiment: Experiment) -> Self:
        require_tap(experiment)
        return super().resolve(experiment)

    def _gain(self, clock: Any) -> Any:
        return 1 + (self.factor - 1) * self.strength(clock)

    def scores(self, scores: jax.Array, visible: jax.Array, now: Moment) -> jax.Array:
        return jnp.asarray(scores * self._gain(now.clock))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        gain = evidence.follows(score_gain, self._gain, 0.01)
        return [gain, evidence.report(first_entropy), evidence.report(attention_entropy)]
