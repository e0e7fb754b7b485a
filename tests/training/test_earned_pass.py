"""Tests from a user's own training that show nothing, and so must not pass."""

import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import table_model
from helpers import Driver, branch, contents, flat
from table_model import VOCAB

import plateau_jax as pj
from plateau_jax.training.spec import Spec

ADAM = optax.adam(0.005)


def gain(seen):
    return optax.tree.norm(seen.updates.final) / optax.tree.norm(seen.updates.untouched)


@dataclasses.dataclass(frozen=True)
class Longer(pj.Lever):
    """Its check asks for another dose than it gives, unless they are equal."""

    name = "longer"
    measures = (gain,)
    given: float = 4.0

    def update(self, updates, seen, now):
        return jax.tree.map(lambda step: self.given * step, updates), now.state

    def check(self, evidence, experiment):
        return [evidence.near(gain, 4, 0.01)]


@dataclasses.dataclass(frozen=True)
class Filter(pj.Lever):
    name = "filter"
    dose: float = 0.0

    def init(self, params, experiment):
        return jax.tree.map(jnp.zeros_like, params)

    def gradients(self, gradients, seen, now):
        slow = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, now.state, gradients)
        return jax.tree.map(lambda g, s: g + self.dose * s, gradients, slow), slow


@dataclasses.dataclass(frozen=True)
class Rounds(pj.Lever):
    name = "rounds"

    def update(self, updates, seen, now):
        return jax.tree.map(lambda step: step * (1 + 1e-5), updates), now.state


@dataclasses.dataclass(frozen=True)
class Penalty(pj.Lever):
    name = "penalty"

    def loss(self, added, seen, now):
        return added + jnp.square(seen.params["table"]).sum()


@dataclasses.dataclass(frozen=True)
class OneOrder(Longer):
    name = "one_order"

    def rows_key(self, key, now):
        return jax.random.fold_in(jax.random.key(0), now.clock)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def screen(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    saved, experiment = table_model.checkpoint(home, ADAM), table_model.experiment(ADAM)
    arms = [Longer(), Longer(6), Filter(), Filter(2), Rounds(), Penalty(), OneOrder()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        return pj.branch_test(saved, arms, experiment=experiment, out=home / "test")


def outcomes(run):
    return {verdict.arm: verdict.outcome for verdict in run.verdicts}


def test_only_a_lever_that_acted_at_its_dose_on_other_rows_passes(screen):
    found = outcomes(screen)
    assert (found["longer"], found["one_order"]) == ("pass", "inconclusive")
    idle = [arm for arm, outcome in found.items() if outcome == "not_delivered"]
    assert idle == ["longer:given=6", "filter", "rounds"]


def test_hooks_do_what_they_appear_to(screen):
    control, start = screen.params("control", 1), table_model.train(ADAM, range(10))
    np.testing.assert_array_equal(flat(screen.params("filter", 1)), flat(control))
    assert abs(screen.params("penalty", 1)["table"]).max() < 0.5 * abs(start[0]["table"]).max()

    def filtered(gradients, state, params):
        slow = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, state[0], gradients)
        steps, inner = ADAM.update(jax.tree.map(lambda g, s: g + 2 * s, gradients, slow), state[1])
        return steps, (slow, inner)

    state = jax.tree.map(np.zeros_like, start[0]), start[1]
    by_hand = optax.GradientTransformation(None, filtered)
    params, _ = table_model.train(by_hand, range(10, 110), (start[0], state), order=1)
    (rows,) = pj.engine.scoring.evaluation_rows(table_model.experiment(ADAM))[""]
    logits = table_model.apply(params, rows.tokens)[:, 0]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, rows.tokens[:, 1]).mean()
    logged = screen.to_frame().query("arm == 'filter:dose=2' and order == 1 and update == 100")
    assert logged.loss.item() == pytest.approx(float(loss), rel=1e-5)


