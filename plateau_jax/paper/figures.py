"""Our own version of each of the post's figures, drawn from a campaign's evidence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from plateau_jax.analysis.curves import CONTROL
from plateau_jax.paper import fixes, read_figures
from plateau_jax.paper.evidence import Digest, value_at
from plateau_jax.paper.graded import GRADED_READS
from plateau_jax.paper.inside import MQAR_READS
from plateau_jax.paper.jobs import GRADED, MQAR, Job
from plateau_jax.paper.noise import SHAKEN
from plateau_jax.paper.scratch import RECIPES
from plateau_jax.paper.two_factors import TwoFactors
from plateau_jax.report import canvas
from plateau_jax.report.canvas import COLOURS, GREY, WIDTH
from plateau_jax.report.text import Json

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Found = Mapping[Job, Digest]


def available(digests: Mapping[str, Digest]) -> list[str]:
    """The figures that have something to show."""
    seeds = [s for digest in _found([MQAR_READS], digests).values() for s in digest.side()]
    has_seeds = {
        "forced_read": read_figures.with_a_plateau(seeds),
        "inside": [seed for seed in read_figures.with_a_plateau(seeds) if seed["takeoff"]],
    }
    return [
        name
        for name, (_, jobs) in _FIGURES.items()
        if has_seeds.get(name, _found(jobs, digests) or not jobs)
    ]


def draw(name: str, digests: Mapping[str, Digest]) -> Figure:
    drawing, jobs = _FIGURES[name]
    return drawing(_found(jobs, digests))


def _found(jobs: Sequence[Job], digests: Mapping[str, Digest]) -> Found:
    finished = {job: digests[job.name] for job in jobs if job.name in digests}
    return {job: digest for job, digest in finished.items() if "problem" not in digest.fields}


def _lottery(found: Found) -> Figure:
    figure = canvas.new_figure(WIDTH, 0.6 + 2.3 * len(found), "Seeds of one recipe, a line each")
    panels = figure.subplots(len(found), squeeze=False).flat
    for axes, (job, digest) in zip(panels, found.items(), strict=True):
        _draw_arm(axes, digest.side(), COLOURS[0], None)
        _draw_levels(axes, digest)
        left = [seed["takeoff"] is not None for seed in digest.side()]
        title = f"{digest['title'].partition(', with')[0]}: {sum(left)} of {len(left)} took off"
        axes.set_title(title, loc="left", fontsize=9)
        axes.set(xlabel="Updates", ylabel="Accuracy" if job is MQAR else "Restatement accuracy")
    canvas.add_legend(figure)
    return figure


def _branches(found: Found) -> Figure:
    (digest,) = found.values()
    title = f"Repeated keys against controls, from update {digest['branch_point']['update']:,}"
    figure = canvas.new_figure(WIDTH, 3.3, title)
    axes = figure.subplots()
    for arm, colour in canvas.colours_of(digest["labels"]).items():
        _draw_arm(axes, digest.side(arm), colour, arm)
    _draw_levels(axes, digest)
    axes.set(xlabel="Updates from the branch point", ylabel="Accuracy")
    canvas.add_legend(figure)
    return figure


def _screen(found: Found) -> Figure:
    """A row for each arm. A test's controls are a band behind its own arms, and no others."""
    rows = sum(len(digest["labels"]) for digest in found.values())
    figure = canvas.new_figure(WIDTH, 1.1 + 0.24 * rows, "Takeoff by lever, a mark for each order")
    axes, names = figure.subplots(), list[str]()
    for digest in found.values():
        waits = [branch["waited"] for branch in digest.side()]
        heights = len(names) - 0.4, len(names) + len(digest["labels"]) - 0.6
        axes.fill_betweenx(
            heights, min(waits), max(waits), color="#e4e4e4", label="controls' range"
        )
        for arm in digest["labels"]:
            is_pass = arm != CONTROL and digest["verdicts"][arm]["outcome"] == "pass"
            colour = GREY if arm == CONTROL else COLOURS[0] if is_pass else COLOURS[1]
            side = digest.side(arm)
            for branch, lift in zip(side, np.linspace(-0.26, 0.26, len(side)), strict=True):
                canvas.mark(axes, branch["waited"], len(names) + lift, branch["status"], colour)
            names.append(f"{arm} (pass)" if is_pass else arm)
        axes.axhline(len(names) - 0.5, color=GREY, linewidth=0.4)
    axes.set_yticks(range(rows), names, fontsize=8)
    axes.set(xlabel="Updates from the branch point", xlim=(0, None), ylim=(rows - 0.5, -0.5))
    canvas.add_legend(figure)
    return figure


def _from_scratch(found: Found) -> Figure:
    (digest,) = found.values()
    figure = canvas.new_figure(WIDTH, 4.6, "Three recipes from scratch, on the graded language")
    top, bottom = figure.subplots(2, sharex=True)
    for arm, colour in canvas.colours_of(digest["labels"]).items():
        _draw_arm(top, digest.side(arm), colour, "AdamW" if arm == CONTROL else arm)
        for curve in (seed["curve"] for seed in digest.side(arm)):
            bottom.plot(curve["update"], curve["verbatim_accuracy"], color=colour, linewidth=1.1)
    _draw_levels(top, digest)
    for axes in (top, bottom):
        axes.axvspan(0, digest["scale"]["verbatim"], color="#eeeeee", label="verbatim alone")
    top.set(ylabel="Restatement accuracy")
    bottom.set(xlabel="Updates", ylabel="Verbatim accuracy", ylim=(0, 1.03))
    canvas.add_legend(figure)
    return figure


def _draw_arm(axes: Axes, branches: Sequence[Json], colour: str, label: str | None) -> None:
    for branch in branches:
        curve, at = branch["curve"], branch["takeoff"] or branch["waited"]
        axes.plot(curve["update"], curve["accuracy"], color=colour, linewidth=1.1, label=label)
        canvas.mark(axes, at, value_at(curve, "accuracy", at), branch["status"], colour)


def _draw_levels(axes: Axes, digest: Digest) -> None:
    for name, style in (("copy_level", "--"), ("threshold", "-.")):
        label = name.replace("_", " ")
        axes.axhline(digest[name], color="black", linestyle=style, linewidth=0.8, label=label)
    axes.set(ylim=(0, 1.03), xlim=(0, None))


_FIGURES: dict[str, tuple[Callable[[Found], Figure], Sequence[Job]]] = {
    "lottery": (_lottery, [MQAR, GRADED]),
    "branches": (_branches, [fixes.FIRST_TEST]),
    "screen": (
        _screen,
        [fixes.DOSES, fixes.RATES, fixes.LENGTHS, fixes.EASY, fixes.SHARPER, SHAKEN],
    ),
    "forced_read": (lambda found: read_figures.forced_read(*found.values()), [MQAR_READS]),
    "inside": (lambda found: read_figures.inside(*found.values()), [MQAR_READS]),
    "two_factors": (lambda _: TwoFactors().plot(), []),
    "graded_halves": (lambda found: read_figures.graded_halves(*found.values()), [GRADED_READS]),
    "from_scratch": (_from_scratch, [RECIPES]),
}
