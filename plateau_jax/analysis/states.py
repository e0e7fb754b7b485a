"""The playbook's first step: from a curve alone, where a run has got to."""

import dataclasses
import math
from typing import Any

import numpy as np

from plateau_jax.analysis.curves import TRAIN_LOSS, Curve, find_takeoff
from plateau_jax.analysis.plateau import BEFORE, ON, TOOK_OFF, Plateau

SECOND_LEVEL, OTHER = "second_level", "other"
_MOST_EVALUATIONS = 200


@dataclasses.dataclass(frozen=True)
class Stage:
    """Where a curve ends, and the updates at which it passed each mark on the way.

    Attributes:
        state: `before_plateau`, `on_plateau`, `second_level`, `took_off` or `other`.
        reason: The figures that say so.
        stuck: The first and last update of the stretch on which the two halves are compared.
        was_stopped: By an early check.
        memorising: Its training loss falls, and evaluation does not follow.
    """

    state: str
    reason: str
    stuck: tuple[int, int]
    loss_flat_from: int | None = None
    plateau_start: int | None = None
    takeoff: int | None = None
    second_level_from: int | None = None
    was_stopped: bool = False
    memorising: bool = False


def stage_of_seed(plateau: Plateau, curve: Curve, expected_by: int) -> Stage:
    """A run from scratch, whose loss should have fallen by the update `expected_by`."""
    line = plateau.summarise(curve)
    stuck = _short_of_takeoff(plateau, curve, line["loss_flat_from"], expected_by)
    return _stage(plateau, curve, line, stuck)


def stage_of_log(plateau: Plateau, curve: Curve) -> Stage:
    """A run from elsewhere, which may have no loss, may begin late, and may be logged densely."""
    takeoff = find_takeoff(curve, plateau.threshold, plateau.hold)
    # Any three evaluations that are close enough together look flat.
    stride = math.ceil(len(curve) / _MOST_EVALUATIONS)
    curve = Curve((*curve.records[:-1:stride], curve.records[-1]))
    line, loss = plateau.summarise(curve) | {"takeoff": takeoff}, curve["loss"]
    if np.ptp(loss) == 0 or abs(loss[-1] - loss[0]) > plateau.rule.least_fall * loss[0]:
        stuck = _short_of_takeoff(plateau, curve, line["loss_flat_from"], math.inf)
    else:
        stuck = _by_accuracy_alone(plateau, curve)
    return _stage(plateau, curve, line, stuck)


def _stage(
    plateau: Plateau, curve: Curve, line: dict[str, Any], short_of_takeoff: tuple[str, str]
) -> Stage:
    end, second = int(curve.updates[-1]), _second_level(plateau, curve)
    marks: dict[str, Any] = {k: line[k] for k in ("loss_flat_from", "plateau_start", "takeoff")}
    start: int | None = max(line["loss_flat_from"] or 0, line["plateau_start"] or 0)
    if line["loss_flat_from"] is None and np.isfinite(curve["loss"]).any():
        start = None
    past = _past_the_plateau(plateau, curve, plateau.threshold, line["takeoff"], second)
    state, reason = past or short_of_takeoff
    marks["memorising"] = reason == plateau.memorising(curve)
    if state == SECOND_LEVEL and second:
        stuck = second[0], end
    elif start is None:
        stuck = end, end
    else:
        # Both halves rise as a run leaves the plateau, so only its first half tells them apart.
        stuck = start, end if state == ON else (start + (line["takeoff"] or end)) // 2
    return Stage(state, reason, stuck, **marks, second_level_from=second and second[0])


def stage_of_branch(
    plateau: Plateau, curve: Curve, threshold: float, takeoff: int | None, began: str
) -> Stage:
    """A branch of a test, whose branch point was in the state `began`."""
    second, loss = _second_level(plateau, curve), curve["loss"]
    if past := _past_the_plateau(plateau, curve, threshold, takeoff, second):
        state, reason = past
    elif loss[-1] > (1 + plateau.rule.least_fall) * loss[0]:
        state, reason = OTHER, f"its loss rose from {loss[0]:.3g} to {loss[-1]:.3g}"
    elif began == BEFORE:
        state, reason = BEFORE, "its branch point had not reached the plateau"
    elif unmet := plateau.unmet(curve.records[-1]):
        state, reason = OTHER, unmet
    else:
        state, reason = ON, plateau.beside_levels(curve["accuracy"][-1])
    stuck, memorising = (0, int(curve.updates[-1])), reason == plateau.memorising(curve)
    marks: dict[str, Any] = {"takeoff": takeoff, "second_level_from": second and second[0]}
    return Stage(state, reason, stuck, **marks, memorising=memorising)


