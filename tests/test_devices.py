"""One test on several devices, and what the program is made of on a GPU."""

import os
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import tiny

import plateau_jax as pj
from plateau_jax import keys
from plateau_jax.engine.scoring import score
from plateau_jax.models.base import attend
from plateau_jax.models.kernels import look_up

JOB = """
import sys, plateau_jax as pj
pj.branch_test(sys.argv[1], "muon:lr=3e-3", cap=30, retention=10, out=sys.argv[2])
"""


@pytest.mark.slow
def test_six_branches_give_the_same_curves_on_one_device_and_on_four(tmp_path):
    start = pj.train(tiny(), seeds=[1], cap=10, out=tmp_path / "run").checkpoint(1, 10)
    for count in ("1", "4"):
        machine = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": count}
        subprocess.run(
            [sys.executable, "-c", JOB, str(start), tmp_path / count],
            env=os.environ | machine,
            check=True,
        )
    one, four = pj.load(tmp_path / "1"), pj.load(tmp_path / "4")
    assert (one.config["device"], four.config["device"]) == ("1 x cpu", "4 x cpu")
    assert one.to_frame().query("update == 40").loss.nunique() == 6
    pd.testing.assert_frame_equal(one.to_frame(), four.to_frame(), rtol=1e-4)


@pytest.mark.parametrize("task", ["mqar", "graded"])
def test_on_a_gpu_the_gradient_has_no_scatter(task):
    experiment = pj.preset(task, "small")

    def loss(params):
        batch = experiment.task.draw(keys.root("rows"), 32, experiment.task.knobs())
        return score(params, experiment.model, batch, lambda _, scores: attend(scores))["loss"]

    traced = jax.jit(jax.grad(loss)).trace(experiment.shapes[0])
    on_cpu, on_gpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda"))
    assert "stablehlo.scatter" in on_cpu and "stablehlo.scatter" not in on_gpu


@pytest.mark.parametrize("form", ["cpu", "default"])
def test_either_gradient_of_a_lookup_sums_the_rows_that_were_used(form, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda **forms: forms[form]())
    random, expected = np.random.default_rng(0), np.zeros((7, 3), np.float32)
    index, weights = random.integers(6, size=20), random.integers(9, size=(20, 3))
    np.add.at(expected, index, weights)
    found = jax.grad(lambda table: (look_up(table, index) * weights).sum())(np.ones_like(expected))
    np.testing.assert_array_equal(found, expected)
