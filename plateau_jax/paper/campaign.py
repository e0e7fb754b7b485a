"""Sizes the jobs of the post's studies to a preset, runs them one by one, and estimates their cost.

The campaign's folder has three parts. `evidence/` has what each job has shown, and `starts/` the
checkpoints that tests branch from. `work/` has each job's run folder, and is made again if needed.
"""

import dataclasses
import functools
import shutil
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
import optax

from plateau_jax import config, devices, keys
from plateau_jax.api.diagnose_run import diagnose_run
from plateau_jax.api.results import BranchTest, Run, TrainRun, publish
from plateau_jax.engine import checkpoints
from plateau_jax.engine.program import BranchSetup, Program
from plateau_jax.engine.runner import time_update
from plateau_jax.engine.scoring import evaluation_cost
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import Damaged, unknown
from plateau_jax.experiments import presets
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers import LengthRamp, Muon, SwapHalf
from plateau_jax.levers.weights import rms, take
from plateau_jax.models.base import path_name
from plateau_jax.optimizers import AdamW, muon
from plateau_jax.paper import Claim, evidence, jobs_of, pieces
from plateau_jax.paper.evidence import (
    MQAR,
    MQAR_START,
    Job,
    Reads,
    Scale,
    Seeds,
    StartingPoint,
    Test,
    origin_of,
    scaled,
)
from plateau_jax.paper.post import JOBS
from plateau_jax.report.progress import duration, say
from plateau_jax.report.text import Table
from plateau_jax.store.formats import to_json
from plateau_jax.store.run_folder import RunFolder, differences, fingerprint
from plateau_jax.training.branch_test import run_test
from plateau_jax.training.catalogue import Catalogue
from plateau_jax.training.from_scratch import run_training, summarise
from plateau_jax.training.seed_starts import TooFewSeeds
from plateau_jax.training.spec import Spec, specify_test, specify_training
from plateau_jax.verdict.curves import Record, join_curves, split_curves
from plateau_jax.verdict.looks import fewest_seeds
from plateau_jax.verdict.results import Timing

ORDERS = 3
_SEEDS_OF_A_FIX = range(1, 13)  # a fixed number, so that every arm has all of them, and one look
_STARTS = list(dict.fromkeys(job.start for job in JOBS if isinstance(job, Test)))
_COST_NOTE = """\
A shared job counts for the first study that needs it. Times are for branches that never
take off, at the speed of controls, with one compilation a job. Levers and reads add to that."""


def sized(preset: str, settings: Mapping[str, Any], recipe: int | None) -> dict[str, Experiment]:
    """Returns each task's experiment. A setting changes both, or the one that has it."""
    bases = {task: presets.preset(task, preset) for task in presets.POSTS_TASKS}
    if recipe is None:
        bases = {task: base.override(presets.first_recipe(base)) for task, base in bases.items()}
    paths = {task: config.flatten(base) for task, base in bases.items()}
    known = paths["mqar"] | paths["graded"]
    for path in settings:
        if path not in known:
            raise unknown("setting", path, known)
    experiments = {}
    for task, base in bases.items():
        own = {path: value for path, value in settings.items() if path in paths[task]}
        experiments[task] = base.override(own)
    return experiments


