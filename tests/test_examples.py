"""Every file in `examples/` runs."""

import pathlib
import subprocess
import sys

import jax
import pytest
from helpers import assert_same_path, flat, launch, metrics, slow_but, stop_at

import plateau_jax as pj
from benchmarks.any_task import open_example, plain_loop

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
ARMS = {"own_task": "knob:asked=3", "own_lever": "longer_steps:factor=2/4", "own_model": "sharpen"}
FROM_LOSS = ("regression", "grokking")
SCRIPTS = {
    "own_checkpoint": (["125"], "muon:lr=0.003"),
    "pytorch_loop": (["0.1"], "muon"),
    "pytorch_lightning_callback": (["0.1"], "triple_rate"),
    "pytorch_trainer": (["0.02"], "triple_rate"),
}


def test_none_is_left_out_and_an_experiment_takes_under_40_lines():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*ARMS, *SCRIPTS, *FROM_LOSS, "recall"}
    assert all((EXAMPLES / f"{name}.py").read_text().count("\n") < 60 for name in FROM_LOSS)
    assert all((EXAMPLES / f"{name}.py").read_text().count("\n") < 40 for name in ARMS)


@pytest.mark.parametrize("name", slow_but(["own_lever"], ARMS))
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


@pytest.mark.guarantee
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_runs(name, tmp_path, optimised):
    if name.startswith("pytorch"):
        needs = {"pytorch_trainer": "transformers", "pytorch_lightning_callback": "lightning"}
        pytest.importorskip(needs.get(name, "torch"))
    words, expected = SCRIPTS[name]
    command = [sys.executable, EXAMPLES / f"{name}.py", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", FROM_LOSS)
def test_a_research_setting_has_a_plateau_and_a_verdict(name, tmp_path, optimised):
    subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], cwd=tmp_path, check=True)
    result = pj.load(tmp_path / "runs" / name).details
    assert result.branch_point.state == "on_plateau"
    assert all(branch.takeoff >= 500 for branch in result.branches if branch.arm == "control")
    assert result.verdicts[0].outcome == "pass"


@pytest.mark.parametrize("name", slow_but(["regression"], FROM_LOSS))
def test_its_controls_are_a_plain_loop_and_resume_to_the_same_bits(name, tmp_path, monkeypatch):
    example = open_example(name)
    experiment = example["experiment"]().override({"evaluation.every": 10, "test.keep_every": 20})
    params, state = jax.jit(experiment.init)(jax.random.key(0))
    start = pj.Start(params, state, update=7)

    def branch_test(out):
        limits = {"orders": 2, "cap": 40, "retention": 0, "out": tmp_path / out}
        return pj.branch_test(start, "grokfast", experiment=experiment, **limits)

    whole = branch_test("whole")
    loop = plain_loop(example, experiment, 40)
    for order in (1, 2):
        theirs, _ = loop(params, state, order, 7)
        assert_same_path(flat(whole.params("control", order)), flat(theirs), flat(params))

    with monkeypatch.context() as patch, pytest.raises(pj.Stopped):
        stop_at(patch, 25)
        branch_test("broken")
    assert "Not finished" in repr(pj.load(tmp_path / "broken"))
    resumed = branch_test("broken")
    assert metrics(resumed) == metrics(whole)
    for update in (20, None):
        ours, theirs = (flat(test.params("grokfast", 2, update)) for test in (resumed, whole))
        assert (ours == theirs).all()


@pytest.mark.guarantee
@pytest.mark.parametrize(("arm", "outcome"), [("reuse_words", "fail"), ("muon", "pass")])
def test_the_readmes_commands_give_its_verdicts(arm, outcome, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    command = f"-m launch.branch_test --arm={arm}"
    assert command in (EXAMPLES.parent / "README.md").read_text()
    subprocess.run([sys.executable, *command.split(), f"--out={tmp_path}"], check=True)
    assert pj.load(tmp_path).verdicts[0].outcome == outcome
