"""The entry to reading logs: the caller's options, and `read_logs`, which finds the branches.

A branch is one run of an arm on one data order. Its cells stay raw here: `series` parses them.
"""

import dataclasses
import functools
import itertools
import os
import pathlib
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from plateau_jax import grants
from plateau_jax.analysis.rules import MOST_INPUT_BYTES
from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError, blaming, spell_argument, unknown
from plateau_jax.logs import columns, files, layouts, loggers, paths
from plateau_jax.store.run_folder import OWN_RUN, PathLike, RunFolder
from plateau_jax.verdict.curves import CONTROL, join_curves

LogSource: TypeAlias = PathLike | pd.DataFrame
_Input: TypeAlias = pathlib.Path | pd.DataFrame
Branch = tuple[str, int]  # arm and data order

_MEMORY_PER_BYTE = 12  # at the peak, for each byte of a file
_MEMORY_FOR_FIGURES = 250e6
_ALWAYS_FITS = 1e6
_SUMMARY_ROWS = ("total", "grand total", "sum", "mean", "average", "median")


@dataclasses.dataclass(frozen=True)
class LogOptions(Settings):
    """How to read and judge logs. `pj.judge` documents the fields.

    `stuck` alone is never typed: it is the stuck level that a run of ours recorded, in the units
    of a metric that is no accuracy.
    """

    metric: str | None = None
    step: str | None = None
    name_pattern: str | None = None
    percent: bool | None = None
    copy_level: float | None = setting(None, at_least=0, at_most=0.99)
    hold: int | None = setting(None, at_least=1, at_most=1000)
    control: str | None = None
    branch_at: int | None = setting(None, at_least=0)
    cap: int | None = setting(None, at_least=1)
    retention: int | None = setting(None, at_least=0)
    retention_from: int | None = setting(None, at_least=0)
    retention_floor: float | None = setting(None, at_least=0, at_most=1)
    goal: float | None = setting(None, added=True)
    threshold: float | None = setting(None, added=True)
    stuck: float | None = setting(None, added=True)

    def require_for_takeoffs(self) -> None:
        """Refuses the options that only apply to curves."""
        for_curves = ("metric", "goal", "threshold", "percent", "hold")
        for name in (*for_curves, "retention", "retention_from"):
            if getattr(self, name) is not None:
                raise UsageError(
                    f"{spell_argument(name)} is for curves, and this is a table of takeoff times. "
                    "Leave it out."
                )


class Piece(NamedTuple):
    """A branch's rows in one file. A restart, or a file for each metric, makes several."""

    file: str
    run: layouts.Run


@dataclasses.dataclass(frozen=True)
class Logs:
    """The branches in some files or DataFrames.

    Attributes:
        branches: The pieces of each branch, sorted by arm and order.
        accounts: For each file, how it was read, in words.
        own_run: The run folder, if every source is the `metrics.jsonl` of that one run of ours.
        doubtful: The files whose last line may have been cut short.
        own_runs: How many of the files and DataFrames come from our own runs.
    """

    branches: dict[Branch, list[Piece]]
    accounts: dict[str, str]
    own_run: RunFolder | None
    doubtful: Sequence[str] = ()
    own_runs: int = 0

    @property
    def pieces(self) -> list[Piece]:
        return list(itertools.chain.from_iterable(self.branches.values()))

    @property
    def is_takeoff_table(self) -> bool:
        return all(piece.run.steps is None for piece in self.pieces)


class _RunId(NamedTuple):
    """What the pieces of one run have in common."""

    arm: str
    order: int | None
    origin: tuple[Any, ...]  # tells apart the runs that have the same arm and order


def as_sources(given: Any) -> list[LogSource]:
    """Returns one path or DataFrame, or several, as a list."""
    sources = list(given) if isinstance(given, list | tuple) else [given]
    if not sources or not all(isinstance(s, str | os.PathLike | pd.DataFrame) for s in sources):
        raise UsageError("Name a log file, a folder or a list of them, or pass a pandas DataFrame.")
    return sources


