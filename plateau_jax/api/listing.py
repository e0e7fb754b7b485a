"""`runs`: finds every verdict under a folder. It needs no JAX."""

import datetime
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import pandas as pd

from plateau_jax.errors import UsageError
from plateau_jax.report.progress import say
from plateau_jax.store.run_folder import TEST_KINDS, PathLike, RunFolder
from plateau_jax.verdict.results import Result

_COLUMNS = ["date", "checkpoint", "arm", "speedup", "low", "high", "outcome", "path"]


def runs(folder: PathLike = "runs") -> pd.DataFrame:
    """Lists the verdicts of every finished test under a folder, newest first.

    Tests that are unfinished or cannot be read are named on standard error.

    Args:
        folder: Where to look. Its subfolders are searched too.

    Returns:
        A row for each verdict: the `date` when its result was written, its `checkpoint`, its `arm`,
        its `speedup` with the interval's `low` and `high`, its `outcome`, and the `path` to load.

    Raises:
        UsageError: If the folder does not exist.
    """
    top = pathlib.Path(folder).expanduser()
    if not top.is_dir():
        raise UsageError(f"{top} is not a folder. Name the one that holds your runs.")
    rows: list[list[Any]] = []
    for path, subfolders, files in os.walk(top):
        subfolders.sort()
        if "config.json" in files:
            try:
                rows += _rows_of(RunFolder(path), subfolders)
            except (UsageError, OSError) as error:
                say(f"Left out: {error}")
    frame = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(_COLUMNS[3:6], float))
    return frame.sort_values("date", ascending=False, kind="stable", ignore_index=True)


def _rows_of(folder: RunFolder, subfolders: list[str]) -> Iterator[list[Any]]:
    if not folder.is_run:
        return
    subfolders.clear()  # so that the walk skips a run's own parts
    if folder.kind not in (*TEST_KINDS, "report", "branch_points"):
        return
    stored = folder.read_json("result.json")
    if stored is None:
        say(f"Not finished: {folder.path}")
        return
    written = datetime.datetime.fromtimestamp(int((folder.path / "result.json").stat().st_mtime))
    for test in folder.tests_in(stored):
        for verdict in test.verdicts:
            speedup = verdict.speedup
            figures = (speedup.estimate, speedup.low, speedup.high) if speedup else (None,) * 3
            start = _name_start(test, folder.require_config()["title"])
            yield [written, start, verdict.arm, *figures, str(verdict.outcome), str(folder.path)]


def _name_start(test: Result, title: str) -> str:
    point = test.branch_point
    if test.starts:
        return f"{title}: {len(test.starts)} seeds"
    if point:
        seed = "" if point.seed is None else f"seed={point.seed},"
        return f"{pathlib.PurePath(point.run).name}:{seed}update={point.update}"
    return title if test.branch_at is None else f"{title}: step {test.branch_at}"
