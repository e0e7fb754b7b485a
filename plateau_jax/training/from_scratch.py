"""Trains seeds from scratch, side by side, and keeps checkpoints to branch from."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from plateau_jax import devices, keys
from plateau_jax.diagnosis.seeds import SeedResult, TrainResult, measure_recipe, measure_seed
from plateau_jax.engine import checkpoints, runner
from plateau_jax.engine.program import BranchSetup, Program
from plateau_jax.engine.step import State
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import UsageError, spell_argument
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers.arms import Arm
from plateau_jax.levers.weights import movement, weight_rms
from plateau_jax.report.progress import Watcher
from plateau_jax.report.text import Preview
from plateau_jax.report.verdicts import describe_weights
from plateau_jax.store.run_folder import Publisher, fingerprint
from plateau_jax.training import jobs, sources
from plateau_jax.training.jobs import check_arm, describe_doses
from plateau_jax.training.spec import Spec
from plateau_jax.verdict.curves import CONTROL, Curve, join_curves
from plateau_jax.verdict.results import Timing
from plateau_jax.verdict.settings import training_leg


def run_training(
    spec: Spec,
    stopper: Stopper,
    watch: Watcher = lambda _: None,
    *,
    publish: Publisher | None = None,
    test_updates: int = 0,
) -> None:
    """Trains to the length asked for. For a test's baseline, `test_updates` will follow."""
    folder = spec.folder
    length = spec.experiment.baseline.updates
    if not test_updates:
        jobs.announce(jobs.title(spec.experiment))
    folder.check(spec.job)
    result = folder.result(TrainResult)
    if result and result.updates == length and not os.access(folder.path, os.W_OK):
        return
    with folder.claim(spec.job):
        result = folder.result(TrainResult)
        curves = folder.curves(repair=True)
        reached = max((int(curve.updates[-1]) for curve in curves), default=0)
        cap, out = spell_argument("cap"), spell_argument("out")
        # A run that was stopped between two evaluations is further on than its curves.
        trained = max([reached, *checkpoints.Store(folder.saves).updates()])
        if trained > length and not test_updates:
            raise UsageError(
                f"{folder.path} is already at update {trained:,}, past "
                f"{spell_argument('cap', length)}. Raise {cap}, or pass another {out}."
            )
        if reached > length or (result and result.updates >= length):
            watch(join_curves(curves))
        else:
            folder.require_saves()
            _run(spec, stopper, test_updates, watch, publish)


def checksum_of(curves: Sequence[Curve]) -> str:
    """Returns the hash by which a cached baseline notices damage to its curves."""
    return fingerprint({"records": join_curves(curves)})


def _run(
    spec: Spec, stopper: Stopper, test_updates: int, watch: Watcher, publish: Publisher | None
) -> None:
    jobs.begin(spec, _job(spec).program)
    fresh = _fresh_weights(spec.experiment)
    pilots = jobs.Pilots(spec, checkpoints.select(fresh, 0), 0, stopper)
    spec = pilots.calibrate()
    job = dataclasses.replace(_job(spec, test_updates), after_save=watch)
    _, log = runner.run(job, _first_state(spec, job.program, fresh), spec.folder, stopper)
    times = pilots.time_alone([Arm(CONTROL), *spec.arms]) if spec.arms else {}
    result = summarise(spec, log.curves, times, Timing(**log.timing))
    if test_updates:
        result = dataclasses.replace(result, metrics=checksum_of(log.curves))
    spec.folder.finish(result, log.curves, publish)


def preview_training(spec: Spec) -> Preview:
    jobs.announce(jobs.title(spec.experiment))
    job = _job(spec)
    return jobs.preview(spec, job, _first_state(spec, job.program, _fresh_weights(spec.experiment)))


