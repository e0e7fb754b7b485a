"""Times six branches of a user's own model against a plain optax loop, run six times.

python -m benchmarks.any_task

Each side has a process of its own, so the plain loop gets JAX's default use of the cores.
Compiling and evaluating are left out on both sides.
"""

import concurrent.futures
import multiprocessing
import pathlib
import runpy
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

import plateau_jax as pj
from plateau_jax import devices, keys
from plateau_jax.engine import runner
from plateau_jax.engine.program import BranchSetup, Program
from plateau_jax.levers.arms import read_arms, resolve_arms
from plateau_jax.levers.base import FROM_CHECKPOINT
from plateau_jax.tasks.base import batch_indices
from plateau_jax.tasks.examples import count_examples, take

ARMS = {"regression": "rate:factor=3", "grokking": "weight_decay:decay=1", "linen": "rate:factor=3"}
_UPDATES = {"regression": 1000, "grokking": 2000, "linen": 4}
_REPEATS = 3


def open_example(name: str) -> dict[str, Any]:
    here = pathlib.Path(__file__).parent
    path = here / "linen_model.py" if name == "linen" else here.parent / "examples" / f"{name}.py"
    return runpy.run_path(str(path))


def plain_loop(example: Mapping[str, Any], experiment: pj.Experiment, updates: int) -> Any:
    """Returns a jitted `scan` of optax updates, on the rows that a data order gives a branch."""
    size = experiment.batch_size

    def draw(order_key: jax.Array, update: jax.Array) -> Any:
        if "sample" in example:
            key = keys.stream(jax.random.fold_in(order_key, update), "rows")
            return jax.vmap(example["sample"])(jax.random.split(key, size))
        data = jax.tree.map(jax.numpy.asarray, experiment.task.training_rows)
        key = keys.stream(order_key, "rows")
        return take(data, batch_indices(key, update, size, count_examples(data)))

    @jax.jit
    def run(params: Any, state: Any, order_key: jax.Array, first: int) -> Any:
        def step(carry: Any, update: jax.Array) -> tuple[Any, None]:
            params, state = carry
            batch = draw(order_key, update)
            gradients, _ = jax.grad(example["loss"], has_aux=True)(params, batch, None)
            steps, state = experiment.transform.update(gradients, state, params)
            return (optax.apply_updates(params, steps), state), None

        return jax.lax.scan(step, (params, state), first + jax.numpy.arange(updates))[0]

    return lambda params, state, order, first: run(params, state, keys.root("order", order), first)


def time_theirs(name: str) -> float:
    """Returns the seconds for one update of all six runs."""
    example = open_example(name)
    experiment = example["experiment"]()
    start = experiment.init(keys.root("weights"))
    loop = plain_loop(example, experiment, _UPDATES[name])
    jax.block_until_ready(loop(*start, 0, 0))
    began = time.perf_counter()
    for order in range(6):
        jax.block_until_ready(loop(*start, order, 0))
    return (time.perf_counter() - began) / _UPDATES[name]


def time_ours(name: str) -> float:
    """Returns the seconds for one update of three controls and three treated branches."""
    pj.setup()
    experiment = open_example(name)["experiment"]()
    (arm,) = resolve_arms(read_arms(ARMS[name], FROM_CHECKPOINT), experiment)
    roots = keys.raw_roots("order", [1, 2, 3])
    branches = [BranchSetup(root, levers) for levers in ((), arm.levers) for root in roots]
    program = Program(experiment, branches)
    state = program.shared_state(*devices.run_once(lambda: experiment.init(keys.root("weights"))))
    program.compile(state, 0)
    return runner.time_update(program, state, np.ones(6, bool), 1.0)


def _in_a_process(function: Callable[[str], float], name: str) -> float:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, name).result()


def main() -> None:
    for name in ARMS:
        ours, theirs = [], []
        for _ in range(_REPEATS):
            ours.append(_in_a_process(time_ours, name))
            theirs.append(_in_a_process(time_theirs, name))
        ratios = np.divide(theirs, ours)
        print(
            f"{name}: {1e3 * statistics.median(ours):.3f} ms an update of six against "
            f"{1e3 * statistics.median(theirs):.3f}: {np.median(ratios):.2f} times as fast "
            f"({ratios.min():.2f} to {ratios.max():.2f})"
        )


if __name__ == "__main__":
    main()
