"""Finds the questions in rows of tokens, with the places that hold each one's answer.

Shapes: N questions, B rows, L tokens a row.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from plateau_jax.errors import UsageError

ALL = "all"  # the kind of every question, in a task that has no kinds


class Rows(NamedTuple):
    """The BxL arrays that give each token its role, as `tasks.base.Rows` describes them."""

    tokens: np.ndarray
    model_input: np.ndarray
    is_answer: np.ndarray
    is_candidate: np.ndarray
    referent: np.ndarray
    kinds: Mapping[str, np.ndarray]


class Questions(NamedTuple):
    """Questions whose rows have one length. Every mask is false after the position `at`."""

    tokens: np.ndarray  # NxL; each question has its own copy of its row, as the model sees it
    at: np.ndarray  # N; the position whose logits are the answer
    is_source: np.ndarray  # NxL; where the answer was shown
    is_wrong: np.ndarray  # NxL; where one other value was shown
    is_candidate: np.ndarray  # NxL; where any possible answer was shown
    is_distinct: np.ndarray  # NxL; one position for each candidate token


class Quiz(NamedTuple):
    """All the questions that a checkpoint is asked."""

    parts: tuple[Questions, ...]  # one for each length of row
    kinds: np.ndarray  # for each question, part after part
    is_reported: np.ndarray  # likewise; the others, from other rows, choose the layer and the head
    guess_share: float  # how often a guess among all the task's candidates is in the row

    def is_induction(self, kind: str) -> bool:
        """Says whether most answers were shown right after the token that now asks for them."""
        follows = []
        for part in self.parts:
            each = np.arange(len(part.at))
            before_source = part.tokens[each, part.is_source.argmax(axis=1) - 1]
            follows.append(before_source == part.tokens[each, part.at])
        return bool(np.concatenate(follows)[self.kinds == kind].mean() > 0.5)

    def example(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns a question of median length: its tokens, and the positions of its source."""
        questions = []
        for part in self.parts:
            for tokens, at, is_source in zip(part.tokens, part.at, part.is_source, strict=True):
                questions.append((tokens[: at + 1], np.flatnonzero(is_source)))
        of_kind = list(itertools.compress(questions, self.kinds == kind))
        of_kind.sort(key=lambda question: len(question[0]))
        return of_kind[len(of_kind) // 2]


def sample_quiz(batch: Sequence[Rows], count: int) -> Quiz:
    """Takes up to `count` reported questions of each kind, and half as many to choose on."""
    random = np.random.default_rng(0)
    found = [find_questions(rows, random) for rows in batch]
    parts, kinds_by_part, is_reported_by_part = zip(*found, strict=True)
    kinds = np.concatenate(kinds_by_part)
    is_reported = np.concatenate(is_reported_by_part)

    is_kept = np.zeros(len(kinds), bool)
    for kind in batch[0].kinds or [ALL]:
        for is_on_side, most in ((is_reported, count), (~is_reported, math.ceil(count / 2))):
            indices = np.flatnonzero((kinds == kind) & is_on_side)
            if not indices.size:
                raise UsageError(
                    "Too few questions show two candidates to choose between. Raise "
                    "reads.questions, or train on a task whose rows have more."
                )
            is_kept[random.permutation(indices)[:most]] = True

    kept = []
    ends = np.cumsum([len(part.at) for part in parts])
    for part, mask in zip(parts, np.split(is_kept, ends[:-1]), strict=True):
        if mask.any():
            kept.append(Questions(*(array[mask] for array in part)))

    all_candidates = np.unique(np.concatenate([rows.tokens[rows.is_candidate] for rows in batch]))
    candidates_shown = np.concatenate([part.is_distinct.sum(axis=1) for part in kept])
    guess_share = float(candidates_shown.mean() / all_candidates.size)
    return Quiz(tuple(kept), kinds[is_kept], is_reported[is_kept], guess_share)


def find_questions(
    rows: Rows, random: np.random.Generator
) -> tuple[Questions, np.ndarray, np.ndarray]:
    """Returns every question in these rows, its kind, and whether it is a reported one.

    A question that follows only one candidate has no lead, and is left out.
    """
    is_first = np.zeros(rows.tokens.shape, bool)  # the first mention of each candidate token
    for row, (tokens, is_candidate) in enumerate(zip(rows.tokens, rows.is_candidate, strict=True)):
        places = np.flatnonzero(is_candidate)
        _, firsts = np.unique(tokens[places], return_index=True)
        is_first[row, places[firsts]] = True
    candidates_before = np.cumsum(is_first, axis=1) - is_first
    row_N, answer_N = np.nonzero(rows.is_answer & (candidates_before > 1))

    each = np.arange(len(row_N))
    tokens_NxL = np.asarray(rows.tokens[row_N])
    referent_NxL = np.asarray(rows.referent[row_N])
    is_before_NxL = np.arange(rows.tokens.shape[1]) < answer_N[:, None]
    is_shown_NxL = np.asarray(rows.is_candidate[row_N]) & is_before_NxL
    is_distinct_NxL = is_shown_NxL & is_first[row_N]
    # The wrong value is a random one of the other candidates.
    is_other_NxL = is_distinct_NxL & (tokens_NxL != tokens_NxL[each, answer_N, None])
    wrong_N = np.argmax(is_other_NxL * (1 + random.random(is_other_NxL.shape)), axis=1)
    questions = Questions(
        tokens=np.asarray(rows.model_input[row_N]),
        at=(answer_N - 1).astype(np.int32),
        is_source=is_shown_NxL & (referent_NxL == referent_NxL[each, answer_N, None]),
        is_wrong=is_shown_NxL & (referent_NxL == referent_NxL[each, wrong_N, None]),
        is_candidate=is_shown_NxL,
        is_distinct=is_distinct_NxL,
    )

    kinds = np.full(len(row_N), ALL, object)
    for kind, mask in rows.kinds.items():
        kinds[mask[row_N, answer_N]] = kind
    is_reported = row_N % 3 > 0  # two rows in three
    return questions, kinds, is_reported