def read_logs(
    sources: Sequence[LogSource],
    step: str | None,
    name_pattern: str | None,
    *,
    drops_doubtful: bool = False,
) -> Logs:
    """Reads files, folders and DataFrames, and groups their rows into branches.

    Args:
        sources: What to read.
        step: The column that counts updates, or None to infer it.
        name_pattern: A regular expression that finds `arm` and `order` in a run's name.
        drops_doubtful: Whether to drop each last line that may have been cut short.
    """
    inputs = _list_inputs(sources)
    own_runs = list(filter(None, map(_find_own_run, inputs.values())))
    tables = {}
    for label, source in inputs.items():
        with blaming(label):
            tables[label] = _load(source, step)
    log_files = loggers.join_files(_split_tables(inputs, tables, step, drops_doubtful))

    accounts = {}
    doubtful = []
    pieces: dict[_RunId, list[Piece]] = {}
    for (file, _, how, runs), name in zip(log_files, _name_runs(log_files), strict=True):
        if name_pattern and runs and {"arm", "order"} <= runs[0].labels.keys():
            raise UsageError(
                f"{file} has the columns arm and order. Leave {spell_argument('name_pattern')} out."
            )
        accounts[file] = how
        if tables[file].was_cut:
            accounts[file] += "; without a last line that was cut short"
        if tables[file].may_be_cut and any(run.steps is not None for run in runs):
            doubtful.append(file)
        for run in runs:
            pieces.setdefault(_identify(run, name, name_pattern), []).append(Piece(file, run))

    if not pieces:
        raise UsageError(f"{', '.join(inputs)} has no rows. Name a log that has.")
    _require_one_kind(itertools.chain.from_iterable(pieces.values()))
    own_folders = {folder.path.resolve() for folder in own_runs}
    own_run = own_runs[0] if len(own_folders) == 1 and len(own_runs) == len(inputs) else None
    return Logs(_as_branches(pieces), accounts, own_run, doubtful, len(own_runs))


def choose_control(arms: Collection[str], asked: str | None) -> str:
    """Returns the arm of the name `asked`, or else the only one with that word in its name."""
    name = (asked or CONTROL).strip().casefold()
    words = layouts.CONTROL_NAMES if asked is None else {asked.strip().casefold()}
    matches = [arm for arm in arms if arm.casefold() == name]
    if not matches:
        matches = [arm for arm in arms if words & set(re.split(r"[\W_]+", arm.casefold()))]
    if len(matches) == 1:
        return matches[0]
    if asked is not None:
        raise unknown("control arm", asked, arms)
    raise UsageError(
        f"Which arm is the control? Pass {spell_argument('control')}. The arms: "
        f"{', '.join(list(arms)[:20])}. If those are not the arms, add a column `arm`, or pass "
        f"{spell_argument('name_pattern')}."
    )


def _list_inputs(sources: Sequence[LogSource]) -> dict[str, _Input]:
    """Expands folders into their files. Returns each file and DataFrame by its name in messages."""
    found = {}
    frames = []
    for source in sources:
        if isinstance(source, pd.DataFrame):
            frames.append(source)
            continue
        path = pathlib.Path(source).expanduser()
        for file in [path / "metrics.jsonl"] if RunFolder(path).is_run else files.find_files(path):
            found[file.resolve()] = file  # a file that is named twice is read once
    _require_memory([file for file in found if file.exists()])

    inputs: dict[str, _Input] = {str(file): file for file in found.values()}
    return inputs | {f"DataFrame {number}": frame for number, frame in enumerate(frames, 1)}


def _split_tables(
    inputs: Mapping[str, _Input],
    tables: Mapping[str, files.Table],
    step: str | None,
    drops_doubtful: bool,
) -> list[loggers.LogFile]:
    """Splits each table into its runs."""
    labels = {}
    frames: list[tuple[str, paths.Place, files.Table]] = []
    for label, source in inputs.items():
        if isinstance(source, pathlib.Path):
            labels[source.parent.resolve() / source.name] = label
        else:
            frames.append((label, paths.Place((f"table_{len(frames) + 1}",)), tables[label]))
    mended = loggers.mend_events({path: tables[label] for path, label in labels.items()})
    places = paths.locate({path: loggers.names_in(path, table) for path, table in mended.items()})
    found = [(labels[path], places[path], table) for path, table in mended.items()]

    log_files = []
    for label, place, table in found + frames:
        cells = table.cells.iloc[:-1] if table.may_be_cut and drops_doubtful else table.cells
        with blaming(label):
            how, runs = layouts.split_runs(cells, place, step)
        log_files.append(loggers.LogFile(label, place, how, runs))
        if not runs and len(inputs) > 1 and not log_files[-1].is_events:
            raise UsageError(
                f"{label} has no rows. If its run was lost, run it again, or delete it."
            )
    return log_files


def _name_runs(log_files: Sequence[loggers.LogFile]) -> list[str]:
    """Names each file's run. A DataFrame has no path, so it takes no part in that."""
    places = [file.place for file in log_files if file.runs and len(file.place.parts) > 1]
    names = dict(zip(places, paths.name_runs(places), strict=True))
    return [names.get(file.place, file.place.parts[-1]) for file in log_files]


