"""Run a user's model on fixed weights and rows, to validate it and to recognise it later.

Shapes: B rows, L tokens a row, Q positions checked, V logits.
"""

import numbers
import sys
from typing import Any

import chex
import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax import devices, keys
from plateau_jax.errors import UsageError, checking_shapes, users_code
from plateau_jax.models.base import Model, OwnModel, Params, path_name
from plateau_jax.models.losses import LossModel

_ROWS = 4
_LOGITS_KEPT = 16
_MOST_POSITIONS = 64
_STATE_THE_FLAG = (
    "If a flag turns its dropout on, state that with its value in training, as in "
    "pj.Model.from_linen(module, training={'train_mode': True})."
)
_NOT_CAUSAL = (
    "The model is not causal: its logits depend on {}, so it would read the answers. Hide those "
    "from it: mask its attention, as pj.dot_product_attention(..., is_causal=True) does."
)


def probe(model: Model, shapes: Params, vocab_size: int, length: int) -> list[float]:
    """Validates a model, and returns a few of its logits, the same anywhere up to rounding.

    Raises:
        UsageError: If the model fails, gives no usable logits, mixes rows or looks ahead.
    """
    random = np.random.RandomState(0)  # its stream is frozen
    params = _random_weights(shapes, random)
    tokens_BxL = random.randint(vocab_size, size=(_ROWS, length), dtype=np.int32)
    # Change the second half of the first row, and all of the last row.
    cut = length // 2
    changed_BxL = tokens_BxL.copy()
    changed_BxL[0, cut:] = (tokens_BxL[0, cut:] + 1) % vocab_size
    changed_BxL[-1] = 0
    at_BxL = np.broadcast_to(np.arange(length), tokens_BxL.shape)

    def run_on_both(params: Params) -> jax.Array:
        return jax.lax.map(
            lambda tokens: model.logits(params, tokens, jnp.asarray(at_BxL)),
            jnp.stack([tokens_BxL, changed_BxL]),
        )

    with users_code("The model"), jax.default_matmul_precision("float32"):
        try:
            logits_BxLxV, changed_logits_BxLxV = devices.run_once(run_on_both, params)
        except flax.errors.InvalidRngError:
            raise UsageError(
                f"The model's dropout is on in evaluation. {_STATE_THE_FLAG}"
            ) from None
    _require_logits(logits_BxLxV, vocab_size)
    is_same_BxL = np.isclose(logits_BxLxV, changed_logits_BxLxV, rtol=1e-5, atol=1e-6).all(axis=-1)
    if not is_same_BxL[1].all():
        raise UsageError("The model's logits for one row depend on the others. Check its axes.")
    if not is_same_BxL[0, :cut].all():
        raise UsageError(_NOT_CAUSAL.format("later tokens"))
    last_logits = np.nan_to_num(logits_BxLxV[:, -1].ravel())
    return _evenly_spaced(last_logits, _LOGITS_KEPT).tolist()


def probe_loss(model: LossModel, shapes: Params, batch: Any) -> list[float]:
    """Returns a user's loss on one batch under a few sets of random weights."""
    random = np.random.RandomState(0)
    weights = [_random_weights(shapes, random) for _ in range(_ROWS)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *weights)

    def losses(stacked: Params, batch: Any) -> jax.Array:
        return jax.lax.map(lambda params: model.metrics(params, batch)["loss"], stacked)

    with jax.default_matmul_precision("float32"):
        found = devices.run_once(losses, stacked, batch)
    # The zero makes the tolerance of `is_same` go by their size, and not only by their spread.
    return [0.0, *np.nan_to_num(found, posinf=0, neginf=0).tolist()]


def _require_logits(logits_BxLxV: np.ndarray, vocab_size: int) -> None:
    """Refuses an output that is too narrow, holds NaN, or is already a softmax."""
    _, length, width = logits_BxLxV.shape
    with checking_shapes(
        f"The model gives {width} logits, and the task has {vocab_size} tokens. "
        "Give both one vocab_size."
    ):
        chex.assert_axis_dimension_gteq(logits_BxLxV, -1, vocab_size)
    if np.isnan(logits_BxLxV).any():
        raise UsageError(
            f"The model gives NaN on tokens from 0 to {vocab_size - 1}, in rows of {length}. "
            "Check the sizes of its embeddings."
        )
    if logits_BxLxV.min() >= 0 and np.allclose(logits_BxLxV.sum(axis=-1), 1, atol=0.01):
        raise UsageError("The model gives probabilities. Drop its last softmax, to give logits.")


