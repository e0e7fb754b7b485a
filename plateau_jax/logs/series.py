"""From a branch's raw cells to its curve: one metric, in fractions, with each step once."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from plateau_jax.analysis.curves import MARKS, STOOD_STILL, TRAIN_TOKENS, find_logged_standstill
from plateau_jax.errors import UsageError, blaming
from plateau_jax.logs import columns
from plateau_jax.logs.histories import Branch
from plateau_jax.logs.reader import Logs, Piece

_ALSO_READ = (TRAIN_TOKENS, "forced_lead", "preference")
Tables = dict[tuple[str, int], pd.DataFrame]
_CLOSE = 0.05  # two values of one step that are this near tell the same story


class Curves(NamedTuple):
    """Each table has `step`, `accuracy`, `in_retention`, `stood_still`, `diverged` and more."""

    metric: str
    tables: Tables
    remarks: list[str]


def read_curves(logs: Logs, metric: str | None, percent: bool | None) -> Curves:
    pieces = [piece for each in logs.branches.values() for piece in each]
    spelled = {columns.plain(name): name for piece in pieces for name in piece.run.metrics}
    known = [name for name in spelled.values() if not columns.find_all([name], MARKS)]
    metric = columns.choose_metric(known, metric)
    others = columns.choose_losses(known) | {n: n for n in _ALSO_READ if columns.find(known, [n])}
    is_percent = _is_percent(pieces, metric) if percent is None else percent
    tables, repeats = {}, 0
    for (arm, order), own in logs.branches.items():
        with blaming(f"{own[0].file}, {arm}, order {order}"):
            accuracy = _gather(own, metric, 100 if is_percent else 1)
            accuracy = accuracy[np.isfinite(accuracy.value.to_numpy(float))]
            tables[arm, order] = _each_step_once(_in_range(accuracy, metric))
            repeats += len(accuracy) - len(tables[arm, order])
    _require_no_fall(tables, metric)
    tables = _with_others(tables, logs, others | {"accuracy": metric}, known)
    if all(len(table) == 1 for table in tables.values()):
        raise UsageError(
            "Each run has one row, so these are no curves. Export a chart, not the table of runs."
        )
    unit = "in percent" if is_percent else "as a fraction or with a percent sign"
    remarks = [f"Accuracy is {metric!r}, {unit}."]
    remarks += [f"{role} is {name!r}." for role, name in others.items() if role != name]
    if repeats:
        remarks.append(f"{repeats:,} rows were dropped, since a restart logged their steps again.")
    return Curves(metric, tables, remarks)


def _is_percent(pieces: Sequence[Piece], metric: str) -> bool:
    """A file is in percent as a whole, since a stuck run in percent may never pass 1."""
    above_one, is_open = dict[str, set[int]](), dict[str, bool]()
    for file, run in pieces:
        chosen = columns.find(run.metrics, [metric])
        for name, raw in run.metrics.items():
            if chosen and (name == chosen or columns.is_accuracy(name)):
                with blaming(file):
                    values, has_sign = columns.measures(raw)
                bare = values[np.isfinite(values) & ~has_sign]
                rows = values.index if "%" in name else bare.index[bare > 1.001]
                above_one.setdefault(file, set()).update(rows[:2])
                is_open[file] = is_open.get(file) or (name == chosen and bare.any())
    high = [file for file, rows in above_one.items() if rows]
    low = [file for file in is_open if is_open[file] and file not in high]
    if sum(map(len, above_one.values())) == 1:
        raise UsageError(
            f"{high[0]}: row {min(above_one[high[0]])} alone has an accuracy above 1. If it is a "
            "total or a slip, delete it. If the file is in percent, pass --percent."
        )
    if high and low:
        raise UsageError(
            f"{high[0]} is in percent, but {low[0]} never passes 1, so it may be in either unit. "
            "If every file is in percent, pass --percent. If not, convert them to one unit."
        )
    return bool(high)


def _gather(pieces: Sequence[Piece], metric: str, scale: int = 1) -> pd.DataFrame:
    """The logged values of one metric, in the order of the files."""
    parts = []
    for _, run in pieces:
        if run.steps is not None and (name := columns.find(run.metrics, [metric])):
            values, has_sign = columns.measures(run.metrics[name].rename(name))
            values = (values / np.where(has_sign, 100, scale)).round(12)
            steps = run.steps
            if not values.index.equals(steps.index):
                rows = values.index.intersection(steps.index)
                steps, values = steps[rows], values[rows]
            is_late = False if run.in_retention is None else run.in_retention[steps.index]
            part = {"step": steps, "value": values, "in_retention": is_late}
            parts.append(pd.DataFrame(part, copy=False))
    empty = pd.DataFrame({"step": [], "value": [], "in_retention": []})
    return pd.concat(parts, ignore_index=True) if parts else empty


def _in_range(accuracy: pd.DataFrame, metric: str) -> pd.DataFrame:
    if accuracy.empty:
        raise UsageError(f"it has no {metric}. Leave that run out, or pass another --metric.")
    if len(wrong := accuracy[~accuracy.value.between(0, 1.001)]):
        raise UsageError(
            f"at step {wrong.step.iloc[0]}, {metric} comes to {wrong.value.iloc[0]:g}, and an "
            "accuracy is from 0 to 1, or 0 to 100%. Check --metric and --percent."
        )
    return accuracy


def _each_step_once(rows: pd.DataFrame) -> pd.DataFrame:
    """After a restart the later row holds. Any other reason for two values is refused."""
    if _is_rising(rows.step):
        return rows.reset_index(drop=True).rename(columns={"value": "accuracy"})
    is_repeat = rows.step.duplicated()
    if is_repeat.any():
        by_step = rows.groupby("step").value
        spread = by_step.max() - by_step.min()
        is_mostly_twice = spread.max() > _CLOSE and 2 * (by_step.size() > 1).sum() > len(spread)
        if spread.iloc[0] > 0 or is_mostly_twice:
            which = (
                "most steps are" if is_mostly_twice else f"its first step, {spread.index[0]}, is"
            )
            raise UsageError(
                f"{which} logged twice with different values. Several runs, doses or splits may "
                "share a name, or the count began again when the file was appended to. Give each "
                "run its own arm and order, and one rising count."
            )
        is_in_logged_order = (is_repeat | (rows.step.diff().fillna(1) > 0)).all()
        if spread.max() > _CLOSE and not is_in_logged_order:
            raise UsageError(
                f"step {spread.idxmax()} has two different values, and the rows are not in the "
                "order that they were logged in, so the later is unknown. Delete the stale row."
            )
        if spread.max() > 0 and is_in_logged_order:  # what lay beyond a restart was abandoned
            rows = rows[rows.step <= rows.step[::-1].cummin()[::-1]]
    if is_repeat.any():  # an evaluation that is logged again had no training with the fix off
        rows = rows.assign(in_retention=rows.groupby("step").in_retention.transform("all"))
    latest = rows.drop_duplicates("step", keep="last").sort_values("step", ignore_index=True)
    return latest.rename(columns={"value": "accuracy"})


def _require_no_fall(tables: Tables, metric: str) -> None:
    """A metric whose name does not say that it is an accuracy must not move like an error."""
    ends = [(table.accuracy.iloc[0], table.accuracy.iloc[-1]) for table in tables.values()]
    fall, rise = (max(sign * (first - last) for first, last in ends) for sign in (1, -1))
    if not columns.is_accuracy(metric) and fall > max(_CLOSE, 2 * rise):
        raise UsageError(
            f"Takeoff is read from an accuracy, and {metric} falls, as an error does. Log an "
            "accuracy and pass it as --metric, or write a table of takeoff times, with the "
            "columns arm and takeoff."
        )


def _with_others(
    tables: Tables, logs: Logs, others: Mapping[str, str], known: Sequence[str]
) -> Tables:
    """Adds each other metric as it last stood, and ends each curve where it diverged."""
    ends = {branch: flagged(pieces) for branch, pieces in logs.branches.items()}
    for branch, table in tables.items():
        if ends[branch] <= table.step.iloc[0]:  # a flag on every row is the whole run's
            ends[branch] = table.step.iloc[-1]
    is_still = {b: _logged_still(logs.branches[b], tables[b], known, b) for b in tables}
    for name in filter(columns.is_loss, {*known} - {*others.values()}):
        for branch, pieces in logs.branches.items():
            blown = blown_up(_by_step(pieces, name, branch), from_the_start=False)
            ends[branch] = min(ends[branch], blown)
    for role, name in others.items():
        logged = {
            branch: _by_step(pieces, name, branch) for branch, pieces in logs.branches.items()
        }
        is_anywhere = any(np.isfinite(rows.value.to_numpy(float)).any() for rows in logged.values())
        gaps = {}
        for branch, table in tables.items():
            rows, steps = logged.pop(branch), table.step.to_numpy()
            finite = rows[np.isfinite(rows.value.to_numpy(float))].set_index("step").value
            if role.endswith(("loss", "accuracy")):
                blown = blown_up(rows, from_the_start=is_anywhere)
                ends[branch] = min(ends[branch], blown)
            if role == "accuracy":
                if not has_risen(table):
                    empty = _empty_rows(logs.branches[branch], steps[-1])
                    ends[branch] = min(ends[branch], gone_missing(steps, empty))
                continue
            table[role] = finite.astype(float).reindex(steps, method="ffill").to_numpy()
            if role.endswith("loss") and len(finite):
                gaps[branch] = gone_missing(finite.index.to_numpy(), steps)
            if role == "loss":
                own = finite.astype(float).reindex(steps).to_numpy()
                is_still[branch] |= find_logged_standstill(table.accuracy.to_numpy(), own)
        for branch, gap in believed_gaps(gaps, tables).items():
            ends[branch] = min(ends[branch], gap)
    return {
        branch: end_at(table.assign(**{STOOD_STILL: is_still[branch]}), ends[branch])
        for branch, table in tables.items()
    }


def _logged_still(
    pieces: Sequence[Piece], table: pd.DataFrame, known: Sequence[str], branch: tuple[str, int]
) -> np.ndarray:
    """Marks each evaluation since whose last every logged rate was 0, or that is so marked."""
    rates = [_by_step(pieces, name, branch) for name in filter(columns.is_rate, known)]
    rates = [
        rows.set_index("step").value.reindex(table.step, method="ffill")
        for rows in rates
        if len(rows)
    ]
    is_zero = np.all([rate == 0 for rate in rates], axis=0) if rates else np.zeros(len(table), bool)
    is_marked = np.isin(table.step, steps_where(pieces, [STOOD_STILL]))
    return np.asarray(is_marked | np.append(False, is_zero[1:] & is_zero[:-1]))


def _by_step(pieces: Sequence[Piece], metric: str, branch: tuple[str, int]) -> pd.DataFrame:
    with blaming("{}, {}, order {}".format(pieces[0].file, *branch)):
        rows = _gather(pieces, metric)[["step", "value"]]
    if _is_rising(rows.step):
        return rows
    return rows.drop_duplicates("step", keep="last").sort_values("step")


def _is_rising(steps: pd.Series) -> bool:
    """Most logs are, which spares them the memory that sorting takes."""
    return bool((steps.to_numpy()[1:] > steps.to_numpy()[:-1]).all())


def _empty_rows(pieces: Sequence[Piece], after: int) -> np.ndarray:
    """The step `after`, and those of the run's later rows in which no accuracy or loss stands."""
    empty = [np.array([after])]
    for _, run in pieces:
        if run.steps is not None:
            later = run.steps[run.steps > after]
            for name, raw in run.metrics.items():
                if len(later) and (columns.is_accuracy(name) or columns.choose_losses([name])):
                    later = later.drop(columns.measures(raw)[0].index, errors="ignore")
            empty.append(later.to_numpy())
    return np.unique(np.concatenate(empty))


_TRUE, _FAILED = f"^({'|'.join(columns.TRUE)})$", "^(fail|crash|kill|error)"
_RISEN = 0.2  # a model whose accuracy ends so far above its first has finite weights


def flagged(pieces: Sequence[Piece]) -> float:
    """The first step at which a column `diverged` is true, or `status` says so."""
    if len(failed := steps_where(pieces, columns.STATUS, _FAILED)):
        raise UsageError(
            f"{pieces[0].file}: at step {failed[0]:.0f}, its status says that it failed. If its "
            "loss blew up, write diverged there. If it was only cut short, write censored."
        )
    steps = [
        steps_where(pieces, ["diverged"]),
        steps_where(pieces, columns.STATUS, columns.DIVERGED),
    ]
    return float(np.concatenate(steps).min(initial=math.inf))


def steps_where(pieces: Sequence[Piece], names: Sequence[str], words: str = _TRUE) -> np.ndarray:
    """The steps at which any of these columns matches a regular expression."""
    found = [np.empty(0)]
    for _, run in pieces:
        for name in columns.find_all(run.metrics, names):
            flags = columns.labels(run.metrics[name])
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
