"""A user's `--experiment=FILE.py`. It is run only when they name it, never from a run folder."""

import hashlib
import os
import pathlib
import sys
import types
from collections.abc import Mapping
from typing import Any

from plateau_jax import config, levers
from plateau_jax.commands import presets
from plateau_jax.engine import checkpoints
from plateau_jax.errors import UsageError, users_code
from plateau_jax.experiment import Experiment, File
from plateau_jax.levers.base import Lever
from plateau_jax.models import probing
from plateau_jax.models.base import by_path
from plateau_jax.store.run_folder import PathLike, RunFolder, differences


def open_experiment(given: Any) -> Experiment:
    """The experiment itself, or the one that a file's `experiment()` returns."""
    if isinstance(given, Experiment):
        return given
    if not isinstance(given, str | os.PathLike) or pathlib.Path(given).suffix != ".py":
        raise UsageError(
            f"experiment must be a pj.Experiment, such as pj.preset('mqar'), or a .py file that "
            f"defines experiment(), not {given!r:.80}."
        )
    path = pathlib.Path(given).expanduser()
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Name a file that defines experiment().")
    source = path.read_bytes()
    with users_code(str(path)):
        module = _run(path, source)
        if not callable(getattr(module, "experiment", None)):
            raise UsageError(f"{path} must define experiment(), which returns a pj.Experiment.")
        experiment = module.experiment()
    if not isinstance(experiment, Experiment):
        raise UsageError(
            f"experiment() in {path} must return a pj.Experiment, not {experiment!r:.80}."
        )
    return experiment.from_file(File(path, source, _levers(module), config.flatten(experiment)))


def _run(path: pathlib.Path, source: bytes) -> types.ModuleType:
    # From the source, since Python's cached bytecode can miss an edit made within a second.
    module = types.ModuleType(f"experiment_{hashlib.sha256(source).hexdigest()[:10]}")
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module  # dataclasses look their module up
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import the files beside it
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _levers(module: types.ModuleType) -> dict[str, type[Lever]]:
    """The named levers that it defines or imports, bar ours."""
    ours = [vars(levers)[name] for name in levers.__all__]
    found = {kind.name: kind for kind in ours}
    for kind in vars(module).values():
        if not (isinstance(kind, type) and issubclass(kind, Lever)):
            continue
        if not (hasattr(kind, "name") or kind.__subclasses__()):
            raise UsageError(f'The lever {kind.__name__} needs a name, as in name = "my_lever".')
        if hasattr(kind, "name") and found.setdefault(kind.name, kind) is not kind:
            raise UsageError(
                f"{kind.__name__} and {found[kind.name].__name__} are both named {kind.name}. "
                f'Give {kind.__name__} its own, as in name = "my_{kind.name}".'
            )
    return {name: kind for name, kind in found.items() if kind not in ours}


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
