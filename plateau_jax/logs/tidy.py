"""Turns a table of raw cells into the tidy DataFrame that everything else works on.

It has a row for each logged number, in the order of the file, and the columns `run` (a `Label`),
`step`, `name` and `value`. A logged NaN is infinity. What a table says in words becomes a number
under one of the names in `FLAGS`.
"""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError, spell_argument
from plateau_jax.logs import names, takeoffs
from plateau_jax.logs.cells import NotANumber, as_numbers, as_text
from plateau_jax.logs.options import LogOptions
from plateau_jax.verdict.curves import COPY_OF, NO_TEST, NOT_DELIVERED, RETENTION, TREATMENT

IN_RETENTION, DIVERGED = "in_retention", "diverged"
EMPTY = "empty"  # a run's last row, if it has no metric: pandas saves NaN as an empty cell
RESTART = "restart"  # voids what was logged before, from its step on
MARK = "marked "  # begins a name such as `marked no_test: the reason`
FLAGS = (IN_RETENTION, DIVERGED, EMPTY, RESTART, MARK)

_PHASES = {TREATMENT: 0, "on": 0, RETENTION: 1, "off": 1}
_TIMES = ("wall_time", "timestamp", "time", "_timestamp", "_runtime")
_FEWEST_BUCKETS = 100  # rows of a chart that was long enough to be averaged over steps


@dataclasses.dataclass(frozen=True)
class Label:
    """What a file says about the run that a row belongs to."""

    arm: str | None = None
    order: str | None = None
    name: str | None = None
    id: Any = None  # tells apart runs that have the same name


class LogFile(NamedTuple):
    """One file."""

    rows: pd.DataFrame  # tidy
    how: str  # it was read, in words
    is_takeoffs: bool = False  # whether it has a time for each run, and no curves
    may_be_cut: bool = False  # whether its last line may have been cut short


def tidy(table: pd.DataFrame, options: LogOptions, run: str | None = None) -> LogFile:
    """Parses a table with a row for each evaluation, or for each metric of one.

    Its index has the numbers of the rows, for messages. `run` names its run, if no column does.
    """
    if not len(table):
        raise UsageError("it has no rows. If its run was lost, run it again, or delete it.")
    if is_chart(table.columns):
        return _tidy_chart(table, options)
    table = table.loc[:, [bool(name) and not name.startswith("Unnamed: ") for name in table]]
    for name, count in collections.Counter(map(names.normalise, table)).items():
        if count > 1:
            raise UsageError(f"it has two columns called {name}. Rename or delete one.")
    labels = {
        role: names.find([n for n in table if "/" not in n], known)
        for role, known in names.LABELS.items()
    }
    labels = {role: name for role, name in labels.items() if name and table[name].notna().any()}
    by = "".join(f"; {role} from {name!r}" for role, name in labels.items() if role != "id")
    clock = _find_clock(table, options.step)
    has_curves = clock and any(map(names.is_known, table))
    if names.find(table, names.TAKEOFF) and not (has_curves or options.step):
        table = table[(table.astype(object).apply(as_text) != "").any(axis=1)]
        columns = takeoffs.parse(table)
        runs = _label_rows(table.assign(row=table.index), labels | {"id": "row"}, run)
        return LogFile(
            stack(runs, np.zeros(len(table)), columns), f"a table of takeoff times{by}", True
        )
    others = [name for name in table if name != clock]
    if clock and not labels and _are_run_names(others):
        chart = table.rename(columns={name: f"{name} - {names.NAMELESS}" for name in others})
        return _tidy_chart(chart, options)._replace(
            how=f"steps from {clock!r}; a run in each column"
        )

    # The cells of some columns become part of a metric's name, as in `val/accuracy`.
    value = names.find(table, [names.NAMELESS])
    metric = value and names.find(table, ["metric", "tag", "key"])
    split = names.find(table, ["split", "mode", "dataset", "subset"])
    columns, phase = _parse_words(table)
    parts = [part for part in (split or phase, metric) if part]
    skipped = (*names.CLOCKS, *_TIMES, "phase", *names.STATUS, NO_TEST, NOT_DELIVERED, COPY_OF)
    for name in others:
        if name not in (*labels.values(), *parts) and not names.find([name], skipped):
            matters = (
                name == value or names.is_known(name) or names.find([name], [options.metric or ""])
            )
            try:
                numbers, has_sign = as_numbers(table[name])
            except NotANumber as error:
                if matters and not error.is_text:
                    raise
                continue
            if names.find([name], [DIVERGED]):
                columns[DIVERGED] = np.fmax(
                    columns.get(DIVERGED, np.nan), np.where(numbers, numbers, np.nan)
                )
            else:
                columns[("" if metric and name == value else name) + " %" * has_sign] = numbers

    if clock:
        steps = _parse_steps(table, clock)
    else:
        steps = _count_rows(table, columns, options.step, bool(labels or metric))
    has_step = np.isfinite(steps)
    if DIVERGED in columns and (columns[DIVERGED][~has_step] == 1).any():
        raise UsageError("a row that reports a divergence has no step. Give it its step.")
    if not has_step.all():
        table, steps = table[has_step], steps[has_step]
        columns = {name: numbers[has_step] for name, numbers in columns.items()}
    runs = _label_rows(table, labels, run)
    measured = [v for name, v in columns.items() if names.is_known(name) or name in ("", value)]
    if measured:
        is_last = ~pd.Series(runs.codes).duplicated(keep="last").to_numpy()
        columns[EMPTY] = np.where(is_last & np.isnan(measured).all(axis=0), 1, np.nan)
    prefixes = _combine(table, parts, "/".join) if parts else None
    how = f"steps from {clock!r}" if clock else "steps by counting rows from 0"
    return LogFile(stack(runs, steps, columns, prefixes), how + by)


