"""The base class of levers: frozen dataclasses that change training through hooks."""

import copy
import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import optax

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError, unknown
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers.arguments import (
    SCALES,
    Check,
    Evidence,
    Measure,
    Moment,
    Observation,
    StartContext,
    StartMeasure,
)
from plateau_jax.models.base import Params
from plateau_jax.tasks.base import Knobs, Task
from plateau_jax.verdict.curves import Curve
from plateau_jax.verdict.settings import MOST_UPDATES

OPTIMIZER = "the optimizer"
DECAY = "the weight decay"
LAST_CHANGE = "the last change to each step"
HOOKS = (
    "start",
    "rows_key",
    "knobs",
    "reshape",
    "resize",
    "scores",
    "weights",
    "loss",
    "gradients",
    "update",
)
FORWARD_HOOKS = ("scores", "weights", "loss")
FROM_SCRATCH = "train"
FROM_CHECKPOINT = "branch_test"
FROM_A_FILE = "experiment_file_"  # begins the module name of one, whose levers are its own

# Trains each lever alone for so many updates, on rows that no test uses, and returns the curves.
Pilot = Callable[[Sequence["Lever"], int], Sequence[Curve]]

# The levers that this process has defined, by name. A notebook's latest definition wins.
DEFINED: dict[str, type["Lever"]] = {}


class Timed(NamedTuple):
    """A lever that is on for only so many updates. `Lever.until` makes one."""

    lever: "Lever"
    updates: int


