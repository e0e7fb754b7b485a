"""A job's identity: the hashes of a user's code, and the folder that already holds the job.

A job is identified by its settings. Where it uses the user's own task, model, optimizer or levers,
it also records a hash of each, so that an edit makes it another job. Each part is traced alone,
with none of the engine, so a change to the engine leaves a stored job the same job.

Another version of JAX traces the same code to other hashes. `find_folder` then falls back on the
copy of the experiment file that the folder keeps.
"""

import ast
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from plateau_jax import config, fingerprints, keys
from plateau_jax.errors import UsageError, spell_argument, users_code
from plateau_jax.experiments import presets
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers import is_ours
from plateau_jax.levers.arguments import Departure, Moment, Observation, StartContext
from plateau_jax.levers.arms import Arm
from plateau_jax.levers.base import (
    FORWARD_HOOKS,
    Lever,
    code_key,
    overrides,
    traced_doses,
    with_doses,
)
from plateau_jax.models import probing
from plateau_jax.models.base import OwnModel
from plateau_jax.optimizers import AdamW
from plateau_jax.report.progress import say
from plateau_jax.store import code
from plateau_jax.store.provenance import software
from plateau_jax.store.run_folder import (
    PathLike,
    RunFolder,
    default_folder,
    differences,
    fingerprint,
    safe_name,
)
from plateau_jax.training import validation

# The entries of a job that are not settings. Earlier releases wrote `code` and `rule`.
_HASHES = ("code", "task_code", "model_code", "optimizer_code", "schedule_code", "levers", "rule")
_SCALAR = jax.ShapeDtypeStruct((), jnp.float32)
# A file is self-contained if it imports only these modules and uses none of these names.
_PURE_MODULES = {
    *("__future__", "collections", "dataclasses", "functools", "itertools", "math", "typing"),
    *("chex", "equinox", "flax", "jax", "numpy", "optax", "plateau_jax"),
}
_READS_ELSEWHERE = {
    *("__import__", "eval", "exec", "input", "open"),
    *("checkpoints", "fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap"),
    *("open_memmap", "restore_checkpoint"),
}


def doses_of(lever: Lever) -> dict[str, Any]:
    """Returns a lever's doses for the job, without any later addition that is at its default."""
    idle = config.idle_additions(lever)
    return {name: dose for name, dose in lever.doses.items() if name not in idle}


def code_of(experiment: Experiment, arms: Sequence[Arm], *, with_file: bool) -> dict[str, Any]:
    """Validates a user's task, model, optimizer and levers, and hashes them to detect an edit.

    Args:
        experiment: The job's experiment.
        arms: The job's arms.
        with_file: Whether to hash the experiment file's text even if no arm has a user's lever.

    Returns:
        The entries to add to the job. There are none if it has no code of the user's.

    Raises:
        UsageError: If the user's code cannot be traced, alone or with an arm.
    """
    users_levers = _users_levers(arms)
    if presets.task_flag(experiment) and not users_levers:
        return {}
    if users_levers:
        validation.require_own_names(experiment, arms)
    plain_update = validation.trace_update(experiment, ())
    hashes: dict[str, Any] = {
        "task_code": experiment.task.code(),
        "model_code": _hash_model(experiment),
        "optimizer_code": _hash_optimizer(experiment),
        "schedule_code": _hash_schedule(experiment),
        "levers": _hash_arms(experiment, arms, plain_update),
    }
    if experiment.file and (with_file or users_levers):
        hashes["file"] = fingerprints.of_arrays(experiment.file.source)
    return {name: value for name, value in hashes.items() if value}


def _users_levers(arms: Sequence[Arm]) -> list[Lever]:
    return [lever for arm in arms for lever in arm.levers if not is_ours(lever)]


def _key_shape() -> Any:
    return jax.eval_shape(lambda: keys.root("seed"))


