"""The thresholds of a diagnosis."""

import dataclasses

from plateau_jax.config import Settings, setting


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
