"""The `plateau` command. `plateau NAME ...` does what `python -m launch.NAME ...` does."""

import importlib
import pathlib
import runpy
import sys
import types

import plateau_jax
from plateau_jax.errors import unknown


def main() -> None:
    # Ours is found by its place, since a user's own launch.py may come first on the path.
    folder = pathlib.Path(plateau_jax.__file__).parents[1] / "launch"
    sys.modules["launch"] = types.ModuleType("launch")
    sys.modules["launch"].__path__ = [str(folder)]
    commands = importlib.import_module("launch._command")
    commands.PROGRAM = "plateau "  # type: ignore[attr-defined]
    name = sys.argv.pop(1).replace("-", "_") if sys.argv[1:] else "help"
    if name == "__version":
        print(plateau_jax.__version__)
    elif name in ("help", "__help", "_h"):
        print(commands.list_commands())
    elif name in commands.COMMANDS:
        runpy.run_module(f"launch.{name}", run_name="__main__", alter_sys=True)
    else:
        print(f"Error: {unknown('command', name, commands.COMMANDS)}", file=sys.stderr)
        sys.exit(2)
