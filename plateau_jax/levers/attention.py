"""What the levers on attention have in common."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Attention, Observation


def require_tap(experiment: Experiment) -> None:
    if not experiment.tapped_layers:
        raise UsageError(
            "the model has no attention tap. Get its attention weights from pj.tap(scores), or "
            "pass attention_fn=pj.tapped_attention to Flax's attention."
        )


def total(seen: Observation, values: Callable[[Attention], jax.Array]) -> jax.Array:
    """The sum over every layer, row, head, query and visible position."""
    return jnp.stack([jnp.where(a.visible, values(a), 0).sum() for a in seen.attention]).sum()


def attention_entropy(seen: Observation) -> jax.Array:
    """In nats, before any dropout: the mean over layers, heads and queries."""
    entropy = total(seen, lambda layer: jax.scipy.special.entr(layer.weights.untouched))
    return entropy / total(seen, lambda layer: layer.weights.untouched)  # each query's sum to 1


def first_entropy(seen: Observation) -> jax.Array:
    """The entropy in the first update, where a branch has its control's weights and rows."""
    return jnp.where(seen.clock == 0, attention_entropy(seen), jnp.nan)
