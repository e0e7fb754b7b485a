"""Compiles the `paper` tests for one GPU, and says what an update launches, moves and holds.

python -m benchmarks.memory --json=compiled.json

It trains nothing: these are the compiler's figures. With no GPU it compiles for an RTX 4090 that
is not there, which needs the extra `cuda13`. The exit status is 1 if a test needs over 18 GB.
"""

import json
import os
import pathlib
import sys
from typing import Any

import jax
from jax.experimental import topologies

import plateau_jax as pj
from benchmarks.kernels import Hlo
from benchmarks.ours import ARMS, program_of
from launch import _command
from plateau_jax import devices, keys
from plateau_jax.errors import UsageError, unknown
from plateau_jax.report.progress import say
from plateau_jax.report.text import Summary, Table

TASK = _command.repeated("task", "Only this task. Repeatable.")
JSON = _command.text("json", None, "A file to write the figures to, after each program.")

_MOST_BYTES = 18e9
_BLOCK = 47  # updates in a block; no other loop of the program has so many turns
# NVIDIA's figures for the GPU, as the text of XLA's GpuTargetConfigProto.
_RTX_4090 = """
platform_name: "CUDA"  device_description_str: "NVIDIA GeForce RTX 4090"
runtime_version { major: 13 }  dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 8 minor: 9 }
  core_count: 128  fpus_per_core: 128  clock_rate_ghz: 2.52
  device_memory_size: 25769803776  memory_bandwidth: 1008000000000  l2_cache_size: 75497472
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 1536
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 101376
  shared_memory_per_core: 102400
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


def main() -> None:
    for task in {*TASK.value} - {*ARMS}:
        raise unknown("task", task, ARMS)
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # that check needs a driver
    is_absent = devices.is_cpu()
    gpu = absent_gpu() if is_absent else jax.local_devices()[0]
    figures = {"gpu": gpu.device_kind, "is_absent": is_absent, "jax": jax.__version__}
    programs: list[dict[str, Any]] = []
    for task in TASK.value or ARMS:
        for arm in (ARMS[task], "muon"):
            for precision in ("float32", "bfloat16"):
                say(f"Compiling {task} with {arm} in {precision}.")
                programs.append(_count(task, arm, precision, gpu))
                if JSON.value:
                    text = json.dumps(figures | {"programs": programs}, indent=2)
                    pathlib.Path(JSON.value).write_text(text + "\n")
    print(_summarise(figures, programs))
    sys.exit(any(program["memory_bytes"] > _MOST_BYTES for program in programs))


def _count(task: str, arm: str, precision: str, gpu: Any) -> dict[str, Any]:
    """Counts what one update of all six branches costs, leaving evaluation out."""
    experiment = pj.preset(task, "paper", {"precision": precision})
    program = program_of(experiment, [gpu], arm)
    program.block = _BLOCK
    start = devices.run_once(experiment.init, keys.root("weights"))
    program.compile(program.shared_state(*start), 0)
    hlo = Hlo(program.compiled_text)
    update = hlo.loop_body(_BLOCK)
    kernels = list(hlo.kernels(update))
    return {
        "task": task,
        "arm": arm,
        "precision": precision,
        "kernels": len(kernels),
        "products": sum(kernel.products for kernel in kernels),
        "flops": sum(kernel.flops for kernel in kernels),
        "bytes": sum(kernel.bytes for kernel in kernels),
        "waits": hlo.waits(update),
        "memory_bytes": program.memory_bytes,
    }


def _summarise(figures: dict[str, Any], programs: list[dict[str, Any]]) -> Summary:
    header = [
        "task",
        "arm",
        "precision",
        "kernels",
        "products",
        "GFLOP",
        "GB moved",
        "waits",
        "GB held",
    ]
    rows = []
    for each in programs:
        names = [each["task"], each["arm"], each["precision"]]
        work = [f"{each['flops'] / 1e9:.0f}", f"{each['bytes'] / 1e9:.2f}"]
        counts = [f"{each['kernels']:,}", f"{each['products']:,}"]
        rows.append(
            [*names, *counts, *work, str(each["waits"]), f"{each['memory_bytes'] / 1e9:.2f}"]
        )
    context = ["These are the compiler's figures, with exact replay on. Nothing ran."]
    if figures["is_absent"]:
        context.append("The GPU is not there, so its kernels are untuned.")
    notes = [
        "GB moved is what the kernels read and write, as if the GPU had no cache. Waits are loops "
        "and jumps that stop the GPU until the host has read their condition."
    ]
    title = f"The paper tests, compiled for {figures['gpu']} by JAX {figures['jax']}"
    return Summary(
        title, [], [Table("One update of six branches", header, rows)], [*context, *notes]
    )


def absent_gpu() -> Any:
    try:
        found = topologies.get_topology_desc("", "cuda", target_config=_RTX_4090, topology="1x1x1")
    except NotImplementedError:
        raise UsageError('This needs XLA\'s GPU compiler: pip install ".[cuda13]"') from None
    return found.devices[0]


if __name__ == "__main__":
    _command.run(main)
