"""The formats of log files. Each is one function, which returns a tidy `LogFile`.

To add a format, load its cells into a table with a row for each evaluation, hand that to `tidy`,
and name the function in `reader_of`.
"""

import csv
import itertools
import json
import pathlib
import re
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError, describe_weights_file
from plateau_jax.logs import names, printed
from plateau_jax.logs.options import LogOptions
from plateau_jax.logs.printed import NoFigures
from plateau_jax.logs.tidy import RESTART, LogFile, concat, is_chart, tidy

Reader = Callable[[pathlib.Path, LogOptions], LogFile]
TEXT_SUFFIXES = (".txt", ".log", ".out", ".err")

_MOST_LINES_ABOVE_THE_HEADER = 50
_EMPTY = "it is empty. If its run was lost, run it again, or delete it."
# NaN is decoded as text, so that a logged NaN can be told from a value that was not logged.
_JSON = json.JSONDecoder(parse_constant=str)


def reader_of(path: pathlib.Path) -> Reader | None:
    """Returns the function for a file's format, or None if its name is not that of a log."""
    if "tfevents" in path.name:
        return read_events
    if any(
        up.name == "metrics" and (up.with_name("meta.yaml").exists() or "mlruns" in up.parts)
        for up in path.parents
    ):
        return read_mlflow
    by_suffix: dict[str, Reader] = {".json": read_json, ".jsonl": read_json, ".ndjson": read_json}
    by_suffix |= {".csv": read_table, ".tsv": read_table, ".npy": read_numpy, ".npz": read_numpy}
    return (by_suffix | dict.fromkeys(TEXT_SUFFIXES, read_text)).get(path.suffix.lower())


def read_file(path: pathlib.Path, options: LogOptions) -> LogFile:
    if advice := describe_weights_file(path):
        raise UsageError(advice)
    try:
        return (reader_of(path) or read_text)(path, options)
    except UnicodeDecodeError:
        raise UsageError("it is not text in UTF-8. Save it again as CSV UTF-8.") from None
    except (json.JSONDecodeError, pd.errors.ParserError, csv.Error) as error:
        raise UsageError(f"it cannot be read ({str(error).strip()}). Correct that line.") from None


def read_frame(frame: pd.DataFrame, options: LogOptions) -> LogFile:
    frame = frame.reset_index(
        drop=not any(frame.index.names) or bool({*frame.index.names} & {*frame})
    )
    # A pivot has a column for each arm and order.
    columns = [
        "_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name)
        for name in frame
    ]
    return tidy(frame.set_axis(range(1, len(frame) + 1)).set_axis(columns, axis=1), options)


def read_text(path: pathlib.Path, options: LogOptions) -> LogFile:
    """Reads a text file, which may hold JSON lines, a table or printed output."""
    # A terminal's output may hold any bytes, and they are no part of a figure.
    with path.open(encoding="utf-8-sig", errors="replace", newline="\n") as file:
        if options.pattern:
            return tidy(printed.match_lines(file, options.pattern), options)
        start = "".join(itertools.islice(file, _MOST_LINES_ABOVE_THE_HEADER))
        head = list(filter(str.strip, start.splitlines()))[:_MOST_LINES_ABOVE_THE_HEADER]
        if head and all(re.fullmatch(r'\{".*\}\s*', line) for line in head[:-1] or head):
            return read_json(path, options)
        if not head or "\0" in head[0][:4]:
            raise UsageError("it is not text in UTF-8. Save it again as UTF-8." if head else _EMPTY)
        # Prose has commas too, so a table must hold in every line.
        at, separator, columns = _find_header(head, options) or (0, "", [])
        if (
            columns
            and all(len(_split(line, separator)) == len(columns) for line in head[at:-1])
            and len(head) > at + 2
        ):
            return read_table(path, options)
        file.seek(0)
        log = tidy(printed.find_figures(file), options)
    return log._replace(how=f"printed output; {log.how}")