@dataclasses.dataclass(frozen=True)
class Lever(Settings):
    """Changes training in one way, through the hooks that a subclass overrides.

    Subclass it as a frozen dataclass with a `name` and at least one hook. The fields are the
    lever's doses, and the docstring, up to its first section, is its entry in `--arm=help`.

    Write hooks as if the lever were always on: the engine discards their results while it is off.
    Inside a hook a numeric dose is a traced float, so choose with `jnp.where`, not with `if`.

    Attributes:
        name: What an arm calls the lever, as in `"muon:lr=1e-3"`.
        tasks: The names of the tasks that it fits. Empty means any.
        commands: The commands that accept it: `"branch_test"`, `"train"` or both.
        examples: Other doses to try, as they are typed in an arm.
        stage: Its turn among joined levers. See `Trail`.
        start_measures: Functions of a `Departure`, logged once at the branch point.
        is_rerun: Whether it stands in for a rerun, and so may train just as the control does.

    Examples:
        >>> import dataclasses
        >>> import numpy as np
        >>> import plateau_jax as pj
        >>> @dataclasses.dataclass(frozen=True)
        ... class Cooler(pj.Lever):
        ...     '''Divides attention scores by `temperature`.'''
        ...
        ...     name = "cooler"
        ...     temperature: float = 2.0
        ...
        ...     def scores(self, scores, visible, now):
        ...         return scores / self.temperature
        >>> lever = Cooler(temperature=4)  # an arm for `pj.branch_test(..., arms=[lever])`
        >>> lever.doses
        {'temperature': 4.0}
        >>> lever.scores(np.array([2.0, 8.0]), visible=None, now=None).tolist()
        [0.5, 2.0]
    """

    name: ClassVar[str]
    tasks: ClassVar[tuple[str, ...]] = ()
    commands: ClassVar[tuple[str, ...]] = (FROM_CHECKPOINT, FROM_SCRATCH)
    examples: ClassVar[tuple[str, ...]] = ()  # the contract test runs the first
    stage: ClassVar[int] = SCALES
    start_measures: ClassVar[tuple[StartMeasure, ...]] = ()
    is_rerun: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if isinstance(vars(cls).get("name"), str) and not cls.__module__.startswith(FROM_A_FILE):
            DEFINED[cls.name] = cls

    def until(self, updates: int) -> Timed:
        """Returns an arm that has this lever on for its first updates only, like `NAME:until=200`.

        Args:
            updates: How many updates it stays on for, from the branch point.

        Returns:
            The arm. Among levers that are joined, it goes last, and switches them all off.
        """
        return Timed(self, updates)

    # Before training. Doses are plain numbers here.

    @classmethod
    def from_doses(cls, doses: Mapping[str, Any]) -> Self:
        """Builds the lever that `name:KEY=VALUE,...` stands for.

        Args:
            doses: The typed values, by key.

        Returns:
            The lever, with its other doses at their defaults.

        Raises:
            UsageError: If a dose is unknown or out of range, or is missing and has no default.
        """
        fields = _typed_fields(cls)
        known = [field.name for field in fields]
        for key in doses.keys() - known:
            if isinstance(getattr(cls, key, None), int | float):
                raise UsageError(
                    f"{key} is no field. Write `{key}: float = ...` in a frozen dataclass."
                )
            raise unknown("dose", key, known)
        for field in fields:
            if field.name not in doses and field.default is dataclasses.MISSING:
                raise UsageError(
                    f"{field.name} has no default. Write {cls.name}:{field.name}=VALUE."
                )
        return cls(**doses)

    @property
    def doses(self) -> dict[str, Any]:
        """Returns the doses by name, as `from_doses` takes them."""
        return {field.name: getattr(self, field.name) for field in _typed_fields(type(self))}

    @property
    def sets(self) -> tuple[str, ...]:
        """Returns what no lever joined to this one may also set: knobs, `OPTIMIZER` or `DECAY`."""
        return ()

    @property
    def part(self) -> str | None:
        """Returns the weights that it acts on, if any: a part, such as `hidden`, or a pattern."""
        return None

    @property
    def borrows(self) -> int | None:
        """Returns the update of a later checkpoint that `start` needs, or None."""
        return None

    def resolve(self, experiment: Experiment) -> Self:
        """Fills in the defaults that depend on the experiment, and checks that the doses fit it.

        Args:
            experiment: The experiment to be trained.

        Returns:
            The lever to train with.

        Raises:
            UsageError: If the lever or a dose does not fit the experiment.
        """
        return self

    def calibrate(self, pilot: Pilot, experiment: Experiment) -> Self:
        """Fills in the doses that only a trial run can find.

        Args:
            pilot: `pilot(levers, updates)` trains each lever alone, and returns their curves.
            experiment: The experiment to be trained.

        Returns:
            The lever to train with.
        """
        return self

    def reshape(self, task: Task) -> Task:
        """Makes room for longer rows. A knob cannot, since it keeps the arrays' shapes.

        Args:
            task: The experiment's task.

        Returns:
            The task to draw rows from. Its rows must not be shorter.
        """
        return task

    def resize(self, batch_size: int) -> int:
        """Changes how many examples a batch has.

        Args:
            batch_size: The experiment's.

        Returns:
            The batch size while the lever is on.
        """
        return batch_size

    # Once, at the branch point.

    def start(self, params: Params, at: StartContext) -> Params:
        """Changes the weights once, at the branch point.

        Args:
            params: The weights.
            at: The experiment, a random key and any borrowed checkpoints.

        Returns:
            The weights to train on from, with the same structure and shapes.
        """
        return params

    def init(self, params: Params, experiment: Experiment) -> Any:
        """Creates the state that `gradients` and `update` carry from one update to the next.

        Args:
            params: The weights, after `start`.
            experiment: The experiment that is being trained.

        Returns:
            A tree of arrays, which hooks find in `now.state`.
        """
        return ()

    # At every update, in this order.

    def rows_key(self, key: jax.Array, now: Moment) -> jax.Array:
        """Changes which rows are drawn.

        Args:
            key: The random key of the batch.
            now: The clock, and this lever's key and state.

        Returns:
            The key to draw the batch from.
        """
        return key

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        """Changes the task's knobs: the scalars that control how rows are drawn.

        Args:
            knobs: The knobs' values at this update, by name.
            now: The clock, and this lever's key and state.

        Returns:
            Every knob, changed or not, as in `knobs | {"key_pool": 5}`.
        """
        return knobs

    def scores(self, scores: jax.Array, visible: jax.Array, now: Moment) -> jax.Array:
        """Changes one layer's attention scores, before the softmax.

        Args:
            scores: The scores, of shape (rows, heads, queries, positions).
            visible: Where a query may attend, of shape (rows, 1, queries, positions).
            now: The clock, and this lever's key and state. Each call has its own key.

        Returns:
            Scores of the same shape.
        """
        return scores

    def weights(self, weights: jax.Array, now: Moment) -> jax.Array:
        """Changes one layer's attention weights, after the softmax.

        Args:
            weights: The attention weights, of shape (rows, heads, queries, positions).
            now: The clock, and this lever's key and state. Each call has its own key.

        Returns:
            Attention weights of the same shape.
        """
        return weights

    def loss(self, added: jax.Array, seen: Observation, now: Moment) -> jax.Array:
        """Adds a term to the task's loss.

        Args:
            added: The scalar that other levers have added so far.
            seen: The forward pass. Gradients flow through its `params`, `attention`, `logits` and
                `metrics`.
            now: The clock, and this lever's key and state.

        Returns:
            `added` plus this lever's term.
        """
        return added

    def gradients(self, gradients: Params, seen: Observation, now: Moment) -> Any:
        """Changes the gradients before the experiment's optimizer is given them.

        Args:
            gradients: The gradients, shaped like the weights.
            seen: The forward and backward passes.
            now: The clock, and this lever's key and state.

        Returns:
            The new gradients. To keep a state, the pair of those and the lever's next state.
        """
        return gradients, now.state

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        """Changes the optimizer's step before it is added to the weights.

        Args:
            updates: The step, shaped like the weights.
            seen: The forward and backward passes.
            now: The clock, and this lever's key and state.

        Returns:
            The new step and the lever's next state. With no state, return `now.state`.
        """
        return updates, now.state

    # The manipulation check.

    @property
    def measures(self) -> Sequence[Measure]:
        """Returns the functions to log at every update. A subclass may assign a tuple instead.

        Each maps an `Observation` to a scalar, or to NaN if it has no reading. It is logged under
        its own name, on the control too.
        """
        return ()

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        """Checks that the lever acted at its dose. By default, only that training changed.

        Args:
            evidence: The logged measures of one treated branch and its control.
            experiment: The experiment that was trained.

        Returns:
            Lines made by the methods of `evidence`. If one fails, the arm is `not_delivered`.
        """
        return [evidence.changed()]

    def describe(self, experiment: Experiment) -> dict[str, Any]:
        """Describes the resolved lever for the result.

        Args:
            experiment: The experiment that was trained.

        Returns:
            Values that JSON can hold, by name. By default, the lever's fields.
        """
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FadingLever(Lever):
    """Fades out linearly over `fade` updates. With `fade=0` it stays constant."""

    usual_fade: ClassVar[float] = 1 / 2  # the default `fade`, as a share of the usual wait

    fade: int | None = setting(None, at_least=0, at_most=MOST_UPDATES)

    def resolve(self, experiment: Experiment) -> Self:
        fade = share_of_wait(experiment, self.usual_fade) if self.fade is None else self.fade
        return dataclasses.replace(self, fade=fade)

    def strength(self, clock: Any) -> Any:
        """Returns 1 at the branch point, falling to 0. `clock` is a NumPy or a traced array."""
        fade: Any = self.fade
        # `fade` may be traced, so `fade=0` is handled by arithmetic and not by `if`.
        faded = clock * (fade > 0) / (fade + (fade == 0))
        return (1 - faded).clip(0)


