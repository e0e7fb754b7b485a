"""Levers that change what the training rows hold."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax.config import setting
from plateau_jax.errors import UsageError, unknown
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.keys import chance
from plateau_jax.levers.arguments import ADDS, Check, Evidence, Measure, Moment, Observation, mean
from plateau_jax.levers.base import Lever
from plateau_jax.tasks.base import Batch, Knobs, Rows, Task, is_first_sighting
from plateau_jax.tasks.graded import Graded
from plateau_jax.tasks.mqar import Mqar

_LARGEST_KEY_POOL = 4096  # that `Repeats` considers


def flip_coin(now: Moment, share: float) -> jax.Array:
    """Returns true for a random `share` of the batches."""
    return chance(jax.random.bits(now.key, dtype=jnp.uint32), share)


def _count_per_row(batch: Batch, is_marked: Callable[[Rows], jax.Array]) -> jax.Array:
    """Returns the mean number of marked positions in a row."""
    marked = jnp.concatenate([is_marked(rows) for rows in batch], axis=None).sum()
    return marked / sum(len(rows.tokens) for rows in batch)


def tokens_per_row(seen: Observation) -> jax.Array:
    return _count_per_row(seen.batch, lambda rows: rows.is_real)


def answers_per_row(seen: Observation) -> jax.Array:
    return _count_per_row(seen.batch, lambda rows: rows.is_answer)


# Any task.


@functools.cache  # one function for each name, so that arms share it
def _knob_measure(name: str) -> Measure:
    def measure(seen: Observation) -> jax.Array:
        return jnp.asarray(seen.knobs[name])

    measure.__name__ = f"knob_{name}"
    return measure


@dataclasses.dataclass(frozen=True)
class Knob(Lever):
    """Sets knobs of the task, typed as `knob:NAME=VALUE`.

    Attributes:
        names: The name of a knob, or a sequence of names.
        values: One value for each name, as in `Knob("key_pool", 5)`.
    """

    name = "knob"
    examples = ("key_pool=5/3", "restatement_share=0.9")

    names: tuple[str, ...] = setting((), static=True)
    values: tuple[float, ...] = setting(())

    def validate(self) -> None:
        if len(self.names) != len(self.values):
            raise UsageError("give one value for each name, as in Knob('key_pool', 5).")

    @classmethod
    def from_doses(cls, doses: Mapping[str, Any]) -> Self:
        values = [int(value) if isinstance(value, bool) else value for value in doses.values()]
        return cls(tuple(doses), tuple(values))

    @property
    def doses(self) -> dict[str, Any]:
        return dict(zip(self.names, self.values, strict=True))

    @property
    def sets(self) -> tuple[str, ...]:
        return self.names

    @property
    def measures(self) -> Sequence[Measure]:
        return [_knob_measure(name) for name in self.names]

    def resolve(self, experiment: Experiment) -> Self:
        task = experiment.task
        ordinary = task.knobs()
        ranges = task.knob_ranges()
        if not self.names:
            choices = ", ".join(ordinary) or "none"
            raise UsageError(f"write knob:NAME=VALUE. Knobs of {task.name}: {choices}.")
        changed = {}
        for name, value in self.doses.items():
            if name not in ordinary:
                raise unknown(f"{task.name} knob", name, ordinary)
            default = ordinary[name]
            least, most = ranges.get(name, (-math.inf, math.inf))
            if isinstance(default, bool) and value not in (0, 1):
                raise UsageError(f"{name} must be true or false, not {value:g}.")
            if isinstance(default, int) and value % 1:
                raise UsageError(
                    f"{name} must be a whole number, like its default, not {value:g}. "
                    f"To allow fractions, write that default as {float(default)}."
                )
            if not least <= value <= most:
                raise UsageError(f"{name} must be from {least:g} to {most:g}, not {value:g}.")
            changed[name] = type(default)(value)
        task.vet(ordinary | changed)
        return self

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        changed = {}
        for name, value in self.doses.items():
            changed[name] = value.astype(jnp.result_type(knobs[name]))
        return knobs | changed

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        doses = self.doses.items()
        return [evidence.near(_knob_measure(name), value, 1e-3) for name, value in doses]

    def describe(self, experiment: Experiment) -> dict[str, Any]:
        return self.doses


# MQAR, whose rows are pairs of a key and a value.


def distinct_keys(seen: Observation) -> jax.Array:
    """Returns the mean number of distinct keys in a row."""

    def is_new_key(rows: Rows) -> jax.Array:
        return is_first_sighting(rows.tokens, rows.is_real & ~rows.is_candidate)

    return _count_per_row(seen.batch, is_new_key)


def sightings(seen: Observation) -> jax.Array:
    """Returns how often a key appears in its row, on average."""
    return tokens_per_row(seen) / 2 / distinct_keys(seen)


def _expected_keys(pool: Any, draws: Any) -> Any:
    """Returns the expected number of distinct keys in so many draws from a pool.

    A fractional number of draws stands for a random mix of the two nearest counts.
    """
    never_drawn = (1 - 1 / pool) ** (draws // 1) * (1 - draws % 1 / pool)
    return pool * (1 - never_drawn)


@dataclasses.dataclass(frozen=True)
class Repeats(Lever):
    """Draws a row's keys from a pool so small that each is seen `sightings` times on average.

    The row keeps its length, so it has fewer keys. To vary the two apart, give `keys` too: the row
    then has so many distinct keys on average, and the length that this takes.

    Attributes:
        sightings: How often a key appears in its row, on average.
        keys: The mean number of distinct keys in a row. None keeps the row's length.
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
        mqar = cast(Mqar, task)
        pairs = math.ceil(self.sightings * (self.keys or 0)) - 1
        return dataclasses.replace(mqar, pairs=max(pairs, mqar.pairs))

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        task = cast(Mqar, now.experiment.task)
        pairs = knobs["pairs"] if self.keys is None else self.sightings * self.keys - 1
        pools = jnp.arange(1.0, min(task.keys, _LARGEST_KEY_POOL) + 1)
        wanted_keys = (pairs + 1) / self.sightings
        keys_by_pool = _expected_keys(pools, pairs)
        # Interpolate the pool that gives `wanted_keys`. On a GPU, `jnp.interp` searches in a loop.
        above = jnp.clip((keys_by_pool <= wanted_keys).sum(), 1, len(pools) - 1)
        rise = jnp.maximum(keys_by_pool[above] - keys_by_pool[above - 1], 1e-12)
        pool = above + jnp.clip((wanted_keys - keys_by_pool[above - 1]) / rise, 0, 1)
        return knobs | {"key_pool": pool, "pairs": pairs}

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        repeated = evidence.near(sightings, self.sightings, 0.05)
        if self.keys is None:
            return [repeated, evidence.report(distinct_keys)]
        return [repeated, evidence.near(distinct_keys, self.keys, 0.05)]


