"""The traced half of the program: `step` looped, batched into tiles and spread over devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike

from plateau_jax.engine.gating import Treatment, choose
from plateau_jax.engine.scoring import EvaluationRows, evaluate
from plateau_jax.engine.step import Group, State, step

AXIS = "branches"
Metrics = dict[str, jax.Array]


class Tile(NamedTuple):
    """What the host tells the branches of a tile for one call."""

    treatment: Treatment
    is_live: jax.Array  # a finished branch keeps its state
    is_due: jax.Array  # whether to evaluate when the call ends


class Call(NamedTuple):
    """What the host tells every branch for one call."""

    clock: ArrayLike  # updates since the branch point
    blocks: ArrayLike  # how many blocks of updates to run
    rows: EvaluationRows
    stored: Any  # a finite task's training rows


def build_advance(groups: Sequence[Group], mesh: Mesh, block: int) -> Callable[..., Any]:
    """A function from each group's states and tiles to each group's new states and metrics."""

    def advance(states: Sequence[State], tiles: Sequence[Tile], call: Call) -> Any:
        with jax.default_matmul_precision(groups[0].experiment.matmul_precision):
            results = [
                _advance_tiles(group, block, call, state, tile)
                for group, state, tile in zip(groups, states, tiles, strict=True)
            ]
        return tuple(zip(*results, strict=True))

    split, shared = PartitionSpec(AXIS), PartitionSpec()
    return jax.shard_map(
        advance, mesh=mesh, in_specs=(split, split, shared), out_specs=split, check_vma=False
    )


def _advance_tiles(
    group: Group, block: int, call: Call, states: State, tiles: Tile
) -> tuple[State, Metrics]:
    """One device's tiles, one after another. Each is updated in place, so memory is one tile's."""
    count, width = tiles.is_live.shape
    # A jump makes a GPU wait for the host. It pays only where some tile can skip a lever.
    jumps = count > 1 or width == 1

    def advance_one(states: State, index: jax.Array) -> tuple[State, Metrics]:
        start, tile = jax.tree.map(lambda array: array[index], (states, tiles))
        state, metrics = _advance_tile(group, block, call, start, tile, jumps)
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(put, states, state), metrics

    return jax.lax.scan(advance_one, states, jnp.arange(count))


def _advance_tile(
    group: Group, block: int, call: Call, start: State, tile: Tile, jumps: bool
) -> tuple[State, Metrics]:
    across = jax.vmap if tile.is_live.size > 1 else _across_one
    gates = tile.treatment.gates if jumps else {}
    needed = {slot: (is_open & tile.is_live).any() for slot, is_open in gates.items()}
    # The count is traced, so a finished tile runs no update and nothing is compiled again.
    blocks = jnp.where(tile.is_live.any(), call.blocks, 0)

    def run_branch(state: State, treatment: Treatment) -> State:
        def run_block(index: jax.Array, state: State) -> State:
            clocks = index * block + jnp.arange(block) + call.clock
            return jax.lax.scan(
                lambda state, clock: (
                    step(group, state, treatment, clock, needed, call.stored),
                    None,
                ),
                state,
                clocks,
            )[0]

        return State(*jax.lax.fori_loop(0, blocks, run_block, state))

    state = across(run_branch)(start, tile.treatment)
    state = jax.vmap(choose)(tile.is_live, state, start)

    report = jax.jit(across(lambda s: _report(group, s, call.rows)))  # jitted to be traced once
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(report, state))
    metrics = jax.lax.cond(tile.is_due.any(), report, lambda _: blank, state)
    cleared = jax.tree.map(jnp.zeros_like, state.readings)
    return state._replace(readings=jax.vmap(choose)(tile.is_due, cleared, state.readings)), metrics


def _report(group: Group, state: State, rows: EvaluationRows) -> Metrics:
    metrics = evaluate(state.params, group.experiment, rows, group.chunk)
    numbers = [metrics["loss"], *jax.tree.leaves(state.params)]
    is_finite = jnp.stack([state.finite, *(jnp.isfinite(a).all() for a in numbers)]).all()
    means = jax.tree.map(lambda sum_and_count: jnp.divide(*sum_and_count), state.readings)
    return metrics | means | {"diverged": ~is_finite}


def _across_one(function: Callable[..., Any]) -> Callable[..., Any]:
    """`vmap` for a tile of one, which spares XLA an axis."""

    def mapped(*args: Any) -> Any:
        result = function(*jax.tree.map(lambda array: array[0], args))
        return jax.tree.map(lambda array: array[None], result)

    return mapped
