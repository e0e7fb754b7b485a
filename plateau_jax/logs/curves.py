"""Makes each run's curve: one metric with each step once, other metrics beside it, and its end."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError, blaming, spell_argument, unknown
from plateau_jax.logs import goals, names
from plateau_jax.logs.options import LogOptions
from plateau_jax.logs.runs import HIGHEST_FRACTION, Logs, RunKey
from plateau_jax.logs.tidy import DIVERGED, EMPTY, FLAGS, IN_RETENTION
from plateau_jax.verdict import curves as columns
from plateau_jax.verdict.metric import LoggedMetric, words_in

Tables = Mapping[RunKey, pd.DataFrame]
_Series = dict[str, pd.DataFrame]  # one run's `step` and `value`, by the normalised name

_READS = ("forced_lead", "preference", "previous_token")
_CARRIED = (columns.TRAIN_TOKENS, columns.TRAIN_EXAMPLES, *_READS)
_CLOSE = 0.05  # of a metric's size: two values that are this near tell the same story
_IMPROVED = 0.2  # of its size: a model that ends so much better than it began has finite weights


class Curves(NamedTuple):
    """The curves of all runs."""

    logs: Logs  # with the runs that have a curve
    metric: LoggedMetric
    tables: Tables  # `step`, `value`, `diverged`, and what else was logged, such as `loss`
    remarks: list[str]  # what was inferred, in words


def read_curves(logs: Logs, options: LogOptions, *, is_test: bool) -> Curves:
    """Returns each run's curve. Outside a test, a run may lack the metric, or begin again."""
    spellings: dict[str, str] = {}
    series = {branch: _by_name(run.rows, spellings) for branch, run in logs.runs.items()}
    logged = [name for name in spellings.values() if not name.startswith(FLAGS)]
    curves = _curves_among(logged, series)
    never_finite = [name for name in logged if names.is_loss(name) and not _longest(name, series)]
    if never_finite and not any(map(names.is_known, curves)):
        raise UsageError(
            f"{never_finite[0]} is NaN from the first row, so the run diverged at once. It has no "
            "curve."
        )
    name = names.find(logged, [options.metric]) if options.metric else names.choose_metric(curves)
    if name is None:
        raise unknown("metric", options.metric or "", logged)
    key = names.normalise(name)
    companions = names.choose_companions(
        [
            n
            for n in logged
            if n in curves or (names.is_loss(n) and names.is_plain(n) and _longest(n, series) > 2)
        ],
        name,
    )
    if options.stuck is None:
        goals.require_aim_for(name, companions.get("loss"), options)

    remarks = []
    runs = {}
    for (arm, order), run in logs.runs.items():
        own = series.pop((arm, order))
        if key not in own or not np.isfinite(own[key].value).any():
            if is_test:
                other = spell_argument("metric")
                raise UsageError(
                    f"{run.files[0]}: {arm}, order {order}, has no {name}. Leave that run out, or "
                    f"pass another {other}."
                )
            remarks.append(f"Left out, with no {name}: a run in {run.files[0]}.")
            continue
        attempts = [run.rows] if is_test else _attempts(run.rows, own[key])
        remarks += [f"The steps of {arm} begin again, so each attempt is judged alone."] * bool(
            attempts[1:]
        )
        for number, rows in enumerate(attempts, 1):
            branch = (arm if number == 1 else f"{arm}, attempt {number}", order)
            runs[branch], series[branch] = run, _by_name(rows, spellings) if attempts[1:] else own
    if not runs:
        raise UsageError(f"No run has a finite {name}. Pass another {spell_argument('metric')}.")

    for own in series.values():
        _mark_false_zeros(
            own, [n for n in logged if names.is_loss(n) and not names.is_held_out(n)], name
        )
    finite = {branch: own[key][np.isfinite(own[key].value)] for branch, own in series.items()}
    metric = goals.describe_metric(
        name,
        [rows.value.to_numpy()[rows.step.argsort(kind="stable")] for rows in finite.values()],
        options,
    )
    tables = {}
    dropped = 0
    for branch, own in series.items():
        with blaming("{}, {}, order {}".format(runs[branch].files[0], *branch)):
            table = _one_row_a_step(finite[branch], metric)
        dropped += len(finite[branch]) - len(table)
        series[branch] = own = {each: _latest(rows, each) for each, rows in own.items()}
        tables[branch] = table.assign(**_beside(table.step.to_numpy(), own, companions, logged))
    if all(len(table) == 1 for table in tables.values()):
        raise UsageError(
            "Each run has one row, so these are no curves. Export a chart, not the table of runs."
        )
    for group in [tables] if is_test else [{branch: table} for branch, table in tables.items()]:
        for branch, step in _divergences(group, series, metric, logged).items():
            tables[branch] = _end_at(tables[branch], step)

    kind = (
        "read as an accuracy"
        if metric.is_accuracy
        else f"better when {'higher' if metric.sign > 0 else 'lower'}"
    )
    losses = [repr(each) for role, each in companions.items() if "loss" in role and each != name]
    remarks = [
        f"The metric is {name!r}, {kind}{', beside ' * bool(losses)}{' and '.join(losses)}.",
        *list(dict.fromkeys(remarks))[:3],
    ]
    if names.is_training(name):
        remarks.append("It is training's figure, which also improves if the model just memorises.")
    if dropped:
        remarks.append(f"{dropped:,} rows were dropped, since their steps were logged again.")
    return Curves(dataclasses.replace(logs, runs=runs), metric, tables, remarks)


