"""The entry to reading logs: finds the files, joins those of one run, and names each run."""

import collections
import dataclasses
import itertools
import os
import pathlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from plateau_jax import resources
from plateau_jax.errors import UsageError, blaming, spell_argument
from plateau_jax.logs import formats, names
from plateau_jax.logs.options import LogOptions
from plateau_jax.logs.printed import NoFigures
from plateau_jax.logs.tidy import FLAGS, RESTART, Label, LogFile, concat
from plateau_jax.store.run_folder import OWN_RUN, PathLike, RunFolder
from plateau_jax.verdict.curves import CONTROL, join_curves
from plateau_jax.verdict.metric import words_in
from plateau_jax.verdict.results import Account, FileAccount
from plateau_jax.verdict.settings import MOST_INPUT_BYTES

LogSource: TypeAlias = PathLike | pd.DataFrame
RunKey = tuple[str, int]  # arm and data order

HIGHEST_FRACTION = 1.001  # rounding may lift an accuracy just above 1
_MEMORY_PER_BYTE = 12  # at the peak, for each byte of a file
# Words that say what a file or folder is, and not whose.
_FILLERS = {"log", "logs", "metrics", "history", "results", "progress", "output", "slurm", "runs"}
_FILLERS |= {"csv", "tb", "tensorboard", "lightning", "trainer", "state", "training", "train"}
# What is new at each launch of a script. A round number is a step or a dose, and no job's id.
_LAUNCH = re.compile(
    r"^version_\d+$|^[a-z]{3}\d\d_\d\d-\d\d-\d\d_.*|(?:^|[\W_])(?:(?:part|job|resumed?|restart|continued)"
    r"[\W_]?\d*(?![a-z])|(?<!seed.)(?<!\d\.)\d{5,}(?<!00)(?!\d)|\d{2,4}-\d\d-\d\d)|(?<=slurm)-\d+",
    re.IGNORECASE,
)
_WORD = re.compile(r"(?:[^\W_]|\.(?=\d)|(?<=\de)-)+")  # a dose such as 1e-3 is one word
_MARKED_ORDER = re.compile(
    r"(?:^|[\W_]+)(?:seed|order|rep|replicate|trial|run|version)[-_= ]?(\d{1,9})(?![^\W_]|\.\d)",
    re.IGNORECASE,
)
_LAST_NUMBER = re.compile(
    r"(?:[-_/ ]+[so]?|(?<=[^\W\d_]))(?<!\de-)(?<!\de)(\d{1,9})$", re.IGNORECASE
)


class LoggedRun(NamedTuple):
    """One run's tidy rows, or before files are joined, some of them."""

    label: Label
    parts: tuple[str, ...]  # of its path, without those that name a metric
    files: tuple[str, ...]
    rows: pd.DataFrame
    kind: Any = None  # the format


@dataclasses.dataclass(frozen=True)
class Logs:
    """The runs in some files or DataFrames."""

    runs: dict[RunKey, LoggedRun]
    files: Mapping[str, LogFile]  # without their rows
    own_runs: Sequence[RunFolder | None]  # for each file: the run of ours that it comes from
    skipped: Sequence[str]  # the text files and arrays of a folder that gave no curve

    @property
    def is_takeoff_table(self) -> bool:
        return any(log.is_takeoffs for log in self.files.values())

    def account(self, remarks: Sequence[str] = ()) -> Account:
        """Returns how each file was read, and which branches it gave."""
        held: dict[str, dict[str, list[int]]] = {file: {} for file in self.files}
        for (arm, order), run in self.runs.items():
            for file in run.files:
                held[file].setdefault(arm, []).append(order)
        if self.skipped:
            more = f" and {len(self.skipped) - 3} more" * (len(self.skipped) > 3)
            remarks = [*remarks, f"No curve was found in {', '.join(self.skipped[:3])}{more}."]
        return Account([FileAccount(f, log.how, held[f]) for f, log in self.files.items()], remarks)