def read_table(path: pathlib.Path, options: LogOptions, *, drops_last: bool = False) -> LogFile:
    """Reads a table with a header, whose cells are set apart by a separator or by spaces."""
    with path.open(encoding="utf-8-sig") as file:
        head = list(itertools.islice(file, _MOST_LINES_ABOVE_THE_HEADER))
    if not "".join(head).strip():
        raise UsageError(_EMPTY)
    header = _find_header(head, options)
    if header is None or options.pattern:
        return read_text(path, options)
    above, separator, columns = header

    def load(**more: Any) -> pd.DataFrame:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            return pd.read_csv(
                path,
                sep=r"\s+" if separator == " " else separator,
                encoding="utf-8-sig",
                skiprows=above + 1,
                names=range(len(columns)),  # pandas would rename runs that share a name
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                skip_blank_lines=False,
                index_col=False,
                **more,
            )

    # Labels stay as they were typed. So do counts, where pandas would read `1.000` as 1.
    words = [*itertools.chain(*names.LABELS.values()), "phase", "metric", "tag", *names.STATUS]
    table = load(
        dtype={at: "category" for at, name in enumerate(columns) if names.find([name], words)}
    )
    counts = [*names.STEPS, *names.TAKEOFF, "waited", options.step or "step"]
    doubtful = [
        at
        for at, name in enumerate(columns)
        if names.find([name.rpartition(" - ")[2]], counts) and table[at].dtype.kind == "f"
    ]
    if doubtful:
        table[doubtful] = load(usecols=doubtful, dtype=object)
    table.index += above + 2
    was_cut, may_be_cut = _check_last_line(path, separator)
    if was_cut or (may_be_cut and drops_last):
        table = table.iloc[:-1]
    first = next(at for at, name in enumerate(columns) if name)
    if table[first].dtype.kind not in "iuf":  # files that were joined end to end repeat the header
        table = table[table[first].astype(object) != columns[first]]
    log = tidy(table.set_axis(columns, axis=1), options)
    cut = "; without a last line that was cut short" * was_cut
    return log._replace(how=log.how + cut, may_be_cut=may_be_cut and not log.is_takeoffs)


def _split(line: str, separator: str) -> list[str]:
    cells = (
        line.split()
        if separator == " "
        else next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    )
    return [cell.strip() for cell in cells]


def _find_header(lines: Sequence[str], options: LogOptions) -> tuple[int, str, list[str]] | None:
    """Returns the widest line of names with numbers under it: its index, separator and names."""
    headers = []
    known = [*names.CLOCKS, *names.TAKEOFF, options.step or "step", options.metric or "step"]
    for (at, line), separator in itertools.product(enumerate(lines), ",;\t| "):
        cells = _split(line[: 2**16] if separator == " " else line, separator)
        named = list(filter(None, cells))
        is_prose = any(re.search(r"^[\d\W]*$|[:=]\s*\d|^\d+\s|\s\d+\.\d", cell) for cell in named)
        if (is_chart(cells) and len(cells) > 1) or (
            not is_prose and (names.find(named, known) or any(map(names.is_known, named)))
        ):
            below = [_split(row, separator) for row in lines[at + 1 : at + 9]]
            fitting = [
                row
                for row in below
                if any(row) and (len(row) == len(cells) or (separator != " " and len(row) > 1))
            ]
            has_numbers = any(
                re.fullmatch(r"[-+>]?[\d.,\s%]*\d[\d.,e\s%+-]*", cell, re.IGNORECASE)
                for row in fitting
                for cell in row
            )
            if (has_numbers and 2 * len(fitting) >= sum(map(any, below))) or (
                not any(map(any, below)) and separator != " " and named[1:]
            ):
                headers.append((at, separator, cells))
    return max(
        headers, key=lambda h: (h[1] != " " and len(h[2]) > 1, sum(map(bool, h[2]))), default=None
    )


