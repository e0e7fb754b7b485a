"""From a run's reads to its slow half, the controls on that answer, and the post's summaries.

Shapes: C checkpoints, Y layers, H heads.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from plateau_jax.analysis.rules import ReadRule

MATCH, COPY, UNCLEAR = "match", "copy", "unclear"
TOO_EARLY = UNCLEAR, "it is too early to tell"


class Reads(NamedTuple):
    """Means over some questions. Leads are in logits, and attention in nats."""

    candidate_share: np.ndarray  # of predictions
    ordinary_lead: np.ndarray
    forced_lead: np.ndarray  # Y
    wrong_lead: np.ndarray  # Y; a wrong value's, forced onto that value
    keys_lead: np.ndarray  # Y; the answer's, forced onto what is no candidate
    scaled_lead: np.ndarray  # Y; the forced lead over the spread of the candidates' logits
    match: np.ndarray  # YxH; attention on the answer's source, against any other position
    preference: np.ndarray  # YxH; against the other candidates alone


class Reading(NamedTuple):
    """The layer and the head are chosen on other rows than those reported."""

    reported: Reads
    choosing: Reads


class Control(NamedTuple):
    name: str
    found: float
    wanted: str
    holds: bool | None  # None if there is no lead to doubt


@dataclasses.dataclass(frozen=True)
class Trace:
    """One run's reads of one kind of question, in its chosen layer and best heads.

    Attributes:
        every: The reported reads of every layer and head, stacked by checkpoint.
        chosen: One number a checkpoint, for each read.
        stuck: The indices of the checkpoints on which the halves are compared.
    """

    updates: np.ndarray
    layer: int
    every: Reads
    chosen: Reads
    stuck: np.ndarray

    @classmethod
    def of(cls, readings: Mapping[int, Reading], stuck: tuple[int, int]) -> "Trace":
        """`readings` are by update, in order."""
        updates = np.array(list(readings))
        every, choosing = (
            Reads(*map(np.stack, zip(*side, strict=True)))
            for side in zip(*readings.values(), strict=True)
        )
        inside = np.flatnonzero((stuck[0] <= updates) & (updates <= stuck[1]))
        if not inside.size:
            inside = np.abs(updates - np.mean(stuck)).argmin(keepdims=True)
        # The sum cancels what the model would answer anyway, and keeps what forcing did.
        layer = int((choosing.forced_lead + choosing.wrong_lead)[inside].mean(axis=0).argmax())

        def choose(values: np.ndarray, guide: np.ndarray) -> np.ndarray:
            if values.ndim < 3:
                return values if values.ndim == 1 else values[:, layer]
            best_C = guide.reshape(len(updates), -1).argmax(axis=1)
            return values.reshape(len(updates), -1)[np.arange(len(updates)), best_C]

        return cls(updates, layer, every, Reads(*map(choose, every, choosing)), inside)

    def ends(self, name: str) -> tuple[float, float]:
        """A read at the first and the last of the stuck checkpoints."""
        first, last = getattr(self.chosen, name)[self.stuck[[0, -1]]]
        return float(first), float(last)

    def at(self, name: str, update: float | None) -> float | None:
        """A read at any update between two checkpoints, by linear interpolation."""
        if update is None or not self.updates[0] <= update <= self.updates[-1]:
            return None
        return float(np.interp(update, self.updates, getattr(self.chosen, name)))


def check_controls(trace: Trace, rule: ReadRule) -> list[Control]:
    """Whether the forced lead measures copying, at the last stuck checkpoint."""
    first, forced = trace.ends("forced_lead")
    slack = max(rule.tolerance * abs(forced), rule.least_slack)
    wrong = trace.ends("wrong_lead")[1]
    gain = trace.ends("keys_lead")[1] - max(trace.ends("ordinary_lead")[1], 0)
    was, scaled = trace.ends("scaled_lead")
    if first >= rule.ready:  # it was ready all along, so nothing rests on a rise
        spread = Control("scaled lead", scaled, "at least 1", scaled >= 1)
    else:
        holds = scaled > 1.01 * was if _is_working((first, forced), rule) else None
        spread = Control("scaled lead", scaled, f"over its first {was:.2f}", holds)
    near = f"within {slack:.2f} of {forced:.2f}"
    return [
        Control("wrong value's lead", wrong, near, abs(wrong - forced) <= slack),
        Control("gain from keys", gain, f"at most {slack:.2f}", gain <= slack),
        spread,
    ]


def slow_half(trace: Trace, rule: ReadRule) -> tuple[str, str]:
    """The slow half and the figures, unless a control fails."""
    if failed := [c for c in check_controls(trace, rule) if c.holds is False]:
        doubts = "; ".join(f"the {c.name} is {c.found:.2f}, not {c.wanted}" for c in failed)
        return UNCLEAR, f"the forced read cannot be trusted: {doubts}"
    return compare_halves(trace.ends("forced_lead"), trace.ends("preference"), rule)


def compare_halves(
    copy: tuple[float, float], match: tuple[float, float], rule: ReadRule
) -> tuple[str, str]:
    """From each read's first and last value: the half that does not work while the other does."""
    figures = (
        f"the copy path {_describe(copy, rule)} logits of forced lead), and "
        f"the match {_describe(match, rule)} nats of preference)"
    )
    if _is_working(copy, rule) == _is_working(match, rule):
        return UNCLEAR, figures
    return MATCH if _is_working(copy, rule) else COPY, figures


def post_summaries(
    trace: Trace, start: int | None, takeoff: int | None, last_stretch: float
) -> dict[str, Any]:
    """The post's figures for a plateau that runs from `start` to `takeoff`."""
    middle = None if start is None or takeoff is None else (start + takeoff) / 2
    marks = {"start": start, "midpoint": middle, "takeoff": takeoff}
    summaries = {f"forced_lead_at_{name}": trace.at("forced_lead", u) for name, u in marks.items()}
    leads = trace.chosen.forced_lead[trace.stuck]
    summaries["rank_correlation"] = None if start is None else _rank_correlation(leads)
    summaries["early_share"] = summaries["late_share"] = None
    first, halfway, last = (trace.at("match", update) for update in marks.values())
    if start and takeoff and first is not None and halfway is not None and last and last > first:
        shortly_before = trace.at("match", max(start, takeoff - last_stretch)) or 0.0
        summaries["early_share"] = (halfway - first) / (last - first)
        summaries["late_share"] = (last - shortly_before) / (last - first)
    return summaries


def _is_working(ends: tuple[float, float], rule: ReadRule) -> bool:
    return ends[1] >= rule.ready or ends[1] - ends[0] >= rule.moving


def _describe(ends: tuple[float, float], rule: ReadRule) -> str:
    first, last = ends
    word = "ready" if last >= rule.ready else "moving" if _is_working(ends, rule) else "unready"
    return f"is {word} ({f'{first:z.2f} to ' if first != last else ''}{last:z.2f}"


def _rank_correlation(values: np.ndarray) -> float | None:
    """Spearman's, against the values' own order. Two points would always give 1 or -1."""
    ranks = np.sign(values[:, None] - values).sum(axis=1)
    if len(values) < 3 or not ranks.any():
        return None
    return float(np.corrcoef(ranks, np.arange(len(values)))[0, 1])