def as_sources(given: Any) -> list[LogSource]:
    """Returns one path or DataFrame, or several, as a list."""
    sources = list(given) if isinstance(given, list | tuple) else [given]
    if not sources or not all(isinstance(s, str | os.PathLike | pd.DataFrame) for s in sources):
        raise UsageError("Name a log file, a folder or a list of them, or pass a pandas DataFrame.")
    return sources


def read_logs(
    sources: Sequence[LogSource],
    options: LogOptions,
    *,
    is_test: bool = True,
    drops_doubtful: bool = False,
) -> Logs:
    """Reads files, folders and DataFrames. `drops_doubtful` drops last lines that may be cut."""
    logs: dict[str, LogFile] = {}
    paths: dict[str, pathlib.Path] = {}
    own_runs, skipped = [], []
    for number, source in enumerate(sources, 1):
        if isinstance(source, pd.DataFrame):
            with blaming(f"DataFrame {number}"):
                logs[f"DataFrame {number}"] = formats.read_frame(source, options)
            own_runs.append(source.attrs.get(OWN_RUN))
            continue
        for path, log in _read_path(pathlib.Path(source).expanduser(), options).items():
            if log is None:
                skipped += [str(path)] * (path.suffix != ".json")
            elif path.resolve() not in paths.values():  # a file that is named twice is read once
                if log.may_be_cut and drops_doubtful:
                    log = formats.read_table(path, options, drops_last=True)
                logs[str(path)], paths[str(path)] = log, path.resolve()
                own_runs.append(path.parent if path.name == "metrics.jsonl" else None)
    if len({log.is_takeoffs for log in logs.values()}) > 1:
        raise UsageError("Some files hold curves, and some takeoff times. Name one kind alone.")

    parts = _name_metrics(logs, paths)
    _convert_percent(logs, options)
    pieces = []
    for file, log in logs.items():
        kind = formats.reader_of(paths[file]) if file in paths else None
        if log.rows.empty and kind != formats.read_events:
            raise UsageError(
                f"{file} has no rows. If its run was lost, run it again, or delete it."
            )
        for label, rows in log.rows.groupby("run", observed=True, sort=False):
            pieces.append(LoggedRun(label, () if label.name else parts[file], (file,), rows, kind))
        logs[file] = log._replace(rows=None)
    if not pieces:
        raise UsageError(f"{', '.join(logs)} has no rows. Name a log that has.")
    folders = [RunFolder(path) if path and RunFolder(path).is_run else None for path in own_runs]
    return Logs(_as_branches(_join(pieces), options.name_pattern, is_test), logs, folders, skipped)


def _read_path(path: pathlib.Path, options: LogOptions) -> dict[pathlib.Path, LogFile | None]:
    """Reads a file, or a folder's logs. A file that gives no curve has None."""
    ours = RunFolder(path.parent if path.name == "metrics.jsonl" else path)
    if ours.is_run:  # which checks its curves against its result
        frame = pd.DataFrame(join_curves(ours.curves()))
        return {ours.path / "metrics.jsonl": formats.read_frame(frame, options)}
    if not path.exists():
        raise UsageError(f"{path} does not exist. Name a log file, or a folder of them.")
    outputs = {file.parent for file in path.rglob("config.json") if RunFolder(file.parent).is_run}
    files = [
        f
        for f in path.rglob("*")
        if f.is_file() and formats.reader_of(f) and f.name[0] != "." and not outputs & {*f.parents}
    ]
    # Under this order, version_10 comes after version_9.
    files.sort(key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))
    files = [path] if path.is_file() else files
    size = sum(file.stat().st_size for file in files)
    memory, holder = resources.memory_left()
    most = (
        MOST_INPUT_BYTES
        if size > MOST_INPUT_BYTES
        else max(1e6, (memory - 250e6) / _MEMORY_PER_BYTE)
    )
    if size > most:
        why = f", as {holder} {memory / 1e9:,.1f} GB to spare" * (size <= MOST_INPUT_BYTES)
        raise UsageError(
            f"The logs hold {size / 1e6:,.0f} MB, and the limit is {most / 1e6:,.0f} MB{why}. "
            "Export only the evaluations, and only the step, the metric and the loss."
        )
    logs: dict[pathlib.Path, LogFile | None] = {}
    for file in files:
        with blaming(str(file)):
            try:
                logs[file] = formats.read_file(file, options)
            except UsageError as error:  # settings, notes and weights lie beside a log
                is_other = file.suffix in (".npy", ".npz", *formats.TEXT_SUFFIXES)
                if file == path or not (
                    is_other or (file.suffix == ".json" and isinstance(error, NoFigures))
                ):
                    raise
                logs[file] = None
    if not any(logs.values()):
        raise UsageError(
            f"{path} holds no log that has a curve. Name a file in it, to be told why."
        )
    return logs


