"""The settings of the method, as opposed to those of a task or a model."""

import dataclasses
from typing import Literal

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
