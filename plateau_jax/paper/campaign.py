"""The jobs of the post's studies, sized to a preset and run one by one.

The campaign's folder has three parts. `evidence/` marks a job as done, and `starts/` has the
checkpoints that tests branch from. `work/` has each job's run folder, and is made again if needed.
"""

import dataclasses
import functools
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from plateau_jax import config, devices, keys
from plateau_jax.commands import presets
from plateau_jax.commands.branch_test import run_test
from plateau_jax.commands.catalogue import Catalogue, Checkpoint
from plateau_jax.commands.diagnose_run import diagnose_run
from plateau_jax.commands.runs import Run
from plateau_jax.commands.spec import Plan, plan_test
from plateau_jax.commands.train import Training
from plateau_jax.engine import checkpoints
from plateau_jax.engine.program import Branch, Program
from plateau_jax.engine.runner import time_update
from plateau_jax.engine.scoring import evaluation_cost
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import Damaged, unknown
from plateau_jax.experiment import Experiment
from plateau_jax.levers import LengthRamp, SwapHalf
from plateau_jax.paper import evidence
from plateau_jax.paper.evidence import Job, Reads, Scale, Seeds, Start, Test, origin_of, scaled
from plateau_jax.paper.post import JOBS
from plateau_jax.report.progress import duration, say
from plateau_jax.report.text import Table
from plateau_jax.store.run_folder import RunFolder

ORDERS = 3
_STARTS = list(dict.fromkeys(job.start for job in JOBS if isinstance(job, Test)))


def sized(preset: str, settings: Mapping[str, Any]) -> dict[str, Experiment]:
    """Each task's experiment. A setting changes both, or the one that has it."""
    bases = {task: presets.preset(task, preset) for task in presets.POSTS_TASKS}
    paths = {task: config.flatten(base) for task, base in bases.items()}
    for path in settings.keys() - (known := paths["mqar"] | paths["graded"]):
        raise unknown("setting", path, known)
    return {
        task: base.override({p: value for p, value in settings.items() if p in paths[task]})
        for task, base in bases.items()
    }


@dataclasses.dataclass(frozen=True)
class Campaign:
    """`bases` are from `sized`. With `seeds`, every job has those in place of its own."""

    bases: Mapping[str, Experiment]
    seeds: Sequence[int] | None
    folder: RunFolder

    def scale(self, job: Job) -> Scale:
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
        words, properties = own["task.words_per_property"], own["task.properties"]
        return scale | Scale(verbatim=base.task.ordinary_from, properties=properties, words=words)

    def experiment(self, job: Job) -> Experiment:
        seeds, scale = origin_of(job), self.scale(job)
        numbers = self.seeds or range(1, seeds.count + 1)
        changes = {"baseline.seeds": numbers} | seeds.settings_at(scale)
        return self.bases[seeds.task].override(
            changes | (job.settings_at(scale) if isinstance(job, Test) else {})
        )

    def plan(self, test: Test, checkpoint: Checkpoint | None) -> Plan:
        return plan_test(
            checkpoint,
            test.arms_at(self.scale(test)),
            experiment=self.experiment(test),
            settings={},
            orders=ORDERS,
            first_order=1,
            out=self._work(test),
        )

    def training(self, seeds: Seeds) -> Training:
        arms = seeds.arms_at(self.scale(seeds))
        return Training(self.experiment(seeds), out=self._work(seeds), arms=arms)

    def run(self, job: Job, stopper: Stopper) -> None:
        """Runs the job, or what is left of it, and keeps its evidence."""
        run: Run
        if isinstance(job, Seeds):
            run = self._train(job, stopper)
        elif isinstance(job, Reads):
            run = diagnose_run(self._train(job.baseline, stopper), None, None, {}, self._work(job))
        else:
            kept = self._kept(job.start)
            _discard_if_damaged(kept)
            if not kept.is_run:
                self._train(job.baseline, stopper)
            if not kept.is_run:
                return self._give_up(job, f"no seed of {job.baseline.name} was on the plateau")
            catalogue = Catalogue(kept.path)
            checkpoint = catalogue.pick(update=checkpoints.Store(kept.checkpoints).updates()[0])
            run = run_test(self.plan(job, checkpoint), stopper)
        records = RunFolder(run.path).records()
        fields = evidence.condense(job, run.config, records, run.result or {})
        sizes = {"scale": self.scale(job), "is_shortened": self._is_shortened(job)}
        return evidence.store(self.folder, job, fields | sizes)

    def _is_shortened(self, job: Job) -> bool:
        base = self.bases[task := origin_of(job).task]
        own, usual = map(config.flatten, (base, presets.preset(task, base.preset or "small")))
        length = "test.cap" if isinstance(job, Test) else "baseline.updates"
        return bool(own[length] < usual[length])

    def _give_up(self, job: Job, problem: str) -> None:
        advice = f"see work/{origin_of(job).name}, and try other --seeds"
        evidence.store(self.folder, job, {"problem": f"{problem}; {advice}"})

    def _train(self, seeds: Seeds, stopper: Stopper) -> Run:
        run = self.training(seeds).run(stopper)
        for start in (s for s in _STARTS if s.baseline is seeds and not self._kept(s).is_run):
            self._keep(start, RunFolder(run.path))
        return run

    def _keep(self, start: Start, baseline: RunFolder) -> None:
        """Copies one seed's curve and checkpoint, as a run of its own that is small to carry."""
        experiment = self.experiment(start.baseline)
        at = experiment.next_checkpoint(int(scaled(start.at, self.scale(start.baseline))))
        if not (chosen := Catalogue(baseline.path, until=at, preferred=at).on_plateau()):
            return
        updates, kept = [chosen.update], self._kept(start)
        if start.lends:
            borrower = SwapHalf().resolve(experiment.override({"baseline.branch_at": updates[0]}))
            updates.append(borrower.at or 0)
        shutil.rmtree(kept.path, ignore_errors=True)  # a copy that was cut short
        source = checkpoints.Store(baseline.checkpoints)
        for update in (update for update in updates if update in source.updates()):
            arrays, info = source.restore(update)
            index = [branch["seed"] for branch in info["branches"]].index(chosen.seed)
            own = slice(index, index + 1)
            checkpoints.Store(kept.checkpoints).save(
                update, checkpoints.select(arrays, own), {"branches": info["branches"][own]}
            )
        kept.write_records(r for r in baseline.records() if r["seed"] == chosen.seed)
        kept.write_json("config.json", baseline.require_config())

    def _kept(self, start: Start) -> RunFolder:
        return RunFolder(self.folder.path / "starts" / start.name)

    def _work(self, job: Job) -> str:
        return str(self.folder.path / "work" / job.name)


