"""`zoology_mqar`: its layout, its levels, and the folders that its earlier form left behind."""

import dataclasses
import functools
import pathlib
import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import contents
from scipy import stats

import plateau_jax as pj
from plateau_jax import keys
from plateau_jax.engine.scoring import score
from plateau_jax.levers.attention import source_surprise
from plateau_jax.reads.jax_model import draw_quiz
from plateau_jax.training.sources import plateau_of

# A train run of the earlier task, without its checkpoints. It cannot be made again.
RETIRED = pathlib.Path(__file__).with_name("retired_zoology")
REFUSAL = "an earlier zoology_mqar.*cannot go on or be branched from"


@functools.cache
def draw(task, count, noise=1.0):
    (rows,) = jax.jit(lambda: task.draw(keys.root("rows"), count, {"noise": noise}))()
    return jax.tree.map(np.asarray, rows)


def at_answers(array, rows):
    return np.take_along_axis(array, rows.slots, axis=1)


@pytest.mark.parametrize(("vocab", "length", "pairs"), [(256, 64, 4), (11, 16, 4), (8192, 64, 16)])
def test_distinct_pairs_come_first_and_then_each_key_is_asked_once(vocab, length, pairs):
    rows = draw(pj.zoology_mqar(vocab, length, pairs), 64, noise=0.0)
    assert rows.inputs.shape == (64, length)
    for inputs, targets, is_answer in zip(rows.inputs, rows.tokens, rows.is_answer, strict=True):
        shown = dict(inputs[: 2 * pairs].reshape(pairs, 2))
        assert len(shown) == len(set(shown.values())) == pairs
        assert 0 < min(shown) <= max(shown) < vocab // 2 <= min(shown.values())
        assert max(shown.values()) < vocab
        # Without noise, nothing but the questions follows the pairs.
        asked_at = 2 * pairs + np.flatnonzero(inputs[2 * pairs :])
        assert len(asked_at) == pairs and not (asked_at % 2).any()
        assert np.array_equal(np.flatnonzero(is_answer), asked_at + 1)
        assert dict(zip(inputs[asked_at], targets[asked_at + 1], strict=True)) == shown
    assert np.array_equal(rows.in_loss, rows.is_answer)
    assert at_answers(rows.is_answer, rows).all()


def test_where_an_answer_is_due_the_model_sees_filler_from_the_whole_vocabulary():
    rows = draw(pj.zoology_mqar(), 20_000)
    filler = at_answers(rows.inputs, rows)
    assert stats.chisquare(np.bincount(filler.ravel(), minlength=256)).pvalue > 1e-3
    assert np.mean(filler == at_answers(rows.tokens, rows)) == pytest.approx(1 / 256, rel=0.2)
    assert not (rows.is_candidate & rows.is_answer).any()
    quiet = draw(pj.zoology_mqar(), 2000, noise=0.25)
    assert np.mean(at_answers(quiet.inputs, quiet) > 0) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(("length", "pairs"), [(64, 4), (32, 8), (256, 3)])
def test_each_pairs_gap_is_as_frequent_as_in_numpys_draw_without_replacement(length, pairs):
    places = length // 2 - pairs
    weights = np.arange(1, places + 1) ** -0.99
    chances = weights / weights.sum()
    random = np.random.default_rng(0)
    theirs = np.array([random.choice(places, pairs, False, chances) for _ in range(20_000)])
    ours = draw(pj.zoology_mqar(256, length, pairs), 20_000).slots // 2 - pairs
    first_counts = np.bincount(ours[:, 0], minlength=places)
    assert stats.chisquare(first_counts, len(ours) * chances).pvalue > 1e-3
    for pair in range(pairs):
        counts = [np.bincount(gaps[:, pair], minlength=places) for gaps in (ours, theirs)]
        assert stats.chi2_contingency(counts).pvalue > 1e-3


