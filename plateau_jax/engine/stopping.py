"""Decides when a job saves and stops early: at a time limit, on SIGTERM, or on Ctrl-C."""

import contextlib
import math
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from plateau_jax.errors import Stopped, UsageError

_SAVE_EVERY = "PLATEAU_JAX_SAVE_EVERY"
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_duration(limit: float | str, name: str = "time_limit") -> float:
    """Returns seconds, from a number of them or from text such as `9m` or `1h30m`."""
    if isinstance(limit, int | float) and not isinstance(limit, bool) and limit >= 0:
        return float(limit)
    part = r"(\d+(?:\.\d+)?)\s*([smhd]|$)\s*"
    text = str(limit).strip().lower()
    if not re.fullmatch(f"(?:{part})+", text):
        raise UsageError(f"{name} must look like 90s, 9m or 1h30m, not {limit!r}.")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, text))


class Stopper:
    """Tells the runner when to save and stop.

    Args:
        time_limit: Seconds, text such as `9m`, or None for no limit.
        started: The `time.monotonic()` that the limit counts from. Default: now.

    Attributes:
        between_saves: The seconds from one save to the next.
    """

    def __init__(self, time_limit: float | str | None, started: float | None = None) -> None:
        seconds = math.inf if time_limit is None else parse_duration(time_limit)
        self._deadline = (started or time.monotonic()) + seconds
        self._signal: int | None = None
        self.between_saves = parse_duration(os.environ.get(_SAVE_EVERY, "30s"), _SAVE_EVERY)

    def should_stop(self, seconds_needed: float) -> bool:
        """Returns whether a signal has come, or fewer than so many seconds are left."""
        return self._signal is not None or time.monotonic() + seconds_needed > self._deadline

    def stop(self, where: str) -> NoReturn:
        """Raises `KeyboardInterrupt` after Ctrl-C, and else `Stopped`."""
        message = f"Saved and stopped {where}. The same command resumes from there."
        raise KeyboardInterrupt(message) if self._signal == signal.SIGINT else Stopped(message)

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Defers a signal to the next moment at which the state can be saved."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C will not wait
        self._signal = number
