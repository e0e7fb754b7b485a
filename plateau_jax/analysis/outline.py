"""The outline of a curve: where it is flat by its own jitter, and where it moves.

It assumes nothing about the task. Higher values are better, so a loss comes with its sign turned.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_BLOCK_SHARE = 0.04  # of the evaluations so far, which are averaged into one point
_NEIGHBOURS = 25  # points, over which the jitter is measured
_BAND = 2.0  # jitters, to either side of a flat stretch's level
_BAND_OF_WANDER = 1.5
_CLEAR = 3.0  # standard errors, which make a change more than chance
_LONG = 1 / 4  # of the steps until its end, which a stall lasts at least
_FEWEST_AT_THE_END = 4  # points of a stall that has not been seen to end
_FEWEST_BEFORE_A_RISE = 3
_ALL_ALONG = 1 / 16  # of the steps: a stall that began by then needs no bend before it
_BEND = 6.0  # how many times as fast a curve rose just before a stall
_LEAST_BEND = 2.0  # the same, before a stall that clearly creeps
_RISE_OVER_SPREAD = 3.0  # how many times its own spread a curve rises after a stall
_SHARE_OF_THE_RISE = 0.025  # that a stall may be off its level, beside the rise that ended it


class Stall(NamedTuple):
    """A long, flat stretch of a curve."""

    first: int  # step
    last: int
    level: float
    spread: float  # how far its values lie apart, or its jitter if that is more


@dataclasses.dataclass(frozen=True)
class Outline:
    """A curve as a few hundred points at most, without its spikes.

    Attributes:
        steps: The step of each point.
        values: Its value.
        jitter: The standard error of each value.
        slack: How far each value may be off a level, however smooth the curve is.
        creep: The gain at each doubling of the steps that a stall over most of a run may have.
    """

    steps: np.ndarray
    values: np.ndarray
    jitter: np.ndarray
    slack: np.ndarray
    creep: float

    @classmethod
    def of(cls, steps: np.ndarray, values: np.ndarray, slack: float, creep: float = 0) -> "Outline":
        """Outlines three evaluations or more. `slack` is a share of each value."""
        starts = _block_starts(len(values))
        sizes = np.diff(starts, append=len(values))
        # Averaging would smear a spike over its block, and a lone evaluation must keep its jitter.
        despiked = np.where(np.repeat(sizes, sizes) > 2, _running_median(values, 3), values)
        means = np.add.reduceat(despiked, starts) / sizes
        smooth = _running_median(means, 5 if len(means) >= 30 else 3)
        smooth[-1] = max(smooth[-2:])  # one bad evaluation at the end is a spike too
        middles = steps[starts + (sizes - 1) // 2]
        return cls(middles, smooth, _measure_jitter(means, sizes), slack * np.abs(smooth), creep)

    @property
    def now(self) -> float:
        """The level at the end."""
        return float(self.values[-1])

    @property
    def best(self) -> int:
        """The index of the best point."""
        return int(np.argmax(self.values))

    def at(self, step: float) -> float:
        return float(np.interp(step, self.steps, self.values))

    def is_clear(self, change: float, index: int) -> bool:
        """Says whether a change from the point at this index is too large to be jitter."""
        return bool(change > 2 * _CLEAR * max(self.jitter[index], self.jitter[-1]))

    def has_risen_since(self, share: float) -> bool:
        """Says whether the curve has clearly risen since this share of its steps."""
        start = min(int(np.searchsorted(self.steps, share * self.steps[-1])), len(self.steps) - 3)
        gain, error = self._trend(start)
        return gain > _CLEAR * error or self.is_clear(self.now - self.values[start], start)

    @functools.cached_property
    def flat_from(self) -> int:
        """The index at which the last flat stretch begins, however short it is."""
        band = np.fmax(_BAND * self.jitter, _BAND_OF_WANDER * self._wander)
        band[-max(2, len(band) // 20) :] *= 1.75  # the last blocks are short, and hardly smoothed
        band = np.fmax(band, self.slack)
        return len(self.values) - _count_level(self.values[::-1], band[::-1])

    @functools.cached_property
    def last_stall(self) -> Stall | None:
        """The stall in which the curve ends, if it does."""
        start, stop = self.flat_from, len(self.values)
        if stop - start < _FEWEST_AT_THE_END or not self._is_long(start, stop):
            return None
        first, last = self.steps[[start, -1]]
        if start > 0 and first > _ALL_ALONG * last:
            # A power law looks flat wherever its rise drowns in its jitter. But it has no bend:
            # each doubling of the steps gains nearly as much as the one before.
            gain, error = self._trend(start)
            pace = (max(gain, 0) + error) / math.log2(last / first)
            level = float(np.median(self.values[start:]))
            before = abs(level - self.at(first / 2))
            creeps = 2 * first <= last and pace <= self.creep
            goes_on_as_before = gain > 2 * error and before < _LEAST_BEND * pace
            if before < _BEND * pace and (goes_on_as_before or not creeps):
                return None
        return self._stall(start, stop)

    def earlier_stalls(self) -> Iterator[Stall]:
        """Yields, in order, the stalls that a clear rise followed."""
        rise = np.maximum.accumulate(self.values[::-1])[::-1] - self.values
        band = np.max([_BAND * self.jitter, self.slack, _SHARE_OF_THE_RISE * rise], axis=0)
        start = 0
        while start < len(self.values):
            stop = start + _count_level(self.values[start:], band[start:])
            if stop - start >= _FEWEST_BEFORE_A_RISE and self._is_long(start, stop):
                stall = self._stall(start, stop)
                if self._ends_in_a_rise(stall, stop):
                    yield stall
                    start = stop - 1
            start += 1

    @functools.cached_property
    def _wander(self) -> float:
        """How far the curve has lately been under its best so far.

        Noise that lingers over many evaluations looks smooth, but it goes both ways.
        """
        values = self.values[np.searchsorted(self.steps, self.steps[-1] / 3) :]
        return float(np.quantile(np.maximum.accumulate(values) - values, 0.75))

    def _ends_in_a_rise(self, stall: Stall, stop: int) -> bool:
        """Says whether the curve goes on to rise far, soon, and much faster than in the stall."""
        later = self.values[stop:]
        rise = later.max(initial=-math.inf) - stall.level
        if not self.is_clear(rise, stop - 1) or rise < 6 * self.slack[stop - 1]:
            return False
        if rise < _RISE_OVER_SPREAD * stall.spread:  # noise hid a steady rise
            return False
        midway = self.steps[stop + int(np.argmax(later > stall.level + rise / 2))]
        length, climb = stall.last - stall.first, midway - stall.last
        return bool(4 * length >= climb and rise / 2 / climb >= 4 * stall.spread / length)

    def _is_long(self, start: int, stop: int) -> bool:
        first, last = self.steps[[start, stop - 1]]
        return bool(last - first >= _LONG * last)

    def _stall(self, start: int, stop: int) -> Stall:
        values = self.values[start:stop]
        evenly = np.linspace(self.steps[start], self.steps[stop - 1], 101)
        level = np.median(np.interp(evenly, self.steps, self.values))
        spread = max(np.ptp(values), np.median(self.jitter[start:stop]))
        return Stall(int(self.steps[start]), int(self.steps[stop - 1]), float(level), float(spread))

    def _trend(self, start: int) -> tuple[float, float]:
        """Fits a line from this index on. Returns its whole rise, with a standard error."""
        steps = self.steps[start:].astype(float)
        weights = np.gradient(steps)
        offsets = steps - np.average(steps, weights=weights)
        shares = weights * offsets / np.sum(weights * offsets**2) * np.ptp(steps)
        gain = shares @ (self.values[start:] - self.values[start])
        return float(gain), float(np.linalg.norm(shares * self.jitter[start:]))


def noise_behind(changes: np.ndarray) -> float:
    """Estimates the standard deviation of noise on a level. A few large changes do not move it."""
    return float(np.median(np.abs(changes)) / 0.954) if len(changes) else 0.0


def _block_starts(count: int) -> np.ndarray:
    """Cuts a curve into blocks. They are short at both ends, where a change must not be missed."""
    starts = []
    index = 0
    while index < count:
        starts.append(index)
        index += max(1, min(int(_BLOCK_SHARE * index), (count - index) // 2))
    return np.array(starts)


def _running_median(values: np.ndarray, width: int) -> np.ndarray:
    """Removes spikes. A steady rise, a step and the two ends stay as they are."""
    padded = np.pad(values, width // 2, mode="edge")
    return np.asarray(np.median(sliding_window_view(padded, width), axis=1))


def _measure_jitter(means: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Estimates the standard error of each block's mean, from the blocks around it.

    A spike inflates one of the two estimates, and a sudden rise the other, so the lesser holds.
    The constants make each the standard deviation of normal noise.
    """
    scale = np.sqrt(sizes[1:-1])
    off_median = np.abs(means - _running_median(means, 3))[1:-1] * scale
    bends = np.abs(np.diff(means, 2)) * scale
    width = min(_NEIGHBOURS, len(bends))
    by_medians = sliding_window_view(off_median, width).mean(axis=1) / 0.564
    by_bends = np.quantile(sliding_window_view(bends, width), 0.75, axis=1) / 2.82
    jitter = np.minimum(by_medians, by_bends)
    missing = len(means) - len(jitter)
    return np.pad(jitter, (missing // 2, missing - missing // 2), mode="edge") / np.sqrt(sizes)


def _count_level(values: np.ndarray, band: np.ndarray) -> int:
    """Counts the values, from the first on, that all lie within their band of one level."""
    lowest = np.maximum.accumulate(values - band)
    highest = np.minimum.accumulate(values + band)
    return int(np.sum(lowest <= highest))
