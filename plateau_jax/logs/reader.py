"""From files to named branches, with an account of how each file was read."""

import dataclasses
import functools
import itertools
import os
import pathlib
import re
import unicodedata
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import pandas as pd

from plateau_jax import grants
from plateau_jax.analysis.curves import CONTROL
from plateau_jax.analysis.rules import MOST_INPUT_BYTES
from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError, blaming, unknown
from plateau_jax.logs import columns, files, layouts
from plateau_jax.store.run_folder import OWN_RUN, PathLike, RunFolder

Source: TypeAlias = PathLike | pd.DataFrame
_BYTES_FOR_A_BYTE, _BYTES_TO_DRAW, _ALWAYS_FITS = 12, 250e6, 1e6
_SUMMARIES = ("total", "grand total", "sum", "mean", "average", "median")


class Piece(NamedTuple):
    """A branch's rows in one file. A restart, or a file for each metric, makes several."""

    file: str
    run: layouts.Run


@dataclasses.dataclass(frozen=True)
class Logs:
    """What some files hold.

    Attributes:
        branches: By arm and order, sorted.
        accounts: For each file, how it was read.
        own_run: The run folder, if the one file or DataFrame is that of our own `metrics.jsonl`.
        doubtful: The files whose last line may have been cut short.
        own_runs: How many of the files and DataFrames are our own.
    """

    branches: dict[tuple[str, int], list[Piece]]
    accounts: dict[str, str]
    own_run: RunFolder | None
    doubtful: Sequence[str] = ()
    own_runs: int = 0

    @property
    def is_takeoff_table(self) -> bool:
        return all(p.run.steps is None for pieces in self.branches.values() for p in pieces)


def as_sources(given: Any) -> list[Source]:
    sources = list(given) if isinstance(given, list | tuple) else [given]
    if not sources or not all(isinstance(s, str | os.PathLike | pd.DataFrame) for s in sources):
        raise UsageError("Name a log file, a folder or a list of them, or pass a pandas DataFrame.")
    return sources


def read_logs(
    sources: Sequence[Source],
    step: str | None,
    name_pattern: str | None,
    *,
    drops_doubtful: bool = False,
) -> Logs:
    paths = [pathlib.Path(s).expanduser() for s in sources if not isinstance(s, pd.DataFrame)]
    found = {
        file.resolve(): file  # a file that is named twice is read once
        for path in paths
        for file in ([path / "metrics.jsonl"] if RunFolder(path).is_run else files.find_files(path))
    }
    _require_room([file for file in found if file.exists()])
    tables: list[tuple[str, layouts.FileName, Any]] = [
        (str(file), name, file)
        for file, name in zip(found.values(), layouts.name_files([*found.values()]), strict=True)
    ]
    for number, frame in enumerate((s for s in sources if isinstance(s, pd.DataFrame)), 1):
        tables.append((f"DataFrame {number}", layouts.FileName(f"table_{number}"), frame))
    ours = [folder for *_, source in tables if (folder := _own_run(source))]

    accounts, runs, doubtful = {}, dict[Hashable, list[Piece]](), []
    for file, name, source in tables:
        with blaming(file):
            table = _read(source, step)
            is_dropped = table.may_be_cut and drops_doubtful
            cells = table.cells.iloc[:-1] if is_dropped else table.cells
            accounts[file], own_runs = layouts.split_runs(cells, name, step)
        if not own_runs and len(tables) > 1 and "tfevents" not in file:
            raise UsageError(
                f"{file} has no rows. If its run was lost, run it again, or delete it."
            )
        if table.was_cut:
            accounts[file] += "; without its last line, which was cut short"
        if table.may_be_cut and any(run.steps is not None for run in own_runs):
            doubtful.append(file)
        if name_pattern and own_runs and {"arm", "order"} <= own_runs[0].labels.keys():
            raise UsageError(f"{file} has the columns arm and order. Leave --name_pattern out.")
        for run in own_runs:
            runs.setdefault(_identify(run, name, name_pattern), []).append(Piece(file, run))
    if not runs:
        raise UsageError(f"{', '.join(accounts)} has no rows. Name a log that has.")
    if len({piece.run.steps is None for pieces in runs.values() for piece in pieces}) > 1:
        raise UsageError("Some files hold curves, and some takeoff times. Name one kind alone.")
    is_one_run = len({folder.path.resolve() for folder in ours}) == 1 and len(ours) == len(tables)
    return Logs(_number(runs), accounts, ours[0] if is_one_run else None, doubtful, len(ours))


def _require_room(paths: Sequence[pathlib.Path]) -> None:
    size = sum(path.stat().st_size for path in paths)
    room, holder = grants.memory_left()
    most = max(_ALWAYS_FITS, (room - _BYTES_TO_DRAW) / _BYTES_FOR_A_BYTE)
    limit = f"{most / 1e6:,.0f} MB, as {holder} {room / 1e9:,.1f} GB to spare"
    if size > MOST_INPUT_BYTES:
        most, limit = MOST_INPUT_BYTES, f"{MOST_INPUT_BYTES / 1e9:g} GB"
    if size > most:
        raise UsageError(
            f"The logs hold {size / 1e6:,.0f} MB, and the limit is {limit}. "
            "Export only the evaluations, and only the step, the accuracy and the loss."
        )


