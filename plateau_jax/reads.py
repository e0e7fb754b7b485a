"""The reads of many checkpoints: one compiled program, batched and spread over the devices."""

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
from plateau_jax.analysis.halves import Reading, Reads
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.models.base import Model, Params, Scores, attend
from plateau_jax.tasks.base import Batch, Rows

ALL = "all"  # the one kind of a task that has none


class Questions(NamedTuple):
    """Questions whose rows have one length. Every mask is false after the position `at`."""

    tokens: np.ndarray  # NxL
    at: np.ndarray  # N; the position whose logits are the answer
    is_source: np.ndarray  # NxL; where the answer was shown
    is_wrong: np.ndarray  # NxL; where one other value was shown
    is_candidate: np.ndarray  # NxL
    is_distinct: np.ndarray  # NxL; one position for each candidate token


class Quiz(NamedTuple):
    """Questions by row length. The labels run over all of them, in that order."""

    parts: tuple[Questions, ...]
    kinds: np.ndarray
    is_reported: np.ndarray  # the rest, from other rows, choose the layer and the head
    guess_share: float  # how often a guess among all the task's candidates is in the row

    def example(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """The row of median length, up to its question, and where its answer is."""
        ats = [(at, part, row) for part in self.parts for row, at in enumerate(part.at)]
        fitting = [found for found, other in zip(ats, self.kinds, strict=True) if other == kind]
        at, part, row = sorted(fitting, key=lambda found: found[0])[len(fitting) // 2]
        return part.tokens[row, : at + 1], np.flatnonzero(part.is_source[row])


def draw_quiz(experiment: Experiment, count: int) -> Quiz:
    """Up to `count` reported questions of each kind, and half as many to choose on."""
    task, size = experiment.task, experiment.batch_size
    rows = size * math.ceil(2 * count / size)
    return set_quiz(
        devices.run_once(lambda: task.draw(keys.root("reads"), rows, task.knobs())), count
    )


def set_quiz(batch: Batch, count: int) -> Quiz:
    """The quiz on these rows. It leaves out questions with one candidate, which have no lead."""
    random = np.random.default_rng(0)
    parts, kinds, is_reported = zip(*(_ask(rows, random) for rows in batch), strict=True)
    kind, reported = np.concatenate(kinds), np.concatenate(is_reported)
    is_kept = np.zeros(len(kind), bool)
    for name in batch[0].kinds or [ALL]:
        for side, most in ((True, count), (False, math.ceil(count / 2))):
            found = np.flatnonzero((kind == name) & (reported == side))
            if not found.size:
                raise UsageError(
                    "Too few questions show two candidates to choose between. Raise "
                    "reads.questions, or train on a task whose rows have more."
                )
            is_kept[random.permutation(found)[:most]] = True
    masks = np.split(is_kept, np.cumsum([len(part.at) for part in parts])[:-1])
    kept = [
        jax.tree.map(lambda array, mask=mask: array[mask], part)
        for part, mask in zip(parts, masks, strict=True)
        if mask.any()
    ]
    pool = np.unique(np.concatenate([rows.tokens[rows.is_candidate] for rows in batch]))
    shown = np.concatenate([part.is_distinct.sum(axis=1) for part in kept])
    return Quiz(tuple(kept), kind[is_kept], reported[is_kept], float(shown.mean() / pool.size))


def _ask(rows: Rows, random: np.random.Generator) -> tuple[Questions, np.ndarray, np.ndarray]:
    """Every question of these rows, its kind, and whether its row is a reported one."""
    rows = jax.tree.map(np.asarray, rows)
    length = rows.tokens.shape[1]
    is_first = np.zeros(rows.tokens.shape, bool)
    for row, (tokens, is_candidate) in enumerate(zip(rows.tokens, rows.is_candidate, strict=True)):
        places = np.flatnonzero(is_candidate)
        is_first[row, places[np.unique(tokens[places], return_index=True)[1]]] = True
    has_choice = np.cumsum(is_first, axis=1) - is_first > 1
    row_N, answer_N = np.nonzero(rows.is_answer & has_choice)

    tokens_NxL, referent_NxL = np.asarray(rows.tokens[row_N]), np.asarray(rows.referent[row_N])
    is_shown_NxL = np.asarray(rows.is_candidate[row_N]) & (np.arange(length) < answer_N[:, None])
    each = np.arange(len(row_N))
    is_other_NxL = is_shown_NxL & is_first[row_N] & (tokens_NxL != tokens_NxL[each, answer_N, None])
    wrong_N = np.argmax(is_other_NxL * (1 + random.random(is_other_NxL.shape)), axis=1)
    questions = Questions(
        tokens=tokens_NxL,
        at=(answer_N - 1).astype(np.int32),
        is_source=is_shown_NxL & (referent_NxL == referent_NxL[each, answer_N, None]),
        is_wrong=is_shown_NxL & (referent_NxL == referent_NxL[each, wrong_N, None]),
        is_candidate=is_shown_NxL,
        is_distinct=is_shown_NxL & is_first[row_N],
    )
    kinds = np.full(len(row_N), ALL, object)
    for name, mask in rows.kinds.items():
        kinds[mask[row_N, answer_N]] = name
    return questions, kinds, row_N % 3 > 0


RIGHT, WRONG, KEYS = FORCINGS = range(3)  # what attention is forced onto


class Answers(NamedTuple):
    """What the weights made of each question."""

    is_copied: jax.Array  # N; the prediction is a candidate from the row
    ordinary_lead: jax.Array  # N
    forced_lead: jax.Array  # NxYxF; the answer's, or when forced onto the wrong value, that one's
    forced_variance: jax.Array  # NxYxF; of the candidates' logits
    on_source: jax.Array  # NxYxH; the mean attention on a position that holds the answer
    on_others: jax.Array  # NxYxH; on any other visible position
    on_rivals: jax.Array  # NxYxH; on another candidate


def probe(params: Params, model: Model, layers: Sequence[int], questions: Questions) -> Answers:
    """One ordinary pass, and one for each layer and forcing. The model is traced once."""
    tokens_NxL, at_N = jnp.asarray(questions.tokens), jnp.asarray(questions.at)
    is_visible_NxL = jnp.arange(tokens_NxL.shape[1]) <= at_N[:, None]
    is_key_NxL = is_visible_NxL & ~questions.is_candidate
    allowed_FxNxL = jnp.stack([questions.is_source, questions.is_wrong, is_key_NxL])

    def one_pass(layer_and_forcing: jax.Array) -> tuple[jax.Array, ...]:
        layer, forcing = layer_and_forcing
        logits_NxV, weights_NxYxHxL = _force(
            params, model, tokens_NxL, at_N, layer, allowed_FxNxL[forcing]
        )
        logits_NxL = jnp.take_along_axis(logits_NxV, tokens_NxL, axis=1, mode="clip")
        place_N = jnp.argmax(allowed_FxNxL[jnp.where(forcing == WRONG, WRONG, RIGHT)], axis=1)
        is_target_NxL = tokens_NxL == jnp.take_along_axis(tokens_NxL, place_N[:, None], axis=1)
        ours, others = (
            logits_NxL.mean(axis=1, where=questions.is_distinct & side)
            for side in (is_target_NxL, ~is_target_NxL)
        )
        is_predicted_NxL = tokens_NxL == logits_NxV.argmax(axis=1, keepdims=True)
        places = (
            questions.is_source,
            *(among & ~questions.is_source for among in (is_visible_NxL, questions.is_candidate)),
        )
        return (
            (is_predicted_NxL & questions.is_candidate).any(axis=1),
            ours - others,
            logits_NxL.var(axis=1, where=questions.is_distinct),
            *(weights_NxYxHxL.mean(axis=-1, where=mask[:, None, None]) for mask in places),
        )

    passes = [(-1, RIGHT), *((layer, forcing) for layer in layers for forcing in FORCINGS)]
    is_copied, lead, variance, *attention = jax.lax.map(one_pass, jnp.array(passes))
    forced = (each[1:].T.reshape(-1, len(layers), len(FORCINGS)) for each in (lead, variance))
    return Answers(is_copied[0], lead[0], *forced, *(each[0] for each in attention))


def attention_maps(params: Params, model: Model, tokens_L: np.ndarray) -> jax.Array:
    """The YxHxLxL attention weights on one row."""
    maps = []

    def tap(scores: Scores) -> jax.Array:
        maps.append(attend(scores))
        return maps[-1]

    model.logits(params, jnp.asarray(tokens_L)[None], jnp.arange(len(tokens_L))[None], tap)
    return jnp.concatenate(maps)


def _force(
    params: Params,
    model: Model,
    tokens_NxL: jax.Array,
    at_N: jax.Array,
    layer: jax.Array,
    allowed_NxL: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The logits and attention at `at_N`, which in `layer` may only see the allowed positions."""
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


_AXIS = "checkpoints"
_TOKENS_AT_ONCE = 2048  # bounds memory, however many questions there are
_CHECKPOINTS_ON_A_GPU = 8
_LEAST_ATTENTION = 1e-9  # keeps the log finite for a head that is certain


def read_each(
    experiment: Experiment, quiz: Quiz, weights: Iterable[Params]
) -> Iterator[dict[str, Reading]]:
    """For each set of weights, its reading on each kind of question. Few are held at once."""
    mesh = Mesh(np.array(jax.local_devices()), (_AXIS,))
    width = mesh.size * (1 if devices.is_cpu() else _CHECKPOINTS_ON_A_GPU)
    split, shared = PartitionSpec(_AXIS), PartitionSpec()
    batched = jax.vmap(functools.partial(_answer, experiment), in_axes=(0, None))
    program = jax.jit(
        jax.shard_map(
            batched, mesh=mesh, in_specs=(split, shared), out_specs=split, check_vma=False
        ),
        compiler_options=devices.compiler_options(
            jax.default_backend(), is_large=experiment.hidden_weights > devices.LARGE
        ),
    )
    waiting = iter(weights)
    while some := list(itertools.islice(waiting, width)):
        padded = some + some[-1:] * (width - len(some))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
        answers = jax.device_get(program(stacked, quiz.parts))
        for index in range(len(some)):
            yield _readings(jax.tree.map(operator.itemgetter(index), answers), quiz)


def _answer(experiment: Experiment, params: Params, parts: Sequence[Questions]) -> Any:
    def in_chunks(questions: Questions) -> Any:
        count, length = questions.tokens.shape
        chunks = min(count, math.ceil(count * length / _TOKENS_AT_ONCE))
        # The last chunk is filled up with repeats, which are dropped again.
        index = np.resize(np.arange(count), (chunks, math.ceil(count / chunks)))
        answers = jax.lax.map(
            functools.partial(probe, params, experiment.model, experiment.tapped_layers),
            jax.tree.map(lambda array: array[index], questions),
        )
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], answers)

    with jax.default_matmul_precision(experiment.matmul_precision):
        return jax.tree.map(lambda *each: jnp.concatenate(each), *map(in_chunks, parts))


def _readings(answers: Answers, quiz: Quiz) -> dict[str, Reading]:
    def reads(is_among: np.ndarray) -> Reads:
        mean = jax.tree.map(lambda array: array[is_among].mean(axis=0, dtype=float), answers)
        source, others, rivals = (
            np.log(np.maximum(attention, _LEAST_ATTENTION))
            for attention in (mean.on_source, mean.on_others, mean.on_rivals)
        )
        forced, spread = mean.forced_lead[:, RIGHT], np.sqrt(mean.forced_variance[:, RIGHT])
        return Reads(
            candidate_share=mean.is_copied,
            ordinary_lead=mean.ordinary_lead,
            forced_lead=forced,
            wrong_lead=mean.forced_lead[:, WRONG],
            keys_lead=mean.forced_lead[:, KEYS],
            scaled_lead=forced / np.where(spread == 0, 1, spread),
            match=source - others,
            preference=source - rivals,
        )

    return {
        kind: Reading(
            *(reads((quiz.kinds == kind) & (quiz.is_reported == s)) for s in (True, False))
        )
        for kind in sorted(set(quiz.kinds))
    }
