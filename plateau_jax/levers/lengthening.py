"""What the length curricula have in common."""

import abc
import dataclasses
import functools
from typing import Any, Self, cast

from plateau_jax.analysis.rules import MOST_UPDATES
from plateau_jax.config import setting
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Check, Evidence, Moment
from plateau_jax.levers.base import Lever, share_of_wait
from plateau_jax.levers.rows import short_length, tokens_per_row, with_length
from plateau_jax.tasks.base import Knobs
from plateau_jax.tasks.mqar import Mqar


@dataclasses.dataclass(frozen=True)
class Lengthening(Lever):
    """Rows start at `tokens`, and grow by a step each `every` updates to the ordinary length."""

    tasks = ("mqar",)
    measures = (tokens_per_row,)
    sets = ("pairs",)

    tokens: int | None = setting(None)
    every: int | None = setting(None, at_least=1, at_most=MOST_UPDATES)

    @property
    @abc.abstractmethod
    def step(self) -> Any:
        """How many tokens a row grows by."""

    @abc.abstractmethod
    def usual_every(self, steps: int) -> float:
        """The default for `every` as a share of the usual wait, given the pairs to be added."""

    def resolve(self, experiment: Experiment) -> Self:
        tokens = short_length(self.tokens, experiment)
        share = self.usual_every((cast(Mqar, experiment.task).row_tokens - tokens) // 2)
        every = self.every or share_of_wait(experiment, share)
        return dataclasses.replace(self, tokens=tokens, every=every)

    def _length(self, clock: Any, experiment: Experiment) -> Any:
        full = cast(Mqar, experiment.task).row_tokens
        return (self.tokens + clock // self.every * self.step).clip(0, full)

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        return with_length(knobs, self._length(now.clock, now.experiment))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        schedule = functools.partial(self._length, experiment=experiment)
        return [evidence.follows(tokens_per_row, schedule, 1e-3)]
