"""The result of training from scratch: which seeds learned the task, how soon, at what cost."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plateau_jax.config import optional
from plateau_jax.diagnosis.plateau import Plateau
from plateau_jax.diagnosis.states import classify
from plateau_jax.verdict.branch import find_takeoff, status_of
from plateau_jax.verdict.curves import Curve, first_streak
from plateau_jax.verdict.results import CheckResult, Status, Timing
from plateau_jax.verdict.settings import EarlyCheck, has_missed


@dataclasses.dataclass(frozen=True)
class SeedResult:
    """How one run from scratch went. An update that it never came to is None.

    Attributes:
        arm: The label of its recipe.
        seed: Its seed.
        loss_flat_from: The update at which its loss went flat.
        plateau_start: The update at which its accuracy settled at the copy level.
        takeoff: The update at which it took off.
        final: Its last accuracy, or None if it diverged.
        status: `took_off`, `censored` or `diverged`.
        stopped_at: The update at which it missed the early check.
        learned_at: The update from which it held the accuracy of a solved task.
        ends: Its last accuracies, by kind of question.
        at_switch: The accuracies that a curriculum needs, where that ended.
    """

    arm: str
    seed: int
    loss_flat_from: int | None
    plateau_start: int | None
    takeoff: int | None
    final: float | None
    status: Status
    stopped_at: int | None
    learned_at: int | None
    ends: Mapping[str, float | None]
    at_switch: Mapping[str, float | None]


@dataclasses.dataclass(frozen=True)
class RecipeResult:
    """What one arm cost from scratch. A seed costs its updates until it learned, or all of them.

    Attributes:
        arm: Its label.
        seeds: How many seeds it trained.
        learned: How many of them learned the task.
        first_learned: The first update at which one had.
        updates_per_learned: The updates spent for each seed that learned.
        seconds_per_update: Its speed, timed in a program of its own.
        seconds_per_learned: The time spent for each seed that learned.
        movement: How far an update moves the hidden matrices.
        first_weight_rms: Their size at the first evaluation.
        last_weight_rms: Their size at the last.
    """

    arm: str
    seeds: int
    learned: int
    first_learned: int | None
    updates_per_learned: float | None
    seconds_per_update: float
    seconds_per_learned: float | None
    movement: float | None
    first_weight_rms: float | None
    last_weight_rms: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainResult:
    """The result of `train`. It has no verdict, since each seed draws its own wait.

    Attributes:
        copy_level: The accuracy of a model that is stuck.
        shortcut_level: The accuracy of the best guess that needs no lookup.
        level_is_fitted: Whether the curves' stuck accuracy stands in for the copy level.
        threshold: The accuracy that takeoff must pass.
        metric: The name of a stated `Metric`.
        goal: Its goal. Levels and final values are then in its units.
        updates: The length of each run.
        runs: One for each arm and seed.
        learned_level: The accuracy of a solved task.
        recipes: One for each arm, if there are arms besides the control.
        doses: What each arm's levers were asked to do.
        checks: What they did.
        notes: Caveats.
        timing: What the job cost.
        metrics: For a cached baseline, a checksum of its curves.
    """

    copy_level: float
    shortcut_level: float | None
    level_is_fitted: bool
    threshold: float
    metric: str | None = optional()
    goal: float | None = optional()
    updates: int
    runs: Sequence[SeedResult]
    learned_level: float
    recipes: Sequence[RecipeResult]
    doses: Mapping[str, Any]
    checks: Sequence[CheckResult]
    notes: Sequence[str]
    timing: Timing
    metrics: str | None = optional()


def measure_seed(
    arm: str, seed: int, curve: Curve, plateau: Plateau, check: EarlyCheck | None = None
) -> SeedResult:
    """Returns how one run from scratch went. A takeoff to a second level has not learned."""
    metric = plateau.metric
    takeoff = find_takeoff(curve, metric, plateau.hold)
    standing = classify(
        curve if takeoff is None else curve.until(max(0, takeoff - 1)), plateau.facts()
    )
    is_solved = metric.sign * curve[metric.name] >= metric.sign * metric.level(plateau.rule.solved)
    learned = first_streak(is_solved, plateau.hold)
    at_switch = {}
    if 0 < plateau.ordinary_from <= curve.updates[-1]:
        record = curve.until(plateau.ordinary_from).records[-1]
        at_switch = {name: record[name] for name in plateau.prerequisites}
    return SeedResult(
        arm=arm,
        seed=seed,
        loss_flat_from=standing.loss_flat_from,
        plateau_start=standing.plateau_start,
        takeoff=takeoff,
        final=curve.last(metric.name),
        status=status_of(curve, takeoff),
        stopped_at=int(curve.updates[-1]) if has_missed(curve, check) else None,
        learned_at=None if learned is None else int(curve.updates[learned]),
        ends={name: value for name, value in curve.records[-1].items() if "_accuracy" in name},
        at_switch=at_switch,
    )


def measure_recipe(
    runs: Sequence[SeedResult], curves: Sequence[Curve], seconds_per_update: float
) -> RecipeResult:
    """Returns what one arm cost over its seeds."""
    learned = [run.learned_at for run in runs if run.learned_at is not None]
    spent = 0
    for run, curve in zip(runs, curves, strict=True):
        spent += int(curve.updates[-1]) if run.learned_at is None else run.learned_at
    return RecipeResult(
        arm=runs[0].arm,
        seeds=len(runs),
        learned=len(learned),
        first_learned=min(learned, default=None),
        updates_per_learned=spent / len(learned) if learned else None,
        seconds_per_update=seconds_per_update,
        seconds_per_learned=seconds_per_update * spent / len(learned) if learned else None,
        movement=_mean([curve["movement"] for curve in curves]),
        first_weight_rms=_mean([curve["weight_rms"][1:2] for curve in curves]),
        last_weight_rms=_mean([curve["weight_rms"][-1:] for curve in curves]),
    )


def _mean(arrays: Sequence[np.ndarray]) -> float | None:
    values = np.concatenate(arrays)
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if finite.size else None
