"""What logged curves show by agreeing to the digit: a shared history, copies, or an idle fix."""

import itertools
from collections.abc import Mapping

import numpy as np
import pandas as pd

from plateau_jax.analysis.curves import first_streak
from plateau_jax.errors import UsageError

Branch = tuple[str, int]
Tables = Mapping[Branch, pd.DataFrame]
_ROUNDING = 1e-6  # a value that was saved as float32 in one file, and as text in another
_FLOAT32, _RERUN = 2e-7, 1e-5  # relative: one number, and one computed again on a GPU
# Flat curves agree by chance. Those that take so many values together do not.
_TELLING, _TELLING_ON_A_RISE = 4, 6
_MOST_COMPARED = 100_000


def shared_history(tables: Tables) -> pd.Series:
    """The accuracy by step, for as long as every log has the same steps and values."""
    first, *others = tables.values()
    length = len(first)
    for table in others:
        length = min(length, len(table))
        length = _count_agreeing(first.iloc[:length], table.iloc[:length])
    return first.iloc[:length].set_index("step").accuracy


def end_of_history(tables: Tables) -> int | None:
    """The step at which the logs part, if what they share until then is no coincidence."""
    history = shared_history(tables)
    if len(history) in (0, min(map(len, tables.values()))):
        return None
    if history.nunique() == 1:
        return int(history.index[0]) if len(history) == 1 and history.iloc[0] else None
    if history.iloc[-3:].nunique() == 1:
        raise UsageError(
            f"The logs agree until step {history.index[-1]}, and are flat there, so they may have "
            "parted before. Pass the step of the shared checkpoint as --branch_at."
        )
    return int(history.index[-1])


def require_parted(tables: Tables, branch_at: int) -> None:
    """Refuses a branch point inside the history that all logs share."""
    history = shared_history(tables)
    is_whole = len(history) == min(map(len, tables.values()))
    if not is_whole and history[history.index > branch_at].nunique() >= _TELLING:
        raise UsageError(
            f"The logs are all the same until step {history.index[-1]}, so they did not branch at "
            f"{branch_at}. Pass --branch_at={history.index[-1]}."
        )


def unshared_start(tables: Tables, branch_at: int, control: str) -> str | None:
    """Why the branches cannot have left one checkpoint, if their logs up to it show that."""
    for name in ("accuracy", "loss"):
        early = {
            branch: table.iloc[: table.step.searchsorted(branch_at, "right")].set_index("step")[
                name
            ]
            for branch, table in tables.items()
            if name in table
        }
        for one, other in _beside_the_longest(early):
            gaps = (early[one] - early[other]).abs()
            allowed = pd.Series(_ROUNDING * np.fmax(1, early[one].abs().max()), gaps.index)
            if branch_at in allowed.index:
                allowed[branch_at] = _noise_at_the_start(tables, name, branch_at, control)
            if (gaps > allowed).any():
                return (
                    f"the logs of {name_of(one)} and {name_of(other)} differ in their {name} at "
                    f"step {(gaps > allowed).idxmax()}, before any training apart, so they share "
                    "no checkpoint; resume each from one, and log it before the fix acts"
                )
    return None


def earlier_takeoff(tables: Tables, branch_at: int, threshold: float, hold: int) -> str | None:
    for branch, table in tables.items():
        history = table.iloc[: table.step.searchsorted(branch_at)]
        if (start := first_streak(history.accuracy.to_numpy() > threshold, hold)) is not None:
            return (
                f"{name_of(branch)} had taken off at step {history.step.iloc[start]}, before the "
                "branch point; branch from an earlier checkpoint"
            )
    return None


def _beside_the_longest(early: Mapping[Branch, pd.Series]) -> list[tuple[Branch, Branch]]:
    longest = sorted(early, key=lambda branch: -early[branch].count())[:1]
    return list(itertools.product(longest, early))


def _noise_at_the_start(tables: Tables, name: str, branch_at: int, control: str) -> float:
    """How far apart two evaluations of one checkpoint may be, since each may draw its own rows."""
    controls = [
        t[t.step.searchsorted(branch_at) :][name] for b, t in tables.items() if b[0] == control
    ]
    firsts = pd.Series([values.iloc[0] for values in controls])
    if name == "loss" and firsts.count() > 1 and firsts.nunique() == 1:  # the rows are fixed
        return float(1e-4 * firsts.max())
    jitter = pd.concat([values.iloc[:100].diff().diff().abs() for values in controls]).median()
    return float(np.fmax(3 * jitter, 0.05 if name == "accuracy" else 0.02 * firsts.max()))


def find_copies(tables: Tables) -> dict[Branch, int]:
    """For each branch that saw the same data as an earlier one of its arm, that one's order."""
    copies: dict[Branch, int] = {}
    for one, other in itertools.combinations(tables, 2):
        is_open = one[0] == other[0] and one not in copies and other not in copies
        if is_open and is_same_run(tables[one], tables[other]):
            copies[other] = one[1]
    return copies


def idle_arm(tables: Tables, arm: str, control: str) -> str | None:
    """How the arm is seen not to have been treated, if one of its curves is a control's."""
    for treated, beside in itertools.product(tables, repeat=2):
        is_pair = (treated[0], beside[0]) == (arm, control)
        if is_pair and is_same_run(tables[treated], tables[beside], may_drift=False):
            return (
                f"the curve of {name_of(treated)} is that of {name_of(beside)}, to the last "
                "digit, so the fix was not on"
            )
    return None


def is_same_run(one: pd.DataFrame, other: pd.DataFrame, *, may_drift: bool = True) -> bool:
    """Whether they agree throughout. A GPU's reruns `may_drift` apart after a good while."""
    one, other = one.iloc[:_MOST_COMPARED], other.iloc[:_MOST_COMPARED]
    steps, ours, theirs = np.intersect1d(one.step, other.step, return_indices=True)
    agreeing = _count_agreeing(one, other, ours, theirs, _RERUN if may_drift else _FLOAT32)
    columns = [one[name].to_numpy(float)[ours[:agreeing]] for name in _compared(one, other)]
    values = max(len(np.unique(column.round(4))) for column in columns)
    if agreeing == len(steps):
        return values >= _TELLING
    has_jitter = (np.diff(columns[0]) < 0).any()
    return may_drift and values >= (_TELLING if has_jitter else _TELLING_ON_A_RISE)


def name_of(branch: Branch) -> str:
    return "{} (order {})".format(*branch)


def _compared(one: pd.DataFrame, other: pd.DataFrame) -> list[str]:
    return [name for name in ("accuracy", "loss") if name in one and name in other]


def _count_agreeing(
    one: pd.DataFrame,
    other: pd.DataFrame,
    ours: np.ndarray | slice = slice(None),
    theirs: np.ndarray | slice = slice(None),
    tolerance: float = _FLOAT32,
) -> int:
    """How many of these rows agree, from the first on."""
    agrees = one.step.to_numpy()[ours] == other.step.to_numpy()[theirs]
    for name in _compared(one, other):
        a, b = one[name].to_numpy(float)[ours], other[name].to_numpy(float)[theirs]
        agrees &= np.isclose(a, b, rtol=tolerance, atol=0) | (np.isnan(a - b) & (name == "loss"))
    return int(np.argmin(np.append(agrees, False)))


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