@dataclasses.dataclass(frozen=True)
class Campaign:
    """The post's jobs at one size.

    Attributes:
        bases: Each task's experiment, from `sized`.
        seeds: If given, every job has these in place of its own.
        folder: The campaign's folder.
    """

    bases: Mapping[str, Experiment]
    seeds: Sequence[int] | None
    folder: RunFolder

    def scale(self, job: Job) -> Scale:
        """Returns the figures that a job's doses and lengths are multiples of."""
        base = self.bases[origin_of(job).task]
        own = config.flatten(base)
        scale = Scale(
            rate=own["optimizer.learning_rate"],
            width=own["model.width"],
            head=own["model.width"] // own["model.heads"],
            wait=base.test.usual_wait,
            cap=base.test.cap,
            branch_at=base.baseline.branch_at,
            updates=base.baseline.updates,
        )
        if base.task.name == "mqar":
            return scale | Scale(ramp=LengthRamp().resolve(base).every or 1)
        return scale | Scale(
            verbatim=base.task.ordinary_from,
            properties=own["task.properties"],
            words=own["task.words_per_property"],
        )

    def experiment(self, job: Job) -> Experiment:
        seeds = origin_of(job)
        scale = self.scale(job)
        changes = {"baseline.seeds": self.seeds or range(1, seeds.count + 1)}
        changes |= seeds.settings_at(scale)
        if isinstance(job, Test):
            changes |= job.settings_at(scale)
        experiment = self.bases[seeds.task].override(changes)
        return _with_muon(experiment) if seeds.has_muon else experiment

    def spec(self, job: Seeds | Test, checkpoint: Any = None) -> Spec:
        """Checks a job. A test with no `checkpoint` is checked against a baseline's."""
        arms = job.arms_at(self.scale(job))
        experiment = self.experiment(job)
        if isinstance(job, Seeds):
            specify = functools.partial(specify_training, experiment, arms)
        else:
            across = "seeds" if checkpoint and self._seeds_across(job) else "orders"
            specify = functools.partial(
                specify_test,
                checkpoint,
                arms,
                experiment=experiment,
                across=across,
                orders=ORDERS if across == "orders" else None,
            )
        return self._placed(specify(out=self._work(job)))

    def _placed(self, spec: Spec) -> Spec:
        """Moves a job to a folder of its own, if other seeds or settings have the usual one."""
        stored = spec.folder.config() if spec.folder.is_run else None
        if stored is None or not differences(stored["job"], spec.job):
            return spec
        out = f"{spec.folder.path}-{fingerprint(spec.job)}"
        return dataclasses.replace(spec, folder=RunFolder(out))

    def jobs_for(self, claims: Iterable[Claim]) -> list[Job]:
        """Returns the jobs that these claims need. A test across seeds trains its own starts."""
        return jobs_of(claims, has_own_starts=self._seeds_across)

    def _seeds_across(self, job: Job) -> Sequence[int]:
        """Returns the seeds that a test runs across, or none if it runs from one checkpoint."""
        if not (isinstance(job, Test) and job.is_of_a_fix):
            return ()
        seeds = tuple(self.seeds or _SEEDS_OF_A_FIX)
        is_small = self.bases[job.baseline.task].preset == "small"
        return seeds if is_small and len(seeds) >= fewest_seeds(len(job.arms)) else ()

    def _update_of(self, start: StartingPoint) -> int:
        wanted = int(scaled(start.at, self.scale(start.baseline)))
        return self.experiment(start.baseline).next_checkpoint(wanted)

    def remainder(self, job: Job) -> "Campaign | None":
        """Returns the campaign that runs what the evidence lacks of a job, or None if nothing."""
        digest = pieces.stored(self.folder, [job]).get(job.name)
        if digest is None:
            return self
        experiment, fields = self.experiment(job), digest.fields
        seeds = experiment.baseline.seeds
        if "problem" in fields:
            return None if fields.get("seeds") == list(seeds) else self
        if isinstance(job, Test):
            is_thorough = pieces.retention_of(fields) >= experiment.test.retention
            is_thorough &= bool(digest.seeds) or not self._seeds_across(job)
            return None if is_thorough and not fields.get("is_cut_short") else self
        length = experiment.baseline.updates
        lacking = [seed for seed in seeds if digest["finished"].get(seed, 0) < length]
        return dataclasses.replace(self, seeds=lacking) if lacking else None

    def run(self, job: Job, stopper: Stopper) -> None:
        """Runs the job, or what is left of it, and keeps its evidence."""
        run: Run[Any] | None
        if isinstance(job, Seeds):
            self._train(job, stopper)
            return
        if isinstance(job, Reads):
            baseline = self._train(job.baseline, stopper)
            out = baseline.path.with_name(baseline.path.name.replace(job.baseline.name, job.name))
            run = diagnose_run(baseline, None, None, {}, out)
        else:
            run = self._test(job, stopper)
        if run is None:
            name = origin_of(job).name
            problem = f"no seed of {name} was on the plateau; see work/, and try other --seeds"
            if self._seeds_across(job):
                problem = "too few seeds were on the plateau; try more --seeds"
            seeds = self.experiment(job).baseline.seeds
            pieces.store(self.folder, job, {"problem": problem, "seeds": seeds})
        else:
            self._store(job, run)

    def _store(self, job: Job, run: Run[Any]) -> None:
        records = join_curves(RunFolder(run.path).curves())
        fields = evidence.condense(job, run.config, records, run.result or {})
        fields |= {"scale": self.scale(job), "is_shortened": self._is_shortened(job)}
        if isinstance(job, Test):
            fields["retention"] = self.experiment(job).test.retention
        if isinstance(job, Reads):
            fields["updates"] = self.experiment(job).baseline.updates
        if job is MQAR:
            self._weigh(fields["branches"], run)
        pieces.store(self.folder, job, fields, records)

    def _weigh(self, seeds: Sequence[dict[str, Any]], run: Run[Any]) -> None:
        """Adds to each seed the RMS of its hidden matrices at the branch point, if it got there."""
        store = checkpoints.Store(RunFolder(run.path).checkpoints)
        update = self._update_of(MQAR_START)
        if update in store.updates():
            params = store.restore(update)[0]["params"]
            for index, seed in enumerate(seeds):
                hidden = take(checkpoints.select(params, index), self.experiment(MQAR), "hidden")
                seed["hidden_rms"] = float(rms(hidden))

    def _store_unfinished(self, job: Seeds | Test, spec: Spec, records: Sequence[Record]) -> None:
        """Keeps what a run has shown so far, so that it counts even if it never resumes."""
        if spec.folder.is_finished or not records:
            return
        fields: dict[str, Any] = {}
        if isinstance(job, Seeds):
            curves = list(split_curves(records).values())
            result = to_json(summarise(spec, curves, {}, Timing.total([])))
            fields = evidence.condense(job, spec.folder.require_config(), records, result)
        fields |= {"scale": self.scale(job), "is_shortened": True, "is_cut_short": True}
        pieces.store(self.folder, job, fields, records)

    def estimate(self, left: Mapping[str, Sequence[Job]]) -> str:
        """Tabulates what each study's jobs cost, from a few timed updates of each task."""
        speed_of = functools.cache(lambda task: _measure_speed(self.bases[task]))
        costs = {}
        for study, jobs in left.items():
            each = []
            for job in jobs:
                rest = self.remainder(job) or self
                each.append(rest._cost(job, *speed_of(origin_of(job).task)))
            costs[study] = sum(each, np.zeros(4))
        costs["all"] = sum(costs.values(), np.zeros(4))
        rows = []
        for study, (*counts, seconds) in costs.items():
            rows.append([study, *(f"{count:,.0f}" for count in counts), duration(seconds)])
        header = ["study", "jobs left", "branches", "most updates", "time, up to"]
        return f"{Table('', header, rows).to_text()}\n\n{_COST_NOTE}"

    def _cost(self, job: Job, seconds: float, compiling: float) -> np.ndarray:
        """Returns a job's row: one job, its branches, their updates and the seconds."""
        if isinstance(job, Reads):
            return np.array([1, 0, 0, compiling])
        experiment = self.experiment(job)
        if isinstance(job, Seeds):
            each, length = len(experiment.baseline.seeds), experiment.baseline.updates
        else:
            each = len(self._seeds_across(job)) or ORDERS
            length = experiment.test.cap + experiment.test.retention
        branches = each * (len(job.arms) + 1)
        base = self.bases[origin_of(job).task]
        seconds *= max(1, experiment.parts.hidden_weights / base.parts.hidden_weights)
        return np.array([1, branches, branches * length, compiling + branches * length * seconds])

    def _is_shortened(self, job: Job) -> bool:
        task = origin_of(job).task
        base = self.bases[task]
        usual = presets.preset(task, base.preset or "small")
        if isinstance(job, Test):
            return base.test.cap < usual.test.cap
        return base.baseline.updates < usual.baseline.updates

    def _train(self, seeds: Seeds, stopper: Stopper) -> Run[Any]:
        spec = self.spec(seeds)
        watch = functools.partial(self._store_unfinished, seeds, spec)
        run_training(spec, stopper, watch, publish=publish)
        run = TrainRun(spec.folder.path, spec.experiment)
        self._store(seeds, run)
        for start in _STARTS:
            if start.baseline is seeds and not self._kept(start).is_run:
                self._keep(start, RunFolder(run.path))
        return run

    def _test(self, test: Test, stopper: Stopper) -> Run[Any] | None:
        """Runs a test. Returns None if too few seeds have a checkpoint on the plateau."""

        def run_from(checkpoint: Any) -> Run[Any]:
            spec = self.spec(test, checkpoint)
            run_test(spec, stopper, functools.partial(self._store_unfinished, test, spec), publish)
            return BranchTest(spec.folder.path, spec.experiment)

        if self._seeds_across(test):
            starts = self._train_starts(test, stopper)
            try:
                return run_from(starts)
            except TooFewSeeds:
                return None
        kept = self._kept(test.start)
        _discard_if_damaged(kept)
        if not kept.is_run:
            self._train(test.baseline, stopper)
        if not kept.is_run:
            return None
        update = checkpoints.Store(kept.checkpoints).updates()[0]
        return run_from(Catalogue(kept.path).pick(update=update))

    def _train_starts(self, test: Test, stopper: Stopper) -> Sequence[Any]:
        """Trains a test's seeds as far as its start, and returns a checkpoint of each."""
        start = test.start
        at = self._update_of(start)
        length = max([at, *self._lent(start, at)])
        settings = {"baseline.seeds": self._seeds_across(test), "baseline.updates": length}
        out = self.folder.path / "work" / f"{start.name}_starts"
        spec = specify_training(self.experiment(start.baseline), settings=settings, out=out)
        run_training(spec := self._placed(spec), stopper, publish=publish)
        return Catalogue(spec.folder.path, until=at, preferred=at).each_seed()

    def _lent(self, start: StartingPoint, update: int) -> list[int]:
        """Returns the later update that `swap_half` borrows, if this start lends one."""
        at_start = self.experiment(start.baseline).override({"baseline.branch_at": update})
        return [SwapHalf().resolve(at_start).at or 0] if start.lends else []

    def _keep(self, start: StartingPoint, baseline: RunFolder) -> None:
        """Copies one seed's curve and checkpoint, as a run of its own that is small to carry."""
        at = self._update_of(start)
        chosen = Catalogue(baseline.path, until=at, preferred=at).on_plateau()
        if chosen is None:
            return
        updates = [chosen.update, *self._lent(start, chosen.update)]
        kept = self._kept(start)
        shutil.rmtree(kept.path, ignore_errors=True)  # a copy that was cut short
        source = checkpoints.Store(baseline.checkpoints)
        for update in sorted(set(updates) & set(source.updates())):
            arrays, info = source.restore(update)
            index = [branch["seed"] for branch in info["branches"]].index(chosen.seed)
            own = slice(index, index + 1)
            checkpoints.Store(kept.checkpoints).save(
                update, checkpoints.select(arrays, own), {"branches": info["branches"][own]}
            )
        kept.write_curves(curve for curve in baseline.curves() if curve.number == chosen.seed)
        kept.write_json("config.json", baseline.require_config())

    def _kept(self, start: StartingPoint) -> RunFolder:
        return RunFolder(self.folder.path / "starts" / start.name)

    def _work(self, job: Job) -> str:
        return str(self.folder.path / "work" / job.name)