def _name_metrics(
    logs: dict[str, LogFile], paths: Mapping[str, pathlib.Path]
) -> dict[str, tuple[str, ...]]:
    """Moves the words of each path that name a metric or a split into its metrics' names.

    Returns what is left of each path, which tells the runs apart.
    """
    parts: dict[str, list[str]] = {file: [file.replace("DataFrame ", "table_")] for file in logs}
    for file, path in paths.items():
        own = path.parent.parts if "tfevents" in path.name else path.with_suffix("").parts
        parts[file] = [part for part in own if not re.fullmatch(r"checkpoint-\d+", part)]

    def metric_words(part: str) -> list[str]:
        return [word for word in _WORD.findall(part) if words_in(word) & names.METRIC_WORDS]

    nameless = [
        f for f in paths if names.NAMELESS in map(names.normalise, logs[f].rows.name.cat.categories)
    ]
    # If some file names no metric, a word such as `loss` in the others is part of an arm's name.
    all_say = all(metric_words(parts[file][-1]) for file in nameless)
    siblings = collections.Counter(
        own[:-1] for own in {tuple(own) for own in parts.values()} if metric_words(own[-1])
    )
    for file in paths:
        *above, last = parts[file]
        taken = metric_words(last)
        rest = [word for word in _WORD.findall(last) if word not in taken]
        if download := re.fullmatch(r"run-(.+?)-tag-(.+)", last):  # of TensorBoard
            rest, taken = [download[1]], [download[2]]
        elif not (
            (file in nameless and all_say)
            or (taken and {*rest} <= _FILLERS and siblings[tuple(above)] > 1)
        ):
            continue
        parts[file] = [*above, "_".join(rest)] if {*rest} - _FILLERS else above
        rows = logs[file].rows
        split = "".join(f"{word}/" for word in taken if word.casefold() in names.SPLITS)
        renamed = [
            name.replace(name[: len(names.NAMELESS)], "_".join(taken))
            if names.normalise(name) == names.NAMELESS
            else name
            if name.startswith(FLAGS) or words_in(name) & names.SPLITS
            else split + name
            for name in rows.name.cat.categories
        ]
        codes, distinct = pd.factorize(pd.Index(renamed, object))
        rows["name"] = pd.Categorical.from_codes(codes[rows.name.cat.codes], distinct)
    return {file: tuple(own) for file, own in parts.items()}


