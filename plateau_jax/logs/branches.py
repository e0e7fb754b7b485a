"""Logs as a source of curves: a test's branches and rules, and what speaks against a test."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from plateau_jax.analysis.states import trusted_state
from plateau_jax.errors import UsageError, spell_argument, spell_command
from plateau_jax.logs import columns, goals, histories
from plateau_jax.logs.reader import LogOptions, Logs, Piece, choose_control
from plateau_jax.logs.series import read_curves
from plateau_jax.logs.takeoffs import read_takeoffs
from plateau_jax.store.run_folder import TEST_KINDS, RunFolder
from plateau_jax.verdict.curves import (
    NO_TEST,
    NOT_DELIVERED,
    RETENTION,
    TREATMENT,
    BranchId,
    Columns,
    Curve,
)
from plateau_jax.verdict.metric import LoggedMetric, Metric, falls_by_name
from plateau_jax.verdict.results import Account, ArmInfo, FileAccount, Origin, Result, Setup
from plateau_jax.verdict.rules import MOST_ORDERS, Rules
from plateau_jax.verdict.source import Source


def as_test(logs: Logs, typed: LogOptions) -> Source:
    """Returns the test that these logs hold. Options that were not typed are inferred."""
    options = with_recorded_rules(typed, logs.own_run)
    logs, control = _control_first(logs, options.control)
    own = _own_test(logs)
    if logs.is_takeoff_table:
        source = _from_takeoffs(logs, options, control)
    else:
        _require_retention_start(logs, typed)
        source = _from_curves(logs, options, control, own)
    return _with_recorded_findings(source, logs, own)


def with_recorded_rules(options: LogOptions, own_run: RunFolder | None) -> LogOptions:
    """Fills in the rules that a run of ours recorded, so that its curves are judged by them."""
    if own_run is None:
        return options
    config = own_run.require_config()
    result = own_run.read_json("result.json") or {}  # of any kind
    recorded = _recorded_metric(options, config, result)
    if own_run.kind == "branch_test":
        recorded["branch_at"] = 0
        for path in ("evaluation.hold", "test.cap", "test.retention_floor"):
            recorded[path.partition(".")[2]] = config["experiment"][path]
    elif own_run.kind in ("branch_loop", "judge"):
        recorded["branch_at"] = 0
        for name in ("hold", "cap", "retention_floor", "control"):
            recorded[name] = config["job"][name]
    if options.metric and recorded.get("metric") not in (None, options.metric):
        recorded.pop("retention_floor", None)
    missing = {name: value for name, value in recorded.items() if getattr(options, name) is None}
    return dataclasses.replace(options, **missing)


def _recorded_metric(
    options: LogOptions, config: Mapping[str, Any], result: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the name and the levels of a run's metric. They do not hold for another metric."""
    experiment = config.get("experiment", {})
    goal = result.get("goal", experiment.get("metric.goal"))
    level = result.get("copy_level")
    recorded: dict[str, Any] = {}
    if goal is None:
        if options.metric and falls_by_name(options.metric):
            return {"metric": "accuracy"}
        if config["job"]["kind"] == "branch_test" and "threshold" in result:
            level = 2 * result["threshold"] - 1  # some tasks set it by the checkpoint's accuracy
        recorded["copy_level"] = level
    else:
        name = recorded["metric"] = result.get("metric", experiment.get("metric"))
        if options.metric not in (None, name):
            return recorded
        recorded["goal"] = goal
        recorded["copy_level" if Metric(name, goal).is_accuracy else "stuck"] = level
    if options.goal is None and options.copy_level is None and options.metric is None:
        recorded["threshold"] = config["job"].get("threshold")
    return recorded


def as_curve(table: pd.DataFrame, metric: LoggedMetric, **labels: Any) -> Curve:
    """Returns a branch's rows as a curve. `labels` are its first columns, such as `arm`."""
    arrays = {}
    for name, label in labels.items():
        if np.isscalar(label):  # one byte a row
            label = pd.Categorical.from_codes(np.zeros(len(table), np.int8), [label])
        arrays[name] = label
    arrays["update"] = table["update"].values
    arrays[metric.column] = table.value.values
    for name in table.columns.drop(["step", "in_retention", "value"]):
        arrays.setdefault(name, table[name].values)
    return Curve(Columns(arrays))


