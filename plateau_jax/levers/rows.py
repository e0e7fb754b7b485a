"""What the levers on the rows have in common."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp

from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Moment, Observation
from plateau_jax.tasks.base import Batch, Knobs, Rows, is_first_sighting
from plateau_jax.tasks.graded import Graded
from plateau_jax.tasks.mqar import Mqar
from plateau_jax.tasks.sampling import chance


def count_per_row(batch: Batch, marked: Callable[[Rows], jax.Array]) -> jax.Array:
    """The mean number of marked positions in a row."""
    total = jnp.concatenate([marked(rows) for rows in batch], axis=None).sum()
    return total / sum(len(rows.tokens) for rows in batch)


def tokens_per_row(seen: Observation) -> jax.Array:
    return count_per_row(seen.batch, lambda rows: rows.is_real)


def answers_per_row(seen: Observation) -> jax.Array:
    return count_per_row(seen.batch, lambda rows: rows.is_answer)


def restatement_share(seen: Observation) -> jax.Array:
    restated = count_per_row(seen.batch, lambda rows: rows.is_answer & rows.kinds["restatement"])
    return restated / answers_per_row(seen)


def restatement_words(seen: Observation) -> jax.Array:
    """Distinct words in a document's restatements."""
    return distinct_in_restatements(seen, 1)


def distinct_in_restatements(seen: Observation, words_alike: int) -> jax.Array:
    """Counts restatement words, taking each run of `words_alike` in the vocabulary as one."""
    first_word = cast(Graded, seen.experiment.task).names

    def is_new(rows: Rows) -> jax.Array:
        is_word = rows.kinds["restatement"] & ~rows.is_answer
        return is_first_sighting((rows.tokens - first_word) // words_alike, is_word)

    return count_per_row(seen.batch, is_new)


def is_chosen(now: Moment, share: float) -> jax.Array:
    """A coin flip for this batch."""
    return chance(jax.random.bits(now.key, dtype=jnp.uint32), share)


def short_length(tokens: int | None, experiment: Experiment) -> int:
    """The tokens of a short MQAR row: as typed, or about a quarter of the ordinary row."""
    full = cast(Mqar, experiment.task).row_tokens
    tokens = max(4, 2 * round(full / 8)) if tokens is None else tokens
    if tokens % 2 or not 4 <= tokens < full:
        raise UsageError(
            f"tokens must be even, at least 4 and under the ordinary {full}, not {tokens}."
        )
    return tokens


def with_length(knobs: Knobs, tokens: Any) -> Knobs:
    """The knobs for MQAR rows of so many tokens, the closing pair included."""
    return knobs | {"pairs": tokens / 2 - 1}
