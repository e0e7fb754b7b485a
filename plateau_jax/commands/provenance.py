"""What made a folder: the version, the command and the commit."""

import functools
import pathlib
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import plateau_jax


def provenance(command: str, words: Sequence[str] | None) -> dict[str, Any]:
    """The command is the one typed, or for a call from Python, `words` if flags can say it."""
    if getattr(sys.modules["__main__"].__spec__, "name", "") == f"launch.{command}":
        words = sys.argv[1:]
    return {
        "plateau_jax": plateau_jax.__version__,
        "command": None if words is None else spell(command, words),
        "git_commit": _git_commit(),
    }


def spell(command: str, words: Sequence[str]) -> str:
    return shlex.join(["python", "-m", f"launch.{command}", *words])


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """A flag for each value that is given."""
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def as_settings(changes: Mapping[str, Any]) -> list[str]:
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