def _with_muon(experiment: Experiment) -> Experiment:
    """Gives the hidden matrices to Muon, with the lever's rate, warm-up and weight decay."""
    rate = cast(float, Muon().resolve(experiment).lr)
    settings = config.flatten(experiment)
    is_hidden = jax.tree.map_with_path(
        lambda path, _: path_name(path) in experiment.hidden_matrices, experiment.shapes[0]
    )
    schedule = AdamW(rate, warmup=settings["optimizer.warmup"]).schedule
    hidden = muon(schedule, weight_decay=settings["optimizer.weight_decay"])
    parts = {"hidden": hidden, "other": experiment.transform}
    labels = jax.tree.map(lambda hidden: "hidden" if hidden else "other", is_hidden)
    return experiment.with_parts(optimizer=optax.partition(parts, labels))


def _discard_if_damaged(start: RunFolder) -> None:
    store = checkpoints.Store(start.checkpoints)
    try:
        if start.is_run and not (start.curves() and store.updates()):
            raise Damaged(f"{start.path} lacks its curve or its checkpoints")
        for update in store.updates():
            store.restore(update)
    except Damaged as error:
        say(f"Warning: the start will be made again. {str(error).partition('. ')[0]}.")
        shutil.rmtree(start.path)


def _measure_speed(experiment: Experiment) -> tuple[float, float]:
    """Returns the seconds for one update of one branch on a full machine, and to compile."""
    say(f"Timing {experiment.task.name}.")
    count = jax.local_device_count() * (1 if devices.is_cpu() else 2 * ORDERS)
    branches = [BranchSetup(key) for key in keys.raw_roots("pilot", range(count))]
    program = Program(experiment, branches)
    state = program.shared_state(*devices.run_once(lambda: experiment.init(keys.root("weights"))))
    compiling = program.compile(state, 0)
    seconds = time_update(program, state, np.ones(count, bool), 0.3) / count
    return seconds * (1 + evaluation_cost(experiment) / experiment.evaluation.every), compiling
