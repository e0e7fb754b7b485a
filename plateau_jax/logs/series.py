"""Turning each branch's raw cells into a curve.

A curve has one accuracy, as a fraction, with each step once. Other metrics stand beside it, and it
ends where the run diverged.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from plateau_jax.analysis.curves import MARKS, STOOD_STILL, TRAIN_TOKENS, find_logged_standstill
from plateau_jax.errors import UsageError, blaming, spell_argument
from plateau_jax.logs import columns
from plateau_jax.logs.reader import Branch, Logs, Piece

Tables = Mapping[Branch, pd.DataFrame]

_OPTIONAL_METRICS = (TRAIN_TOKENS, "forced_lead", "preference")
_HIGHEST_FRACTION = 1.001  # rounding may lift an accuracy just above 1
_CLOSE = 0.05  # two accuracies that are this near tell the same story
_RISEN = 0.2  # a model whose accuracy ends so far above its first has finite weights
_TRUE = f"^({'|'.join(columns.TRUE)})$"
_FAILED = "^(fail|crash|kill|error)"


class Curves(NamedTuple):
    """The curves of all branches.

    Attributes:
        metric: The name of the accuracy in the logs.
        tables: Each has the columns `step`, `accuracy`, `in_retention`, `stood_still` and
            `diverged`, and any losses and optional metrics that were logged.
        remarks: What was inferred, in words.
    """

    metric: str
    tables: Tables
    remarks: list[str]


def read_curves(logs: Logs, metric: str | None, percent: bool | None) -> Curves:
    """Parses every branch's curve. A `metric` or `percent` of None is inferred."""
    names = _metric_names(logs)
    metric = columns.choose_metric(names, metric)
    others = columns.choose_losses(names)
    others |= {name: name for name in _OPTIONAL_METRICS if columns.find(names, [name])}
    is_percent = _infer_percent(logs.pieces, metric) if percent is None else percent

    tables = {}
    dropped = 0
    for branch, pieces in logs.branches.items():
        with blaming(_locate(pieces, branch)):
            rows = _finite(_gather(pieces, metric, scale=100 if is_percent else 1))
            _require_accuracies(rows, metric)
            tables[branch] = _drop_repeated_steps(rows).rename(columns={"value": "accuracy"})
        dropped += len(rows) - len(tables[branch])
    _require_no_fall(tables, metric)
    curves = _complete(tables, logs, metric, others, names)
    if all(len(curve) == 1 for curve in curves.values()):
        raise UsageError(
            "Each run has one row, so these are no curves. Export a chart, not the table of runs."
        )

    unit = "in percent" if is_percent else "as a fraction or with a percent sign"
    remarks = [f"Accuracy is {metric!r}, {unit}."]
    remarks += [f"{role} is {name!r}." for role, name in others.items() if role != name]
    if dropped:
        remarks.append(f"{dropped:,} rows were dropped, since a restart logged their steps again.")
    return Curves(metric, curves, remarks)


def _metric_names(logs: Logs) -> list[str]:
    spellings: dict[str, str] = {}
    for piece in logs.pieces:
        spellings |= {columns.normalise(name): name for name in piece.run.metrics}
    return [name for name in spellings.values() if not columns.find_all([name], MARKS)]


def _infer_percent(pieces: Sequence[Piece], metric: str) -> bool:
    """Decides the unit for whole files, since a stuck run in percent may never pass 1."""
    rows_in_percent: dict[str, set[int]] = {}  # a few for each file
    has_bare_values = set()  # the files in which the unit matters
    for file, run in pieces:
        chosen = columns.find(run.metrics, [metric])
        for name, cells in run.metrics.items():
            if chosen and (name == chosen or columns.is_accuracy(name)):
                with blaming(file):
                    values, has_sign = columns.measures(cells)
                bare = values[np.isfinite(values) & ~has_sign]
                rows = values.index if "%" in name else bare.index[bare > _HIGHEST_FRACTION]
                rows_in_percent.setdefault(file, set()).update(rows[:2])
                if name == chosen and bare.any():
                    has_bare_values.add(file)

    in_percent = [file for file, rows in rows_in_percent.items() if rows]
    unclear = [f for f, rows in rows_in_percent.items() if not rows and f in has_bare_values]
    if sum(map(len, rows_in_percent.values())) == 1:
        raise UsageError(
            f"{in_percent[0]}: row {min(rows_in_percent[in_percent[0]])} alone has an accuracy "
            "above 1. If it is a total or a slip, delete it. If the file is in percent, pass "
            f"{spell_argument('percent', True)}."
        )
    if in_percent and unclear:
        raise UsageError(
            f"{in_percent[0]} is in percent, but {unclear[0]} never passes 1, so it may be in "
            f"either unit. If every file is in percent, pass {spell_argument('percent', True)}. "
            "If not, convert them to one unit."
        )
    return bool(in_percent)


