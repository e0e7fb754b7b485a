"""Levers that replace the optimizer's steps, or scale some of them."""

import dataclasses
import math
from typing import Any, Literal, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers import following
from plateau_jax.levers.arguments import (
    REPLACES,
    SCALES,
    Check,
    Evidence,
    Measure,
    Moment,
    Observation,
    mean,
)
from plateau_jax.levers.base import DECAY, OPTIMIZER, Lever, Pilot, share_of_wait, with_doses
from plateau_jax.levers.weights import (
    hidden_or_all,
    movement,
    part_names,
    path_of,
    put,
    require_part,
    rms,
    take,
    weight_rms,
)
from plateau_jax.models.base import Params
from plateau_jax.models.parts import HALVES
from plateau_jax.optimizers import muon, stack_by_shape
from plateau_jax.verdict.settings import MOST_UPDATES

_PILOT_RATES = np.array([1 / 4, 1 / 2, 1, 2])  # that `MatchedAdamW` tries, over Muon's rate


@dataclasses.dataclass(frozen=True)
class OptimizerLever(Lever):
    """Replaces the steps of some weights with those of a fresh optimizer at the peak rate `lr`.

    It keeps the experiment's schedule, clipping, accumulation, weight decay and frozen leaves.
    The experiment's optimizer still sees every gradient, so its moments are up to date when the
    lever is switched off.
    """

    sets = (OPTIMIZER, DECAY)
    stage = REPLACES
    usual_rate_factor = 3  # the default `lr`, over the experiment's

    lr: float | None = setting(None, above=0, at_most=1)

    def transform(self, experiment: Experiment) -> optax.GradientTransformation:
        """Returns the optimizer, at a rate of 1 and with no weight decay."""
        raise NotImplementedError

    @property
    def part(self) -> str:
        """Returns the part of the weights that the optimizer takes over."""
        return "hidden"

    def resolve(self, experiment: Experiment) -> Self:
        require_part(experiment, self.part)
        following.require_followable(experiment, part_names(experiment, self.part))
        rate = following.stated_rate(experiment)
        if self.lr is not None:
            return self
        if rate is None:
            raise UsageError(
                "this arm needs your learning rate, which optax does not reveal. "
                "Give the arm its own, as in lr=1e-3, or pass learning_rate= to the Experiment."
            )
        return dataclasses.replace(self, lr=float(f"{self.usual_rate_factor * rate:.12g}"))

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
        rate = cast(float, self.lr) * following.rate_share(seen)
        steps = {}
        for path, direction in directions.items():
            decay = following.decay_of(experiment, path_of(path, experiment))
            steps[path] = rate * (direction - decay * params[path])
        if experiment.accumulate > 1:
            state = optax.tree.where(following.takes_step(seen), state, now.state)
        return put(updates, experiment, self.part, steps), state


def step_evenness(seen: Observation) -> jax.Array:
    """Returns the share of its directions that a hidden matrix's step moves along.

    That is the participation ratio of the step's squared singular values, over their number.
    It is 1 for an orthogonal step.
    """
    steps = take(seen.updates.replaced, seen.experiment, "hidden")
    shares = []
    for stack in stack_by_shape(list(steps.values())).values():
        unit = stack / jnp.linalg.norm(stack, axis=(1, 2), keepdims=True)
        gram = unit @ unit.mT
        shares.append(1 / (gram.shape[1] * jnp.square(gram).sum(axis=(1, 2))))
    return jnp.nanmean(jnp.concatenate(shares))


@dataclasses.dataclass(frozen=True)
class Muon(OptimizerLever):
    """Orthogonalises each hidden matrix's update, at the rate `lr`.

    Embeddings, norms and the output layer stay on the experiment's optimizer. To take a rate that
    passed to `optax.contrib.muon`, give that `consistent_rms=0.2`, or its steps are far smaller.

    Attributes:
        lr: The peak learning rate. By default, three times the experiment's.

    Examples:
        >>> import plateau_jax as pj
        >>> pj.levers.Muon(lr=1e-3).doses  # the same arm as "muon:lr=1e-3"
        {'lr': 0.001}
    """

    name = "muon"
    examples = ("lr=1e-4/1e-3/3e-3",)
    measures = (movement, weight_rms, step_evenness)

    def transform(self, experiment: Experiment) -> optax.GradientTransformation:
        return muon(1.0)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        evenness = evidence.report(step_evenness)
        # Newton-Schulz leaves the singular values that it reaches between about 0.7 and 1.2.
        target = 0.2 * cast(float, self.lr) * math.sqrt(evenness.treated)
        if following.is_paced(experiment):
            target *= mean(following.rate_share, evidence.treated)
        # Size alone would not tell Muon from a faster AdamW.
        is_more_even = evenness.treated > evenness.control
        return [
            evidence.near(movement, target, 0.4),
            evidence.require(step_evenness, "above the control's", is_more_even),
            evidence.report(weight_rms),
        ]


