"""Checks the arguments of `branch_loop`, and holds them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError
from plateau_jax.verdict.curves import CONTROL
from plateau_jax.verdict.looks import MOST_SEEDS, fewest_seeds
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.rules import MOST_ORDERS, Rules, fewest_orders
from plateau_jax.verdict.settings import Branching, Evaluation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(Settings):
    """The arguments of `branch_loop`, which documents them."""

    arms: tuple[str, ...]
    metric: Metric
    every: int
    cap: int
    retention: int
    hold: int
    copy_level: float | None
    retention_floor: float | None
    worthwhile: float
    orders: int | None = setting(at_least=1, at_most=MOST_ORDERS)
    first_order: int = setting(at_least=0, at_most=1_000_000_000)
    across: Literal["orders", "seeds"]
    seeds: tuple[int, ...] | None = setting(at_least=0, at_most=1_000_000_000)

    def validate(self) -> None:
        if not isinstance(self.metric, Metric):
            raise UsageError(
                f"metric must be a pj.Metric, as in pj.Metric('loss', goal=0.0), not "
                f"{self.metric!r}. Leave it out for a value that you report as `accuracy`."
            )
        if not (self.arms and all(self.arms)) or len({CONTROL, *self.arms}) <= len(self.arms):
            raise UsageError(
                f"arms must name each fix once, as in ['high_rate'], not {list(self.arms)}. "
                f"The {CONTROL} is added for you."
            )
        self._validate_level()
        self._validate_seeds()
        self.rules(self.copy_level)  # which checks the numbers

    def _validate_level(self) -> None:
        if self.copy_level is None:
            return
        if self.metric.is_accuracy and not 0 <= self.copy_level < 1:
            raise UsageError(
                f"copy_level is the stuck accuracy, from 0 to under 1, not {self.copy_level:g}."
            )
        if has_reached(self.metric, self.copy_level):
            raise UsageError(
                f"copy_level is the stuck {self.metric.name}, and {self.copy_level:g} is not short "
                f"of the goal, {self.metric.goal:g}. Check both."
            )

    def _validate_seeds(self) -> None:
        if self.across == "orders":
            if self.seeds is not None:
                raise UsageError("seeds are for a test across seeds. Pass across='seeds' too.")
            return
        if self.orders is not None or self.first_order != 1:
            raise UsageError(
                "Across seeds, each seed has one data order of its own. "
                "Leave orders and first_order out."
            )
        fewest = fewest_seeds(len(self.arms))
        if self.seeds is not None and not fewest <= len(set(self.seeds)) == len(self.seeds):
            raise UsageError(
                f"seeds must list {fewest} or more different seeds, each once, or no arm could "
                f"pass. It lists {list(self.seeds)}."
            )

    @property
    def order_numbers(self) -> Sequence[int]:
        """The data orders of a test from one checkpoint."""
        return range(
            self.first_order, self.first_order + (self.orders or fewest_orders(len(self.arms)))
        )

    @property
    def seeds_to_try(self) -> Sequence[int]:
        return self.seeds or range(1, MOST_SEEDS + 1)

    @property
    def most_updates(self) -> int:
        """The length of a branch whose takeoff starts at the cap."""
        return self.cap + (self.hold - 1) * self.every + self.retention

    def rules(self, stuck: float | None) -> Rules:
        """Returns the rules of a start with this stuck level."""
        floor = self.retention_floor
        if floor is None:
            floor = self.metric.usual_floor
        limits = Branching(self.cap, self.retention, floor, worthwhile=self.worthwhile)
        metric = dataclasses.replace(self.metric, stuck=stuck)
        return limits.rules(metric, Evaluation(self.every, hold=self.hold))

    def as_job(self) -> dict[str, Any]:
        """Returns what must be the same for a call to resume in an earlier one's folder."""
        job = {"kind": "branch_loop", **vars(self), "control": CONTROL}
        job["metric"] = self.metric.name
        job["goal"] = self.metric.goal if self.metric.is_stated else None
        job["retention_floor"] = self.rules(None).retention_floor
        job["orders"] = list(self.order_numbers) if self.across == "orders" else None
        del job["first_order"]
        return job


def has_reached(metric: Metric, value: float) -> bool:
    """Says whether a value is at the goal, or beyond it if the metric's name tells which way."""
    if metric.falls_by_name is None:
        return value == metric.goal
    return value <= metric.goal if metric.falls_by_name else value >= metric.goal
