"""Which folder a job belongs in, also when other software hashed the user's code.

Another release or another JAX may give the same code another hash. The job is then known by the
copy of its file that the folder keeps, as long as that file holds all of the code.
"""

import ast
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax import presets
from plateau_jax.arms import Arm
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers import is_ours
from plateau_jax.models import probing
from plateau_jax.report.progress import say
from plateau_jax.run_folder import PathLike, RunFolder, default_folder, differences, safe_name
from plateau_jax.workflows import recording
from plateau_jax.workflows.identity import RULE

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