def _past_the_plateau(
    plateau: Plateau,
    curve: Curve,
    threshold: float,
    takeoff: int | None,
    second: tuple[int, int] | None,
) -> tuple[str, str] | None:
    """The state and its reason, if the curve ends anywhere beyond the plateau."""
    end, accuracy = curve.updates[-1], curve["accuracy"][-1]
    now = f"accuracy is {accuracy:.3f}"
    if curve.diverged:
        return OTHER, f"it diverged by update {end:,}"
    if takeoff is not None and accuracy <= threshold:
        return OTHER, f"it took off at update {takeoff:,} and fell back: {now}"
    if accuracy <= threshold and (memorising := plateau.memorising(curve)):
        return OTHER, memorising
    if second and second[1] == end:
        return SECOND_LEVEL, f"{now}, and has not moved since update {second[0]:,}"
    if takeoff is not None:
        return TOOK_OFF, f"it passed {threshold:.3f} at update {takeoff:,}, and {now}"
    if accuracy > threshold:
        return TOOK_OFF, f"{now}, above {threshold:.3f}, though no takeoff was confirmed"
    if accuracy > plateau.ceiling and end >= plateau.ordinary_from:
        more = f"more than {plateau.explained} ({plateau.ceiling:.3f})"
        return OTHER, f"{now}, {more}: it may be leaving the plateau"
    return None


def _short_of_takeoff(
    plateau: Plateau, curve: Curve, flat_from: int | None, expected_by: float
) -> tuple[str, str]:
    loss, end, least = curve["loss"], int(curve.updates[-1]), plateau.rule.least_fall
    if len(curve) > 1 and np.ptp(loss) == 0:
        return OTHER, f"its loss has never moved from {loss[0]:.3g}, as at a learning rate of zero"
    # During a curriculum the evaluation loss may rise while training goes well.
    latest = np.fmin(loss[-1], curve[TRAIN_LOSS][-1])
    if latest > (1 + least) * loss[0]:
        return OTHER, f"its loss rose from {loss[0]:.3g} to {loss[-1]:.3g}: training is unstable"
    if latest > (1 - least) * loss[0] and end >= expected_by:
        return OTHER, f"its loss is {loss[-1]:.3g}, hardly under its first {loss[0]:.3g}"
    state, reason = plateau.standing(curve, end)
    if state == ON:
        return state, reason
    if flat_from is None or plateau.unmet(curve.records[-1]):
        return BEFORE, reason
    if plateau.is_flat(curve)[-plateau.rule.window :].any():  # one stray evaluation ends nothing
        return ON, f"its loss went flat at update {flat_from:,}, and " + plateau.beside_levels(
            curve["accuracy"][-1]
        )
    return OTHER, f"its loss went flat at update {flat_from:,}, and is moving again"


def _by_accuracy_alone(plateau: Plateau, curve: Curve) -> tuple[str, str]:
    latest = curve["accuracy"][-plateau.rule.window :]
    now = f"accuracy is {latest[-1]:.3f}"
    if len(latest) < plateau.rule.window:
        return BEFORE, f"{now}, and the log is too short to say more"
    if np.median(latest) >= plateau.floor:
        return ON, plateau.beside_levels(latest[-1])
    level = f"under the level of {plateau.levels.copy:.3f}"
    return BEFORE, f"{now}, {level}, and the log shows no loss that fell and went flat"


def _second_level(plateau: Plateau, curve: Curve) -> tuple[int, int] | None:
    """The first and last update of the latest stall between the plateau and a solved task."""
    accuracy, length = curve["accuracy"], 2 * plateau.rule.window
    is_between = (plateau.ceiling < accuracy) & (accuracy < plateau.rule.solved)
    is_between &= curve.updates >= plateau.ordinary_from

    def is_level(stretch: slice) -> bool:
        values = accuracy[stretch]
        if not is_between[stretch].all():
            return False
        error, half = plateau.standard_error(values.mean()), len(values) // 2
        drift = abs(values[half:].mean() - values[:half].mean())
        return bool(np.ptp(values) <= plateau.rule.standard_errors * error and drift <= error)

    for stop in range(len(curve), length - 1, -1):
        if is_level(slice(start := stop - length, stop)):
            while start and is_level(slice(start - 1, stop)):
                start -= 1
            return int(curve.updates[start]), int(curve.updates[stop - 1])
    return None
