"""Cells as numbers. Each kind of column has one reading, so no locale has to be guessed."""

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError

_MISSING = ("", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none")
TRUE = ("true", "yes", "1", "1.0")
DIVERGED = r"^diverg|(^|[\W_])nan([\W_]|$)"  # in a status
_SPACES = "[\\s\u00a0\u202f'\u2019_]"


def text(cells: pd.Series) -> pd.Series:
    """Stripped text, which is empty where the file has nothing."""
    return labels(cells).astype(object)


def labels(cells: pd.Series) -> pd.Series:
    """As `text`, with each distinct one held once."""
    if cells.dtype == object:  # it may hold lists, which have no hash
        cells = cells.astype(str).where(cells.notna())
    codes, distinct = pd.factorize(cells)
    whole = cells.dtype.kind == "f"  # a column of whole numbers with gaps
    typed = [str(cell).strip().removesuffix(".0" * whole) for cell in distinct.tolist()]
    merged, names = pd.factorize(np.array([*typed, ""], object))
    held = pd.Categorical.from_codes(merged.astype(np.int32)[codes], names)
    return pd.Series(held, cells.index, name=cells.name)


def measures(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The values that were logged, and whether each had a percent sign. NaN and inf are kept.

    An accuracy or a loss has no thousands, so a comma in one is a decimal comma.
    """
    if cells.dtype.kind in "iuf":
        values = cells.dropna().astype(float)
        return values, pd.Series(False, values.index)
    cells = cells.astype(object)
    dotted = cells.map(lambda cell: cell.replace(",", ".") if isinstance(cell, str) else cell)
    plain = pd.to_numeric(dotted, errors="coerce").astype(float).dropna()
    odd = _logged(text(cells.drop(plain.index)))
    typed = odd.str.replace(f"{_SPACES}|%", "", regex=True).str.replace(",", ".")
    values = pd.concat([plain, _floats(typed, odd)]).sort_index()
    return values, pd.Series(values.index.isin(odd.index[odd.str.contains("%")]), values.index)


def counts(cells: pd.Series) -> pd.Series:
    """The whole numbers that were logged. In them, `1,000` and `1.000` are a thousand."""
    if cells.dtype.kind in "iuf":
        numbers = cells.dropna().astype(np.float64 if cells.dtype.kind == "f" else np.int64)
        if ((numbers % 1 == 0) & (numbers >= 0) & (numbers < 2**53)).all():
            return numbers.astype(np.int64)
    logged = _logged(text(cells))
    codes, distinct = pd.factorize(logged)
    typed = pd.Series(distinct, dtype=str).str.replace(_SPACES, "", regex=True)
    for mark, other in (",.", ".,"):
        is_grouped = typed.str.fullmatch(rf"[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d+)?")
        # One such as 0.000 or 1000.5 shows that the mark is the decimal point after all.
        if not (typed.str.contains(mark, regex=False) & ~is_grouped).any():
            typed = typed.str.replace(mark, "")
    typed = pd.Series(typed.str.replace(",", ".").to_numpy(object)[codes], logged.index)
    values = _floats(typed, logged).dropna()
    is_whole = (values % 1 == 0) & (values >= 0) & (values < 2**53)
    if not is_whole.all():
        raise _not(logged, is_whole.idxmin(), "a whole number from 0 up")
    return values.astype(np.int64)


def _logged(cells: pd.Series) -> pd.Series:
    missing = [cell for cell in {*cells.tolist()} if cell.lower() in _MISSING]
    return cells[~cells.isin(missing)].astype(object)


def _floats(typed: pd.Series, original: pd.Series) -> pd.Series:
    values = pd.to_numeric(typed, errors="coerce").astype(float)
    unread = typed[values.isna()].astype(str)
    if len(wrong := unread[unread.str.lower().str.lstrip("-") != "nan"]):
        raise _not(original, wrong.index[0], "a number")
    return values


def _not(cells: pd.Series, line: int, kind: str) -> UsageError:
    return UsageError(
        f"in row {line}, {cells.name} is {cells[line][:40]!r}, which is not {kind}. "
        "Mend or delete that row, or name another column."
    )
