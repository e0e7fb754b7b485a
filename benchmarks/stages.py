"""Runs a module or a line of Python, and writes how long each stage of it took.

python -P benchmarks/stages.py stages.json launch.branch_test --arm=muon
python -P benchmarks/stages.py stages.json "pj.judge('curves.csv')"

It imports nothing of the package by itself, so it can time an earlier release too.
"""

import builtins
import json
import os
import pathlib
import resource
import runpy
import sys
import time
from collections.abc import Callable
from typing import Any

STAGES = ("import", "trace", "compile", "train", "report")
_STARTED = time.time()
_spans: list[tuple[float, float, str]] = []
_figures: dict[str, float] = {}


def _timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.time()
        try:
            return function(*args, **kwargs)
        finally:
            _spans.append((started, time.time(), stage))

    return timed


def _watch_jax(monitoring: Any) -> None:
    def record(event: str, start: float, end: float, **_: Any) -> None:
        if "/compile/" in event:
            _spans.append((start, end, "compile" if "backend" in event else "trace"))

    monitoring.register_event_time_span_listener(record)


def _watch_training(runner: Any) -> None:
    call = _timed("train", runner._call)

    def watched(job: Any, placed: Any, legs: Any, updates: int, log: Any) -> Any:
        if updates and "first_update" not in _figures:
            _figures["first_update"] = time.time() - _STARTED
            if os.environ.get("STOP_AT_FIRST_UPDATE"):
                sys.exit()
        return call(job, placed, legs, updates, log)

    runner._call = watched


def _watch_report(store: Any) -> None:
    if hasattr(store.RunFolder, "finish"):  # an earlier release has none
        store.RunFolder.finish = _timed("report", store.RunFolder.finish)


def _watch_imports() -> None:
    """Times each import, and adds the other timers to their modules once those are loaded."""
    plain = builtins.__import__
    waiting = {
        "jax.monitoring": _watch_jax,
        "plateau_jax.engine.runner": _watch_training,
        "plateau_jax.store.run_folder": _watch_report,
    }

    def outermost(*args: Any, **kwargs: Any) -> Any:
        builtins.__import__ = plain
        try:
            return _timed("import", plain)(*args, **kwargs)
        finally:
            builtins.__import__ = outermost
            for name in waiting.keys() & sys.modules.keys():
                if not getattr(sys.modules[name].__spec__, "_initializing", False):
                    waiting.pop(name)(sys.modules[name])

    builtins.__import__ = outermost


def _seconds_by_stage() -> dict[str, float]:
    """Counts each moment once, for the first of `STAGES` that was under way."""
    seconds, before = {}, 0.0
    for count, stage in enumerate(STAGES, 1):
        covered = reached = 0.0
        for start, end, _ in sorted(span for span in _spans if span[2] in STAGES[:count]):
            covered += max(0, end - max(start, reached))
            reached = max(reached, end)
        seconds[stage], before = covered - before, covered
    return seconds


def main() -> None:
    path, *sys.argv = sys.argv[1:]
    _watch_imports()
    try:
        if sys.argv[0].startswith("launch."):
            runpy.run_module(sys.argv[0], run_name="__main__")
        else:
            exec(f"import plateau_jax as pj\n{sys.argv[0]}", {})
    finally:
        _figures["whole"] = time.time() - _STARTED
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        _figures["peak_bytes"] = peak * (1 if sys.platform == "darwin" else 1024)
        pathlib.Path(path).write_text(json.dumps(_figures | _seconds_by_stage()))


if __name__ == "__main__":
    main()
