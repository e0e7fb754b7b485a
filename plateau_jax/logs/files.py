"""From paths to tables of raw cells. A table's index is its line or entry in the file."""

import csv
import itertools
import json
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError

IsText = Callable[[str], bool]  # whether a column's cells must be kept as they were typed


def join_compactly(chunks: Iterable[pd.DataFrame], is_text: IsText) -> pd.DataFrame:
    """One table from its chunks. They may differ in their columns, and may repeat a name."""
    parts: dict[tuple[str, int], dict[int, Any]] = {}  # by column, then by chunk
    indices = []
    for number, chunk in enumerate(chunks):
        indices.append(chunk.index.to_numpy(np.int32))
        names = [str(name) for name in chunk.columns]
        for place, name in enumerate(names):
            column = parts.setdefault((name, names[:place].count(name)), {})
            column[number] = _compact(chunk.iloc[:, place], is_text(name))
    lengths, keys = [len(rows) for rows in indices], list(parts)
    joined = {place: _join(parts.pop(key), lengths) for place, key in enumerate(keys)}
    rows = np.concatenate([np.empty(0, np.int32), *indices])
    is_unbroken = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
    index = pd.RangeIndex(rows[0], rows[-1] + 1) if is_unbroken else pd.Index(rows)
    return pd.DataFrame(joined, index, copy=False).set_axis([name for name, _ in keys], axis=1)


def _compact(cells: pd.Series, is_text: bool) -> Any:
    """In numbers, NaN is a cell with nothing in it, and infinity is a logged NaN."""
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(copy=True)
    codes, distinct = pd.factorize(cells.astype(str).where(cells.notna(), ""))
    typed = pd.Series(distinct, dtype=object)
    if not is_text:
        typed = typed.str.replace(",", ".").replace(["nan", "NaN"], "inf")
    numbers = pd.to_numeric(typed, errors="coerce")
    is_number = numbers.notna() & (typed.str.isdecimal() if is_text else True)
    if (is_number | (typed == "")).all():
        is_whole = numbers.dtype.kind in "iu"
        return (pd.to_numeric(numbers, downcast="integer") if is_whole else numbers).to_numpy()[
            codes
        ]
    return pd.Categorical.from_codes(codes, distinct.astype(object))


def _join(by_chunk: dict[int, Any], lengths: list[int]) -> Any:
    parts = [by_chunk.get(number, np.broadcast_to(np.nan, n)) for number, n in enumerate(lengths)]
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    texts = [_as_text(part) if isinstance(part, np.ndarray) else part for part in parts]
    return pd.api.types.union_categoricals(texts)


def _as_text(numbers: np.ndarray) -> pd.Categorical:
    codes, distinct = pd.factorize(numbers)
    typed = pd.Index([str(number).removesuffix(".0") for number in distinct.tolist()], object)
    return pd.Categorical.from_codes(codes, typed)


_IN_A_FOLDER = ("*.csv", "*.tsv", "*.jsonl", "trainer_state.json", "run-*.json", "*tfevents*")
_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE_THE_HEADER = 50
_CELLS_A_CHUNK, _ENTRIES_A_CHUNK, _BYTES_AT_THE_END = 200_000, 10_000, 2**16
_NO_TABLE = (
    "it holds no table. A JSON log is an object a line, a list of objects, a trainer_state.json, "
    "or TensorBoard's download."
)
# As text, a logged NaN can be told from a value that was not logged.
_JSON = json.JSONDecoder(parse_constant=str)

IsHeader = Callable[[Sequence[str]], bool]


def find_files(path: pathlib.Path) -> list[pathlib.Path]:
    """The file itself, or a folder's logs at any depth, but for those of our own runs."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UsageError(f"{path} does not exist. Name a log file, or a folder of them.")
    ours = [page.parent for page in path.rglob("report.html") if (page.parent / ".lock").exists()]
    found = {file for pattern in _IN_A_FOLDER for file in path.rglob(pattern) if file.is_file()}
    if logs := [f for f in found if not f.name.startswith(".") and f.parent not in ours]:
        # By number, so that version_10 comes after version_9.
        return sorted(logs, key=lambda f: re.sub(r"\d+", lambda n: n[0].zfill(20), str(f)))
    raise UsageError(f"{path} holds no log. In a folder, a log is {', '.join(_IN_A_FOLDER)}.")


class Table(NamedTuple):
    """A file's cells, and what was made of a last line with no line break."""

    cells: pd.DataFrame
    was_cut: bool = False  # so it was dropped
    may_be_cut: bool = False  # so the verdict must not depend on it


def read_table(path: pathlib.Path, is_header: IsHeader, is_text: IsText) -> Table:
    try:
        if "tfevents" in path.name:
            return Table(join_compactly(_events(path), is_text))
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            return _json_lines(path, is_text)
        if path.suffix.lower() == ".json":
            return Table(join_compactly(_json(path), is_text))
        return _delimited(path, is_header, is_text)
    except UnicodeDecodeError:
        raise UsageError("it is not text in UTF-8. Save it again as CSV UTF-8.") from None
    except (json.JSONDecodeError, pd.errors.ParserError, csv.Error) as error:
        raise UsageError(f"it cannot be read ({str(error).strip()}). Mend that line.") from None


