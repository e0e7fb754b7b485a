"""Several processes on one test, and the ranks of `torchrun` on one branch."""

import json
import os
import pathlib
import subprocess
import sys

import pytest
from toy_loop import branch_loop, loop

import plateau_jax as pj

SCRIPT = """
import json, os, pathlib, sys, time
import toy_loop

def run(branch):
    with open(f"{os.getpid()}.calls", "a") as file:
        print(branch.arm, branch.order, file=file)
    while len(list(pathlib.Path().glob("*.calls"))) < 2:  # so that both take part
        time.sleep(0.01)
    if branch.order == 2 and branch.arm == "fast" and not os.path.exists("crashed") and CRASH:
        open("crashed", "w").close()
        os._exit(9)
    branch.seed
    toy_loop.loop()(branch)

CRASH = sys.argv[1] == "crash"
test = toy_loop.branch_loop(run, "shared", **json.loads(sys.argv[2]))
pathlib.Path(f"{os.getpid()}.verdict").write_text(test.verdicts[0].outcome)
"""


def start(folder, *command):
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(__file__).parents[1])}
    return subprocess.Popen([sys.executable, *command], cwd=folder, env=environment)


def texts(folder, suffix):
    return [path.read_text() for path in folder.glob(f"*.{suffix}")]


@pytest.mark.parametrize(
    ("mode", "options"), [("share", {}), ("crash", {}), ("share", {"across": "seeds"})]
)
def test_two_processes_give_the_result_of_one(mode, options, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    jobs = [start(tmp_path, "job.py", mode, json.dumps(options)) for _ in range(2)]
    codes = sorted(job.wait(timeout=120) for job in jobs)
    assert codes == ([0, 9] if mode == "crash" else [0, 0])
    assert texts(tmp_path, "verdict") == ["pass"] * codes.count(0)
    alone = branch_loop(lambda b: (b.seed, loop()(b)), tmp_path / "alone", **options)
    shared = pj.load(tmp_path / "shared")
    assert shared.result == alone.result and shared.to_frame().equals(alone.to_frame())
    calls = "".join(texts(tmp_path, "calls")).splitlines()
    assert len(calls) == len(alone.branches) + 3 + (mode == "crash")  # three are reruns


@pytest.mark.guarantee
def test_under_torchrun_every_rank_runs_every_branch(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "job.py").write_text(SCRIPT)
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    assert start(tmp_path, *launcher, "job.py", "share", "{}").wait(timeout=120) == 0
    first, second = texts(tmp_path, "calls")
    assert first == second and texts(tmp_path, "verdict") == ["pass"] * 2
    assert pj.load(tmp_path / "shared").result == branch_loop(loop(), tmp_path / "alone").result
