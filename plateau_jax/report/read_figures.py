"""A diagnosis's figures: the reads beside accuracy, and attention maps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from plateau_jax.analysis.curves import Record, split_curves
from plateau_jax.report import canvas
from plateau_jax.report.diagnosis import name_of
from plateau_jax.report.text import Json, level_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS = {"preference": "Attention (nats)", "forced_lead": "Lead (logits)"}
_BESIDE = ("match", "ordinary_lead")
_MOST_TOKENS_LABELLED = 32


def draw_reads(config: Json, records: Sequence[Record], result: Json) -> Figure:
    """Accuracy, the match and the forced lead on one time axis."""
    diagnoses, curves = result["diagnoses"], split_curves(records).values()
    panels = 3 if any(d["reads"] for d in diagnoses) else 1
    figure = canvas.new_figure(canvas.WIDTH, 2.5 + 1.5 * panels, config["title"])
    top, *lower = figure.subplots(panels, sharex=True, squeeze=False).flat
    has_arms = len({d["arm"] for d in diagnoses}) > 1
    labels = [d["arm"] if has_arms else name_of(d, diagnoses) for d in diagnoses]
    colours, is_test = canvas.colours_of(labels), "order" in diagnoses[0]
    # A test is read only at its ends, and a line would claim to know what lay between.
    marks = ("o", "+", "x") if is_test else (".-", "--", ":")
    for diagnosis, curve, label in zip(diagnoses, curves, labels, strict=True):
        colour = colours[label]
        top.plot(curve.updates, curve["accuracy"], color=colour, linewidth=1.3, label=label)
        for kind, reads in diagnosis["reads"].items():
            is_judged = kind == result["kind"]
            style = {"color": colour, "linewidth": 1.3 if is_judged else 0.7, "markersize": 3}
            if not is_judged:
                top.plot(curve.updates, curve[f"{kind}_accuracy"], "--", **style)
            lines = reads["checkpoints"]
            updates = [line["update"] for line in lines]
            for panel, name, beside in zip(lower, _PANELS, _BESIDE, strict=True):
                panel.plot(updates, [c[name] for c in lines], marks[not is_judged], **style)
                if is_judged:
                    panel.plot(updates, [c[beside] for c in lines], marks[2], **style)

    for kind in dict.fromkeys(kind for d in diagnoses for kind in d["reads"]):
        if kind != result["kind"]:
            top.plot([], [], "+--" if is_test else "--", color="black", linewidth=0.7, label=kind)
    top.axhline(
        result["copy_level"], color="black", linestyle=(0, (8, 4)), lw=0.8, label=level_name(result)
    )
    top.set(ylim=(0, 1.03), ylabel=f"{config['takeoff_kind'] or ''} accuracy".strip().capitalize())
    for panel, title in zip(lower, _PANELS.values(), strict=False):
        panel.plot([], [], marks[0], color="black", label="preference, forced lead")
        panel.plot([], [], marks[2], color="black", label="match, ordinary lead")
        panel.axhline(0, color="black", linewidth=0.5)
        panel.set(ylabel=title)
    figure.axes[-1].set(xlabel=f"Updates{' from the branch point' if is_test else ''}")
    canvas.add_legend(figure)
    return figure


def draw_attention(shown: Json) -> Figure:
    """A panel for each layer and head. The last token is the question."""
    weights_YxHxLxL = np.array(shown["weights"])
    layers, heads, length, _ = weights_YxHxLxL.shape
    title = f"Attention on one row: {shown['name']} at update {shown['update']:,}"
    figure = canvas.new_figure(1.5 + 3 * heads, 0.8 + 3 * layers, title)
    panels = figure.subplots(layers, heads, squeeze=False)
    for (layer, head), panel in np.ndenumerate(panels):
        image = panel.imshow(weights_YxHxLxL[layer, head], cmap="Blues", vmin=0, vmax=1)
        last = [length - 1] * len(shown["sources"])
        panel.plot(shown["sources"], last, "o", color=canvas.COLOURS[1], fillstyle="none")
        panel.set_title(f"layer {layer}, head {head}", fontsize=9)
        if length <= _MOST_TOKENS_LABELLED:
            panel.set_xticks(range(length), shown["tokens"], rotation=90)
            panel.set_yticks(range(length), shown["tokens"])
        panel.tick_params(labelsize=6)
    figure.colorbar(image, ax=panels, shrink=0.5, label="Attention")
    figure.supxlabel("Attended token. Circles: where the last token's answer is.", fontsize=9)
    figure.supylabel("Attending token", fontsize=9)
    return figure
