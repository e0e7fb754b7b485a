"""Runs each contender in processes of its own, so that it shares no threads and no memory."""

import concurrent.futures
import importlib
import multiprocessing
import resource
import sys
import time
from collections.abc import Sequence
from typing import Any

from benchmarks.work import Contender

_contender: Contender  # set in each worker process


def call_apart(name: str, *args: Any) -> Any:
    """Calls `module.function` of this package in a new process."""
    with _process() as process:
        return process.submit(_call, name, args).result()


class Team:
    """Processes that share the branches, each made by `module.Class` from its own arguments."""

    def __init__(self, name: str, shares: Sequence[Sequence[Any]], branches: int) -> None:
        self.branches = branches
        self._processes = [_process() for _ in shares]
        self._each(_load, name)  # importing is no part of compiling
        started = time.perf_counter()
        pairs = zip(self._processes, shares, strict=True)
        futures = [process.submit(_make, name, args) for process, args in pairs]
        self.block = max(future.result() for future in futures)
        self.time("train", self.block)
        self.time("evaluate")
        self.compile_seconds = time.perf_counter() - started

    def time(self, method: str, *args: Any) -> float:
        """Calls a method in every process, and returns the seconds until all have finished."""
        started = time.perf_counter()
        self._each(_use, method, args)
        return time.perf_counter() - started

    def close(self) -> int:
        """Ends the processes, and returns the most bytes that they held."""
        peak = sum(self._each(_peak_bytes))
        for process in self._processes:
            process.shutdown()
        return peak

    def _each(self, function: Any, *args: Any) -> list[Any]:
        futures = [process.submit(function, *args) for process in self._processes]
        return [future.result() for future in futures]


def _process() -> concurrent.futures.ProcessPoolExecutor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _import(name: str) -> Any:
    module, _, attribute = name.partition(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), attribute)


def _load(name: str) -> None:
    _import(name)  # returning it would import it in the parent too


def _call(name: str, args: Sequence[Any]) -> Any:
    return _import(name)(*args)


def _make(name: str, args: Sequence[Any]) -> int:
    global _contender
    _contender = _call(name, args)
    return getattr(_contender, "block", 1)


def _use(method: str, args: Sequence[Any]) -> None:
    getattr(_contender, method)(*args)


def _peak_bytes() -> int:
    return _contender.device_bytes() or _resident_bytes(resource.getrusage(resource.RUSAGE_SELF))


def _resident_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
