"""A table of takeoff times, as the endings of branches."""

import re

import pandas as pd

from plateau_jax.errors import UsageError, blaming
from plateau_jax.logs import cells, columns
from plateau_jax.logs.reader import Logs
from plateau_jax.stats.endings import BranchResult

_NEVER = ("never", "censored", "no", "no takeoff", "inf", "\u221e", "nan", "diverged")
_AFTER = re.compile(r"(>|after|not by|none by)\s*", re.IGNORECASE)


def read_takeoffs(logs: Logs, branch_at: int, *, with_finals: bool) -> list[BranchResult]:
    """A branch with no takeoff waited longest, unless it says how long, as in `>4000`."""
    rows = []
    for (arm, order), ((file, run),) in logs.branches.items():
        with blaming(file):
            raw = cells.text(run.metrics[columns.find(run.metrics, columns.TAKEOFF) or ""])
            typed, status = raw.iloc[0], columns.find(run.metrics, ["status"])
            words = [typed, *(cells.text(run.metrics[status]) if status else ())]
            is_never = typed.casefold() in _NEVER
            times = cells.counts(raw.map(lambda t, no=is_never: "" if no else _AFTER.sub("", t)))
            time = int(times.iloc[0]) - branch_at if len(times) else None
            if time is not None and time < 0:
                raise UsageError(f"{arm} takes off at {typed}, before --branch_at={branch_at}.")
            final = _final(run.metrics) if with_finals else None
        is_diverged = "diverged" in map(str.casefold, words)
        rows.append((arm, order, time, time is None or _AFTER.match(typed), final, is_diverged))
    longest = max((time for _, _, time, *_ in rows if time is not None), default=0)
    return [
        BranchResult(
            arm,
            order,
            None if is_censored else time,
            final,
            "diverged" if is_diverged else "censored" if is_censored else "took_off",
            waited=longest if time is None else time,
        )
        for arm, order, time, is_censored, final, is_diverged in rows
    ]


def _final(metrics: dict[str, pd.Series]) -> float:
    name = columns.find(metrics, ["final", "final_accuracy"])
    values, has_sign = cells.measures(metrics[name] if name else pd.Series())
    if len(values) and 0 <= (final := values.iloc[0] / (100 if has_sign.iloc[0] else 1)) <= 1:
        return float(final)
    raise UsageError(
        "--retention_floor needs a column `final`, with each branch's accuracy after retention, "
        "from 0 to 1 or with a percent sign."
    )
