"""What the levers on the weights have in common."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Observation
from plateau_jax.models.base import Params, by_path, path_name

HALVES = ("copy", "match")


def part_names(experiment: Experiment, part: str) -> list[str]:
    """The leaves of `all` weights, of the `hidden` matrices, or of the `copy` or `match` half.

    Those that the optimizer leaves frozen are in no part.
    """
    trained, hidden = experiment.behaviour.trained, experiment.hidden_matrices
    if part == "all":
        return [path for path in by_path(experiment.shapes[0]) if path in trained]
    paths = hidden if part == "hidden" else experiment.model.half(part, hidden)
    return [path for path in paths if path in trained]


def require_part(experiment: Experiment, part: str) -> None:
    if not part_names(experiment, "all"):
        raise UsageError("the optimizer moves no weight. Give it a rate above 0.")
    if not part_names(experiment, part):
        raise UsageError(
            f"the model trains no {part} weight matrix that its names give away. Make it with "
            f"parts={{{part!r}: REGEX}}, for paths such as {part_names(experiment, 'all')[-1]}."
        )


def take(tree: Params, experiment: Experiment, part: str) -> dict[str, jax.Array]:
    """One part of a tree shaped like the parameters, by name. Hidden matrices come as 2-D."""
    leaves = by_path(tree)
    shapes = experiment.hidden_matrices
    return {
        name: leaves[name].reshape(shapes.get(name, leaves[name].shape))
        for name in part_names(experiment, part)
    }


def put(tree: Params, replacements: Mapping[str, jax.Array]) -> Params:
    """The inverse of `take`."""

    def replace(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        return replacements.get(path_name(path), leaf).reshape(leaf.shape)

    return jax.tree.map_with_path(replace, tree)


def hidden_or_all(tree: Params, experiment: Experiment) -> Params:
    return take(tree, experiment, "hidden") or tree


def rms(tree: Any) -> jax.Array:
    """Over every number of the tree; NaN if it has none."""
    leaves = jax.tree.leaves(tree)
    total = sum((jnp.square(leaf).sum() for leaf in leaves), jnp.zeros(()))
    return jnp.sqrt(total / sum(leaf.size for leaf in leaves))


def difference(after: Any, before: Any) -> Any:
    return jax.tree.map(jnp.subtract, after, before)


def normal_like(key: jax.Array, tree: Any) -> Any:
    """Standard normal noise for every leaf, from one call to the generator."""
    leaves, structure = jax.tree.flatten(tree)
    *cuts, total = itertools.accumulate(leaf.size for leaf in leaves)
    parts = jnp.split(jax.random.normal(key, (total,)), cuts)
    return jax.tree.map(
        lambda p, leaf: p.reshape(leaf.shape), jax.tree.unflatten(structure, parts), tree
    )


def movement(seen: Observation) -> jax.Array:
    """The RMS of the optimizer's step in the hidden matrices, or with none, in all weights."""
    return rms(hidden_or_all(seen.updates.replaced, seen.experiment))


def weight_rms(seen: Observation) -> jax.Array:
    """The size of those weights."""
    return rms(hidden_or_all(seen.params, seen.experiment))
