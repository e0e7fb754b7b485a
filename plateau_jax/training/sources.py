"""Where an experiment comes from: a user's Python file, or the record of an earlier run.

A user's file is executed only when they name it. The copy that a run folder keeps never is, so
opening somebody's folder runs none of their code.
"""

import ast
import dataclasses
import functools
import hashlib
import os
import pathlib
import sys
import types
from collections.abc import Mapping
from typing import Any

from plateau_jax import config, devices, keys, levers
from plateau_jax.diagnosis.plateau import Levels, Plateau
from plateau_jax.engine import checkpoints
from plateau_jax.engine.scoring import ORDINARY, evaluate_once, evaluation_rows
from plateau_jax.errors import UsageError, spell_argument, users_code
from plateau_jax.experiments import presets
from plateau_jax.experiments.experiment import Experiment, File
from plateau_jax.levers.base import FROM_A_FILE, Lever
from plateau_jax.models import probing
from plateau_jax.models.base import by_path
from plateau_jax.models.losses import LossModel
from plateau_jax.store.run_folder import IMPORTS, PathLike, RunFolder, differences
from plateau_jax.tasks.levels import measure_levels


class OtherTask(UsageError):
    """Raised when a run was trained with another task or model than the experiment's."""


def open_experiment(given: Any) -> Experiment:
    """Returns `given` if it is an experiment, or else runs that file and calls `experiment()`."""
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
        module = _execute(path, source)
        if not callable(getattr(module, "experiment", None)):
            raise UsageError(f"{path} must define experiment(), which returns a pj.Experiment.")
        experiment = module.experiment()
    if not isinstance(experiment, Experiment):
        raise UsageError(
            f"experiment() in {path} must return a pj.Experiment, not {experiment!r:.80}."
        )
    file = File(
        path, source, _find_imports(path, source), _find_levers(module), config.flatten(experiment)
    )
    return experiment.from_file(file)


def _execute(path: pathlib.Path, source: bytes) -> types.ModuleType:
    """Runs a file as a module. It is not imported, since cached bytecode can miss a quick edit."""
    module = types.ModuleType(f"{FROM_A_FILE}{hashlib.sha256(source).hexdigest()[:10]}")
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module  # dataclasses look their module up
    if str(_home_of_imports(path)) not in sys.path:
        sys.path.append(str(_home_of_imports(path)))
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _home_of_imports(path: pathlib.Path) -> pathlib.Path:
    """Returns the folder of the files that an experiment imports: its own, or a run's copies."""
    folder = path.absolute().parent
    return folder / IMPORTS if (folder / IMPORTS).is_dir() and RunFolder(folder).is_run else folder


def _find_imports(path: pathlib.Path, source: bytes) -> dict[str, bytes]:
    """Returns the user's files that a file imports, directly or not."""
    home = _home_of_imports(path)
    found: dict[str, bytes] = {}
    waiting = [(pathlib.Path(), source)]
    while waiting:
        package, text = waiting.pop()
        for node in ast.walk(ast.parse(text)):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level = getattr(node, "level", 0)
            above = [*package.parts[: len(package.parts) + 1 - level]] if level else []
            for alias in node.names:
                words = [
                    *above,
                    *(getattr(node, "module", None) or "").split("."),
                    *alias.name.split("."),
                ]
                for end in range(1, len(words) + 1):
                    stem = pathlib.Path(*words[:end])
                    for file in (pathlib.Path(f"{stem}.py"), stem / "__init__.py"):
                        if file.as_posix() not in found and (home / file).is_file():
                            found[file.as_posix()] = (home / file).read_bytes()
                            waiting.append((file.parent, found[file.as_posix()]))
    return found


def _find_levers(module: types.ModuleType) -> dict[str, type[Lever]]:
    """Returns the user's lever classes that a module defines or imports, by their names."""
    built_in = [getattr(levers, name) for name in levers.__all__]
    by_name: dict[str, type[Lever]] = {}
    for kind in vars(module).values():
        if not (isinstance(kind, type) and issubclass(kind, Lever)) or kind in built_in:
            continue
        if not hasattr(kind, "name"):
            if kind.__subclasses__():  # a base class needs none
                continue
            raise UsageError(f'The lever {kind.__name__} needs a name, as in name = "my_lever".')
        # A subclass that forgot its name is a slip. Any other lever may hide a built-in one.
        parents = [base for base in built_in if issubclass(kind, base) and base.name == kind.name]
        first = parents[0] if parents else by_name.setdefault(kind.name, kind)
        if first is not kind:
            raise UsageError(
                f"{kind.__name__} and {first.__name__} are both named {kind.name}. "
                f'Give {kind.__name__} its own, as in name = "my_{kind.name}".'
            )
    return by_name


def source_of(experiment: Experiment) -> dict[str, Any]:
    """Returns the `source` entry of `config.json`, from which a run's experiment is recovered."""
    file = experiment.file
    return {
        "task": presets.task_flag(experiment),
        "file": str(file.path.absolute()) if file else None,
        "changes": config.changes_from(file.settings, experiment) if file else None,
        "model_probe": experiment.model_probe,
    }


