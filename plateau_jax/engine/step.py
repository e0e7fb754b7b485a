"""One branch, as pure functions: leaving the branch point, and one update."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from plateau_jax.analysis.curves import ACTED, ACTED_AT_START, TRAIN_LOSS, TRAIN_TOKENS
from plateau_jax.engine.acting import has_acted, has_changed
from plateau_jax.engine.gating import Gated, Treatment, choose, copied, gate, through
from plateau_jax.engine.scoring import plain_gradient, score
from plateau_jax.experiment import Experiment
from plateau_jax.keys import stream, wrap
from plateau_jax.levers.arguments import (
    Attention,
    Departure,
    Measure,
    Moment,
    Observation,
    Start,
    StartMeasure,
    Trail,
)
from plateau_jax.levers.base import Lever, fills
from plateau_jax.models.base import Model, Params, Scores, attend
from plateau_jax.models.transformer import Transformer
from plateau_jax.tasks.base import Batch, Knobs, Task, pad_like

_Now = Callable[[Gated], Moment]


class State(NamedTuple):
    """What a branch carries from one update to the next."""

    params: Params
    optimizer: optax.OptState
    levers: dict[str, Any]  # by slot
    readings: Mapping[str, ArrayLike]  # each measure's sum and count since the last evaluation
    finite: ArrayLike  # whether every training loss so far was


@dataclasses.dataclass(frozen=True)
class Group:
    """What branches must share to be batched: rows of one shape, and the code of their levers."""

    experiment: Experiment
    task: Task  # the experiment's, or a wider one
    levers: Mapping[str, Lever]  # by slot
    measures: tuple[Measure, ...]
    start_measures: tuple[StartMeasure, ...]
    is_watched: bool  # whether to log in which updates a hook changed anything
    chunk: int | None  # the most tokens that the model takes at a time; None for a whole batch


def depart(
    group: Group, params: Params, treatment: Treatment, later: Mapping[int, Params]
) -> State:
    """The state that a branch starts with, bar the optimizer's."""
    experiment = group.experiment
    levers = gate(group.levers, treatment, stream(wrap(treatment.key), "start"), {})

    def start(gated: Gated, params: Params) -> Params:
        at = Start(experiment, gated.key, later)
        return gated.when_open(lambda: gated.call("start", params, at), params)

    seen = Departure(experiment, through(levers, "start", params, start))
    names = [TRAIN_LOSS, TRAIN_TOKENS, *(measure.__name__ for measure in group.measures)]
    readings = {
        measure.__name__: _reading(measure(copied(seen))) for measure in group.start_measures
    }
    if group.is_watched:
        names.append(ACTED)
        readings[ACTED_AT_START] = _reading(has_changed([seen.params]))
    return State(
        params=seen.params.final,
        optimizer=(),
        levers={gated.slot: gated.call("init", seen.params.final, experiment) for gated in levers},
        readings=dict.fromkeys(names, jnp.zeros(2)) | readings,
        finite=True,
    )


def step(
    group: Group,
    state: State,
    treatment: Treatment,
    clock: jax.Array,
    needed: Mapping[str, Any],
    stored: Any = None,
) -> State:
    """Draws the rows of this data order and update, and trains on them.

    `stored` holds a finite task's rows.
    """
    experiment = group.experiment
    update = clock + treatment.first_update
    key = jax.random.fold_in(wrap(treatment.key), update)
    levers, lever_states = gate(group.levers, treatment, key, needed), dict(state.levers)

    def now(gated: Gated) -> Moment:
        return Moment(experiment, clock, gated.key, lever_states[gated.slot])

    # A shuffle lasts longer than an update, so its key is the data order's own.
    source = wrap(treatment.key) if experiment.task.is_finite else key
    rows_key, knobs, batch = _draw(group, levers, now, source, update, stored)
    batch = jax.lax.optimization_barrier(batch)  # or XLA draws the rows again in each reader
    model = experiment.model.in_training(stream(key, "dropout"))
    seen = Observation(experiment, clock, knobs.final, batch, state.params, state.optimizer, update)
    found_gradients, found = _differentiate(group, model, seen, levers, now)
    seen = seen._replace(untouched_gradients=found_gradients, gradients=found_gradients, **found)

    def change_gradients(gated: Gated, old: Params) -> Params:
        def call() -> Any:
            new = gated.call("gradients", old, seen, now(gated))
            has_no_state = jax.tree.map(jnp.shape, new) == jax.tree.map(jnp.shape, old)
            return (new, now(gated).state) if has_no_state else new

        new, lever_states[gated.slot] = gated.when_open(call, (old, now(gated).state))
        return new

    gradients = through(levers, "gradients", found_gradients, change_gradients)
    seen = seen._replace(gradients=gradients.final)
    proposed, optimizer = experiment.transform.update(
        seen.gradients, state.optimizer, state.params, value=seen.metrics["loss"]
    )

    def change(gated: Gated, updates: optax.Updates) -> optax.Updates:
        updates, lever_states[gated.slot] = gated.when_open(
            lambda: gated.call("update", updates, seen, now(gated)), (updates, now(gated).state)
        )
        return updates

    seen = seen._replace(updates=through(levers, "update", proposed, change))
    values = {measure.__name__: measure(copied(seen)) for measure in group.measures}
    values[TRAIN_LOSS] = seen.metrics["loss"]
    values[TRAIN_TOKENS] = jnp.concatenate([rows.is_real for rows in batch], axis=None).sum()
    if group.is_watched:
        values[ACTED] = has_acted(levers, seen, [rows_key, knobs, gradients, seen.updates])
    readings = {name: _reading(value) + state.readings[name] for name, value in values.items()}
    return State(
        params=optax.apply_updates(state.params, seen.updates.final),
        optimizer=optimizer,
        levers=lever_states,
        readings={**state.readings, **readings},
        finite=jnp.isfinite(seen.metrics["loss"]) & state.finite,
    )


