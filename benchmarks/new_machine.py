"""Tests and times a new GPU, in commands of under nine minutes. Repeat it until it is done.

python -m benchmarks.new_machine --out=results/h100

It runs from a checkout, with nothing installed and no network. All that it finds is in three files
in --out: `steps.json`, `log.txt` and `reproduction.zip`. If the machine is wiped between commands,
put those back. The exit status is 75 while steps are left, and then 1 if any failed.
"""

import contextlib
import functools
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from launch import _command
from plateau_jax.engine.stopping import parse_duration
from plateau_jax.errors import Stopped, unknown
from plateau_jax.report.progress import say

OUT = _command.text("out", "checked", "The folder for the results.")
STEP = _command.repeated("step", "Only this step. Repeatable.")
PRESET = _command.text("preset", "paper", "The size to replay, to time and to test.")
TIME_LIMIT = _command.text("time_limit", "530s", "The longest that this command may take.")

_CHECKOUT = pathlib.Path(__file__).parents[1]
_SECONDS_TO_SAVE = 30
_STOPPED_EARLY = 75
_REPRODUCTION = "reproduction"
# The tests whose result can depend on the device.
_TESTS = [
    "tests/models/test_model.py",
    "tests/optimizers/test_optimizers.py",
    "tests/test_keys.py",
    "tests/engine/test_engine.py",
]

Figures = dict[str, Any]


class _Failed(Exception):
    """A step's command failed, or ran out of time."""


class _Session(NamedTuple):
    """One call of this command."""

    out: pathlib.Path
    work: pathlib.Path  # for run folders, which resume if the machine keeps them
    deadline: float

    @property
    def seconds_left(self) -> float:
        return max(0, self.deadline - time.monotonic())

    @property
    def time_limit(self) -> str:
        """The flag that makes a job save and stop before the deadline."""
        return f"--time_limit={max(1, int(self.seconds_left) - _SECONDS_TO_SAVE)}"

    def run(self, words: list[str], **variables: str) -> str:
        """Runs a module with its output in `log.txt`, and returns the last line of that."""
        log = self.out / "log.txt"
        with log.open("a") as file:
            print(f"\n$ python -m {' '.join(words)}", file=file, flush=True)
            job = psutil.Popen(
                [sys.executable, "-u", "-m", *words],
                cwd=_CHECKOUT,
                env=os.environ | variables,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        try:
            status = job.wait(timeout=self.seconds_left)
        except psutil.TimeoutExpired:
            status = None
        finally:
            _kill_with_children(job)
        last_lines = log.read_text(errors="replace").strip().splitlines()[-4:]
        if status == _STOPPED_EARLY:
            raise Stopped(last_lines[-1])
        if status != 0:
            cause = "ran out of time" if status is None else f"ended with status {status}"
            raise _Failed("\n".join([f"{words[0]} {cause}. Its output ends:", *last_lines]))
        return last_lines[-1]


class _Step(NamedTuple):
    run: Callable[[_Session], Figures]
    seconds: int  # a guess at its time on an H100; with fewer left, it waits for the next command


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(_STOPPED_EARLY))  # so that children end too
    out = pathlib.Path(OUT.value).absolute()
    deadline = time.monotonic() + parse_duration(TIME_LIMIT.value)
    session = _Session(out, _CHECKOUT / "runs" / f"new_machine-{out.name}", deadline)
    steps = _steps()
    for name in {*STEP.value} - {*steps}:
        raise unknown("step", name, steps)
    out.mkdir(parents=True, exist_ok=True)
    session.work.mkdir(parents=True, exist_ok=True)
    file = out / "steps.json"
    found: dict[str, Figures] = json.loads(file.read_text()) if file.exists() else {}

    def record(name: str, figures: Figures) -> None:
        found[name] = figures
        partial = session.out / ".steps.json"
        partial.write_text(json.dumps(found, indent=1) + "\n")
        partial.replace(file)

    # A step that failed runs again after those not yet tried, so that it cannot use up their time.
    left = [name for name in STEP.value or steps if not found.get(name, {}).get("passed")]
    left.sort(key=lambda name: (name == _REPRODUCTION, "problem" in found.get(name, {})))
    for name in left:
        if name != left[0] and session.seconds_left < steps[name].seconds:
            raise Stopped(f"Next is {name}. Repeat the command to run it.")
        say(f"{name}: running. Its output is in {out / 'log.txt'}.")
        started = time.monotonic()
        try:
            figures = {"passed": True} | steps[name].run(session)
        except _Failed as failure:
            figures = {"passed": False, "problem": str(failure)}
        record(name, {"seconds": round(time.monotonic() - started)} | figures)
        print(f"{name}: {'passed.' if figures['passed'] else figures['problem']}", flush=True)
    failed = [name for name in left if not found[name]["passed"]]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. Repeat the command to run those again.")


