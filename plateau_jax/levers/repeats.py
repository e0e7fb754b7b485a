"""Repeated keys: more sightings of each key in a row."""

import dataclasses
import math
from typing import Any, Self, cast

import jax
import jax.numpy as jnp

from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import ADDS, Check, Evidence, Moment, Observation
from plateau_jax.levers.base import Lever
from plateau_jax.levers.rows import count_per_row, tokens_per_row
from plateau_jax.tasks.base import Knobs, Rows, Task, is_first_sighting
from plateau_jax.tasks.mqar import Mqar

_LARGEST_LISTED_POOL = 4096


def distinct_keys(seen: Observation) -> jax.Array:
    def is_new_key(rows: Rows) -> jax.Array:
        return is_first_sighting(rows.tokens, rows.is_real & ~rows.is_candidate)

    return count_per_row(seen.batch, is_new_key)


def sightings(seen: Observation) -> jax.Array:
    return tokens_per_row(seen) / 2 / distinct_keys(seen)


def _expected_keys(pool: Any, draws: Any) -> Any:
    """The distinct keys among so many draws, which may be a mix of the two nearest counts."""
    return pool * (1 - (1 - 1 / pool) ** (draws // 1) * (1 - draws % 1 / pool))


@dataclasses.dataclass(frozen=True)
class Repeats(Lever):
    """Draws a row's keys from a pool so small that each is seen `sightings` times on average.

    The row keeps its length, so it has fewer keys. To vary the two apart, give `keys` too: the row
    then has so many distinct keys on average, and the length that this takes.
    """

    name = "repeats"
    tasks = ("mqar",)
    examples = ("sightings=3/1.5", "sightings=2,keys=9", "sightings=1.3,keys=5")
    stage = ADDS  # after a lever that sets the length
    measures = (sightings, distinct_keys, tokens_per_row)

    sightings: float = setting(2.0, above=0)
    keys: float | None = setting(None, at_least=1)

    @property
    def sets(self) -> tuple[str, ...]:
        return ("key_pool",) if self.keys is None else ("key_pool", "pairs")

    def resolve(self, experiment: Experiment) -> Self:
        task = cast(Mqar, experiment.task)
        if self.keys is None:
            most = task.pairs + 1
            ordinary = most / _expected_keys(task.keys, task.pairs)
            if not ordinary < self.sightings <= most:
                raise UsageError(
                    f"sightings must be above {ordinary:.2f}, which ordinary rows have, and at "
                    f"most {most}, the pairs in a row, not {self.sightings:g}."
                )
        elif _expected_keys(task.keys, max(0, self.sightings * self.keys - 1)) < self.keys:
            raise UsageError(
                f"a row of {self.sightings * self.keys:g} pairs cannot hold {self.keys:g} distinct "
                f"keys: its last pair repeats one, and the rest are drawn from {task.keys}. "
                "Raise sightings."
            )
        return self

    def reshape(self, task: Task) -> Task:
        pairs = math.ceil(self.sightings * (self.keys or 0)) - 1
        return dataclasses.replace(cast(Mqar, task), pairs=max(pairs, cast(Mqar, task).pairs))

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        keys = cast(Mqar, now.experiment.task).keys
        pairs = knobs["pairs"] if self.keys is None else self.sightings * self.keys - 1
        pools = jnp.arange(1.0, min(keys, _LARGEST_LISTED_POOL) + 1)
        wanted, given = (pairs + 1) / self.sightings, _expected_keys(pools, pairs)
        # The pool at which `given` reaches `wanted`. On a GPU `jnp.interp` would search in a loop.
        above = jnp.clip((given <= wanted).sum(), 1, len(pools) - 1)
        rise = jnp.maximum(given[above] - given[above - 1], 1e-12)
        pool = above + jnp.clip((wanted - given[above - 1]) / rise, 0, 1)
        return knobs | {"key_pool": pool, "pairs": pairs}

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        return [
            evidence.near(sightings, self.sightings, 0.05),
            evidence.near(distinct_keys, self.keys, 0.05)
            if self.keys
            else evidence.report(distinct_keys),
        ]
