"""Any knob of the task, held at another value."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from plateau_jax.config import setting
from plateau_jax.errors import UsageError, unknown
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Check, Evidence, Measure, Moment, Observation
from plateau_jax.levers.base import Lever
from plateau_jax.tasks.base import Knobs


@functools.cache  # one function a name, so that arms share it
def _reading(name: str) -> Measure:
    def measure(seen: Observation) -> jax.Array:
        return jnp.asarray(seen.knobs[name])

    measure.__name__ = f"knob_{name}"
    return measure


@dataclasses.dataclass(frozen=True)
class Knob(Lever):
    """Sets knobs of the task, typed as `knob:NAME=VALUE`."""

    name = "knob"
    examples = ("key_pool=5/3", "restatement_share=0.9")

    names: tuple[str, ...] = setting((), static=True)
    values: tuple[float, ...] = setting(())

    def validate(self) -> None:
        if len(self.names) != len(self.values):
            raise UsageError("give one value for each name, as in Knob('key_pool', 5).")

    @classmethod
    def from_doses(cls, doses: Mapping[str, Any]) -> Self:
        values = [int(value) if isinstance(value, bool) else value for value in doses.values()]
        return cls(tuple(doses), tuple(values))

    @property
    def doses(self) -> dict[str, Any]:
        return dict(zip(self.names, self.values, strict=True))

    @property
    def sets(self) -> tuple[str, ...]:
        return self.names

    @property
    def measures(self) -> Sequence[Measure]:
        return [_reading(name) for name in self.names]

    def resolve(self, experiment: Experiment) -> Self:
        ordinary, ranges = experiment.task.knobs(), experiment.task.knob_ranges()
        if not self.names:
            choices = ", ".join(ordinary) or "none"
            raise UsageError(f"write knob:NAME=VALUE. Knobs of {experiment.task.name}: {choices}.")
        for name, value in self.doses.items():
            if name not in ordinary:
                raise unknown(f"{experiment.task.name} knob", name, ordinary)
            least, most = ranges.get(name, (-math.inf, math.inf))
            if isinstance(ordinary[name], bool) and value not in (0, 1):
                raise UsageError(f"{name} must be true or false, not {value:g}.")
            if isinstance(ordinary[name], int) and value % 1:
                raise UsageError(
                    f"{name} must be a whole number, like its default, not {value:g}. "
                    f"To allow fractions, write that default as {float(ordinary[name])}."
                )
            if not least <= value <= most:
                raise UsageError(f"{name} must be from {least:g} to {most:g}, not {value:g}.")
        experiment.task.vet(ordinary | {k: type(ordinary[k])(v) for k, v in self.doses.items()})
        return self

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        return knobs | {k: v.astype(jnp.result_type(knobs[k])) for k, v in self.doses.items()}

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        return [evidence.near(_reading(name), value, 1e-3) for name, value in self.doses.items()]

    def describe(self, experiment: Experiment) -> dict[str, Any]:
        return self.doses
