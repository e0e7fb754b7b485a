"""The layouts that loggers write, each taken apart into runs."""

import dataclasses
import functools
import itertools
import pathlib
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from plateau_jax.analysis.curves import CONTROL
from plateau_jax.analysis.rules import RETENTION, TRAINING, TREATMENT
from plateau_jax.errors import UsageError
from plateau_jax.logs import columns

_TENSORBOARD = re.compile(r"run-(?P<run>.+?)-tag-(?P<tag>.+)")
_SPLITS = ("train", "validation")  # Keras gives each a folder of its own
_MARKED = re.compile(
    r"(?:^|[\W_]+)(?:seed|order|rep|replicate|trial|run|version)[-_= ]?(\d{1,9})(?![^\W_]|\.\d)",
    re.IGNORECASE,
)
# The end of 0.001 or 1e-3 is part of a dose.
_TRAILING = re.compile(r"(?:[-_/ ]+[so]?|(?<=[^\W\d_]))(?<!\de-)(?<!\de)(\d{1,9})$", re.IGNORECASE)
CONTROL_NAMES = {CONTROL, "controls", "ctrl", "baseline"}


class FileName(NamedTuple):
    """What a file's path says about its contents."""

    run: str
    metric: str | None = None  # of a file whose one column is only called `value`
    split: str | None = None


def name_files(paths: Sequence[pathlib.Path]) -> list[FileName]:
    """Names each file's run by the parts of its path that tell it from the others."""
    runs, extras = [], []
    for path in paths:
        folders = [p for p in path.resolve().parent.parts if not re.fullmatch(r"checkpoint-\d+", p)]
        download = _TENSORBOARD.fullmatch(path.stem)
        is_events = "tfevents" in path.name
        split = folders.pop() if is_events and folders[-1] in _SPLITS else None
        own = [download["run"]] if download else [] if is_events else [path.stem]
        runs.append((*folders, *own))
        extras.append((download and download["tag"], split))
    if len(set(runs)) <= 1:
        runs = [parts[-1:] for parts in runs]
    else:
        shared = set.intersection(*map(set, runs))
        runs = [tuple(p for p in parts if p not in shared) or parts[-1:] for parts in runs]
    return [FileName(_join(run), *extra) for run, extra in zip(runs, extras, strict=True)]


def _join(parts: Sequence[str]) -> str:
    """Where a name has a seed already, Lightning's versions are restarts of one run."""
    rest = "/".join(part for part in parts if not re.fullmatch(r"version_\d+", part))
    return rest if _MARKED.search(rest) else "/".join(parts)


def are_runs(names: Collection[str]) -> bool:
    """Whether these are names such as `control_1` and `muon_1`, and not those of metrics."""
    split = [split_name(name, None) for name in names]
    has_control = any(arm.casefold() in CONTROL_NAMES for arm, _ in split)
    return has_control and all(order is not None for _, order in split)


def split_name(name: str, pattern: str | None) -> tuple[str, int | None]:
    """The arm and the order in a name such as `muon-seed2` or `control_3`."""
    if pattern is not None:
        return _by_pattern(name, pattern)
    for match in itertools.chain(_MARKED.finditer(name), _TRAILING.finditer(name)):
        if arm := (name[: match.start()] + name[match.end() :]).strip("-_/ ,"):
            return arm, int(match[1])
        return name, int(match[1])
    return name, None


def _by_pattern(name: str, pattern: str) -> tuple[str, int | None]:
    example = r"--name_pattern='(?P<arm>\w+)-s(?P<order>\d+)'"
    try:
        match = re.search(pattern, name)
    except re.error as error:
        raise UsageError(f"--name_pattern is not valid ({error}). For example: {example}") from None
    groups = match.groupdict() if match else {}
    order = groups.get("order")
    if not groups.get("arm") or not (order is None or order.isdecimal()):
        raise UsageError(
            f"--name_pattern finds no arm and order in the name {name!r}. For example: {example}"
        )
    return groups["arm"], None if order is None else int(order)


_SPREAD = ("__MIN", "__MAX")  # Weights & Biases adds these beside each column
_LABELS = {
    "arm": columns.ARM,
    "order": columns.ORDER,
    "run": columns.RUN,
    "id": columns.RUN_ID,
}


