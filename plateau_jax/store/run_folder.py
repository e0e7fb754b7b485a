"""A run folder's files. Each is replaced whole, so a reader never sees half of one."""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import math
import os
import pathlib
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import filelock
import numpy as np

from plateau_jax.diagnosis.seeds import TrainResult
from plateau_jax.errors import Damaged, UsageError, spell_argument
from plateau_jax.store import formats
from plateau_jax.verdict.curves import NO_TEST, Columns, Curve, Record, split_curves
from plateau_jax.verdict.results import BranchPointsResult, PoolResult, Result

FORMAT = 1
OWN_RUN = "plateau_jax_run"  # in the `attrs` of a DataFrame: the folder that it came from
ENGINE_TESTS = ("branch_test", "search")
TEST_KINDS = (*ENGINE_TESTS, "branch_loop", "judge")  # the folders that hold one `Result`
PathLike = str | os.PathLike[str]
IMPORTS = "imports"  # the folder that keeps the user's files that `experiment.py` imports
_METRICS = "metrics.jsonl"
_LOCK = ".lock"
_PARTIAL = ".partial"
_RESTORE = "Restore it, or use another folder."
_BEFORE_WORK = ("config.json", "experiment.py", IMPORTS, "locks", _LOCK, _PARTIAL)
_WHOLE = "curves.npz"
_MOST_LINES = 20_000  # of logs, in metrics.jsonl
_T = TypeVar("_T")


