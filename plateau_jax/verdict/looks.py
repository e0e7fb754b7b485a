"""Holm's method over a test's arms, and the looks of a test across seeds.

A test from one checkpoint has one look. Only a search's confirmation has `ORDER_LOOKS`, and takes
more data orders just as other tests take more seeds. Across seeds, each seed gives one start, with
a control and a branch for each arm, all on `order_of(seed)`. A source of curves runs such a test
like this:

1. Its `Setup.starts` lists the seeds so far, in the order in which they were taken, and each
   `BranchId` has its `seed`. `Setup.looks` is `LOOKS` if it can get as many seeds as it needs, and
   None if they are fixed. Fixed seeds get one look, and must be at least `fewest_seeds(arms)`.
2. Each branch runs by `source.rules_of(branch)`, which has its own seed's threshold.
3. Before any branch, and whenever all have ended, `next_look` says which arms need more seeds.
4. Once none does, or no stuck seed is left, `conclude` gives the result.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plateau_jax.verdict.comparison import OFF_PLATEAU, Comparison, Decision
from plateau_jax.verdict.results import Outcome, Reading, RunState
from plateau_jax.verdict.rules import ALPHA, fewest_pairs
from plateau_jax.verdict.source import Source

LOOKS = (6, 12, 18)
ORDER_LOOKS = (4, 8, 12)  # four orders are the fewest whose p can be under a third of ALPHA
MOST_SEEDS = 48  # that are tried in search of stuck ones
_ORDERS_FROM = 1000  # so that a screen's own branches never count again when an arm is confirmed


class Look(NamedTuple):
    """The last look that was taken at an arm."""

    comparison: Comparison  # on the seeds that it saw
    decision: Decision
    level: float  # of each end of its interval
    p_family: float  # its p, allowing for the other arms and the other looks

    @property
    def is_decided(self) -> bool:
        """Whether more seeds could not help."""
        is_clear = self.decision.reading != Reading.UNCLEAR
        return is_clear or self.decision.outcome == Outcome.FAIL or bool(self.comparison.obstacle)


class NextLook(NamedTuple):
    """What a test needs for its next look."""

    draws: int  # seeds or data orders, in all
    arms: Sequence[str]


def order_of(seed: int) -> int:
    """Returns the data order of a seed's branches."""
    return _ORDERS_FROM + seed


def fewest_seeds(arms: int, looks: int = 1) -> int:
    """Returns how many seeds it takes for any of so many arms to be able to pass."""
    return fewest_pairs(ALPHA / arms / looks)


def useful_looks(arms: int, looks: Sequence[int] = LOOKS) -> list[int]:
    """Returns the numbers of seeds to look at. A look at which no arm could pass is skipped."""
    return [seeds for seeds in looks if seeds >= fewest_seeds(arms, len(looks))]


def least_certain(states: Sequence[RunState]) -> RunState:
    """Returns the state that stands for several starts: one off the plateau, or else unknown."""
    off_plateau = [state for state in states if state in OFF_PLATEAU]
    if off_plateau:
        return off_plateau[0]
    return states[0] if states and RunState.UNKNOWN not in states else RunState.UNKNOWN


def next_look(source: Source) -> NextLook | None:
    """Returns the next look that could decide an arm, or None if the test has had its last."""
    taken = len(source.draws)
    looks = take_looks(source) if taken else {}
    going = [arm for arm in source.setup.arms if not (arm in looks and looks[arm].is_decided)]
    later = [draws for draws in _useful_looks(source) if draws > taken]
    return NextLook(later[0], going) if going and later and source.setup.looks else None


def take_looks(source: Source) -> dict[str, Look]:
    """Replays the looks in turn, each with the arms that no earlier one decided."""
    setup = source.setup
    taken = len(source.draws)
    # Each look, and each of several branch points, has an equal share of ALPHA.
    shares = len(setup.looks or [taken]) * (setup.branch_points or 1)
    looks: dict[str, Look] = {}
    p_values: dict[str, float] = {}
    for draws in sorted({min(planned, taken) for planned in _useful_looks(source)}):
        then = source.first_draws(draws) if draws < taken else source
        going = [arm for arm in setup.arms if not (arm in looks and looks[arm].is_decided)]
        comparisons = {arm: Comparison(arm, then) for arm in going}
        p_values |= {arm: comparison.p for arm, comparison in comparisons.items()}
        corrected = holm(p_values, ALPHA / shares)
        for arm, comparison in comparisons.items():
            level, adjusted = corrected[arm]
            p_family = min(1.0, shares * adjusted)
            level = level if setup.starts or setup.looks else ALPHA  # or only a pass is corrected
            decision = comparison.decide(level, is_sooner=round(p_family, 12) <= ALPHA)
            looks[arm] = Look(comparison, decision, level, p_family)
            # An arm that helps leaves the family, as in Holm's method. Any other stays in it.
            p_values[arm] = 0.0 if decision.reading == Reading.HELPS else 1.0
    return looks


def holm(p_values: Mapping[str, float], level: float) -> dict[str, tuple[float, float]]:
    """Returns the level that Holm's method holds each p to, and the adjusted p."""
    found = {}
    unrejected = len(p_values)
    adjusted = 0.0
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        adjusted = max(adjusted, min(1.0, (len(p_values) - rank) * p_values[name]))
        own_level = level / unrejected
        found[name] = own_level, adjusted
        if p_values[name] <= own_level:
            unrejected -= 1
    return found


def _useful_looks(source: Source) -> list[int]:
    """Returns the numbers of seeds or data orders at which this test looks."""
    setup = source.setup
    if setup.looks and setup.starts is not None:
        return useful_looks(len(setup.arms), setup.looks)
    return list(setup.looks or [len(source.draws)])