def first_step(seen: Observation) -> jax.Array:
    """Returns the largest change to a hidden weight in the first step: a fresh Adam's rate.

    Under a schedule it is scaled to the peak rate, and a warm-up may make it the second step.
    """
    steps = jax.tree.leaves(hidden_or_all(seen.updates.replaced, seen.experiment))
    largest = jnp.stack([jnp.abs(step).max() for step in steps]).max()
    share = following.rate_share(seen)
    window = 2 * seen.experiment.accumulate if following.is_paced(seen.experiment) else 1
    is_first = (seen.clock < window) & (share > 0)
    return jnp.where(is_first, largest / share, jnp.nan)


def _control_is_fresh_adam(experiment: Experiment) -> bool:
    return experiment.behaviour.is_adam and experiment.test.fresh_optimizer is not False


def _control_rate(experiment: Experiment) -> float:
    paths = part_names(experiment, "hidden") or part_names(experiment, "all")
    return following.adam_rate(experiment, paths)


@dataclasses.dataclass(frozen=True)
class FreshAdamW(OptimizerLever):
    """Starts a new AdamW at the rate `lr`, on `all` weights or the `hidden` ones that Muon takes.

    It tests whether Muon helps only by taking larger steps.

    Attributes:
        lr: The peak learning rate. By default, three times the experiment's.
        leaves: The weights that it takes over: `"all"` or `"hidden"`.
    """

    name = "fresh_adamw"
    examples = ("lr=1e-4", "leaves=hidden")
    measures = (movement, first_step)

    leaves: Literal["all", "hidden"] = setting("all", static=True)

    @property
    def part(self) -> str:
        return self.leaves

    def transform(self, experiment: Experiment) -> optax.GradientTransformation:
        if _control_is_fresh_adam(experiment):
            return optax.identity()
        adam = experiment.behaviour.adam
        return optax.adamw(1.0, adam.b1, adam.b2, adam.eps, weight_decay=0.0)

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        experiment = now.experiment
        if not _control_is_fresh_adam(experiment):
            return super().update(updates, seen, now)
        # Only the rate differs from the control's, so scale its steps. At its rate, change no bit.
        ratio = cast(float, self.lr) / _control_rate(experiment)
        factor = jnp.where(abs(ratio - 1) < 0.01, 1, ratio)
        return _scale_part(updates, experiment, self.part, factor), now.state

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        target = cast(float, self.lr)
        if _control_is_fresh_adam(experiment):
            # Its eps or its weight decay may move its first step off its rate.
            target *= mean(first_step, evidence.control) / _control_rate(experiment)
        return [evidence.near(first_step, target, 0.1), evidence.report(movement)]


