"""The branch test's verdict, on curves that any training loop logged. It needs no JAX."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from plateau_jax.analysis import doubt
from plateau_jax.analysis.curves import Curve, midway_threshold, still_in_retention
from plateau_jax.analysis.endings import BranchResult, caution
from plateau_jax.analysis.rules import MOST_ORDERS, RETENTION, TREATMENT, Branching, Evaluation
from plateau_jax.analysis.start import UNKNOWN, unstuck_controls
from plateau_jax.analysis.verdict import ALPHA, Fixes, Judge, family_note
from plateau_jax.commands import log_folder
from plateau_jax.commands.runs import Judgement, Run
from plateau_jax.errors import UsageError
from plateau_jax.logs import histories
from plateau_jax.logs import histories as branch_point
from plateau_jax.logs.reader import (
    LogOptions,
    Logs,
    Piece,
    Source,
    as_sources,
    choose_control,
    read_logs,
)
from plateau_jax.logs.recorded import Recorded, read_recorded
from plateau_jax.logs.series import read_curves
from plateau_jax.logs.takeoffs import read_takeoffs
from plateau_jax.report import figure, page
from plateau_jax.report.summary import summarise
from plateau_jax.store.run_folder import PathLike, without_home

_FIXES = Fixes(
    more_branches="log more, or check how the runs were named",
    longer_runs="run them for longer",
    retention="train on with the fix off, and pass --retention_from or log a column `phase`",
    longer_retention="train on for longer",
    evener_runs="train them for longer, and evaluate them on the same steps",
    other_rows="seed each branch's data by its order, after loading the checkpoint",
)
_UNCHECKED = (
    "Nothing in the logs speaks against one stuck checkpoint, or a fix that was on at its dose. "
    "They cannot prove either."
)


@dataclasses.dataclass(frozen=True)
class _Evidence:
    """Logs of either kind, ready to be judged. The control's branches come first."""

    watched: list[doubt.Watched]
    retained: set[tuple[str, int]]  # the branches that had a retention check
    found: dict[str, Any]  # fields of the result
    remarks: list[str]
    fixes: Fixes = _FIXES
    frames: Sequence[pd.DataFrame] = ()
    curves: Sequence[Curve] = ()
    undelivered: Mapping[str, str | None] = dataclasses.field(default_factory=dict)  # by arm
    no_test: str | None = None
    retention: int | None = None  # its length


def judge(
    logs: Run | Source | Sequence[Source],
    *,
    metric: str | None = None,
    step: str | None = None,
    control: str | None = None,
    name_pattern: str | None = None,
    percent: bool | None = None,
    branch_at: int | None = None,
    copy_level: float | None = None,
    hold: int | None = None,
    cap: int | None = None,
    retention: int | None = None,
    retention_from: int | None = None,
    retention_floor: float | None = None,
    out: PathLike | None = None,
) -> Judgement:
    """Judges each arm against the control. What is left out is inferred, if there is no doubt.

    Args:
        logs: Files, folders or pandas DataFrames, of curves or of takeoff times; or a run.
        metric: The accuracy that decides takeoff.
        step: The column that counts updates.
        control: The control arm.
        name_pattern: A regular expression with the groups `arm` and `order`, for runs' names.
        percent: Whether accuracies with no percent sign are in percent.
        branch_at: The logged step of the shared checkpoint.
        copy_level: The stuck accuracy. The threshold is midway between it and 1.
        hold: How many evaluations in a row make a takeoff. Default: 3.
        cap: Takeoffs count only for so many updates from the branch point.
        retention: The last so many updates of each log had the fix off.
        retention_from: Or: the logged step after which every branch had it off.
        retention_floor: What a treated branch must end at. Default: 0.95.
        out: Where to write. Default: a folder under `runs/`. The same call writes it anew.

    Raises:
        UsageError: If a file cannot be read, or leaves doubt.
    """
    typed = LogOptions(
        *(metric, step, name_pattern, percent, copy_level, hold, control),
        *(branch_at, cap, retention, retention_from, retention_floor),
    )
    if retention is not None and retention_from is not None:
        raise UsageError(
            "Both --retention and --retention_from say where retention starts. Give one."
        )
    sources = as_sources(logs.path if isinstance(logs, Run) else logs)
    evidence, result, doubtful = _read_and_conclude(sources, typed, drops_doubtful=False)
    if doubtful:
        other = _read_and_conclude(sources, typed, drops_doubtful=True)[1]
        if [v["outcome"] for v in other["verdicts"]] != [v["outcome"] for v in result["verdicts"]]:
            raise UsageError(
                f"The last line of {doubtful[0]} has no line break, so it may have been cut "
                "short, and it decides the verdict. Delete it, or if it is whole, end it with one."
            )
    folder, config = log_folder.describe("judge", sources, typed, out)
    result = without_home(result | {"lines": sum(map(len, evidence.frames))})
    with folder.claim(config["job"]):
        log_folder.begin(folder, config, log_folder.marked(evidence.frames, result))
        drawn = figure.draw(config, evidence.curves, result)
        page.publish(folder, summarise(config, [], result), {"curves": drawn})
        folder.write_json("result.json", result)
    return Judgement(folder.path)


