"""From a test's curves to its `result.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from plateau_jax.arms import Arm, changes_optimizer
from plateau_jax.curves.curve import CONTROL, midway_threshold
from plateau_jax.curves.phases import Phases
from plateau_jax.curves.plateau import BEFORE, MEMORISING, ON, RISING, Levels
from plateau_jax.foreign_checkpoint import UNKNOWN, ForeignCheckpoint
from plateau_jax.models.base import path_name
from plateau_jax.stats.referee import Curves, Referee, shortfall, while_treated
from plateau_jax.stats.verdict import confirming, family_note
from plateau_jax.workflows import recording
from plateau_jax.workflows.checking import check_arm, describe_doses, idle_notes
from plateau_jax.workflows.planning import Plan

_OFF_PLATEAU_NOTES = {
    BEFORE: "Smoke test: the checkpoint had not reached the plateau, so this is no test of a fix.",
    RISING: "The checkpoint was already rising, so this speaks of that rise, not of the plateau.",
    MEMORISING: "The checkpoint was memorising its rows, so this speaks of that, not of a plateau.",
    UNKNOWN: "The checkpoint came with no curve, so that it was stuck is taken on trust.",
}


def referee_of(plan: Plan, curves: Curves, levels: Levels) -> Referee:
    """`curves` are in the order of `plan.branches`."""
    experiment, task, stuck = plan.experiment, plan.experiment.task, levels.copy
    if (task.threshold_from_checkpoint or not task.has_roles) and curves[0]:
        stuck = curves[0].records[0]["accuracy"]
    arms, by_arm = {arm.label: arm for arm in plan.arms}, dict[str, Curves]()
    for (arm, _), curve in zip(plan.branches, curves, strict=True):
        by_arm[arm.label] = [*by_arm.get(arm.label, ()), curve]
    return Referee(
        Phases(midway_threshold(stuck), experiment.evaluation, experiment.test),
        by_arm,
        lambda arm, treated, control: shortfall(check_arm(arms[arm], treated, control, experiment)),
        reruns=[arm.label for arm in plan.arms if all(lever.is_rerun for lever in arm.levers)],
    )


def conclude(
    plan: Plan, curves: Curves, levels: Levels, branch_point: Mapping[str, Any]
) -> dict[str, Any]:
    """Takeoffs, manipulation checks and verdicts."""
    experiment, referee = plan.experiment, referee_of(plan, curves, levels)
    checks, verdicts, arms = [], [], {}
    for arm in plan.arms:
        treated, control = while_treated(referee.curves[arm.label], referee.curves[CONTROL])
        checks += check_arm(arm, treated, control, experiment)
        notes = [*_borrowing(arm, branch_point), *idle_notes(arm, treated, control)]
        command, is_rerun = plan.retest.alone(arm), arm.label in referee.reruns
        arms[arm.label] = {"command": command, "is_rerun": is_rerun, "notes": notes}
        verdict = confirming(
            referee.verdict(arm.label), command, len(plan.orders), plan.orders.stop
        )
        verdicts.append(dataclasses.replace(verdict, notes=(*notes, *verdict.notes)))
    endings = [ending for arm in referee.curves for ending in referee.endings(arm)]
    has_roles = experiment.task.has_roles
    return {
        "copy_level": levels.copy if has_roles else curves[0].records[0]["accuracy"],
        "shortcut_level": levels.shortcut if has_roles else None,
        "level_is_fitted": not has_roles,
        "threshold": referee.phases.threshold,
        "branch_point": dict(branch_point),
        "fresh_optimizer": experiment.test.fresh_optimizer,
        "arms": arms,
        "doses": describe_doses(plan.arms, experiment),
        "branches": [dataclasses.asdict(ending) for ending in endings],
        "checks": checks,
        "verdicts": [dataclasses.asdict(verdict) for verdict in verdicts],
        "notes": _notes(plan, branch_point) + recording.setting_notes(experiment),
    }


def _borrowing(arm: Arm, branch_point: Mapping[str, Any]) -> list[str]:
    return [
        f"The weights borrowed from update {later['update']:,} had left the plateau: "
        f"{later['reason']}."
        for later in branch_point["borrowed"]
        if later["state"] not in (BEFORE, ON)
        and any(lever.borrows == later["update"] for lever in arm.levers)
    ]


def _notes(plan: Plan, branch_point: Mapping[str, Any]) -> list[str]:
    notes = [note for state, note in _OFF_PLATEAU_NOTES.items() if state == branch_point["state"]]
    state = jax.tree.leaves_with_path(plan.experiment.shapes[1])
    if isinstance(plan.checkpoint, ForeignCheckpoint) and not plan.checkpoint.has_optimizer:
        notes.append("No optimizer state was restored, so every branch began with fresh moments.")
    elif plan.experiment.test.fresh_optimizer:
        notes.append("Every branch, the controls included, restarted its optimizer's moments.")
    elif any("/hyperparams/" in f"/{path_name(path)}" for path, _ in state):
        notes.append(
            "The optimizer keeps its hyperparameters in its state, so the checkpoint's were used. "
            "For the experiment's, pass --set=test.fresh_optimizer=true."
        )
    if changes_optimizer(plan.arms) and plan.experiment.optimizer_setting("weight_decay") is None:
        notes.append("The experiment states no weight_decay, so the arms' optimizers used none.")
    return notes + family_note(len(plan.arms))
