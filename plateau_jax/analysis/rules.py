"""The settings of the method, as opposed to those of a task or a model."""

import dataclasses
from typing import Literal, NamedTuple

from plateau_jax.analysis.curves import Curve, find_takeoff
from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError

MOST_UPDATES = 100_000_000  # several of these must add up within an int32
MOST_BRANCHES = 1024
MOST_ORDERS = 100  # of one arm, for the exact p
MOST_INPUT_BYTES = 2 * 10**9  # of all logs, or of unpacked rows


@dataclasses.dataclass(frozen=True)
class Evaluation(Settings):
    """Every `every` updates, on `rows` fixed rows. Takeoff needs `hold` good ones in a row."""

    every: int = setting(250, at_least=1, at_most=MOST_UPDATES)
    rows: int = setting(512, at_least=1, at_most=65_536)
    hold: int = setting(3, at_least=1, at_most=1000)


@dataclasses.dataclass(frozen=True)
class Baseline(Settings):
    """Training from scratch, and the update that a test prefers to branch from."""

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
        retention_floor: The accuracy that a treated branch must end at.
        fresh_optimizer: Whether every branch restarts its optimizer. None means yes if any arm
            changes the optimizer.
        usual_wait: About how long a control waits. Levers' default schedules are shares of it.
        stop: `finished` runs every branch to its end. `decided` stops an arm once no ending
            could change its outcome.
    """

    cap: int = setting(10_000, at_least=1, at_most=MOST_UPDATES)
    retention: int = setting(2000, at_least=0, at_most=MOST_UPDATES)
    retention_floor: float = setting(0.95, at_least=0, at_most=1)
    fresh_optimizer: bool | None = None
    usual_wait: int = setting(5000, at_least=1, at_most=MOST_UPDATES)
    stop: Literal["finished", "decided"] = "finished"


TRAINING, TREATMENT, RETENTION = "training", "treatment", "retention"


class Leg(NamedTuple):
    """The stretch up to a branch's next evaluation."""

    phase: str
    until: int
    latest_end: int  # if nothing ends the branch sooner; for the ETA


def training_leg(
    curve: Curve, every: int, length: int, check: EarlyCheck | None = None
) -> Leg | None:
    """A run from scratch goes to its length, takeoff or not. None means that it has ended."""
    return None if has_missed(curve, check) else _leg(curve, TRAINING, every, length, length)


def has_missed(curve: Curve, check: EarlyCheck | None) -> bool:
    """Whether the curve has come to the check's update and never reached its floor."""
    if check is None or curve.diverged or check.update not in curve.updates:
        return False
    return not (curve.until(check.update)[check.metric] >= check.floor).any()


@dataclasses.dataclass(frozen=True)
class Phases:
    """Treatment until a confirmed takeoff or the cap, then retention. Controls get the same."""

    threshold: float
    evaluation: Evaluation
    test: Branching

    def treatment_end(self, curve: Curve) -> int | None:
        """The update at which the levers go off, once the curve has reached it."""
        streak = 0
        for update, accuracy in zip(curve.updates, curve["accuracy"], strict=True):
            streak = streak + 1 if accuracy > self.threshold else 0
            # A streak that is open at the cap runs until it is confirmed or broken.
            if streak == self.evaluation.hold or (streak == 0 and update >= self.test.cap):
                return int(update)
        return None

    def takeoff(self, curve: Curve) -> int | None:
        """The confirmed takeoff. A rise during retention is none."""
        end = self.treatment_end(curve)
        if end is None:
            return None
        return find_takeoff(curve.until(end), self.threshold, self.evaluation.hold)

    def waited(self, curve: Curve) -> int:
        """The takeoff, or with none, the update that it cannot come before."""
        if (takeoff := self.takeoff(curve)) is not None:
            return takeoff
        treatment = curve.until(self.treatment_end(curve) or self.test.cap)
        low = treatment.updates[~(treatment["accuracy"] > self.threshold)]
        return int(low.max(initial=0))

    def fall(self, curve: Curve) -> int | None:
        """The first evaluation after takeoff that is not above the threshold."""
        takeoff = self.takeoff(curve)
        if takeoff is None:
            return None
        fallen = curve.updates[(curve.updates > takeoff) & (curve["accuracy"] <= self.threshold)]
        return int(fallen[0]) if fallen.size else None

    def next_leg(self, curve: Curve) -> Leg | None:
        """None means that the branch has ended."""
        every, cap, retention = self.evaluation.every, self.test.cap, self.test.retention
        end = self.treatment_end(curve)
        if end is not None:
            return _leg(curve, RETENTION, every, end + retention, end + retention)
        now = curve.records[-1]["update"] if curve else 0
        stop = cap if now < cap else now + every
        return _leg(curve, TREATMENT, every, stop, stop + retention)


def _leg(curve: Curve, phase: str, every: int, stop: int, latest_end: int) -> Leg | None:
    if not curve:
        return Leg(phase, 0, latest_end)
    now = curve.records[-1]["update"]
    if curve.diverged or now >= stop:
        return None
    return Leg(phase, min(stop, (now // every + 1) * every), latest_end)
