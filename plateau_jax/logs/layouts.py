"""Splitting a table into runs.

Loggers write three layouts. A long table has a row for each evaluation, or for each metric of one.
A chart has a column for each run and metric. A table of takeoff times has a row for each run.
"""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pandas as pd

from plateau_jax.errors import UsageError, spell_argument
from plateau_jax.logs import columns, metrics
from plateau_jax.logs.paths import Place, split_name
from plateau_jax.verdict.curves import CONTROL, RETENTION, TRAINING, TREATMENT

CONTROL_NAMES = {CONTROL, "controls", "ctrl", "baseline"}
_LABELS = {"arm": columns.ARM, "order": columns.ORDER, "run": columns.RUN, "id": columns.RUN_ID}
_MIN, _MAX = "__MIN", "__MAX"  # Weights & Biases adds these beside each column
_FIGURE = re.compile(r"\d|^-?(inf|nan)", re.IGNORECASE)
_GROUP = re.compile(r"[\w./]+: ")  # how the name of a group of runs begins, as in "lr: 0.01"
_FEWEST_BUCKETS = 100  # rows of a chart that was long enough to be averaged over steps


@dataclasses.dataclass(frozen=True)
class Run:
    """One run's rows in one file. Every series is indexed by the file's row numbers.

    Attributes:
        labels: Those of `arm`, `order`, `run` and `id` that the file gives.
        steps: The step of each row. None in a table of takeoff times.
        metrics: The raw cells, by the name of their metric.
        in_retention: Whether the fix was off at each row, if a column `phase` says so.
    """

    labels: dict[str, Any]
    steps: pd.Series | None
    metrics: dict[str, pd.Series]
    in_retention: pd.Series | None = None

    def only(self, rows: pd.Index) -> "Run":
        """Returns the run with just these rows."""
        assert self.steps is not None
        kept = {name: cells[cells.index.isin(rows)] for name, cells in self.metrics.items()}
        return dataclasses.replace(self, steps=self.steps[rows], metrics=kept)


def is_header(names: Sequence[str], step: str | None) -> bool:
    """Returns whether a line's cells are the column names of one of the layouts."""
    known = [step] if step else [*columns.STEP, *columns.TAKEOFF]
    if len(names) < 2:
        return False
    return bool(columns.find(names, known) or columns.find_step(names) or _is_chart(names))


def split_runs(table: pd.DataFrame, file: Place, step: str | None) -> tuple[str, list[Run]]:
    """Recognises a table's layout. Returns how it was read, in words, and its runs."""
    if _is_chart(table.columns):
        return _split_chart(table, step)
    is_named = [name != "" and not name.startswith("Unnamed: ") for name in table.columns]
    table = table.loc[:, is_named]
    if list(table.columns).count("run") == 1 and (columns.labels(table["run"]) == "").all():
        table = table.drop(columns="run")  # as in our own `branches`, outside a pool
    names = list(table.columns)
    for name, count in Counter(map(columns.normalise, names)).items():
        if count > 1:
            raise UsageError(f"it has two columns called {name}. Rename or delete one.")
    step_column = columns.find(names, [step]) if step else columns.find_step(names)
    labels = _find_label_columns(names)
    sources = [f"{role} from {column!r}" for role, column in labels.items() if role != "id"]
    named_by = f"; {', '.join(sources)}" if sources else ""

    has_curves = step_column and any(map(metrics.is_known, names))
    if step is None and not has_curves and columns.find(names, columns.TAKEOFF):
        return f"a table of takeoff times{named_by}", _split_takeoffs(table, labels)
    if step is None and step_column is None and not labels and any(map(metrics.is_known, names)):
        cells = table.astype(object).apply(columns.text)
        rows = table[cells.map(lambda cell: bool(_FIGURE.search(cell))).any(axis=1)]
        if _has_a_row_a_step(rows):
            numbered = rows.assign(step=range(len(rows)))
            return "steps by counting rows from 0", _split_long(numbered, file, "step", {})
    if step_column is None and names and not columns.is_name(names[0]):
        raise UsageError(
            "its first line is no header. Make a CSV table of it, with a header such as "
            "step,val_acc,val_loss and a row for each evaluation; or step,metric,value and a row "
            "for each figure."
        )
    if step_column is None:
        raise UsageError(
            f"it has no column {step or 'of steps'}. Name one with {spell_argument('step')}. "
            f"Its columns: {', '.join(names[:20]) or 'none'}. If it is no log, name only the "
            "files that are."
        )
    others = [name for name in names if name != step_column]
    if not labels and _are_run_names(others):
        chart = table.rename(columns={name: f"{name} - {metrics.NAMELESS}" for name in others})
        return f"steps from {step_column!r}; a run in each column", _split_chart(chart, step)[1]
    return f"steps from {step_column!r}{named_by}", _split_long(table, file, step_column, labels)


