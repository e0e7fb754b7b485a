"""The jobs that the post's studies run, and the evidence that is kept of each.

Studies that name the same job share it. A job's evidence is a few kB of JSON, from which every
claim and figure can be worked out again.
"""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from plateau_jax.config import parse_value
from plateau_jax.report.text import Json
from plateau_jax.store.formats import from_json
from plateau_jax.verdict.curves import CONTROL, Record, split_curves
from plateau_jax.verdict.results import BranchResult

_CONFIG_FIELDS = ("title", "device", "versions", "git_commit")
_RESULT_FIELDS = ("copy_level", "threshold", "updates", "timing")
_START_FIELDS = ("seed", "update", "checksum")
_VERDICT_FIELDS = (
    *("outcome", "reason", "separated", "retained", "p_value", "gain", "finals"),
    *("reading", "speedup", "confidence", "no_test"),
)
_DIAGNOSIS_FIELDS = ("seed", "state", "plateau_start", "takeoff", "slow_half", "update")


class Scale(TypedDict, total=False):
    """The sizes of a preset. A job's settings and doses refer to them, as in `{2*width}`."""

    rate: float  # the learning rate
    width: int
    head: int  # the size of one attention head
    wait: int  # about how long a control waits
    cap: int
    branch_at: int
    updates: int  # the baseline's length
    ramp: int  # MQAR: updates between the default length ramp's steps
    verbatim: int  # graded: the verbatim stage's length
    properties: int  # graded
    words: int  # graded: words for each property