def _require_memory(found: Sequence[pathlib.Path]) -> None:
    """Refuses files that are too large to read, before reading any."""
    size = sum(path.stat().st_size for path in found)
    memory, holder = grants.memory_left()
    most = max(_ALWAYS_FITS, (memory - _MEMORY_FOR_FIGURES) / _MEMORY_PER_BYTE)
    if size > MOST_INPUT_BYTES:
        limit = f"{MOST_INPUT_BYTES / 1e9:g} GB"
    elif size > most:
        limit = f"{most / 1e6:,.0f} MB, as {holder} {memory / 1e9:,.1f} GB to spare"
    else:
        return
    raise UsageError(
        f"The logs hold {size / 1e6:,.0f} MB, and the limit is {limit}. "
        "Export only the evaluations, and only the step, the metric and the loss."
    )


def _require_one_kind(pieces: Iterable[Piece]) -> None:
    if len({piece.run.steps is None for piece in pieces}) > 1:
        raise UsageError("Some files hold curves, and some takeoff times. Name one kind alone.")


def _find_own_run(source: _Input) -> RunFolder | None:
    """Returns the run folder of ours that a file or a DataFrame comes from, if any."""
    if isinstance(source, pd.DataFrame):
        path = source.attrs.get(OWN_RUN)
    else:
        path = source.parent if source.name == "metrics.jsonl" else None
    return RunFolder(path) if path and RunFolder(path).is_run else None


def _load(source: _Input, step: str | None) -> files.Table:
    if not isinstance(source, pd.DataFrame):
        own_run = _find_own_run(source)
        if own_run is None:
            is_header = functools.partial(layouts.is_header, step=step)
            is_text = functools.partial(columns.is_text, step=step)
            return files.read_table(source, is_header, is_text)
        curves = own_run.curves()  # which checks the file against the run's result
        source = pd.DataFrame(join_curves(curves))
    return files.Table(source.set_axis(range(1, len(source) + 1)).rename(columns=str))


def _identify(run: layouts.Run, file_name: str, pattern: str | None) -> _RunId:
    """Takes a run's arm and order from its columns, and what they lack from its name."""
    name = run.labels.get("run", file_name)
    arm = run.labels.get("arm")
    order_cell = run.labels.get("order")
    order = None
    if arm is None or order_cell is None:
        arm_in_name, order = paths.split_name(name, pattern)
        # With the order in a column, another number at the end of the name belongs to the arm.
        keeps_number = order_cell and pattern is None and str(order) != order_cell
        arm = arm or (name if keeps_number else arm_in_name)
    if run.steps is None and "arm" in run.labels and "run" not in run.labels:
        order = None  # a number in the name of a table of takeoffs is not the order of each row

    order_word = None
    if order_cell is not None:
        number = re.fullmatch(r"\D*(\d{1,10})([.,]0+)?", order_cell)
        order = int(number[1]) if number else None
        order_word = None if number else order_cell.casefold()
    return _RunId(arm, order, (name.casefold(), run.labels.get("id"), order_word))


def _as_branches(runs: dict[_RunId, list[Piece]]) -> dict[Branch, list[Piece]]:
    """Makes a branch of each run. A run with no order gets its arm's next free one."""
    runs, arms = _merge_spellings(runs)
    branches: dict[Branch, list[Piece]] = {}
    for run in sorted(runs, key=lambda run: run.order is None):
        order = run.order
        if order is None:
            order = next(n for n in itertools.count(1) if (run.arm, n) not in branches)
        if (run.arm, order) in branches:
            both_files = dict.fromkeys([branches[run.arm, order][0].file, runs[run][0].file])
            raise UsageError(
                f"Two runs in {' and '.join(both_files)} are both {run.arm}, order {order}. Leave "
                "one out, or tell them apart by the columns arm and order, or by "
                f"{spell_argument('name_pattern')}."
            )
        branches[run.arm, order] = runs[run]
    in_order = sorted(branches, key=lambda branch: (arms.index(branch[0]), branch[1]))
    return {branch: branches[branch] for branch in in_order}


def _merge_spellings(
    runs: dict[_RunId, list[Piece]],
) -> tuple[dict[_RunId, list[Piece]], list[str]]:
    """Treats `Muon` and `muon` as one arm. Returns the runs, and the arms with `control` first."""
    first_spellings = {CONTROL: CONTROL}
    merged: dict[_RunId, list[Piece]] = {}
    for run, pieces in runs.items():
        normalised = unicodedata.normalize("NFKC", run.arm).casefold().rstrip(".")
        if normalised in _SUMMARY_ROWS:
            raise UsageError(f"{pieces[0].file}: {run.arm} is a summary. Delete its rows.")
        arm = first_spellings.setdefault(normalised, run.arm)
        merged.setdefault(run._replace(arm=arm), []).extend(pieces)
    return merged, list(first_spellings.values())
