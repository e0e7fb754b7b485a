"""Trains one branch, as pure functions: `start_branch` once, then `step` for each update.

Nothing here knows about other branches or about devices. `advance` adds those.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from plateau_jax.engine.gating import (
    Gated,
    Treatment,
    any_fills,
    choose,
    copy_containers,
    gate,
    has_acted,
    has_changed,
    through,
)
from plateau_jax.engine.scoring import plain_gradient, score
from plateau_jax.errors import checking_shapes
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.keys import stream, wrap
from plateau_jax.levers.arguments import (
    Attention,
    Departure,
    Measure,
    Moment,
    Observation,
    StartContext,
    StartMeasure,
    Trail,
)
from plateau_jax.levers.base import FORWARD_HOOKS, Lever
from plateau_jax.models.base import Model, Params, Scores, attend
from plateau_jax.models.transformer import Transformer
from plateau_jax.tasks.base import Batch, Knobs, Task, pad_like
from plateau_jax.verdict.curves import (
    ACTED,
    ACTED_AT_START,
    LEARNING_RATE,
    STOOD_STILL,
    TRAIN_EXAMPLES,
    TRAIN_LOSS,
    TRAIN_TOKENS,
)

_Now = Callable[[Gated], Moment]  # builds the `now` argument of a lever's hooks


class State(NamedTuple):
    """What a branch carries from one update to the next."""

    params: Params
    optimizer: optax.OptState
    levers: dict[str, Any]  # each lever's own state, by slot
    readings: Mapping[str, ArrayLike]  # each measure's sum and count since the last evaluation
    finite: ArrayLike  # whether every training loss so far was finite


@dataclasses.dataclass(frozen=True)
class Group:
    """What branches must share to be batched: rows of one shape, and the code of their levers."""

    experiment: Experiment
    task: Task  # the experiment's, or a lever's version of it with longer rows
    batch_size: int  # the experiment's, or a lever's
    levers: Mapping[str, Lever]  # by slot
    measures: tuple[Measure, ...]
    start_measures: tuple[StartMeasure, ...]
    is_watched: bool  # whether to log in which updates a hook changed anything
    is_tapped: bool  # whether any hook or measure may read the attention
    chunk: int | None  # the most tokens that the model takes at a time; None for a whole batch


def start_branch(
    group: Group, params: Params, treatment: Treatment, later: Mapping[int, Params]
) -> State:
    """Runs the levers' `start` and `init` hooks at the branch point.

    Args:
        later: The weights that levers borrow from later checkpoints, by update.

    Returns:
        The branch's first state. The caller fills in the optimizer's state.
    """
    experiment = group.experiment
    key = stream(wrap(treatment.key), "start")
    levers = gate(group.levers, treatment, key, needed={})

    def change_params(gated: Gated, params: Params) -> Params:
        at = StartContext(experiment, gated.key, later)
        return gated.when_open(lambda: gated.call("start", params, at), params)

    trail = through(levers, "start", params, change_params)
    seen = Departure(experiment, trail)

    first_readings = {}
    for measure in group.start_measures:
        first_readings[measure.__name__] = _sum_and_count(_call_measure(measure, seen))
    names = [TRAIN_LOSS, STOOD_STILL, *(measure.__name__ for measure in group.measures)]
    names.append(TRAIN_TOKENS if experiment.has_rows else TRAIN_EXAMPLES)
    if callable(experiment.learning_rate):
        names.append(LEARNING_RATE)
    if group.is_watched:
        names.append(ACTED)
        first_readings[ACTED_AT_START] = _sum_and_count(has_changed([trail]))

    return State(
        params=trail.final,
        optimizer=(),
        levers={gated.slot: gated.call("init", trail.final, experiment) for gated in levers},
        readings=dict.fromkeys(names, jnp.zeros(2)) | first_readings,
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
    """Draws one batch, trains on it, and returns the next state.

    The batch depends only on the data order and the update, so there is no iterator to save.

    Args:
        clock: Updates since the branch point.
        needed: By slot, whether any branch that is batched with this one has the lever on.
        stored: The training rows of a finite task.
    """
    train = functools.partial(_train, state, treatment, clock, needed, stored)
    usual = dataclasses.replace(group, batch_size=group.experiment.batch_size)
    if group.batch_size == usual.batch_size:
        return train(group)
    # Every arm of this group has another batch size. With its levers off, it takes the control's.
    is_treated = jnp.stack([treatment.gates[slot] for slot in group.levers]).any()
    return State(*jax.lax.cond(is_treated, lambda: train(group), lambda: train(usual)))


def _train(
    state: State,
    treatment: Treatment,
    clock: jax.Array,
    needed: Mapping[str, Any],
    stored: Any,
    group: Group,
) -> State:
    experiment = group.experiment
    update = clock + treatment.first_update
    key = jax.random.fold_in(wrap(treatment.key), update)
    levers = gate(group.levers, treatment, key, needed)
    lever_states = dict(state.levers)  # the hooks `gradients` and `update` replace its entries

    def now(gated: Gated) -> Moment:
        return Moment(experiment, clock, gated.key, lever_states[gated.slot])

    # Draw the batch. A finite task's shuffle lasts many updates, so it takes the data order's key.
    data_key = wrap(treatment.key) if experiment.task.is_finite else key
    rows_key, knobs, batch = _draw_batch(group, levers, now, data_key, update, stored)
    batch = jax.lax.optimization_barrier(batch)  # or XLA draws the rows again in each reader

    # Run the model forward and back. `seen` collects what hooks and measures may read.
    model = experiment.model.in_training(stream(key, "dropout"))
    seen = Observation(experiment, clock, knobs.final, batch, state.params, state.optimizer, update)
    seen = _differentiate(group, model, seen, levers, now)
    gradients = _change_gradients(levers, seen, now, lever_states)
    seen = seen._replace(gradients=gradients.final)

    # The optimizer runs even if a lever replaces its updates, so its moments stay warm.
    proposed, optimizer_state = experiment.transform.update(
        seen.gradients, state.optimizer, state.params, value=seen.metrics["loss"]
    )
    updates = _change_updates(levers, proposed, seen, now, lever_states)
    seen = seen._replace(updates=updates, lever_states=lever_states)
    params = optax.apply_updates(state.params, updates.final)

    # Add this update's measurements to the sums that the next evaluation reports.
    values = {
        measure.__name__: jnp.where(treatment.is_past_until, jnp.nan, _call_measure(measure, seen))
        for measure in group.measures
    }
    values[TRAIN_LOSS] = seen.metrics["loss"]
    if experiment.has_rows:
        values[TRAIN_TOKENS] = jnp.concatenate([rows.is_real for rows in batch], axis=None).sum()
    else:
        values[TRAIN_EXAMPLES] = jnp.float32(group.batch_size)
    if callable(experiment.learning_rate):
        values[LEARNING_RATE] = jnp.float32(
            experiment.learning_rate(update // experiment.accumulate)
        )
    if group.is_watched:
        values[ACTED] = has_acted(levers, seen, [rows_key, knobs, gradients, updates])
    readings = dict(state.readings)
    for name, value in values.items():
        readings[name] = _sum_and_count(value) + readings[name]

    return State(
        params=params,
        optimizer=optimizer_state,
        levers=lever_states,
        readings=readings,
        finite=jnp.isfinite(seen.metrics["loss"]) & state.finite,
    )


def _draw_batch(
    group: Group,
    levers: Sequence[Gated],
    now: _Now,
    data_key: jax.Array,
    update: jax.Array,
    stored: Any,
) -> tuple[Trail, Trail, Batch]:
    """Runs the hooks `rows_key` and `knobs`. Returns their trails, and the batch that they give."""

    # These hooks are cheap, so they use `select`: skipping one would cost more than running it.
    def change_key(gated: Gated, key: jax.Array) -> Any:
        moment = now(gated)._replace(key=stream(data_key, gated.lever.name))
        return gated.select(gated.call("rows_key", key, moment), key)

    def change_knobs(gated: Gated, knobs: Knobs) -> Any:
        return gated.select(gated.call("knobs", knobs, now(gated)), knobs)

    task = group.experiment.task
    batch_size = group.batch_size
    key = through(levers, "rows_key", stream(data_key, "rows"), change_key)
    knobs = through(levers, "knobs", task.knobs_at(update), change_knobs)
    if task.is_finite:
        batch = task.deal(key.final, update, batch_size, stored)
    else:
        batch = task.draw(key.final, batch_size, knobs.final)

    if group.task != task:
        # Every arm of this group has longer rows. With its levers off, it pads the control's.
        longer = group.task.draw(key.final, batch_size, knobs.final)
        is_treated = jnp.stack([gated.is_open for gated in levers]).any()
        batch = tuple(choose(is_treated, longer, pad_like(batch, longer)))
    return key, knobs, batch


def _differentiate(
    group: Group, model: Model, seen: Observation, levers: Sequence[Gated], now: _Now
) -> Observation:
    """Returns `seen` with the gradients, the metrics, the attention and the added loss."""
    loss = functools.partial(_loss, model=model, seen=seen, levers=levers, now=now)
    if any_fills(levers, *FORWARD_HOOKS) or not isinstance(model, Transformer):
        gradients, outputs = jax.grad(loss, has_aux=True)(seen.params, is_tapped=group.is_tapped)
    else:
        # No hook changes the forward pass, so the built-in model can take its faster path.
        gradients, metrics = plain_gradient(seen.params, group.experiment, seen.batch, group.chunk)
        outputs = {"added_loss": jnp.zeros(())}
        if group.is_tapped:  # Unless a measure or a hook does read this pass, XLA drops it.
            _, outputs = loss(seen.params, is_tapped=True)
        outputs["metrics"] = metrics
    return seen._replace(untouched_gradients=gradients, gradients=gradients, **outputs)


def _loss(
    params: Params,
    model: Model,
    seen: Observation,
    levers: Sequence[Gated],
    now: _Now,
    *,
    is_tapped: bool,
) -> tuple[jax.Array, dict[str, Any]]:
    """Runs the model with the hooks `scores`, `weights` and `loss`.

    Returns:
        The loss to descend, and the fields of `seen` that the forward pass fills in.
    """
    blocks: Sequence[Any] = seen.batch if seen.experiment.has_rows else [None]
    attention_by_block: list[list[Attention]] = [[] for _ in blocks]

    def tap(block: int, layer: Scores) -> jax.Array:
        """Turns one layer's scores on one block of rows into attention weights."""
        rows = blocks[block]
        recorded = attention_by_block[block]

        def now_here(gated: Gated) -> Moment:
            # Each call gets its own key, in whichever order the model visits blocks and layers.
            call_number = block * len(seen.experiment.tapped_layers) + len(recorded)
            return now(gated)._replace(key=jax.random.fold_in(gated.key, call_number))

        def change_scores(gated: Gated, old: jax.Array) -> Any:
            return gated.when_open(lambda: gated.call("scores", old, visible, now_here(gated)), old)

        def change_weights(gated: Gated, old: jax.Array) -> Any:
            return gated.when_open(lambda: gated.call("weights", old, now_here(gated)), old)

        queries = jnp.broadcast_to(layer.queries, (len(layer.values), layer.queries.shape[1]))
        if rows is None:
            is_real = jnp.ones(queries.shape, bool)
        else:
            is_real = jnp.take_along_axis(rows.is_real, queries, axis=1)
        visible = layer.visible & is_real[:, None, :, None]
        scores = through(levers, "scores", layer.values, change_scores)
        softmax = attend(layer._replace(values=scores.final))
        weights = through(levers, "weights", softmax, change_weights)
        recorded.append(Attention(rows, layer.layer, queries, visible, scores, weights))
        return jnp.asarray(weights.final)

    outputs = score(
        params, model, seen.batch, tap if is_tapped else None, seen.experiment.compute_type
    )
    outputs["attention"] = [layer for block in attention_by_block for layer in block]
    seen = seen._replace(params=params, **outputs)

    def add_loss(gated: Gated, added: jax.Array) -> Any:
        return gated.when_open(lambda: gated.call("loss", added, seen, now(gated)), added)

    added = through(levers, "loss", jnp.zeros(()), add_loss).final
    return seen.metrics["loss"] + added, outputs | {"added_loss": added}


