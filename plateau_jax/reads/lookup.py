"""Measures the two halves of a lookup in a model's weights: matching, and copying.

To answer a question, attention must go to the *source*, where the row showed the answer (the match
half), and what it finds there must reach the logits (the copy half). One *read* measures the first
as attention on the source. Another measures the second by forcing attention onto the source, and
taking the answer's *lead*: its logit minus the mean logit of the row's other candidates.

`draw_quiz` draws the questions, and `read_each` asks them of each checkpoint.

Shapes: N questions, L tokens a row, V logits, Y layers, H heads, F forcings.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from plateau_jax import devices, keys
from plateau_jax.diagnosis.halves import CircuitReads, Reads
from plateau_jax.errors import UsageError
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.models.base import Model, Params, Scores, attend
from plateau_jax.tasks.base import Batch, Rows

ALL = "all"  # the kind of every question, in a task that has no kinds
# Attention is forced onto the source, or as controls, onto a wrong value or onto no candidate.
_RIGHT, _WRONG, _KEYS = _FORCINGS = range(3)
_NO_LAYER = -1
_AXIS = "checkpoints"
_TOKENS_AT_ONCE = 2048  # bounds memory, however many questions there are
_CHECKPOINTS_ON_A_GPU = 8
_LEAST_ATTENTION = 1e-9  # keeps the log finite for a head that is certain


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

    def example(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns a question of median length: its tokens, and the positions of its source."""
        questions = []
        for part in self.parts:
            for tokens, at, is_source in zip(part.tokens, part.at, part.is_source, strict=True):
                questions.append((tokens[: at + 1], np.flatnonzero(is_source)))
        of_kind = list(itertools.compress(questions, self.kinds == kind))
        of_kind.sort(key=lambda question: len(question[0]))
        return of_kind[len(of_kind) // 2]


class Answers(NamedTuple):
    """What one set of weights makes of each question."""

    is_copied: jax.Array  # N; the prediction is a candidate from the row
    ordinary_lead: jax.Array  # N
    forced_lead: jax.Array  # NxYxF; the answer's, or when forced onto the wrong value, that one's
    forced_variance: jax.Array  # NxYxF; of the candidates' logits
    on_source: jax.Array  # NxYxH; the mean attention on a position that holds the answer
    on_others: jax.Array  # NxYxH; on any other visible position
    on_rivals: jax.Array  # NxYxH; on another candidate


# Drawing the questions.


def draw_quiz(experiment: Experiment, count: int) -> Quiz:
    """Draws up to `count` reported questions of each kind, and half as many to choose on."""
    task = experiment.task
    row_count = experiment.batch_size * math.ceil(2 * count / experiment.batch_size)
    batch = devices.run_once(lambda: task.draw(keys.root("reads"), row_count, task.knobs()))
    return _sample_quiz(batch, count)


def _sample_quiz(batch: Batch, count: int) -> Quiz:
    random = np.random.default_rng(0)
    found = [_find_questions(rows, random) for rows in batch]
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


def _find_questions(
    rows: Rows, random: np.random.Generator
) -> tuple[Questions, np.ndarray, np.ndarray]:
    """Returns every question in these rows, its kind, and whether it is a reported one.

    A question that follows only one candidate has no lead, and is left out.
    """
    rows = jax.tree.map(np.asarray, rows)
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


# Reading many checkpoints.


def read_each(
    experiment: Experiment, quiz: Quiz, weights: Iterable[Params]
) -> Iterator[dict[str, CircuitReads]]:
    """Yields, for each set of weights, its reading on each kind of question.

    One compiled program reads a few sets at a time, spread over the devices.
    """
    mesh = Mesh(np.array(jax.local_devices()), (_AXIS,))
    at_once = mesh.size * (1 if devices.is_cpu() else _CHECKPOINTS_ON_A_GPU)
    split = PartitionSpec(_AXIS)
    shared = PartitionSpec()
    batched = jax.vmap(functools.partial(_answer_quiz, experiment), in_axes=(0, None))
    sharded = jax.shard_map(
        batched, mesh=mesh, in_specs=(split, shared), out_specs=split, check_vma=False
    )
    is_large = experiment.parts.hidden_weights > devices.LARGE
    options = devices.compiler_options(jax.default_backend(), is_large=is_large)
    program = jax.jit(sharded, compiler_options=options)

    waiting = iter(weights)
    while some := list(itertools.islice(waiting, at_once)):
        padded = some + some[-1:] * (at_once - len(some))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
        answers = jax.device_get(program(stacked, quiz.parts))
        for index in range(len(some)):
            yield _summarise(jax.tree.map(operator.itemgetter(index), answers), quiz)


def _summarise(answers: Answers, quiz: Quiz) -> dict[str, CircuitReads]:
    readings = {}
    for kind in sorted(set(quiz.kinds)):
        is_of_kind = quiz.kinds == kind
        readings[kind] = CircuitReads(
            reported=_average(answers, is_of_kind & quiz.is_reported),
            choosing=_average(answers, is_of_kind & ~quiz.is_reported),
        )
    return readings


def _average(answers: Answers, is_included: np.ndarray) -> Reads:
    """Turns the answers to some of the questions into reads."""
    mean = jax.tree.map(lambda array: array[is_included].mean(axis=0, dtype=float), answers)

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


# Running the model on one set of weights.


def _answer_quiz(experiment: Experiment, params: Params, parts: Sequence[Questions]) -> Any:
    """Returns the `Answers` to all parts, which it asks in chunks to bound memory."""
    answer = functools.partial(_answer, params, experiment.model, experiment.tapped_layers)

    def answer_in_chunks(questions: Questions) -> Any:
        count, length = questions.tokens.shape
        chunks = min(count, math.ceil(count * length / _TOKENS_AT_ONCE))
        # The last chunk is filled up with repeats, which are dropped again.
        index = np.resize(np.arange(count), (chunks, math.ceil(count / chunks)))
        answers = jax.lax.map(answer, jax.tree.map(lambda array: array[index], questions))
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], answers)

    with jax.default_matmul_precision(experiment.matmul_precision):
        by_part = [answer_in_chunks(questions) for questions in parts]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *by_part)


