"""Logs as a source of curves: a test's branches and rules, and what speaks against a test."""

import collections
import dataclasses

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError, spell_argument, spell_command, unknown
from plateau_jax.logs import goals, histories, takeoffs
from plateau_jax.logs.curves import as_curve, read_curves
from plateau_jax.logs.options import LogOptions
from plateau_jax.logs.runs import Logs
from plateau_jax.logs.tidy import IN_RETENTION, MARK
from plateau_jax.verdict.curves import CONTROL, RETENTION, TREATMENT, BranchId
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import ArmInfo, Origin, Setup
from plateau_jax.verdict.rules import MOST_ORDERS, Rules
from plateau_jax.verdict.source import Source


def as_test(logs: Logs, options: LogOptions) -> Source:
    """Returns the test that these logs hold. Options that were not given are inferred."""
    runs, remarks = dict(logs.runs), []
    if options.branch_at and not logs.is_takeoff_table:
        # The run that the branches left is no arm: it alone was logged before the branch point.
        earlier = [
            branch for branch, run in runs.items() if run.rows.step.min() < options.branch_at
        ]
        if (
            len(earlier) == 1
            and [arm for arm, _ in runs].count(earlier[0][0]) == 1
            and len(runs) > 2
        ):
            remarks.append(f"{earlier[0][0]} is the run that the branches left, and is no arm.")
            del runs[earlier[0]]
    counts = collections.Counter(arm for arm, _ in runs)
    control = _choose_control(counts, options.control)
    logs = dataclasses.replace(
        logs, runs=dict(sorted(runs.items(), key=lambda pair: pair[0][0] != control))
    )

    # A test of ours marks its curves with what it found beside them, and that holds in any copy.
    marks: dict[str, dict[str, str]] = {arm: {} for arm in counts if arm != control}
    for (arm, _), run in logs.runs.items():
        for name in run.rows.name.unique():
            if name.startswith(MARK) and arm != control:
                mark, _, reason = name.removeprefix(MARK).partition(": ")
                marks[arm][mark] = reason
    if logs.is_takeoff_table:
        return _from_takeoffs(logs, options, control, marks)
    return _from_curves(logs, options, control, marks, remarks)


def _choose_control(counts: collections.Counter[str], asked: str | None) -> str:
    (largest, size), *others = counts.most_common()
    if not others:
        raise UsageError(
            f"The logs hold one arm, {largest}, and a test needs a treated arm and a control. Add "
            f"their files, a column `arm`, or {spell_argument('name_pattern')}. For one run's "
            f"curve, use {spell_command('diagnose')}."
        )
    if size > MOST_ORDERS:
        raise UsageError(
            f"{largest} has {size:,} branches, and p is computed for at most {MOST_ORDERS} an arm. "
            "Check which columns name the runs."
        )
    spellings = {arm.casefold(): arm for arm in counts}
    for name in [asked.strip().casefold()] if asked else [CONTROL, "controls", "ctrl", "baseline"]:
        if name in spellings:
            return spellings[name]
    if asked:
        raise unknown("control arm", asked, counts)
    raise UsageError(
        f"Which arm is the control? Pass {spell_argument('control')}. The arms: "
        f"{', '.join(list(counts)[:20])}. If those are not the arms, add a column `arm`, or pass "
        f"{spell_argument('name_pattern')}."
    )


def _from_takeoffs(
    logs: Logs, options: LogOptions, control: str, marks: dict[str, dict[str, str]]
) -> Source:
    options.require_for_takeoffs()
    branch_at = options.branch_at or 0
    has_finals = options.retention_floor is not None
    rows = {branch: run.rows for branch, run in logs.runs.items()}
    endings = takeoffs.endings(rows, branch_at, options.cap, with_finals=has_finals)
    setup = Setup(
        copy_level=options.copy_level,
        control=control,
        arms={arm: _describe_arm(own, None) for arm, own in marks.items()},
        branch_at=branch_at,
        read=logs.account(),
        rules=Rules(
            Metric.accuracy(options.copy_level),
            retention=None if has_finals else 0,
            retention_floor=options.retention_floor or 0.0,
        ),
        origin=Origin.TABLE,
        has_orders=all(run.label.order for run in logs.runs.values()),
    )
    return Source({}, setup, table={BranchId(each.arm, each.order): each for each in endings})


