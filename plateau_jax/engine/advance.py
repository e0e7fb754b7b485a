"""Loops `step`, batches branches with `vmap`, and shards them over devices.

A *tile* is the branches that share one `vmap`. Each device runs its tiles one after another.
`Tiles` lays the branches out on the host, and `build_advance` makes the function to compile.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike

from plateau_jax.engine.gating import Treatment, choose
from plateau_jax.engine.scoring import EvaluationRows, Metrics, evaluate
from plateau_jax.engine.step import Group, State, step
from plateau_jax.verdict.curves import STOOD_STILL, TRAIN_LOSS

AXIS = "branches"
_WIDEST = 16  # the most branches in a tile, unless the experiment sets `tile_width`
_LEAST_LOSS = 1e-5  # at a smaller loss, weights that do not move have merely converged
_SPARE = -1  # marks a seat that no branch has


class Tiles:
    """Gives each branch a seat in a tile, and moves trees between that layout and branch order.

    Rounding depends on the width of a `vmap`, so a branch keeps its seat for the whole run. Each
    group has equally many tiles on every device. Spare seats hold a copy that is never live.

    Args:
        groups: The indices of each group's branches.
        devices: How many devices there are.
        width: Branches in a tile. None chooses by the hardware.

    Attributes:
        widths: The width of each group's tiles.
        devices: How many devices are used.
    """

    def __init__(
        self, groups: Sequence[Sequence[int]], devices: int, width: int | None, *, is_cpu: bool
    ) -> None:
        self.widths: list[int] = []
        tile_counts = []
        for group in groups:
            # A CPU core gains nothing from vmap, and narrow tiles let finished branches stop.
            usual_width = 1 if is_cpu else _even_width(len(group), devices)
            self.widths.append(min(width or usual_width, len(group)))
            tile_counts.append(math.ceil(len(group) / self.widths[-1]))
        self.devices = min(devices, sum(tile_counts))

        self._seats: list[np.ndarray] = []  # for each group, (tiles, width) indices of branches
        dealt = 0  # tiles go round the devices, and each group carries on where the last stopped
        for group, group_width, count in zip(groups, self.widths, tile_counts, strict=True):
            seats = np.full((self.devices, math.ceil(count / self.devices), group_width), _SPARE)
            for place, branch in enumerate(group):
                tile, seat = divmod(place, group_width)
                seats[(dealt + tile) % self.devices, tile // self.devices, seat] = branch
            self._seats.append(seats.reshape(-1, group_width))
            dealt += count

        all_seats = np.concatenate([seats.ravel() for seats in self._seats])
        spare_count = (all_seats == _SPARE).sum()
        self._seat_of_branch = np.argsort(all_seats)[spare_count:]

    def split(self, tree: Any) -> tuple[Any, ...]:
        """Turns a tree stacked by branch into one for each group, stacked by tile and seat."""

        def take(seats: np.ndarray) -> Any:
            return jax.tree.map(lambda array: np.asarray(array)[seats], tree)

        return tuple(take(seats) for seats in self._seats)

    def split_flags(self, flags: np.ndarray) -> tuple[np.ndarray, ...]:
        """Splits one boolean for each branch. Spare seats get false."""
        return tuple(flags[seats] & (seats != _SPARE) for seats in self._seats)

    def join(self, trees: Sequence[Any]) -> Any:
        """Undoes `split`, and returns NumPy arrays."""

        def join_leaf(*tiled: jax.Array) -> np.ndarray:
            by_seat = [np.asarray(array).reshape(-1, *array.shape[2:]) for array in tiled]
            return np.concatenate(by_seat)[self._seat_of_branch]

        return jax.tree.map(join_leaf, *trees)


def _even_width(branches: int, devices: int) -> int:
    """Returns the width that cuts a device's branches into the fewest tiles of one size."""
    on_each_device = math.ceil(branches / devices)
    tiles = math.ceil(on_each_device / _WIDEST)
    return math.ceil(on_each_device / tiles)


class Tile(NamedTuple):
    """The inputs of one call that differ from branch to branch."""

    treatment: Treatment
    is_live: jax.Array  # false for a finished branch, which keeps its state
    is_due: jax.Array  # whether to evaluate when the call ends


class Call(NamedTuple):
    """The inputs of one call that all branches share."""

    clock: ArrayLike  # updates since the branch point
    updates: ArrayLike  # how many to run
    rows: EvaluationRows
    stored: Any  # a finite task's training rows


