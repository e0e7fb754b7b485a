"""The columns of a log: what each name means, and how to parse the cells under it."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError

# The names that loggers give each kind of column, in order of preference.
_UPDATES = ("update", "updates", "num_updates", "global_step", "trainer_global_step")
_STEPS = ("step", "steps", "iter", "iters", "iteration", "iterations", "timestep", "timesteps")
CALLS = "_step"  # Weights & Biases counts its own calls in it, so that name comes late
STEP = (*_UPDATES, *_STEPS, "total_timesteps", CALLS, "epoch", "epochs", "episode")
ARM = ("arm", "condition", "treatment", "variant", "group")
ORDER = ("order", "data_order", "seed", "replicate", "trial", "fold")
RUN = ("run", "run_name", "name", "branch")
RUN_ID = ("run_id", "run_uuid")
PHASE = ("phase",)
SPLIT = ("split", "mode", "dataset", "subset")
METRIC = ("metric", "tag", "key")
VALUE = ("value",)
TAKEOFF = ("takeoff", "take_off", "takeoff_step", "takeoff_update", "takeoff_time")
STATUS = ("status", "state", "outcome")
TIME = ("wall_time", "timestamp", "time", "_timestamp", "_runtime")

# What a cell may say.
TRUE = ("true", "yes", "1", "1.0")
DIVERGED = r"^diverg|(^|[\W_])nan([\W_]|$)"  # in a status
_MISSING = ("", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none")
_PRINTED_TENSOR = r"^(?:tensor|Array|np\.float\d+)\(([^,)]+)(?:,.*)?\)$"
_DIGIT_SEPARATORS = "[\\s\u00a0\u202f'\u2019_]"


def normalise(name: object) -> str:
    """Returns a name in lower case and without punctuation: `Eval/Acc (%)` becomes `eval_acc`."""
    return re.sub(r"[\W_]+", "_", str(name).strip().casefold()).rstrip("_")


def find(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """Returns the first `wanted` column that is among `names`, as the file spells it."""
    spellings = {normalise(name): name for name in names}
    for name in map(normalise, wanted):
        if name in spellings:
            return spellings[name]
    return None


def find_all(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    """Returns every `wanted` column, under any prefix: `val/diverged` counts as `diverged`."""
    return [name for name in names if normalise(name.rpartition("/")[2]) in wanted]


def find_updates(names: Sequence[str]) -> str | None:
    """Returns the column that can only count updates, such as `train/global_step`."""
    return find(names, _UPDATES) or next(iter(find_all(names, _UPDATES)), None)


def find_step(names: Sequence[str]) -> str | None:
    """Returns the column that comes nearest to counting updates."""
    for wanted in (_UPDATES, _STEPS, STEP):
        found = find(names, wanted) or next(iter(find_all(names, wanted)), None)
        if found:
            return found
    return None


def is_name(cell: str) -> bool:
    """Says whether a cell can be a column's name, and is no figure or line of prose."""
    return not re.search(r"^[\d\W]*$|\d\.\d|[:=]\s*\d|^\d+\s", cell)


def is_text(name: str, step: str | None) -> bool:
    """Returns whether a column holds labels or counts, in which `1.000` need not mean 1."""
    known = (*STEP, *TAKEOFF, *ARM, *ORDER, *RUN, *RUN_ID, "waited", step or "step")
    without_run = name.rpartition(" - ")[2]
    return bool(find([name, without_run], known) or find_all([without_run], _UPDATES))


# Parsing cells. Each kind of column has one reading, so no locale has to be guessed.


def labels(cells: pd.Series) -> pd.Series:
    """Returns the cells as stripped, categorical text. A missing cell is the empty string."""
    if cells.dtype == object:  # it may hold lists, which have no hash
        cells = cells.astype(str).where(cells.notna())
    codes, distinct = pd.factorize(cells)
    suffix = ".0" if cells.dtype.kind == "f" else ""  # whole numbers with gaps became floats
    stripped = [str(cell).strip().removesuffix(suffix) for cell in distinct.tolist()]
    # A missing cell has the code -1, which picks the empty string at the end.
    new_codes, categories = pd.factorize(np.array([*stripped, ""], object))
    values = pd.Categorical.from_codes(new_codes.astype(np.int32)[codes], categories)
    return pd.Series(values, cells.index, name=cells.name)


def text(cells: pd.Series) -> pd.Series:
    """Returns `labels(cells)` as plain strings."""
    return labels(cells).astype(object)


