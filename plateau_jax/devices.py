"""Sets JAX up for this machine, chooses XLA's options, and checks that a job fits in memory."""

import contextlib
import importlib.util
import os
import pathlib
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from plateau_jax import resources
from plateau_jax.errors import UsageError

LARGE = 250_000  # a model with more hidden weights than this is compiled otherwise
_ON_ONE_CORE = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",  # use each array while warm
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # The first pass takes long sums out of the vector units, and the second shares loops out.
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
}
_DAMAGED_ENTRY = r"Error reading persistent compilation cache entry for '(\w+)'"
_UNSAVED_ENTRY = "Error writing persistent compilation cache"
_TO_SAVE_MEMORY = (
    "On a GPU, the setting tile_width=1 trains one branch at a time, and keeps the experiment as "
    "it is. Otherwise lower batch_size, the model's size, the rows' length or the branches."
)
# With these, a GPU launches a whole block of updates as one CUDA graph.
_UNROLLED_COMMAND_BUFFERS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE,CONDITIONAL",
    "xla_gpu_command_buffer_unroll_loops": True,
}


def setup() -> None:
    """Gives JAX a device for each CPU core and a compilation cache, and stops GPU preallocation.

    Branches then train in parallel on a CPU, and a repeated job compiles nothing. This is the
    package's only function that changes global JAX state, and it keeps any cache folder and number
    of devices that you have set. Call it before any JAX operation, which fixes the devices.

    Examples:
        >>> import plateau_jax as pj
        >>> pj.setup()  # doctest: +SKIP
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("PJRT_NPROC", str(resources.cores()))  # the size of XLA's thread pools
    # Or autotuning results from a run without exact replay would reach later, exact runs.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _use_compilation_cache()
    is_count_set = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not is_count_set:
        with contextlib.suppress(RuntimeError):  # JAX has started; its devices will do
            jax.config.update("jax_num_cpu_devices", resources.cores())


def _use_compilation_cache() -> None:
    jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)  # cache set-up work too
    # An older JAX logs a false alarm about the CPU's features for each program that it loads.
    # Silence that, unless it would also hide a GPU plugin's failure to start.
    is_level_set = jax.config.values["jax_logging_level"] not in (None, "NOTSET")
    has_plugin = importlib.util.find_spec("jax_plugins")
    if jax.__version_info__ < (0, 11) and not is_level_set and not has_plugin:
        jax.config.update("jax_logging_level", "CRITICAL")


def cache_folder() -> pathlib.Path:
    """Returns the folder where baselines and compiled programs are kept."""
    usual = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "plateau_jax")
    folder = os.environ.get("PLATEAU_JAX_CACHE") or usual
    return pathlib.Path(folder).expanduser().absolute()


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def describe() -> str:
    """Names the devices, as in `2 x cpu` or `1 x NVIDIA GeForce RTX 4090`."""
    return f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"


def has_unused_gpu() -> bool:
    """Returns whether JAX fell back to the CPU although an NVIDIA driver is installed."""
    is_chosen = jax.config.values["jax_platforms"] == "cpu"
    return is_cpu() and not is_chosen and shutil.which("nvidia-smi") is not None


# Compiling.


def compiler_options(
    platform: str, *, is_large: bool = False, in_cache: bool = False, exact_replay: bool = True
) -> dict[str, Any]:
    """Returns the XLA options that speed, exact replay and bounded memory need.

    Args:
        is_large: Whether the model has over `LARGE` hidden weights.
        in_cache: Whether each branch stays on one core, with activations that fit its cache.
        exact_replay: Whether a GPU must give the same bits on every run.
    """
    if platform in ("gpu", "cuda"):
        is_users_choice = "command_buffer" in os.environ.get("XLA_FLAGS", "")
        return {
            **({} if is_users_choice else _UNROLLED_COMMAND_BUFFERS),
            "xla_gpu_exclude_nondeterministic_ops": exact_replay,
            "xla_gpu_copy_insertion_use_region_analysis": True,  # update the weights in place
            "xla_allow_excess_precision": False,  # or bfloat16 arrays are stored in float32 too
        }
    if platform != "cpu":
        return {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has it
    if "xla_backend_optimization_level" not in os.environ.get("XLA_FLAGS", ""):
        options["xla_backend_optimization_level"] = 1  # more compiles longer, and runs no faster
    if in_cache:
        options |= _ON_ONE_CORE
    # On JAX 0.12 the CPU's YNN fusions hold on to memory at each turn of a device loop. A small
    # model needs their products and loses little in a short call; a large one loses gigabytes.
    if jax.__version_info__[:2] == (0, 12) and (is_large or in_cache):
        kept = "" if is_large else "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
        options["xla_cpu_experimental_ynn_fusion_type"] = kept
    return options


def run_once(function: Callable[..., Any], *args: Any, precision: str = "float32") -> Any:
    """Runs set-up work, whose compilation costs more than its run, and returns NumPy arrays.

    `precision` is that of matrix products. Left to itself, a GPU would use TensorFloat-32.
    """
    if is_cpu():
        options = {"xla_backend_optimization_level": 0}
    else:
        options = compiler_options(jax.default_backend())
    with jax.default_matmul_precision(precision):
        lowered = jax.jit(function, compiler_options=options).lower(*args)
    compiled = compile_lowered(lowered)
    require_room(program_bytes(compiled))
    with exhaustion_explained():
        return jax.device_get(compiled(*args))


def compile_lowered(lowered: jax.stages.Lowered) -> Any:
    """Compiles, and deletes damaged cache entries, which JAX would skip but never replace."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _DAMAGED_ENTRY)
        compiled = lowered.compile()
    for warning in caught:
        text = str(warning.message)
        damaged = re.match(_DAMAGED_ENTRY, text)
        if damaged:
            # JAX names the function but not the entry, so all of that function's entries go.
            for entry in (cache_folder() / "xla").glob(f"{damaged[1]}-*"):
                entry.unlink(missing_ok=True)
        elif not text.startswith(_UNSAVED_ENTRY):  # an unsaved entry only costs time
            warnings.warn(warning.message, stacklevel=2)
    return compiled


# Memory.


def program_bytes(compiled: Any) -> int:
    """Returns XLA's own count of the bytes that a compiled program needs on one device."""
    use = compiled.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return int(held + use.temp_size_in_bytes)


def require_room(needed: float, devices: int = 1) -> None:
    """Raises `UsageError` unless so many devices can hold `needed` bytes between them."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        room = devices * stats["bytes_limit"]
        whose = "JAX, which takes 75% of a GPU unless XLA_CLIENT_MEM_FRACTION is set, has"
    else:
        room, whose = resources.memory()  # a CPU's devices share one memory
    if needed > room:
        raise UsageError(
            f"This job needs at least {needed / 1e9:,.2f} GB of memory, and {whose} "
            f"{room / 1e9:,.2f} GB. {_TO_SAVE_MEMORY}"
        )


@contextlib.contextmanager
def exhaustion_explained() -> Iterator[None]:
    """Turns XLA's out-of-memory error into a `UsageError`. Other jobs may share the device."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        if "RESOURCE_EXHAUSTED" not in cause:
            raise
        raise UsageError(
            f"Out of memory ({cause}). Stop other jobs on the device. {_TO_SAVE_MEMORY}"
        ) from None
