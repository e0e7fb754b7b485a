import dataclasses

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Driver, assert_same_path, branch, flat, tiny
from hypothesis import given
from hypothesis import strategies as st

import plateau_jax as pj
from plateau_jax import keys
from plateau_jax.engine import advance
from plateau_jax.engine.advance import Tiles
from plateau_jax.engine.checkpoints import select
from plateau_jax.engine.program import Program
from plateau_jax.engine.scoring import evaluation_rows
from plateau_jax.models.base import Model

SIX = [branch(o, *levers) for levers in ((), (pj.levers.Muon(lr=3e-3),)) for o in (1, 2, 3)]


@pytest.fixture(scope="module")
def step_vmap_widths():
    """The width of each `vmap` around the step. The fixture `wide` fills it in."""
    return []


@pytest.fixture(scope="module")
def wide(step_vmap_widths):
    """Six branches in one tile. It fails if the step is traced twice, whatever is live or on."""
    chex.clear_trace_counter()
    step_once = chex.assert_max_traces(advance.step, n=1)
    vmap = jax.vmap
    open_widths = []

    def measuring_step(*args):
        step_vmap_widths.extend(open_widths)
        return step_once(*args)

    def measuring_vmap(function, *args, **kwargs):
        def mapped(*inputs):
            open_widths.append(len(jax.tree.leaves(inputs)[0]))
            result = vmap(function, *args, **kwargs)(*inputs)
            open_widths.pop()
            return result

        return mapped

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(advance, "step", measuring_step)
        patch.setattr(jax, "vmap", measuring_vmap)
        driver = Driver(tiny(tile_width=6), SIX)
        for treated, live in ((True, True), (False, True), (True, [True, False] * 3)):
            driver.run(3, treated=treated, live=live)
    return driver


@pytest.fixture(scope="module")
def narrow():
    return Driver(tiny(tile_width=1), SIX, block=5)


def test_six_branches_are_one_vmap_of_a_step_that_is_traced_once(wide, step_vmap_widths):
    assert step_vmap_widths == [6]


def test_a_gpu_takes_the_usual_six_branches_as_one_tile_and_a_cpu_one_a_core():
    assert Tiles([range(6)], devices=1, width=None, is_cpu=False).widths == [6]
    on_cpu = Tiles([range(6)], devices=4, width=None, is_cpu=True)
    assert (on_cpu.widths, on_cpu.devices) == ([1], 4)


def test_a_batched_branch_matches_the_same_branch_alone(wide, narrow):
    start = flat(wide.shared[0])
    alone, alone_metrics = Driver(tiny(), SIX[4:5]).run(20)
    for driver in (wide, narrow):
        state, metrics = driver.run(20)
        assert_same_path(flat(state.params, 4), flat(alone.params, 0), start)
        assert metrics["loss"][4] == pytest.approx(alone_metrics["loss"][0], rel=1e-4)
        assert len({flat(state.params, index).tobytes() for index in range(6)}) == 6


@pytest.mark.parametrize("layout", ["wide", "narrow"])
def test_cutting_a_run_into_calls_changes_no_bit(layout, request):
    driver = request.getfixturevalue(layout)
    whole = driver.run(20)
    first, _ = driver.run(5, due=False)
    chex.assert_trees_all_equal(driver.run(15, first, clock=5), whole)


@pytest.mark.parametrize("layout", ["wide", "narrow"])
def test_a_finished_branch_keeps_its_weights_and_disturbs_no_other(layout, request):
    driver, live = request.getfixturevalue(layout), np.array([True, False] * 3)
    everyone, some = driver.run(10)[0], driver.run(10, live=live)[0]
    for index in range(6):
        expected = everyone if live[index] else driver.start
        chex.assert_trees_all_equal(select(some, index), select(expected, index))


@pytest.mark.parametrize("layout", ["wide", "narrow"])
def test_a_diverged_branch_is_flagged_and_disturbs_no_other(layout, request):
    driver = request.getfixturevalue(layout)
    poisoned = jax.tree.map(np.array, driver.start)
    poisoned.params["unembed"]["kernel"][3] = np.nan
    for array in jax.tree.leaves(poisoned.levers):
        array[0] = np.nan  # behind a control's closed gate
    (state, metrics), (healthy, _) = driver.run(10, poisoned), driver.run(10)
    assert metrics["diverged"].tolist() == [False, False, False, True, False, False]
    for index in (0, 1, 2, 4, 5):
        chex.assert_trees_all_equal(select(state.params, index), select(healthy.params, index))


def test_the_experiments_optimizer_stays_warm_under_an_optimizer_lever(narrow):
    state, _ = narrow.run(5)
    adam = state.optimizer[0]
    assert adam.count.tolist() == [5] * 6
    assert (adam.nu["block_0"]["value"]["kernel"][3] > 0).all()


def test_the_state_is_donated(narrow):
    placed, everyone = narrow.program.place(narrow.start), np.ones(6, bool)
    narrow.program.advance(placed, 0, 5, is_live=everyone, is_treated=everyone, is_due=everyone)
    assert all(array.is_deleted() for array in jax.tree.leaves(placed[0].params))


