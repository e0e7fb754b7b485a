import dataclasses
import pathlib
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

import plateau_jax as pj
from plateau_jax.engine.scoring import plain_gradient, score
from plateau_jax.models import kernels
from plateau_jax.models.base import Block
from plateau_jax.models.tap import attend
from plateau_jax.tasks.base import Rows


def oracle(name):
    stored = np.load(pathlib.Path(__file__).parents[1] / "oracles" / f"{name}.npz")
    tree = traverse_util.unflatten_dict(dict(stored), sep="/")
    return pj.Transformer(*stored["sizes"].tolist()), tree


def oracle_batch(stored):
    scored = stored["scored"]
    # Only the scored positions get logits here, while PyTorch computed them all.
    slots = np.argsort(~scored, axis=1, kind="stable")[:, : scored.sum(axis=1).max()]
    # Two blocks with unequal numbers of scored tokens must still weigh every token alike.
    rows = Rows(stored["tokens"], None, scored, scored, slots, None, None, {})
    return tuple(jax.tree.map(lambda a, s=s: a[s], rows) for s in (slice(1), slice(1, None)))


@pytest.fixture(params=["cpu", "default"])
def platform(request, monkeypatch):
    """Takes the forms written for a CPU, or those for a GPU, on whatever device there is."""

    def choose(*arguments, **forms):
        return forms[request.param](*arguments)

    monkeypatch.setattr(jax.lax, "platform_dependent", choose)
    monkeypatch.setattr(kernels, "_SMALL_TABLE", 15)  # so that each kind of lookup is in use


def differentiate(way, model, params, batch, dtype="float32"):
    experiment = types.SimpleNamespace(model=model, compute_type=dtype)

    def tapped(params):
        return score(params, model, batch, lambda _, scores: attend(scores), dtype)["metrics"][
            "loss"
        ]

    def untapped(params):
        chunk = 20 if way == "in chunks" else None
        gradients, metrics = plain_gradient(params, experiment, batch, chunk)
        return metrics["loss"], gradients

    with jax.default_matmul_precision("float32"):
        return jax.jit(jax.value_and_grad(tapped) if way == "tapped" else untapped)(params)


@pytest.mark.parametrize(
    ("name", "way"), [("swiglu", "tapped"), ("swiglu", "in chunks"), ("low_rank", "whole")]
)
def test_loss_and_gradients_match_pytorch(name, way, platform):
    model, stored = oracle(name)
    loss, gradients = differentiate(way, model, stored["params"], oracle_batch(stored))
    assert float(loss) == pytest.approx(float(stored["loss"]), rel=1e-5)
    # The tolerance is relative to each array's largest entry.
    largest = jax.tree.map(lambda exact: abs(exact).max(), stored["gradients"])
    ours = jax.tree.map(np.divide, gradients, largest)
    theirs = jax.tree.map(np.divide, stored["gradients"], largest)
    chex.assert_trees_all_close(ours, theirs, rtol=1e-7, atol=1e-4)


@pytest.mark.parametrize("way", ["tapped", "whole"])
def test_bfloat16_gives_the_loss_and_gradients_of_float32_up_to_its_rounding(way, platform):
    model, stored = oracle("swiglu")
    loss, gradients = differentiate(way, model, stored["params"], oracle_batch(stored), "bfloat16")
    assert loss.dtype == np.float32 and float(loss) == pytest.approx(stored["loss"], rel=3e-3)
    for ours, exact in zip(*map(jax.tree.leaves, (gradients, stored["gradients"])), strict=True):
        error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
        assert ours.dtype == np.float32 and 1e-4 < error < 0.06


def test_rows_of_several_lengths_give_the_logits_of_each_alone():
    model, stored = oracle("swiglu")
    tokens, params = stored["tokens"], stored["params"]
    blocks = [Block(tokens[:2, :5], np.array([[4], [1]])), Block(tokens[2:], tokens[2:, :3] % 14)]
    with jax.default_matmul_precision("float32"):
        together = jax.jit(lambda: model.forward(model.prepare(params, "float32", 0), blocks))()
        alone = [jax.jit(model.logits)(params, block.tokens, block.at) for block in blocks]
    np.testing.assert_allclose(together.ravel(), np.concatenate(alone, axis=None), atol=1e-4)


