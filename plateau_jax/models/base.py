"""The interface of a model, and the adapters that put a user's model behind it.

Shapes: B rows, L tokens a row, Q queries a row, V logits, N queries of all rows.
"""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from plateau_jax import keys
from plateau_jax.errors import UsageError, checking_shapes
from plateau_jax.models.kernels import look_up
from plateau_jax.models.tap import Scores, attend, with_tap

Params = Any
"""A model's parameters: any tree of float arrays."""

Tap = Callable[[Scores], jax.Array]
"""A function from one layer's scores to its attention weights. It may record or change them."""

# The arguments that switch a module's dropout, each with its value in training.
_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False}
_FLAGS |= {"is_train": True, "enable_dropout": True, "use_dropout": True, "inference": False}
STATEFUL = "The model keeps {}, and a branch carries only parameters. Use layers with no state."


class Block(NamedTuple):
    """Rows of one length, as a model takes them."""

    tokens: jax.Array  # BxL
    at: jax.Array  # BxQ; the positions whose next token is to be predicted
    tap: Tap | None = None  # None if nothing reads or changes the attention


def path_name(path: jax.tree_util.KeyPath) -> str:
    """Returns a leaf's path as text, as in `block_0/query/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_path(tree: Params) -> dict[str, Any]:
    """Returns the leaves by their paths, in the tree's order."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def shapes_by_path(tree: Params) -> dict[str, tuple[int, ...]]:
    """Returns the leaves' shapes by their paths."""
    return {path: leaf.shape for path, leaf in by_path(tree).items()}