class RunFolder:
    """The folder of one job. `docs/run_folder.md` lists its files."""

    def __init__(self, path: PathLike) -> None:
        self.path = pathlib.Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"  # of a `train` run: all seeds, by update
        self.branch_point = self.checkpoints / "branch_point"
        self.final_weights = self.checkpoints / "final"
        self.kept_weights = self.checkpoints / "kept"
        self.saves = self.path / "resume"
        self.locks = self.path / "locks"  # of the processes that share a user's loop
        self.pilots = self.path / "pilots"
        self.own_baseline = self.path / "baseline"

    def look(self, number: int) -> "RunFolder":
        """Returns the folder of the branches that a test trained for one of its looks."""
        return RunFolder(self.path / "looks" / str(number))

    def round(self, number: int) -> "RunFolder":
        """Returns the folder of one round of a search."""
        return RunFolder(self.path / "rounds" / str(number))

    def branch_point_test(self, update: int) -> "RunFolder":
        """Returns the folder of the test from one of several checkpoints."""
        return RunFolder(self.path / f"from_{update}")

    def require_one_test(self) -> None:
        """Refuses a folder that only gathers the tests from several checkpoints."""
        if self.is_run and self.kind == "branch_points":
            tests = map(self.branch_point_test, self.require_config()["job"]["updates"])
            raise UsageError(
                f"{self.path} holds a test from each of several checkpoints. Name one: "
                f"{', '.join(str(test.path) for test in tests)}"
            )

    def config(self) -> dict[str, Any] | None:
        """Reads `config.json`. Returns None if this is not a run folder."""
        config = self._parse("config.json")
        if not isinstance(config, dict) or "plateau_jax" not in config:
            return None
        require_known_format(config, self.path / "config.json")
        if "job" not in config:
            raise Damaged(f"{self.path / 'config.json'} is damaged: it has no job. {_RESTORE}")
        return config

    def require_config(self) -> dict[str, Any]:
        """Reads `config.json`, and refuses a folder that is no run."""
        config = self.config()
        if config:
            return config
        problem = "is not a plateau_jax run folder" if self.path.exists() else "does not exist"
        nearby = sorted(str(p.parent) for p in self.path.parent.glob("*/metrics.jsonl"))[:10]
        choices = f" Runs beside it: {', '.join(nearby)}." if nearby else ""
        raise UsageError(f"{self.path} {problem}. Pass the folder that a run wrote.{choices}")

    @property
    def is_run(self) -> bool:
        return self.path.is_dir() and self.config() is not None

    @property
    def kind(self) -> str:
        """The name of the command that wrote the folder."""
        return str(self.require_config()["job"]["kind"])

    @property
    def is_finished(self) -> bool:
        return self.read_json("result.json") is not None

    def result(self, kind: type[_T]) -> _T | None:
        """Reads `result.json` as this type. Returns None until the run has finished."""
        stored = self.read_json("result.json")
        return None if stored is None else self.parse(kind, stored)

    def parse(self, kind: type[_T], stored: Any) -> _T:
        """Rebuilds a dataclass from JSON that this folder holds."""
        try:
            with self.reading_keys():
                return formats.from_json(kind, stored)
        except Damaged:
            raise
        except (TypeError, ValueError) as error:
            raise Damaged(f"{self.path} is damaged: {error}. Copy it again.") from error

    @contextlib.contextmanager
    def reading_keys(self) -> Iterator[None]:
        """Reports a key that is missing from the folder's files as damage."""
        try:
            yield
        except KeyError as error:
            raise Damaged(
                f"{self.path} is damaged: its files have no {error}. Copy it again."
            ) from error

    def tests_in(self, stored: Any) -> Sequence[Result]:
        """Returns the branch tests in the JSON of the folder's result. A pool may hold several."""
        if self.kind == "report":
            return self.parse(PoolResult, stored).tests
        if self.kind == "branch_points":
            return self.parse(BranchPointsResult, stored).tests
        return [self.parse(Result, stored)] if self.kind in TEST_KINDS else []

    def curves(self, *, repair: bool = False) -> list[Curve]:
        """Reads `metrics.jsonl`, or the last save if that file is cut short or damaged.

        With `repair`, such a file is written again. The folder must then be claimed.
        """
        if (self.path / _WHOLE).exists():
            return self._read_whole()
        try:
            logged = self._read_records()
            damage = None
        except Damaged as error:
            logged, damage = [], error
        stored = self.read_json("result.json")
        if stored is None:
            records = max(logged, self._saved_records(), key=len)
            if damage and not records:
                raise damage
        elif not damage and self._is_whole(logged, stored):
            records = logged
        else:
            records = self._saved_records()
            if not (records and self._is_whole(records, stored)):
                lacking = f"{self.path / _METRICS} lacks curves that its result has. Copy it again."
                raise damage or Damaged(lacking)
        tests = self.tests_in(stored) if stored else []
        curves = [_with_marks(curve, tests) for curve in _split(records)]
        if repair and records is not logged:
            self.write_curves(curves)
        return curves

    def _read_whole(self) -> list[Curve]:
        import pandas as pd

        by_curve: dict[str, dict[str, Any]] = {}
        try:
            with np.load(self.path / _WHOLE) as arrays:
                for key, array in arrays.items():
                    number, kind, name = key.split(" ", 2)
                    columns = by_curve.setdefault(number, {})
                    is_text = kind == "words"
                    columns[name] = (
                        pd.Categorical.from_codes(columns[name], array) if is_text else array
                    )
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise Damaged(f"{self.path / _WHOLE} is damaged ({error}). {_RESTORE}") from None
        return [Curve(Columns(columns)) for columns in by_curve.values()]

    def _read_records(self) -> list[Record]:
        path = self.path / _METRICS
        with _reading(path):
            lines = path.read_text("utf-8-sig").split("\n") if path.exists() else []
            records = [json.loads(line) for line in lines if line.strip()]
        for record in records:
            if not (isinstance(record, dict) and record.keys() >= {"arm", "update"}):
                raise Damaged(f"{path} is damaged: a line has no arm or update. {_RESTORE}")
            require_known_format({"format": record.pop("format", FORMAT)}, path)
        return records

    def _saved_records(self) -> list[Record]:
        saves = [int(name) for name in names_in(self.saves) if name.isdecimal()]
        try:
            manifest = self._parse(f"{self.saves.name}/{max(saves, default=0)}/manifest/metadata")
            return [record for branch in manifest["info"]["records"] for record in branch]
        except (Damaged, KeyError, TypeError):
            return []

    def _is_whole(self, records: Sequence[Record], stored: Mapping[str, Any]) -> bool:
        """Says whether these are all the records that the folder's result was made from."""
        if len(records) != stored.get("lines", len(records)):
            return False
        job = self.require_config()["job"]
        if job["kind"] not in ("train", *ENGINE_TESTS):
            return True
        curves = split_curves(records).values()
        every = job["evaluation.every"]
        if any(np.diff(curve.updates, prepend=-every).max() > every for curve in curves):
            return False
        finals = [curve.last(stored.get("metric", "accuracy")) for curve in curves]
        if job["kind"] in ENGINE_TESTS:
            ended = [branch.final for branch in self.parse(Result, stored).branches]
            return "lines" in stored or finals == ended  # release 0.1.0 counted no lines
        training = self.parse(TrainResult, stored)
        trained = sum(int(curve.updates[-1]) for curve in curves)
        is_as_long = trained == training.timing.branch_updates
        return is_as_long and finals == [run.final for run in training.runs]

    def write_records(self, records: Iterable[Record]) -> None:
        self.write(_METRICS, map(_as_line, records))

    def set_curves_aside(self) -> None:
        """Copies `metrics.jsonl` into `set_aside/`, before some of its curves are dropped."""
        number = 1 + len(names_in(self.path / "set_aside"))
        self.write(f"set_aside/{number}.jsonl", (self.path / _METRICS).read_bytes())

    def write_curves(self, curves: Iterable[Curve], tests: Sequence[Result] = ()) -> None:
        """Writes `metrics.jsonl`, with the marks that these tests put on their curves.

        The curves of a long log go into `curves.npz`, and only a sample into `metrics.jsonl`.
        """
        curves = list(curves)
        logged = [curve.records for curve in curves if isinstance(curve.records, Columns)]
        stride = math.ceil(sum(map(len, logged)) / _MOST_LINES)
        (self.path / _WHOLE).unlink(missing_ok=True)
        if stride > 1:
            arrays = {}
            for number, columns in enumerate(logged):
                for name, array in columns.arrays.items():
                    arrays[f"{number} values {name}"] = getattr(array, "codes", array)
                    if hasattr(array, "codes"):
                        arrays[f"{number} words {name}"] = np.array(array.categories.tolist())
            np.savez_compressed(packed := io.BytesIO(), **arrays)
            self.write(_WHOLE, packed.getvalue())

        def lines() -> Iterator[str]:
            for curve in curves:
                if isinstance(curve.records, Columns):
                    marks = formats.marks_of_arm(tests[0], curve.arm) if tests else {}
                    if stride > 1:
                        marks[NO_TEST] = (
                            f"these curves are a sample; judge the folder that has {_WHOLE}"
                        )
                    yield _as_lines(curve.records, stride, marks)
                else:
                    yield from map(_as_line, _with_marks(curve, tests).records)

        self.write(_METRICS, lines())

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        shared = without_home({"format": FORMAT, **content})
        self.write(name, json.dumps(shared, indent=2, allow_nan=False) + "\n")

    def write(self, name: str, content: str | bytes | Iterable[str]) -> None:
        """Replaces a file, once all of its new content is on the disk."""
        path = self.path / name
        partial = self.path / _PARTIAL
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                for part in [content] if isinstance(content, str | bytes) else content:
                    file.write(part.encode() if isinstance(part, str) else part)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:  # it would name the partial file, or none
            raise OSError(error.errno, f"Could not write {path}: {error.strerror}") from error
        partial.replace(path)

    def begin(self, config: Mapping[str, Any]) -> None:
        """Writes `config.json`, and marks the run as unfinished."""
        (self.path / "result.json").unlink(missing_ok=True)
        self.write_json("config.json", config)

    def finish(
        self, result: Any, curves: Sequence[Curve] | None, publish: "Publisher | None"
    ) -> None:
        """Writes the curves, the report and then `result.json`, which marks the run as finished."""
        stored = without_home(formats.to_json(result) | {"lines": sum(map(len, curves or ()))})
        if curves is not None:
            self.write_curves(curves, self.tests_in(stored))
        if publish:
            publish(self, stored, curves or ())
        self.write_json("result.json", stored)

    @contextlib.contextmanager
    def claim(self, job: Mapping[str, Any], *, wait: bool = False) -> Iterator[None]:
        """Holds the folder for `job`. Refuses one that is not ours, or has another job.

        A folder that is busy is refused too, or with `wait`, waited for.
        """
        self.check(job)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=-1 if wait else 0)
        except filelock.Timeout:
            raise UsageError(
                f"Another job is running in {self.path}. "
                f"Wait for it, or pass another {spell_argument('out')}."
            ) from None
        with lock:
            self.check(job)  # another may have come and gone meanwhile
            yield

    def require_saves(self) -> None:
        """Refuses to resume a job whose saves have gone, since it would train over its curves."""
        looks = [self.look(int(name)) for name in names_in(self.path / "looks")]
        rounds = [self.round(int(name)) for name in names_in(self.path / "rounds")]
        for folder in [*rounds, *looks] or [self]:
            if (folder.path / _METRICS).exists() and not any(
                re.fullmatch(r"\d+(\.damaged)?", name) for name in names_in(folder.saves)
            ):
                raise UsageError(
                    f"{folder.path} has curves, and its saves in {folder.saves.name}/ are missing, "
                    "so the job cannot resume. Nothing was changed. Put them back, or pass another "
                    f"{spell_argument('out')}."
                )

    def has_work(self) -> bool:
        """Says whether anything would be lost if another job took the folder."""
        return any(path.name not in _BEFORE_WORK for path in self.path.iterdir())

    def check(self, job: Mapping[str, Any]) -> None:
        """Refuses a folder that is not ours, or that has another job."""
        if not self.path.exists():
            return
        out = spell_argument("out")
        if not self.is_run:
            if self.path.is_file() or set(names_in(self.path)) - {_LOCK, _PARTIAL}:
                raise UsageError(
                    f"{self.path} exists and is not a plateau_jax run folder. "
                    f"Pass a new or empty folder as {out}."
                )
            return
        stored = dict(self.require_config()["job"])
        if "logs" in stored and "inputs" in job:  # release 0.2.0 stored the paths, not their hash
            paths = [str(pathlib.Path(path).expanduser()) for path in stored.pop("logs")]
            stored["inputs"] = fingerprint({"paths": paths})
        changes = differences(stored, job)
        if changes and self.has_work():
            raise UsageError(
                f"{self.path} holds a different job: {changes}. Nothing was changed. "
                f"Pass another {out}, or repeat the command in its config.json."
            )

    def read_json(self, name: str) -> Any:
        """Reads a file that `write_json` wrote. Returns None if there is none."""
        content = self._parse(name)
        if content is not None:
            require_known_format(content, self.path / name)
        return content

    def _parse(self, name: str) -> Any:
        path = self.path / name
        with _reading(path):
            return json.loads(path.read_text("utf-8-sig")) if path.is_file() else None


