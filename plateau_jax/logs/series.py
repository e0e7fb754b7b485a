"""Turning each branch's raw cells into a curve.

A curve has the `value` of one metric, with each step once. An accuracy is a fraction. Other metrics
stand beside it, and it ends where the run diverged.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from plateau_jax.analysis.logged_run import TRAIN_ACCURACY
from plateau_jax.errors import UsageError, blaming, spell_argument
from plateau_jax.logs import columns, goals, metrics
from plateau_jax.logs.goals import HIGHEST_FRACTION
from plateau_jax.logs.reader import Branch, LogOptions, Logs, Piece
from plateau_jax.verdict.curves import (
    DOSE,
    LEARNING_RATE,
    MARKS,
    SPELLINGS,
    STOOD_STILL,
    TRAIN_EXAMPLES,
    TRAIN_TOKENS,
)
from plateau_jax.verdict.metric import LoggedMetric

Tables = Mapping[Branch, pd.DataFrame]

_OPTIONAL_METRICS = (TRAIN_TOKENS, TRAIN_EXAMPLES, "forced_lead", "preference")
_CLOSE = 0.05  # of a metric's size: two values that are this near tell the same story
_IMPROVED = 0.2  # of its size: a model that ends so much better than it began has finite weights
_TRUE = f"^({'|'.join(columns.TRUE)})$"
_FAILED = "^(fail|crash|kill|error)"


class Curves(NamedTuple):
    """The curves of all branches.

    Attributes:
        metric: What decides takeoff.
        tables: Each has the columns `step`, `value`, `in_retention`, `stood_still` and
            `diverged`, and any losses and optional metrics that were logged.
        remarks: What was inferred, in words.
    """

    metric: LoggedMetric
    tables: Tables
    remarks: list[str]


def read_curves(logs: Logs, options: LogOptions, *, are_one_test: bool = True) -> Curves:
    """Parses every branch's curve. In one test, the other branches help to read a gap in a log."""
    lengths = count_values(logs)
    name = metrics.choose_metric(lengths, options.metric)
    others = metrics.choose_losses(metrics.curves_among(lengths))
    others |= {each: each for each in _OPTIONAL_METRICS if columns.find(lengths, [each])}
    if logs.own_run is None:
        goals.require_aim_for(name, others.get("loss"), options)
    training = metrics.choose_training_accuracy(metrics.curves_among(lengths), name)
    if training and not are_one_test:
        others[TRAIN_ACCURACY] = training
    metric, is_percent, rows = _read_values(logs, name, options)

    tables = {}
    dropped = 0
    for branch, pieces in logs.branches.items():
        dropped += len(rows[branch])
        with blaming(_locate(pieces, branch)):
            tables[branch] = _drop_repeated_steps(rows.pop(branch), metric)
        dropped -= len(tables[branch])
    curves: dict[Branch, pd.DataFrame] = {}
    for group in [tables] if are_one_test else [{b: table} for b, table in tables.items()]:
        curves |= _complete(group, logs, metric, others, list(lengths))
    for curve in curves.values():
        if TRAIN_ACCURACY in curve and curve[TRAIN_ACCURACY].max() > HIGHEST_FRACTION:
            curve[TRAIN_ACCURACY] /= 100
    if all(len(curve) == 1 for curve in curves.values()):
        raise UsageError(
            "Each run has one row, so these are no curves. Export a chart, not the table of runs."
        )

    remarks = [_describe(metric, is_percent, others)]
    if metrics.is_training(name):
        remarks.append("It is training's figure, which also improves if the model just memorises.")
    if dropped:
        remarks.append(f"{dropped:,} rows were dropped, since a restart logged their steps again.")
    return Curves(metric, curves, remarks)


def count_values(logs: Logs) -> dict[str, int]:
    """Returns each metric's name, and at how many steps some branch logged it, at least."""
    spellings: dict[str, str] = {}
    lengths: dict[str, int] = {}
    for pieces in logs.branches.values():
        steps: dict[str, set[int]] = {}
        for _, run in pieces:
            for name, cells in run.metrics.items():
                key = columns.normalise(name)
                spellings[key] = name
                if run.steps is not None:
                    logged_at = run.steps.reindex(columns.first_filled(cells)).dropna()
                    steps.setdefault(key, set()).update(logged_at)
        for key, own in steps.items():
            lengths[key] = max(lengths.get(key, 0), len(own))
    named = {spellings[key]: length for key, length in lengths.items()}
    return {name: length for name, length in named.items() if not columns.find_all([name], MARKS)}


