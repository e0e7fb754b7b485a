"""Shows a job while it runs: progress on standard error, and curves in TensorBoard."""

import importlib.util
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from typing import Self

import rich.console
import rich.progress

from plateau_jax.errors import UsageError, printable, spell_argument
from plateau_jax.store.run_folder import RunFolder, safe_name
from plateau_jax.verdict.curves import Record, split_curves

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


Watcher = Callable[[Sequence[Record]], None]
_NOT_PLOTTED = ("arm", "order", "seed", "update", "phase")


def watcher(folder: RunFolder, is_wanted: bool) -> Watcher:
    """Returns a function to call with every record so far, whenever there are more."""
    return _Board(folder).show if is_wanted else lambda _: None


class _Board:
    """Writes a folder of events for each branch, under the run's `tensorboard/`."""

    def __init__(self, folder: RunFolder) -> None:
        if not importlib.util.find_spec("tensorboard"):
            option = spell_argument("tensorboard", True)
            raise UsageError(f"{option} needs TensorBoard. Run: pip install tensorboard")
        self._path = folder.path / "tensorboard"
        self._began = time.time_ns()  # a running TensorBoard moves on to a file with a later name
        self._written: dict[tuple[str, int], int] = {}

    def show(self, records: Sequence[Record]) -> None:
        """Adds those of `records`, which are all so far, that this object has not written."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if not self._written:  # an earlier attempt may have been killed past its last save
            shutil.rmtree(self._path, ignore_errors=True)
        curves = split_curves(records)
        names = {arm: safe_name(arm) for arm, _ in curves}
        if len(set(names.values())) < len(names):
            names = {arm: f"arm{index}.{name}" for index, (arm, name) in enumerate(names.items())}
        for (arm, number), curve in curves.items():
            path = self._path / f"{names[arm]}_{number}" / f"events.out.tfevents.{self._began}"
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                for record in curve.records[self._written.get((arm, number), 0) :]:
                    event = Event(wall_time=time.time(), step=record["update"])
                    for name, value in record.items():
                        if name not in _NOT_PLOTTED and isinstance(value, int | float):
                            event.summary.value.add(tag=name, simple_value=value)
                    RecordWriter(file).write(event.SerializeToString())
            self._written[arm, number] = len(curve)
