"""Our own version of each of the post's figures, drawn from a campaign's evidence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from plateau_jax.paper import graded_fixes, mqar_fixes
from plateau_jax.paper.evidence import GRADED, MQAR, Digest, Job, value_at
from plateau_jax.paper.plateaus import GRADED_READS, MQAR_READS, seeds_read_on_plateau
from plateau_jax.paper.two_factors import TwoFactors
from plateau_jax.report import canvas, effects
from plateau_jax.report.canvas import COLOURS, GREY
from plateau_jax.report.text import Json
from plateau_jax.verdict.curves import CONTROL
from plateau_jax.verdict.results import Speedup

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_Finished = Mapping[Job, Digest]

_FORCINGS = {
    "ordinary_lead": "not forced",
    "keys_lead": "onto keys",
    "wrong_lead": "onto a wrong value\n(that value's lead)",
    "forced_lead": "onto the right value",
}


def available(digests: Mapping[str, Digest]) -> list[str]:
    """Returns the names of the figures that have something to show."""
    return [name for name in _FIGURES if _has_content(name, digests)]


def draw(name: str, digests: Mapping[str, Digest], ax: Any = None) -> Figure:
    """Draws one of the available figures."""
    draw_figure, jobs = _FIGURES[name]
    return draw_figure(_finished(jobs, digests), ax)


def _has_content(name: str, digests: Mapping[str, Digest]) -> bool:
    _, jobs = _FIGURES[name]
    finished = _finished(jobs, digests)
    if not finished:
        return False
    if name == "forced_read":
        return bool(seeds_read_on_plateau(finished[MQAR_READS]))
    if name == "inside":
        return any(seed["takeoff"] for seed in seeds_read_on_plateau(finished[MQAR_READS]))
    return True


def _finished(jobs: Sequence[Job], digests: Mapping[str, Digest]) -> _Finished:
    """Returns the digests of those jobs that have branches to show."""
    return {
        job: digests[job.name]
        for job in jobs
        if job.name in digests and digests[job.name].fields.get("branches")
    }


def _lottery(finished: _Finished, ax: Any) -> Figure:
    """Draws the accuracy of every seed, with a panel for each task."""
    height = 0.6 + 2.3 * len(finished)
    sheet = canvas.Sheet("Seeds of one recipe, a line each", height, ax)
    panels = sheet.panels(len(finished))
    for axes, (job, digest) in zip(panels, finished.items(), strict=True):
        seeds = digest.branches()
        _draw_arm(axes, seeds, COLOURS[0], None)
        _draw_levels(axes, digest)
        task = digest["title"].partition(", with")[0]
        took_off = sum(seed["takeoff"] is not None for seed in seeds)
        axes.set_title(f"{task}: {took_off} of {len(seeds)} took off", loc="left", fontsize=9)
        axes.set(xlabel="Updates", ylabel="Accuracy" if job is MQAR else "Restatement accuracy")
    return sheet.finish()


def _branches(finished: _Finished, ax: Any) -> Figure:
    """Draws the curves of the post's first branch test."""
    (digest,) = finished.values()
    start = f"{digest.seeds} seeds" if digest.seeds else "one checkpoint"
    sheet = canvas.Sheet(f"Repeated keys against controls, from {start}", 3.3, ax)
    (axes,) = sheet.panels()
    for arm, colour in canvas.colours_of(digest["labels"]).items():
        _draw_arm(axes, digest.branches(arm), colour, arm)
    _draw_levels(axes, digest)
    axes.set(xlabel="Updates from the branch point", ylabel="Accuracy")
    return sheet.finish()


def _screen(finished: _Finished, ax: Any) -> Figure:
    """Draws each arm's speed-up over the controls of its own test."""
    rows, confidences = [], []
    for digest in finished.values():
        for arm, verdict in digest["verdicts"].items():
            label = f"{arm} (pass)" if verdict["outcome"] == "pass" else arm
            rows.append(effects.Row(label, verdict["reading"], Speedup(**verdict["speedup"])))
            confidences.append(verdict["confidence"])
    return effects.draw_forest(
        "How much each lever helps a stuck MQAR model", rows, confidences, ax
    )


