"""Diagnoses the curves that another training loop logged. It needs no JAX."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plateau_jax import config
from plateau_jax.api.judge import folder_for_logs
from plateau_jax.api.results import Diagnosis, publish
from plateau_jax.diagnosis.plateau import Levels, copy_range
from plateau_jax.diagnosis.results import DiagnosisResult, diagnosis_of, with_logged_reads
from plateau_jax.diagnosis.rules import DiagnosisRules
from plateau_jax.diagnosis.states import Facts, classify
from plateau_jax.diagnosis.trend import noise_of
from plateau_jax.errors import UsageError, spell_command, unknown
from plateau_jax.logs.curves import as_curve, read_curves
from plateau_jax.logs.options import LogOptions
from plateau_jax.logs.own_runs import with_recorded_rules
from plateau_jax.logs.runs import as_sources, read_logs
from plateau_jax.report.states import advise, explain
from plateau_jax.store.run_folder import TEST_KINDS, PathLike
from plateau_jax.verdict.curves import TRAINING
from plateau_jax.verdict.settings import Evaluation

_QUESTIONS = 500  # the most that a logged evaluation is taken to score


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
    logs = read_logs(sources, typed, is_test=False)
    if logs.is_takeoff_table:
        judge = spell_command("judge")
        raise UsageError(f"A table of takeoff times has no curves. Pass it to {judge}.")
    if arm is not None:
        chosen = {b: run for b, run in logs.runs.items() if b[0].casefold() == arm.casefold()}
        if not chosen:
            raise unknown("arm", arm, dict.fromkeys(label for label, _ in logs.runs))
        logs = dataclasses.replace(logs, runs=chosen)
    options = with_recorded_rules(typed, logs, is_test=False)
    logs, metric, tables, remarks = read_curves(logs, options, is_test=False)

    unit = "epoch" if all("epoch" in log.how.lower() for log in logs.files.values()) else "step"
    are_branches = all(folder and folder.kind in TEST_KINDS for folder in logs.own_runs)
    facts = Facts(metric, rules.plateau, options.hold or Evaluation.hold, began_stuck=are_branches)
    standings, diagnoses = [], []
    for (label, seed), table in tables.items():
        curve = as_curve(
            table.assign(update=table.step), metric, arm=label, seed=seed, phase=TRAINING
        )
        values = table.value.dropna().to_numpy()
        if (level := options.copy_level) is not None:
            stuck = values[values < (level + 1) / 2]
            noise = noise_of(stuck) if len(stuck) > 10 else 0
            facts = dataclasses.replace(
                facts, **copy_range(Levels(level, level, _QUESTIONS), rules.plateau, noise)
            )
        standings.append(standing := classify(curve, facts))
        diagnosis = diagnosis_of(
            standing,
            explain(standing, unit),
            level=standing.level if level is None else level,
            threshold=standing.threshold,
            branch_at=standing.branch_at,
            standard_error=noise_of(values[-25:])
            if metric.is_accuracy and np.isfinite(table.value.iloc[-1])
            else None,
        )
        diagnoses.append(with_logged_reads(diagnosis, curve, rules.reads))

    result = DiagnosisResult(
        metric=metric.name,
        goal=None if metric.is_plain_accuracy else metric.goal,
        better=None if metric.is_accuracy else "higher" if metric.sign > 0 else "lower",
        read=logs.account(remarks),
        copy_level=_median([each.level for each in diagnoses]),
        shortcut_level=None,
        level_is_fitted=options.copy_level is None,
        threshold=_median([each.threshold for each in diagnoses]),
        diagnoses=diagnoses,
        advice=[] if are_branches else advise(standings, unit),
    )
    folder, described = folder_for_logs(
        "diagnose", sources, typed, out, settings, arm=arm, **config.flatten(rules)
    )
    with folder.claim(described["job"]):
        folder.begin(described)
        folder.finish(result, [standing.curve for standing in standings], publish)
    return Diagnosis(folder.path)


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
