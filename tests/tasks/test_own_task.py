"""Users' samplers and rows."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import tiny

import plateau_jax as pj
from plateau_jax import keys

TOKENS = np.stack([*np.divmod(np.arange(100), 10), np.arange(100) % 7], axis=1)
IS_ANSWER = np.broadcast_to([False, False, True], TOKENS.shape)
LAST = np.arange(6) == 5


def row(key, top=8):
    return jax.random.randint(key, (6,), 0, top)


def on(task, **settings):
    return dataclasses.replace(tiny(**settings), task=task, preset=None)


BAD_SAMPLERS = {
    r"tokens has shape \(6,\), is_answer has shape \(5,\)": lambda k: (row(k), LAST[1:]),
    r"one row: \(length,\)": lambda k: (row(k)[None], LAST[None]),
    "outside the vocabulary, 0 to 7": lambda k: (row(k, 9), LAST),
    "have no answer": lambda k: (row(k), LAST & False),
    "nothing comes before it": lambda k: (row(k), LAST[::-1]),
    "type float32": lambda k: (row(k) * 1.0, LAST),
    r"must return \(tokens, is_answer\)": row,
    "same row for every key": lambda k: (np.random.default_rng(0).integers(8, size=6), LAST),
    r"test_own_task\.py, line \d+.*jnp\.where": lambda k: (row(k), LAST if row(k)[0] else ~LAST),
    "no earlier position has that token": lambda k: (row(k), LAST, jnp.ones(6, int)),
}


@pytest.mark.parametrize(("cause", "sample"), BAD_SAMPLERS.items(), ids=list(BAD_SAMPLERS))
def test_a_bad_sampler_is_refused_before_anything_is_written(cause, sample, tmp_path):
    with pytest.raises(pj.UsageError, match=cause):
        pj.train(on(pj.Task.from_sampler(sample, 8)), out=tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_knob_is_checked_at_its_dose_and_then_turns_the_rows(tmp_path):
    task = pj.Task.from_sampler(lambda key, top=8: (row(key, top), LAST), 8)
    experiment = on(task, **{"optimizer.learning_rate": 0.03})
    with pytest.raises(pj.UsageError, match=r"at \{'top': 9.*outside the vocabulary"):
        pj.train(experiment, arms="knob:top=9", out=tmp_path)
    run = pj.train(experiment, arms="knob:top=2", seeds=[1], cap=100, out=tmp_path)
    losses = run.to_frame().query("update == 100").set_index("arm").train_loss
    assert losses.tolist() == pytest.approx(np.log([8, 2]), abs=0.1)


BAD_ROWS = {
    "object array, which is never unpickled": {"tokens": np.array([[1], [1, 2]], object)},
    "has no array is_answer": {"is_answer": None},
    r"is_answer has shape \(100, 2\)": {"is_answer": IS_ANSWER[:, 1:]},
    "the token -100 at position 0 is outside": {"tokens": TOKENS - 100},
    "1 of 100 rows have no answer, the first being row 3": {
        "is_answer": IS_ANSWER & (np.arange(100) != 3)[:, None]
    },
    "1 distinct rows": {"tokens": TOKENS * 0},
}


@pytest.mark.parametrize(("cause", "arrays"), BAD_ROWS.items(), ids=list(BAD_ROWS))
def test_a_bad_file_of_rows_is_refused_and_never_unpickled(cause, arrays, tmp_path, monkeypatch):
    arrays = {"tokens": TOKENS, "is_answer": IS_ANSWER} | arrays
    np.savez(tmp_path / "rows.npz", **{name: a for name, a in arrays.items() if a is not None})
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, lambda *_, **__: pytest.fail("It was unpickled."))
    with pytest.raises(pj.UsageError, match=cause):
        pj.preset(tmp_path / "rows.npz")


def test_held_out_rows_are_never_trained_on_and_each_order_and_epoch_has_its_own_shuffle():
    task = pj.Task.from_rows(np.tile(TOKENS, (2, 1)), np.tile(IS_ANSWER, (2, 1)))
    held_out = {tuple(r) for r in task.draw(keys.root("any"), 999, {})[0].tokens.tolist()}
    stored = jax.tree.map(jnp.asarray, task.training_rows)
    deal = jax.jit(
        jax.vmap(lambda k, update: task.deal(k, update, 16, stored)[0].tokens, (None, 0))
    )
    epochs = [
        [
            tuple(r)
            for r in deal(keys.root("order", order), first + np.arange(10)).reshape(-1, 3).tolist()
        ]
        for order, first in ((1, 0), (1, 10), (2, 0))
    ]
    rest = sorted(2 * list({tuple(r) for r in TOKENS.tolist()} - held_out))
    assert len(held_out) == 20 and all(sorted(epoch) == rest for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_a_run_on_a_file_of_rows_needs_those_very_rows(tmp_path):
    path = tmp_path / "rows.npz"
    np.savez(path, tokens=TOKENS, is_answer=IS_ANSWER)
    run = pj.train(
        pj.preset(path, settings={"model.layers": 1}), seeds=[1], cap=1, out=tmp_path / "r"
    )
    np.savez(path, tokens=TOKENS[:, ::-1], is_answer=IS_ANSWER)
    with pytest.raises(pj.UsageError, match=r"another task or model: task\.rows"):
        pj.branch_test(f"{run.path}:seed=1,update=1", "placebo")
