"""Which column means what."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError, unknown

# Each in order of preference. Weights & Biases counts its own calls in `_step`.
_UPDATES = ("update", "updates", "global_step", "trainer_global_step", "step", "steps")
STEP = (*_UPDATES, "iter", "iteration", "iterations", "_step", "epoch", "epochs")
ARM = ("arm", "condition", "treatment", "variant", "group")
ORDER = ("order", "data_order", "seed", "replicate", "trial")
RUN = ("run", "run_name", "name", "branch")
RUN_ID = ("run_id", "run_uuid")
PHASE = ("phase",)
SPLIT = ("split", "mode", "dataset", "subset")
METRIC, VALUE = ("metric", "tag", "key"), ("value",)
TAKEOFF = ("takeoff", "take_off", "takeoff_step", "takeoff_update", "takeoff_time")
STATUS = ("status", "state", "outcome")
TIME = ("wall_time", "timestamp", "time", "_timestamp", "_runtime")

_RATE = re.compile(r"(train_)?(lr|learning_rate)(_(adam|sgd|muon|rms|lion|pg|group|\d)\w*)?")
_ACCURACY = {"acc", "accuracy", "exact", "em", "top"}
_NO_ACCURACY = {
    *("loss", "perplexity", "ppl", "nll", "xent", "entropy", "bpb", "bpc", "kl", "cost"),
    *("error", "err", "mse", "rmse", "mae", "mape", "wer", "cer"),
}
_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
_TRAINING = {"train", "training"}


def plain(name: object) -> str:
    """A name with case and punctuation ironed out, so that `Eval/Acc (%)` is `eval_acc`."""
    return re.sub(r"[\W_]+", "_", str(name).strip().casefold()).rstrip("_")


def find(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The first of the `wanted` columns that there is, as the file spells it."""
    spelled = {plain(name): name for name in names}
    return next((spelled[name] for name in map(plain, wanted) if name in spelled), None)


def find_all(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    """Those that are one of the `wanted`, under any split or metric, as `val/diverged` is."""
    return [name for name in names if plain(name.rpartition("/")[2]) in wanted]


def is_rate(name: str) -> bool:
    return any(_RATE.fullmatch(plain(part)) for part in name.split("/"))


def is_loss(name: str) -> bool:
    return _has(name, {"loss"}) and not _has(name, {"scale"})


def is_text(name: str, step: str | None) -> bool:
    """Whether `1.000` or `1,5` in this column may be anything but a measured number."""
    known = (*STEP, *TAKEOFF, *ARM, *ORDER, *RUN, *RUN_ID, "waited", step or "step")
    return bool(find([name, name.rpartition(" - ")[2]], known))


def is_accuracy(name: str) -> bool:
    return _has(name, _ACCURACY) and not _has(name, _NO_ACCURACY)


def choose_metric(names: Collection[str], asked: str | None) -> str:
    """The accuracy that decides takeoff: the one asked for, or the only one that it can be."""
    if asked is not None:
        if not (chosen := find(names, [asked])):
            raise unknown("metric", asked, names)
    else:
        accuracies = [name for name in names if is_accuracy(name)]
        fitting = (
            [name for name in accuracies if _has(name, _HELD_OUT)]
            or [name for name in accuracies if not _has(name, _TRAINING)]
            or list(names)
        )
        chosen = _only(fitting, "accuracy")
        if not chosen or _has(chosen, _TRAINING):  # a model that memorises takes off in training
            choices = ", ".join(list(fitting)[:20]) or "none"
            raise UsageError(
                f"Which metric is the evaluation accuracy? Pass --metric. Choices: {choices}."
            )
    if _has(chosen, _NO_ACCURACY):
        raise UsageError(
            f"Takeoff is read from an accuracy, and {chosen} is not one. Log an accuracy and pass "
            "it as --metric, or write a table of takeoff times, with the columns arm and takeoff."
        )
    return chosen


def choose_losses(names: Collection[str]) -> dict[str, str]:
    """The columns of `loss` and `train_loss`, where there is no doubt about them."""
    losses = [name for name in names if _has(name, {"loss"})]
    held_out = _only([name for name in losses if _has(name, _HELD_OUT)], "val_loss")
    training = _only([name for name in losses if _has(name, _TRAINING)], "train_loss")
    bare = find(losses, ["loss"])
    # Beside an evaluation loss, a bare one is training's. With no other, training's must do.
    chosen = (held_out, bare or training) if held_out else (bare or training, bare and training)
    return {role: name for role, name in zip(("loss", "train_loss"), chosen, strict=True) if name}


def _only(names: Sequence[str], usual: str) -> str | None:
    return names[0] if len(names) == 1 else find(names, [usual])


def _has(name: str, words: set[str]) -> bool:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)  # as in valAccuracy
    return not words.isdisjoint(re.findall("[a-z]+", spaced.casefold()))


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