def _describe_arm(marks: dict[str, str], no_test: str | None) -> ArmInfo:
    return ArmInfo(not_delivered=marks.get("not_delivered"), no_test=marks.get("no_test", no_test))


def _from_curves(
    logs: Logs,
    options: LogOptions,
    control: str,
    marks: dict[str, dict[str, str]],
    remarks: list[str],
) -> Source:
    _, logged_metric, logged, inferred = read_curves(logs, options, is_test=True)
    remarks = inferred + remarks
    if any(table.step.dtype.kind == "f" for table in logged.values()):
        raise UsageError(
            "A test needs whole steps, and these have fractions. Name the column that counts "
            f"updates with {spell_argument('step')}."
        )
    branch_at = options.branch_at
    if branch_at is None:
        branch_at = histories.infer_branch_point(logged)
        remarks.append(f"With no --branch_at, updates count from step {branch_at:,}.")
    tables = histories.from_branch_point(logged, branch_at)
    histories.require_one_origin(tables)
    level = options.stuck if options.copy_level is None else options.copy_level
    metric, inferred = goals.metric_of_test(tables, control, logged_metric, level)
    hold = options.hold or Rules.hold
    histories.require_stuck(logged, branch_at, control, metric)
    no_test = histories.earlier_takeoff(logged, branch_at, metric, hold)
    if not any(logs.own_runs):  # whose branches may be slow to differ, or differ at once
        histories.require_divergence(logged, branch_at)
        no_test = no_test or histories.unshared_start(logged, branch_at, control, metric)

    is_placed = options.retention is not None or options.retention_from is not None
    has_phases = any(IN_RETENTION in table for table in tables.values())
    if options.retention_floor is not None and not (has_phases or is_placed or any(logs.own_runs)):
        raise UsageError(
            f"{spell_argument('retention_floor')} is for a retention check, and nothing says where "
            f"that starts. Pass {spell_argument('retention_from')} or "
            f"{spell_argument('retention')}, or log a column `phase`."
        )
    curves = {}
    for (arm, order), table in tables.items():
        phases = pd.Categorical.from_codes(
            _in_retention(table, options).astype(np.int8), [TREATMENT, RETENTION]
        )
        curves[BranchId(arm, order)] = as_curve(
            table, logged_metric, arm=arm, order=order, phase=phases
        )
    floor = metric.usual_floor if options.retention_floor is None else options.retention_floor
    setup = Setup(
        copy_level=metric.stuck,
        level_is_fitted=options.copy_level is None,
        control=control,
        arms={arm: _describe_arm(own, no_test) for arm, own in marks.items()},
        branch_at=branch_at,
        metric=logged_metric.name,
        goal=metric.goal if metric.is_stated else None,
        read=logs.account(remarks + inferred),
        rules=Rules(
            metric, hold, cap=options.cap, retention=options.retention, retention_floor=floor
        ),
        origin=Origin.LOGS,
    )
    return Source(curves, setup)


def _in_retention(table: pd.DataFrame, options: LogOptions) -> np.ndarray:
    """Marks the rows at which the fix was off."""
    steps = table.step.to_numpy()
    logged = (
        table[IN_RETENTION].to_numpy() == 1 if IN_RETENTION in table else np.zeros(len(steps), bool)
    )
    if options.retention is not None:
        option, is_late = "retention", steps > steps[-1] - options.retention
    elif options.retention_from is not None:
        option, is_late = "retention_from", steps > options.retention_from
    else:
        return logged
    if IN_RETENTION in table and (is_late & ~logged).any() and not table.diverged.iloc[-1]:
        raise UsageError(
            f"By {spell_argument(option)}, the fix was off at step {steps[is_late & ~logged][0]}, "
            "and the column `phase` says that it was on. Leave the flag out."
        )
    return np.asarray(is_late | logged)
