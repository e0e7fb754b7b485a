"""The errors that a user sees, and helpers that word them in the caller's own terms."""

import contextlib
import contextvars
import difflib
import pathlib
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class UsageError(ValueError):
    """Raised for bad input. It is a `ValueError`, and its message names the cause and the fix.

    Examples:
        >>> import plateau_jax as pj
        >>> try:
        ...     pj.preset("mqar").override({"batch_size": 0})
        ... except pj.UsageError as error:
        ...     print(error)
        batch_size must be a whole number (at least 1, at most 65,536), not 0.
    """

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))


class Damaged(UsageError):
    """Raised when a stored file is not what was written."""


class Stopped(RuntimeError):
    """Raised when a job has saved and stopped early, at its time limit or on SIGTERM.

    Nothing is lost: make the same call again, and it resumes from the save.
    """


class Terms:
    """How a message names the caller's options. These are Python's terms.

    The launchers put a subclass in their place, which writes flags.
    """

    is_python = True

    @property
    def program(self) -> str:
        """What a command's name follows, in a shell."""
        return "python -m launch."

    def argument(self, name: str, value: Any) -> str:
        return f"`{name}`" if value is None else f"{name}={value!r}"

    def setting(self, path: str, value: Any) -> str:
        return f"settings={ {path: value}!r}"

    def command(self, name: str) -> str:
        return f"pj.{name}"

    def lever_list(self) -> str:
        return "help(pj.levers)"


_PYTHON = Terms()
_terms = contextvars.ContextVar("terms", default=_PYTHON)


@contextlib.contextmanager
def using_terms(terms: Terms) -> Iterator[None]:
    """Words the messages that are made inside the block in these terms."""
    token = _terms.set(terms)
    try:
        yield
    finally:
        _terms.reset(token)


def caller_is_python() -> bool:
    return _terms.get().is_python


def program() -> str:
    return _terms.get().program


def spell_argument(name: str, value: Any = None) -> str:
    """Returns an argument as the caller would write it: `cap=500` in Python, or `--cap=500`."""
    return _terms.get().argument(name, value)


def spell_setting(path: str, value: Any) -> str:
    """Returns a setting as the caller would change it: with `settings=`, or with `--set`."""
    return _terms.get().setting(path, value)


def spell_command(name: str) -> str:
    """Returns a public function as the caller knows it: `pj.pool`, or `launch.report`."""
    return _terms.get().command(name)


def spell_lever_list() -> str:
    """Returns where the caller can read about the levers."""
    return _terms.get().lever_list()


def printable(text: str) -> str:
    """Escapes the control characters in a text, so that a name cannot drive a terminal."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def unknown(kind: str, name: str, choices: Iterable[str]) -> UsageError:
    """Returns the error for a name that is not among `choices`. It suggests the nearest one."""
    names = list(choices)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Choices: {', '.join(names) or 'none'}.")


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Puts the name of a file or an arm before any `UsageError` raised inside the block."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{culprit}: {error}") from None


def describe_weights_file(path: pathlib.Path) -> str | None:
    """Says what to do with a file of weights that we cannot read, or None if it is no such file."""
    if path.suffix in (".pt", ".pth", ".ckpt", ".bin", ".safetensors"):
        return (
            f"{path} holds a model's weights, as PyTorch saves them. To test a fix from it, load "
            "it in your own loop under pj.branch_loop. To diagnose its run, name the run's log."
        )
    if path.suffix in (".msgpack", ".flax") or re.fullmatch(r"checkpoint_\d+", path.name):
        return (
            f"{path} is a Flax msgpack checkpoint. Load it with flax.serialization.from_bytes, and "
            "pass pj.Start(state.params, state.opt_state, update=state.step) to pj.branch_test."
        )
    return None


def how_to_install(error: ModuleNotFoundError) -> str:
    """Says how to get a library that only some commands need."""
    name = (error.name or "").partition(".")[0]
    if name in ("torch", "transformers"):
        return f'This needs {name}. Run: pip install "transformers[torch]>=5"'
    if name in ("jax", "flax", "optax", "orbax", "chex"):
        return f"This needs {name}. Install plateau_jax again without --no-deps."
    return f"{error}."


def is_library(filename: str) -> bool:
    """Returns whether a file is ours, Python's or an installed package's, and not the user's."""
    return filename.startswith((str(pathlib.Path(__file__).parent), *_LIBRARIES))


@contextlib.contextmanager
def users_code(what: str, fix: str = "") -> Iterator[None]:
    """Turns whatever a user's code raises into a `UsageError` that names their file and line.

    Args:
        what: The subject of the message, as in "The model's init".
        fix: A sentence to end it with.
    """
    try:
        yield
    except (UsageError, OSError):
        raise
    except Exception as error:
        where = ""
        for frame in traceback.extract_tb(error.__traceback__):
            if not (is_library(frame.filename) or frame.filename.startswith("<")):
                where = f" at {frame.filename}, line {frame.lineno}"  # the innermost one wins
        first_line = str(error).strip().partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line[:300]}".rstrip(".")
        message = f"{what} failed{where}: {cause}. {fix}"
        raise UsageError(message.strip()) from error


@contextlib.contextmanager
def checking_shapes(message: str) -> Iterator[None]:
    """Raises `UsageError(message)` if a chex assertion fails inside the block.

    Keep a user's code out of the block, or a failed `assert` of theirs would get this message.
    """
    try:
        yield
    except AssertionError:
        raise UsageError(message) from None
