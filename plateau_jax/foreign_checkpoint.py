"""A checkpoint that a user's own loop saved with Orbax: finding the weights and the state in it."""

import dataclasses
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from plateau_jax import checkpoints, devices, optimizers
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.models.base import path_name, shapes_by_path
from plateau_jax.protocol import MOST_UPDATES

UNKNOWN = "unknown"
_Stored = Mapping[str, np.ndarray]
_OPTIMIZERS = re.compile(r"(^|/)(opt|optim|optimi[sz]er|opt_state|optimi[sz]er_state)/")
_AVERAGES = re.compile(r"(^|/|_)(ema|avg|average)(/|_)")
_NUMBERED = re.compile(r"(?:[a-z]+[-_]?)?(\d+)")  # a manager's steps
_STEP = re.compile(r"(.*/)?(step|global_step|update|iteration)(/value)?")


@dataclasses.dataclass(frozen=True)
class ForeignCheckpoint:
    """It has the attributes of a `Checkpoint`, but no seed, and no curve to stand on."""

    run: pathlib.Path
    update: int
    arrays: dict[str, Any]  # `params` and `optimizer`, in the experiment's structure
    has_optimizer: bool
    reason: str = ""
    seed: None = None
    state: str = UNKNOWN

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
    params = _take_params(stored, weights, path)
    optimizer = _take_optimizer(stored, state, path, is_wanted=not experiment.test.fresh_optimizer)
    update = _step_of(stored, path) if update is None else update
    has_clock = any(map(optimizers.is_clock, jax.tree.leaves(state, is_leaf=optimizers.is_clock)))
    if (update is None and has_clock and optimizer is None) or (update or 0) > MOST_UPDATES:
        raise UsageError(
            f"{path} does not say at which update it was saved, and the schedule must go on from "
            f"there. Name it: --checkpoint={path}:update=5500"
        )
    fresh = optimizer is None and devices.run_once(
        lambda p: optimizers.start_at(experiment.transform, p, update or 0), params
    )
    arrays = {"params": params, "optimizer": fresh if optimizer is None else optimizer}
    return ForeignCheckpoint(path, update or 0, arrays, has_optimizer=optimizer is not None)


def _take_params(stored: _Stored, template: Any, path: pathlib.Path) -> Any:
    stored = {name: array for name, array in stored.items() if not _OPTIMIZERS.search(name)}
    wanted = shapes_by_path(template)
    prefixes = _best_prefixes(stored, wanted)
    prefixes = [prefix for prefix in prefixes if not _AVERAGES.search(prefix)] or prefixes
    problem = _misfit(stored, wanted, prefixes[0]) or _surplus(stored, wanted, prefixes[0])
    if problem or prefixes[1:]:
        problem = problem or f"it has several sets of weights, under {' and '.join(prefixes)}"
        raise UsageError(
            f"The checkpoint {path} does not fit the model: {problem}. Use the model that saved "
            "it, or save just its parameters again."
        )
    return _take(stored, template, prefixes[0])


def _take_optimizer(stored: _Stored, template: Any, path: pathlib.Path, *, is_wanted: bool) -> Any:
    """None if it has no optimizer state, or one that does not fit and is not wanted."""
    if not (wanted := shapes_by_path(template)):
        return template
    prefix = _best_prefixes(stored, wanted)[0]
    if not (problem := _misfit(stored, wanted, prefix)):
        return _take(stored, template, prefix)
    if is_wanted and any(map(_OPTIMIZERS.search, stored)):
        raise UsageError(
            f"The optimizer state in {path} does not fit the optimizer: {problem}. Use the one "
            "that saved it, or start afresh with --set=test.fresh_optimizer=true."
        )
    return None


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


def _surplus(stored: _Stored, wanted: Mapping[str, Any], prefix: str) -> str | None:
    """Weights that the model would leave out, as when the checkpoint has more layers."""
    for name, array in stored.items():
        own = name.removeprefix(prefix)
        is_weight = name.startswith(prefix) and array.ndim > 1 and not _AVERAGES.search(own)
        if is_weight and own not in wanted and own.removesuffix("/value") not in wanted:
            return f"the model has no place for its {name}"
    return None


def _take(stored: _Stored, template: Any, prefix: str) -> Any:
    return jax.tree.map_with_path(
        lambda path, leaf: np.asarray(_find(stored, prefix + path_name(path)), leaf.dtype), template
    )


def _step_of(stored: _Stored, path: pathlib.Path) -> int | None:
    """From a leaf called `step`, else the folder's name, else the optimizer's count."""
    scalars = {name: int(a) for name, a in stored.items() if a.shape == () and a.dtype.kind in "iu"}
    in_name = re.fullmatch(r"(?:(?:step|checkpoint|ckpt)[-_]?)?(\d+)", path.name)
    found = [
        *(value for name, value in scalars.items() if _STEP.fullmatch(name)),
        *([int(in_name[1])] if in_name else []),
        *(value for name, value in scalars.items() if _OPTIMIZERS.search(name)),
    ]
    return found[0] if found else None
