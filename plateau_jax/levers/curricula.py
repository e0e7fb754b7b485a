"""Levers that give the model an easier form of the task first, or from time to time."""

import abc
import dataclasses
import functools
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers.arguments import Check, Evidence, Moment, Observation, mean
from plateau_jax.levers.base import FROM_SCRATCH, Lever, share_of_wait
from plateau_jax.levers.rows import flip_coin, restatement_share, tokens_per_row
from plateau_jax.models.base import Params
from plateau_jax.tasks.base import Knobs
from plateau_jax.tasks.graded import Graded
from plateau_jax.tasks.mqar import Mqar
from plateau_jax.verdict.settings import MOST_UPDATES


def _full_length(experiment: Experiment) -> int:
    """Returns the tokens in an ordinary MQAR row."""
    return cast(Mqar, experiment.task).row_tokens


def _short_length(tokens: int | None, experiment: Experiment) -> int:
    """Returns the tokens in a short row: as given, or about a quarter of the ordinary row."""
    full = _full_length(experiment)
    if tokens is None:
        tokens = max(4, 2 * round(full / 8))
    if tokens % 2 or not 4 <= tokens < full:
        raise UsageError(
            f"tokens must be even, at least 4 and under the ordinary {full}, not {tokens}."
        )
    return tokens


def _with_length(knobs: Knobs, tokens: Any) -> Knobs:
    """Returns the knobs for rows of so many tokens, the closing pair included."""
    return knobs | {"pairs": tokens / 2 - 1}


@dataclasses.dataclass(frozen=True)
class Lengthening(Lever):
    """Starts rows at `tokens`, and grows them each `every` updates up to the ordinary length."""

    tasks = ("mqar",)
    measures = (tokens_per_row,)
    sets = ("pairs",)

    tokens: int | None = setting(None)
    every: int | None = setting(None, at_least=1, at_most=MOST_UPDATES)

    @property
    @abc.abstractmethod
    def step(self) -> Any:
        """Returns how many tokens a row grows by at a time."""

    @abc.abstractmethod
    def usual_every(self, pairs_to_add: int) -> float:
        """Returns the default `every`, as a share of the usual wait."""

    def resolve(self, experiment: Experiment) -> Self:
        tokens = _short_length(self.tokens, experiment)
        pairs_to_add = (_full_length(experiment) - tokens) // 2
        every = self.every or share_of_wait(experiment, self.usual_every(pairs_to_add))
        return dataclasses.replace(self, tokens=tokens, every=every)

    def _length(self, clock: Any, experiment: Experiment) -> Any:
        growth = clock // self.every * self.step
        return (self.tokens + growth).clip(0, _full_length(experiment))

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        return _with_length(knobs, self._length(now.clock, now.experiment))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        schedule = functools.partial(self._length, experiment=experiment)
        return [evidence.follows(tokens_per_row, schedule, 1e-3)]


@dataclasses.dataclass(frozen=True)
class LengthRamp(Lengthening):
    """Starts rows at `tokens`, and adds a pair each `every` updates, up to the ordinary length.

    Attributes:
        tokens: The first length. By default, about a quarter of the ordinary row.
        every: The updates at each length. By default, rows are full after 3/4 of
            `test.usual_wait`.
    """

    name = "length_ramp"
    examples = ("every=1500",)
    step = 2

    def usual_every(self, pairs_to_add: int) -> float:
        return 3 / 4 / pairs_to_add


@dataclasses.dataclass(frozen=True)
class StagedLength(Lengthening):
    """Starts rows at `tokens`, and adds as many each `every` updates, up to the ordinary length.

    Attributes:
        tokens: The first length. By default, about a quarter of the ordinary row.
        every: The updates at each length. By default, 1/24 of `test.usual_wait`.
    """

    name = "staged_length"
    examples = ("every=1000",)

    @property
    def step(self) -> Any:
        return self.tokens

    def usual_every(self, pairs_to_add: int) -> float:
        return 1 / 24


def short_share(seen: Observation) -> jax.Array:
    """Returns whether this batch's rows are shorter than ordinary ones."""
    return tokens_per_row(seen) < _full_length(seen.experiment) - 0.5


@dataclasses.dataclass(frozen=True)
class ShortRows(Lever):
    """Shortens the rows to `tokens` in a random `share` of the batches.

    Attributes:
        share: The probability that a batch has short rows.
        tokens: The length of a short row. By default, about a quarter of the ordinary row.
    """

    name = "short_rows"
    tasks = ("mqar",)
    examples = ("share=0.9",)
    measures = (short_share, tokens_per_row)
    sets = ("pairs",)

    share: float = setting(0.1, above=0, at_most=1)
    tokens: int | None = setting(None)

    def resolve(self, experiment: Experiment) -> Self:
        return dataclasses.replace(self, tokens=_short_length(self.tokens, experiment))

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        is_short = flip_coin(now, self.share)
        tokens = jnp.where(is_short, cast(int, self.tokens), _full_length(now.experiment))
        return _with_length(knobs, tokens)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        full = _full_length(experiment)
        tokens_cut = mean(short_share, evidence.treated) * (full - cast(int, self.tokens))
        return [
            evidence.by_chance(short_share, self.share),
            evidence.near(tokens_per_row, full - tokens_cut, 1e-3),
        ]


class _Progress(NamedTuple):
    """The state of `MasteryGate`. Checkpoints store its fields by name."""

    tally: jax.Array  # the sum and the count of this interval's accuracies
    is_mastered: jax.Array


def train_verbatim_accuracy(seen: Observation) -> jax.Array:
    return jnp.asarray(seen.metrics["verbatim_accuracy"])


@dataclasses.dataclass(frozen=True)
class MasteryGate(Lever):
    """Adds restatements once verbatim training accuracy reaches `floor`, not at a fixed update.

    Attributes:
        floor: The mean accuracy to reach over one interval between evaluations.
    """

    name = "mastery_gate"
    tasks = ("graded",)
    commands = (FROM_SCRATCH,)
    measures = (restatement_share, train_verbatim_accuracy)
    sets = ("restatement_share",)

    floor: float = setting(0.99, above=0, at_most=1)

    def init(self, params: Params, experiment: Experiment) -> Any:
        return _Progress(jnp.zeros(2), jnp.array(False))

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        ordinary = cast(Graded, now.experiment.task).restatement_share
        return knobs | {"restatement_share": now.state.is_mastered * ordinary}

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        tally = now.state.tally + jnp.array([train_verbatim_accuracy(seen), 1.0])
        ends_interval = (now.clock + 1) % now.experiment.evaluation.every == 0
        accuracy = tally[0] / tally[1]
        is_mastered = now.state.is_mastered | (ends_interval & (accuracy >= self.floor))
        return updates, _Progress(jnp.where(ends_interval, 0, tally), is_mastered)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        curve = evidence.treated
        is_reached = curve[train_verbatim_accuracy.__name__] >= self.floor
        is_reached &= curve.updates % experiment.evaluation.every == 0
        should_restate = np.logical_or.accumulate(is_reached)[:-1]
        has_restated = curve[restatement_share.__name__][1:] > 0
        is_on_time = np.array_equal(has_restated, should_restate)
        wanted = "0, as verbatim is not learned"
        if is_reached.any():
            wanted = f"0 until update {curve.updates[is_reached][0]:,}"
        return [
            evidence.require(restatement_share, wanted, is_on_time),
            evidence.report(train_verbatim_accuracy),
        ]
