"""Reused words: repeat the link from a word to its property within a document."""

import dataclasses
from typing import cast

import jax

from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Check, Evidence, Moment, Observation, mean
from plateau_jax.levers.base import Lever
from plateau_jax.levers.rows import (
    answers_per_row,
    distinct_in_restatements,
    restatement_words,
    tokens_per_row,
)
from plateau_jax.tasks.base import Knobs
from plateau_jax.tasks.graded import Graded


def restated_properties(seen: Observation) -> jax.Array:
    """Distinct properties that a document's restatement words stand for."""
    return distinct_in_restatements(seen, cast(Graded, seen.experiment.task).words_per_property)


@dataclasses.dataclass(frozen=True)
class ReuseWords(Lever):
    """Within a document, every restatement of a property uses the first fresh word drawn for it."""

    name = "reuse_words"
    tasks = ("graded",)
    measures = (restatement_words, restated_properties, tokens_per_row, answers_per_row)
    sets = ("reuse_words",)

    def knobs(self, knobs: Knobs, now: Moment) -> Knobs:
        return knobs | {"reuse_words": True}

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        words = mean(restatement_words, evidence.treated)
        properties = mean(restated_properties, evidence.treated)
        wanted = f"{properties:.3g}: one a property"
        return [
            evidence.require(restatement_words, wanted, 0 < words == properties),
            evidence.report(tokens_per_row),
            evidence.report(answers_per_row),
        ]