def _forced_read(finished: _Finished, ax: Any) -> Figure:
    """Draws the lead under each forcing, halfway through each seed's plateau."""
    (digest,) = finished.values()
    sheet = canvas.Sheet("Forcing attention, halfway through the MQAR plateau", 2.6, ax)
    (axes,) = sheet.panels()
    all_reads = [seed["reads"]["all"] for seed in seeds_read_on_plateau(digest)]
    offsets = np.linspace(-0.25, 0.25, len(all_reads) + 2)[1:-1]
    for row, name in enumerate(_FORCINGS):
        leads = [value_at(reads["checkpoints"], name, reads["compared"][1]) for reads in all_reads]
        axes.plot(leads, row + offsets, "o", color=COLOURS[0], markersize=4, label="a seed")
    axes.axvline(0, color="black", linewidth=0.5)
    axes.set_yticks(range(len(_FORCINGS)), list(_FORCINGS.values()), fontsize=9)
    axes.set(xlabel="The answer's lead over the other values (logits)", ylim=(-0.5, 3.5))
    return sheet.finish()


def _inside(finished: _Finished, ax: Any) -> Figure:
    """Draws each seed's reads on its own clock: 0 is its plateau's start, and 1 its takeoff."""
    (digest,) = finished.values()
    title = "Inside the MQAR plateau, a line for each seed that left it"
    sheet = canvas.Sheet(title, 5.6, ax)
    top, middle, bottom = sheet.panels(3, sharex=True)
    for seed in seeds_read_on_plateau(digest):
        if not seed["takeoff"]:
            continue
        reads = seed["reads"]["all"]["checkpoints"]
        length = seed["takeoff"] - seed["plateau_start"]
        for axes, curve, name, style, colour, label in (
            (top, seed["curve"], "accuracy", "-", GREY, None),
            (middle, reads, "match", "-", COLOURS[1], "the match"),
            (bottom, reads, "forced_lead", "-", COLOURS[0], "forced lead"),
            (bottom, reads, "ordinary_lead", ":", GREY, "ordinary lead"),
        ):
            times = (np.array(curve["update"]) - seed["plateau_start"]) / length
            axes.plot(times, curve[name], style, color=colour, linewidth=1.1, label=label)
    for axes in (top, middle, bottom):
        axes.axvspan(0, 1, color="#f2f2f2", label="plateau")
    top.set(ylabel="Accuracy", ylim=(0, 1.03))
    middle.set(ylabel="Attention on the\nright value (nats)")
    bottom.set(ylabel="Lead (logits)", xlabel="Share of the plateau gone by", xlim=(-0.2, 1.25))
    return sheet.finish()


def _graded_halves(finished: _Finished, ax: Any) -> Figure:
    """Draws restatement accuracy above the forced and ordinary leads."""
    (digest,) = finished.values()
    sheet = canvas.Sheet("The two halves on restatements, a line for each seed", 4.4, ax)
    top, bottom = sheet.panels(2, sharex=True)
    for seed in digest.branches():
        if not seed["reads"]:
            continue
        curve = seed["curve"]
        top.plot(curve["update"], curve["accuracy"], color=COLOURS[1], linewidth=1.1)
        reads = seed["reads"]["restatement"]["checkpoints"]
        for name, style, colour in (("forced_lead", "-", COLOURS[0]), ("ordinary_lead", ":", GREY)):
            label = name.replace("_", " ")
            bottom.plot(reads["update"], reads[name], style, color=colour, lw=1.1, label=label)
    top.axhline(digest["copy_level"], color="black", linestyle="--", lw=0.8, label="copy level")
    _shade_verbatim_stage([top, bottom], digest)
    top.set(ylabel="Restatement accuracy", ylim=(0, 1.03))
    bottom.set(ylabel="Lead (logits)", xlabel="Updates", xlim=(0, None))
    return sheet.finish()


