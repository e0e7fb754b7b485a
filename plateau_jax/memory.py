"""Refusing a job that cannot fit, before the system kills it with no message."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
import psutil

from plateau_jax.errors import UsageError

_FIXES = "Lower batch_size, the model's size, the rows' length, or the number of branches."


def arrays_of(compiled: Any) -> int:
    """XLA's own count of a program's bytes, on one device."""
    use = compiled.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return int(held + use.temp_size_in_bytes)


def require_room(needed: float, devices: int = 1) -> None:
    """`needed` is the bytes over so many devices. A CPU's devices share one memory."""
    if (stats := jax.local_devices()[0].memory_stats()) and "bytes_limit" in stats:
        room, holder = devices * stats["bytes_limit"], "its devices have"
    elif granted := os.environ.get("SLURM_MEM_PER_NODE", "").lstrip("0"):
        room, holder = int(granted) * 2**20, "Slurm has granted it"
    else:
        room, holder = psutil.virtual_memory().total, "this machine has"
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
