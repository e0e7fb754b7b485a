"""Lets the reads run an experiment's model, through its tap.

Shapes: N questions, B rows, L tokens a row, Y layers, H heads.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax import devices, keys
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.models.base import Params, Scores, attend
from plateau_jax.reads.quiz import Quiz, Rows, sample_quiz
from plateau_jax.tasks.base import Batch

_NO_LAYER = -1


def draw_quiz(experiment: Experiment, count: int) -> Quiz:
    """Draws rows of the experiment's task, and takes `sample_quiz` of them."""
    task = experiment.task
    row_count = experiment.batch_size * math.ceil(2 * count / experiment.batch_size)
    batch = devices.run_once(lambda: task.draw(keys.root("reads"), row_count, task.knobs()))
    return sample_quiz(as_rows(batch), count)


def as_rows(batch: Batch) -> list[Rows]:
    return [Rows(*(getattr(rows, field) for field in Rows._fields)) for rows in batch]


@dataclasses.dataclass(frozen=True)
class JaxModel:
    """An experiment's model with one set of weights. `holding` shares its compiled programs."""

    _ask: Callable[..., Any]
    _attention: Callable[..., Any]
    params: Params = None

    @classmethod
    def of(cls, experiment: Experiment) -> "JaxModel":
        is_large = experiment.parts.hidden_weights > devices.LARGE
        options = devices.compiler_options(jax.default_backend(), is_large=is_large)
        jit = functools.partial(jax.jit, compiler_options=options)
        return cls(*(jit(functools.partial(each, experiment)) for each in (_ask, _attention)))

    def holding(self, params: Params) -> "JaxModel":
        return dataclasses.replace(self, params=jax.device_put(params))

    def ask(
        self, tokens_NxL: np.ndarray, at_N: np.ndarray, layer: int | None, allowed_NxL: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        forced = _NO_LAYER if layer is None else layer
        logits, attention = self._ask(self.params, tokens_NxL, at_N, forced, allowed_NxL)
        return np.asarray(logits), np.asarray(attention)

    def attention(self, tokens_BxL: np.ndarray) -> np.ndarray:
        return np.asarray(self._attention(self.params, tokens_BxL))


def _ask(
    experiment: Experiment,
    params: Params,
    tokens_NxL: jax.Array,
    at_N: jax.Array,
    layer: jax.Array,
    allowed_NxL: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The layer is traced, so one program serves every pass."""
    attention = []

    def tap(scores: Scores) -> jax.Array:
        is_asked = (scores.queries == at_N[:, None])[:, None, :, None]
        is_forced = is_asked & (layer == scores.layer)
        visible = jnp.where(is_forced, allowed_NxL[:, None, None], scores.visible)
        weights = attend(scores._replace(visible=visible))
        attention.append(jnp.where(is_asked, weights, 0).sum(axis=2))
        return weights

    with jax.default_matmul_precision(experiment.matmul_precision):
        logits_NxV = experiment.model.logits(params, tokens_NxL, at_N[:, None], tap)[:, 0]
    return logits_NxV, jnp.stack(attention, axis=1)


def _attention(experiment: Experiment, params: Params, tokens_BxL: jax.Array) -> jax.Array:
    maps = []

    def tap(scores: Scores) -> jax.Array:
        maps.append(attend(scores))
        return maps[-1]

    everywhere_BxL = jnp.broadcast_to(jnp.arange(tokens_BxL.shape[1]), tokens_BxL.shape)
    with jax.default_matmul_precision(experiment.matmul_precision):
        experiment.model.logits(params, tokens_BxL, everywhere_BxL, tap)
    return jnp.stack(maps, axis=1)
