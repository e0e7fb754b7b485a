"""A placebo: how often the test passes an arm that is only other luck."""

import dataclasses

import jax
import jax.numpy as jnp

from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Check, Evidence, Moment, Observation
from plateau_jax.levers.base import Lever


def rows_checksum(seen: Observation) -> jax.Array:
    """A number from 0 to 1 that changes with any token of the batch."""
    tokens = jnp.concatenate([rows.tokens.ravel() for rows in seen.batch]).astype(jnp.uint32)
    odd = 2 * jnp.arange(tokens.size, dtype=jnp.uint32) + 1
    return (tokens * odd).sum() * jnp.uint32(0x9E3779B1) / 2.0**32


@dataclasses.dataclass(frozen=True)
class Placebo(Lever):
    """The control on other rows, under the same order numbers."""

    name = "placebo"
    measures = (rows_checksum,)

    def rows_key(self, key: jax.Array, now: Moment) -> jax.Array:
        return now.key

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        ours, theirs = (c[rows_checksum.__name__][1:] for c in (evidence.treated, evidence.control))
        return [evidence.require(rows_checksum, "not the control's", any(ours != theirs))]
