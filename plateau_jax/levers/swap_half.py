"""One half of the lookup, handed over from later in the same run."""

import dataclasses
from typing import Literal, Self, cast

import jax

from plateau_jax.analysis.rules import MOST_UPDATES
from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.arguments import (
    REPLACES,
    Check,
    Departure,
    Evidence,
    Start,
    StartMeasure,
    mean,
)
from plateau_jax.levers.base import FROM_CHECKPOINT, Lever, share_of_wait
from plateau_jax.levers.weights import HALVES, difference, part_names, put, require_part, rms, take
from plateau_jax.models.base import Params


def _distance_of(part: str) -> StartMeasure:
    def distance(seen: Departure) -> jax.Array:
        """How far the part moved, in its own size."""
        old, new = (take(p, seen.experiment, part) for p in seen.params[:2])
        return rms(difference(new, old)) / rms(old)

    distance.__name__ = f"{part}_distance"
    return distance


_DISTANCES = {part: _distance_of(part) for part in (*HALVES, "all")}


@dataclasses.dataclass(frozen=True)
class SwapHalf(Lever):
    """Once, takes the `copy` half (V, O), the `match` half (Q, K) or `all` weights from the same
    seed's checkpoint at the update `at`. The optimizer's state stays.
    """

    name = "swap_half"
    commands = (FROM_CHECKPOINT,)
    examples = ("half=match/all",)
    stage = REPLACES
    start_measures = tuple(_DISTANCES.values())

    half: Literal["copy", "match", "all"] = setting("copy", static=True)
    at: int | None = setting(None, at_least=1, at_most=MOST_UPDATES, static=True)

    @property
    def borrows(self) -> int | None:
        return self.at

    def resolve(self, experiment: Experiment) -> Self:
        require_part(experiment, self.half)
        branch_at = experiment.baseline.branch_at
        at = self.at or experiment.next_checkpoint(branch_at + share_of_wait(experiment, 5 / 8))
        if at <= branch_at:
            raise UsageError(f"at must be after the branch point, update {branch_at}, not {at}.")
        return dataclasses.replace(self, at=at)

    def start(self, params: Params, at: Start) -> Params:
        return put(params, take(at.later[cast(int, self.at)], at.experiment, self.half))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        def moved(part: str) -> Check:
            distance = mean(_DISTANCES[part], evidence.treated)
            if self.half in (part, "all") or part == "all":
                return evidence.require(_DISTANCES[part], "above 0", distance > 0)
            return evidence.require(_DISTANCES[part], "0", distance == 0)

        return [moved(part) for part in _DISTANCES if part_names(experiment, part)]
