"""Finds the mistakes in a user's loop that would void a test, from its evaluations so far.

Accuracies on a plateau are often equal by chance, and so are rounded losses. Two branches count as
the same run only on evidence that chance would not give.
"""

import fractions
import math
from collections.abc import Mapping

import numpy as np

from plateau_jax.analysis.curves import CONTROL, LEAST_LOSS, BranchId, Curve, Record
from plateau_jax.analysis.metric import Metric
from plateau_jax.errors import UsageError
from plateau_jax.loop.branch import FULL_BATCH, describe

_SAME_START = 1e-4  # relative: one checkpoint's value rounds differently on another machine
_STEPS_MOVED = 1000  # of its last digit, after which a loss is not equal by chance
_FULL_PRECISION = 1e-5  # relative: a coarser last digit is a rounded value's, or bfloat16's
# With no such loss: on how many different values of the metric two curves must agree.
_VALUES_SO_FAR = 7
_VALUES_TO_THE_END = 4


class Mistake(UsageError):
    """Raised when evaluations show that the loop does not do what a test needs."""


def check(
    name: BranchId, curve: Curve, others: Mapping[BranchId, Curve], metric: Metric, *, is_over: bool
) -> None:
    """Raises `Mistake` if a branch's latest evaluation shows one, beside the finished `others`."""
    if len(curve) == 2 and stood_still(curve.records[0], curve.records[1], metric):
        raise Mistake(
            f"Nothing was trained: after {curve.updates[-1]:,} updates, {describe(name)} has the "
            f"loss that it started with, to the last digit ({curve['loss'][0]}). Check that you "
            "evaluate the model that is trained, and that the learning rate is above 0."
        )
    for other, theirs in others.items():
        if len(curve) == 1:
            _check_start(name, curve.records[0], other, theirs.records[0], metric)
        elif name.seed == other.seed and is_same_run(curve, theirs, metric, is_over=is_over):
            _refuse_twin(name, curve, other, metric)


def _check_start(
    name: BranchId, ours: Record, other: BranchId, theirs: Record, metric: Metric
) -> None:
    if name.seed == other.seed:
        difference = start_difference(ours, theirs, metric)
        if difference:
            raise Mistake(
                f"The branches do not start from the same value: {describe(name)} and "
                f"{describe(other)} have {difference}. Load the same checkpoint anew in each call. "
                "Evaluate before the first update and before any fix, on fixed rows, with no "
                "dropout. If you have replaced the checkpoint, pass another `out`."
            )
    elif stood_still(theirs, ours, metric):
        raise Mistake(
            f"The seeds do not differ: {describe(name)} starts with the loss of {describe(other)}, "
            f"to the last digit ({ours['loss']}). Load the checkpoint of branch.seed."
        )


def _refuse_twin(name: BranchId, curve: Curve, other: BranchId, metric: Metric) -> None:
    """Raises if these two should differ. Two treated arms may well act alike."""
    compared = " and ".join(_compared(curve.records[0], curve.records[0], metric))
    evidence = (
        f"{describe(name)} has the {compared} of {describe(other)} at every evaluation up to "
        f"update {curve.updates[-1]:,}, to the last digit"
    )
    doubt = (
        "" if "loss" in curve.records[0] else " If they do differ, report the loss too, as `loss`."
    )
    if name.order != other.order:
        raise Mistake(
            f"The orders do not differ: {evidence}. Draw the data with branch.data_seed, after "
            f"loading the checkpoint, which may restore a random state. {FULL_BATCH}{doubt}"
        )
    if CONTROL in (name.arm, other.arm):
        arm = other.arm if name.arm == CONTROL else name.arm
        raise Mistake(
            f"The arm {arm} equals its control: {evidence}. Apply its fix whenever "
            f"branch.is_on({arm!r}), from the first update on. Loading a checkpoint or stepping a "
            f"scheduler overwrites a learning rate that was set before.{doubt}"
        )


def start_difference(one: Record, other: Record, metric: Metric) -> str | None:
    """Describes how two evaluations show that they are not of one checkpoint, if they do."""
    # The loss decides if there is one, since rounding alone can flip an answer.
    name = _compared(one, other, metric)[-1]
    if math.isclose(one[name], other[name], rel_tol=_SAME_START):
        return None
    return f"the {name} {one[name]:.6g} and {other[name]:.6g} at update 0"


def agree(curve: Curve, whole: Curve, metric: Metric) -> bool:
    """Says whether a curve has so far had exactly the values of a finished one."""
    names = _compared(curve.records[0], whole.records[0], metric)
    return all(np.array_equal(curve[n], whole[n][: len(curve)], equal_nan=True) for n in names)


def is_same_run(curve: Curve, whole: Curve, metric: Metric, *, is_over: bool) -> bool:
    """Says whether a curve has agreed with a finished one for longer than chance would allow."""
    if curve.diverged or not agree(curve, whole, metric):
        return False
    first, last = curve["loss"][[0, -1]]
    has_losses = np.isfinite([first, last, whole["loss"][0]]).all()
    if has_losses and abs(last - first) >= _STEPS_MOVED * _last_digit(last):
        return True
    values = len(set(curve[metric.name]))
    return values >= (_VALUES_TO_THE_END if is_over else _VALUES_SO_FAR)


def stood_still(before: Record, now: Record, metric: Metric) -> bool:
    """Says whether two evaluations are of the same weights, by a loss that has all its digits."""
    loss = now.get("loss")
    if loss is None or loss != before.get("loss") or now[metric.name] != before[metric.name]:
        return False
    return bool(abs(loss) > LEAST_LOSS and _last_digit(loss) < _FULL_PRECISION * abs(loss))


def _compared(one: Record, other: Record, metric: Metric) -> list[str]:
    """Other values prove nothing: a logged rate is equal by design, and a time never is."""
    return [name for name in dict.fromkeys([metric.name, "loss"]) if name in one and name in other]


def _last_digit(value: float) -> float:
    """Returns the step of the coarsest grid that a value lies on, down to that of float32."""
    finest = max(1, int(2**24 / max(abs(value), LEAST_LOSS)))
    return 1 / fractions.Fraction(value).limit_denominator(finest).denominator