def first_filled(cells: pd.Series) -> pd.Index:
    """Returns the first hundred rows, or fewer, whose cell is not empty."""
    is_filled = cells.notna() if cells.dtype.kind in "iuf" else labels(cells) != ""
    return cells.index[np.flatnonzero(is_filled)[:100]]


def with_decimal_points(cells: pd.Series) -> pd.Series:
    """Rewrites a metric's text. A comma is a decimal comma, unless the column shows thousands."""
    has_comma = cells.str.contains(",", regex=False).astype(bool)
    if not has_comma.any():
        return cells
    are_grouped = cells[has_comma].str.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?").all()
    if are_grouped and cells.str.contains(r"\.\d|^-?\d{2,3}$").any():
        return cells.str.replace(",", "")
    if cells.str.fullmatch(r"-?[1-9]\d{0,2}(\.\d{3})+,\d+").any():
        cells = cells.str.replace(".", "", regex=False)
    return cells.str.replace(",", ".")


def measures(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Parses a metric's cells. Empty cells are dropped, but a logged NaN or infinity is kept.

    Returns:
        The values, and whether each had a percent sign.
    """
    if cells.dtype.kind in "iuf":
        values = cells.dropna().astype(float)
        return values, pd.Series(False, values.index)
    cells = cells.astype(object)
    is_text = cells.map(lambda cell: isinstance(cell, str)).astype(bool)
    dotted = cells.mask(is_text, with_decimal_points(cells[is_text]))
    numbers = pd.to_numeric(dotted, errors="coerce").astype(float).dropna()
    # Only the cells that are not plain numbers take the slow path.
    rest = _drop_missing(text(cells.drop(numbers.index)))
    cleaned = rest.str.replace(_PRINTED_TENSOR, r"\1", regex=True)
    cleaned = cleaned.str.replace(f"{_DIGIT_SEPARATORS}|%", "", regex=True).str.replace(",", ".")
    values = pd.concat([numbers, _parse_floats(cleaned, rest)]).sort_index()
    has_sign = values.index.isin(rest.index[rest.str.contains("%")])
    return values, pd.Series(has_sign, values.index)


def counts(cells: pd.Series) -> pd.Series:
    """Parses whole numbers, such as steps. Both `1,000` and `1.000` are a thousand."""
    if cells.dtype.kind in "iuf":
        numbers = cells.dropna().astype(np.float64 if cells.dtype.kind == "f" else np.int64)
        if _is_count(numbers).all():
            return numbers.astype(np.int64)
    logged = _drop_missing(text(cells))
    codes, distinct = pd.factorize(logged)
    ungrouped = _remove_thousands_marks(pd.Series(distinct, dtype=str))
    cleaned = pd.Series(ungrouped.to_numpy(object)[codes], logged.index)
    values = _parse_floats(cleaned, logged).dropna()
    is_count = _is_count(values)
    if not is_count.all():
        raise _bad_cell(logged, is_count.idxmin(), "a whole number from 0 up")
    return values.astype(np.int64)


def _is_count(numbers: pd.Series) -> pd.Series:
    return (numbers % 1 == 0) & (numbers >= 0) & (numbers < 2**53)


def _remove_thousands_marks(cells: pd.Series) -> pd.Series:
    cells = cells.str.replace(_DIGIT_SEPARATORS, "", regex=True)
    for mark, decimal_mark in (",.", ".,"):
        is_grouped = cells.str.fullmatch(rf"[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{decimal_mark}\d+)?")
        # A cell such as 0.000 or 1000.5 shows that the mark is the decimal point after all.
        is_decimal = cells.str.contains(mark, regex=False) & ~is_grouped
        if not is_decimal.any():
            cells = cells.str.replace(mark, "")
    return cells.str.replace(",", ".")


def _drop_missing(cells: pd.Series) -> pd.Series:
    missing = [cell for cell in set(cells.tolist()) if cell.lower() in _MISSING]
    return cells[~cells.isin(missing)].astype(object)


def _parse_floats(cleaned: pd.Series, original: pd.Series) -> pd.Series:
    """Converts text to floats. An error quotes the `original` cell."""
    values = pd.to_numeric(cleaned, errors="coerce").astype(float)
    unparsed = cleaned[values.isna()].astype(str)
    wrong = unparsed[unparsed.str.lower().str.lstrip("-") != "nan"]
    if len(wrong):
        raise _bad_cell(original, wrong.index[0], "a number")
    return values


def _bad_cell(cells: pd.Series, row: int, expected: str) -> UsageError:
    return UsageError(
        f"in row {row}, {cells.name} is {cells[row][:40]!r}, which is not {expected}. "
        "Mend or delete that row, or name another column."
    )