@dataclasses.dataclass(frozen=True)
class MatchedAdamW(Lever):
    """Starts a new AdamW that moves the weights as far as Muon does at `muon_lr`.

    It takes `all` weights or the `hidden` ones, and a pilot run of `pilot` updates finds its rate.
    What Muon gains over this arm is due to the direction of its steps.

    Attributes:
        muon_lr: The rate of the Muon to match. By default, three times the experiment's.
        leaves: The weights that it takes over: `"all"` or `"hidden"`.
        pilot: The updates in the pilot run, rounded up to an evaluation. By default, 1/8 of
            `test.usual_wait`, and at least two evaluations.
        lr: AdamW's rate. The pilot fills it in.
        muon_movement: The mean RMS of Muon's steps. The pilot fills it in.
    """

    name = "matched_adamw"
    examples = ("muon_lr=3e-3", "leaves=hidden")
    measures = (movement, first_step)
    sets = (OPTIMIZER, DECAY)
    stage = REPLACES

    muon_lr: float | None = setting(None, above=0, at_most=0.5)
    leaves: Literal["all", "hidden"] = setting("all", static=True)
    pilot: int | None = setting(None, at_least=1, at_most=MOST_UPDATES)
    lr: float | None = setting(None, above=0, typed=False)
    muon_movement: float = setting(0.0, typed=False)

    def resolve(self, experiment: Experiment) -> Self:
        muon_lr = Muon(self.muon_lr).resolve(experiment).lr
        FreshAdamW(muon_lr, self.leaves).resolve(experiment)  # raises if it does not fit
        every = experiment.evaluation.every
        pilot = self.pilot or max(share_of_wait(experiment, 1 / 8), 2 * every)
        # The check compares the same updates, so the pilot ends on an evaluation.
        pilot = min(math.ceil(pilot / every) * every, experiment.test.cap)
        return dataclasses.replace(self, muon_lr=muon_lr, lr=muon_lr, pilot=pilot)

    def calibrate(self, pilot: Pilot, experiment: Experiment) -> Self:
        rates = _PILOT_RATES * cast(float, self.muon_lr)
        adamws = [FreshAdamW(rate, self.leaves) for rate in rates]
        curves = pilot([Muon(self.muon_lr), *adamws], cast(int, self.pilot))
        movements = [mean(movement, curve) for curve in curves]
        if not (np.isfinite(movements).all() and min(movements) > 0):
            raise UsageError("the pilot run diverged or stood still. Try another muon_lr.")
        muon_movement, *adamw_movements = movements
        # Movement is nearly proportional to the rate, so only their ratio is interpolated.
        ratios = rates / adamw_movements
        order = np.argsort(adamw_movements)
        ratio = np.interp(np.log(muon_movement), np.log(adamw_movements)[order], ratios[order])
        lr = min(1.0, float(f"{ratio * muon_movement:.3g}"))
        return dataclasses.replace(self, lr=lr, muon_movement=muon_movement)

    @property
    def part(self) -> str:
        return self.leaves

    @property
    def _adamw(self) -> Lever:
        return with_doses(FreshAdamW(leaves=self.leaves), {"lr": self.lr})

    def init(self, params: Params, experiment: Experiment) -> Any:
        return self._adamw.init(params, experiment)

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        return self._adamw.update(updates, seen, now)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        matched = evidence.until(cast(int, self.pilot)).near(movement, self.muon_movement, 0.25)
        wanted = f"{matched.wanted}, as Muon's in the first {self.pilot:,} updates"
        return [matched._replace(wanted=wanted), *self._adamw.check(evidence, experiment)]


def _movement_measure(half: str) -> Measure:
    """Returns a measure of the RMS of one half's step."""

    def measure(seen: Observation) -> jax.Array:
        return rms(take(seen.updates.scaled, seen.experiment, half))

    measure.__name__ = f"{half}_movement"
    return measure


def _gain_measure(half: str) -> Measure:
    """Returns a measure of one half's step, over the step that the optimizer proposed."""

    def measure(seen: Observation) -> jax.Array:
        return _MOVEMENTS[half](seen) / rms(take(seen.updates.replaced, seen.experiment, half))

    measure.__name__ = f"{half}_gain"
    return measure


_MOVEMENTS = {half: _movement_measure(half) for half in HALVES}
_GAINS = {half: _gain_measure(half) for half in HALVES}


@dataclasses.dataclass(frozen=True)
class HalfRate(Lever):
    """Multiplies the rate of the `copy` half (V, O) or the `match` half (Q, K) by `factor`.

    Attributes:
        half: The matrices whose rate changes: `"copy"` or `"match"`.
        factor: The multiplier. 0 freezes them.
    """

    name = "half_rate"
    examples = ("factor=10", "half=match,factor=3/10")
    stage = SCALES
    sets = ("the rate",)  # or each lever's check would read the other's factor too
    measures = (*_MOVEMENTS.values(), *_GAINS.values())

    half: Literal["copy", "match"] = setting("copy", static=True)
    factor: float = setting(3.0, at_least=0, at_most=1000)

    @property
    def part(self) -> str:
        return self.half

    def validate(self) -> None:
        if self.factor == 1:
            raise UsageError("factor=1 is the control. Choose another, such as 3.")

    def resolve(self, experiment: Experiment) -> Self:
        require_part(experiment, self.half)
        return self

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        return _scale_part(updates, now.experiment, self.half, self.factor), ()

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        gain = evidence.near(_GAINS[self.half], self.factor, 0.01)
        movements = [evidence.report(measure) for measure in _MOVEMENTS.values()]
        return [gain, *movements]


def _scale_part(
    updates: optax.Updates, experiment: Experiment, part: str, factor: Any
) -> optax.Updates:
    """Returns the step with one part of it multiplied by `factor`."""
    steps = take(updates, experiment, part)
    return put(updates, experiment, part, {path: factor * step for path, step in steps.items()})
