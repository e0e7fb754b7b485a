"""The folder that a verdict on logs, or a diagnosis of them, is written to."""

import dataclasses
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from plateau_jax.analysis.curves import COPY_OF, Columns, Curve
from plateau_jax.analysis.marks import marks_by_arm
from plateau_jax.commands.provenance import as_flags, as_settings, provenance
from plateau_jax.logs.reader import LogOptions, Logs, Source
from plateau_jax.store.run_folder import FORMAT, PathLike, RunFolder, default_folder, without_home

_ROWS_A_WRITE = 20_000


def describe(
    kind: str,
    sources: Sequence[Source],
    options: LogOptions,
    out: PathLike | None,
    settings: Mapping[str, Any] | None = None,
    **more: Any,
) -> tuple[RunFolder, dict[str, Any]]:
    """The folder, and its `config.json`."""
    paths = [pathlib.Path("DataFrame" if isinstance(s, pd.DataFrame) else s) for s in sources]
    paths = [path.expanduser() for path in paths]
    job = {"kind": kind, "logs": [str(path.resolve()) for path in paths]}
    job |= dataclasses.asdict(options) | more
    default = default_folder(
        f"{'diagnosis' if kind == 'diagnose' else 'verdict'}-{paths[0].resolve().stem}", job
    )
    title = f"{paths[0]}{f' and {len(paths) - 1} more' if paths[1:] else ''}"
    given = {name: value for name, value in more.items() if "." not in name}
    words = [*map(str, paths), *as_flags(vars(options) | given), *as_settings(settings or {})]
    has_files = not any(isinstance(source, pd.DataFrame) for source in sources)
    config = provenance(kind, words if has_files else None) | {
        "title": without_home(title),
        "job": job,
        "takeoff_kind": None,
    }
    return RunFolder(default if out is None else out), config


def begin(folder: RunFolder, config: Mapping[str, Any], frames: Sequence[pd.DataFrame]) -> None:
    """Logs may have grown since the last call, so its result goes first."""
    (folder.path / "result.json").unlink(missing_ok=True)
    folder.write_json("config.json", config)

    def lines() -> Iterator[str]:
        for frame in frames:
            for start in range(0, len(frame), _ROWS_A_WRITE):
                marked = frame.iloc[start : start + _ROWS_A_WRITE].assign(format=FORMAT)
                yield marked.to_json(orient="records", lines=True, double_precision=12)

    folder.write("metrics.jsonl", lines())


def marked(frames: Sequence[pd.DataFrame], result: Mapping[str, Any]) -> list[pd.DataFrame]:
    """The frames, in two parts each, with what the verdict found on the first row of each."""
    parts = []
    for frame, branch in zip(frames, result["branches"], strict=False):
        marks = marks_by_arm(result).get(branch["arm"], {})
        marks |= {} if branch[COPY_OF] is None else {COPY_OF: branch[COPY_OF]}
        parts += [frame.iloc[:1].assign(**marks), frame.iloc[1:]]
    return parts


def account(logs: Logs, remarks: Sequence[str]) -> dict[str, Any]:
    """How each file was read, and which branches it gave."""
    held: dict[str, dict[str, list[int]]] = {file: {} for file in logs.accounts}
    for (arm, order), pieces in logs.branches.items():
        for file in dict.fromkeys(piece.file for piece in pieces):
            held[file].setdefault(arm, []).append(order)
    files = [{"file": f, "how": how, "branches": held[f]} for f, how in logs.accounts.items()]
    return {"files": files, "remarks": list(remarks)}


def as_frame(table: pd.DataFrame, **labels: Any) -> pd.DataFrame:
    """A branch's lines of `metrics.jsonl`."""
    for name, label in labels.items():
        if np.isscalar(label):
            labels[name] = pd.Categorical.from_codes(np.zeros(len(table), np.int8), [label])
    kept = table.columns.drop(["step", "in_retention", "update"])
    columns = {**labels, "update": table["update"], **{name: table[name] for name in kept}}
    return pd.DataFrame(columns, copy=False)


def as_curve(frame: pd.DataFrame) -> Curve:
    return Curve(Columns({name: frame[name].values for name in frame.columns}))
