"""Rows are checked by plain Python that sees only their tokens."""

import dataclasses
import functools
import hashlib

import jax
import numpy as np
import pytest

import plateau_jax as pj
from plateau_jax import devices, keys
from plateau_jax.tasks.base import Rows
from plateau_jax.tasks.graded import Graded
from plateau_jax.tasks.levels import measure_levels
from plateau_jax.tasks.mqar import Mqar

FOUR_PROPERTIES = Graded(properties=4, words_per_property=1728, entity_mix=((2, 20, 1),))
GRADED = [pj.preset("graded", "small").task, pj.preset("graded", "paper").task, FOUR_PROPERTIES]


@functools.cache
def sampler(task, count):
    options = {"xla_backend_optimization_level": 0} if devices.is_cpu() else None
    return jax.jit(
        lambda knobs: task.draw(keys.root("test"), count, knobs), compiler_options=options
    )


def draw(task, count=512, **knobs):
    return jax.device_get(sampler(task, count)(task.knobs() | knobs))


def each_row(batch):
    return [
        jax.tree.map(lambda a, i=i: a[i], rows) for rows in batch for i in range(len(rows.tokens))
    ]


def solve_mqar(task, tokens):
    """The answer at each position that has one."""
    seen, answers = {}, {}
    for position in range(0, len(tokens), 2):
        key, value = tokens[position : position + 2]
        assert 0 <= key < task.keys <= value < task.keys + task.values
        if key in seen:
            answers[position + 1] = seen[key]
        seen.setdefault(key, value)
    return answers


