"""AdamW at Muon's step size: what is left of Muon's effect is then the step's direction."""

import dataclasses
import math
from typing import Any, Literal, Self, cast

import numpy as np
import optax

from plateau_jax.analysis.rules import MOST_UPDATES
from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import REPLACES, Check, Evidence, Moment, Observation, mean
from plateau_jax.levers.base import OPTIMIZER, Lever, Pilot, share_of_wait, with_doses
from plateau_jax.levers.fresh_adamw import FreshAdamW, first_step
from plateau_jax.levers.muon import Muon
from plateau_jax.levers.weights import movement
from plateau_jax.models.base import Params

_RATES = np.array([1 / 4, 1 / 2, 1, 2])  # tried by the pilot, in Muon's rate


@dataclasses.dataclass(frozen=True)
class MatchedAdamW(Lever):
    """A new AdamW, on `all` weights or the `hidden` ones, that moves as far as Muon at `muon_lr`.

    A pilot run of `pilot` updates finds its rate.
    """

    name = "matched_adamw"
    examples = ("muon_lr=3e-3", "leaves=hidden")
    measures = (movement, first_step)
    sets = (OPTIMIZER,)
    stage = REPLACES

    muon_lr: float | None = setting(None, above=0, at_most=0.5)
    leaves: Literal["all", "hidden"] = setting("all", static=True)
    pilot: int | None = setting(None, at_least=1, at_most=MOST_UPDATES)
    lr: float | None = setting(None, above=0, typed=False)
    muon_movement: float = setting(0.0, typed=False)

    def resolve(self, experiment: Experiment) -> Self:
        muon_lr = Muon(self.muon_lr).resolve(experiment).lr
        FreshAdamW(muon_lr, self.leaves).resolve(experiment)
        every = experiment.evaluation.every
        pilot = self.pilot or max(share_of_wait(experiment, 1 / 8), 2 * every)
        # The check compares the same updates, so the pilot ends on an evaluation.
        pilot = min(math.ceil(pilot / every) * every, experiment.test.cap)
        return dataclasses.replace(self, muon_lr=muon_lr, lr=muon_lr, pilot=pilot)

    def calibrate(self, pilot: Pilot, experiment: Experiment) -> Self:
        rates = _RATES * cast(float, self.muon_lr)
        trials = [Muon(self.muon_lr), *(FreshAdamW(rate, self.leaves) for rate in rates)]
        target, *moved = (mean(movement, curve) for curve in pilot(trials, cast(int, self.pilot)))
        if not (np.isfinite([target, *moved]).all() and min(target, *moved) > 0):
            raise UsageError("the pilot run diverged or stood still. Try another muon_lr.")
        # Movement is nearly proportional to the rate, so only their ratio is interpolated.
        order = np.argsort(moved)
        ratio = np.interp(np.log(target), np.log(moved)[order], (rates / moved)[order])
        lr = min(1.0, float(f"{ratio * target:.3g}"))
        return dataclasses.replace(self, lr=lr, muon_movement=target)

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