def _job(spec: Spec, test_updates: int = 0) -> runner.Job:
    experiment, check = spec.experiment, spec.early_check
    length = experiment.baseline.updates
    every = experiment.evaluation.every
    store = checkpoints.Store(spec.folder.checkpoints)

    def keep_checkpoint(log: runner.Log, fetch: Callable[[], State]) -> None:
        clock = log.clock
        due = experiment.next_checkpoint(clock), length, check and check.update
        if clock and clock in due:
            state = fetch()
            arrays = {"params": state.params, "optimizer": state.optimizer}
            store.save(clock, arrays, {"branches": spec.names})

    branches = []
    for arm, seed in spec.branches:
        branches.append(BranchSetup(keys.raw_roots("seed", [seed])[0], arm.levers, arm.until))
    measures = [each for arm in spec.arms for lever in arm.levers for each in lever.measures]
    if spec.arms:
        measures += [movement, weight_rms]  # by which recipes are compared
    return runner.Job(
        title="Baseline" if test_updates else "Training",
        program=Program(experiment, branches, measures=measures),
        names=spec.names,
        next_legs=lambda curves: [training_leg(curve, every, length, check) for curve in curves],
        after_evaluation=keep_checkpoint,
        updates_after=test_updates,
    )


def _fresh_weights(experiment: Experiment) -> Any:
    """Returns weights and optimizer states, stacked by seed."""

    def init(raw_key: jax.Array) -> Any:
        return experiment.init(keys.wrap(raw_key))

    # One seed at a time, so that a seed's weights do not depend on its company.
    raw_keys = keys.raw_roots("weights", experiment.baseline.seeds)
    return devices.run_once(lambda raw: jax.lax.map(init, raw), raw_keys)


def _first_state(spec: Spec, program: Program, fresh: Any) -> State:
    copies = len(spec.arms) + 1
    return program.initial_state(*jax.tree.map(lambda a: np.concatenate([a] * copies), fresh))


def summarise(
    spec: Spec, curves: Sequence[Curve], times: Mapping[str, float], timing: Timing
) -> TrainResult:
    """Returns what these curves show. `times` has the seconds an update of each timed recipe."""
    experiment = spec.experiment

    def curves_of(arm: str) -> list[Curve]:
        return [curve for curve in curves if curve.arm == arm]

    plateau = sources.plateau_of(experiment).fitted_to(curves_of(CONTROL))
    runs = [measure_seed(c.arm, c.number, c, plateau, spec.early_check) for c in curves]
    recipes = []
    for arm, seconds in times.items():
        own = [run for run in runs if run.arm == arm]
        recipes.append(measure_recipe(own, curves_of(arm), seconds))
    checks = []
    for each in spec.arms:
        checks += check_arm(each, curves_of(each.label), curves_of(CONTROL), experiment)
    return TrainResult(
        copy_level=plateau.levels.copy,
        shortcut_level=plateau.shortcut_level,
        level_is_fitted=plateau.is_fitted,
        threshold=plateau.metric.threshold,
        **plateau.metric.as_fields(),
        updates=experiment.baseline.updates,
        runs=runs,
        learned_level=plateau.metric.level(plateau.rule.solved),
        recipes=recipes,
        doses=describe_doses(spec.arms, experiment),
        checks=checks,
        notes=_notes(spec, runs),
        timing=timing,
    )


def _notes(spec: Spec, runs: Sequence[SeedResult]) -> list[str]:
    baseline, check = spec.experiment.baseline, spec.early_check
    notes = jobs.setting_notes(spec.experiment)
    acted = [each for arm in spec.arms for each in jobs.acted_on(arm, spec.experiment)]
    notes += dict.fromkeys(map(describe_weights, acted))
    if baseline.updates < baseline.branch_at and not any(run.takeoff for run in runs):
        usual = baseline.branch_at
        notes.append(f"Smoke test: it ended before the usual branch point, update {usual:,}.")
    if check:
        asked = f"The early check asks for {check.metric} of {check.floor:g} by {check.update:,}"
        is_too_late = check.update > baseline.updates
        notes.append(f"{asked}, after this run's end." if is_too_late else f"{asked}.")
    return notes
