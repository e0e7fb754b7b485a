"""Easy batches of short rows, mixed into ordinary training."""

import dataclasses
from typing import Self, cast

import jax
import jax.numpy as jnp

from plateau_jax.config import setting
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Check, Evidence, Moment, Observation, mean
from plateau_jax.levers.base import Lever
from plateau_jax.levers.rows import is_chosen, short_length, tokens_per_row, with_length
from plateau_jax.tasks.base import Knobs
from plateau_jax.tasks.mqar import Mqar


def short_share(seen: Observation) -> jax.Array:
    """Whether this batch's rows are shorter than ordinary ones."""
    return tokens_per_row(seen) < cast(Mqar, seen.experiment.task).row_tokens - 0.5


@dataclasses.dataclass(frozen=True)
class ShortRows(Lever):
    """In `share` of the batches, chosen at random, rows are only `tokens` long."""

    name = "short_rows"
    tasks = ("mqar",)
    examples = ("share=0.9",)
    measures = (short_share, tokens_per_row)
    sets = ("pairs",)

    share: float = setting(0.1, above=0, at_most=1)
    tokens: int | None = setting(None)

    def resolve(self, experiment: Experiment) -> Self:
        return dataclasses.replace(self, tokens=short_length(self.tokens, experiment))

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        full = cast(Mqar, now.experiment.task).row_tokens
        tokens = jnp.where(is_chosen(now, self.share), cast(int, self.tokens), full)
        return with_length(knobs, tokens)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        full = cast(Mqar, experiment.task).row_tokens
        cut = mean(short_share, evidence.treated) * (full - cast(int, self.tokens))
        return [
            evidence.by_chance(short_share, self.share),
            evidence.near(tokens_per_row, full - cut, 1e-3),
        ]
