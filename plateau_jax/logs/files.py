"""Finding log files, and loading each as a table of raw cells.

A table's index is the line or entry number in its file, so an error can point at it. Files are
read in chunks and stored compactly, since a log may have millions of rows.
"""

import csv
import itertools
import json
import math
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError
from plateau_jax.logs import columns, metrics
from plateau_jax.logs.paths import is_event_file

IsHeader = Callable[[Sequence[str]], bool]  # whether a line's cells are the names of columns
IsText = Callable[[str], bool]  # whether a column's cells must be kept as they were typed

_LOG_PATTERNS = ("*.csv", "*.tsv", "*.jsonl", "trainer_state.json", "run-*.json", "*tfevents*")
_OTHER_PATTERNS = ("*.json", "*.ndjson", "*.txt", "*.log")  # which are read if they hold JSON logs
_JSON_LINES = re.compile(r"\s*\{[^\n]*\}\s*\n\s*\{")
_HEAD_CHARACTERS = 2**14
_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE_THE_HEADER = 50
_CELLS_PER_CHUNK = 200_000
_ENTRIES_PER_CHUNK = 10_000
_TAIL_BYTES = 2**16
_EMPTY = "it is empty. If its run was lost, run it again, or delete it."
_NO_TABLE = (
    "it holds no table. A JSON log is an object a line, a list of objects, an object with a list "
    "for each metric, a trainer_state.json, or TensorBoard's download."
)
# NaN is decoded as text, so that a logged NaN can be told from a value that was not logged.
_JSON = json.JSONDecoder(parse_constant=str)


class Table(NamedTuple):
    """The contents of one file.

    Attributes:
        cells: The raw cells.
        was_cut: The last line was cut short as it was written, and has been dropped.
        may_be_cut: The last line may have been cut short, so no verdict may depend on it.
        voids_from: For an event file: the step from which it voids what earlier files logged.
    """

    cells: pd.DataFrame
    was_cut: bool = False
    may_be_cut: bool = False
    voids_from: float = math.inf


def find_files(path: pathlib.Path) -> list[pathlib.Path]:
    """Returns the file itself, or the logs at any depth in a folder, skipping our run folders."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UsageError(f"{path} does not exist. Name a log file, or a folder of them.")
    ours = [page.parent for page in path.rglob("report.html") if (page.parent / ".lock").exists()]
    logs = set()
    for pattern in (*_LOG_PATTERNS, *_OTHER_PATTERNS):
        for file in path.rglob(pattern):
            is_theirs = file.is_file() and not file.name.startswith(".") and file.parent not in ours
            if is_theirs and (pattern in _LOG_PATTERNS or _begins_as_json_log(file)):
                logs.add(file)
    if not logs:
        raise UsageError(
            f"{path} holds no log. In a folder, a log is a CSV or TSV table, a JSON file of "
            "curves, or a TensorBoard event file. Name any other file itself."
        )
    return sorted(logs, key=_natural_order)


def _head(path: pathlib.Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(_HEAD_CHARACTERS)


def _begins_as_json_log(path: pathlib.Path) -> bool:
    """Tells a JSON log from the settings, vocabularies and summaries that lie beside it."""
    head = _head(path)
    if re.match(r"\s*\[\s*\[\s*\d{10}[\d.]*\s*,\s*\d+\s*,", head):  # TensorBoard's download
        return True
    if re.match(r"\s*\[\s*\{", head) or _JSON_LINES.match(head):
        keys = re.findall(r'"([^"]+)"\s*:\s*-?\d', head)
        return bool(columns.find_step(keys)) and any(map(metrics.is_known, keys))
    first = re.match(r'\s*\{\s*"([^"]+)"\s*:\s*\[\s*-?\d', head)
    return bool(first and (metrics.is_known(first[1]) or columns.find_step([first[1]])))


def _natural_order(file: pathlib.Path) -> str:
    """Returns a sort key under which version_10 comes after version_9."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(file))


