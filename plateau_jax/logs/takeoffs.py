"""A table of takeoff times, as the endings of branches."""

import re
from typing import Any, NamedTuple

import pandas as pd

from plateau_jax.analysis.endings import BranchResult
from plateau_jax.errors import UsageError, blaming
from plateau_jax.logs import columns
from plateau_jax.logs.reader import Logs

_NEVER = ("never", "censored", "no", "no takeoff", "inf", "\u221e", "nan", "diverged")
_STATUSES = {
    **dict.fromkeys(("", "ok", "done", "finished", "complete", "completed")),  # the time decides
    **dict.fromkeys(("took_off", "takeoff", "take_off"), "took_off"),
    **dict.fromkeys(("censored", "stuck", "never", "no_takeoff", "timeout", "running"), "censored"),
    "diverged": "diverged",
}
_CARRIED = ("fell_at", "earliest", "still_in_wait", "still_in_retention")  # by our own `branches`
_AFTER = re.compile(r"(>|after|not by|none by)\s*", re.IGNORECASE)


class _Row(NamedTuple):
    time: int | None  # its takeoff, or with none, how long it waited
    status: str
    final: float | None
    found: dict[str, Any]  # of `_CARRIED`


def read_takeoffs(
    logs: Logs, branch_at: int, cap: int | None, *, with_finals: bool
) -> list[BranchResult]:
    """A branch with no takeoff waited longest, unless it says how long, as in `>4000`."""
    rows = {}
    for branch, ((file, run),) in logs.branches.items():
        with blaming(file):
            rows[branch] = _read_row(run.metrics, branch_at, with_finals)
    longest = max((row.time for row in rows.values() if row.time is not None), default=0)
    endings = []
    for (arm, order), (time, status, final, found) in rows.items():
        waited = longest if time is None else time
        if cap is not None and waited > cap:
            waited, status = cap, "censored" if status == "took_off" else status
        takeoff = time if status == "took_off" else None
        endings.append(BranchResult(arm, order, takeoff, final, status, waited=waited, **found))
    return endings


def _read_row(metrics: dict[str, pd.Series], branch_at: int, with_finals: bool) -> _Row:
    def cell(*names: str) -> str:
        name = columns.find(metrics, names)
        return str(columns.text(metrics[name]).iloc[0]) if name else ""

    raw = columns.text(metrics[columns.find(metrics, columns.TAKEOFF) or ""])
    typed = raw.iloc[0]
    is_never = typed.casefold() in _NEVER
    times = columns.counts(raw.map(lambda text: "" if is_never else _AFTER.sub("", text)))
    said = columns.plain(cell(*columns.STATUS))
    said = "diverged" if re.search(columns.DIVERGED, said) else said
    if said not in _STATUSES:
        raise UsageError(f"status is {said!r}. Write took_off, censored or diverged.")
    status = _STATUSES[said]
    if status == "took_off" and (times.empty or _AFTER.match(typed)):
        raise UsageError(f"row {raw.index[0]} took off, by its status, and has no takeoff time.")
    if typed.casefold() == "diverged" or cell("diverged").casefold() in columns.TRUE:
        status = "diverged"
    is_unseen = cell("took_off", "event", "observed").casefold() not in ("", *columns.TRUE)
    is_censored = is_unseen or cell("censored").casefold() in columns.TRUE or _AFTER.match(typed)
    if status != "diverged" and (times.empty or is_censored):
        status = "censored"
    if times.empty and (name := columns.find(metrics, ["waited"])):
        times = columns.counts(metrics[name])
    if times.empty and said == "running":
        raise UsageError(f"row {raw.index[0]} is still running. Say how far it is, as in >4000.")
    time = int(times.iloc[0]) - branch_at if len(times) else None
    if time is not None and time < 0:
        raise UsageError(f"a branch takes off at {typed}, before --branch_at={branch_at}.")
    final = _final(metrics) if with_finals and status != "diverged" else None
    found = {}
    for field in _CARRIED:
        if (name := columns.find(metrics, [field])) and len(
            counted := columns.counts(metrics[name])
        ):
            found[field] = int(counted.iloc[0])
    return _Row(time, status or "took_off", final, found)


def _final(metrics: dict[str, pd.Series]) -> float:
    name = columns.find(metrics, ["final", "final_accuracy"])
    values, has_sign = columns.measures(metrics[name] if name else pd.Series())
    if len(values) and 0 <= (final := values.iloc[0] / (100 if has_sign.iloc[0] else 1)) <= 1:
        return float(final)
    raise UsageError(
        "--retention_floor needs a column `final`, with each branch's accuracy after retention, "
        "from 0 to 1 or with a percent sign."
    )