def as_curve(table: pd.DataFrame, metric: LoggedMetric, **labels: Any) -> columns.Curve:
    """Returns a run's table as a curve. `labels` are its first columns, such as `arm`."""
    arrays = {}
    for name, label in labels.items():
        is_scalar = np.isscalar(label)  # which then takes one byte a row
        arrays[name] = (
            pd.Categorical.from_codes(np.zeros(len(table), np.int8), [label])
            if is_scalar
            else label
        )
    arrays |= {"update": table["update"].values, metric.column: table.value.values}
    for name in table.columns.drop(["step", IN_RETENTION, "value"], errors="ignore"):
        arrays.setdefault(name, table[name].values)
    return columns.Curve(columns.Columns(arrays))


def _by_name(rows: pd.DataFrame, spellings: dict[str, str]) -> _Series:
    """Splits a run's rows. The index keeps each one's place in the run."""
    found: dict[str, list[pd.DataFrame]] = {}
    for name, own in rows.reset_index(drop=True).groupby("name", observed=True)[["step", "value"]]:
        spellings.setdefault(names.normalise(name), name)
        found.setdefault(names.normalise(name), []).append(own)
    return {
        key: pd.concat(parts).sort_index() if parts[1:] else parts[0]
        for key, parts in found.items()
    }


def _longest(name: str, series: Mapping[RunKey, _Series]) -> int:
    """Returns at how many steps some run has a finite value of a metric, up to 100."""
    logged = (own[names.normalise(name)] for own in series.values() if names.normalise(name) in own)
    return max(rows.step[np.isfinite(rows.value)][:100].nunique() for rows in logged)


def _curves_among(logged: Sequence[str], series: Mapping[RunKey, _Series]) -> list[str]:
    """Leaves out summaries, the learning rate, and settings such as a constant `grad_acc`."""
    lengths = {name: _longest(name, series) for name in logged if not names.is_learning_rate(name)}
    fewest = max(1, min(5, max(lengths.values(), default=0)))

    def varies(name: str) -> bool:
        values = [
            own[key].value for own in series.values() if (key := names.normalise(name)) in own
        ]
        return bool(min(map(np.min, values)) < max(map(np.max, values)))

    def is_measure(name: str) -> bool:  # a plain accuracy that never moves is no setting
        return names.is_known(name) and (names.is_plain(name) or names.is_held_out(name))

    curves = [name for name, length in lengths.items() if length >= fewest]
    return [name for name in curves if is_measure(name) or varies(name)]


def _mark_false_zeros(own: _Series, losses: Sequence[str], metric: str) -> None:
    """A `Trainer` logs 0.0 in place of a NaN loss. No real loss falls to exactly 0 at one step."""
    if names.is_accuracy(metric) and own[names.normalise(metric)].value.iloc[-1] > 0.9:
        return
    for key in {*map(names.normalise, losses)} & {*own}:
        values = own[key].value.to_numpy()
        last = np.flatnonzero(values).max(initial=-1)
        if 0 <= last < len(values) - 1 and values[last] > 0.1:
            own[key] = own[key].assign(
                value=np.where(np.arange(len(values)) > last, np.inf, values)
            )