def _reading(value: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(value), 0, jnp.array([value, 1], jnp.float32))


def _draw(
    group: Group,
    levers: Sequence[Gated],
    now: _Now,
    source: jax.Array,
    update: jax.Array,
    stored: Any,
) -> tuple[Trail, Trail, Batch]:
    """The key of the rows, the knobs, and the rows."""

    def turn_key(gated: Gated, key: jax.Array) -> Any:  # neither is worth a jump
        moment = now(gated)._replace(key=stream(source, gated.lever.name))
        return gated.select(gated.call("rows_key", key, moment), key)

    def turn_knobs(gated: Gated, knobs: Knobs) -> Any:
        return gated.select(gated.call("knobs", knobs, now(gated)), knobs)

    task, count = group.experiment.task, group.experiment.batch_size
    key_trail = through(levers, "rows_key", stream(source, "rows"), turn_key)
    knob_trail = through(levers, "knobs", task.knobs_at(update), turn_knobs)
    key, knobs = key_trail.final, knob_trail.final
    batch = (
        task.deal(key, update, count, stored) if task.is_finite else task.draw(key, count, knobs)
    )
    if group.task == task:
        return key_trail, knob_trail, batch
    # Every arm of this group widens the rows. Its closed gate draws the control's, padded.
    wider = group.task.draw(key, count, knobs)
    is_treated = jnp.stack([gated.is_open for gated in levers]).any()
    return key_trail, knob_trail, tuple(choose(is_treated, wider, pad_like(batch, wider)))


def _differentiate(
    group: Group, model: Model, seen: Observation, levers: Sequence[Gated], now: _Now
) -> tuple[Params, dict[str, Any]]:
    """The gradients, and the fields of `seen` that the forward pass fills in."""
    hooks = ("scores", "weights", "loss")
    is_tapped = any(fills(gated.lever, hook) for gated in levers for hook in hooks)
    if is_tapped or not isinstance(model, Transformer):
        gradients, found = jax.grad(_loss, has_aux=True)(seen.params, model, seen, levers, now)
        return gradients, found
    gradients, metrics = plain_gradient(seen.params, group.experiment, seen.batch, group.chunk)
    # This pass shows the attention. Unless a measure or a hook reads that, XLA drops it.
    _, found = _loss(seen.params, model, seen, levers, now)
    return gradients, found | {"metrics": metrics}


def _loss(
    params: Params, model: Model, seen: Observation, levers: Sequence[Gated], now: _Now
) -> tuple[jax.Array, dict[str, Any]]:
    """The loss to descend, and the fields of `seen` that the forward pass fills in."""
    by_block: list[list[Attention]] = [[] for _ in seen.batch]

    def tap(block: int, layer: Scores) -> jax.Array:
        rows, attention = seen.batch[block], by_block[block]

        def fresh(gated: Gated) -> Moment:
            # Calls are numbered block by block, in whichever order the model makes them.
            number = block * len(seen.experiment.tapped_layers) + len(attention)
            return now(gated)._replace(key=jax.random.fold_in(gated.key, number))

        def change_scores(gated: Gated, old: jax.Array) -> Any:
            return gated.when_open(lambda: gated.call("scores", old, visible, fresh(gated)), old)

        def change_weights(gated: Gated, old: jax.Array) -> Any:
            return gated.when_open(lambda: gated.call("weights", old, fresh(gated)), old)

        queries = jnp.broadcast_to(layer.queries, (len(rows.tokens), layer.queries.shape[1]))
        is_real = jnp.take_along_axis(rows.is_real, queries, axis=1)
        visible = layer.visible & is_real[:, None, :, None]
        scores = through(levers, "scores", layer.values, change_scores)
        softmax = attend(layer._replace(values=scores.final))
        weights = through(levers, "weights", softmax, change_weights)
        attention.append(Attention(rows, layer.layer, queries, visible, scores, weights))
        return jnp.asarray(weights.final)

    metrics = score(params, model, seen.batch, tap, seen.experiment.compute_type)
    attention = [layer for block in by_block for layer in block]
    seen = seen._replace(params=params, attention=attention, metrics=metrics)

    def add_loss(gated: Gated, added: jax.Array) -> Any:
        return gated.when_open(lambda: gated.call("loss", added, seen, now(gated)), added)

    added = through(levers, "loss", jnp.zeros(()), add_loss).final
    found = {"attention": attention, "metrics": metrics, "added_loss": added}
    return metrics["loss"] + added, found
