"""The tap: the point in attention at which reads and levers see, and may change, the scores.

The built-in model is handed a tap function. A user's model calls `tap` in place of its softmax,
and `with_tap` forwards that call.

Shapes: B rows, L tokens a row, Q queries a row, H heads, K size of a head.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax.errors import UsageError
from plateau_jax.models.marker import MARKER, intercept, masked_softmax

_MASKED = -1e8  # models mask with anything from -1e9 to -inf
HOW_TO_TAP = (
    "Call pj.dot_product_attention in place of JAX's, pass attention_fn=pj.tapped_attention to "
    "Flax's attention, or call pj.tap(scores) in place of your softmax."
)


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
    return masked_softmax(scores.values, scores.visible)


def with_tap(
    model: Callable[[], Any], to_weights: Callable[[Scores], jax.Array], tokens_BxL: Any
) -> Any:
    """Runs a user's model, and forwards each call of `tap`. The calls' order numbers the layers.

    `tokens_BxL` is None for a model that is given no rows of tokens.
    """
    if to_weights is attend:  # so the model keeps its own scan and remat
        return model()
    layers = itertools.count()

    def handle(values: jax.Array, visible: jax.Array) -> jax.Array:
        rows, length = (len(values), values.shape[-1]) if tokens_BxL is None else tokens_BxL.shape
        if values.ndim < 3 or (len(values), *values.shape[-2:]) != (rows, length, length):
            raise UsageError(
                f"pj.tap takes scores of shape (rows, heads, length, length), here ({rows}, heads, "
                f"{length}, {length}), not {values.shape}."
            )
        by_head = (array.reshape(rows, -1, length, length) for array in (values, visible))
        scores = Scores(next(layers), next(by_head), next(by_head), jnp.arange(length)[None])
        return to_weights(scores).reshape(values.shape)

    return intercept(model, handle)


def tap(scores: jax.Array, *, causal: bool = True) -> jax.Array:
    """Turns attention scores into causal attention weights, in place of a model's softmax.

    Call it once in each layer, so that the reads and the attention levers can reach the scores.
    It works under `jit`, `scan`, `remat` and `vmap`. Outside a job it is a masked softmax.

    Args:
        scores: Scaled scores of shape (rows, heads, length, length) or (rows, length, length).
            Under the model's own `vmap`, they lack the axes that it maps over. They may be masked
            already: a score of -1e8 or less counts as masked.
        causal: Whether to hide later positions. Only `Experiment.from_loss` takes a model that
            does not.

    Returns:
        The attention weights, with the shape and the type of `scores`.

    Raises:
        UsageError: If the shape is wrong.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import plateau_jax as pj
        >>> jax.jit(pj.tap)(jnp.zeros((1, 2, 2))).tolist()
        [[[1.0, 0.0], [0.5, 0.5]]]
    """
    length = scores.shape[-1]
    if scores.shape[-2:] != (length, length):
        raise UsageError(
            f"pj.tap takes scores of shape (rows, heads, length, length), not {scores.shape}."
        )
    values = scores.astype(jnp.float32)
    positions_L = jnp.arange(length)
    is_causal = positions_L[:, None] >= positions_L if causal else True
    visible = is_causal & ~(values <= _MASKED)
    # A query that is masked everywhere sees itself, so that no softmax is empty.
    visible |= (positions_L[:, None] == positions_L) & ~visible.any(axis=-1, keepdims=True)
    weights: jax.Array = MARKER.bind(jnp.where(values <= _MASKED, 0, values), visible)
    return weights.astype(scores.dtype)


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: jax.Array | None = None,
    key_value_seq_lengths: jax.Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Replaces `jax.nn.dot_product_attention`, so that reads and levers can reach the attention.

    It works under `jit`, `scan`, `remat` and `vmap`. While a read or an attention lever is at work,
    the layers are unrolled and their attention weights are held in memory.

    Args:
        query: Queries of shape (rows, length, heads, size), or with no rows.
        key: Keys of that shape. For grouped-query attention they have fewer heads.
        value: Values, shaped like the keys.
        bias: Added to the scores, whose shape is (rows, heads, length, length).
        mask: False where a query may not attend.
        scale: What the scores are multiplied by. Default: one over the square root of the size.
        is_causal: Whether to hide later positions.
        query_seq_lengths: Each row's queries before its padding. The output is 0 after them.
        key_value_seq_lengths: Each row's keys before its padding.
        local_window_size: How far a query sees: one number, or one to the left and one to the
            right.
        implementation: Ignored, since a fused kernel shows no attention weights.

    Returns:
        The attention output, with the shape of `query`. Attention from one sequence to another of
        a different length is left to JAX, and is not read.

    Examples:
        >>> import jax.numpy as jnp
        >>> import plateau_jax as pj
        >>> x = jnp.ones((1, 5, 2, 8))
        >>> pj.dot_product_attention(x, x, x, is_causal=True).shape
        (1, 5, 2, 8)
    """
    length, heads, size = query.shape[-3:]
    if key.shape[-3] != length:
        options: dict[str, Any] = {
            "scale": scale,
            "is_causal": is_causal,
            "local_window_size": local_window_size,
        }
        options |= {
            "query_seq_lengths": query_seq_lengths,
            "key_value_seq_lengths": key_value_seq_lengths,
        }
        return jax.nn.dot_product_attention(query, key, value, bias, mask, **options)
    key, value = _for_each_head(key, heads), _for_each_head(value, heads)
    scores = jnp.einsum("...qhk,...lhk->...hql", query, key, preferred_element_type=jnp.float32)
    scores *= size**-0.5 if scale is None else scale
    if bias is not None:
        scores = (scores + bias).reshape(scores.shape).astype(jnp.float32)
    back_LxL = jnp.arange(length)[:, None] - jnp.arange(length)
    left, right = np.broadcast_to(length if local_window_size is None else local_window_size, 2)
    visible = (back_LxL <= left) & (back_LxL >= (0 if is_causal else -right)) & (scores > _MASKED)
    if mask is not None:
        visible = (visible & (mask != 0)).reshape(scores.shape)
    if key_value_seq_lengths is not None:
        is_real_BxL = jnp.arange(length) < key_value_seq_lengths[:, None]
        visible = (visible & is_real_BxL[:, None, None]).reshape(scores.shape)
    is_empty = ~visible.any(axis=-1, keepdims=True)  # such a query attends evenly, as in JAX's own
    weights = MARKER.bind(jnp.where(visible, scores, 0), visible | is_empty)
    output = jnp.einsum("...hql,...lhk->...qhk", weights.astype(value.dtype), value)
    if query_seq_lengths is None:
        return output
    is_real_BxL = jnp.arange(length) < query_seq_lengths[:, None]
    return (output * is_real_BxL[..., None, None]).reshape(output.shape)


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

    Examples:
        >>> import flax.linen as nn
        >>> import plateau_jax as pj
        >>> layer = nn.MultiHeadDotProductAttention(num_heads=2, attention_fn=pj.tapped_attention)
    """
    key, value = _for_each_head(key, query.shape[-2]), _for_each_head(value, query.shape[-2])
    b = "b" if query.ndim == 4 else ""  # under the model's own `vmap` there is one row
    scores_BxHxLxL = jnp.einsum(f"{b}qhk,{b}lhk->{b}hql", query * query.shape[-1] ** -0.5, key)
    scores_BxHxLxL += 0 if bias is None else bias
    if mask is not None:
        scores_BxHxLxL = jnp.where(mask, scores_BxHxLxL, -jnp.inf)
    weights = tap(scores_BxHxLxL, causal=causal)
    if dropout_rate and not deterministic and dropout_rng is not None:
        shape = weights.shape[-2:] if broadcast_dropout else weights.shape
        is_kept = jax.random.bernoulli(dropout_rng, 1 - dropout_rate, shape)
        weights *= is_kept / (1 - dropout_rate)
    return jnp.einsum(f"{b}hql,{b}lhk->{b}qhk", weights, value)


def _for_each_head(shared: jax.Array, heads: int) -> jax.Array:
    """Repeats the keys or the values that a group of query heads shares."""
    groups = shared.shape[-2]
    return shared if groups == heads else jnp.repeat(shared, heads // groups, axis=-2)