def _typed_fields(kind: type[Lever]) -> list[dataclasses.Field[Any]]:
    """Returns the fields that can be typed as doses in an arm."""
    return [field for field in dataclasses.fields(kind) if field.metadata.get("typed", True)]


def overrides(lever: Lever, hook: str) -> bool:
    """Returns whether the lever overrides this hook."""
    return getattr(type(lever), hook) is not getattr(Lever, hook)


def share_of_wait(experiment: Experiment, share: float) -> int:
    """Returns a share of `test.usual_wait` in updates, as the default length of a schedule."""
    return max(1, round(share * experiment.test.usual_wait))


def traced_doses(lever: Lever) -> dict[str, Any]:
    """Returns the fields that may differ between the branches of one compiled program."""
    doses = {}
    for field in dataclasses.fields(lever):
        value = getattr(lever, field.name)
        is_static = field.metadata.get("static") or isinstance(value, str | bool | types.NoneType)
        if not is_static:
            doses[field.name] = value
    return doses


def code_key(lever: Lever) -> tuple[Any, ...]:
    """Returns a key that is equal for levers that compile to the same code."""
    traced = traced_doses(lever)
    static = tuple((name, value) for name, value in vars(lever).items() if name not in traced)
    return type(lever), static


def with_doses(lever: Lever, doses: Mapping[str, Any]) -> Lever:
    """Returns a copy with these doses. They may be traced, so their range is not checked."""
    traced = copy.copy(lever)
    vars(traced).update(doses)
    return traced