def stack(
    runs: pd.Categorical,
    steps: np.ndarray,
    columns: Mapping[str, np.ndarray],
    prefixes: pd.Categorical | None = None,
) -> pd.DataFrame:
    """Makes a tidy row of each cell that is not NaN. A row's prefix goes before its names."""
    matrix = np.column_stack([np.empty((len(steps), 0)), *columns.values()])
    is_logged = ~np.isnan(matrix)
    counts = is_logged.sum(axis=1)
    codes = np.broadcast_to(np.arange(len(columns), dtype=np.int32), matrix.shape)[is_logged]
    full_names = list(columns)
    if prefixes is not None:
        codes += len(columns) * np.repeat(prefixes.codes.astype(np.int32), counts)
        full_names = [
            name if name.startswith(FLAGS) else f"{prefix}/{name}".replace("/ ", " ").strip("/")
            for prefix in prefixes.categories
            for name in columns
        ]
    merged, distinct = pd.factorize(np.array(full_names, object))
    return pd.DataFrame(
        {
            "run": runs.repeat(counts),
            "step": steps.repeat(counts),
            "name": pd.Categorical.from_codes(
                merged.astype(np.int32)[codes], pd.Index(distinct, object)
            ),
            "value": matrix[is_logged],
        },
        copy=False,
    )