def _verbatim(finished: _Finished, ax: Any) -> Figure:
    """Draws each Muon seed's verbatim accuracy, beside what the post's seeds had reached."""
    (digest,) = finished.values()
    sheet = canvas.Sheet("Muon from scratch on verbatim mentions, by seed", 3.0, ax)
    (axes,) = sheet.panels()
    for seed in digest.branches():
        curve = seed["curve"]
        axes.plot(curve["update"], curve["verbatim_accuracy"], ".-", color=COLOURS[0], label="ours")
    goal = graded_fixes.verbatim_goal(digest)
    axes.plot(*goal, "^", color=COLOURS[1], label="the post's seeds, at least")
    axes.axhline(digest["copy_level"], color="black", linestyle="--", lw=0.8, label="copy level")
    axes.set(xlabel="Updates", ylabel="Verbatim accuracy", ylim=(0, 1.03), xlim=(0, None))
    return sheet.finish()


def _from_scratch(finished: _Finished, ax: Any) -> Figure:
    """Draws restatement accuracy above verbatim accuracy, for each recipe."""
    (digest,) = finished.values()
    sheet = canvas.Sheet("Three recipes from scratch, on the graded language", 4.6, ax)
    top, bottom = sheet.panels(2, sharex=True)
    for arm, colour in canvas.colours_of(digest["labels"]).items():
        _draw_arm(top, digest.branches(arm), colour, "AdamW" if arm == CONTROL else arm)
        for seed in digest.branches(arm):
            curve = seed["curve"]
            bottom.plot(curve["update"], curve["verbatim_accuracy"], color=colour, linewidth=1.1)
    _draw_levels(top, digest)
    _shade_verbatim_stage([top, bottom], digest)
    top.set(ylabel="Restatement accuracy")
    bottom.set(xlabel="Updates", ylabel="Verbatim accuracy", ylim=(0, 1.03))
    return sheet.finish()


def _draw_arm(axes: Axes, branches: Sequence[Json], colour: str, label: str | None) -> None:
    """Draws each branch's accuracy, with a mark at its takeoff or its end."""
    for branch in branches:
        curve = branch["curve"]
        axes.plot(curve["update"], curve["accuracy"], color=colour, linewidth=1.1, label=label)
        update = branch["takeoff"] or branch["waited"]
        canvas.mark(axes, update, value_at(curve, "accuracy", update), branch["status"], colour)


def _draw_levels(axes: Axes, digest: Digest) -> None:
    for name, style in (("copy_level", "--"), ("threshold", "-.")):
        label = name.replace("_", " ")
        axes.axhline(digest[name], color="black", linestyle=style, linewidth=0.8, label=label)
    axes.set(ylim=(0, 1.03), xlim=(0, None))


def _shade_verbatim_stage(panels: Sequence[Axes], digest: Digest) -> None:
    for axes in panels:
        axes.axvspan(0, digest["scale"]["verbatim"], color="#eeeeee", label="verbatim alone")


_SCREENED = [
    mqar_fixes.DOSES,
    mqar_fixes.RATES,
    mqar_fixes.LENGTHS,
    mqar_fixes.EASY,
    mqar_fixes.SHARPER,
    mqar_fixes.SHAKEN,
]
# For each figure: the function that draws it, and the jobs that it goes with.
_FIGURES: dict[str, tuple[Callable[[_Finished, Any], Figure], Sequence[Job]]] = {
    "lottery": (_lottery, [MQAR, GRADED]),
    "branches": (_branches, [mqar_fixes.FIRST_TEST]),
    "screen": (_screen, _SCREENED),
    "forced_read": (_forced_read, [MQAR_READS]),
    "inside": (_inside, [MQAR_READS]),
    "two_factors": (
        lambda _, ax: TwoFactors().plot(ax=ax),
        [mqar_fixes.HALF_RATES, mqar_fixes.SWAPS],
    ),
    "graded_halves": (_graded_halves, [GRADED_READS]),
    "verbatim": (_verbatim, [graded_fixes.MUON_ALONE]),
    "from_scratch": (_from_scratch, [graded_fixes.RECIPES]),
}
