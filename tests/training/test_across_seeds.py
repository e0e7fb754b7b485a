"""`--across=seeds` on the real engine, and pools of tests from different seeds."""

import dataclasses

import jax
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from helpers import STUCK, flat, launch, metrics, stop_at, tiny

import plateau_jax as pj
from plateau_jax.training import across_seeds

ARM = "rate:factor=3"
SEEDS = [1, 2, 3, 4, 5]
SHORT = {"test.cap": 100, "test.retention": 50, "evaluation.hold": 1, "tile_width": 1}
THRESHOLD = "plateau_jax.verdict.metric.Metric.threshold"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("seeds") / "run"
    return pj.train(tiny(**STUCK | SHORT), seeds=SEEDS, cap=400, out=out)


@pytest.fixture(scope="module")
def starts(run):
    """One of them is from another update than the rest."""
    return [run.checkpoint(seed, 350 if seed == 2 else 400) for seed in SEEDS]


@pytest.fixture(scope="module")
def in_reach(run):
    """A threshold that this stuck model passes now and then, so that there are takeoffs."""
    return run.to_frame().query("update >= 350").accuracy.quantile(0.8)


@pytest.fixture(scope="module")
def test(run, starts, in_reach):
    """It is stopped once, between two evaluations."""
    out = run.path.with_name("across")
    settings = {"test.keep_every": 50}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(THRESHOLD, in_reach)
        with pytest.MonkeyPatch.context() as once, pytest.raises(pj.Stopped):
            stop_at(once, 30)
            pj.branch_test(starts, ARM, across="seeds", settings=settings, out=out)
        assert "Not finished" in str(pj.load(out)) and len(pj.load(out).to_frame()) == 10
        return pj.branch_test(starts, ARM, across="seeds", settings=settings, out=out)


def test_it_gives_the_verdict_of_a_job_for_each_seed_pooled(
    test, starts, in_reach, tmp_path, monkeypatch
):
    monkeypatch.setattr(THRESHOLD, in_reach)
    jobs = []
    for start in starts:
        order = {"orders": 1, "first_order": 1000 + start.seed}
        jobs.append(pj.branch_test(start, ARM, out=tmp_path / str(start.seed), **order))
    pooled = pj.load(pj.pool(jobs, out=tmp_path / "pool").path)

    (ours,), (theirs,) = test.verdicts, pooled.verdicts
    assert len({branch.takeoff for branch in test.branches}) > 1
    assert (ours.test, ours.seeds) == ("paired", 5)
    assert dataclasses.replace(theirs, next_test=ours.next_test) == ours
    assert pooled.branches == test.branches
    frame = test.to_frame()
    pd.testing.assert_frame_equal(pooled.to_frame()[frame.columns], frame, rtol=1e-5)
    assert set(jobs[1].to_frame().seed) == set(pd.DataFrame(jobs[1].branches).seed) == {2}
    ends = test.params(ARM, seed=2), jobs[1].params(ARM, 1002)
    np.testing.assert_allclose(*map(flat, ends), atol=1e-6)

    too_few = pj.pool(jobs[:4], out=tmp_path / "four")
    assert len(too_few.details.tests) == 4 and "run on 5 seeds" in too_few.details.inputs[1].remark


def test_each_branch_leaves_its_own_seeds_checkpoint(test, starts):
    assert [(s.seed, s.point.update) for s in test.details.starts] == [
        (start.seed, start.update) for start in starts
    ]
    for start in starts:
        kept = test.params("control", seed=start.seed, update=0)
        assert np.array_equal(flat(kept), flat(start.params()))
    assert {"curves.png", "pairs.png"} <= {path.name for path in test.path.glob("figures/*")}
    assert "across='seeds'" in test.config["command"] and "seed=5" in test.config["command"]
    assert len(pj.diagnose(test, out=test.path.with_name("diagnosis")).diagnoses) == 10
    with pytest.raises(pj.UsageError, match="arm and seed"):
        test.params(ARM, seed=6)


def test_its_branches_are_diagnosed_by_their_curves(test, tmp_path):
    found = pj.diagnose(test, out=tmp_path / "diagnosis").diagnoses
    expected = [(branch.arm, branch.seed, branch.takeoff) for branch in test.branches]
    assert [(each["arm"], each["seed"], each["takeoff"]) for each in found] == expected
    assert "across seeds" in found[0]["slow_half_reason"]


