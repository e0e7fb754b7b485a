"""The flags of the commands that read logs."""

from typing import Any

from launch import _command

METRIC = _command.text(
    "metric", None, "The logged accuracy, loss or other metric that decides takeoff."
)
GOAL = _command.text(
    "goal", None, "The logged metric's value once the task is learned. An accuracy's is 1."
)
THRESHOLD = _command.text(
    "threshold", None, "The value that takeoff must pass. Default: midway from stuck to the goal."
)
STEP = _command.text("step", None, "The column that counts updates.")
NAME_PATTERN = _command.text(
    "name_pattern",
    None,
    "A regular expression with the groups arm and order, for run and file names that are not "
    "like muon-seed2 or control_3.",
)
PATTERN = _command.text(
    "pattern",
    None,
    "For printed output that is not understood: a regular expression for a line, with a named "
    "group for each column.",
)
PERCENT = _command.switch(
    "percent", None, "Logged accuracies are in percent. Default: inferred from their values."
)
COPY_LEVEL = _command.text("copy_level", None, "The stuck accuracy of logs, as a fraction.")
HOLD = _command.text(
    "hold", None, "How many logged evaluations in a row make a takeoff. Default: 3."
)
OUT = _command.text("out", None, "Where to write. Default: a folder under runs/.")


def options() -> dict[str, Any]:
    as_typed = {flag.name: flag.value for flag in (METRIC, STEP, NAME_PATTERN, PATTERN, OUT)}
    numbers = {flag.name: _command.number(flag) for flag in (GOAL, THRESHOLD, COPY_LEVEL, HOLD)}
    return as_typed | numbers | {"percent": PERCENT.value}
