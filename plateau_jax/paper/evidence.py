"""What is kept of a finished job: a few kB that every claim and figure can be worked out from."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plateau_jax.analysis.curves import CONTROL, Record, split_curves
from plateau_jax.paper.jobs import Job, Reads
from plateau_jax.report.text import Json
from plateau_jax.store.run_folder import FORMAT, RunFolder

_OF_THE_RESULT = ("copy_level", "threshold", "updates", "timing")
_OF_A_VERDICT = ("outcome", "reason", "separated", "retained", "p_value", "gain", "finals")
_OF_A_DIAGNOSIS = ("seed", "state", "plateau_start", "takeoff", "slow_half", "update")


@dataclasses.dataclass(frozen=True)
class Digest:
    """A job's evidence. Its arms go by the study's names, whatever their doses came to."""

    fields: Json

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def side(self, arm: str = CONTROL) -> list[Json]:
        """The arm's branches or seeds."""
        return [branch for branch in self["branches"] if branch["arm"] == arm]

    def check(self, arm: str, measure: str) -> tuple[float, float]:
        """A manipulation check's figure for the arm, and for the control."""
        treated, control = self["checks"][arm][measure]
        return treated, control

    def takeoffs(self, arm: str = CONTROL) -> str:
        def one(branch: Json) -> str:
            if branch["takeoff"] is not None:
                return f"{branch['takeoff']:,}"
            return "diverged" if branch["status"] == "diverged" else f">{branch['waited']:,}"

        return "; ".join(map(one, self.side(arm)))


def value_at(curve: Json, metric: str, update: float) -> float:
    return float(np.interp(update, curve["update"], np.array(curve[metric], float)))


def values_between(curve: Json, metric: str, first: float, last: float) -> np.ndarray:
    updates = np.array(curve["update"])
    return np.array(curve[metric], float)[(first <= updates) & (updates <= last)]


def condense(job: Job, config: Json, records: Sequence[Record], result: Json) -> dict[str, Any]:
    """The fields of a digest, from a finished run folder."""
    curves = split_curves(records)
    metrics = ("accuracy",) if isinstance(job, Reads) else job.curves
    labels = list(dict.fromkeys(arm for arm, _ in curves))
    names = dict(zip(labels, [CONTROL, *getattr(job, "arms", ())], strict=True))
    lines = result.get("branches") or result.get("runs") or map(_read, result["diagnoses"])
    branches = [
        {"waited": int(curve.updates[-1])}
        | dict(line)
        | {"arm": names[label]}
        | ({"curve": _columns(curve.records, ("update", *metrics))} if metrics else {})
        for line, ((label, _), curve) in zip(lines, curves.items(), strict=True)
    ]
    checks: dict[str, dict[str, Any]] = {}
    for line in result.get("checks", ()):
        checks.setdefault(names[line["arm"]], {})[line["measure"]] = (
            line["treated"],
            line["control"],
        )
    start = result.get("branch_point", {})
    return {
        **{key: config[key] for key in ("title", "device", "versions", "git_commit")},
        **{key: result[key] for key in _OF_THE_RESULT if key in result},
        "labels": {name: label for label, name in names.items()},
        "branch_point": {key: start[key] for key in ("seed", "update", "checksum") if start},
        "branches": branches,
        "checks": checks,
        "verdicts": {
            names[verdict["arm"]]: {key: verdict[key] for key in _OF_A_VERDICT}
            for verdict in result.get("verdicts", ())
        },
        "recipes": {names[line["arm"]]: line for line in result.get("recipes", ())},
    }


def _read(diagnosis: Json) -> dict[str, Any]:
    def one_kind(reads: Json) -> dict[str, Any]:
        names = [name for name in reads["checkpoints"][0] if name != "layers"]
        return {**reads, "checkpoints": _columns(reads["checkpoints"], names)}

    kinds = {kind: one_kind(reads) for kind, reads in diagnosis["reads"].items()}
    return {key: diagnosis[key] for key in _OF_A_DIAGNOSIS} | {"reads": kinds}


def _columns(lines: Sequence[Json], names: Sequence[str]) -> dict[str, list[Any]]:
    def short(value: Any) -> Any:
        return float(f"{value:.4g}") if isinstance(value, float) and math.isfinite(value) else value

    return {name: [short(line.get(name)) for line in lines] for name in names}


def store(folder: RunFolder, job: Job, fields: Mapping[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **fields}, separators=(",", ":"), allow_nan=False)
    folder.write(f"evidence/{job.name}.json", text + "\n")


def stored(folder: RunFolder, jobs: Sequence[Job]) -> dict[str, Digest]:
    """The digests of those jobs that have finished, by name."""
    found = {job.name: folder.read_json(f"evidence/{job.name}.json") for job in jobs}
    return {name: Digest(fields) for name, fields in found.items() if fields}