Publisher = Callable[[RunFolder, dict[str, Any], Sequence[Curve]], None]  # writes a result's report


def names_in(folder: pathlib.Path) -> list[str]:
    """Lists a folder that may not exist. Unlike `glob`, it never takes an error for emptiness."""
    try:
        with os.scandir(folder) as entries:
            return [entry.name for entry in entries]
    except FileNotFoundError:
        return []


def _with_marks(curve: Curve, tests: Sequence[Result]) -> Curve:
    if not tests:
        return curve
    number = curve.records[0].get("test", 1)  # in a pool
    return formats.with_marks(tests[number - 1], curve)


def _split(records: Iterable[Record]) -> list[Curve]:
    """Groups records into curves. In a pool, several runs may have the same arm and order."""
    curves: list[Curve] = []
    for _, of_one_run in itertools.groupby(records, lambda record: record.get("run")):
        curves += split_curves(of_one_run).values()
    return curves


def _as_line(record: Record) -> str:
    return json.dumps(record | {"format": FORMAT}, allow_nan=False) + "\n"


def _as_lines(columns: Columns, stride: int, marks: Mapping[str, Any]) -> str:
    """Returns every so many records of a log and its last, with its marks on the first alone."""
    import pandas as pd

    frame = pd.DataFrame(columns.arrays, copy=False)
    pieces = [frame.iloc[:1].assign(**marks), frame.iloc[stride:-1:stride], frame.iloc[1:][-1:]]
    return "".join(
        piece.assign(format=FORMAT).to_json(orient="records", lines=True, double_precision=12)
        for piece in pieces
        if len(piece)
    )


