"""The two ways a job ends without a result. The launchers print either as one message."""

import contextlib
import difflib
import pathlib
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))


class Damaged(UsageError):
    """A stored file is not what was written."""


class Stopped(RuntimeError):
    """The job saved and stopped early. The same call goes on from there."""


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a name cannot drive a terminal."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def unknown(kind: str, name: str, choices: Iterable[str]) -> UsageError:
    """The error for a name that is not among `choices`, with the nearest one."""
    names = list(choices)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Choices: {', '.join(names) or 'none'}.")


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Names a file or an arm in the errors that it causes."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{culprit}: {error}") from None


def is_library(filename: str) -> bool:
    """Whether a file is ours, Python's or an installed package's, and so no code of the user's."""
    return filename.startswith((str(pathlib.Path(__file__).parent), *_LIBRARIES))


@contextlib.contextmanager
def users_code(what: str, fix: str = "") -> Iterator[None]:
    """Turns whatever a user's code raises into one message, with the line of theirs that did it."""
    try:
        yield
    except (UsageError, OSError):
        raise
    except Exception as error:
        theirs = [
            f" at {frame.filename}, line {frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if not (is_library(frame.filename) or frame.filename.startswith("<"))
        ]
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        message = f"{what} failed{''.join(theirs[-1:])}: {cause.rstrip('.')}. {fix}"
        raise UsageError(message.strip()) from error
