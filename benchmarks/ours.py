"""Our side of the benchmark: the program of a real branch test, levers and measures included."""

import importlib.metadata
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import plateau_jax as pj
from benchmarks.work import BRANCHES, Block, Work
from plateau_jax import devices, keys
from plateau_jax.commands.arms import read_arms, resolve_arms
from plateau_jax.engine.program import Branch, Program
from plateau_jax.engine.scoring import evaluation_rows
from plateau_jax.levers.base import FROM_CHECKPOINT
from plateau_jax.models.base import path_name

ARMS = {"mqar": "repeats", "graded": "reuse_words"}  # both keep the rows' shape and the optimizer
_BATCHES = 16


def describe_work(task: str, preset: str, settings: dict[str, Any]) -> Work:
    experiment = pj.preset(task, preset, settings)

    def draw(key: jax.Array) -> Any:
        return experiment.task.draw(key, experiment.batch_size, experiment.task.knobs())

    def block(rows: Any) -> Block:
        tokens, slots = rows.tokens.astype(np.int64), rows.slots.astype(np.int64)
        weight = np.take_along_axis(rows.in_loss, slots, 1).astype(np.float32)
        return Block(tokens, np.maximum(slots - 1, 0), np.take_along_axis(tokens, slots, 1), weight)

    drawn = devices.run_once(
        lambda: jax.lax.map(draw, jax.random.split(keys.root("rows"), _BATCHES))
    )
    params = devices.run_once(lambda: experiment.init(keys.root("weights"))[0])
    return Work(
        experiment.describe(),
        {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(params)},
        [[*map(block, jax.tree.map(lambda a, n=n: a[n], drawn))] for n in range(_BATCHES)],
        [block(rows) for batch in evaluation_rows(experiment).values() for rows in batch],
    )


def program_of(experiment: pj.Experiment, hardware: Sequence[Any] = (), name: str = "") -> Program:
    """The six branches of a test of the arm `name`, or else of the task's own."""
    typed = read_arms(name or ARMS[experiment.task.name], FROM_CHECKPOINT)
    (arm,) = resolve_arms(typed, experiment)
    orders = keys.raw_roots("order", range(1, BRANCHES // 2 + 1))
    branches = [Branch(key, levers) for levers in ((), arm.levers) for key in orders]
    return Program(experiment, branches, [experiment.evaluation.every], hardware)


class Ours:
    """All six in one program, or with `in_turn`, a program of one branch that runs six times."""

    def __init__(self, task: str, preset: str, settings: dict[str, Any], in_turn: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", False)  # so that compiling is timed
        pj.setup()
        experiment = pj.preset(task, preset, settings)
        program = program_of(experiment)
        if in_turn:
            program = Program(experiment, program.branches[-1:], stops=[program.block])
        start = program.shared_state(*devices.run_once(experiment.init, keys.root("weights")))
        program.compile(start, experiment.baseline.branch_at)
        self._states = [program.place(start) for _ in range(BRANCHES if in_turn else 1)]
        self._program, self._clock, self.block = program, 0, program.block

    def train(self, updates: int) -> None:
        self._advance(updates, is_due=False)
        self._clock += updates

    def evaluate(self) -> None:
        self._advance(0, is_due=True)

    def device_bytes(self) -> int | None:
        use = [device.memory_stats() for device in jax.local_devices()]
        return sum(each["peak_bytes_in_use"] for each in use) if use[0] else None

    def _advance(self, updates: int, *, is_due: bool) -> None:
        on = np.ones(len(self._program.branches), bool)
        for index, state in enumerate(self._states):
            self._states[index], _ = self._program.advance(
                state, self._clock, updates, is_live=on, is_treated=on, is_due=on & is_due
            )


def machine(precision: str) -> dict[str, Any]:
    """The device, and its matmul peak: the best of many large products on all of it at once."""
    pj.setup()
    size, each = 1024 if devices.is_cpu() else 8192, jax.local_devices()
    settings = pj.preset(settings={"precision": precision})
    square = jax.jit(lambda a: jax.numpy.matmul(a, a, precision=settings.matmul_precision))
    identity = jax.numpy.eye(size, dtype=settings.compute_type)
    matrices, best = [jax.device_put(identity, device) for device in each], np.inf
    for _ in range(30):
        started = time.perf_counter()
        jax.block_until_ready([square(matrix) for matrix in matrices])
        best = min(best, time.perf_counter() - started)
    return {
        "device": devices.describe(),
        "devices": len(each),
        "is_gpu": not devices.is_cpu(),
        "jax": importlib.metadata.version("jax"),
        "peak_flops": 2 * size**3 * len(each) / best,
    }
