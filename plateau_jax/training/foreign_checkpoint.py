"""Reading a checkpoint that a user's own training loop saved with Orbax.

Every loop lays its checkpoint out differently. So the arrays are loaded by their paths, such as
`params/embed/table`, and searched for the prefix under which the experiment's own paths lie.
"""

import json
import pathlib
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from plateau_jax import devices, keys
from plateau_jax.engine import checkpoints
from plateau_jax.errors import UsageError, spell_argument, spell_setting
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.models.base import path_name, shapes_by_path
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.training.start import REPLICATED, Start
from plateau_jax.verdict.results import RunState
from plateau_jax.verdict.settings import MOST_UPDATES

_Stored = Mapping[str, np.ndarray]  # a checkpoint's arrays, by path
_Shapes = Mapping[str, Any]  # the experiment's shapes, by path

# Patterns in the paths of a checkpoint's arrays.
_OPTIMIZER_KEY = re.compile(r"(^|/)(opt|optim|optimi[sz]er|opt_state|optimi[sz]er_state)/")
_OPTAX_STATE = re.compile(r"(^|/)(\d+|inner_state)/((mu|nu|trace)/|count$)")  # under any key
_LINEN_OUTER_KEY = re.compile(r"(/mu|/nu|/trace|/acc_grads)/params/")
_INSIDE_A_WRAPPER = re.compile(r"(?<=.)/\d+/$|(^|/)inner_(opt_)?states?/")  # such as optax.chain
_AVERAGED_WEIGHTS = re.compile(r"(^|/|_)(ema|avg|average)(/|_)")
_STEP = re.compile(r"(.*/)?((global|train|training|current)_?)?(step|update|iteration)(/value)?")
# Patterns in the names of folders.
_MANAGER_FOLDER = re.compile(r"(?:[A-Za-z][A-Za-z_-]*)?(\d+)")
_STEP_FOLDER = re.compile(r"(?:(?:step|checkpoint|ckpt)[-_]?)?(\d+)")


def read_foreign(path: pathlib.Path, update: int | None, experiment: Experiment) -> Start:
    """Reads a user's checkpoint into the structure of the experiment's model and optimizer.

    Args:
        path: One checkpoint, or the folder of an Orbax `CheckpointManager`.
        update: Which of a manager's steps to read, by default the last. For one checkpoint, the
            update at which it was saved, by default the one that it records.
        experiment: The experiment that the checkpoint must fit.
    """
    managed = _managed_checkpoints(path)
    if managed:
        update = max(managed) if update is None else update
        if update not in managed:
            raise UsageError(f"{path} has no step {update}. Choices: {sorted(managed)}.")
        path = managed[update]
    stored = checkpoints.read_foreign(path)
    if update is None or managed:  # a manager's numbers may be epochs
        update = _find_step(stored, path, update)
    return match(stored, path, update, experiment)


def match(stored: _Stored, path: pathlib.Path, update: int | None, experiment: Experiment) -> Start:
    """Finds the experiment's weights and optimizer state among arrays that are given by path."""
    params, params_prefix = _take_params(stored, experiment, path)
    optimizer = _take_optimizer(stored, experiment, params_prefix, path)
    has_optimizer = optimizer is not None
    _require_schedule_can_resume(experiment, path, update, has_optimizer)

    if not has_optimizer:
        optimizer = devices.run_once(
            lambda p: optimizer_state.start_at(experiment.transform, p, update or 0), params
        )
    arrays = {"params": params, "optimizer": optimizer}
    variables = _take_variables(stored, experiment, path)
    if variables:
        arrays["variables"] = traverse_util.unflatten_dict(variables, sep="/")
    fields = {"run": path, "seed": None, "update": update or 0, "has_optimizer": has_optimizer}
    return Start.of(**fields, state=RunState.UNKNOWN, reason="", _restored=arrays)


def _managed_checkpoints(path: pathlib.Path) -> dict[int, pathlib.Path]:
    """Returns the checkpoints in a manager's folder, by their number. Empty for any other."""
    found = {}
    for folder in path.iterdir():
        match = _MANAGER_FOLDER.fullmatch(folder.name)
        if match and checkpoints.is_orbax(folder):
            found[int(match[1])] = folder
    return found


