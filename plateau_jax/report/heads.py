"""Draws head scores: by layer and head, and over training."""

from __future__ import annotations

import pathlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from plateau_jax.diagnosis.results import HeadScores, RunDiagnosis
from plateau_jax.report import canvas
from plateau_jax.report.diagnosis import name_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SCORES = {"previous_token": "Previous-token score", "induction": "Induction score"}
_HEADS_NAMED = 3


def draw_grid(title: str, scores: HeadScores, ax: Any = None) -> Figure:
    """Draws each score as a heat map of layers and heads."""
    sheet = canvas.Sheet(title, 3.4, ax)
    panels = sheet.panels(2, columns=2)
    for panel, (name, label) in zip(panels, _SCORES.items(), strict=True):
        image = panel.imshow(getattr(scores, name), cmap="Blues", vmin=0, vmax=1, aspect="auto")
        panel.set(title=label, xlabel="Head", ylabel="Layer")
        panel.locator_params(integer=True, min_n_ticks=1)
    if sheet.lent:
        return sheet.finish()
    sheet.figure.colorbar(image, ax=panels, shrink=0.8)
    return sheet.figure


def draw_history(title: str, models: Mapping[str, HeadScores], ax: Any = None) -> Figure:
    """Draws every head's scores over the models, and names the heads that end highest."""
    updates: list[Any] = [scores.update for scores in models.values()]
    has_updates = None not in updates and updates == sorted(set(updates))
    places = updates if has_updates else list(range(len(models)))
    sheet = canvas.Sheet(title, 4.6, ax)
    for panel, (name, label) in zip(sheet.panels(2, sharex=True), _SCORES.items(), strict=True):
        values = [np.array(getattr(scores, name)) for scores in models.values()]
        if len({each.shape for each in values}) > 1:  # models of different sizes share no heads
            panel.plot(places, [each.max() for each in values], "o-", label="the best head")
        else:
            panel.plot(places, np.reshape(values, (len(values), -1)), color="0.8", linewidth=0.6)
            for flat in np.argsort(-values[-1], axis=None)[:_HEADS_NAMED]:
                layer, head = np.unravel_index(flat, values[-1].shape)
                line = panel.plot(places, [each[layer, head] for each in values], ".-")[0]
                end = (places[-1], values[-1][layer, head])
                panel.annotate(f" {layer}.{head}", end, color=line.get_color(), fontsize=8)
        panel.set(ylabel=label, ylim=(0, 1.03))
        if not has_updates:
            names = [pathlib.PurePath(each).name for each in models]
            panel.set_xticks(places, names, rotation=20, ha="right", parse_math=False)
    return sheet.finish("Update" if has_updates else None)


def draw_parts(title: str, runs: Sequence[RunDiagnosis], kind: str, ax: Any = None) -> Figure:
    """Draws the three parts of the circuit as they form, each in its best head or layer."""
    count = 3 if any(run.reads for run in runs) else 2
    sheet = canvas.Sheet(title, 1.2 + 1.6 * count, ax)
    panels = sheet.panels(count, sharex=True)
    has_arms = len({run.arm for run in runs}) > 1
    labels = [run.arm if has_arms else name_of(run, runs) for run in runs]
    colours = canvas.colours_of(labels)
    for run, label in zip(runs, labels, strict=True):
        style: dict[str, Any] = {"color": colours[label], "markersize": 3, "label": label}
        for panel, name in zip(panels, _SCORES, strict=False):
            best = [np.max(getattr(scores, name)) for scores in run.heads]
            panel.plot([scores.update or 0 for scores in run.heads], best, ".-", **style)
        if run.reads:
            reads = run.reads[kind].checkpoints
            panels[2].plot([c.update for c in reads], [c.forced_lead for c in reads], ".-", **style)
    panels[0].set(ylabel="Previous-token\nscore", ylim=(0, 1.03))
    panels[1].set(ylabel="Match\n(induction score)", ylim=(0, 1.03))
    for panel in panels[2:]:
        panel.set(ylabel="Copy\n(forced lead, logits)")
    return sheet.finish("Update")
