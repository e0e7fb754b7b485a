"""The measurement that decides takeoff, whichever way it moves."""

import dataclasses
import math
import numbers
import re
import typing
from typing import Any

import numpy as np

from plateau_jax.config import LEFT_OUT_IF_NONE
from plateau_jax.errors import UsageError
from plateau_jax.verdict.curves import Curve

ACCURACY_RETAINED = 0.95
SHARE_RETAINED = 0.9  # of the way to the goal, for a metric that is no accuracy

# Words in a metric's name.
_ACCURACY = {"accuracy", "acc"}
FALLING = {
    *(
        "loss",
        "losses",
        "nll",
        "xent",
        "crossentropy",
        "ce",
        "bce",
        "kl",
        "bpb",
        "bpc",
        "perplexity",
        "ppl",
    ),
    *("error", "err", "mse", "rmse", "mae", "mape", "wer", "cer", "fid", "cost"),
}
RISING = {
    *_ACCURACY,
    *("r2", "f1", "auc", "auroc", "precision", "recall", "map", "iou", "miou", "dice"),
    *("bleu", "rouge", "psnr", "ssim", "success"),
    *("reward", "rewards", "rew", "return", "returns"),
}


def words_in(name: str) -> set[str]:
    """Returns the words of a name, with and without their digits: `valAcc1` has val, acc, acc1."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", name).casefold()
    spaced = re.sub(r"cross[\W_]entropy", "crossentropy", spaced)
    return {*re.findall("[a-z]+", spaced), *re.findall("[a-z0-9]+", spaced)}


def falls_by_name(name: str) -> bool | None:
    """Returns whether a metric of this name is better when lower, or None if it does not say."""
    words = words_in(name)
    falls, rises = bool(words & FALLING), bool(words & RISING)
    if words & {"neg", "negative"}:
        return None
    if words & {"loss", "error"} and not words & _ACCURACY:  # as in dice_loss
        return True
    return None if falls == rises else falls


@dataclasses.dataclass(frozen=True)
class Metric:
    """The measurement that decides takeoff, and its goal.

    Takeoff is passing the threshold, which lies midway from the stuck level to the goal.

    Attributes:
        name: `"loss"`, or a key of the dictionary that your loss returns.
        goal: Its value once the task is learned. It is never guessed.
        stuck: Its value on the plateau. Leave it out, since a job measures it.
        is_stated: False only for the accuracy of token rows, which needs no `Metric` from you.
        own_threshold: The threshold that `judge` was given, in place of the midway one.
        goal_is_inferred: True if `judge` was given no goal, and took it from the curves.

    Examples:
        >>> import plateau_jax as pj
        >>> pj.Metric("loss", goal=0.0).goal
        0.0
    """

    name: str
    goal: float = math.nan
    _: dataclasses.KW_ONLY
    stuck: float | None = dataclasses.field(default=None, repr=False)
    is_stated: bool = dataclasses.field(default=True, repr=False)
    own_threshold: float | None = dataclasses.field(
        default=None, repr=False, metadata={LEFT_OUT_IF_NONE: True}
    )
    goal_is_inferred: bool | None = dataclasses.field(
        default=None, repr=False, metadata={LEFT_OUT_IF_NONE: True}
    )

    def __post_init__(self) -> None:
        is_number = isinstance(self.goal, numbers.Real) and math.isfinite(self.goal)
        if not (isinstance(self.name, str) and is_number):
            raise UsageError(
                "A metric needs its name and a finite goal, which is its value once the task is "
                "learned, as in pj.Metric('loss', goal=0.0)."
            )
        object.__setattr__(self, "goal", float(self.goal))

    # Internal: what follows from the stuck level.

    @classmethod
    def accuracy(cls, stuck: float | None) -> "Metric":
        """Returns the accuracy of token rows. A table of takeoff times has no stuck level."""
        return cls("accuracy", 1.0, stuck=stuck, is_stated=False)

    @classmethod
    def of(cls, result: Any) -> "Metric":
        """Returns the metric that a result records."""
        if getattr(result, "rules", None):
            return typing.cast(Metric, result.rules.metric)
        if result.goal is not None:
            return cls(result.metric, result.goal, stuck=result.copy_level)
        return cls.accuracy(None if result.threshold is None else 2 * result.threshold - 1)

    def as_fields(self) -> dict[str, Any]:
        """Returns the fields in which a result records it."""
        return {"metric": self.name, "goal": self.goal} if self.is_stated else {}

    def stuck_at(self, level: float) -> "Metric":
        return dataclasses.replace(self, stuck=float(level))

    def no_worse(self, values: Any) -> Any:
        """Returns the values, with the stuck level in place of any that is worse."""
        assert self.stuck is not None
        return (np.fmax if self.sign > 0 else np.fmin)(values, self.stuck)

    @property
    def sign(self) -> int:
        """1 if it rises toward its goal, and -1 if it falls."""
        return -1 if self.stuck is not None and self.goal < self.stuck else 1

    @property
    def range(self) -> float:
        """The distance from the stuck level to the goal."""
        return abs(self.goal - (self.stuck or 0.0))

    @property
    def usual_floor(self) -> float:
        """The default `retention_floor`, as `level` reads it."""
        return ACCURACY_RETAINED if self.is_accuracy else SHARE_RETAINED

    @property
    def threshold(self) -> float:
        """The value that takeoff must pass."""
        if self.own_threshold is not None:
            return self.own_threshold
        return 0.0 if self.stuck is None else (self.stuck + self.goal) / 2

    @property
    def is_accuracy(self) -> bool:
        return self.goal == 1 and bool(words_in(self.name) & _ACCURACY)

    @property
    def falls_by_name(self) -> bool | None:
        """Whether a metric of this name is better when lower. None if the name does not say."""
        return falls_by_name(self.name)

    def level(self, share: float) -> float:
        """Returns the value that far from the stuck level to the goal. For accuracy, from 0."""
        if self.is_accuracy or self.stuck is None:
            return share
        return self.stuck + share * (self.goal - self.stuck)

    def is_past(self, curve: Curve) -> np.ndarray:
        """Marks the evaluations that are past the threshold."""
        return self.passes(curve[self.name])

    def passes(self, values: np.ndarray) -> np.ndarray:
        """Marks the values that are past the threshold."""
        return self.sign * values > self.sign * self.threshold

    def is_short(self, curve: Curve) -> np.ndarray:
        """Marks those that have a value, and are not past it."""
        return self.sign * curve[self.name] <= self.sign * self.threshold

    def distance(self, curve: Curve) -> np.ndarray:
        """Returns how far short of the goal each evaluation is."""
        return self.sign * (self.goal - curve[self.name])

    def show(self, value: float | None) -> str:
        if value is None:
            return "-"
        if self.is_accuracy:
            return f"{value:z.3f}"
        way = 0 if self.stuck is None else abs(self.goal - self.stuck)
        shared_digits = int(math.log10(max(1, abs(self.goal) / way))) if way else 0
        return f"{value:z.{4 + shared_digits}g}"

    @property
    def beyond(self) -> str:
        """The word for the goal's side of a level."""
        return "above" if self.sign > 0 else "below"


