"""Records what made a folder: the version, the command and the commit."""

import functools
import importlib.metadata
import pathlib
import shlex
import subprocess
import sys
from typing import Any

import plateau_jax
from plateau_jax.errors import program
from plateau_jax.verdict.results import Call


def provenance(call: Call | None) -> dict[str, Any]:
    """Returns those fields of `config.json`. A launcher's command is the one that was typed."""
    command = call and (typed_command() or str(call))
    return {"plateau_jax": plateau_jax.__version__, "command": command, "git_commit": _git_commit()}


def typed_command() -> str | None:
    """Returns the command that started this process, if it is one of ours."""
    module = getattr(sys.modules["__main__"].__spec__, "name", None) or ""
    if not module.startswith("launch."):
        return None
    return f"{program()}{shlex.join([module.removeprefix('launch.'), *sys.argv[1:]])}"


@functools.cache
def _git_commit() -> str | None:
    checkout = pathlib.Path(plateau_jax.__file__).parents[1]
    if not (checkout / ".git").exists():
        return None

    def git(*words: str) -> str:
        # Without that option it would lock and rewrite the checkout's index.
        command = ["git", "--no-optional-locks", "-C", str(checkout), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        is_dirty = git("status", "--porcelain", "--untracked-files=no")
        return git("rev-parse", "HEAD") + ("-dirty" if is_dirty else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def software() -> dict[str, Any]:
    """Returns the versions that the bits of a run depend on."""
    libraries = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
    versions = {name: importlib.metadata.version(name) for name in libraries}
    return {"plateau_jax": plateau_jax.__version__, "versions": versions}
