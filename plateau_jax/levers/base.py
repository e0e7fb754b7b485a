"""A lever is a small frozen value that changes training through the hooks it fills."""

import copy
import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import optax

from plateau_jax.analysis.curves import Curve
from plateau_jax.config import Settings
from plateau_jax.errors import UsageError, unknown
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import (
    SCALES,
    Check,
    Evidence,
    Measure,
    Moment,
    Observation,
    Start,
    StartMeasure,
)
from plateau_jax.models.base import Params
from plateau_jax.tasks.base import Knobs, Task

OPTIMIZER = "the optimizer"
HOOKS = (
    *("start", "rows_key", "knobs", "reshape"),
    *("scores", "weights", "loss", "gradients", "update"),
)
FROM_SCRATCH, FROM_CHECKPOINT = "train", "branch_test"

# Trains each lever alone for so many updates, on rows that no test uses, and returns the curves.
Pilot = Callable[[Sequence["Lever"], int], Sequence[Curve]]


@dataclasses.dataclass(frozen=True)
class Lever(Settings):
    """A change to training. Its fields are its doses, and its docstring is its `--arm=help`.

    Inside a hook, a field is a traced float unless it is `static`, text, a bool or None. Hooks are
    written as if the lever were always on: the engine discards their results while it is off.
    """

    name: ClassVar[str]
    tasks: ClassVar[tuple[str, ...]] = ()  # the tasks that it fits; empty means any
    commands: ClassVar[tuple[str, ...]] = (FROM_CHECKPOINT, FROM_SCRATCH)
    examples: ClassVar[tuple[str, ...]] = ()  # other doses, as typed; the contract runs the first
    stage: ClassVar[int] = SCALES  # its turn among joined levers
    start_measures: ClassVar[tuple[StartMeasure, ...]] = ()
    is_rerun: ClassVar[bool] = False  # alone, it shows how far a mere rerun moves takeoff

    # Before training. Doses are numbers here.

    @classmethod
    def from_doses(cls, doses: Mapping[str, Any]) -> Self:
        """The lever that `name:KEY=VALUE,...` stands for."""
        known = [field.name for field in _typed_fields(cls)]
        for key in doses.keys() - known:
            if isinstance(getattr(cls, key, None), int | float):
                raise UsageError(
                    f"{key} is no field. Write `{key}: float = ...` in a frozen dataclass."
                )
            raise unknown("dose", key, known)
        for field in _typed_fields(cls):
            if field.name not in doses and field.default is dataclasses.MISSING:
                raise UsageError(
                    f"{field.name} has no default. Write {cls.name}:{field.name}=VALUE."
                )
        return cls(**doses)

    @property
    def doses(self) -> dict[str, Any]:
        """The inverse of `from_doses`."""
        return {field.name: getattr(self, field.name) for field in _typed_fields(type(self))}

    @property
    def sets(self) -> tuple[str, ...]:
        """What no other lever of its arm may set too: knobs by name, or `OPTIMIZER`."""
        return ()

    @property
    def borrows(self) -> int | None:
        """The update of a later checkpoint that `start` needs."""
        return None

    def resolve(self, experiment: Experiment) -> Self:
        """Fills in the doses that default relative to the experiment, and checks their range."""
        return self

    def calibrate(self, pilot: Pilot, experiment: Experiment) -> Self:
        """Fills in the doses that only a trial run can find."""
        return self

    def reshape(self, task: Task) -> Task:
        """The task to draw from, if the rows change shape. They must not get shorter."""
        return task

    # Once, at the branch point.

    def start(self, params: Params, at: Start) -> Params:
        """The weights to go on from."""
        return params

    def init(self, params: Params, experiment: Experiment) -> Any:
        """The state that `gradients` and `update` carry. Every hook finds it in `now.state`."""
        return ()

    # At every update, in this order.

    def rows_key(self, key: jax.Array, now: Moment) -> jax.Array:
        """The key that the rows are drawn from."""
        return key

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        """The task's knobs."""
        return knobs

    def scores(self, scores: jax.Array, visible: jax.Array, now: Moment) -> jax.Array:
        """One layer's attention scores, before the softmax. Each call has its own key."""
        return scores

    def weights(self, weights: jax.Array, now: Moment) -> jax.Array:
        """One layer's attention weights, after the softmax. Each call has its own key."""
        return weights

    def loss(self, added: jax.Array, seen: Observation, now: Moment) -> jax.Array:
        """What is added to the task's loss. Its gradient flows through `seen.params` too."""
        return added

    def gradients(self, gradients: Params, seen: Observation, now: Moment) -> Any:
        """What the experiment's optimizer is given. With a state, the pair of that and its next."""
        return gradients, now.state

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        """The change to the weights, and the lever's next state."""
        return updates, now.state

    # Afterwards.

    @property
    def measures(self) -> Sequence[Measure]:
        """What to log at every update for `check`. A class attribute will do."""
        return ()

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        """Whether the lever reached its target. This default only asks that it did something."""
        return [evidence.changed()]

    def describe(self, experiment: Experiment) -> dict[str, Any]:
        """What the result records about the resolved lever."""
        return dataclasses.asdict(self)


def _typed_fields(kind: type[Lever]) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if field.metadata.get("typed", True)]


def fills(lever: Lever, hook: str) -> bool:
    return getattr(type(lever), hook) is not getattr(Lever, hook)


def share_of_wait(experiment: Experiment, share: float) -> int:
    """A default length for a schedule, in updates."""
    return max(1, round(share * experiment.test.usual_wait))


def traced_doses(lever: Lever) -> dict[str, Any]:
    """The fields that may differ between branches of one compiled program."""
    names = (field.name for field in dataclasses.fields(lever) if not field.metadata.get("static"))
    values = {name: getattr(lever, name) for name in names}
    return {k: v for k, v in values.items() if not isinstance(v, str | bool | types.NoneType)}


def code_key(lever: Lever) -> tuple[Any, ...]:
    """Equal for levers that compile to the same code."""
    traced = traced_doses(lever)
    return type(lever), tuple(item for item in vars(lever).items() if item[0] not in traced)


def with_doses(lever: Lever, doses: Mapping[str, Any]) -> Lever:
    """The lever with traced doses. Their range was checked while they were numbers."""
    traced = copy.copy(lever)
    vars(traced).update(doses)
    return traced
