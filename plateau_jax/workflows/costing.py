"""What a campaign's jobs cost, from a few timed updates of each task."""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from plateau_jax import devices, keys
from plateau_jax.engine.program import Branch, Program
from plateau_jax.engine.runner import time_update
from plateau_jax.engine.scoring import evaluation_cost
from plateau_jax.experiment import Experiment
from plateau_jax.report.progress import duration, say
from plateau_jax.report.text import Table
from plateau_jax.studies.jobs import Job, Reads, Seeds, origin_of
from plateau_jax.workflows.campaign import ORDERS, Campaign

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
