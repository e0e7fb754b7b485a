"""A finite data set: some rows held out for evaluation, and the rest shuffled at each epoch."""

import dataclasses
import functools
import os
import pathlib
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax import fingerprints
from plateau_jax.analysis.rules import MOST_INPUT_BYTES
from plateau_jax.errors import UsageError, users_code
from plateau_jax.tasks import own
from plateau_jax.tasks.base import Batch, Knobs, Task
from plateau_jax.tasks.sampling import SHUFFLE_BITS, shuffled

_MOST_HELD_OUT = 2048
_MOST_TOKENS_GUESSED = 1_000_000  # a larger token is more likely a mark for padding


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Finite(Task):
    """Unless the split is the user's own, no row of `training` equals one of `held_out`.

    Attributes:
        file: Set if `--task=FILE` gives this very task.
    """

    is_finite = True

    training: own.Plain
    held_out: own.Plain
    tokens_known: int
    name: str
    has_own_split: bool = False
    file: pathlib.Path | None = None

    @property
    def vocab_size(self) -> int:
        return self.tokens_known

    @property
    def has_roles(self) -> bool:
        return self.training.referent is not None

    @property
    def training_rows(self) -> own.Plain:
        return self.training

    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Batch:
        """The first held-out rows, whatever the key: fewer than `count` if there are no more."""
        plain = jax.tree.map(lambda array: array[:count], self.held_out)
        return (own.to_rows(plain, self._most_answers),)

    def deal(self, key: jax.Array, update: jax.Array, count: int, stored: own.Plain) -> Batch:
        size = len(stored.tokens)
        epoch, batch = jnp.divmod(update, size // count)  # each epoch leaves out other spare rows
        bits = jax.random.bits(jax.random.fold_in(key, epoch), (SHUFFLE_BITS,), jnp.uint32)
        index = shuffled(bits, batch * count + jnp.arange(count), size)
        return (own.to_rows(jax.tree.map(lambda array: array[index], stored), self._most_answers),)

    def check_count(self, name: str, count: int) -> None:
        if name == "batch_size" and count > (size := len(self.training.tokens)):
            raise UsageError(
                f"batch_size is {count}, and {self.name} has {size} rows to train on. "
                f"Add rows, or lower it: --set=batch_size={size}."
            )

    def identity(self) -> dict[str, Any]:
        return {"vocab_size": self.vocab_size, "rows": self._hash}

    @functools.cached_property
    def _hash(self) -> str:
        return fingerprints.of_arrays(self.training, self.held_out)

    @functools.cached_property
    def _most_answers(self) -> int:
        return int(max(part.is_answer.sum(axis=1).max() for part in (self.training, self.held_out)))


def read_npz(path: str | os.PathLike[str], vocab_size: int | None, held_out: Any) -> Finite:
    file, how = pathlib.Path(path).expanduser(), "np.savez(FILE, tokens=..., is_answer=...)"
    if not file.is_file():
        raise UsageError(f"{file} does not exist. Write the rows with {how}.")
    if not zipfile.is_zipfile(file):
        raise UsageError(f"{file} is not a .npz archive, or is cut short. Write it with {how}.")
    with np.load(file, allow_pickle=False) as archive:
        if (size := sum(part.file_size for part in archive.zip.infolist())) > MOST_INPUT_BYTES:
            raise UsageError(
                f"{file} unpacks to {size / 1e9:,.1f} GB, and the limit is "
                f"{MOST_INPUT_BYTES / 1e9:g} GB. Keep fewer rows, or use a smaller integer type."
            )
        if missing := [name for name in own.Plain._fields[:2] if name not in archive]:
            found = ", ".join(archive) or "nothing"
            raise UsageError(f"{file} has no array {missing[0]}, but {found}. Write it with {how}.")
        try:
            arrays = [archive.get(name) for name in own.Plain._fields]
            mask = archive.get("is_held_out")
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(
                f"{file} holds an object array, which is never unpickled, or is damaged ({error}). "
                "Pad the rows to one length, and save them as arrays of integers."
            ) from None
    if mask is not None and held_out is not None:
        raise UsageError(f"{file} has an array is_held_out, so leave held_out= out.")
    task = split_rows(arrays, vocab_size, held_out if mask is None else mask, file.name)
    is_as_saved = vocab_size is None and held_out is None
    return dataclasses.replace(task, file=file.resolve() if is_as_saved else None)


def split_rows(given: Sequence[Any], vocab_size: int | None, held_out: Any, name: str) -> Finite:
    own.require_name(name)
    with users_code(f"Reading {name} as arrays", "Pad the rows to one length."):
        plain = own.Plain(np.asarray(given[0]), np.asarray(given[1]))
        plain = plain._replace(referent=None if given[2] is None else np.asarray(given[2]))
    own.require_form(plain, 2, name)
    if vocab_size is None:
        vocab_size = min(max(2, int(plain.tokens.max()) + 1), _MOST_TOKENS_GUESSED)
    own.require_count("vocab_size", vocab_size, 2)
    own.require_sound(plain, vocab_size, name, in_every_row=True)
    plain = jax.tree.map(lambda array: array.astype(np.int32), plain)
    plain = plain._replace(is_answer=plain.is_answer.astype(bool))
    if np.ndim(held_out):
        return Finite(*_split_as_marked(plain, held_out, name), int(vocab_size), name, True)

    whole_rows = np.ascontiguousarray(plain.tokens).view(f"V{4 * plain.tokens.shape[1]}")[:, 0]
    _, first, kind = np.unique(whole_rows, return_index=True, return_inverse=True)
    held_out = min(len(first) // 5, _MOST_HELD_OUT) if held_out is None else held_out
    if not isinstance(held_out, int) or not 0 < held_out < len(first):
        raise UsageError(
            f"{name} has {len(first)} distinct rows, and {held_out!r} cannot be held out. "
            "Add rows, or choose another held_out."
        )
    # The legacy generator's stream is frozen, so the split is the same under every NumPy.
    chosen = np.random.RandomState(0).permutation(len(first))[:held_out]
    training, evaluation = (
        jax.tree.map(lambda array, rows=rows: array[rows], plain)
        for rows in (~np.isin(kind, chosen), first[chosen])
    )
    return Finite(training, evaluation, int(vocab_size), name)


def _split_as_marked(plain: own.Plain, marks: Any, name: str) -> tuple[own.Plain, own.Plain]:
    mask, count = np.asarray(marks), len(plain.tokens)
    if mask.shape != (count,) or not np.isin(mask, (0, 1)).all() or mask.all() or not mask.any():
        raise UsageError(
            f"{name}: the held-out rows must be marked by {count:,} bools, one for each row, some "
            f"true and some false. These have shape {mask.shape} and type {mask.dtype}."
        )
    # Evaluation takes the first so many, which must not be those of one kind.
    shuffled_out = np.random.RandomState(0).permutation(np.flatnonzero(mask))
    training = jax.tree.map(lambda array: array[mask == 0], plain)
    return training, jax.tree.map(lambda array: array[shuffled_out], plain)
