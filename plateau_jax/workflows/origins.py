"""The experiment that a stored run was trained with: recording, rebuilding and checking it."""

from collections.abc import Mapping
from typing import Any

from plateau_jax import checkpoints, config, presets
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.models import probing
from plateau_jax.models.base import by_path
from plateau_jax.run_folder import PathLike, RunFolder, differences


def source_of(experiment: Experiment) -> dict[str, Any]:
    """What `config.json` needs for the functions below."""
    file = experiment.file
    return {
        "task": presets.task_flag(experiment),
        "file": file and str(file.path.absolute()),
        "changes": file and config.changes_from(file.settings, experiment),
        "model_probe": experiment.model_probe,
    }


def rebuild(run: PathLike, task: str | None = None) -> Experiment:
    """The run's experiment, if it has none of a user's code. `task` may say where its rows are."""
    stored = RunFolder(run).require_config()
    if not (flag := stored["source"]["task"]):
        raise UsageError(f"{run} was trained with your own code: {how_to_supply(run)}")
    if flag not in presets.TASKS and task not in (None, *presets.TASKS):
        flag = task
    return as_trained(presets.rebuild(flag, stored["experiment"]), run)


def settings_of(run: PathLike, experiment: Experiment) -> dict[str, Any]:
    """Those that a command starts from, given the run and any file of the experiment. Else none."""
    source = RunFolder(run).require_config()["source"]
    if experiment.file:
        return config.flatten(
            experiment.override(
                {**config.settable(experiment.file.settings), **(source["changes"] or {})}
            )
        )
    return config.flatten(rebuild(run)) if source["task"] else {}


def how_to_supply(run: PathLike) -> str:
    source = RunFolder(run).require_config()["source"]
    if source["file"]:
        return f"pass --experiment={source['file']}"
    return f"restore {source['task']}" if source["task"] else "in Python, pass it as experiment="


def as_trained(experiment: Experiment, run: PathLike) -> Experiment:
    """A file's experiment gets the run's `--set` again. Refuses another task or model."""
    if experiment.file:
        changes = RunFolder(run).require_config()["source"]["changes"] or {}
        experiment = experiment.override(changes)
    kept = checkpoints.Store(RunFolder(run).branch_point)
    if experiment.variables and kept.updates():
        experiment = with_variables(experiment, kept.restore(kept.updates()[0])[0])
    require_fit(run, experiment)
    return experiment


def with_variables(experiment: Experiment, arrays: checkpoints.Arrays) -> Experiment:
    """The experiment, with any `variables` of a checkpoint in place of its model's own."""
    if "variables" not in arrays:
        return experiment
    variables = by_path(arrays["variables"])
    return experiment.with_parts(model=experiment.model.with_variables(variables))


def require_fit(run: PathLike, experiment: Experiment) -> None:
    """A checkpoint is only known to be stuck on the task and the model that it was trained with."""

    def shaping(described: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in described.items() if k.partition(".")[0] in ("task", "model")}

    stored = RunFolder(run).require_config()
    changes = differences(shaping(stored["job"]), shaping(experiment.identity()))
    if not changes and not probing.is_same(stored["source"]["model_probe"], experiment.model_probe):
        changes = "the model gives other logits from the same weights"
    if changes:
        raise UsageError(
            f"{run} was trained with another task or model: {changes}. "
            "Undo that change, or train a new baseline with it."
        )
