"""Draw, read, validate and split the rows of a user's task.

Shapes: B rows, L tokens a row.
"""

import inspect
import numbers
import pathlib
import zipfile
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax.errors import UsageError, checking_shapes, users_code
from plateau_jax.verdict.settings import MOST_INPUT_BYTES

_MOST_HELD_OUT = 2048
_MOST_TOKENS_GUESSED = 1_000_000  # a larger token is more likely a mark for padding


class RawRows(NamedTuple):
    """Rows as a user gives them. `Task.from_sampler` describes the arrays."""

    tokens: Any  # BxL
    is_answer: Any  # BxL
    referent: Any = None  # BxL

    def take(self, index: Any) -> "RawRows":
        """Returns the rows that an index, a slice or a mask selects."""
        return jax.tree.map(lambda array: array[index], self)


def draw(
    sample: Callable[..., Any], key: jax.Array, count: int, knobs: Mapping[str, Any]
) -> RawRows:
    """Draws `count` rows with a user's sampler, and checks their shapes and types."""

    def draw_one(key: jax.Array) -> RawRows:
        returned = sample(key, **knobs)
        if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
            raise UsageError(
                "The sampler must return (tokens, is_answer), or (tokens, is_answer, "
                f"referent), not {type(returned).__name__} {jax.tree.map(np.shape, returned)}."
            )
        row = RawRows(*map(jnp.asarray, returned))
        _require_shapes_and_types(row, "The sampler", rank=1)
        return row

    return jax.vmap(draw_one)(jax.random.split(key, count))


def read_npz(file: pathlib.Path) -> tuple[RawRows, np.ndarray | None]:
    """Returns the rows in a `.npz` file, and its array `is_held_out` if it has one."""
    how = "np.savez(FILE, tokens=..., is_answer=...)"
    if not file.is_file():
        raise UsageError(f"{file} does not exist. Write the rows with {how}.")
    if not zipfile.is_zipfile(file):
        raise UsageError(f"{file} is not a .npz archive, or is cut short. Write it with {how}.")
    with np.load(file, allow_pickle=False) as archive:
        size = sum(member.file_size for member in archive.zip.infolist())
        if size > MOST_INPUT_BYTES:
            raise UsageError(
                f"{file} unpacks to {size / 1e9:,.1f} GB, and the limit is "
                f"{MOST_INPUT_BYTES / 1e9:g} GB. Keep fewer rows, or use a smaller integer type."
            )
        for name in ("tokens", "is_answer"):
            if name not in archive:
                found = ", ".join(archive) or "nothing"
                raise UsageError(f"{file} has no array {name}, but {found}. Write it with {how}.")
        try:
            rows = RawRows(archive["tokens"], archive["is_answer"], archive.get("referent"))
            return rows, archive.get("is_held_out")
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(
                f"{file} holds an object array, which is never unpickled, or is damaged ({error}). "
                "Pad the rows to one length, and save them as arrays of integers."
            ) from None


def validate_data_set(given: RawRows, vocab_size: int | None, name: str) -> tuple[RawRows, int]:
    """Checks a finite data set. Returns it as int32 and bool arrays, and its vocabulary's size."""
    with users_code(f"Reading {name} as arrays", "Pad the rows to one length."):
        rows = RawRows(
            np.asarray(given.tokens),
            np.asarray(given.is_answer),
            None if given.referent is None else np.asarray(given.referent),
        )
    _require_shapes_and_types(rows, name, rank=2)
    if vocab_size is None:
        vocab_size = min(max(2, int(rows.tokens.max()) + 1), _MOST_TOKENS_GUESSED)
    require_count("vocab_size", vocab_size, at_least=2)
    require_valid_values(rows, vocab_size, name, answer_in_every_row=True)
    rows = jax.tree.map(lambda array: array.astype(np.int32), rows)
    return rows._replace(is_answer=rows.is_answer.astype(bool)), int(vocab_size)


