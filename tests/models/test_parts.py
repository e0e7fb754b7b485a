"""Which weights the levers act on, in models that are laid out as people lay them out."""

import dataclasses
import re

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Driver, branch

import plateau_jax as pj
from plateau_jax.levers.arms import read_arms, resolve_arms
from plateau_jax.levers.weights import put, take
from plateau_jax.models.base import by_path
from plateau_jax.training.validation import check_experiment

VOCAB, WIDTH, LAYERS = 12, 8, 2


def sample(key):
    tokens = jax.random.randint(key, (6,), 0, VOCAB)
    return jnp.append(tokens, tokens[2]), jnp.arange(7) == 6


def mix(*qkv):
    heads = [each.reshape(*each.shape[:2], 2, -1) for each in qkv]
    return jax.nn.dot_product_attention(*heads, is_causal=True).reshape(qkv[0].shape)


class Block(nn.Module):
    style: str

    @nn.compact
    def __call__(self, x, _=None):
        normed = nn.LayerNorm(name="ln")(x)
        if self.style == "flax":
            mask = nn.make_causal_mask(x[..., 0])
            return x + nn.MultiHeadDotProductAttention(2, name="attn")(normed, mask=mask), None
        if self.style == "fused":
            qkv = jnp.split(nn.Dense(3 * WIDTH, use_bias=False, name="c_attn")(normed), 3, -1)
        else:
            qkv = [nn.Dense(WIDTH, use_bias=False, name=name)(normed) for name in "qkv"]
        return x + nn.Dense(WIDTH, name="o" if self.style == "separate" else "c_proj")(
            mix(*qkv)
        ), None


class Net(nn.Module):
    style: str
    stacked: int | None = None

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCAB, WIDTH, name="table")(tokens)
        x += self.param("places", nn.initializers.normal(0.1), (7, WIDTH))[: tokens.shape[1]]
        if self.stacked is None:
            for layer in range(LAYERS):
                x, _ = Block(self.style, name=f"h_{layer}")(x)
        else:
            axes = {"variable_axes": {"params": self.stacked}, "split_rngs": {"params": True}}
            x, _ = nn.scan(nn.remat(Block), length=LAYERS, **axes)(self.style, name="h")(x, None)
        return nn.Dense(VOCAB + 4, name="last")(x)  # padded, so that its shape gives nothing away


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.table, self.last = (
            nnx.Embed(VOCAB, WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, VOCAB, rngs=rngs),
        )
        self.attn = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)

    def __call__(self, tokens):
        x = self.table(tokens)
        return self.last(x + self.attn(x, mask=nnx.make_causal_mask(tokens)))


def on_tokens(net, **parts):
    wrap = pj.Model.from_nnx if net is NnxNet else pj.Model.from_linen
    task = pj.Task.from_sampler(sample, VOCAB)
    return pj.Experiment(task, wrap(net, parts=parts), optax.adam(1e-3), 16, learning_rate=1e-3)


def under_muon(experiment, params=None):
    """Returns the weights before, and after one update of the control and of Muon."""
    (arm,) = resolve_arms(read_arms("muon", "branch_test"), experiment)
    driver = Driver(experiment, [branch(1), branch(1, *arm.levers)])
    if params is not None:
        driver.start = driver.program.shared_state(params, driver.shared[1])
    return jax.tree.map(np.asarray, driver.run(1)[0].params)


MODELS = {
    "separate": (Net("separate"), 8 * WIDTH**2),
    "fused": (Net("fused"), 8 * WIDTH**2),
    "scanned": (Net("fused", 0), 8 * WIDTH**2),
    "scanned on another axis, with Flax's kernels": (Net("flax", 1), 8 * WIDTH**2),
    "nnx": (NnxNet, 4 * WIDTH**2),
}


@pytest.mark.parametrize(("net", "size"), MODELS.values(), ids=list(MODELS))
def test_muon_moves_every_hidden_weight_and_no_other(net, size):
    experiment = on_tokens(net)
    assert experiment.parts.hidden_weights == size
    for path, (control, treated) in by_path(under_muon(experiment)).items():
        is_hidden = path.endswith("kernel") and not path.startswith("last")
        assert (control != treated).mean() == pytest.approx(float(is_hidden), abs=0.02), path