def _delimited(path: pathlib.Path, is_header: IsHeader, is_text: IsText) -> Table:
    with path.open(encoding="utf-8-sig") as file:
        lines = itertools.islice(file, _MOST_LINES_ABOVE_THE_HEADER)
        splits = [
            (number, separator, next(csv.reader([line], delimiter=separator), []))
            for number, line in enumerate(lines)
            for separator in _SEPARATORS
        ]
    # With no header to be seen, the widest line lets the caller say which column it misses.
    headers = [split for split in splits if is_header(split[2])] or splits
    if not any(any(cells) for _, _, cells in headers):
        raise UsageError("it is empty.")
    above, separator, header = max(headers, key=lambda split: sum(map(bool, split[2])))

    def chunks() -> Iterator[pd.DataFrame]:
        with pd.read_csv(
            path,
            sep=separator,
            encoding="utf-8-sig",
            skiprows=above,
            header=None,  # pandas would rename runs that share a name
            names=range(len(header)),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            chunksize=max(1000, _CELLS_A_CHUNK // len(header)),
            nrows=rows,
        ) as reader:
            for chunk in reader:
                # Files that were joined end to end repeat their header.
                suspects = chunk[chunk[0] == header[0]]
                chunk = chunk.drop(suspects.index[(suspects == header).all(axis=1)])
                chunk.index += above + 1
                yield chunk.set_axis([name.strip() for name in header], axis=1)

    rows, was_cut, may_be_cut = None, False, False
    if len(end := _unfinished_end(path)) > 1:
        was_cut, may_be_cut = _judge_last_row(list(csv.reader(end, delimiter=separator)))
    if was_cut:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = sum(1 for _ in csv.reader(file, delimiter=separator)) - above - 1
    return Table(join_compactly(chunks(), is_text), was_cut, may_be_cut)


def _unfinished_end(path: pathlib.Path) -> list[str]:
    """The file's last whole lines, and the rest. Empty if it ends with a line break."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _BYTES_AT_THE_END))
        end = file.read().decode(errors="replace")
    return [] if end.endswith(("\n", "\r")) else end.splitlines()[1:]


def _judge_last_row(rows: Sequence[Sequence[str]]) -> tuple[bool, bool]:
    """Whether it was cut as it was written, and whether it may have been."""
    *earlier, last = [row for row in rows if row]
    if not earlier or len(last) < min(map(len, earlier)):
        return bool(earlier), False
    cell, others = last[-1].strip(), {row[-1].strip() for row in earlier}
    if cell in others:
        return False, False
    is_a_start = any(other.startswith(cell) for other in others)
    was_cut = is_a_start and (cell in ("0", "0.", "0,") or cell.isalpha())
    is_short = len(cell) < max(map(len, others))
    # More digits could only move a number with two decimals by under a hundredth.
    return was_cut, is_short and not was_cut and not re.search(r"[.,]\d\d|^1([.,]0)?$", cell)


def _json_lines(path: pathlib.Path, is_text: IsText) -> Table:
    cut = []

    def entries() -> Iterator[tuple[int, Any]]:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        yield number, _JSON.decode(line)
                except json.JSONDecodeError as error:
                    if line.endswith("\n") or number == 1:
                        problem = f"line {number} is not JSON ({error.msg}). Mend it."
                        raise UsageError(problem) from None
                    cut.append(number)

    table = join_compactly(_in_chunks(entries()), is_text)
    return Table(table, was_cut=bool(cut))


def _json(path: pathlib.Path) -> Iterator[pd.DataFrame]:
    content = _JSON.decode(path.read_text("utf-8-sig"))
    entries = content.get("log_history") if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise UsageError(_NO_TABLE)
    if all(isinstance(entry, list) and len(entry) == 3 for entry in entries):  # TensorBoard's
        return _in_chunks(enumerate(({"step": s, "value": v} for _, s, v in entries), 1))
    return _in_chunks(enumerate(entries, 1))


def _in_chunks(entries: Iterator[tuple[int, Any]]) -> Iterator[pd.DataFrame]:
    while chunk := dict(itertools.islice(entries, _ENTRIES_A_CHUNK)):
        yield _objects(list(chunk.values())).set_axis(list(chunk))


def _objects(entries: list[Any]) -> pd.DataFrame:
    if not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(_NO_TABLE)
    is_nested = any(isinstance(value, dict) for entry in entries[:1000] for value in entry.values())
    return pd.json_normalize(entries, sep="/") if is_nested else pd.DataFrame(entries)


def _events(path: pathlib.Path) -> Iterator[pd.DataFrame]:
    try:
        # Its EventAccumulator would sample the curves down.
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise UsageError("event files need TensorBoard. Run: pip install tensorboard") from None

    def scalars() -> Iterator[dict[str, Any]]:
        for event in EventFileLoader(str(path)).Load():
            for value in event.summary.value:
                array = make_ndarray(value.tensor) if value.HasField("tensor") else None
                if array is not None and array.shape == () and array.dtype.kind in "fiu":
                    yield {"step": event.step, "tag": value.tag, "value": str(array)}

    yield pd.DataFrame(columns=["step", "tag", "value"], dtype=np.int64)  # it may have no scalar
    yield from _in_chunks(enumerate(scalars(), 1))
