"""The branch test in a user's own loop: its protocol, its folder, and going on after a crash."""

import dataclasses
import os
import pathlib
import random
import signal
import subprocess
import sys

import jax
import pytest
import toy_loop
from helpers import contents, metrics
from test_any_task import lines
from toy_loop import branch_loop, called, loop

import plateau_jax as pj
from plateau_jax.loop.protocol import DOES_NOT_REPEAT

EXAMPLE = """
import os, signal, sys, toy_loop

def run(branch):
    if (branch.arm, branch.order) == ("fast", 2) and os.environ.get("KILL"):
        branch.report(**toy_loop.evaluate(0.0, 0.3, True))
        os.kill(os.getpid(), signal.SIGKILL)
    toy_loop.loop()(branch)

toy_loop.branch_loop(run, "out")
print(toy_loop.called())
assert not {"jax", "torch"} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return branch_loop(loop(), tmp_path_factory.mktemp("whole"))


@pytest.fixture
def crashed(tmp_path):
    """A folder with three finished branches."""
    toy_loop.crashes.append(("fast", 2, 25))
    with pytest.raises(ZeroDivisionError) as caught:
        branch_loop(loop(), tmp_path / "out")
    toy_loop.crashes.clear()
    assert caught.traceback[-1].path.name == "toy_loop.py"
    assert "in fast (order 2). 3 finished branches" in caught.value.__notes__[0]
    return tmp_path / "out"


@pytest.fixture
def no_reruns(monkeypatch):
    """A replay gives the same values whether its fix is on or off."""
    monkeypatch.setattr("plateau_jax.api.branch_loop.rerun", lambda *_: True)


def replaying(test):
    """Returns a loop that reports a finished test's own curves, and checks when its fix is on."""
    curves = {(curve.arm, curve.number): curve for curve in test._curves}

    def run(branch):
        waiting = list(curves[branch.arm, branch.order].records)
        for update in branch:
            if branch.wants_evaluation:
                record = dict(waiting.pop(0))
                assert record.pop("update") == update
                ours = ("arm", "order", "seed", "phase")
                branch.report(**{name: v for name, v in record.items() if name not in ours})
            is_treated = bool(waiting) and waiting[0]["phase"] == "treatment"
            assert branch.is_on(branch.arm) == (is_treated and branch.arm != "control")
        assert not waiting

    return run


def assert_same_test(ours, theirs):
    def without_commands(test):
        return [dataclasses.replace(v, confirm=None, next_test=None) for v in test.verdicts]

    assert metrics(ours).count(b"\n") == metrics(theirs).count(b"\n")
    assert ours.details.threshold == theirs.details.threshold
    assert ours.branches == [dataclasses.replace(b, seed=None) for b in theirs.branches]
    assert without_commands(ours) == without_commands(theirs)


def test_on_the_engines_curves_it_stops_and_concludes_as_the_engine_does(no_reruns, tmp_path):
    experiment = lines()
    start = pj.Start(experiment.init(jax.random.key(0))[0], update=20)
    arms = ["rate:factor=3", "rate:factor=0.5", "rate:factor=100"]
    limits = {
        "cap": 117,
        "retention": 32,
        "orders": 4,
    }  # off the grid, and amid the controls' takeoffs
    theirs = pj.branch_test(start, arms, experiment=experiment, out=tmp_path / "engine", **limits)
    assert {branch.status for branch in theirs.branches} == {"took_off", "censored", "diverged"}
    assert theirs.verdicts[0].outcome == "pass"
    limits |= {"every": 5, "metric": experiment.metric, "out": tmp_path / "loop"}
    limits["copy_level"] = theirs.details.copy_level
    assert_same_test(branch_loop(replaying(theirs), arms=[*theirs.details.arms], **limits), theirs)


@pytest.mark.slow
def test_so_it_does_on_a_preset(no_reruns, tmp_path):
    theirs = pj.branch_test(arms=["muon", "repeats"], stop="finished", out=tmp_path / "engine")
    job = theirs.config["job"]
    limits = {name: job[f"test.{name}"] for name in ("cap", "retention")}
    limits |= {"every": job["evaluation.every"], "copy_level": theirs.details.copy_level}
    ours = pj.branch_loop(replaying(theirs), ["muon", "repeats"], out=tmp_path / "loop", **limits)
    assert ours.verdicts[0].outcome == "pass"
    assert_same_test(ours, theirs)


