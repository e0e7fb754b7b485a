"""Diagnoses of real runs, the commands that they recommend, and the early check."""

import dataclasses
import json
import pathlib
import shutil

import jax
import numpy as np
import optax
import pytest
from circuits import EXPERIMENT, circuit
from helpers import STUCK, tiny

import plateau_jax as pj
from plateau_jax.api import advice
from plateau_jax.diagnosis.halves import Half
from plateau_jax.engine import checkpoints
from plateau_jax.paper import pieces
from plateau_jax.paper.post import JOBS
from plateau_jax.store.run_folder import RunFolder

FEW = {"reads.questions": 32}
RESULTS = pathlib.Path(__file__).parents[2] / "results"
CHECK = ("accuracy", 0.05, 100)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    short = tiny(**STUCK | {"test.cap": 50, "test.retention": 0})
    return pj.train(short, cap=500, early_check=CHECK, out=tmp_path_factory.mktemp("a run"))


def states(diagnosis):
    return [(d["state"], d["slow_half"]) for d in diagnosis.diagnoses]


def obey(diagnosis):
    """Runs the one call that a diagnosis prints."""
    (printed,) = (line for line in str(diagnosis).splitlines() if line.strip().startswith("pj."))
    eval(printed.strip())


def test_the_slow_half_of_circuits_set_by_hand_and_a_rate_of_zero():
    frozen = EXPERIMENT.override({"optimizer.learning_rate": 0})
    run = pj.train(frozen, seeds=[1, 2, 3, 4], cap=10, out="run")
    weights = [circuit(False, True), circuit(True, False), circuit(True, True)]
    weights.append(jax.tree.map(lambda w: w * np.nan, weights[0]))
    shutil.rmtree("run/checkpoints")
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *weights)
    checkpoints.Store(run.path / "checkpoints").save(10, {"params": stacked}, {})
    diagnosis = pj.diagnose("run")
    assert states(diagnosis) == [("other", h) for h in ("match", "copy", "unclear", "unclear")]
    assert [d["trusted"] for d in diagnosis.diagnoses] == [True, True, True, None]
    assert "learning rate of zero" in str(diagnosis) and not diagnosis.result["commands"]

    shown = json.loads((pj.diagnose("run:seed=3").path / "attention.json").read_text())
    previous, induction = np.array(shown["weights"])[:, 0]
    assert np.diagonal(previous, -1).min() > 0.99 and induction[-1, shown["sources"]].sum() > 0.99


def test_a_stuck_run_its_recommended_test_and_that_tests_diagnosis(run, monkeypatch, tmp_path):
    before = sorted(run.path.rglob("*"))
    diagnosis = pj.load(pj.diagnose(run, settings=FEW).path)
    assert states(diagnosis) == [("on_plateau", "match")] * 2
    assert all(d["candidate_share"] > 0.9 for d in diagnosis.diagnoses)
    assert sorted(run.path.rglob("*")) == before
    json.loads((diagnosis.path / "result.json").read_text(), parse_constant=pytest.fail)
    frame, page = diagnosis.to_frame(), (diagnosis.path / "report.html").read_text()
    assert frame["update"].tolist() == [*range(50, 501, 50)] * 2 and page.count("<img") == 3
    heads = diagnosis.to_frame("heads")
    assert len(heads) == 2 * len(frame) and {"previous_token", "induction", "match"} <= {*heads}
    assert {d["missing_part"] for d in diagnosis.diagnoses} == {"previous_token_head"}
    drawn = diagnosis.plot().axes[2].lines[0].get_ydata()
    assert list(drawn) == frame.query("seed == 1").forced_lead.tolist()

    obey(diagnosis)
    (folder,) = tmp_path.glob("runs/muon-*")
    origin = pj.load(folder).result["branch_point"]
    branches = pj.diagnose(f"{folder}:order=2", settings=FEW).to_frame()
    assert branches.arm.unique().tolist() == ["control", "muon"]
    at_origin = frame[(frame.seed == origin["seed"]) & (frame["update"] == origin["update"])]
    assert set(branches.forced_lead[::2]) == set(at_origin.forced_lead)
    assert branches.forced_lead[1::2].nunique() == 2
    rise = 1000 * branches.query("arm == 'muon'").forced_lead.diff().iloc[-1] / 50
    said = pj.diagnose(f"{folder}:order=2", settings=FEW).result["advice"]
    assert any(f"Under muon, the forced lead rose by {rise:z.2f}" in line for line in said)
    alone = pj.diagnose(f"{folder}:order=2", arm="muon", settings=FEW).to_frame()
    assert alone.forced_lead.tolist() == branches.query("arm == 'muon'").forced_lead.tolist()