def read_table(path: pathlib.Path, is_header: IsHeader, is_text: IsText) -> Table:
    """Loads a TensorBoard event file, JSON lines, JSON, or delimited text such as CSV."""
    try:
        if is_event_file(path):
            return _read_events(path, is_text)
        if path.suffix.lower() in (".jsonl", ".ndjson") or _JSON_LINES.match(_head(path)):
            return _read_json_lines(path, is_text)
        if path.suffix.lower() == ".json":
            return Table(_join_chunks(_json_chunks(path), is_text))
        return _read_delimited(path, is_header, is_text)
    except UnicodeDecodeError:
        raise UsageError("it is not text in UTF-8. Save it again as CSV UTF-8.") from None
    except (json.JSONDecodeError, pd.errors.ParserError, csv.Error) as error:
        raise UsageError(f"it cannot be read ({str(error).strip()}). Mend that line.") from None


# Delimited text.


class _Header(NamedTuple):
    lines_above: int
    separator: str
    names: list[str]


def _read_delimited(path: pathlib.Path, is_header: IsHeader, is_text: IsText) -> Table:
    header = _find_header(path, is_header)
    was_cut, may_be_cut = _check_last_row(path, header.separator)
    row_limit = None
    if was_cut:
        with path.open(encoding="utf-8-sig", newline="") as file:
            row_count = sum(1 for _ in csv.reader(file, delimiter=header.separator))
        row_limit = row_count - header.lines_above - 1
    cells = _join_chunks(_delimited_chunks(path, header, row_limit), is_text)
    return Table(cells, was_cut, may_be_cut)


def _find_header(path: pathlib.Path, is_header: IsHeader) -> _Header:
    """Tries each separator on the first lines, and returns the widest header that it finds."""
    candidates = []
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(itertools.islice(file, _MOST_LINES_ABOVE_THE_HEADER)):
            for separator in _SEPARATORS:
                names = next(csv.reader([line], delimiter=separator), [])
                candidates.append(_Header(number, separator, names))
    headers = [header for header in candidates if is_header(header.names)]
    headers = headers or [header for header in candidates if _names_a_metric(header.names)]
    # If no line looks like a header, the widest lets the caller say which column is missing.
    headers = headers or candidates
    if not any(any(header.names) for header in headers):
        raise UsageError(_EMPTY)
    return max(headers, key=lambda header: sum(map(bool, header.names)))


def _names_a_metric(names: Sequence[str]) -> bool:
    return all(map(columns.is_name, filter(None, names))) and any(map(metrics.is_known, names))


