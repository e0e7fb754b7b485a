"""`pool`: joins finished tests that share a checkpoint into one result. It needs no JAX."""

import dataclasses
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax.analysis import reasons
from plateau_jax.analysis.conclude import conclude
from plateau_jax.analysis.curves import CONTROL, BranchId, Curve
from plateau_jax.analysis.metric import Metric
from plateau_jax.analysis.results import (
    ArmInfo,
    BranchPoint,
    CheckResult,
    Duplicate,
    PoolInput,
    PoolResult,
    Result,
    RunState,
    Setup,
    Timing,
)
from plateau_jax.analysis.rules import MOST_ORDERS, Branching, Evaluation, Rules
from plateau_jax.analysis.source import Source
from plateau_jax.analysis.states import trusted_state
from plateau_jax.commands.runs import RUN_TYPES, BranchTest, Pooled, Run, write_run
from plateau_jax.errors import UsageError
from plateau_jax.store.provenance import provenance
from plateau_jax.store.run_folder import (
    PathLike,
    RunFolder,
    default_folder,
    differences,
    without_home,
)

# These say what a job ran, where it began or how it was laid out, and not what a branch does.
_UNSHARED = ("arms", "orders", "checkpoint", "first_update", "file", "levers", "preset")
_UNSHARED_SETTINGS = ("baseline.", "plateau.", "test.usual_wait", "test.keep_every", "tile_width")