@dataclasses.dataclass(frozen=True)
class Run:
    """One run's share of one file. Every series is indexed by the file's rows.

    Attributes:
        labels: Those of `arm`, `order`, `run` and `id` that the file gives.
        steps: None in a table of takeoff times.
        metrics: The raw cells, by the name of their metric.
    """

    labels: dict[str, Any]
    steps: pd.Series | None
    metrics: dict[str, pd.Series]
    in_retention: pd.Series | None = None


def is_header(names: Sequence[str], step: str | None) -> bool:
    known = [step] if step else [*columns.STEP, *columns.TAKEOFF]
    return len(names) > 1 and bool(columns.find(names, known) or _is_chart(names))


def split_runs(table: pd.DataFrame, name: FileName, step: str | None) -> tuple[str, list[Run]]:
    """How the table was read, in words, and its runs."""
    if _is_chart(table.columns):
        return _chart(table, step)
    table = table.loc[:, [not c.startswith("Unnamed: ") and c != "" for c in table.columns]]
    names = list(table.columns)
    if twice := [n for n, count in Counter(map(columns.plain, names)).items() if count > 1]:
        raise UsageError(f"it has two columns called {twice[0]}. Rename or delete one.")
    step_column = columns.find(names, [step] if step else columns.STEP)
    labels = {role: c for role, known in _LABELS.items() if (c := columns.find(names, known))}
    by = ", ".join(f"{role} from {column!r}" for role, column in labels.items() if role != "id")
    by = by or f"the run {name.run!r}, by the file's name"
    has_curves = step_column and any(map(columns.is_accuracy, names))
    if step is None and not has_curves and columns.find(names, columns.TAKEOFF):
        return f"a table of takeoff times; {by}", list(_takeoffs(table, labels))
    if step_column is None:
        raise UsageError(
            f"it has no column {step or 'of steps'}. Name one with --step. Its columns: "
            f"{', '.join(names[:20]) or 'none'}."
        )
    if not labels and are_runs(others := [name for name in names if name != step_column]):
        charted = table.rename(columns={name: f"{name} - accuracy" for name in others})
        return f"steps from {step_column!r}; a run in each column", _chart(charted, step)[1]
    runs = _long(table, name, step_column, labels)
    return f"steps from {step_column!r}; {by}", list(runs)


def _long(table: pd.DataFrame, name: FileName, step: str, labels: dict[str, str]) -> Iterator[Run]:
    """A row for each evaluation, or for each metric of one."""
    steps, find = columns.counts(table[step]), functools.partial(columns.find, table.columns)
    if len(steps) < len(table):
        _require_no_flag(table.drop(steps.index))
        table = table.loc[steps.index]
    split, phase, in_retention = find(columns.SPLIT), find(columns.PHASE), None
    if phase:
        phases = columns.labels(table[phase])
        spelled = {text: text.casefold() for text in phases.unique()}
        if {*spelled.values()} <= {TRAINING, TREATMENT, RETENTION, ""}:
            if {TREATMENT, RETENTION} & {*spelled.values()}:
                in_retention = phases.isin([t for t, word in spelled.items() if word == RETENTION])
        elif {TREATMENT, RETENTION} & {*spelled.values()}:
            raise UsageError(f"{phase} must be treatment or retention, not {', '.join(spelled)}.")
        else:
            split = phase  # as in train and val
    metric, value = find(columns.METRIC), find(columns.VALUE)
    prefixes = [column for column in (split, value and metric) if column]
    spent = {*labels.values(), *prefixes, phase, step, *(find([c]) for c in columns.TIME)}
    spent |= {find([column]) for column in columns.STEP}

    def metrics(rows: pd.DataFrame) -> dict[str, pd.Series]:
        found = {}
        for prefix, part in _groups(rows, prefixes):
            for column in (column for column in part.columns if column not in spent):
                own = (None if metric else name.metric or column) if column == value else column
                found["/".join(filter(None, [name.split, *prefix, own]))] = part[column]
        return found

    for values, rows in _groups(table, list(labels.values())):
        named = _labels(labels, values, rows.index[0])
        own_steps = steps if len(rows) == len(steps) else steps[rows.index]
        yield Run(named, own_steps, metrics(rows), in_retention)


