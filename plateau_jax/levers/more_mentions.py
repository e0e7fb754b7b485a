"""More mentions: longer documents that name each entity more often."""

import dataclasses
from typing import Self, cast

from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import Check, Evidence
from plateau_jax.levers.base import Lever
from plateau_jax.levers.rows import answers_per_row, tokens_per_row
from plateau_jax.tasks.base import Task
from plateau_jax.tasks.graded import Graded


@dataclasses.dataclass(frozen=True)
class MoreMentions(Lever):
    """Longer documents, with more `mentions`: by default, twice the ordinary number."""

    name = "more_mentions"
    tasks = ("graded",)
    measures = (answers_per_row, tokens_per_row)

    mentions: int | None = setting(None, static=True)

    def resolve(self, experiment: Experiment) -> Self:
        ordinary = cast(Graded, experiment.task).mentions
        mentions = 2 * ordinary if self.mentions is None else self.mentions
        if mentions <= ordinary:
            raise UsageError(f"mentions must be above the ordinary {ordinary}, not {mentions}.")
        return dataclasses.replace(self, mentions=mentions)

    def reshape(self, task: Task) -> Task:
        return dataclasses.replace(cast(Graded, task), mentions=cast(int, self.mentions))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        mentions = evidence.near(answers_per_row, cast(int, self.mentions), 1e-3)
        return [mentions, evidence.report(tokens_per_row)]
