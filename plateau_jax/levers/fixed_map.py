"""Easy batches whose answers can be memorised, mixed into ordinary training."""

import dataclasses
from typing import cast

import jax

from plateau_jax.config import setting
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Check, Evidence, Moment, Observation
from plateau_jax.levers.base import Lever
from plateau_jax.levers.rows import is_chosen
from plateau_jax.tasks.base import Knobs
from plateau_jax.tasks.mqar import Mqar


def fixed_share(seen: Observation) -> jax.Array:
    """Whether every pair of this batch follows the fixed map."""
    task, (rows,) = cast(Mqar, seen.experiment.task), seen.batch
    follows = task.fixed_value(rows.tokens[:, ::2]) == rows.tokens[:, 1::2]
    return follows.all(where=rows.is_real[:, ::2])


@dataclasses.dataclass(frozen=True)
class FixedMap(Lever):
    """In `share` of the batches, chosen at random, each key has one global value."""

    name = "fixed_map"
    tasks = ("mqar",)
    examples = ("share=0.9",)
    measures = (fixed_share,)
    sets = ("fixed_map",)

    share: float = setting(0.1, above=0, at_most=1)

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        return knobs | {"fixed_map": is_chosen(now, self.share)}

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        return [evidence.by_chance(fixed_share, self.share)]
