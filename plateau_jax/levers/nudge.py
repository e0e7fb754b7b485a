"""A nudge. Runs here replay exactly, so this stands in for a rerun on a GPU that does not."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from plateau_jax.config import setting
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import ADDS, Check, Departure, Evidence, Start
from plateau_jax.levers.base import Lever
from plateau_jax.levers.weights import normal_like, put, take
from plateau_jax.models.base import Params


def nudge_distance(seen: Departure) -> jax.Array:
    """How far a weight moved, in its own size: the RMS over those that are not zero."""
    both = seen.params.scaled, seen.params.final
    old, new = (ravel_pytree(take(params, seen.experiment, "all"))[0] for params in both)
    return jnp.sqrt(jnp.nanmean(jnp.square((new - old) / old)))


@dataclasses.dataclass(frozen=True)
class Nudge(Lever):
    """Once, changes each weight by a Gaussian share of itself, of about `size`.

    It shows how far a mere rerun moves takeoff.
    """

    name = "nudge"
    examples = ("size=1e-4",)
    stage = ADDS
    measures = ()
    start_measures = (nudge_distance,)
    is_rerun = True

    size: float = setting(1e-6, at_least=2e-7, at_most=0.01)  # float32 cannot hold a smaller one

    def start(self, params: Params, at: Start) -> Params:
        noise = normal_like(at.key, params)
        nudged = jax.tree.map(lambda w, normal: w + w * self.size * normal, params, noise)
        return put(params, take(nudged, at.experiment, "all"))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        return [evidence.near(nudge_distance, self.size, 0.15)]