def _has_a_row_a_step(table: pd.DataFrame) -> bool:
    """Says whether a table is one run's history, in which no column counts, as Keras returns it."""
    for name in itertools.filterfalse(metrics.is_known, table.columns):
        cells = columns.text(table[name])
        cells = cells[cells != ""]
        may_count = cells.str.fullmatch(r"\d[\d ]*|[1-9]\d*([.,]000)+").all()
        may_name_runs = table[name].dtype.kind not in "iuf" and cells.duplicated().any()
        if cells.nunique() > 1 and (may_count or may_name_runs):
            return False
    return True


def _find_label_columns(names: Sequence[str]) -> dict[str, str]:
    """Returns the columns that say which run a row belongs to, by their role."""
    found = {role: columns.find(names, known) for role, known in _LABELS.items()}
    return {role: column for role, column in found.items() if column}


def _label_run(labels: dict[str, str], values: Sequence[str], row: Any) -> dict[str, Any]:
    for column, value in zip(labels.values(), values, strict=True):
        if not value:
            raise UsageError(f"row {row} has no {column}. Fill it in on every row.")
    return dict(zip(labels, values, strict=True))


def _split_takeoffs(table: pd.DataFrame, labels: dict[str, str]) -> list[Run]:
    runs = []
    for number, row in table.astype(object).apply(columns.text).iterrows():
        if row.any():
            run_labels = _label_run(labels, [row[column] for column in labels.values()], number)
            cells = {column: table.loc[[number], column] for column in table.columns}
            runs.append(Run(run_labels | {"id": number}, None, cells))
    return runs


def _split_long(table: pd.DataFrame, file: Place, step: str, labels: dict[str, str]) -> list[Run]:
    steps = columns.counts(table[step])
    if columns.CALLS in table and len(steps) < len(table):
        # Only some calls to Weights & Biases log the update. The others come at the same one.
        calls = columns.counts(table[columns.CALLS]).sort_values(kind="stable")
        if calls.is_unique:
            steps = steps.reindex(calls.index).ffill().dropna().sort_index().astype("int64")
    steps = _across_epochs(table, steps)
    if len(steps) < len(table):
        _require_no_divergence(table.drop(steps.index))
        table = table.loc[steps.index]
    split = columns.find(table.columns, columns.SPLIT)
    phase = columns.find(table.columns, columns.PHASE)
    in_retention = None
    if phase:
        in_retention, is_a_split = _read_phases(table[phase])
        split = phase if is_a_split else split
    metric = columns.find(table.columns, columns.METRIC)
    value = columns.find(table.columns, columns.VALUE)
    # The cells of these columns become part of a metric's name, as in `val/accuracy`.
    prefixes = [column for column in (split, metric if value else None) if column]
    clocks = columns.find_all(table.columns, (*columns.TIME, *columns.STEP))
    not_metrics = {*labels.values(), *prefixes, *clocks, phase, step}
    suffixes: dict[str, str | None] = {c: c for c in table.columns if c not in not_metrics}
    if value and value in suffixes:
        suffixes[value] = None if metric else metrics.NAMELESS

    runs = []
    for values, rows in _group_rows(table, list(labels.values())):
        run_labels = _label_run(labels, values, rows.index[0])
        run_steps = steps if len(rows) == len(steps) else steps[rows.index]
        cells = {}
        for prefix, part in _group_rows(rows, prefixes):
            for column, suffix in suffixes.items():
                cells[file.name_metric([*prefix, suffix])] = part[column]
        runs.append(Run(run_labels, run_steps, cells, in_retention))
    return runs


def _across_epochs(table: pd.DataFrame, steps: pd.Series) -> pd.Series:
    """Counts the steps from the start of the run, if the log counts them anew in each epoch."""
    column = columns.find(table.columns, ["epoch"])
    if column is None or steps.is_monotonic_increasing:
        return steps
    epochs = pd.to_numeric(table[column].astype(object), errors="coerce").reindex(steps.index)
    goes_back = steps.diff()[epochs.diff() > 0] < 0
    if goes_back.empty or not (goes_back.all() and (epochs % 1 == 0).all()):
        return steps
    length = steps.max() + (steps[steps > 0].min() if steps.min() == 0 else 0)
    return steps + length * (epochs - epochs.min()).astype("int64")


def _read_phases(cells: pd.Series) -> tuple[pd.Series | None, bool]:
    """Reads a column `phase`.

    Returns:
        Which rows are in retention, or None if it does not say. And whether the column instead
        names splits, such as train and val.
    """
    phases = columns.labels(cells)
    words = {spelling: spelling.casefold() for spelling in phases.unique()}
    are_all_ours = set(words.values()) <= {TRAINING, TREATMENT, RETENTION, ""}
    if {TREATMENT, RETENTION}.isdisjoint(words.values()):
        return None, not are_all_ours
    if not are_all_ours:
        raise UsageError(f"{cells.name} must be treatment or retention, not {', '.join(words)}.")
    return phases.isin([spelling for spelling in words if words[spelling] == RETENTION]), False


