"""Many runs in one report, such as a job array's. It needs no JAX."""

import dataclasses
import os
import pathlib
from collections.abc import Sequence
from typing import Any

from plateau_jax.analysis.curves import CONTROL, split_curves
from plateau_jax.analysis.pooling import Part, Pool
from plateau_jax.analysis.rules import MOST_ORDERS
from plateau_jax.analysis.verdict import confirming, family_note
from plateau_jax.commands.provenance import provenance
from plateau_jax.commands.runs import Pooled, Run, finish, load
from plateau_jax.errors import UsageError
from plateau_jax.store.run_folder import (
    PathLike,
    RunFolder,
    default_folder,
    differences,
    without_home,
)

_SHARED = ("copy_level", "shortcut_level", "level_is_fitted", "threshold", "fresh_optimizer")


def pool(runs: Sequence[Run | PathLike], *, out: PathLike | None = None) -> Pooled:
    """Joins the tests that share a checkpoint and their settings, and tabulates the others apart.

    Disjoint orders of an arm join into one verdict, and `p_family` counts every arm of a pool.

    Args:
        runs: Runs or their folders, which are left as they are.
        out: Where to write. Default: a folder under `runs/`. The same call writes it anew.

    Raises:
        UsageError: If none can be read. Otherwise such a one is listed, and left out.
    """
    given = [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)
    if not given:
        raise UsageError(
            "Name the runs to report, as in: python -m launch.report runs/screen/test_*"
        )
    paths = (pathlib.Path(run.path if isinstance(run, Run) else run) for run in given)
    opened, unread = list[Run](), []
    for path in {path.resolve(): path for path in paths}.values():
        try:
            opened.append(_open(path))
        except UsageError as error:
            unread.append({"run": str(path), "kind": None, "test": None, "problem": str(error)})
    if not opened:
        raise UsageError(str(unread[0]["problem"]))
    reports = [run for run in opened if isinstance(run, Pooled)]
    if len(reports) < len(opened):
        opened = [run for run in opened if run not in reports]
        named = {without_home(str(run.path)) for run in opened}
        for run in reports:  # a glob gives the earlier report of the same runs, which adds nothing
            if any(line["run"] not in named for line in (run.result or {}).get("inputs", ())):
                problem = "It is a report of other runs. Name those."
                unread.append(
                    {"run": str(run.path), "kind": "report", "test": None, "problem": problem}
                )
    pools, lines = _sort(opened)
    tests = [_conclude(each) for each in pools]
    # The job leaves its runs out, so that a report can be written again when more have finished.
    job, names = {"kind": "report"}, sorted(str(run.path.resolve()) for run in opened)
    folder = RunFolder(default_folder("report", {"runs": names}) if out is None else out)
    title = f"{len(opened)} run{'s' if opened[1:] else ''}"
    with folder.claim(job):
        (folder.path / "result.json").unlink(missing_ok=True)
        folder.write_json(
            "config.json",
            provenance("report", [str(run.path) for run in opened]) | {"title": title, "job": job},
        )
        folder.write_records(
            record | {"test": number, "run": without_home(ending["run"])}
            for number, each in enumerate(pools, 1)
            for ending, curve in each.branches()
            for record in curve.records
        )
        result = (tests[0] if len(tests) == 1 else {}) | {"tests": tests, "inputs": lines + unread}
        finish(folder, result)
    return Pooled(folder.path)


def _sort(runs: Sequence[Run]) -> tuple[list[Pool], list[dict[str, Any]]]:
    """The pools, and for each run, which it went to or why it went to none."""
    groups, lines = list[list[Part]](), []
    for run in runs:
        line: dict[str, Any] = {"run": str(run.path), "kind": run.config["job"]["kind"]}
        lines.append(line)
        if run.result is None:
            line |= {"test": None, "problem": "It has not finished. Repeat its command."}
            continue
        if line["kind"] != "branch_test":
            remark = " ".join(run._summary().findings) if line["kind"] != "diagnose" else ""
            line |= {"test": None, "remark": remark}
            continue
        part = Part(line["run"], run.config, run.result, split_curves(run._records))
        reasons = [_mismatch(group, part.spelled_like(group)) for group in groups]
        if "" not in reasons:
            groups.append([])
        index = [*reasons, ""].index("")
        remark = f"Apart from test 1, since {reasons[0]}." if index and not groups[index] else ""
        line |= {"test": index + 1, "remark": remark}
        groups[index].append(part.spelled_like(groups[index]))
    return [Pool(group) for group in groups], lines


def _open(path: pathlib.Path) -> Run:
    run: Run = load(path)
    _ = run._records  # which refuses curves that were cut short
    return run


def _mismatch(group: Sequence[Part], part: Part) -> str:
    each = (differences(other.terms(part), part.terms(other)) for other in group)
    return next(filter(None, each), "")


def _conclude(pool: Pool) -> dict[str, Any]:
    """What one job of all these arms and orders would have as its result."""
    first, results = pool.parts[0], [part.result for part in pool.parts]
    fresh = 1 + max(order for part in pool.parts for _, order in part.curves)
    verdicts = []
    for arm in pool.arms:
        if (orders := len(pool.sources(arm))) > MOST_ORDERS:
            raise UsageError(
                f"{arm} has {orders} orders, and p is computed for at most {MOST_ORDERS}. "
                "Name fewer runs."
            )
        verdict = confirming(pool.verdict(arm), pool.record(arm)["command"], orders, fresh)
        verdicts.append(dataclasses.asdict(verdict))
    branches, duplicates = [ending for ending, _ in pool.branches()], list(pool.duplicates())
    timing = {name: [r["timing"][name] for r in results] for name in first.result["timing"]}
    own_notes = {note for result in results for note in family_note(len(result["arms"]))}
    notes = [note for result in results for note in result["notes"] if note not in own_notes]
    return {name: first.result[name] for name in (*_SHARED, "branch_point")} | {
        "title": first.config["title"],
        "takeoff_kind": first.config["takeoff_kind"],
        "doses": {arm: dose for result in results for arm, dose in result["doses"].items()},
        "branches": branches,
        "checks": [line for arm in pool.arms for line in pool.checks(arm)],
        "verdicts": verdicts,
        "duplicates": duplicates,
        "notes": [
            *_remarks(pool, branches, duplicates),
            *family_note(len(pool.arms)),
            *dict.fromkeys(notes),
        ],
        "timing": {k: sum(v, [] if k == "resumed_from" else 0) for k, v in timing.items()},
    }


def _remarks(pool: Pool, branches: Sequence[Any], duplicates: Sequence[Any]) -> list[str]:
    remarks = [
        f"Duplicate: {d['run']} repeats {d['arm']} on order {', '.join(map(str, d['orders']))}. "
        "Only the run named first counts."
        for d in duplicates
    ]
    controls = [branch["order"] for branch in branches if branch["arm"] == CONTROL]
    if len(set(controls)) < len(controls):
        remarks.append(
            "The controls of one order ended differently in different jobs, whose programs round "
            "differently. Each arm is judged against those of its own job."
        )
    where = [
        {name: part.config[name] for name in ("plateau_jax", "git_commit", "device")}
        | part.config["versions"]
        for part in pool.parts
    ]
    if changes := next(filter(None, (differences(where[0], each) for each in where)), ""):
        remarks.append(f"The jobs did not all run on the same software and device: {changes}.")
    return remarks
