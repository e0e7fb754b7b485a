"""From one subject's curve and reads to its line of a diagnosis's `result.json`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from plateau_jax.analysis import halves
from plateau_jax.analysis.halves import Reading, Trace
from plateau_jax.analysis.plateau import BEFORE, Plateau
from plateau_jax.analysis.rules import ReadRule
from plateau_jax.analysis.states import Stage
from plateau_jax.commands.subjects import Saved, Subject
from plateau_jax.reads import ALL

_LAST_STRETCH = 1 / 6  # of the usual wait: the post's 2,000 updates before takeoff


def describe_subject(
    subject: Subject,
    readings: Mapping[Saved, Mapping[str, Reading]],
    obstacle: str | None,
    plateau: Plateau,
    rule: ReadRule,
    config: Mapping[str, Any],
) -> dict[str, Any]:
    """`obstacle` says why there are no readings. `config` is that of the subject's run."""
    stage, accuracy = subject.stage, subject.curve.final
    line = subject.name | {
        "update": int(subject.curve.updates[-1]),
        **{name: value for name, value in vars(stage).items() if name != "stuck"},
        "accuracy": accuracy,
        "standard_error": None if accuracy is None else plateau.standard_error(accuracy),
    }
    own = {u: readings[at] for u, at in subject.saved.items() if _is_finite(readings.get(at))}
    if not own:
        reason = obstacle or "it has no checkpoint with finite weights to read"
        unread: dict[str, Any] = {"candidate_share": None, "trusted": None, "reads": {}}
        return line | {"slow_half": halves.UNCLEAR, "slow_half_reason": reason} | unread
    traces = {
        kind: Trace.of({update: reading[kind] for update, reading in own.items()}, stage.stuck)
        for kind in next(iter(own.values()))
    }
    judged = traces[config["takeoff_kind"] or ALL]
    half, reason = halves.slow_half(judged, rule)
    if stage.state == BEFORE:
        half, reason = halves.TOO_EARLY
    last_stretch = _LAST_STRETCH * config["experiment"]["test.usual_wait"]
    return line | {
        "slow_half": half,
        "slow_half_reason": reason,
        "candidate_share": float(judged.chosen.candidate_share[-1]),
        "trusted": all(c.holds is not False for c in halves.check_controls(judged, rule)),
        "reads": {k: _describe_trace(t, stage, rule, last_stretch) for k, t in traces.items()},
    }


def _is_finite(reading: Mapping[str, Reading] | None) -> bool:
    sides = (side for both in (reading or {}).values() for side in both)
    return reading is not None and all(np.isfinite(read).all() for side in sides for read in side)


def _describe_trace(
    trace: Trace, stage: Stage, rule: ReadRule, last_stretch: float
) -> dict[str, Any]:
    by_layer = {name: read for name, read in trace.every._asdict().items() if read.ndim > 1}
    checkpoints = [
        {
            "update": update,
            **{name: read[index].item() for name, read in trace.chosen._asdict().items()},
            "layers": [
                {name: read[index, layer].tolist() for name, read in by_layer.items()}
                for layer in range(trace.every.match.shape[1])
            ],
        }
        for index, update in enumerate(trace.updates.tolist())
    ]
    return {
        "layer": trace.layer,
        "compared": trace.updates[trace.stuck[[0, -1]]].tolist(),
        "controls": [control._asdict() for control in halves.check_controls(trace, rule)],
        **halves.post_summaries(trace, stage.plateau_start, stage.takeoff, last_stretch),
        "checkpoints": checkpoints,
    }