def without_home(value: Any) -> Any:
    """Writes `~` for the home folder in JSON or text, so that a run folder can be shared."""
    if isinstance(value, Mapping):
        return {without_home(key): without_home(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_home(item) for item in value]
    if isinstance(value, str) and "/" in value:
        for home in _homes(os.path.expanduser("~")):  # noqa: PTH111
            value = re.sub(rf"(?<![\w.~/-]){re.escape(home)}(?![\w.-])", "~", value)
    return value


@functools.cache
def _homes(home: str) -> list[str]:
    """On a cluster, the home folder is often a link to another path."""
    return [path for path in {home.rstrip("/"), os.path.realpath(home).rstrip("/")} if path]


def differences(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> str:
    """Describes the first few settings that differ. The text is empty if none does."""
    there = json.loads(json.dumps(without_home(stored)))
    here = json.loads(json.dumps(without_home(asked)))
    changed = [key for key in there | here if there.get(key) != here.get(key)]
    shown = [f"{key} is {there.get(key)!r} there and {here.get(key)!r} here" for key in changed[:4]]
    return "; ".join(shown) + (f"; and {len(changed) - 4} more" if changed[4:] else "")


def default_folder(name: str, job: Mapping[str, Any]) -> pathlib.Path:
    return pathlib.Path("runs", f"{safe_name(name)}-{fingerprint(job)}")


def safe_name(name: str) -> str:
    """Returns the name with only characters that any file system and shell take."""
    return re.sub(r"[^\w.]+", "-", name)[:60]


def fingerprint(job: Mapping[str, Any]) -> str:
    """Returns a short hash of a job's settings."""
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()[:10]


def require_known_format(content: Any, path: pathlib.Path) -> None:
    found = content.get("format") if isinstance(content, dict) else None
    if isinstance(found, int) and found > FORMAT:
        raise UsageError(
            f"{path} has format {found}, and this plateau_jax reads format {FORMAT}. "
            "Upgrade plateau_jax."
        )
    if found != FORMAT:
        raise Damaged(f"{path} is damaged: it has no format version. {_RESTORE}")


@contextlib.contextmanager
def _reading(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"{path} is not JSON in UTF-8 ({error}). {_RESTORE}") from None
