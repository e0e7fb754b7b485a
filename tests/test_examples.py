"""Every file in `examples/` runs."""

import pathlib
import subprocess
import sys

import pytest
from helpers import launch

import plateau_jax as pj

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
ARMS = {"own_task": "knob:asked=3", "own_lever": "longer_steps:factor=2/4", "own_model": "sharpen"}
SCRIPTS = {
    "own_rows": ([], "memoris"),
    "own_checkpoint": (["125"], "Verdict on muon"),
    "pytorch_loop": (["0.1"], "Verdict on triple_rate"),
}


def test_none_is_left_out_and_an_experiment_takes_under_40_lines():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*ARMS, *SCRIPTS}
    assert all((EXAMPLES / f"{name}.py").read_text().count("\n") < 40 for name in ARMS)


@pytest.mark.parametrize("name", ARMS)
def test_an_experiment_goes_through_every_command(name, tmp_path, monkeypatch):
    def run(command, words):
        with monkeypatch.context() as patch:
            launch(patch, command, [f"--experiment={EXAMPLES / name}.py", *words.split()])

    monkeypatch.chdir(tmp_path)
    run("train", "--seeds=1 --cap=10 --set=evaluation.rows=64 --out=run")
    start = f"--checkpoint=run:seed=1,update=10 --arm={ARMS[name]}"
    run("branch_test", f"{start} --orders=1 --cap=10 --retention=0 --out=test")
    run("diagnose", "run --set=reads.questions=16 --out=diagnosis")
    assert {check["delivered"] for check in pj.load("test").result["checks"]} - {None} == {True}
    assert pj.load("diagnosis").to_frame().forced_lead.notna().tolist() == [True]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_runs(name, tmp_path, optimised):
    if name.startswith("pytorch"):
        pytest.importorskip("torch")
    words, expected = SCRIPTS[name]
    command = [sys.executable, EXAMPLES / f"{name}.py", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout
