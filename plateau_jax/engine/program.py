"""Compiles a list of branches into one program: seeds from scratch, or the arms of a test.

program = Program(experiment, branches)
state = program.shared_state(params, optimizer_state)
program.compile(state, first_update)
placed = program.place(state)
placed, metrics = program.advance(placed, clock, updates, ...)  # again and again
state = program.fetch(placed)
"""

import concurrent.futures
import functools
import math
import time
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from plateau_jax import devices
from plateau_jax.engine.advance import AXIS, Call, Tile, Tiles, build_advance
from plateau_jax.engine.gating import Treatment
from plateau_jax.engine.scoring import evaluate, evaluation_rows
from plateau_jax.engine.step import Group, State, start_branch, step
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.keys import wrap
from plateau_jax.levers import is_ours
from plateau_jax.levers.arguments import Measure
from plateau_jax.levers.base import (
    FORWARD_HOOKS,
    OPTIMIZER,
    Lever,
    code_key,
    overrides,
    traced_doses,
)
from plateau_jax.levers.following import is_paced, rate_share
from plateau_jax.tasks.base import Task

Placed = tuple[State, ...]  # each group's state, tiled and on its devices
_LONGEST_BLOCK = 50
_CORES_TO_SHARE = 4


class BranchSetup(NamedTuple):
    """One training run: its data order, and the levers that act on it. A control has none."""

    key: np.ndarray  # the raw key of the data order or seed, from `keys.raw_roots`
    levers: tuple[Lever, ...] = ()
    until: int | None = None  # the clock at which they go off, if that is set


