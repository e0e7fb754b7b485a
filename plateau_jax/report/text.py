"""Words and tables, for the terminal and the page alike."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax.analysis.rules import TREATMENT
from plateau_jax.errors import printable

Json = Mapping[str, Any]
_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    is_prose: bool = False  # its cells are sentences, so where room is short they are stacked

    def to_text(self) -> str:
        if self.is_prose:
            return "\n".join(map(self._stacked, self.rows))
        lines = [[*map(printable, line)] for line in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def _stacked(self, row: Sequence[str]) -> str:
        named = (f"    {name}: {cell}" for name, cell in zip(self.header[2:], row[2:], strict=True))
        lines = (f"{row[0].upper()}: {row[1]}", *named)
        return "\n".join(
            textwrap.fill(printable(line), _WIDTH, subsequent_indent=" " * 6) for line in lines
        )


@dataclasses.dataclass(frozen=True)
class Summary:
    title: str
    context: Sequence[str]
    tables: Sequence[Table]
    findings: Sequence[str]
    notes: Sequence[str] = ()
    commands: Sequence[tuple[str, str]] = ()  # what each is for, and the command
    sections: Sequence["Summary"] = ()
    figures: Sequence[str] = ()  # a section's, by name; the page's other figures come first

    def __repr__(self) -> str:
        return self.to_text()

    def to_text(self) -> str:
        def wrap(paragraphs: Sequence[str]) -> str:
            # Paths and flags stay whole, so that they can be copied.
            fill = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False).fill
            return "\n".join(fill(printable(paragraph)) for paragraph in paragraphs)

        tables = [f"{table.title}\n{table.to_text()}".lstrip("\n") for table in self.tables]
        commands = ["\n  ".join(map(printable, pair)) for pair in self.commands]
        blocks = [wrap([self.title, *self.context]), *tables, wrap(self.findings), *commands]
        blocks += [wrap(self.notes), *(section.to_text() for section in self.sections)]
        return "\n\n".join(filter(None, blocks))


def count(updates: int | None) -> str:
    return "none" if updates is None else f"{updates:,}"


def fixed(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:z.{digits}f}"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def status(branch: Json) -> str:
    """How a branch or a seed ended."""
    fall = f", fell back at {branch['fell_at']:,}" if branch.get("fell_at") is not None else ""
    if branch.get("stopped_in") == TREATMENT:
        return f"stopped early, with no takeoff by {branch['waited']:,}"
    if branch.get("stopped_at") is not None:
        return f"missed the early check at {branch['stopped_at']:,}"
    early = ", stopped early" if branch.get("stopped_in") else ""
    doubt = f"; the log {branch['doubt']}" if branch.get("doubt") else ""
    still = branch.get("still_in_wait", 0) + branch.get("still_in_retention", 0)
    stood = f"; stood still for {still:,} updates" if still else ""
    copy = "" if branch.get("copy_of") is None else f"; a copy of order {branch['copy_of']}"
    return f"{branch['status'].replace('_', ' ')}{fall}{early}{doubt}{stood}{copy}"


def checks_table(result: Json) -> Table:
    rows = [
        [
            check["arm"],
            check["measure"],
            number(check["treated"]),
            number(check["control"]),
            {True: "yes", False: "NO", None: ""}[check["delivered"]],
            check["wanted"] or "",
        ]
        for check in result["checks"]
    ]
    header = ["arm", "measure", "treated", "control", "delivered", "wanted"]
    return Table("Manipulation checks", header, rows)


def level_name(result: Json) -> str:
    """With no roles for the positions, the accuracy that a run is stuck at stands in."""
    return "stuck level" if result.get("level_is_fitted") else "copy level"


def how_read(read: Json) -> list[str]:
    """How each log file was read."""

    def branches(held: Mapping[str, Sequence[int]]) -> str:
        return "; ".join(f"{arm} {', '.join(map(str, orders))}" for arm, orders in held.items())

    files = [f"Read {f['file']}: {f['how']}: {branches(f['branches'])}." for f in read["files"]]
    return [*files, " ".join(read["remarks"])] if read["remarks"] else files