def pool(runs: Sequence[Run[Any] | PathLike], *, out: PathLike | None = None) -> Pooled:
    """Joins the tests that share a checkpoint and their settings, and lists other runs apart.

    Disjoint orders of an arm join into one verdict, and `p_family` counts every arm of a pool.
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
    for number, parts in enumerate(groups, 1):
        source = _as_source(parts)
        tests.append(conclude(source, parts[0].rules()))
        for branch in tests[-1].branches:
            curve = source.curves[BranchId(branch.arm, branch.order, branch.run)]
            where = {"test": number, "run": without_home(branch.run)}
            curves.append(Curve([record | where for record in curve.records]))

    # The job leaves its runs out, so that a report can be written again when more have finished.
    job = {"kind": "report"}
    if out is None:
        out = default_folder("report", {"runs": sorted(str(run.path.resolve()) for run in opened)})
    folder = RunFolder(out)
    title = "1 run" if len(opened) == 1 else f"{len(opened)} runs"
    config = provenance("report", [str(run.path) for run in opened])
    with folder.claim(job):
        folder.begin(config | {"title": title, "job": job})
        write_run(Pooled(folder.path), PoolResult(tests, inputs + left_out), curves)
    return Pooled(folder.path)


@dataclasses.dataclass(frozen=True)
class _Part:
    """One finished test. Its arms may go by other labels than in its folder."""

    run: str
    config: Mapping[str, Any]
    result: Result
    curves: Mapping[tuple[str, int], Curve]
    code: Mapping[str, str]  # the hash of each arm that has a user's lever

    @property
    def start(self) -> BranchPoint:
        assert self.result.branch_point  # every test that we ran has one
        return self.result.branch_point

    def rules(self) -> Rules:
        def under(prefix: str) -> dict[str, Any]:
            job = self.config["job"]
            return {k.removeprefix(prefix): v for k, v in job.items() if k.startswith(prefix)}

        metric = Metric.of(self.result)
        evaluation = Evaluation(**under("evaluation."))
        test = Branching(**under("test."))
        return Rules.from_settings(metric, evaluation, test, self.result.accumulates)

    def terms(self, beside: "_Part") -> dict[str, Any]:
        """Returns what must be equal for it to join that test."""
        job = self.config["job"]
        terms = {"the checkpoint": self.start.checksum[:10], "its update": self.start.update}
        for name, value in job.items():
            if name not in _UNSHARED and not name.startswith(_UNSHARED_SETTINGS):
                terms[name] = value
        if self.config["source"]["task"]:  # format 1 may hold a hash of code that was all ours
            terms.pop("code", None)
        if self.result.goal is None:  # a loss at the checkpoint rounds differently in each program
            terms["the threshold"] = self.result.threshold
        if job["test.stop"] == "decided":  # its branches were cut short by what its orders showed
            terms["under --stop=decided, the list of orders"] = job["orders"]
        for arm in self.result.arms:
            if arm in beside.result.arms:
                terms[f"the dose of {arm}"] = self.result.doses[arm]
                terms[f"the code of {arm}"] = self.code.get(arm)
        return terms

    def labelled_like(self, others: Sequence["_Part"]) -> "_Part":
        """Gives each arm the label that they gave the same doses, as `muon:lr=3e-4` for `muon`."""
        labels = {CONTROL: CONTROL}
        for arm, doses in self.result.doses.items():
            theirs = [pair for other in others for pair in other.result.doses.items()]
            labels[arm] = next((label for label, same in theirs if same == doses), arm)
        arms = {}
        for arm, info in self.result.arms.items():
            notes = [note.replace(arm, labels[arm]) for note in info.notes]
            arms[labels[arm]] = dataclasses.replace(info, notes=notes)
        result = dataclasses.replace(
            self.result,
            arms=arms,
            doses={labels[arm]: doses for arm, doses in self.result.doses.items()},
            checks=[dataclasses.replace(c, arm=labels[c.arm]) for c in self.result.checks],
        )
        curves = {}
        for (arm, order), curve in self.curves.items():
            records = [record | {"arm": labels[arm]} for record in curve.records]
            curves[labels[arm], order] = Curve(records)
        code = {labels[arm]: hashed for arm, hashed in self.code.items()}
        return _Part(self.run, self.config, result, curves, code)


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


def _sort(runs: Sequence[Run[Any]]) -> tuple[list[list[_Part]], list[PoolInput]]:
    """Groups the tests that can be joined, and says what became of each run."""
    groups: list[list[_Part]] = []
    inputs = []
    for run in runs:
        name, kind = str(run.path), run.config["job"]["kind"]
        if run.result is None:
            inputs.append(PoolInput(name, kind, problem="It has not finished. Repeat its command."))
        elif isinstance(run, BranchTest):
            curves = {(curve.arm, curve.number): curve for curve in run._curves}
            code = run.config["job"].get("levers", {})
            number, remark = _join(_Part(name, run.config, run.details, curves, code), groups)
            inputs.append(PoolInput(name, kind, number, remark=remark))
        else:
            findings = run._summary().findings if kind in ("train", "judge", "report") else ()
            inputs.append(PoolInput(name, kind, remark=" ".join(findings)))
    return groups, inputs


def _join(part: _Part, groups: list[list[_Part]]) -> tuple[int, str]:
    """Adds a test to the first group that it fits, or to a new one.

    Returns:
        The group's number, and for a new group, why the test did not fit the first.
    """
    misfits = []
    for number, group in enumerate(groups, 1):
        relabelled = part.labelled_like(group)
        found = [differences(other.terms(relabelled), relabelled.terms(other)) for other in group]
        if not any(found):
            group.append(relabelled)
            return number, ""
        misfits.append(next(filter(None, found)))
    groups.append([part])
    return len(groups), f"Apart from test 1, since {misfits[0]}." if misfits else ""


def _as_source(parts: Sequence[_Part]) -> Source:
    """Joins tests as if one job had run them. Where they repeat an order, the first counts."""
    arms = dict.fromkeys(arm for part in parts for arm in part.result.arms)
    owners = {arm: _owners(arm, parts) for arm in arms}
    controls, treated = {}, {}
    for arm in arms:
        for order, part in owners[arm].items():
            controls[BranchId(CONTROL, order, part.run)] = part.curves[CONTROL, order]
            treated[BranchId(arm, order, part.run)] = part.curves[arm, order]

    def check(arm: str, *_: Sequence[Curve]) -> list[CheckResult]:
        """Returns the lines of the first job in which the arm failed, or else of the first job."""
        each = [[c for c in p.result.checks if c.arm == arm] for p in owners[arm].values()]
        return next(filter(reasons.failed_check, each), each[0])

    first = parts[0]
    duplicates = _duplicates(parts, owners)
    setup = Setup(
        copy_level=first.result.copy_level,
        shortcut_level=first.result.shortcut_level,
        level_is_fitted=first.result.level_is_fitted,
        metric=first.result.metric,
        goal=first.result.goal,
        arms={arm: _shared_info(arm, list(owners[arm].values())) for arm in arms},
        doses={arm: doses for part in parts for arm, doses in part.result.doses.items()},
        branch_point=first.start,
        fresh_optimizer=first.result.fresh_optimizer,
        has_one_order=any(part.result.has_one_order for part in parts),
        accumulates=first.result.accumulates,
        timing=_total_timing([part.result.timing for part in parts if part.result.timing]),
        title=first.config["title"],
        takeoff_kind=first.config["takeoff_kind"],
        duplicates=duplicates,
    )
    # Each job's note on its number of arms gives way to the pool's.
    outdated = {note for part in parts for note in reasons.family_notes(part.result)}
    return Source(
        curves=dict(sorted(controls.items(), key=lambda pair: pair[0].order)) | treated,
        setup=setup,
        start=_least_certain_start(parts),
        check=check,
        notes=_remarks(parts, duplicates),
        closing_notes=[n for part in parts for n in part.result.notes if n not in outdated],
    )


def _owners(arm: str, parts: Sequence[_Part]) -> dict[int, _Part]:
    """Returns the test that each of the arm's orders is taken from."""
    owners: dict[int, _Part] = {}
    for part in parts:
        for label, order in part.curves:
            if label == arm:
                owners.setdefault(order, part)
    if len(owners) > MOST_ORDERS:
        raise UsageError(
            f"{arm} has {len(owners)} orders, and p is computed for at most {MOST_ORDERS}. "
            "Name fewer runs."
        )
    return dict(sorted(owners.items()))


