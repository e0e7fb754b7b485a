"""What a lever's hooks and measures are shown.

Shapes: B rows, L tokens a row, Q queries a row, H heads.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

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