def test_advice_says_what_was_measured_and_leaves_out_what_failed_on_the_preset():
    studies = {
        ("mqar", "small"): {"muon": "optimizers", "repeats": "repeats", "length_ramp": "curricula"},
        ("mqar", "paper"): {"repeats": "repeats"},
        ("graded", "small"): {"muon": "graded_rescue", "more_mentions": "graded_rescue"}
        | {"dense_restatements": "graded_repetition"},
    }
    for (task, preset), measured in advice.MEASURED.items():
        digests = pieces.stored(RunFolder(RESULTS / preset), JOBS)
        for arm in (*measured.sooner, *measured.not_sooner):
            evidence = digests[studies[task, preset][arm]]
            # The study spells out Muon's default rate.
            (label,) = (k for k, v in evidence["labels"].items() if v in (arm, f"{arm}:lr=0.00075"))
            assert (evidence["verdicts"][label]["p_value"] <= 0.05) == (arm in measured.sooner)

    def advised(task, preset):
        return list(advice._arms_that_feed(Half.MATCH, pj.preset(task, preset)))

    assert advised("graded", "small") == ["dense_restatements"]
    assert advised("mqar", "paper") == ["repeats", "muon", "length_ramp"]


@pytest.mark.slow
def test_a_run_that_has_just_begun_is_told_how_to_go_on(monkeypatch):
    pj.train(tiny(**STUCK), cap=50, early_check=CHECK, out="young")
    diagnosis = pj.diagnose("young", settings=FEW)
    assert states(diagnosis) == [("before_plateau", "unclear")] * 2
    obey(diagnosis)
    assert [state for state, _ in states(pj.diagnose("young", settings=FEW))] == ["on_plateau"] * 2


@pytest.mark.slow
def test_with_no_checkpoints_or_no_code_the_curves_still_speak(run):
    shutil.copytree(run.path, "bare", ignore=shutil.ignore_patterns("checkpoints"))
    bare = pj.diagnose("bare:update=450")
    assert states(bare) == [("on_plateau", "unclear")] * 2
    assert "need a checkpoint" in bare.diagnoses[0]["slow_half_reason"]
    assert bare.diagnoses[0]["update"] == 450 and "<img" in bare._repr_html_()

    schedule = optax.piecewise_constant_schedule(0.01, {60: 1e38})
    own = dataclasses.replace(tiny(**STUCK), optimizer=optax.adam(schedule))
    diverged = pj.train(own, seeds=[1], cap=150, out="own")
    assert "experiment=" in str(pj.diagnose("own"))
    (found,) = pj.diagnose(diverged, settings=FEW).diagnoses
    assert found["state"] == "other" and "diverged" in found["reason"]
    assert [each["update"] for each in found["reads"]["all"]["checkpoints"]] == [50]


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        (":seed=9", {}, "Choices: 1, 2"),
        (":update=60", {}, "The nearest: 50"),
        (":order=1", {}, "Name seed or update"),
        (":seed=1,seed=2", {}, "seed=2,update=5500"),
        ("", {"arm": "muon"}, "Choices: control"),
        ("", {"settings": {"reads.redy": 1}}, "Did you mean 'reads.ready'"),
        ("", {"settings": {"reads.questions": 1}}, "at least 8"),
        ("", {"experiment": EXPERIMENT}, "another task or model"),
    ],
)
def test_a_bad_request_is_refused_and_writes_nothing(run, tmp_path, suffix, options, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.diagnose(f"{run.path}{suffix}", **options)
    assert not list(tmp_path.iterdir())


def test_a_diagnosis_never_overwrites_its_run(run):
    with pytest.raises(pj.UsageError, match="holds a different job"):
        pj.diagnose(run, out=run.path)


def test_the_early_check_stops_just_the_seeds_that_miss_it(run):
    curves = run.to_frame()
    best = curves.query("update <= 100").groupby("seed").accuracy.max()
    checked = pj.train(tiny(**STUCK), cap=500, early_check=("accuracy", best.max(), 100), out="c")
    stopped = {r["seed"]: r["stopped_at"] for r in checked.runs}
    assert stopped == {best.idxmax(): None, best.idxmin(): 100}
    expected = curves[(curves.seed == best.idxmax()) | (curves["update"] <= 100)]
    assert checked.to_frame().equals(expected.reset_index(drop=True))
    assert "missed the early check at 100" in str(checked)
    read = pj.diagnose(checked, settings=FEW).to_frame().groupby("seed")["update"].max()
    assert read.to_dict() == {best.idxmax(): 500, best.idxmin(): 100}
    stopped = pj.diagnose(f"c:seed={best.idxmin()}", settings=FEW)
    assert stopped.diagnoses[0]["was_stopped"] and "launch.train" not in str(stopped)
