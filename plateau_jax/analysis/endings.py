"""How a branch ended, and how far apart two arms' endings are."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True)
class BranchResult:
    """How one branch ended. Updates count from the branch point.

    Attributes:
        final: The accuracy at its last evaluation; None if it diverged.
        fell_at: The first evaluation after takeoff that was not above the threshold.
        waited: The takeoff, or with none, the update that it cannot have come before.
        tokens: How many it had trained on by `waited`, if that is known.
        stopped_in: `treatment` or `retention`, if `--stop=decided` cut it short there.
        earliest: The soonest that it can have taken off, if a log from elsewhere leaves `doubt`.
        copy_of: The order that it merely repeats. It then counts for nothing.
        still_in_wait, still_in_retention: How many updates there moved no weight, as at rate 0.
        not_delivered, no_test: What its arm's verdict found, so that a table of branches has it.
    """

    arm: str
    order: int
    takeoff: int | None
    final: float | None
    status: str
    fell_at: int | None = None
    waited: int = 0
    tokens: int | None = None
    stopped_in: str | None = None
    earliest: int | None = None
    doubt: str | None = None
    copy_of: int | None = None
    still_in_wait: int = 0
    still_in_retention: int = 0
    not_delivered: str | None = None
    no_test: str | None = None

    @property
    def time(self) -> float:
        """The takeoff, for ranking: with none, it comes last."""
        return math.inf if self.takeoff is None else self.takeoff

    @property
    def soonest(self) -> float:
        """The same, with any doubt resolved in its favour."""
        return self.time if self.earliest is None else self.earliest


Side = Sequence[BranchResult]


class Bounds(NamedTuple):
    """A range, whose ends are equal where the figure is known. None is no bound."""

    low: float | None
    high: float | None


@dataclasses.dataclass(frozen=True)
class Gain:
    """The control's median wait for takeoff against the arm's.

    Attributes:
        updates: Their difference, which is positive if the arm is sooner.
        ratio: The control's over the arm's.
        tokens, token_ratio: The same, with the wait counted in tokens trained on.
    """

    updates: Bounds
    ratio: Bounds
    tokens: Bounds
    token_ratio: Bounds


@dataclasses.dataclass(frozen=True)
class Finals:
    """The range of each side's end accuracies, and whether the two do not overlap."""

    treated: Bounds
    control: Bounds
    separated: bool


def as_counted(treated: Side, control: Side) -> tuple[Side, Side]:
    """The two sides with each run once, and with no control waiting while it stood still."""

    def trained(branch: BranchResult) -> BranchResult:
        if not branch.still_in_wait:
            return branch
        waited = _waited(branch) - branch.still_in_wait
        changes: dict[str, Any] = {"waited": waited, "still_in_wait": 0}
        changes["tokens"] = branch.tokens and branch.tokens * waited // _waited(branch)
        if branch.takeoff is None:
            changes["earliest"] = waited + 1
            changes["doubt"] = f"stood still after {waited:,} updates of training"
        else:
            changes["takeoff"] = waited
            changes["earliest"] = branch.earliest and max(0, branch.earliest - branch.still_in_wait)
        return dataclasses.replace(branch, **changes)

    treated, control = ([b for b in side if b.copy_of is None] for side in (treated, control))
    return treated, [trained(branch) for branch in control]


def measure_gain(treated: Side, control: Side) -> Gain:
    def compare(wait: Callable[[BranchResult], float]) -> tuple[Bounds, Bounds]:
        (our_least, our_most), (least, most) = (_median(s, wait) for s in (treated, control))
        ratios = (
            least / our_most if our_most else math.inf,
            most / our_least if our_least else math.inf,
        )
        return _bounds(least - our_most, most - our_least), _bounds(*ratios)

    if any(branch.tokens is None for branch in (*treated, *control)):
        return Gain(*compare(_waited), Bounds(None, None), Bounds(None, None))
    return Gain(*compare(_waited), *compare(lambda branch: branch.tokens or 0))


def caution(gain: Gain, limits: Mapping[str, float], *, is_sooner: bool) -> tuple[str, ...]:
    """A note for each named limit that the gain is, or may be, within."""
    (low, high), notes = gain.updates, []
    for name, limit in limits.items():
        if low is not None and high is not None and -limit <= low <= high <= limit:
            notes.append(f"The gain is within {name}, {limit:,.0f} updates.")
        elif is_sooner and (low is None or low <= limit):
            notes.append(f"The gain may be within {name}, {limit:,.0f} updates.")
    return tuple(notes)


def median_wait(side: Side) -> tuple[float, float]:
    """The least and the most that the median takeoff can be."""
    return _median(side, _waited)


def compare_finals(treated: Side, control: Side) -> Finals | None:
    """None if a branch diverged or was cut short, since its end is then unknown."""
    if any(branch.final is None or branch.stopped_in for branch in (*treated, *control)):
        return None
    ours, theirs = ([branch.final or 0.0 for branch in side] for side in (treated, control))
    separated = min(ours) > max(theirs) or max(ours) < min(theirs)
    return Finals(Bounds(min(ours), max(ours)), Bounds(min(theirs), max(theirs)), separated)


def rerun_spread(rerun: Side, control: Side) -> float:
    """The most that a rerun is known to have moved the takeoff of one data order."""
    # Where one has no takeoff, only what it waited beyond the other is known.
    return max(
        max(_waited(one) - other.time, _waited(other) - one.time, 0)
        for one, other in zip(rerun, control, strict=True)
    )


def _waited(branch: BranchResult) -> int:
    return branch.waited if branch.takeoff is None else branch.takeoff


def _median(side: Side, wait: Callable[[BranchResult], float]) -> tuple[float, float]:
    most = (math.inf if branch.takeoff is None else wait(branch) for branch in side)
    return statistics.median(map(wait, side)), statistics.median(most)


def _bounds(low: float, high: float) -> Bounds:
    return Bounds(*(end if math.isfinite(end) else None for end in (low, high)))
