"""The flags of every command that trains. It imports no JAX."""

import sys
import time
from typing import Any

from launch import _command
from plateau_jax.engine.stopping import parse_duration

PRESET = _command.text("preset", None, "small (the default) or paper, the post's size.")
SEEDS = _command.text("seeds", None, "The seeds to train from scratch, as in 1,2,3.")
SET = _command.repeated("set", "PATH=VALUE for any setting, as in model.width=64. Repeatable.")
OUT = _command.text(
    "out", None, "The run folder, which the same command resumes. Default: one under runs/."
)
TIME_LIMIT = _command.text(
    "time_limit", None, "Save and stop in this time, as in 9m, with exit status 75."
)
DRY_RUN = _command.switch(
    "dry_run", False, "Print the plan and what it costs, from a few timed updates. Keep nothing."
)


def options() -> dict[str, Any]:
    """Returns these flags as keyword arguments. The time limit covers the imports too."""
    seconds_left = None
    if TIME_LIMIT.value is not None:
        spent = time.monotonic() - _command.STARTED
        seconds_left = max(0.0, parse_duration(TIME_LIMIT.value) - spent)
    return {"out": OUT.value, "time_limit": seconds_left, "dry_run": DRY_RUN.value}


def suggest_paper_size() -> None:
    """Points out that on a GPU the default preset is far below what the machine can do."""
    from plateau_jax import devices

    if not PRESET.value and not devices.is_cpu():
        from plateau_jax.store.provenance import typed_command

        command = f"{typed_command()} --preset=paper"
        print(f"For the post's size, run: {command}", file=sys.stderr)