def _own_run(source: pathlib.Path | pd.DataFrame) -> RunFolder | None:
    """The run folder that a file or a DataFrame holds the curves of."""
    if isinstance(source, pd.DataFrame):
        path = source.attrs.get(OWN_RUN)
    else:
        path = source.parent if source.name == "metrics.jsonl" else None
    return RunFolder(path) if path and RunFolder(path).is_run else None


def _read(source: pathlib.Path | pd.DataFrame, step: str | None) -> files.Table:
    if not isinstance(source, pd.DataFrame):
        if not (folder := _own_run(source)):
            is_header = functools.partial(layouts.is_header, step=step)
            return files.read_table(source, is_header, lambda name: columns.is_text(name, step))
        source = pd.DataFrame(folder.records())  # which is checked against its result
    return files.Table(source.set_axis(range(1, len(source) + 1)).rename(columns=str))


class _Identity(NamedTuple):
    arm: str
    order: int | None
    origin: tuple[Any, ...]  # equal for the pieces of one run


def _identify(run: layouts.Run, file: layouts.FileName, pattern: str | None) -> _Identity:
    labels = run.labels
    name, typed = labels.get("run", file.run), labels.get("order")
    arm, order = labels.get("arm"), None
    if arm is None or typed is None:
        in_name, order = layouts.split_name(name, pattern)
        # With the order in a column, a number at the end of the name belongs to the arm.
        arm = arm or (name if typed and pattern is None and str(order) != typed else in_name)
    if run.steps is None and "arm" in labels and "run" not in labels:
        order = None  # a number in the file's name is not that of each of its rows
    if typed is not None:
        number = re.fullmatch(r"\D*(\d{1,10})([.,]0+)?", typed)
        order, typed = (int(number[1]), None) if number else (None, typed.casefold())
    return _Identity(arm, order, (name.casefold(), labels.get("id"), typed))


def _number(runs: dict[Any, list[Piece]]) -> dict[tuple[str, int], list[Piece]]:
    """Joins spellings of an arm, and gives the runs that have no order the next free ones."""
    spellings, merged = {CONTROL: CONTROL}, dict[_Identity, list[Piece]]()
    for identity, pieces in runs.items():
        spelling = unicodedata.normalize("NFKC", identity.arm).casefold().rstrip(".")
        if spelling in _SUMMARIES:
            raise UsageError(f"{pieces[0].file}: {identity.arm} is a summary. Delete its rows.")
        arm = spellings.setdefault(spelling, identity.arm)
        merged.setdefault(identity._replace(arm=arm), []).extend(pieces)
    branches: dict[tuple[str, int], list[Piece]] = {}
    for (arm, order, _), pieces in sorted(merged.items(), key=lambda pair: pair[0].order is None):
        if order is None:
            order = next(n for n in itertools.count(1) if (arm, n) not in branches)
        if twin := branches.get((arm, order)):
            places = " and ".join(dict.fromkeys([twin[0].file, pieces[0].file]))
            raise UsageError(
                f"Two runs in {places} are both {arm}, order {order}. Leave one out, or tell "
                "them apart by the columns arm and order, or by --name_pattern."
            )
        branches[arm, order] = pieces
    arms = list(spellings.values())
    return dict(sorted(branches.items(), key=lambda pair: (arms.index(pair[0][0]), pair[0][1])))


@dataclasses.dataclass(frozen=True)
class LogOptions(Settings):
    """`pj.judge` documents the fields."""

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

    def require_for_takeoffs(self) -> None:
        """Refuses the flags that only curves can use."""
        for name in ("metric", "percent", "hold", "retention", "retention_from"):
            if getattr(self, name) is not None:
                raise UsageError(
                    f"--{name} is for curves, and this is a table of takeoff times. Leave it out."
                )

    def beside(self, own_run: RunFolder | None) -> Self:
        """Our own `metrics.jsonl` is judged by the rules that its folder records."""
        if own_run is None:
            return self
        config, result = own_run.require_config(), own_run.result() or {}
        recorded: dict[str, Any] = {"copy_level": result.get("copy_level")}
        if config["job"]["kind"] == "branch_test":
            recorded["branch_at"] = 0
            for path in ("evaluation.hold", "test.cap", "test.retention_floor"):
                recorded[path.partition(".")[2]] = config["experiment"][path]
            if result:  # some tasks set it from the checkpoint's accuracy
                recorded["copy_level"] = 2 * result["threshold"] - 1
        elif config["job"]["kind"] == "judge":
            rules = ("hold", "cap", "retention_floor", "control")
            recorded |= {name: config["job"][name] for name in rules} | {"branch_at": 0}
        missing = {name: value for name, value in recorded.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)


def choose_control(arms: Collection[str], asked: str | None) -> str:
    """The arm of this name, or else the only one with such a word in its name."""
    wanted = layouts.CONTROL_NAMES if asked is None else {asked.strip().casefold()}
    exact = [arm for arm in arms if arm.casefold() == (asked or CONTROL).strip().casefold()]
    fitting = exact or [arm for arm in arms if wanted & set(re.split(r"[\W_]+", arm.casefold()))]
    if len(fitting) == 1:
        return fitting[0]
    if asked is not None:
        raise unknown("control arm", asked, arms)
    raise UsageError(
        f"Which arm is the control? Pass --control. The arms: {', '.join(list(arms)[:20])}. "
        "If those are not the arms, add a column `arm`, or pass --name_pattern."
    )
