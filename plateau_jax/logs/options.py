"""How logs are to be read and judged. Whatever is None is inferred, or asked for."""

import dataclasses
from typing import Any, Self

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError
from plateau_jax.run_folder import RunFolder


@dataclasses.dataclass(frozen=True)
class LogOptions(Settings):
    """`pj.judge` documents the fields."""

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

    def require_for_takeoffs(self) -> None:
        """Refuses the flags that only curves can use."""
        for name in ("metric", "percent", "hold", "retention", "retention_from"):
            if getattr(self, name) is not None:
                raise UsageError(
                    f"--{name} is for curves, and this is a table of takeoff times. Leave it out."
                )

    def beside(self, own_run: RunFolder | None) -> Self:
        """Our own `metrics.jsonl` is judged by the rules that its folder records."""
        if own_run is None:
            return self
        config, result = own_run.require_config(), own_run.result() or {}
        recorded: dict[str, Any] = {"copy_level": result.get("copy_level")}
        if config["job"]["kind"] == "branch_test":
            recorded["branch_at"] = 0
            for path in ("evaluation.hold", "test.cap", "test.retention_floor"):
                recorded[path.partition(".")[2]] = config["experiment"][path]
            if result:  # some tasks set it from the checkpoint's accuracy
                recorded["copy_level"] = 2 * result["threshold"] - 1
        elif config["job"]["kind"] == "judge":
            rules = ("hold", "cap", "retention_floor", "control")
            recorded |= {name: config["job"][name] for name in rules} | {"branch_at": 0}
        missing = {name: value for name, value in recorded.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)