def _gather(pieces: Sequence[Piece], metric: str, scale: int = 1) -> pd.DataFrame:
    """Returns one metric's `step`, `value` and `in_retention`, in the order of the files."""
    parts = []
    for _, run in pieces:
        name = columns.find(run.metrics, [metric])
        if run.steps is None or not name:
            continue
        values, has_sign = columns.measures(run.metrics[name].rename(name))
        values = (values / np.where(has_sign, 100, scale)).round(12)
        steps = run.steps
        if not values.index.equals(steps.index):
            rows = values.index.intersection(steps.index)
            steps = steps[rows]
            values = values[rows]
        in_retention = False if run.in_retention is None else run.in_retention[steps.index]
        part = {"step": steps, "value": values, "in_retention": in_retention}
        parts.append(pd.DataFrame(part, copy=False))
    if not parts:
        return pd.DataFrame({"step": [], "value": [], "in_retention": []})
    return pd.concat(parts, ignore_index=True)


def _read_metric(logs: Logs, branch: Branch, metric: str) -> pd.DataFrame:
    """Returns one metric's `step` and `value`, sorted, with the last value of each step."""
    pieces = logs.branches[branch]
    with blaming(_locate(pieces, branch)):
        rows = _gather(pieces, metric)[["step", "value"]]
    if _is_rising(rows.step):
        return rows
    return rows.drop_duplicates("step", keep="last").sort_values("step")


def _locate(pieces: Sequence[Piece], branch: Branch) -> str:
    return "{}, {}, order {}".format(pieces[0].file, *branch)


def _is_finite(rows: pd.DataFrame) -> np.ndarray:
    return np.isfinite(rows.value.to_numpy(float))


