"""Checks that run before any training: that a user's code is sound, and that the job fits."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from plateau_jax import devices, fingerprints
from plateau_jax.engine.program import BranchSetup, Program
from plateau_jax.engine.scoring import ORDINARY, evaluation_rows, metric_names
from plateau_jax.errors import UsageError, blaming, users_code
from plateau_jax.experiments.experiment import OPTIMIZER_CONTRACT, Experiment
from plateau_jax.levers import is_ours
from plateau_jax.levers.arguments import Observation
from plateau_jax.levers.arms import Arm, update_states
from plateau_jax.levers.attention import require_tap
from plateau_jax.levers.base import Lever, overrides
from plateau_jax.models import probing
from plateau_jax.models.base import OwnModel
from plateau_jax.models.transformer import Transformer
from plateau_jax.optimizers import AdamW
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.training.sources import fresh_metrics
from plateau_jax.verdict.curves import (
    ACTED,
    ACTED_AT_START,
    LEARNING_RATE,
    MARKS,
    STOOD_STILL,
    TRAIN_EXAMPLES,
    TRAIN_LOSS,
    TRAIN_TOKENS,
)
from plateau_jax.verdict.metric import Metric

_RESERVED_NAMES = (
    *("arm", "order", "seed", "update", "phase", "format", "diverged", "rate_share"),
    *(
        TRAIN_LOSS,
        TRAIN_TOKENS,
        TRAIN_EXAMPLES,
        LEARNING_RATE,
        ACTED,
        ACTED_AT_START,
        STOOD_STILL,
        *MARKS,
    ),
)
_TRACING_HINT = "Inside a hook, doses and arrays are traced: choose with jnp.where, not with if."


def check_experiment(experiment: Experiment) -> None:
    """Refuses an unsound task, or a model that sees its answers or cannot take the rows."""
    require_room(experiment, branches=2)  # the probes below make copies of the weights
    _require_usable_optimizer(experiment)
    if experiment.model_probe is not None and experiment.has_rows:
        _require_causal(experiment)
    if isinstance(experiment.model, Transformer):
        experiment.model.require_positions(experiment.row_length)
    if experiment.metric:
        _require_metric(experiment, experiment.metric)
    if isinstance(experiment.model, OwnModel):
        examples: Any = evaluation_rows(experiment)[ORDINARY]
        examples = examples[0].model_input if experiment.has_rows else examples
        some = jax.tree.map(lambda array: array[:16], examples)
        probing.require_dropout_on(experiment.model, experiment.shapes[0], some)


def _require_usable_optimizer(experiment: Experiment) -> None:
    params, state = experiment.shapes
    if experiment.eval_params:
        jax.eval_shape(experiment.evaluated, params, state)
    if isinstance(experiment.optimizer, AdamW):
        return
    with users_code("The optimizer", OPTIMIZER_CONTRACT):
        jax.eval_shape(lambda p, s: experiment.transform.update(p, s, p, value=1.0), params, state)
    if optimizer_state.find(state, optimizer_state.is_schedule_free) and not experiment.eval_params:
        raise UsageError(
            "A schedule-free optimizer trains other weights than those that it should be scored "
            "by. Give the experiment eval_params=optax.contrib.schedule_free_eval_params. In a "
            "chain, give that function the schedule-free part of the state."
        )


def _require_metric(experiment: Experiment, metric: Metric) -> None:
    """Refuses a metric that is missing or not finite, or whose goal untrained weights have met."""
    fresh = fresh_metrics(experiment)
    for name in fresh:
        if name in _RESERVED_NAMES:
            raise UsageError(f"The loss returns a metric called {name}, which we log. Rename it.")
    if metric.name not in fresh:
        raise UsageError(
            f"The metric {metric.name!r} is missing: the loss returns {', '.join(fresh)}. Name one "
            f"of those, or return it, as in `return loss, {{{metric.name!r}: value}}`."
        )
    for name in ("loss", metric.name):
        if not math.isfinite(fresh[name]):
            raise UsageError(
                f"The {name} of untrained weights is not finite: it is {fresh[name]}. Check for a "
                "division by 0 or a log of 0, and for NaN in the examples."
            )
    first = fresh[metric.name]
    falls = metric.falls_by_name
    if first == metric.goal or (falls is not None and falls != (metric.goal < first)):
        side = "beyond" if falls is None else "below" if falls else "above"
        raise UsageError(
            f"The goal of {metric.name}, {metric.goal:g}, is on the wrong side of the start: "
            f"untrained weights score {first:.3g}. State its value once the task is learned, "
            f"which is {side} that."
        )


def _require_causal(experiment: Experiment) -> None:
    """Probes the model on the task's longest rows, at every position that is ever scored."""
    rows = max(evaluation_rows(experiment)[ORDINARY], key=lambda rows: rows.tokens.shape[1])
    scored = np.flatnonzero((rows.in_loss | rows.is_answer).any(axis=0))
    tokens = np.asarray(rows.model_input)
    vocab_size = experiment.task.vocab_size
    probing.require_causal(experiment.model, experiment.shapes[0], tokens, scored, vocab_size)


