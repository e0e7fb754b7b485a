"""From a test's curves to its `result.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from plateau_jax.analysis.curves import CONTROL, midway_threshold
from plateau_jax.analysis.plateau import BEFORE, MEMORISING, ON, Levels
from plateau_jax.analysis.referee import Curves, Referee, shortfall, while_treated
from plateau_jax.analysis.rules import Phases
from plateau_jax.analysis.start import UNKNOWN, as_known
from plateau_jax.analysis.verdict import confirming, family_note
from plateau_jax.commands import recording
from plateau_jax.commands.arms import Arm
from plateau_jax.commands.catalogue import Checkpoint
from plateau_jax.commands.checking import check_arm, describe_doses
from plateau_jax.commands.foreign_checkpoint import ForeignCheckpoint
from plateau_jax.commands.spec import Plan
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.store.run_folder import RunFolder, differences

_START_NOTES = {
    BEFORE: "Smoke test: the checkpoint had not reached the plateau, so this is no test of a fix.",
    MEMORISING: "The checkpoint was memorising its rows, so takeoff here is generalising.",
    UNKNOWN: "The checkpoint came with no curve, so the controls show whether it was stuck.",
}


def referee_of(plan: Plan, curves: Curves, levels: Levels, start: str) -> Referee:
    """`curves` are in the order of `plan.branches`, and `start` is the checkpoint's state."""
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
        start=as_known(start, level_is_fitted=not task.has_roles),
        has_one_order=plan.has_one_order,
        accumulates=plan.accumulates,
    )


def conclude(
    plan: Plan, curves: Curves, levels: Levels, branch_point: Mapping[str, Any]
) -> dict[str, Any]:
    """Takeoffs, manipulation checks and verdicts."""
    experiment = plan.experiment
    referee = referee_of(plan, curves, levels, branch_point["state"])
    checks, verdicts, arms = [], [], {}
    for arm in plan.arms:
        treated, control = while_treated(referee.curves[arm.label], referee.curves[CONTROL])
        checks += check_arm(arm, treated, control, experiment)
        notes = _borrowing(arm, branch_point)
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
        "has_one_order": plan.has_one_order,
        "accumulates": plan.accumulates,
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


def _changes_since_training(plan: Plan) -> str:
    """How the experiment's training differs from that of the run that it branches from."""
    if not isinstance(plan.checkpoint, Checkpoint) or not RunFolder(plan.checkpoint.run).is_run:
        return ""
    stored, experiment = RunFolder(plan.checkpoint.run).require_config(), plan.experiment
    names = [name for name in plan.job if name.startswith(("optimizer.", "batch_size"))]
    changes = differences(*({n: job.get(n) for n in names} for job in (stored["job"], plan.job)))
    # Other software hashes the same code differently, and saved hyperparameters change a hash.
    is_comparable = stored["versions"] == recording.platform()["versions"]
    is_comparable &= not optimizer_state.find(experiment.shapes[1], optimizer_state.is_injected)
    codes = {job.get("optimizer_code") for job in (stored["job"], plan.job)} - {None}
    return changes or ("its optimizer has been edited" if is_comparable and len(codes) > 1 else "")


def _notes(plan: Plan, branch_point: Mapping[str, Any]) -> list[str]:
    notes = [note for state, note in _START_NOTES.items() if state == branch_point["state"]]
    if isinstance(plan.checkpoint, ForeignCheckpoint) and not plan.checkpoint.has_optimizer:
        notes.append("No optimizer state was restored, so every branch began with fresh moments.")
        return notes + family_note(len(plan.arms))
    if changes := _changes_since_training(plan):
        notes.append(f"The control is not the checkpoint's run, continued: {changes}.")
    if plan.experiment.test.fresh_optimizer:
        notes.append("Every branch, the controls included, restarted its optimizer's moments.")
    if optimizer_state.find(plan.experiment.shapes[1], optimizer_state.is_injected):
        notes.append("The optimizer's hyperparameters are part of its state, and were kept.")
    return notes + family_note(len(plan.arms))
