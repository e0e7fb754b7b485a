"""The benchmark compares like with like. Nothing here is timed."""

import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import TINY_TASKS

import plateau_jax as pj
from benchmarks import ours
from benchmarks.kernels import Hlo
from plateau_jax import keys
from plateau_jax.engine.scoring import score

SETTINGS = {"model.mlp_ratio": 2, "model.init_std": 0.2, "evaluation.rows": 64}
SETTINGS |= {"model.tied_embeddings": True}


def our_loss(task):
    experiment = pj.preset(task, "small", SETTINGS | TINY_TASKS[task])
    first = jax.random.split(keys.root("rows"), 16)[0]
    batch = jax.jit(lambda: experiment.task.draw(first, 32, experiment.task.knobs()))()

    def loss(params):
        return score(params, experiment.model, batch)["metrics"]["loss"]

    return loss, jax.jit(experiment.init)(keys.root("weights"))[0]


@pytest.mark.guarantee
@pytest.mark.parametrize("task", ["mqar", "graded"])
@pytest.mark.parametrize("savings", [False, True])
def test_the_peer_is_our_model_on_our_rows_and_its_work_is_counted_right(task, savings):
    torch = pytest.importorskip("torch")
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from benchmarks.peer_model import Network

    work = ours.describe_work(task, "small", SETTINGS | TINY_TASKS[task])
    network, batch = (
        Network(work, savings),
        [[*map(torch.tensor, block)] for block in work.batches[0]],
    )
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        (theirs := network(batch)[0]).backward()
    loss, params = our_loss(task)
    with jax.default_matmul_precision("float32"):
        value, gradients = jax.jit(jax.value_and_grad(loss))(params)
    assert theirs.item() == pytest.approx(float(value), rel=1e-5)
    np.testing.assert_allclose(
        network.embed.weight.grad, gradients["embed"]["embedding"], atol=1e-5
    )
    work.evaluation.clear()
    assert network.saves_first == network.saves_last == savings
    assert work.flops(saves_first=savings, saves_last=savings) == pytest.approx(
        counter.get_total_flops(), rel=1e-3
    )


@pytest.mark.parametrize("task", ["mqar", "graded"])
@pytest.mark.slow
def test_our_work_is_counted_as_xla_counts_it(task):
    wide = {"model.width": 512, "model.heads": 1}  # so that the products are nearly all of it
    experiment = pj.preset(task, "small", SETTINGS | wide)
    work = ours.describe_work(task, "small", SETTINGS | wide)
    work.evaluation.clear()
    tokens, at, *_ = work.batches[0][0]
    gradient = jax.grad(lambda params: (experiment.model.logits(params, tokens, at) ** 2).sum())
    counted = jax.jit(gradient).trace(experiment.shapes[0]).lower(lowering_platforms=("cpu",))
    assert work.flops(saves_first=work.has_small_vocabulary, saves_last=True) == pytest.approx(
        counted.cost_analysis()["flops"], rel=0.03
    )


def test_the_kernels_of_a_loop_are_counted_with_their_products_bytes_and_waits():
    def turn(x, _):
        x = jax.lax.while_loop(lambda x: x[0, 0] > 9, lambda x: x / 2, x)
        return x @ np.ones((64, 64), "f4").cumsum(0) @ np.eye(64, k=1, dtype="f4"), None

    program = jax.jit(lambda x: jax.lax.scan(turn, x, length=47)[0])
    hlo = Hlo(program.lower(np.ones((32, 64), "f4")).compile().as_text())
    body = hlo.loop_body(47)
    products = [kernel for kernel in hlo.kernels(body) if kernel.products]
    assert [kernel.flops for kernel in products] == [2 * 32 * 64 * 64] * 2
    assert {kernel.bytes for kernel in products} == {4 * (2 * 32 * 64 + 64 * 64)}
    assert hlo.waits(body) == 1


@pytest.mark.parametrize("name", ["new_machine", "jobs"])
def test_a_benchmark_knows_its_flags(name):
    done = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", "--help"],
        capture_output=True,
        text=True,
        cwd=pathlib.Path(__file__).parents[1],
    )
    assert done.returncode == 0 and "\n  --" in done.stdout
