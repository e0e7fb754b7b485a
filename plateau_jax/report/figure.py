"""The curves of a run, with the copy level and the threshold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from plateau_jax.analysis.curves import CONTROL, Curve
from plateau_jax.analysis.rules import RETENTION
from plateau_jax.errors import printable
from plateau_jax.report import canvas
from plateau_jax.report.canvas import COLOURS, GREY
from plateau_jax.report.text import Json, level_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_ARMS_A_PANEL = 3
_MOST_POINTS = 4000  # of a line: several to a pixel
_ENDINGS = ("branches", "runs", "diagnoses")

_Line = tuple[str, Curve, Json | None]  # a label, a curve and how it ended


def draw(config: Json, curves: Sequence[Curve], result: Json | None) -> Figure:
    """Accuracy above loss, or for a screen, a panel for each arm. The control comes first."""
    if result and not curves:
        return _draw_takeoffs(config, result["branches"])
    is_test = config["job"]["kind"] in ("branch_test", "judge")
    arms = list(dict.fromkeys(curve.records[0]["arm"] for curve in curves))[1:]
    is_one_recipe = not arms and not is_test and curves and curves[0].records[0]["arm"] == CONTROL
    endings: Sequence[Json] = (
        next((result[k] for k in _ENDINGS if k in result), []) if result else []
    )
    lines = [
        (f"seed {first['seed']}" if is_one_recipe else first["arm"], curve, ending)
        for curve, ending in itertools.zip_longest(curves, endings)
        for first in curve.records[:1]
    ]
    accuracy = f"{config['takeoff_kind'] or ''} accuracy".strip().capitalize()
    figure = canvas.new_figure(canvas.WIDTH, 5, config["title"])
    if len(arms) > _MOST_ARMS_A_PANEL:
        panels = _draw_screen(figure, lines, arms)
        figure.supylabel(accuracy, fontsize=10)
    else:
        panels = _draw_together(figure, lines, lines[0][0] if arms and is_test else CONTROL)
        panels[0].set(ylabel=accuracy)

    levels = []
    if result:
        levels.append((level_name(result), result["copy_level"], "--"))
        levels.append(("threshold", result["threshold"], "-."))
    elif not config["plateau"]["is_fitted"]:
        levels.append(("copy level", config["plateau"]["levels"]["copy"], "--"))
    for panel, (name, level, style) in itertools.product(panels, levels):
        label = f"{name} {level:.3f}"
        panel.axhline(level, color="black", linestyle=style, linewidth=0.8, label=label)
    top = panels[0]
    if any(curve.records[-1]["phase"] == RETENTION for curve in curves):
        top.plot([], [], ":", color="black", label="retention")
    top.set(ylim=(0, 1.03))
    canvas.add_legend(figure, f"Updates{' from the branch point' if is_test else ''}")
    return figure


def _draw_together(figure: Figure, lines: Sequence[_Line], control: str) -> list[Axes]:
    has_loss = any(np.isfinite(curve["loss"]).any() for _, curve, _ in lines)
    ratios = [2.4, 1] if has_loss else [1]
    top, *below = figure.subplots(
        len(ratios), sharex=True, height_ratios=ratios, squeeze=False
    ).flat
    colours = canvas.colours_of((label for label, _, _ in lines), control)
    for label, curve, ending in lines:
        _draw_line(top, curve, "accuracy", colours[label], label)
        _mark_ending(top, curve, ending, colours[label])
        for bottom in below:
            _draw_line(bottom, curve, "loss", colours[label], None)
            bottom.set(ylabel="Loss (nats)")
    return [top]


def _draw_takeoffs(config: Json, branches: Sequence[Json]) -> Figure:
    """With no curves, a row of marks for each arm."""
    arms = list(dict.fromkeys(branch["arm"] for branch in branches))
    figure = canvas.new_figure(canvas.WIDTH, 1.6 + 0.4 * len(arms), config["title"])
    axes, colours = figure.subplots(), canvas.colours_of(arms, arms[0])
    for row, arm in enumerate(arms):
        own = [branch for branch in branches if branch["arm"] == arm]
        for branch, height in zip(own, np.linspace(row - 0.2, row + 0.2, len(own)), strict=True):
            canvas.mark(axes, branch["waited"], height, branch["status"], colours[arm])
    axes.set_yticks(range(len(arms)), [*map(printable, arms)], parse_math=False)
    axes.set(xlabel="Updates from the branch point", xlim=(0, None), ylim=(len(arms) - 0.5, -0.5))
    canvas.add_legend(figure)
    return figure


def _draw_screen(figure: Figure, lines: Sequence[_Line], arms: Sequence[str]) -> list[Axes]:
    columns = math.ceil(math.sqrt(len(arms)))
    rows = math.ceil(len(arms) / columns)
    figure.set_size_inches(0.5 + 2.6 * columns, 0.9 + 1.9 * rows)
    panels: list[Axes] = []
    longest = max((curve.records[-1]["update"] for _, curve, _ in lines), default=0)
    for index, arm in enumerate(arms, 1):
        # Limits are set one by one, since shared axes cost the square of their number.
        panel = figure.add_subplot(
            rows, columns, index, xlim=(0, 1.03 * longest + 1), ylim=(0, 1.03)
        )
        panel.set_title(printable(arm), loc="left", fontsize=8, parse_math=False)
        panel.tick_params(labelsize=8)
        for label, curve, ending in lines:
            if label in (lines[0][0], arm):
                colour, name = (COLOURS[0], "treated") if label == arm else (GREY, label)
                _draw_line(panel, curve, "accuracy", colour, name)
                _mark_ending(panel, curve, ending, colour)
        panels.append(panel)
    return panels


def _draw_line(axes: Axes, curve: Curve, metric: str, colour: str, label: str | None) -> None:
    treated = _count_treated(curve)
    x, y, last = curve.updates, curve[metric], max(treated - 1, 0)
    stride = math.ceil(len(curve) / _MOST_POINTS)
    for rows, style, name in ((range(treated), "-", label), (range(last, len(curve)), ":", None)):
        shown = [*rows[:-1:stride], *rows[-1:]]
        axes.plot(x[shown], y[shown], style, color=colour, linewidth=1.3, label=name)


def _count_treated(curve: Curve) -> int:
    return int((np.asarray(curve.labels("phase"), object) != RETENTION).sum())


def _mark_ending(axes: Axes, curve: Curve, ending: Json | None, colour: str) -> None:
    if ending is None:
        return
    last_treated = curve.updates[max(_count_treated(curve) - 1, 0)]
    at = ending["takeoff"] if ending["status"] == "took_off" else last_treated
    height = float(np.interp(at, curve.updates, curve["accuracy"]))
    canvas.mark(axes, at, height, ending["status"], colour)
