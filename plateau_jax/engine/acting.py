"""Whether a user's lever changed an update by more than rounding.

Training amplifies rounding, so two branches that drift apart do not show it. It is read within
one update, from what each hook was given and what it returned.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from plateau_jax.engine.gating import Gated
from plateau_jax.levers.arguments import Observation, Trail
from plateau_jax.levers.base import fills

_ROUNDING = 1e-4  # of an array's norm


def has_acted(levers: Sequence[Gated], seen: Observation, trails: Sequence[Trail]) -> jax.Array:
    """1 if any of `trails`, the attention, the loss or the rows' shape was changed, else 0."""
    signs = [has_changed(trails), seen.added_loss != 0]
    signs += [gated.is_open for gated in levers if fills(gated.lever, "reshape")]
    if any(fills(gated.lever, hook) for gated in levers for hook in ("scores", "weights")):
        for layer in seen.attention:
            untouched = jax.nn.softmax(layer.scores.untouched, where=layer.visible)
            signs.append(_differs(untouched, jnp.where(layer.visible, layer.weights.final, 0)))
    return jnp.array(signs, jnp.float32).max()


def has_changed(trails: Sequence[Trail]) -> jax.Array:
    signs = [False]
    for trail in trails:
        signs += jax.tree.leaves(jax.tree.map(_differs, trail.untouched, trail.final))
    return jnp.array(signs).any().astype(jnp.float32)


def _differs(old: Any, new: Any) -> Any:
    if old is new:
        return False
    if not jnp.issubdtype(jnp.asarray(old).dtype, jnp.floating):
        return jnp.any(old != new)
    old, new = jnp.float32(old), jnp.float32(new)
    return jnp.square(new - old).sum() > _ROUNDING**2 * jnp.square(old).sum()
