"""One experiment's plateau: the levels of a stuck model, which are facts for the classifier."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from plateau_jax.config import optional
from plateau_jax.diagnosis.rules import PlateauRule
from plateau_jax.diagnosis.states import Facts, classify
from plateau_jax.verdict.curves import Curve, Record
from plateau_jax.verdict.metric import LoggedMetric, Metric
from plateau_jax.verdict.results import RunState


@dataclasses.dataclass(frozen=True)
class Levels:
    """What a model that copies from the row, but cannot match, scores on the evaluation rows."""

    copy: float  # guessing evenly among the candidates shown
    shortcut: float  # the best guess that needs no lookup, such as the most frequent one
    questions: int  # how many answers an evaluation scores
    # Where a description has several words: matching all but one of them, and just one.
    partial_match: float | None = None
    one_word: float | None = None


@dataclasses.dataclass(frozen=True)
class Plateau:
    """What it means to be stuck in one experiment. `config.json` stores it.

    Attributes:
        levels: The accuracies of a stuck model.
        rule: The tolerances.
        hold: How many evaluations in a row make a takeoff.
        prerequisites: Floors on other metrics, such as verbatim accuracy.
        ordinary_from: Before this update a curriculum is still under way.
        is_fitted: Whether the rows give no levels, so that `fitted_to` takes them from curves.
        may_memorise: Whether training may see the same rows again.
        stated: The user's own metric, with the value of untrained weights as its stuck level.
            The levels are then in its units.
    """

    levels: Levels
    rule: PlateauRule
    hold: int
    prerequisites: Mapping[str, float]
    ordinary_from: int
    is_fitted: bool = False
    may_memorise: bool = False
    stated: Metric | None = optional()

    @property
    def metric(self) -> Metric:
        return (self.stated or Metric.accuracy(None)).stuck_at(self.levels.copy)

    @property
    def shortcut_level(self) -> float | None:
        return None if self.is_fitted else self.levels.shortcut

    def metric_from(self, value: float) -> Metric:
        """Returns the metric of a test whose checkpoint has this value."""
        # A metric may get far worse than untrained, and coming back from there is no takeoff.
        return self.metric.stuck_at(self.stated.no_worse(value) if self.stated else value)

    def standard_error(self, accuracy: float) -> float:
        return math.sqrt(accuracy * (1 - accuracy) / self.levels.questions)

    def facts(self, metric: Metric | None = None, **more: Any) -> Facts:
        """Returns what the experiment says about its runs. A test has its own `metric`."""
        metric = metric or self.metric
        if not self.is_fitted:
            more |= copy_range(self.levels, self.rule)
        known = LoggedMetric(
            metric.name,
            metric.sign,
            metric.is_accuracy,
            metric.goal,
            metric.threshold,
            keeps_name=True,
        )
        if self.stated:  # its direction shows from where untrained weights are
            known = dataclasses.replace(known, sign=self.stated.sign)
        return Facts(
            known,
            self.rule,
            self.hold,
            is_ours=True,
            loss_falls_first=not self.stated,
            may_memorise=self.may_memorise,
            ordinary_from=0 if more.get("began_stuck") is not None else self.ordinary_from,
            prerequisites=self.prerequisites,
            **more,
        )

    def fitted_to(self, curves: Iterable[Curve]) -> "Plateau":
        """Fills in missing levels with the median level of the curves' plateaus."""
        if not self.is_fitted:
            return self
        facts = self.facts()
        facts = dataclasses.replace(facts, metric=dataclasses.replace(facts.metric, threshold=None))
        levels = []
        for curve in curves:
            level = classify(curve, facts).level
            if level is None:  # all that is known is its start
                level = self.levels.copy if self.stated else np.nan_to_num(curve["accuracy"][0])
            levels.append(self.stated.no_worse(level) if self.stated else level)
        if not levels:
            return self
        copy = float(np.median(levels))
        return dataclasses.replace(
            self, levels=dataclasses.replace(self.levels, copy=copy, shortcut=copy)
        )

    def unmet_prerequisite(self, record: Record) -> str | None:
        """Returns the first metric that is under its floor at this evaluation."""
        for metric, floor in self.prerequisites.items():
            if (record[metric] or 0) < floor:
                return metric
        return None

    def choose_checkpoint(
        self, curves: Mapping[int, Curve], saved: Iterable[tuple[int, int]], preferred: int
    ) -> tuple[int, int] | None:
        """Returns the (seed, update) among `saved` to branch from, if any is on the plateau.

        The preferred update comes first, then earlier ones from the latest, then later ones.
        At each update the lowest seed wins.
        """
        for seed, update in sorted(
            saved, key=lambda s: (s[1] > preferred, abs(s[1] - preferred), s[0])
        ):
            standing = classify(curves[seed].until(update), self.facts())
            if standing.checkpoint_state == RunState.ON_PLATEAU:
                return seed, update
        return None


def copy_range(levels: Levels, rule: PlateauRule, noise: float = 0) -> dict[str, Any]:
    """Returns the `Facts` of a copy level: it, and the accuracies that sampling error allows."""

    def margin(level: float) -> float:
        least = 1 / (levels.questions + 1)  # at a level of 0, one right answer is no sign
        level = min(max(level, least), 1 - least)
        return rule.standard_errors * max(noise, math.sqrt(level * (1 - level) / levels.questions))

    top = max(levels.copy, levels.shortcut)
    return {
        "copy_level": levels.copy,
        "floor": levels.copy - margin(levels.copy),
        "ceiling": top + margin(top),
    }