def solve_graded(task, tokens):
    """For each mention: its position, the name that its words mean, its kind, and those words."""
    entities, mentions, span = {}, [], task.description_length + 1
    for start in range(0, len(tokens), span):
        *words, name = tokens[start : start + span]
        assert all(task.names <= word < task.vocab_size for word in words)
        meaning = tuple((word - task.names) // task.words_per_property for word in words)
        if meaning in entities:
            known, first_words = entities[meaning]
            kind = "verbatim" if words == first_words else "restatement"
            mentions.append((start + span - 1, known, kind, words))
        else:
            assert name < task.names and name not in [known for known, _ in entities.values()]
            entities[meaning] = name, words
    return entities, mentions


def documents(task, batch):
    return [solve_graded(task, row.tokens[row.is_real].tolist()) for row in each_row(batch)]


def restatement_words(mentions):
    return [word for _, _, kind, words in mentions if kind == "restatement" for word in words]


@pytest.mark.parametrize("size", ["small", "paper"])
@pytest.mark.parametrize("knobs", [{}, {"key_pool": 4.5}, {"pairs": 3.5}, {"fixed_map": True}])
def test_every_mqar_answer_follows_from_its_row(size, knobs):
    task = pj.preset("mqar", size).task
    for row in each_row(draw(task, **knobs)):
        tokens = row.tokens[row.is_real].tolist()
        answers = solve_mqar(task, tokens)
        assert answers == {int(p): row.tokens[p] for p in np.flatnonzero(row.is_answer)}
        assert len(tokens) - 1 in answers
        assert set(np.flatnonzero(row.is_answer | row.in_loss)) <= set(row.slots)
        assert row.in_loss.sum() == (len(tokens) - 1 if size == "paper" else len(answers))


@pytest.mark.parametrize("distinct", [True, False])
def test_two_keys_share_a_value_only_where_that_is_allowed(distinct):
    (rows,) = draw(Mqar(values=16, pairs=10, distinct_values=distinct))
    assert all(len(set(row[::2])) == len(set(row[1::2])) for row in rows.tokens) == distinct


@pytest.mark.parametrize("task", GRADED)
@pytest.mark.parametrize("reuse", [False, True])
def test_every_graded_answer_follows_from_its_row(task, reuse):
    batch = draw(task, reuse_words=reuse)
    for row, (entities, mentions) in zip(each_row(batch), documents(task, batch), strict=True):
        assert len(mentions) == task.mentions
        assert [m[0] for m in mentions] == np.flatnonzero(row.is_answer).tolist()
        assert {m[0] for m in mentions} <= set(row.slots.tolist())
        for position, name, kind, _ in mentions:
            assert row.tokens[position] == name
            assert [k for k, mask in row.kinds.items() if mask[position]] == [kind]
        introduced = [word for _, words in entities.values() for word in words]
        restated = restatement_words(mentions)
        assert len(set(introduced)) == len(introduced) and not set(introduced) & set(restated)
        properties = {(word - task.names) // task.words_per_property for word in restated}
        assert len(set(restated)) == len(properties if reuse else restated)


def test_reuse_changes_only_the_words_of_restatements():
    task = pj.preset("graded", "paper").task
    for ordinary, reused in zip(draw(task), draw(task, reuse_words=True), strict=True):
        changed = ordinary.tokens != reused.tokens
        assert changed.any()
        assert not (changed & ~(ordinary.kinds["restatement"] & ~ordinary.is_answer)).any()
        np.testing.assert_array_equal(ordinary.is_real, reused.is_real)


def test_restatements_join_when_the_verbatim_stage_ends():
    task = pj.preset("graded", "paper").task
    shares = [float(task.knobs_at(update)["restatement_share"]) for update in (19_999, 20_000)]
    assert shares == [0, 0.5]
    assert not any(rows.kinds["restatement"].any() for rows in draw(task, restatement_share=0.0))


def test_paper_mqar_has_the_posts_figures():
    task = pj.preset("mqar", "paper").task
    batch = draw(task, 8192)
    (rows,) = batch
    questions = rows.is_answer.sum(axis=1).mean()
    assert (rows.tokens.shape[1], task.vocab_size) == (32, 256)
    assert questions == pytest.approx(1.79, abs=0.03)
    assert measure_levels(batch, task).copy == pytest.approx(0.10, abs=0.005)

    def entropy(tokens):
        shares = np.unique(tokens, return_counts=True)[1] / tokens.size
        return -(shares * np.log(shares)).sum()

    # A model that knows only whether a key or a value comes next has the plateau's loss.
    keys_loss, values_loss = entropy(rows.tokens[:, 2::2]), entropy(rows.tokens[:, 1::2])
    assert [keys_loss, values_loss] == pytest.approx([4.85, 4.85], abs=0.005)
    assert questions * values_loss / rows.in_loss.sum(axis=1).mean() == pytest.approx(
        0.28, abs=0.01
    )
    # A ramp from 8 tokens, a pair every 750 updates, is full at the post's update 9,000.
    assert (rows.tokens.shape[1] - 8) // 2 * 750 == 9000


def test_paper_graded_is_within_15_percent_of_the_posts_figures():
    task = pj.preset("graded", "paper").task

    def distinct_words(**knobs):
        read = documents(task, draw(task, **knobs))
        return np.mean([len(set(restatement_words(mentions))) for _, mentions in read])

    def tokens(batch):
        return sum(rows.is_real.sum() for rows in batch)

    batch = draw(task)
    assert (task.vocab_size - task.names, task.output_size) == (6912, 256)
    entities = [len(entities) for entities, _ in documents(task, batch)]
    assert min(entities) == 2 and 32 <= max(entities) <= 64
    assert distinct_words() == pytest.approx(51, rel=0.15)
    assert distinct_words(restatement_share=0.77) == pytest.approx(77, rel=0.15)
    assert distinct_words(reuse_words=True) == pytest.approx(14, rel=0.15)
    doubled = draw(dataclasses.replace(task, mentions=24))
    assert tokens(doubled) / tokens(batch) == pytest.approx(1.7, rel=0.15)
    assert measure_levels(batch, task).copy == pytest.approx(0.39, rel=0.15)
    assert 0.85 * 0.34 < measure_levels(batch[1:2], task).copy < 1.15 * 0.31


def test_levels_on_a_row_worked_by_hand():
    #                  a  7  b  8  a  7  c  9  b  8  a  7
    tokens = np.array([[0, 7, 1, 8, 0, 7, 2, 9, 1, 8, 0, 7]])
    is_answer = np.isin(np.arange(12), [5, 9, 11])[None]
    rows = Rows(tokens, None, is_answer, None, None, tokens > 6, None, {})
    levels = measure_levels((rows,), Mqar())
    assert levels.copy == pytest.approx((1 / 2 + 1 / 3 + 1 / 3) / 3)
    assert levels.shortcut == pytest.approx((1 / 2 + 0 + 1 / 2) / 3)
    assert levels.questions == 3


def test_the_partial_match_levels_agree_with_trying_every_subset():
    task = Graded(properties=3, description_length=3, entity_mix=[(6, 6, 1)], reported_buckets=[])
    batch, scores = draw(task, 64), {}
    for row in each_row(batch):
        meaning = (row.tokens - task.names) // task.words_per_property
        for at in np.flatnonzero(row.is_answer & row.kinds["restatement"]):
            shown = {row.tokens[p]: meaning[p - 3 : p] for p in range(3, at, 4)}
            for subset in ([0], [1], [2], [0, 1], [0, 2], [1, 2]):
                fits = [(d == meaning[at - 3 : at])[subset].all() for d in shown.values()]
                scores.setdefault(tuple(subset), []).append(1 / sum(fits))
    levels = measure_levels(batch, task)
    assert levels.partial_match == pytest.approx(max(map(np.mean, scores.values())))
    assert levels.one_word == pytest.approx(max(np.mean(scores[word,]) for word in range(3)))


def test_the_fixed_map_is_the_same_in_every_row():
    (rows,) = draw(Mqar(), fixed_map=True)
    pairs = set(map(tuple, rows.tokens.reshape(-1, 2).tolist()))
    assert len(pairs) == len({key for key, _ in pairs}) == len({value for _, value in pairs}) == 128


@pytest.mark.parametrize("task", [Mqar(values=4), GRADED[1]], ids=["mqar", "graded"])
def test_candidates_share_a_referent_exactly_if_they_follow_one_key_or_name_one_entity(task):
    for row in each_row(draw(task)):
        at = np.flatnonzero(row.is_candidate)
        meant = row.tokens[at - 1] if isinstance(task, Mqar) else row.tokens[at]
        assert np.array_equal(row.referent > 0, row.is_candidate)
        assert np.array_equal(*(np.equal.outer(ids, ids) for ids in (meant, row.referent[at])))


@pytest.mark.parametrize(
    ("task", "digest"), [("mqar", "d1593c24006b0236"), ("graded", "8918ed41ffbd1af1")]
)
def test_a_key_means_the_same_rows_on_every_version_and_device(task, digest):
    tokens = [rows.tokens.astype("<i4").tobytes() for rows in draw(pj.preset(task, "paper").task)]
    assert hashlib.sha256(b"".join(tokens)).hexdigest()[:16] == digest
