"""`pool`: writes one report on many runs, with like tests joined. It needs no JAX."""

import os
import pathlib
from collections.abc import Sequence
from typing import Any

from plateau_jax.api.pooling import Group, Part, as_source, join
from plateau_jax.api.results import RUN_TYPES, BranchTest, Pooled, Run, publish
from plateau_jax.errors import UsageError
from plateau_jax.report.calls import call_of
from plateau_jax.report.reasons import with_reasons
from plateau_jax.store.provenance import provenance
from plateau_jax.store.run_folder import PathLike, RunFolder, default_folder, without_home
from plateau_jax.verdict.conclude import conclude
from plateau_jax.verdict.curves import BranchId, Curve
from plateau_jax.verdict.results import PoolInput, PoolResult


def pool(runs: Sequence[Run[Any] | PathLike], *, out: PathLike | None = None) -> Pooled:
    """Joins the tests that share their settings, and lists other runs apart.

    Tests from five or more seeds join into a verdict across seeds. Otherwise those of one
    checkpoint join, with all their orders. `p_family` counts every arm of a joined test.
    An arm is always judged against the controls that ran in its own jobs.

    Args:
        runs: Runs or their folders, such as those of a job array. They are left as they are.
        out: Where to write. Default: a folder under `runs/`. The same call writes it anew.

    Returns:
        The pool, with a result for each group of tests that could be joined.

    Raises:
        UsageError: If no run can be read. Otherwise such a run is listed, and left out.
    """
    given = [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)
    if not given:
        raise UsageError("Name the runs to report, as in pj.pool(['runs/first', 'runs/second']).")
    opened, left_out = _open_all(given)
    groups, inputs = _sort(opened)
    tests = []
    curves = []
    for number, group in enumerate(groups, 1):
        source = as_source(group)
        tests.append(with_reasons(conclude(source)))
        for branch in tests[-1].branches:
            curve = source.curves[BranchId(branch.arm, branch.order, branch.run, branch.seed)]
            where = {"test": number, "run": without_home(branch.run)}
            where |= {} if branch.seed is None else {"seed": branch.seed}
            curves.append(Curve([record | where for record in curve.records]))

    # The job leaves its runs out, so that a report can be written again when more have finished.
    job = {"kind": "report"}
    if out is None:
        out = default_folder("report", {"runs": sorted(str(run.path.resolve()) for run in opened)})
    folder = RunFolder(out)
    title = "1 run" if len(opened) == 1 else f"{len(opened)} runs"
    config = provenance(call_of("pool", runs=[run.path for run in opened]))
    with folder.claim(job):
        folder.begin(config | {"title": title, "job": job})
        folder.finish(PoolResult(tests, inputs + left_out), curves, publish)
    return Pooled(folder.path)


def _open_all(given: Sequence[Run[Any] | PathLike]) -> tuple[list[Run[Any]], list[PoolInput]]:
    """Opens each run once, and says why any was left out."""
    paths = [pathlib.Path(run.path if isinstance(run, Run) else run) for run in given]
    opened: list[Run[Any]] = []
    left_out = []
    for path in {path.resolve(): path for path in paths}.values():
        try:
            run = RUN_TYPES.get(RunFolder(path).kind, Run)(path)
            _ = run._curves  # which refuses curves that were cut short
            opened.append(run)
        except UsageError as error:
            left_out.append(PoolInput(str(path), kind=None, problem=str(error)))
    if not opened:
        raise UsageError(str(left_out[0].problem))

    others = [run for run in opened if not isinstance(run, Pooled)]
    named = {without_home(str(run.path)) for run in others}
    for run in opened:
        # A glob also finds the earlier report of the same runs, which adds nothing.
        is_report = others and isinstance(run, Pooled) and run.result
        if is_report and any(each.run not in named for each in run.details.inputs):
            problem = "It is a report of other runs. Name those."
            left_out.append(PoolInput(str(run.path), "report", problem=problem))
    return others or opened, left_out


def _sort(runs: Sequence[Run[Any]]) -> tuple[list[Group], list[PoolInput]]:
    """Groups the tests that can be joined, and says what became of each run."""
    tests = [run for run in runs if type(run) is BranchTest and run.result is not None]
    groups = join([Part.of(str(run.path), run.config, run.details, run._curves) for run in tests])
    places = {}
    for number, group in enumerate(groups, 1):
        for part in group.parts:
            places[part.run] = number, group.why_apart if part is group.parts[0] else ""
    inputs = []
    for run in runs:
        name, kind = str(run.path), run.config["job"]["kind"]
        if run.result is None:
            inputs.append(PoolInput(name, kind, problem="It has not finished. Repeat its command."))
        elif name in places:
            number, remark = places[name]
            inputs.append(PoolInput(name, kind, number, remark=remark))
        else:
            has_findings = kind in (
                "train",
                "search",
                "branch_points",
                "branch_loop",
                "judge",
                "report",
            )
            findings = run._summary().findings if has_findings else ()
            inputs.append(PoolInput(name, kind, remark=" ".join(findings)))
    return groups, inputs