def _attempts(rows: pd.DataFrame, metric: pd.DataFrame) -> list[pd.DataFrame]:
    """Cuts a run wherever its metric goes back to its first step, and then takes other values."""
    steps = metric.step.to_numpy()
    starts = np.flatnonzero((np.diff(steps) < 0) & (steps[1:] <= steps[0])) + 1
    is_orderly = 3 * (len(starts) + 1) <= len(steps) and (np.diff(steps) > 0).mean() > 0.75
    if not (len(starts) and is_orderly and _most_steps_conflict(metric, 0)):
        return [rows]
    # Other metrics may be logged before ours, so an attempt begins where the step falls furthest.
    all_steps = rows.step.to_numpy()
    cuts = [
        first + 1 + np.diff(all_steps[first : last + 1]).argmin()
        for first, last in zip(metric.index[starts - 1], metric.index[starts], strict=True)
    ]
    return [rows.iloc[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


def _most_steps_conflict(rows: pd.DataFrame, close: float) -> bool:
    by_step = rows.groupby("step").value.agg(["min", "max", "size"])
    repeated = by_step[by_step["size"] > 1]
    return bool((repeated["max"] - repeated["min"] > close).mean() >= 0.5)


def _one_row_a_step(rows: pd.DataFrame, metric: LoggedMetric) -> pd.DataFrame:
    """Sorts the metric's rows. Refuses repeated steps that no restart explains."""
    if metric.is_accuracy and not rows.value.between(-0.05, HIGHEST_FRACTION).all():
        raise UsageError(
            f"{metric.name} runs from {rows.value.min():g} to {rows.value.max():g}, and an "
            "accuracy "
            f"is from 0 to 1, or 0 to 100%. Check {spell_argument('metric')} and "
            f"{spell_argument('percent')}."
        )
    if not _is_rising(rows) and rows.step.duplicated().any():
        by_step = rows.groupby("step").value
        spread = by_step.max() - by_step.min()
        has_conflict = spread.max() > _CLOSE * _size(rows, metric)
        is_mostly_twice = has_conflict and 2 * (by_step.size() > 1).sum() > len(spread)
        if is_mostly_twice or spread.iloc[0] > 0:
            which = (
                "most steps are" if is_mostly_twice else f"its first step, {spread.index[0]:g}, is"
            )
            raise UsageError(
                f"{which} logged twice with different values. Several runs, doses or splits may "
                "share a name, or the count began again when the file was appended to. Give each "
                f"run its own arm and order, and one rising count, which {spell_argument('step')} "
                "names."
            )
        if has_conflict and not _is_in_logged_order(rows):
            raise UsageError(
                f"step {spread.idxmax():g} has two different values, and the rows are not in the "
                "order that they were logged in, so the later is unknown. Delete the stale row."
            )
    table = _latest(rows).reset_index(drop=True).round(12)  # as `metrics.jsonl` will store it
    return table if (table.step % 1).any() else table.astype({"step": int})


def _size(rows: pd.DataFrame, metric: LoggedMetric) -> float:
    return 1.0 if metric.is_accuracy else abs(float(rows.value.median()))


def _is_rising(rows: pd.DataFrame) -> bool:
    return bool((np.diff(rows.step) > 0).all())


def _is_in_logged_order(rows: pd.DataFrame) -> bool:
    """Says whether the steps only ever go back to one that was logged before."""
    return bool((rows.step.duplicated() | (rows.step.diff().fillna(1) > 0)).all())


def _latest(rows: pd.DataFrame, name: str = "") -> pd.DataFrame:
    """Returns each step once, in order. After a restart the later rows hold, and void the rest."""
    if _is_rising(rows):
        return rows
    if (
        name == IN_RETENTION
    ):  # an evaluation that is only logged again had no training with the fix off
        return rows.groupby("step", as_index=False).min()
    if _is_in_logged_order(rows) and len(rows.drop_duplicates()) > rows.step.nunique():
        rows = rows[rows.step <= rows.step[::-1].cummin()[::-1]]
    return rows.drop_duplicates("step", keep="last").sort_values("step")


def _beside(
    steps: np.ndarray, own: _Series, companions: Mapping[str, str], logged: Sequence[str]
) -> dict[str, np.ndarray]:
    """Returns, at each evaluation, the latest value of the other metrics that we use."""
    wanted = {role: [name] for role, name in companions.items()}
    wanted |= {name: [name] for name in logged if name.startswith(columns.DOSE)}
    wanted[columns.LEARNING_RATE] = [
        n for n in logged if names.is_learning_rate(n) and n not in wanted
    ]
    for role, known in {
        **columns.SPELLINGS,
        **{name: [name] for name in (*_CARRIED, columns.STOOD_STILL)},
        **{
            name: [name, *(f"{split}_{name}" for split in sorted(names.HELD_OUT))]
            for name in _READS
        },
    }.items():
        wanted[role] = [names.find(logged, known) or ""]
    wanted[IN_RETENTION] = [IN_RETENTION]
    found: dict[str, np.ndarray] = {}
    for role, sources in wanted.items():
        for rows in [own[key] for key in map(names.normalise, sources) if key in own]:
            rows = rows[np.isfinite(rows.value)]
            at = np.searchsorted(rows.step, steps, side="right")
            values = np.append(np.nan, rows.value)[at]
            if role not in (*companions, *_CARRIED):  # what is not logged again may have changed
                values[np.diff(at, prepend=0) == 0] = np.nan
            found[role] = np.fmax(found[role], values) if role in found else values
    return found


def _divergences(
    tables: Tables, series: Mapping[RunKey, _Series], metric: LoggedMetric, logged: Sequence[str]
) -> dict[RunKey, float]:
    """Returns the step at which each run diverged, or infinity.

    It shows as a flag, or as a value that is overdue because it has turned NaN for good. pandas
    saves NaN as an empty cell, so losses that stop while the run goes on count too.
    """
    losses = [
        names.normalise(n)
        for n in logged
        if names.is_loss(n) or (n == metric.name and metric.sign < 0)
    ]
    watched = {
        *losses,
        names.normalise(metric.name),
        *(names.normalise(n) for n in logged if {"grad", "norm"} <= words_in(n)),
    }
    has_numbers = {
        key
        for own in series.values()
        for key in watched & {*own}
        if np.isfinite(own[key].value).any()
    }
    ends, stops = {}, {}
    for branch, table in tables.items():
        own, steps = series[branch], table.step.to_numpy()
        signs, due = [math.inf], []
        if DIVERGED in own:  # a flag that is there from the first row describes the whole run
            first = own[DIVERGED].step.iloc[0]
            signs.append(steps[-1] if first <= steps[0] else first)
        for key in has_numbers & {*own}:
            is_finite = np.isfinite(own[key].value.to_numpy())
            at = own[key].step.to_numpy()
            gaps = np.diff(np.flatnonzero(is_finite))
            lost = len(at) - 1 - np.flatnonzero(is_finite).max(initial=-1)
            # A gradient overflows now and then in float16, and some logs write NaN for "not
            # logged".
            if lost >= gaps.max(initial=1) + ("norm" in key) and (
                is_finite.any() or len(tables) > 1
            ):
                signs.append(at[-lost])
            if key in losses and is_finite.sum():
                at = at[is_finite]
                due.append(at[-1] + np.diff(at if len(at) > 1 else steps).max(initial=1))
        if due and EMPTY in own and own[EMPTY].step.iloc[-1] >= max(due) > steps[-1]:
            signs.append(max(due))
        ends[branch] = min(signs)
        stops[branch] = steps[steps >= max(due, default=math.inf)]
    # If the losses stop in every run, and some run goes on to learn, they were just not logged.
    gains = [
        metric.sign * (t.value.iloc[-1] - t.value.iloc[0]) / (_size(t, metric) or 1)
        for t in tables.values()
    ]
    if all(map(len, stops.values())) and max(gains) > _IMPROVED:
        return ends
    return {b: min(end, *stops[b][:1]) if len(stops[b]) > 1 else end for b, end in ends.items()}


def _end_at(table: pd.DataFrame, step: float) -> pd.DataFrame:
    """Adds the column `diverged`. If `step` is finite, the table ends there with a true row."""
    table = table.assign(diverged=False)
    if step == math.inf:
        return table
    table = table[table.step < step]
    last = {"step": [table.step.dtype.type(step)], "diverged": True}
    if IN_RETENTION in table:
        last[IN_RETENTION] = table[IN_RETENTION].max()
    return pd.concat([table, pd.DataFrame(last)], ignore_index=True)
