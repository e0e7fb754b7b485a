"""What the commands share: parsing, messages and exit statuses. It imports no JAX."""

import gc
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from plateau_jax.config import parse_value
from plateau_jax.errors import Stopped, Terms, UsageError, how_to_install, unknown, using_terms

PROGRAM = "python -m launch."  # what a command's name follows; the console script sets its own
COMMANDS = {
    "diagnose": "Says whether a run or a log is stuck, and what to try.",
    "branch_test": "Tests a fix against controls, from one stuck checkpoint.",
    "search": "Finds the best of many fixes, and tests it.",
    "train": "Trains seeds from scratch, and keeps checkpoints to branch from.",
    "judge": "Gives the verdict on branches that you ran yourself, from their logs.",
    "check": "Checks your own experiment file before a long run.",
    "heads": "Scores the attention heads of Hugging Face models.",
    "list": "Lists every verdict under a folder.",
    "report": "Pools tests that ran apart, or draws one run's report again.",
    "reproduce": "Runs the post's studies, and checks its claims.",
}
FLAGS = flags.FlagValues()  # absl's global ones are left to the user's experiment file
STARTED = time.monotonic()  # --time_limit covers the imports too
_BAD_INPUT, _STOPPED_EARLY, _INTERRUPTED, _PIPE_CLOSED = 2, 75, 130, 141
_DISK_FIX = (
    "Check that path, and its disk's free space. The same command resumes from the last save."
)


class _FlagTerms(Terms):
    """Names options in messages as a shell user types them."""

    is_python = False

    @property
    def program(self) -> str:
        return PROGRAM

    def argument(self, name: str, value: Any) -> str:
        flag = {"arms": "arm", "studies": "study"}.get(name, name)
        if isinstance(value, bool):
            return f"--{flag}" if value else f"--no{flag}"
        return f"--{flag}" if value is None else f"--{flag}={_as_typed(value)}"

    def setting(self, path: str, value: Any) -> str:
        return f"--set={path}={_as_typed(value)}"

    def command(self, name: str) -> str:
        return PROGRAM.removeprefix("python -m ") + ("report" if name == "pool" else name)

    def lever_list(self) -> str:
        return "--arm=help"


def list_commands() -> str:
    lines = [f"  {name:<12} {summary}" for name, summary in COMMANDS.items()]
    return "\n".join(
        [
            f"Usage: {PROGRAM}COMMAND [FLAGS]. Each command has --help.\n",
            *lines,
            f"\nA first test, which takes under a minute: {PROGRAM}branch_test --arm=muon",
        ]
    )


def _as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def text(name: str, default: str | None, help: str) -> flags.FlagHolder[Any]:
    return flags.DEFINE_string(name, default, help, flag_values=FLAGS)


def repeated(name: str, help: str) -> flags.FlagHolder[Any]:
    return flags.DEFINE_multi_string(name, [], help, flag_values=FLAGS)


def switch(name: str, default: bool | None, help: str) -> flags.FlagHolder[Any]:
    return flags.DEFINE_bool(name, default, help, flag_values=FLAGS)


def number(flag: flags.FlagHolder[Any]) -> Any:
    """A flag's value as a literal. Unlike absl's integers, this takes 1e4; settings check it."""
    return None if flag.value is None else parse_value(flag.value)


def settings(
    items: flags.FlagHolder[Any], shorthands: dict[str, flags.FlagHolder[Any]]
) -> dict[str, Any]:
    """`--set`, and the flags that stand for one setting each."""
    changes = {}
    for item in items.value:
        path, equals, value = item.partition("=")
        if not equals:
            raise UsageError(f"Write --set=PATH=VALUE, as in --set=model.width=64, not {item!r}.")
        changes[path.strip()] = parse_value(value)
    for path, flag in shorthands.items():
        if flag.value is not None and changes.setdefault(path, number(flag)) != number(flag):
            raise UsageError(f"--{flag.name} and --set={path} disagree. Give one of them.")
    return changes


def run(main: Callable[..., None], *, takes_arguments: bool = False) -> None:
    """Runs `main`, and turns each expected ending into a message."""
    gc.set_threshold(100_000)  # at the default, collecting takes a quarter of JAX's time to trace
    earlier = signal.signal(signal.SIGTERM, _terminate)
    try:
        # Not absl's app.run, which turns on Orbax's INFO logs.
        with using_terms(_FlagTerms()):
            main(*_parse(sys.argv, takes_arguments))
    except UsageError as error:
        _exit(f"Error: {error}", _BAD_INPUT)
    except ModuleNotFoundError as error:
        _exit(f"Error: {how_to_install(error)}", _BAD_INPUT)
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os._exit(_PIPE_CLOSED)
    except OSError as error:
        _exit(f"Error: {error}. {_DISK_FIX}", _BAD_INPUT)
    except MemoryError as error:
        _exit(f"Error: out of memory. {error} Make the job smaller.", _BAD_INPUT)
    except Stopped as stop:
        _exit(str(stop), _STOPPED_EARLY)
    except KeyboardInterrupt as stop:
        _exit(
            str(stop) or "Interrupted. The same command resumes from the last save.", _INTERRUPTED
        )
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _terminate(*_: object) -> None:
    """Outside training, which saves first, nothing is unsaved. An exception might be swallowed."""
    print("Stopped. The same command resumes from the last save.", file=sys.stderr, flush=True)
    os._exit(_STOPPED_EARLY)


def _parse(argv: Sequence[str], takes_arguments: bool) -> list[str]:
    try:
        # A shell would have removed the quotes that a flagfile keeps.
        expanded = [argv[0], *FLAGS.read_flags_from_files(argv[1:])]
        words = [re.sub(r"""^(--[\w-]+=)(["'])(.*)\2$""", r"\1\3", word) for word in expanded]
        words = [
            re.sub(r"^--[\w-]+", lambda m: "--" + m[0][2:].replace("-", "_"), w) for w in words
        ]
        if {"--help", "-h"} & set(words):
            _print_help()
        rest = FLAGS(words)[1:]
        flags.FLAGS.mark_as_parsed()
    except flags.UnrecognizedFlagError as error:
        raise unknown("flag", f"--{error.flagname}", (f"--{name}" for name in FLAGS)) from None
    except flags.Error as error:
        raise UsageError(f"{error}. See --help.") from None
    if stray := [word for word in rest if not takes_arguments or word.lower() in ("true", "false")]:
        raise UsageError(
            f"Unexpected argument {stray[0]!r}. Write flags as --name=value, with no "
            "spaces, as in --arm=muon."
        )
    return rest


def _print_help() -> None:
    print(str(sys.modules["__main__"].__doc__).replace("python -m launch.", f"  {PROGRAM}"))
    for flag in (FLAGS[name] for name in sorted(FLAGS)):
        words = flag.help.partition(";\n")[0]  # absl adds a line on repeating
        print(f"  --{flag.name}\n{flags.text_wrap(words, 88, indent=' ' * 6)}")
    sys.exit(0)


def _exit(message: str, status: int) -> None:
    print(message.replace("python -m launch.", PROGRAM), file=sys.stderr)
    sys.exit(status)
