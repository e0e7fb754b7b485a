"""Finds which half of the lookup is slow, from the reads of a run's checkpoints.

The match finds the right position in the row, and the copy path carries its value to the output.
Shapes: C checkpoints, Y layers, H heads.
"""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plateau_jax.diagnosis.rules import ReadRule
from plateau_jax.verdict.results import Word


class Half(Word):
    """The half of the lookup that is slow."""

    MATCH = enum.auto()
    COPY = enum.auto()
    UNCLEAR = enum.auto()


class Part(Word):
    """A part of an induction circuit. The first two together are the post's match."""

    PREVIOUS_TOKEN_HEAD = enum.auto()
    MATCH = enum.auto()
    COPY = enum.auto()


class Reads(NamedTuple):
    """The reads of one checkpoint, as means over questions. Leads are in logits, attention in nats.

    A lead is how far a value's logit stands above the other candidates'. To force attention is to
    put all of it on chosen positions.
    """

    candidate_share: np.ndarray  # of predictions that are some value of the row
    ordinary_lead: np.ndarray  # the answer's, with nothing forced
    forced_lead: np.ndarray  # Y; the answer's, forced onto its source
    wrong_lead: np.ndarray  # Y; a wrong value's, forced onto that value
    keys_lead: np.ndarray  # Y; the answer's, forced onto what is no candidate
    scaled_lead: np.ndarray  # Y; the forced lead over the spread of the candidates' logits
    match: np.ndarray  # YxH; attention on the answer's source, against any other position
    preference: np.ndarray  # YxH; against the other candidates alone


class CircuitReads(NamedTuple):
    """Reads on two sets of rows, so that the layer and head are not chosen on those reported."""

    reported: Reads
    choosing: Reads


@dataclasses.dataclass(frozen=True)
class ReadControl:
    """One check that the forced lead really measures copying.

    Attributes:
        name: What was measured.
        found: Its value.
        wanted: What it should be, in words.
        holds: Whether it was. None if there is no lead to doubt.
    """

    name: str
    found: float
    wanted: str
    holds: bool | None


@dataclasses.dataclass(frozen=True)
class CheckpointReads:
    """The reads of one checkpoint, in the chosen layer and the best head.

    Attributes:
        update: The checkpoint's update.
        candidate_share: The share of predictions that are some value of the row.
        ordinary_lead: How far the answer's logit stands above the other candidates'.
        forced_lead: The same, with attention forced onto the answer's source.
        wrong_lead: A wrong value's lead, with attention forced onto that value.
        keys_lead: The answer's lead, with attention forced onto what is no candidate.
        scaled_lead: The forced lead over the spread of the candidates' logits.
        match: Attention on the answer's source against any other position, in nats.
        preference: The same, against the other candidates alone.
        layers: For each layer, those reads that depend on it, with a list for the heads.
        match_layer: The layer of the head that `match` is from. The leads are from `layer`.
        match_head: That head's number.
        preference_layer: The layer of the head that `preference` is from.
        preference_head: That head's number.
    """

    update: int
    candidate_share: float
    ordinary_lead: float
    forced_lead: float
    wrong_lead: float
    keys_lead: float
    scaled_lead: float
    match: float
    preference: float
    layers: Sequence[Mapping[str, Any]]
    match_layer: int | None = None
    match_head: int | None = None
    preference_layer: int | None = None
    preference_head: int | None = None


@dataclasses.dataclass(frozen=True)
class RunReads:
    """One run's reads on one kind of question. A figure that its curve cannot give is None.

    Attributes:
        layer: The layer in which forcing did most.
        compared: The first and last update at which the halves are compared.
        controls: The checks on the forced lead.
        forced_lead_at_start: The forced lead where the plateau starts.
        forced_lead_at_midpoint: The same, midway from there to takeoff.
        forced_lead_at_takeoff: The same, at takeoff.
        rank_correlation: Spearman's, of the forced lead with time on the plateau.
        early_share: The share of the match's rise that came in the plateau's first half.
        late_share: The share that came just before takeoff.
        checkpoints: The reads of each checkpoint.
    """

    layer: int
    compared: Sequence[int]
    controls: Sequence[ReadControl]
    forced_lead_at_start: float | None
    forced_lead_at_midpoint: float | None
    forced_lead_at_takeoff: float | None
    rank_correlation: float | None
    early_share: float | None
    late_share: float | None
    checkpoints: Sequence[CheckpointReads]