def require_causal(
    model: Model, shapes: Params, rows_BxL: np.ndarray, scored: np.ndarray, vocab_size: int
) -> None:
    """Raises `UsageError` if the model can see the token that it is to predict.

    For each of up to 64 `scored` positions, this changes the task's rows from that position on.
    The logits that predict the position must stay as they were.
    """
    length = rows_BxL.shape[1]
    tokens_BxL = rows_BxL[np.arange(_ROWS) % len(rows_BxL)]
    positions_Q = np.unique(_evenly_spaced(scored, _MOST_POSITIONS))
    at_BxQ = np.tile(positions_Q - 1, (_ROWS, 1))

    @jax.jit
    def logits_if_changed(params: Params, start: jax.Array) -> jax.Array:
        changed_BxL = jnp.where(jnp.arange(length) < start, tokens_BxL, tokens_BxL + 1)
        return model.logits(params, changed_BxL % vocab_size, jnp.asarray(at_BxQ))

    def find_leaks(params: Params) -> jax.Array:
        def compare(original_BxQxV: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
            logits_BxQxV = logits_if_changed(params, start)
            original_BxQxV = jnp.where(start == length, logits_BxQxV, original_BxQxV)
            is_close = jnp.isclose(original_BxQxV, logits_BxQxV, 1e-5, 1e-6, equal_nan=True)
            has_moved_Q = ~is_close.all(axis=(0, 2))
            return original_BxQxV, has_moved_Q.any(where=start == positions_Q)

        # The first turn changes nothing, and so gives the original logits. They come from the same
        # loop as the others, since code that is compiled apart may round differently.
        starts = jnp.array([length, *positions_Q], jnp.int32)
        blank_BxQxV = jnp.zeros_like(jax.eval_shape(logits_if_changed, params, starts[0]))
        _, is_leak = jax.lax.scan(compare, blank_BxQxV, starts)
        return is_leak[1:]

    params = _random_weights(shapes, np.random.RandomState(0))
    with users_code("The model"), jax.default_matmul_precision("float32"):
        leaks = positions_Q[devices.run_once(find_leaks, params)]
    if leaks.size:
        raise UsageError(_NOT_CAUSAL.format(f"the answer at position {leaks[0]}, or what follows"))


def has_dropout(model: Model, shapes: Params, examples: Any) -> bool:
    """Returns whether the model's outputs in training depend on a random key.

    `examples` are BxL tokens, or a batch for a user's loss.
    """

    def outputs(params: Params, key: jax.Array) -> jax.Array:
        training = model.in_training(key)
        if isinstance(training, LossModel):
            return training.metrics(params, jax.tree.map(jnp.asarray, examples))["loss"]
        at_BxL = np.broadcast_to(np.arange(examples.shape[1]), examples.shape)
        return training.logits(params, jnp.asarray(examples), jnp.asarray(at_BxL))

    def run_with_two_keys(params: Params) -> jax.Array:
        return jax.lax.map(lambda key: outputs(params, key), jax.random.split(keys.root("probe")))

    params = _random_weights(shapes, np.random.RandomState(0))
    one, other = devices.run_once(run_with_two_keys, params)
    return not np.array_equal(one, other, equal_nan=True)


def require_dropout_on(model: OwnModel, shapes: Params, examples: Any) -> None:
    """Refuses a Flax model that has dropout layers, and trains as if it had none."""
    layers: list[Any] = []

    def note(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layers.append(context.module)
        return call(*args, **kwargs)

    def trace(params: Params, key: jax.Array) -> None:
        with nn.intercept_methods(note):
            model.apply(params, jax.tree.map(jnp.asarray, examples), key)
        if "flax.nnx" in sys.modules and model.build:
            nnx, built = sys.modules["flax.nnx"], model.build(key)
            if isinstance(built, nnx.Module):
                layers.extend(node for _, node in nnx.iter_graph(built))

    with users_code("The model in training"):
        jax.eval_shape(trace, shapes, keys.root("probe"))
    rates = []
    for layer in layers:
        kinds = [
            kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith("flax.")
        ]
        if any("Attention" in kind or kind == "Dropout" for kind in kinds):
            rates.append(getattr(layer, "rate" if "Dropout" in kinds else "dropout_rate", 0))
    if any(isinstance(rate, numbers.Real) and rate for rate in rates) and not has_dropout(
        model, shapes, examples
    ):
        how = _STATE_THE_FLAG
        if isinstance(model, LossModel):
            how = "Turn it on in your loss whenever `key` is not None."
        raise UsageError(
            f"The model has dropout, and it is never on in training. {how} To train without "
            "dropout, set its rate to 0."
        )


def is_same(one: list[float] | None, other: list[float] | None) -> bool:
    """Returns whether two results of `probe` agree. None stands for the built-in model."""
    if one is None or other is None:
        return one == other
    return len(one) == len(other) and bool(
        np.allclose(one, other, rtol=0, atol=1e-3 * np.std(one) + 1e-6)
    )


def _evenly_spaced(values: np.ndarray, count: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, count).astype(int)]


def _random_weights(shapes: Params, random: np.random.RandomState) -> Params:
    """Draws weights with NumPy, so that they do not depend on the model's `init` or on JAX."""

    def draw(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        with checking_shapes(
            f"The parameter {path_name(path)} has type {leaf.dtype}, which has no gradient. "
            "Keep it outside the parameters."
        ):
            chex.assert_type(leaf, float)
        fan_in = max(leaf.shape, default=1)
        mean = 0.5 if leaf.ndim < 2 else 0.0  # a norm's gain near 0 would hide what comes before it
        values = random.uniform(-2, 2, leaf.shape) / fan_in**0.5 + mean
        return np.asarray(values, leaf.dtype)

    return jax.tree.map_with_path(draw, shapes)