@dataclasses.dataclass(frozen=True)
class LoggedMetric:
    """A metric in another loop's log. Its stuck level is still to be found, and maybe its goal.

    Attributes:
        name: As it was logged.
        sign: 1 if higher is better, and -1 if lower is.
        is_accuracy: Whether it is a share of right answers, from 0 to 1.
        goal: The goal, if the user stated one.
        threshold: The threshold, if the user stated one.
        worst_error: For an error rate: 1, or 100 if it is in percent.
        keeps_name: Whether its curves have it under its own name, even if it is an accuracy.
    """

    name: str
    sign: int
    is_accuracy: bool
    goal: float | None = None
    threshold: float | None = None
    worst_error: float | None = None
    keeps_name: bool = False

    @property
    def perfect(self) -> float | None:
        """The known goal, or an error rate's 0."""
        return 0.0 if self.goal is None and self.worst_error else self.known_goal

    @property
    def full_scale(self) -> float | None:
        """For an accuracy or an error rate: the distance from the worst value to the goal."""
        if self.worst_error:
            return self.worst_error - (self.goal or 0)
        return self.known_goal if self.is_accuracy else None

    @property
    def known_goal(self) -> float | None:
        """The stated goal, or an accuracy's 1."""
        return 1.0 if self.goal is None and self.is_accuracy else self.goal

    @property
    def is_plain_accuracy(self) -> bool:
        return self.is_accuracy and self.known_goal == 1

    @property
    def column(self) -> str:
        """Its name in a curve."""
        return "accuracy" if self.is_plain_accuracy and not self.keeps_name else self.name

    def between(self, stuck: float, goal: float) -> Metric:
        """Returns the metric that decides takeoff, given both ends of its way."""
        is_inferred = self.known_goal is None and self.threshold is None
        metric = Metric.accuracy(stuck) if self.is_plain_accuracy else Metric(self.name, goal)
        return dataclasses.replace(
            metric,
            stuck=float(stuck),
            own_threshold=self.threshold,
            goal_is_inferred=is_inferred or None,
        )

    def show(self, value: float) -> str:
        return f"{value:z.3f}" if self.is_accuracy else f"{value:z.4g}"