def _convert_percent(logs: dict[str, LogFile], options: LogOptions) -> None:
    """Makes accuracies fractions. A whole file has one unit: a stuck run may never pass 1%."""
    bare, above_one = {}, {}
    for file, log in logs.items():
        rows, listed = log.rows, list(log.rows.name.cat.categories)
        ends = rows.groupby("name", observed=True).value.agg(["first", "last", "min", "max"])
        is_setting = (ends["min"] == ends["max"]) & ~ends.index.map(names.is_plain).astype(bool)
        shares = [name for name in ends.index[~is_setting] if names.is_accuracy(name)]
        if options.percent or options.copy_level is not None:  # which make any metric an accuracy
            shares += [
                n
                for n in listed
                if names.find([n], [options.metric or names.NAMELESS]) and not names.is_known(n)
            ]
        rows.loc[rows.name.isin([name for name in shares if "%" in name]), "value"] /= 100
        bare[file] = rows.name.isin([name for name in shares if "%" not in name]).to_numpy()
        values = rows.value.to_numpy()[bare[file]]
        values = values[np.isfinite(values)]
        if values.any():
            above_one[file] = np.count_nonzero(values > HIGHEST_FRACTION)
        # One that rises from chance to nearly 1 is a fraction, or a very odd run in percent.
        learned = ends.loc[[name for name in shares if "%" not in name]].query(
            "first < 0.5 and 0.8 < last and max <= 1"
        )
        if above_one.get(file, 0) > 1 and len(learned) and options.percent is None:
            raise UsageError(
                f"{file} has accuracies in percent, and {learned.index[0]} never passes 1. If that "
                f"is a fraction, pass {spell_argument('percent', False)}."
            )
        rows["name"] = rows.name.cat.rename_categories(
            lambda n, listed=listed: n if n.removesuffix(" %") in listed else n.removesuffix(" %")
        )
    in_percent = [file for file, count in above_one.items() if count]
    if options.percent is None and in_percent:
        flag = spell_argument("percent", True)
        if sum(above_one.values()) == 1:
            raise UsageError(
                f"{in_percent[0]}: one row alone has an accuracy above 1. If it is a total or a "
                f"slip, delete it. If the file is in percent, pass {flag}."
            )
        if len(in_percent) < len(above_one):
            raise UsageError(
                f"{in_percent[0]} is in percent, but {min(above_one, key=above_one.__getitem__)} "
                f"never passes 1, so it may be in either unit. If every file is in percent, pass "
                f"{flag}. If not, convert them to one unit."
            )
    if in_percent if options.percent is None else options.percent:
        for file, log in logs.items():
            log.rows.loc[bare[file], "value"] /= 100
            logs[file] = log._replace(how=f"{log.how}; accuracies in percent")


def _join(pieces: Sequence[LoggedRun]) -> list[LoggedRun]:
    """Joins what one run wrote: a file for each metric, a launch that resumed, a second logger."""
    groups: dict[Any, dict[Any, dict[Any, list[LoggedRun]]]] = {}
    for piece in pieces:
        kept = (_LAUNCH.sub("", part) for part in piece.parts)
        run = (
            piece.label,
            *(part for part in kept if {*_WORD.findall(part.casefold())} - _FILLERS),
        )
        groups.setdefault(run, {}).setdefault(piece.kind, {}).setdefault(piece.parts, []).append(
            piece
        )

    folders = {piece.parts for piece in pieces if piece.kind == formats.read_events}
    runs = []
    for by_kind in groups.values():
        own: list[LoggedRun] = []
        for kind, by_launch in by_kind.items():
            launches = list(map(_concat, by_launch.values()))
            for run in [run for run in launches if run.rows.step.nunique() < 2]:
                # The summary of `add_hparams`, or a last test in a launch of its own, is no run.
                others = {
                    name
                    for other in launches
                    if other is not run
                    for name in other.rows.name.unique()
                }
                is_summary = kind == formats.read_events and any(
                    run.parts[:-up] in folders for up in (1, 2)
                )
                if (
                    run.rows.empty
                    or is_summary
                    or (others and not any(map(names.is_known, others & {*run.rows.name})))
                ):
                    launches = [other for other in launches if other is not run]
            chains: list[list[LoggedRun]] = []
            starts = [run.rows.step.min() for run in launches]
            for before, run, start in zip([None, *launches], launches, starts, strict=False):
                # Several launches from one step are branches.
                if before and starts.count(start) == 1 and _resumes(before.rows, run.rows):
                    chains[-1].append(run)
                else:
                    chains.append([run])
            unmatched = list(range(len(own)))
            for run in map(_concat, chains):
                twin = next((at for at in unmatched if _are_twins(own[at], run)), None)
                if twin is None:
                    own.append(run)
                    continue
                # Of two loggers, the one that got further holds. The other adds metrics that it
                # lacks.
                unmatched.remove(twin)
                main, other = sorted([own[twin], run], key=lambda each: -each.rows.step.max())
                has = {*map(_key, main.rows.name.unique()), *FLAGS}
                is_new = other.rows.name.isin(
                    [n for n in other.rows.name.unique() if _key(n) not in has]
                )
                own[twin] = _concat([main, other._replace(rows=other.rows[is_new])])
        runs += own
    return runs


