"""Judges one of our own tests again, from the rules and the findings that its result stores."""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any

import pandas as pd

from plateau_jax.errors import UsageError, spell_command, unknown
from plateau_jax.logs import goals
from plateau_jax.logs.options import LogOptions
from plateau_jax.logs.runs import Logs, LogSource
from plateau_jax.store.migrations import with_rules
from plateau_jax.store.run_folder import OWN_RUN, TEST_KINDS, RunFolder
from plateau_jax.verdict.curves import BranchId, Curve, split_curves
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import Result
from plateau_jax.verdict.source import Source

# These options say how to read a log, so with any of them the curves are read as one.
_FOR_LOGS = (
    "step",
    "pattern",
    "name_pattern",
    "percent",
    "control",
    "branch_at",
    "retention",
    "retention_from",
)


def stored_test(sources: Sequence[LogSource], options: LogOptions) -> Source | None:
    """Returns the test that `sources` names, under any changed rules. None if they are logs."""
    given, *others = sources
    path = given.attrs.get(OWN_RUN) if isinstance(given, pd.DataFrame) else given
    if others or path is None or any(getattr(options, name) is not None for name in _FOR_LOGS):
        return None
    path = pathlib.Path(path)
    folder = RunFolder(path.parent if path.name == "metrics.jsonl" else path)
    folder.require_one_test()
    stored = folder.result(Result) if folder.is_run and folder.kind in TEST_KINDS else None
    if stored is None:
        return None
    result = with_rules(stored, folder.require_config())

    listed = folder.curves()
    if isinstance(given, pd.DataFrame):  # which may be a selection of the branches
        whole = pd.DataFrame([record for curve in listed for record in curve.records])
        if not (
            {*whole} <= {*given}
            and whole.merge(given[whole.columns]).shape == (len(given), whole.shape[1])
        ):
            return None
        listed = [
            *split_curves(
                given.astype(object).where(given.notna(), None).to_dict("records")
            ).values()
        ]
    seeds = {(branch.arm, branch.order): branch.seed for branch in result.branches}
    curves = {BranchId(c.arm, c.number, seed=seeds[c.arm, c.number]): c for c in listed}
    arms = {name.arm for name in curves}
    if curves and not {result.control} < arms:
        return None
    source = Source.of(result, curves)
    is_whole = sum(map(len, listed)) == folder.read_json("result.json").get("lines")
    if options == LogOptions() and (is_whole or not isinstance(given, pd.DataFrame)):
        return source
    if result.starts:
        raise UsageError(
            f"{folder.path} is a test across seeds. Each seed has its own threshold, and the test "
            "chose when to stop by them, so it cannot be judged by other rules. For other rules, "
            "run it again with those."
        )
    if not curves:
        options.require_for_takeoffs()
        raise UsageError(f"{folder.path} has no curves. Judge its table of takeoff times again.")

    metric = _changed_metric(source, options)
    changes = {name: getattr(options, name) for name in ("hold", "cap", "retention_floor")}
    if metric.name != source.rules.metric.name and options.retention_floor is None:
        changes["retention_floor"] = metric.usual_floor
    rules = dataclasses.replace(
        source.rules,
        metric=metric,
        every=None,  # the branches were not trained for as long as these rules would have them
        stops_when_decided=False,
        **{name: value for name, value in changes.items() if value is not None},
    )
    setup = dataclasses.replace(
        source.setup,
        arms={arm: info for arm, info in result.arms.items() if arm in arms},
        rules=rules,
        copy_level=metric.stuck,
        metric=metric.name,
        goal=metric.goal if metric.is_stated else None,
    )
    return dataclasses.replace(source, setup=setup)


def _changed_metric(source: Source, options: LogOptions) -> Metric:
    stored = source.rules.metric
    name = options.metric or stored.name
    if (name, options.goal, options.threshold, options.copy_level) == (
        stored.name,
        None,
        None,
        None,
    ):
        return stored
    first: Curve = next(iter(source.curves.values()))
    if name not in first.columns:
        raise unknown("metric", name, first.columns)
    stuck = options.copy_level
    if name == stored.name:
        stuck = stored.stuck if stuck is None else stuck
        goal = options.goal if options.goal is not None or stored.goal_is_inferred else stored.goal
        options = dataclasses.replace(options, goal=goal)
    tables = {
        (branch.arm, branch.order): pd.DataFrame({"update": curve.updates, "value": curve[name]})
        for branch, curve in source.curves.items()
    }
    values = [table.value.dropna().to_numpy() for table in tables.values()]
    logged = goals.describe_metric(name, values, options)
    metric, _ = goals.metric_of_test(tables, source.setup.control, logged, stuck)
    return dataclasses.replace(metric, name=name)


def with_recorded_rules(options: LogOptions, logs: Logs, *, is_test: bool) -> LogOptions:
    """Fills in what a run of ours recorded, if the logs are its curves, edited or not."""
    folders = {folder.path.resolve(): folder for folder in logs.own_runs if folder}
    if is_test and len(folders) > 1:
        raise UsageError(
            "These are several of our own runs, which may not share a checkpoint or their "
            f"settings. Join them with {spell_command('pool')}."
        )
    if len(folders) != 1:
        return options
    (folder,) = folders.values()
    stored = folder.read_json("result.json") or {}
    if is_test and not (stored and folder.kind in TEST_KINDS and not stored.get("starts")):
        raise UsageError(
            f"{folder.path} is not a finished test from one checkpoint, so its curves cannot be "
            "judged. Its report has any verdicts. To test a fix, use "
            f"{spell_command('branch_test')}."
        )
    name, goal = stored.get("metric", "accuracy"), stored.get("goal")
    recorded: dict[str, Any] = {"metric": name}
    if options.metric in (None, name) and stored.get("copy_level") is not None:
        is_accuracy = (goal is None and "better" not in stored) or (
            goal is not None and Metric(name, goal).is_accuracy
        )
        recorded |= {"goal": goal, "copy_level" if is_accuracy else "stuck": stored["copy_level"]}
    if is_test:
        result = with_rules(folder.parse(Result, stored), folder.require_config())
        assert result.rules
        recorded |= {
            "branch_at": 0,
            "control": result.control,
            "hold": result.rules.hold,
            "cap": result.rules.cap,
        }
        if options.metric in (None, name):
            recorded["retention_floor"] = result.rules.retention_floor
            recorded["copy_level" if result.rules.metric.is_accuracy else "stuck"] = (
                result.rules.metric.stuck
            )
    if goal is None and "better" not in stored:
        recorded["metric"] = "accuracy"  # which is its name in our curves
    return dataclasses.replace(
        options, **{key: value for key, value in recorded.items() if getattr(options, key) is None}
    )