class Model(abc.ABC):
    """A causal model from tokens of shape (rows, length) to logits of shape (rows, length, vocab).

    Use `Transformer`, or wrap your own with `from_functions`, `from_linen` or `from_nnx`. The other
    members are internal. A model may keep no state that changes, such as batch statistics.
    """

    @staticmethod
    def from_functions(
        init: Callable[..., Params],
        apply: Callable[..., jax.Array],
        *,
        parts: Mapping[str, Any] | None = None,
    ) -> "Model":
        """Makes a model from two pure functions.

        Args:
            init: `init(key)` returns the parameters.
            apply: `apply(params, tokens)` returns the logits. If it has an argument `key`, that
                gets a random key in training, and None otherwise.
            parts: Which weights the levers act on, if that is not found by itself. `hidden` (the
                matrices between the embedding and the output layer) is found from how the model
                uses its weights. `copy` (attention's value and output) and `match` (its query and
                key) are found by name. Give each a regular expression for paths, or a list of
                them. One may end in a slice, as in `"qkv/kernel[..., :64]"`. `stacked` names the
                arrays whose first axis stacks layers, or maps each pattern to that axis.

        Returns:
            The model. It is first run and checked when a job uses it.

        Raises:
            UsageError: If `init` or `apply` is no function, or `parts` is not valid.

        Examples:
            >>> import jax
            >>> import plateau_jax as pj
            >>> def init(key):
            ...     return {"table": jax.random.normal(key, (16, 16))}
            >>> def apply(params, tokens):
            ...     return params["table"][tokens]
            >>> bigram = pj.Model.from_functions(init, apply, parts={"hidden": "table"})
        """
        return _wrap_functions(init, apply, dict(parts or {}))

    @staticmethod
    def from_linen(
        module: Any,
        *,
        parts: Mapping[str, Any] | None = None,
        training: Mapping[str, bool] | None = None,
    ) -> "Model":
        """Makes a model from a Flax Linen module.

        Args:
            module: A module from tokens to logits, with no variables but its parameters. For
                dropout it gets the stream `dropout`.
            parts: As in `from_functions`.
            training: The arguments or fields that turn its dropout on, with their values in
                training, as in `{"train_mode": True}`. Evaluation gets the opposite values.
                Default: an argument such as `train`, `is_training` or `deterministic`.

        Returns:
            The model. It is first run and checked when a job uses it.

        Raises:
            UsageError: If `module` is no Linen module, or `parts` is not valid.

        Examples:
            >>> import flax.linen as nn
            >>> import plateau_jax as pj
            >>> model = pj.Model.from_linen(nn.Sequential([nn.Embed(16, 32), nn.Dense(16)]))
        """
        return _wrap_linen(module, dict(parts or {}), training)

    @staticmethod
    def from_nnx(
        build: Callable[..., Any],
        *,
        parts: Mapping[str, Any] | None = None,
        training: Mapping[str, bool] | None = None,
    ) -> "Model":
        """Makes a model from a function that builds a Flax NNX module.

        Args:
            build: `build(rngs)` returns a module from tokens to logits. Its `train()` or `eval()`
                is called, and each random stream gets a new key in each update. It may hold
                variables besides its parameters, which nothing trains.
            parts: As in `from_functions`.
            training: As in `from_linen`, for the arguments of its call.

        Returns:
            The model. It is first run and checked when a job uses it.

        Raises:
            UsageError: If `build` is no function, `parts` is not valid, or NNX cannot be imported.
        """
        return _wrap_nnx(build, dict(parts or {}), training)

    @abc.abstractmethod
    def init(self, key: jax.Array, vocab_size: int, output_size: int) -> Params:
        """Returns fresh parameters."""

    @abc.abstractmethod
    def logits(
        self, params: Params, tokens_BxL: jax.Array, at_BxQ: jax.Array, tap: Tap = attend
    ) -> jax.Array:
        """Returns BxQxV logits for the tokens that follow the positions `at`."""

    def prepare(self, params: Params, dtype: DTypeLike, tokens: int) -> Any:
        """Does the work that needs only the parameters, once for a batch of so many tokens."""
        return params

    def forward(self, prepared: Any, blocks: Sequence[Block]) -> jax.Array:
        """Returns NxV logits from what `prepare` gave, one block after another."""
        logits = []
        for block in blocks:
            logits_BxQxV = self.logits(prepared, block.tokens, block.at, block.tap or attend)
            logits.append(logits_BxQxV.reshape(block.at.size, -1))
        return jnp.concatenate(logits)

    def for_rows(self, length: int) -> "Model":
        """Returns a model whose `init` suits rows of this length."""
        return self

    def in_training(self, key: jax.Array) -> "Model":
        """Returns the model with its dropout on."""
        return self

    def variables(self, key: jax.Array) -> dict[str, jax.Array]:
        """Returns fresh values of the arrays that are not parameters, by path."""
        return {}

    def with_variables(self, variables: Mapping[str, Any]) -> "Model":
        """Returns the model with these variables in place of its own."""
        return self

    def as_users(self, params: Params) -> Any:
        """Returns the weights as the type that the user's own code takes."""
        return params

    @property
    def tokens_in_cache(self) -> int | None:
        """How many tokens a CPU should take at a time. None keeps a batch whole."""
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class OwnModel(Model):
    """A user's model, as functions over opaque parameters.

    Attributes:
        make: `make(key, example_tokens)` returns the parameters.
        apply: `apply(params, tokens, key)` returns BxLxV logits.
        parts: As in `Model.from_functions`.
        length: The length of the example row that `make` gets.
        key: The key for dropout. None outside training.
        make_variables: Returns its other arrays from a key. `apply` then takes those as `saved`.
        build: Returns the user's own object, such as an NNX module, from a key.
    """

    make: Callable[[jax.Array, jax.Array], Params]
    apply: Callable[..., jax.Array]
    parts: Mapping[str, Any]
    length: int = 2
    key: jax.Array | None = None
    make_variables: Callable[[jax.Array], dict[str, jax.Array]] | None = None
    build: Any = None

    def init(self, key: jax.Array, vocab_size: int, output_size: int) -> Params:
        return self.make(key, jnp.zeros((1, self.length), jnp.int32))

    def logits(
        self, params: Params, tokens_BxL: jax.Array, at_BxQ: jax.Array, tap: Tap = attend
    ) -> jax.Array:
        logits_BxLxV = with_tap(lambda: self.apply(params, tokens_BxL, self.key), tap, tokens_BxL)
        returned = getattr(logits_BxLxV, "shape", type(logits_BxLxV).__name__)
        with checking_shapes(
            f"For tokens of shape {tokens_BxL.shape}, the model returns {returned}. It must "
            "return one array of logits, of shape (rows, length, vocab_size)."
        ):
            # In a list, or chex would take a returned tuple for several arrays to check.
            chex.assert_shape([logits_BxLxV], [(*tokens_BxL.shape, None)])
        return jax.vmap(look_up)(logits_BxLxV.astype(jnp.float32), jnp.asarray(at_BxQ))

    def for_rows(self, length: int) -> Model:
        return dataclasses.replace(self, length=length)

    def in_training(self, key: jax.Array) -> Model:
        return dataclasses.replace(self, key=key)

    def variables(self, key: jax.Array) -> dict[str, jax.Array]:
        return self.make_variables(key) if self.make_variables else {}

    def with_variables(self, variables: Mapping[str, Any]) -> Model:
        return dataclasses.replace(self, apply=functools.partial(self.apply, saved=variables))


def _wrap_functions(
    init: Callable[..., Params], apply: Callable[..., jax.Array], parts: Mapping[str, Any]
) -> OwnModel:
    if not (callable(init) and callable(apply)):
        raise UsageError("from_functions takes two functions: init(key) and apply(params, tokens).")
    takes_key = "key" in inspect.signature(apply).parameters

    def apply_with_key(params: Params, tokens: jax.Array, key: jax.Array | None) -> jax.Array:
        return apply(params, tokens, key=key) if takes_key else apply(params, tokens)

    return OwnModel(lambda key, _: init(key), apply_with_key, parts)


