"""Levers that should not help, and so check the branch test itself."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from plateau_jax.config import setting
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers.arguments import (
    ADDS,
    Check,
    Departure,
    Evidence,
    Moment,
    Observation,
    StartContext,
)
from plateau_jax.levers.base import Lever
from plateau_jax.levers.weights import normal_like, put, take
from plateau_jax.models.base import Params


def rows_checksum(seen: Observation) -> jax.Array:
    """Returns a number from 0 to 1 that changes with any token or number of the batch."""
    if seen.experiment.has_rows:
        tokens = jnp.concatenate([rows.tokens.ravel() for rows in seen.batch]).astype(jnp.uint32)
    else:
        numbers = [leaf.ravel().astype(jnp.float32) for leaf in jax.tree.leaves(seen.batch)]
        bits = jax.lax.bitcast_convert_type(jnp.concatenate(numbers), jnp.uint32)
        tokens = bits ^ (bits >> 16)  # a whole number's low bits are all zero
    odd_numbers = 2 * jnp.arange(tokens.size, dtype=jnp.uint32) + 1
    return (tokens * odd_numbers).sum() * jnp.uint32(0x9E3779B1) / 2.0**32


@dataclasses.dataclass(frozen=True)
class Placebo(Lever):
    """Trains as the control does, but on other rows, under the same order numbers.

    It shows how often the test passes an arm by luck.
    """

    name = "placebo"
    measures = (rows_checksum,)

    def rows_key(self, key: jax.Array, now: Moment) -> jax.Array:
        return now.key

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        treated = evidence.treated[rows_checksum.__name__][1:]
        control = evidence.control[rows_checksum.__name__][1:]
        return [evidence.require(rows_checksum, "not the control's", any(treated != control))]


def nudge_distance(seen: Departure) -> jax.Array:
    """Returns the RMS of the weights' relative change, over those that are not zero."""
    old, _ = ravel_pytree(take(seen.params.scaled, seen.experiment, "all"))
    new, _ = ravel_pytree(take(seen.params.final, seen.experiment, "all"))
    return jnp.sqrt(jnp.nanmean(jnp.square((new - old) / old)))


@dataclasses.dataclass(frozen=True)
class Nudge(Lever):
    """Changes each weight, once, by a Gaussian share of itself, of about `size`.

    Runs here replay exactly, so this stands in for a rerun, and shows how far one moves takeoff.

    Attributes:
        size: The standard deviation of the relative change.
    """

    name = "nudge"
    examples = ("size=1e-4",)
    stage = ADDS
    start_measures = (nudge_distance,)
    is_rerun = True

    size: float = setting(1e-6, at_least=2e-7, at_most=0.01)  # float32 cannot hold a smaller one

    def start(self, params: Params, at: StartContext) -> Params:
        def nudge(weight: jax.Array, noise: jax.Array) -> jax.Array:
            return weight + weight * self.size * noise

        nudged = jax.tree.map(nudge, params, normal_like(at.key, params))
        return put(params, at.experiment, "all", take(nudged, at.experiment, "all"))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        return [evidence.near(nudge_distance, self.size, 0.15)]