def _discard_if_damaged(start: RunFolder) -> None:
    store = checkpoints.Store(start.checkpoints)
    try:
        if start.is_run and not (start.records() and store.updates()):
            raise Damaged(f"{start.path} lacks its curve or its checkpoints")
        for update in store.updates():
            store.restore(update)
    except Damaged as error:
        say(f"Warning: the start will be made again. {str(error).partition('. ')[0]}.")
        shutil.rmtree(start.path)


_NOTE = """A shared job counts for the first study that needs it. Times are for branches that never
take off, at the speed of controls, with one compilation a job. Levers and reads add to that."""


def estimate(campaign: Campaign, left: Mapping[str, Sequence[Job]]) -> str:
    """A table with a row for each study."""
    speed = functools.cache(lambda task: _measure(campaign.bases[task]))

    def cost(job: Job) -> np.ndarray:
        """Jobs, branches, updates and seconds."""
        experiment, task = campaign.experiment(job), origin_of(job).task
        seconds, compiling = speed(task)
        if isinstance(job, Reads):
            return np.array([1, 0, 0, compiling])
        if isinstance(job, Seeds):
            each, length = len(experiment.baseline.seeds), experiment.baseline.updates
        else:
            each, length = ORDERS, experiment.test.cap + experiment.test.retention
        branches = each * (len(job.arms) + 1)
        seconds *= max(1, experiment.hidden_weights / campaign.bases[task].hidden_weights)
        return np.array([1, branches, branches * length, compiling + branches * length * seconds])

    costs = {name: sum(map(cost, jobs), np.zeros(4)) for name, jobs in left.items()}
    costs["all"] = sum(costs.values(), np.zeros(4))
    rows = [
        [name, *(f"{n:,.0f}" for n in counts), duration(seconds)]
        for name, (*counts, seconds) in costs.items()
    ]
    header = ["study", "jobs left", "branches", "most updates", "time, up to"]
    return f"{Table('', header, rows).to_text()}\n\n{_NOTE}"


def _measure(experiment: Experiment) -> tuple[float, float]:
    """The seconds for one update of one branch on a full machine, and for a compilation."""
    say(f"Timing {experiment.task.name}.")
    count = jax.local_device_count() * (1 if devices.is_cpu() else 2 * ORDERS)
    branches = [Branch(key) for key in keys.raw_roots("pilot", range(count))]
    program = Program(experiment, branches, stops=[experiment.evaluation.every])
    state = program.shared_state(*devices.run_once(lambda: experiment.init(keys.root("weights"))))
    compiling = program.compile(state, 0)
    seconds = time_update(program, state, np.ones(count, bool), 0.3) / count
    return seconds * (1 + evaluation_cost(experiment) / experiment.evaluation.every), compiling