def test_a_scanned_model_gets_the_updates_of_the_unrolled_one():
    def stacked(params, axis):
        layers = [params[f"h_{layer}"] for layer in range(LAYERS)]
        rest = {name: value for name, value in params.items() if not name.startswith("h_")}
        return rest | {"h": jax.tree.map(lambda *each: np.stack(each, axis), *layers)}

    unrolled = on_tokens(Net("fused"))
    params = jax.device_get(unrolled.init(jax.random.key(1))[0])
    expected = stacked(under_muon(unrolled, params), axis=1)
    found = under_muon(on_tokens(Net("fused", 0)), stacked(params, axis=0))
    chex.assert_trees_all_close(found, expected, atol=2e-5)


def test_the_refusal_for_a_fused_kernel_has_the_parts_to_paste():
    arms = read_arms("half_rate:half=match", "branch_test")
    with pytest.raises(pj.UsageError, match="parts=") as refusal:
        resolve_arms(arms, on_tokens(Net("fused", 0)))
    experiment = on_tokens(Net("fused", 0), **eval(str(refusal.value).partition("parts=")[2]))
    resolve_arms(arms, experiment)
    params, _ = experiment.init(jax.random.key(0))
    zeros = jax.tree.map(jnp.zeros_like, take(params, experiment, "match"))
    kernel = put(params, experiment, "match", zeros)["h"]["c_attn"]["kernel"]
    assert not kernel[..., : 2 * WIDTH].any() and kernel[..., 2 * WIDTH :].all()
    copied = take(params, experiment, "copy").values()
    assert [matrix.shape for matrix in copied] == [(WIDTH, WIDTH)] * 2 * LAYERS


def on_images(init, apply, **parts):
    return pj.Experiment.from_loss(
        init,
        lambda params, batch, key: jnp.square(apply(params, batch)).mean(),
        sample=lambda key: jax.random.normal(key, (4, 4, 3)),
        optimizer=optax.adam(1e-3),
        metric=pj.Metric("loss", goal=0.0),
        parts=parts,
    )


def test_convolutions_and_equinox_layers_are_found_and_no_output_layer():
    net = nn.Sequential([nn.Conv(8, (3, 3)), nn.Conv(5, (2, 2)), nn.Dense(2)])
    linen = on_images(lambda key: net.init(key, jnp.zeros((1, 4, 4, 3))), net.apply)
    assert list(linen.hidden_matrices.values()) == [(27, 8), (32, 5)]
    equinox = on_images(
        lambda key: eqx.nn.MLP(48, 2, 6, 2, key=key),
        lambda mlp, x: jax.vmap(mlp)(x.reshape(-1, 48)),
    )
    assert list(equinox.hidden_matrices.values()) == [(6, 48), (6, 6)]


def test_what_no_trace_shows_is_asked_for():
    def init(key):
        return {"w": jax.random.normal(key, (2, 3, 3))}

    with pytest.raises(pj.UsageError, match=re.escape("parts={'hidden': '^(w)$'}")):
        resolve_arms(
            read_arms("muon:lr=1e-3", "train"), on_images(init, lambda p, x: x * p["w"].sum())
        )
    stated = on_images(init, lambda p, x: x * p["w"].sum(), hidden="w", stacked="w")
    assert [m.name for m in stated.parts.matrices["hidden"]] == ["w[0, :, :]", "w[1, :, :]"]
    with pytest.raises(pj.UsageError, match="'kernel' matches no matrix"):
        _ = on_images(init, lambda p, x: x, hidden="kernel").parts


def test_a_verdict_says_which_weights_and_what_share(tmp_path):
    experiment = on_tokens(Net("separate")).override({"evaluation.every": 2})
    start = pj.Start(*experiment.init(jax.random.key(0)), update=0)
    options = {"experiment": experiment, "orders": 1, "cap": 2, "retention": 0, "out": tmp_path}
    test = pj.branch_test(start, "half_rate:half=match", **options)
    (acted,) = test.verdicts[0].acted_on
    assert (acted.share, len(acted.weights)) == (0.5, 2 * LAYERS)
    assert "50% of the hidden weights: h_*/k/kernel, h_*/q/kernel" in " ".join(str(test).split())