def _steps() -> dict[str, _Step]:
    """Lists the steps in order. The peer comes late, since PyTorch is slow to compile."""
    steps = {"tests": _Step(_tests, 120), "replay": _Step(_replay, 90)}
    for precision in ("bfloat16", "float32"):
        mqar = functools.partial(_time, "mqar", precision, ["--nopeers", "--variants"])
        graded = functools.partial(_time, "graded", precision, ["--nopeers"])
        steps[f"speed_mqar_{precision}"] = _Step(mqar, 150)
        steps[f"speed_graded_{precision}"] = _Step(graded, 80)
    steps["repeats"] = _Step(functools.partial(_branch_test, "repeats"), 150)
    steps["reuse_words"] = _Step(functools.partial(_branch_test, "reuse_words"), 400)
    steps["peer"] = _Step(functools.partial(_time, "mqar", "bfloat16", ["--peers"]), 240)
    steps[_REPRODUCTION] = _Step(_reproduce, 120)
    return steps


def _tests(session: _Session) -> Figures:
    return {"summary": session.run(["pytest", "-q", *_TESTS])}


def _replay(session: _Session) -> Figures:
    """Checks that two runs, compiled apart and one of them resumed, give the same metrics."""
    train = f"launch.train --preset={PRESET.value} --seeds=1,2,3 --arm=muon --cap=100".split()
    train += ["--set=evaluation.every=50", "--set=precision=bfloat16"]
    with tempfile.TemporaryDirectory() as scratch:
        for name, more in [("a", []), ("b", ["--cap=50"]), ("b", [])]:
            command = [*train, *more, f"--out={scratch}/{name}"]
            session.run(command, PLATEAU_JAX_CACHE=f"{scratch}/cache_{name}")
        a, b = (pathlib.Path(scratch, name, "metrics.jsonl").read_bytes() for name in "ab")
        if a != b:
            raise _Failed("Two runs of one command have different metrics.")
        return _platform(pathlib.Path(scratch, "a"))


def _time(task: str, precision: str, options: list[str], session: _Session) -> Figures:
    file = session.work / "speed.json"
    case = [f"--case={task}:{PRESET.value}", f"--precision={precision}", f"--json={file}"]
    session.run(["benchmarks.speed", "--quick", *case, *options])
    return dict(json.loads(file.read_text()))


def _branch_test(arm: str, session: _Session) -> Figures:
    """Runs a whole test with its baseline."""
    words = ["launch.branch_test", f"--arm={arm}", f"--preset={PRESET.value}"]
    words.append("--set=precision=bfloat16")
    folder = session.work / arm
    try:
        session.run([*words, f"--out={folder}", session.time_limit])
    except Stopped as stop:  # on a wiped machine it would never end, and no later step would run
        raise _Failed(f"It ran out of time. {stop}") from None
    result = json.loads((folder / "result.json").read_text())
    del result["branch_point"]["run"]  # a path of this machine
    curves = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    command = {"command": " ".join(["python -m", *words])}
    return command | _platform(folder) | {"result": result, "curves": curves}


def _reproduce(session: _Session) -> Figures:
    """Runs the post's studies until the time is up, and keeps their evidence in one archive."""
    campaign = session.work / _REPRODUCTION
    archive = session.out / f"{_REPRODUCTION}.zip"
    if archive.exists() and not campaign.exists():
        shutil.unpack_archive(archive, campaign)
    words = ["launch.reproduce", f"--preset={PRESET.value}", f"--out={campaign}"]
    try:
        session.run([*words, session.time_limit])
    finally:
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
            for file in [*campaign.glob("config.json"), *campaign.glob("evidence/*")]:
                zipped.write(file, file.relative_to(campaign))
    return dict(json.loads((campaign / "result.json").read_text()))


def _platform(run: pathlib.Path) -> Figures:
    config = json.loads((run / "config.json").read_text())
    return {name: config[name] for name in ("device", "plateau_jax", "git_commit", "versions")}


def _kill_with_children(job: psutil.Process) -> None:
    processes = [job]
    with contextlib.suppress(psutil.NoSuchProcess):
        processes += job.children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _command.run(main)