def _hash_model(experiment: Experiment) -> str | None:
    model = experiment.model
    if not isinstance(model, OwnModel):
        return None

    def apply(params: Any, tokens: jax.Array, key: jax.Array) -> Any:
        return model.apply(params, tokens, None), model.apply(params, tokens, key)

    tokens: Any = experiment.batch_shapes
    if experiment.has_rows:
        tokens = jax.ShapeDtypeStruct((2, experiment.row_length), jnp.int32)
    params = experiment.shapes[0]
    key = _key_shape()
    make_hash = fingerprints.of_computation(model.make, key, tokens)
    apply_hash = fingerprints.of_computation(apply, params, tokens, key, with_gradient=True)
    return fingerprint({"make": make_hash, "apply": apply_hash})


def _hash_optimizer(experiment: Experiment) -> str | None:
    if isinstance(experiment.optimizer, AdamW) and not experiment.eval_params:
        return None
    transform = experiment.transform

    def use(gradients: Any, state: Any, params: Any, loss: jax.Array) -> Any:
        used = transform.init(params), transform.update(gradients, state, params, value=loss)
        return (used, experiment.evaluated(params, state)) if experiment.eval_params else used

    params, state = experiment.shapes
    return fingerprints.of_computation(use, params, state, params, _SCALAR)


def _hash_schedule(experiment: Experiment) -> str | None:
    schedule = experiment.learning_rate
    if not callable(schedule):
        return None
    with users_code("The schedule in learning_rate"):
        return fingerprints.of_computation(schedule, jax.ShapeDtypeStruct((), jnp.int32))


def _hash_arms(
    experiment: Experiment, arms: Sequence[Arm], plain_update: Observation
) -> dict[str, str]:
    """Hashes the user's levers arm by arm, so that jobs with different arms can be pooled."""
    updates: dict[Any, Observation] = {(): plain_update}  # arms that differ in dose share a trace
    by_arm = {}
    for arm in arms:
        kind = tuple(map(code_key, arm.levers))
        if kind not in updates:
            updates[kind] = validation.trace_update(experiment, arm.levers)
        hashes = [_hash_lever(lever, updates[kind]) for lever in _users_levers([arm])]
        if hashes:
            by_arm[arm.label] = fingerprint({"levers": hashes})
    return by_arm


def _hash_lever(lever: Lever, seen: Observation) -> list[str]:
    """Hashes a lever's doses, its methods that run on the host, its hooks and its measures."""
    experiment = seen.experiment
    doses = jax.tree.map(lambda _: _SCALAR, traced_doses(lever))

    def call_hook(hook: str, doses: dict[str, Any], *arguments: Any) -> Any:
        return getattr(with_doses(lever, doses), hook)(*arguments)

    calls = _hook_calls(lever, doses, seen)
    hashes = [repr(lever), code.fingerprint(type(lever))]
    for hook, *arguments in calls:
        if overrides(lever, hook):
            is_in_loss = hook in FORWARD_HOOKS
            inputs = (hook, doses, *arguments)
            hashes.append(fingerprints.of_computation(call_hook, *inputs, with_gradient=is_in_loss))
    if overrides(lever, "reshape"):
        hashes.append(str(lever.reshape(experiment.task).code()))
    if overrides(lever, "resize"):
        hashes.append(str(lever.resize(experiment.batch_size)))
    for measure in lever.measures:
        hashes.append(fingerprints.of_computation(measure, seen))
    departure = Departure(experiment, seen.updates)  # only its shapes matter
    for start_measure in lever.start_measures:
        hashes.append(fingerprints.of_computation(start_measure, departure))
    return hashes


def _hook_calls(lever: Lever, doses: dict[str, Any], seen: Observation) -> list[tuple[Any, ...]]:
    """Returns each hook's name, followed by the shapes of the arguments that it is called with."""
    experiment = seen.experiment

    def init(doses: dict[str, Any], params: Any) -> Any:
        return with_doses(lever, doses).init(params, experiment)

    key = _key_shape()
    now = Moment(experiment, seen.clock, key, jax.eval_shape(init, doses, seen.params))
    borrowed = {lever.borrows: seen.params} if lever.borrows else {}
    calls: list[tuple[Any, ...]] = [
        ("start", seen.params, StartContext(experiment, key, borrowed)),
        ("init", seen.params, experiment),
        ("rows_key", key, now),
        ("knobs", seen.knobs, now),
        ("loss", _SCALAR, seen, now),
        ("gradients", seen.gradients, seen, now),
        ("update", seen.updates.untouched, seen, now),
    ]
    for layer in seen.attention:
        calls.append(("scores", layer.scores.untouched, layer.visible, now))
        calls.append(("weights", layer.weights.untouched, now))
    return calls


