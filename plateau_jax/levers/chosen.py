"""Levers that act on the weights which a pattern chooses."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers.arguments import (
    ADDS,
    REPLACES,
    Check,
    Departure,
    Evidence,
    Measure,
    Moment,
    Observation,
    StartContext,
    StartMeasure,
    mean,
)
from plateau_jax.levers.base import FROM_CHECKPOINT, LAST_CHANGE, Lever
from plateau_jax.levers.weights import part_names, put, require_part, rms, take
from plateau_jax.models.base import Params


@dataclasses.dataclass(frozen=True)
class _ChoosingLever(Lever):
    leaves: str | None = setting(None, is_pattern=True)

    @property
    def part(self) -> str:
        return self.leaves or "all"

    def validate(self) -> None:
        try:
            re.compile(self.part)
        except re.error as error:
            raise UsageError(f"leaves={self.leaves} is no regular expression: {error}.") from None

    def resolve(self, experiment: Experiment) -> Self:
        if not self.leaves:
            raise UsageError(
                f"choose the weights, as in {self.name}:leaves=REGEX. Their paths: "
                f"{', '.join(part_names(experiment, 'all'))}."
            )
        require_part(experiment, self.leaves)
        return self


def _named(measure: Any, name: str, pattern: str) -> Any:
    """Names a measure after its pattern. The checksum tells `a|b` from `a/b`."""
    words = "_".join(re.findall("[A-Za-z0-9]+", pattern))
    measure.__name__ = f"{name}_{words}_{zlib.crc32(pattern.encode()) % 2**16:04x}"
    return measure


@functools.cache  # one function for each pattern, so that arms share it
def _movement_of(pattern: str) -> Measure:
    def measure(seen: Observation) -> jax.Array:
        return rms(take(seen.updates.final, seen.experiment, pattern))

    return _named(measure, "movement", pattern)


@functools.cache
def _distance_of(pattern: str) -> StartMeasure:
    def measure(seen: Departure) -> jax.Array:
        change = optax.tree.sub(seen.params.replaced, seen.params.untouched)
        return rms(take(change, seen.experiment, pattern))

    return _named(measure, "distance", pattern)


@dataclasses.dataclass(frozen=True)
class Freeze(_ChoosingLever):
    """Stops the weights whose paths match the regular expression `leaves` from changing.

    The optimizer still sees their gradients, so its moments are up to date when they thaw.

    Attributes:
        leaves: A regular expression for paths such as `block_0/query/kernel`. The words `hidden`,
            `match` (Q, K) and `copy` (V, O) stand for those matrices.
    """

    name = "freeze"
    examples = ("leaves=embed", "leaves=block_0/query")
    stage = ADDS
    sets = (LAST_CHANGE,)

    @property
    def measures(self) -> Sequence[Measure]:
        return (_movement_of(self.part),)

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        zeros = jax.tree.map(jnp.zeros_like, take(updates, now.experiment, self.part))
        return put(updates, now.experiment, self.part, zeros), ()

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        movement = _movement_of(self.part)
        return [evidence.require(movement, "0", mean(movement, evidence.treated) == 0)]


@dataclasses.dataclass(frozen=True)
class Reinit(_ChoosingLever):
    """Initialises the weights whose paths match the regular expression `leaves` afresh, once.

    The optimizer's state is kept.

    Attributes:
        leaves: A regular expression for paths such as `block_0/query/kernel`. The words `hidden`,
            `match` (Q, K) and `copy` (V, O) stand for those matrices.
    """

    name = "reinit"
    commands = (FROM_CHECKPOINT,)
    examples = ("leaves=embed", "leaves=match")
    stage = REPLACES

    @property
    def start_measures(self) -> Sequence[StartMeasure]:  # type: ignore[override]
        return (_distance_of(self.part),)

    def start(self, params: Params, at: StartContext) -> Params:
        fresh, _ = at.experiment.init(at.key)
        return put(params, at.experiment, self.part, take(fresh, at.experiment, self.part))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        distance = _distance_of(self.part)
        return [evidence.require(distance, "above 0", mean(distance, evidence.treated) > 0)]
