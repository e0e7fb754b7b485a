"""Parses a column of cells, as people and spreadsheets write them."""

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError

_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0", "nan": "inf", "-nan": "inf"}
_WORDS |= dict.fromkeys(("-", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none"), "")
_PRINTED_TENSOR = r"^(?:tensor|array|np\.float\d+)\(([^,)]+)(?:,.*)?\)$"
_SPACES = "[\\s\u00a0\u202f'\u2019_]"  # between groups of digits


def as_text(cells: pd.Series) -> pd.Categorical:
    """Returns the cells as stripped text. A missing cell is the empty string."""
    if cells.dtype == object:  # it may hold lists, which have no hash
        cells = cells.astype(str).where(cells.notna())
    codes, distinct = pd.factorize(cells)
    suffix = ".0" if cells.dtype.kind == "f" else ""  # whole numbers with gaps became floats
    texts = [str(cell).strip().removesuffix(suffix) for cell in distinct.tolist()]
    # A missing cell has the code -1, which picks the empty string at the end.
    merged, categories = pd.factorize(np.array([*texts, ""], object))
    return pd.Categorical.from_codes(merged.astype(np.int32)[codes], categories)


def as_numbers(cells: pd.Series, *, are_counts: bool = False) -> tuple[np.ndarray, bool]:
    """Returns the cells as floats, and whether they are in percent by their signs.

    An empty cell is NaN, and a logged NaN is infinity. Among counts, such as steps, both `1,000`
    and `1.000` are a thousand. Elsewhere a comma is a decimal comma, unless it groups thousands.
    """
    if cells.dtype.kind in "iufb":
        return cells.to_numpy(float, na_value=np.nan), False
    column = as_text(cells)
    texts = pd.Series(column.categories, dtype=object).str.lower()
    numbers = pd.to_numeric(texts, errors="coerce")
    has_sign = np.zeros(len(texts), bool)
    if are_counts or numbers.isna().sum() > 1:  # one is the empty string
        texts = texts.str.replace(_PRINTED_TENSOR, r"\1", regex=True)
        has_sign = texts.str.contains("%").to_numpy(bool)
        texts = texts.str.replace(f"{_SPACES}|%", "", regex=True)
        texts = texts.map(lambda text: _WORDS.get(text, text)).astype(object)
        for mark, other in (",.", ".,"):
            marked = texts[texts.str.contains(mark, regex=False)]
            are_groups = marked.str.fullmatch(rf"-?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d+)?")
            shows_other = texts.str.contains(r"\.\d|^-?\d{2,3}$" if mark == "," else r",\d")
            if are_groups.all() and (are_counts or shows_other.any()):
                texts = texts.str.replace(mark, "")
        numbers = pd.to_numeric(texts.str.replace(",", "."), errors="coerce")
    is_wrong = (numbers.isna() & (texts != "")).to_numpy()[column.codes]
    if is_wrong.any():
        row = int(is_wrong.argmax())
        raise NotANumber(
            f"in row {cells.index[row]}, {cells.name} is {column[row][:40]!r}, which is not a "
            "number. Correct or delete that row.",
            is_text=not np.isfinite(numbers).any(),
        )
    values = numbers.to_numpy(float)
    if has_sign.any():
        values = np.where(has_sign | (values > 1), values, 100 * values)
    return values[column.codes], bool(has_sign.any())


class NotANumber(UsageError):
    """A cell is no number. `is_text` says that no cell of its column is one."""

    def __init__(self, message: str, *, is_text: bool) -> None:
        super().__init__(message)
        self.is_text = is_text
