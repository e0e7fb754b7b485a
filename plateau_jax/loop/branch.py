"""`Branch`: what a user's loop iterates over, asks, and reports to."""

import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from plateau_jax.errors import UsageError
from plateau_jax.loop.plan import Plan
from plateau_jax.verdict.curves import CONTROL, DOSE, MARKS, TREATMENT, BranchId, Record
from plateau_jax.verdict.legs import Leg

_OUR_COLUMNS = ("arm", "order", "seed", "update", "phase", "format", "run", "test", *MARKS)
FULL_BATCH = "Full-batch training has no orders, so test it with across='seeds'."


class Enough(BaseException):
    """Leaves the user's function, past its `except Exception` and what it does after its loop."""


class Branch:
    """One arm on one data order. `branch_loop` passes it to your function.

    `for update in branch` counts the updates that are done, from 0, until the verdict needs no
    more. In each turn, evaluate first if that is wanted, and then train for one update.

    Attributes:
        arm: The name of its arm, or `"control"`. Use `is_on` to apply a fix.
        update: How many updates it has trained for.
        most_updates: The most that it can train for, so a schedule must last that long.
    """

    def __init__(
        self,
        name: BranchId,
        plan: Plan,
        take: Callable[[Record], Leg | None],
        *,
        off_at: float | None,
    ) -> None:
        """`take` is given each evaluation, and returns what the branch does next.

        With `off_at`, the fix goes off at that update, whatever the phase. Reruns need that.
        """
        self.arm = name.arm
        self.update = 0
        self.most_updates = plan.most_updates
        self._name = name
        self._plan = plan
        self._take = take
        self._off_at = off_at
        self._leg: Leg | None = Leg(TREATMENT, 0, plan.most_updates)
        self._knows_its_order = False
        self._knows_its_seed = name.seed is None
        self._has_begun = False
        self._acts_once = False

    @property
    def order(self) -> int:
        """The number of its data order."""
        self._knows_its_order = True
        return self._name.order

    @property
    def data_seed(self) -> int:
        """The seed for its data, under 2**31. All arms share it on one order."""
        # Hashed, since a small number may be the seed whose rows the checkpoint has already seen.
        digest = hashlib.sha256(f"order {self.order}".encode()).digest()
        return int.from_bytes(digest[:4]) // 2

    @property
    def seed(self) -> int | None:
        """Across seeds: the seed whose stuck checkpoint it must start from. Otherwise None."""
        self._knows_its_seed = True
        return self._name.seed

    @property
    def wants_evaluation(self) -> bool:
        """Whether to evaluate now, and call `report`."""
        return self._leg is not None and self._leg.until == self.update

    @property
    def is_finished(self) -> bool:
        """Whether it has had its last evaluation. The loop then ends after this turn."""
        return self._leg is None

    def is_on(self, arm: str, *, once: bool = False) -> bool:
        """Says whether the next update gets an arm's fix. Ask in each turn, after any `report`.

        Args:
            arm: The name of an arm.
            once: Whether the fix acts once, as a reset of some weights does. Report a `dose` too.

        Returns:
            True in a branch of that arm until its retention check, or with `once`, at update 0.
        """
        if arm != self.arm or arm == CONTROL:
            return False
        if once:
            self._acts_once = True
            return self.update == 0
        if self._off_at is not None:
            return self.update < self._off_at
        return self._leg is not None and self._leg.phase == TREATMENT

    def report(
        self,
        values: Mapping[str, Any] | None = None,
        /,
        *,
        dose: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> None:
        """Takes an evaluation. Score the same rows each time, with dropout and any fix off.

        Args:
            values: A dictionary, in place of keywords or beside them.
            dose: What the loop really used since the last evaluation, as numbers or text, such as
                `{"lr": optimizer.param_groups[0]["lr"]}`. Report it in every branch. It must differ
                from the control's while the fix is on, and equal it in the retention check.
            named: Numbers or tensors of one element, by name: the metric, and any others to log.
                Give the evaluation's `loss` too, unrounded. It exposes mistakes at once, and a
                branch has diverged if it or the metric is not finite.

        Raises:
            UsageError: If the evaluation shows a mistake in the loop.
        """
        if not isinstance(values, Mapping | None):
            raise UsageError(
                f"branch.report takes values by name, as in report({self._plan.metric.name}=...)."
            )
        if self._leg is None or not self.wants_evaluation:
            raise UsageError(
                f"{self} wants no evaluation at update {self.update:,}. Call branch.report once "
                "when branch.wants_evaluation is true, with all the values together."
            )
        self._require_its_seeds()
        where: Record = {"arm": self.arm, "order": self._name.order}
        if self._name.seed is not None:
            where["seed"] = self._name.seed
        where |= {"update": self.update, "phase": self._leg.phase}
        columns = _as_columns({**(values or {}), **named}, self._plan.metric.name)
        if not isinstance(dose, Mapping | None):
            dose = {"value": dose}
        for name, value in (dose or {}).items():
            columns[f"{DOSE}{name}"] = value if isinstance(value, str) else _as_number(name, value)
        self._leg = self._take(where | columns)

    def _require_its_seeds(self) -> None:
        """Refuses a loop that ignores a seed. Its curves need not show that."""
        if not self._knows_its_seed:
            raise UsageError(f"{self} never read branch.seed. Load that seed's stuck checkpoint.")
        if self.update and self._name.seed is None and not self._knows_its_order:
            raise UsageError(
                f"The orders do not differ: {self} trained, and never read branch.data_seed. Draw "
                "the data with it, after loading the checkpoint, which may restore a random state. "
                + FULL_BATCH
            )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        if self._leg is None:
            raise StopIteration
        if not self._has_begun:
            self._has_begun = True
        elif self.wants_evaluation:
            raise UsageError(
                f"{self} wanted an evaluation at update {self.update:,}, and got none. In each "
                "turn, call branch.report first if branch.wants_evaluation is true. With a "
                "loader, write zip(loader, branch): the other way round skips a turn at its end."
            )
        else:
            self.update += 1
        return self.update

    def __repr__(self) -> str:
        return describe(self._name)


def describe(name: BranchId) -> str:
    """Returns a branch's name for a message."""
    if name.seed is None:
        return f"{name.arm} (order {name.order})"
    return f"{name.arm} (seed {name.seed})"


def _as_columns(values: Mapping[str, Any], metric: str) -> Record:
    """Returns reported values as `metrics.jsonl` holds them, and whether they have diverged."""
    if metric not in values:
        raise UsageError(
            f"branch.report got no {metric}, only: {', '.join(values) or 'nothing'}. Report it by "
            "that name, or give branch_loop another metric, as in pj.Metric('loss', goal=0.0)."
        )
    columns = {}
    for name, value in values.items():
        if name in _OUR_COLUMNS:
            raise UsageError(f"branch.report got {name}, a column of ours. Use another name.")
        columns[name] = _as_number(name, value)
    is_finite = columns[metric] is not None and columns.get("loss", 0) is not None
    return columns | {"diverged": bool(columns.get("diverged")) or not is_finite}


def _as_number(name: str, value: Any) -> float | bool | None:
    if value is None or isinstance(value, bool):
        return value
    try:
        number = value.item() if hasattr(value, "item") else value  # float() warns of gradients
        return float(number) if math.isfinite(number) else None
    except (TypeError, ValueError, RuntimeError):  # the last is PyTorch's, for several elements
        raise UsageError(
            f"branch.report takes one number for {name}, and got this "
            f"{type(value).__name__}: {str(value)[:60]}. Pass its mean."
        ) from None