def find_folder(
    job: dict[str, Any],
    experiment: Experiment,
    arms: Sequence[Arm],
    *,
    name: str,
    out: PathLike | None,
) -> tuple[dict[str, Any], RunFolder]:
    """Finds the job's folder: `out`, or else the one under `runs/` that starts with `name`.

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
        software_changes = differences(_versions(stored), _versions(software()))
        if not software_changes:  # so the code itself differs
            continue
        is_traced_alike = not differences(_without_rule(stored["job"]), job)
        doubt = _changed_rule(stored, experiment, arms)
        if not (doubt or is_traced_alike):
            doubt = _why_code_may_differ(candidate, stored, experiment, arms)
        if doubt is None:
            return stored["job"], candidate
        problem = (
            f"{candidate.path} was written by other software ({software_changes}), and it "
            f"cannot be checked that it trained as your present code does, since {doubt}."
        )
        if out is not None:
            raise UsageError(
                f"{problem} Nothing was changed, and its results and checkpoints stay usable. "
                f"Resume it under that software, or pass another {spell_argument('out')}."
            )
        say(f"Warning: {problem} Its checkpoints stay usable. This job starts afresh.")
    return job, folder


def _config_if_only_hashes_differ(folder: RunFolder, job: Mapping[str, Any]) -> Any:
    """Returns the folder's config if it has the job's settings and other hashes, else None."""
    try:
        stored = folder.config() if folder.path.is_dir() and folder.has_work() else None
    except UsageError:  # if the job does use this folder, claiming it will report the damage
        return None
    if stored is None or differences(_without_hashes(stored["job"]), _without_hashes(job)):
        return None
    is_older = stored["plateau_jax"] != software()["plateau_jax"] and not folder.is_finished
    return stored if is_older or differences(stored["job"], job) else None


def _without_rule(job: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in job.items() if key != "rule"}


def _changed_rule(
    stored: Mapping[str, Any], experiment: Experiment, arms: Sequence[Arm]
) -> str | None:
    """Says so if the release that began a folder would have trained this job differently."""
    acts_on_weights = any(lever.part for arm in arms for lever in arm.levers)
    has_changed = {
        "0.1.0": not presets.task_flag(experiment) or _users_levers(arms),
        "0.2.0": isinstance(experiment.model, OwnModel) and acts_on_weights,
    }
    return (
        "a rule of training has changed, as the changelog says"
        if has_changed.get(stored["plateau_jax"])
        else None
    )


def _without_hashes(job: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in job.items() if key not in _HASHES}


def _versions(platform: Mapping[str, Any]) -> dict[str, Any]:
    return {"plateau_jax": platform["plateau_jax"], **platform["versions"]}


def _why_code_may_differ(
    folder: RunFolder, stored: Mapping[str, Any], experiment: Experiment, arms: Sequence[Arm]
) -> str | None:
    """Returns why the folder may have run other code than this job's. None if it cannot have."""
    users_levers = _users_levers(arms)
    had_no_code = stored["source"]["task"] and "levers" not in stored["job"]
    if had_no_code and presets.task_flag(experiment) and not users_levers:
        return None
    file = experiment.file
    if file is None or any(type(lever) not in file.levers.values() for lever in users_levers):
        return "not all of that code is in an experiment file"
    copy = folder.path / "experiment.py"
    if not copy.is_file() or copy.read_bytes() != file.source:
        return f"{file.path.name} is not the file that it keeps a copy of"
    outside = _outside_references(file.source)
    if outside:
        return f"{file.path.name} uses `{outside[0]}`, and so more than its own text"
    if not probing.is_same(stored["source"]["model_probe"], experiment.model_probe):
        return "the model gives other outputs from the same weights"
    return None


def _outside_references(source: bytes) -> list[str]:
    """Returns the modules and functions through which a file could read other code or data."""
    modules = []
    names = []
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
