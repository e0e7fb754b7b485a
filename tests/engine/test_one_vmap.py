"""A card runs a whole test as one `vmap` of six, in blocks, with the forms written for it.

Each kind of test must give that way what it gives a branch at a time. Add new kinds to `KINDS`.
"""

import jax
import pandas as pd
import pytest
from helpers import STUCK, slow_but, stop_at, tiny

import plateau_jax as pj
from benchmarks.any_task import open_example
from plateau_jax.engine.program import Program, block_length

TWO_LENGTHS = {"task.entity_mix": [(2, 3, 3), (4, 6, 1)], "task.words_per_property": 160}
# The last entry is a threshold that some branches reach, so that they end at different updates.
KINDS = {
    "rows": ("graded", "reuse_words", TWO_LENGTHS | {"model.mlp_ratio": 1}, 0.08),
    "optimizer and attention": ("mqar", "muon+score_noise", {"model.layers": 2}, 0.065),
}


def as_on_a_card(monkeypatch):
    make = Program.__init__

    def make_for_a_card(program, experiment, branches, **options):
        make(program, experiment, branches, jax.local_devices()[:1], **options)
        program.block = 4  # it divides neither the evaluation interval nor the cap

    def choose_default(*arguments, cpu, default):
        return default(*arguments)

    monkeypatch.setattr(Program, "__init__", make_for_a_card)
    monkeypatch.setattr(jax.lax, "platform_dependent", choose_default)
    monkeypatch.setattr(pj.Transformer, "tokens_in_cache", None)


@pytest.mark.parametrize("kind", slow_but(["optimizer and attention"], KINDS))
def test_a_whole_test_is_the_same_as_one_vmap_and_a_branch_at_a_time(kind, tmp_path, monkeypatch):
    task, arm, settings, level = KINDS[kind]
    run = pj.train(tiny(task, **settings), seeds=[1], cap=10, out=tmp_path / "run")
    monkeypatch.setattr("plateau_jax.verdict.metric.Metric.threshold", level)

    def branch_test(width):
        changes = {"tile_width": width, "evaluation.hold": 1}
        limits = {"cap": 40, "retention": 10, "out": tmp_path / str(width)}
        return pj.branch_test(run.checkpoint(1, 10), arm, settings=changes, **limits)

    monkeypatch.setattr(pj.Transformer, "tokens_in_cache", 100)  # so that a batch has chunks
    narrow = branch_test(1)
    as_on_a_card(monkeypatch)
    wide = branch_test(6)
    assert (narrow.config["tile_widths"], wide.config["tile_widths"]) == ([1], [6])
    assert narrow.to_frame().groupby(["arm", "order"])["update"].max().nunique() > 1
    pd.testing.assert_frame_equal(wide.to_frame(), narrow.to_frame(), rtol=1e-3)
    assert (wide.verdicts, wide.branches) == (narrow.verdicts, narrow.branches)


@pytest.mark.slow
def test_so_is_one_across_seeds(tmp_path, monkeypatch):
    run = pj.train(tiny(**STUCK), seeds=range(1, 6), cap=400, out=tmp_path / "run")

    def curves(width):
        limits = {"cap": 20, "retention": 10, "settings": {"tile_width": width}}
        out = tmp_path / str(width)
        return pj.branch_test(run, "muon", across="seeds", out=out, **limits).to_frame()

    narrow = curves(1)
    as_on_a_card(monkeypatch)
    pd.testing.assert_frame_equal(curves(10), narrow, rtol=1e-3)


def test_so_is_one_with_a_loss_of_the_users_own(tmp_path, monkeypatch):
    experiment = open_example("grokking")["experiment"]().override({"evaluation.every": 10})
    start = pj.Start(*experiment.init(jax.random.key(0)), update=0)

    def curves(width):
        limits = {"cap": 10, "retention": 10, "settings": {"tile_width": width}}
        arm = "batch_size:size=32+grokfast"
        out = tmp_path / str(width)
        return pj.branch_test(start, arm, experiment=experiment, out=out, **limits).to_frame()

    narrow = curves(1)
    as_on_a_card(monkeypatch)
    pd.testing.assert_frame_equal(curves(6), narrow, rtol=1e-3)


def test_a_run_that_a_cpu_stopped_at_an_odd_update_resumes_in_blocks(tmp_path, monkeypatch):
    def train(out):
        return pj.train(tiny(**{"evaluation.every": 100}), seeds=[1], cap=137, out=tmp_path / out)

    whole = train("whole")
    with monkeypatch.context() as patch, pytest.raises(pj.Stopped, match="update 37"):
        stop_at(patch, 37)
        train("stopped")
    make = Program.__init__

    def make_with_blocks(program, experiment, *args, **options):
        make(program, experiment, *args, **options)
        program.block = block_length(experiment.evaluation.every)
        assert program.block == 50

    monkeypatch.setattr(Program, "__init__", make_with_blocks)
    resumed = train("stopped")
    assert resumed.result["timing"]["resumed_from"] == [37]
    assert resumed.to_frame()["update"].tolist() == [0, 100, 137]
    pd.testing.assert_frame_equal(resumed.to_frame(), whole.to_frame(), rtol=1e-5)
