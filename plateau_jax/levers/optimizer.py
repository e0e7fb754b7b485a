"""What the levers that bring their own optimizer have in common."""

import abc
import dataclasses
from typing import Any, Self, cast

import optax

from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers import following
from plateau_jax.levers.arguments import REPLACES, Moment, Observation
from plateau_jax.levers.base import OPTIMIZER, Lever
from plateau_jax.levers.weights import part_names, put, require_part, take
from plateau_jax.models.base import Params


@dataclasses.dataclass(frozen=True)
class OptimizerLever(Lever, abc.ABC):
    """Replaces the updates of some leaves with those of a fresh optimizer at the peak rate `lr`.

    It keeps the experiment's schedule, clipping, accumulation, weight decay and frozen leaves.
    The experiment's optimizer still sees every gradient, so retention finds its moments warm.
    `lr` defaults to three times the experiment's rate.
    """

    sets = (OPTIMIZER,)
    stage = REPLACES

    lr: float | None = setting(None, above=0, at_most=1)

    @abc.abstractmethod
    def transform(self, experiment: Experiment) -> optax.GradientTransformation:
        """The optimizer, at a rate of 1 and with no weight decay."""

    @property
    def part(self) -> str:
        """The weights that it takes."""
        return "hidden"

    def resolve(self, experiment: Experiment) -> Self:
        require_part(experiment, self.part)
        following.require_followable(experiment, part_names(experiment, self.part))
        rate = following.stated_rate(experiment)
        if self.lr is None and rate is None:
            raise UsageError(
                "an optax transform hides its learning rate, and the default dose follows it. "
                "Type the dose, as in muon:lr=1e-3, or pass learning_rate= to the Experiment."
            )
        return dataclasses.replace(self, lr=self.lr or float(f"{3 * (rate or 0):.12g}"))

    def describe(self, experiment: Experiment) -> dict[str, Any]:
        taken = {} if self.part == "all" else {"matrices": part_names(experiment, self.part)}
        return super().describe(experiment) | taken

    def init(self, params: Params, experiment: Experiment) -> Any:
        return self.transform(experiment).init(take(params, experiment, self.part))

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        experiment = now.experiment
        gradients = take(following.gradients_as_taken(seen), experiment, self.part)
        params = take(seen.params, experiment, self.part)
        directions, state = self.transform(experiment).update(gradients, now.state, params)
        rate, steps = cast(float, self.lr) * following.rate_share(seen), {}
        for path, direction in directions.items():
            steps[path] = rate * (direction - following.decay_of(experiment, path) * params[path])
        if experiment.accumulate > 1:
            state = optax.tree.where(following.takes_step(seen), state, now.state)
        return put(updates, steps), state
