"""A run folder's files. Each is replaced whole, so a reader never sees half of one."""

import contextlib
import functools
import hashlib
import json
import os
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import filelock
import numpy as np

from plateau_jax.analysis.curves import Record, split_curves
from plateau_jax.analysis.marks import with_marks
from plateau_jax.errors import Damaged, UsageError

FORMAT = 1
OWN_RUN = "plateau_jax_run"  # in the `attrs` of a DataFrame: the folder that it came from
PathLike = str | os.PathLike[str]
_METRICS = "metrics.jsonl"
_LOCK = ".lock"
_PARTIAL = ".partial"
_RESTORE = "Restore it, or use another folder."
_BEFORE_WORK = ("config.json", "experiment.py", _LOCK, _PARTIAL)


class RunFolder:
    """The folder of one job."""

    def __init__(self, path: PathLike) -> None:
        self.path = pathlib.Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"  # of a `train` run: all seeds, by update
        self.branch_point = self.checkpoints / "branch_point"
        self.final_weights = self.checkpoints / "final"
        self.saves = self.path / "resume"
        self.pilots = self.path / "pilots"
        self.own_baseline = self.path / "baseline"

    def config(self) -> dict[str, Any] | None:
        """`config.json`, or None if this is not a run folder."""
        config = self._parse("config.json")
        if not isinstance(config, dict) or "plateau_jax" not in config:
            return None
        require_known_format(config, self.path / "config.json")
        if "job" not in config:
            raise Damaged(f"{self.path / 'config.json'} is damaged: it has no job. {_RESTORE}")
        return config

    @property
    def is_run(self) -> bool:
        return self.path.is_dir() and self.config() is not None

    def require_config(self) -> dict[str, Any]:
        if config := self.config():
            return config
        problem = "is not a plateau_jax run folder" if self.path.exists() else "does not exist"
        nearby = sorted(str(p.parent) for p in self.path.parent.glob("*/metrics.jsonl"))[:10]
        choices = f" Runs beside it: {', '.join(nearby)}." if nearby else ""
        raise UsageError(f"{self.path} {problem}. Pass the folder that a run wrote.{choices}")

    def result(self) -> dict[str, Any] | None:
        """`result.json`, which only a finished run has."""
        result: dict[str, Any] | None = self.read_json("result.json")
        return result

    def records(self) -> list[Record]:
        """Those of `metrics.jsonl`, or where that is cut short or damaged, of the last save."""
        result = self.result()
        try:
            records = self._read_records()
        except Damaged as error:
            records, damage = [], str(error)
        else:
            damage = f"{self.path / _METRICS} lacks curves that its result has. Copy it again."
            if result and self._is_whole(records, result):
                return with_marks(records, result)
            if not result:
                return max(records, self._saved_records(), key=len)
        saved = self._saved_records()
        if saved and (not result or self._is_whole(saved, result)):
            return with_marks(saved, result or {})
        raise Damaged(damage)

    def mend_records(self) -> None:
        """Writes `metrics.jsonl` again if it had to be rebuilt. The folder must be claimed."""
        records = self.records()
        with contextlib.suppress(Damaged):
            if len(self._read_records()) == len(records):
                return
        self.write_records(records)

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
        saves = [int(path.name) for path in self.saves.glob("*") if path.name.isdecimal()]
        try:
            manifest = self._parse(f"{self.saves.name}/{max(saves, default=0)}/manifest/metadata")
            return [record for branch in manifest["info"]["records"] for record in branch]
        except (Damaged, KeyError, TypeError):
            return []

    def _is_whole(self, records: Sequence[Record], result: Mapping[str, Any]) -> bool:
        job = self.require_config()["job"]
        if len(records) != result.get("lines", len(records)):
            return False
        if job["kind"] not in ("train", "branch_test"):
            return True
        curves, every = split_curves(records).values(), job["evaluation.every"]
        if any(np.diff(curve.updates, prepend=-every).max() > every for curve in curves):
            return False
        if job["kind"] == "branch_test":
            return [c.final for c in curves] == [branch["final"] for branch in result["branches"]]
        return bool(sum(c.updates[-1] for c in curves) == result["timing"]["branch_updates"])

    def write_records(self, records: Iterable[Record]) -> None:
        lines = (json.dumps(record | {"format": FORMAT}, allow_nan=False) for record in records)
        self.write(_METRICS, (f"{line}\n" for line in lines))

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        shared = without_home({"format": FORMAT, **content})
        self.write(name, json.dumps(shared, indent=2, allow_nan=False) + "\n")

    def write(self, name: str, content: str | bytes | Iterable[str]) -> None:
        path, partial = self.path / name, self.path / _PARTIAL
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

    @contextlib.contextmanager
    def claim(self, job: Mapping[str, Any]) -> Iterator[None]:
        """Holds the folder for `job`. Refuses one that is not ours, is busy or has another job."""
        self.check(job)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise UsageError(
                f"Another job is running in {self.path}. Wait for it, or pass another --out."
            ) from None
        with lock:
            self.check(job)  # another may have come and gone meanwhile
            yield

    def has_work(self) -> bool:
        """Whether anything would be lost if another job took the folder."""
        return any(p.name not in _BEFORE_WORK for p in self.path.iterdir())

    def check(self, job: Mapping[str, Any]) -> None:
        """Refuses a folder that is not ours, or that has another job."""
        if not self.path.exists():
            return
        config = self.config() if self.path.is_dir() else None
        if config is None:
            if self.path.is_file() or any(
                p.name not in (_LOCK, _PARTIAL) for p in self.path.iterdir()
            ):
                raise UsageError(
                    f"{self.path} exists and is not a plateau_jax run folder. "
                    "Pass a new or empty folder as --out."
                )
        elif self.has_work() and (changes := differences(config["job"], job)):
            raise UsageError(
                f"{self.path} holds a different job: {changes}. Nothing was changed. "
                "Pass another --out, or repeat the command in its config.json."
            )

    def read_json(self, name: str) -> Any:
        """A file that `write_json` wrote, or None if there is none."""
        if (content := self._parse(name)) is not None:
            require_known_format(content, self.path / name)
        return content

    def _parse(self, name: str) -> Any:
        path = self.path / name
        with _reading(path):
            return json.loads(path.read_text("utf-8-sig")) if path.is_file() else None


def without_home(value: Any) -> Any:
    """The same JSON or text, with `~` for the home folder, so that a run folder can be shared."""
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
    """The first few settings that differ, in words. Empty if none does."""
    there, here = (json.loads(json.dumps(without_home(side))) for side in (stored, asked))
    changed = [key for key in there | here if there.get(key) != here.get(key)]
    shown = [f"{key} is {there.get(key)!r} there and {here.get(key)!r} here" for key in changed[:4]]
    return "; ".join(shown) + (f"; and {len(changed) - 4} more" if changed[4:] else "")


def default_folder(name: str, job: Mapping[str, Any]) -> pathlib.Path:
    return pathlib.Path("runs", f"{safe_name(name)}-{fingerprint(job)}")


def safe_name(name: str) -> str:
    """For any file system and shell."""
    return re.sub(r"[^\w.]+", "-", name)[:60]


def fingerprint(job: Mapping[str, Any]) -> str:
    """A short name for a job's settings."""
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
