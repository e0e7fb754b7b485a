"""What a lever's hooks and measures are shown.

Shapes: B rows, L tokens a row, Q queries a row, H heads.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from plateau_jax.analysis.curves import ACTED, ACTED_AT_START, TRAIN_LOSS, Curve
from plateau_jax.experiment import Experiment
from plateau_jax.models.base import Params
from plateau_jax.tasks.base import Batch, Knobs, Rows

REPLACES, SCALES, ADDS = STAGES = range(3)


class Trail(NamedTuple):
    """A value before the levers, and after each stage of them.

    Joined levers act in this order, so each one's measure can tell its work from the others'.
    """

    untouched: Any
    replaced: Any
    scaled: Any
    final: Any


class Moment(NamedTuple):
    """What a hook may know about the update under way."""

    experiment: Experiment
    clock: jax.Array  # updates since the branch point
    key: jax.Array  # this lever's own, for this data order and update
    state: Any  # this lever's own


class Start(NamedTuple):
    """What a hook may know at the branch point."""

    experiment: Experiment
    key: jax.Array  # this lever's own, for this data order
    later: Mapping[int, Params]  # the checkpoints that levers borrow, by update


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Attention:
    """One layer's attention on one part of the batch."""

    rows: Rows
    layer: int = dataclasses.field(metadata={"static": True})
    queries: jax.Array  # BxQ; positions
    visible: jax.Array  # Bx1xQxL; false throughout for a query on padding
    scores: Trail  # each BxHxQxL
    weights: Trail  # each BxHxQxL


class Observation(NamedTuple):
    """One update. The fields after `update` are filled in as the update gets to them."""

    experiment: Experiment
    clock: jax.Array
    knobs: Knobs
    batch: Batch
    params: Params  # before the update
    optimizer: Any  # the state of the experiment's optimizer, before the update
    update: jax.Array  # updates since training began
    attention: Sequence[Attention] = ()
    metrics: Any = None  # the loss and accuracies on this batch, named as in evaluation
    added_loss: Any = None
    untouched_gradients: Params = None
    gradients: Params = None  # after the hook `gradients`
    updates: Any = None  # a Trail; its final value is added to the weights


class Departure(NamedTuple):
    """What was done to the weights at the branch point."""

    experiment: Experiment
    params: Trail


# A measure runs on every branch, the control included, and is logged under its function's name.
# It reads what happened, never a dose, and returns NaN when it has nothing to say.
Measure = Callable[[Observation], jax.Array]
StartMeasure = Callable[[Departure], jax.Array]


Measured = Callable[[Any], Any]  # a measure of either kind, which stands for its name


class Check(NamedTuple):
    """One line of a manipulation check."""

    measure: str
    treated: float
    control: float
    wanted: str | None = None  # for people, as in "about 2"
    delivered: bool | None = None  # None for a line that is only reported


@dataclasses.dataclass(frozen=True)
class Evidence:
    """A treated branch and the control of its data order, while both were in treatment."""

    treated: Curve
    control: Curve

    def until(self, update: int) -> "Evidence":
        return Evidence(self.treated.until(update), self.control.until(update))

    def where(self, is_kept: np.ndarray) -> "Evidence":
        """The same, with no readings in the other intervals."""

        def blank(curve: Curve) -> Curve:
            pairs = zip(curve.records, is_kept, strict=True)
            return Curve(tuple(r if kept else {"update": r["update"]} for r, kept in pairs))

        return Evidence(blank(self.treated), blank(self.control))

    def differs(self) -> bool:
        """Whether any loss is not the control's. Runs are exact, so only a lever can do that."""
        return not all(
            np.array_equal(self.treated[name], self.control[name], equal_nan=True)
            for name in ("loss", TRAIN_LOSS)
        )

    def changed(self) -> Check:
        """Delivered if the branch trained otherwise than its control."""
        ours, theirs = (_mean(TRAIN_LOSS, curve) for curve in (self.treated, self.control))
        return Check(TRAIN_LOSS, ours, theirs, "not the control's", self.differs())

    def acted(self) -> Check:
        """Delivered if a hook of a user's lever ever changed something by more than rounding."""
        ours, theirs = (_mean(ACTED, curve) for curve in (self.treated, self.control))
        has_acted = ours > 0 or _mean(ACTED_AT_START, self.treated) > 0
        is_unread = np.isnan(self.treated[ACTED_AT_START][0])  # an earlier release began the test
        wanted = "above 0: no hook changed anything by more than rounding"
        return Check(ACTED, ours, theirs, wanted, bool(has_acted or is_unread))

    def report(self, measure: Measured) -> Check:
        """The measure's mean on both sides, with no demand on it."""
        return Check(measure.__name__, mean(measure, self.treated), mean(measure, self.control))

    def require(self, measure: Measured, wanted: str, delivered: Any) -> Check:
        return self.report(measure)._replace(wanted=wanted, delivered=bool(delivered))

    def near(self, measure: Measured, target: float, tolerance: float) -> Check:
        """Delivered if the mean is within a relative `tolerance` of the target."""
        is_near = abs(mean(measure, self.treated) - target) <= tolerance * abs(target)
        return self.require(measure, f"about {target:.3g}", is_near)

    def follows(self, measure: Measured, schedule: Callable[[Any], Any], tolerance: float) -> Check:
        """Delivered if, in every interval, the mean is that of `schedule` over its updates."""
        ends = self.treated.updates
        if len(ends) < 2:
            return self.require(measure, "on its schedule", False)
        lengths = np.diff(ends)
        wanted = np.add.reduceat(np.asarray(schedule(np.arange(ends[-1])), float), ends[:-1])
        errors = abs(self.treated[measure.__name__][1:] * lengths - wanted)
        text = f"on its schedule, {wanted.sum() / ends[-1]:.3g} on average"
        rounding = 1e-4 * (wanted / lengths).max() * lengths  # all there is once it has faded
        return self.require(measure, text, all(errors <= tolerance * wanted + rounding))

    def by_chance(self, measure: Measured, share: float) -> Check:
        """Delivered if the share of updates is what a coin flip for each would give, and not 0."""
        found, updates = mean(measure, self.treated), max(1, self.treated.updates[-1])
        # The one spare update allows for the long tail of a rare event.
        allowed = 4 * np.sqrt(share * (1 - share) / updates) + 1 / updates
        return self.require(measure, f"about {share:.3g}", found and abs(found - share) <= allowed)


def mean(measure: Measured, curve: Curve) -> float:
    """The mean over the updates that have a reading; NaN if none has."""
    return _mean(measure.__name__, curve)


def _mean(name: str, curve: Curve) -> float:
    values, updates = curve[name], np.diff(curve.updates, prepend=-1)
    has = np.isfinite(values)
    return float(np.average(values[has], weights=updates[has])) if has.any() else float("nan")
