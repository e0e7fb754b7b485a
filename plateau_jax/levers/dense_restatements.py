"""Denser restatements: more of the mentions need the match on meaning."""

import dataclasses
from typing import Self, cast

import numpy as np

from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Check, Evidence, Moment
from plateau_jax.levers.base import Lever
from plateau_jax.levers.rows import restatement_share, restatement_words
from plateau_jax.tasks.base import Knobs
from plateau_jax.tasks.graded import Graded


@dataclasses.dataclass(frozen=True)
class DenseRestatements(Lever):
    """Restatements make up `share` of the mentions, in documents of the ordinary length."""

    name = "dense_restatements"
    tasks = ("graded",)
    examples = ("share=0.95",)
    measures = (restatement_share, restatement_words)
    sets = ("restatement_share",)

    share: float = setting(0.77, at_most=1)

    def resolve(self, experiment: Experiment) -> Self:
        ordinary = cast(Graded, experiment.task).restatement_share
        if self.share <= ordinary:
            raise UsageError(f"share must be above the ordinary {ordinary:g}, not {self.share:g}.")
        return self

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        # From scratch, the verbatim stage stays as it is.
        return knobs | {"restatement_share": (knobs["restatement_share"] > 0) * self.share}

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        # Only the intervals that lie wholly after the verbatim stage are expected to be denser.
        is_mixed = evidence.control[restatement_share.__name__] > 0
        is_mixed[np.argmax(is_mixed)] &= bool(is_mixed[1:].all())
        mixed = evidence.where(is_mixed)
        return [mixed.near(restatement_share, self.share, 0.05), mixed.report(restatement_words)]
