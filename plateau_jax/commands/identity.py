"""What a user's code adds to a job's identity: a hash of each of their parts, traced alone.

None of the engine is in these traces, so a change to it leaves a stored job the same job.
"""

import ast
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax import config, fingerprints, keys
from plateau_jax.commands import presets, recording
from plateau_jax.commands import validation as vetting
from plateau_jax.commands.arms import Arm
from plateau_jax.errors import UsageError, users_code
from plateau_jax.experiment import Experiment
from plateau_jax.levers import following, is_ours
from plateau_jax.levers.arguments import Departure, Moment, Observation, Start
from plateau_jax.levers.base import OPTIMIZER, Lever, code_key, fills, traced_doses, with_doses
from plateau_jax.models import probing
from plateau_jax.models.base import OwnModel, by_path
from plateau_jax.models.tap import listening
from plateau_jax.optimizers import AdamW
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.optimizers.state import is_clock, is_moments
from plateau_jax.report.progress import say
from plateau_jax.store.run_folder import (
    PathLike,
    RunFolder,
    default_folder,
    differences,
    fingerprint,
    safe_name,
)

RULE = "rule"
_NUMBER = jax.ShapeDtypeStruct((), jnp.float32)


def doses_of(lever: Lever) -> dict[str, Any]:
    """A lever's doses, as a job records them."""
    idle = config.idle_additions(lever)
    return {name: dose for name, dose in lever.doses.items() if name not in idle}


def code_of(experiment: Experiment, arms: Sequence[Arm], *, with_file: bool) -> dict[str, Any]:
    """The entries of a job that change with any edit that could change its result.

    Raises:
        UsageError: If the user's code cannot be traced, alone or with an arm.
    """
    theirs = [lever for arm in arms for lever in arm.levers if not is_ours(lever)]
    if presets.task_flag(experiment) and not theirs:  # its settings say it all
        return {}
    if theirs:
        vetting.require_own_names(experiment, arms)
    shown: dict[Any, Observation] = {(): vetting.vet_update(experiment, ())}
    code: dict[str, Any] = {
        "task_code": experiment.task.code(),
        "model_code": _model_code(experiment),
        "optimizer_code": _optimizer_code(experiment),
        "schedule_code": _schedule_code(experiment),
        "levers": {},
    }
    for arm in arms:
        kind = tuple(map(code_key, arm.levers))
        if kind not in shown:
            shown[kind] = vetting.vet_update(experiment, arm.levers)
        hashes = [_lever_code(lever, shown[kind]) for lever in arm.levers if not is_ours(lever)]
        if hashes:  # each arm has its own, so that jobs with different arms can be pooled
            code["levers"][arm.label] = fingerprint({"levers": hashes})
    if experiment.file and (with_file or theirs):
        code["file"] = fingerprints.of_arrays(experiment.file.source)
    return {name: value for name, value in code.items() if value}


def rule_of(experiment: Experiment, arms: Sequence[Arm], *, restarts: bool) -> dict[str, int]:
    """An entry for a job that release 0.1.0 trained by another rule, so that none is spliced."""
    used = [lever for arm in arms for lever in arm.levers]
    is_changed = any(_penalises_weights(lever) for lever in used if not is_ours(lever))
    if not isinstance(experiment.optimizer, AdamW):
        state = experiment.shapes[1]
        parts = optimizer_state.find(state, lambda n: is_clock(n) or is_moments(n))
        is_changed |= restarts and len(jax.tree.leaves(parts)) < len(jax.tree.leaves(state))
        if any(OPTIMIZER in lever.sets for lever in used):
            is_changed |= not _is_plain(experiment)
        if any(map(is_ours, used)):
            is_changed |= len(experiment.behaviour.trained) < len(by_path(experiment.shapes[0]))
    if isinstance(model := experiment.model, OwnModel) and model.had_other_dropout:
        rows = np.zeros((16, experiment.row_length), np.int32)
        is_changed |= probing.has_dropout(model, experiment.shapes[0], rows)
    return {RULE: 2} if is_changed else {}


def _penalises_weights(lever: Lever) -> bool:
    return fills(lever, "loss") and fingerprints.mentions(type(lever).loss, "params")