def _read_values(
    logs: Logs, name: str, options: LogOptions
) -> tuple[LoggedMetric, bool, dict[Branch, pd.DataFrame]]:
    """Returns what the metric is, whether it is in percent, and each branch's finite rows."""
    rows = {}
    for branch, pieces in logs.branches.items():
        with blaming(_locate(pieces, branch)):
            rows[branch] = _finite(_gather(pieces, name))
            if rows[branch].empty:
                other = spell_argument("metric")
                raise UsageError(f"it has no {name}. Leave that run out, or pass another {other}.")
    in_order = [own.value.to_numpy()[own.step.argsort(kind="stable")] for own in rows.values()]
    metric = goals.describe_metric(name, in_order, options)
    if not metric.is_accuracy:
        return metric, False, rows

    is_percent = _infer_percent(logs.pieces, name) if options.percent is None else options.percent
    for branch, pieces in logs.branches.items():
        with blaming(_locate(pieces, branch)):
            if is_percent:
                rows[branch] = _finite(_gather(pieces, name, scale=100))
            _require_accuracies(rows[branch], name)
    return metric, is_percent, rows


def _describe(metric: LoggedMetric, is_percent: bool, others: Mapping[str, str]) -> str:
    kind = f"better when {'higher' if metric.sign > 0 else 'lower'}"
    if metric.is_accuracy:
        kind = "an accuracy in percent" if is_percent else "an accuracy"
    losses = [repr(name) for role, name in others.items() if "loss" in role and name != metric.name]
    beside = f", beside {' and '.join(losses)}" if losses else ""
    return f"The metric is {metric.name!r}, {kind}{beside}."


def _infer_percent(pieces: Sequence[Piece], metric: str) -> bool:
    """Decides the unit for whole files, since a stuck run in percent may never pass 1."""
    rows_in_percent: dict[str, set[int]] = {}  # a few for each file
    has_bare_values = set()  # the files in which the unit matters
    for file, run in pieces:
        chosen = columns.find(run.metrics, [metric])
        for name, cells in run.metrics.items():
            if chosen and (name == chosen or metrics.is_accuracy(name)):
                with blaming(file):
                    values, has_sign = columns.measures(cells)
                bare = values[np.isfinite(values) & ~has_sign]
                rows = values.index if "%" in name else bare.index[bare > HIGHEST_FRACTION]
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
    if _is_in_logged_order(rows) and len(rows.drop_duplicates()) > rows.step.nunique():
        rows = _without_rolled_back(rows)  # such as the NaN that made the restart needed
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
    wrong = rows[~rows.value.between(0, HIGHEST_FRACTION)]
    if len(wrong):
        raise UsageError(
            f"at step {wrong.step.iloc[0]}, {metric} comes to {wrong.value.iloc[0]:g}, and an "
            f"accuracy is from 0 to 1, or 0 to 100%. Check {spell_argument('metric')} and "
            f"{spell_argument('percent')}."
        )


def _drop_repeated_steps(rows: pd.DataFrame, metric: LoggedMetric) -> pd.DataFrame:
    """Sorts rows by step. Where a restart logged a step again, the later row holds."""
    if _is_rising(rows.step):
        return rows.reset_index(drop=True)
    if rows.step.duplicated().any():
        rows = _drop_abandoned_rows(rows, _CLOSE * _size(rows, metric))
        # An evaluation that is only logged again had no training with the fix off.
        rows = rows.assign(in_retention=rows.groupby("step").in_retention.transform("all"))
    return rows.drop_duplicates("step", keep="last").sort_values("step", ignore_index=True)


def _size(table: pd.DataFrame, metric: LoggedMetric) -> float:
    """Returns the scale on which a metric's changes are large or small."""
    return 1.0 if metric.is_accuracy else abs(float(table.value.median()))


def _drop_abandoned_rows(rows: pd.DataFrame, close: float) -> pd.DataFrame:
    """Drops the rows that a restart rolled back. Refuses repeats that no restart explains."""
    by_step = rows.groupby("step").value
    spread = by_step.max() - by_step.min()
    has_conflict = spread.max() > close
    is_mostly_twice = has_conflict and 2 * (by_step.size() > 1).sum() > len(spread)
    if is_mostly_twice or spread.iloc[0] > 0:
        which = "most steps are" if is_mostly_twice else f"its first step, {spread.index[0]}, is"
        raise UsageError(
            f"{which} logged twice with different values. Several runs, doses or splits may "
            "share a name, or the count began again when the file was appended to. Give each "
            "run its own arm and order, and one rising count."
        )
    is_in_logged_order = _is_in_logged_order(rows)
    if has_conflict and not is_in_logged_order:
        raise UsageError(
            f"step {spread.idxmax()} has two different values, and the rows are not in the "
            "order that they were logged in, so the later is unknown. Delete the stale row."
        )
    return _without_rolled_back(rows) if spread.max() > 0 and is_in_logged_order else rows


def _is_in_logged_order(rows: pd.DataFrame) -> bool:
    """Says whether the steps only ever go back to one that was logged before."""
    return bool((rows.step.duplicated() | (rows.step.diff().fillna(1) > 0)).all())


