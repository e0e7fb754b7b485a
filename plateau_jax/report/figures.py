"""Draws a run's curves, a diagnosis's reads, and attention maps."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from plateau_jax.diagnosis.results import DiagnosisResult, RunDiagnosis
from plateau_jax.diagnosis.seeds import SeedResult
from plateau_jax.errors import printable
from plateau_jax.report import canvas
from plateau_jax.report.canvas import COLOURS, GREY
from plateau_jax.report.diagnosis import name_of
from plateau_jax.report.text import Json, level_name
from plateau_jax.verdict.curves import CONTROL, TRAIN_LOSS, Curve
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import BranchResult, Status

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_ARMS_A_PANEL = 3
_MOST_POINTS = 4000  # of a line: several to a pixel
_MOST_TOKENS_LABELLED = 32

Ending = BranchResult | SeedResult | RunDiagnosis


@dataclasses.dataclass(frozen=True)
class Frame:
    """What a figure of curves shows besides them.

    Attributes:
        title: Its title.
        is_test: Whether updates count from a branch point.
        takeoff_kind: The kind of question that accuracy is measured on, if there are several.
        copy_level: The accuracy of a stuck model, if it is known.
        level_is_fitted: Whether that was taken from the curves.
        threshold: The accuracy that takeoff must pass, if it is known.
        metric: What is drawn. The levels are in its units.
    """

    title: str
    is_test: bool
    takeoff_kind: str | None
    copy_level: float | None = None
    level_is_fitted: bool = False
    threshold: float | None = None
    metric: Metric = dataclasses.field(default_factory=lambda: Metric.accuracy(None))

    @property
    def x_label(self) -> str:
        return "Updates from the branch point" if self.is_test else "Updates"

    @property
    def y_label(self) -> str:
        if self.metric.name != "accuracy":
            return printable(self.metric.name).replace("$", r"\$")
        return f"{self.takeoff_kind or ''} accuracy".strip().capitalize()


class _Line(NamedTuple):
    label: str
    curve: Curve
    ending: Ending | None


def draw_curves(
    frame: Frame, curves: Sequence[Curve], endings: Sequence[Ending] = (), ax: Any = None
) -> Figure:
    """Draws the metric above the loss, or a panel for each of many arms. The control is first."""
    metric = frame.metric
    arms = list(dict.fromkeys(curve.arm for curve in curves))
    treated = arms[1:]
    is_one_recipe = arms == [CONTROL] and not frame.is_test
    lines = []
    for curve, ending in zip(
        curves, itertools.chain(endings, itertools.repeat(None)), strict=False
    ):
        lines.append(_Line(f"seed {curve.number}" if is_one_recipe else curve.arm, curve, ending))

    sheet = canvas.Sheet(frame.title, 5, ax)
    if len(treated) > _MOST_ARMS_A_PANEL and ax is None:
        panels = _draw_screen(sheet.figure, lines, treated, metric)
        sheet.figure.supylabel(frame.y_label, fontsize=10)
    else:
        control = arms[0] if treated and frame.is_test else CONTROL
        panels = [_draw_together(sheet, lines, control, metric)]
        panels[0].set(ylabel=frame.y_label)
    levels: list[tuple[str, float | None, Any]] = [
        (level_name(frame.level_is_fitted), frame.copy_level, "--")
    ]
    levels.append(("threshold", frame.threshold, "-."))
    if metric.is_stated and not metric.is_accuracy:
        levels.append(("goal", metric.goal, (0, (1, 4))))
    for panel, (name, level, style) in itertools.product(panels, levels):
        if level is not None:
            label = f"{name} {metric.show(level)}"
            panel.axhline(level, color="black", linestyle=style, linewidth=0.8, label=label)
    if not all(curve.is_treated[-1] for curve in curves):
        panels[0].plot([], [], ":", color="black", label="retention")
    limits = [panel.get_ylim() for panel in panels]
    for panel in panels:
        panel.set(ylim=(0, 1.03) if metric.is_accuracy else (np.min(limits), np.max(limits)))
    return sheet.finish(frame.x_label)


def _draw_together(
    sheet: canvas.Sheet, lines: Sequence[_Line], control: str, metric: Metric
) -> Axes:
    # In grokking it is the training loss that shows what goes on.
    loss, loss_label = (
        (TRAIN_LOSS, "Training loss") if metric.name != "accuracy" else ("loss", "Loss (nats)")
    )
    has_loss = any(np.isfinite(line.curve[loss]).any() for line in lines)
    ratios = [2.4, 1] if has_loss else [1]
    top, *lower = sheet.panels(len(ratios), sharex=True, height_ratios=ratios)
    colours = canvas.colours_of((line.label for line in lines), control)
    for line in lines:
        _draw_line(top, line.curve, metric.name, colours[line.label], line.label)
        _mark_ending(top, line, metric.name, colours[line.label])
        if has_loss:
            _draw_line(lower[0], line.curve, loss, colours[line.label], None)
            lower[0].set(ylabel=loss_label)
    return top


def _draw_screen(
    figure: Figure, lines: Sequence[_Line], arms: Sequence[str], metric: Metric
) -> list[Axes]:
    columns = math.ceil(math.sqrt(len(arms)))
    rows = math.ceil(len(arms) / columns)
    figure.set_size_inches(0.5 + 2.6 * columns, 0.9 + 1.9 * rows)
    longest = max(line.curve.updates[-1] for line in lines)
    control = lines[0].label
    panels = []
    for index, arm in enumerate(arms, 1):
        panel = figure.add_subplot(rows, columns, index)
        # Limits are set one by one, since shared axes cost the square of their number.
        panel.set(xlim=(0, 1.03 * longest + 1))
        panel.set_title(printable(arm), loc="left", fontsize=8, parse_math=False)
        panel.tick_params(labelsize=8)
        for line in lines:
            if line.label in (control, arm):
                colour, name = (COLOURS[0], "treated") if line.label == arm else (GREY, control)
                _draw_line(panel, line.curve, metric.name, colour, name)
                _mark_ending(panel, line, metric.name, colour)
        panels.append(panel)
    return panels


def _draw_line(axes: Axes, curve: Curve, metric: str, colour: str, label: str | None) -> None:
    """Draws a curve solid while it is treated, and dotted in its retention check."""
    treated = int(curve.is_treated.sum())
    stride = math.ceil(len(curve) / _MOST_POINTS)
    parts = [(range(treated), "-", label), (range(max(treated - 1, 0), len(curve)), ":", None)]
    for rows, style, name in parts:
        shown = [*rows[:-1:stride], *rows[-1:]]
        values = curve[metric][shown]
        axes.plot(curve.updates[shown], values, style, color=colour, linewidth=1.3, label=name)


def _mark_ending(axes: Axes, line: _Line, metric: str, colour: str) -> None:
    _, curve, ending = line
    if ending is None or ending.status is None:
        return
    at = (ending.takeoff or 0) if ending.status == Status.TOOK_OFF else curve.treated_until
    height = float(np.interp(at, curve.updates, curve[metric]))
    canvas.mark(axes, at, height, ending.status, colour)


def draw_takeoffs(frame: Frame, branches: Sequence[BranchResult], ax: Any = None) -> Figure:
    """Draws a row of marks for each arm, for a table of takeoff times."""
    arms = list(dict.fromkeys(branch.arm for branch in branches))
    sheet = canvas.Sheet(frame.title, 1.6 + 0.4 * len(arms), ax)
    (axes,) = sheet.panels()
    colours = canvas.colours_of(arms, arms[0])
    for row, arm in enumerate(arms):
        own = [branch for branch in branches if branch.arm == arm]
        for branch, height in zip(own, np.linspace(row - 0.2, row + 0.2, len(own)), strict=True):
            canvas.mark(axes, branch.waited, height, branch.status, colours[arm])
    axes.set_yticks(range(len(arms)), [*map(printable, arms)], parse_math=False)
    axes.set(xlabel=frame.x_label, xlim=(0, None), ylim=(len(arms) - 0.5, -0.5))
    return sheet.finish()


def draw_reads(
    frame: Frame, curves: Sequence[Curve], result: DiagnosisResult, ax: Any = None
) -> Figure:
    """Draws accuracy, the match and the forced lead on one time axis."""
    runs = result.diagnoses
    count = 3 if any(run.reads for run in runs) else 1
    sheet = canvas.Sheet(frame.title, 2.5 + 1.5 * count, ax)
    top, *lower = sheet.panels(count, sharex=True)
    has_arms = len({run.arm for run in runs}) > 1
    labels = [run.arm if has_arms else name_of(run, runs) for run in runs]
    colours = canvas.colours_of(labels)
    # A test is read only at its ends, and a line would claim to know what lay between.
    judged, unjudged, beside = ("o", "+", "x") if frame.is_test else (".-", "--", ":")
    pairs = [("preference", "match"), ("forced_lead", "ordinary_lead")]  # for each lower panel
    for run, curve, label in zip(runs, curves, labels, strict=True):
        top.plot(curve.updates, curve["accuracy"], color=colours[label], linewidth=1.3, label=label)
        for kind, reads in run.reads.items():
            is_judged = kind == result.kind
            style: dict[str, Any] = {"color": colours[label], "markersize": 3}
            style["linewidth"] = 1.3 if is_judged else 0.7
            if not is_judged:
                top.plot(curve.updates, curve[f"{kind}_accuracy"], "--", **style)
            updates = [checkpoint.update for checkpoint in reads.checkpoints]
            for panel, pair in zip(lower, pairs, strict=True):
                marks = [judged, beside] if is_judged else [unjudged]
                for name, mark in zip(pair, marks, strict=False):
                    values = [getattr(checkpoint, name) for checkpoint in reads.checkpoints]
                    panel.plot(updates, values, mark, **style)

    for kind in dict.fromkeys(kind for run in runs for kind in run.reads):
        if kind != result.kind:
            mark = "+--" if frame.is_test else "--"
            top.plot([], [], mark, color="black", linewidth=0.7, label=kind)
    level = level_name(result.level_is_fitted)
    top.axhline(result.copy_level or 0, color="black", linestyle=(0, (8, 4)), lw=0.8, label=level)
    top.set(ylim=(0, 1.03), ylabel=frame.y_label)
    for panel, title in zip(lower, ("Attention (nats)", "Lead (logits)"), strict=False):
        panel.plot([], [], judged, color="black", label="preference, forced lead")
        panel.plot([], [], beside, color="black", label="match, ordinary lead")
        panel.axhline(0, color="black", linewidth=0.5)
        panel.set(ylabel=title)
    return sheet.finish(frame.x_label)


def draw_attention(shown: Json, ax: Any = None) -> Figure:
    """Draws `attention.json`, a panel for each layer and head. The last token is the question."""
    weights_YxHxLxL = np.array(shown["weights"])
    layers, heads, length, _ = weights_YxHxLxL.shape
    title = f"Attention on one row: {shown['name']} at update {shown['update']:,}"
    sheet = canvas.Sheet(title, 0.8 + 3 * layers, ax, width=1.5 + 3 * heads)
    figure, panels = sheet.figure, sheet.panels(layers * heads, heads)
    for (layer, head), panel in zip(np.ndindex(layers, heads), panels, strict=True):
        image = panel.imshow(weights_YxHxLxL[layer, head], cmap="Blues", vmin=0, vmax=1)
        last = [length - 1] * len(shown["sources"])
        panel.plot(shown["sources"], last, "o", color=canvas.COLOURS[1], fillstyle="none")
        panel.set_title(f"layer {layer}, head {head}", fontsize=9)
        if length <= _MOST_TOKENS_LABELLED:
            panel.set_xticks(range(length), shown["tokens"], rotation=90)
            panel.set_yticks(range(length), shown["tokens"])
        panel.tick_params(labelsize=6)
    if sheet.lent:
        return sheet.finish()
    figure.colorbar(image, ax=panels, shrink=0.5, label="Attention")
    figure.supxlabel("Attended token. Circles: where the last token's answer is.", fontsize=9)
    figure.supylabel("Attending token", fontsize=9)
    return figure
