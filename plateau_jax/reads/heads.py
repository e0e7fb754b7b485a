"""Scores each head as a previous-token head and as an induction head (Olsson et al. 2022).

The previous-token score is a head's mean attention on the position before. The induction score is
its mean attention on the tokens that followed earlier occurrences of the current token.

A language model is scored on repeated random tokens, as in that paper. A model of one task is
scored on the task's rows, since its heads work only there: one that has solved MQAR scores under
0.2 on
random tokens.

Shapes: B rows, L tokens a row, Y layers, H heads.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from plateau_jax.reads.model import Readable
from plateau_jax.reads.quiz import Rows

_TOKENS = 4096  # that are scored, of a task's rows of each length
_REPEATED_TOKENS = 1600
_TOKENS_AT_ONCE = 1024


class Sample(NamedTuple):
    """BxL tokens, and the positions over which each score is averaged."""

    tokens: np.ndarray
    for_previous: np.ndarray
    for_induction: np.ndarray


def repeated_tokens(vocab_size: int, length: int) -> Sample:
    """Returns rows of distinct random tokens, each followed by itself. They never vary."""
    period = min(length // 2, vocab_size)
    random = np.random.default_rng(0)
    rows = math.ceil(_REPEATED_TOKENS / (2 * period))
    tokens = np.tile([random.choice(vocab_size, period, replace=False) for _ in range(rows)], 2)
    # Position 1 is left out, since many heads rest on position 0 whatever it holds.
    is_late = np.broadcast_to(np.arange(2 * period) > 1, tokens.shape)
    return Sample(tokens, is_late, is_late)


def task_rows(rows: Rows) -> Sample:
    """Scores where the lookup needs each head: on the values shown, and before each answer."""
    some = slice(math.ceil(_TOKENS / rows.tokens.shape[1]))
    is_shown = rows.is_candidate & ~rows.is_answer if rows.is_candidate.any() else ~rows.is_answer
    asks = np.roll(rows.is_answer, -1, axis=1)
    return Sample(rows.model_input[some], is_shown[some], asks[some])


def score_heads(model: Readable, samples: Iterable[Sample]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the previous-token and the induction scores, each YxH. With no repeat, that is 0."""
    sums, counts = [], np.zeros(2)
    for sample in samples:
        count, length = sample.tokens.shape
        size = max(1, _TOKENS_AT_ONCE // length)
        for start in range(0, count, size):
            tokens_BxL, *are_scored = (array[start : start + size] for array in sample)
            is_same_BxLxL = np.tril(tokens_BxL[:, :, None] == tokens_BxL[:, None], -1)
            targets = np.eye(length, k=-1, dtype=bool), np.roll(is_same_BxLxL, 1, axis=-1)
            wanted = np.stack(
                [t & own[..., None] for t, own in zip(targets, are_scored, strict=True)]
            )
            weights = model.attention(tokens_BxL)
            sums.append(np.stack([np.einsum("byhql,bql->yh", weights, each) for each in wanted]))
            counts += wanted.any(axis=-1).sum(axis=(1, 2))
    previous_token, induction = np.sum(sums, axis=0) / np.maximum(counts, 1)[:, None, None]
    return previous_token, induction
