"""Draws how much a test's arms help: their intervals, a sweep of doses, and pairs by seed."""

from __future__ import annotations

import collections
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from plateau_jax.errors import UsageError, printable, spell_argument
from plateau_jax.report import canvas
from plateau_jax.report.canvas import COLOURS, GREY
from plateau_jax.verdict.results import (
    BranchResult,
    Reading,
    Result,
    SearchResult,
    Speedup,
    Status,
    Verdict,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DOSE = re.compile(r"(?<=\w=)\d*\.?\d+(e-?\d+)?(?![\w.])")
_TAKEOFF = "Takeoff (updates)"
_MOST_COLUMNS = 3


def available(result: Result) -> dict[str, Callable[[str, Result], Figure]]:
    """Returns the figures that this test has something to show in, by name."""
    figures: dict[str, Callable[[str, Result], Figure]] = {}
    if any(_ends(verdict.speedup) for verdict in result.verdicts):
        figures["intervals"] = draw_intervals
    if _sweeps(result):
        figures["doses"] = draw_doses
    if result.starts:
        figures["pairs"] = draw_pairs
    return figures


class Row(NamedTuple):
    """One line of a forest plot."""

    label: str
    reading: Reading | None
    speedup: Speedup | None


def draw_intervals(title: str, result: Result, ax: Any = None) -> Figure:
    """Draws each arm's speed-up, with its interval."""
    rows = [Row(f"{v.arm} ({v.outcome})", v.reading, v.speedup) for v in result.verdicts]
    return draw_forest(title, rows, [verdict.confidence for verdict in result.verdicts], ax)


def draw_forest(
    title: str, rows: Sequence[Row], confidences: Sequence[float], ax: Any = None
) -> Figure:
    """Draws a forest plot. An arrow marks an end that nothing bounds."""
    sheet = canvas.Sheet(title, 1.4 + 0.24 * len(rows), ax)
    (axes,) = sheet.panels()
    shown = [1.0, *(end for row in rows for end in _ends(row.speedup))]
    left, right = min(shown) / 1.5, max(shown) * 1.5
    for place, row in enumerate(rows):
        _draw_interval(axes, row, place, left, right)
    axes.axvline(1, color="black", linewidth=0.8, label="as fast as the control")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.3g}")
    axes.set(xlim=(left, right), ylim=(len(rows) - 0.5, -0.5))
    extremes = (min(confidences), max(confidences))
    levels = " to ".join(dict.fromkeys(f"{100 * each:.3g}%" for each in extremes))
    axes.set_xlabel(f"Speed-up, with its {levels} interval")
    labels = [printable(row.label) for row in rows]
    axes.set_yticks(range(len(rows)), labels, parse_math=False, fontsize=9)
    return sheet.finish()


def _draw_interval(axes: Axes, shown: Row, row: int, left: float, right: float) -> None:
    speedup = shown.speedup
    if speedup is None or not _ends(speedup):
        return
    reading = str(shown.reading)
    colour = {"helps": COLOURS[0], "harms": COLOURS[1], "no_gain": "black"}.get(reading, GREY)
    ends = [speedup.low or left, speedup.high or right]
    axes.plot(ends, [row, row], color=colour, linewidth=2, label=reading.replace("_", " "))
    marks = ["|" if speedup.low else "<", "|" if speedup.high else ">"]
    for end, mark in zip(ends, marks, strict=True):
        axes.plot(end, row, mark, color=colour, clip_on=False)
    if speedup.estimate:
        axes.plot(speedup.estimate, row, "o", color=colour)


def draw_doses(title: str, result: Result, ax: Any = None) -> Figure:
    """Draws takeoff against the dose, in a panel for each sweep, beside the controls' takeoffs."""
    sweeps = _sweeps(result)
    if not sweeps:
        example = spell_argument("arms", "muon:lr=3e-4/1e-3")
        raise UsageError(f"This test has no sweep: no arms differ in one dose, as in {example}.")
    sheet, panels = _panels(title, len(sweeps), ax)
    for panel, (name, doses) in zip(panels, sweeps.items(), strict=True):
        for control in _branches(result, result.control):
            style = "-" if control.takeoff is not None else ":"
            label = "control" if control.takeoff is not None else "control, with no takeoff by then"
            panel.axhline(
                _height(control, result), color=GREY, linestyle=style, linewidth=0.8, label=label
            )
        for arm, dose in doses.items():
            for branch in _branches(result, arm):
                canvas.mark(
                    panel, dose, _height(branch, result), branch.status, COLOURS[0], onward="^"
                )
        values = sorted(doses.values())
        if values[0] > 0:
            panel.set_xscale("log")
        panel.set_xticks(values, [f"{value:g}" for value in values])
        panel.minorticks_off()
        panel.margins(x=0.15)
        panel.set_xlabel(printable(name), parse_math=False)
        panel.set(ylim=(0, None))
    return sheet.finish()


