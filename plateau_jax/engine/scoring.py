"""Computes the loss and its gradient, and evaluates on fixed rows that no lever touches.

Shapes: B rows, L tokens a row, N scored positions of all rows, V logits.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from plateau_jax import devices, keys
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.models.base import Block, Model, Params, Scores
from plateau_jax.models.losses import LossModel
from plateau_jax.models.tap import attend
from plateau_jax.tasks.base import Batch, Rows, Task
from plateau_jax.tasks.examples import count_examples

EvaluationRows = dict[str, Batch]  # by the suffix of their metrics
ORDINARY = ""  # the set that decides takeoff
Metrics = dict[str, jax.Array]
Tally = dict[str, jax.Array]  # for each metric, a sum and a count
BatchTap = Callable[[int, Scores], jax.Array]  # a tap that is told which block of rows it is on


def score(
    params: Params,
    model: Model,
    batch: Batch,
    tap: BatchTap | None = None,
    dtype: DTypeLike = "float32",
) -> dict[str, Any]:
    """Runs the model on a batch, and returns the fields of `Observation` that this fills in."""
    if isinstance(model, LossModel):
        own_tap = functools.partial(tap, 0) if tap else attend
        return {"metrics": model.metrics(params, batch, own_tap)}
    logits = _logits(model.prepare(params, dtype, _tokens(batch)), model, batch, tap)
    return {
        "metrics": _means(_tally(logits, batch)),
        "logits": logits,
        "targets": _at_slots(batch, lambda rows: rows.tokens),
        "in_loss": _at_slots(batch, lambda rows: rows.in_loss),
    }


def plain_gradient(
    params: Params, experiment: Experiment, batch: Batch, chunk: int | None
) -> tuple[Params, Metrics]:
    """Returns the gradient of `score`'s loss with no tap, and its metrics.

    With `chunk`, it takes about so many tokens at a time and adds their gradients up, which keeps
    the activations in a CPU's cache. A GPU takes all rows at once, and so launches few kernels.
    """
    model = experiment.model
    count = jnp.maximum(_at_slots(batch, lambda rows: rows.in_loss).sum(), 1)

    def share_of_loss(prepared: Any, part: Batch) -> tuple[jax.Array, Tally]:
        tally = _tally(_logits(prepared, model, part), part)
        return tally["loss"][0] / count, tally

    differentiate = jax.grad(share_of_loss, has_aux=True)

    def add_chunk(total: Any, rows: Rows) -> tuple[Any, Tally]:
        gradient, tally = differentiate(prepared, (rows,))
        return jax.tree.map(jnp.add, total, gradient), tally

    # `prepare` depends on the weights alone, so it runs once, forward and back, for all chunks.
    prepare = functools.partial(model.prepare, dtype=experiment.compute_type, tokens=_tokens(batch))
    prepared, pull_back = jax.vjp(prepare, params)
    if chunk and _tokens(batch) > chunk:
        total = jax.tree.map(jnp.zeros_like, prepared)
        tallies = []
        for rows in batch:
            total, by_chunk = jax.lax.scan(add_chunk, total, _in_chunks(rows, chunk))
            tallies.append(by_chunk)
        tally = _add_up(tallies)
    else:
        total, tally = differentiate(prepared, batch)
    (gradient,) = pull_back(total)
    return gradient, _means(tally)


def evaluate(
    params: Params, experiment: Experiment, sets: EvaluationRows, chunk: int | None = None
) -> Metrics:
    """Returns `loss`, `accuracy` (the takeoff metric), and each kind's accuracy on each set.

    A user's loss gets all of its examples at once, since a metric such as R² is no mean of parts.
    """
    model = experiment.model
    if isinstance(model, LossModel):
        return model.metrics(params, sets[ORDINARY])
    prepared = model.prepare(params, experiment.compute_type, _tokens(sets[ORDINARY]))
    # Chunks no larger than a training batch keep evaluation within training's memory.
    most_tokens = _batch_tokens(experiment, sets)
    if chunk:
        most_tokens = min(most_tokens, chunk)

    def tally_chunks(rows: Rows) -> Any:
        chunks = _in_chunks(rows, most_tokens)
        return jax.lax.map(lambda part: _tally(_logits(prepared, model, (part,)), (part,)), chunks)

    metrics = {}
    for suffix, batch in sets.items():
        tally = _add_up([tally_chunks(rows) for rows in batch])
        for name, (total, count) in tally.items():
            if suffix == ORDINARY:
                metrics[name] = total / count
            elif name.endswith("_accuracy"):
                metrics[f"{name}_{suffix}"] = total / count
    if experiment.task.takeoff_kind:
        metrics["accuracy"] = metrics[f"{experiment.task.takeoff_kind}_accuracy"]
    return metrics


def evaluation_rows(experiment: Experiment) -> EvaluationRows:
    """Returns the rows to evaluate on. They are the same for every seed, data order and arm."""
    return _draw_evaluation_rows(experiment.task, experiment.evaluation.rows)


def evaluate_once(
    params: Params, experiment: Experiment, optimizer: Any = None
) -> dict[str, float]:
    """Evaluates one set of weights outside a job. With `optimizer`, `eval_params` applies."""

    def run(params: Params, optimizer: Any, rows: EvaluationRows) -> Metrics:
        scored = params if optimizer is None else experiment.evaluated(params, optimizer)
        return evaluate(scored, experiment, rows)

    arguments = params, optimizer, evaluation_rows(experiment)
    metrics = devices.run_once(run, *arguments, precision=experiment.matmul_precision)
    return {name: float(value) for name, value in metrics.items()}


def metric_names(experiment: Experiment) -> list[str]:
    """Returns the names of the metrics that `evaluate` gives, sorted. It compiles nothing."""
    rows = evaluation_rows(experiment)
    param_shapes = experiment.shapes[0]
    return list(jax.eval_shape(lambda params: evaluate(params, experiment, rows), param_shapes))


def evaluation_cost(experiment: Experiment) -> float:
    """Estimates how many updates one evaluation costs: a forward pass is a third of an update."""
    sets = evaluation_rows(experiment)
    if not experiment.has_rows:
        return count_examples(sets[ORDINARY]) / (3 * experiment.batch_size)
    tokens = sum(_tokens(batch) for batch in sets.values())
    return tokens / (3 * _batch_tokens(experiment, sets))


def _batch_tokens(experiment: Experiment, sets: EvaluationRows) -> int:
    """Returns the tokens in a training batch, going by the ordinary evaluation rows."""
    row_count = sum(len(rows.tokens) for rows in sets[ORDINARY])
    return _tokens(sets[ORDINARY]) * experiment.batch_size // row_count


@functools.lru_cache(maxsize=4)
def _draw_evaluation_rows(task: Task, count: int) -> EvaluationRows:
    def draw() -> EvaluationRows:
        ordinary = task.draw(keys.root("evaluation"), count, task.knobs())
        return {ORDINARY: ordinary} | task.draw_subsets(keys.root("evaluation subsets"), count)

    return dict(devices.run_once(draw))


def _tokens(batch: Batch) -> int:
    return sum(rows.tokens.size for rows in batch)


def _at_slots(batch: Batch, field: Callable[[Rows], jax.Array]) -> jax.Array:
    """Gathers a BxL field at the N scored positions, in the order of the model's logits."""
    parts = [jnp.take_along_axis(field(rows), rows.slots, axis=1, mode="clip") for rows in batch]
    return jnp.concatenate(parts, axis=None)