def scaled(text: str, scale: Mapping[str, Any]) -> str:
    """Replaces each `{factor*size}` in the text with its value."""

    def product(match: re.Match[str]) -> str:
        size = scale[match[2]]
        value = float(match[1]) * size
        return str(round(value)) if isinstance(size, int) else f"{value:.6g}"

    return re.sub(r"\{([\d.]+)\*(\w+)\}", product, text)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _TrainingJob:
    """A job that trains.

    Attributes:
        arms: Each arm as it would be typed, under the name that the claims use for it.
        settings: Changes to the preset, by dotted path.
        curves: The metrics whose whole curves are kept as evidence.
    """

    arms: Mapping[str, str] = dataclasses.field(default_factory=dict)
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    curves: tuple[str, ...] = ()

    def arms_at(self, scale: Scale) -> list[str]:
        return [scaled(arm, scale) for arm in self.arms.values()]

    def settings_at(self, scale: Scale) -> dict[str, Any]:
        return {path: parse_value(scaled(text, scale)) for path, text in self.settings.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class Seeds(_TrainingJob):
    """A job that trains seeds 1 to `count` from scratch.

    One that `has_muon` trains as the arm `muon` would, and spares the cost of a control.
    """

    name: str
    task: str
    count: int
    has_muon: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class StartingPoint:
    """A baseline's checkpoint on the plateau, at the update `at` or else before it."""

    name: str
    baseline: Seeds
    at: str = "{1*branch_at}"
    lends: bool = False  # whether to keep the later checkpoint that `swap_half` borrows, too


@dataclasses.dataclass(frozen=True, eq=False)
class Test(_TrainingJob):
    """A job that runs a branch test on three data orders, as the post does.

    At `small`, where it is cheap, one that `is_of_a_fix` runs across seeds instead.
    """

    name: str
    start: StartingPoint
    is_of_a_fix: bool = True

    @property
    def baseline(self) -> Seeds:
        return self.start.baseline


@dataclasses.dataclass(frozen=True, eq=False)
class Reads:
    """A job that diagnoses every checkpoint of a baseline."""

    name: str
    baseline: Seeds


Job = Seeds | Test | Reads

# The post restarts every branch's optimizer wherever an arm brings a new one.
RESTART = {"test.fresh_optimizer": "true"}

MQAR = Seeds("mqar_seeds", "mqar", 8, curves=("accuracy", "loss"))
GRADED = Seeds("graded_seeds", "graded", 3, curves=("accuracy", "verbatim_accuracy"))
MQAR_START = StartingPoint("mqar", MQAR, lends=True)
GRADED_START = StartingPoint("graded", GRADED)


def origin_of(job: Job) -> Seeds:
    """Returns the job that trains this job's weights from scratch, which may be itself."""
    return job if isinstance(job, Seeds) else job.baseline


@dataclasses.dataclass(frozen=True)
class Digest:
    """The evidence of one job. Its arms have the names that the claims use, whatever the doses."""

    fields: Json

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    @property
    def seeds(self) -> int:
        """How many seeds a test across seeds has. Any other job has 0."""
        return len(self.fields.get("starts", ()))

    def branches(self, arm: str = CONTROL) -> list[Json]:
        """Returns the arm's branches, or its seeds in a job from scratch."""
        return [branch for branch in self["branches"] if branch["arm"] == arm]

    def endings(self, arm: str = CONTROL) -> list[BranchResult]:
        """Returns how the arm's branches of a test ended."""
        return [from_json(BranchResult, branch) for branch in self.branches(arm)]

    def check(self, arm: str, measure: str) -> tuple[float, float]:
        """Returns what a manipulation check measured on the arm, and on the control."""
        treated, control = self["checks"][arm][measure]
        return treated, control

    def count_takeoffs(self, arm: str = CONTROL) -> int:
        """Counts the arm's branches that took off."""
        return sum(bool(branch["takeoff"]) for branch in self.branches(arm))

    def list_takeoffs(self, arm: str = CONTROL) -> str:
        """Lists the arm's takeoffs, as in "1,500; >4,000; diverged". Across seeds, counts them."""
        if self.seeds:
            return f"{self.count_takeoffs(arm)} of {self.seeds} took off"
        words = []
        for branch in self.branches(arm):
            if branch["takeoff"] is not None:
                words.append(f"{branch['takeoff']:,}")
            elif branch["status"] == "diverged":
                words.append("diverged")
            else:
                words.append(f">{branch['waited']:,}")
        return "; ".join(words)


def value_at(curve: Json, metric: str, update: float) -> float:
    """Interpolates a metric of a kept curve at an update."""
    return float(np.interp(update, curve["update"], np.array(curve[metric], float)))


def values_between(curve: Json, metric: str, first: float, last: float) -> np.ndarray:
    """Returns a metric of a kept curve from the update `first` to `last`, both included."""
    updates = np.array(curve["update"])
    return np.array(curve[metric], float)[(first <= updates) & (updates <= last)]


def condense(job: Job, config: Json, records: Sequence[Record], result: Json) -> dict[str, Any]:
    """Returns the fields of a digest, given the files of the job's run folder."""
    curves = split_curves(records)
    labels = list(dict.fromkeys(label for label, _ in curves))
    arms = () if isinstance(job, Reads) else job.arms
    name_of = dict(zip(labels, [CONTROL, *arms], strict=True))

    metrics = ("accuracy",) if isinstance(job, Reads) else job.curves
    endings = result.get("branches") or result.get("runs")
    if not endings:
        endings = [_condense_diagnosis(diagnosis) for diagnosis in result["diagnoses"]]
    branches = []
    for ending, ((label, _), curve) in zip(endings, curves.items(), strict=True):
        branch = {"waited": int(curve.updates[-1]), **ending, "arm": name_of[label]}
        if metrics:
            branch["curve"] = _columns(curve.records, ("update", *metrics))
        branches.append(branch)

    checks: dict[str, dict[str, Any]] = {}
    for check in result.get("checks", ()):
        measures = checks.setdefault(name_of[check["arm"]], {})
        measures[check["measure"]] = (check["treated"], check["control"])
    verdicts = {}
    for verdict in result.get("verdicts", ()):
        verdicts[name_of[verdict["arm"]]] = _pick(verdict, _VERDICT_FIELDS)
    start = result.get("branch_point")
    return {
        **_pick(config, _CONFIG_FIELDS),
        **{key: result[key] for key in _RESULT_FIELDS if key in result},
        "labels": {name: label for label, name in name_of.items()},
        "branch_point": _pick(start, _START_FIELDS) if start else {},
        "starts": [_pick(each["point"], _START_FIELDS) for each in result.get("starts", ())],
        "branches": branches,
        "checks": checks,
        "verdicts": verdicts,
        "recipes": {name_of[recipe["arm"]]: recipe for recipe in result.get("recipes", ())},
    }


def _condense_diagnosis(diagnosis: Json) -> dict[str, Any]:
    """Returns one seed's diagnosis, with the reads of the chosen layer alone."""
    reads_by_kind = {}
    for kind, reads in diagnosis["reads"].items():
        names = [
            name
            for name in reads["checkpoints"][0]
            if not name.endswith(("layers", "_layer", "_head"))
        ]
        reads_by_kind[kind] = {**reads, "checkpoints": _columns(reads["checkpoints"], names)}
    return _pick(diagnosis, _DIAGNOSIS_FIELDS) | {"reads": reads_by_kind}


def _pick(fields: Json, names: Sequence[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names}


def _columns(rows: Sequence[Json], names: Sequence[str]) -> dict[str, list[Any]]:
    """Turns rows into columns, and rounds them to four digits."""
    columns = {}
    for name in names:
        columns[name] = [_rounded(row.get(name)) for row in rows]
    return columns


def _rounded(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) and math.isfinite(value) else value
