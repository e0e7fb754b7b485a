"""The steps that `train` and `branch_test` share: starting, pilot runs and manipulation checks."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from plateau_jax import devices, keys
from plateau_jax.engine import runner
from plateau_jax.engine.program import BranchSetup, Program
from plateau_jax.engine.step import State
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import blaming, users_code
from plateau_jax.experiments import presets
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers import is_ours
from plateau_jax.levers.arguments import Check, Evidence
from plateau_jax.levers.arms import Arm
from plateau_jax.levers.base import Lever
from plateau_jax.levers.weights import part_names, take
from plateau_jax.report.progress import say
from plateau_jax.report.text import Preview
from plateau_jax.store.formats import to_json
from plateau_jax.store.provenance import provenance, software
from plateau_jax.store.run_folder import IMPORTS, RunFolder, differences, fingerprint
from plateau_jax.training import sources
from plateau_jax.training.spec import Spec
from plateau_jax.verdict.conclude import while_treated
from plateau_jax.verdict.curves import Curve
from plateau_jax.verdict.results import ActedOn, CheckResult
from plateau_jax.verdict.settings import training_leg

_TIMES = "pilots/times.json"
_SECONDS_TIMED = 0.5
_MOST_CHANGES_NAMED = 4


def title(experiment: Experiment) -> str:
    """Names an experiment, as in `mqar, preset small, with test.cap=500`."""
    origin = f"preset {experiment.preset}" if experiment.preset else "own settings"
    words = f"{experiment.task.name}, {origin}"
    if experiment.file:
        words = f"the experiment in {experiment.file.path.name}"
    changes = [
        f"{path}={value}"
        for path, value in presets.changes_from_preset(experiment).items()
        if path not in ("baseline.seeds", "baseline.updates")  # a result shows these anyway
    ]
    if changes:
        words += f", with {', '.join(changes[:_MOST_CHANGES_NAMED])}"
    return f"{words} and more" if len(changes) > _MOST_CHANGES_NAMED else words


def announce(task: str) -> None:
    """Says what is about to run, and on which device."""
    say(f"Device: {devices.describe()}. Task: {task}.")
    if devices.has_unused_gpu():
        say(
            "Warning: this machine has an NVIDIA driver, but JAX cannot use the GPU. "
            'In the checkout, with Python 3.12 or later, run: pip install ".[cuda12]"'
        )


def setting_notes(experiment: Experiment) -> list[str]:
    if experiment.preset != "small" or experiment.task.name not in presets.POSTS_TASKS:
        return []
    return ["This result is about the small setting, and may not hold at the post's size."]


def platform() -> dict[str, Any]:
    """Returns what the bits of a run depend on, besides its settings."""
    return software() | {"device": devices.describe()}


def begin(spec: Spec, program: Program) -> None:
    """Writes `config.json`. A run that resumes keeps the record of where it began."""
    experiment, folder = spec.experiment, spec.folder
    machine = platform() | {"tile_widths": program.tiles.widths}
    config = provenance(spec.call) | machine
    stored = folder.config() if folder.has_work() else None
    if stored:
        config |= {name: stored[name] for name in (*machine, "git_commit")}
        changes = differences({name: stored[name] for name in machine}, machine)
        if changes:
            say(
                f"Warning: this run began elsewhere ({changes}), so it will not replay bit for bit."
            )
    config |= {
        "title": title(experiment),
        "job": spec.job,
        "experiment": experiment.describe(),
        "source": sources.source_of(experiment),
        "takeoff_kind": experiment.task.takeoff_kind,
        "plateau": to_json(sources.plateau_of(experiment)),
    }
    folder.begin(config)
    if experiment.file:
        folder.write("experiment.py", experiment.file.source)
        for name, source in experiment.file.imports.items():
            folder.write(f"{IMPORTS}/{name}", source)


def preview(spec: Spec, job: runner.Job, state: State, *more: str) -> Preview:
    """Lists the settings and the plan, with a time that is measured on a few updates."""
    program = job.program
    log, live = runner.Log([[] for _ in job.names]), np.ones(len(job.names), bool)
    runner.prepare(job, state, log)
    rate = len(live) / runner.time_update(program, state, live, _SECONDS_TIMED)
    estimate = runner.estimate(job, log, rate)
    lines = ["Settings:"]
    for path, value in sorted(spec.experiment.describe().items()):
        lines.append(f"  {path} = {json.dumps(value)}")
    lines.append("Branches:")
    for name, branch in zip(job.names, program.branches, strict=True):
        fields = " ".join(f"{field}={value}" for field, value in name.items())
        lines.append(f"  {fields}  {' '.join(map(repr, branch.levers))}".rstrip())
    lines += [
        f"Folder: {spec.folder.path}",
        f"Layout: tiles of {program.tiles.widths} on {program.tiles.devices} device(s)",
        f"Time: {estimate}",
        f"Memory: {program.memory_bytes / 1e6:,.0f} MB of arrays, besides JAX and its compiler",
    ]
    return Preview("\n".join([*lines, *more]))


@dataclasses.dataclass(frozen=True)
class Pilots:
    """Short runs beside a job. Each is kept in the job's folder, and resumes like any other.

    They have rows of their own, so that a dose is not fitted to the rows that test it.

    Attributes:
        spec: The job.
        start: The weights and the optimizer state that every pilot begins with.
        first_update: The update that those were saved at.
        stopper: Says when to save and stop.
    """

    spec: Spec
    start: tuple[Any, Any]
    first_update: int
    stopper: Stopper

    def calibrate(self) -> Spec:
        """Returns the job with those doses filled in that only training can find."""

        @functools.cache
        def calibrated(lever: Lever) -> Lever:
            with blaming(f"Arm {lever.name}"):
                return lever.calibrate(self._run, self.spec.experiment)

        arms = [
            dataclasses.replace(arm, levers=tuple(map(calibrated, arm.levers)))
            for arm in self.spec.arms
        ]
        return dataclasses.replace(self.spec, arms=arms)

    def time_alone(self, arms: Sequence[Arm]) -> dict[str, float]:
        """Returns each arm's seconds an update. Beside others, it would pay for their levers."""
        experiment, folder = self.spec.experiment, self.spec.folder
        times = dict((folder.read_json(_TIMES) or {}).get("seconds", {}))
        for arm in arms:
            if arm.label in times:
                continue
            say(f"Timing {arm.label} alone.")
            branch = _pilot_branch(arm.levers)
            program = Program(experiment, [branch], measures=())
            state = program.shared_state(*self.start)
            seconds = program.compile(state, self.first_update)
            times[arm.label] = runner.time_update(program, state, np.ones(1, bool), _SECONDS_TIMED)
            folder.write_json(_TIMES, {"seconds": times})
            if len(times) < len(arms) and self.stopper.should_stop(seconds):
                self.stopper.stop(f"while timing the recipes, in {folder.path}")
        return times

    def _run(self, levers: Sequence[Lever], updates: int) -> Sequence[Curve]:
        every = self.spec.experiment.evaluation.every
        branches = [_pilot_branch((lever,)) for lever in levers]
        program = Program(self.spec.experiment, branches)
        job = runner.Job(
            title="Pilot",
            program=program,
            names=[{"arm": repr(lever), "order": 0} for lever in levers],
            next_legs=lambda curves: [training_leg(curve, every, updates) for curve in curves],
            first_update=self.first_update,
        )
        name = fingerprint({"levers": repr(levers), "updates": updates})
        folder = RunFolder(self.spec.folder.pilots / name)
        _, log = runner.run(job, program.shared_state(*self.start), folder, self.stopper)
        return log.curves


