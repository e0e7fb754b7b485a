"""What the levers that fade out have in common."""

import dataclasses
from typing import Any, ClassVar, Self

from plateau_jax.analysis.rules import MOST_UPDATES
from plateau_jax.config import setting
from plateau_jax.experiment import Experiment
from plateau_jax.levers.base import Lever, share_of_wait


@dataclasses.dataclass(frozen=True, kw_only=True)
class FadingLever(Lever):
    """Falls linearly to nothing over `fade` updates. With `fade=0` it stays constant."""

    usual_fade: ClassVar[float] = 1 / 2  # of the usual wait

    fade: int | None = setting(None, at_least=0, at_most=MOST_UPDATES)

    def resolve(self, experiment: Experiment) -> Self:
        fade = share_of_wait(experiment, self.usual_fade) if self.fade is None else self.fade
        return dataclasses.replace(self, fade=fade)

    def strength(self, clock: Any) -> Any:
        """From 1 at the branch point to 0. It takes NumPy and traced arrays alike."""
        fade: Any = self.fade
        return (1 - clock * (fade > 0) / (fade + (fade == 0))).clip(0)
