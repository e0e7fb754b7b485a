"""Supervised attention: hands the model the match, to see whether that was what it lacked."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Attention, Check, Evidence, Moment, Observation
from plateau_jax.levers.attention import require_tap
from plateau_jax.levers.base import Lever


def source_surprise(seen: Observation) -> jax.Array:
    """Minus the log of the last layer's attention on where an answer was shown before.

    Attention is averaged over heads first, so one head can do the job.
    """

    def tally(layer: Attention) -> jax.Array:
        def at_next(array_BxL: jax.Array) -> jax.Array:
            return jnp.take_along_axis(array_BxL, layer.queries + 1, axis=1, mode="clip")

        rows = layer.rows
        is_asked_BxQ = at_next(rows.is_answer) & (layer.queries + 1 < rows.tokens.shape[1])
        is_source_BxQxL = at_next(rows.referent)[..., None] == rows.referent[:, None]
        mass_BxQ = (layer.weights.untouched.mean(axis=1) * is_source_BxQxL).sum(axis=-1)
        surprise_BxQ = jnp.where(is_asked_BxQ, -jnp.log(mass_BxQ + 1e-12), 0)
        return jnp.array([surprise_BxQ.sum(), is_asked_BxQ.sum()])

    last = max(layer.layer for layer in seen.attention)
    surprise, count = sum((tally(a) for a in seen.attention if a.layer == last), jnp.zeros(2))
    return surprise / jnp.maximum(count, 1)


def added_loss(seen: Observation) -> jax.Array:
    return jnp.asarray(seen.added_loss)


@dataclasses.dataclass(frozen=True)
class SuperviseAttention(Lever):
    """Adds to the loss, at `weight`, minus the log of the last layer's attention on the places
    that hold the answer. Real data has no such labels, so it diagnoses and does not cure.
    """

    name = "supervise_attention"
    examples = ("weight=0.1",)
    measures = (source_surprise, added_loss)

    weight: float = setting(1.0, above=0, at_most=1000)

    def resolve(self, experiment: Experiment) -> Self:
        require_tap(experiment)
        if not experiment.task.has_roles:
            raise UsageError("the task does not say where an answer was shown. Add `referent`.")
        return self

    def loss(self, added: jax.Array, seen: Observation, now: Moment) -> jax.Array:
        return added + self.weight * source_surprise(seen)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        surprise = evidence.report(source_surprise)
        is_lower = surprise.treated < surprise.control
        return [
            evidence.require(source_surprise, "under the control's", is_lower),
            evidence.near(added_loss, self.weight * surprise.treated, 0.01),
        ]
