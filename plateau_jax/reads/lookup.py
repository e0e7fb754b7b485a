"""Measures the two halves of a lookup in a model's weights: matching, and copying.

To answer a question, attention must go to the *source*, where the row showed the answer (the match
half), and what it finds there must reach the logits (the copy half). One *read* measures the first
as attention on the source. Another measures the second by forcing attention onto the source, and
taking the answer's *lead*: its logit minus the mean logit of the row's other candidates.

Shapes: N questions, L tokens a row, V logits, Y layers, H heads, F forcings.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plateau_jax.diagnosis.halves import CircuitReads, Reads
from plateau_jax.reads.model import Readable
from plateau_jax.reads.quiz import Questions, Quiz

# Attention is forced onto the source, or as controls, onto a wrong value or onto no candidate.
_RIGHT, _WRONG, _KEYS = range(3)
_TOKENS_AT_ONCE = 2048  # bounds memory, however many questions there are
_LEAST_ATTENTION = 1e-9  # keeps the log finite for a head that is certain


class Answers(NamedTuple):
    """What one set of weights makes of each question."""

    is_copied: np.ndarray  # N; the prediction is a candidate from the row
    ordinary_lead: np.ndarray  # N
    forced_lead: np.ndarray  # NxYxF; the answer's, or when forced onto the wrong value, that one's
    forced_variance: np.ndarray  # NxYxF; of the candidates' logits
    on_source: np.ndarray  # NxYxH; the mean attention on a position that holds the answer
    on_others: np.ndarray  # NxYxH; on any other visible position
    on_rivals: np.ndarray  # NxYxH; on another candidate


def read_quiz(model: Readable, quiz: Quiz) -> dict[str, CircuitReads]:
    """Returns the reads on each kind of question."""
    answers = _join([answer(model, questions) for questions in quiz.parts])
    readings = {}
    for kind in sorted(set(quiz.kinds)):
        is_of_kind = quiz.kinds == kind
        readings[kind] = CircuitReads(
            reported=average(answers, is_of_kind & quiz.is_reported),
            choosing=average(answers, is_of_kind & ~quiz.is_reported),
        )
    return readings


def average(answers: Answers, is_included: np.ndarray) -> Reads:
    """Turns the answers to some of the questions into reads."""
    mean = Answers(*(array[is_included].mean(axis=0, dtype=float) for array in answers))

    def log(attention: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(attention, _LEAST_ATTENTION))

    forced_lead = mean.forced_lead[:, _RIGHT]
    spread = np.sqrt(mean.forced_variance[:, _RIGHT])
    return Reads(
        candidate_share=mean.is_copied,
        ordinary_lead=mean.ordinary_lead,
        forced_lead=forced_lead,
        wrong_lead=mean.forced_lead[:, _WRONG],
        keys_lead=mean.forced_lead[:, _KEYS],
        scaled_lead=forced_lead / np.where(spread == 0, 1, spread),
        match=log(mean.on_source) - log(mean.on_others),
        preference=log(mean.on_source) - log(mean.on_rivals),
    )


def answer(model: Readable, questions: Questions) -> Answers:
    """Asks the questions in chunks of one size. The last is filled up with repeats."""
    count, length = questions.tokens.shape
    chunks = min(count, math.ceil(count * length / _TOKENS_AT_ONCE))
    indices = np.resize(np.arange(count), (chunks, math.ceil(count / chunks)))
    answers = _join([_answer(model, Questions(*(a[i] for a in questions))) for i in indices])
    return Answers(*(array[:count] for array in answers))


def _answer(model: Readable, questions: Questions) -> Answers:
    """Runs one ordinary pass, and one for each layer and forcing."""
    tokens_NxL, at_N, is_source_NxL = questions.tokens, questions.at, questions.is_source
    each_N = np.arange(len(at_N))
    is_visible_NxL = np.arange(tokens_NxL.shape[1]) <= at_N[:, None]
    allowed_FxNxL = [is_source_NxL, questions.is_wrong, is_visible_NxL & ~questions.is_candidate]

    def lead_and_variance(logits_NxV: np.ndarray, forcing: int) -> tuple[np.ndarray, np.ndarray]:
        # The target is the answer, except that attention forced onto a wrong value should copy it.
        place_N = allowed_FxNxL[_WRONG if forcing == _WRONG else _RIGHT].argmax(axis=1)
        is_target_NxL = tokens_NxL == tokens_NxL[each_N, place_N, None]
        logits_NxL = logits_NxV[each_N[:, None], tokens_NxL.clip(max=logits_NxV.shape[1] - 1)]
        target_N = logits_NxL.mean(axis=1, where=questions.is_distinct & is_target_NxL)
        rivals_N = logits_NxL.mean(axis=1, where=questions.is_distinct & ~is_target_NxL)
        return target_N - rivals_N, logits_NxL.var(axis=1, where=questions.is_distinct)

    logits_NxV, weights_NxYxHxL = model.ask(tokens_NxL, at_N, None, is_visible_NxL)

    def attention_on(places_NxL: np.ndarray) -> np.ndarray:
        return np.asarray(weights_NxYxHxL.mean(axis=-1, where=places_NxL[:, None, None]))

    forced = np.zeros((2, len(at_N), weights_NxYxHxL.shape[1], len(allowed_FxNxL)))
    for layer, forcing in np.ndindex(forced.shape[2:]):
        forced_NxV, _ = model.ask(tokens_NxL, at_N, layer, allowed_FxNxL[forcing])
        forced[:, :, layer, forcing] = lead_and_variance(forced_NxV, forcing)

    is_predicted_NxL = tokens_NxL == logits_NxV.argmax(axis=1, keepdims=True)
    return Answers(
        is_copied=np.asarray((is_predicted_NxL & questions.is_candidate).any(axis=1)),
        ordinary_lead=lead_and_variance(logits_NxV, _RIGHT)[0],
        forced_lead=forced[0],
        forced_variance=forced[1],
        on_source=attention_on(is_source_NxL),
        on_others=attention_on(is_visible_NxL & ~is_source_NxL),
        on_rivals=attention_on(questions.is_candidate & ~is_source_NxL),
    )


def _join(parts: Sequence[Answers]) -> Answers:
    return Answers(*map(np.concatenate, zip(*parts, strict=True)))
