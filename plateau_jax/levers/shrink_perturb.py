"""Shrink and perturb (Ash and Adams 2020): pulls a trained network toward a fresh one."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from plateau_jax import keys
from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import SCALES, Check, Departure, Evidence, Start, mean
from plateau_jax.levers.base import Lever
from plateau_jax.levers.weights import hidden_or_all, put, rms, take
from plateau_jax.models.base import Params


def _hidden(params: Params, experiment: Experiment) -> jax.Array:
    return jnp.concatenate([w.ravel() for w in jax.tree.leaves(hidden_or_all(params, experiment))])


def start_rms(seen: Departure) -> jax.Array:
    """The hidden matrices' size. The control's is the size before."""
    return rms(_hidden(seen.params.scaled, seen.experiment))


def size_left(seen: Departure) -> jax.Array:
    return start_rms(seen) / rms(_hidden(seen.params.replaced, seen.experiment))


def fresh_rms(seen: Departure) -> jax.Array:
    """The size of freshly initialised hidden matrices, from a draw of its own."""
    return rms(_hidden(seen.experiment.init(keys.root("fresh size"))[0], seen.experiment))


def fresh_share(seen: Departure) -> jax.Array:
    """The part of the new weights that is no multiple of the old, in the size of fresh ones."""
    old, new = (_hidden(p, seen.experiment) for p in (seen.params.replaced, seen.params.scaled))
    return rms(new - old * (new @ old) / (old @ old)) / fresh_rms(seen)


@dataclasses.dataclass(frozen=True)
class ShrinkPerturb(Lever):
    """Once, every weight becomes `keep` times itself plus `fresh` times a newly initialised one."""

    name = "shrink_perturb"
    examples = ("keep=0.8,fresh=0.2",)
    stage = SCALES
    measures = ()
    start_measures = (start_rms, size_left, fresh_rms, fresh_share)

    keep: float = setting(0.6, at_least=0, at_most=1)
    fresh: float = setting(0.1, at_least=0, at_most=1)

    def validate(self) -> None:
        if self.fresh == 0 and self.keep in (0, 1):
            raise UsageError("with fresh=0, keep must be above 0 and under 1.")

    def start(self, params: Params, at: Start) -> Params:
        fresh, _ = at.experiment.init(at.key)
        mixed = jax.tree.map(lambda old, new: self.keep * old + self.fresh * new, params, fresh)
        return put(params, take(mixed, at.experiment, "all"))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        before = mean(start_rms, evidence.treated) / mean(size_left, evidence.treated)
        left = math.hypot(self.keep, self.fresh * mean(fresh_rms, evidence.treated) / before)
        is_fresh = abs(mean(fresh_share, evidence.treated) - self.fresh) <= 0.1 * self.fresh + 1e-4
        return [
            evidence.near(size_left, left, 0.05),
            evidence.require(fresh_share, f"about {self.fresh:.3g}", is_fresh),
            evidence.report(start_rms),
        ]
