"""Refusing a job that cannot fit, before the system kills it with no message."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from plateau_jax import grants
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