def _without_rolled_back(rows: pd.DataFrame) -> pd.DataFrame:
    lowest_later_step = rows.step[::-1].cummin()[::-1]
    return rows[rows.step <= lowest_later_step]


def _complete(
    tables: Tables,
    logs: Logs,
    metric: LoggedMetric,
    others: Mapping[str, str],
    names: Sequence[str],
) -> Tables:
    """Adds the `others` and `stood_still` to each table, and ends it where its run diverged."""
    # For each branch, the steps at which some sign says that it diverged. Infinity is never.
    signs = {b: [_flagged_divergence(logs.branches[b], table)] for b, table in tables.items()}
    for name in names:
        if metrics.is_loss(name) and name not in (metric.name, *others.values()):
            for branch in tables:
                signs[branch].append(_turns_nan(_read_metric(logs, branch, name)))

    for role, name in others.items():
        logged = {branch: _read_metric(logs, branch, name) for branch in tables}
        if role.endswith("loss"):
            for branch, step in _loss_divergences(logged, tables, metric).items():
                signs[branch].append(step)
        for branch, table in tables.items():
            values = _finite(logged.pop(branch)).set_index("step").value.astype(float)
            steps = table.step.to_numpy()
            table[role] = values.reindex(steps, method="ffill").to_numpy()

    by_value = _value_divergences(logs, metric, tables)
    curves = {}
    for branch, table in tables.items():
        end = min(*signs[branch], by_value[branch])
        curves[branch] = _end_at(table.assign(**_effort(logs, branch, table.step, names)), end)
    return curves


def _effort(
    logs: Logs, branch: Branch, steps: pd.Series, names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Returns the rate, doses and data that the log shows since each previous evaluation."""
    sources = {name: [name] for name in names if name.startswith(DOSE)}
    sources[LEARNING_RATE] = [n for n in names if metrics.is_learning_rate(n) and n not in sources]
    for unit, spellings in SPELLINGS.items():
        sources[unit] = columns.find_all(names, spellings)[:1]
    found = {
        STOOD_STILL: np.isin(steps, _steps_matching(logs.branches[branch], [STOOD_STILL], _TRUE))
    }
    for role, logged in sources.items():
        values = []
        for name in logged:
            try:
                rows = _finite(_read_metric(logs, branch, name))
            except UsageError:  # a dose in words
                continue
            evaluation = np.searchsorted(steps, rows.step)
            values.append(rows.value.groupby(evaluation).last().reindex(range(len(steps))))
        if values:
            found[role] = pd.concat(values, axis=1).max(axis=1).to_numpy(float)
    return found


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


def _value_divergences(logs: Logs, metric: LoggedMetric, tables: Tables) -> dict[Branch, float]:
    """Finds where each branch's metric turns NaN, or its rows go on with no metric or loss."""
    ends = _nan_divergences({branch: _read_metric(logs, branch, metric.name) for branch in tables})
    for branch, table in tables.items():
        # A loss may turn NaN at any time. A solved accuracy that ends was only stopped.
        if metric.sign < 0 or not _has_improved(table, metric):
            steps = table.step.to_numpy()
            empty = _empty_steps(logs.branches[branch], after=steps[-1])
            ends[branch] = min(ends[branch], _goes_missing(steps, empty))
    return ends


def _loss_divergences(losses: Tables, tables: Tables, metric: LoggedMetric) -> dict[Branch, float]:
    """Finds where each branch's loss turns NaN, or stops while its metric goes on."""
    ends = _nan_divergences(losses)
    gaps = {}
    for branch, rows in losses.items():
        logged_at = rows.step.to_numpy()[_is_finite(rows)]
        if len(logged_at):
            gaps[branch] = _goes_missing(logged_at, tables[branch].step.to_numpy())
    if not _logging_merely_ended(gaps, tables, metric):
        for branch, gap in gaps.items():
            ends[branch] = min(ends[branch], gap)
    return ends


def _logging_merely_ended(
    gaps: Mapping[Branch, float], tables: Tables, metric: LoggedMetric
) -> bool:
    """Returns whether every run's loss stops, in a way that divergence does not explain."""
    if math.inf in gaps.values():
        return False
    is_last_row_only = all(gap >= tables[branch].step.iloc[-1] for branch, gap in gaps.items())
    return is_last_row_only or any(_has_improved(tables[branch], metric) for branch in gaps)


def _has_improved(table: pd.DataFrame, metric: LoggedMetric) -> bool:
    gain = metric.sign * (table.value.iloc[-1] - table.value.iloc[0])
    return bool(gain > _IMPROVED * _size(table, metric))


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
            if len(later) and (metrics.is_accuracy(name) or metrics.is_loss(name)):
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
