"""A run as one self-contained HTML page, or as a fragment for a notebook."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from plateau_jax.report.canvas import to_pdf, to_png
from plateau_jax.report.text import Json, Summary
from plateau_jax.store.run_folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEAST_PIXELS_AN_INCH = 54  # under this a phone scrolls a figure, since its text would be too small

_NOT_ALWAYS_DRAWN = ("attention", "curves", "curves_[0-9]*")  # so an earlier one may be out of date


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
