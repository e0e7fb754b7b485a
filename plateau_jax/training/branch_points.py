"""A test from several checkpoints of one run. Each has an ordinary test, in a folder of its own."""

import dataclasses
import os
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from plateau_jax.errors import UsageError, spell_argument
from plateau_jax.report.calls import changed
from plateau_jax.store.provenance import provenance
from plateau_jax.store.run_folder import PathLike, Publisher, RunFolder, default_folder, fingerprint
from plateau_jax.training import jobs
from plateau_jax.training.catalogue import Catalogue
from plateau_jax.training.seed_starts import is_stuck
from plateau_jax.training.spec import Spec
from plateau_jax.verdict.results import BranchPointsResult, Result, RunState


def expand(checkpoint: Any) -> list[Any]:
    """Turns `RUN:update=300/1000` into a name for each update. Anything else stays as it is."""
    is_name = isinstance(checkpoint, str | os.PathLike) and not pathlib.Path(checkpoint).exists()
    listed = is_name and re.fullmatch(r"(.+[:,] *update=)(\d+(?:/\d+)+)(,.*|)", str(checkpoint))
    if not listed:
        return [checkpoint]
    return [f"{listed[1]}{update}{listed[3]}" for update in listed[2].split("/")]


def arrange(specs: Sequence[Spec], out: PathLike | None) -> tuple[RunFolder, list[Spec]]:
    """Checks that the tests belong together. Returns their folder, and them inside it, in order."""
    starts = [spec.starts[0] for spec in specs]
    runs = {start.seed and (start.run.resolve(), start.seed) for start in starts}
    if len(runs) > 1 or len({start.update for start in starts}) < len(starts):
        raise UsageError(
            "Several checkpoints must be different updates of one seed, as in "
            f"{spell_argument('checkpoint', 'RUN:seed=1,update=500/1000')}, and these are "
            f"{', '.join(map(str, starts))}. For one from each seed, pass "
            f"{spell_argument('across', 'seeds')}."
        )
    for start in starts:
        if not is_stuck(start) and start.state != RunState.UNKNOWN:
            raise UsageError(
                f"Cannot branch from {start}: {start.reason}. "
                f"{Catalogue(start.run).offer(start.seed)}"
            )
    ordered = sorted(specs, key=lambda spec: spec.starts[0].update)
    name = "-".join(specs[0].job["arms"])
    folder = RunFolder(default_folder(name, _job(ordered)) if out is None else out)
    folder.check(_job(ordered))
    return folder, [
        dataclasses.replace(spec, folder=folder.branch_point_test(spec.starts[0].update))
        for spec in ordered
    ]


def run_each(
    folder: RunFolder, specs: Sequence[Spec], run: Callable[[Spec], None], publish: Publisher
) -> None:
    """Runs or resumes each test in turn, and then writes their joint result."""
    job = _job(specs)
    with folder.claim(job):
        if folder.is_finished:
            return
        names = [str(spec.starts[0]) for spec in specs]
        config = provenance(changed(specs[0].call, checkpoint=names))
        folder.begin(config | {"title": jobs.title(specs[0].experiment), "job": job})
        tests, verdicts = [], []
        for spec, update in zip(specs, job["updates"], strict=True):
            run(spec)
            test = spec.folder.result(Result)
            assert test
            tests.append(test)
            verdicts += [dataclasses.replace(each, branch_at=update) for each in test.verdicts]
        folder.finish(BranchPointsResult(tests, verdicts), None, publish)


def _job(specs: Sequence[Spec]) -> dict[str, Any]:
    """Returns the settings that the tests share, and a hash of the checkpoints that they do not."""
    shared = {key: value for key, value in specs[0].job.items() if key != "first_update"}
    return shared | {
        "kind": "branch_points",
        "updates": [spec.starts[0].update for spec in specs],
        "checkpoint": fingerprint({"each": [spec.job["checkpoint"] for spec in specs]}),
    }