def _require_no_flag(stepless: pd.DataFrame) -> None:
    """Rows with no step are dropped, which must lose no divergence."""
    for name in columns.find_all(stepless.columns, ["diverged", *columns.STATUS]):
        said = columns.text(stepless[name]).str.casefold()
        is_flag = said.isin(columns.TRUE) | said.map(
            lambda text: bool(re.search(columns.DIVERGED, text))
        )
        if is_flag.any():
            raise UsageError(f"row {is_flag.idxmax()} reports a divergence. Give it its step.")


def _takeoffs(table: pd.DataFrame, labels: dict[str, str]) -> Iterator[Run]:
    for line, row in table.astype(object).apply(columns.text).iterrows():
        if row.any():
            named = _labels(labels, [row[column] for column in labels.values()], line)
            yield Run(named | {"id": line}, None, {c: table.loc[[line], c] for c in table.columns})


def _chart(table: pd.DataFrame, step: str | None) -> tuple[str, list[Run]]:
    """A column for each run and metric, called `RUN - METRIC`, beside one for the x axis."""
    names, runs = list(table.columns), dict[tuple[str, int], dict[str, pd.Series]]()
    others = [name for name in names if " - " not in name] or names[:1]
    x, seen = columns.find(others, [step] if step else columns.STEP) or others[0], Counter[str]()
    for index, column in enumerate(names):
        values = table.iloc[:, index].rename(column)
        if column.endswith(_SPREAD[0]):
            _require_no_spread(table, column, seen[column])
        seen[column] += 1  # runs may share a name
        if column not in others and not column.endswith(_SPREAD):
            run, _, metric = column.rpartition(" - ")
            runs.setdefault((run, seen[column]), {})[metric] = values
    shared = columns.counts(table[[x]].iloc[:, 0]) if columns.find([x], [step or x]) else None

    def steps(run: str, metrics: dict[str, pd.Series]) -> pd.Series:
        if own := columns.find(metrics, [step or x]):
            return columns.counts(metrics.pop(own))
        raise UsageError(f"{run} has no {step}. Its columns: {', '.join([x, *metrics])}.")

    found = []
    for (run, count), metrics in runs.items():
        own_steps = steps(run, metrics) if shared is None else shared
        metrics.pop("_step", None)
        # The rows are those of all runs. This one's end at its last value.
        logged = [columns.text(values) != "" for values in metrics.values()]
        is_own = pd.concat(logged, axis=1).any(axis=1) if logged else own_steps < 0
        metrics = {name: values[is_own] for name, values in metrics.items()}
        own_steps = own_steps[own_steps.index.isin(is_own.index[is_own])]
        found.append(Run({"run": run, "id": count}, own_steps, metrics))
    return f"a Weights & Biases chart; steps from {step or x!r}; runs from the columns", found


def _require_no_spread(table: pd.DataFrame, lowest: str, nth: int) -> None:
    highest = lowest.removesuffix(_SPREAD[0]) + _SPREAD[1]
    if list(table.columns).count(highest) > nth:
        low, high = (columns.measures(table[[c]].iloc[:, nth])[0] for c in (lowest, highest))
        if (low - high).abs().max() > 0:
            raise UsageError(
                f"{lowest} differs from its __MAX, so the export holds averages and not branches. "
                "Turn grouping and smoothing off, and export the chart again."
            )


def _is_chart(names: Sequence[str]) -> bool:
    """Most columns are a run's, and none says which run a row is of."""
    of_runs = sum(" - " in name for name in names)
    is_long = any(columns.find(names, known) for known in _LABELS.values())
    return not is_long and 0 < of_runs >= sum(map(bool, names)) / 2


def _groups(table: pd.DataFrame, by: list[str]) -> Iterator[tuple[tuple[str, ...], pd.DataFrame]]:
    if by:
        keys = [columns.labels(table[column]) for column in by]
        for values, rows in pd.Series(False, table.index).groupby(keys, sort=False, observed=True):
            first, last = table.index.get_loc(rows.index[0]), table.index.get_loc(rows.index[-1])
            is_one_block = last - first + 1 == len(rows)  # which needs no copy
            yield values, table.iloc[first : last + 1] if is_one_block else table.loc[rows.index]
    elif len(table):
        yield (), table


def _labels(labels: dict[str, str], values: Sequence[str], line: Any) -> dict[str, Any]:
    for column, value in zip(labels.values(), values, strict=True):
        if not value:
            raise UsageError(f"row {line} has no {column}. Fill it in on every row.")
    return dict(zip(labels, values, strict=True))
