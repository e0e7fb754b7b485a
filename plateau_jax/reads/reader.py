"""The reads of many checkpoints: one compiled program, batched and spread over the devices."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from plateau_jax import checkpoints, devices
from plateau_jax.experiment import Experiment
from plateau_jax.models.base import Params
from plateau_jax.reads.probe import KEYS, RIGHT, WRONG, Answers, probe
from plateau_jax.reads.questions import Questions, Quiz
from plateau_jax.stats.halves import Reading, Reads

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
            yield _readings(checkpoints.select(answers, index), quiz)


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
