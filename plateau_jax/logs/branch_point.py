"""Where logged branches left their checkpoint, and how stuck they were there."""

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError
from plateau_jax.logs.histories import Tables, end_of_history, name_of, shared_history

_CLOSE = 0.05
_FIRST_FEW = 3


def infer_branch_point(tables: Tables) -> int:
    """The end of a history that all logs share, else step 0 if each begins within an interval."""
    if (end := end_of_history(tables)) is not None:
        return end
    firsts = {branch: int(table.step.iloc[0]) for branch, table in tables.items()}
    if all(firsts[branch] <= _interval(table) for branch, table in tables.items()):
        return 0
    early, late = min(firsts, key=firsts.__getitem__), max(firsts, key=firsts.__getitem__)
    if firsts[early] == firsts[late] and len(shared_history(tables)):
        return firsts[early]
    if firsts[early] == firsts[late]:
        raise UsageError(
            f"The logs begin at step {firsts[early]}, and already differ there, so they may have "
            "branched before it. Pass the step of the shared checkpoint as --branch_at."
        )
    raise UsageError(
        f"The logs begin at different steps: {name_of(early)} at {firsts[early]}, and "
        f"{name_of(late)} at {firsts[late]}. Pass the step of the shared checkpoint as "
        "--branch_at. All logs must count their steps from one origin."
    )


def from_branch_point(tables: Tables, branch_at: int) -> Tables:
    """The rows from there on, with an `update` that counts from there."""
    for branch, table in tables.items():
        if table.step.iloc[-1] <= branch_at:
            raise UsageError(
                f"The log of {name_of(branch)} ends at step {table.step.iloc[-1]}, and the branch "
                f"point is {branch_at}. Check --branch_at, or leave that run out."
            )
    shifted = {
        branch: table.assign(update=table.step - branch_at) for branch, table in tables.items()
    }
    return {
        branch: table.iloc[table.step.searchsorted(branch_at) :]
        for branch, table in shifted.items()
    }


def infer_stuck_level(tables: Tables, control: str) -> float:
    """The accuracy that every branch begins at, and that the controls keep for a while."""
    first = [
        table.accuracy.iloc[: _FIRST_FEW if arm == control else int(table["update"].iloc[0] == 0)]
        for (arm, _), table in tables.items()
    ]
    values = pd.concat(first).dropna()
    if not (values - values.median()).abs().max() <= _CLOSE:
        raise UsageError(
            f"The branches begin at accuracies from {values.min():.3f} to {values.max():.3f}, so "
            "the stuck level is in doubt. Pass it as --copy_level, as in --copy_level=0.1."
        )
    return float(values.median())


def require_stuck(tables: Tables, branch_at: int, control: str, threshold: float) -> None:
    """A lever may act at once, so a treated branch is only held to what it logged before."""
    for branch, table in tables.items():
        before = table.accuracy[table.step < branch_at + (branch[0] == control)]
        if len(before) and before.iloc[-1] > threshold:
            raise UsageError(
                f"{name_of(branch)} is at {before.iloc[-1]:.3f} by the branch point, step "
                f"{branch_at}, above the threshold of {threshold:.3f}, so it was not stuck. "
                "Check --branch_at, --copy_level and --percent."
            )


def require_one_origin(tables: Tables) -> None:
    """A log that counts from another origin looks just like one that begins late."""
    late = [b for b, table in tables.items() if table["update"].iloc[0] > 2 * _interval(table)]
    if late and len(late) < len(tables):
        raise UsageError(
            f"The log of {name_of(late[0])} begins {tables[late[0]]['update'].iloc[0]:,} updates "
            "after the branch point, and others begin at it, so it may count from another origin. "
            "Make all count from one, or add its first rows."
        )


def _interval(table: pd.DataFrame) -> float:
    return float(np.median(np.diff(table.step))) if len(table) > 1 else np.inf
