"""Users' models, behind the engine's interface.

Shapes: B rows, L tokens a row, Q queries a row, V logits.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from plateau_jax import keys
from plateau_jax.errors import UsageError, unknown, users_code
from plateau_jax.models.base import (
    Matrices,
    Model,
    Params,
    Tap,
    as_matrices,
    attend,
    by_path,
    path_name,
)
from plateau_jax.models.products import look_up
from plateau_jax.models.tap import listening

_PARTS = ("hidden", "copy", "match")
_IN_TRAINING = {"train": True, "training": True, "is_training": True, "deterministic": False}
_ADDED_FLAGS = {"is_train": True, "enable_dropout": True, "use_dropout": True, "inference": False}
_STATEFUL = "The model keeps {}, and a branch carries only parameters. Use layers with no state."


@dataclasses.dataclass(frozen=True, eq=False)
class OwnModel(Model):
    """Two functions over opaque parameters.

    Attributes:
        make: From a key and example tokens to parameters.
        apply: From parameters, tokens and a key to BxLxV logits. The key is None but in training.
        make_variables: From a key to its other arrays. `apply` then takes those as `saved`.
    """

    make: Callable[[jax.Array, jax.Array], Params]
    apply: Callable[..., jax.Array]
    parts: Mapping[str, str]
    length: int = 2
    key: jax.Array | None = None
    had_other_dropout: bool = False  # in release 0.1.0, if it has any
    make_variables: Callable[[jax.Array], dict[str, jax.Array]] | None = None

    def __post_init__(self) -> None:
        for part, pattern in self.parts.items():
            if part not in _PARTS:
                raise unknown("part", part, _PARTS)
            with users_code(f"The regular expression for {part}"):
                re.compile(pattern)

    def for_rows(self, length: int) -> Model:
        return dataclasses.replace(self, length=length)

    def in_training(self, key: jax.Array) -> Model:
        return dataclasses.replace(self, key=key)

    def variables(self, key: jax.Array) -> dict[str, jax.Array]:
        return self.make_variables(key) if self.make_variables else {}

    def with_variables(self, variables: Mapping[str, Any]) -> Model:
        return dataclasses.replace(self, apply=functools.partial(self.apply, saved=variables))

    def init(self, key: jax.Array, vocab_size: int, output_size: int) -> Params:
        return self.make(key, jnp.zeros((1, self.length), jnp.int32))

    def logits(
        self, params: Params, tokens_BxL: jax.Array, at_BxQ: jax.Array, tap: Tap = attend
    ) -> jax.Array:
        with listening(tap, tokens_BxL):
            logits_BxLxV = self.apply(params, tokens_BxL, self.key)
        shape = getattr(logits_BxLxV, "shape", type(logits_BxLxV).__name__)
        if shape[:-1] != tokens_BxL.shape:
            raise UsageError(
                f"For tokens of shape {tokens_BxL.shape}, the model returns {shape}. It must "
                "return one array of logits, of shape (rows, length, vocab_size)."
            )
        return jax.vmap(look_up)(logits_BxLxV.astype(jnp.float32), jnp.asarray(at_BxQ))

    def hidden_matrices(self, params: Params, vocab_size: int, output_size: int) -> Matrices:
        named = self.parts.values()
        chosen = (
            {}
            if "hidden" in self.parts
            else super().hidden_matrices(params, vocab_size, output_size)
        )
        return {
            path: shape
            for path, shape in as_matrices(params).items()
            if path in chosen or any(re.search(pattern, path) for pattern in named)
        }

    def half(self, name: str, matrices: Matrices) -> list[str]:
        if name not in self.parts:
            return super().half(name, matrices)
        return [path for path in matrices if re.search(self.parts[name], path)]


def from_functions(
    init: Callable[..., Params], apply: Callable[..., jax.Array], parts: Mapping[str, str] | None
) -> OwnModel:
    if not (callable(init) and callable(apply)):
        raise UsageError("from_functions takes two functions: init(key) and apply(params, tokens).")
    takes_key = "key" in inspect.signature(apply).parameters
    return OwnModel(
        lambda key, _: init(key),
        lambda params, tokens, key: apply(params, tokens, **({"key": key} if takes_key else {})),
        dict(parts or {}),
    )


def from_linen(module: nn.Module, parts: Mapping[str, str] | None) -> OwnModel:
    if not isinstance(module, nn.Module):
        raise UsageError(f"from_linen takes a Linen module, as in MyModel(), not {module!r}.")

    def make(key: jax.Array, tokens: jax.Array) -> Params:
        variables = module.init(key, tokens, **_mode(module, None))
        if others := [name for name in variables if name != "params"]:
            raise UsageError(_STATEFUL.format(others[0]))
        return variables["params"]

    def apply(params: Params, tokens: jax.Array, key: jax.Array | None) -> Any:
        rngs = None if key is None else {"dropout": key}
        return module.apply({"params": params}, tokens, rngs=rngs, **_mode(module, key))

    is_newly_told = not _ADDED_FLAGS.keys().isdisjoint(_mode(module, None))
    return OwnModel(make, apply, dict(parts or {}), had_other_dropout=is_newly_told)


def from_nnx(build: Callable[..., Any], parts: Mapping[str, str] | None) -> OwnModel:
    try:
        from flax import nnx  # only now, since some pairs of Flax and JAX cannot import it
    except ImportError as error:
        raise UsageError(
            f"Flax cannot import NNX under this JAX ({error}). Upgrade Flax, or use an older JAX."
        ) from None
    if isinstance(build, nnx.Module) or not callable(build):
        raise UsageError("from_nnx takes a function, as in lambda rngs: MyModel(rngs=rngs).")
    others = nnx.Not(nnx.Any(nnx.Param, nnx.RngState))

    def make(key: jax.Array, _: jax.Array) -> Params:
        module = build(nnx.Rngs(key))
        if jax.tree.leaves(nnx.state(module, nnx.BatchStat)):
            raise UsageError(_STATEFUL.format("batch statistics"))
        return nnx.to_pure_dict(nnx.state(module, nnx.Param))

    def variables_of(module: Any) -> dict[str, jax.Array]:
        return by_path(nnx.to_pure_dict(nnx.state(module, others)))

    def load(module: Any, kind: Any, arrays: Mapping[str, Any]) -> None:
        state = nnx.state(module, kind)
        filled = jax.tree.map_with_path(
            lambda path, own: jnp.asarray(arrays.get(path_name(path), own)), nnx.to_pure_dict(state)
        )
        nnx.replace_by_pure_dict(state, filled)
        nnx.update(module, state)

    def apply(params: Params, tokens: jax.Array, key: jax.Array | None, saved: Any = None) -> Any:
        # A new module has this update's dropout. XLA drops its initial weights, which nothing uses.
        fixed = keys.root("buffers")
        module = build(nnx.Rngs(fixed, dropout=fixed if key is None else key))
        load(module, nnx.Param, by_path(params))
        if key is not None:  # whatever a stream is called, and wherever its seed came from
            streams = nnx.state(module, nnx.RngKey)
            nnx.update(module, jax.tree.map_with_path(functools.partial(_reseed, key), streams))
        if saved:
            load(module, others, saved)
        (module.eval if key is None else module.train)()
        before = variables_of(module)
        logits = module(tokens, **_mode(module, key))
        for path, after in variables_of(module).items():
            if after is not before.get(path, after):
                raise UsageError(_STATEFUL.format(f"changing {path}"))
        return logits

    def make_variables(key: jax.Array) -> dict[str, jax.Array]:
        return variables_of(build(nnx.Rngs(key)))

    return OwnModel(
        make, apply, dict(parts or {}), make_variables=make_variables, had_other_dropout=True
    )


def _reseed(key: jax.Array, path: jax.tree_util.KeyPath, old: jax.Array) -> jax.Array:
    return jax.random.split(keys.stream(key, path_name(path)), old.size).reshape(old.shape)


def _mode(module: Any, key: jax.Array | None) -> dict[str, Any]:
    """The arguments by which a module is told whether it is training."""
    taken = inspect.signature(module.__call__).parameters
    flags = _IN_TRAINING | _ADDED_FLAGS
    return {name: on == (key is not None) for name, on in flags.items() if name in taken}