def test_the_suggested_test_across_seeds_is_one_that_runs(starts, tmp_path):
    options = {"stop": "decided", "orders": 1, "cap": 2, "retention": 0, "out": tmp_path}
    call = pj.branch_test(starts[1], "placebo", **options).details.arms["placebo"].across_command
    arguments = eval(call.replace("pj.branch_test", "dict"))
    assert arguments["across"] == "seeds" and arguments["settings"]["baseline.branch_at"] == 350
    assert not {"stop", "seeds", "checkpoint"} & arguments.keys()
    assert "Checkpoint: seeds 1, 2, 3" in pj.branch_test(**arguments, dry_run=True)


def test_bad_input_is_refused_with_its_fix(run, starts, tmp_path, monkeypatch):
    def refused(message, checkpoint, arms=ARM, **options):
        with pytest.raises(pj.UsageError, match=message):
            pj.branch_test(checkpoint, arms, out=tmp_path / "no", **{"across": "seeds"} | options)
        assert not (tmp_path / "no").exists()

    refused("needs 5 stuck seeds or more .* it has 4.\nGive it more", starts[:4])
    refused("of 2 arms needs 6 stuck seeds", run, [ARM, "nudge"])
    refused("it has 4.\n  Seed 1 is passed over", [run.checkpoint(1, 50), *starts[1:]])
    refused("needs 5 stuck seeds", None, seeds=[1, 2, 3])
    refused("Checkpoints 1 and 6 have the same weights", [*starts, starts[0]])
    refused("Checkpoints 2 and 6 have the same seed, 2", [*starts, run.checkpoint(2, 400)])
    refused("For one from each seed, pass across='seeds'", starts, across="orders")
    refused("Leave out `orders`", run, orders=6)
    refused("across must be", run, across="seed")

    own = [pj.Start(start.params(), update=400) for start in starts]
    narrow = pj.Start(jax.tree.map(lambda array: array[:-1], starts[0].params()), update=400)
    experiment = tiny(**STUCK | SHORT)
    refused("Checkpoint 5: .* does not fit the model", [*own[:4], narrow], experiment=experiment)
    refused("1 and 5 have the same weights", [*own[:4], own[0]], experiment=experiment)
    refused("pass one kind", [*own[:4], starts[4]], experiment=experiment)

    with ocp.CheckpointManager(tmp_path / "one_run") as manager:
        for step, start in enumerate(starts, 1):
            manager.save(10 * step, args=ocp.args.StandardSave(start.params()))
    steps = [f"{tmp_path / 'one_run'}:update={10 * step}" for step in SEEDS]
    refused("1 and 2 have the same run, at two of its steps", steps, experiment=experiment)

    twice = [f"--checkpoint={run.path}"] * 2
    with pytest.raises(SystemExit, match="2"):
        launch(monkeypatch, "branch_test", [f"--arm={ARM}", "--across=seeds", *twice])


@pytest.mark.slow
def test_own_checkpoints_are_numbered_in_the_order_given(starts, tmp_path):
    own = [pj.Start(start.params(), update=start.update) for start in reversed(starts)]
    experiment = tiny(**STUCK | SHORT)
    test = pj.branch_test(own, ARM, experiment=experiment, across="seeds", out=tmp_path)
    assert [start.point.update for start in test.details.starts] == [400, 400, 400, 350, 400]
    assert {branch.seed for branch in test.branches} == set(SEEDS)


@pytest.mark.slow
def test_it_trains_the_seeds_that_it_needs_and_resumes_to_the_same_bits(tmp_path, monkeypatch):
    def without_seed_2(start, is_stuck=across_seeds.is_stuck):
        return start.seed != 2 and is_stuck(start)

    def branch_test(name):
        return pj.branch_test(None, ARM, experiment=experiment, across="seeds", out=tmp_path / name)

    experiment = tiny(**STUCK | SHORT)
    monkeypatch.setattr(across_seeds, "is_stuck", without_seed_2)
    whole = branch_test("whole")
    seeds = [start.seed for start in whole.details.starts]
    assert seeds == sorted(set(seeds) - {2}) and whole.verdicts[0].seeds == len(seeds) == 18
    assert "Seed 2 is passed over" in str(whole)

    run_look = across_seeds._run_look

    def stop_in_the_second(test, number, *rest):
        with pytest.MonkeyPatch.context() as patch:
            if number == 2:
                stop_at(patch, 70)
            run_look(test, number, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(pj.Stopped):
        patch.setattr(across_seeds, "_run_look", stop_in_the_second)
        branch_test("stopped")
    resumed = branch_test("stopped")
    assert metrics(resumed) == metrics(whole) and resumed.verdicts == whole.verdicts
    assert pj.pool([resumed], out=tmp_path / "pool").verdicts == whole.verdicts
