"""What every job says when it starts, and writes when it starts and ends."""

import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from typing import Any

import plateau_jax
from plateau_jax import devices
from plateau_jax.analysis.plateau import Plateau
from plateau_jax.commands.experiments import source_of
from plateau_jax.commands.presets import POSTS_TASKS, changes_from_preset
from plateau_jax.commands.provenance import provenance
from plateau_jax.engine.program import Program
from plateau_jax.engine.runner import Job, Log, prepare
from plateau_jax.engine.scoring import ORDINARY, evaluation_rows
from plateau_jax.engine.step import State
from plateau_jax.experiment import Experiment
from plateau_jax.report.progress import say
from plateau_jax.store.run_folder import RunFolder, differences
from plateau_jax.tasks.levels import measure_levels

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def title(experiment: Experiment) -> str:
    """For example `mqar, preset small, with test.cap=500`."""
    changes = [f"{path}={value}" for path, value in changes_from_preset(experiment).items()]
    origin = f"preset {experiment.preset}" if experiment.preset else "own settings"
    origin = f"from {experiment.file.path.name}" if experiment.file else origin
    changed = f", with {', '.join(changes[:4])}{' and more' if changes[4:] else ''}"
    return f"{experiment.task.name}, {origin}{changed if changes else ''}"


def announce(experiment: Experiment) -> None:
    say(f"Device: {devices.describe()}. Task: {title(experiment)}.")
    if devices.has_unused_nvidia_card():
        say(
            "Warning: this machine has an NVIDIA driver, but JAX cannot use the card. "
            'In the checkout, with Python 3.12 or later, run: pip install ".[cuda12]"'
        )


def setting_notes(experiment: Experiment) -> list[str]:
    if experiment.preset != "small" or experiment.task.name not in POSTS_TASKS:
        return []
    return ["This result is about the small setting, and may not hold at the post's size."]


def plateau_of(experiment: Experiment) -> Plateau:
    task = experiment.task
    levels = measure_levels(evaluation_rows(experiment)[ORDINARY], task)
    hold = experiment.evaluation.hold
    return Plateau(
        levels,
        experiment.plateau,
        hold,
        task.prerequisites,
        task.ordinary_from,
        is_fitted=not task.has_roles,
        may_memorise=task.is_finite,
    )


def platform() -> dict[str, Any]:
    """What the bits of a run depend on, besides its settings."""
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {
        "plateau_jax": plateau_jax.__version__,
        "versions": versions,
        "device": devices.describe(),
    }


def begin(
    folder: RunFolder, job: Mapping[str, Any], program: Program, flags: Sequence[str] | None
) -> None:
    """Writes `config.json`. A run that goes on keeps the record of where it began."""
    experiment = program.experiment
    machine = platform() | {"tile_widths": program.tiles.widths}
    origin = provenance(job["kind"], flags) | machine
    if folder.has_work() and (stored := folder.config()):
        origin |= {name: stored[name] for name in (*machine, "git_commit")}
        if changes := differences({name: stored[name] for name in machine}, machine):
            say(
                f"Warning: this run began elsewhere ({changes}), so it will not replay bit for bit."
            )
    described = {
        "title": title(experiment),
        "job": job,
        "experiment": experiment.describe(),
        "source": source_of(experiment),
        "takeoff_kind": experiment.task.takeoff_kind,
        "plateau": plateau_of(experiment).to_json(),
    }
    folder.write_json("config.json", origin | described)
    if experiment.file:
        folder.write("experiment.py", experiment.file.source)


def preview(job: Job, state: State, folder: RunFolder) -> str:
    """The resolved config and the plan, with a time measured on a few updates."""
    program = job.program
    _, estimate = prepare(job, state, Log([[] for _ in job.names]))
    settings = [
        f"  {k} = {json.dumps(v)}" for k, v in sorted(program.experiment.describe().items())
    ]
    branches = [
        f"  {' '.join(f'{k}={v}' for k, v in name.items())}  {' '.join(map(repr, branch.levers))}"
        for name, branch in zip(job.names, program.branches, strict=True)
    ]
    return "\n".join(
        [
            "Settings:",
            *settings,
            "Branches:",
            *map(str.rstrip, branches),
            f"Folder: {folder.path}",
            f"Layout: tiles of {program.tiles.widths} on {program.tiles.devices} device(s)",
            f"Time: {estimate}",
            f"Memory: {program.memory_bytes / 1e6:,.0f} MB of arrays, besides JAX and its compiler",
        ]
    )
