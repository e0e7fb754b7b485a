"""Records what made a folder: the version, the command and the commit."""

import functools
import importlib.metadata
import pathlib
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import plateau_jax


def provenance(command: str, words: Sequence[str] | None) -> dict[str, Any]:
    """Returns those fields of `config.json`.

    The command is the one that was typed. For a call from Python it is made of `words`, or is None
    if no flags can say what was asked.
    """
    if getattr(sys.modules["__main__"].__spec__, "name", "") == f"launch.{command}":
        words = sys.argv[1:]
    return {
        "plateau_jax": plateau_jax.__version__,
        "command": None if words is None else shell_command(command, words),
        "git_commit": _git_commit(),
    }


def shell_command(command: str, words: Sequence[str]) -> str:
    """Returns a launcher's command line, quoted for a shell."""
    return shlex.join(["python", "-m", f"launch.{command}", *words])


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """Returns a flag for each value that is not None."""
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def as_settings(changes: Mapping[str, Any]) -> list[str]:
    """Returns a `--set` flag for each setting."""
    return [f"--set={path}={str(value).replace(' ', '')}" for path, value in changes.items()]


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