@dataclasses.dataclass(frozen=True)
class Trace:
    """One run's reads on one kind of question, as arrays over its checkpoints.

    Attributes:
        updates: Those of the checkpoints.
        layer: The layer in which forcing did most.
        every: The reported reads of every layer and head.
        chosen: Those of that layer, and of the best head.
        stuck: The indices of the checkpoints on which the halves are compared.
        heads: By name, such as `match_head`, where each checkpoint's best head is.
    """

    updates: np.ndarray
    layer: int
    every: Reads
    chosen: Reads
    stuck: np.ndarray
    heads: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, readings: Mapping[int, CircuitReads], stuck: tuple[int, int]) -> "Trace":
        """Stacks readings that are given by update. `stuck` is the stretch to compare on."""
        updates = np.array(list(readings))
        every = _stack([reading.reported for reading in readings.values()])
        choosing = _stack([reading.choosing for reading in readings.values()])
        inside = np.flatnonzero((stuck[0] <= updates) & (updates <= stuck[1]))
        if not inside.size:
            inside = np.abs(updates - np.mean(stuck)).argmin(keepdims=True)
        # The sum cancels what the model would answer anyway, and keeps what forcing did.
        effect_CxY = choosing.forced_lead + choosing.wrong_lead
        layer = int(effect_CxY[inside].mean(axis=0).argmax())

        def choose(values: np.ndarray, guide: np.ndarray) -> np.ndarray:
            if values.ndim < 3:
                return values if values.ndim == 1 else values[:, layer]
            best_C = guide.reshape(len(updates), -1).argmax(axis=1)
            return values.reshape(len(updates), -1)[np.arange(len(updates)), best_C]

        heads = {}
        for name in ("match", "preference"):
            best_C = getattr(choosing, name).reshape(len(updates), -1).argmax(axis=1)
            heads[f"{name}_layer"], heads[f"{name}_head"] = divmod(best_C, every.match.shape[2])
        return cls(updates, layer, every, Reads(*map(choose, every, choosing)), inside, heads)

    def ends(self, name: str) -> tuple[float, float]:
        """Returns a read at the first and the last of the stuck checkpoints."""
        first, last = getattr(self.chosen, name)[self.stuck[[0, -1]]]
        return float(first), float(last)

    def at(self, name: str, update: float | None) -> float | None:
        """Returns a read at any update between two checkpoints, by linear interpolation."""
        if update is None or not self.updates[0] <= update <= self.updates[-1]:
            return None
        return float(np.interp(update, self.updates, getattr(self.chosen, name)))


def slow_half(trace: Trace, rule: ReadRule) -> tuple[Half, str]:
    """Returns the slow half and the figures behind it. It is unclear if a control fails."""
    failed = [control for control in check_controls(trace, rule) if control.holds is False]
    if failed:
        doubts = "; ".join(f"the {c.name} is {c.found:.2f}, not {c.wanted}" for c in failed)
        return Half.UNCLEAR, f"the forced read cannot be trusted: {doubts}"
    return compare_halves(trace.ends("forced_lead"), trace.ends("preference"), rule)


def compare_halves(
    copy: tuple[float, float], match: tuple[float, float], rule: ReadRule
) -> tuple[Half, str]:
    """Returns the half that does not work while the other does, from each read's two ends."""
    figures = (
        f"the copy path {_describe(copy, rule)} logits of forced lead), and "
        f"the match {_describe(match, rule)} nats of preference)"
    )
    if _is_working(copy, rule) == _is_working(match, rule):
        return Half.UNCLEAR, figures
    return Half.MATCH if _is_working(copy, rule) else Half.COPY, figures


