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
from plateau_jax import devices, fingerprints, keys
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
        return score(params, experiment.model, batch, lambda _, scores: attend(scores))["metrics"][
            "loss"
        ]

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


def test_set_up_work_multiplies_in_float32_unless_told_otherwise():
    seen = []

    def note_precision():
        seen.append(jax.config.jax_default_matmul_precision)

    devices.run_once(lambda: note_precision())
    devices.run_once(lambda: note_precision(), precision="tensorfloat32")
    assert seen == ["float32", "tensorfloat32"]


def test_code_that_only_a_gpu_can_lower_is_hashed():
    from jax.experimental import pallas

    def hash_of(factor):
        def kernel(x, out):
            out[...] = factor * x[...]

        shape = jax.ShapeDtypeStruct((8,), "float32")
        return fingerprints.of_computation(pallas.pallas_call(kernel, shape), shape)

    assert hash_of(2) == hash_of(2) != hash_of(3)


def test_xla_knows_every_option_for_a_gpu():
    options = devices.compiler_options("gpu")
    assert options["xla_gpu_command_buffer_unroll_loops"]
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