def fixed_share(seen: Observation) -> jax.Array:
    """Returns whether every pair of this batch follows the fixed map."""
    task = cast(Mqar, seen.experiment.task)
    (rows,) = seen.batch
    follows_map = task.fixed_value(rows.tokens[:, ::2]) == rows.tokens[:, 1::2]
    return follows_map.all(where=rows.is_real[:, ::2])


@dataclasses.dataclass(frozen=True)
class FixedMap(Lever):
    """Gives each key one fixed value, which can be memorised, in a random `share` of the batches.

    Attributes:
        share: The probability that a batch follows the fixed map.
    """

    name = "fixed_map"
    tasks = ("mqar",)
    examples = ("share=0.9",)
    measures = (fixed_share,)
    sets = ("fixed_map",)

    share: float = setting(0.1, above=0, at_most=1)

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        return knobs | {"fixed_map": flip_coin(now, self.share)}

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        return [evidence.by_chance(fixed_share, self.share)]


# The graded task, whose documents mention an entity verbatim or restate it in other words.


def restatement_share(seen: Observation) -> jax.Array:
    """Returns the share of the answers that belong to a restatement."""
    restated = _count_per_row(seen.batch, lambda rows: rows.is_answer & rows.kinds["restatement"])
    return restated / answers_per_row(seen)


