"""The settings that say how long runs last, how often they are evaluated, and when they stop."""

import dataclasses
from typing import Literal

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError
from plateau_jax.verdict.curves import TRAINING, Curve
from plateau_jax.verdict.legs import Leg, leg_toward
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.rules import Rules

MOST_UPDATES = 100_000_000  # several of these must add up within an int32
MOST_BRANCHES = 1024
MOST_INPUT_BYTES = 2 * 10**9  # of all logs, or of unpacked rows


@dataclasses.dataclass(frozen=True)
class Evaluation(Settings):
    """How a run is evaluated.

    Attributes:
        every: The updates between two evaluations.
        rows: How many fixed rows each evaluation scores.
        hold: How many evaluations in a row must be past the threshold to make a takeoff.
    """

    every: int = setting(250, at_least=1, at_most=MOST_UPDATES)
    rows: int = setting(512, at_least=1, at_most=65_536)
    hold: int = setting(Rules.hold, at_least=1, at_most=1000)


@dataclasses.dataclass(frozen=True)
class Baseline(Settings):
    """Training from scratch.

    Attributes:
        seeds: One run is trained for each.
        updates: The length of each run.
        checkpoint_every: The updates between two checkpoints.
        branch_at: The update that a test prefers to branch from.
    """

    seeds: tuple[int, ...] = setting((1, 2, 3), at_least=0, at_most=2**31 - 1)
    updates: int = setting(10_000, at_least=1, at_most=MOST_UPDATES)
    checkpoint_every: int = setting(500, at_least=1, at_most=MOST_UPDATES)
    branch_at: int = setting(2000, at_least=1, at_most=MOST_UPDATES)

    def validate(self) -> None:
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise UsageError(f"seeds must list each seed once, as in 1,2,3, not {self.seeds}.")


@dataclasses.dataclass(frozen=True)
class EarlyCheck(Settings):
    """A seed stops at `update` unless `metric` has reached `floor` by then."""

    metric: str
    floor: float = setting(at_least=0, at_most=1)
    update: int = setting(at_least=1, at_most=MOST_UPDATES)


@dataclasses.dataclass(frozen=True)
class Branching(Settings):
    """A branch test's limits.

    Attributes:
        cap: The most updates of treatment.
        retention: Updates with the levers off afterwards. Zero skips the check.
        retention_floor: The accuracy that a treated branch must end at. For another metric, the
            share of the way from the stuck level to the goal.
        fresh_optimizer: Whether every branch, the controls included, restarts its optimizer's
            moments, as in the post. By default none does.
        usual_wait: About how long a control waits. Levers' default schedules are shares of it.
        stop: `finished` runs every branch to its end. `decided` stops an arm once no ending
            could change its outcome.
        keep_every: Keeps each branch's weights every so many updates, and at its takeoff. Zero
            keeps only the final ones.
        worthwhile: An arm reads as `no_gain` once its speed-up is shown to be at most this.
    """

    cap: int = setting(10_000, at_least=1, at_most=MOST_UPDATES)
    retention: int = setting(2000, at_least=0, at_most=MOST_UPDATES)
    retention_floor: float = setting(Rules.retention_floor, at_least=0, at_most=1)
    fresh_optimizer: bool | None = None
    usual_wait: int = setting(5000, at_least=1, at_most=MOST_UPDATES)
    stop: Literal["finished", "decided"] = "finished"
    keep_every: int = setting(0, at_least=0, at_most=MOST_UPDATES, added=True)
    worthwhile: float = setting(Rules.worthwhile, at_least=1, added=True)

    # Internal: the rules that follow.

    def rules(self, metric: Metric, evaluation: Evaluation) -> Rules:
        return Rules(
            metric,
            hold=evaluation.hold,
            every=evaluation.every,
            cap=self.cap,
            retention=self.retention,
            retention_floor=self.retention_floor,
            stops_when_decided=self.stop == "decided",
            worthwhile=self.worthwhile,
        )


def training_leg(
    curve: Curve, every: int, length: int, check: EarlyCheck | None = None
) -> Leg | None:
    """Returns what a run from scratch does next. It goes to its length, takeoff or not."""
    if has_missed(curve, check):
        return None
    return leg_toward(curve, TRAINING, every, length, length)


def has_missed(curve: Curve, check: EarlyCheck | None) -> bool:
    """Says whether a run has come to the early check's update without ever reaching its floor."""
    if check is None or curve.diverged or check.update not in curve.updates:
        return False
    return not (curve.until(check.update)[check.metric] >= check.floor).any()
