"""A user's model on fixed weights and rows: whether it is sound, and what tells it from others.

Shapes: B rows, L tokens a row, V logits.
"""

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax import devices, keys
from plateau_jax.errors import UsageError, users_code
from plateau_jax.models.base import Model, Params, path_name

_ROWS, _NUMBERS_KEPT, _MOST_POSITIONS = 4, 16, 64
_NOT_CAUSAL = (
    "The model is not causal: its logits depend on {}, so it would read the answers. Hide those "
    "from it: mask its attention, or get the weights from pj.tap(scores), which does."
)


def probe(model: Model, shapes: Params, vocab_size: int, length: int) -> list[float]:
    """A few logits, which any machine gives up to rounding. Raises `UsageError` if unsound."""
    random = np.random.RandomState(0)  # its stream is frozen
    params = _any_weights(shapes, random)
    tokens_BxL = random.randint(vocab_size, size=(_ROWS, length), dtype=np.int32)
    cut = length // 2
    changed_BxL = tokens_BxL.copy()  # the first row after the cut, and all of the last row
    changed_BxL[0, cut:], changed_BxL[-1] = (tokens_BxL[0, cut:] + 1) % vocab_size, 0
    everywhere = np.broadcast_to(np.arange(length), tokens_BxL.shape)

    def both(params: Params) -> jax.Array:
        return jax.lax.map(
            lambda tokens: model.logits(params, tokens, jnp.asarray(everywhere)),
            jnp.stack([tokens_BxL, changed_BxL]),
        )

    with users_code("The model"), jax.default_matmul_precision("float32"):
        logits_BxLxV, other_BxLxV = devices.run_once(both, params)
    if logits_BxLxV.shape[-1] < vocab_size:
        raise UsageError(
            f"The model gives {logits_BxLxV.shape[-1]} logits, and the task has {vocab_size} "
            "tokens. Give both one vocab_size."
        )
    if np.isnan(logits_BxLxV).any():
        raise UsageError(
            f"The model gives NaN on tokens from 0 to {vocab_size - 1}, in rows of {length}. "
            "Check the sizes of its embeddings."
        )
    if logits_BxLxV.min() >= 0 and np.allclose(logits_BxLxV.sum(axis=-1), 1, atol=0.01):
        raise UsageError("The model gives probabilities. Drop its last softmax, to give logits.")
    is_moved_BxL = ~np.isclose(logits_BxLxV, other_BxLxV, rtol=1e-5, atol=1e-6).all(axis=-1)
    if is_moved_BxL[1].any():
        raise UsageError("The model's logits for one row depend on the others. Check its axes.")
    if is_moved_BxL[0, :cut].any():
        raise UsageError(_NOT_CAUSAL.format("later tokens"))
    kept = np.nan_to_num(logits_BxLxV[:, -1].ravel())
    return kept[np.linspace(0, kept.size - 1, _NUMBERS_KEPT).astype(int)].tolist()


def require_causal(
    model: Model, shapes: Params, rows_BxL: np.ndarray, scored: np.ndarray, vocab_size: int
) -> None:
    """Changes real rows from each `scored` position on. What predicts that one must not move."""
    params, length = _any_weights(shapes, np.random.RandomState(0)), rows_BxL.shape[1]
    chosen = np.unique(scored[np.linspace(0, len(scored) - 1, _MOST_POSITIONS).astype(int)])
    tokens_BxL = rows_BxL[np.arange(_ROWS) % len(rows_BxL)]

    def logits_before(position: jax.Array, shift: jax.Array, params: Params) -> jax.Array:
        changed = jnp.where(jnp.arange(length) < position, tokens_BxL, tokens_BxL + shift)
        return model.logits(params, changed % vocab_size, jnp.full((_ROWS, 1), position - 1))

    def has_moved(params: Params) -> jax.Array:
        trials = np.repeat(chosen, 2), np.tile([0, 1], len(chosen))
        logits = jax.lax.map(lambda trial: logits_before(trial[0], trial[1], params), trials)
        return ~jnp.isclose(logits[::2], logits[1::2], 1e-5, 1e-6, equal_nan=True).all((1, 2, 3))

    with users_code("The model"), jax.default_matmul_precision("float32"):
        leaks = chosen[devices.run_once(has_moved, params)]
    if leaks.size:
        raise UsageError(_NOT_CAUSAL.format(f"the answer at position {leaks[0]}, or what follows"))


def has_dropout(model: Model, shapes: Params, rows_BxL: np.ndarray) -> bool:
    """Whether its logits in training depend on a random key."""
    at_BxL = np.broadcast_to(np.arange(rows_BxL.shape[1]), rows_BxL.shape)

    def with_two_keys(params: Params) -> jax.Array:
        def logits(key: jax.Array) -> jax.Array:
            return model.in_training(key).logits(params, jnp.asarray(rows_BxL), jnp.asarray(at_BxL))

        return jax.lax.map(logits, jax.random.split(keys.root("probe")))

    one, other = devices.run_once(with_two_keys, _any_weights(shapes, np.random.RandomState(0)))
    return not np.array_equal(one, other)


def is_same(one: list[float] | None, other: list[float] | None) -> bool:
    """Whether two probes agree. The built-in model has none."""
    if one is None or other is None:
        return one == other
    return bool(np.allclose(one, other, rtol=0, atol=1e-3 * np.std(one) + 1e-6))


def _any_weights(shapes: Params, random: np.random.RandomState) -> Params:
    def weights(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise UsageError(
                f"The parameter {path_name(path)} has type {leaf.dtype}, which has no gradient. "
                "Keep it outside the parameters."
            )
        fan_in = max(leaf.shape, default=1)
        values = random.uniform(-2, 2, leaf.shape) / fan_in**0.5 + (leaf.ndim < 2) / 2
        return np.asarray(values, leaf.dtype)

    return jax.tree.map_with_path(weights, shapes)