def require_room(experiment: Experiment, branches: int) -> None:
    """Refuses a job that cannot fit in memory, by a lower bound from its shapes.

    The compiled program's own figure is checked later.
    """
    model = experiment.model
    experiment.task.vet(experiment.task.knobs())  # the shapes come from its sampler
    batch = experiment.batch_shapes
    leaves = jax.tree.leaves(experiment.shapes)
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    if devices.is_cpu():
        state_bytes *= 2  # the host's copy, and the device's
    if not experiment.has_rows:
        devices.require_room(branches * state_bytes, jax.local_device_count())
        return
    # The backward pass keeps each head's attention map. The last layer's has only a few rows.
    maps = (model.layers - 1) * model.heads if isinstance(model, Transformer) else 0
    attention_weights = maps * sum(rows.tokens.size * rows.tokens.shape[1] for rows in batch)
    batch_tokens = sum(rows.tokens.size for rows in batch)
    evaluation_tokens = batch_tokens * experiment.evaluation.rows / experiment.batch_size
    least_bytes = branches * state_bytes + 4 * attention_weights + 8 * evaluation_tokens
    devices.require_room(least_bytes, jax.local_device_count())


def require_no_second_schedule(experiment: Experiment, arms: Sequence[Arm]) -> None:
    """Refuses a user's lever whose own optimizer would start the schedule again."""
    if not optimizer_state.find(experiment.shapes[1], optimizer_state.is_clock):
        return
    for lever, state in update_states(arms, experiment):
        if optimizer_state.find(state, optimizer_state.is_clock):
            raise UsageError(
                f"The lever {lever.name} keeps an optimizer whose schedule would begin again at "
                "the branch point, while the control's continues. To change what the optimizer is "
                "given, use the hook `gradients`. To schedule a rate, go by seen.update."
            )


def require_own_names(experiment: Experiment, arms: Sequence[Arm]) -> None:
    """Refuses a measure whose function has the name of something else that is logged."""
    owners: dict[str, Any] = dict.fromkeys([*metric_names(experiment), *_RESERVED_NAMES])
    levers = [lever for arm in arms for lever in arm.levers]
    for lever in levers:
        for measure in (*lever.measures, *lever.start_measures):
            if owners.setdefault(measure.__name__, measure) != measure:
                raise UsageError(
                    f"The lever {lever.name} has a measure called {measure.__name__}, and "
                    "something else is logged under that name. Rename its function."
                )


def trace_update(experiment: Experiment, levers: Sequence[Lever]) -> Observation:
    """Traces one update with these levers, without compiling it.

    Returns:
        What the update shows to hooks and measures, with shapes in place of arrays.

    Raises:
        UsageError: If a user's code fails in it.
    """
    for lever in levers:
        if not is_ours(lever) and (overrides(lever, "scores") or overrides(lever, "weights")):
            with blaming(f"Arm {lever.name}"):
                require_tap(experiment)
    observed = []

    def look(seen: Observation) -> jax.Array:
        observed.append(fingerprints.as_shapes(seen))
        return seen.clock

    measures = [look, *(measure for lever in levers for measure in lever.measures)]
    branch = BranchSetup(np.zeros(2, np.uint32), tuple(levers))
    program = Program(experiment, [branch], measures=measures)
    hint = "" if all(map(is_ours, levers)) else _TRACING_HINT
    with users_code("Tracing one update", hint):
        program.rehearse()
    return Observation(*observed[0])
