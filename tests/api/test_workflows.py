"""Whole jobs through the Python API, on experiments small enough to be stuck in seconds."""

import dataclasses
import json
import re
import shutil
import signal

import filelock
import numpy as np
import optax
import pytest
from helpers import STUCK, contents, flat, metrics, stop_at, tiny

import plateau_jax as pj
from plateau_jax import devices


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return pj.train(tiny(**STUCK), cap=500, out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def test(run, tmp_path_factory):
    return pj.branch_test(
        run, ["repeats", pj.levers.Muon(lr=0.02)], out=tmp_path_factory.mktemp("t")
    )


def test_training_finds_the_plateau_and_a_checkpoint_on_it(run):
    assert [(r["seed"], r["takeoff"], r["status"]) for r in run.runs] == [
        (1, None, "censored"),
        (2, None, "censored"),
    ]
    checkpoint = run.plateau_checkpoint()
    assert (checkpoint.update, checkpoint.state) == (400, "on_plateau")
    assert "levelled off" in checkpoint.reason
    assert not np.array_equal(*(flat(run.checkpoint(seed, 50).params()) for seed in (1, 2)))


def test_every_branch_starts_from_the_checkpoint(run, test):
    start, trained, branches = test.result["branch_point"], run.to_frame(), test.to_frame()
    loss = trained[(trained.seed == start["seed"]) & (trained["update"] == start["update"])].loss
    assert branches[branches["update"] == 0].loss.tolist() == pytest.approx([loss.item()] * 12)


def test_the_result_has_the_documented_form(test):
    result = json.loads((test.path / "result.json").read_text(), parse_constant=pytest.fail)
    assert result["format"] == 1 and result["fresh_optimizer"] is False
    assert result["threshold"] == (1 + result["copy_level"]) / 2
    assert [(v.arm, v.outcome, v.p_value) for v in test.verdicts] == [
        ("repeats", "inconclusive", 1),
        ("muon:lr=0.02", "inconclusive", 1),
    ]
    assert not any(check["delivered"] is False for check in result["checks"])
    assert len(result["doses"]["muon:lr=0.02"]["muon"]["matrices"]) == 4
    assert result["timing"]["branch_updates"] == 12 * 180
    assert not (test.path / "resume").exists()


def test_levers_go_off_for_retention_and_the_rows_are_then_the_controls(test):
    first = test.to_frame().query("order == 1").pivot(index="update", columns="arm")
    assert first.index.tolist() == [0, 50, 100, 120, 150, 180]
    assert first.phase.repeats.tolist() == ["treatment"] * 4 + ["retention"] * 2
    assert (first.sightings.repeats == first.sightings.control).tolist()[1:] == [0, 0, 0, 1, 1]


def test_a_copied_folder_opens_with_its_weights_and_without(test, tmp_path):
    copy = pj.load(shutil.copytree(test.path, tmp_path / "copy"))
    assert copy.verdicts == test.verdicts
    assert copy.params("repeats", order=1)["embed"]["embedding"].shape == (32, 16)
    assert not np.array_equal(flat(copy.params("repeats", 1)), flat(copy.params("repeats", 2)))
    shutil.rmtree(copy.path / "checkpoints")
    bare = pj.load(copy.path)
    assert "repeats: INCONCLUSIVE" in str(bare) and "<img" in bare._repr_html_()
    drawn = {line.get_label(): line.get_ydata() for line in bare.plot().axes[0].lines}
    for name in ("copy_level", "threshold"):
        level = test.result[name]
        assert drawn[f"{name.replace('_', ' ')} {level:.3f}"] == [level, level]


def test_a_stopped_and_resumed_test_replays_bit_for_bit(run, test, tmp_path, monkeypatch):
    def again(**limit):
        return pj.branch_test(run, ["repeats", "muon:lr=0.02"], out=tmp_path, **limit)

    with pytest.raises(pj.Stopped):
        again(time_limit=0)
    assert "Not finished" in str(pj.load(tmp_path))
    stop_at(monkeypatch, 130)
    with pytest.raises(pj.Stopped, match="at update 130"):
        again()
    resumed = again()
    assert metrics(resumed) == metrics(test)
    assert resumed.result["timing"]["resumed_from"][1:] == [130]
    np.testing.assert_array_equal(
        flat(resumed.params("control", 3)), flat(test.params("control", 3))
    )
    before = contents(tmp_path)
    assert str(again()) == str(resumed) and contents(tmp_path) == before


def test_a_stopped_run_cannot_be_ended_before_the_weights_that_it_saved(tmp_path, monkeypatch):
    stop_at(monkeypatch, 70)
    with pytest.raises(pj.Stopped):
        pj.train(tiny(**STUCK), cap=500, out=tmp_path)
    with pytest.raises(pj.UsageError, match="already at update 70"):
        pj.train(tiny(**STUCK), cap=60, out=tmp_path)  # its last evaluation was at 50


@pytest.mark.slow
def test_an_interrupted_and_extended_run_replays_bit_for_bit(run, tmp_path, monkeypatch):
    pj.train(tiny(**STUCK), cap=100, out=tmp_path)
    stop_at(monkeypatch, 270, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match="Saved"):
        pj.train(tiny(**STUCK), cap=500, out=tmp_path)
    assert pj.load(tmp_path).result is None
    assert metrics(pj.train(tiny(**STUCK), cap=500, out=tmp_path)) == metrics(run)
    with pytest.raises(pj.UsageError, match="already at update 500"):
        pj.train(tiny(**STUCK), cap=100, out=tmp_path)


@pytest.mark.slow
def test_the_baseline_is_trained_once_and_a_longer_cache_changes_nothing(test, tmp_path, capsys):
    def from_cache(out, **settings):
        arms, experiment = ["repeats", "muon:lr=0.02"], tiny(**STUCK | settings)
        result = pj.branch_test(arms=arms, experiment=experiment, out=tmp_path / out)
        return result, capsys.readouterr().err

    longer, log = from_cache("longer", **{"baseline.branch_at": 450})
    assert "Baseline: compiling" in log and longer.result["branch_point"]["update"] == 450
    cached, log = from_cache("cached")
    assert "Baseline: compiling" not in log and metrics(cached) == metrics(test)
    assert len(list((devices.cache_folder() / "baselines").glob("mqar-*"))) == 1


def test_a_baseline_that_is_not_stuck_says_how_each_seed_stands(tmp_path, monkeypatch):
    monkeypatch.setenv("PLATEAU_JAX_CACHE", str(tmp_path / "cache"))
    experiment = tiny(**STUCK | {"baseline.branch_at": 50})
    with pytest.raises(pj.UsageError, match=r"(?s)seed 1 at update 50.*seed 2.*seeds=\[3, 4, 5\]"):
        pj.branch_test(arms=["repeats"], experiment=experiment, out=tmp_path / "out")


@pytest.mark.slow
def test_own_code_keeps_its_baseline_in_its_folder_and_divergence_voids_the_test(tmp_path):
    # The schedule overflows 30 updates after the branch point, if it goes on from there.
    schedule = optax.piecewise_constant_schedule(0.01, {430: 1e38})
    experiment = dataclasses.replace(tiny(**STUCK), optimizer=optax.adam(schedule))
    test = pj.branch_test(
        arms=["repeats"],
        experiment=experiment,
        settings={"test.fresh_optimizer": True},
        orders=1,
        out=tmp_path,
    )
    assert test.result["branch_point"]["run"] == str(tmp_path / "baseline")
    assert [(b.status, b.final) for b in test.branches] == [("diverged", None)] * 2
    assert (test.verdicts[0].outcome, test.to_frame()["update"].max()) == ("void", 50)
    with pytest.raises(pj.UsageError, match="experiment="):
        pj.branch_test(tmp_path / "baseline", ["repeats"])


def test_a_lever_that_does_nothing_is_not_delivered_and_its_name_stays_text(run, tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Broken(pj.levers.Repeats):
        name = "<b>$\\broken$"

        def knobs(self, knobs, now):
            return knobs

    early = f"{run.path}/checkpoints/50:seed=2"
    test = pj.branch_test(early, [Broken()], orders=1, cap=50, retention=0, out=tmp_path)
    assert test.verdicts[0].outcome == "not_delivered"
    assert test.result["notes"][0].startswith("Smoke test")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;$\\broken$" in page and "<b>" not in page


def test_a_checkpoint_that_has_taken_off_is_refused(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run")
    records = [json.loads(line) for line in metrics(run).splitlines()]
    learned = [r | {"accuracy": 1.0} if r["update"] >= 400 else r for r in records]
    (copy / "metrics.jsonl").write_text("\n".join(map(json.dumps, learned)))
    with pytest.raises(pj.UsageError, match="lacks curves that its result has"):
        shutil.rmtree(copy / "resume")  # or the curves would come from there
        pj.load(copy).to_frame()
    (copy / "result.json").unlink()
    with pytest.raises(pj.UsageError, match=r"accuracy is 1.000.* checkpoint=.*update=.*350'"):
        pj.branch_test(f"{copy}:seed=1,update=450", ["repeats"], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        (":seed=9", {}, r"seed=9\. Choices: 1, 2"),
        (":update=75", {}, r"update=75\. Choices: 50, 100"),
        (":step=50", {}, "seed=2,update=5500"),
        ("", {"task": "graded"}, "experiment's task is mqar"),
        ("", {"preset": "paper"}, "experiment's preset is small"),
        ("", {"settings": {"model.width": 64}}, "model.width is 16 there and 64 here"),
        ("", {"settings": {"baseline.seeds": 2}}, "shapes a baseline"),
    ],
)
def test_a_checkpoint_that_does_not_fit_the_request(run, suffix, options, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.branch_test(f"{run.path}{suffix}", ["repeats"], **options)


def test_another_jobs_a_busy_and_a_foreign_folder_are_left_alone(run, test, tmp_path):
    before = contents(test.path)
    with pytest.raises(pj.UsageError, match=r"test\.cap is 120 there and 7 here"):
        pj.branch_test(run, ["repeats", "muon:lr=0.02"], cap=7, out=test.path)
    with filelock.FileLock(test.path / ".lock"), pytest.raises(pj.UsageError, match="Another job"):
        pj.branch_test(run, ["repeats", "muon:lr=0.02"], out=test.path)
    assert contents(test.path) == before

    (tmp_path / "config.json").write_text('{"mine": 1}')
    with pytest.raises(pj.UsageError, match="not a plateau_jax run folder"):
        pj.train(tiny(), out=tmp_path)
    assert list(contents(tmp_path).values()) == [b'{"mine": 1}']


def test_the_report_leads_with_the_verdict_and_ends_with_a_command_that_repeats_it(
    run, test, monkeypatch, capsys
):
    page = (test.path / "report.html").read_text()
    marks = ["repeats: INCONCLUSIVE", "<img", ">Each branch<", "really acted", "To repeat it"]
    assert sorted(marks, key=page.index) == marks and "http" not in re.sub('base64,.*"', "", page)
    for done in (run, test):
        call = (
            f"{done.config['command'][:-1]}, out=done.path)"  # another job would be refused there
        )
        eval(call, {"pj": pj, "done": done, "experiment": done._experiment})
        assert "compiling" not in capsys.readouterr().err


@pytest.mark.slow
def test_tensorboard_gets_each_evaluation_once_however_the_job_was_stopped(
    run, test, tmp_path, monkeypatch
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def again():
        return pj.branch_test(run, ["repeats", "muon:lr=0.02"], out=tmp_path, tensorboard=True)

    monkeypatch.setenv("PLATEAU_JAX_SAVE_EVERY", "0s")
    stop_at(monkeypatch, 3)
    with pytest.raises(pj.Stopped):
        again()
    monkeypatch.setenv("PLATEAU_JAX_SAVE_EVERY", "0.2s")
    expected = again().to_frame().query("arm == 'muon:lr=0.02' and order == 2")
    events = EventAccumulator(str(tmp_path / "tensorboard/muon-lr-0.02_2")).Reload().Scalars("loss")
    assert [event.step for event in events] == expected["update"].tolist()
    assert [event.value for event in events] == pytest.approx(expected.loss.tolist())
