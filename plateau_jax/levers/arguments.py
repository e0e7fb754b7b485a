"""Argument types of the lever hooks, of measures, and of the manipulation check.

Shapes: B rows, L tokens a row, Q queries a row, H heads.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from plateau_jax.experiments.experiment import Experiment
from plateau_jax.models.base import Params
from plateau_jax.tasks.base import Batch, Knobs, Rows
from plateau_jax.verdict.curves import ACTED, ACTED_AT_START, TRAIN_LOSS, Curve

REPLACES, SCALES, ADDS = STAGES = range(3)


class Trail(NamedTuple):
    """Holds a value before any lever changed it, and after each stage of levers.

    Joined levers act in three stages: those that replace a value, then those that scale it, then
    those that add to it. So a measure can tell one lever's work from another's.

    Attributes:
        untouched: The value before any lever.
        replaced: The value after the levers that replace it, such as `muon`.
        scaled: The value after the levers that scale it. By default, your lever is one of these.
        final: The value after the levers that add to it. Training uses this one.
    """

    untouched: Any
    replaced: Any
    scaled: Any
    final: Any


class Moment(NamedTuple):
    """Tells a hook which update is under way. Hooks receive it as `now`.

    Attributes:
        experiment: The experiment that is being trained.
        clock: The number of updates since the branch point.
        key: A random key that belongs to this lever, data order and update.
        state: This lever's state, as `init` made it or as a hook last returned it.
    """

    experiment: Experiment
    clock: jax.Array
    key: jax.Array
    state: Any


class StartContext(NamedTuple):
    """Describes the branch point. The hook `start` receives it as `at`.

    Attributes:
        experiment: The experiment that is being trained.
        key: A random key that belongs to this lever and data order.
        later: The weights of the later checkpoints that levers borrow, by update.
    """

    experiment: Experiment
    key: jax.Array
    later: Mapping[int, Params]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Attention:
    """Holds one layer's attention on the batch's rows of one length.

    Attributes:
        rows: The B rows, of L tokens each. None under `Experiment.from_loss`.
        layer: The layer's index, from 0.
        queries: BxQ. The position of each query in its row.
        visible: Bx1xQxL. The positions that a query may attend to: none if it is on padding.
        scores: A `Trail` of BxHxQxL scores, before the softmax, for H heads.
        weights: A `Trail` of BxHxQxL weights, after the softmax.
    """

    rows: Rows
    layer: int = dataclasses.field(metadata={"static": True})
    queries: jax.Array
    visible: jax.Array
    scores: Trail
    weights: Trail


class Observation(NamedTuple):
    """Holds what one update has computed so far. Hooks and measures receive it as `seen`.

    The hook `loss` finds the fields up to `in_loss` filled in. The hooks `gradients` and `update`
    find all but the last two, and a measure finds them all.

    Attributes:
        experiment: The experiment that is being trained.
        clock: The number of updates since the branch point.
        knobs: The task's knobs that this batch was drawn with, by name.
        batch: The batch that your loss is given. For token tasks, a tuple with one `Rows` for
            each row length.
        params: The weights before the update.
        optimizer: The state of the experiment's optimizer before the update.
        update: The number of updates since training began.
        attention: An `Attention` for each row length and tapped layer.
        metrics: The loss and the other metrics on this batch, named as in evaluation.
        logits: On a token task: NxV logits, at the N positions of the batch that can be scored.
        targets: The N tokens that they predict.
        in_loss: Marks those of the N that the loss covers.
        added_loss: The scalar that levers added to the task's loss.
        untouched_gradients: The gradients of the loss, with what levers added to it.
        gradients: The gradients that the optimizer is given. Inside the hook `gradients`, they
            are still the untouched ones.
        updates: A `Trail` of the step. Its `untouched` value is what the experiment's optimizer
            proposed, and its `final` value is added to the weights.
        lever_states: Every lever's state after this update.
    """

    experiment: Experiment
    clock: jax.Array
    knobs: Knobs
    batch: Batch
    params: Params
    optimizer: Any
    update: jax.Array
    attention: Sequence[Attention] = ()
    metrics: Any = None
    logits: Any = None
    targets: Any = None
    in_loss: Any = None
    added_loss: Any = None
    untouched_gradients: Params = None
    gradients: Params = None
    updates: Any = None
    lever_states: Any = None


class Departure(NamedTuple):
    """Shows what levers did to the weights at the branch point. Start measures receive it.

    Attributes:
        experiment: The experiment that is being trained.
        params: A `Trail` of the weights. Its `untouched` value is the checkpoint's, and the
            branch trains on from its `final` value.
    """

    experiment: Experiment
    params: Trail


# A measure runs on every branch, the control included, and is logged under its function's name.
# It reads what happened, never a dose, and returns NaN when it has no reading.
Measure = Callable[[Observation], jax.Array]
StartMeasure = Callable[[Departure], jax.Array]
AnyMeasure = Callable[[Any], Any]


class Check(NamedTuple):
    """Holds one line of a manipulation check, which asks whether a lever acted at its dose.

    Attributes:
        measure: The name of the measure.
        treated: The measure's mean on the treated branch.
        control: The measure's mean on the control.
        wanted: The requirement in words, such as "about 2". None if the line is only reported.
        delivered: Whether the requirement was met. None if the line is only reported.
    """

    measure: str
    treated: float
    control: float
    wanted: str | None = None
    delivered: bool | None = None


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Compares a treated branch with its control. `Lever.check` receives it as `evidence`.

    Both branches have the same data order, and both curves end when the first leaves treatment.
    An interval is the updates between two evaluations.

    Attributes:
        treated: The treated branch's curve. `treated[name]` is an array with a measure's mean
            over each interval, and `treated.updates` has the update that ends each interval.
        control: The control's curve.
    """

    treated: Curve
    control: Curve

    def report(self, measure: AnyMeasure) -> Check:
        """Reports a measure's mean on both branches, and requires nothing of it.

        Args:
            measure: One of the lever's measures.

        Returns:
            A line that is shown, and can neither pass nor fail.
        """
        return Check(measure.__name__, mean(measure, self.treated), mean(measure, self.control))

    def require(self, measure: AnyMeasure, wanted: str, delivered: Any) -> Check:
        """Reports a measure with a requirement that the caller has tested.

        Args:
            measure: One of the lever's measures.
            wanted: The requirement in words, such as "above 0".
            delivered: Whether the requirement was met.

        Returns:
            A line that passes if `delivered` is true.
        """
        return self.report(measure)._replace(wanted=wanted, delivered=bool(delivered))

    def near(self, measure: AnyMeasure, target: float, tolerance: float) -> Check:
        """Requires a measure's mean on the treated branch to be near a target.

        Args:
            measure: One of the lever's measures.
            target: The mean that the dose implies.
            tolerance: The allowed error, as a share of the target.

        Returns:
            A line that passes if the mean is within the tolerance.
        """
        is_near = abs(mean(measure, self.treated) - target) <= tolerance * abs(target)
        return self.require(measure, f"about {target:.3g}", is_near)

    def follows(
        self, measure: AnyMeasure, schedule: Callable[[Any], Any], tolerance: float
    ) -> Check:
        """Requires a measure on the treated branch to follow a schedule.

        Args:
            measure: One of the lever's measures.
            schedule: Maps a NumPy array of updates since the branch point to the wanted values.
            tolerance: The allowed error, as a share of the schedule's mean over an interval.

        Returns:
            A line that passes if the measure is within the tolerance in every interval.
        """
        ends = self.treated.updates
        if len(ends) < 2:
            return self.require(measure, "on its schedule", False)
        lengths = np.diff(ends)
        scheduled = np.asarray(schedule(np.arange(ends[-1])), float)
        wanted_sums = np.add.reduceat(scheduled, ends[:-1])
        found_sums = self.treated[measure.__name__][1:] * lengths
        # Once a schedule has faded to 0, a relative tolerance leaves no room for rounding.
        rounding = 1e-4 * (wanted_sums / lengths).max() * lengths
        is_near = abs(found_sums - wanted_sums) <= tolerance * wanted_sums + rounding
        wanted = f"on its schedule, {wanted_sums.sum() / ends[-1]:.3g} on average"
        return self.require(measure, wanted, all(is_near))

    def by_chance(self, measure: AnyMeasure, share: float) -> Check:
        """Requires an event to happen as often as a coin flip at each update would make it.

        Args:
            measure: A measure that is 1 in an update with the event, and else 0.
            share: The event's probability.

        Returns:
            A line that passes if the event happened, at a rate within four standard errors and
            one update of `share`.
        """
        found = mean(measure, self.treated)
        updates = max(1, self.treated.updates[-1])
        # The one spare update allows for the long tail of a rare event.
        allowed = 4 * np.sqrt(share * (1 - share) / updates) + 1 / updates
        return self.require(measure, f"about {share:.3g}", found and abs(found - share) <= allowed)

    def changed(self) -> Check:
        """Requires the treated branch to have trained differently from its control.

        Returns:
            A line on the training loss, which passes if `differs()`.
        """
        treated = _mean(TRAIN_LOSS, self.treated)
        control = _mean(TRAIN_LOSS, self.control)
        return Check(TRAIN_LOSS, treated, control, "not the control's", self.differs())

    def acted(self) -> Check:
        """Requires a hook of a user's lever to have changed something by more than rounding.

        Returns:
            A line on the share of updates in which a hook did. It passes if that is above 0, or
            if a hook changed the weights at the branch point.
        """
        treated = _mean(ACTED, self.treated)
        control = _mean(ACTED, self.control)
        has_acted = treated > 0 or _mean(ACTED_AT_START, self.treated) > 0
        is_unread = np.isnan(self.treated[ACTED_AT_START][0])  # an earlier release began the test
        wanted = "above 0: no hook changed anything by more than rounding"
        return Check(ACTED, treated, control, wanted, bool(has_acted or is_unread))

    def differs(self) -> bool:
        """Compares the two branches' losses. Runs replay exactly, so only a lever changes them.

        Returns:
            Whether any training or evaluation loss differs from the control's.
        """
        for name in ("loss", TRAIN_LOSS):
            if not np.array_equal(self.treated[name], self.control[name], equal_nan=True):
                return True
        return False

    def until(self, update: int) -> "Evidence":
        """Cuts both curves short.

        Args:
            update: The last update to keep, counted from the branch point.

        Returns:
            The evidence up to that update.
        """
        return Evidence(self.treated.until(update), self.control.until(update))

    def _while_on(self, until: int) -> "Evidence":
        """Cuts both curves where a timed arm's levers went off, and its readings ended."""

        def cut(curve: Curve) -> Curve:
            kept = curve.records[: int(np.searchsorted(curve.updates, until)) + 1]
            return Curve((*kept[:-1], kept[-1] | {"update": min(until, kept[-1]["update"])}))

        return Evidence(cut(self.treated), cut(self.control))

    def where(self, is_kept: np.ndarray) -> "Evidence":
        """Keeps the readings of some intervals only.

        Args:
            is_kept: One bool for each evaluation.

        Returns:
            The evidence with the same evaluations, and no readings at those that are not kept.
        """

        def masked(curve: Curve) -> Curve:
            records = []
            for record, keep in zip(curve.records, is_kept, strict=True):
                records.append(record if keep else {"update": record["update"]})
            return Curve(tuple(records))

        return Evidence(masked(self.treated), masked(self.control))


def mean(measure: AnyMeasure, curve: Curve) -> float:
    """Returns a measure's mean over the updates that have a reading, or NaN if none has."""
    return _mean(measure.__name__, curve)


def _mean(name: str, curve: Curve) -> float:
    values = curve[name]
    has_reading = np.isfinite(values)
    if not has_reading.any():
        return float("nan")
    lengths = np.diff(curve.updates, prepend=-1)
    return float(np.average(values[has_reading], weights=lengths[has_reading]))
