"""One run is one run, however many files, folders and loggers it wrote."""

import dataclasses
import itertools
import math
import pathlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from plateau_jax.logs import columns, metrics, paths
from plateau_jax.logs.files import Table
from plateau_jax.logs.layouts import Run

_SAME = 1e-4  # an event file holds float32, and a `Trainer` may round to four decimals
_FEWEST_AGREEING = 3  # values, for two files to hold one run
_MOST_COMPARED = 1000  # values of a metric

_Values = dict[str, pd.Series]  # by metric, then by step


class LogFile(NamedTuple):
    """The runs in one file or DataFrame, and how they were read."""

    label: str
    place: paths.Place
    how: str
    runs: list[Run]

    @property
    def is_events(self) -> bool:
        return paths.is_event_file(pathlib.Path(self.label))

    @property
    def steps(self) -> pd.Series | None:
        """The steps of its one run. None if it has several, or names its runs itself."""
        has_one = len(self.runs) == 1 and not self.runs[0].labels
        return self.runs[0].steps if has_one else None

    @property
    def last_step(self) -> int:
        return 0 if self.steps is None else int(self.steps.max())


def names_in(path: pathlib.Path, table: Table) -> list[str]:
    """Returns a table's columns, or an event file's tags."""
    return list(map(str, table.cells.tag.unique() if paths.is_event_file(path) else table.cells))


def mend_events(tables: Mapping[pathlib.Path, Table]) -> dict[pathlib.Path, Table]:
    """Drops what restarts voided in earlier event files, and the summaries of `add_hparams`."""
    folders = {path.parent for path in tables if paths.is_event_file(path)}
    voided_from = dict.fromkeys(folders, math.inf)
    mended = {}
    for path, table in reversed(list(tables.items())):  # a file's name begins with its time
        if paths.is_event_file(path):
            if paths.find_owner(path, folders) and table.cells.step.nunique() == 1:
                continue
            table = table._replace(cells=table.cells[table.cells.step < voided_from[path.parent]])
            voided_from[path.parent] = min(voided_from[path.parent], table.voids_from)
        mended[path] = table
    return dict(reversed(mended.items()))


def join_files(files: Sequence[LogFile]) -> list[LogFile]:
    """Gives one place to the files of one run: those of a second logger, and of a resumed job."""
    files = _join_loggers(files, ".jsonl")
    return _join_launches(_join_loggers(files, "tfevents"))


def _join_loggers(files: Sequence[LogFile], kind: str) -> list[LogFile]:
    """Lets a file of this kind that repeats a table add only the steps that come after it."""
    single = [file for file in files if file.steps is not None]
    others = [file for file in single if kind in pathlib.Path(file.label).name]
    tables = [f for f in single if not (f.is_events or kind in pathlib.Path(f.label).name)]
    if not (tables and others):
        return list(files)
    values = {file.label: _values(file) for file in tables + others}
    repeats = {}
    for file in others:
        agreements = {t.label: _agreement(values[t.label], values[file.label]) for t in tables}
        twins = [table for table in tables if _is_twin(table, file, agreements[table.label])]
        if twins:
            twin = max(twins, key=lambda t: (_shared_depth(t.place, file.place), t.last_step))
            runs = _beyond(file, twin) if agreements[twin.label].all() else []
            repeats[file.label] = LogFile(file.label, twin.place, "two loggers count once", runs)
    # The rows that a second logger adds come after the table's.
    return [file for file in files if file.label not in repeats] + list(repeats.values())


def _key(metric: str) -> str:
    """A `Trainer` calls one metric `loss` in its JSON, and `train/loss` in TensorBoard."""
    return columns.normalise(metric).removeprefix("train_")


def _values(file: LogFile) -> _Values:
    """Returns the first values of each metric that can tell one run from another."""
    (run,) = file.runs
    found: _Values = {}
    for name, cells in run.metrics.items():
        if cells.dtype.kind in "iuf" and not metrics.is_learning_rate(name):
            values = cells.dropna().iloc[:_MOST_COMPARED]
            values = values.groupby(run.steps).first()
            if len(values) > max(1, len(found.get(_key(name), ()))):
                found[_key(name)] = values
    known = {name: values for name, values in found.items() if metrics.is_known(name)}
    return known or found


def _agreement(table: _Values, other: _Values) -> np.ndarray:
    """Marks, in the order of their steps, which of the values that both files have are the same."""
    parts = [pd.Series([], dtype=bool)]
    for name in table.keys() & other.keys():
        ours, theirs = table[name].align(other[name], join="inner")
        parts.append(pd.Series(np.isclose(ours, theirs, rtol=1e-6, atol=_SAME), ours.index))
    return pd.concat(parts).sort_index().to_numpy(bool)


def _is_twin(table: LogFile, other: LogFile, agrees: np.ndarray) -> bool:
    if len(agrees) < _FEWEST_AGREEING:
        return False
    if not other.is_events:
        return bool(agrees.all()) and table.place.parts[:-1] == other.place.parts[:-1]
    # A `Trainer` keeps the event file of an attempt that it later rolled back.
    is_inside = _shared_depth(table.place, other.place) >= len(table.place.parts) - 1
    is_trainers = is_inside and table.place.parts[-1] == "trainer_state"
    return bool(agrees[:_FEWEST_AGREEING].all() if is_trainers else agrees.all())


def _shared_depth(one: paths.Place, other: paths.Place) -> int:
    """Counts the folders that two places share, from the top."""
    pairs = zip(one.parts, other.parts, strict=False)
    return int(np.argmin([*(ours == theirs for ours, theirs in pairs), False]))


def _beyond(other: LogFile, table: LogFile) -> list[Run]:
    """Returns the rows of a second logger after a table's last, under the table's names."""
    assert other.steps is not None
    rows = other.steps.index[other.steps > table.last_step]
    later = other.runs[0].only(rows)
    spellings = {_key(name): name for name in reversed(table.runs[0].metrics)}
    renamed = {spellings.get(_key(name), name): cells for name, cells in later.metrics.items()}
    return [dataclasses.replace(later, metrics=renamed)] if len(rows) else []


def _join_launches(files: Sequence[LogFile]) -> list[LogFile]:
    """Joins each launch of a script that went on from the middle or the end of the one before."""
    launches: dict[tuple[str, ...], dict[tuple[str, ...], pd.Series]] = {}
    for file in files:
        parts = file.place.parts
        if file.steps is not None:
            own = launches.setdefault(paths.without_launch(parts), {})
            own[parts] = pd.concat([own.get(parts), file.steps])

    goes_on: dict[tuple[str, ...], tuple[str, ...]] = {}
    for own in launches.values():
        starts = [steps.min() for steps in own.values()]
        for (earlier, before), (later, steps) in itertools.pairwise(own.items()):
            gap = max(np.diff(np.unique(each)).max(initial=1) for each in (before, steps))
            is_resumed = max(before.min(), 1.5 * gap) < steps.min() <= before.max() + 2 * gap
            # Several launches from one step are branches.
            if is_resumed and starts.count(steps.min()) == 1:
                goes_on[later] = goes_on.get(earlier, earlier)
    joined = []
    for file in files:
        parts = goes_on.get(file.place.parts, file.place.parts)
        joined.append(file._replace(place=dataclasses.replace(file.place, parts=parts)))
    return joined
