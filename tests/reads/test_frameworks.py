"""One model with the same weights, written unrolled, under JAX's wrappers, and in PyTorch."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from circuits import EXPERIMENT, circuit
from helpers import Driver, assert_same_path, branch, flat, ready

import plateau_jax as pj
from plateau_jax.engine.scoring import ORDINARY, evaluation_rows
from plateau_jax.reads import heads, lookup
from plateau_jax.reads.jax_model import JaxModel, as_rows
from plateau_jax.reads.quiz import find_questions

VOCAB, WIDTH, HEADS, SIZE = 16, 12, 4, 3  # two heads of keys and values serve the four
SHAPES = {"query": HEADS, "key": 2, "value": 2, "output": HEADS}
RANDOM = np.random.default_rng(0)
PARAMS = {name: RANDOM.normal(0, 0.4, (2, WIDTH, n * SIZE)) for name, n in SHAPES.items()}
PARAMS = {"layers": PARAMS, "embed": RANDOM.normal(size=(VOCAB, WIDTH))}
PARAMS = jax.tree.map(np.float32, PARAMS | {"positions": RANDOM.normal(size=(24, WIDTH))})
(ROWS,) = as_rows(evaluation_rows(EXPERIMENT)[ORDINARY])


def layer(x, own, attention=pj.dot_product_attention):
    q, k, v = ((x @ own[n]).reshape(*x.shape[:-1], -1, SIZE) for n in ("query", "key", "value"))
    return x + attention(q, k, v, is_causal=True).reshape(x.shape) @ own["output"]


def unrolled(layer, x, layers):
    for index in range(2):
        x = layer(x, jax.tree.map(lambda stack, index=index: stack[index], layers))
    return x


def scanned(layer, x, layers):
    return jax.lax.scan(lambda x, own: (jax.checkpoint(jax.jit(layer))(x, own), x), x, layers)[0]


def mapped(layer, x, layers):
    reverse = jax.tree.map(jnp.flipud, layers)
    one_row = lambda x: jax.lax.scan(lambda *a: (layer(*a), None), x, reverse, reverse=True)[0]  # noqa: E731
    return jax.jit(jax.vmap(one_row))(x)


@functools.cache
def experiment_of(stack, layer=layer):
    def apply(params, tokens):
        x = jnp.asarray(params["embed"])[tokens] + params["positions"][: tokens.shape[1]]
        return stack(layer, x, params["layers"]) @ params["embed"].T

    model = pj.Model.from_functions(lambda _: jax.tree.map(jnp.asarray, PARAMS), apply)
    return EXPERIMENT.with_parts(model=model)


@functools.cache
def reads_of(stack):
    model = JaxModel.of(experiment_of(stack)).holding(PARAMS)
    questions, _, _ = find_questions(ROWS, np.random.default_rng(0))
    reads = lookup.average(lookup.answer(model, questions), np.ones(len(questions.at), bool))
    on_rows = heads.score_heads(model, [heads.task_rows(ROWS)])
    at_random = heads.score_heads(model, [heads.repeated_tokens(VOCAB, 24)])
    names = ["previous_token", "induction", "random_previous_token", "random_induction"]
    return reads._asdict() | dict(zip(names, [*on_rows, *at_random], strict=True))


@pytest.mark.parametrize("stack", [scanned, mapped])
def test_the_reads_are_the_same_under_scan_remat_jit_and_vmap(stack):
    for name, expected in reads_of(unrolled).items():
        np.testing.assert_allclose(reads_of(stack)[name], expected, atol=1e-4, err_msg=name)


def test_an_attention_lever_trains_a_scanned_model_as_it_does_an_unrolled_one():
    weights = []
    for stack in (unrolled, scanned):
        experiment = experiment_of(stack)
        driver = Driver(experiment, [branch(1, *ready(experiment, "sharpen:fade=0"))])
        state, found = driver.run(5)
        assert found["score_gain"] == pytest.approx(4)
        weights.append(flat(state.params))
    assert_same_path(*weights, flat(PARAMS))
    assert len(experiment.hidden_matrices) == 4 and experiment.tapped_layers == [0, 1]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("window", [None, 2, (3, 1)])
def test_our_attention_and_its_gradient_are_jaxs(is_causal, window):
    q, k, v = (RANDOM.normal(size=(2, 6, n, 4)).astype("f4") for n in (4, 2, 2))
    bias, mask = RANDOM.normal(size=(1, 4, 6, 6)).astype("f4"), RANDOM.random((2, 1, 6, 6)) > 0.4

    def results(attention):
        options = {"scale": 0.3, "is_causal": is_causal, "local_window_size": window}
        if window == 2:
            options |= dict.fromkeys(
                ["query_seq_lengths", "key_value_seq_lengths"], jnp.array([6, 4])
            )
        call = lambda *qkv: attention(*qkv, bias, mask, **options)  # noqa: E731
        output, pull_back = jax.vjp(call, q, k, v)
        return flat([output, pull_back(output)])

    with jax.disable_jit():
        ours, theirs = map(results, (pj.dot_product_attention, jax.nn.dot_product_attention))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_attention_that_cannot_be_reached_says_why():
    def in_a_cond(x, own):
        return jax.lax.cond(x.sum() > 0, layer, layer, x, own)

    with pytest.raises(pj.UsageError, match="inside a cond"):
        _ = experiment_of(unrolled, in_a_cond).tapped_layers


@pytest.mark.parametrize("match", [False, True])
def test_a_circuit_built_by_hand_gets_its_scores(match):
    model = JaxModel.of(EXPERIMENT).holding(circuit(match, copy=True))
    previous_token, induction = heads.score_heads(model, [heads.task_rows(ROWS)])
    assert previous_token[0, 0] > 0.99 > 0.3 > previous_token[1, 0]
    assert induction[1, 0] > 0.99 if match else induction[1, 0] < 0.3


def in_pytorch(is_causal=True, is_fused=True):
    """Like nanoGPT, it returns a tuple with the logits of its last position."""
    torch = pytest.importorskip("torch")
    params = jax.tree.map(torch.tensor, PARAMS)

    def attention(q, k, v, **_):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        fused = torch.nn.functional.scaled_dot_product_attention
        return (fused(q, k, v, is_causal=is_causal, enable_gqa=True) if is_fused else q).transpose(
            1, 2
        )

    class Net(torch.nn.Module):
        def forward(self, tokens):
            x = params["embed"][tokens] + params["positions"][: tokens.shape[1]]
            x = unrolled(functools.partial(layer, attention=attention), x, params["layers"])
            return x[:, [-1]] @ params["embed"].T, None

    return Net()


@pytest.mark.guarantee
def test_the_reads_are_the_same_in_pytorch():
    model = in_pytorch()
    from plateau_jax import pytorch

    found = pytorch.reads(model, ROWS.tokens, ROWS.is_answer, ROWS.referent)
    found = found.join(pytorch.head_scores(model, vocab_size=VOCAB).add_prefix("random_"))
    assert model.training and found[["layer", "head"]].values.tolist()[5] == [1, 1]
    for name, expected in reads_of(unrolled).items():
        by_head = np.broadcast_to(np.reshape(expected, (*np.shape(expected), 1, 1)[:2]), (2, HEADS))
        np.testing.assert_allclose(found[name], by_head.ravel(), atol=1e-4, err_msg=name)


@pytest.mark.guarantee
def test_a_model_is_read_under_autocast_and_padding_and_is_left_as_it_was():
    torch = pytest.importorskip("torch")
    from plateau_jax import pytorch

    class Net(torch.nn.Module):
        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

        def forward(self, tokens):
            x = torch.eye(VOCAB)[tokens][:, None]
            mask = (
                torch.ones(2 * [tokens.shape[1]], dtype=bool).tril() & (tokens > 3)[:, None, None]
            )
            return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)[:, 0]

    net = Net()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        scores = pytorch.head_scores(net, vocab_size=VOCAB)
    assert scores.equals(pytorch.head_scores(net, vocab_size=VOCAB)) and not net.is_merged
    assert 0 < scores.previous_token[0] < 1


def test_the_tap_keeps_a_masked_diagonal_masked():
    is_visible = np.tri(4, k=-1, dtype=bool)
    weights = pj.tap(jnp.where(is_visible, 0.0, -jnp.inf)[None])[0]
    assert weights[2].tolist() == [0.5, 0.5, 0, 0] and weights[0].tolist() == [1, 0, 0, 0]


@pytest.mark.guarantee
def test_pytorchs_own_attention_layers_are_read():
    torch = pytest.importorskip("torch")
    from plateau_jax import pytorch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(VOCAB, 8)
            self.layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

        def forward(self, tokens):
            self.x = self.embed(tokens)
            self.mask = torch.nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
            return self.layer(self.x, self.mask)

    net = Net().eval()
    ours = pytorch.TorchModel(net).attention(ROWS.tokens)[:, 0]
    x, options = net.x, {"attn_mask": net.mask, "average_attn_weights": False}
    np.testing.assert_allclose(ours, net.layer.self_attn(x, x, x, **options)[1].detach(), atol=1e-5)


@pytest.mark.guarantee
@pytest.mark.parametrize(
    ("model", "referent", "message"),
    [
        ({"is_causal": False}, ROWS.referent, "is_causal=True"),
        ({"is_fused": False}, ROWS.referent, "never calls"),
        ({}, None, "referent"),
        ({}, 0 * ROWS.referent, "number of its key"),
        ({}, np.roll(ROWS.referent, 1, axis=1), "token to be predicted"),
    ],
)
def test_bad_input_gets_its_fix(model, referent, message):
    model = in_pytorch(**model)
    from plateau_jax import pytorch

    with pytest.raises(pj.UsageError, match=message):
        pytorch.reads(model, ROWS.tokens, ROWS.is_answer, referent)


@pytest.mark.guarantee
def test_a_trainers_checkpoints_are_scored_as_their_eager_attention_says(tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5}
    for step in (1000, 200):
        config = transformers.LlamaConfig(**sizes, attn_implementation="eager")
        model = transformers.LlamaForCausalLM(config)
        model.save_pretrained(tmp_path / "out" / f"checkpoint-{step}")
    scored = pj.heads(tmp_path / "out", out=tmp_path / "heads")
    table = pj.load(scored.path).to_frame("heads")
    assert table["update"].unique().tolist() == [200, 1000]
    assert (scored.path / "figures" / "history.png").exists()

    tokens = torch.tensor(heads.repeated_tokens(64, 100).tokens)
    maps = torch.stack(model(tokens, output_attentions=True).attentions).mean(1).detach().numpy()
    second = np.arange(50, 100)
    expected = maps[..., second, second - 49].mean(-1).ravel()
    np.testing.assert_allclose(table.induction[table["update"] == 200], expected, atol=1e-4)

    folder = tmp_path / "out" / "checkpoint-200"
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(pj.UsageError, match="lack weights"):
        pj.heads(folder, out=tmp_path / "heads")
    own_code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(config | own_code))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(pj.UsageError, match="no remote code"):
        pj.heads(folder, out=tmp_path / "heads")
    assert not (tmp_path / "ran").exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(pj.UsageError, match="safetensors file"):
        pj.heads(folder, out=tmp_path / "heads")


@pytest.mark.slow
def test_gpt2_has_the_published_heads(tmp_path):
    """As in Wang et al. (2022), Interpretability in the Wild."""
    transformers = pytest.importorskip("transformers")
    try:
        transformers.utils.cached_file("openai-community/gpt2", "model.safetensors")
    except OSError:
        pytest.skip("the model cannot be downloaded")
    table = pj.heads("openai-community/gpt2", out=tmp_path).to_frame().set_index(["layer", "head"])
    assert table.previous_token.idxmax() == (4, 11)
    assert {(5, 5), (6, 9)} <= {*table.induction.nlargest(5).index}