def _find_step(stored: _Stored, path: pathlib.Path, manager_step: int | None) -> int | None:
    """Returns the update at which a checkpoint was saved, by the best evidence in it."""
    integers = {}
    for name, array in stored.items():
        if array.shape == () and array.dtype.kind in "iu":
            integers[name] = int(array)
    steps = [value for name, value in integers.items() if _STEP.fullmatch(name)]
    steps += _steps_in_json(path)
    if manager_step is not None:
        steps.append(manager_step)
    in_name = _STEP_FOLDER.fullmatch(path.name)
    if in_name:
        steps.append(int(in_name[1]))
    steps += [value for name, value in integers.items() if _OPTIMIZER_KEY.search(name)]
    steps += [value for name, value in integers.items() if re.search(r"\d/count$", name)]
    return steps[0] if steps else None


def _steps_in_json(path: pathlib.Path) -> list[int]:
    """Returns any steps that a manager saved in a JSON item, beside the arrays."""
    steps = []
    for file in path.glob("*/metadata"):
        item = json.loads(file.read_bytes()) if file.is_file() else None
        if isinstance(item, dict):
            steps += [v for name, v in item.items() if _STEP.fullmatch(name) and isinstance(v, int)]
    return steps


def _require_schedule_can_resume(
    experiment: Experiment, path: pathlib.Path, update: int | None, has_optimizer: bool
) -> None:
    """Refuses a checkpoint that does not say where the learning rate's schedule stands."""
    state = experiment.shapes[1]
    needs_step = not has_optimizer and optimizer_state.find(state, optimizer_state.is_clock)
    if (update is None and needs_step) or (update or 0) > MOST_UPDATES:
        raise UsageError(
            f"{path} does not say at which update it was saved, and the schedule must continue "
            "from "
            f"there. Name it: {spell_argument('checkpoint', f'{path}:update=5500')}"
        )
    if needs_step and optimizer_state.find(state, optimizer_state.is_accumulator):
        raise UsageError(
            f"{path} has no optimizer state, and its step may count batches or accumulated steps, "
            "so the schedule cannot continue from it. Save the optimizer's state too."
        )


def _take_params(stored: _Stored, experiment: Experiment, path: pathlib.Path) -> tuple[Any, str]:
    """Returns the weights, and the prefix under which the checkpoint has them."""
    template = experiment.shapes[0]
    wanted = shapes_by_path(template)
    # A model's own names may look like an optax state. Then only the optimizer's key tells.
    is_state = _OPTIMIZER_KEY.search if any(map(_is_state, wanted)) else _is_state
    stored = {name: array for name, array in stored.items() if not is_state(name)}
    prefixes = _best_prefixes(stored, wanted)
    prefixes = [prefix for prefix in prefixes if not _AVERAGED_WEIGHTS.search(prefix)] or prefixes
    prefix = prefixes[0]
    problem = _mismatch(stored, wanted, prefix)
    problem = problem or _extra_weights(stored, {*wanted, *experiment.variables}, prefix)
    if not problem and len(prefixes) > 1:
        problem = f"it has several sets of weights, under {' and '.join(prefixes)}"
    if problem:
        fix = "Use the model that saved it, or save one set of weights and the optimizer's state."
        arrays = [_lookup(stored, prefix + name) for name in wanted]
        if [getattr(array, "shape", ())[1:] for array in arrays] == list(wanted.values()):
            fix = REPLICATED
        raise UsageError(f"The checkpoint {path} does not fit the model: {problem}. {fix}")
    return _take(stored, template, prefix), prefix


def _extra_weights(stored: _Stored, wanted: Collection[str], prefix: str) -> str | None:
    """Describes a weight that the model would leave out, as when the checkpoint has more layers."""
    for name, array in stored.items():
        own_name = name.removeprefix(prefix)
        if not name.startswith(prefix) or _AVERAGED_WEIGHTS.search(own_name):
            continue
        is_bias = bool(prefix) and array.ndim == 1 and array.dtype.kind == "f"
        is_wanted = own_name in wanted or own_name.removesuffix("/value") in wanted
        if (array.ndim > 1 or is_bias) and not is_wanted:
            return f"the model has no place for its {name}"
    return None


