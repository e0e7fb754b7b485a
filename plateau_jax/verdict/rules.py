"""The rules of one test. A result stores them whole, so judging it again cannot differ."""

import dataclasses
import math

from plateau_jax.verdict.metric import ACCURACY_RETAINED, Metric

ALPHA = 0.05  # the significance level that all arms of a test share
FEWEST_BRANCHES = 3  # with fewer on both sides, p cannot reach ALPHA
FEWEST_PAIRS = 6  # shared orders, from which on the paired test replaces the rank sum
BRANCHES_PER_MISS = 5  # one treated branch in so many may miss the retention check
MOST_ORDERS = 100  # of one arm, for the exact p


@dataclasses.dataclass(frozen=True)
class Rules:
    """The rules of one test, wherever its curves come from.

    Attributes:
        metric: What decides takeoff, with its stuck level and its goal.
        hold: How many evaluations in a row make a takeoff, a fall, or a retention check.
        every: The updates between evaluations. None for logs, which we did not schedule.
        cap: A takeoff must start by this update. None for no limit.
        retention: The length of the retention check: 0 for none, and None if the logs say.
        retention_floor: The accuracy that a treated branch must end at. For another metric, the
            share of the range from the stuck level to the goal.
        stops_when_decided: Whether an arm ends once its outcome is known.
        worthwhile: The largest speed-up that reads as no gain.
    """

    metric: Metric
    hold: int = 3
    every: int | None = None
    cap: int | None = None
    retention: int | None = None
    retention_floor: float = ACCURACY_RETAINED
    stops_when_decided: bool = False
    worthwhile: float = 1.25

    # Internal: the same figures, as they are compared.

    @property
    def censoring_time(self) -> float:
        """The cap, or infinity with none."""
        return math.inf if self.cap is None else self.cap

    @property
    def last_update(self) -> float:
        """The update until which a branch that is short of the floor trains on."""
        return self.censoring_time + (self.retention or 0)

    @property
    def floor(self) -> float:
        """The retention floor in the metric's units, with the sign that makes higher better."""
        return self.metric.sign * self.metric.level(self.retention_floor)


def fewest_pairs(level: float = ALPHA) -> int:
    """Returns how many pairs it takes for the paired p to be able to reach this level."""
    return math.ceil(math.log2(1 / level))


def fewest_orders(arms: int) -> int:
    """Returns how many data orders it takes for one of so many arms to be able to pass."""
    for orders in range(FEWEST_BRANCHES, FEWEST_PAIRS):
        if math.comb(2 * orders, orders) * ALPHA >= arms:
            return orders
    return fewest_pairs(ALPHA / arms)
