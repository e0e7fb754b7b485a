"""A checkpoint that a user's own loop saved with Orbax: finding the weights and the state in it."""

import dataclasses
import json
import pathlib
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from plateau_jax import devices, keys
from plateau_jax.analysis.rules import MOST_UPDATES
from plateau_jax.engine import checkpoints
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.models.base import path_name, shapes_by_path
from plateau_jax.optimizers import state as optimizer_state

_Stored = Mapping[str, np.ndarray]
_OPTIMIZERS = re.compile(r"(^|/)(opt|optim|optimi[sz]er|opt_state|optimi[sz]er_state)/")
_MOMENTS = re.compile(
    r"(^|/)(\d+|inner_state)/((mu|nu|trace)/|count$)"
)  # an optax state, under any name
_OUTER_KEY = re.compile(r"(/mu|/nu|/trace|/acc_grads)/params/")
_WRAPPED = re.compile(r"(?<=.)/\d+/$|(^|/)inner_(opt_)?states?/")
_AVERAGES = re.compile(r"(^|/|_)(ema|avg|average)(/|_)")
_NUMBERED = re.compile(r"(?:[A-Za-z][A-Za-z_-]*)?(\d+)")  # a manager's steps
_STEP = re.compile(r"(.*/)?((global|train|training|current)_?)?(step|update|iteration)(/value)?")


@dataclasses.dataclass(frozen=True)
class ForeignCheckpoint:
    """It has the attributes of a `Checkpoint`, but no seed, and no curve to stand on."""

    run: pathlib.Path
    update: int
    arrays: dict[
        str, Any
    ]  # `params`, `optimizer` and any `variables`, in the experiment's structure
    has_optimizer: bool
    reason: str = ""
    seed: None = None
    state: str = "unknown"

    def __str__(self) -> str:
        return f"{self.run}:update={self.update}"


def read_foreign(
    path: pathlib.Path, update: int | None, experiment: Experiment
) -> ForeignCheckpoint:
    """`update` picks among a manager's steps, or says where a lone checkpoint was taken."""
    named = ((_NUMBERED.fullmatch(folder.name), folder) for folder in path.iterdir())
    steps = {
        int(name[1]): folder for name, folder in named if name and checkpoints.is_orbax(folder)
    }
    if steps and update is not None and update not in steps:
        raise UsageError(f"{path} has no step {update}. Choices: {sorted(steps)}.")
    update = max(steps) if steps and update is None else update
    path = steps[update or 0] if steps else path
    stored, (weights, state) = checkpoints.read_foreign(path), experiment.shapes
    params, where = _take_params(stored, weights, experiment.variables, path)
    is_wanted = not experiment.test.fresh_optimizer
    optimizer = _take_optimizer(stored, state, where, path, is_wanted=is_wanted)
    if update is None or steps:  # a manager's numbers may be epochs
        update = _step_of(stored, path, update)
    needs_step = optimizer is None and optimizer_state.find(state, optimizer_state.is_clock)
    if (update is None and needs_step) or (update or 0) > MOST_UPDATES:
        raise UsageError(
            f"{path} does not say at which update it was saved, and the schedule must go on from "
            f"there. Name it: --checkpoint={path}:update=5500"
        )
    if needs_step and optimizer_state.find(state, optimizer_state.is_accumulator):
        raise UsageError(
            f"{path} has no optimizer state, and its step may count batches or accumulated steps, "
            "so the schedule cannot go on from it. Save the optimizer's state too."
        )
    fresh = optimizer is None and devices.run_once(
        lambda p: optimizer_state.start_at(experiment.transform, p, update or 0), params
    )
    arrays = {"params": params, "optimizer": fresh if optimizer is None else optimizer}
    if variables := _take_variables(stored, experiment, path):
        arrays["variables"] = traverse_util.unflatten_dict(variables, sep="/")
    return ForeignCheckpoint(path, update or 0, arrays, has_optimizer=optimizer is not None)


def _is_optimizers(name: str) -> bool:
    return bool(_OPTIMIZERS.search(name) or _MOMENTS.search(name))


def _take_params(
    stored: _Stored, template: Any, variables: Mapping[str, Any], path: pathlib.Path
) -> tuple[Any, str]:
    """The weights, and where in the checkpoint's tree they lie."""
    wanted = shapes_by_path(template)
    is_a_name = _is_optimizers if not any(map(_is_optimizers, wanted)) else _OPTIMIZERS.search
    stored = {name: array for name, array in stored.items() if not is_a_name(name)}
    prefixes = _best_prefixes(stored, wanted)
    prefixes = [prefix for prefix in prefixes if not _AVERAGES.search(prefix)] or prefixes
    problem = _misfit(stored, wanted, prefixes[0])
    problem = problem or _surplus(stored, {*wanted, *variables}, prefixes[0])
    if problem or prefixes[1:]:
        problem = problem or f"it has several sets of weights, under {' and '.join(prefixes)}"
        raise UsageError(
            f"The checkpoint {path} does not fit the model: {problem}. Use the model that saved "
            "it, or save it again with one set of weights and the optimizer's state."
        )
    return _take(stored, template, prefixes[0]), prefixes[0]