def _is_plain(experiment: Experiment) -> bool:
    """Whether its optimizer has nothing for a lever to keep but a decay that is stated."""
    behaviour, stated = experiment.behaviour, experiment.weight_decay or 0
    return (
        not following.is_paced(experiment)
        and np.allclose(behaviour.adam[1:], (AdamW.b1, AdamW.b2, AdamW.eps), 1e-5, 5e-9)
        and all(treatment.intake == "raw" for treatment in behaviour.trained.values())
        and all(following.decay_of(experiment, path) == stated for path in behaviour.trained)
    )


def _schedule_code(experiment: Experiment) -> str | None:
    if not callable(schedule := experiment.learning_rate):
        return None
    with users_code("The schedule in learning_rate"):
        return fingerprints.of_computation(schedule, jax.ShapeDtypeStruct((), jnp.int32))


def _key() -> Any:
    return jax.eval_shape(lambda: keys.root("seed"))


def _model_code(experiment: Experiment) -> str | None:
    model = experiment.model
    if not isinstance(model, OwnModel):
        return None

    def apply(params: Any, tokens: jax.Array, key: jax.Array) -> Any:
        with listening(lambda scores: scores.values, tokens):  # the softmax is ours
            return model.apply(params, tokens, None), model.apply(params, tokens, key)

    tokens = jax.ShapeDtypeStruct((2, experiment.row_length), jnp.int32)
    params = experiment.shapes[0]
    making = fingerprints.of_computation(model.make, _key(), tokens)
    applying = fingerprints.of_computation(apply, params, tokens, _key(), with_gradient=True)
    return fingerprint({"make": making, "apply": applying})


def _optimizer_code(experiment: Experiment) -> str | None:
    if isinstance(experiment.optimizer, AdamW):
        return None
    transform = experiment.transform

    def use(gradients: Any, state: Any, params: Any, loss: jax.Array) -> Any:
        return transform.init(params), transform.update(gradients, state, params, value=loss)

    params, state = experiment.shapes
    return fingerprints.of_computation(use, params, state, params, _NUMBER)


def _lever_code(lever: Lever, seen: Observation) -> list[str]:
    """Its doses, its methods that run on the host, and a trace of each hook that it fills."""
    experiment = seen.experiment
    doses = jax.tree.map(lambda _: _NUMBER, traced_doses(lever))
    state = jax.eval_shape(
        lambda d, p: with_doses(lever, d).init(p, experiment), doses, seen.params
    )
    now = Moment(experiment, seen.clock, _key(), state)
    start = Start(experiment, _key(), {lever.borrows: seen.params} if lever.borrows else {})
    calls: list[tuple[Any, ...]] = [
        ("start", seen.params, start),
        ("init", seen.params, experiment),
        ("rows_key", _key(), now),
        ("knobs", seen.knobs, now),
        ("loss", _NUMBER, seen, now),
        ("gradients", seen.gradients, seen, now),
        ("update", seen.updates.untouched, seen, now),
    ]
    for layer in seen.attention:
        calls.append(("scores", layer.scores.untouched, layer.visible, now))
        calls.append(("weights", layer.weights.untouched, now))

    def call_hook(hook: str, doses: dict[str, Any], *arguments: Any) -> Any:
        return getattr(with_doses(lever, doses), hook)(*arguments)

    hashes = [repr(lever), fingerprints.of_class(type(lever))]
    for hook, *arguments in calls:
        if fills(lever, hook):
            is_in_loss = hook in ("scores", "weights", "loss")
            inputs = hook, doses, *arguments
            hashes.append(fingerprints.of_computation(call_hook, *inputs, with_gradient=is_in_loss))
    if fills(lever, "reshape"):
        hashes.append(str(lever.reshape(experiment.task).code()))
    for measure in lever.measures:
        hashes.append(fingerprints.of_computation(measure, seen))
    departure = Departure(experiment, seen.updates)  # a trail of the weights' shapes
    for start_measure in lever.start_measures:
        hashes.append(fingerprints.of_computation(start_measure, departure))
    return hashes


