"""Where a logged run blew up: by a column that says so, by NaN, or by the gap that NaN leaves."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError
from plateau_jax.logs import cells, columns
from plateau_jax.logs.histories import Branch
from plateau_jax.logs.reader import Piece

_TRUE, _FAILED = f"^({'|'.join(cells.TRUE)})$", "^(fail|crash|kill|error)"
_RISEN = 0.2  # a model whose accuracy ends so far above its first has finite weights


def flagged(pieces: Sequence[Piece]) -> float:
    """The first step at which a column `diverged` is true, or `status` says so."""
    if len(failed := steps_where(pieces, columns.STATUS, _FAILED)):
        raise UsageError(
            f"{pieces[0].file}: at step {failed[0]:.0f}, its status says that it failed. If its "
            "loss blew up, write diverged there. If it was only cut short, write censored."
        )
    steps = [steps_where(pieces, ["diverged"]), steps_where(pieces, columns.STATUS, cells.DIVERGED)]
    return float(np.concatenate(steps).min(initial=math.inf))


def steps_where(pieces: Sequence[Piece], names: Sequence[str], words: str = _TRUE) -> np.ndarray:
    """The steps at which any of these columns matches a regular expression."""
    found = [np.empty(0)]
    for _, run in pieces:
        for name in columns.find_all(run.metrics, names):
            flags = cells.labels(run.metrics[name])
            true = [flag for flag in flags.unique() if re.search(words, flag, re.IGNORECASE)]
            if run.steps is not None:
                steps = run.steps.reindex(flags.index[flags.isin(true)])
                found.append(steps.dropna().to_numpy(float))
    return np.concatenate(found)


def blown_up(rows: pd.DataFrame, *, from_the_start: bool) -> float:
    """The step from which a metric is not finite for good.

    Some logs write NaN for "not logged", but then numbers follow it, or none was ever logged.
    """
    is_finite = np.isfinite(rows.value.to_numpy(float))
    changes = np.diff(is_finite, prepend=True).sum()
    if changes == 1 and (is_finite[0] or from_the_start):
        return float(rows.step.iloc[is_finite.argmin()])
    return math.inf


def gone_missing(logged: np.ndarray, steps: np.ndarray) -> float:
    """The first of `steps` at which a metric that was `logged` at other steps is overdue for good.

    In a DataFrame, and in a file that pandas wrote, NaN is an empty cell.
    """
    if not len(logged) or len(steps) < 2:
        return math.inf
    interval = np.diff(logged).max() if len(logged) > 1 else np.diff(steps).max()
    return float(steps[steps >= logged[-1] + interval].astype(float).min(initial=math.inf))


def believed_gaps(
    gaps: Mapping[Branch, float], tables: Mapping[Branch, pd.DataFrame]
) -> Mapping[Branch, float]:
    """The gaps in a loss, unless every run has one and it can only be that the logging ended."""
    if math.inf in gaps.values():
        return gaps
    is_one_row = all(gap >= tables[branch].step.iloc[-1] for branch, gap in gaps.items())
    return {} if is_one_row or any(has_risen(tables[branch]) for branch in gaps) else gaps


def has_risen(table: pd.DataFrame) -> bool:
    return bool(table.accuracy.iloc[-1] > table.accuracy.iloc[0] + _RISEN)


def end_at(table: pd.DataFrame, step: float) -> pd.DataFrame:
    """The curve with a column `diverged`, which is true on a last row at this step, if finite."""
    table = table.assign(diverged=False)
    if step == math.inf:
        return table
    table = table[table.step < step]
    last = {"step": [int(step)], "in_retention": bool(table.in_retention.any()), "diverged": True}
    return pd.concat([table, pd.DataFrame(last)], ignore_index=True)
