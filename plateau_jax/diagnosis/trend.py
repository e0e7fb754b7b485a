"""The one definition of a flat curve. Higher values are better, so a loss comes negated."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_CREEP = 0.25  # of the distance left to the goal
_JUMP = 0.06  # of that distance: the latest values may lie so far above the level
_STEADY = 0.02  # of that distance, gained at each doubling of the steps
_FEWEST = 3  # evaluations in a median


@dataclasses.dataclass(frozen=True)
class Trend:
    """How a curve of finite values ends."""

    steps: np.ndarray
    values: np.ndarray

    def is_flat(self, distance_left: float, *, beyond_doubt: bool = False) -> bool:
        """Says whether the curve is too slow to cover this distance to its goal.

        A line through the last third is continued for as many steps as the run has had. The curve
        is flat if that covers under a quarter of the distance. A power law is that slow too, but
        unlike a plateau it has gained at every doubling of the steps.
        """
        if len(self.values) < _FEWEST:
            return False
        gain, error = self.gain
        is_fast = gain + (error if beyond_doubt else -error) > _CREEP * distance_left
        has_jumped = self.now - self.level > _JUMP * distance_left + self.noise
        least, gains = _STEADY * distance_left, self._gains_by_doubling
        # A straight line gained half as much at each doubling before.
        is_steady = (
            gain - 2 * error > least and (gains > least * 0.5 ** np.arange(len(gains))[::-1]).all()
        )
        return not (is_fast or has_jumped or is_steady)

    @functools.cached_property
    def level(self) -> float:
        """The median of the last third."""
        return float(np.median(self.values[self.late :]))

    @functools.cached_property
    def now(self) -> float:
        """The median of the latest evaluations, so that one spike does not count."""
        return float(np.median(self.values[-max(_FEWEST, len(self.values) // 50) :]))

    @functools.cached_property
    def noise(self) -> float:
        """The standard deviation of one evaluation in the last third."""
        return noise_of(
            self.values[min(self.late, max(len(self.values) - 10, len(self.values) // 4)) :]
        )

    @property
    def spread(self) -> float:
        """Like `noise`, but it also counts noise that lingers over many evaluations."""
        return max(
            self.noise, 1.5 * float(np.median(np.abs(self.values[self.late :] - self.level)))
        )

    @property
    def length(self) -> float:
        return float(self.steps[-1] - self.steps[0])

    @functools.cached_property
    def late(self) -> int:
        """The index at which the last third begins."""
        start = np.searchsorted(self.steps, (self.steps[0] + 2 * self.steps[-1]) / 3)
        return max(0, min(int(start), len(self.steps) - _FEWEST))

    @functools.cached_property
    def best(self) -> tuple[float, float]:
        """The best value that lasted for three evaluations, and its step."""
        held = sliding_window_view(self.values, min(_FEWEST, len(self.values))).min(axis=1)
        return float(held.max()), self.steps[held.argmax()].item()

    @property
    def flat_since(self) -> float:
        """The first step at which the curve was at its level."""
        late = self.values[self.late :]
        band = max(self.level - np.quantile(late, 0.1), abs(self.level - self.values[0]) / 20)
        return self.steps[np.argmax(np.abs(self.values - self.level) <= band + self.noise)].item()

    def history(self, fewest: int) -> Iterator["Trend"]:
        """Yields the curve as it stood at earlier evaluations, 4% apart, and as it stands now."""
        count = fewest
        while count < len(self.values):
            yield Trend(self.steps[:count], self.values[:count])
            count += max(1, count // 25)
        yield self

    @property
    def gain(self) -> tuple[float, float]:
        """What the line through the last third gains over the run's length, and its error."""
        steps, values = self.steps[self.late :], self.values[self.late :]
        half = len(values) // 2
        lengths = self.length / (steps[-half:].mean() - steps[:half].mean())
        rise = np.median(values[-half:]) - np.median(values[:half])
        return float(lengths * rise), float(lengths * self.noise * (2 / half) ** 0.5)

    @property
    def _gains_by_doubling(self) -> np.ndarray:
        """The gains between the medians of the last four doublings of the steps."""
        ends = self.steps[0] + self.length / np.array([16, 8, 4, 2, 1])
        edges = itertools.pairwise(np.searchsorted(self.steps, ends, side="right"))
        medians = [np.median(self.values[start:stop]) for start, stop in edges if start < stop]
        return np.diff(medians) if len(medians) > 1 else np.zeros(1)


def noise_of(*curves: np.ndarray) -> float:
    """Estimates the standard deviation of curves' noise. A trend or a drop hardly moves it."""
    bends = np.concatenate([np.diff(curve, 2) for curve in curves])
    return float(np.median(np.abs(bends)) / 1.65) if len(bends) else 0.0
