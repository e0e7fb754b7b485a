"""The model of `Experiment.from_loss`: a user's `init` and `loss`, over weights of their own type.

The engine trains a pytree of float arrays. `trainable` takes those out of what `init` returns, be
that a plain pytree, Linen variables, an NNX module or an Equinox module, and `rebuild` puts them
back.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax import keys
from plateau_jax.errors import UsageError, checking_shapes, users_code
from plateau_jax.models.base import (
    STATEFUL,
    OwnModel,
    Params,
    Tap,
    by_path,
    call_nnx,
    load_nnx,
    nnx_params,
    nnx_variables,
    path_name,
)
from plateau_jax.models.tap import attend, with_tap

_SIGNATURE = "It is called as loss(params, batch, key), and key is None in evaluation."


@dataclasses.dataclass(frozen=True, eq=False)
class LossModel(OwnModel):
    """A model whose `apply(params, batch, key)` returns the loss and the other metrics, by name.

    Attributes:
        saved: The arrays that nothing trains, by path, where a checkpoint has supplied them.
    """

    saved: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def metrics(self, params: Params, batch: Any, tap: Tap = attend) -> dict[str, jax.Array]:
        """Returns `loss`, and whatever else the user's loss returns."""
        with users_code("The loss", _SIGNATURE):
            return dict(with_tap(lambda: self.apply(params, batch, self.key), tap, None))

    def with_variables(self, variables: Mapping[str, Any]) -> "LossModel":
        changed: Any = super().with_variables(variables)
        return dataclasses.replace(changed, saved=variables)

    def as_users(self, params: Params) -> Any:
        return rebuild(self.build, params, self.saved)


def wrap_loss(
    init: Callable[..., Any], loss: Callable[..., Any], parts: Mapping[str, Any]
) -> LossModel:
    if not (callable(init) and callable(loss)):
        raise UsageError("from_loss takes two functions: init(key) and loss(params, batch, key).")

    def apply(params: Params, batch: Any, key: jax.Array | None, saved: Any = None) -> Any:
        model = rebuild(init, params, saved or {})
        if _is_nnx(model):
            return _as_metrics(call_nnx(model, key, lambda: loss(model, batch, key)))
        return _as_metrics(loss(model, batch, key))

    return LossModel(
        make=lambda key, _: trainable(init(key)),
        apply=apply,
        parts=parts,
        make_variables=lambda key: untrained(init(key)),
        build=init,
    )


def trainable(model: Any) -> Params:
    """Returns a model's float arrays. All else in a pytree becomes None, as `eqx.filter` has it.

    Raises:
        UsageError: If it has none, or has state that training changes.
    """
    if _is_nnx(model):
        return nnx_params(model)
    if hasattr(model, "opt_state"):
        raise UsageError(
            f"The weights are a {type(model).__name__}, which holds an optimizer's state too. "
            "Give its params alone."
        )
    is_equinox = _require_no_state(model)

    def keep(leaf: Any) -> Any:
        if isinstance(leaf, float) and not is_equinox:  # where it is a setting, such as dropout's
            return jnp.asarray(leaf)
        is_float = _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
        return leaf if is_float else None

    params = jax.tree.map(keep, model)
    if not jax.tree.leaves(params):
        raise UsageError(
            f"The weights are a {type(model).__name__} with no float array in it. Give a pytree of "
            "arrays, Linen variables, an NNX module or an Equinox module."
        )
    return params


def untrained(model: Any) -> dict[str, jax.Array]:
    """Returns a model's other arrays by path, such as a fixed permutation."""
    if _is_nnx(model):
        return nnx_variables(model)
    arrays = {}
    for path, leaf in by_path(model).items():
        if _is_array(leaf) and jnp.isdtype(jnp.dtype(_plain_dtype(leaf)), ("integral", "bool")):
            arrays[path] = leaf
    return arrays


def rebuild(init: Callable[..., Any], params: Params, saved: Mapping[str, Any]) -> Any:
    """Returns what `init` returns, with these weights and untrained arrays in it."""
    model = init(keys.root("buffers"))  # XLA drops its initial weights, which nothing uses
    if _is_nnx(model):
        load_nnx(model, params, saved)
        return model
    arrays = {path: jnp.asarray(array) for path, array in (by_path(params) | dict(saved)).items()}
    return jax.tree.map_with_path(lambda path, leaf: arrays.get(path_name(path), leaf), model)


def _is_nnx(model: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # a user with such a model has imported it
    return nnx is not None and isinstance(model, nnx.Module)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _plain_dtype(array: Any) -> Any:
    """Returns an array's type. A random key counts as a float, so that it is never stored."""
    return float if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array.dtype


def _require_no_state(model: Any) -> bool:
    """Refuses Linen's and Equinox's running statistics. Returns whether the model is Equinox's."""
    if any("batch_stats" in path.split("/") for path in by_path(model)):
        raise UsageError(STATEFUL.format("batch statistics"))
    equinox = sys.modules.get("equinox")
    if equinox is None:
        return False

    def holds(kinds: Any) -> bool:
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, kinds))
        return any(isinstance(node, kinds) for node in nodes)

    if holds((equinox.nn.State, equinox.nn.StateIndex)):
        raise UsageError(STATEFUL.format("an eqx.nn.State, such as batch statistics"))
    return holds(equinox.Module)


def _as_metrics(returned: Any) -> dict[str, jax.Array]:
    """Checks what the user's loss returns, and names each number."""
    loss, others = (
        returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
    )
    if not (_is_array(loss) and isinstance(others, Mapping)):
        raise UsageError(
            "loss must return a number, or a number and a dictionary of metrics, as in "
            "`return mse, {'r2': r2}`. Each metric needs its name."
        )
    with checking_shapes(
        f"The loss is no scalar: it has shape {loss.shape}. Return its mean over the batch."
    ):
        chex.assert_rank(loss, 0)
    if not jnp.issubdtype(loss.dtype, jnp.floating):
        raise UsageError(f"The loss has type {loss.dtype}, which has no gradient. Return a float.")
    metrics = {"loss": loss}
    for name, value in others.items():
        if name == "loss" or not isinstance(name, str):
            raise UsageError(f"A metric is called {name!r}. Give it a name other than 'loss'.")
        if not (_is_array(value) or isinstance(value, int | float)):
            raise UsageError(
                f"The metric {name} is a {type(value).__name__}. Return a flat dictionary of "
                "numbers, and no state: a branch carries only its weights."
            )
        with checking_shapes(
            f"The metric {name} is no scalar: it has shape {np.shape(value)}. Return its mean."
        ):
            chex.assert_rank(value, 0)
        metrics[name] = value
    return {name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()}