def _change_gradients(
    levers: Sequence[Gated], seen: Observation, now: _Now, lever_states: dict[str, Any]
) -> Trail:
    """Runs the hook `gradients`, and writes each lever's next state into `lever_states`."""

    def change(gated: Gated, old: Params) -> Params:
        moment = now(gated)

        def call_hook() -> Any:
            # The hook returns either the gradients alone, or the pair of them and its state.
            result = gated.call("gradients", old, seen, moment)
            is_alone = jax.tree.map(jnp.shape, result) == jax.tree.map(jnp.shape, old)
            return (result, moment.state) if is_alone else result

        new, lever_states[gated.slot] = gated.when_open(call_hook, (old, moment.state))
        return new

    return through(levers, "gradients", seen.gradients, change)


def _change_updates(
    levers: Sequence[Gated],
    proposed: optax.Updates,
    seen: Observation,
    now: _Now,
    lever_states: dict[str, Any],
) -> Trail:
    """Runs the hook `update`, and writes each lever's next state into `lever_states`."""

    def change(gated: Gated, old: optax.Updates) -> optax.Updates:
        moment = now(gated)
        new, lever_states[gated.slot] = gated.when_open(
            lambda: gated.call("update", old, seen, moment), (old, moment.state)
        )
        return new

    return through(levers, "update", proposed, change)


def _call_measure(measure: Callable[[Any], jax.Array], seen: Observation | Departure) -> jax.Array:
    value = measure(copy_containers(seen))
    with checking_shapes(
        f"The measure {measure.__name__} returns an array. Return one number, such as its mean."
    ):
        chex.assert_rank([value], 0)
    return value


def _sum_and_count(value: jax.Array) -> jax.Array:
    """Returns one reading as a sum and a count. NaN means no reading, and adds to neither."""
    return jnp.where(jnp.isnan(value), 0, jnp.array([value, 1], jnp.float32))