def _take_optimizer(
    stored: _Stored, template: Any, weights_at: str, path: pathlib.Path, *, is_wanted: bool
) -> Any:
    """None if it has no optimizer state, or one that does not fit and is not wanted."""
    wanted = shapes_by_path(template)
    if not any("/params/" in name for name in wanted):  # Linen's outer key, if they kept it
        stored = {_OUTER_KEY.sub(r"\1/", name): array for name, array in stored.items()}
    theirs = [name for name in stored if _is_optimizers(name) and not _STEP.fullmatch(name)]
    prefix = _best_prefixes(stored, wanted)[0]
    problem = _misfit(stored, wanted, prefix)
    if not problem:
        # A state that fits only a part of theirs would drop their schedule, or their clipping.
        taken = {prefix + name + end for name in wanted for end in ("", "/value")}
        inside = [name for name in stored if prefix and wanted and name.startswith(prefix)]
        left = [name for name in inside or ([] if wanted else theirs) if name not in taken]
        is_beside_weights = weights_at.rstrip("/0123456789") == prefix.rstrip("/0123456789")
        if left:
            problem = f"the optimizer has no place for its {left[0]}"
        elif wanted and _WRAPPED.search(prefix) and not is_beside_weights:
            problem = f"the optimizer is only the part {prefix} of the one that saved it"
    if not problem:
        return _take(stored, template, prefix)
    if is_wanted and (theirs or not _misfit(stored, wanted, prefix)):
        raise UsageError(
            f"The optimizer state in {path} does not fit the optimizer: {problem}. Use the one "
            "that saved it. To train on with another, pass --set=test.fresh_optimizer=true."
        )
    return None


def _take_variables(stored: _Stored, experiment: Experiment, path: pathlib.Path) -> dict[str, Any]:
    """The model's arrays that are not parameters. One that is never random may be left out."""
    if not (wanted := {name: leaf.shape for name, leaf in experiment.variables.items()}):
        return {}
    prefix, found = _best_prefixes(stored, wanted)[0], {}
    one, other = devices.run_once(
        lambda: [experiment.model.variables(keys.root("seed", seed)) for seed in (1, 2)]
    )
    for name, shape in wanted.items():
        array, problem = _find(stored, prefix + name), _misfit(stored, {name: shape}, prefix)
        if problem and (array is not None or not np.array_equal(one[name], other[name])):
            raise UsageError(
                f"The checkpoint {path} lacks a variable of the model: {problem}. Save every "
                "variable with the parameters, as nnx.state(model) does."
            )
        if array is not None:
            found[name] = np.asarray(array, one[name].dtype)
    return found


def _find(stored: _Stored, name: str) -> np.ndarray | None:
    return stored.get(name, stored.get(f"{name}/value"))  # NNX wraps each array


def _best_prefixes(stored: _Stored, wanted: Mapping[str, Any]) -> list[str]:
    """The places in the checkpoint's tree that hold most of the wanted names."""
    prefixes = {name[: cut.end()] for name in stored for cut in re.finditer("^|/", name)} or {""}
    held = {
        p: sum(_find(stored, p + name) is not None for name in wanted) for p in sorted(prefixes)
    }
    most = max(held.values())
    return [prefix for prefix, count in held.items() if count == most]


def _misfit(stored: _Stored, wanted: Mapping[str, Any], prefix: str) -> str | None:
    for name, shape in wanted.items():
        if (array := _find(stored, prefix + name)) is None:
            return f"it has no {name}, but {', '.join(list(stored)[:3]) or 'nothing'} and so on"
        if array.shape != shape:
            return f"{prefix}{name} has shape {array.shape}, and should have {shape}"
    return None


def _surplus(stored: _Stored, wanted: Collection[str], prefix: str) -> str | None:
    """Weights that the model would leave out, as when the checkpoint has more layers."""
    for name, array in stored.items():
        own = name.removeprefix(prefix)
        is_bias = bool(prefix) and array.ndim == 1 and array.dtype.kind == "f"
        is_weight = name.startswith(prefix) and (array.ndim > 1 or is_bias)
        is_weight = is_weight and not _AVERAGES.search(own)
        if is_weight and own not in wanted and own.removesuffix("/value") not in wanted:
            return f"the model has no place for its {name}"
    return None


def _take(stored: _Stored, template: Any, prefix: str) -> Any:
    return jax.tree.map_with_path(
        lambda path, leaf: np.asarray(_find(stored, prefix + path_name(path)), leaf.dtype), template
    )


def _step_of(stored: _Stored, path: pathlib.Path, numbered: int | None) -> int | None:
    """From a leaf called `step`, else the folder's name, else the optimizer's count."""
    scalars = {name: int(a) for name, a in stored.items() if a.shape == () and a.dtype.kind in "iu"}
    in_name = re.fullmatch(r"(?:(?:step|checkpoint|ckpt)[-_]?)?(\d+)", path.name)
    found = [
        *(value for name, value in scalars.items() if _STEP.fullmatch(name)),
        *_steps_in_json(path),
        *([] if numbered is None else [numbered]),
        *([int(in_name[1])] if in_name else []),
        *(value for name, value in scalars.items() if _OPTIMIZERS.search(name)),
        *(value for name, value in scalars.items() if re.search(r"\d/count$", name)),
    ]
    return found[0] if found else None


def _steps_in_json(path: pathlib.Path) -> list[int]:
    """A manager may keep the step in an item of JSON, beside the arrays."""
    items = [json.loads(file.read_bytes()) for file in path.glob("*/metadata") if file.is_file()]
    pairs = [pair for item in items if isinstance(item, dict) for pair in item.items()]
    return [value for name, value in pairs if _STEP.fullmatch(name) and isinstance(value, int)]