def _are_twins(one: LoggedRun, other: LoggedRun) -> bool:
    """Says whether two loggers wrote one run: they are of one launch, and begin alike."""
    launches = [[part for part in run.parts if _LAUNCH.fullmatch(part)] for run in (one, other)]
    if all(launches) and launches[0] != launches[1]:
        return False
    first, second = (
        run.rows[:10_000].assign(name=lambda rows: rows.name.astype(object).map(_key))
        for run in (one, other)
    )
    both = first.merge(second, on=["name", "step"])
    both = both[both.name.map(names.is_known).astype(bool)][:3]
    return bool(np.allclose(both.value_x, both.value_y, rtol=0.01, atol=1e-3))  # printing rounds


def _key(name: str) -> str:
    """A `Trainer` calls one metric `loss` in its JSON, and `train/loss` in TensorBoard."""
    return names.normalise(name).removeprefix("train_")


def _concat(pieces: Sequence[LoggedRun]) -> LoggedRun:
    rows = concat([piece.rows for piece in pieces])
    for place in np.flatnonzero(rows.name == RESTART)[::-1]:
        is_void = (np.arange(len(rows)) < place) & (rows.step >= rows.step.iloc[place])
        rows = rows.assign(value=rows.value.mask(is_void))
    if RESTART in rows.name.cat.categories:
        rows = rows[rows.value.notna() & (rows.name != RESTART)]
    files = tuple(dict.fromkeys(file for piece in pieces for file in piece.files))
    return pieces[0]._replace(files=files, rows=rows)


def _resumes(before: pd.DataFrame, after: pd.DataFrame) -> bool:
    gap = max(np.diff(np.unique(rows.step)).max(initial=1) for rows in (before, after))
    return bool(max(before.step.min(), 1.5 * gap) < after.step.min() <= before.step.max() + 2 * gap)