def _check_last_line(path: pathlib.Path, separator: str) -> tuple[bool, bool]:
    """Says whether a last line with no line break was cut as it was written, or may have been."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**16))
        tail = file.read().decode(errors="replace")
    *earlier, last = [
        _split(line, separator) for line in tail.splitlines()[1:] if line.strip()
    ] or [[]]
    if tail.endswith(("\n", "\r")) or not earlier or not tail.splitlines()[-1].strip():
        return False, False
    cell, above = last[-1], {row[-1] for row in earlier}
    is_a_prefix = cell not in above and any(other.startswith(cell) for other in above)
    if len(last) < min(map(len, earlier)) or (
        is_a_prefix and re.fullmatch(r"0[.,]?|[^\W\d]+", cell)
    ):
        return True, False
    # More digits could only move a number with two decimals by under a hundredth.
    is_precise = cell in above or re.search(r"[.,]\d\d|^1([.,]0)?$", cell)
    return False, len(cell) < max(map(len, above)) and not is_precise


def read_json(path: pathlib.Path, options: LogOptions) -> LogFile:
    """Reads JSON lines, or the lists of numbers and of objects at any depth of a JSON file."""
    with path.open(encoding="utf-8-sig") as file:
        head = file.read(2**20)
        file.seek(0)
        if not head.strip():
            raise UsageError(_EMPTY)
        if path.suffix.lower() != ".json" or re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", head):
            return _read_json_lines(file, options)
        content = _JSON.decode(file.read())
    if isinstance(content, dict) and "log_history" in content:
        return tidy(_as_table(content["log_history"]), options)
    return _tidy_nested(content, options)


def _read_json_lines(lines: Any, options: LogOptions) -> LogFile:
    tables, cut = [], ""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    while chunk := list(itertools.islice(numbered, 50_000)):
        entries = {}
        for number, line in chunk:
            try:
                entries[number] = _JSON.decode(line)
            except json.JSONDecodeError as error:
                if line.endswith("\n") or number == 1:
                    raise UsageError(
                        f"line {number} is not JSON ({error.msg}). Correct it."
                    ) from None
                cut = "; without a last line that was cut short"
        tables.append(_as_table(list(entries.values())).set_axis(list(entries)))
    log = tidy(pd.concat(tables), options)
    return log._replace(how=log.how + cut)


def _as_table(entries: list[Any]) -> pd.DataFrame:
    """Makes a row of each JSON object. A nested key becomes a column such as `eval/accuracy`."""
    entries = [entry if isinstance(entry, dict) else {} for entry in entries]
    is_nested = any(isinstance(value, dict) for entry in entries[:1000] for value in entry.values())
    table = pd.json_normalize(entries, sep="/") if is_nested else pd.DataFrame(entries)
    return table.set_axis(range(1, len(table) + 1)).rename(columns=str)


def _find_tables(
    content: Any, keys: tuple[str, ...], steps: Any = ()
) -> Iterator[tuple[tuple[str, ...], pd.DataFrame]]:
    """Yields each table in nested JSON, with the keys that lead to it. `steps` are a parent's."""

    def is_by_step(value: Any) -> bool:
        return isinstance(value, dict) and len(value) > 2 and all(map(str.isdecimal, value))

    if (
        isinstance(content, dict)
        and names.find(content, names.CLOCKS)
        and all(map(is_by_step, content.values()))
    ):
        content = {name: list(column.values()) for name, column in content.items()}  # from pandas
    if is_by_step(content) and not any(_find_tables(next(iter(content.values())), ())):
        content = [
            {"step": int(step)} | (v if isinstance(v, dict) else {"value": v})
            for step, v in content.items()
        ]
    if isinstance(content, dict):
        lists = {
            k: v
            for k, v in content.items()
            if isinstance(v, list) and v and not isinstance(v[0], list | dict)
        }
        if clock := names.find(lists, names.CLOCKS):
            steps = lists[clock]
        for length in dict.fromkeys(map(len, lists.values())):
            columns = {"step": steps} if len(steps) == length and not clock else {}
            columns |= {k: v for k, v in lists.items() if len(v) == length}
            yield keys, pd.DataFrame(columns, range(1, length + 1))
        for key in [key for key in content if key not in lists]:
            yield from _find_tables(content[key], (*keys, key), steps)
    elif isinstance(content, list) and content:
        if isinstance(content[0], dict):
            inner = [table for _, table in _find_tables(content[0], ())]
            if not any(len(table) > 4 and any(map(names.is_known, table)) for table in inner):
                yield keys, _as_table(content)
                return
            for number, entry in enumerate(content, 1):  # a list of runs
                yield from _find_tables(entry, (*keys, str(entry.get("name", f"run_{number}"))))
        elif not isinstance(content[0], list):
            yield keys, pd.DataFrame({names.NAMELESS: content})
        elif all(
            isinstance(e, list) and len(e) in (2, 3) and isinstance(e[-2], int) for e in content
        ):
            # Pairs of a step and a value. TensorBoard puts the time before them.
            yield (
                keys,
                pd.DataFrame([entry[-2:] for entry in content], columns=["step", names.NAMELESS]),
            )


def _tidy_nested(content: Any, options: LogOptions) -> LogFile:
    """Keys such as `val` or `loss` become part of a metric's name, and the others name a run."""
    by_run: dict[str, list[pd.DataFrame]] = {}
    for keys, table in _find_tables(content, ()):
        is_nameless = names.NAMELESS in table
        prefix = [
            key
            for key in keys
            if names.words_in(key) & names.METRIC_WORDS
            and (names.is_plain(key) or (is_nameless and key == keys[-1]))
        ]
        kept = [*names.CLOCKS, *itertools.chain(*names.LABELS.values()), "metric", "tag"]
        if prefix and not names.find(table, ["metric", "tag"]):
            full = {name: "/".join([*prefix, name]).removesuffix("/value") for name in table}
            table = table.rename(columns={n: full[n] for n in table if not names.find([n], kept)})
        wanted = [names.NAMELESS, *names.TAKEOFF, options.metric or names.NAMELESS]
        is_bare = names.NAMELESS in table and keys  # such as a model's `id2label`
        has_metric = (not is_bare and names.find(table, wanted)) or any(map(names.is_known, table))
        if len(table) > 1 and (
            has_metric or (names.find(table, names.CLOCKS) and table.shape[1] > 1 and not is_bare)
        ):
            by_run.setdefault("/".join(key for key in keys if key not in prefix), []).append(table)
    if not by_run:
        raise NoFigures(
            "it holds no curve: no list of objects or numbers under a name such as val_loss."
        )

    def claim(table: pd.DataFrame) -> tuple[bool, ...]:
        known = list(filter(names.is_known, table))
        return (
            bool(names.find(table, [options.metric or ""])),
            any(map(names.is_held_out, known)),
            bool(known),
        )

    logs = []
    for run, tables in by_run.items():
        # Lists with no steps only line up if they are as long as each other.
        main = max(tables, key=claim)
        has_steps = bool(names.find(main, names.CLOCKS))
        for table in tables:
            if names.find(table, names.CLOCKS) if has_steps else len(table) == len(main):
                logs.append(tidy(table, options, run or None if len(by_run) > 1 else None))
    return logs[0]._replace(rows=concat([log.rows for log in logs]))