def account_for(logs: Logs, remarks: Sequence[str] = ()) -> Account:
    """Returns how each file was read, and which branches it gave."""
    held: dict[str, dict[str, list[int]]] = {file: {} for file in logs.accounts}
    for (arm, order), pieces in logs.branches.items():
        for file in dict.fromkeys(piece.file for piece in pieces):
            held[file].setdefault(arm, []).append(order)
    files = [FileAccount(file, how, held[file]) for file, how in logs.accounts.items()]
    return Account(files, remarks)


def _control_first(logs: Logs, asked: str | None) -> tuple[Logs, str]:
    counts = pd.Series([arm for arm, _ in logs.branches]).value_counts(sort=False)
    if len(counts) < 2:
        raise UsageError(
            f"The logs hold one arm, {counts.index[0]}, and a test needs a treated arm and a "
            f"control. Add their files, a column `arm`, or {spell_argument('name_pattern')}. For "
            f"one run's curve, use {spell_command('diagnose')}."
        )
    control = choose_control(counts.index, asked)
    if counts.max() > MOST_ORDERS:
        raise UsageError(
            f"{counts.idxmax()} has {counts.max():,} branches, and p is computed for at most "
            f"{MOST_ORDERS} an arm. Check which columns name the runs."
        )
    branches = sorted(logs.branches.items(), key=lambda pair: pair[0][0] != control)
    return dataclasses.replace(logs, branches=dict(branches)), control


def _own_test(logs: Logs) -> Result | None:
    """Returns the result of the run that these logs are from, if that is a test of ours."""
    run = logs.own_run
    if run is None and logs.own_runs > 1:
        raise UsageError(
            "These are several of our own runs, which may not share a checkpoint or their "
            f"settings. Join them with {spell_command('pool')}."
        )
    if run and run.kind == "report":
        raise UsageError(
            f"{run.path} is a pool, whose arms each have the controls of their own jobs. "
            "It has its verdicts: judge one of its runs instead."
        )
    own = run.result(Result) if run and run.kind in TEST_KINDS else None
    if run and own and own.starts:
        raise UsageError(
            f"{run.path} is a test across seeds. Each seed has its own threshold, and the test "
            "chose when to stop by them, so it cannot be judged by other rules. Its report has "
            "its verdicts. For other rules, run it again with those."
        )
    return own


def _from_takeoffs(logs: Logs, options: LogOptions, control: str) -> Source:
    options.require_for_takeoffs()
    branch_at = options.branch_at or 0
    has_finals = options.retention_floor is not None
    endings = read_takeoffs(logs, branch_at, options.cap, with_finals=has_finals)
    setup = Setup(
        copy_level=options.copy_level,
        control=control,
        arms={ending.arm: ArmInfo() for ending in endings if ending.arm != control},
        branch_at=branch_at,
        read=account_for(logs),
        rules=Rules(
            Metric.accuracy(options.copy_level),
            retention=None if has_finals else 0,
            retention_floor=options.retention_floor or 0.0,
        ),
        origin=Origin.TABLE,
        has_orders=all("order" in piece.run.labels for piece in logs.pieces),
    )
    return Source({}, setup, table={BranchId(each.arm, each.order): each for each in endings})


def _from_curves(logs: Logs, options: LogOptions, control: str, own: Result | None) -> Source:
    logged_metric, logged, remarks = read_curves(logs, options)
    branch_at = options.branch_at
    if branch_at is None:
        branch_at = histories.infer_branch_point(logged)
        remarks.append(f"With no --branch_at, updates count from step {branch_at:,}.")
    tables = histories.from_branch_point(logged, branch_at)
    histories.require_one_origin(tables)
    level = options.stuck if options.copy_level is None else options.copy_level
    metric, inferred = goals.metric_of_test(tables, control, logged_metric, level)
    remarks += inferred
    hold = options.hold or Rules.hold
    histories.require_stuck(logged, branch_at, control, metric)
    if logs.own_run is None:  # under a slow rate, our own branches may be slow to part
        histories.require_parted(logged, branch_at)

    curves = {}
    for (arm, order), table in tables.items():
        is_late = _in_retention(table, options, logs.branches[arm, order])
        phases = pd.Categorical.from_codes(is_late.to_numpy(np.int8), [TREATMENT, RETENTION])
        curves[BranchId(arm, order)] = as_curve(
            table, logged_metric, arm=arm, order=order, phase=phases
        )

    no_test = histories.earlier_takeoff(logged, branch_at, metric, hold)
    if not (own and own.branch_point):  # whose levers may have acted before the first evaluation
        no_test = no_test or histories.unshared_start(logged, branch_at, control, metric)
    floor = metric.usual_floor if options.retention_floor is None else options.retention_floor
    setup = Setup(
        copy_level=metric.stuck,
        level_is_fitted=options.copy_level is None,
        control=control,
        arms={arm: ArmInfo(no_test=no_test) for arm, _ in tables if arm != control},
        accumulates=own.accumulates if own else 1,
        branch_at=branch_at,
        metric=logged_metric.name,
        goal=metric.goal if metric.is_stated else None,
        read=account_for(logs, remarks),
        rules=Rules(
            metric, hold, cap=options.cap, retention=options.retention, retention_floor=floor
        ),
        origin=Origin.LOGS,
    )
    return Source(curves, setup)


