"""Recipes from scratch: which seeds learned the task, how soon, and at what cost."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plateau_jax.analysis.curves import Curve, first_streak
from plateau_jax.analysis.plateau import Plateau


def learning(curve: Curve, plateau: Plateau) -> dict[str, Any]:
    """More fields for a seed's line. A takeoff that stalls at a second level has not learned."""
    start = first_streak(curve["accuracy"] >= plateau.rule.solved, plateau.hold)
    switch = plateau.ordinary_from
    has_switched = 0 < switch <= curve.updates[-1]
    last = curve.records[-1]
    return {
        "learned_at": None if start is None else int(curve.updates[start]),
        "ends": {name: value for name, value in last.items() if "_accuracy" in name},
        "at_switch": {
            name: curve.until(switch).records[-1][name]
            for name in plateau.prerequisites
            if has_switched
        },
    }


def compare(
    runs: Sequence[Mapping[str, Any]], curves: Sequence[Curve], seconds_an_update: float
) -> dict[str, Any]:
    """One recipe's line. A seed costs its updates until it learned, or else all of them."""
    learned = [run["learned_at"] for run in runs if run["learned_at"] is not None]
    stalled = (c for run, c in zip(runs, curves, strict=True) if run["learned_at"] is None)
    spent = sum(learned) + sum(int(curve.updates[-1]) for curve in stalled)
    return {
        "arm": runs[0]["arm"],
        "seeds": len(runs),
        "learned": len(learned),
        "first_learned": min(learned, default=None),
        "updates_per_learned": spent / len(learned) if learned else None,
        "seconds_per_update": seconds_an_update,
        "seconds_per_learned": seconds_an_update * spent / len(learned) if learned else None,
        "movement": _mean([value for curve in curves for value in curve["movement"]]),
        "first_weight_rms": _mean([value for c in curves for value in c["weight_rms"][1:2]]),
        "last_weight_rms": _mean([curve["weight_rms"][-1] for curve in curves]),
    }


def _mean(values: Sequence[float]) -> float | None:
    finite = [value for value in values if np.isfinite(value)]
    return float(np.mean(finite)) if finite else None
