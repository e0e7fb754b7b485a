"""Defines Muon, and the AdamW of the presets.

`state` finds the parts of any optax state, and `probe` finds out what a user's optimizer does.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the coefficients of x, x^3 and x^5


@dataclasses.dataclass(frozen=True)
class AdamW(Settings):
    """AdamW as settings, so that a run folder can record it and an override can change it.

    Over its first `warmup` updates, the learning rate rises linearly to its full value.
    """

    learning_rate: float = setting(1e-4, at_least=0)
    weight_decay: float = setting(0.01, at_least=0)
    b1: float = setting(0.9, at_least=0, at_most=0.9999)
    b2: float = setting(0.999, at_least=0, at_most=0.999999)
    eps: float = setting(1e-8, above=0)
    warmup: int = setting(0, at_least=0, at_most=100_000_000, added=True)

    @functools.cached_property
    def schedule(self) -> optax.ScalarOrSchedule:
        """The learning rate, as optax takes it. With no warm-up, the state has no step count."""
        if not self.warmup:
            return self.learning_rate
        return lambda count: self.learning_rate * jnp.minimum((count + 1) / self.warmup, 1)

    def transform(self) -> optax.GradientTransformation:
        return optax.adamw(
            self.schedule, self.b1, self.b2, self.eps, weight_decay=self.weight_decay
        )


class MuonState(NamedTuple):
    """The running mean of the gradients."""

    momentum: optax.Updates


def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: float = 0.0,
    momentum: float = 0.95,
    steps: int = 5,
) -> optax.GradientTransformation:
    """Builds the Muon optimizer (Jordan et al. 2024), which orthogonalises each matrix's update.

    It follows `torch.optim.Muon` with `match_rms_adamw`, so its updates are about as large as
    AdamW's at the same rate. For each matrix W with gradient g, with no bias correction:

        m = momentum * m + (1 - momentum) * g
        X = orthogonalised((1 - momentum) * g + momentum * m)
        W = W - learning_rate * (0.2 * sqrt(max(rows, cols)) * X + weight_decay * W)

    Every leaf must be 2-D. Give embeddings and norms another optimizer with `optax.partition`.

    Args:
        learning_rate: A rate, or an optax schedule.
        weight_decay: Decoupled weight decay, as in AdamW.
        momentum: The decay of the gradients' running mean.
        steps: How many Newton-Schulz steps orthogonalise each update.

    Returns:
        An optax transform. Its `init` raises `UsageError` for a leaf that is not 2-D.

    Examples:
        >>> import numpy as np
        >>> import optax
        >>> import plateau_jax as pj
        >>> params = {"kernel": np.ones((4, 8), "float32"), "bias": np.zeros(8, "float32")}
        >>> optimizer = optax.partition(
        ...     {"matrix": pj.muon(1e-3), "other": optax.adamw(1e-3)},
        ...     {"kernel": "matrix", "bias": "other"},
        ... )
        >>> state = optimizer.init(params)
    """

    def init(params: optax.Params) -> MuonState:
        for path, leaf in jax.tree.leaves_with_path(params):
            if leaf.ndim != 2:
                raise UsageError(
                    f"Muon takes 2-D leaves, but {jax.tree_util.keystr(path)} has shape "
                    f"{leaf.shape}. Send it to another optimizer with optax.partition."
                )
        return MuonState(jax.tree.map(jnp.zeros_like, params))

    def blend(mean: jax.Array, gradient: jax.Array) -> jax.Array:
        return momentum * mean + (1 - momentum) * gradient

    def directions(stack: jax.Array) -> jax.Array:
        return 0.2 * math.sqrt(stack.shape[-1]) * orthogonalise(stack, steps)

    def update(gradients: optax.Updates, state: Any, params: Any = None) -> tuple[Any, MuonState]:
        means = jax.tree.map(blend, state.momentum, gradients)
        nesterov = jax.tree.map(blend, means, gradients)
        return _map_stacked(directions, nesterov), MuonState(means)

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay) if weight_decay else optax.identity(),
        optax.scale_by_learning_rate(learning_rate),
    )


def orthogonalise(stack: jax.Array, steps: int = 5) -> jax.Array:
    """Pushes each matrix's singular values toward 1 by Newton-Schulz steps."""
    a, b, c = _NEWTON_SCHULZ
    x = stack / jnp.maximum(jnp.linalg.norm(stack, axis=(-2, -1), keepdims=True), 1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def stack_by_shape(matrices: Sequence[jax.Array]) -> dict[tuple[int, ...], jax.Array]:
    """Stacks the matrices that have one shape, so that one product serves them all.

    A tall matrix is transposed first, which makes its Gram matrix the smaller one.

    Returns:
        Each stack, by the indices of its matrices.
    """
    wide = [matrix.T if matrix.shape[0] > matrix.shape[1] else matrix for matrix in matrices]
    members: dict[tuple[int, ...], list[int]] = {}
    for index, matrix in enumerate(wide):
        members.setdefault(matrix.shape, []).append(index)
    return {tuple(group): jnp.stack([wide[i] for i in group]) for group in members.values()}


def _map_stacked(function: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
    """Applies `function` to each stack of a tree's matrices, and returns a tree of the results."""
    matrices, structure = jax.tree.flatten(tree)
    for indices, stack in stack_by_shape(matrices).items():
        for index, result in zip(indices, jnp.unstack(function(stack)), strict=True):
            matrices[index] = result if result.shape == matrices[index].shape else result.T
    return jax.tree.unflatten(structure, matrices)