def _take_optimizer(
    stored: _Stored, experiment: Experiment, params_prefix: str, path: pathlib.Path
) -> Any:
    """Returns the optimizer's state. None if there is none, or it does not fit and is not used."""
    template = experiment.shapes[1]
    wanted = shapes_by_path(template)
    if not any("/params/" in name for name in wanted):
        stored = {_LINEN_OUTER_KEY.sub(r"\1/", name): array for name, array in stored.items()}
    prefix = _best_prefixes(stored, wanted)[0]
    mismatch = _mismatch(stored, wanted, prefix)
    problem = mismatch or _extra_state(stored, wanted, prefix, params_prefix)
    if not problem:
        return _take(stored, template, prefix)
    has_no_state = mismatch and not _state_names(stored)
    if has_no_state or experiment.test.fresh_optimizer:
        return None
    raise UsageError(
        f"The optimizer state in {path} does not fit the optimizer: {problem}. Use the one that "
        f"saved it. To train on with another, pass {spell_setting('test.fresh_optimizer', True)}."
    )


def _extra_state(stored: _Stored, wanted: _Shapes, prefix: str, params_prefix: str) -> str | None:
    """Describes saved state that the optimizer would drop, such as a schedule or clipping."""
    if not wanted:  # an optimizer with no state, such as plain SGD
        left_over = _state_names(stored)
    else:
        taken = {prefix + name for name in wanted} | {f"{prefix}{name}/value" for name in wanted}
        inside = [name for name in stored if prefix and name.startswith(prefix)]
        left_over = [name for name in inside if name not in taken]
    if left_over:
        return f"the optimizer has no place for its {left_over[0]}"
    # In a saved tuple (params, state), a number in the prefix is no sign of a wrapper.
    is_beside_params = params_prefix.rstrip("/0123456789") == prefix.rstrip("/0123456789")
    if wanted and _INSIDE_A_WRAPPER.search(prefix) and not is_beside_params:
        return f"the optimizer is only the part {prefix} of the one that saved it"
    return None


def _is_state(name: str) -> bool:
    """Returns whether a path looks like part of an optimizer's state."""
    return bool(_OPTIMIZER_KEY.search(name) or _OPTAX_STATE.search(name))


def _state_names(stored: _Stored) -> list[str]:
    return [name for name in stored if _is_state(name) and not _STEP.fullmatch(name)]


def _take_variables(stored: _Stored, experiment: Experiment, path: pathlib.Path) -> dict[str, Any]:
    """Returns the arrays that are not parameters. One that no seed changes may be absent."""
    wanted = {name: leaf.shape for name, leaf in experiment.variables.items()}
    if not wanted:
        return {}
    prefix = _best_prefixes(stored, wanted)[0]
    one_draw, another_draw = devices.run_once(
        lambda: [experiment.model.variables(keys.root("seed", seed)) for seed in (1, 2)]
    )
    found = {}
    for name, shape in wanted.items():
        array = _lookup(stored, prefix + name)
        if array is None and np.array_equal(one_draw[name], another_draw[name]):
            continue
        problem = _mismatch(stored, {name: shape}, prefix)
        if problem:
            raise UsageError(
                f"The checkpoint {path} lacks a variable of the model: {problem}. Save every "
                "variable with the parameters, as nnx.state(model) does."
            )
        found[name] = np.asarray(array, one_draw[name].dtype)
    return found


def _lookup(stored: _Stored, name: str) -> np.ndarray | None:
    return stored.get(name, stored.get(f"{name}/value"))  # NNX wraps each array


def _best_prefixes(stored: _Stored, wanted: _Shapes) -> list[str]:
    """Returns the prefixes under which the checkpoint has most of the wanted paths."""
    prefixes = {""}
    for name in stored:
        prefixes.update(name[: slash.end()] for slash in re.finditer("/", name))
    counts = {}
    for prefix in sorted(prefixes):
        counts[prefix] = sum(_lookup(stored, prefix + name) is not None for name in wanted)
    most = max(counts.values())
    return [prefix for prefix, count in counts.items() if count == most]


def _mismatch(stored: _Stored, wanted: _Shapes, prefix: str) -> str | None:
    """Describes the first wanted array that is missing or has another shape."""
    for name, shape in wanted.items():
        array = _lookup(stored, prefix + name)
        if array is None:
            others = f", but {', '.join(list(stored)[:3])} and so on" if stored else ""
            return f"it has no {name}{others}"
        if array.shape != shape:
            return f"{prefix}{name} has shape {array.shape}, and should have {shape}"
    return None


def _take(stored: _Stored, template: Any, prefix: str) -> Any:
    """Fills a tree of shapes with the arrays under a prefix."""

    def take_leaf(path: Any, leaf: Any) -> np.ndarray:
        return np.asarray(_lookup(stored, prefix + path_name(path)), leaf.dtype)

    return jax.tree.map_with_path(take_leaf, template)