def read_numpy(path: pathlib.Path, options: LogOptions) -> LogFile:
    """Reads a `.npy` array, or the arrays of a `.npz`."""
    try:
        loaded = np.load(path)
        arrays = {names.NAMELESS: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError) as error:
        raise UsageError(
            f"it is no plain NumPy array ({error}). Save the numbers as CSV."
        ) from None
    for name, array in arrays.items():
        # Stable Baselines3 saves each episode of an evaluation. Other columns may be seeds.
        if array.squeeze().ndim > 1 and not {"timesteps", "results"} <= {*arrays}:
            raise NoFigures(f"{name} has shape {array.shape}. Save each run in a file of its own.")
    numeric = {
        name: a.reshape(len(a), -1).mean(axis=1)
        for name, a in arrays.items()
        if a.ndim and a.size and a.dtype.kind in "iuf"
    }
    return _tidy_nested(
        {name: np.nan_to_num(a, nan=np.inf, posinf=np.inf).tolist() for name, a in numeric.items()},
        options,
    )


def read_mlflow(path: pathlib.Path, options: LogOptions) -> LogFile:
    """Reads one metric of a run in `mlruns/`. Each line has a time, a value and a step."""
    folder = next(parent for parent in path.parents if parent.name == "metrics")
    title = folder.parent / "tags" / "mlflow.runName"
    table = pd.read_csv(
        path, sep=" ", names=["value", "step"], usecols=[1, 2], keep_default_na=False
    )
    if not table.step.any():  # logged with no step
        table["step"] = range(len(table))
    table = table.assign(metric=str(path.relative_to(folder)), run_id=folder.parent.name)
    return tidy(table, options, title.read_text("utf-8") if title.exists() else folder.parent.name)


def read_events(path: pathlib.Path, options: LogOptions) -> LogFile:
    """Reads every scalar of a TensorBoard event file. Its own loaders stop at damage in silence."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise UsageError("event files need TensorBoard. Run: pip install tensorboard") from None

    def checked(block: bytes) -> bytes:
        # Images are large, and no scalar depends on them.
        if len(block) < 2**14 and struct.pack("<I", masked_crc32c(block[:-4])) != block[-4:]:
            raise UsageError(f"it is damaged after {len(rows):,} values. Copy it again.")
        return block[:-4]

    rows: list[tuple[int, str, float]] = []
    cut = ""
    with path.open("rb") as file:
        while header := file.read(12):  # a record is its length and its event, each with a checksum
            length = struct.unpack("<Q", checked(header))[0] + 4 if len(header) == 12 else 1
            if len(record := file.read(length)) < length:
                cut = (
                    "; it ends in the middle of a record, so it is cut short or still being written"
                )
                break
            event = Event.FromString(checked(record))
            if event.session_log.status == event.session_log.START:  # as `purge_step` writes
                rows.append((event.step, RESTART, 1))
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    rows.append((event.step, value.tag, value.simple_value))
                elif (
                    value.HasField("tensor")
                    and (array := make_ndarray(value.tensor)).shape == ()
                    and array.dtype.kind in "fiu"
                ):
                    rows.append((event.step, value.tag, array.item()))
    table = pd.DataFrame(rows or [(0, RESTART, np.nan)], columns=["step", "tag", "value"])
    # Event files hold float32, so 0.1 would read as 0.10000000149.
    values = table.value.to_numpy(np.float32).astype(str).astype(float)
    table["value"] = np.where(np.isnan(values) & bool(rows), np.inf, values)
    log = tidy(table, LogOptions())
    return log._replace(how=f"TensorBoard events{cut}")
