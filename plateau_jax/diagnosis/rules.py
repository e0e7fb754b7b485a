"""The method's settings."""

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
class PlateauRule(Settings):
    """When a curve counts as stuck.

    Attributes:
        window: How many evaluations in a row make a flat stretch.
        least_fall: The share of its first value that the loss must have shed.
        flatness: The most that the loss moves in a flat stretch, as a share of its fall.
        standard_errors: The sampling error allowed around the copy and shortcut levels.
        solved: Accuracy that stalls under this, and above the plateau, is a second level.
        memorising_gap: How far under the best evaluation loss, as a share of the first, the
            training loss of a run that memorises is.
    """

    window: int = setting(3, at_least=2)
    least_fall: float = setting(0.05, above=0, at_most=1)
    flatness: float = setting(0.05, above=0, at_most=1)
    standard_errors: float = setting(3.0, at_least=0)
    solved: float = setting(0.95, above=0, at_most=1)
    memorising_gap: float = setting(0.1, above=0)


@dataclasses.dataclass(frozen=True)
class ReadRule(Settings):
    """How checkpoints are read, and when a half counts as working.

    Attributes:
        questions: How many of each kind are reported. Half as many more choose the layer and head.
        ready: A forced lead, in logits, or a preference, in nats, that shows a half to be ready.
        moving: The rise in either that shows it to be moving.
        tolerance: How far a control may be off, as a share of the forced lead.
        least_slack: How far it may be off in any case, in logits.
    """

    questions: int = setting(256, at_least=8, at_most=16_384)
    ready: float = setting(1.0, above=0)
    moving: float = setting(0.5, above=0)
    tolerance: float = setting(1 / 3, at_least=0)
    least_slack: float = setting(0.25, at_least=0)


@dataclasses.dataclass(frozen=True)
class DiagnosisRules(Settings):
    """The thresholds that a diagnosis lets you change."""

    plateau: PlateauRule = dataclasses.field(default_factory=PlateauRule)
    reads: ReadRule = dataclasses.field(default_factory=ReadRule)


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
