"""What every figure shares. Nothing here uses pyplot's global state."""

from __future__ import annotations

import io
import itertools
import logging
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from plateau_jax.errors import UsageError, printable
from plateau_jax.verdict.curves import CONTROL

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Colour-blind readers can tell these apart: Okabe and Ito's, with Paul Tol's wine for the yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255")
GREY = "#777777"
WIDTH = 6.5  # inches: a paper's text width, and still legible on a phone
MARKS = {
    "took_off": ("o", "takeoff"),
    "censored": (">", "no takeoff by then"),
    "diverged": ("X", "diverged"),
}


class Sheet:
    """A figure that is being drawn. If the caller lends axes, the first panels go on those."""

    def __init__(self, title: str, height: float, ax: Any = None, width: float = WIDTH) -> None:
        from matplotlib.axes import Axes
        from matplotlib.figure import Figure

        class NotebookFigure(Figure):
            def _repr_png_(self) -> bytes:  # shows itself even if pyplot was never imported
                return to_png(self)

        self.lent: list[Axes] = [] if ax is None else list(np.ravel(ax))
        if not all(isinstance(axes, Axes) for axes in self.lent):
            raise UsageError(f"ax must be Matplotlib axes, as from plt.subplots(), not {ax!r:.60}.")
        title = printable(title).replace("$", r"\$")  # wrapping measures it as a formula otherwise
        self.figure: Figure = NotebookFigure(figsize=(width, height), layout="constrained")
        self.figure.suptitle(title, fontsize=10, wrap=True)

    def panels(self, count: int = 1, columns: int = 1, **options: Any) -> list[Axes]:
        """Returns so many panels, row by row. `options` are those of `Figure.subplots`."""
        grid = self.figure.subplots(math.ceil(count / columns), columns, squeeze=False, **options)
        for spare in grid.flat[count:]:
            spare.remove()
        return [*self.lent, *grid.flat[len(self.lent) :]][:count]

    def finish(self, xlabel: str | None = None) -> Figure:
        """Adds one legend, with each label once. `xlabel` is for an axis that the panels share."""
        figure = self.figure
        handles: dict[str, Any] = {}
        for axes in self.lent or figure.axes:
            drawn, labels = axes.get_legend_handles_labels()
            handles |= dict(zip(labels, drawn, strict=True))
        for _, name in MARKS.values():  # after the lines, and not among them
            if name in handles:
                handles[name] = handles.pop(name)
        entries = list(handles.values()), [*map(printable, handles)]
        if self.lent:
            legend = self.lent[0].legend(*entries, frameon=False, fontsize=8)
            self.lent[-1].set_xlabel(xlabel or self.lent[-1].get_xlabel(), parse_math=False)
        else:
            for axes in figure.axes:
                axes.spines[["top", "right"]].set_visible(False)
            inches_each = 0.5 + 0.07 * max(map(len, handles), default=0)
            columns = max(1, int(figure.get_figwidth() / inches_each))
            legend = figure.legend(
                *entries,
                loc="outside lower center",
                ncols=columns,
                frameon=False,
                fontsize=9,
                columnspacing=1,
                title=xlabel,  # a figure's own label would be laid over the legend
            )
            figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(handles) / columns))
        for text in legend.get_texts():
            text.set(parse_math=False)
        return cast("Figure", self.lent[0].figure) if self.lent else figure


def colours_of(labels: Iterable[str], control: str = CONTROL) -> dict[str, str]:
    """Gives each label a colour. The control is grey."""
    treated = dict.fromkeys(label for label in labels if label != control)
    return {control: GREY} | dict(zip(treated, itertools.cycle(COLOURS)))


def mark(axes: Axes, x: float, y: float, status: str, colour: str, onward: str = ">") -> None:
    """Marks how a branch ended. Only a takeoff is filled, and a censored branch points onward."""
    fill = colour if status == "took_off" else "white"
    marker, name = MARKS[status]
    marker = marker.replace(">", onward)
    axes.plot(x, y, marker, color=colour, markerfacecolor=fill, markersize=5.5, clip_on=False)
    if name not in axes.get_legend_handles_labels()[1]:
        axes.plot(
            [], [], marker, color="black", mfc="black" if fill == colour else fill, label=name
        )


def to_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def to_pdf(figure: Figure) -> bytes:
    import matplotlib

    buffer = io.BytesIO()
    fonts = logging.getLogger("fontTools.subset")  # it logs every glyph at absl's default level
    level = fonts.level
    fonts.setLevel(logging.WARNING)
    try:
        with matplotlib.rc_context(
            {"pdf.fonttype": 42}
        ):  # many journals refuse the default, Type 3
            figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    finally:
        fonts.setLevel(level)
    return buffer.getvalue()