def _duplicates(
    parts: Sequence[_Part], owners: Mapping[str, Mapping[int, _Part]]
) -> list[Duplicate]:
    duplicates = []
    for arm, by_order in owners.items():
        for part in parts:
            orders = [order for label, order in part.curves if label == arm]
            repeated = [order for order in orders if by_order[order] is not part]
            if repeated:
                duplicates.append(Duplicate(part.run, arm, repeated))
    return duplicates


def _shared_info(arm: str, parts: Sequence[_Part]) -> ArmInfo:
    """Returns what the first test says of an arm, with the notes that hold in every test."""
    first, *rest = [part.result.arms[arm] for part in parts]
    notes = [note for note in first.notes if all(note in other.notes for other in rest)]
    return dataclasses.replace(first, notes=notes)


def _least_certain_start(parts: Sequence[_Part]) -> RunState:
    """Returns the checkpoint's state. Runs of different lengths may have read it differently."""
    is_fitted = parts[0].result.level_is_fitted
    states = [trusted_state(part.start.state, level_is_fitted=is_fitted) for part in parts]
    off_plateau = [state for state in states if state in reasons.OFF_PLATEAU]
    if off_plateau:
        return off_plateau[0]
    return RunState.UNKNOWN if RunState.UNKNOWN in states else states[0]


def _total_timing(timings: Sequence[Timing]) -> Timing:
    return Timing(
        branch_updates=sum(timing.branch_updates for timing in timings),
        train_seconds=sum(timing.train_seconds for timing in timings),
        compile_seconds=sum(timing.compile_seconds for timing in timings),
        resumed_from=[update for timing in timings for update in timing.resumed_from],
    )


def _remarks(parts: Sequence[_Part], duplicates: Sequence[Duplicate]) -> list[str]:
    remarks = []
    for duplicate in duplicates:
        orders = ", ".join(map(str, duplicate.orders))
        remarks.append(
            f"Duplicate: {duplicate.run} repeats {duplicate.arm} on order {orders}. "
            "Only the run named first counts."
        )
    platforms = []
    for part in parts:
        where = {name: part.config[name] for name in ("plateau_jax", "git_commit", "device")}
        platforms.append(where | part.config["versions"])
    changes = next(filter(None, (differences(platforms[0], each) for each in platforms)), "")
    if changes:
        remarks.append(f"The jobs did not all run on the same software and device: {changes}.")
    return remarks
