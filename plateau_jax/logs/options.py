"""What a caller may state about their logs."""

import dataclasses

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError, spell_argument


@dataclasses.dataclass(frozen=True)
class LogOptions(Settings):
    """How to read and judge logs. `pj.judge` documents the fields."""

    metric: str | None = None
    step: str | None = None
    name_pattern: str | None = None
    percent: bool | None = None
    copy_level: float | None = setting(None, at_least=0, at_most=0.99)
    hold: int | None = setting(None, at_least=1, at_most=1000)
    control: str | None = None
    branch_at: int | None = setting(None, at_least=0)
    cap: int | None = setting(None, at_least=1)
    retention: int | None = setting(None, at_least=0)
    retention_from: int | None = setting(None, at_least=0)
    retention_floor: float | None = setting(None, at_least=0, at_most=1)
    goal: float | None = setting(None, added=True)
    threshold: float | None = setting(None, added=True)
    stuck: float | None = setting(None, added=True)  # never typed: what a run of ours recorded
    pattern: str | None = setting(None, added=True)

    def require_for_takeoffs(self) -> None:
        """Refuses the options that only apply to curves."""
        for_curves = ("metric", "goal", "threshold", "percent", "hold")
        for name in (*for_curves, "retention", "retention_from"):
            if getattr(self, name) is not None:
                raise UsageError(
                    f"{spell_argument(name)} is for curves, and this is a table of takeoff times. "
                    "Leave it out."
                )
