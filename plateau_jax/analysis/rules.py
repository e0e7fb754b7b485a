"""The method's settings, and the rules of a test that follow from them."""

import dataclasses
import math
from typing import Literal, NamedTuple

from plateau_jax.analysis.curves import RETENTION, TRAINING, TREATMENT, Curve
from plateau_jax.analysis.metric import SHARE_RETAINED, Metric
from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError

ALPHA = 0.05  # the largest p that passes
FEWEST_BRANCHES = 3  # with fewer on both sides, p cannot reach ALPHA
FEWEST_PAIRS = 6  # shared orders, from which on the paired test replaces the rank sum
BRANCHES_PER_MISS = 5  # one treated branch in so many may miss the retention check
MOST_UPDATES = 100_000_000  # several of these must add up within an int32
MOST_BRANCHES = 1024
MOST_ORDERS = 100  # of one arm, for the exact p
MOST_INPUT_BYTES = 2 * 10**9  # of all logs, or of unpacked rows


def seeds_to_reach(level: float = ALPHA) -> int:
    """Returns how many seeds it takes for the paired p to be able to reach this level."""
    return math.ceil(math.log2(1 / level))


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
    hold: int = setting(3, at_least=1, at_most=1000)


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
        fresh_optimizer: Whether every branch restarts its optimizer. None means yes if any arm
            changes the optimizer.
        usual_wait: About how long a control waits. Levers' default schedules are shares of it.
        stop: `finished` runs every branch to its end. `decided` stops an arm once no ending
            could change its outcome.
        keep_every: Keeps each branch's weights every so many updates, and at its takeoff. Zero
            keeps only the final ones.
        worthwhile: An arm reads as `no_gain` once its speed-up is shown to be at most this.
    """

    cap: int = setting(10_000, at_least=1, at_most=MOST_UPDATES)
    retention: int = setting(2000, at_least=0, at_most=MOST_UPDATES)
    retention_floor: float = setting(0.95, at_least=0, at_most=1)
    fresh_optimizer: bool | None = None
    usual_wait: int = setting(5000, at_least=1, at_most=MOST_UPDATES)
    stop: Literal["finished", "decided"] = "finished"
    keep_every: int = setting(0, at_least=0, at_most=MOST_UPDATES, added=True)
    worthwhile: float = setting(1.25, at_least=1, added=True)


def usual_floor(metric: Metric) -> float:
    """Returns the default `retention_floor` for this metric."""
    return Branching.retention_floor if metric.is_accuracy else SHARE_RETAINED


class Leg(NamedTuple):
    """What a branch does next: it trains in this phase until its next evaluation."""

    phase: str
    until: int
    latest_end: int  # if nothing ends the branch sooner; for the ETA


@dataclasses.dataclass(frozen=True)
class Rules:
    """The rules of one test, wherever its curves come from. They hold for the controls too.

    A branch is treated until a confirmed takeoff or the cap. Then its levers go off for the
    retention check.

    Attributes:
        metric: What decides takeoff.
        hold: How many evaluations in a row past the threshold make a takeoff.
        every: The updates between evaluations. None if another loop chose when to evaluate.
        cap: A takeoff must start by this update.
        retention: The length of the retention check: 0 for none, and None if it is unknown.
        retention_floor: What a treated branch must end at, as `Metric.level` reads it.
        stops_when_decided: Whether an arm ends once nothing can change its outcome.
        accumulates: How many updates make one step of the optimizer.
        worthwhile: The largest speed-up that reads as no gain.
    """

    metric: Metric
    hold: int = Evaluation.hold
    every: int | None = None
    cap: float = math.inf
    retention: int | None = None
    retention_floor: float = Branching.retention_floor
    stops_when_decided: bool = False
    accumulates: int = 1
    worthwhile: float = Branching.worthwhile

    @classmethod
    def from_settings(
        cls, metric: Metric, evaluation: Evaluation, test: Branching, accumulates: int = 1
    ) -> "Rules":
        """Returns the rules of a test that we run."""
        return cls(
            metric,
            hold=evaluation.hold,
            every=evaluation.every,
            cap=test.cap,
            retention=test.retention,
            retention_floor=test.retention_floor,
            stops_when_decided=test.stop == "decided",
            accumulates=accumulates,
            worthwhile=test.worthwhile,
        )

    def treatment_end(self, curve: Curve) -> int | None:
        """Returns the update at which the levers go off, or None if that is still to come."""
        streak = 0
        for update, is_past in zip(curve.updates, self.metric.is_past(curve), strict=True):
            streak = streak + 1 if is_past else 0
            # A streak that is open at the cap runs until it is confirmed or broken.
            if streak == self.hold or (streak == 0 and update >= self.cap):
                return int(update)
        return None

    def next_leg(self, curve: Curve) -> Leg | None:
        """Returns what a branch does next, or None if it has ended.

        This depends on the curve alone, so a resumed test does what an unbroken one would.
        """
        if self.every is None:
            return None  # we cannot continue another loop's branch
        retention = self.retention or 0
        end = self.treatment_end(curve)
        if end is not None:
            return _leg(curve, RETENTION, self.every, end + retention, end + retention)
        now = curve.records[-1]["update"] if curve else 0
        stop = int(self.cap) if now < self.cap else now + self.every
        return _leg(curve, TREATMENT, self.every, stop, stop + retention)


def training_leg(
    curve: Curve, every: int, length: int, check: EarlyCheck | None = None
) -> Leg | None:
    """Returns what a run from scratch does next. It goes to its length, takeoff or not."""
    if has_missed(curve, check):
        return None
    return _leg(curve, TRAINING, every, length, length)


def has_missed(curve: Curve, check: EarlyCheck | None) -> bool:
    """Says whether a run has come to the early check's update without ever reaching its floor."""
    if check is None or curve.diverged or check.update not in curve.updates:
        return False
    return not (curve.until(check.update)[check.metric] >= check.floor).any()


def _leg(curve: Curve, phase: str, every: int, stop: int, latest_end: int) -> Leg | None:
    if not curve:
        return Leg(phase, 0, latest_end)  # the evaluation before any training
    now = curve.records[-1]["update"]
    if curve.diverged or now >= stop:
        return None
    next_on_grid = (now // every + 1) * every
    return Leg(phase, min(stop, next_on_grid), latest_end)
