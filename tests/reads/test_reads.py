"""The two reads, on circuits whose answers are known and against a slow NumPy model."""

import itertools

import jax
import numpy as np
import pytest
from circuits import EXPERIMENT, circuit
from helpers import tiny

from plateau_jax.reads.jax_model import JaxModel, draw_quiz
from plateau_jax.reads.lookup import read_quiz

CASES = list(itertools.product([False, True], repeat=2))  # whether it matches, and copies


def read_each(experiment, quiz, weights):
    model = JaxModel.of(experiment)
    return [read_quiz(model.holding(params), quiz) for params in weights]


@pytest.fixture(scope="module")
def circuits():
    weights = (circuit(match, copy) for match, copy in CASES)
    readings = read_each(EXPERIMENT, draw_quiz(EXPERIMENT, 256), weights)
    return {case: reading["all"].reported for case, reading in zip(CASES, readings, strict=True)}


@pytest.mark.parametrize(("match", "copy"), CASES)
def test_each_read_sees_its_own_half_and_not_the_other(circuits, match, copy):
    reads = circuits[match, copy]
    for attention in (reads.match[1, 0], reads.preference[1, 0]):
        assert attention > 10 if match else attention == pytest.approx(0, abs=0.1)
    assert reads.forced_lead[1] > 6 if copy else reads.forced_lead[1] == 0
    assert reads.ordinary_lead > 6 if match and copy else abs(reads.ordinary_lead) < 0.5
    assert reads.wrong_lead[1] == pytest.approx(reads.forced_lead[1], rel=0.01)
    assert reads.keys_lead[1] == 0
    assert reads.candidate_share == copy


def slow_pass(params, model, tokens, forced_layer=None, allowed=None):
    """The last token's logits and attention, a head and a position at a time, in float64."""

    def norm(x, part):
        return part["scale"] * x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6)

    def rotate(x, position):
        half = len(x) // 2
        turn = np.exp(1j * position * model.rotary_base ** (-np.arange(half) / half))
        return (x[:half] + 1j * x[half:]) * turn

    x, attention = params["embed"]["embedding"][tokens].astype(float), []
    for layer in range(model.layers):
        block = params[f"block_{layer}"]
        q, k, v = (
            (norm(x, block["attention_norm"]) @ block[name]["kernel"]).reshape(
                len(x), model.heads, -1
            )
            for name in ("query", "key", "value")
        )
        q, k, read = norm(q, block["query_norm"]), norm(k, block["key_norm"]), np.zeros_like(v)
        for head in range(model.heads):
            keys = np.array([rotate(k[at, head], at) for at in range(len(x))])
            for at in range(len(x)):
                seen = allowed if (layer, at) == (forced_layer, len(x) - 1) else range(at + 1)
                scores = (keys[seen].conj() @ rotate(q[at, head], at)).real / np.sqrt(q.shape[-1])
                weights = np.exp(scores) / np.exp(scores).sum()
                read[at, head] = weights @ v[seen, head]
            attention.append(weights)
        x = x + read.reshape(x.shape) @ block["output"]["kernel"]
        gate, up = (
            norm(x, block["mlp_norm"]) @ block[f"mlp_{n}"]["kernel"] for n in ("gate", "up")
        )
        x = x + (gate / (1 + np.exp(-gate)) * up) @ block["mlp_down"]["kernel"]
    return norm(x[-1], params["final_norm"]) @ params["unembed"]["kernel"], attention


def slow_reads(params, experiment, row, at, wrong):
    """One question's reads. Its candidates and sources are found from the tokens alone."""
    tokens, task = row[: at + 1], experiment.task
    if task.name == "mqar":
        values = list(range(1, at, 2))
        sources = [place for place in values if tokens[place - 1] == tokens[at]]
    else:
        values = [place for place in range(at) if tokens[place] < task.names]
        sources = [place for place in values if tokens[place] == row[at + 1]]
    shown, answer, decoy = sorted(set(tokens[values])), row[at + 1], tokens[wrong[0]]
    assert decoy != answer and set(wrong) <= set(values) and set(tokens[wrong]) == {decoy}

    def lead(logits, token):
        return logits[token] - np.mean([logits[other] for other in shown if other != token])

    def force(places):
        layers = range(experiment.model.layers)
        return [slow_pass(params, experiment.model, tokens, layer, places)[0] for layer in layers]

    def attention_on(places):
        return [weights[places].mean() for weights in attention]

    logits, attention = slow_pass(params, experiment.model, tokens)
    everywhere, forced = range(at + 1), force(sources)
    return {
        "candidate_share": logits.argmax() in shown,
        "ordinary_lead": lead(logits, answer),
        "forced_lead": [lead(each, answer) for each in forced],
        "wrong_lead": [lead(each, decoy) for each in force(wrong)],
        "keys_lead": [lead(e, answer) for e in force([p for p in everywhere if p not in values])],
        "variance": [each[shown].var() for each in forced],
        "source": attention_on(sources),
        "others": attention_on([place for place in everywhere if place not in sources]),
        "rivals": attention_on([place for place in values if place not in sources]),
    }


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("mqar", {"task.values": 4}),  # keys often share a value, which is then no source
        ("graded", {"task.entity_mix": [(2, 3, 1), (5, 5, 1)], "task.description_length": 2}),
    ],
)
def test_every_read_agrees_with_numpy_forcing_one_question_at_a_time(task, settings):
    experiment = tiny(task, **settings, **{"model.layers": 2, "model.mlp_ratio": 2})
    random, quiz = np.random.default_rng(0), draw_quiz(experiment, 8)
    params = jax.tree.map(
        lambda w: random.normal(w.ndim == 1, 0.3, w.shape).astype("f4"), experiment.shapes[0]
    )
    (reading,) = read_each(experiment, quiz, [params])
    asked = [each for part in quiz.parts for each in zip(*part[:2], part.is_wrong, strict=True)]
    slow = [slow_reads(params, experiment, r, at, np.flatnonzero(w)) for r, at, w in asked]
    assert list(reading) == (["all"] if task == "mqar" else ["restatement", "verbatim"])
    for kind, is_reported in itertools.product(reading, [True, False]):
        among = np.flatnonzero((quiz.kinds == kind) & (quiz.is_reported == is_reported))
        mean = {name: np.mean([slow[i][name] for i in among], axis=0) for name in slow[0]}
        mean["scaled_lead"] = mean["forced_lead"] / np.sqrt(mean["variance"])
        mean["match"] = np.log(mean["source"] / mean["others"])
        mean["preference"] = np.log(mean["source"] / mean["rivals"])
        for name, read in reading[kind][not is_reported]._asdict().items():
            np.testing.assert_allclose(np.ravel(read), mean[name], atol=2e-5, err_msg=name)


def test_the_layer_is_chosen_on_other_rows_and_kinds_are_what_the_tokens_show():
    experiment = tiny("graded")
    quiz = draw_quiz(experiment, 64)
    (part,) = quiz.parts
    sides = [{row.tobytes() for row in part.tokens[quiz.is_reported == s]} for s in (True, False)]
    assert not sides[0] & sides[1] and quiz.is_reported.sum() == 128
    is_repeated = [row[at] in row[:at] for row, at in zip(part.tokens, part.at, strict=True)]
    assert is_repeated == (quiz.kinds == "verbatim").tolist()
    assert quiz.guess_share == 6 / 32
