"""The columns of a log: what each name means, and how to parse the cells under it."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError, spell_argument, unknown

# The names that loggers give each kind of column, in order of preference.
_UPDATES = ("update", "updates", "global_step", "trainer_global_step", "step", "steps")
# Weights & Biases counts its own calls in `_step`, so that name comes late.
STEP = (*_UPDATES, "iter", "iteration", "iterations", "_step", "epoch", "epochs")
ARM = ("arm", "condition", "treatment", "variant", "group")
ORDER = ("order", "data_order", "seed", "replicate", "trial")
RUN = ("run", "run_name", "name", "branch")
RUN_ID = ("run_id", "run_uuid")
PHASE = ("phase",)
SPLIT = ("split", "mode", "dataset", "subset")
METRIC = ("metric", "tag", "key")
VALUE = ("value",)
TAKEOFF = ("takeoff", "take_off", "takeoff_step", "takeoff_update", "takeoff_time")
STATUS = ("status", "state", "outcome")
TIME = ("wall_time", "timestamp", "time", "_timestamp", "_runtime")

# Words in a metric's name.
_RATE = re.compile(r"(train_)?(lr|learning_rate)(_(adam|sgd|muon|rms|lion|pg|group|\d)\w*)?")
_ACCURACY = {"acc", "accuracy", "exact", "em", "top"}
_NO_ACCURACY = {
    *("loss", "perplexity", "ppl", "nll", "xent", "entropy", "bpb", "bpc", "kl", "cost"),
    *("error", "err", "mse", "rmse", "mae", "mape", "wer", "cer"),
}
_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
_TRAINING = {"train", "training"}

# What a cell may say.
TRUE = ("true", "yes", "1", "1.0")
DIVERGED = r"^diverg|(^|[\W_])nan([\W_]|$)"  # in a status
_MISSING = ("", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none")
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


def is_accuracy(name: str) -> bool:
    return _has_word(name, _ACCURACY) and not _has_word(name, _NO_ACCURACY)


def is_loss(name: str) -> bool:
    return _has_word(name, {"loss"}) and not _has_word(name, {"scale"})


def is_learning_rate(name: str) -> bool:
    return any(_RATE.fullmatch(normalise(part)) for part in name.split("/"))


def is_text(name: str, step: str | None) -> bool:
    """Returns whether a column holds labels or counts, in which `1.000` need not mean 1."""
    known = (*STEP, *TAKEOFF, *ARM, *ORDER, *RUN, *RUN_ID, "waited", step or "step")
    without_run = name.rpartition(" - ")[2]
    return bool(find([name, without_run], known))


def choose_metric(names: Collection[str], asked: str | None) -> str:
    """Returns the accuracy that decides takeoff: the one asked for, or the only candidate."""
    chosen = _infer_metric(names) if asked is None else find(names, [asked])
    if not chosen:
        raise unknown("metric", str(asked), names)
    if _has_word(chosen, _NO_ACCURACY):
        raise UsageError(
            f"Takeoff is read from an accuracy, and {chosen} is not one. Log an accuracy and pass "
            f"it as {spell_argument('metric')}, or write a table of takeoff times, with the "
            "columns arm and takeoff."
        )
    return chosen


def _infer_metric(names: Collection[str]) -> str:
    accuracies = [name for name in names if is_accuracy(name)]
    held_out = [name for name in accuracies if _has_word(name, _HELD_OUT)]
    not_training = [name for name in accuracies if not _has_word(name, _TRAINING)]
    candidates = held_out or not_training or list(names)
    chosen = _only_or_usual(candidates, "accuracy")
    # Training accuracy will not do: it takes off in a model that only memorises.
    if not chosen or _has_word(chosen, _TRAINING):
        raise UsageError(
            f"Which metric is the evaluation accuracy? Pass {spell_argument('metric')}. "
            f"Choices: {', '.join(candidates[:20]) or 'none'}."
        )
    return chosen


def choose_losses(names: Collection[str]) -> dict[str, str]:
    """Returns the columns to read as `loss` and `train_loss`, leaving out an ambiguous one."""
    losses = [name for name in names if _has_word(name, {"loss"})]
    held_out = _only_or_usual([n for n in losses if _has_word(n, _HELD_OUT)], "val_loss")
    training = _only_or_usual([n for n in losses if _has_word(n, _TRAINING)], "train_loss")
    bare = find(losses, ["loss"])
    if held_out:  # beside an evaluation loss, a bare `loss` is the training loss
        chosen = {"loss": held_out, "train_loss": bare or training}
    elif bare:
        chosen = {"loss": bare, "train_loss": training}
    else:
        chosen = {"loss": training}
    return {role: name for role, name in chosen.items() if name}


def _only_or_usual(names: Sequence[str], usual: str) -> str | None:
    return names[0] if len(names) == 1 else find(names, [usual])


def _has_word(name: str, words: set[str]) -> bool:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)  # as in valAccuracy
    return not words.isdisjoint(re.findall("[a-z]+", spaced.casefold()))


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


def measures(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Parses a metric's cells. Empty cells are dropped, but a logged NaN or infinity is kept.

    An accuracy or a loss has no thousands, so a comma in one is a decimal comma.

    Returns:
        The values, and whether each had a percent sign.
    """
    if cells.dtype.kind in "iuf":
        values = cells.dropna().astype(float)
        return values, pd.Series(False, values.index)
    cells = cells.astype(object)
    dotted = cells.map(lambda cell: cell.replace(",", ".") if isinstance(cell, str) else cell)
    numbers = pd.to_numeric(dotted, errors="coerce").astype(float).dropna()
    # Only the cells that are not plain numbers take the slow path.
    rest = _drop_missing(text(cells.drop(numbers.index)))
    cleaned = rest.str.replace(f"{_DIGIT_SEPARATORS}|%", "", regex=True).str.replace(",", ".")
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
