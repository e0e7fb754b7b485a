"""The post's toy model of a plateau: a product of two factors that both start small."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError
from plateau_jax.report import canvas

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STEPS_A_TIMESCALE = 20


@dataclasses.dataclass(frozen=True)
class TwoFactors(Settings):
    """Gradient flow on a product u = ab, toward `target` (s), as in Saxe et al. 2014.

        tau da/dt = b (s - ab) / 2        tau db/dt = a (s - ab) / 2

    Each factor learns at a speed set by the other, so two small factors make a plateau. With equal
    factors this is tau du/dt = u (s - u).

    Attributes:
        a: The first factor at time 0.
        b: The second factor at time 0.
        target: The value that the product is trained toward.
        tau: The time constant, which is one over the learning rate.

    Raises:
        UsageError: If a value is not above 0, or the product does not start under the target.

    Examples:
        >>> import plateau_jax as pj
        >>> round(pj.TwoFactors(a=0.01, b=0.01).wait(), 1)
        9.2
    """

    a: float = setting(0.01, above=0)
    b: float = setting(0.01, above=0)
    target: float = setting(1.0, above=0)
    tau: float = setting(1.0, above=0)

    def validate(self) -> None:
        if self.a * self.b >= self.target:
            raise UsageError(f"a * b must start under target={self.target}. Lower a or b.")

    def wait(self, share: float = 0.5) -> float:
        """Computes, in closed form, when the product reaches a share of the target.

        For small, equal factors and half the target it is about (tau / s) ln(s / u0).

        Args:
            share: The share of the target.

        Returns:
            The time, in the units of `tau`.

        Raises:
            UsageError: If the product starts above that share, or the share is 1 or more.
        """
        start = self.a * self.b
        s = self.target
        if not start <= share * s < s:
            raise UsageError(f"share must be at least {start / s:g} and under 1, not {share!r}.")
        # The flow conserves c = a^2 - b^2, so 2 tau du/dt = (s - u) sqrt(c^2 + 4 u^2).
        c = self.a**2 - self.b**2
        r = math.hypot(c, 2 * s)

        def integral(u: float) -> float:
            return math.log((c**2 + 4 * s * u + r * math.hypot(c, 2 * u)) / (s - u)) / r

        return 2 * self.tau * (integral(share * s) - integral(start))

    def simulate(self, times: npt.ArrayLike) -> np.ndarray:
        """Integrates the flow by fourth-order Runge-Kutta.

        Args:
            times: When to report the factors, in rising order.

        Returns:
            The factors a and b, as an array of shape `(2, len(times))`.

        Raises:
            UsageError: If a time is negative, not finite, or before the previous one.
        """
        gaps = np.diff(np.ravel(times).astype(float), prepend=0)
        if not (np.isfinite(gaps) & (gaps >= 0)).all():
            raise UsageError("times must be finite, start at 0 or later, and never fall.")

        def slope(factors: np.ndarray) -> np.ndarray:
            return factors[::-1] * (self.target - factors.prod()) / (2 * self.tau)

        timescale = self.tau / math.hypot(self.a**2 - self.b**2, 2 * self.target)
        now = np.array([self.a, self.b])
        path = []
        for gap in gaps:
            steps = max(1, math.ceil(_STEPS_A_TIMESCALE * gap / timescale))
            h = gap / steps
            for _ in range(steps):
                k1 = slope(now)
                k2 = slope(now + h / 2 * k1)
                k3 = slope(now + h / 2 * k2)
                k4 = slope(now + h * k3)
                now = now + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            path.append(now)
        return np.reshape(path, (-1, 2)).T

    def plot(self, larger_start: float = 100, faster_rate: float = 2, *, ax: Any = None) -> Figure:
        """Draws the product against time, beside one that starts larger and one that learns faster.

        Args:
            larger_start: How many times larger the second product starts.
            faster_rate: How many times faster the third product learns.
            ax: Matplotlib axes to draw on. Default: a new figure.

        Returns:
            A Matplotlib figure.

        Raises:
            UsageError: If a product would start at half the target or more, or an argument is not
                above 0.
        """
        most = self.target / (2 * self.a * self.b)
        if not (0 < larger_start < most and most > 1 and faster_rate > 0):
            raise UsageError(
                "Each product must start above 0 and under half the target, and faster_rate must "
                f"be above 0. Lower a and b, or keep larger_start under {most:g}."
            )
        scale = math.sqrt(larger_start)
        models = {
            "as given": self,
            f"start x {larger_start:g}": dataclasses.replace(
                self, a=scale * self.a, b=scale * self.b
            ),
            f"rate x {faster_rate:g}": dataclasses.replace(self, tau=self.tau / faster_rate),
        }
        sheet = canvas.Sheet("Two factors: a larger start against a faster rate", 3.5, ax)
        (axes,) = sheet.panels()
        times = np.linspace(0, max(model.wait(0.999) for model in models.values()), 300)
        for (name, model), colour in zip(models.items(), canvas.COLOURS, strict=False):
            label = f"{name}: waits {model.wait():.3g}"
            axes.plot(times, model.simulate(times).prod(axis=0), color=colour, label=label)
        axes.set(xlabel="Time (in the units of tau)", ylabel="Product ab")
        return sheet.finish()
