"""Seeds from scratch, side by side, with checkpoints to branch from."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from plateau_jax import devices, keys
from plateau_jax.analysis import recipes
from plateau_jax.analysis.curves import CONTROL, Curve
from plateau_jax.analysis.referee import while_treated
from plateau_jax.analysis.rules import MOST_BRANCHES, EarlyCheck, has_missed, training_leg
from plateau_jax.commands import flags as commands
from plateau_jax.commands import identity, recording
from plateau_jax.commands import identity as recognising
from plateau_jax.commands import validation as vetting
from plateau_jax.commands.arms import Arm, ArmLike, read_arms, resolve_arms
from plateau_jax.commands.checking import check_arm, describe_doses
from plateau_jax.commands.experiments import open_experiment
from plateau_jax.commands.piloting import Pilots
from plateau_jax.commands.runs import TrainRun, finish
from plateau_jax.engine import checkpoints, runner
from plateau_jax.engine.program import Branch, Program
from plateau_jax.engine.scoring import evaluate, evaluation_rows
from plateau_jax.engine.step import State
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import Damaged, UsageError, blaming, unknown
from plateau_jax.experiment import Experiment
from plateau_jax.levers.base import FROM_SCRATCH, Lever
from plateau_jax.levers.weights import movement, weight_rms
from plateau_jax.report.board import Watcher, watcher
from plateau_jax.store.run_folder import PathLike, fingerprint


def train(
    experiment: Experiment | PathLike,
    *,
    arms: Sequence[ArmLike] | str | Lever = (),
    seeds: Sequence[int] | None = None,
    cap: int | None = None,
    early_check: tuple[str, float, int] | None = None,
    out: PathLike | None = None,
    time_limit: float | str | None = None,
    tensorboard: bool = False,
) -> TrainRun:
    """Trains several seeds in one program. The same call resumes it, or returns its result.

    Args:
        experiment: An experiment, or a file that defines `experiment()`.
        arms: Recipes to train beside the control, on the same seeds, with their levers always on.
        seeds: Each sets the initial weights and the rows. Default: `baseline.seeds`.
        cap: How many updates, takeoff or not. Default: `baseline.updates`. A larger one extends
            an earlier run in the same folder.
        early_check: A metric, a floor and an update, as in `("verbatim_accuracy", 0.9, 10_000)`.
            A seed that has not reached the floor by that update stops there.
        out: The run folder. Default: one under `runs/`, named by the settings.
        time_limit: Seconds, or text such as `"9m"`.
        tensorboard: Whether to write the curves under `tensorboard/` in the run folder too.

    Raises:
        UsageError: On bad input, before any training.
        Stopped: After saving, at the time limit or on SIGTERM.
    """
    stopper = Stopper(time_limit)
    training = Training(open_experiment(experiment), seeds, cap, out, arms, early_check)
    return training.run(stopper, tensorboard=tensorboard)


class Training:
    """One `train` job, checked and ready to run."""

    def __init__(
        self,
        experiment: Experiment,
        seeds: Sequence[int] | None = None,
        cap: int | None = None,
        out: PathLike | None = None,
        arms: Sequence[ArmLike] | str | Lever = (),
        early_check: Sequence[Any] | None = None,
    ) -> None:
        given = {"baseline.seeds": seeds, "baseline.updates": cap}
        self.experiment = experiment.override({k: v for k, v in given.items() if v is not None})
        self._baseline = self.experiment.baseline
        typed = read_arms(arms, FROM_SCRATCH, experiment)
        if (branches := (len(typed) + 1) * len(self._baseline.seeds)) > MOST_BRANCHES:
            raise UsageError(f"A job takes at most {MOST_BRANCHES} runs. Split the seeds or arms.")
        vetting.vet_experiment(self.experiment)
        vetting.require_room(self.experiment, branches)
        self._arms = resolve_arms(typed, self.experiment)
        self._check = None if early_check is None else _read_check(early_check, self.experiment)
        # The length is left out, so that a run can be extended, as is what only a test reads.
        unused = ("test.", "baseline.updates", "baseline.branch_at")
        settings = self.experiment.identity()
        doses = {arm.label: [*map(identity.doses_of, arm.levers)] for arm in self._arms}
        job: dict[str, Any] = {"kind": "train", "arms": doses}
        job |= {k: v for k, v in settings.items() if not k.startswith(unused)}
        if self._check:
            job["early_check"] = dataclasses.astuple(self._check)
        job |= identity.code_of(self.experiment, self._arms, with_file=False)
        job |= identity.rule_of(self.experiment, self._arms, restarts=False)
        self.job, self.folder = recognising.find_folder(
            job, self.experiment, self._arms, name=experiment.task.name, out=out
        )

    def run(
        self, stopper: Stopper, *, test_updates: int = 0, tensorboard: bool = False
    ) -> TrainRun:
        """Trains to the length asked for. A test's baseline gives the updates that follow it."""
        length, is_baseline = self._baseline.updates, test_updates > 0
        watch = watcher(self.folder, tensorboard)
        if not is_baseline:
            recording.announce(self.experiment)
        with self.folder.claim(self.job):
            result, records = self.folder.result(), self.folder.records()
            reached = max((record["update"] for record in records), default=0)
            if reached > length and not is_baseline:
                raise UsageError(
                    f"{self.folder.path} is already at update {reached:,}, past --cap={length}. "
                    "Raise --cap, or pass another --out."
                )
            if reached <= length and (result is None or result["updates"] < length):
                if reached and not self.folder.saves.exists():
                    raise Damaged(
                        f"{self.folder.saves} is missing, so the run cannot go on from update "
                        f"{reached:,}. Copy it too, or pass another --out."
                    )
                self._train(stopper, test_updates, reached, watch)
            else:
                self.folder.mend_records()
                watch(records)
            return TrainRun(self.folder.path, self.experiment)

    def preview(self) -> str:
        """What `run` would do and cost."""
        self.folder.check(self.job)
        recording.announce(self.experiment)
        job = self._job(self._arms, 0, 0)
        return recording.preview(job, self._start(job.program, self._fresh()), self.folder)

    def _train(self, stopper: Stopper, test_updates: int, reached: int, watch: Watcher) -> None:
        program = self._job(self._arms, 0, reached).program
        recording.begin(self.folder, self.job, program, self._flags)
        (self.folder.path / "result.json").unlink(missing_ok=True)  # an extended run is unfinished
        fresh = self._fresh()
        pilots = Pilots(self.experiment, checkpoints.select(fresh, 0), 0, self.folder, stopper)
        arms = pilots.calibrate(self._arms)
        job = dataclasses.replace(self._job(arms, test_updates, reached), after_save=watch)
        _, log = runner.run(job, self._start(job.program, fresh), self.folder, stopper)
        times = pilots.time_alone([Arm(CONTROL), *arms]) if arms else {}
        result = self._conclude(arms, log.curves, times) | {"timing": log.timing}
        if test_updates:  # nobody waits for a cached baseline's report
            seal = {"metrics": fingerprint({"records": self.folder.records()})}
            self.folder.write_json("result.json", result | seal)
        else:
            finish(self.folder, result)

    @property
    def _flags(self) -> list[str] | None:
        labels, check = [arm.label for arm in self._arms], self.job.get("early_check")
        flags = commands.training_flags(self.experiment, labels, check)
        is_named = flags and commands.can_name(self._arms, self.experiment)
        return [*(flags or ()), f"--cap={self._baseline.updates}"] if is_named else None

    def _conclude(
        self, arms: Sequence[Arm], curves: Sequence[Curve], times: Mapping[str, float]
    ) -> dict[str, Any]:
        baseline = self._baseline
        plateau = recording.plateau_of(self.experiment).fitted_to(curves[: len(baseline.seeds)])
        runs = [n | plateau.summarise(c) for n, c in zip(self._names, curves, strict=True)]
        for run, curve in zip(runs, curves, strict=True):
            run["stopped_at"] = int(curve.updates[-1]) if has_missed(curve, self._check) else None
            run |= recipes.learning(curve, plateau)
        notes, checks, count = recording.setting_notes(self.experiment), [], len(baseline.seeds)
        if baseline.updates < baseline.branch_at and not any(run["takeoff"] for run in runs):
            usual = baseline.branch_at
            notes.append(f"Smoke test: it ended before the usual branch point, update {usual:,}.")
        if check := self._check:
            asked = (
                f"The early check asks for {check.metric} of {check.floor:g} by {check.update:,}"
            )
            notes.append(
                asked + (", after this run's end." if check.update > baseline.updates else ".")
            )
        for index, arm in enumerate(arms, 1):
            sides = while_treated(curves[index * count :][:count], curves[:count])
            checks += check_arm(arm, *sides, self.experiment)
        return {
            **plateau.to_result(),
            "updates": baseline.updates,
            "runs": runs,
            "learned_level": plateau.rule.solved,
            "recipes": [
                recipes.compare(runs[i : i + count], curves[i : i + count], times[runs[i]["arm"]])
                for i in range(0, len(runs) if arms else 0, count)
            ],
            "doses": describe_doses(arms, self.experiment),
            "checks": checks,
            "notes": notes,
        }

    @property
    def _names(self) -> list[dict[str, Any]]:
        labels = [CONTROL, *(arm.label for arm in self._arms)]
        return [{"arm": label, "seed": seed} for label in labels for seed in self._baseline.seeds]

    def _job(self, arms: Sequence[Arm], test_updates: int, reached: int) -> runner.Job:
        experiment, length, check = self.experiment, self._baseline.updates, self._check
        every, store = experiment.evaluation.every, checkpoints.Store(self.folder.checkpoints)

        def keep_checkpoint(clock: int, fetch: Callable[[], State]) -> None:
            if clock and clock in (
                experiment.next_checkpoint(clock),
                length,
                check and check.update,
            ):
                state = fetch()
                tree = {"params": state.params, "optimizer": state.optimizer}
                store.save(clock, tree, {"branches": self._names})

        seed_keys = keys.raw_roots("seed", self._baseline.seeds)
        branches = [Branch(key, arm.levers) for arm in (Arm(CONTROL), *arms) for key in seed_keys]
        asked = [measure for arm in arms for lever in arm.levers for measure in lever.measures]
        measures = [*asked, movement, weight_rms] if arms else []
        return runner.Job(
            title="Baseline" if test_updates else "Training",
            program=Program(experiment, branches, (every, length, reached), measures=measures),
            names=self._names,
            next_legs=lambda curves: [training_leg(c, every, length, check) for c in curves],
            after_evaluation=keep_checkpoint,
            updates_after=test_updates,
        )

    def _fresh(self) -> Any:
        """Weights and optimizer states, stacked by seed."""

        def init(raw: jax.Array) -> Any:
            return self.experiment.init(keys.wrap(raw))

        # One seed at a time, so that a seed's weights do not depend on its company.
        raw = keys.raw_roots("weights", self._baseline.seeds)
        return devices.run_once(lambda r: jax.lax.map(init, r), raw)

    def _start(self, program: Program, fresh: Any) -> State:
        for_each_arm = jax.tree.map(lambda a: np.concatenate([a] * (len(self._arms) + 1)), fresh)
        return program.initial_state(*for_each_arm)


def _read_check(given: Sequence[Any], experiment: Experiment) -> EarlyCheck:
    if not isinstance(given, list | tuple) or len(given) != 3:
        raise UsageError(
            "early_check takes a metric, a floor and an update, as in "
            f"--early_check=verbatim_accuracy,0.9,10000, not {given!r}."
        )
    with blaming("early_check"):
        check = EarlyCheck(*given)
    rows, every = evaluation_rows(experiment), experiment.evaluation.every
    metrics = jax.eval_shape(lambda p: evaluate(p, experiment, rows), experiment.shapes[0])
    if check.metric not in (accuracies := [name for name in metrics if name != "loss"]):
        raise unknown("early_check metric", str(check.metric), accuracies)
    if check.update % every:
        raise UsageError(
            f"early_check needs an update with an evaluation, which is every {every}. "
            f"The next is {check.update + every - check.update % every}."
        )
    return check