def _as_branches(
    runs: Sequence[LoggedRun], pattern: str | None, is_test: bool
) -> dict[RunKey, LoggedRun]:
    """Takes each run's arm and order from its columns, and what they lack from its name."""
    if pattern and any(run.label.arm and run.label.order for run in runs):
        raise UsageError(
            f"The logs have the columns arm and order. Leave {spell_argument('name_pattern')} out."
        )
    paths = {run.parts for run in runs if run.parts}
    shared = set.intersection(*map(set, paths)) if paths else set()
    titles = []
    for run in runs:
        own = [part for part in run.parts if part not in shared] or list(run.parts[-1:])
        telling = [
            p
            for p in own
            if {*_WORD.findall(p.casefold())} - _FILLERS and not re.match(r"\w{3}\d\d_\d\d-", p)
        ]
        # Where a name has a number already, Lightning's versions are launches and not orders.
        unversioned = "/".join(part for part in telling if not re.fullmatch(r"version_\d+", part))
        has_order = _MARKED_ORDER.search(unversioned)
        titles.append(run.label.name or (unversioned if has_order else "/".join(telling or own)))

    spellings = {CONTROL: CONTROL}
    identified: dict[Any, list[LoggedRun]] = {}
    for run, title, (arm, order) in zip(runs, titles, split_names(titles, pattern), strict=True):
        label = run.label
        if label.order:
            number = re.fullmatch(r"\D*(\d{1,10})([.,]0+)?", label.order)
            if pattern is None and str(order) != label.order:  # so a number in the name is a dose
                arm = title
            order = int(number[1]) if number else None
        elif label.arm and not label.name and label.id:  # a row of a table of takeoff times
            order = None
        arm = label.arm or arm
        key = unicodedata.normalize("NFKC", arm).casefold().rstrip(".")
        if key in ("total", "grand total", "sum", "mean", "average", "median"):
            raise UsageError(f"{run.files[0]}: {arm} is a summary. Delete its rows.")
        origin = (
            run.parts,
            title.casefold(),
            label.id,
            order is None and (label.order or "").casefold(),
        )
        identified.setdefault((spellings.setdefault(key, arm), order, origin), []).append(run)

    branches: dict[RunKey, LoggedRun] = {}
    for arm, order, origin in sorted(identified, key=lambda key: key[1] is None):
        same = identified[arm, order, origin]  # which differ only in their spelling
        run = _concat([each._replace(rows=each.rows) for each in same]) if same[1:] else same[0]
        if (arm, order) in branches and is_test:
            both = " and ".join(dict.fromkeys([branches[arm, order].files[0], run.files[0]]))
            raise UsageError(
                f"Two runs in {both} are both {arm}, order {order}. Leave one out, or tell them "
                f"apart by the columns arm and order, or by {spell_argument('name_pattern')}."
            )
        if order is None or (arm, order) in branches:
            order = next(n for n in itertools.count(1) if (arm, n) not in branches)
        branches[arm, order] = run
    arms = list(spellings.values())
    return dict(sorted(branches.items(), key=lambda pair: (arms.index(pair[0][0]), pair[0][1])))


def split_names(titles: Sequence[str], pattern: str | None) -> list[tuple[str, int | None]]:
    """Returns the arm and any order in each run's name, such as `muon-seed2` or `control_3`.

    A last number with no word such as `seed` may be a dose. It is an order only if the numbers of
    its arm are consecutive, or are among those of another arm.
    """
    if pattern is not None:
        return [_split_by_pattern(title, pattern) for title in titles]
    found = []
    numbers = collections.defaultdict(set)
    for title in titles:
        match = _MARKED_ORDER.search(title) or _LAST_NUMBER.search(title)
        arm = (title[: match.start()] + title[match.end() :]).strip("-_/ ,") if match else ""
        found.append((arm or title, match and int(match[1]), match and match.re is _MARKED_ORDER))
        if match:
            numbers[(arm or title).casefold()].add(int(match[1]))

    def are_orders(arm: str) -> bool:
        own = numbers[arm]
        is_shared = any(
            own <= theirs and len(theirs) > 1 for other, theirs in numbers.items() if other != arm
        )
        return is_shared or (
            max(own) - min(own) + 1 == len(own) and (len(own) > 1 or max(own) <= 1)
        )

    return [
        (arm, order) if order is None or is_marked or are_orders(arm.casefold()) else (title, None)
        for title, (arm, order, is_marked) in zip(titles, found, strict=True)
    ]


def _split_by_pattern(name: str, pattern: str) -> tuple[str, int | None]:
    option = spell_argument("name_pattern")
    example = rf"For example: {option}='(?P<arm>\w+)-s(?P<order>\d+)'"
    try:
        match = re.search(pattern, name)
    except re.error as error:
        raise UsageError(f"{option} is not valid ({error}). {example}") from None
    groups = match.groupdict() if match else {}
    order = groups.get("order")
    if not groups.get("arm") or not (order is None or order.isdecimal()):
        raise UsageError(f"{option} finds no arm and order in the name {name!r}. {example}")
    return groups["arm"], None if order is None else int(order)
