"""Runs the manipulation checks: did each lever do what it was asked to?"""

import math
from collections.abc import Sequence
from typing import Any

from plateau_jax.analysis.conclude import while_treated
from plateau_jax.analysis.curves import Curve
from plateau_jax.analysis.results import CheckResult
from plateau_jax.commands.arms import Arm
from plateau_jax.errors import users_code
from plateau_jax.experiment import Experiment
from plateau_jax.levers import is_ours
from plateau_jax.levers.arguments import Check, Evidence
from plateau_jax.levers.base import Lever


def check_arm(
    arm: Arm, treated: Sequence[Curve], control: Sequence[Curve], experiment: Experiment
) -> list[CheckResult]:
    """Checks each of an arm's levers on every order or seed.

    The lines are those of the first branch that fails, or else of the first branch.
    """
    treated, control = while_treated(treated, control)
    lines: list[CheckResult] = []
    for lever in arm.levers:
        found = []
        for curve, beside in zip(treated, control, strict=True):
            found.append((curve, _check_lever(lever, arm, Evidence(curve, beside), experiment)))
        failures = [(curve, checks) for curve, checks in found if _has_failed(checks)]
        curve, checks = (failures or found)[0]
        for check in checks:
            if check.delivered is None and any(check.measure == line.measure for line in lines):
                continue  # another of the joined levers has reported it
            line = CheckResult(
                arm=arm.label,
                order=curve.records[0].get("order"),
                seed=curve.records[0].get("seed"),
                lever=lever.name,
                measure=check.measure,
                treated=check.treated if math.isfinite(check.treated) else None,
                control=check.control if math.isfinite(check.control) else None,
                wanted=check.wanted,
                delivered=None if check.delivered is None else bool(check.delivered),
            )
            lines.append(line)
    return lines


def describe_doses(arms: Sequence[Arm], experiment: Experiment) -> dict[str, Any]:
    """Returns what each arm's levers are asked to do, as JSON."""
    doses = {}
    for arm in arms:
        doses[arm.label] = {lever.name: lever.describe(experiment) for lever in arm.levers}
    return doses


def _has_failed(checks: Sequence[Check]) -> bool:
    return any(check.delivered is not None and not check.delivered for check in checks)


def _check_lever(lever: Lever, arm: Arm, evidence: Evidence, experiment: Experiment) -> list[Check]:
    with users_code(f"The check of {lever.name}"):
        checks = list(lever.check(evidence, experiment))
        has_failed = _has_failed(checks)
    if lever is arm.levers[-1] and not has_failed:
        checks += _check_for_any_effect(arm, evidence)
    return checks


def _check_for_any_effect(arm: Arm, evidence: Evidence) -> list[Check]:
    """Returns a failed check if the levers did as asked, and the control does the same anyway."""
    if all(lever.is_rerun for lever in arm.levers):  # which is meant to be all but the control
        return []
    if not evidence.differs():
        return [evidence.changed()]
    if all(map(is_ours, arm.levers)):
        return []
    acted = evidence.acted()
    return [] if acted.delivered else [acted]