def build_advance(groups: Sequence[Group], mesh: Mesh, block: int) -> Callable[..., Any]:
    """Returns `advance(states, tiles, call)`, which trains for `call.updates` updates.

    Its `states` and `tiles` have an entry for each group, as `Tiles.split` makes them. It returns
    each group's new states, and each group's metrics.
    """

    def advance(states: Sequence[State], tiles: Sequence[Tile], call: Call) -> Any:
        results = []
        with jax.default_matmul_precision(groups[0].experiment.matmul_precision):
            for group, state, tile in zip(groups, states, tiles, strict=True):
                results.append(_advance_tiles(group, block, call, state, tile))
        new_states, metrics = zip(*results, strict=True)
        return new_states, metrics

    split = PartitionSpec(AXIS)
    shared = PartitionSpec()
    return jax.shard_map(
        advance, mesh=mesh, in_specs=(split, split, shared), out_specs=split, check_vma=False
    )


def _advance_tiles(
    group: Group, block: int, call: Call, states: State, tiles: Tile
) -> tuple[State, Metrics]:
    """Runs one device's tiles in turn and in place, so memory holds one tile's activations."""
    count, width = tiles.is_live.shape
    # A conditional makes a GPU wait for the host. It pays only where some tile can skip a lever.
    may_skip = count > 1 or width == 1

    def advance_one(states: State, index: jax.Array) -> tuple[State, Metrics]:
        start, tile = jax.tree.map(lambda array: array[index], (states, tiles))
        state, metrics = _advance_tile(group, block, call, start, tile, may_skip)
        put_back = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(put_back, states, state), metrics

    return jax.lax.scan(advance_one, states, jnp.arange(count))


def _advance_tile(
    group: Group, block: int, call: Call, start: State, tile: Tile, may_skip: bool
) -> tuple[State, Metrics]:
    """Trains the branches of one tile, and then evaluates them if any is due."""
    vmap = jax.vmap if tile.is_live.size > 1 else _vmap_of_one
    needed = {}
    if may_skip:
        for slot, is_open in tile.treatment.gates.items():
            needed[slot] = (is_open & tile.is_live).any()
    # The count is traced, so a finished tile runs no update and nothing is compiled again.
    blocks = jnp.where(tile.is_live.any(), jnp.add(call.updates, block - 1) // block, 0)

    def run_branch(state: State, treatment: Treatment) -> State:
        def run_update(state: State, done: jax.Array) -> tuple[State, None]:
            stepped = step(group, state, treatment, done + call.clock, needed, call.stored)
            if block > 1:  # the call may end inside its last block
                stepped = choose(done < call.updates, stepped, state)
            return stepped, None

        def run_block(index: jax.Array, state: State) -> State:
            state, _ = jax.lax.scan(run_update, state, index * block + jnp.arange(block))
            return state

        trained = State(*jax.lax.fori_loop(0, blocks, run_block, state))
        is_same = jax.tree.leaves(jax.tree.map(jnp.array_equal, trained.params, state.params))
        still = jnp.array([jnp.stack(is_same).all(), 1], jnp.float32) * call.updates
        readings = {**trained.readings, STOOD_STILL: still + trained.readings[STOOD_STILL]}
        return trained._replace(readings=readings)

    state = vmap(run_branch)(start, tile.treatment)
    state = jax.vmap(choose)(tile.is_live, state, start)

    # Jitted, so that `eval_shape` and `cond` share one trace.
    report = jax.jit(vmap(lambda branch: _report(group, branch, call.rows)))
    no_metrics = jax.tree.map(jnp.zeros_like, jax.eval_shape(report, state))
    metrics = jax.lax.cond(tile.is_due.any(), report, lambda _: no_metrics, state)

    no_readings = jax.tree.map(jnp.zeros_like, state.readings)
    readings = jax.vmap(choose)(tile.is_due, no_readings, state.readings)
    return state._replace(readings=readings), metrics


def _report(group: Group, state: State, rows: EvaluationRows) -> Metrics:
    """Returns one branch's evaluation metrics, its measures' means, and whether it diverged."""
    scored = group.experiment.evaluated(state.params, state.optimizer)
    metrics = evaluate(scored, group.experiment, rows, group.chunk)
    arrays = [metrics["loss"], *jax.tree.leaves(state.params)]
    is_finite = jnp.stack([state.finite, *(jnp.isfinite(array).all() for array in arrays)]).all()
    means = jax.tree.map(lambda sum_and_count: jnp.divide(*sum_and_count), state.readings)
    stood_still = (means[STOOD_STILL] == 1) & (abs(means[TRAIN_LOSS]) > _LEAST_LOSS)
    return metrics | means | {STOOD_STILL: stood_still, "diverged": ~is_finite}


def _vmap_of_one(function: Callable[..., Any]) -> Callable[..., Any]:
    """Does what `vmap` does for a tile of one branch, without giving XLA the extra axis."""

    def mapped(*args: Any) -> Any:
        result = function(*jax.tree.map(lambda array: array[0], args))
        return jax.tree.map(lambda array: array[None], result)

    return mapped
