import pathlib

import jax
import numpy as np
import optax
import pytest

import plateau_jax as pj
from plateau_jax.optimizers import orthogonalise
from plateau_jax.optimizers.state import restart

ORACLE = np.load(pathlib.Path(__file__).parents[1] / "oracles" / "muon.npz")


def steps_of(optimizer, weight, gradients, state=None):
    state, steps = state or optimizer.init(weight), []
    for gradient in gradients:
        with jax.default_matmul_precision("float32"):
            step, state = optimizer.update(gradient, state, weight)
        weight = optax.apply_updates(weight, step)
        steps.append(step)
    return np.array(steps), state


@pytest.mark.parametrize("shape", ["square", "tall", "wide"])
def test_muon_matches_pytorch(shape):
    weights, gradients = ORACLE[f"{shape}/weights"], ORACLE[f"{shape}/gradients"]

    def worst_error(**settings):
        ours, _ = steps_of(pj.muon(0.02, **settings), weights[0], gradients)
        theirs = np.diff(weights, axis=0)
        return max(
            np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True)
        )

    # PyTorch iterates in bfloat16. The tolerance still tells each near miss apart.
    assert worst_error(weight_decay=0.1) < 0.04
    assert worst_error(weight_decay=0.0) > 0.08
    assert worst_error(weight_decay=0.1, momentum=0.8) > 0.08
    assert worst_error(weight_decay=0.1, steps=4) > 0.08


@pytest.mark.parametrize("shape", [(9, 9), (20, 5), (5, 20)])
def test_newton_schulz_is_the_polynomial_applied_to_the_singular_values(shape):
    matrix = np.random.default_rng(0).normal(size=shape)
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    with jax.default_matmul_precision("float32"):
        np.testing.assert_allclose(orthogonalise(matrix), left * values @ right, atol=2e-5)


def test_muon_stands_still_on_a_zero_gradient():
    steps, _ = steps_of(pj.muon(0.1), np.ones((3, 4), "f4"), np.zeros((1, 3, 4), "f4"))
    assert not steps.any()


def test_muon_names_a_leaf_that_is_no_matrix():
    with pytest.raises(pj.UsageError, match=r"'bias'.*optax\.partition"):
        pj.muon(0.1).init({"kernel": np.ones((2, 2)), "bias": np.ones(2)})


@pytest.mark.parametrize(
    "build",
    [
        optax.adam,
        optax.inject_hyperparams(optax.adam),
        lambda rate: optax.chain(optax.clip_by_global_norm(100.0), optax.adam(rate)),
    ],
)
def test_a_restart_clears_moments_and_bias_correction_but_the_schedule_goes_on(build):
    optimizer, weight = build(optax.linear_schedule(0.0, 1.0, 100)), np.zeros(3, "f4")
    _, warm = steps_of(optimizer, weight, np.full((40, 3), -5.0, "f4"))
    steps, _ = steps_of(optimizer, weight, np.ones((1, 3), "f4"), restart(optimizer, warm, weight))
    # A fresh Adam's first step is exactly its rate, here the schedule's at update 40.
    np.testing.assert_allclose(steps, -0.4, rtol=1e-4)


def test_a_restart_clears_adans_moments_too():
    optimizer, weight = optax.adan(0.1), np.zeros(3, "f4")
    _, warm = steps_of(optimizer, weight, np.ones((3, 3), "f4"))
    assert not any(leaf.any() for leaf in jax.tree.leaves(restart(optimizer, warm, weight)))


def test_muon_takes_fifteen_products_for_each_shape_however_many_matrices_have_it():
    shapes = [(4, 4), (4, 12), (12, 4)] * 3
    params, muon = [np.ones(shape, "f4") for shape in shapes], pj.muon(0.1)
    text = jax.jit(muon.update).lower(params, muon.init(params), params).as_text()
    assert text.count("stablehlo.dot_general") == 2 * 15
