"""From a branch's raw cells to its curve: one metric, in fractions, with each step once."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from plateau_jax.curves.curve import TRAIN_TOKENS
from plateau_jax.errors import UsageError, blaming
from plateau_jax.logs import cells, columns
from plateau_jax.logs.reader import Logs, Piece

_ALSO_READ = (TRAIN_TOKENS, "forced_lead", "preference")
_CLOSE = 0.05  # two values of one step that are this near tell the same story


class Curves(NamedTuple):
    """Each table has `step`, `accuracy`, `in_retention` and `diverged`, and what else was found."""

    metric: str
    tables: dict[tuple[str, int], pd.DataFrame]
    remarks: list[str]


def read_curves(logs: Logs, metric: str | None, percent: bool | None) -> Curves:
    pieces = [piece for each in logs.branches.values() for piece in each]
    known = list({columns.plain(n): n for p in pieces for n in p.run.metrics}.values())
    metric = columns.choose_metric(known, metric)
    others = columns.choose_losses(known) | {n: n for n in _ALSO_READ if columns.find(known, [n])}
    is_percent = _is_percent(pieces, metric) if percent is None else percent
    tables, repeats = {}, 0
    for (arm, order), own in logs.branches.items():
        with blaming(f"{own[0].file}, {arm}, order {order}"):
            accuracy = _gather(own, metric, 100 if is_percent else 1).dropna()
            table = _each_step_once(_in_range(accuracy, metric))
            repeats += len(accuracy) - len(table)
            tables[arm, order] = _with_others(table, own, others | {"accuracy": metric})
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
                    values, has_sign = cells.measures(raw)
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
            values, has_sign = cells.measures(run.metrics[name].rename(name))
            values = (values / np.where(has_sign, 100, scale)).round(12)
            rows = values.index.intersection(run.steps.index)
            is_late = False if run.in_retention is None else run.in_retention[rows]
            part = {"step": run.steps[rows], "value": values[rows], "in_retention": is_late}
            parts.append(pd.DataFrame(part))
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
    latest = rows.drop_duplicates("step", keep="last").sort_values("step", ignore_index=True)
    return latest.rename(columns={"value": "accuracy"})


def _with_others(
    table: pd.DataFrame, pieces: Sequence[Piece], others: Mapping[str, str]
) -> pd.DataFrame:
    """Adds each other metric as it last stood, and ends the curve where it diverged."""
    diverged_at = min((_flagged(piece) for piece in pieces), default=math.inf)
    for role, name in others.items():
        rows = _gather(pieces, name).drop_duplicates("step", keep="last").sort_values("step")
        is_finite = np.isfinite(rows.value.to_numpy(float))
        # Some logs write NaN for "not logged", but then numbers follow it.
        has_blown_up = is_finite[:1].any() and not is_finite[-1] and np.diff(is_finite).sum() == 1
        if role.endswith(("loss", "accuracy")) and has_blown_up:
            diverged_at = min(diverged_at, rows.step.iloc[is_finite.argmin()])
        if role != "accuracy":
            latest = rows[is_finite].set_index("step").value.astype(float)
            table[role] = (
                latest.reindex(table.step, method="ffill").to_numpy() if len(latest) else None
            )
    table["diverged"] = False
    if diverged_at < math.inf:
        table = table[table.step < diverged_at]
        was_late = bool(table.in_retention.any())
        last = {"step": [int(diverged_at)], "in_retention": was_late, "diverged": True}
        table = pd.concat([table, pd.DataFrame(last)], ignore_index=True)
    return table


def _flagged(piece: Piece) -> float:
    """The first step at which a column `diverged` is true."""
    run = piece.run
    if run.steps is None or not (name := columns.find(run.metrics, ["diverged"])):
        return math.inf
    flags = cells.text(run.metrics[name])
    true = [flag for flag in flags.unique() if flag.casefold() in ("true", "yes", "1", "1.0")]
    return float(min(run.steps[flags.index[flags.isin(true)]], default=math.inf))
