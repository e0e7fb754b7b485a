"""Kills a real branch test at random moments, and checks that each resumed run matches a whole one.

python -m scripts.kill_and_resume
python -m scripts.kill_and_resume --kills=4 -- --arm=reuse_words --cap=500

Flags after `--` are the test's. Every other kill waits for a save to begin.
"""

import argparse
import os
import pathlib
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import plateau_jax as pj

_SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
_STATUSES = {signal.SIGKILL: -signal.SIGKILL, signal.SIGTERM: 75, signal.SIGINT: 130}
_KILLS_A_RUN = 4


class Test:
    """One command, with its own run folder."""

    def __init__(self, flags: Sequence[str], out: pathlib.Path, save_every: str) -> None:
        self.out = out
        self._log = out.with_suffix(".log")
        self._command = [sys.executable, "-m", "launch.branch_test", *flags, f"--out={out}"]
        self._environment = os.environ | {"PLATEAU_JAX_SAVE_EVERY": save_every}

    def start(self) -> subprocess.Popen[bytes]:
        with self._log.open("w") as log:
            return subprocess.Popen(
                self._command,
                stdout=log,
                stderr=log,
                env=self._environment,
                # A shell's background job inherits a Ctrl-C that is ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def finish(self) -> float:
        """Runs it to its end, and returns the seconds from its first update."""
        process = self.start()
        started = self.wait_for_training(process)
        if process.wait():
            sys.exit(f"The test failed:\n{self._log.read_text()}")
        return time.monotonic() - started

    def wait_for_training(self, process: subprocess.Popen[bytes]) -> float:
        while process.poll() is None and "Test: at most" not in self._log.read_text():
            time.sleep(0.01)
        return time.monotonic()

    def kill(self, number: signal.Signals, delay: float, in_a_save: bool) -> str | None:
        """Starts the test and signals it. Returns where the signal fell, or None if too late."""
        process = self.start()
        self.wait_for_training(process)
        time.sleep(delay)
        while in_a_save and process.poll() is None and not self._is_saving():
            time.sleep(0.001)
        process.send_signal(number)
        status = process.wait()
        if status == 0:
            return None
        # A signal may also end the interpreter itself, as it shuts down.
        if status not in (_STATUSES[number], -number):
            sys.exit(f"{number.name} gave status {status}:\n{self._log.read_text()}")
        if (self.out / "result.json").exists():
            return "after the result"
        return "during a save" if self._is_saving() else "between saves"

    def outcome(self) -> dict[str, Any]:
        """Returns everything that must be the same whether or not the test was stopped."""
        result = {
            name: value for name, value in pj.load(self.out).result.items() if name != "timing"
        }
        (final,) = self.out.glob("checkpoints/final/*/manifest/metadata")  # has the weights' hash
        files = {"metrics.jsonl": self.out / "metrics.jsonl", "the weights": final}
        return result | {name: path.read_bytes() for name, path in files.items()}

    def _is_saving(self) -> bool:
        return any(self.out.glob("resume/*.orbax-checkpoint-tmp*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save_every", default="0.5s", help="for the runs that are killed")
    parser.add_argument("flags", nargs="*", default=["--arm=muon"])
    options = parser.parse_args()
    chance = random.Random(options.seed)
    places: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        whole = Test(options.flags, pathlib.Path(scratch, "whole"), "30s")
        seconds = whole.finish()
        expected = whole.outcome()
        while len(places) < options.kills:
            test = Test(
                options.flags,
                pathlib.Path(tempfile.mkdtemp(dir=scratch), "run"),
                options.save_every,
            )
            for _ in range(min(_KILLS_A_RUN, options.kills - len(places))):
                in_a_save = len(places) % 2 == 0
                number = signal.SIGKILL if in_a_save else chance.choice(_SIGNALS)
                delay = chance.uniform(0, 1.6 * seconds / _KILLS_A_RUN)
                place = test.kill(number, delay, in_a_save)
                if not place:
                    break
                places.append(place)
                print(f"{len(places):3}. {number.name} {place}", flush=True)
                if place == "after the result":
                    break
            test.finish()
            wrong = [name for name, value in test.outcome().items() if value != expected[name]]
            if wrong:
                sys.exit(f"The resumed run differs in: {', '.join(wrong)}.")
            print("     The resumed run matches.", flush=True)
    in_saves = places.count("during a save")
    if not in_saves:
        sys.exit("No kill fell during a save. Use a longer test.")
    print(f"{len(places)} kills, {in_saves} of them during a save. Every resumed run matched.")


if __name__ == "__main__":
    main()
