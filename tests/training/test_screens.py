"""Jobs with many arms, through the Python API."""

import shlex

import pytest
from helpers import STUCK, launch, tiny

import plateau_jax as pj
from launch._command import _FlagTerms
from plateau_jax.engine import checkpoints
from plateau_jax.engine.program import Program
from plateau_jax.errors import using_terms
from plateau_jax.report.calls import changed
from plateau_jax.training.spec import specify_test

ARMS = ["swap_half:half=all,at=450", "matched_adamw", "muon", "nudge:size=1e-6/1e-3"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return pj.train(tiny(**STUCK), arms="repeats", cap=450, out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def compiled():
    return []


@pytest.fixture(scope="module")
def screen(run, compiled, tmp_path_factory):
    compile_ = Program.compile
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "compile", lambda p, *a: compiled.append(p) or compile_(p, *a))
        return pj.branch_test(
            run, ARMS, stop="decided", orders=3, out=tmp_path_factory.mktemp("screen")
        )


def test_recipes_train_beside_the_control_from_the_same_weights(run):
    assert [(r["arm"], r["seed"]) for r in run.runs] == [
        (arm, seed) for arm in ("control", "repeats") for seed in (1, 2)
    ]
    frame = run.to_frame().pivot(index="update", columns=["arm", "seed"])
    assert frame.loss.loc[0, "repeats"].tolist() == frame.loss.loc[0, "control"].tolist()
    assert frame.sightings.repeats.iloc[1:].to_numpy() == pytest.approx(2, rel=0.05)
    assert "repeats: 0 of 2 seeds took off" in str(run) and run.result["checks"][0]["delivered"]


def test_a_screen_is_one_program_after_its_pilot_and_every_lever_is_delivered(screen, compiled):
    assert [len(program.branches) for program in compiled] == [5, 18]
    assert [v.outcome for v in screen.verdicts] == ["inconclusive"] * 5
    assert len(screen.plot().axes) == 5 and not (screen.path / "pilots").exists()


def test_a_decided_test_skips_the_retention_that_cannot_matter(screen):
    assert screen.to_frame()["update"].max() == 150  # the first regular evaluation after the cap
    assert {branch.stopped_in for branch in screen.branches} == {"retention"}
    assert "no takeoff, stopped early" in screen._repr_html_()


def test_swapped_weights_are_the_same_seeds_later_ones(run, screen):
    trained = run.to_frame().query("arm == 'control' and seed == 1").set_index("update").loss
    first = screen.to_frame().query("update == 0 and order == 1").set_index("arm").loss
    assert trained[400] != pytest.approx(trained[450])
    assert [first["control"], first[ARMS[0]]] == pytest.approx([trained[400], trained[450]])
    kept, _ = checkpoints.Store(screen.path / "checkpoints" / "branch_point").restore(400)
    assert checkpoints.checksum(kept["later"]["450"]) == checkpoints.checksum(
        run.checkpoint(1, 450).params()
    )


def test_matched_adamw_moves_as_far_as_muon_on_rows_that_its_pilot_never_saw(screen):
    moved = screen.to_frame().query("0 < update <= 100").groupby("arm").movement.mean()
    assert moved["matched_adamw"] == pytest.approx(moved["muon"], rel=0.15)
    assert moved["control"] != pytest.approx(moved["muon"], rel=0.3)


def test_a_levers_own_randomness_differs_by_order(screen):
    nudged = screen.to_frame().query("arm == 'nudge:size=0.001' and update == 0")
    assert nudged.nudge_distance.nunique() == 3


def test_a_borrowed_checkpoint_that_is_missing_is_refused_before_any_training(run, tmp_path):
    with pytest.raises(pj.UsageError, match=r"update=900\. Choices: 50, .* cap=900"):
        pj.branch_test(run, "swap_half:at=900", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_the_confirming_command_repeats_all_but_the_other_arms_and_the_orders(
    run, has_checkpoint, monkeypatch
):
    start = (
        {"checkpoint": run.path}
        if has_checkpoint
        else {"checkpoint": None, "experiment": tiny(**STUCK)}
    )
    settings = {
        "test.cap": 77,
        "test.stop": "decided",
        "evaluation.hold": 4,
        "test.fresh_optimizer": True,
    }
    arms = ["muon", "repeats:sightings=3+sharpen"]
    plan = specify_test(**start, arms=arms, settings=settings, orders=4, first_order=2, out=None)
    call = changed(plan.call, arms=arms[1:], orders=None, first_order=None)

    plans = []
    monkeypatch.setattr("plateau_jax.api.branch_test.run_test", lambda p, *_: plans.append(p))
    monkeypatch.setattr("plateau_jax.api.branch_test.BranchTest", lambda *_: None)
    eval(str(call), {"pj": pj, "experiment": start.get("experiment")})
    if has_checkpoint:  # a command, as a launcher would print it
        with using_terms(_FlagTerms()):
            typed = specify_test(**start, arms=arms[1:], settings=settings).call
        launch(monkeypatch, "branch_test", shlex.split(str(typed))[3:])
    assert len(plans) == 1 + has_checkpoint
    assert all(each.job == plan.job | {"arms": arms[1:], "orders": [1, 2, 3]} for each in plans)
