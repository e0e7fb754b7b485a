"""Progress on standard error: a live bar on a terminal, plain lines anywhere else."""

import sys
import time
from typing import Self

import rich.console
import rich.progress

from plateau_jax.errors import printable

_SECONDS_BETWEEN_LINES = 10


def say(message: str) -> None:
    """Prints a line of progress, apart from the result."""
    print(printable(message), file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


class Progress:
    """Shows how far a job is. Its total may shrink, since takeoff ends a branch early."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._last_line = time.monotonic()
        console = rich.console.Console(stderr=True, force_jupyter=False, force_terminal=None)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=12),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
        )
        self._task = self._bar.add_task(title)
        self._is_live = sys.stderr.isatty() and console.is_interactive

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def show(self, status: str, done: int, left: int, rate: float) -> None:
        """Shows progress. `done`, `left` and `rate` (a second) count updates over all branches."""
        line = f"{status}, ETA at most {duration(left / rate)}"
        if self._is_live:
            self._bar.update(self._task, description=line, completed=done, total=done + left)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"  {self._title}: {line}")