def rebuild(run: PathLike, task: str | None = None) -> Experiment:
    """Builds a run's experiment from its record. Refuses a run that had a user's code.

    Args:
        run: The run's folder.
        task: Where its `.npz` file of rows is now, if it has moved.
    """
    stored = RunFolder(run).require_config()
    stored_task = stored["source"]["task"]
    if not stored_task:
        file = stored["source"]["file"]
        fix = f"pass {spell_argument('experiment', file)}" if file else how_to_supply(run)
        raise UsageError(f"{run} was trained with your own code: {fix}")
    if task is None or task in presets.TASKS or stored_task in presets.TASKS:
        task = stored_task
    return as_trained(presets.rebuild(task, stored["experiment"]), run)


def how_to_supply(run: PathLike) -> str:
    """Returns the advice that a result stores when a run's experiment is not at hand."""
    source = RunFolder(run).require_config()["source"]
    if source["file"]:
        return f"pass --experiment={source['file']}"
    return f"restore {source['task']}" if source["task"] else "in Python, pass it as experiment="


def arguments_for(experiment: Experiment) -> dict[str, Any]:
    """Returns the arguments with which a call names this experiment."""
    if experiment.file:
        return {
            "experiment": experiment.file.path,
            "settings": config.changes_from(experiment.file.settings, experiment),
        }
    task = presets.task_flag(experiment)
    if not task:
        return {"experiment": experiment, "settings": {}}
    base = presets.preset(task, experiment.preset or "small")
    return {
        "task": task,
        "preset": base.preset,
        "settings": config.changes_from(config.flatten(base), experiment),
    }


def as_trained(experiment: Experiment, run: PathLike) -> Experiment:
    """Returns the experiment with the run's changed settings and the run's model variables.

    Raises:
        UsageError: If the run was trained with another task or model.
    """
    if experiment.file:
        changes = RunFolder(run).require_config()["source"]["changes"] or {}
        experiment = experiment.override(changes)
    saved = checkpoints.Store(RunFolder(run).branch_point)
    if experiment.variables and saved.updates():
        arrays, _ = saved.restore(saved.updates()[0])
        experiment = with_variables(experiment, arrays)
    require_fit(run, experiment)
    return experiment


def with_variables(experiment: Experiment, arrays: checkpoints.Arrays) -> Experiment:
    """Returns the experiment with a checkpoint's `variables`, if any, in place of its model's."""
    if "variables" not in arrays:
        return experiment
    variables = by_path(arrays["variables"])
    return experiment.with_parts(model=experiment.model.with_variables(variables))


def as_users(experiment: Experiment | None, params: Any) -> Any:
    """Returns stored weights in the type that the user's `init` returns, if there is one."""
    if experiment is None or not isinstance(experiment.model, LossModel):
        return params
    fitted = checkpoints.fit({"params": params}, {"params": experiment.shapes[0]})
    return experiment.model.as_users(fitted["params"])


def require_fit(run: PathLike, experiment: Experiment) -> None:
    """Refuses another task or model than the run's, on which alone it is known to be stuck."""
    stored = RunFolder(run).require_config()
    changes = differences(_task_and_model(stored["job"]), _task_and_model(experiment.identity()))
    if not changes and not probing.is_same(stored["source"]["model_probe"], experiment.model_probe):
        changes = "the model gives other outputs from the same weights"
    if changes:
        raise OtherTask(
            f"{run} was trained with another task or model: {changes}. "
            "Undo that change, or train a new baseline with it."
        )


def _task_and_model(settings: Mapping[str, Any]) -> dict[str, Any]:
    parts = ("task", "model")
    return {path: value for path, value in settings.items() if path.partition(".")[0] in parts}


def plateau_of(experiment: Experiment) -> Plateau:
    """Returns what it means to be stuck in this experiment, measured on its evaluation rows."""
    task = experiment.task
    if experiment.metric:
        first = fresh_metrics(experiment)[experiment.metric.name]
        return Plateau(
            levels=Levels(first, first, experiment.evaluation.rows),
            rule=experiment.plateau,
            hold=experiment.evaluation.hold,
            prerequisites={},
            ordinary_from=task.ordinary_from,
            is_fitted=True,
            stated=experiment.metric.stuck_at(first),
        )
    return Plateau(
        levels=measure_levels(evaluation_rows(experiment)[ORDINARY], task),
        rule=experiment.plateau,
        hold=experiment.evaluation.hold,
        prerequisites=task.prerequisites,
        ordinary_from=task.ordinary_from,
        is_fitted=not task.has_roles,
        may_memorise=task.is_finite,
    )


def fresh_metrics(experiment: Experiment) -> dict[str, float]:
    """Returns the evaluation metrics of untrained weights."""
    return _fresh_metrics(
        _Untrained(experiment.task, experiment.model, experiment.evaluation.rows, experiment)
    )


@dataclasses.dataclass(frozen=True)
class _Untrained:
    """What those metrics depend on, so that copies of an experiment share them."""

    task: Any
    model: Any
    rows: int
    experiment: Experiment = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=4)
def _fresh_metrics(untrained: _Untrained) -> dict[str, float]:
    experiment = untrained.experiment
    params = devices.run_once(lambda: experiment.init(keys.root("weights"))[0])
    return evaluate_once(params, experiment)