def _delimited_chunks(
    path: pathlib.Path, header: _Header, row_limit: int | None
) -> Iterator[pd.DataFrame]:
    with pd.read_csv(
        path,
        sep=header.separator,
        encoding="utf-8-sig",
        skiprows=header.lines_above,
        header=None,  # pandas would rename runs that share a name
        names=range(len(header.names)),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        chunksize=max(1000, _CELLS_PER_CHUNK // len(header.names)),
        nrows=row_limit,
    ) as reader:
        for chunk in reader:
            # Drop the header wherever it stands: files that were joined end to end repeat it.
            suspects = chunk[chunk[0] == header.names[0]]
            chunk = chunk.drop(suspects.index[(suspects == header.names).all(axis=1)])
            chunk.index += header.lines_above + 1
            yield chunk.set_axis([name.strip() for name in header.names], axis=1)


def _check_last_row(path: pathlib.Path, separator: str) -> tuple[bool, bool]:
    """Returns whether the last row was cut short as it was written, and whether it may have been.

    Only a row with no line break after it is in doubt. It is compared with the rows before it.
    """
    lines = _unterminated_tail(path)
    if len(lines) < 2:
        return False, False
    *earlier, last = [row for row in csv.reader(lines, delimiter=separator) if row]
    if not earlier:
        return False, False
    if len(last) < min(map(len, earlier)):
        return True, False
    cell = last[-1].strip()
    cells_above = {row[-1].strip() for row in earlier}
    if cell in cells_above:
        return False, False
    is_a_prefix = any(other.startswith(cell) for other in cells_above)
    if is_a_prefix and (cell in ("0", "0.", "0,") or cell.isalpha()):
        return True, False
    is_short = len(cell) < max(map(len, cells_above))
    # More digits could only move a number with two decimals by under a hundredth.
    is_precise = re.search(r"[.,]\d\d|^1([.,]0)?$", cell)
    return False, is_short and not is_precise


def _unterminated_tail(path: pathlib.Path) -> list[str]:
    """Returns the file's last lines, or none if it ends with a line break."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        tail = file.read().decode(errors="replace")
    if tail.endswith(("\n", "\r")):
        return []
    return tail.splitlines()[1:]  # the first is the header, or only the end of a line


# JSON and TensorBoard.


def _read_json_lines(path: pathlib.Path, is_text: IsText) -> Table:
    was_cut = False

    def entries() -> Iterator[tuple[int, Any]]:
        nonlocal was_cut
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        yield number, _JSON.decode(line)
                except json.JSONDecodeError as error:
                    if line.endswith("\n") or number == 1:
                        problem = f"line {number} is not JSON ({error.msg}). Mend it."
                        raise UsageError(problem) from None
                    was_cut = True

    cells = _join_chunks(_entry_chunks(entries()), is_text)
    if cells.index.empty:
        raise UsageError(_EMPTY)
    return Table(cells, was_cut)


def _json_chunks(path: pathlib.Path) -> Iterator[pd.DataFrame]:
    content = _JSON.decode(path.read_text("utf-8-sig"))
    entries = _entries_of(content) if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise UsageError(_NO_TABLE)
    # TensorBoard's download is a list of [wall time, step, value].
    if all(isinstance(entry, list) and len(entry) == 3 for entry in entries):
        entries = ({"step": step, "value": value} for _, step, value in entries)
    return _entry_chunks(enumerate(entries, 1))


def _entries_of(content: dict[str, Any]) -> Any:
    """Returns the rows of a `trainer_state.json`, or of an object with a list for each metric."""
    if "log_history" in content:
        return content["log_history"]
    lists = {name: cells for name, cells in content.items() if isinstance(cells, list) and cells}
    lengths = {name: len(cells) for name, cells in lists.items()}
    if len(set(lengths.values())) > 1:
        shortest, longest = min(lengths, key=lengths.__getitem__), max(lengths.values())
        raise UsageError(
            f"{shortest} has {lengths[shortest]:,} values and another list has {longest:,}, so "
            "their steps are unknown. Save the evaluations alone, with a list `step`."
        )
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)] or None


def _read_events(path: pathlib.Path, is_text: IsText) -> Table:
    try:
        # Not its EventAccumulator, which would sample the curves down.
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise UsageError("event files need TensorBoard. Run: pip install tensorboard") from None

    restarts = []  # for each: how many scalars came before it, and the step from which it voids

    def scalars() -> Iterator[dict[str, Any]]:
        count = 0
        for event in EventFileLoader(str(path)).Load():
            if event.session_log.status == event.session_log.START:  # as `purge_step` writes
                restarts.append((count, event.step))
            for value in event.summary.value:
                array = make_ndarray(value.tensor) if value.HasField("tensor") else None
                if array is not None and array.shape == () and array.dtype.kind in "fiu":
                    count += 1
                    yield {"step": event.step, "tag": value.tag, "value": str(array)}

    empty = pd.DataFrame(columns=["step", "tag", "value"], dtype=np.int64)  # it may have no scalar
    cells = _join_chunks(itertools.chain([empty], _entry_chunks(enumerate(scalars(), 1))), is_text)
    for count, step in restarts:
        cells = cells[(cells.index > count) | (cells.step < step)]
    return Table(cells, voids_from=min((step for _, step in restarts), default=math.inf))


def _entry_chunks(numbered_entries: Iterator[tuple[int, Any]]) -> Iterator[pd.DataFrame]:
    while chunk := dict(itertools.islice(numbered_entries, _ENTRIES_PER_CHUNK)):
        yield _as_frame(list(chunk.values())).set_axis(list(chunk))


def _as_frame(entries: list[Any]) -> pd.DataFrame:
    """Makes a row of each JSON object. A nested key becomes a column such as `eval/accuracy`."""
    if not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(_NO_TABLE)
    for entry in entries[:1000]:
        if any(isinstance(value, dict) for value in entry.values()):
            return pd.json_normalize(entries, sep="/")
    return pd.DataFrame(entries)


# Compact storage: numbers as numbers, and each distinct text once.


def _join_chunks(chunks: Iterable[pd.DataFrame], is_text: IsText) -> pd.DataFrame:
    """Joins chunks into one table. They may differ in their columns, and may repeat a name."""
    parts: dict[tuple[str, int], dict[int, Any]] = {}  # by (name, occurrence), then by chunk
    chunk_rows = []
    for number, chunk in enumerate(chunks):
        chunk_rows.append(chunk.index.to_numpy(np.int32))
        names = [str(name) for name in chunk.columns]
        for position, name in enumerate(names):
            occurrence = names[:position].count(name)
            column = parts.setdefault((name, occurrence), {})
            column[number] = _compact(chunk.iloc[:, position], is_text(name))

    lengths = [len(rows) for rows in chunk_rows]
    keys = list(parts)
    # Popping frees each column's chunks as soon as they are joined.
    joined = {position: _join_column(parts.pop(key), lengths) for position, key in enumerate(keys)}
    rows = np.concatenate([np.empty(0, np.int32), *chunk_rows])
    is_consecutive = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
    index = pd.RangeIndex(rows[0], rows[-1] + 1) if is_consecutive else pd.Index(rows)
    return pd.DataFrame(joined, index, copy=False).set_axis([name for name, _ in keys], axis=1)


def _compact(cells: pd.Series, is_text: bool) -> np.ndarray | pd.Categorical:
    """Returns the cells as numbers if they all are, and else as categorical text.

    Among numbers, NaN stands for an empty cell, and infinity for a logged NaN.
    """
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(copy=True)
    codes, distinct = pd.factorize(cells.astype(str).where(cells.notna(), ""))
    texts = pd.Series(distinct, dtype=object)
    if not is_text:
        texts = columns.with_decimal_points(texts).replace(["nan", "NaN"], "inf")
    numbers = pd.to_numeric(texts, errors="coerce")
    is_number = numbers.notna() & (texts.str.isdecimal() if is_text else True)
    if not (is_number | (texts == "")).all():
        return pd.Categorical.from_codes(codes, distinct.astype(object))
    if numbers.dtype.kind in "iu":
        numbers = pd.to_numeric(numbers, downcast="integer")
    return numbers.to_numpy()[codes]


def _join_column(by_chunk: dict[int, Any], lengths: list[int]) -> np.ndarray | pd.Categorical:
    """Joins one column's chunks. It is empty in a chunk that lacks it."""
    parts = []
    for number, length in enumerate(lengths):
        parts.append(by_chunk.get(number, np.broadcast_to(np.nan, length)))
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    texts = [_as_categorical(part) if isinstance(part, np.ndarray) else part for part in parts]
    return pd.api.types.union_categoricals(texts)


def _as_categorical(numbers: np.ndarray) -> pd.Categorical:
    codes, distinct = pd.factorize(numbers)
    texts = [str(number).removesuffix(".0") for number in distinct.tolist()]
    return pd.Categorical.from_codes(codes, pd.Index(texts, object))
