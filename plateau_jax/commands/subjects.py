"""What a diagnosis looks at: a run's seeds or a test's branches, each with a curve and weights."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from plateau_jax.analysis.curves import Curve, split_curves
from plateau_jax.analysis.plateau import Plateau
from plateau_jax.analysis.rules import EarlyCheck, has_missed
from plateau_jax.analysis.states import Stage, stage_of_branch, stage_of_seed
from plateau_jax.engine import checkpoints
from plateau_jax.errors import UsageError, unknown
from plateau_jax.store.run_folder import RunFolder


class Saved(NamedTuple):
    """Where one set of weights is stored."""

    store: checkpoints.Store
    number: int
    branch: int | None  # its place in a checkpoint that stacks several branches


@dataclasses.dataclass(frozen=True)
class Subject:
    """One seed or branch.

    Attributes:
        name: Its `arm`, its `seed`, and in a test its `order`.
        saved: Its weights by update, in order. Those that diverged are left out.
    """

    name: dict[str, Any]
    curve: Curve
    stage: Stage
    saved: dict[int, Saved]


def find_subjects(
    folder: RunFolder, plateau: Plateau, named: Mapping[str, int], arm: str | None
) -> list[Subject]:
    """Those that `arm` and a named seed or order pick, as they stood at a named update."""
    config = folder.require_config()
    is_test = config["job"]["kind"] == "branch_test"
    number, allowed = ("order", ["order"]) if is_test else ("seed", ["seed", "update"])
    if extra := [key for key in named if key not in allowed]:
        raise UsageError(f"{folder.path} has no {extra[0]} to choose. Name {' or '.join(allowed)}.")
    curves = split_curves(folder.records())
    if not curves or (is_test and folder.result() is None):
        raise UsageError(f"{folder.path} has not got far enough. Repeat its command to go on.")
    chosen = list(curves)
    for axis, (what, wanted) in enumerate((("arm", arm), (number, named.get(number)))):
        choices = dict.fromkeys(str(branch[axis]) for branch in chosen)
        if not (chosen := [branch for branch in chosen if wanted in (None, branch[axis])]):
            raise unknown(what, str(wanted), choices)
    if "update" in named:
        _require_evaluation([curves[branch] for branch in chosen], named["update"])
        curves = {branch: curve.until(named["update"]) for branch, curve in curves.items()}
    subjects = (_branches if is_test else _seeds)(folder, plateau, curves)
    return [subject for branch, subject in zip(curves, subjects, strict=True) if branch in chosen]


def load_weights(places: Sequence[Saved]) -> Iterator[checkpoints.Arrays]:
    """Places in one checkpoint should stand together: it is then restored once."""
    restore = functools.lru_cache(1)(lambda store, number: store.restore(number)[0]["params"])
    for store, number, branch in places:
        params = restore(store, number)
        yield params if branch is None else checkpoints.select(params, branch)


def _seeds(
    folder: RunFolder, plateau: Plateau, curves: Mapping[tuple[str, int], Curve]
) -> Iterator[Subject]:
    store = checkpoints.Store(folder.checkpoints)
    config, kept = folder.require_config(), store.updates()
    check = config["job"].get("early_check") and EarlyCheck(*config["job"]["early_check"])
    for index, ((arm, seed), curve) in enumerate(curves.items()):
        finite = curve.updates[:-1] if curve.diverged else curve.updates
        saved = {update: Saved(store, update, index) for update in kept if update in finite}
        stage = stage_of_seed(plateau, curve, config["experiment"]["baseline.branch_at"])
        if has_missed(curve, check):
            reason = f"{stage.reason}; it missed the early check, and was stopped"
            stage = dataclasses.replace(stage, reason=reason, was_stopped=True)
        yield Subject({"arm": arm, "seed": seed}, curve, stage, saved)


def _branches(
    folder: RunFolder, plateau: Plateau, curves: Mapping[tuple[str, int], Curve]
) -> Iterator[Subject]:
    result = folder.result() or {}
    origin, threshold = result["branch_point"], result["threshold"]
    first, last = checkpoints.Store(folder.branch_point), checkpoints.Store(folder.final_weights)
    both = list(zip(first.updates(), last.updates(), strict=False))  # one pair, or none
    for index, (ending, curve) in enumerate(zip(result["branches"], curves.values(), strict=True)):
        name = {"arm": ending["arm"], "seed": origin["seed"], "order": ending["order"]}
        stage = stage_of_branch(plateau, curve, threshold, ending["takeoff"], origin["state"])
        saved = {}
        if both and not curve.diverged:
            saved[0] = Saved(first, both[0][0], None)
            saved[int(curve.updates[-1])] = Saved(last, both[0][1], index)
        yield Subject(name, curve, stage, saved)


def _require_evaluation(curves: Sequence[Curve], update: int) -> None:
    evaluated = {int(each) for curve in curves for each in curve.updates}
    if update not in evaluated:
        nearest = min(evaluated, key=lambda each: abs(each - update))
        raise UsageError(f"The run has no evaluation at update={update}. The nearest: {nearest}.")
