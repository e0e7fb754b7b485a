"""`diagnose`: says whether a run is on the plateau. Logs need no JAX, so it is imported late."""

from __future__ import annotations

import dataclasses
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from plateau_jax import config
from plateau_jax.analysis.curves import TRAIN_LOSS, TRAINING, Curve
from plateau_jax.analysis.diagnosis import DiagnosisResult, diagnose_curve, with_logged_reads
from plateau_jax.analysis.plateau import Levels, Plateau
from plateau_jax.analysis.results import RunState
from plateau_jax.analysis.rules import DiagnosisRules, Evaluation
from plateau_jax.analysis.states import Context
from plateau_jax.analysis.takeoff import find_takeoff
from plateau_jax.commands.runs import Diagnosis, Run, write_run
from plateau_jax.errors import UsageError, spell_argument, spell_command, unknown
from plateau_jax.store.run_folder import PathLike, RunFolder

if TYPE_CHECKING:
    from plateau_jax.analysis.results import Account
    from plateau_jax.commands.start import Start
    from plateau_jax.experiment import Experiment
    from plateau_jax.logs.reader import LogOptions, LogSource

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


def diagnose(
    run: Run[Any] | Start | LogSource | Sequence[LogSource],
    *,
    arm: str | None = None,
    experiment: Experiment | PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    metric: str | None = None,
    step: str | None = None,
    name_pattern: str | None = None,
    percent: bool | None = None,
    copy_level: float | None = None,
    hold: int | None = None,
) -> Diagnosis:
    """Says whether a run is on the plateau, which half of the lookup is slow, and what to try.

    It trains nothing, and leaves the run as it is.

    Args:
        run: A `train` run, finished or not, or a finished test, or either's folder. A checkpoint,
            or a name such as `"runs/mqar:seed=2,update=1500"`, stands for that seed as it stood
            then. `"runs/test:order=1"` picks among a test's branches. Or logs, as for `judge`.
        arm: Only the seeds or branches with this label.
        experiment: The run's experiment or its file. The reads need it if it has code of yours.
        settings: Changes to the thresholds `plateau.*` and `reads.*`, as in `{"reads.ready": 2}`.
        out: Where to write. Default: a folder under `runs/`. The same call writes it anew.
        metric: For logs: the column with the accuracy.
        step: For logs: the column that counts updates.
        name_pattern: For logs: a regular expression with the groups `arm` and `order`.
        percent: For logs: whether accuracies with no percent sign are in percent.
        copy_level: For logs: the stuck accuracy. Default: that at which the curves stall.
        hold: For logs: how many evaluations in a row make a takeoff. Default: 3.

    Returns:
        The diagnosis, with a state for each seed, branch or logged run.

    Raises:
        UsageError: On bad input.

    Example:
        >>> import pandas as pd
        >>> import plateau_jax as pj
        >>> loss = [5.5, 5.1, 4.86, 4.85, 4.86, 4.84]
        >>> log = pd.DataFrame({"step": range(0, 600, 100), "loss": loss, "accuracy": 0.1})
        >>> pj.diagnose(log, copy_level=0.1).details.diagnoses[0].state
        'on_plateau'
    """
    for_logs = {
        "metric": metric,
        "step": step,
        "name_pattern": name_pattern,
        "percent": percent,
        "copy_level": copy_level,
        "hold": hold,
    }
    if are_logs(run):
        if experiment is not None:
            smoke = [spell_argument(*pair) for pair in (("arms", "placebo"), ("cap", 1))]
            raise UsageError(
                f"{run} is no run folder, so an experiment has nothing to read. For logs, leave it "
                f"out. For your own checkpoint, run {spell_command('branch_test')} from it, with "
                f"{' '.join(smoke)} {spell_argument('retention', 0)}, and diagnose that test."
            )
        return _diagnose_logs(run, arm, for_logs, settings or {}, out)
    for name, value in for_logs.items():
        if value is not None:
            option = spell_argument(name)
            raise UsageError(f"{option} is for logs, and a run folder needs none. Leave it out.")
    from plateau_jax.commands.diagnose_run import diagnose_run

    return diagnose_run(run, arm, experiment, settings or {}, out)


def are_logs(given: Any) -> bool:
    """Says whether this is anything but a run of ours, or a name within one."""
    if not isinstance(given, str | os.PathLike):
        return isinstance(given, list | tuple) or hasattr(given, "columns")
    path = pathlib.Path(given).expanduser()
    if not path.exists():
        return path.suffix[1:].isalpha()  # a missing file
    run = path.parent.parent if path.parent.name == "checkpoints" else path
    return not RunFolder(run).is_run