_HASHES = ("code", "task_code", "model_code", "optimizer_code", "schedule_code", "levers", RULE)
_PURE_MODULES = {
    *("__future__", "collections", "dataclasses", "functools", "itertools", "math", "typing"),
    *("chex", "flax", "jax", "numpy", "optax", "plateau_jax"),
}
_READS_ELSEWHERE = {
    *("__import__", "eval", "exec", "input", "open"),
    *("checkpoints", "fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap"),
    *("open_memmap", "restore_checkpoint"),
}


def find_folder(
    job: dict[str, Any],
    experiment: Experiment,
    arms: Sequence[Arm],
    *,
    name: str,
    out: PathLike | None,
) -> tuple[dict[str, Any], RunFolder]:
    """The job's folder: `out`, or else the one under `runs/` that starts with `name`.

    Returns:
        The job, with the folder's own hashes if they stand for the same code, and the folder.

    Raises:
        UsageError: If `out` may hold this job, and that cannot be checked.
    """
    folder = RunFolder(default_folder(name, job) if out is None else out)
    candidates = [folder]
    if out is None and not folder.path.exists():
        siblings = pathlib.Path("runs").glob(f"{safe_name(name)}-*")
        candidates = [RunFolder(path) for path in sorted(siblings)]
    for candidate in candidates:
        stored = _config_if_only_hashes_differ(candidate, job)
        if stored is None:
            continue
        software = differences(_software(stored), _software(recording.platform()))
        if not software:  # so the code itself differs
            continue
        if stored["job"].get(RULE) != job.get(RULE):
            problem = (
                f"{candidate.path} was trained by an earlier rule for its levers or its optimizer, "
                "which this release has corrected: see the changelog."
            )
        elif doubt := _doubt(candidate, stored, experiment, arms):
            problem = (
                f"{candidate.path} was written by other software ({software}), and it cannot be "
                f"checked that it ran your present code, since {doubt}."
            )
        else:
            return stored["job"], candidate
        if out is not None:
            raise UsageError(
                f"{problem} Nothing was changed, and its results and checkpoints stay usable. "
                "Go on with it under that software, or pass another --out."
            )
        say(f"Warning: {problem} Its checkpoints stay usable. This job starts afresh.")
    return job, folder


def _config_if_only_hashes_differ(folder: RunFolder, job: Mapping[str, Any]) -> Any:
    def settings(job: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in job.items() if key not in _HASHES}

    try:
        stored = folder.config() if folder.path.is_dir() and folder.has_work() else None
    except UsageError:  # if the job does use this folder, claiming it will report the damage
        return None
    if stored is None or differences(settings(stored["job"]), settings(job)):
        return None
    return stored if differences(stored["job"], job) else None


def _software(platform: Mapping[str, Any]) -> dict[str, Any]:
    return {"plateau_jax": platform["plateau_jax"], **platform["versions"]}


def _doubt(
    folder: RunFolder, stored: Mapping[str, Any], experiment: Experiment, arms: Sequence[Arm]
) -> str:
    """Why the folder may have run other code than this. Empty if it cannot have."""
    theirs = [lever for arm in arms for lever in arm.levers if not is_ours(lever)]
    had_no_code = stored["source"]["task"] and "levers" not in stored["job"]
    if had_no_code and presets.task_flag(experiment) and not theirs:
        return ""
    file, copy = experiment.file, folder.path / "experiment.py"
    if file is None or any(type(lever) not in file.levers.values() for lever in theirs):
        return "not all of that code is in an experiment file"
    if not copy.is_file() or copy.read_bytes() != file.source:
        return f"{file.path.name} is not the file that it keeps a copy of"
    outside = _reaches_outside(file.source)
    if outside:
        return f"{file.path.name} uses `{outside[0]}`, and so more than its own text"
    if not probing.is_same(stored["source"]["model_probe"], experiment.model_probe):
        return "the model gives other logits from the same weights"
    return ""


def _reaches_outside(source: bytes) -> list[str]:
    """The modules and functions through which a file could read code or data elsewhere."""
    modules, names = [], []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append(node.module or ".")
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.Name):
            names.append(node.id)
        elif isinstance(node, ast.Attribute):
            names.append(node.attr)
    impure = [module for module in modules if module.partition(".")[0] not in _PURE_MODULES]
    return impure + [name for name in names if name in _READS_ELSEWHERE]
