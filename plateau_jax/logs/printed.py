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
    rf"(?<![\w.=])((?:{_WORD} ){{0,2}}{_WORD})(?: "
    r"?\(%\))?[\"']?(?:\s*[:=|]\s*|\s+)[\"'\[#]?\s*(?:tensor\(|array\(|np\.float\d+\()?"
    rf"({_NUMBER})(?:\s?/\s?(\d+))?(\s?%|k\b)?(?!\w|[:.]\d)",
    re.IGNORECASE,
)
_SPLIT = re.compile(rf"(?<![\w/.])({'|'.join(names.SPLITS)})(?![\w/.])", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[\d;]*[a-zA-Z]|\x08")
_LABEL = re.compile(r"\b(arm|order|seed|phase)\s?[=:]\s?([\w.+-]+)", re.IGNORECASE)
_CLOCKS = dict.fromkeys((*names.STEPS, "_step", "it", "itr", "batch"), "step")
_CLOCKS |= dict.fromkeys((*names.UPDATES[2:], "total_timesteps"), "update")
_CLOCKS |= dict.fromkeys((*names.EPOCHS, "ep"), "epoch")
_NO_CLOCK = {
    "per",
    "best",
    "max",
    "total",
    "num",
    "warmup",
    "every",
    "start",
    "last",
    "from",
    "avg",
}
_EXAMPLE = r"(?P<step>\d+) (?P<metric>\w+) (?P<value>\S+)"


def find_figures(lines: Iterable[str]) -> pd.DataFrame:
    """Returns a table with a row for each figure: its line, its name, and the latest step.

    It reads `name value`, `name: value` and `name=value`, which covers printed dictionaries too.
    """
    clocks: dict[str, str] = {}
    rows = []
    for number, line in enumerate(lines, 1):
        line = _COLOUR.sub("", line.rstrip().rpartition("\r")[2])  # as a terminal would show it
        figures: dict[str, str] = {}
        ticks: dict[str, str] = {}
        for name, value in _pairs(_LABEL.sub(",", line)):
            *before, last = re.split("[ /]|(?<=train)_", name.lower())
            if last not in _CLOCKS:
                figures[name] = value
            elif not _NO_CLOCK & {*before[-1:]} and (last != "batch" or "epoch" in ticks):
                ticks.setdefault(_CLOCKS[last], value.replace(",", ""))
        clocks |= ticks
        labels = {role.lower(): word for role, word in _LABEL.findall(line)}
        rows += [
            {"line": number, "metric": n, "value": v} | clocks | labels for n, v in figures.items()
        ]

    # Settings and prose have numbers too, but not again and again, or beside a step.
    counts = collections.Counter(row["metric"] for row in rows)
    table = pd.DataFrame(
        [
            r
            for r in rows
            if counts[r["metric"]] > 2 or (len(r) > 3 and names.is_plain(str(r["metric"])))
        ]
    )
    counted = {name: table[name].nunique() for name in ("update", "step", "epoch") if name in table}
    used = [name for name, count in counted.items() if 2 * count > max(2, counted.get("epoch", 0))]
    if not (used and any(map(names.is_known, table.metric.unique()))):
        raise NoFigures(
            "it has no header, and no lines such as `step 100: val_loss 2.3`. Say how to read a "
            f"line, as in {spell_argument('pattern', _EXAMPLE)}, or make a CSV table of it, with a "
            "header such as step,val_acc,val_loss or step,metric,value."
        )
    labelled = [
        role
        for role in ("arm", "order", "seed", "phase")
        if role in table and table[role].notna().mean() > 0.9
    ]
    # What is printed before the first step describes the untrained model.
    table = table[["line", "metric", "value", *used, *labelled]].dropna(subset=labelled).fillna("0")
    # A figure that is printed for each batch of an epoch counts by its last. One that is printed
    # twice may be two things, so both are kept, and it is refused if it is the metric.
    place = [*used, *labelled]
    is_last = (table.groupby("metric")[place].shift(-1) != table[place]).any(axis=1)
    is_progress = is_last.groupby(table.metric).transform("mean") < 0.3
    return table[is_last | ~is_progress].set_index("line")


def _pairs(line: str) -> Iterator[tuple[str, str]]:
    for pair in _PAIR.finditer(line):
        name, value, total, suffix = pair.groups()
        if total and int(total) and names.is_accuracy(name) and value.isdigit():
            value = f"{100 * int(value) / int(total)}%"
        elif suffix in ("k", "K"):
            value = str(round(1000 * float(value.replace(",", ""))))
        elif suffix and names.is_accuracy(name):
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
