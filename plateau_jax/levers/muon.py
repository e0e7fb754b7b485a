"""Muon on the hidden matrices. Embeddings and norms stay on the experiment's optimizer."""

import dataclasses
import math
from typing import cast

import jax
import jax.numpy as jnp
import optax

from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Check, Evidence, Observation, mean
from plateau_jax.levers.following import is_paced, rate_share
from plateau_jax.levers.optimizer import OptimizerLever
from plateau_jax.levers.weights import movement, take, weight_rms
from plateau_jax.optimizers import muon, stack_by_shape


def step_evenness(seen: Observation) -> jax.Array:
    """The share of its directions that a hidden matrix's step moves along; 1 if orthogonal.

    It is the participation ratio of the squared singular values, over their number.
    """

    def evenness(stack: jax.Array) -> jax.Array:
        unit = stack / jnp.linalg.norm(stack, axis=(1, 2), keepdims=True)
        gram = unit @ unit.mT
        return 1 / (gram.shape[1] * jnp.square(gram).sum(axis=(1, 2)))

    steps = list(take(seen.updates.replaced, seen.experiment, "hidden").values())
    return jnp.nanmean(jnp.concatenate([evenness(s) for s in stack_by_shape(steps).values()]))


@dataclasses.dataclass(frozen=True)
class Muon(OptimizerLever):
    """Orthogonalises each hidden matrix's update, at the rate `lr`."""

    name = "muon"
    examples = ("lr=1e-4/1e-3/3e-3",)
    measures = (movement, weight_rms, step_evenness)

    def transform(self, experiment: Experiment) -> optax.GradientTransformation:
        return muon(1.0)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        evenness = evidence.report(step_evenness)
        # Newton-Schulz leaves the singular values that it reaches between about 0.7 and 1.2.
        target = 0.2 * cast(float, self.lr) * math.sqrt(evenness.treated)
        if is_paced(experiment):
            target *= mean(rate_share, evidence.treated)
        # Size alone would not tell Muon from a faster AdamW.
        is_more_even = evenness.treated > evenness.control
        return [
            evidence.near(movement, target, 0.4),
            evidence.require(step_evenness, "above the control's", is_more_even),
            evidence.report(weight_rms),
        ]
