"""The Slurm scripts, against stand-ins for sbatch, scontrol and Python."""

import os
import pathlib
import signal
import subprocess

import pytest

SLURM = pathlib.Path(__file__).parents[2] / "slurm"
STAND_INS = {
    "sbatch": 'echo "$*" >>calls; echo "$(wc -l <calls);cluster"',
    "scontrol": 'echo "$*" >>calls',
    "python": 'trap "exit 75" TERM; echo "$*"; while ((SECONDS < 20)); do sleep 0.05; done',
}


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("PYTHON", raising=False)
    monkeypatch.chdir(tmp_path)


def test_the_array_covers_every_arm_and_order_once_and_waits_for_the_baseline(tmp_path):
    asked = {"ARMS": "repeats muon:lr=1e-3/$(x)", "ORDERS": "5", "TEST_FLAGS": "--cap=9"}
    command = [SLURM / "submit.sh", "my runs", "--experiment=mine.py"]
    subprocess.run(command, env=os.environ | asked, check=True)
    baseline, array, report = (tmp_path / "calls").read_text().splitlines()
    assert baseline.endswith("train --experiment=mine.py --out=my runs/baseline")
    assert "afterok:1 --array=0-3 " in array and "afterok:2 " in report
    tasks = [
        dict(line.split("=", 1) for line in path.read_text().splitlines())
        for path in sorted(tmp_path.glob("my runs/slurm/flags.*/*"))
    ]
    assert [(t["--arm"], t["--first_order"], t["--orders"]) for t in tasks] == [
        (arm, *orders) for arm in asked["ARMS"].split() for orders in (("1", "3"), ("4", "2"))
    ]
    assert all(t["--out"] in report and t["--experiment"] == "mine.py" for t in tasks)
    assert len({t["--out"] for t in tasks}) == 4 and tasks[0]["--cap"] == "9"


def test_with_seeds_there_is_a_task_for_each_on_its_own_order(tmp_path):
    asked = {"ARMS": "muon", "SEEDS": "3,8"}
    subprocess.run([SLURM / "submit.sh", "out"], env=os.environ | asked, check=True)
    baseline, _, report = (tmp_path / "calls").read_text().splitlines()
    assert baseline.endswith("train --seeds=3,8 --out=out/baseline") and "afterany:2 " in report
    tasks = [path.read_text().split()[:4] for path in sorted(tmp_path.glob("out/slurm/flags.*/*"))]
    assert tasks == [
        [f"--checkpoint=out/baseline:seed={n}", "--arm=muon", f"--first_order=100{n}", "--orders=1"]
        for n in (3, 8)
    ]


def test_a_job_that_sbatch_refuses_ends_the_submission(tmp_path):
    (tmp_path / "sbatch").write_text("#!/usr/bin/env bash\necho >>calls; exit 1\n")
    done = subprocess.run([SLURM / "submit.sh", "out"], env=os.environ | {"ARMS": "muon"})
    assert done.returncode == 2 and (tmp_path / "calls").read_text() == "\n"


@pytest.mark.parametrize(
    ("number", "calls"), [(signal.SIGUSR1, "requeue 7_2\n"), (signal.SIGTERM, "")]
)
def test_a_job_saves_on_either_signal_and_requeues_itself_only_at_its_limit(
    number, calls, tmp_path
):
    (tmp_path / "calls").touch()
    task = os.environ | {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}
    command = [SLURM / "job.sbatch", "branch_test", "--flagfile=flags/"]
    with subprocess.Popen(command, env=task, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "-m launch.branch_test --flagfile=flags/2\n"
        job.send_signal(number)
        assert job.wait(30) == 75
    assert (tmp_path / "calls").read_text() == calls
