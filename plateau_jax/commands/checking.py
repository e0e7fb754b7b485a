"""Manipulation checks, from a job's curves to lines of its result."""

import math
from collections.abc import Sequence
from typing import Any

from plateau_jax.analysis.referee import Curves
from plateau_jax.commands.arms import Arm
from plateau_jax.errors import users_code
from plateau_jax.experiment import Experiment
from plateau_jax.levers import is_ours
from plateau_jax.levers.arguments import Check, Evidence
from plateau_jax.levers.base import Lever


def check_arm(
    arm: Arm, treated: Curves, control: Curves, experiment: Experiment
) -> list[dict[str, Any]]:
    """A lever must be delivered on every order. Shown is the first that fails, else the first."""
    lines: list[dict[str, Any]] = []
    for lever in arm.levers:
        each = [
            (curve, _check(lever, arm, Evidence(curve, beside), experiment))
            for curve, beside in zip(treated, control, strict=True)
        ]
        failed = (pair for pair in each if any(check.delivered is False for check in pair[1]))
        curve, checks = next(failed, each[0])
        where = {k: v for k, v in curve.records[0].items() if k in ("arm", "order", "seed")}
        for check in checks:
            if check.delivered is None and any(check.measure == x["measure"] for x in lines):
                continue  # another of the joined levers has reported it
            means = {"treated": check.treated, "control": check.control}
            numbers = {side: mean if math.isfinite(mean) else None for side, mean in means.items()}
            lines.append(where | {"lever": lever.name} | check._asdict() | numbers)
    return lines


def _check(lever: Lever, arm: Arm, evidence: Evidence, experiment: Experiment) -> list[Check]:
    with users_code(f"The check of {lever.name}"):
        # NumPy's false would not be `False` to the readers of these lines.
        checks = [
            check if check.delivered is None else check._replace(delivered=bool(check.delivered))
            for check in lever.check(evidence, experiment)
        ]
    if lever is arm.levers[-1] and not any(check.delivered is False for check in checks):
        return checks + _idleness(arm, evidence)
    return checks


def _idleness(arm: Arm, evidence: Evidence) -> list[Check]:
    """A lever can do just as it was asked, and that be what the control does anyway."""
    if all(lever.is_rerun for lever in arm.levers):  # which is meant to be all but the control
        return []
    if not evidence.differs():
        return [evidence.changed()]
    if all(map(is_ours, arm.levers)) or (acted := evidence.acted()).delivered:
        return []
    return [acted]


def describe_doses(arms: Sequence[Arm], experiment: Experiment) -> dict[str, Any]:
    return {arm.label: {v.name: v.describe(experiment) for v in arm.levers} for arm in arms}