def split_at_random(rows: RawRows, held_out: int | None, name: str) -> tuple[RawRows, RawRows]:
    """Returns the training rows and `held_out` distinct rows, of which training has no copy."""
    bytes_a_row = 4 * rows.tokens.shape[1]
    as_bytes_B = np.ascontiguousarray(rows.tokens).view(f"V{bytes_a_row}")[:, 0]
    _, first_copy, distinct_id_B = np.unique(as_bytes_B, return_index=True, return_inverse=True)
    distinct = len(first_copy)
    if held_out is None:
        held_out = min(distinct // 5, _MOST_HELD_OUT)
    if not isinstance(held_out, int) or not 0 < held_out < distinct:
        raise UsageError(
            f"{name} has {distinct} distinct rows, and {held_out!r} cannot be held out. "
            "Add rows, or choose another held_out."
        )
    # The legacy generator's stream is frozen, so the split is the same under every NumPy.
    held_out_ids = np.random.RandomState(0).permutation(distinct)[:held_out]
    return rows.take(~np.isin(distinct_id_B, held_out_ids)), rows.take(first_copy[held_out_ids])


def split_by_mask(rows: RawRows, is_held_out: Any, name: str) -> tuple[RawRows, RawRows]:
    """Returns the training rows and the held-out rows, as the user marked them."""
    mask_B = np.asarray(is_held_out)
    count = len(rows.tokens)
    message = (
        f"{name}: the held-out rows must be marked by {count:,} bools, one for each row, some "
        f"true and some false. These have shape {mask_B.shape} and type {mask_B.dtype}."
    )
    with checking_shapes(message):
        chex.assert_shape(mask_B, (count,))
    if not np.isin(mask_B, (0, 1)).all() or mask_B.all() or not mask_B.any():
        raise UsageError(message)
    # Evaluation takes the first rows, and the user's may be sorted by kind.
    held_out_index = np.random.RandomState(0).permutation(np.flatnonzero(mask_B))
    return rows.take(mask_B == 0), rows.take(held_out_index)


def _require_shapes_and_types(rows: RawRows, source: str, *, rank: int) -> None:
    """Checks one row if `rank` is 1, or many if it is 2."""
    arrays = {name: array for name, array in rows._asdict().items() if array is not None}
    found = ", ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
    wanted = "one row: (length,)" if rank == 1 else "a row for each row: (rows, length)"
    with checking_shapes(
        f"{source}: {found}. All must have one shape, {wanted}, with a length of 2 or more."
    ):
        chex.assert_equal_shape(list(arrays.values()))
        chex.assert_rank(rows.tokens, rank)
        chex.assert_axis_dimension_gteq(rows.tokens, 0, 1)
        chex.assert_axis_dimension_gteq(rows.tokens, -1, 2)

    # `chex.assert_type` would take timedelta64 and int4 for integers.
    for name, array in arrays.items():
        kinds, cast = ("biu", "bool") if name == "is_answer" else ("iu", "int")
        if np.dtype(array.dtype).kind not in kinds:
            raise UsageError(
                f"{source}: {name} has type {array.dtype}. Convert it with .astype({cast})."
            )


def require_valid_values(
    rows: RawRows, vocab_size: int, source: str, *, answer_in_every_row: bool
) -> None:
    """Raises `UsageError`, which names the first bad token, if the rows cannot be trained on."""
    tokens, is_answer, referent = jax.tree.map(np.asarray, rows)

    def refuse(is_wrong_BxL: np.ndarray, problem: str) -> None:
        if is_wrong_BxL.any():
            row, position = np.argwhere(is_wrong_BxL)[0]
            where = f"in row {row}, the token {tokens[row, position]} at position {position}"
            raise UsageError(f"{source}: {where} {problem}")

    refuse(
        (tokens < 0) | (tokens >= vocab_size),
        f"is outside the vocabulary, 0 to {vocab_size - 1}. Fix the rows, or raise vocab_size.",
    )
    refuse((is_answer != 0) & (is_answer != 1), "has an is_answer other than true or false.")
    is_answer = is_answer.astype(bool)
    refuse(
        is_answer[:, :1],
        "is marked as an answer, and nothing comes before it. is_answer marks the token to be "
        "predicted, not the one that predicts it.",
    )
    is_empty_B = ~is_answer.any(axis=1)
    if is_empty_B.all() or (answer_in_every_row and is_empty_B.any()):
        raise UsageError(
            f"{source}: {is_empty_B.sum():,} of {len(tokens):,} rows have no answer, the first "
            f"being row {is_empty_B.argmax()}. Mark the tokens to be predicted, or drop those rows."
        )
    if referent is not None:
        refuse(
            is_answer & ~_was_shown_earlier(tokens, referent),
            "is an answer, but no earlier position has that token and its referent. Give both the "
            "same referent, above 0, or leave referent out.",
        )


def _was_shown_earlier(tokens_BxL: np.ndarray, referent_BxL: np.ndarray) -> np.ndarray:
    """Marks each position whose token and referent are also at an earlier position of its row."""
    base = int(tokens_BxL.max()) + 1
    pairs_BxL = referent_BxL.astype(np.int64) * base + tokens_BxL.astype(np.int64)
    order_BxL = np.argsort(pairs_BxL, axis=1, kind="stable")
    sorted_BxL = np.take_along_axis(pairs_BxL, order_BxL, axis=1)
    is_repeat_BxL = np.zeros(tokens_BxL.shape, bool)
    np.put_along_axis(is_repeat_BxL, order_BxL[:, 1:], np.diff(sorted_BxL, axis=1) == 0, axis=1)
    return is_repeat_BxL & (referent_BxL > 0)


def knobs_of(sample: Callable[..., Any], knobs: Mapping[str, float] | None) -> dict[str, Any]:
    """Returns a sampler's knobs: those given, or else its numeric default arguments."""
    if not callable(sample):
        raise UsageError(f"sample must be a function of a key, not {type(sample).__name__}.")
    if knobs is None:
        arguments = inspect.signature(sample).parameters.values()
        knobs = {a.name: a.default for a in arguments if isinstance(a.default, int | float)}
    if not all(isinstance(value, numbers.Real) for value in dict(knobs).values()):
        raise UsageError(f"knobs must give each name a number, not {knobs!r}.")
    return dict(knobs)


def require_name(name: str) -> None:
    """Refuses a name that would make a user's task pass for a built-in one."""
    if not isinstance(name, str) or name in ("", "mqar", "graded"):
        raise UsageError(f"name must be text, and not that of the post's tasks, so not {name!r}.")


def require_count(name: str, value: Any, *, at_least: int) -> None:
    """Refuses anything but a whole number that is large enough and fits in int32."""
    if not isinstance(value, int | np.integer) or not at_least <= value < 2**31:
        raise UsageError(f"{name} must be a whole number, at least {at_least}, not {value!r}.")
