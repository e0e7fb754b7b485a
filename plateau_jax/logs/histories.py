"""Comparing the curves of logged branches with each other.

Branches that left one checkpoint agree to the digit until the branch point, and differ after it.
That locates the branch point. It also exposes logs that share no checkpoint.
"""

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError, spell_argument
from plateau_jax.logs import names
from plateau_jax.logs.curves import Tables
from plateau_jax.logs.runs import RunKey
from plateau_jax.verdict.curves import first_streak
from plateau_jax.verdict.metric import Metric

_ROUNDING = 1e-6  # between a value that was saved as float32, and the same value as text
_FLOAT32_TOLERANCE = 2e-7  # relative, for one number that was stored twice
# Flat curves agree by chance. Curves that agree on so many distinct values do not.
_DISTINCT_VALUES = 4


def infer_branch_point(tables: Tables) -> int:
    """Returns the step of the shared checkpoint, or refuses if the logs leave it in doubt.

    It is the end of a history that all logs share, or else step 0 if each log begins near it.
    """
    history = _shared_history(tables)
    end = _end_of_history(history, tables)
    if end is not None:
        return end
    first_steps = {branch: int(table.step.iloc[0]) for branch, table in tables.items()}
    if all(first_steps[branch] <= _interval(table) for branch, table in tables.items()):
        return 0
    earliest = min(first_steps, key=first_steps.__getitem__)
    latest = max(first_steps, key=first_steps.__getitem__)
    if first_steps[earliest] != first_steps[latest]:
        raise UsageError(
            f"The logs begin at different steps: {_name(earliest)} at {first_steps[earliest]}, and "
            f"{_name(latest)} at {first_steps[latest]}. {_ask_for_branch_point()} All logs must "
            "count their steps from one origin."
        )
    if history.empty:
        raise UsageError(
            f"The logs begin at step {first_steps[earliest]}, and already differ there, so they "
            f"may have branched before it. {_ask_for_branch_point()}"
        )
    return first_steps[earliest]


def _shared_history(tables: Tables) -> pd.Series:
    """Returns the metric by step, for as long as every log has the same steps and values."""
    first, *others = tables.values()
    length = len(first)
    for table in others:
        length = min(length, len(table))
        length = _count_agreeing(first.iloc[:length], table.iloc[:length])
    return first.iloc[:length].set_index("step").value


def _logs_part(history: pd.Series, tables: Tables) -> bool:
    """Returns whether every log goes on after the shared history."""
    return len(history) < min(map(len, tables.values()))


def _end_of_history(history: pd.Series, tables: Tables) -> int | None:
    """Returns the step at which the logs part, unless they may agree until then by chance."""
    if history.empty or not _logs_part(history, tables):
        return None
    if history.nunique() == 1:
        return int(history.index[0]) if len(history) == 1 and history.iloc[0] else None
    if history.iloc[-3:].nunique() == 1:
        raise UsageError(
            f"The logs agree until step {history.index[-1]}, and are flat there, so they may have "
            f"differ before. {_ask_for_branch_point()}"
        )
    return int(history.index[-1])


def _ask_for_branch_point() -> str:
    return f"Pass the step of the shared checkpoint as {spell_argument('branch_at')}."


def from_branch_point(tables: Tables, branch_at: int) -> Tables:
    """Returns the rows from the branch point on, with a column `update` that counts from it."""
    shifted = {}
    for branch, table in tables.items():
        if table.step.iloc[-1] <= branch_at:
            raise UsageError(
                f"The log of {_name(branch)} ends at step {table.step.iloc[-1]}, and the branch "
                f"point is {branch_at}. Check {spell_argument('branch_at')}, or leave that run out."
            )
        first_row = table.step.searchsorted(branch_at)
        shifted[branch] = table.assign(update=table.step - branch_at).iloc[first_row:]
    return shifted


def require_one_origin(tables: Tables) -> None:
    """Refuses a log that begins long after the others, as it may count from another origin."""
    starts = {branch: table["update"].iloc[0] for branch, table in tables.items()}
    late = [branch for branch in tables if starts[branch] > 2 * _interval(tables[branch])]
    if late and len(late) < len(tables):
        raise UsageError(
            f"The log of {_name(late[0])} begins {starts[late[0]]:,} updates after the branch "
            "point, and others begin at it, so it may count from another origin. Make all count "
            "from one, or add its first rows."
        )