def _wrap_linen(
    module: nn.Module, parts: Mapping[str, Any], training: Mapping[str, bool] | None
) -> OwnModel:
    if not isinstance(module, nn.Module):
        raise UsageError(f"from_linen takes a Linen module, as in MyModel(), not {module!r}.")

    def in_mode(is_training: bool) -> tuple[nn.Module, dict[str, Any]]:
        flags = _mode_flags(module, training, is_training=is_training)
        arguments = inspect.signature(module.__call__).parameters
        names = [name for name in flags if name not in arguments and hasattr(module, name)]
        fields = {name: flags.pop(name) for name in names}
        return module.clone(**fields) if fields else module, flags

    def make(key: jax.Array, tokens: jax.Array) -> Params:
        evaluating, flags = in_mode(is_training=False)
        variables = evaluating.init(key, tokens, **flags)
        for collection in variables:
            if collection != "params":
                raise UsageError(STATEFUL.format(collection))
        return variables["params"]

    def apply(params: Params, tokens: jax.Array, key: jax.Array | None) -> Any:
        rngs = None if key is None else {"dropout": key}
        called, flags = in_mode(is_training=key is not None)
        return called.apply({"params": params}, tokens, rngs=rngs, **flags)

    return OwnModel(make, apply, parts)


def _wrap_nnx(
    build: Callable[..., Any], parts: Mapping[str, Any], training: Mapping[str, bool] | None
) -> OwnModel:
    try:
        from flax import nnx  # only now, since some pairs of Flax and JAX cannot import it
    except ImportError as error:
        raise UsageError(
            f"Flax cannot import NNX under this JAX ({error}). Upgrade Flax, or use an older JAX."
        ) from None
    if isinstance(build, nnx.Module) or not callable(build):
        raise UsageError("from_nnx takes a function, as in lambda rngs: MyModel(rngs=rngs).")

    def apply(params: Params, tokens: jax.Array, key: jax.Array | None, saved: Any = None) -> Any:
        # A new module has this update's dropout. XLA drops its initial weights, which nothing uses.
        fixed_key = keys.root("buffers")
        module = build(nnx.Rngs(fixed_key, dropout=fixed_key if key is None else key))
        load_nnx(module, params, saved or {})
        flags = _mode_flags(module, training, is_training=key is not None)
        return call_nnx(module, key, lambda: module(tokens, **flags))

    return OwnModel(
        make=lambda key, _: nnx_params(build(nnx.Rngs(key))),
        apply=apply,
        parts=parts,
        make_variables=lambda key: nnx_variables(build(nnx.Rngs(key))),
        build=lambda key: build(nnx.Rngs(key)),
    )


def nnx_params(module: Any) -> Params:
    """Returns an NNX module's parameters as nested dictionaries. Refuses batch statistics."""
    from flax import nnx

    if jax.tree.leaves(nnx.state(module, nnx.BatchStat)):
        raise UsageError(STATEFUL.format("batch statistics"))
    return nnx.to_pure_dict(nnx.state(module, nnx.Param))


def nnx_variables(module: Any) -> dict[str, jax.Array]:
    """Returns its variables that are neither parameters nor random streams, by path."""
    from flax import nnx

    return by_path(nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.Any(nnx.Param, nnx.RngState)))))


def load_nnx(module: Any, params: Params, variables: Mapping[str, Any]) -> None:
    """Puts parameters, and any of its other variables, into an NNX module."""
    from flax import nnx

    arrays = by_path(params) | dict(variables)
    state = nnx.state(module, nnx.Not(nnx.RngState) if variables else nnx.Param)
    filled = jax.tree.map_with_path(
        lambda path, own: jnp.asarray(arrays.get(path_name(path), own)), nnx.to_pure_dict(state)
    )
    nnx.replace_by_pure_dict(state, filled)
    nnx.update(module, state)


def call_nnx(module: Any, key: jax.Array | None, call: Callable[[], Any]) -> Any:
    """Calls a function of an NNX module: in training with new streams, or with no key, in eval."""
    from flax import nnx

    if key is None:
        module.eval()
    else:  # whatever a stream is called, and wherever its seed came from
        streams = nnx.state(module, nnx.RngKey)
        nnx.update(module, jax.tree.map_with_path(functools.partial(_reseed, key), streams))
        module.train()
    before = nnx_variables(module)
    result = call()
    for path, after in nnx_variables(module).items():
        if after is not before.get(path, after):
            raise UsageError(STATEFUL.format(f"changing {path}"))
    return result


def _reseed(key: jax.Array, path: jax.tree_util.KeyPath, old: jax.Array) -> jax.Array:
    """Returns new keys for the NNX stream at `path`, in the shape of its `old` ones."""
    return jax.random.split(keys.stream(key, path_name(path)), old.size).reshape(old.shape)


def _mode_flags(
    module: Any, stated: Mapping[str, bool] | None, *, is_training: bool
) -> dict[str, Any]:
    """Returns the arguments that tell this module whether it is training."""
    if stated is None:
        accepted = inspect.signature(module.__call__).parameters
        stated = {name: on for name, on in _FLAGS.items() if name in accepted}
    if not (isinstance(stated, Mapping) and all(isinstance(on, bool) for on in stated.values())):
        raise UsageError(
            "training takes flags, as in training={'train_mode': True}. For any other way to turn "
            "dropout on, write the call yourself, with pj.Model.from_functions."
        )
    return {name: on if is_training else not on for name, on in stated.items()}