def test_its_folder_is_that_of_any_test(whole, tmp_path):
    assert (whole.verdicts[0].outcome, whole.verdicts[0].reading) == ("pass", "helps")
    assert pj.load(whole.path).verdicts == whole.verdicts
    assert "times as fast" in (whole.path / "report.html").read_text()
    assert len(whole.plot().axes) == 2
    assert pj.judge(whole, out=tmp_path / "judged").result == whole.result
    diagnoses = pj.diagnose(whole, out=tmp_path / "diagnosis").details.diagnoses
    assert [each.state for each in diagnoses] == ["took_off"] * 6
    assert "PASS" in pj.pool([whole], out=tmp_path / "pool").details.inputs[0].remark


def test_arms_share_their_data_seeds_and_orders_do_not(tmp_path):
    branch_loop(loop(), tmp_path, arms=["fast", "slow"], first_order=4, orders=2)
    seeds = [branch.data_seed for branch in toy_loop.calls]
    assert [branch.order for branch in toy_loop.calls] == [4] * 8 + [5] * 3  # with the reruns
    assert seeds == [seeds[0]] * 8 + [seeds[8]] * 3 and seeds[0] != seeds[8]


def test_a_falling_metric_takes_its_stuck_level_from_the_checkpoint(whole, tmp_path):
    test = branch_loop(loop(), tmp_path, metric=pj.Metric("loss", goal=0.0), copy_level=None)
    assert test.details.threshold == test.to_frame().loss[0] / 2
    assert test.verdicts[0].outcome == "pass"
    assert "accuracy" not in repr(test)


def test_a_skill_that_needs_its_fix_fails_retention(tmp_path):
    def run(branch):
        wobble, was_on = 0.3, False
        data = random.Random(branch.data_seed)
        for _ in branch:
            if branch.wants_evaluation:
                branch.report(**toy_loop.evaluate(300 * was_on, wobble, with_loss=True))
            wobble, was_on = data.random(), branch.is_on("fast")

    assert branch_loop(run, tmp_path).verdicts[0].cause == "not_retained"


def test_a_remedy_names_an_argument_and_no_flag(tmp_path):
    (verdict,) = branch_loop(loop(), tmp_path, retention=1).verdicts
    assert verdict.reason.endswith("set `retention` to 30 or more")


def test_a_kill_loses_only_the_branch_that_was_running(whole, tmp_path):
    (tmp_path / "loop.py").write_text(EXAMPLE)
    paths = [pathlib.Path(toy_loop.__file__).parent, pathlib.Path(pj.__file__).parents[1]]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}

    def start(**more):
        command = [sys.executable, "loop.py"]
        return subprocess.run(command, cwd=tmp_path, env=variables | more, capture_output=True)

    assert start(KILL="1").returncode == -signal.SIGKILL
    unfinished = pj.load(tmp_path / "out")
    assert "Not finished" in repr(unfinished) and unfinished.plot().axes
    again = start()
    assert again.returncode == 0, again.stderr
    assert again.stdout.startswith(b"[('fast', 2, ") and again.stdout.count(b"(") == 3
    resumed = pj.load(tmp_path / "out")
    assert (resumed.result, metrics(resumed)) == (whole.result, metrics(whole))


def test_an_exception_keeps_its_traceback_and_the_finished_branches(crashed, whole):
    assert branch_loop(loop(), crashed).result == whole.result
    assert [call[:2] for call in called()] == [("fast", 2), ("control", 3), ("fast", 3)]


def test_a_branch_is_kept_though_the_code_after_its_loop_fails(tmp_path):
    def run(branch):
        loop()(branch)
        raise OSError("No room for the weights.")

    with pytest.raises(OSError, match="No room"):
        branch_loop(run, tmp_path)
    assert pj.load(tmp_path).to_frame().phase.iloc[-1] == "retention"


def test_after_a_harmless_edit_it_goes_on_and_says_so(crashed, whole):
    test = branch_loop(lambda branch: loop()(branch), crashed)
    assert called()[:2] == [("control", 1, 10), ("fast", 1, 10)] and len(called()) == 5
    assert test.verdicts == whole.verdicts
    assert "The loop was edited" in test.details.notes[0]


def test_branches_of_another_dose_are_never_mixed_in(crashed):
    before = contents(crashed)
    with pytest.raises(pj.UsageError, match=r"another loop.* other values for fast"):
        branch_loop(loop(speeds={"fast": 2}), crashed)
    assert contents(crashed) == before
    accepted = branch_loop(loop(speeds={"fast": 2}), crashed, accept_edit=True)
    assert len(called()) == 3 and "The loop was edited" in accepted.details.notes[0]


