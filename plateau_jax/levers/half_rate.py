"""A higher learning rate on one half of the lookup."""

import dataclasses
from typing import Any, Literal, Self

import jax
import optax

from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import SCALES, Check, Evidence, Measure, Moment, Observation
from plateau_jax.levers.base import Lever
from plateau_jax.levers.weights import HALVES, put, require_part, rms, take


def _measures_of(half: str) -> tuple[Measure, Measure]:
    def moved(seen: Observation) -> jax.Array:
        return rms(take(seen.updates.scaled, seen.experiment, half))

    def gain(seen: Observation) -> jax.Array:
        """The half's step, over what the optimizer proposed."""
        return moved(seen) / rms(take(seen.updates.replaced, seen.experiment, half))

    moved.__name__, gain.__name__ = f"{half}_movement", f"{half}_gain"
    return moved, gain


_MOVEMENTS, _GAINS = zip(*map(_measures_of, HALVES), strict=True)


@dataclasses.dataclass(frozen=True)
class HalfRate(Lever):
    """Multiplies the rate of the `copy` half (V, O) or the `match` half (Q, K) by `factor`."""

    name = "half_rate"
    examples = ("factor=10", "half=match,factor=3/10")
    stage = SCALES
    measures = (*_MOVEMENTS, *_GAINS)

    half: Literal["copy", "match"] = setting("copy", static=True)
    factor: float = setting(3.0, at_least=0, at_most=1000)

    def validate(self) -> None:
        if self.factor == 1:
            raise UsageError("factor=1 is the control. Choose another, such as 3.")

    def resolve(self, experiment: Experiment) -> Self:
        require_part(experiment, self.half)
        return self

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        steps = take(updates, now.experiment, self.half)
        return put(updates, {name: self.factor * step for name, step in steps.items()}), ()

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        gain = evidence.near(_GAINS[HALVES.index(self.half)], self.factor, 0.01)
        return [gain, *map(evidence.report, _MOVEMENTS)]
