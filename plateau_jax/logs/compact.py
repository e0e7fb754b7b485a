"""Holding a large table in little memory: numbers as numbers, and each distinct text once."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

IsText = Callable[[str], bool]  # whether a column's cells must be kept as they were typed


def join_compactly(chunks: Iterable[pd.DataFrame], is_text: IsText) -> pd.DataFrame:
    """One table from its chunks. They may differ in their columns, and may repeat a name."""
    parts: dict[tuple[str, int], dict[int, Any]] = {}  # by column, then by chunk
    indices = []
    for number, chunk in enumerate(chunks):
        indices.append(chunk.index.to_numpy(np.int32))
        names = [str(name) for name in chunk.columns]
        for place, name in enumerate(names):
            column = parts.setdefault((name, names[:place].count(name)), {})
            column[number] = _compact(chunk.iloc[:, place], is_text(name))
    lengths, keys = [len(rows) for rows in indices], list(parts)
    joined = {place: _join(parts.pop(key), lengths) for place, key in enumerate(keys)}
    rows = np.concatenate([np.empty(0, np.int32), *indices])
    is_unbroken = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
    index = pd.RangeIndex(rows[0], rows[-1] + 1) if is_unbroken else pd.Index(rows)
    return pd.DataFrame(joined, index, copy=False).set_axis([name for name, _ in keys], axis=1)


def _compact(cells: pd.Series, is_text: bool) -> Any:
    """In numbers, NaN is a cell with nothing in it, and infinity is a logged NaN."""
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(copy=True)
    codes, distinct = pd.factorize(cells.astype(str).where(cells.notna(), ""))
    typed = pd.Series(distinct, dtype=object)
    if not is_text:
        typed = typed.str.replace(",", ".").replace(["nan", "NaN"], "inf")
    numbers = pd.to_numeric(typed, errors="coerce")
    is_number = numbers.notna() & (typed.str.isdecimal() if is_text else True)
    if (is_number | (typed == "")).all():
        is_whole = numbers.dtype.kind in "iu"
        return (pd.to_numeric(numbers, downcast="integer") if is_whole else numbers).to_numpy()[
            codes
        ]
    return pd.Categorical.from_codes(codes, distinct.astype(object))


def _join(by_chunk: dict[int, Any], lengths: list[int]) -> Any:
    parts = [by_chunk.get(number, np.broadcast_to(np.nan, n)) for number, n in enumerate(lengths)]
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    texts = [_as_text(part) if isinstance(part, np.ndarray) else part for part in parts]
    return pd.api.types.union_categoricals(texts)


def _as_text(numbers: np.ndarray) -> pd.Categorical:
    codes, distinct = pd.factorize(numbers)
    typed = pd.Index([str(number).removesuffix(".0") for number in distinct.tolist()], object)
    return pd.Categorical.from_codes(codes, typed)
