"""A mastery gate: the curriculum moves on when its first stage is learned, not on a date."""

import dataclasses
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from plateau_jax.config import setting
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Check, Evidence, Moment, Observation
from plateau_jax.levers.base import FROM_SCRATCH, Lever
from plateau_jax.levers.rows import restatement_share
from plateau_jax.models.base import Params
from plateau_jax.tasks.base import Knobs
from plateau_jax.tasks.graded import Graded


class _Progress(NamedTuple):
    tally: jax.Array  # the sum and count of this interval's accuracies
    is_mastered: jax.Array


def train_verbatim_accuracy(seen: Observation) -> jax.Array:
    return jnp.asarray(seen.metrics["verbatim_accuracy"])


@dataclasses.dataclass(frozen=True)
class MasteryGate(Lever):
    """Restatements join after the first evaluation interval with verbatim training accuracy of
    at least `floor`, and not at the task's fixed update.
    """

    name = "mastery_gate"
    tasks = ("graded",)
    commands = (FROM_SCRATCH,)
    measures = (restatement_share, train_verbatim_accuracy)
    sets = ("restatement_share",)

    floor: float = setting(0.99, above=0, at_most=1)

    def init(self, params: Params, experiment: Experiment) -> Any:
        return _Progress(jnp.zeros(2), jnp.array(False))

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        ordinary = cast(Graded, now.experiment.task).restatement_share
        return knobs | {"restatement_share": now.state.is_mastered * ordinary}

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        tally = now.state.tally + jnp.array([train_verbatim_accuracy(seen), 1.0])
        is_over = (now.clock + 1) % now.experiment.evaluation.every == 0
        is_mastered = now.state.is_mastered | (is_over & (tally[0] / tally[1] >= self.floor))
        return updates, _Progress(jnp.where(is_over, 0, tally), is_mastered)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        branch = evidence.treated
        is_reached = branch[train_verbatim_accuracy.__name__] >= self.floor
        is_reached &= branch.updates % experiment.evaluation.every == 0
        should_join = np.logical_or.accumulate(is_reached)[:-1]
        has_joined = branch[restatement_share.__name__][1:] > 0
        wanted = "0, as verbatim is not learned"
        if is_reached.any():
            wanted = f"0 until update {branch.updates[is_reached][0]:,}"
        return [
            evidence.require(restatement_share, wanted, np.array_equal(has_joined, should_join)),
            evidence.report(train_verbatim_accuracy),
        ]