def concat(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Joins tidy DataFrames, and keeps their columns compact."""
    if len(frames) == 1:
        return frames[0]
    joined = {
        name: pd.api.types.union_categoricals([f[name] for f in frames]) for name in ("run", "name")
    }
    return pd.DataFrame(
        joined | {name: np.concatenate([f[name] for f in frames]) for name in ("step", "value")}
    )


def _combine(table: pd.DataFrame, columns: Sequence[str], join: Any) -> pd.Categorical:
    """Returns `join` of each row's cells in these columns, calling it once a distinct row."""
    texts = [as_text(table[name]) for name in columns]
    codes = np.zeros(len(table), np.int64)
    for text in texts:
        codes = pd.factorize(codes * len(text.categories) + text.codes)[0]
    firsts = np.flatnonzero(~pd.Series(codes).duplicated())
    merged, distinct = pd.factorize(
        pd.Index([join([text[row] for text in texts]) for row in firsts], object)
    )
    return pd.Categorical.from_codes(merged[codes], pd.Index(distinct, object))


def _label_rows(table: pd.DataFrame, labels: Mapping[str, Any], run: str | None) -> pd.Categorical:
    runs = _combine(
        table,
        list(labels.values()),
        lambda cells: Label(**{"name": run} | dict(zip(labels, cells, strict=True))),
    )
    for label in runs.categories:
        for role, name in labels.items():
            if getattr(label, role) == "":
                row = table.index[np.argmax(runs == label)]
                raise UsageError(f"row {row} has no {name}. Fill it in on every row.")
    return runs


def _find_clock(table: pd.DataFrame, asked: str | None) -> str | None:
    filled = [
        name
        for name in table
        if names.find([name], [asked] if asked else names.CLOCKS) and table[name].notna().any()
    ]
    return names.find(filled, [asked] if asked else names.CLOCKS)


def _parse_steps(table: pd.DataFrame, clock: str) -> np.ndarray:
    """Returns each row's step, counted from the start of the run."""
    steps, _ = as_numbers(table[clock], are_counts=not names.find([clock], names.EPOCHS))
    if (steps < 0).any():
        raise UsageError(f"in row {table.index[np.argmax(steps < 0)]}, {clock} is below 0.")
    if names.CALLS in table and np.isnan(steps).any():
        # Only some calls to Weights & Biases log the update. The others come at the same one.
        calls = pd.Series(as_numbers(table[names.CALLS], are_counts=True)[0])
        if calls.is_unique:
            steps = pd.Series(steps)[calls.sort_values().index].ffill().sort_index().to_numpy()
    epoch = names.find(table, ["epoch"])
    if epoch and epoch != clock and (np.diff(steps) < 0).any():
        epochs = pd.to_numeric(table[epoch].astype(object), errors="coerce").to_numpy(float)
        goes_back = (np.diff(steps) < 0)[np.diff(epochs) > 0]
        if len(goes_back) and goes_back.mean() > 0.9 and not np.nanmax(epochs % 1):
            # The count begins anew in each epoch, whose length the highest step gives.
            length = np.nanmax(steps) + (steps[steps > 0].min() if np.nanmin(steps) == 0 else 0)
            steps = steps + length * (epochs - np.nanmin(epochs))
    return steps


def _count_rows(
    table: pd.DataFrame, columns: Mapping[str, np.ndarray], asked: str | None, has_labels: bool
) -> np.ndarray:
    """Numbers the rows of one run's history, unless some column may count its steps."""
    unknown = [v[np.isfinite(v)] for name, v in columns.items() if not names.is_known(name)]
    may_count = any(
        len(v) > 2 and not (v % 1).any() and (np.diff(v) > 0).mean() > 0.8 for v in unknown
    )
    if asked or has_labels or may_count or not columns:
        raise UsageError(
            f"it has no column {asked or 'of steps'}. Name one with {spell_argument('step')}. Its "
            f"columns: {', '.join(list(table)[:20]) or 'none'}. If it is no log, name only the "
            "files that are."
        )
    has_value = ~np.isnan(list(columns.values())).all(axis=0)
    return np.where(has_value, has_value.cumsum() - 1.0, np.nan)


def _parse_words(table: pd.DataFrame) -> tuple[dict[str, np.ndarray], str | None]:
    """Returns the flags that are given in words, and the column `phase` if that names splits."""
    flags = {}

    def words_under(name: str) -> tuple[list[str], np.ndarray]:
        text = as_text(table[name])
        return [word.casefold() for word in text.categories], text.codes

    if phase := names.find(table, ["phase"]):
        words, codes = words_under(phase)
        if {TREATMENT, RETENTION} & {*words} and {*words} - {*_PHASES, "training", ""}:
            raise UsageError(
                f"{phase} must be treatment or retention, not {', '.join(filter(None, words))}."
            )
        if {*words} & {*_PHASES}:
            flags[IN_RETENTION] = np.array([_PHASES.get(word, 0.0) for word in words], float)[codes]
        phase = phase if {*words} & names.HELD_OUT else None
    if status := names.find(table, names.STATUS):
        words, codes = words_under(status)
        if failed := [word for word in words if re.match("fail|crash|kill|error", word)]:
            raise UsageError(
                f"its status says that it failed ({failed[0]}). If its loss blew up, write "
                "diverged there. If it was only cut short, write censored."
            )
        flags[DIVERGED] = np.array(
            [1 if takeoffs.says_diverged(word) else np.nan for word in words]
        )[codes]
    for mark in (NO_TEST, NOT_DELIVERED):
        if column := names.find(table, [mark]):
            text = as_text(table[column])
            for reason in text.categories:
                if reason.casefold() not in ("", "false", "no"):
                    flags[f"{MARK}{mark}: {reason}"] = np.where(text == reason, 1, np.nan)
    return flags, phase


# A chart of Weights & Biases has a column for each run and metric.


def is_chart(columns: Sequence[str]) -> bool:
    """Says whether most columns are called `RUN - METRIC`."""
    return 0 < sum(map(bool, columns)) <= 2 * sum(" - " in name for name in columns)


def _are_run_names(columns: Sequence[str]) -> bool:
    """Says whether these name runs, as `control_1` and `muon_1` do, and not metrics."""
    has_control = any(re.match("(?i)control|baseline|ctrl", name) for name in columns)
    return has_control and all(name[-1].isdigit() for name in columns)


def _tidy_chart(table: pd.DataFrame, options: LogOptions) -> LogFile:
    by_run: dict[tuple[str, int], dict[str, pd.Series]] = {}
    seen = collections.Counter[str]()  # runs may share a name
    axes: dict[str, pd.Series] = {}
    for position, column in enumerate(table):
        run, _, metric = column.rpartition(" - ")
        seen[column] += 1
        (by_run.setdefault((run, seen[column]), {}) if run else axes)[metric] = table.iloc[
            :, position
        ]
    if not options.step and len(axes) == 1 and not names.find(axes, names.CLOCKS):
        options = dataclasses.replace(options, step=next(iter(axes)))

    logs = []
    for (run, number), logged in by_run.items():
        for name in [name for name in logged if name.endswith("__MAX")]:
            high, low = logged.pop(name), logged.pop(name[:-3] + "MIN", None)
            # A long chart may average over steps, which does no harm.
            is_exempt = low is None or (
                len(table) >= _FEWEST_BUCKETS and not re.match(r"[\w./]+: ", run)
            )
            if not is_exempt and (as_numbers(high)[0] > as_numbers(low)[0]).any():
                raise UsageError(
                    f"{run} - {name} differs from its __MIN, so the export holds averages and not "
                    "branches. Turn grouping and smoothing off, and export the chart again."
                )
        own = pd.DataFrame(logged)
        own = pd.concat(
            [pd.DataFrame(axes), own.drop(columns=[*axes, names.CALLS], errors="ignore")], axis=1
        )[own.notna().any(axis=1)]
        if own.empty:
            raise UsageError(f"the run {run} has no values. Leave it out of the chart.")
        log = tidy(own, options, run)
        rows = log.rows[log.rows.name != EMPTY]
        logs.append(
            log._replace(
                rows=rows.assign(run=rows.run.cat.rename_categories([Label(name=run, id=number)]))
            )
        )
    how = f"a Weights & Biases chart; {logs[0].how}; runs from the columns"
    return LogFile(concat([log.rows for log in logs]), how)
