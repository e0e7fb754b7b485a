"""Any list of branches as one compiled program: seeds from scratch, a test or a screen."""

import functools
import math
import time
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from plateau_jax import devices
from plateau_jax.engine.advance import AXIS, Call, Tile, build_advance
from plateau_jax.engine.gating import Treatment
from plateau_jax.engine.scoring import evaluate, evaluation_rows
from plateau_jax.engine.step import Group, State, depart, step
from plateau_jax.engine.tiles import Tiles
from plateau_jax.experiment import Experiment
from plateau_jax.keys import wrap
from plateau_jax.levers import is_ours
from plateau_jax.levers.arguments import Measure
from plateau_jax.levers.base import OPTIMIZER, Lever, code_key, traced_doses
from plateau_jax.levers.following import is_paced, rate_share
from plateau_jax.tasks.base import Task

Placed = tuple[State, ...]  # each group's state, tiled and on its devices
_LONGEST_BLOCK = 50
_CORES_TO_SHARE = 4


class Branch(NamedTuple):
    """One run: whose rows it sees, and what is done to it."""

    key: np.ndarray  # raw, from `keys.raw_roots`
    levers: tuple[Lever, ...] = ()


class Program:
    """Advances all of `branches` in lockstep. Arrays go in and out in the order of `branches`.

    Args:
        stops: Update counts that calls must be able to stop at the multiples and sums of.
        hardware: The devices to compile for. Default: all that JAX sees.
        measures: What every branch measures at each update. Default: what the levers ask for.
    """

    def __init__(
        self,
        experiment: Experiment,
        branches: Sequence[Branch],
        stops: Sequence[int],
        hardware: Sequence[Any] = (),
        measures: Iterable[Measure] | None = None,
    ) -> None:
        self.experiment, self.branches = experiment, branches
        hardware = hardware or jax.local_devices()
        self._platform = hardware[0].platform
        is_cpu = self._platform == "cpu"
        # A GPU waits for the host at each turn of a loop of traced length, so it runs blocks.
        self.block = 1 if is_cpu else math.gcd(_LONGEST_BLOCK, *stops)
        self._slots = _name_slots([lever for branch in branches for lever in branch.levers])
        self._levers = {
            self._slots[code_key(lever)]: lever for branch in branches for lever in branch.levers
        }

        # Every branch takes every measure, so that a control can stand beside any arm.
        self._measures = _measures_for(experiment, self._levers.values(), measures)
        self._is_watched = not all(map(is_ours, self._levers.values()))

        # Arms with the same levers sit together, so that a tile can skip the others'.
        by_levers = sorted(enumerate(branches), key=lambda pair: sorted(self._by_slot(pair[1])))
        members: dict[Task, list[int]] = {}
        for index, branch in by_levers:
            members.setdefault(_task_of(branch, experiment.task), []).append(index)
        self.tiles = Tiles([*members.values()], len(hardware), experiment.tile_width, is_cpu=is_cpu)
        # With cores to spare, a large model's products are better shared out than kept in cache.
        self._is_large = experiment.hidden_weights > devices.LARGE
        is_shared_out = self._is_large and len(hardware) >= _CORES_TO_SHARE * self.tiles.devices
        self._chunk = experiment.model.tokens_in_cache if is_cpu and not is_shared_out else None
        self.groups = [
            self._group(task, (slot for i in indices for slot in self._by_slot(branches[i])))
            for task, indices in members.items()
        ]
        self._mesh = Mesh(np.array(hardware[: self.tiles.devices]), (AXIS,))
        self._compiled: Any = None

    def initial_state(
        self, params: Any, optimizer: Any, later: Mapping[int, Any] | None = None
    ) -> State:
        """The state at the branch point, from weights and optimizer states stacked by branch.

        `later` holds the weights that levers borrow, by update.
        """
        everything = self._group(self.experiment.task, self._levers)

        def start_each(branches: Any, later: Any) -> Any:
            return jax.lax.map(lambda pair: depart(everything, pair[0], pair[1], later), branches)

        state = devices.run_once(start_each, (params, self._build_treatment(0)), dict(later or {}))
        return State(*state)._replace(optimizer=optimizer)

    def shared_state(
        self, params: Any, optimizer: Any, later: Mapping[int, Any] | None = None
    ) -> State:
        """As `initial_state`, from one set of weights and one optimizer state."""

        def copy_for_each(array: np.ndarray) -> np.ndarray:
            return np.broadcast_to(array, (len(self.branches), *array.shape))

        params, optimizer = jax.tree.map(copy_for_each, (params, optimizer))
        return self.initial_state(params, optimizer, later)

    def compile(self, state: State, first_update: int) -> float:
        """Compiles for states of this shape, and returns the seconds that it took."""
        started = time.monotonic()
        self._treatment = self._build_treatment(first_update)
        advance = jax.jit(
            build_advance(self.groups, self._mesh, self.block),
            in_shardings=(self._sharding(AXIS), self._sharding(AXIS), self._sharding()),
            donate_argnums=0,
            compiler_options=devices.compiler_options(
                self._platform,
                is_large=self._is_large,
                in_cache=self._chunk is not None,
                exact_replay=self.experiment.exact_replay,
            ),
        )
        nobody = np.zeros(len(self.branches), bool)
        tiles, call = (
            self._tiles(nobody, nobody, nobody),
            Call(np.int32(0), np.int32(0), *self._rows),
        )
        self._compiled = devices.compile_lowered(
            advance.lower(self.tiles.split(state), tiles, call)
        )
        return time.monotonic() - started

    def rehearse(self) -> None:
        """Traces all that a branch computes, and so tries every hook. It compiles nothing."""
        experiment, params = self.experiment, self.experiment.shapes[0]
        later = {v.borrows: params for branch in self.branches for v in branch.levers if v.borrows}

        def lifetime(treatment: Treatment, clock: jax.Array, later: Any, *rows: Any) -> Any:
            params, optimizer = experiment.init(wrap(treatment.key))
            everything = self._group(experiment.task, self._levers)
            state = depart(everything, params, treatment, later)._replace(optimizer=optimizer)
            stepped = [step(group, state, treatment, clock, {}, rows[1]) for group in self.groups]
            return stepped, evaluate(params, experiment, rows[0])

        first = jax.tree.map(lambda stacked: stacked[0], self._build_treatment(0))
        jax.eval_shape(lifetime, first, np.int32(0), later, *self._rows)

    @property
    def memory_bytes(self) -> int:
        """XLA's own count of the program's arrays, over all its devices."""
        return self.tiles.devices * devices.arrays_of(self._compiled)

    @property
    def compiled_text(self) -> str:
        """The program as XLA will run it."""
        return str(self._compiled.as_text())

    def place(self, state: State) -> Placed:
        return tuple(jax.device_put(self.tiles.split(state), self._sharding(AXIS), may_alias=False))

    def fetch(self, placed: Placed) -> State:
        return State(*self.tiles.join(placed))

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
        """Runs whole blocks of `updates`, then evaluates the due branches. It consumes `placed`."""
        blocks, rest = divmod(updates, self.block)
        assert rest == 0, f"{updates} updates are not whole blocks of {self.block}"
        call = Call(np.int32(clock), np.int32(blocks), *self._placed_rows)
        placed, metrics = self._compiled(placed, self._tiles(is_live, is_treated, is_due), call)
        return placed, self.tiles.join(metrics)

    @property
    def _rows(self) -> tuple[Any, Any]:
        return evaluation_rows(self.experiment), self.experiment.task.training_rows

    @functools.cached_property
    def _placed_rows(self) -> Any:
        return jax.device_put(self._rows, self._sharding())

    def _tiles(self, live: np.ndarray, treated: np.ndarray, due: np.ndarray) -> tuple[Tile, ...]:
        gates = {slot: has & treated for slot, has in self._treatment.gates.items()}
        treatments = self.tiles.split(self._treatment._replace(gates=gates))
        flags: Any = self.tiles.split_flags(live), self.tiles.split_flags(due)
        return tuple(map(Tile, treatments, *flags))

    def _sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*axes))

    def _by_slot(self, branch: Branch) -> dict[str, Lever]:
        return {self._slots[code_key(lever)]: lever for lever in branch.levers}

    def _group(self, task: Task, slots: Iterable[str]) -> Group:
        every = self._levers.values()
        return Group(
            self.experiment,
            task,
            {slot: self._levers[slot] for slot in slots},
            self._measures,
            tuple(dict.fromkeys(m for lever in every for m in lever.start_measures)),
            self._is_watched,
            self._chunk,
        )

    def _build_treatment(self, first_update: int) -> Any:
        def numbers(branch: Branch) -> Treatment:
            own = self._by_slot(branch)
            # Behind a closed gate any valid dose will do, so a branch borrows another's.
            doses = {slot: traced_doses(lever) for slot, lever in (self._levers | own).items()}
            gates = {slot: slot in own for slot in self._levers}
            return Treatment(
                branch.key, np.int32(first_update), jax.tree.map(np.float32, doses), gates
            )

        return jax.tree.map(lambda *leaves: np.stack(leaves), *map(numbers, self.branches))


def _measures_for(
    experiment: Experiment, levers: Collection[Lever], asked: Iterable[Measure] | None
) -> tuple[Measure, ...]:
    measures = [m for lever in levers for m in lever.measures] if asked is None else [*asked]
    if is_paced(experiment) and any(OPTIMIZER in lever.sets for lever in levers):
        measures.append(rate_share)
    return tuple(dict.fromkeys(measures))


def _name_slots(levers: Sequence[Lever]) -> dict[Hashable, str]:
    names = {code_key(lever): lever.name for lever in levers}
    return {key: f"{name}_{index}" for index, (key, name) in enumerate(names.items())}


def _task_of(branch: Branch, task: Task) -> Task:
    for lever in branch.levers:
        task = lever.reshape(task)
    return task
