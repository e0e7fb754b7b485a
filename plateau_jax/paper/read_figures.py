"""The post's figures of the two reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from plateau_jax.paper.evidence import Digest, value_at
from plateau_jax.report import canvas
from plateau_jax.report.canvas import COLOURS, GREY, WIDTH
from plateau_jax.report.text import Json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORCINGS = {
    "ordinary_lead": "not forced",
    "keys_lead": "onto keys",
    "wrong_lead": "onto a wrong value\n(that value's lead)",
    "forced_lead": "onto the right value",
}


def with_a_plateau(seeds: Sequence[Json]) -> list[Json]:
    return [seed for seed in seeds if seed["plateau_start"] and seed["reads"]]


def forced_read(digest: Digest) -> Figure:
    """The lead under each forcing, halfway through each seed's plateau."""
    figure = canvas.new_figure(WIDTH, 2.6, "Forcing attention, halfway through the MQAR plateau")
    axes = figure.subplots()
    reads = [seed["reads"]["all"] for seed in with_a_plateau(digest.side())]
    lifts = np.linspace(-0.25, 0.25, len(reads) + 2)[1:-1]
    for row, name in enumerate(_FORCINGS):
        leads = [value_at(each["checkpoints"], name, each["compared"][1]) for each in reads]
        axes.plot(leads, row + lifts, "o", color=COLOURS[0], markersize=4, label="a seed")
    axes.axvline(0, color="black", linewidth=0.5)
    axes.set_yticks(range(len(_FORCINGS)), list(_FORCINGS.values()), fontsize=9)
    axes.set(xlabel="The answer's lead over the other values (logits)", ylim=(-0.5, 3.5))
    canvas.add_legend(figure)
    return figure


def inside(digest: Digest) -> Figure:
    """Each seed on its own clock: 0 is the start of its plateau, and 1 its takeoff."""
    figure = canvas.new_figure(
        WIDTH, 5.6, "Inside the MQAR plateau, a line for each seed that left it"
    )
    top, middle, bottom = figure.subplots(3, sharex=True)
    for seed in (seed for seed in with_a_plateau(digest.side()) if seed["takeoff"]):
        curve, reads = seed["curve"], seed["reads"]["all"]["checkpoints"]
        for axes, line, name, colour, label in (
            (top, curve, "accuracy", GREY, None),
            (middle, reads, "match", COLOURS[1], "the match"),
            (bottom, reads, "forced_lead", COLOURS[0], "forced lead"),
            (bottom, reads, "ordinary_lead", GREY, "ordinary lead"),
        ):
            start, length = seed["plateau_start"], seed["takeoff"] - seed["plateau_start"]
            times = (np.array(line["update"]) - start) / length
            style = ":" if name == "ordinary_lead" else "-"
            axes.plot(times, line[name], style, color=colour, linewidth=1.1, label=label)
    for axes in (top, middle, bottom):
        axes.axvspan(0, 1, color="#f2f2f2", label="plateau")
    top.set(ylabel="Accuracy", ylim=(0, 1.03))
    middle.set(ylabel="Attention on the\nright value (nats)")
    bottom.set(ylabel="Lead (logits)", xlabel="Share of the plateau gone by", xlim=(-0.2, 1.25))
    canvas.add_legend(figure)
    return figure


def graded_halves(digest: Digest) -> Figure:
    figure = canvas.new_figure(WIDTH, 4.4, "The two halves on restatements, a line for each seed")
    top, bottom = figure.subplots(2, sharex=True)
    for seed in (seed for seed in digest.side() if seed["reads"]):
        curve, reads = seed["curve"], seed["reads"]["restatement"]["checkpoints"]
        top.plot(curve["update"], curve["accuracy"], color=COLOURS[1], linewidth=1.1)
        for name, style, colour in (("forced_lead", "-", COLOURS[0]), ("ordinary_lead", ":", GREY)):
            label = name.replace("_", " ")
            bottom.plot(reads["update"], reads[name], style, color=colour, lw=1.1, label=label)
    top.axhline(digest["copy_level"], color="black", linestyle="--", lw=0.8, label="copy level")
    for axes in (top, bottom):
        axes.axvspan(0, digest["scale"]["verbatim"], color="#eeeeee", label="verbatim alone")
    top.set(ylabel="Restatement accuracy", ylim=(0, 1.03))
    bottom.set(ylabel="Lead (logits)", xlabel="Updates", xlim=(0, None))
    canvas.add_legend(figure)
    return figure
