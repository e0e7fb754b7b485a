"""Opens run folders as Python objects, and writes their reports. Only their weights need JAX."""

from collections.abc import Sequence
from typing import Any

from plateau_jax.api.results.base import Run
from plateau_jax.api.results.baselines import Diagnosis, Heads, TrainRun
from plateau_jax.api.results.tests import (
    BranchPoints,
    BranchTest,
    Judgement,
    LoopTest,
    Pooled,
    Search,
)
from plateau_jax.store.run_folder import RunFolder
from plateau_jax.verdict.curves import Curve

# By the `kind` in a folder's job.
RUN_TYPES: dict[str, type[Run[Any]]] = {
    "train": TrainRun,
    "branch_test": BranchTest,
    "search": Search,
    "branch_points": BranchPoints,
    "branch_loop": LoopTest,
    "judge": Judgement,
    "report": Pooled,
    "diagnose": Diagnosis,
    "heads": Heads,
}


def publish(folder: RunFolder, result: dict[str, Any], curves: Sequence[Curve]) -> None:
    """Writes the figures and the page of a result that is about to be stored."""
    publish_as(RUN_TYPES[folder.kind], folder, result, curves)


def publish_as(
    kind: type[Run[Any]], folder: RunFolder, result: dict[str, Any], curves: Sequence[Curve]
) -> None:
    run = kind(folder.path)
    run.result, run._curves = result, list(curves)
    run._publish()