def _logits(prepared: Any, model: Model, batch: Batch, tap: BatchTap | None = None) -> jax.Array:
    blocks = []
    for index, rows in enumerate(batch):
        own_tap = functools.partial(tap, index) if tap else None
        blocks.append(Block(rows.model_input, jnp.maximum(rows.slots - 1, 0), own_tap))
    return model.forward(prepared, blocks)


def _tally(logits_NxV: jax.Array, batch: Batch) -> Tally:
    """Returns the sum and the count of each metric."""
    target_N = _at_slots(batch, lambda rows: rows.tokens)
    is_target_NxV = target_N[:, None] == jnp.arange(logits_NxV.shape[-1])
    shifted_NxV = logits_NxV - jax.lax.stop_gradient(logits_NxV.max(axis=-1, keepdims=True))
    loss_N = jnp.log(jnp.exp(shifted_NxV).sum(axis=-1)) - shifted_NxV.sum(-1, where=is_target_NxV)
    is_right_N = logits_NxV.argmax(axis=-1) == target_N

    def sum_and_count(mask: Callable[[Rows], jax.Array], values_N: jax.Array) -> jax.Array:
        mask_N = _at_slots(batch, mask)
        return jnp.array([jnp.where(mask_N, values_N, 0).sum(), mask_N.sum()], jnp.float32)

    def is_answer_of(kind: str, rows: Rows) -> jax.Array:
        return rows.is_answer & rows.kinds[kind]

    tally = {
        "loss": sum_and_count(lambda rows: rows.in_loss, loss_N),
        "accuracy": sum_and_count(lambda rows: rows.is_answer, is_right_N),
    }
    for kind in batch[0].kinds:
        is_answer = functools.partial(is_answer_of, kind)
        tally[f"{kind}_accuracy"] = sum_and_count(is_answer, is_right_N)
    return tally


def _add_up(tallies: list[Tally]) -> Tally:
    """Adds up several tallies, each of which is stacked by chunk."""
    return dict(jax.tree.map(lambda *parts: jnp.concatenate(parts).sum(axis=0), *tallies))


def _means(tally: Tally) -> Metrics:
    return {name: total / jnp.maximum(count, 1) for name, (total, count) in tally.items()}


def _in_chunks(rows: Rows, most_tokens: int) -> Rows:
    """Stacks the rows in the largest equal chunks that have at most so many tokens, or one row."""
    count, length = rows.tokens.shape
    most_rows = max(1, most_tokens // length)
    size = max(n for n in range(1, most_rows + 1) if count % n == 0)
    return jax.tree.map(lambda array: array.reshape(-1, size, *array.shape[1:]), rows)