def test_the_levels_are_what_a_blind_copier_and_a_guess_from_the_gap_really_get():
    experiment = pj.preset("zoology_mqar")
    levels = plateau_of(experiment).levels
    pairs = experiment.task.pairs
    rows = draw(experiment.task, 20_000)
    answers = at_answers(rows.tokens, rows)
    values = rows.inputs[:, 1 : 2 * pairs : 2]

    def accuracy(guessed_pairs):
        return np.mean(np.take_along_axis(values, guessed_pairs, axis=1) == answers)

    at_random = np.random.default_rng(0).integers(pairs, size=answers.shape)
    assert levels.copy == pytest.approx(1 / pairs)
    assert accuracy(at_random) == pytest.approx(levels.copy, abs=0.003)
    times_asked = [(rows.referent == number).sum(axis=0) for number in range(1, pairs + 1)]
    usual_pair = np.argmax(times_asked, axis=0)
    assert accuracy(usual_pair[rows.slots]) == pytest.approx(levels.shortcut, abs=0.004)


def test_a_model_is_given_the_inputs_and_scored_on_the_labels():
    def accuracy_of(predict):
        def apply(params, tokens):
            return params["gain"] * jax.nn.one_hot(predict(tokens), 256)

        model = pj.Model.from_functions(lambda key: {"gain": jnp.ones(())}, apply)
        rows = draw(pj.zoology_mqar(), 64, noise=0.0)
        return jax.jit(lambda: score({"gain": 1.0}, model, (rows,)))()["metrics"]["accuracy"]

    def look_up(tokens):
        pair = jnp.argmax(tokens[:, :, None] == tokens[:, None, 0:8:2], axis=-1)
        return jnp.take_along_axis(tokens[:, 1:8:2], pair, axis=1)

    assert accuracy_of(look_up) == 1
    assert accuracy_of(lambda tokens: jnp.roll(tokens, -1, axis=1)) == 0  # it peeks ahead


def test_the_reads_see_no_answer_and_count_only_the_pairs_as_candidates():
    experiment = pj.preset("zoology_mqar")
    quiz = draw_quiz(experiment, 64)
    (questions,) = quiz.parts
    each = np.arange(len(questions.at))
    source = questions.is_source.argmax(axis=1)
    assert (questions.is_source.sum(axis=1) == 1).all()
    assert (questions.is_candidate == np.isin(np.arange(64), range(1, 16, 2))).all()
    assert (questions.tokens[each, source - 1] == questions.tokens[each, questions.at]).all()
    is_shown = questions.tokens[each, questions.at + 1] == questions.tokens[each, source]
    assert is_shown.mean() < 0.05


def test_supervised_attention_finds_one_source_for_each_answer():
    rows = draw(pj.zoology_mqar(), 64, noise=0.0)
    queries = rows.slots - 1
    is_visible = np.arange(64) <= queries[:, None, :, None]
    even_weights = is_visible / is_visible.sum(axis=-1, keepdims=True)
    weights = SimpleNamespace(untouched=even_weights)
    layer = SimpleNamespace(rows=rows, layer=0, queries=queries, weights=weights)
    surprise = jax.jit(lambda: source_surprise(SimpleNamespace(attention=[layer])))()
    assert surprise == pytest.approx(np.log(queries + 1).mean(), rel=1e-4)


def test_a_file_of_rows_does_not_follow_the_zoology_preset(tmp_path):
    tokens = np.arange(200).reshape(100, 2)
    np.savez(tmp_path / "rows.npz", tokens=tokens, is_answer=tokens % 2 == 1)
    experiment = pj.preset(tmp_path / "rows.npz")
    assert experiment.model == pj.Transformer(layers=2, width=64, heads=2, mlp_ratio=2)
    assert dataclasses.astuple(experiment.baseline) == ((1, 2), 5000, 250, 1000)


@pytest.fixture
def retired(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(RETIRED, pathlib.Path("runs/zoology_mqar-db64afbd22"))


def test_a_folder_of_an_earlier_task_of_that_name_opens_and_is_not_branched_from(retired):
    assert pj.load(retired).result["copy_level"] == 0.25
    assert not pj.diagnose(retired).details.diagnoses[0].reads
    before = contents(retired)
    with pytest.raises(pj.UsageError, match="holds a different job"):
        pj.train(task="zoology_mqar", seeds=[1], cap=500, out=retired)
    with pytest.raises(pj.UsageError, match="has no checkpoints"):
        pj.branch_test(f"{retired}:seed=1,update=250", "placebo")
    assert contents(retired) == before