def check_controls(trace: Trace, rule: ReadRule) -> list[ReadControl]:
    """Checks that the forced lead measures copying, at the last stuck checkpoint."""
    first, forced = trace.ends("forced_lead")
    slack = max(rule.tolerance * abs(forced), rule.least_slack)
    wrong = trace.ends("wrong_lead")[1]
    gain = trace.ends("keys_lead")[1] - max(trace.ends("ordinary_lead")[1], 0)
    first_scaled, scaled = trace.ends("scaled_lead")
    if first >= rule.ready:  # it was ready all along, so nothing rests on a rise
        spread = ReadControl("scaled lead", scaled, "at least 1", scaled >= 1)
    else:
        holds = scaled > 1.01 * first_scaled if _is_working((first, forced), rule) else None
        spread = ReadControl("scaled lead", scaled, f"over its first {first_scaled:.2f}", holds)
    near = f"within {slack:.2f} of {forced:.2f}"
    return [
        ReadControl("wrong value's lead", wrong, near, abs(wrong - forced) <= slack),
        ReadControl("gain from keys", gain, f"at most {slack:.2f}", gain <= slack),
        spread,
    ]


def summarise_reads(
    trace: Trace, rule: ReadRule, start: int | None, takeoff: int | None, last_stretch: float
) -> RunReads:
    """Returns the reads with the post's figures, for a plateau from `start` to `takeoff`."""
    middle = None if start is None or takeoff is None else (start + takeoff) / 2
    early_share = late_share = None
    first, halfway, last = (trace.at("match", update) for update in (start, middle, takeoff))
    if start and takeoff and first is not None and halfway is not None and last and last > first:
        shortly_before = trace.at("match", max(start, takeoff - last_stretch)) or 0.0
        early_share = (halfway - first) / (last - first)
        late_share = (last - shortly_before) / (last - first)
    leads = trace.chosen.forced_lead[trace.stuck]
    return RunReads(
        layer=trace.layer,
        compared=trace.updates[trace.stuck[[0, -1]]].tolist(),
        controls=check_controls(trace, rule),
        forced_lead_at_start=trace.at("forced_lead", start),
        forced_lead_at_midpoint=trace.at("forced_lead", middle),
        forced_lead_at_takeoff=trace.at("forced_lead", takeoff),
        rank_correlation=None if start is None else _rank_correlation(leads),
        early_share=early_share,
        late_share=late_share,
        checkpoints=[_checkpoint_reads(trace, index) for index in range(len(trace.updates))],
    )


def _checkpoint_reads(trace: Trace, index: int) -> CheckpointReads:
    chosen = {name: read[index].item() for name, read in trace.chosen._asdict().items()}
    by_layer = {name: read[index] for name, read in trace.every._asdict().items() if read.ndim > 1}
    layers = []
    for layer in range(trace.every.match.shape[1]):
        layers.append({name: read[layer].tolist() for name, read in by_layer.items()})
    chosen |= {name: int(places[index]) for name, places in trace.heads.items()}
    return CheckpointReads(update=int(trace.updates[index]), **chosen, layers=layers)


def _stack(reads: Sequence[Reads]) -> Reads:
    return Reads(*map(np.stack, zip(*reads, strict=True)))


def _is_working(ends: tuple[float, float], rule: ReadRule) -> bool:
    first, last = ends
    return last >= rule.ready or last - first >= rule.moving


def _describe(ends: tuple[float, float], rule: ReadRule) -> str:
    first, last = ends
    word = "ready" if last >= rule.ready else "moving" if _is_working(ends, rule) else "unready"
    rise = f"{first:z.2f} to " if first != last else ""
    return f"is {word} ({rise}{last:z.2f}"


def _rank_correlation(values: np.ndarray) -> float | None:
    """Returns Spearman's, against the values' own order. Two points would always give 1 or -1."""
    ranks = np.sign(values[:, None] - values).sum(axis=1)
    if len(values) < 3 or not ranks.any():
        return None
    return float(np.corrcoef(ranks, np.arange(len(values)))[0, 1])
