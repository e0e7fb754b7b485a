"""Dropout on attention weights."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from plateau_jax.config import setting
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Check, Evidence, Moment, Observation
from plateau_jax.levers.attention import require_tap, total
from plateau_jax.levers.base import Lever
from plateau_jax.tasks.sampling import chance


def dropped_share(seen: Observation) -> jax.Array:
    """Among the attention weights that were not zero already."""
    dropped = total(seen, lambda layer: (layer.weights.untouched > 0) & (layer.weights.final == 0))
    return dropped / total(seen, lambda layer: layer.weights.untouched > 0)


@dataclasses.dataclass(frozen=True)
class AttentionDropout(Lever):
    """Drops the share `rate` of attention weights at random, and scales up the rest."""

    name = "attention_dropout"
    examples = ("rate=0.3",)
    measures = (dropped_share,)

    rate: float = setting(0.1, at_least=1e-3, at_most=0.99)

    def resolve(self, experiment: Experiment) -> Self:
        require_tap(experiment)
        return self

    def weights(self, weights: jax.Array, now: Moment) -> jax.Array:
        is_dropped = chance(jax.random.bits(now.key, weights.shape, jnp.uint32), self.rate)
        return jnp.where(is_dropped, 0, weights / (1 - self.rate))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        return [evidence.near(dropped_share, self.rate, 0.1)]