def test_what_the_test_found_holds_by_every_way_of_judging_it_again(screen, tmp_path):
    screen.to_frame().to_csv("frame.csv")
    shutil.copy(screen.path / "metrics.jsonl", "copy.jsonl")
    for source in (screen, screen.path, screen.to_frame(), "frame.csv", "copy.jsonl"):
        judged = pj.judge(source, out=tmp_path / f"judged{len([*tmp_path.iterdir()])}")
        assert outcomes(judged) == outcomes(screen)
    assert outcomes(pj.judge(judged)) == outcomes(pj.pool([screen])) == outcomes(screen)
    assert pj.judge(screen).result == screen.result
    with pytest.raises(pj.UsageError, match="says that it was on"):
        pj.judge(screen, retention=400)


def test_a_run_folder_holds_no_path_from_the_home_folder(screen, monkeypatch):
    home = screen.path.parent
    monkeypatch.setenv("HOME", str(home))
    derived = pj.judge(screen.path), pj.pool([screen.path]), pj.diagnose(screen.path)
    for run in (screen, *derived):
        assert not [name for name, data in contents(run.path).items() if bytes(home) in data]
    assert screen.result["branch_point"]["run"] == "~/checkpoint"


def test_a_stretch_at_rate_0_is_no_wait_and_no_retention_check(tmp_path):
    schedule = optax.warmup_cosine_decay_schedule(0, 0.005, 5, 300)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    experiment = table_model.experiment(optimizer, learning_rate=schedule)
    arms, saved = "fresh_adamw:lr=0.005/0.05", table_model.checkpoint(tmp_path, optimizer)
    test = pj.branch_test(
        saved, arms, experiment=experiment, retention=400, settings={"test.fresh_optimizer": True}
    )
    itself, faster = test.verdicts
    assert (itself.outcome, faster.outcome) == ("not_delivered", "inconclusive")
    assert faster.cause == "still_in_wait"
    assert outcomes(pj.judge(test)) == outcomes(test)


def test_a_hook_that_edits_in_place_reaches_no_other_branch():
    @dataclasses.dataclass(frozen=True)
    class InPlace(pj.Lever):
        name = "in_place"

        def start(self, params, at):
            params["table"] *= 2
            return params

        def gradients(self, gradients, seen, now):
            gradients["bias"] *= 0
            seen.params["other"] *= 0
            return gradients

    driver = Driver(table_model.experiment(ADAM), [branch(1), branch(1, InPlace())])
    found, (params, _) = driver.run(5)[0].params, driver.shared
    expected, _ = table_model.train(ADAM, range(5), driver.shared, order=1)
    np.testing.assert_allclose(flat(found, 0), flat(expected), atol=1e-6)
    np.testing.assert_array_equal(found["bias"][1], params["bias"])


def test_a_second_copy_of_a_scheduled_optimizer_is_refused():
    optimizer = optax.adam(optax.linear_schedule(0, 0.01, 100))

    @dataclasses.dataclass(frozen=True)
    class Copy(pj.Lever):
        name = "copy"

        def init(self, params, experiment):
            return optimizer.init(params)

        def update(self, updates, seen, now):
            return optimizer.update(seen.gradients, now.state)

    with pytest.raises(pj.UsageError, match=r"would begin again.*`gradients`"):
        pj.branch_test(arms=Copy(), experiment=table_model.experiment(optimizer))


def test_a_measure_cannot_take_the_place_of_the_accuracy():
    def accuracy(seen):
        return seen.metrics["accuracy"]

    @dataclasses.dataclass(frozen=True)
    class Logs(Rounds):
        measures = (accuracy,)

    with pytest.raises(pj.UsageError, match="a measure called accuracy"):
        pj.branch_test(arms=Logs(), experiment=table_model.experiment(ADAM))