def _answer(params: Params, model: Model, layers: Sequence[int], questions: Questions) -> Answers:
    """Runs one ordinary pass, and one for each layer and forcing. The model is traced once."""
    tokens_NxL = jnp.asarray(questions.tokens)
    at_N = jnp.asarray(questions.at)
    is_visible_NxL = jnp.arange(tokens_NxL.shape[1]) <= at_N[:, None]
    is_key_NxL = is_visible_NxL & ~questions.is_candidate
    allowed_FxNxL = jnp.stack([questions.is_source, questions.is_wrong, is_key_NxL])

    def one_pass(layer_and_forcing: jax.Array) -> Any:
        layer, forcing = layer_and_forcing
        logits_NxV, weights_NxYxHxL = _run_forced(
            params, model, tokens_NxL, at_N, layer, allowed_FxNxL[forcing]
        )
        # The target is the answer, except that attention forced onto a wrong value should copy it.
        logits_NxL = jnp.take_along_axis(logits_NxV, tokens_NxL, axis=1, mode="clip")
        place_N = jnp.argmax(allowed_FxNxL[jnp.where(forcing == _WRONG, _WRONG, _RIGHT)], axis=1)
        is_target_NxL = tokens_NxL == jnp.take_along_axis(tokens_NxL, place_N[:, None], axis=1)
        is_rival_NxL = ~is_target_NxL
        target_logit_N = logits_NxL.mean(axis=1, where=questions.is_distinct & is_target_NxL)
        rival_logit_N = logits_NxL.mean(axis=1, where=questions.is_distinct & is_rival_NxL)

        is_predicted_NxL = tokens_NxL == logits_NxV.argmax(axis=1, keepdims=True)
        places: list[Any] = [
            questions.is_source,
            is_visible_NxL & ~questions.is_source,
            questions.is_candidate & ~questions.is_source,
        ]
        is_copied_N = (is_predicted_NxL & questions.is_candidate).any(axis=1)
        lead_N = target_logit_N - rival_logit_N
        variance_N = logits_NxL.var(axis=1, where=questions.is_distinct)
        attention = [weights_NxYxHxL.mean(axis=-1, where=mask[:, None, None]) for mask in places]
        return is_copied_N, lead_N, variance_N, *attention

    def by_layer_and_forcing(by_pass: jax.Array) -> jax.Array:
        return by_pass[1:].T.reshape(-1, len(layers), len(_FORCINGS))

    passes = [(_NO_LAYER, _RIGHT), *itertools.product(layers, _FORCINGS)]  # the first is ordinary
    results = jax.lax.map(one_pass, jnp.array(passes))
    is_copied, lead, variance, on_source, on_others, on_rivals = results
    return Answers(
        is_copied=is_copied[0],
        ordinary_lead=lead[0],
        forced_lead=by_layer_and_forcing(lead),
        forced_variance=by_layer_and_forcing(variance),
        on_source=on_source[0],
        on_others=on_others[0],
        on_rivals=on_rivals[0],
    )


def _run_forced(
    params: Params,
    model: Model,
    tokens_NxL: jax.Array,
    at_N: jax.Array,
    layer: jax.Array,
    allowed_NxL: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns the logits and attention at `at_N`, which in `layer` sees only allowed positions."""
    attention = []

    def tap(scores: Scores) -> jax.Array:
        is_asked = (scores.queries == at_N[:, None])[:, None, :, None]
        is_forced = is_asked & (layer == scores.layer)
        visible = jnp.where(is_forced, allowed_NxL[:, None, None], scores.visible)
        weights = attend(scores._replace(visible=visible))
        attention.append(jnp.where(is_asked, weights, 0).sum(axis=2))
        return weights

    logits_NxV = model.logits(params, tokens_NxL, at_N[:, None], tap)[:, 0]
    return logits_NxV, jnp.stack(attention, axis=1)


def attention_maps(params: Params, model: Model, tokens_L: np.ndarray) -> jax.Array:
    """Returns the YxHxLxL attention weights on one row."""
    maps = []

    def tap(scores: Scores) -> jax.Array:
        maps.append(attend(scores))
        return maps[-1]

    model.logits(params, jnp.asarray(tokens_L)[None], jnp.arange(len(tokens_L))[None], tap)
    return jnp.concatenate(maps)