def _require_no_divergence(rows_without_step: pd.DataFrame) -> None:
    """Refuses to drop a row that reports a divergence."""
    for name in columns.find_all(rows_without_step.columns, ["diverged", *columns.STATUS]):
        cells = columns.text(rows_without_step[name]).str.casefold()
        says_diverged = cells.map(lambda cell: bool(re.search(columns.DIVERGED, cell)))
        is_flagged = cells.isin(columns.TRUE) | says_diverged
        if is_flagged.any():
            raise UsageError(f"row {is_flagged.idxmax()} reports a divergence. Give it its step.")


def _group_rows(
    table: pd.DataFrame, by: list[str]
) -> Iterator[tuple[tuple[str, ...], pd.DataFrame]]:
    """Yields each group's values in the columns `by`, and its rows. Adjacent rows are no copy."""
    if by:
        keys = [columns.labels(table[column]) for column in by]
        for values, rows in pd.Series(False, table.index).groupby(keys, sort=False, observed=True):
            first = table.index.get_loc(rows.index[0])
            last = table.index.get_loc(rows.index[-1])
            are_adjacent = last - first + 1 == len(rows)
            yield values, table.iloc[first : last + 1] if are_adjacent else table.loc[rows.index]
    elif len(table):
        yield (), table


def _is_chart(names: Sequence[str]) -> bool:
    """Returns whether most columns are called `RUN - METRIC`, and none names a row's run."""
    run_columns = sum(" - " in name for name in names)
    are_most = run_columns > 0 and run_columns >= sum(map(bool, names)) / 2
    return are_most and not _find_label_columns(names)


def _split_chart(table: pd.DataFrame, step: str | None) -> tuple[str, list[Run]]:
    names = list(table.columns)
    axes = [name for name in names if " - " not in name] or names[:1]
    x_axis = (columns.find(axes, [step]) if step else columns.find_step(axes)) or axes[0]
    metrics_by_run = _chart_metrics(table, axes)
    if step is None and x_axis == "Step":  # which counts calls, so the runs' own updates are better
        own = {columns.find_updates(list(logged)) for logged in metrics_by_run.values()}
        step = own.pop() if len(own) == 1 else None
    shared_steps = None
    if columns.find([x_axis], [step or x_axis]):
        shared_steps = columns.counts(table[[x_axis]].iloc[:, 0])

    runs = []
    for (run, occurrence), logged in metrics_by_run.items():
        steps = shared_steps
        if steps is None:  # the steps that were asked for are one of each run's metrics
            step_metric = columns.find(logged, [step or x_axis])
            if not step_metric:
                choices = ", ".join([x_axis, *logged])
                raise UsageError(f"{run} has no {step}. Its columns: {choices}.")
            steps = columns.counts(logged.pop(step_metric))
        logged.pop("_step", None)
        # The table has the rows of all runs. Keep those in which this one has a value.
        has_value = [columns.text(cells) != "" for cells in logged.values()]
        is_own = pd.concat(has_value, axis=1).any(axis=1) if logged else steps < 0
        own_metrics = {name: cells[is_own] for name, cells in logged.items()}
        own_steps = steps[steps.index.isin(is_own.index[is_own])]
        runs.append(Run({"run": run, "id": occurrence}, own_steps, own_metrics))
    return f"a Weights & Biases chart; steps from {step or x_axis!r}; runs from the columns", runs


def _chart_metrics(
    table: pd.DataFrame, axes: Sequence[str]
) -> dict[tuple[str, int], dict[str, pd.Series]]:
    """Returns each run's columns. Runs may share a name, so the key is (name, occurrence)."""
    by_run: dict[tuple[str, int], dict[str, pd.Series]] = {}
    occurrences = Counter[str]()
    for position, column in enumerate(table.columns):
        if column.endswith(_MIN):
            _require_no_spread(table, column, occurrences[column])
        occurrences[column] += 1
        if column not in axes and not column.endswith((_MIN, _MAX)):
            run, _, metric = column.rpartition(" - ")
            logged = by_run.setdefault((run, occurrences[column]), {})
            logged[metric] = table.iloc[:, position].rename(column)
    return by_run


def _require_no_spread(table: pd.DataFrame, min_column: str, occurrence: int) -> None:
    """Refuses a chart whose lines are averages over runs. A long one may average over steps."""
    if len(table) >= _FEWEST_BUCKETS and not _GROUP.match(min_column):
        return
    max_column = min_column.removesuffix(_MIN) + _MAX
    if list(table.columns).count(max_column) <= occurrence:
        return
    low, _ = columns.measures(table[[min_column]].iloc[:, occurrence])
    high, _ = columns.measures(table[[max_column]].iloc[:, occurrence])
    if (low - high).abs().max() > 0:
        raise UsageError(
            f"{min_column} differs from its __MAX, so the export holds averages and not branches. "
            "Turn grouping and smoothing off, and export the chart again."
        )


def _are_run_names(names: Collection[str]) -> bool:
    """Returns whether these name runs, as `control_1` and `muon_1` do, and not metrics."""
    branches = [split_name(name, None) for name in names]
    has_control = any(arm.casefold() in CONTROL_NAMES for arm, _ in branches)
    return has_control and all(order is not None for _, order in branches)
