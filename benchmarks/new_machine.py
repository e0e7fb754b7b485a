"""Tests and times a new GPU, in pieces of under nine minutes. Repeat it until it is done.

python -m benchmarks.new_machine --out=results/h100

Each step leaves one JSON file in --out, ready to commit, and is skipped once it has. The exit
status is 75 while steps are left, and then 1 if any failed.
"""

import contextlib
import functools
import importlib.util
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from absl import flags

from launch import _command
from plateau_jax.errors import Stopped, unknown

OUT = flags.DEFINE_string("out", "checked", "The folder for the figures.")
STEP = flags.DEFINE_multi_string("step", [], "Only this step, by its file's name. Repeatable.")
PRESET = flags.DEFINE_string("preset", "paper", "The size to replay, to time and to test.")

_CHECKOUT = pathlib.Path(__file__).parents[1]
_SECONDS = 530
_SECONDS_TO_SAVE = 30
_STOPPED_EARLY = 75
# The tests whose result can depend on the device.
_TESTS = [
    "tests/models/test_model.py",
    "tests/optimizers/test_optimizers.py",
    "tests/test_keys.py",
    "tests/engine/test_engine.py",
]


class _Piece(NamedTuple):
    work: pathlib.Path  # for logs and run folders, which are not committed
    deadline: float

    @property
    def seconds_left(self) -> float:
        return max(0, self.deadline - time.monotonic())


class _Step(NamedTuple):
    run: Callable[[_Piece], dict[str, Any]]
    least_seconds: int  # with fewer left, it waits for the next piece


class _Failed(Exception):
    """A step's command failed, or ran out of time."""


def main() -> None:
    out = pathlib.Path(OUT.value).absolute()
    steps = _steps()
    for name in {*STEP.value} - {*steps}:
        raise unknown("step", name, steps)
    piece = _Piece(_CHECKOUT / "runs" / f"new_machine-{out.name}", time.monotonic() + _SECONDS)
    out.mkdir(parents=True, exist_ok=True)
    piece.work.mkdir(parents=True, exist_ok=True)
    files = {name: out / f"{name}.json" for name in STEP.value or steps}
    for name, file in files.items():
        if not file.exists():
            if piece.seconds_left < steps[name].least_seconds:
                raise Stopped(f"Next is {name}. The same command goes on from there.")
            try:
                figures = {"passed": True} | steps[name].run(piece)
            except _Failed as failure:
                figures = {"passed": False, "problem": str(failure)}
            file.write_text(json.dumps(figures, indent=2) + "\n")
        problem = json.loads(file.read_text()).get("problem")
        outcome = f"FAILED: {problem}. To repeat it, delete {file}" if problem else "passed"
        print(f"{name}: {outcome}.", flush=True)
    sys.exit(not all(json.loads(file.read_text())["passed"] for file in files.values()))


def _steps() -> dict[str, _Step]:
    """Lists the steps in order. The races come last, since PyTorch is slow to compile."""
    steps = {"tests": _Step(_tests, 200), "replay": _Step(_replay, 240)}
    for precision in ("float32", "bfloat16"):
        alone = functools.partial(_time, ["mqar", "graded"], precision, "--nopeers")
        steps[f"speed_{precision}"] = _Step(alone, 300)
    for arm in ("repeats", "reuse_words"):
        steps[arm] = _Step(functools.partial(_branch_test, arm), 180)
    for precision in ("bfloat16", "float32") if importlib.util.find_spec("torch") else ():
        for task, seconds in (("mqar", 260), ("graded", 500)):
            race = functools.partial(_time, [task], precision, "--peers")
            steps[f"race_{task}_{precision}"] = _Step(race, seconds)
    return steps


def _tests(piece: _Piece) -> dict[str, Any]:
    return {"summary": _run(["pytest", "-q", *_TESTS], piece).splitlines()[-1]}


def _replay(piece: _Piece) -> dict[str, Any]:
    """Checks that two runs, compiled apart and one of them resumed, give the same metrics."""
    train = f"launch.train --preset={PRESET.value} --seeds=1,2,3 --arm=muon --cap=100".split()
    train += ["--set=evaluation.every=50", "--set=precision=bfloat16"]
    with tempfile.TemporaryDirectory() as scratch:
        for name, more in [("a", []), ("b", ["--cap=50"]), ("b", [])]:
            command = [*train, *more, f"--out={scratch}/{name}"]
            _run(command, piece, PLATEAU_JAX_CACHE=f"{scratch}/cache_{name}")
        a, b = (pathlib.Path(scratch, name, "metrics.jsonl").read_bytes() for name in "ab")
        if a != b:
            raise _Failed("two runs of one command have different metrics")
        return _platform(pathlib.Path(scratch, "a"))


def _time(tasks: list[str], precision: str, peers: str, piece: _Piece) -> dict[str, Any]:
    file = piece.work / "speed.json"
    cases = [f"--case={task}:{PRESET.value}" for task in tasks]
    options = ["--quick", peers, f"--precision={precision}", f"--json={file}"]
    print(_run(["benchmarks.speed", *options, *cases], piece))
    return dict(json.loads(file.read_text()))


def _branch_test(arm: str, piece: _Piece) -> dict[str, Any]:
    """Runs a whole test with its baseline. It saves when a piece ends, and goes on in the next."""
    words = ["launch.branch_test", f"--arm={arm}", f"--preset={PRESET.value}"]
    words.append("--set=precision=bfloat16")
    folder = piece.work / arm
    limit = int(piece.seconds_left - _SECONDS_TO_SAVE)
    print(_run([*words, f"--out={folder}", f"--time_limit={limit}"], piece))
    result = json.loads((folder / "result.json").read_text())
    del result["branch_point"]["run"]  # a path of this machine
    curves = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    command = {"command": " ".join(["python -m", *words])}
    return command | _platform(folder) | {"result": result, "curves": curves}


def _platform(run: pathlib.Path) -> dict[str, Any]:
    config = json.loads((run / "config.json").read_text())
    return {name: config[name] for name in ("device", "plateau_jax", "git_commit", "versions")}


def _run(words: list[str], piece: _Piece, **variables: str) -> str:
    """Runs a module, and returns its standard output. Its progress goes to our standard error."""
    job = subprocess.Popen(
        [sys.executable, "-m", *words],
        cwd=_CHECKOUT,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = job.communicate(timeout=piece.seconds_left)
    except subprocess.TimeoutExpired:
        raise _Failed(f"{words[0]} ran out of time") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)  # its workers too
    if job.returncode == _STOPPED_EARLY:
        raise Stopped("This piece is over. The same command goes on from there.")
    if job.returncode:
        print(output)
        raise _Failed(f"{words[0]} ended with status {job.returncode}")
    return output


if __name__ == "__main__":
    _command.run(main)
