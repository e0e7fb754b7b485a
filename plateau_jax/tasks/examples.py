"""The tasks of `Experiment.from_loss`, whose examples are any pytree of arrays."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import numpy as np

from plateau_jax import devices, fingerprints, keys
from plateau_jax.errors import UsageError, checking_shapes, spell_setting, users_code
from plateau_jax.tasks import user_rows
from plateau_jax.tasks.base import TRACEABLE, Knobs, Task, batch_indices

_PROBE_EXAMPLES = 16


class Examples(Task):
    """A task whose batch is a pytree of arrays, each with the examples along its first axis."""

    @property
    def has_roles(self) -> bool:
        return False

    @property
    def vocab_size(self) -> int:
        return 0

    @abc.abstractmethod
    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Any: ...


class SampledExamples(Examples):
    """Examples that a user's function draws, one for each key."""

    def __init__(
        self, sample: Callable[..., Any], knobs: Mapping[str, float] | None, name: str
    ) -> None:
        user_rows.require_name(name)
        self.name = name
        self._knobs = user_rows.knobs_of(sample, knobs)
        self._sample = sample

    def knobs(self) -> Knobs:
        return dict(self._knobs)

    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Any:
        with users_code("The sampler", TRACEABLE):
            return jax.vmap(lambda own: self._sample(own, **knobs))(jax.random.split(key, count))

    def vet(self, knobs: Knobs) -> None:
        changed = {name: value for name, value in knobs.items() if value != self._knobs[name]}
        shapes = jax.tree.map(np.shape, self._probe)
        drawn = jax.eval_shape(self._draw_probe, changed)  # traced, as they will be in training
        if jax.tree.map(np.shape, drawn) != shapes:
            raise UsageError(f"The sampler's examples have other shapes at {changed}. {TRACEABLE}")

    def identity(self) -> dict[str, Any]:
        # Not their values, since random floats differ in their last bits from machine to machine.
        return {"example": _describe(self._probe)}

    def code(self) -> str | None:
        key = jax.eval_shape(lambda: keys.root("rows"))
        return fingerprints.of_computation(lambda key: self._sample(key, **self._knobs), key)

    def _draw_probe(self, changed: Knobs) -> Any:
        return self.draw(keys.root("probe"), _PROBE_EXAMPLES, self._knobs | changed)

    @functools.cached_property
    def _probe(self) -> Any:
        examples = devices.run_once(self._draw_probe, {})
        if all((array == array[0]).all() for array in jax.tree.leaves(examples)):
            raise UsageError(
                "The sampler gives the same example for every key. Draw from its key with "
                "jax.random: NumPy's and Python's generators run only once, while JAX traces it."
            )
        return examples


class StoredExamples(Examples):
    """A user's training set, reshuffled for each data order and epoch, and their held-out set."""

    is_finite = True

    def __init__(self, data: Any, name: str) -> None:
        user_rows.require_name(name)
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise UsageError(
                "data must be a pair of pytrees, as in data=((x, y), (x_held_out, y_held_out))."
            )
        self.name = name
        self._training = _as_arrays(data[0], "training")
        held_out = _as_arrays(data[1], "held-out")
        if _describe(self._training) != _describe(held_out):
            raise UsageError(
                f"A training example is {_describe(self._training)}, and a held-out one is "
                f"{_describe(held_out)}. Write data=(training, held_out), with both alike, as in "
                "data=((x, y), (x_held_out, y_held_out))."
            )
        # Evaluation may take only the first examples, and the user's may be sorted by kind.
        self.held_out_size = count_examples(held_out)
        self._held_out = take(held_out, np.random.RandomState(0).permutation(self.held_out_size))

    @property
    def training_rows(self) -> Any:
        return self._training

    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Any:
        """Returns the first `count` held-out examples, or as many as there are."""
        return take(self._held_out, slice(count))

    def deal(self, key: jax.Array, update: jax.Array, count: int, stored: Any) -> Any:
        return take(stored, batch_indices(key, update, count, count_examples(stored)))

    def check_count(self, name: str, count: int) -> None:
        size = count_examples(self._training)
        if name == "batch_size" and count > size:
            raise UsageError(
                f"batch_size is {count}, and there are {size} examples to train on. "
                f"Add examples, or lower it: {spell_setting('batch_size', max(1, size // 2))}."
            )

    def identity(self) -> dict[str, Any]:
        return {"example": _describe(self._training), "rows": self._hash}

    @functools.cached_property
    def _hash(self) -> str:
        return fingerprints.of_arrays(self._training, self._held_out)


def count_examples(batch: Any) -> int:
    """Returns the length of a pytree's first axis."""
    return int(jax.tree.leaves(batch)[0].shape[0])


def take(batch: Any, index: Any) -> Any:
    """Returns the examples that an index or a slice selects."""
    return jax.tree.map(lambda array: array[index], batch)


def _describe(batch: Any) -> str:
    """Describes one example, as in `['x'] float32[8]; ['y'] int32[]`."""
    parts = []
    for path, array in jax.tree.leaves_with_path(batch):
        parts.append(f"{jax.tree_util.keystr(path)} {array.dtype}{list(array.shape[1:])}".strip())
    return "; ".join(parts)


def _as_arrays(given: Any, which: str) -> Any:
    """Copies a data set into NumPy arrays of JAX's types, and checks that they are equally long."""

    def as_array(path: jax.tree_util.KeyPath, leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        name = f"The {which} data{jax.tree_util.keystr(path)}"
        if not array.ndim or not array.size or array.dtype.kind in "OSUMm":
            raise UsageError(
                f"{name} is {leaf!r:.40}. It must be an array of numbers, with the examples "
                "along its first axis. Convert a list with np.array."
            )
        converted = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if array.dtype.kind in "iu" and (converted != array).any():
            raise UsageError(f"{name} has integers that do not fit 32 bits. Renumber them.")
        return converted

    arrays = jax.tree.map_with_path(as_array, given)
    leaves = jax.tree.leaves(arrays)
    if not leaves:
        raise UsageError(f"The {which} data holds no array. Pass data=(training, held_out).")
    lengths = ", ".join(f"{len(leaf):,}" for leaf in leaves)
    with checking_shapes(
        f"The {which} arrays have unequal lengths: {lengths}. Each needs one entry for each "
        "example, along its first axis."
    ):
        chex.assert_tree_shape_prefix(leaves, leaves[0].shape[:1])
    return arrays
