"""Finds the parts of an optax state: moments, clocks, hyperparameters and accumulators."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from plateau_jax.keys import is_key, raw_keys
from plateau_jax.models.base import by_path

_FIRST_MOMENTS = ("mu", "trace", "momentum")
_MOMENTS = {
    *_FIRST_MOMENTS,
    *("nu", "nu_max", "sum_of_squares", "e_g", "e_x", "ema", "v", "v_row", "v_col"),
    *("m", "n", "g", "t", "m1", "m2"),  # Adan's and AdEMAMix's
}


def is_clock(node: Any) -> bool:
    """Returns whether this is a schedule's clock: in optax, a state that holds only a count."""
    return _fields(node) == {"count"}


def is_moments(node: Any) -> bool:
    """Returns whether this holds only running means of gradients, and their bias-correcting count.

    A state of the user's own is left out, since its count may drive a schedule too.
    """
    is_known = type(node).__module__.startswith(("optax.", "plateau_jax."))
    held = _fields(node) - {"count", "count_m2", "ns_coeffs"}
    return is_known and bool(held) and held <= _MOMENTS


def is_injected(node: Any) -> bool:
    """Returns whether this is the state of `optax.inject_hyperparams`."""
    return "hyperparams" in _fields(node)


def is_accumulator(node: Any) -> bool:
    """Returns whether this adds up the gradients of several batches."""
    return isinstance(node, optax.MultiStepsState | optax.ApplyEvery)


def find(state: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """Returns the outermost nodes of `state` that pass the test."""
    return [node for node in jax.tree.leaves(state, is_leaf=is_wanted) if is_wanted(node)]


def restart(optimizer: optax.GradientTransformation, state: Any, params: Any) -> Any:
    """Returns `state` with fresh moments. Schedules, hyperparameters and all else are kept."""

    def choose(fresh: Any, old: Any) -> Any:
        if not is_moments(fresh):
            return old
        if "count_m2" in _fields(old):  # it drives AdEMAMix's schedules
            return fresh._replace(count_m2=old.count_m2)
        return fresh

    return jax.tree.map(choose, optimizer.init(params), state, is_leaf=is_moments)


def start_at(optimizer: optax.GradientTransformation, params: Any, update: Any) -> Any:
    """Returns a fresh state whose schedules stand at this update."""

    def set_clock(node: Any) -> Any:
        return node._replace(count=node.count + update) if is_clock(node) else node

    return jax.tree.map(set_clock, optimizer.init(params), is_leaf=is_clock)


def with_hyperparameters(
    optimizer: optax.GradientTransformationExtraArgs, state: Any
) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer with an `init` that copies the injected hyperparameters of `state`."""

    def copy(fresh: Any, old: Any) -> Any:
        if not is_injected(fresh):
            return fresh
        return fresh._replace(hyperparams=jax.tree.map(jnp.asarray, old.hyperparams))

    def init(params: Any) -> Any:
        return jax.tree.map(copy, optimizer.init(params), state, is_leaf=is_injected)

    return optax.GradientTransformationExtraArgs(init, optimizer.update)


def is_schedule_free(node: Any) -> bool:
    return isinstance(node, optax.contrib.ScheduleFreeState)


def with_raw_keys(
    optimizer: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer with any random key of its state held as integers, for NumPy."""

    def update(updates: Any, state: Any, params: Any, **more: Any) -> Any:
        template = jax.eval_shape(optimizer.init, params)
        if any(map(is_key, jax.tree.leaves(template))):
            state = jax.tree.map(_wrap_like, state, optimizer.init(params))
        updates, state = optimizer.update(updates, state, params, **more)
        return updates, raw_keys(state)

    return optax.GradientTransformationExtraArgs(lambda p: raw_keys(optimizer.init(p)), update)


def batches_held(state: Any) -> Any:
    """Returns how many batches' gradients have accumulated since the last step."""
    for node in find(state, is_accumulator):
        return node.mini_step if isinstance(node, optax.MultiStepsState) else node.count
    return 0


def moments_by_path(state: Any, names: tuple[str, ...] = _FIRST_MOMENTS) -> dict[str, jax.Array]:
    """Returns each parameter's moment by path: the first one found under any of these names."""
    moments: dict[str, jax.Array] = {}
    for node in find(state, is_moments):
        for name in names:
            for path, leaf in by_path(getattr(node, name, None)).items():
                moments.setdefault(path, leaf)
    return moments


def unknown_leaves(state: Any) -> list[Any]:
    """Returns the arrays that are none of the parts above. They may change the rate in any way."""

    def is_known(node: Any) -> bool:
        return is_clock(node) or is_moments(node) or is_wrapper(node)

    def is_wrapper(node: Any) -> bool:
        wrappers = (optax.MultiStepsState, optax.ApplyIfFiniteState)
        return is_injected(node) or isinstance(node, wrappers)

    leaves = []
    for node in jax.tree.leaves(state, is_leaf=is_known):
        if is_wrapper(node):
            for name in ("inner_state", "inner_opt_state", "hyperparams_states"):
                leaves += unknown_leaves(getattr(node, name, None))
        elif not is_known(node):
            leaves.append(node)
    return leaves


def _wrap_like(leaf: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like)) if is_key(like) else leaf


def _fields(node: Any) -> set[str]:
    return set(getattr(node, "_fields", ()))