@pytest.mark.parametrize(("count", "size"), [(1, 3), (16, 2), (37, 5), (40, 200)])
def test_rows_are_summed_by_index_as_numpy_sums_them(count, size):
    random, add_up = np.random.default_rng(0), jax.jit(kernels.sum_by_index, static_argnums=(2, 3))
    for _ in range(20):
        rows, index = random.normal(size=(count, 3)), random.integers(size, size=count)
        expected = np.zeros((size, 3))
        np.add.at(expected, index, rows)
        with jax.default_matmul_precision("float32"):
            np.testing.assert_allclose(add_up(rows, index, size, 4), expected, atol=1e-5)


def test_a_first_layer_by_token_gives_the_logits_of_one_by_position():
    model, stored = oracle("swiglu")
    tokens = stored["tokens"]  # six rows have over twice the vocabulary's tokens, and one has not
    at, logits = np.indices(tokens.shape)[1], jax.jit(model.logits)
    with jax.default_matmul_precision("float32"):
        alone = [logits(stored["params"], row[None], at[:1])[0] for row in tokens]
        np.testing.assert_allclose(logits(stored["params"], tokens, at), alone, atol=1e-4)


def test_learned_positions_give_the_logits_of_numpy():
    model = pj.Transformer(1, 8, 1, mlp_ratio=0, init_std=0.5, learned_positions=6)
    params = jax.jit(lambda: model.init(jax.random.key(0), 5, 5))()
    w = {path[-2]: np.array(leaf) for path, leaf in traverse_util.flatten_dict(params).items()}

    def norm(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    tokens = np.array([3, 1, 3, 0])
    x = w["embed"][tokens] + w["positions"][:4]
    q, k, v = (norm(x) @ w[name] for name in ("query", "key", "value"))
    weights = np.tril(np.exp(norm(q) @ norm(k).T / np.sqrt(8)))
    x += weights / weights.sum(-1, keepdims=True) @ v @ w["output"]
    with jax.default_matmul_precision("float32"):
        ours = jax.jit(model.logits)(params, tokens[None], np.arange(4)[None])
    np.testing.assert_allclose(ours[0], norm(x) @ w["unembed"], atol=1e-4)


def test_fresh_weights_have_the_stated_sizes():
    params = jax.jit(lambda: pj.Transformer(layers=1).init(jax.random.key(0), 300, 256))()
    for path, leaf in traverse_util.flatten_dict(params).items():
        if path[-1] == "scale":
            assert (leaf == 1).all()
        else:
            assert path[-1] != "bias" and float(leaf.std()) == pytest.approx(0.02, rel=0.03)
    assert params["unembed"]["kernel"].shape == (128, 256)


def test_the_tap_sees_each_layer_and_its_weights_are_used():
    model, stored = oracle("swiglu")
    tokens, at = stored["tokens"][:2], np.array([[3, 9], [5, 13]])
    seen = []

    def only_self(scores):
        seen.append((scores.layer, scores.values.shape))
        is_self = jnp.arange(tokens.shape[1]) == scores.queries[:, None, :, None]
        return attend(scores._replace(visible=is_self))

    logits = jax.jit(model.logits, static_argnums=3)
    others_changed = np.where((np.arange(14) == at[:, :, None]).any(axis=1), tokens, 0)
    blinded = [logits(stored["params"], t, at, only_self) for t in (tokens, others_changed)]
    seeing = [logits(stored["params"], t, at, attend) for t in (tokens, others_changed)]
    assert seen == [(0, (2, 2, 14, 14)), (1, (2, 2, 2, 14))]
    np.testing.assert_array_equal(*blinded)
    assert not np.allclose(*seeing, atol=0.01)


def test_hidden_matrices_are_chosen_by_role_even_when_the_width_equals_the_vocabulary():
    names = set(pj.preset("graded", "small").hidden_matrices)
    roles = ("query", "key", "value", "output")
    assert names == {f"block_{layer}/{role}/kernel" for layer in (0, 1) for role in roles}


def test_tied_embeddings_are_an_untied_model_whose_two_gradients_add_up():
    untied, stored = oracle("swiglu")
    batch = oracle_batch(stored)
    params = {name: part for name, part in stored["params"].items() if name != "unembed"}
    copied = params | {"unembed": {"kernel": params["embed"]["embedding"].T}}
    tied = dataclasses.replace(untied, tied_embeddings=True)
    assert tied.init(jax.random.key(0), 8, 4).keys() == params.keys()
    expected_loss, apart = differentiate("tapped", untied, copied, batch)
    loss, shared = differentiate("in chunks", tied, params, batch)
    assert float(loss) == pytest.approx(float(expected_loss), rel=1e-5)
    both = apart["embed"]["embedding"] + apart["unembed"]["kernel"].T
    np.testing.assert_allclose(shared["embed"]["embedding"], both, atol=1e-5)
