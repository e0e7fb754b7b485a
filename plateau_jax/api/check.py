"""`check`: says what is wrong with a user's task, model or lever, and what each unlocks."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from plateau_jax import devices, keys
from plateau_jax.engine.program import BranchSetup, Program
from plateau_jax.engine.runner import try_out
from plateau_jax.engine.scoring import metric_names
from plateau_jax.errors import UsageError
from plateau_jax.experiments import presets
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers.arms import Arm, known_levers, read_arms, resolve_arms
from plateau_jax.levers.base import FROM_CHECKPOINT
from plateau_jax.levers.weights import part_names
from plateau_jax.report.reasons import failed_check
from plateau_jax.report.text import Summary, Table
from plateau_jax.store.run_folder import PathLike
from plateau_jax.tasks.base import Task
from plateau_jax.training import identity, jobs, sources, validation
from plateau_jax.training.jobs import check_arm
from plateau_jax.training.spec import Arms
from plateau_jax.verdict.curves import CONTROL

_UPDATES = 10


def check(experiment: Experiment | Task | PathLike, arms: Arms = ()) -> Summary:
    """Trains an experiment for a few updates, to find its faults before a long run.

    It writes nothing.

    Args:
        experiment: An experiment, its file, or a task, which is tried with a small transformer.
        arms: The arms to try, and to hold to their checks. Default: the levers of its file.

    Returns:
        A report to print: what was found, and which arms and reads the experiment can use.

    Raises:
        UsageError: For the first thing that would stop a run, with its fix.
    """
    if isinstance(experiment, Task):
        small = presets.FOR_ANY_ROWS
        experiment = dataclasses.replace(small, task=experiment, batch_size=4, preset=None)
    experiment = sources.open_experiment(experiment)
    validation.check_experiment(experiment)
    own = list(experiment.file.levers) if experiment.file else []
    tried = resolve_arms(read_arms(arms or own, FROM_CHECKPOINT, experiment), experiment)
    validation.require_no_second_schedule(experiment, tried)
    identity.code_of(experiment, tried, with_file=False)  # which traces every hook
    findings = _try_arms(experiment, tried)
    usable, locked = _sort_arms(experiment)
    context = [_describe_task(experiment), _describe_model(experiment)]
    return Summary(
        title=f"Check of {jobs.title(experiment)}",
        findings=["The experiment is ready to train.", *findings],
        tables=[Table("Fixes that need more from you:", ["fixes", "what is needed"], locked)],
        context=[*context, _describe_reads(experiment), f"Arms that fit: {', '.join(usable)}."],
    )


def _describe_task(experiment: Experiment) -> str:
    task = experiment.task
    knobs = f"Knobs: {', '.join(task.knobs()) or 'none'}."
    if experiment.metric:
        metric = experiment.metric
        fresh = sources.fresh_metrics(experiment)
        values = ", ".join(f"{name} {value:.3g}" for name, value in fresh.items())
        goal = f"The goal of {metric.name} is {metric.goal:g}."
        return f"Task: untrained weights give {values}. {goal} {knobs}"
    levels = sources.plateau_of(experiment).levels
    facts = [f"rows of {experiment.row_length} tokens, from a vocabulary of {task.vocab_size:,}"]
    if task.is_finite:
        facts.append(f"{len(task.training_rows.tokens):,} rows to train on")
    facts.append(f"{levels.questions:,} answers in each evaluation")
    facts.append(f"a copy level of {levels.copy:.3f}" if task.has_roles else "no roles")
    return f"Task: {'; '.join(facts)}. {knobs}"


def _describe_model(experiment: Experiment) -> str:
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(experiment.shapes[0]))
    taps = len(experiment.tapped_layers)
    causal = "causal, with " if experiment.has_rows else ""
    sentences = [f"Model: {causal}{size:,} weights. Attention layers found: {taps}."]
    kinds = {"hidden": "Hidden", "copy": "Value and output", "match": "Query and key"}
    for part, kind in kinds.items():
        sentences.append(f"{kind} matrices: {', '.join(part_names(experiment, part)) or 'none'}.")
    return " ".join(sentences)


def _describe_reads(experiment: Experiment) -> str:
    if experiment.metric:
        return "A diagnosis can use only the curves, since reading the circuit needs a token task."
    missing = []
    if not experiment.task.has_roles:
        missing.append("the task's third array, `referent`")
    if not experiment.tapped_layers:
        missing.append("pj.tap(scores) or pj.dot_product_attention in the model")
    if missing:
        return f"diagnose can read the curves. The two reads need {', and '.join(missing)}."
    return "diagnose can read the curves and both halves."


def _sort_arms(experiment: Experiment) -> tuple[list[str], list[list[str]]]:
    """Returns the arms that work at their default doses, and rows that say why others do not."""
    usable = ["knob"] if experiment.task.knobs() else []
    locked: dict[str, list[str]] = {}
    for name, kind in known_levers(experiment).items():
        if name == "knob" or (kind.tasks and experiment.task.name not in kind.tasks):
            continue
        try:
            resolve_arms(read_arms(name, kind.commands[0], experiment), experiment)
            usable.append(name)
        except UsageError as error:
            locked.setdefault(str(error).removeprefix(f"Arm {name}: "), []).append(name)
    return sorted(usable), [[", ".join(names), reason] for reason, names in locked.items()]


def _try_arms(experiment: Experiment, arms: Sequence[Arm]) -> list[str]:
    """Trains the control and each arm from fresh weights, and returns a finding for each."""
    key = keys.raw_roots("order", [1])[0]
    every = [Arm(CONTROL), *arms]
    program = Program(experiment, [BranchSetup(key, arm.levers) for arm in every])
    params, optimizer = devices.run_once(lambda: experiment.init(keys.root("weights")))
    borrowed = {lever.borrows: params for arm in arms for lever in arm.levers if lever.borrows}
    state = program.shared_state(params, optimizer, borrowed)
    names = [{"arm": arm.label, "order": 1} for arm in every]
    control, *treated = try_out(program, state, names, _UPDATES)
    if control.diverged:
        raise UsageError(
            f"Training diverges within {_UPDATES} updates. Check the optimizer's rate."
        )
    first, last = control["loss"]
    findings = [f"In {_UPDATES} updates, the evaluation loss went from {first:.3f} to {last:.3f}."]
    for name in metric_names(experiment):
        if np.isnan(control[name]).any():
            findings.append(f"WARNING: the metric {name} is not finite.")
    for arm, curve in zip(arms, treated, strict=True):
        problem: str | None = "it diverged"
        if not curve.diverged:
            problem = failed_check(check_arm(arm, [curve], [control], experiment))
        if problem:
            findings.append(f"{arm.label}: WARNING: in so few updates, {problem}.")
        else:
            findings.append(f"{arm.label}: it ran, and its check holds.")
    return findings
