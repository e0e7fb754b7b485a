"""Orbax checkpoints that a user's own loop saved."""

import dataclasses

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from circuits import EXPERIMENT, circuit
from flax.training.train_state import TrainState
from helpers import flat, tiny

import plateau_jax as pj
from plateau_jax import keys
from plateau_jax.training.foreign_checkpoint import read_foreign

# The rate is zero until update 500, so any movement shows that the schedule went on from there.
LATE = dataclasses.replace(tiny(), optimizer=optax.adam(lambda count: 0.01 * (count >= 500)))


def fresh(experiment):
    return jax.device_get(jax.jit(experiment.init)(keys.root("seed")))


@pytest.fixture(scope="module")
def arrays():
    params, state = fresh(LATE)
    return params, jax.tree.map(lambda leaf: leaf + (1 if leaf.ndim else 500), state)


def save(path, tree):
    with ocp.StandardCheckpointer() as saver:
        saver.save(path, tree)
    return path


def test_a_train_state_gives_its_weights_moments_and_step(arrays, tmp_path):
    params, state = arrays
    whole = TrainState(500, None, params, LATE.optimizer, state)
    found = read_foreign(save(tmp_path / "c", whole), None, LATE)
    assert (found.update, found.has_optimizer) == (500, True)
    np.testing.assert_array_equal(flat(found.arrays), flat({"params": params, "optimizer": state}))


def test_a_managers_folder_gives_its_latest_step_or_the_named_one(arrays, tmp_path):
    with ocp.CheckpointManager(
        tmp_path, options=ocp.CheckpointManagerOptions(step_prefix="at")
    ) as manager:
        for step in (100, 200):
            scaled = jax.tree.map(lambda w, by=step: w * by, arrays[0])
            manager.save(step, args=ocp.args.StandardSave({"params": scaled}))
    for asked, step in ((None, 200), (100, 100)):
        found = read_foreign(tmp_path, asked, LATE)
        assert (found.update, found.has_optimizer) == (step, False)
        np.testing.assert_array_equal(flat(found.arrays["params"]), flat(arrays[0]) * step)
    with pytest.raises(pj.UsageError, match=r"no step 150. Choices: \[100, 200\]"):
        read_foreign(tmp_path, 150, LATE)


def test_bare_weights_need_their_step_and_the_schedule_goes_on_from_it(arrays, tmp_path):
    path = save(tmp_path / "weights", arrays[0])
    options = {"experiment": LATE, "orders": 1, "cap": 10, "retention": 0}
    with pytest.raises(pj.UsageError, match="does not say at which update"):
        pj.branch_test(path, "placebo", **options)
    for update, moves in ((480, False), (500, True)):
        out = tmp_path / f"from_{update}"
        test = pj.branch_test(f"{path}:update={update}", "placebo", out=out, **options)
        assert (flat(test.params("control", 1)) != flat(arrays[0])).any() == moves
    assert "fresh moments" in test._repr_html_() and "came with no curve" in test._repr_html_()
    read = pj.diagnose(test, settings={"reads.questions": 16}, out=tmp_path / "read").to_frame()
    assert read.forced_lead.notna().tolist() == [True] * 4


@pytest.mark.parametrize(
    ("saved_by", "cause"),
    [
        (
            {"model.width": 32},
            r"does not fit the model: .* has shape \(32,\), and should have \(16,\)",
        ),
        ({"model.layers": 2}, "the model has no place for its params/block_1"),
        (None, "does not fit the optimizer.*'test.fresh_optimizer': True"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(saved_by, cause, tmp_path):
    other = dataclasses.replace(LATE, optimizer=optax.sgd(0.1, momentum=0.9))
    params, state = fresh(LATE.override(saved_by) if saved_by else other)
    path = save(tmp_path / "7", {"params": params, "opt_state": state})
    with pytest.raises(pj.UsageError, match=cause):
        pj.branch_test(path, "placebo", experiment=LATE, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["state", "adam", "optimizer"])
def test_the_optimizers_state_is_found_under_any_name(name, arrays, tmp_path):
    found = read_foreign(save(tmp_path / "c", {"params": arrays[0], name: arrays[1]}), None, LATE)
    assert (found.update, found.has_optimizer) == (500, True)
    np.testing.assert_array_equal(flat(found.arrays["optimizer"]), flat(arrays[1]))


@pytest.mark.parametrize(
    ("saved_by", "stated"),
    [
        (LATE.optimizer, optax.adam(0.01)),
        (optax.chain(optax.clip(1.0), optax.adam(0.01)), optax.adam(0.01)),
        (optax.MultiSteps(optax.adam(0.01), 2), optax.adam(0.01)),
        (optax.adam(0.01), optax.sgd(0.01)),
    ],
)
def test_an_optimizer_that_is_only_a_part_of_the_saved_one_is_refused(
    saved_by, stated, arrays, tmp_path
):
    path = save(tmp_path / "7", {"params": arrays[0], "opt_state": saved_by.init(arrays[0])})
    with pytest.raises(pj.UsageError, match="does not fit the optimizer"):
        read_foreign(path, None, dataclasses.replace(LATE, optimizer=stated))


def test_a_saved_step_goes_before_a_folders_number_which_may_be_an_epoch(arrays, tmp_path):
    save(tmp_path / "3", {"params": arrays[0], "train_step": 30})
    assert [read_foreign(path, None, LATE).update for path in (tmp_path, tmp_path / "3")] == [
        30,
        30,
    ]


def test_linens_outer_key_may_be_kept(arrays, tmp_path):
    whole = {"params": arrays[0]}
    path = save(tmp_path / "7", {"params": whole, "opt_state": LATE.optimizer.init(whole)})
    assert read_foreign(path, None, LATE).has_optimizer


def test_weights_that_have_learned_the_task_are_refused(tmp_path):
    path = save(tmp_path / "7", circuit(True, True))
    with pytest.raises(pj.UsageError, match="it has taken off"):
        pj.branch_test(path, "placebo", experiment=EXPERIMENT)