def _require_retention_start(logs: Logs, typed: LogOptions) -> None:
    has_phases = any(_has_phases(pieces) for pieces in logs.branches.values())
    is_placed = typed.retention is not None or typed.retention_from is not None
    if typed.retention_floor is not None and not (has_phases or is_placed):
        raise UsageError(
            f"{spell_argument('retention_floor')} is for a retention check, and nothing says where "
            f"that starts. Pass {spell_argument('retention_from')} or "
            f"{spell_argument('retention')}, or log a column `phase`."
        )


def _has_phases(pieces: Sequence[Piece]) -> bool:
    return any(piece.run.in_retention is not None for piece in pieces)


def _in_retention(table: pd.DataFrame, options: LogOptions, pieces: Sequence[Piece]) -> pd.Series:
    """Marks the rows at which the fix was off."""
    logged = table.in_retention.astype(bool)
    if options.retention is not None:
        option, is_late = "retention", table.step > table.step.iloc[-1] - options.retention
    elif options.retention_from is not None:
        option, is_late = "retention_from", table.step > options.retention_from
    else:
        return logged
    is_disputed = is_late & ~logged & ~table.diverged.iloc[-1]
    if is_disputed.any() and _has_phases(pieces):
        raise UsageError(
            f"By {spell_argument(option)}, the fix was off at step "
            f"{table.step[is_disputed].iloc[0]}, and the column `phase` of {pieces[0].file} says "
            "that it was on. Leave the flag out."
        )
    return is_late | logged


def _with_recorded_findings(source: Source, logs: Logs, own: Result | None) -> Source:
    """Adds what a run of ours found beside its curves, which holds when they are judged again."""
    kind = logs.own_run.kind if logs.own_run else None
    never_a_test = None
    if kind in ("train", "diagnose"):
        never_a_test = "its seeds share no checkpoint; use launch.branch_test"
    elif kind and own is None:
        never_a_test = "it has not finished, so its levers were not checked"
    not_delivered = {branch.arm: why for branch, why in _marks(logs, NOT_DELIVERED).items()}
    no_test = {branch.arm: why for branch, why in _marks(logs, NO_TEST).items()}
    notes = {verdict.arm: verdict.notes for verdict in own.verdicts} if own else {}
    arms = {}
    for arm, info in source.setup.arms.items():
        arms[arm] = ArmInfo(
            notes=notes.get(arm, ()),
            not_delivered=not_delivered.get(arm) or info.not_delivered,
            no_test=never_a_test or no_test.get(arm) or info.no_test,
        )
    start = source.setup.start
    if own and own.branch_point:
        start = trusted_state(own.branch_point.state, level_is_fitted=own.level_is_fitted)
    stored = logs.own_run and logs.own_run.read_json("result.json")  # of any kind
    setup = dataclasses.replace(source.setup, arms=arms, start=start)
    return dataclasses.replace(source, setup=setup, notes=stored.get("notes", ()) if stored else ())


def _marks(logs: Logs, column: str) -> dict[BranchId, str]:
    """Returns, for each branch, the first thing that this column says."""
    marks = {}
    for (arm, order), pieces in logs.branches.items():
        for _, run in pieces:
            for name in columns.find_all(run.metrics, [column]):
                said = [text for text in columns.labels(run.metrics[name]).unique() if text]
                if said and said[0].casefold() not in ("false", "no"):
                    marks[BranchId(arm, order)] = said[0]
    return marks
