"""Times every feature as users call it, on a small and a large input, stage by stage.

python -m benchmarks.jobs --json=jobs.json
python -m benchmarks.jobs --against=../earlier_checkout    # the wait, as a ratio to that release

It uses a cache of its own, so each job compiles whatever the jobs before it have not.
"""

import json
import os
import pathlib
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import numpy as np
import pandas as pd

from benchmarks.stages import STAGES
from launch import _command
from plateau_jax.errors import UsageError
from plateau_jax.report.progress import say
from plateau_jax.report.text import Table

JSON = _command.text("json", None, "A file to write the figures to.")
AGAINST = _command.text("against", None, "A checkout of an earlier release, to compare with.")

_CHECKOUT = pathlib.Path(__file__).parents[1].resolve()
_TEST = "launch.branch_test --checkpoint=base:seed=5,update=750"
# At a rate of zero nothing takes off, so every branch runs to the cap.
_FIXED = f"{_TEST} --retention=0 --set=optimizer.learning_rate=0 --cap=250"
_DOSES = "/".join(str(factor) for factor in range(2, 22))
_LOOP = """
def run(branch):
    for update in branch:
        if branch.wants_evaluation:
            loss = 2 + update * (branch.data_seed % 97 + 100 * branch.is_on("fix")) * 1e-9
            branch.report(accuracy=0.1, loss=loss, dose={{"on": branch.is_on("fix")}})
pj.branch_loop(run, ["fix"], every=10, cap={cap}, retention=30)
"""
_JOBS = {
    "train, 8 seeds": "launch.train --seeds=5,6,7,8,9,10,11,12 --cap=750 --out=base",
    "a data lever": f"{_TEST} --arm=short_rows",
    "an attention lever": f"{_TEST} --arm=sharpen",
    "Muon": f"{_TEST} --arm=muon",
    "Muon, from Python": [
        "pj.setup(); pj.branch_test('base:seed=5,update=750', arms=['muon'], first_order=4)"
    ],
    "across seeds": "launch.branch_test --checkpoint=base --across=seeds --arm=muon",
    "a search of 6 arms": f"launch.search {_TEST.split()[1]} --arm=rate:factor=0.5/1.5/2/3/4/6",
    "from_loss": f"launch.branch_test --experiment={_CHECKOUT}/examples/regression.py --arm=rate",
    "the reads, 1 seed": "launch.diagnose base:seed=5",
    "the reads, 8 seeds": "launch.diagnose base",
    "2 arms, 3 orders, 2 evaluations": f"{_FIXED} --arm=rate:factor=2/3 --orders=3",
    "20 arms": f"{_FIXED} --arm=rate:factor={_DOSES} --orders=3",
    "30 orders": f"{_FIXED} --arm=rate:factor=2/3 --orders=30",
    "20 evaluations": f"{_FIXED} --arm=rate:factor=2/3 --orders=3 --cap=2500",
    "judge, 60,000 rows": "launch.judge 10000.csv",
    "judge, 600,000 rows": ["pj.judge('100000.csv')"],
    "diagnose, 60,000 rows": "launch.diagnose 10000.csv",
    "diagnose, 600,000 rows": ["pj.diagnose('100000.csv')"],
    "branch_loop, 600 evaluations": [_LOOP.format(cap=1000)],
    "branch_loop, 6,000 evaluations": [_LOOP.format(cap=10000)],
}
# What to time against a release: the command, the figure, and how many turns each side takes.
_WAITS = {
    "reuse_words, empty cache": ("launch.branch_test --arm=reuse_words", "whole", 2),
    "reuse_words, warm cache": ("launch.branch_test --arm=reuse_words", "first_update", 3),
    "graded paper": ("launch.train --task=graded --preset=paper --seeds=1,2", "first_update", 1),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        time_all = _compare if AGAINST.value else _time_jobs
        figures = time_all(pathlib.Path(scratch))
    if JSON.value:
        pathlib.Path(JSON.value).write_text(json.dumps(figures, indent=2) + "\n")
    header = list(next(iter(figures.values())))
    rows = [[name, *(f"{job[key]:.2f}" for key in header)] for name, job in figures.items()]
    print(Table("", ["", *header], rows).to_text())


def _time_jobs(folder: pathlib.Path) -> dict[str, dict[str, float]]:
    for steps in (10_000, 100_000):
        _made_up_log(steps).to_csv(folder / f"{steps}.csv", index=False)
    figures = {}
    for name, job in _JOBS.items():
        say(f"Timing {name}.")
        timed = _run(shlex.split(job) if isinstance(job, str) else job, folder, _CHECKOUT)
        figures[name] = {key: timed[key] for key in ("whole", *STAGES)}
        figures[name]["GB"] = timed["peak_bytes"] / 1e9
    return figures


def _compare(folder: pathlib.Path) -> dict[str, dict[str, float]]:
    """The two checkouts take turns, since a shared machine drifts."""
    sides = {"ours": _CHECKOUT, "theirs": pathlib.Path(AGAINST.value or "").resolve()}
    figures = {}
    for number, (name, (command, figure, turns)) in enumerate(_WAITS.items()):
        say(f"Timing {name}.")
        seconds: dict[str, list[float]] = {side: [] for side in sides}
        for turn in range(turns):
            for side, checkout in sides.items():
                cache = folder / (f"{side}_0_0" if "warm" in name else f"{side}_{number}_{turn}")
                words = [*command.split(), f"--out=run_{number}_{turn}"]
                timed = _run(words, cache, checkout, stops_early=figure == "first_update")
                seconds[side].append(timed[figure])
        medians = {side: statistics.median(each) for side, each in seconds.items()}
        figures[name] = medians | {"ratio": medians["ours"] / medians["theirs"]}
    return figures


def _run(
    words: Sequence[str], folder: pathlib.Path, checkout: pathlib.Path, *, stops_early: bool = False
) -> dict[str, float]:
    folder.mkdir(exist_ok=True)
    environment = os.environ | {
        "PLATEAU_JAX_CACHE": str(folder / "cache"),
        "PYTHONPATH": str(checkout),
        "STOP_AT_FIRST_UPDATE": "1" * stops_early,
    }
    line = [sys.executable, "-P", str(_CHECKOUT / "benchmarks/stages.py"), "stages.json", *words]
    job = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
    if job.returncode:
        raise UsageError(f"{shlex.join(words)} failed: {job.stderr[-500:]}")
    return dict(json.loads((folder / "stages.json").read_text()))


def _made_up_log(steps: int) -> pd.DataFrame:
    """Returns six noisy curves that rise from 0.1 to 0.95, the treated ones sooner."""
    random = np.random.default_rng(0)
    step = np.arange(steps)
    curves = []
    for arm, share in (("control", 0.6), ("fix", 0.3)):
        for order in (1, 2, 3):
            rise = np.tanh(50 * (step / steps - share - 0.02 * order))
            accuracy = (0.525 + 0.425 * rise + random.normal(0, 0.005, steps)).round(4)
            curves.append(
                pd.DataFrame({"arm": arm, "order": order, "step": step, "accuracy": accuracy})
            )
    return pd.concat(curves)


if __name__ == "__main__":
    _command.run(main)