def rows_experiment(batch_size=64, **split):
    shown = np.arange(80) % VOCAB
    tokens = np.stack([shown, (shown + 1) % VOCAB, np.arange(80) // VOCAB], axis=1)
    task = pj.Task.from_rows(tokens, np.broadcast_to([0, 1, 0], tokens.shape), **split)
    return dataclasses.replace(table_model.experiment(ADAM), task=task, batch_size=batch_size)


def test_a_users_checkpoint_needs_their_split_and_whole_batches_are_one_run(tmp_path):
    saved, mask = table_model.checkpoint(tmp_path, ADAM), np.arange(80) >= 64
    with pytest.raises(pj.UsageError, match="held_out=MASK"):
        pj.branch_test(saved, Longer(), experiment=rows_experiment(held_out=16))
    experiment = rows_experiment(held_out=mask)
    assert set(experiment.task.held_out.tokens[:, 2]) == {4}
    assert set(experiment.task.training.tokens[:, 2]) == {0, 1, 2, 3}
    test = pj.branch_test(saved, Longer(), experiment=experiment)
    for run in (test, pj.judge(pd.read_json(test.path / "metrics.jsonl", lines=True))):
        (verdict,) = run.verdicts
        assert verdict.cause in ("too_many_copies", "no_test")


def test_accumulating_over_the_whole_data_set_is_one_order_too():
    def has_one_order(batches):
        experiment = rows_experiment(16, held_out=np.arange(80) >= 64)
        experiment = dataclasses.replace(experiment, optimizer=optax.MultiSteps(ADAM, batches))
        return Spec(experiment, [], {}, None, range(3)).has_one_order

    assert has_one_order(4) and not has_one_order(2)


def test_a_file_of_rows_can_state_its_split():
    tokens = np.arange(20).reshape(10, 2)
    is_answer = np.broadcast_to([False, True], tokens.shape)
    np.savez("rows.npz", tokens=tokens, is_answer=is_answer, is_held_out=np.arange(10) < 3)
    assert sorted(pj.Task.from_npz("rows.npz").held_out.tokens[:, 0]) == [0, 2, 4]
    with pytest.raises(pj.UsageError, match="10 bools"):
        pj.Task.from_rows(tokens, is_answer, held_out=[0, 1, 2])


def test_a_start_before_the_plateau_never_passes():
    experiment = table_model.experiment(ADAM).override({"baseline.checkpoint_every": 20})
    start = pj.train(experiment, seeds=[1], cap=20).checkpoint(1, 20)
    test = pj.branch_test(start, Longer())
    for run in (test, pj.judge(test.to_frame()), pj.pool([test])):
        (verdict,) = run.verdicts
        assert (verdict.outcome, verdict.separated) == ("inconclusive", True)
        assert "had not reached the plateau" in verdict.reason


def test_variables_that_are_not_parameters_are_restored_and_left_untrained(tmp_path):
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.codes = nnx.Variable(jax.random.normal(rngs.params(), (VOCAB, 8)))
            self.head = nnx.Linear(8, VOCAB, rngs=rngs)

        def __call__(self, tokens):
            return self.head(self.codes[tokens])

    net = Net(nnx.Rngs(5))
    experiment = dataclasses.replace(table_model.experiment(ADAM), model=pj.Model.from_nnx(Net))
    options = {"experiment": experiment, "orders": 1, "cap": 20, "retention": 0}
    whole = table_model.save(tmp_path / "whole", model=nnx.state(net))
    test = pj.branch_test(whole, "placebo", **options)
    (rows,) = pj.engine.scoring.evaluation_rows(experiment)[""]

    def loss():
        logits = net(rows.tokens)[:, 0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows.tokens[:, 1]).mean()

    losses = test.to_frame().query("arm == 'control'").loss.tolist()
    assert losses[0] == pytest.approx(float(loss()), rel=1e-5)
    nnx.update(net, test.params("control", 1))
    assert losses[-1] == pytest.approx(float(loss()), rel=1e-5) and losses[-1] < losses[0]
    assert pj.diagnose(test.path, experiment=experiment).diagnoses
    bare = table_model.save(tmp_path / "bare", model=nnx.state(net, nnx.Param))
    with pytest.raises(pj.UsageError, match="lacks a variable of the model: it has no codes"):
        pj.branch_test(bare, "placebo", **options)