def _finite(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[_is_finite(rows)]


def _is_rising(steps: pd.Series) -> bool:
    """Returns whether the steps are sorted already, which spares the memory of sorting."""
    return bool((steps.to_numpy()[1:] > steps.to_numpy()[:-1]).all())


def _require_accuracies(rows: pd.DataFrame, metric: str) -> None:
    if rows.empty:
        raise UsageError(
            f"it has no {metric}. Leave that run out, or pass another {spell_argument('metric')}."
        )
    wrong = rows[~rows.value.between(0, _HIGHEST_FRACTION)]
    if len(wrong):
        raise UsageError(
            f"at step {wrong.step.iloc[0]}, {metric} comes to {wrong.value.iloc[0]:g}, and an "
            f"accuracy is from 0 to 1, or 0 to 100%. Check {spell_argument('metric')} and "
            f"{spell_argument('percent')}."
        )


def _require_no_fall(tables: Tables, metric: str) -> None:
    """Refuses a metric that falls as an error does, unless its name says it is an accuracy."""
    changes = [table.accuracy.iloc[-1] - table.accuracy.iloc[0] for table in tables.values()]
    if not columns.is_accuracy(metric) and -min(changes) > max(_CLOSE, 2 * max(changes)):
        raise UsageError(
            f"Takeoff is read from an accuracy, and {metric} falls, as an error does. Log an "
            f"accuracy and pass it as {spell_argument('metric')}, or write a table of takeoff "
            "times, with the columns arm and takeoff."
        )


def _drop_repeated_steps(rows: pd.DataFrame) -> pd.DataFrame:
    """Sorts rows by step. Where a restart logged a step again, the later row holds."""
    if _is_rising(rows.step):
        return rows.reset_index(drop=True)
    if rows.step.duplicated().any():
        rows = _drop_abandoned_rows(rows)
        # An evaluation that is only logged again had no training with the fix off.
        rows = rows.assign(in_retention=rows.groupby("step").in_retention.transform("all"))
    return rows.drop_duplicates("step", keep="last").sort_values("step", ignore_index=True)


def _drop_abandoned_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Drops the rows that a restart rolled back. Refuses repeats that no restart explains."""
    by_step = rows.groupby("step").value
    spread = by_step.max() - by_step.min()
    has_conflict = spread.max() > _CLOSE
    is_mostly_twice = has_conflict and 2 * (by_step.size() > 1).sum() > len(spread)
    if is_mostly_twice or spread.iloc[0] > 0:
        which = "most steps are" if is_mostly_twice else f"its first step, {spread.index[0]}, is"
        raise UsageError(
            f"{which} logged twice with different values. Several runs, doses or splits may "
            "share a name, or the count began again when the file was appended to. Give each "
            "run its own arm and order, and one rising count."
        )
    is_in_logged_order = (rows.step.duplicated() | (rows.step.diff().fillna(1) > 0)).all()
    if has_conflict and not is_in_logged_order:
        raise UsageError(
            f"step {spread.idxmax()} has two different values, and the rows are not in the "
            "order that they were logged in, so the later is unknown. Delete the stale row."
        )
    if spread.max() > 0 and is_in_logged_order:
        lowest_later_step = rows.step[::-1].cummin()[::-1]
        return rows[rows.step <= lowest_later_step]
    return rows


def _complete(
    tables: Tables, logs: Logs, metric: str, others: Mapping[str, str], names: Sequence[str]
) -> Tables:
    """Adds the `others` and `stood_still` to each table, and ends it where its run diverged."""
    # For each branch, the steps at which some sign says that it diverged. Infinity is never.
    signs = {b: [_flagged_divergence(logs.branches[b], table)] for b, table in tables.items()}
    is_still = {b: _stood_still(logs, b, table.step, names) for b, table in tables.items()}
    for name in names:
        if columns.is_loss(name) and name not in (metric, *others.values()):
            for branch in tables:
                signs[branch].append(_turns_nan(_read_metric(logs, branch, name)))

    for role, name in others.items():
        logged = {branch: _read_metric(logs, branch, name) for branch in tables}
        if role.endswith("loss"):
            for branch, step in _loss_divergences(logged, tables).items():
                signs[branch].append(step)
        for branch, table in tables.items():
            values = _finite(logged.pop(branch)).set_index("step").value.astype(float)
            steps = table.step.to_numpy()
            table[role] = values.reindex(steps, method="ffill").to_numpy()
            if role == "loss":
                losses = values.reindex(steps).to_numpy()
                is_still[branch] |= find_logged_standstill(table.accuracy.to_numpy(), losses)

    by_accuracy = _accuracy_divergences(logs, metric, tables)
    curves = {}
    for branch, table in tables.items():
        end = min(*signs[branch], by_accuracy[branch])
        curves[branch] = _end_at(table.assign(**{STOOD_STILL: is_still[branch]}), end)
    return curves


def _stood_still(logs: Logs, branch: Branch, steps: pd.Series, names: Sequence[str]) -> np.ndarray:
    """Marks each evaluation that the log flags so, or before which every learning rate was 0."""
    rates_are_zero = []
    for name in filter(columns.is_learning_rate, names):
        rows = _read_metric(logs, branch, name)
        if len(rows):
            rate = rows.set_index("step").value.reindex(steps, method="ffill")
            rates_are_zero.append(rate == 0)
    is_zero = np.all(rates_are_zero, axis=0) if rates_are_zero else np.zeros(len(steps), bool)
    is_flagged = np.isin(steps, _steps_matching(logs.branches[branch], [STOOD_STILL], _TRUE))
    return np.asarray(is_flagged | np.append(False, is_zero[1:] & is_zero[:-1]))


def _steps_matching(pieces: Sequence[Piece], names: Sequence[str], pattern: str) -> np.ndarray:
    """Returns the steps at which any of these columns matches a regular expression."""
    found = [np.empty(0)]
    for _, run in pieces:
        for name in columns.find_all(run.metrics, names):
            cells = columns.labels(run.metrics[name])
            matches = [cell for cell in cells.unique() if re.search(pattern, cell, re.IGNORECASE)]
            if run.steps is not None:
                steps = run.steps.reindex(cells.index[cells.isin(matches)])
                found.append(steps.dropna().to_numpy(float))
    return np.concatenate(found)


# Divergence shows as a flag, as NaN, or as the empty cells that pandas writes for NaN.
# Each function returns the step at which it shows, or infinity.


def _flagged_divergence(pieces: Sequence[Piece], table: pd.DataFrame) -> float:
    """Finds the first step at which a column `diverged` is true, or a status says so."""
    failed = _steps_matching(pieces, columns.STATUS, _FAILED)
    if len(failed):
        raise UsageError(
            f"{pieces[0].file}: at step {failed[0]:.0f}, its status says that it failed. If its "
            "loss blew up, write diverged there. If it was only cut short, write censored."
        )
    by_flag = _steps_matching(pieces, ["diverged"], _TRUE)
    by_status = _steps_matching(pieces, columns.STATUS, columns.DIVERGED)
    first = float(np.concatenate([by_flag, by_status]).min(initial=math.inf))
    # A flag that is there from the first row describes the run as a whole.
    return table.step.iloc[-1] if first <= table.step.iloc[0] else first


def _accuracy_divergences(logs: Logs, metric: str, tables: Tables) -> dict[Branch, float]:
    """Finds where each branch's accuracy turns NaN, or its rows go on with no accuracy or loss."""
    ends = _nan_divergences({branch: _read_metric(logs, branch, metric) for branch in tables})
    for branch, table in tables.items():
        if not _has_risen(table):
            steps = table.step.to_numpy()
            empty = _empty_steps(logs.branches[branch], after=steps[-1])
            ends[branch] = min(ends[branch], _goes_missing(steps, empty))
    return ends


def _loss_divergences(losses: Tables, tables: Tables) -> dict[Branch, float]:
    """Finds where each branch's loss turns NaN, or stops while its accuracy goes on."""
    ends = _nan_divergences(losses)
    gaps = {}
    for branch, rows in losses.items():
        logged_at = rows.step.to_numpy()[_is_finite(rows)]
        if len(logged_at):
            gaps[branch] = _goes_missing(logged_at, tables[branch].step.to_numpy())
    if not _logging_merely_ended(gaps, tables):
        for branch, gap in gaps.items():
            ends[branch] = min(ends[branch], gap)
    return ends


def _logging_merely_ended(gaps: Mapping[Branch, float], tables: Tables) -> bool:
    """Returns whether every run's loss stops, in a way that divergence does not explain."""
    if math.inf in gaps.values():
        return False
    is_last_row_only = all(gap >= tables[branch].step.iloc[-1] for branch, gap in gaps.items())
    return is_last_row_only or any(_has_risen(tables[branch]) for branch in gaps)


def _has_risen(table: pd.DataFrame) -> bool:
    return bool(table.accuracy.iloc[-1] > table.accuracy.iloc[0] + _RISEN)


def _nan_divergences(logged: Tables) -> dict[Branch, float]:
    """Finds where each branch's metric turns NaN. All NaN counts if another branch has numbers."""
    has_numbers = any(_is_finite(rows).any() for rows in logged.values())
    return {b: _turns_nan(rows, counts_from_first_row=has_numbers) for b, rows in logged.items()}


def _turns_nan(rows: pd.DataFrame, *, counts_from_first_row: bool = False) -> float:
    """Finds the step from which a metric is never finite again.

    Some logs write NaN for "not logged", but then numbers follow it, or none was ever logged.
    """
    is_finite = _is_finite(rows)
    changes = np.diff(is_finite, prepend=True).sum()
    if changes == 1 and (is_finite[0] or counts_from_first_row):
        return float(rows.step.iloc[is_finite.argmin()])
    return math.inf


def _goes_missing(logged_at: np.ndarray, steps: np.ndarray) -> float:
    """Finds the first of `steps` at which a metric is overdue after its last value."""
    if len(steps) < 2:
        return math.inf
    interval = np.diff(logged_at if len(logged_at) > 1 else steps).max()
    return float(steps[steps >= logged_at[-1] + interval].astype(float).min(initial=math.inf))


def _empty_steps(pieces: Sequence[Piece], after: int) -> np.ndarray:
    """Returns the step `after`, and the later steps whose rows have no accuracy and no loss."""
    empty = [np.array([after])]
    for _, run in pieces:
        if run.steps is None:
            continue
        later = run.steps[run.steps > after]
        for name, cells in run.metrics.items():
            if len(later) and (columns.is_accuracy(name) or columns.choose_losses([name])):
                values, _ = columns.measures(cells)
                later = later.drop(values.index, errors="ignore")
        empty.append(later.to_numpy())
    return np.unique(np.concatenate(empty))


def _end_at(table: pd.DataFrame, step: float) -> pd.DataFrame:
    """Adds the column `diverged`. If `step` is finite, the table ends there with a true row."""
    table = table.assign(diverged=False)
    if step == math.inf:
        return table
    table = table[table.step < step]
    last = {"step": [int(step)], "in_retention": bool(table.in_retention.any()), "diverged": True}
    return pd.concat([table, pd.DataFrame(last)], ignore_index=True)