def _diagnose_logs(
    given: Any,
    arm: str | None,
    for_logs: Mapping[str, Any],
    settings: Mapping[str, Any],
    out: PathLike | None,
) -> Diagnosis:
    from plateau_jax.commands.judge import folder_for_logs
    from plateau_jax.logs.reader import LogOptions, as_sources

    typed = LogOptions(**for_logs)
    sources = as_sources(given)
    rules = config.override(DiagnosisRules(), settings)
    curves, options, column, account = _read_curves(sources, arm, typed)
    level = options.copy_level
    plateau = Plateau(
        levels=Levels(level or 0, level or 0, _questions_behind(curves)),
        rule=rules.plateau,
        hold=options.hold or Evaluation.hold,
        prerequisites={},
        ordinary_from=0,
        is_fitted=level is None,
        may_memorise=True,
    ).fitted_to(curves)
    diagnoses = []
    for curve in curves:
        takeoff = find_takeoff(curve, plateau.metric, plateau.hold)
        context = Context(plateau.metric, takeoff, is_log=True)
        diagnosis = diagnose_curve(curve, plateau, context, arm=curve.arm, seed=curve.number)
        diagnoses.append(with_logged_reads(diagnosis, curve, rules.reads))

    is_stuck = any(diagnosis.state == RunState.ON_PLATEAU for diagnosis in diagnoses)
    has_both_losses = all(np.isfinite(curve[TRAIN_LOSS]).any() for curve in curves)
    result = DiagnosisResult(
        metric=column,
        read=account,
        copy_level=plateau.levels.copy,
        shortcut_level=None,
        level_is_fitted=plateau.is_fitted,
        threshold=plateau.metric.threshold,
        diagnoses=diagnoses,
        advice=[_NEXT] if is_stuck else [],
        notes=[_MAY_MEMORISE] if is_stuck and not has_both_losses else [],
    )
    folder, described = folder_for_logs(
        "diagnose", sources, typed, out, settings, arm=arm, **config.flatten(rules)
    )
    with folder.claim(described["job"]):
        folder.begin(described)
        write_run(Diagnosis(folder.path), result, curves)
    return Diagnosis(folder.path)


def _read_curves(
    sources: Sequence[LogSource], arm: str | None, typed: LogOptions
) -> tuple[list[Curve], LogOptions, str, Account]:
    """Returns the curves, the options that hold for them, their column, and how they were read."""
    from plateau_jax.logs import branches, reader, series

    logs = reader.read_logs(sources, typed.step, typed.name_pattern)
    if logs.is_takeoff_table:
        judge = spell_command("judge")
        raise UsageError(f"A table of takeoff times has no curves. Pass it to {judge}.")
    if arm is not None:
        chosen = {b: each for b, each in logs.branches.items() if b[0].casefold() == arm.casefold()}
        if not chosen:
            raise unknown("arm", arm, dict.fromkeys(label for label, _ in logs.branches))
        logs = dataclasses.replace(logs, branches=chosen)
    options = branches.with_recorded_rules(typed, logs.own_run)
    column, tables, remarks = series.read_curves(logs, options.metric, options.percent)
    if options.copy_level is None:
        remarks.append("With no --copy_level, the accuracy at which the curves stall stands in.")
    curves = []
    for (label, seed), table in tables.items():
        table = table.assign(update=table.step)
        curves.append(branches.as_curve(table, arm=label, seed=seed, phase=TRAINING))
    return curves, options, column, branches.account_for(logs, remarks)


def _questions_behind(curves: Sequence[Curve]) -> int:
    """Estimates how many questions each evaluation scored, from the jitter of its accuracy."""
    accuracies = [curve["accuracy"][:_MOST_JITTER_READ] for curve in curves]
    middles = np.concatenate([(each[1:] + each[:-1]) / 2 for each in accuracies])
    changes = np.concatenate([np.diff(each) for each in accuracies])
    is_open = (middles > 0) & (middles < 1)
    if is_open.sum() < 10:
        return _MOST_QUESTIONS
    # The median of a chi-squared is 0.455, and takeoff's few large changes do not move a median.
    scaled = changes[is_open] ** 2 / (2 * middles[is_open] * (1 - middles[is_open]))
    return max(10, round(0.455 / max(np.median(scaled), 0.455 / _MOST_QUESTIONS)))