def test_a_finished_test_is_returned_only_for_the_same_loop_and_checkpoint(tmp_path):
    def run(branch):  # no hash of its code shows what is in these files
        start, speed = (float((tmp_path / name).read_text()) for name in ("checkpoint", "dose"))
        loop(start=lambda _: start, speeds={"fast": speed})(branch)

    def for_a_while(branch):  # the same, until update 30
        is_on = branch.is_on
        branch.is_on = lambda arm: is_on(arm) and branch.update < 30
        run(branch)

    def call(run, checkpoint=0.3, dose=3, **changes):
        (tmp_path / "checkpoint").write_text(str(checkpoint))
        (tmp_path / "dose").write_text(str(dose))
        return branch_loop(run, tmp_path / "out", **changes)

    first = call(run)
    assert call(run).result == first.result
    assert called() == [("control", 1, 0), ("control", 1, 10), ("fast", 1, 10)]
    for changes, message in [
        ({"run": for_a_while}, "another loop"),
        ({"dose": 2}, "another loop"),
        ({"checkpoint": 0.9}, "another checkpoint"),
        ({"cap": 500}, "different job: cap is 400 there and 500 here"),
    ]:
        with pytest.raises(pj.UsageError, match=message):
            call(**{"run": run} | changes)
    assert pj.load(tmp_path / "out").result == first.result


def test_a_loop_that_never_repeats_goes_on_and_gets_its_result_back(tmp_path):
    def run(branch):
        loop(data_seed=unseeded.random())(branch)

    unseeded = random.Random(0)
    toy_loop.crashes.append(("fast", 2, 25))
    with pytest.raises(ZeroDivisionError):
        branch_loop(run, tmp_path)
    toy_loop.crashes.clear()
    first = branch_loop(run, tmp_path)
    assert len(called()) == 3 and first.details.notes == [DOES_NOT_REPEAT]
    assert branch_loop(run, tmp_path).result == first.result


def of_its_seed(branch):
    return 40.0 if branch.seed == 2 else branch.seed / 50  # seed 2 has learned


def test_across_seeds_an_arm_stops_at_the_first_look_that_decides_it(tmp_path):
    def run(branch):
        speeds = {"fast": 3, "mixed": 3 if branch.seed % 2 else 0.7}
        loop(start=of_its_seed, speeds=speeds)(branch)

    arguments = {"arms": ["fast", "mixed"], "across": "seeds", "every": 20, "retention": 60}
    toy_loop.crashes.append(("control", 1009, 5))
    with pytest.raises(ZeroDivisionError):
        branch_loop(run, tmp_path, **arguments)
    toy_loop.crashes.clear()
    test = branch_loop(run, tmp_path, **arguments)
    assert called()[0][:2] == ("control", 1009)
    fast, mixed = test.verdicts
    assert (fast.outcome, fast.test, fast.seeds, mixed.seeds) == ("pass", "paired", 12, 18)
    assert [start.seed for start in test.details.starts] == [1, *range(3, 20)]
    assert "Seed 2 was passed over" in test.details.notes[0]
    assert sum(branch.arm == "fast" for branch in test.branches) == 12


def test_listed_seeds_get_one_look_and_each_has_its_own_threshold(tmp_path):
    seeds = [30, 10, 20, 50, 40]
    metric = pj.Metric("loss", goal=0.0)
    run = loop(start=lambda branch: branch.seed)
    test = branch_loop(run, tmp_path, across="seeds", seeds=seeds, metric=metric, copy_level=None)
    assert [start.seed for start in test.details.starts] == seeds
    stuck = [2.3 + 0.01 * seed for seed in seeds]
    assert [start.stuck for start in test.details.starts] == pytest.approx(stuck)
    assert (test.verdicts[0].outcome, test.verdicts[0].p_family) == ("pass", 1 / 32)
    assert pj.judge(test, out=tmp_path / "again").result == test.result
    with pytest.raises(pj.UsageError, match=r"across seeds\. Each seed has its own threshold"):
        pj.judge(test, threshold=1.0)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda branch: 0.3, r"never read branch\.seed"),
        (lambda branch: 40.0 + branch.seed, "No seed was stuck"),
    ],
)
def test_seeds_must_be_different_stuck_checkpoints(start, message, tmp_path):
    with pytest.raises(pj.UsageError, match=message):
        branch_loop(loop(start=start), tmp_path, across="seeds")


def test_judging_again_keeps_every_rule(tmp_path):
    test = branch_loop(loop(speeds={"fast": 1.02}), tmp_path / "a", worthwhile=1.01, hold=2)
    assert test.verdicts[0].cause == "not_sooner"
    for source in (test, test.to_frame()):
        assert pj.judge(source, out=tmp_path / str(type(source))).verdicts == test.verdicts
    stricter = pj.judge(test, hold=3, out=tmp_path / "b").details.rules
    assert (stricter.hold, stricter.worthwhile) == (3, 1.01)
