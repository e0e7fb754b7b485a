"""Short runs beside a job: for the doses that only training can find, and to time a recipe."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from plateau_jax import keys
from plateau_jax.analysis.curves import Curve
from plateau_jax.analysis.rules import training_leg
from plateau_jax.commands.arms import Arm
from plateau_jax.engine import runner
from plateau_jax.engine.program import Branch, Program
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import blaming
from plateau_jax.experiment import Experiment
from plateau_jax.levers.base import Lever
from plateau_jax.report.progress import say
from plateau_jax.store.run_folder import RunFolder, fingerprint

_TIMES = "pilots/times.json"
_SECONDS_TIMED = 0.5


@dataclasses.dataclass(frozen=True)
class Pilots:
    """Runs from one state. Each is kept under the job's folder, so it resumes like any other."""

    experiment: Experiment
    start: tuple[Any, Any]  # weights and optimizer state
    first_update: int
    folder: RunFolder
    stopper: Stopper

    def calibrate(self, arms: Sequence[Arm]) -> list[Arm]:
        @functools.cache
        def calibrated(lever: Lever) -> Lever:
            with blaming(f"Arm {lever.name}"):
                return lever.calibrate(self._run, self.experiment)

        return [Arm(arm.label, tuple(map(calibrated, arm.levers))) for arm in arms]

    def time_alone(self, arms: Sequence[Arm]) -> dict[str, float]:
        """Each arm's seconds an update. Beside others, it would pay for their levers too."""
        times = dict((self.folder.read_json(_TIMES) or {}).get("seconds", {}))
        (key,), every = keys.raw_roots("pilot", [0]), self.experiment.evaluation.every
        for arm in (arm for arm in arms if arm.label not in times):
            say(f"Timing {arm.label} alone.")
            program = Program(self.experiment, [Branch(key, arm.levers)], [every], measures=())
            state = program.shared_state(*self.start)
            seconds = program.compile(state, self.first_update)
            times[arm.label] = runner.time_update(program, state, np.ones(1, bool), _SECONDS_TIMED)
            self.folder.write_json(_TIMES, {"seconds": times})
            if len(times) < len(arms) and self.stopper.should_stop(seconds):
                self.stopper.stop(f"while timing the recipes, in {self.folder.path}")
        return times

    def _run(self, levers: Sequence[Lever], updates: int) -> Sequence[Curve]:
        # Rows of its own, so that a dose is not fitted to the rows that test it.
        (key,), every = keys.raw_roots("pilot", [0]), self.experiment.evaluation.every
        branches = [Branch(key, (lever,)) for lever in levers]
        program = Program(self.experiment, branches, stops=(every, updates))
        job = runner.Job(
            "Pilot",
            program,
            [{"arm": repr(lever), "order": 0} for lever in levers],
            lambda curves: [training_leg(curve, every, updates) for curve in curves],
            self.first_update,
        )
        name = fingerprint({"levers": repr(levers), "updates": updates})
        folder = RunFolder(self.folder.pilots / name)
        return runner.run(job, program.shared_state(*self.start), folder, self.stopper)[1].curves
