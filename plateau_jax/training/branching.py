"""The engine as a source of curves: it trains a test's branches from their restored starts."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from plateau_jax import devices, keys
from plateau_jax.diagnosis.states import trusted_state
from plateau_jax.engine import checkpoints, runner
from plateau_jax.engine.program import BranchSetup, Program
from plateau_jax.engine.step import State
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import UsageError, spell_argument, spell_setting
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers.arguments import Measure
from plateau_jax.levers.arms import Arm, spell_arms
from plateau_jax.levers.base import overrides
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.report.calls import changed
from plateau_jax.report.progress import Watcher
from plateau_jax.store.provenance import software
from plateau_jax.store.run_folder import RunFolder, differences
from plateau_jax.training import jobs, sources, weights
from plateau_jax.training.spec import Spec
from plateau_jax.training.start import Start
from plateau_jax.verdict.conclude import next_legs
from plateau_jax.verdict.curves import CONTROL, BranchId, Curve, Record, join_curves
from plateau_jax.verdict.legs import Leg
from plateau_jax.verdict.looks import least_certain, order_of
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import (
    ArmInfo,
    BranchPoint,
    Call,
    Origin,
    RunState,
    SeedStart,
    Setup,
    Timing,
)
from plateau_jax.verdict.source import Curves, Source

_START_NOTES = {
    RunState.BEFORE_PLATEAU: (
        "Smoke test: the checkpoint had not reached the plateau, so this is no test of a fix."
    ),
    RunState.MEMORISING: "The checkpoint was memorising its rows, so takeoff here is generalising.",
    RunState.UNKNOWN: (
        "The checkpoint came with no curve, so the controls show whether it was stuck."
    ),
}

Points = Mapping[Any, BranchPoint]  # by seed, which is None for one checkpoint of a user's loop


class RunningTest:
    """A test as it runs. One from a checkpoint calls `train` once, and one across seeds each look.

    Attributes:
        spec: The job. Its doses are calibrated on the first start that it trains from.
        stopper: Says when to save and stop.
        looks: The numbers of seeds or data orders at which it may look. None if that is fixed.
        points: The starts so far, by seed.
        passed_over: By seed, why each one that is not stuck was left out.
    """

    title = "Test"
    measures: Sequence[Measure] | None = None  # by default, those of the levers' checks
    next_legs = staticmethod(next_legs)

    def __init__(self, spec: Spec, stopper: Stopper, watch: Watcher = lambda _: None) -> None:
        self.spec = spec
        self.stopper = stopper
        self.looks = spec.looks
        self.points: dict[Any, BranchPoint] = {}
        self.passed_over: dict[int, str] = {}
        self._watch = watch
        self._plateau = sources.plateau_of(spec.experiment)
        self._curves: dict[BranchId, Curve] = {}
        self._ahead: Program | None = None
        self.timings: list[Timing] = []

    def train(
        self,
        starts: Mapping[Any, Start],
        arms: Sequence[str],
        folder: RunFolder,
        keep: Callable[[], None],
    ) -> None:
        """Trains these arms and the control from each start, as one program, saving to `folder`.

        `keep` stores the starts, once it is known that they fit the experiment.
        """
        experiment = self.spec.experiment
        shapes = {
            "params": experiment.shapes[0],
            "later": dict.fromkeys(self.spec.borrowed, experiment.shapes[0]),
        }
        first = {}  # by seed: the weights, the optimizer's state and the borrowed weights
        for seed, start in starts.items():
            fitted = checkpoints.fit(start.arrays, shapes)
            optimizer = _first_optimizer_state(
                experiment, start.arrays, fitted["params"], start.update
            )
            first[seed] = fitted["params"], optimizer, fitted["later"]
        keep()
        if not self.points:
            seed, start = next(iter(starts.items()))
            self.spec = jobs.Pilots(
                self.spec, first[seed][:2], start.update, self.stopper
            ).calibrate()
        points = {seed: start.point for seed, start in starts.items()}
        self.points |= points
        branches = self._branches(points, arms)
        job = self.job(points, arms, folder)

        stacked = jax.tree.map(lambda *each: np.stack(each), *(first[b.seed] for b in branches))
        state, log = runner.run(job, job.program.initial_state(*stacked), folder, self.stopper)
        final = checkpoints.Store(folder.final_weights)
        final.save(log.clock, {"params": job.program.evaluated(state)}, {"branches": job.names})
        self._curves |= dict(zip(branches, log.curves, strict=True))
        self.timings.append(Timing(**log.timing))

    def compile_ahead(self) -> None:
        """Begins to compile a test from one checkpoint, while its baseline trains."""
        levers = [lever for arm in self.spec.arms for lever in arm.levers]
        # A calibrated dose depends on the checkpoint, and a search races before it tests.
        is_known = not any(overrides(lever, "calibrate") for lever in levers)
        if is_known and "rounds" not in self.spec.job and not self._ahead:
            self._ahead = self.program([1], self.spec.job["arms"])
            self._ahead.compile_ahead(self.spec.borrowed)

    def program(self, seeds: Iterable[Any], arms: Sequence[str]) -> Program:
        by_label = {arm.label: arm for arm in (Arm(CONTROL), *self.spec.arms)}
        branches = []
        for branch in self._branches(seeds, arms):
            key, arm = keys.raw_roots("order", [branch.order])[0], by_label[branch.arm]
            branches.append(BranchSetup(key, arm.levers, arm.until))
        return Program(self.spec.experiment, branches, measures=self.measures)

    def job(self, points: Points, arms: Sequence[str], folder: RunFolder) -> runner.Job:
        branches = self._branches(points, arms)
        program = self._ahead or self.program(points, arms)
        keep_every = self.spec.experiment.test.keep_every

        def so_far(curves: Sequence[Curve]) -> Source:
            return self._as_source(dict(zip(branches, curves, strict=True)), points)

        def legs_of(curves: Sequence[Curve]) -> list[Leg | None]:
            return self.next_legs(so_far(curves))

        def keep_weights(log: runner.Log, fetch: Callable[[], State]) -> None:
            if keep_every:
                source = so_far(log.curves)
                metrics = [source.rules_of(branch).metric for branch in branches]
                weights.keep(folder, keep_every, metrics, log, lambda: program.evaluated(fetch()))

        fields = ("arm", "order", "seed") if self.spec.is_across_seeds else ("arm", "order")
        return runner.Job(
            title=self.title,
            program=program,
            names=[{field: getattr(branch, field) for field in fields} for branch in branches],
            next_legs=legs_of,
            first_update=[points[branch.seed].update for branch in branches],
            after_evaluation=keep_weights,
            after_save=functools.partial(self._show, folder),
        )

    def source(self) -> Source:
        """Returns the branches that have ended, with everything that a result records."""
        spec, plateau = self.spec, self._plateau
        labels = [CONTROL, *spec.job["arms"]]
        curves = dict(sorted(self._curves.items(), key=lambda pair: labels.index(pair[0].arm)))
        source = self._as_source(curves, self.points)
        metric = source.rules.metric
        setup = dataclasses.replace(
            source.setup,
            copy_level=metric.stuck if plateau.is_fitted else plateau.levels.copy,
            **metric.as_fields(),
            shortcut_level=plateau.shortcut_level,
            level_is_fitted=plateau.is_fitted,
            arms={arm.label: self._describe_arm(arm) for arm in spec.arms},
            doses=jobs.describe_doses(spec.arms, spec.experiment),
            branch_point=None if spec.is_across_seeds else next(iter(self.points.values())),
            fresh_optimizer=spec.experiment.test.fresh_optimizer,
            accumulates=spec.accumulates,
            takeoff_kind=spec.experiment.task.takeoff_kind,
            timing=Timing.total(self.timings),
        )
        notes = [*self._notes(), *jobs.setting_notes(spec.experiment)]
        return dataclasses.replace(source, setup=setup, notes=notes)

    def _show(self, folder: RunFolder, records: Sequence[Record]) -> None:
        if folder.path != self.spec.folder.path:  # the test's own folder shows every look
            records = [*join_curves(self._curves.values()), *records]
            self.spec.folder.write_records(records)
        self._watch(records)

    def _branches(self, seeds: Iterable[Any], arms: Sequence[str]) -> list[BranchId]:
        """Returns each arm on each start and order, the control first."""
        places = [(seed, order) for seed in seeds for order in self.spec.orders or [order_of(seed)]]
        return [
            BranchId(arm, order, seed=seed) for arm in (CONTROL, *arms) for seed, order in places
        ]

    def _as_source(self, curves: Curves, points: Points) -> Source:
        """Returns as much of the source as it takes to say which branches continue."""
        spec, experiment = self.spec, self.spec.experiment
        arms = {arm.label: arm for arm in spec.arms}
        stuck = {seed: self._stuck_level(curves, seed) for seed in points}
        starts = [SeedStart(seed, stuck[seed], point) for seed, point in points.items()]
        is_fitted = self._plateau.is_fitted
        states = [trusted_state(p.state, level_is_fitted=is_fitted) for p in points.values()]
        metric: Metric = self._plateau.metric
        if stuck:
            metric = metric.stuck_at(statistics.median(stuck.values()))
        setup = Setup(
            copy_level=None,
            arms=dict.fromkeys(arms, ArmInfo()),
            has_one_order=spec.has_one_order,
            starts=starts if spec.is_across_seeds else None,
            looks=self.looks,
            branch_points=spec.job.get("branch_points"),
            rules=experiment.test.rules(metric, experiment.evaluation),
            origin=Origin.ENGINE,
            start=least_certain(states),
        )
        return Source(
            curves,
            setup,
            lambda arm, ours, theirs: jobs.check_arm(arms[arm], ours, theirs, experiment),
        )

    def _stuck_level(self, curves: Curves, seed: int | None) -> float:
        """Returns the task's copy level, or where that will not do, the start's own value."""
        plateau = self._plateau
        control = next(curve for branch, curve in curves.items() if branch.seed == seed)
        if control and (plateau.is_fitted or self.spec.experiment.task.threshold_from_checkpoint):
            return plateau.metric_from(control[plateau.metric.name][0]).stuck or 0.0
        return plateau.levels.copy

    def _describe_arm(self, arm: Arm) -> ArmInfo:
        spec = self.spec
        notes = []
        for later in (each for point in self.points.values() for each in point.borrowed):
            is_used = any(lever.borrows == later.update for lever in arm.levers)
            if is_used and later.state not in (RunState.BEFORE_PLATEAU, RunState.ON_PLATEAU):
                notes.append(
                    f"The weights borrowed from update {later.update:,} had left the plateau: "
                    f"{later.reason}."
                )
        arms = spell_arms([arm], spec.experiment)
        alone = changed(spec.call, arms=arms, orders=None, first_order=None)
        alone = dataclasses.replace(alone, function="branch_test")
        return ArmInfo(
            command=None if spec.is_across_seeds else str(alone),
            call=None if spec.is_across_seeds else alone,
            across_command=self._across_seeds(arm, alone),
            is_rerun=all(lever.is_rerun for lever in arm.levers),
            acted_on=jobs.acted_on(arm, spec.experiment),
            notes=notes[:1] if spec.is_across_seeds else notes,
        )

    def _across_seeds(self, arm: Arm, alone: Call) -> str:
        """Returns the call that tests an arm on seeds that this test has not used."""
        spec, start = self.spec, self.spec.start
        if start and start.seed is None:
            return (
                f"the same test of {arm.label} with {spell_argument('across', 'seeds')}, and as "
                f"{spell_argument('checkpoint')} one from each of six or more fresh runs of your "
                "loop"
            )
        seeds = None
        if spec.is_across_seeds:  # adding to these seeds until p is small would void it
            last = max([0, *self.points, *self.passed_over])
            seeds = list(range(last + 1, last + 1 + 2 * len(self.points)))
        if start:  # so new baselines need the settings of its run
            experiment = spec.experiment.override({"baseline.branch_at": start.update})
            arguments = sources.arguments_for(experiment)
            if not arguments["settings"].get("test.fresh_optimizer"):
                arguments["settings"].pop("test.fresh_optimizer", None)
            alone = changed(alone, checkpoint=None, **arguments)
        return str(
            changed(alone, across="seeds", seeds=seeds, stop=None)
        )  # looks need whole branches

    def _notes(self) -> list[str]:
        spec = self.spec
        notes = [*self.passed_over.values()]
        notes += [_START_NOTES[p.state] for p in self.points.values() if p.state in _START_NOTES]
        without = [start for start in spec.starts if not start.has_optimizer]
        if without and len(without) == len(spec.starts):
            fresh = "No optimizer state was restored, so every branch began with fresh moments."
            return [*notes, fresh]
        for start in without:
            notes.append(
                f"{start} has no optimizer state, so its branches began with fresh moments."
            )
        is_injected = optimizer_state.find(spec.experiment.shapes[1], optimizer_state.is_injected)
        for start in {start.run: start for start in spec.starts}.values():  # one of each run
            changes = _changes_since_training(
                spec, start, has_saved_hyperparameters=bool(is_injected)
            )
            if changes:
                notes.append(f"The control is not the checkpoint's run, continued: {changes}.")
        if spec.experiment.test.fresh_optimizer:
            notes.append("Every branch, the controls included, restarted its optimizer's moments.")
        if is_injected:
            notes.append("The optimizer's hyperparameters are part of its state, and were kept.")
        return notes


def _first_optimizer_state(
    experiment: Experiment, arrays: checkpoints.Arrays, params: Any, update: int
) -> Any:
    """Returns the optimizer state that every branch starts with."""
    transform = experiment.transform
    try:
        state = checkpoints.fit(arrays, {"optimizer": experiment.shapes[1]})["optimizer"]
    except UsageError as error:
        if not experiment.test.fresh_optimizer:
            restart = spell_setting("test.fresh_optimizer", True)
            raise UsageError(f"{error} Or start afresh: {restart}") from None
        steps = update // experiment.behaviour.accumulates  # which is what a schedule counts
        return devices.run_once(lambda p: optimizer_state.start_at(transform, p, steps), params)
    if experiment.test.fresh_optimizer:
        return devices.run_once(
            functools.partial(optimizer_state.restart, transform), state, params
        )
    return state


def _changes_since_training(spec: Spec, start: Start, *, has_saved_hyperparameters: bool) -> str:
    """Describes how the test's training differs from that of the run that it branches from."""
    stored = start.seed is not None and RunFolder(start.run).config()
    if not stored:
        return ""
    names = [name for name in spec.job if name.startswith(("optimizer.", "batch_size"))]
    then = {name: stored["job"].get(name) for name in names}
    changes = differences(then, {name: spec.job[name] for name in names})
    # Other software hashes the same code differently, and saved hyperparameters change a hash.
    is_comparable = stored["versions"] == software()["versions"] and not has_saved_hyperparameters
    hashes = {stored["job"].get("optimizer_code"), spec.job.get("optimizer_code")} - {None}
    return changes or ("its optimizer has been edited" if is_comparable and len(hashes) > 1 else "")