class Program:
    """Trains all of `branches` in lockstep. Arrays go in and out in the order of `branches`.

    Args:
        hardware: The devices to compile for. Default: all that JAX sees.
        measures: What every branch measures at each update. Default: what the levers ask for.

    Attributes:
        block: The updates that a device runs without asking the host. A part of a block takes as
            long as a whole one.
        groups: The sets of branches that can be batched, since their rows have one shape.
        tiles: Where each branch sits.
        untils: For each branch, the clock at which its levers go off. No call may run across one.
    """

    def __init__(
        self,
        experiment: Experiment,
        branches: Sequence[BranchSetup],
        hardware: Sequence[Any] = (),
        measures: Iterable[Measure] | None = None,
    ) -> None:
        self.experiment = experiment
        self.branches = branches
        hardware = hardware or jax.local_devices()
        self._platform = hardware[0].platform
        is_cpu = self._platform == "cpu"
        # A GPU waits for the host at each turn of a loop of traced length, so it runs blocks.
        self.block = 1 if is_cpu else block_length(experiment.evaluation.every)

        all_levers = [lever for branch in branches for lever in branch.levers]
        self._slots = _name_slots(all_levers)
        self._levers = self._by_slot(all_levers)
        # Every branch takes every measure, so that a control can be compared with any arm.
        self._measures = _choose_measures(experiment, self._levers.values(), measures)

        members = self._branches_by_shape()
        self.tiles = Tiles([*members.values()], len(hardware), experiment.tile_width, is_cpu=is_cpu)
        self._mesh = Mesh(np.array(hardware[: self.tiles.devices]), (AXIS,))

        # A CPU takes a batch in chunks that fit its cache. But with cores to spare, a large
        # model is faster if each product is shared out among them.
        self._is_large = experiment.parts.hidden_weights > devices.LARGE
        is_shared_out = self._is_large and len(hardware) >= _CORES_TO_SHARE * self.tiles.devices
        self._chunk = experiment.model.tokens_in_cache if is_cpu and not is_shared_out else None
        is_small_loss = is_cpu and not experiment.has_rows and not self._is_large
        self._is_on_one_core = self._chunk is not None or is_small_loss

        self.groups = []
        for (task, batch_size), indices in members.items():
            levers = [lever for index in indices for lever in branches[index].levers]
            self.groups.append(self._group(task, batch_size, slots=self._by_slot(levers)))
        self.untils = np.array([branch.until or math.inf for branch in branches])
        self._compiled: Any = None
        self._ahead: concurrent.futures.Future[Any] | None = None

    def initial_state(
        self, params: Any, optimizer: Any, later: Mapping[int, Any] | None = None
    ) -> State:
        """Returns every branch's state at the branch point, after the levers' `start` hooks.

        Args:
            params: The weights, stacked by branch.
            optimizer: The optimizer's states, stacked by branch.
            later: By update, the weights that levers borrow from later checkpoints, stacked too.
        """
        state = devices.run_once(
            self._start_each, params, self._stack_treatments(0), dict(later or {})
        )
        return State(*state)._replace(optimizer=optimizer)

    def shared_state(
        self, params: Any, optimizer: Any, later: Mapping[int, Any] | None = None
    ) -> State:
        """Like `initial_state`, but all branches get the same weights and optimizer state."""

        def copy_for_each(array: np.ndarray) -> np.ndarray:
            return np.broadcast_to(array, (len(self.branches), *array.shape))

        return self.initial_state(*jax.tree.map(copy_for_each, (params, optimizer, later)))

    def compile(self, state: State, first_update: int | Sequence[int]) -> float:
        """Compiles for states of this shape, and returns the seconds that it took.

        `first_update` is the update of the branch point, for all branches or for each.
        """
        started = time.monotonic()
        self._treatments = self._stack_treatments(first_update)
        if self._ahead:
            self._compiled = self._ahead.result()
        else:
            self._compiled = devices.compile_lowered(self._lower(state))
        return time.monotonic() - started

    def compile_ahead(self, later: Iterable[int] = ()) -> None:
        """Begins to compile on a thread, before there are weights. `compile` then waits for it."""

        def stacked(shape: Any) -> np.ndarray:
            return np.broadcast_to(np.zeros((), shape.dtype), (len(self.branches), *shape.shape))

        params, optimizer = jax.tree.map(stacked, self.experiment.shapes)
        self._treatments = self._stack_treatments(0)
        shapes = jax.eval_shape(
            self._start_each, params, self._treatments, dict.fromkeys(later, params)
        )
        state = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), State(*shapes))
        lowered = self._lower(
            state._replace(optimizer=optimizer)
        )  # users' code stays on this thread
        thread = concurrent.futures.ThreadPoolExecutor(1)
        self._ahead = thread.submit(lowered.compile)
        thread.shutdown(wait=False)

    def _start_each(self, *stacked: Any) -> Any:
        group = self._group(self.experiment.task, self.experiment.batch_size, slots=self._levers)
        return jax.lax.map(lambda own: start_branch(group, *own), stacked)

    def _lower(self, state: State) -> jax.stages.Lowered:
        options = devices.compiler_options(
            self._platform,
            is_large=self._is_large,
            in_cache=self._is_on_one_core,
            exact_replay=self.experiment.exact_replay,
        )
        advance = jax.jit(
            build_advance(self.groups, self._mesh, self.block),
            in_shardings=(self._sharding(AXIS), self._sharding(AXIS), self._sharding()),
            donate_argnums=0,
            compiler_options=options,
        )
        nobody = np.zeros(len(self.branches), bool)
        tiles = self._tile_inputs(0, is_live=nobody, is_treated=nobody, is_due=nobody)
        call = Call(np.int32(0), np.int32(0), *self._rows)
        return advance.lower(self.tiles.split(state), tiles, call)

    def place(self, state: State) -> Placed:
        """Copies a state from the host to the devices."""
        return tuple(jax.device_put(self.tiles.split(state), self._sharding(AXIS), may_alias=False))

    def advance(
        self,
        placed: Placed,
        clock: int,
        updates: int,
        *,
        is_live: np.ndarray,
        is_treated: np.ndarray,
        is_due: np.ndarray,
    ) -> tuple[Placed, dict[str, np.ndarray]]:
        """Trains the live branches, and then evaluates those that are due.

        Args:
            placed: The state. Its buffers are donated, so it cannot be used again.
            clock: Updates since the branch point.
            updates: How many to run.
            is_live: For each branch, whether it trains.
            is_treated: For each branch, whether its levers are on.
            is_due: For each branch, whether to evaluate it.

        Returns:
            The new state, and each metric by branch. Only a due branch's metrics mean anything.
        """
        tiles = self._tile_inputs(clock, is_live, is_treated, is_due)
        call = Call(np.int32(clock), np.int32(updates), *self._placed_rows)
        placed, metrics = self._compiled(placed, tiles, call)
        return placed, self.tiles.join(metrics)

    def fetch(self, placed: Placed) -> State:
        """Copies a state from the devices to the host, stacked by branch."""
        return State(*self.tiles.join(placed))

    def evaluated(self, state: State) -> Any:
        """Returns the weights that evaluations score, stacked by branch."""
        if not self.experiment.eval_params:
            return state.params
        return devices.run_once(jax.vmap(self.experiment.evaluated), state.params, state.optimizer)

    def rehearse(self) -> None:
        """Traces all that a branch computes, so that a faulty hook fails. It compiles nothing."""
        experiment = self.experiment
        later = {}
        for branch in self.branches:
            for lever in branch.levers:
                if lever.borrows:
                    later[lever.borrows] = experiment.shapes[0]

        def run(treatment: Treatment, clock: jax.Array, later: Any, rows: Any, stored: Any) -> Any:
            params, optimizer = experiment.init(wrap(treatment.key))
            all_levers = self._group(experiment.task, experiment.batch_size, slots=self._levers)
            state = start_branch(all_levers, params, treatment, later)
            state = state._replace(optimizer=optimizer)
            stepped = [step(group, state, treatment, clock, {}, stored) for group in self.groups]
            return stepped, evaluate(experiment.evaluated(params, optimizer), experiment, rows)

        first = jax.tree.map(lambda stacked: stacked[0], self._stack_treatments(first_update=0))
        jax.eval_shape(run, first, np.int32(0), later, *self._rows)

    @property
    def memory_bytes(self) -> int:
        """XLA's own count of the program's arrays, over all its devices."""
        return self.tiles.devices * devices.program_bytes(self._compiled)

    @property
    def compiled_text(self) -> str:
        """The program as XLA will run it."""
        return str(self._compiled.as_text())

    @property
    def _rows(self) -> tuple[Any, Any]:
        """The evaluation rows, and a finite task's training rows."""
        return evaluation_rows(self.experiment), self.experiment.task.training_rows

    @functools.cached_property
    def _placed_rows(self) -> Any:
        return jax.device_put(self._rows, self._sharding())

    def _sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*axes))

    def _by_slot(self, levers: Iterable[Lever]) -> dict[str, Lever]:
        return {self._slots[code_key(lever)]: lever for lever in levers}

    def _branches_by_shape(self) -> dict[tuple[Task, int], list[int]]:
        """Groups the branches' indices by the task that they draw from, and their batch size."""

        def slots_of(index: int) -> list[str]:
            return sorted(self._by_slot(self.branches[index].levers))

        members: dict[tuple[Task, int], list[int]] = {}
        # Arms with the same levers sit together, so that a tile can skip the others' levers.
        for index in sorted(range(len(self.branches)), key=slots_of):
            task = self.experiment.task
            batch_size = self.experiment.batch_size
            for lever in self.branches[index].levers:
                task = lever.reshape(task)
                batch_size = lever.resize(batch_size)
            members.setdefault((task, batch_size), []).append(index)
        return members

    def _group(self, task: Task, batch_size: int, slots: Iterable[str]) -> Group:
        all_levers = self._levers.values()
        start_measures = [measure for lever in all_levers for measure in lever.start_measures]
        return Group(
            experiment=self.experiment,
            task=task,
            batch_size=batch_size,
            levers={slot: self._levers[slot] for slot in slots},
            measures=self._measures,
            start_measures=tuple(dict.fromkeys(start_measures)),
            is_watched=not all(map(is_ours, all_levers)),
            is_tapped=any(map(_may_read_attention, all_levers)),
            chunk=self._chunk,
        )

    def _stack_treatments(self, first_update: int | Sequence[int]) -> Any:
        """Returns every branch's `Treatment`, stacked by branch."""
        treatments = []
        firsts = np.broadcast_to(first_update, len(self.branches))
        for branch, first in zip(self.branches, firsts, strict=True):
            own = self._by_slot(branch.levers)
            # Behind a closed gate any valid dose will do, so a branch borrows another's.
            doses = {slot: traced_doses(lever) for slot, lever in (self._levers | own).items()}
            doses = jax.tree.map(np.float32, doses)
            gates = {slot: slot in own for slot in self._levers}
            treatments.append(Treatment(branch.key, np.int32(first), doses, gates))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *treatments)

    def _tile_inputs(
        self, clock: int, is_live: np.ndarray, is_treated: np.ndarray, is_due: np.ndarray
    ) -> tuple[Tile, ...]:
        """Returns each group's `Tile`, with the gates of untreated branches closed."""
        is_past = clock >= self.untils
        gates = {slot: has & is_treated & ~is_past for slot, has in self._treatments.gates.items()}
        treatments = self.tiles.split(self._treatments._replace(gates=gates, is_past_until=is_past))
        live: Any = self.tiles.split_flags(is_live)
        due: Any = self.tiles.split_flags(is_due)
        return tuple(map(Tile, treatments, live, due))


def block_length(every: int) -> int:
    """Returns the block that cuts an evaluation interval into the fewest equal parts."""
    return math.ceil(every / math.ceil(every / _LONGEST_BLOCK))


def _may_read_attention(lever: Lever) -> bool:
    return not is_ours(lever) or any(overrides(lever, hook) for hook in FORWARD_HOOKS)


def _name_slots(levers: Sequence[Lever]) -> dict[Hashable, str]:
    """Names a slot for each distinct `code_key`. Saves store each lever's state under this name."""
    names = {code_key(lever): lever.name for lever in levers}
    return {key: f"{name}_{index}" for index, (key, name) in enumerate(names.items())}


def _choose_measures(
    experiment: Experiment, levers: Collection[Lever], asked: Iterable[Measure] | None
) -> tuple[Measure, ...]:
    if asked is None:
        asked = [measure for lever in levers for measure in lever.measures]
    measures = list(asked)
    if is_paced(experiment) and any(OPTIMIZER in lever.sets for lever in levers):
        measures.append(rate_share)
    return tuple(dict.fromkeys(measures))