def dropped(tokens, is_on):
    return nn.Dense(VOCAB)(nn.Dropout(0.5, deterministic=not is_on)(nn.Embed(VOCAB, 4)(tokens)))


class OwnFlag(nn.Module):
    @nn.compact
    def __call__(self, tokens, is_eval=True):
        return dropped(tokens, not is_eval)


class Field(nn.Module):
    deterministic: bool = True

    @nn.compact
    def __call__(self, tokens):
        return dropped(tokens, not self.deterministic)


class Keywords(nn.Module):
    @nn.compact
    def __call__(self, tokens, **flags):
        return dropped(tokens, flags.get("train", False))


@pytest.mark.parametrize(
    ("net", "training"),
    [
        (OwnFlag(), {"is_eval": False}),
        (Field(), {"deterministic": False}),
        (Keywords(), {"train": True}),
    ],
)
def test_dropout_that_is_never_on_is_refused_until_its_flag_is_stated(net, training):
    with pytest.raises(pj.UsageError, match="never on in training"):
        check_experiment(on_tokens(net))
    model = pj.Model.from_linen(net, training=training)
    check_experiment(dataclasses.replace(on_tokens(net), model=model))


def found_in(apply, parts=None, **shapes):
    shapes |= {"E": (VOCAB, WIDTH), "U": (WIDTH, VOCAB)}
    model = pj.Model.from_functions(
        lambda _: {name: jnp.ones(shape) for name, shape in shapes.items()},
        lambda p, tokens: apply(p, p["E"][tokens]) @ p["U"],
        parts=parts,
    )
    task = pj.Task.from_sampler(sample, VOCAB)
    return pj.Experiment(task=task, model=model, optimizer=optax.adam(1e-3)).parts


def recurrent(p, x):
    def step(h, x):
        return (h := jnp.tanh(h @ p["a"] + x @ p["b"])), h

    return jax.lax.scan(step, jnp.zeros(x[:, 0].shape), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def experts(p, x):
    return jnp.einsum("bld,bldf->blf", x, p["a"][(x @ p["b"]).argmax(-1) % 2])


SQUARE = (WIDTH, WIDTH)


@pytest.mark.parametrize(
    ("apply", "a", "count"),
    [
        (recurrent, SQUARE, 2),
        (experts, (2, *SQUARE), 3),
        (lambda p, x: x @ (p["a"] @ p["b"]), SQUARE, 2),
    ],
)
def test_recurrent_routed_and_factored_matrices_are_hidden(apply, a, count):
    found = found_in(apply, a=a, b=SQUARE)
    assert len(found.matrices["hidden"]) == count and "hidden" not in found.doubts


def test_a_product_that_is_written_out_is_asked_about_and_a_subset_is_no_whole():
    def apply(p, x):
        return (x[..., None] * p["a"]).sum(-2) @ p["membrane"] @ p["c"]

    shapes = dict.fromkeys(("a", "membrane", "c"), SQUARE)
    assert "^(a|c|membrane)$" in found_in(apply, **shapes).doubts["hidden"]
    found = found_in(apply, {"hidden": "^a[:2]"}, **shapes)
    assert [m.shape for m in found.matrices["hidden"]] == [(2, WIDTH)]
    assert found.hidden_weights == 3 * WIDTH**2


def test_the_halves_are_found_by_their_use_whatever_their_names():
    def apply(p, x):
        return mix(x @ p["a"], x @ p["b"], x @ p["key"]) @ p["d"] @ p["out"]

    found = found_in(apply, **dict.fromkeys(("a", "b", "key", "d", "out"), SQUARE)).matrices
    assert [[m.path for m in found[half]] for half in ("match", "copy")] == [
        ["a", "b"],
        ["d", "key"],
    ]