def _pilot_branch(levers: tuple[Lever, ...]) -> BranchSetup:
    return BranchSetup(keys.raw_roots("pilot", [0])[0], levers)


def check_arm(
    arm: Arm, treated: Sequence[Curve], control: Sequence[Curve], experiment: Experiment
) -> list[CheckResult]:
    """Checks each of an arm's levers on every order or seed.

    The lines are those of the first branch that fails, or else of the first branch.
    """
    treated, control = while_treated(treated, control)
    lines: list[CheckResult] = []
    for lever in arm.levers:
        found = []
        for curve, beside in zip(treated, control, strict=True):
            evidence = Evidence(curve, beside)
            found.append((curve, _check_lever(lever, arm, evidence, experiment)))
        failures = [(curve, checks) for curve, checks in found if _has_failed(checks)]
        curve, checks = (failures or found)[0]
        for check in checks:
            if check.delivered is None and any(check.measure == line.measure for line in lines):
                continue  # another of the joined levers has reported it
            line = CheckResult(
                arm=arm.label,
                order=curve.records[0].get("order"),
                seed=curve.records[0].get("seed"),
                lever=lever.name,
                measure=check.measure,
                treated=check.treated if math.isfinite(check.treated) else None,
                control=check.control if math.isfinite(check.control) else None,
                wanted=check.wanted,
                delivered=None if check.delivered is None else bool(check.delivered),
            )
            lines.append(line)
    return lines


def describe_doses(arms: Sequence[Arm], experiment: Experiment) -> dict[str, Any]:
    """Returns what each arm's levers are asked to do, as JSON."""
    doses = {}
    for arm in arms:
        until = {"until": arm.until} if arm.until else {}
        doses[arm.label] = {lever.name: lever.describe(experiment) | until for lever in arm.levers}
    return doses


def acted_on(arm: Arm, experiment: Experiment) -> list[ActedOn]:
    """Returns the weights that each of an arm's levers acts on, if it acts on weights."""
    found = []
    for lever in arm.levers:
        if lever.part:
            of_part = functools.partial(take, experiment=experiment, part=lever.part)
            taken = jax.eval_shape(of_part, experiment.shapes[0])
            matrices = experiment.parts.matrices
            paths = part_names(experiment, lever.part)
            hidden = [m for m in matrices.get(lever.part, matrices["hidden"]) if m.path in paths]
            share = sum(math.prod(m.shape) for m in hidden) / (experiment.parts.hidden_weights or 1)
            found.append(ActedOn(lever.name, lever.part, list(taken), round(share, 4)))
    return found


def _has_failed(checks: Sequence[Check]) -> bool:
    return any(check.delivered is not None and not check.delivered for check in checks)


def _check_lever(lever: Lever, arm: Arm, evidence: Evidence, experiment: Experiment) -> list[Check]:
    with users_code(f"The check of {lever.name}"):
        checks = list(
            lever.check(evidence._while_on(arm.until) if arm.until else evidence, experiment)
        )
        has_failed = _has_failed(checks)
    if lever is arm.levers[-1] and not has_failed:
        checks += _check_for_any_effect(arm, evidence)
    return checks


def _check_for_any_effect(arm: Arm, evidence: Evidence) -> list[Check]:
    """Returns a failed check if the levers did as asked, and the control does the same anyway."""
    if all(lever.is_rerun for lever in arm.levers):  # which is meant to be all but the control
        return []
    if not evidence.differs():
        return [evidence.changed()]
    if all(map(is_ours, arm.levers)):
        return []
    acted = evidence.acted()
    return [] if acted.delivered else [acted]
