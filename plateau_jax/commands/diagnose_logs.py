"""The playbook's first steps, on curves that any training loop logged. It needs no JAX."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plateau_jax import config
from plateau_jax.analysis import halves
from plateau_jax.analysis.curves import TRAIN_LOSS, Curve, status_of
from plateau_jax.analysis.plateau import BEFORE, ON, Levels, Plateau
from plateau_jax.analysis.rules import TRAINING, DiagnosisRules, Evaluation, ReadRule
from plateau_jax.analysis.states import Stage, stage_of_log
from plateau_jax.commands import log_folder
from plateau_jax.commands.runs import Diagnosis
from plateau_jax.errors import UsageError, unknown
from plateau_jax.logs.reader import LogOptions, as_sources, read_logs
from plateau_jax.logs.series import read_curves
from plateau_jax.report import figure, page
from plateau_jax.report.diagnosis import summarise_diagnosis
from plateau_jax.store.run_folder import PathLike, without_home

_MOST_QUESTIONS = 500  # a smooth curve would otherwise make every wobble significant
_MOST_JITTER_READ = 100_000
_NEXT = (
    "To test a fix, save a checkpoint here, and run at least three treated and three control "
    "branches from it, on the same data orders. launch.judge gives the verdict on their logs."
)
_MAY_MEMORISE = (
    "A run that memorises a finite data set looks the same. To rule that out, log both a training "
    "and an evaluation loss."
)


def diagnose_logs(
    given: Any,
    arm: str | None,
    typed: LogOptions,
    settings: Mapping[str, Any],
    out: PathLike | None,
) -> Diagnosis:
    """Takes the arguments of `diagnose`. Updates are the logs' own steps."""
    sources, rules = as_sources(given), config.override(DiagnosisRules(), settings)
    logs = read_logs(sources, typed.step, typed.name_pattern)
    if logs.is_takeoff_table:
        raise UsageError("A table of takeoff times has no curves. Pass it to launch.judge.")
    chosen = {
        b: p for b, p in logs.branches.items() if arm is None or b[0].casefold() == arm.casefold()
    }
    if not chosen:
        raise unknown("arm", str(arm), dict.fromkeys(label for label, _ in logs.branches))
    logs, options = dataclasses.replace(logs, branches=chosen), typed.beside(logs.own_run)
    metric, tables, remarks = read_curves(logs, options.metric, options.percent)
    account = log_folder.account(logs, [])
    del logs, chosen  # their raw cells, which may be large
    frames = [
        log_folder.as_frame(table.assign(update=table.step), arm=label, seed=seed, phase=TRAINING)
        for (label, seed), table in tables.items()
    ]
    curves, level = [log_folder.as_curve(frame) for frame in frames], options.copy_level
    plateau = Plateau(
        Levels(level or 0, level or 0, _questions_behind(curves)),
        rules.plateau,
        options.hold or Evaluation.hold,
        prerequisites={},
        ordinary_from=0,
        is_fitted=level is None,
        may_memorise=True,
    ).fitted_to(curves)
    diagnoses = [_describe(curve, plateau, rules.reads) for curve in curves]
    if level is None:
        remarks.append("With no --copy_level, the accuracy at which the curves stall stands in.")
    advice = [_NEXT] if any(d["state"] == ON for d in diagnoses) else []
    has_both = all(np.isfinite(curve[TRAIN_LOSS]).any() for curve in curves)
    result = plateau.to_result() | {"shortcut_level": None, "guess_share": None, "metric": metric}
    folder, described = log_folder.describe(
        "diagnose", sources, typed, out, settings, arm=arm, **config.flatten(rules)
    )
    result |= {
        "read": account | {"remarks": remarks},
        "diagnoses": diagnoses,
        "advice": advice,
        "commands": [],
        "notes": [_MAY_MEMORISE] if advice and not has_both else [],
    }
    result = without_home(result | {"lines": sum(map(len, frames))})
    with folder.claim(described["job"]):
        log_folder.begin(folder, described, frames)
        drawn = figure.draw(described, curves, result)
        page.publish(folder, summarise_diagnosis(described, result), {"curves": drawn})
        folder.write_json("result.json", result)
    return Diagnosis(folder.path)


def _questions_behind(curves: Sequence[Curve]) -> int:
    """A log does not say how many questions it scored, but its jitter does."""
    accuracy = [curve["accuracy"][:_MOST_JITTER_READ] for curve in curves]
    middles = np.concatenate([(a[1:] + a[:-1]) / 2 for a in accuracy])
    changes = np.concatenate([np.diff(a) for a in accuracy])
    is_open = (middles > 0) & (middles < 1)
    if is_open.sum() < 10:
        return _MOST_QUESTIONS
    # The median of a chi-squared is 0.455, and takeoff's few large changes do not move a median.
    scaled = changes[is_open] ** 2 / (2 * middles[is_open] * (1 - middles[is_open]))
    return max(10, round(0.455 / max(np.median(scaled), 0.455 / _MOST_QUESTIONS)))


def _describe(curve: Curve, plateau: Plateau, rule: ReadRule) -> dict[str, Any]:
    stage, accuracy = stage_of_log(plateau, curve), curve.final
    half, reason = _slow_half(curve, stage, rule)
    return {name: curve.records[-1][name] for name in ("arm", "seed", "update")} | {
        **{name: value for name, value in vars(stage).items() if name != "stuck"},
        "status": status_of(curve, stage.takeoff),
        "accuracy": accuracy,
        "standard_error": None if accuracy is None else plateau.standard_error(min(accuracy, 1)),
        "slow_half": half,
        "slow_half_reason": reason,
        "candidate_share": None,
        "trusted": None,
        "reads": {},
    }


def _slow_half(curve: Curve, stage: Stage, rule: ReadRule) -> tuple[str, str]:
    reads = np.stack([curve["forced_lead"], curve["preference"]])
    is_read = np.isfinite(reads).all(axis=0)
    if not is_read.any():
        return halves.UNCLEAR, "the log has no columns forced_lead and preference"
    if stage.state == BEFORE:
        return halves.TOO_EARLY
    copy, match = (np.interp(stage.stuck, curve.updates[is_read], r[is_read]) for r in reads)
    half, figures = halves.compare_halves(tuple(copy), tuple(match), rule)
    return half, f"by the logged reads, which had no controls, {figures}"
