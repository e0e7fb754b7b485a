"""Runs our side of the benchmark: a real branch test's program, with its levers and measures."""

import importlib.metadata
import operator
import os
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import plateau_jax as pj
from benchmarks.work import BRANCHES, Block, Variant, Work
from plateau_jax import devices, keys
from plateau_jax.engine.program import BranchSetup, Program
from plateau_jax.engine.scoring import evaluation_rows
from plateau_jax.levers.arms import read_arms, resolve_arms
from plateau_jax.levers.base import FROM_CHECKPOINT
from plateau_jax.models.base import by_path

ARMS = {"mqar": "repeats", "graded": "reuse_words"}  # both keep the rows' shape and the optimizer
_BATCHES = 16


def describe_work(task: str, preset: str, settings: dict[str, Any]) -> Work:
    """Returns a preset's weights and rows as plain data, for the peer to train on."""
    experiment = pj.preset(task, preset, settings)

    def draw(key: jax.Array) -> Any:
        return experiment.task.draw(key, experiment.batch_size, experiment.task.knobs())

    def block(rows: Any) -> Block:
        tokens = rows.tokens.astype(np.int64)
        slots = rows.slots.astype(np.int64)
        weight = np.take_along_axis(rows.in_loss, slots, 1).astype(np.float32)
        return Block(tokens, np.maximum(slots - 1, 0), np.take_along_axis(tokens, slots, 1), weight)

    drawn = devices.run_once(
        lambda: jax.lax.map(draw, jax.random.split(keys.root("rows"), _BATCHES))
    )
    params = devices.run_once(lambda: experiment.init(keys.root("weights"))[0])
    batches = []
    for index in range(_BATCHES):
        batch = jax.tree.map(operator.itemgetter(index), drawn)
        batches.append([block(rows) for rows in batch])
    evaluation = [block(rows) for batch in evaluation_rows(experiment).values() for rows in batch]
    return Work(experiment.describe(), by_path(params), batches, evaluation)


def program_of(
    experiment: pj.Experiment, hardware: Sequence[Any] = (), name: str = "", count: int = BRANCHES
) -> Program:
    """Returns the program of a test of the arm `name`, or of the task's usual arm."""
    typed = read_arms(name or ARMS[experiment.task.name], FROM_CHECKPOINT)
    (arm,) = resolve_arms(typed, experiment)
    orders = keys.raw_roots("order", range(1, count // 2 + 1))
    branches = [BranchSetup(key, levers) for levers in ((), arm.levers) for key in orders]
    return Program(experiment, branches, hardware)


class Ours:
    """Trains the branches of a test in one program, or one after another."""

    def __init__(self, task: str, preset: str, variant: Variant) -> None:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {variant.xla_flags}".strip()
        jax.config.update("jax_enable_compilation_cache", False)  # so that compiling is timed
        pj.setup()
        settings = {"precision": variant.precision, "exact_replay": variant.exact_replay}
        experiment = pj.preset(task, preset, settings)
        program = program_of(experiment, count=variant.branches)
        if variant.in_turn:
            program = Program(experiment, program.branches[-1:])
        start = program.shared_state(*devices.run_once(experiment.init, keys.root("weights")))
        program.compile(start, experiment.baseline.branch_at)
        self._states = [
            program.place(start) for _ in range(variant.branches if variant.in_turn else 1)
        ]
        self._program = program
        self._clock = 0
        self.block = program.block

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
    """Describes the devices. Their peak is the best of many large products, on all at once."""
    pj.setup()
    size = 1024 if devices.is_cpu() else 8192
    hardware = jax.local_devices()
    settings = pj.preset(settings={"precision": precision})
    square = jax.jit(lambda a: jax.numpy.matmul(a, a, precision=settings.matmul_precision))
    # A GPU draws less power on zeros, and so would multiply an identity matrix faster.
    random = jax.random.normal(jax.random.key(0), (size, size), settings.compute_type)
    matrices = [jax.device_put(random, device) for device in hardware]
    best = np.inf
    for _ in range(30):
        started = time.perf_counter()
        jax.block_until_ready([square(matrix) for matrix in matrices])
        best = min(best, time.perf_counter() - started)
    return {
        "device": devices.describe(),
        "devices": len(hardware),
        "is_gpu": not devices.is_cpu(),
        "jax": importlib.metadata.version("jax"),
        "peak_flops": 2 * size**3 * len(hardware) / best,
    }
