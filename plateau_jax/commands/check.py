"""`check`: what is wrong with a user's task, model or lever, and what it unlocks."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax

from plateau_jax import devices, keys
from plateau_jax.analysis.curves import CONTROL
from plateau_jax.analysis.referee import shortfall
from plateau_jax.commands import identity, presets, recording
from plateau_jax.commands import validation as vetting
from plateau_jax.commands.arms import Arm, ArmLike, known_levers, read_arms, resolve_arms
from plateau_jax.commands.checking import check_arm
from plateau_jax.commands.experiments import open_experiment
from plateau_jax.engine.program import Branch, Program
from plateau_jax.engine.runner import try_out
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.base import FROM_CHECKPOINT, Lever
from plateau_jax.levers.weights import part_names
from plateau_jax.report.text import Summary, Table
from plateau_jax.store.run_folder import PathLike
from plateau_jax.tasks.base import Task

_UPDATES = 10


def check(
    experiment: Experiment | Task | PathLike, arms: Sequence[ArmLike] | str | Lever = ()
) -> Summary:
    """Tries an experiment for a few updates, and returns a report to print. It writes nothing.

    Args:
        experiment: An experiment, its file, or a task, which is tried with a small transformer.
        arms: Those to try, and to hold to their checks. Default: the levers of its file.

    Raises:
        UsageError: For the first thing that would stop a run, with its fix.
    """
    if isinstance(experiment, Task):
        small = presets.preset("zoology_mqar")
        experiment = dataclasses.replace(small, task=experiment, batch_size=4, preset=None)
    experiment = open_experiment(experiment)
    vetting.vet_experiment(experiment)
    own = list(experiment.file.levers) if experiment.file else []
    tried = resolve_arms(read_arms(arms or own, FROM_CHECKPOINT, experiment), experiment)
    vetting.require_no_second_schedule(experiment, tried)
    identity.code_of(experiment, tried, with_file=False)  # which tries every hook
    findings = list(_try(experiment, tried))
    usable, locked = _sort_arms(experiment)
    tables = [Table("Locked", ["arms", "because"], locked)] if locked else []
    context = [_task(experiment), _model(experiment), f"Arms that fit: {', '.join(usable)}."]
    title = f"Check of {recording.title(experiment)}"
    return Summary(title, context, tables, [_reads(experiment), *findings])


def _task(experiment: Experiment) -> str:
    task, levels = experiment.task, recording.plateau_of(experiment).levels
    facts = [f"rows of {experiment.row_length} tokens, from a vocabulary of {task.vocab_size:,}"]
    if task.is_finite:
        facts.append(f"{len(task.training_rows.tokens):,} rows to train on")
    facts.append(f"{levels.questions:,} answers in each evaluation")
    facts.append(f"a copy level of {levels.copy:.3f}" if task.has_roles else "no roles")
    return f"Task: {'; '.join(facts)}. Knobs: {', '.join(task.knobs()) or 'none'}."


def _model(experiment: Experiment) -> str:
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(experiment.shapes[0]))
    parts = {part: part_names(experiment, part) for part in ("hidden", "copy", "match")}
    named = " ".join(
        f"{part.title()}: {', '.join(paths) or 'none'}." for part, paths in parts.items()
    )
    taps = len(experiment.tapped_layers)
    return f"Model: causal, with {size:,} weights and {taps} tapped layers. {named}"


def _reads(experiment: Experiment) -> str:
    needs = {
        "the task's third array, `referent`": experiment.task.has_roles,
        "pj.tap(scores) in the model's attention": experiment.tapped_layers,
    }
    if missing := [need for need, is_met in needs.items() if not is_met]:
        return f"diagnose can read the curves. The two reads need {', and '.join(missing)}."
    return "diagnose can read the curves and both halves."


def _sort_arms(experiment: Experiment) -> tuple[list[str], list[list[str]]]:
    """The arms that work at their default doses, and why the others do not."""
    usable, locked = ["knob"] if experiment.task.knobs() else [], dict[str, list[str]]()
    for name, kind in known_levers(experiment).items():
        if name != "knob" and (not kind.tasks or experiment.task.name in kind.tasks):
            try:
                resolve_arms(read_arms(name, kind.commands[0], experiment), experiment)
                usable.append(name)
            except UsageError as error:
                locked.setdefault(str(error).removeprefix(f"Arm {name}: "), []).append(name)
    return sorted(usable), [[", ".join(names), reason] for reason, names in locked.items()]


def _try(experiment: Experiment, arms: Sequence[Arm]) -> Iterator[str]:
    """Trains the control and each arm from fresh weights."""
    (key,), every = keys.raw_roots("order", [1]), [Arm(CONTROL), *arms]
    program = Program(experiment, [Branch(key, arm.levers) for arm in every], stops=[_UPDATES])
    params, optimizer = devices.run_once(lambda: experiment.init(keys.root("weights")))
    borrowed = {lever.borrows: params for arm in arms for lever in arm.levers if lever.borrows}
    names = [{"arm": arm.label, "order": 1} for arm in every]
    control, *treated = try_out(
        program, program.shared_state(params, optimizer, borrowed), names, _UPDATES
    )
    if control.diverged:
        raise UsageError(
            f"Training diverges within {_UPDATES} updates. Check the optimizer's rate."
        )
    first, last = control["loss"]
    yield f"In {_UPDATES} updates, the evaluation loss went from {first:.3f} to {last:.3f}."
    for arm, curve in zip(arms, treated, strict=True):
        problem = (
            "it diverged"
            if curve.diverged
            else shortfall(check_arm(arm, [curve], [control], experiment))
        )
        doubt = f"WARNING: in so few updates, {problem}"
        yield f"{arm.label}: {doubt if problem else 'it ran, and its check holds'}."
