"""A report, and its two forms: text for a terminal, and a self-contained HTML page."""

from __future__ import annotations

import base64
import dataclasses
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from plateau_jax.errors import printable
from plateau_jax.report.canvas import to_pdf, to_png
from plateau_jax.store.run_folder import RunFolder
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import Account

Json = Mapping[str, Any]
_WIDTH = 100
_MOST_NAMED = 6  # arms, in the account of what was read


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows of text under a header."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    is_prose: bool = False  # its cells are sentences, so where room is short they are stacked

    def to_text(self) -> str:
        lines = [[*map(printable, line)] for line in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


@dataclasses.dataclass(frozen=True)
class Summary:
    """A report. A terminal shows the answer, and `report.html` shows the details too.

    Attributes:
        title: What was run, in a few words.
        findings: The answer, in paragraphs.
        tables: The figures that matter most.
        context: Paragraphs that say what those rest on.
        commands: Pairs of a purpose and the command for it. A terminal shows the first.
        details: Tables for the page alone.
        notes: Caveats, for the page alone.
        sections: Further reports, such as one for each test of a pool.
        figures: The names of a section's figures. The page's other figures come first.
    """

    title: str
    findings: Sequence[str]
    tables: Sequence[Table] = ()
    context: Sequence[str] = ()
    commands: Sequence[tuple[str, str]] = ()
    details: Sequence[Table] = ()
    notes: Sequence[str] = ()
    sections: Sequence[Summary] = ()
    figures: Sequence[str] = ()

    def __repr__(self) -> str:
        return self.to_text()

    def to_text(self) -> str:
        """Lays the report out for a terminal.

        Returns:
            The text, with its paragraphs wrapped.
        """

        def wrap(paragraphs: Sequence[str]) -> str:
            # Paths and flags stay whole, so that they can be copied.
            fill = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False).fill
            return "\n".join(fill(printable(paragraph)) for paragraph in paragraphs)

        tables = [f"{wrap([t.title])}\n{t.to_text()}".lstrip("\n") for t in self.tables if t.rows]
        commands = ["\n  ".join(map(printable, pair)) for pair in self.commands[:1]]
        blocks = [wrap(self.findings), *tables, wrap([f"{self.title}.", *self.context]), *commands]
        return "\n\n".join(filter(None, blocks))


class Preview(str):
    """The text that a dry run returns. A notebook shows it without quotes."""

    __repr__ = str.__str__


def count(updates: int | None) -> str:
    return "none" if updates is None else f"{updates:,}"


def fixed(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:z.{digits}f}"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def span(values: Iterable[float], form: str = "z.2f", between: str = " to ") -> str:
    """Writes the least and the greatest value, as in "0.10 to 0.12"."""
    ordered = sorted(values)
    low = format(ordered[0], form)
    high = format(ordered[-1], form)
    return low if low == high else f"{low}{between}{high}"


def level_name(is_fitted: bool) -> str:
    """Names the accuracy of a stuck model. It is fitted if the rows cannot give a copy level."""
    return "stuck level" if is_fitted else "copy level"


def define_takeoff(metric: Metric, threshold: float) -> str:
    """Returns words such as "accuracy stays above 0.598"."""
    return f"{metric.name} stays {metric.beyond} {metric.show(threshold)}"


def how_read(account: Account | None) -> list[str]:
    """Says in a few lines what was read. `result.json` has the account of each file."""
    if account is None:
        return []
    files = account.files
    orders: dict[str, set[int]] = {}
    for file in files:
        for arm, own in file.branches.items():
            orders.setdefault(arm, set()).update(own)
    total = sum(map(len, orders.values()))
    runs = "1 run" if total == 1 else f"{total:,} runs"
    if 1 < len(orders) < total:
        arms = [f"{len(own)} of {arm}" for arm, own in orders.items()]
        runs += f" ({', '.join(arms[:_MOST_NAMED])}{', ...' * (len(arms) > _MOST_NAMED)})"
    where = files[0].file if len(files) == 1 else f"{len(files):,} files"
    parts = dict.fromkeys(part for file in files for part in file.how.split("; "))
    return [" ".join([f"Read {runs} from {where}: {'; '.join(parts)}.", *account.remarks])]


if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEAST_PIXELS_AN_INCH = 54  # under this a phone scrolls a figure, since its text would be too small

# A folder may hold such a figure from an earlier report, and it is then out of date.
_NOT_ALWAYS_DRAWN = (
    "attention",
    "history",
    "parts",
    "curves",
    "curves_[0-9]*",
    "intervals*",
    "doses*",
    "pairs*",
)


class _Image(NamedTuple):
    description: str
    png: bytes
    least_width: int

    @classmethod
    def of(cls, figure: Figure) -> _Image:
        width = round(figure.get_figwidth() * _LEAST_PIXELS_AN_INCH)
        return cls(f"Figure: {figure.get_suptitle()}", to_png(figure), width)

    @property
    def encoded(self) -> str:
        return base64.b64encode(self.png).decode()


def publish(folder: RunFolder, summary: Summary, figures: Mapping[str, Figure]) -> None:
    """Writes `report.html`, and each figure under `figures/`, as PNG and PDF."""
    images = {name: _Image.of(figure) for name, figure in figures.items()}
    for name, figure in figures.items():
        folder.write(f"figures/{name}.png", images[name].png)
        figure.set_layout_engine("none")  # it is laid out now, which is half the cost of drawing
        folder.write(f"figures/{name}.pdf", to_pdf(figure))
    for pattern in _NOT_ALWAYS_DRAWN:
        for path in folder.path.glob(f"figures/{pattern}.p[nd][gf]"):
            if path.stem not in figures:
                path.unlink()
    folder.write("report.html", _render(summary, images, folder.config()))


def fragment(summary: Summary, figures: Mapping[str, Figure]) -> str:
    """Returns a report as HTML for a notebook."""
    return _render(summary, {name: _Image.of(figure) for name, figure in figures.items()}, None)


def _render(summary: Summary, images: Mapping[str, _Image], config: Json | None) -> str:
    """Lays out findings, then figures and tables. With a `config`, it makes a whole page."""
    import jinja2

    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    in_sections = {name for section in summary.sections for name in section.figures}
    first = [name for name in images if name not in in_sections]
    page = templates.get_template("page.html")
    return page.render(whole=summary, first=first, images=images, config=config)
