"""Times whole commands: to a verdict, to the first update, and as the job grows.

python -m benchmarks.jobs --json=jobs.json

It uses a cache of its own, so the first command trains its baseline and compiles.
"""

import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.workers import resident_bytes
from launch import _command
from plateau_jax.errors import UsageError
from plateau_jax.report.progress import say
from plateau_jax.report.text import Table

JSON = _command.text("json", None, "A file to write the figures to.")

# At a rate of zero nothing takes off, so every branch runs to the cap.
_FIXED = "--arm=placebo --retention=0 --set=optimizer.learning_rate=0"
_FROM = "--checkpoint=baseline:seed=1,update=250"
_JOBS = {
    "graded, cold": "--arm=reuse_words",
    "graded, warm": "--arm=reuse_words --first_order=4",
    "mqar, cold": "--arm=repeats",
    "mqar, warm": "--arm=repeats --first_order=4",
    "6 branches, 1,000 updates": f"{_FROM} {_FIXED} --cap=1000",
    "60 branches, 1,000 updates": f"{_FROM} {_FIXED} --cap=1000 --orders=30",
    "6 branches, 10,000 updates": f"{_FROM} {_FIXED} --cap=10000",
}
_HEADER = ["", "whole", "first update", "compiling", "training", "updates/s", "memory"]


def main() -> None:
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        _launch("train", "--seeds=1 --cap=250 --out=baseline", scratch)
        for number, (name, words) in enumerate(_JOBS.items()):
            say(f"Timing {name}.")
            figures[name] = _launch("branch_test", f"{words} --out={number}", scratch)
            result = pathlib.Path(scratch, str(number), "result.json").read_text()
            figures[name] |= json.loads(result)["timing"]
    if JSON.value:
        pathlib.Path(JSON.value).write_text(json.dumps(figures, indent=2) + "\n")
    times = ("seconds", "first_update_seconds", "compile_seconds", "train_seconds")
    rows = [
        [
            name,
            *(f"{job[time]:.1f} s" for time in times),
            f"{job['branch_updates'] / job['train_seconds']:,.0f}",
            f"{job['peak_bytes'] / 1e9:.2f} GB",
        ]
        for name, job in figures.items()
    ]
    print(Table("", _HEADER, rows).to_text())


def _launch(command: str, words: str, folder: str) -> dict[str, Any]:
    """Runs a command and times it. Its first update counts as done when it prints its estimate."""
    line = [sys.executable, "-m", f"launch.{command}", *words.split()]
    cache = os.environ | {"PLATEAU_JAX_CACHE": f"{folder}/{command}_cache"}
    started = time.perf_counter()
    said = {}  # each line of progress, and when it came
    with subprocess.Popen(
        line, cwd=folder, env=cache, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as job:
        for text in job.stderr or ():
            said[text.strip()] = time.perf_counter() - started
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise UsageError(f"launch.{command} {words} failed: {' '.join(list(said)[-3:])}")
    return {
        "seconds": time.perf_counter() - started,
        "first_update_seconds": next((t for s, t in said.items() if "Test: at most" in s), None),
        "peak_bytes": resident_bytes(usage),
    }


if __name__ == "__main__":
    _command.run(main)
