"""The tap: the point in attention at which reads and levers see, and may change, the scores.

The built-in model is handed a tap function. A user's model calls `tap` in place of its softmax,
and `listening` forwards that call.

Shapes: B rows, L tokens a row, Q queries a row, H heads, K size of a head.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state, set_current_trace, take_current_trace

from plateau_jax.errors import UsageError, checking_shapes

_MASKED = -1e8  # models mask with anything from -1e9 to -inf


class Scores(NamedTuple):
    """One layer's attention, just before the softmax.

    Attributes:
        layer: The layer's number, from 0.
        values: BxHxQxL scaled scores in float32, with no mask applied.
        visible: True where a query may attend to a key. It broadcasts to BxHxQxL.
        queries: BxQ, or 1xQ. The position of each query in its row.
    """

    layer: int
    values: jax.Array
    visible: jax.Array
    queries: jax.Array


def attend(scores: Scores) -> jax.Array:
    """Returns the masked softmax of the scores. As a tap, it changes nothing."""
    return jax.nn.softmax(jnp.where(scores.visible, scores.values, -jnp.inf), axis=-1)


class _Listener(NamedTuple):
    to_weights: Callable[[Scores], jax.Array]
    layer_numbers: Iterator[int]
    tokens_shape: tuple[int, ...] | None  # None for a model that is given no rows of tokens
    trace: Any  # the JAX trace that the model was called in


_LISTENER = contextvars.ContextVar[_Listener | None]("listener", default=None)


@contextlib.contextmanager
def listening(to_weights: Callable[[Scores], jax.Array], tokens_BxL: Any) -> Iterator[None]:
    """Forwards each call of `tap` to `to_weights`, and numbers the layers in the calls' order."""
    shape = None if tokens_BxL is None else tokens_BxL.shape
    listener = _Listener(to_weights, itertools.count(), shape, get_opaque_trace_state())
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def tap(scores: jax.Array, *, causal: bool = True) -> jax.Array:
    """Turns attention scores into causal attention weights, in place of a model's softmax.

    Call it once in each layer, so that the reads and the attention levers can reach the scores.
    Outside a job it is a masked softmax and no more.

    Args:
        scores: Scaled scores of shape (rows, heads, length, length) or (rows, length, length).
            Under the model's own `vmap`, they lack the axes that it maps over. They may be masked
            already: a score of -1e8 or less counts as masked.
        causal: Whether to hide later positions. Only `Experiment.from_loss` takes a model that
            does not.

    Returns:
        The attention weights, with the shape and the type of `scores`.

    Raises:
        UsageError: If the shape is wrong, or if a job finds the call inside the model's own `jit`,
            `scan` or `remat`.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import plateau_jax as pj
        >>> jax.jit(pj.tap)(jnp.zeros((1, 2, 2))).tolist()
        [[[1.0, 0.0], [0.5, 0.5]]]
    """
    listener = _LISTENER.get()
    if listener and listener.trace != get_opaque_trace_state():
        return _tap_outside_vmap(scores, causal)
    rows, length = len(scores), scores.shape[-1]
    if listener and listener.tokens_shape:
        rows, length = listener.tokens_shape
    elif not listener and scores.ndim == 2:  # one head on one row, perhaps under a `vmap`
        return tap(scores[None], causal=causal)[0]
    with checking_shapes(
        f"pj.tap takes scores of shape (rows, heads, length, length), here ({rows}, heads, "
        f"{length}, {length}), not {scores.shape}."
    ):
        chex.assert_rank(scores, {3, 4})
        chex.assert_shape(scores, (rows, ..., length, length))

    values_BxHxLxL = scores.reshape(rows, -1, length, length).astype(jnp.float32)
    positions_L = jnp.arange(length)
    is_self = positions_L[:, None] == positions_L  # always visible, so that no softmax is empty
    is_causal = positions_L[:, None] >= positions_L if causal else True
    visible = is_causal & (is_self | ~(values_BxHxLxL <= _MASKED))
    values_BxHxLxL = jnp.where(values_BxHxLxL <= _MASKED, 0, values_BxHxLxL)

    layer = next(listener.layer_numbers) if listener else 0
    to_weights = listener.to_weights if listener else attend
    weights = to_weights(Scores(layer, values_BxHxLxL, visible, positions_L[None]))
    return weights.reshape(scores.shape).astype(scores.dtype)


def _tap_outside_vmap(scores: Any, causal: bool) -> jax.Array:
    """Taps the scores of all examples at once, from inside the model's own `vmap`.

    A lever's measures read them after the `vmap` has ended, which JAX has no public way to allow.
    So this takes the whole array out of its tracer, and puts the weights into a new one.
    """
    with take_current_trace() as current:
        is_mapped = getattr(scores, "_trace", None) is current
    if not is_mapped or getattr(scores, "batch_dim", None) is None:
        raise UsageError(
            "pj.tap was called inside the model's own jit, scan or remat, or in a vmap that does "
            "not map its scores, where they cannot be reached. Remove that wrapper: the whole step "
            "is compiled anyway."
        )
    with set_current_trace(current.parent_trace):
        weights = tap(jnp.moveaxis(scores.val, scores.batch_dim, 0), causal=causal)
    mapped: jax.Array = type(scores)(current, weights, 0)
    return mapped


def tapped_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    causal: bool = True,
    **_: Any,
) -> jax.Array:
    """Computes causal attention through `tap`. Pass it as `attention_fn` to a Flax layer.

    The layer supplies the arguments.

    Args:
        query: Queries of shape (rows, length, heads, size).
        key: Keys of that shape.
        value: Values of shape (rows, length, heads, value size).
        bias: Added to the scores, whose shape is (rows, heads, length, length).
        mask: False where a query may not attend. With `causal`, that mask applies too.
        dropout_rng: The key for dropout on the attention weights.
        dropout_rate: The share of the weights that is dropped.
        broadcast_dropout: Whether all rows and heads share one dropout mask.
        deterministic: Whether dropout is off.
        causal: As in `tap`. To change it, use `functools.partial`.
        **_: Any other argument of the layer, which is ignored.

    Returns:
        The attention output, with the shape of `value`.

    Raises:
        UsageError: Where `tap` does.

    Example:
        >>> import flax.linen as nn
        >>> import plateau_jax as pj
        >>> layer = nn.MultiHeadDotProductAttention(num_heads=2, attention_fn=pj.tapped_attention)
    """
    b = "b" if query.ndim == 4 else ""  # under the model's own `vmap` there is one row
    scores_BxHxLxL = jnp.einsum(f"{b}qhk,{b}lhk->{b}hql", query * query.shape[-1] ** -0.5, key)
    scores_BxHxLxL += 0 if bias is None else bias  # adding 0 is part of stored jobs' hashes
    if mask is not None:
        scores_BxHxLxL = jnp.where(mask, scores_BxHxLxL, -jnp.inf)
    weights = tap(scores_BxHxLxL, causal=causal)
    if dropout_rate and not deterministic and dropout_rng is not None:
        shape = weights.shape[-2:] if broadcast_dropout else weights.shape
        is_kept = jax.random.bernoulli(dropout_rng, 1 - dropout_rate, shape)
        weights *= is_kept / (1 - dropout_rate)
    return jnp.einsum(f"{b}hql,{b}lhk->{b}qhk", weights, value)