def _read_and_conclude(
    sources: Sequence[Source], typed: LogOptions, *, drops_doubtful: bool
) -> tuple[_Evidence, dict[str, Any], Sequence[str]]:
    """Also returns the files whose last line may have been cut short."""
    logs = read_logs(sources, typed.step, typed.name_pattern, drops_doubtful=drops_doubtful)
    options = typed.beside(logs.own_run)
    logs, recorded = _control_first(logs, options.control), read_recorded(logs)
    if logs.is_takeoff_table:
        evidence = _from_takeoffs(logs, options)
    else:
        _require_retention_flags_fit(logs, typed)
        evidence = _from_curves(logs, options)
    result = _conclude(evidence, recorded, options)
    return evidence, result | {"read": log_folder.account(logs, evidence.remarks)}, logs.doubtful


def _require_retention_flags_fit(logs: Logs, typed: LogOptions) -> None:
    pieces = [piece for each in logs.branches.values() for piece in each]
    has_phases = any(piece.run.in_retention is not None for piece in pieces)
    is_placed = typed.retention is not None or typed.retention_from is not None
    if typed.retention_floor is not None and not (has_phases or is_placed):
        raise UsageError(
            "--retention_floor is for a retention check, and nothing says where that starts. "
            "Pass --retention_from or --retention, or log a column `phase`."
        )


def _control_first(logs: Logs, asked: str | None) -> Logs:
    counts = pd.Series([arm for arm, _ in logs.branches]).value_counts(sort=False)
    if len(counts) < 2:
        raise UsageError(
            f"The logs hold one arm, {counts.index[0]}, and a test needs a treated arm and a "
            "control. Add their files, a column `arm`, or --name_pattern. For one run's curve, "
            "use launch.diagnose."
        )
    control = choose_control(counts.index, asked)
    if counts.max() > MOST_ORDERS:
        raise UsageError(
            f"{counts.idxmax()} has {counts.max():,} branches, and p is computed for at most "
            f"{MOST_ORDERS} an arm. Check which columns name the runs."
        )
    branches = sorted(logs.branches.items(), key=lambda pair: pair[0][0] != control)
    return dataclasses.replace(logs, branches=dict(branches))


def _from_takeoffs(logs: Logs, options: LogOptions) -> _Evidence:
    options.require_for_takeoffs()
    has_finals, level = options.retention_floor is not None, options.copy_level
    endings = read_takeoffs(logs, options.branch_at or 0, options.cap, with_finals=has_finals)
    threshold = None if level is None else midway_threshold(level)
    return _Evidence(
        [doubt.watch_table(ending) for ending in endings],
        set(logs.branches if has_finals else ()),
        {"copy_level": level, "threshold": threshold, "branch_at": options.branch_at or 0},
        remarks=[],
        fixes=_FIXES._replace(retention="add a column `final`, and pass --retention_floor"),
    )


def _from_curves(logs: Logs, options: LogOptions) -> _Evidence:
    metric, logged, remarks = read_curves(logs, options.metric, options.percent)
    control, branch_at, level = next(iter(logged))[0], options.branch_at, options.copy_level
    if branch_at is None:
        branch_at = branch_point.infer_branch_point(logged)
        remarks.append(f"With no --branch_at, updates count from step {branch_at:,}.")
    tables = branch_point.from_branch_point(logged, branch_at)
    branch_point.require_one_origin(tables)
    if level is None:
        level = branch_point.infer_stuck_level(tables, control)
        remarks.append(f"With no --copy_level, the first accuracies stand in: {level:.3f}.")
    threshold, hold = midway_threshold(level), options.hold or Evaluation.hold
    branch_point.require_stuck(logged, branch_at, control, threshold)
    if logs.own_run is None:  # under a slow rate, our own branches may be slow to part
        histories.require_parted(logged, branch_at)
    copies = {} if logs.own_run else histories.find_copies(tables)

    frames, curves, watched, late, lengths = [], [], [], {}, {}
    for (arm, order), table in tables.items():
        is_late = _in_retention(table, options, logs.branches[arm, order])
        treated_until = min(
            table["update"][~is_late].to_numpy().max(initial=0), options.cap or math.inf
        )
        phases = pd.Categorical.from_codes(is_late.to_numpy(np.int8), [TREATMENT, RETENTION])
        frames.append(log_folder.as_frame(table, arm=arm, order=order, phase=phases))
        curves.append(log_folder.as_curve(frames[-1]))
        retained_from = table["update"][~is_late].to_numpy().max(initial=0)
        lengths[arm, order] = int(table["update"].iloc[-1] - retained_from)
        controls = [curve for curve in curves if curve.records[0]["arm"] == control]
        seen = doubt.watch(curves[-1], treated_until, threshold, hold)
        still = still_in_retention(curves[-1], retained_from, controls)
        original = copies.get((arm, order))
        ending = dataclasses.replace(seen.ending, copy_of=original, still_in_retention=still)
        watched.append(seen._replace(ending=ending))
        late[arm, order] = int(is_late.sum()) if is_late.iloc[-1] else 0
    # One look just after the fix went off shows little, unless the controls had no more.
    enough = min(hold, max(count for (arm, _), count in late.items() if arm == control))
    retained, fixes = {b for b, count in late.items() if count >= max(1, enough)}, _FIXES
    if (short := [b for b in late if b not in retained and b[0] != control]) and any(late.values()):
        fix = "the log of {}, order {}, ends too soon after the fix went off".format(*short[0])
        fixes = fixes._replace(retention=f"{fix}, so {fixes.longer_retention}")
    found: dict[str, Any] = {
        "copy_level": level,
        "threshold": threshold,
        "branch_at": branch_at,
        "metric": metric,
    }
    found["level_is_fitted"] = options.copy_level is None
    idle = {
        arm: histories.idle_arm(tables, arm, control) for arm in {a for a, _ in tables} - {control}
    }
    no_test = histories.earlier_takeoff(logged, branch_at, threshold, hold)
    own_result = (logs.own_run and logs.own_run.result()) or {}
    if "branch_point" not in own_result:  # whose levers may have acted before the first evaluation
        no_test = no_test or histories.unshared_start(logged, branch_at, control)
    if own_result.get("branch_point", {}).get("state", UNKNOWN) == UNKNOWN:
        no_test = no_test or unstuck_controls(controls, threshold, hold)
    shortest = min(
        [options.retention or math.inf, *(lengths[b] for b in retained if b[0] != control)]
    )
    length = None if shortest == math.inf else int(shortest)
    return _Evidence(
        watched, retained, found, remarks, fixes, frames, curves, idle, no_test, length
    )