def restatement_words(seen: Observation) -> jax.Array:
    """Returns the mean number of distinct words in a document's restatements."""
    return _distinct_in_restatements(seen, 1)


def restated_properties(seen: Observation) -> jax.Array:
    """Returns the mean number of distinct properties that those words stand for."""
    return _distinct_in_restatements(seen, cast(Graded, seen.experiment.task).words_per_property)


def _distinct_in_restatements(seen: Observation, words_alike: int) -> jax.Array:
    """Counts restatement words, taking each run of `words_alike` in the vocabulary as one."""
    first_word = cast(Graded, seen.experiment.task).names

    def is_new(rows: Rows) -> jax.Array:
        is_word = rows.kinds["restatement"] & ~rows.is_answer
        return is_first_sighting((rows.tokens - first_word) // words_alike, is_word)

    return _count_per_row(seen.batch, is_new)


@dataclasses.dataclass(frozen=True)
class ReuseWords(Lever):
    """Restates a property with the same word throughout a document: the first one drawn for it."""

    name = "reuse_words"
    tasks = ("graded",)
    measures = (restatement_words, restated_properties, tokens_per_row, answers_per_row)
    sets = ("reuse_words",)

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        return knobs | {"reuse_words": True}

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        words = mean(restatement_words, evidence.treated)
        properties = mean(restated_properties, evidence.treated)
        wanted = f"{properties:.3g}: one a property"
        return [
            evidence.require(restatement_words, wanted, 0 < words == properties),
            evidence.report(tokens_per_row),
            evidence.report(answers_per_row),
        ]


@dataclasses.dataclass(frozen=True)
class MoreMentions(Lever):
    """Makes documents longer, with more `mentions` of their entities.

    Attributes:
        mentions: The mentions in a document. By default, twice the ordinary number.
    """

    name = "more_mentions"
    tasks = ("graded",)
    measures = (answers_per_row, tokens_per_row)

    mentions: int | None = setting(None, static=True)

    def resolve(self, experiment: Experiment) -> Self:
        ordinary = cast(Graded, experiment.task).mentions
        mentions = 2 * ordinary if self.mentions is None else self.mentions
        if mentions <= ordinary:
            raise UsageError(f"mentions must be above the ordinary {ordinary}, not {mentions}.")
        return dataclasses.replace(self, mentions=mentions)

    def reshape(self, task: Task) -> Task:
        return dataclasses.replace(cast(Graded, task), mentions=cast(int, self.mentions))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        mentions = evidence.near(answers_per_row, cast(int, self.mentions), 1e-3)
        return [mentions, evidence.report(tokens_per_row)]


@dataclasses.dataclass(frozen=True)
class DenseRestatements(Lever):
    """Makes a larger `share` of the mentions restatements, in documents of the ordinary length.

    Attributes:
        share: The share of the mentions that are restatements. It must be above the task's own.
    """

    name = "dense_restatements"
    tasks = ("graded",)
    examples = ("share=0.95",)
    measures = (restatement_share, restatement_words)
    sets = ("restatement_share",)

    share: float = setting(0.77, at_most=1)

    def resolve(self, experiment: Experiment) -> Self:
        ordinary = cast(Graded, experiment.task).restatement_share
        if self.share <= ordinary:
            raise UsageError(f"share must be above the ordinary {ordinary:g}, not {self.share:g}.")
        return self

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        # A run from scratch begins with a stage that has no restatements, and keeps it.
        has_restatements = knobs["restatement_share"] > 0
        return knobs | {"restatement_share": has_restatements * self.share}

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        # Check only the intervals that lie wholly after the verbatim stage.
        is_mixed = evidence.control[restatement_share.__name__] > 0
        had_verbatim_stage = not is_mixed[1:].all()
        if had_verbatim_stage:
            is_mixed[np.argmax(is_mixed)] = False  # the stage may end inside this interval
        mixed = evidence.where(is_mixed)
        return [mixed.near(restatement_share, self.share, 0.05), mixed.report(restatement_words)]
