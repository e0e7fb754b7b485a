"""The machine: setting JAX up, naming the device, and compiling the same way everywhere."""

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
import platformdirs

from plateau_jax import grants
from plateau_jax.errors import UsageError

LARGE = 250_000
_ON_ONE_CORE = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",  # use each array while warm
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # The first pass takes long sums out of the vector units, and the second shares loops out.
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
}
_DAMAGED_ENTRY = r"Error reading persistent compilation cache entry for '(\w+)'"
_UNSAVED_ENTRY = "Error writing persistent compilation cache"


def setup() -> None:
    """Gives JAX a device for each CPU core and a compilation cache, and stops GPU preallocation.

    This is the only function here that changes global JAX state, and it keeps what you have
    set yourself. Call it before any JAX operation: after one, the device count is fixed.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("PJRT_NPROC", str(grants.cores()))  # the size of XLA's thread pools
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)  # set-up work too
        is_level_set = jax.config.values["jax_logging_level"] not in (None, "NOTSET")
        has_plugin = importlib.util.find_spec("jax_plugins")  # whose failure to start must show
        if jax.__version_info__ < (0, 11) and not is_level_set and not has_plugin:
            # It logs a false alarm about the CPU's features for each program that the cache has.
            jax.config.update("jax_logging_level", "CRITICAL")
    is_count_set = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not is_count_set:
        with contextlib.suppress(RuntimeError):  # JAX has started; its devices will do
            jax.config.update("jax_num_cpu_devices", grants.cores())


def cache_folder() -> pathlib.Path:
    """Where baselines and compiled programs are kept."""
    folder = os.environ.get("PLATEAU_JAX_CACHE") or platformdirs.user_cache_dir("plateau_jax")
    return pathlib.Path(folder).expanduser().absolute()


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def describe() -> str:
    """For example `2 x cpu` or `1 x NVIDIA GeForce RTX 4090`."""
    return f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"


def has_unused_nvidia_card() -> bool:
    """Whether an NVIDIA driver is installed and JAX runs on the CPU without being told to."""
    is_chosen = jax.config.values["jax_platforms"] == "cpu"
    return is_cpu() and not is_chosen and shutil.which("nvidia-smi") is not None


def compiler_options(
    platform: str, *, is_large: bool = False, in_cache: bool = False, exact_replay: bool = True
) -> dict[str, Any]:
    """What speed, exact replay and bounded memory need from XLA.

    Args:
        is_large: Whether the model has over `LARGE` hidden weights.
        in_cache: Whether each branch stays on one core, with activations that fit its cache.
    """
    if platform in ("gpu", "cuda"):
        return {
            "xla_gpu_exclude_nondeterministic_ops": exact_replay,
            "xla_gpu_copy_insertion_use_region_analysis": True,  # update the weights in place
            "xla_allow_excess_precision": False,  # or bfloat16 arrays are stored in float32 too
        }
    if platform != "cpu":
        return {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has it
    if in_cache:
        options |= _ON_ONE_CORE
    # On JAX 0.12 the CPU's YNN fusions hold on to memory at each turn of a device loop. A small
    # model needs their products and loses little in a short call; a large one loses gigabytes.
    if jax.__version_info__[:2] == (0, 12) and (is_large or in_cache):
        kept = "" if is_large else "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
        options["xla_cpu_experimental_ynn_fusion_type"] = kept
    return options


def run_once(function: Callable[..., Any], *args: Any) -> Any:
    """Runs set-up work, whose compilation costs more than its run, and returns NumPy arrays."""
    options = (
        {"xla_backend_optimization_level": 0}
        if is_cpu()
        else compiler_options(jax.default_backend())
    )
    compiled = compile_lowered(jax.jit(function, compiler_options=options).lower(*args))
    require_room(arrays_of(compiled))
    return jax.device_get(compiled(*args))


def compile_lowered(lowered: jax.stages.Lowered) -> Any:
    """JAX compiles round a damaged entry of its cache but never replaces it, so we drop that."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _DAMAGED_ENTRY)
        compiled = lowered.compile()
    for warning in caught:
        if found := re.match(_DAMAGED_ENTRY, str(warning.message)):
            for entry in (cache_folder() / "xla").glob(f"{found[1]}-*"):  # it does not say which
                entry.unlink(missing_ok=True)
        elif not str(warning.message).startswith(_UNSAVED_ENTRY):  # which only costs time
            warnings.warn(warning.message, stacklevel=2)
    return compiled


_FIXES = "Lower batch_size, the model's size, the rows' length, or the number of branches."


def arrays_of(compiled: Any) -> int:
    """XLA's own count of a program's bytes, on one device."""
    use = compiled.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return int(held + use.temp_size_in_bytes)


def require_room(needed: float, devices: int = 1) -> None:
    """`needed` is the bytes over so many devices. A CPU's devices share one memory."""
    if (stats := jax.local_devices()[0].memory_stats()) and "bytes_limit" in stats:
        room = devices * stats["bytes_limit"]
        holder = "JAX, which takes 75% of a card unless XLA_PYTHON_CLIENT_MEM_FRACTION is set, has"
    else:
        room, holder = grants.memory()
    if needed > room:
        raise UsageError(
            f"This job needs at least {needed / 1e9:,.2f} GB of memory, and {holder} "
            f"{room / 1e9:,.2f} GB. {_FIXES}"
        )


@contextlib.contextmanager
def exhaustion_explained() -> Iterator[None]:
    """A job that fits the machine may still not fit beside what else runs there."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in (cause := str(error).partition("\n")[0]):
            raise
        raise UsageError(
            f"Out of memory ({cause}). Stop other jobs on the device. {_FIXES}"
        ) from None