def draw_pairs(title: str, result: Result, ax: Any = None) -> Figure:
    """Draws each seed's control beside its treated branch, in a panel for each arm."""
    if not result.starts:
        across = spell_argument("across", "seeds")
        raise UsageError(f"This test has one checkpoint. For pairs by seed, run it with {across}.")
    controls = {(b.seed, b.order): b for b in _branches(result, result.control)}
    places = {start.seed: place for place, start in enumerate(result.starts)}
    sheet, panels = _panels(title, len(result.verdicts), ax, most_columns=1)
    for panel, verdict in zip(panels, result.verdicts, strict=True):
        for branch in _branches(result, verdict.arm):
            control = controls[branch.seed, branch.order]
            place = places[branch.seed or 0]
            left, right = place - 0.15, place + 0.15  # so that a tie shows both
            heights = _height(control, result), _height(branch, result)
            panel.plot([left, right], heights, color=GREY, linewidth=0.8)
            canvas.mark(panel, left, heights[0], control.status, GREY, onward="^")
            canvas.mark(panel, right, heights[1], branch.status, COLOURS[0], onward="^")
        panel.plot([], [], "s", color=GREY, label=result.control)
        panel.plot([], [], "s", color=COLOURS[0], label="treated")
        panel.set_title(printable(verdict.arm), loc="left", fontsize=9, parse_math=False)
        panel.set_xticks([*places.values()], [*map(str, places)], fontsize=8)
        panel.set(xlim=(-0.5, len(places) - 0.5), ylim=(0, None))
    panels[-1].set(xlabel="Seed")
    return sheet.finish()


def draw_race(title: str, result: SearchResult, arms: Sequence[str], ax: Any = None) -> Figure:
    """Draws a row for each arm, best first, with a mark for each of its branches in the race."""
    rows = [*arms, result.control]
    sheet = canvas.Sheet(title, 1.4 + 0.3 * len(rows), ax)
    (axes,) = sheet.panels()
    for number, (each, colour) in enumerate(zip(result.rounds, itertools.cycle(COLOURS))):
        offset = 0.6 * ((number + 0.5) / len(result.rounds) - 0.5)
        axes.plot([], [], "s", color=colour, label=f"round {number + 1}")
        for heat in each.heats:
            if heat.arm in rows:
                canvas.mark(axes, heat.wait, rows.index(heat.arm) + offset, heat.status, colour)
    axes.set_yticks(range(len(rows)), [*map(printable, rows)], parse_math=False, fontsize=9)
    axes.set_yticks(np.arange(len(rows) - 1) + 0.5, minor=True)
    axes.tick_params(axis="y", which="minor", length=0)
    axes.grid(axis="y", which="minor", linewidth=0.4)
    axes.set(xlabel=_TAKEOFF, xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
    return sheet.finish()


def draw_branch_points(title: str, verdicts: Sequence[Verdict], ax: Any = None) -> Figure:
    """Draws each arm's speed-up against the branch point. An arrow marks an open interval."""
    sheet = canvas.Sheet(title, 3.5, ax)
    (axes,) = sheet.panels()
    colours = canvas.colours_of(verdict.arm for verdict in verdicts)
    updates = sorted({verdict.branch_at or 0 for verdict in verdicts})
    shown = [1.0, *(end for verdict in verdicts for end in _ends(verdict.speedup))]
    bottom, top = min(shown) / 1.5, max(shown) * 1.5
    for index, (arm, colour) in enumerate(list(colours.items())[1:]):
        own = [(v.branch_at or 0, v.speedup) for v in verdicts if v.arm == arm and v.speedup]
        shift = 0.012 * (updates[-1] - updates[0]) * (index - (len(colours) - 2) / 2)
        estimates = [speedup.estimate or math.nan for _, speedup in own]
        axes.plot([at + shift for at, _ in own], estimates, "o-", color=colour, label=arm)
        for at, speedup in own:
            if _ends(speedup):
                ends = [speedup.low or bottom, speedup.high or top]
                axes.plot([at + shift] * 2, ends, color=colour, linewidth=1)
                marks = ["_" if speedup.low else "v", "_" if speedup.high else "^"]
                for end, mark in zip(ends, marks, strict=True):
                    axes.plot(at + shift, end, mark, color=colour, clip_on=False)
    axes.axhline(1, color="black", linewidth=0.8, label="as fast as the control")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:.3g}")
    axes.set(xticks=updates, ylim=(bottom, top), xlabel="Branch point (update)")
    axes.set_ylabel("Speed-up, with its 90% interval")
    return sheet.finish()


def _panels(
    title: str, count: int, ax: Any, most_columns: int = _MOST_COLUMNS
) -> tuple[canvas.Sheet, list[Axes]]:
    columns = min(count, most_columns)
    rows = math.ceil(count / columns)
    sheet = canvas.Sheet(title, 1.2 + 2 * rows, ax)
    panels = sheet.panels(count, columns)
    for panel in panels[::columns]:
        panel.set(ylabel=_TAKEOFF)
    return sheet, panels


def _sweeps(result: Result) -> dict[str, Mapping[str, float]]:
    """Finds the arms whose labels differ in one number. Returns each such arm's dose, by sweep."""
    sweeps: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for verdict in result.verdicts:
        for dose in _DOSE.finditer(verdict.arm):
            rest = f"{verdict.arm[: dose.start()]}x{verdict.arm[dose.end() :]}"
            sweeps[rest][verdict.arm] = float(dose[0])
    return {name: doses for name, doses in sweeps.items() if len(doses) > 1}


def _height(branch: BranchResult, result: Result) -> int:
    """Returns its wait. One that diverged never takes off, so it goes at the top."""
    is_diverged = branch.status == Status.DIVERGED
    return max(each.waited for each in result.branches) if is_diverged else branch.waited


def _branches(result: Result, arm: str) -> Sequence[BranchResult]:
    return [branch for branch in result.branches if branch.arm == arm]


def _ends(speedup: Speedup | None) -> list[float]:
    """Returns those of its figures that are known."""
    figures = (speedup.low, speedup.estimate, speedup.high) if speedup else ()
    return [figure for figure in figures if figure]
