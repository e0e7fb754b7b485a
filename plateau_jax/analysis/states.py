"""Says where a run stands: before the plateau, on it, or past it.

`classify` holds the rules for the runs that we train, whose task is known. Checkpoints, seeds and
branches all go through it. `logged_states.py` has those for another loop's log.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from plateau_jax.analysis.plateau import Plateau
from plateau_jax.verdict.branch import first_crossing
from plateau_jax.verdict.curves import STOOD_STILL, TRAIN_LOSS, Curve, Record
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import RunState

_UNSTABLE = 0.5  # how far both losses must have risen, as a share of the first


class Standing(NamedTuple):
    """Where a run stands, and the figures that say so."""

    state: RunState
    reason: str


@dataclasses.dataclass(frozen=True)
class Context:
    """What is known of a curve besides its values.

    Attributes:
        metric: What decides takeoff.
        takeoff: The update at which it took off, if it did.
        checkpoint: The update of a checkpoint to classify. Default: the curve's end.
        began: For a branch of a test, the state of its checkpoint.
        expected_by: For a run from scratch, the update by which its loss should have fallen.
    """

    metric: Metric
    takeoff: int | None
    checkpoint: int | None = None
    began: RunState | None = None
    expected_by: float = math.inf


def classify(curve: Curve, plateau: Plateau, context: Context) -> Standing:
    """Returns where a run stands at the end of its curve, or at a checkpoint."""
    so_far = curve if context.checkpoint is None else curve.until(context.checkpoint)
    if plateau.stated and not so_far.diverged:
        return _by_goal(so_far, plateau, context)
    past = _past_the_plateau(so_far, plateau, context)
    if past:
        return past
    if context.began is not None:
        return _by_its_start(so_far, plateau, context.began)
    return _bad_loss(so_far, plateau, context) or _by_flat_loss(curve, so_far, plateau, context)


def classify_checkpoint(curve: Curve, plateau: Plateau, update: int) -> Standing:
    """Returns where a run from scratch stood at one of its evaluations."""
    takeoff = first_crossing(curve, plateau.metric, plateau.hold, by=update)
    state, reason = classify(curve, plateau, Context(plateau.metric, takeoff, checkpoint=update))
    # A run whose loss has gone wrong has not reached the plateau either.
    return Standing(RunState.BEFORE_PLATEAU if state == RunState.OTHER else state, reason)


def choose_checkpoint(
    curves: Mapping[int, Curve], plateau: Plateau, saved: Iterable[tuple[int, int]], preferred: int
) -> tuple[int, int] | None:
    """Returns the (seed, update) among `saved` to branch from, if any is on the plateau.

    The preferred update comes first, then earlier ones from the latest, then later ones.
    At each update the lowest seed wins.
    """

    def rank(checkpoint: tuple[int, int]) -> tuple[bool, int, int]:
        seed, update = checkpoint
        return update > preferred, abs(update - preferred), seed

    for seed, update in sorted(saved, key=rank):
        if classify_checkpoint(curves[seed], plateau, update).state == RunState.ON_PLATEAU:
            return seed, update
    return None


def _past_the_plateau(curve: Curve, plateau: Plateau, context: Context) -> Standing | None:
    end = curve.updates[-1]
    if curve.diverged:
        return Standing(RunState.DIVERGED, f"it diverged by update {end:,}")
    accuracy = curve["accuracy"][-1]
    now = f"accuracy is {accuracy:.3f}"
    takeoff, threshold = context.takeoff, context.metric.threshold
    is_low = accuracy <= threshold
    if takeoff is not None and context.checkpoint is not None:  # whatever came of it since
        return Standing(RunState.TOOK_OFF, f"it took off at update {takeoff:,}")
    if takeoff is not None and is_low:
        return Standing(RunState.OTHER, f"it took off at update {takeoff:,} and fell back: {now}")
    if is_low and plateau.is_memorising(curve):
        return Standing(
            RunState.MEMORISING,
            f"it is memorising its rows: the training loss has fallen to "
            f"{curve[TRAIN_LOSS][-1]:.2f}, while the evaluation loss is {curve['loss'][-1]:.2f} "
            f"and accuracy {accuracy:.3f}",
        )
    second = plateau.find_second_level(curve) if context.checkpoint is None else None
    if second and second[1] == end:
        return Standing(
            RunState.SECOND_LEVEL, f"{now}, and has not moved since update {second[0]:,}"
        )
    if takeoff is not None:
        reason = f"it passed {threshold:.3f} at update {takeoff:,}, and {now}"
        return Standing(RunState.TOOK_OFF, reason)
    if accuracy > threshold:
        reason = f"{now}, above {threshold:.3f}, though no takeoff was confirmed"
        return Standing(RunState.TOOK_OFF, reason)
    if accuracy > plateau.ceiling and end >= plateau.ordinary_from:
        stuck = "being stuck" if plateau.is_fitted else "copying"
        more = f"more than {stuck} explains ({plateau.ceiling:.3f})"
        return Standing(RunState.RISING, f"{now}, {more}: it may be leaving the plateau")
    return None


def _by_goal(curve: Curve, plateau: Plateau, context: Context) -> Standing:
    """Classifies a run on a stated metric. Flat and far short of the goal is the plateau."""
    metric, takeoff = context.metric, context.takeoff
    now = f"{metric.name} is {metric.show(curve.last(metric.name))}"
    threshold = metric.show(metric.threshold)
    is_past = metric.is_past(curve)[-1]
    if takeoff is not None and (is_past or context.checkpoint is not None):
        return Standing(
            RunState.TOOK_OFF, f"it passed {threshold} at update {takeoff:,}, and {now}"
        )
    if takeoff is not None:
        return Standing(RunState.OTHER, f"it took off at update {takeoff:,} and fell back: {now}")
    if is_past:
        reason = f"{now}, {metric.beyond} {threshold}, though no takeoff was confirmed"
        return Standing(RunState.TOOK_OFF, reason)

    first, training = curve["loss"][0], curve[TRAIN_LOSS][-1]
    if len(curve) > 1 and (curve[STOOD_STILL][1:] == 1).all():
        reason = "its weights have never moved, as at a learning rate of zero"
        return Standing(RunState.OTHER, reason)
    if min(training, curve["loss"][-1]) > first + _UNSTABLE * abs(first):
        reason = f"its training loss rose from {first:.3g} to {training:.3g}: it is unstable"
        return Standing(RunState.OTHER, reason)

    now += f", against a goal of {metric.goal:g}"
    stalls = plateau.find_stalls(curve)
    if stalls[-1] >= 0:
        since = curve.updates[stalls[-1]]
        return Standing(RunState.ON_PLATEAU, f"{now}, and hardly nearer than at update {since:,}")
    if (stalls >= 0).any() or context.began not in (None, RunState.BEFORE_PLATEAU):
        return Standing(RunState.RISING, f"{now}, and moving: it may be leaving the plateau")
    return Standing(RunState.BEFORE_PLATEAU, f"{now}, and has not gone flat")


def _by_its_start(curve: Curve, plateau: Plateau, began: RunState) -> Standing:
    """Classifies a branch. Its loss has no fall to show, so it stays where its checkpoint was."""
    loss = curve["loss"]
    if loss[-1] > (1 + plateau.rule.least_fall) * loss[0]:
        return Standing(RunState.OTHER, f"its loss rose from {loss[0]:.3g} to {loss[-1]:.3g}")
    if began == RunState.BEFORE_PLATEAU:
        return Standing(began, "its branch point had not reached the plateau")
    unmet = _describe_unmet(curve.records[-1], plateau)
    if unmet:
        return Standing(RunState.OTHER, unmet)
    return Standing(RunState.ON_PLATEAU, plateau.describe_accuracy(curve["accuracy"][-1]))


def _bad_loss(curve: Curve, plateau: Plateau, context: Context) -> Standing | None:
    """Recognises a loss that never moved, rose, or should have fallen by now."""
    first, last = curve["loss"][[0, -1]]
    least = plateau.rule.least_fall
    # During a curriculum the evaluation loss may rise while training goes well.
    latest = np.fmin(last, curve[TRAIN_LOSS][-1])
    if len(curve) > 1 and np.ptp(curve["loss"]) == 0:
        reason = f"its loss has never moved from {first:.3g}, as at a learning rate of zero"
    elif latest > (1 + least) * first:
        reason = f"its loss rose from {first:.3g} to {last:.3g}: training is unstable"
    elif latest > (1 - least) * first and curve.updates[-1] >= context.expected_by:
        reason = f"its loss is {last:.3g}, hardly under its first {first:.3g}"
    else:
        return None
    return Standing(RunState.OTHER, reason)


def _by_flat_loss(whole: Curve, so_far: Curve, plateau: Plateau, context: Context) -> Standing:
    """Classifies a run by whether its loss has fallen and gone flat."""
    record = so_far.records[-1]
    if record["update"] < plateau.ordinary_from:
        reason = f"its curriculum runs until update {plateau.ordinary_from:,}"
        return Standing(RunState.BEFORE_PLATEAU, reason)
    unmet = _describe_unmet(record, plateau)
    if unmet:
        return Standing(RunState.BEFORE_PLATEAU, unmet)

    # Later evaluations may show that a checkpoint lies at the start of a flat stretch.
    is_flat = plateau.is_flat(whole)[: len(so_far)]
    level = plateau.describe_accuracy(record["accuracy"])
    if is_flat[-1]:
        since = so_far.records[np.flatnonzero(~is_flat)[-1] + 1]
        loss = f"update {since['update']:,} ({since['loss']:.2f}, now {record['loss']:.2f})"
        met = "".join(f", and {_reading(record, metric)}" for metric in plateau.prerequisites)
        return Standing(RunState.ON_PLATEAU, f"its loss levelled off at {loss}, {level}{met}")
    if context.checkpoint is not None or not is_flat.any():
        reason = f"its loss ({record['loss']:.2f}) has not fallen and gone flat"
        return Standing(RunState.BEFORE_PLATEAU, reason)

    # One stray evaluation does not end a run's plateau, though we would not branch from it.
    went_flat = f"its loss went flat at update {so_far.updates[is_flat][0]:,}"
    if is_flat[-plateau.rule.window :].any():
        return Standing(RunState.ON_PLATEAU, f"{went_flat}, and {level}")
    return Standing(RunState.OTHER, f"{went_flat}, and is moving again")


def _describe_unmet(record: Record, plateau: Plateau) -> str | None:
    metric = plateau.unmet_prerequisite(record)
    return metric and f"{_reading(record, metric)}, under {plateau.prerequisites[metric]}"


def _reading(record: Record, metric: str) -> str:
    return f"{metric.replace('_', ' ')} is {record[metric] or 0:.3f}"


def trusted_state(state: RunState, *, level_is_fitted: bool) -> RunState:
    """Returns UNKNOWN where a checkpoint's curve cannot tell a plateau from a slow, steady rise."""
    if state == RunState.MEMORISING or (state == RunState.ON_PLATEAU and level_is_fitted):
        return RunState.UNKNOWN
    return state