def _in_retention(table: pd.DataFrame, options: LogOptions, pieces: Sequence[Piece]) -> pd.Series:
    logged = table.in_retention.astype(bool)
    if options.retention is not None:
        flag, is_late = "--retention", table.step > table.step.iloc[-1] - options.retention
    elif options.retention_from is not None:
        flag, is_late = "--retention_from", table.step > options.retention_from
    else:
        return logged
    is_disputed = is_late & ~logged & ~table.diverged.iloc[-1]
    if is_disputed.any() and any(piece.run.in_retention is not None for piece in pieces):
        raise UsageError(
            f"By {flag}, the fix was off at step {table.step[is_disputed].iloc[0]}, and the "
            f"column `phase` of {pieces[0].file} says that it was on. Leave the flag out."
        )
    return is_late | logged


def _conclude(evidence: _Evidence, recorded: Recorded, options: LogOptions) -> dict[str, Any]:
    by_arm: dict[str, list[doubt.Watched]] = {}
    for branch in evidence.watched:
        if (original := recorded.copies.get((branch.ending.arm, branch.ending.order))) is not None:
            branch = branch._replace(ending=dataclasses.replace(branch.ending, copy_of=original))
        by_arm.setdefault(branch.ending.arm, []).append(branch)
    (control, controls), *arms = by_arm.items()
    floor = (
        Branching.retention_floor if options.retention_floor is None else options.retention_floor
    )
    shown, verdicts = dict[tuple[str, int], BranchResult](), []
    for arm, branches in arms:
        endings = doubt.with_doubts([*controls, *branches])
        treated = endings[len(controls) :]
        is_checked = all(
            (b.arm, b.order) in evidence.retained for b in treated if b.takeoff is not None
        )
        is_checked &= any((b.arm, b.order) in evidence.retained for b in treated)
        rules = Judge(
            evidence.found["threshold"] or 0,
            floor if is_checked else None,
            len(arms),
            evidence.fixes,
            recorded.no_test.get(arm) or evidence.no_test,
            evidence.retention,
        )
        undelivered = recorded.undelivered.get(arm) or evidence.undelivered.get(arm)
        verdict = rules.verdict(treated, endings[: len(controls)], undelivered)
        gaps = np.concatenate([np.diff(branch.seen) for branch in (*controls, *branches)])
        limits = {"one evaluation interval": float(np.median(gaps))} if gaps.size else {}
        notes = caution(verdict.gain, limits, is_sooner=verdict.p_value <= ALPHA)
        notes = (*recorded.arm_notes.get(arm, ()), *notes)
        verdicts.append(dataclasses.replace(verdict, notes=tuple(dict.fromkeys(notes))))
        shown |= {(b.arm, b.order): b for b in endings if b.doubt or (b.arm, b.order) not in shown}
    has_pass = any(verdict.outcome == "pass" for verdict in verdicts)
    unchecked = [_UNCHECKED] if has_pass and not recorded.is_a_test else []
    notes = (*unchecked, *recorded.notes, *family_note(len(arms)))
    if any(ending.doubt for ending in shown.values()):
        notes += ("Where a log leaves a takeoff in doubt, p counts that against the treatment.",)
    return evidence.found | {
        "control": control,
        "branches": [dataclasses.asdict(ending) for ending in shown.values()],
        "verdicts": [dataclasses.asdict(verdict) for verdict in verdicts],
        "notes": list(dict.fromkeys(notes)),
    }