def require_stuck(tables: Tables, branch_at: int, control: str, metric: Metric) -> None:
    """Refuses a branch that is past the threshold by the branch point."""
    for branch, table in tables.items():
        # A fix may act at once, so a treated branch is only held to what it logged before.
        last_step = branch_at if branch[0] == control else branch_at - 1
        before = table.value[table.step <= last_step]
        gets_stuck = (
            metric.own_threshold is not None
            and not metric.passes(table.value.dropna().to_numpy()).all()
        )
        if len(before) and metric.passes(before.to_numpy())[-1] and not gets_stuck:
            one, other = ("goal", "threshold") if metric.is_stated else ("copy_level", "percent")
            raise UsageError(
                f"{_name(branch)} is at {metric.show(before.iloc[-1])} by the branch point, step "
                f"{branch_at}, {metric.beyond} the threshold of {metric.show(metric.threshold)}, "
                f"so it was not stuck. Check {spell_argument('branch_at')}, "
                f"{spell_argument(one)} and {spell_argument(other)}."
            )


def require_divergence(tables: Tables, branch_at: int) -> None:
    """Refuses a branch point that lies inside the history that all logs share."""
    history = _shared_history(tables)
    shared_after = history[history.index > branch_at]
    if _logs_part(history, tables) and shared_after.nunique() >= _DISTINCT_VALUES:
        end = int(history.index[-1])
        raise UsageError(
            f"The logs are all the same until step {end}, so they did not branch at {branch_at}. "
            f"Pass {spell_argument('branch_at', end)}."
        )


def earlier_takeoff(tables: Tables, branch_at: int, metric: Metric, hold: int) -> str | None:
    """Returns why this is no test of a fix, if a branch took off before the branch point."""
    for branch, table in tables.items():
        history = table.iloc[: table.step.searchsorted(branch_at)]
        start = first_streak(metric.passes(history.value.to_numpy()), hold)
        at_branch = table.value[table.step <= branch_at].to_numpy()[-1:]
        if metric.own_threshold is not None and metric.passes(at_branch).any():
            return (
                f"{_name(branch)} was past the threshold at the branch point, and got stuck only "
                "later; branch from there"
            )
        if start is not None:
            return (
                f"{_name(branch)} had taken off at step {history.step.iloc[start]}, before the "
                "branch point; branch from an earlier checkpoint"
            )
    return None


def unshared_start(tables: Tables, branch_at: int, control: str, metric: Metric) -> str | None:
    """Returns why this is no test of a fix, if the logs differ by the branch point."""
    for column, name in (("value", metric.name), ("loss", "loss")):
        histories = {}
        for branch, table in tables.items():
            if column in table:
                rows = table.iloc[: table.step.searchsorted(branch_at, "right")]
                histories[branch] = rows.set_index("step")[column]
        if not histories:
            continue
        longest = max(histories, key=lambda branch: histories[branch].count())
        rounding = _ROUNDING * np.fmax(1, histories[longest].abs().max())
        is_share = column == "value" and names.is_accuracy(metric.name)
        for branch, history in histories.items():
            gaps = (histories[longest] - history).abs()
            allowed = pd.Series(rounding, gaps.index)
            if branch_at in allowed.index:
                allowed[branch_at] = _evaluation_noise(tables, column, branch_at, control, is_share)
            differs = gaps > allowed
            if differs.any():
                return (
                    f"the logs of {_name(longest)} and {_name(branch)} differ in their {name} at "
                    f"step {differs.idxmax()}, before any training apart, so they share no "
                    "checkpoint; resume each from one, and log it before the fix acts"
                )
    return None


def _evaluation_noise(
    tables: Tables, column: str, branch_at: int, control: str, is_share: bool
) -> float:
    """Estimates how far two evaluations of one checkpoint may differ, if each draws its rows."""
    controls = []
    for (arm, _), table in tables.items():
        if arm == control:
            controls.append(table[column].iloc[table.step.searchsorted(branch_at) :])
    firsts = pd.Series([values.iloc[0] for values in controls]).abs()
    if not is_share and firsts.count() > 1 and firsts.nunique() == 1:  # the rows are fixed
        return float(1e-4 * firsts.max())
    jitter = pd.concat([values.iloc[:100].diff().diff().abs() for values in controls]).median()
    least = 0.05 if is_share else 0.02 * firsts.max()
    return float(np.fmax(3 * jitter, least))


def _count_agreeing(one: pd.DataFrame, other: pd.DataFrame) -> int:
    """Counts the pairs of rows that agree, up to the first that does not."""
    agrees = one.step.to_numpy() == other.step.to_numpy()
    for name in {"value", "loss"} & {*one} & {*other}:
        values, other_values = one[name].to_numpy(float), other[name].to_numpy(float)
        is_close = np.isclose(values, other_values, rtol=_FLOAT32_TOLERANCE, atol=0)
        if name == "loss":  # it may not have been logged yet
            is_close |= np.isnan(values - other_values)
        agrees &= is_close
    return int(np.argmin(np.append(agrees, False)))


def _interval(table: pd.DataFrame) -> float:
    """Returns the usual number of steps between two evaluations."""
    return float(np.median(np.diff(table.step))) if len(table) > 1 else np.inf


def _name(branch: RunKey) -> str:
    return "{} (order {})".format(*branch)
