"""Finds the figures in what a training script printed."""

import collections
import re
from collections.abc import Iterable, Iterator

import pandas as pd

from plateau_jax.errors import UsageError, spell_argument
from plateau_jax.logs import names

_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|-?nan\b|inf\b"
_WORD = r"[a-z](?:[\w/@.]|-(?=\w))*"
# Up to three words and then a number, as in `val loss 2.3`, `acc=9/10` or `"loss": "2.3"`.
_PAIR = re.compile(
    rf"(?<![\w.])((?:{_WORD} ){{0,2}}{_WORD})(?: "
    r"?\(%\))?[\"']?(?:\s*[:=|]\s*|\s+)[\"'\[#]?\s*(?:tensor\(|np\.float\d+\()?"
    rf"({_NUMBER})(?:\s?/\s?(\d+))?(\s?%)?(?![\w]|:\d)",
    re.IGNORECASE,
)
_SPLIT = re.compile(rf"(?<![\w/.])({'|'.join(names.SPLITS)})(?![\w/.])", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[\d;]*[a-zA-Z]|\x08")
_CLOCKS = dict.fromkeys(("step", "iter", "iteration", "it", "update", "batch"), "step")
_CLOCKS |= dict.fromkeys(("global_step", "num_updates", "total_timesteps"), "update")
_CLOCKS |= {"epoch": "epoch", "ep": "epoch", "episode": "epoch"}
_NO_CLOCK = {"per", "best", "max", "total", "num", "warmup", "every", "start", "last"}
_EXAMPLE = r"(?P<step>\d+) (?P<metric>\w+) (?P<value>\S+)"


def find_figures(lines: Iterable[str]) -> pd.DataFrame:
    """Returns a table with a row for each figure: its line, its name, and the latest step.

    It reads `name value`, `name: value` and `name=value`, which covers printed dictionaries too.
    """
    clocks: dict[str, str] = {}
    rows = []
    begins_with_number = 0
    for number, line in enumerate(lines, 1):
        figures = {}
        for name, value in _pairs(_COLOUR.sub("", line)):
            *before, last = name.lower().split()
            if last in _CLOCKS and not _NO_CLOCK & {*before[-1:]}:
                clocks[_CLOCKS[last]] = value.replace(",", "")
            elif last not in _CLOCKS:
                figures[name] = value
        begins_with_number += bool(figures) and line.split()[0].isdigit()
        rows += [{"line": number, "metric": n, "value": v} | clocks for n, v in figures.items()]

    # Settings and prose have numbers too, but they are not printed again and again.
    counts = collections.Counter(row["metric"] for row in rows)
    table = pd.DataFrame([row for row in rows if counts[row["metric"]] > 2])
    ticks = {name: table[name].nunique() for name in ("update", "step", "epoch") if name in table}
    if (
        table.empty
        or not any(map(names.is_known, table.metric.unique()))
        or (begins_with_number and not ticks)
    ):
        raise NoFigures(
            "it has no header, and no lines such as `step 100: val_loss 2.3`. Say how to read a "
            "line, as in "
            f"{spell_argument('pattern', _EXAMPLE)}, or make a CSV table of it, with a header such "
            "as step,val_acc,val_loss or step,metric,value."
        )
    if max(ticks.values(), default=0) < 2:
        ticks, table["step"] = {"step": 1}, table.groupby("metric").cumcount()
    clocks_used = [
        name
        for name in ticks
        if name == "epoch" or (2 * ticks[name] > ticks.get("epoch", 0) and ticks[name] > 1)
    ] or ["step"]
    table = table[["line", "metric", "value", *clocks_used]]
    # What is printed before the first step describes the untrained model.
    table = table.fillna(dict.fromkeys(clocks_used, "0"))
    # A progress bar prints one step's figures many times, and the last holds.
    ticking = table.groupby("metric")[clocks_used].shift(-1)
    return table[(ticking != table[clocks_used]).any(axis=1)].set_index("line")


def _pairs(line: str) -> Iterator[tuple[str, str]]:
    for pair in _PAIR.finditer(line):
        name, value, total, percent = pair.groups()
        if total and int(total) and names.is_accuracy(name) and value.isdigit():
            value = f"{100 * int(value) / int(total)}%"
        elif percent and names.is_accuracy(name):
            value += "%"
        # In `Val loss: 0.3, acc: 0.9`, the word Val goes for both.
        splits = _SPLIT.findall(line, 0, pair.start())
        if splits and names.is_known(name) and not names.words_in(name) & names.SPLITS:
            name = f"{splits[-1]} {name}"
        yield name, value


def match_lines(lines: Iterable[str], pattern: str) -> pd.DataFrame:
    """Returns a table with a row for each line that matches, and a column for each named group."""
    flag = spell_argument("pattern")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UsageError(f"{flag} is not a valid regular expression ({error}).") from None
    matches = ((number, compiled.search(line)) for number, line in enumerate(lines, 1))
    rows = {number: match.groupdict() for number, match in matches if match}
    if not (compiled.groupindex and rows):
        problem = "matches no line" if compiled.groupindex else "has no named group"
        raise NoFigures(f"{flag} {problem}. An example: {spell_argument('pattern', _EXAMPLE)}")
    return pd.DataFrame.from_dict(rows, orient="index")


class NoFigures(UsageError):
    """A text or JSON file holds no curve. In a folder, it is passed over."""