def test_evaluation_matches_numpy_on_the_whole_set():
    experiment = tiny("graded", **{"task.reported_buckets": [(2, 3)]})
    state, metrics = Driver(experiment, [branch(1)]).run(60)
    params = select(state.params, 0)
    for suffix, (rows,) in evaluation_rows(experiment).items():
        everywhere = np.indices(rows.tokens.shape)[1]
        logits = np.asarray(jax.jit(experiment.model.logits)(params, rows.tokens, everywhere))
        is_right = logits[:, :-1].argmax(axis=-1) == rows.tokens[:, 1:]
        for kind, mask in rows.kinds.items():
            expected = is_right[(rows.is_answer & mask)[:, 1:]].mean()
            assert metrics[f"{kind}_accuracy_{suffix}".rstrip("_")][0] == pytest.approx(expected)
    assert metrics["accuracy"] == metrics["restatement_accuracy"] > 0


def test_a_hook_or_a_measure_that_returns_another_shape_is_named():
    class FirstRow(pj.Lever):
        name = "first_row"

        def start(self, params, at):
            return jax.tree.map(lambda array: array[:1], params)

    def both_losses(seen):
        return jnp.stack([seen.metrics["loss"], seen.added_loss])

    with pytest.raises(pj.UsageError, match="hook of first_row returns another structure or shape"):
        Program(tiny(), [branch(1, FirstRow())]).rehearse()
    with pytest.raises(pj.UsageError, match="measure both_losses returns an array"):
        Program(tiny(), [branch(1)], measures=[both_losses]).rehearse()


class Foreign(Model):
    """Flax's own attention, with its 3-D kernels and biases, and no tap."""

    class Network(nn.Module):
        vocab_size: int

        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(self.vocab_size, 12)(tokens)
            x += nn.MultiHeadDotProductAttention(2, qkv_features=8)(
                x, mask=nn.make_causal_mask(tokens)
            )
            return nn.Dense(self.vocab_size)(nn.LayerNorm()(nn.tanh(nn.Dense(20, name="mlp")(x))))

    def init(self, key, vocab_size, output_size):
        return self.Network(vocab_size).init(key, jnp.zeros((1, 2), int))

    def logits(self, params, tokens, at, tap=None):
        return jnp.take_along_axis(self.Network(32).apply(params, tokens), at[..., None], axis=1)


def test_a_foreign_model_and_a_schedule_match_a_plain_loop():
    rate = optax.linear_schedule(0.0, 0.5, 8)
    optimizer = optax.sgd(rate, momentum=0.9)
    experiment = dataclasses.replace(
        tiny(), model=Foreign(), optimizer=optimizer, learning_rate=rate
    )
    muon = pj.levers.Muon(lr=1e-2).resolve(experiment)
    driver = Driver(experiment, [branch(2), branch(2, muon)], first_update=100)
    state, metrics = driver.run(12)

    @jax.jit
    def plain_step(params, optimizer_state, update):
        key = keys.stream(jax.random.fold_in(keys.root("order", 2), update), "rows")
        (rows,) = experiment.task.draw(key, 16, experiment.task.knobs())

        def loss(params):
            logits = Foreign.Network(32).apply(params, rows.tokens)[:, :-1]
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, rows.tokens[:, 1:])
            return losses.mean(where=rows.is_answer[:, 1:])

        updates, optimizer_state = optimizer.update(jax.grad(loss)(params), optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state

    plain = driver.shared
    with jax.default_matmul_precision("float32"):
        for update in range(100, 112):
            plain = plain_step(*plain, update)
    assert_same_path(flat(state.params, 0), flat(plain[0]), flat(driver.shared[0]))

    attention = "params/MultiHeadDotProductAttention_0"
    taken = {f"{attention}/{name}/kernel": (12, 8) for name in ("query", "key", "value")}
    taken |= {f"{attention}/out/kernel": (8, 12), "params/mlp/kernel": (12, 20)}
    assert experiment.hidden_matrices == taken
    assert metrics["step_evenness"][1] > 1.5 * metrics["step_evenness"][0]


@given(
    group_of=st.lists(st.integers(0, 2), min_size=1, max_size=30),
    devices=st.integers(1, 5),
    width=st.none() | st.integers(1, 7),
    is_cpu=st.booleans(),
)
def test_every_branch_has_exactly_one_seat(group_of, devices, width, is_cpu):
    groups = [np.flatnonzero(np.equal(group_of, group)) for group in set(group_of)]
    tiles, branches = Tiles(groups, devices, width, is_cpu=is_cpu), np.arange(len(group_of))
    seated, is_real = tiles.split(branches), tiles.split_flags(branches >= 0)
    np.testing.assert_array_equal(tiles.join(seated), branches)
    for group, seats, real in zip(groups, seated, is_real, strict=True):
        assert sorted(seats[real]) == group.tolist() and len(seats) % tiles.devices == 0
    load = sum(real.any(axis=1).reshape(tiles.devices, -1).sum(axis=1) for real in is_real)
    assert load.max() - load.min() <= 1
