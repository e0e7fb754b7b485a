"""Stops a user's loop as soon as its evaluations show a mistake that would void the test."""

import math
from collections.abc import Mapping

import numpy as np

from plateau_jax.errors import UsageError
from plateau_jax.loop.branch import FULL_BATCH, describe
from plateau_jax.verdict.curves import CONTROL, DOSE, BranchId, Curve, Record
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.validity import Dose, are_duplicates, compare_doses, varies

_SAME_START = 1e-4  # relative: one checkpoint's value rounds differently on another machine


class Mistake(UsageError):
    """Raised when evaluations show that the loop does not do what a test needs."""

    def __init__(self, message: str, arm: str | None = None) -> None:
        super().__init__(message)
        self.arm = arm  # if that arm's finished branches have the mistake too


def check(
    name: BranchId, curve: Curve, others: Mapping[BranchId, Curve], metric: Metric, *, is_over: bool
) -> None:
    """Raises `Mistake` if a branch's curve so far shows one, beside the finished `others`."""
    for other, theirs in others.items():
        if other.seed != name.seed:
            continue
        difference = start_difference(curve.records[0], theirs.records[0], metric)
        if difference:
            raise Mistake(
                f"The branches do not start from the same value: {describe(name)} and "
                f"{describe(other)} have {difference}. Load the same checkpoint anew in each call. "
                "Evaluate before the first update and before any fix, on fixed rows, with no "
                "dropout. If you have replaced the checkpoint, pass another `out`."
            )
        is_pair = other.order == name.order and CONTROL in (name.arm, other.arm)
        arm, treated, control = (
            (other.arm, theirs, curve) if name.arm == CONTROL else (name.arm, curve, theirs)
        )
        if is_pair and (is_over or name.arm != CONTROL):
            latest = treated if is_over else Curve(treated.records[-1:])
            _check_dose(arm, latest, control, is_over=is_over)

        # Accuracies on a plateau are often equal by chance. A loss that moves is not.
        is_twin = is_over and varies(curve, ["loss"]) and are_duplicates(curve, theirs, metric)
        evidence = f"{describe(name)} and {describe(other)} have equal values at every evaluation"
        if is_twin and is_pair:
            raise Mistake(
                f"The arm {arm} equals its control: {evidence}. Apply its fix whenever "
                f"branch.is_on({arm!r}). Loading a checkpoint or stepping a scheduler overwrites "
                "a learning rate that was set before.",
                arm,
            )
        if is_twin and other.arm == name.arm:
            raise Mistake(
                f"The orders do not differ: {evidence}. Draw the data with branch.data_seed, after "
                f"loading the checkpoint, which may restore a random state. {FULL_BATCH}"
            )


def _check_dose(arm: str, treated: Curve, control: Curve, *, is_over: bool) -> None:
    dose = compare_doses(treated, control)
    if dose == Dose.STAYED_ON:
        raise Mistake(
            f"The fix {arm} stayed on: in the retention check, its dose or learning rate differs "
            f"from the control's at the same update. Undo the fix whenever branch.is_on({arm!r}) "
            "is false, as in `rate = high if branch.is_on(...) else usual`.",
            arm,
        )
    if dose == Dose.NEVER_ON and is_over and not (treated.diverged or control.diverged):
        raise Mistake(
            f"The fix {arm} never acted: its dose equals the control's at every evaluation. Apply "
            f"it whenever branch.is_on({arm!r}), and report all that it changed since the last "
            "evaluation. A scheduler overwrites a learning rate that was set before its step.",
            arm,
        )


def start_difference(one: Record, other: Record, metric: Metric) -> str | None:
    """Describes how two evaluations show that they are not of one checkpoint, if they do."""
    # The loss decides if there is one, since rounding alone can flip an answer.
    name = "loss" if "loss" in one and "loss" in other else metric.name
    if math.isclose(one[name], other[name], rel_tol=_SAME_START):
        return None
    return f"the {name} {one[name]:.6g} and {other[name]:.6g} at update 0"


def agree(curve: Curve, whole: Curve, metric: Metric) -> bool:
    """Says whether a rerun has so far had exactly the values of a finished curve."""
    ours, theirs = curve.records[0], whole.records[0]
    doses = [{name for name in first if name.startswith(DOSE)} for first in (ours, theirs)]
    names = {metric.name, "loss"} & ours.keys() & theirs.keys()
    return doses[0] == doses[1] and all(
        np.array_equal(curve[name], whole[name][: len(curve)], equal_nan=True) for name in names
    )
