"""The parts of an optax state: moments, schedules' clocks, hyperparameters and accumulators."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from plateau_jax.models.base import path_name

_FIRST_MOMENTS = ("mu", "trace", "momentum")
_MOMENTS = {
    *_FIRST_MOMENTS,
    *("nu", "nu_max", "sum_of_squares", "e_g", "e_x", "ema", "v", "v_row", "v_col"),
    *("m", "n", "g", "t", "m1", "m2"),  # Adan's and AdEMAMix's
}


def is_clock(node: Any) -> bool:
    """In optax, a state that holds a count and nothing else is a schedule's clock."""
    return _fields(node) == {"count"}


def is_moments(node: Any) -> bool:
    """Whether it holds running means of gradients, with at most the count that corrects them.

    A state of the user's own is left out, since its count may drive a schedule too.
    """
    is_known = type(node).__module__.startswith(("optax.", "plateau_jax."))
    held = _fields(node) - {"count", "count_m2", "ns_coeffs"}
    return is_known and bool(held) and held <= _MOMENTS


def holds_optax_arrays(node: Any) -> bool:
    """Whether it is an optax state with more than counts in it."""
    is_state = type(node).__module__.startswith("optax.") or is_moments(node)
    return is_state and any(leaf.ndim for leaf in jax.tree.leaves(node))


def is_injected(node: Any) -> bool:
    """Whether it is the state of `optax.inject_hyperparams`."""
    return "hyperparams" in _fields(node)


def is_accumulator(node: Any) -> bool:
    return isinstance(node, optax.MultiStepsState | optax.ApplyEvery)


def find(state: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """The outermost nodes of this kind."""
    return [node for node in jax.tree.leaves(state, is_leaf=is_wanted) if is_wanted(node)]


def restart(optimizer: optax.GradientTransformation, state: Any, params: Any) -> Any:
    """`state` with fresh moments. Schedules, hyperparameters and all else go on as they were."""

    def choose(fresh: Any, old: Any) -> Any:
        if not is_moments(fresh):
            return old
        return fresh._replace(count_m2=old.count_m2) if "count_m2" in _fields(old) else fresh

    return jax.tree.map(choose, optimizer.init(params), state, is_leaf=is_moments)


def start_at(optimizer: optax.GradientTransformation, params: Any, update: Any) -> Any:
    """A fresh state whose schedules stand at this update."""

    def wind(node: Any) -> Any:
        return node._replace(count=node.count + update) if is_clock(node) else node

    return jax.tree.map(wind, optimizer.init(params), is_leaf=is_clock)


def with_hyperparameters(
    optimizer: optax.GradientTransformationExtraArgs, state: Any
) -> optax.GradientTransformationExtraArgs:
    """The same optimizer, whose fresh state has the injected hyperparameters of `state`."""

    def copy(fresh: Any, old: Any) -> Any:
        if not is_injected(fresh):
            return fresh
        return fresh._replace(hyperparams=jax.tree.map(jnp.asarray, old.hyperparams))

    def init(params: Any) -> Any:
        return jax.tree.map(copy, optimizer.init(params), state, is_leaf=is_injected)

    return optax.GradientTransformationExtraArgs(init, optimizer.update)


def batches_held(state: Any) -> Any:
    """How many batches' gradients it has accumulated since its last step."""
    for node in find(state, is_accumulator):
        return node.mini_step if isinstance(node, optax.MultiStepsState) else node.count
    return 0


def moments_by_path(state: Any, names: tuple[str, ...] = _FIRST_MOMENTS) -> dict[str, jax.Array]:
    """For each parameter that has one, the first moment with one of these names."""
    moments: dict[str, jax.Array] = {}
    for node in find(state, is_moments):
        for name in names:
            for path, leaf in jax.tree.leaves_with_path(getattr(node, name, None)):
                moments.setdefault(path_name(path), leaf)
    return moments


def unknown_leaves(state: Any) -> list[Any]:
    """The arrays that are none of the parts above. They may change the rate in any way."""

    def is_known(node: Any) -> bool:
        return is_clock(node) or is_moments(node) or is_wrapper(node)

    def is_wrapper(node: Any) -> bool:
        return is_injected(node) or isinstance(
            node, optax.MultiStepsState | optax.ApplyIfFiniteState
        )

    leaves = []
    for node in jax.tree.leaves(state, is_leaf=is_known):
        if is_wrapper(node):
            for name in ("inner_state", "inner_opt_state", "hyperparams_states"):
                leaves += unknown_leaves(getattr(node, name, None))
        elif not is_known(node):
            leaves.append(node)
    return leaves


def _fields(node: Any) -> set[str]:
    return set(getattr(node, "_fields", ()))
