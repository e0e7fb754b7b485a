"""Diagnoses the curves that another training loop logged. It needs no JAX."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plateau_jax import config
from plateau_jax.analysis.diagnosis import DiagnosisResult, with_logged_reads
from plateau_jax.analysis.logged_run import TRAIN_ACCURACY
from plateau_jax.analysis.logged_states import diagnose_log
from plateau_jax.analysis.rules import DiagnosisRules, Evaluation
from plateau_jax.commands.judge import folder_for_logs
from plateau_jax.commands.runs import Diagnosis, write_run
from plateau_jax.errors import UsageError, spell_command, unknown
from plateau_jax.logs import branches, restarts, series
from plateau_jax.logs.reader import LogOptions, Logs, as_sources, read_logs
from plateau_jax.store.run_folder import PathLike
from plateau_jax.verdict.curves import TRAIN_LOSS, TRAINING
from plateau_jax.verdict.results import RunState

_NEXT = (
    "To test a fix, save a checkpoint on the plateau, and run at least three treated and three "
    "control branches from it, on the same data orders. launch.judge gives the verdict on their "
    "logs, or pj.branch_loop runs the test in your own loop."
)
_MAY_MEMORISE = (
    "A run that memorises a finite data set looks the same. To rule that out, log both a training "
    "and an evaluation loss."
)


def diagnose_logs(
    given: Any,
    arm: str | None,
    for_logs: Mapping[str, Any],
    settings: Mapping[str, Any],
    out: PathLike | None,
) -> Diagnosis:
    """Takes the arguments of `diagnose`."""
    typed = LogOptions(**for_logs)
    sources = as_sources(given)
    rules = config.override(DiagnosisRules(), settings)
    logs = _runs_of(arm, read_logs(sources, typed.step, typed.name_pattern))
    options = branches.with_recorded_rules(typed, logs.own_run)
    logs, sorting = restarts.separate_runs(logs, options.metric)
    metric, tables, remarks = series.read_curves(logs, options, are_one_test=False)

    curves = []
    diagnoses = []
    hold = options.hold or Evaluation.hold
    for (label, seed), table in tables.items():
        table = table.assign(update=table.step)
        curve = branches.as_curve(table, metric, arm=label, seed=seed, phase=TRAINING)
        diagnosis = diagnose_log(curve, metric, rules.plateau, hold, options.copy_level)
        curves.append(curve)
        diagnoses.append(with_logged_reads(diagnosis, curve, rules.reads))

    stuck = [c for c, d in zip(curves, diagnoses, strict=True) if d.state == RunState.ON_PLATEAU]
    has_training = all(np.isfinite([c[TRAIN_LOSS], c[TRAIN_ACCURACY]]).any() for c in stuck)
    result = DiagnosisResult(
        metric=metric.name,
        goal=None if metric.is_plain_accuracy else metric.goal,
        better=None if metric.is_accuracy else "higher" if metric.sign > 0 else "lower",
        read=branches.account_for(logs, [*remarks, *sorting]),
        copy_level=_median([each.level for each in diagnoses]),
        shortcut_level=None,
        level_is_fitted=options.copy_level is None,
        threshold=_median([each.threshold for each in diagnoses]),
        diagnoses=diagnoses,
        advice=[_NEXT] if stuck else [],
        notes=[] if has_training else [_MAY_MEMORISE],
    )
    folder, described = folder_for_logs(
        "diagnose", sources, typed, out, settings, arm=arm, **config.flatten(rules)
    )
    with folder.claim(described["job"]):
        folder.begin(described)
        write_run(Diagnosis(folder.path), result, curves)
    return Diagnosis(folder.path)


def _runs_of(arm: str | None, logs: Logs) -> Logs:
    if logs.is_takeoff_table:
        judge = spell_command("judge")
        raise UsageError(f"A table of takeoff times has no curves. Pass it to {judge}.")
    if arm is None:
        return logs
    chosen = {b: each for b, each in logs.branches.items() if b[0].casefold() == arm.casefold()}
    if not chosen:
        raise unknown("arm", arm, dict.fromkeys(label for label, _ in logs.branches))
    return dataclasses.replace(logs, branches=chosen)


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
