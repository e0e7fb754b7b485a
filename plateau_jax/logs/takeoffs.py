"""Reading a table of takeoff times, which has a row for each branch in place of a curve."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from plateau_jax.errors import UsageError, blaming, spell_argument
from plateau_jax.logs import columns
from plateau_jax.logs.reader import Logs
from plateau_jax.verdict.results import BranchResult, Skill, Status

_Cells = Mapping[str, pd.Series]  # one row: a single cell for each column

# What a takeoff cell may say in place of a time, and in front of one.
_NEVER = ("never", "censored", "no", "no takeoff", "inf", "\u221e", "nan", "diverged")
_NOT_BY = re.compile(r"(>|after|not by|none by)\s*", re.IGNORECASE)
_STATUSES: dict[str, Status | None] = {
    **dict.fromkeys(("", "ok", "done", "finished", "complete", "completed")),  # the time decides
    **dict.fromkeys(("took_off", "takeoff", "take_off"), Status.TOOK_OFF),
    **dict.fromkeys(("censored", "stuck", "never", "no_takeoff"), Status.CENSORED),
    **dict.fromkeys(("timeout", "running"), Status.CENSORED),
    "diverged": Status.DIVERGED,
}
# The table of branches in our own results has these too.
_OPTIONAL_COUNTS = ("fell_at", "earliest", "copy_of")


class _Row(NamedTuple):
    time: int | None  # of its takeoff, or if it had none, how long it waited
    status: Status
    final: float | None
    optional_counts: dict[str, Any]


def read_takeoffs(
    logs: Logs, branch_at: int, cap: int | None, *, with_finals: bool
) -> list[BranchResult]:
    """Returns how each branch ended.

    A branch with no takeoff waited as long as the longest, unless it says how long, as in `>4000`.

    Args:
        logs: Tables of takeoff times.
        branch_at: The logged step of the shared checkpoint. Times count from it.
        cap: A takeoff after so many updates does not count.
        with_finals: Whether each row must give its accuracy after retention.
    """
    rows = {}
    for branch, (piece,) in logs.branches.items():
        with blaming(piece.file):
            rows[branch] = _read_row(piece.run.metrics, branch_at, with_finals)
    longest = max((row.time for row in rows.values() if row.time is not None), default=0)

    endings = []
    for (arm, order), (time, status, final, counts) in rows.items():
        waited = longest if time is None else time
        if cap is not None and waited > cap:
            waited = cap
            if status == Status.TOOK_OFF:
                status = Status.CENSORED
        takeoff = time if status == Status.TOOK_OFF else None
        endings.append(BranchResult(arm, order, takeoff, final, status, waited=waited, **counts))
    return endings


def _read_row(cells: _Cells, branch_at: int, with_final: bool) -> _Row:
    takeoff_cell = columns.text(cells[columns.find(cells, columns.TAKEOFF) or ""])
    row = takeoff_cell.index[0]
    takeoff = takeoff_cell.iloc[0]
    number = "" if takeoff.casefold() in _NEVER else _NOT_BY.sub("", takeoff)
    time = _count(pd.Series([number], [row], name=takeoff_cell.name))
    has_takeoff = time is not None and not _NOT_BY.match(takeoff)

    stated = _stated_status(cells)
    if _STATUSES[stated] == Status.TOOK_OFF and not has_takeoff:
        raise UsageError(f"row {row} took off, by its status, and has no takeoff time.")
    if "diverged" in (stated, takeoff.casefold()) or _word(cells, "diverged") in columns.TRUE:
        status = Status.DIVERGED
    elif not has_takeoff or _is_flagged_censored(cells):
        status = Status.CENSORED
    else:
        status = _STATUSES[stated] or Status.TOOK_OFF

    if time is None:
        time = _count_in(cells, "waited")
    if time is None and stated == "running":
        raise UsageError(f"row {row} is still running. Say how far it is, as in >4000.")
    if time is not None and time < branch_at:
        raise UsageError(
            f"a branch takes off at {takeoff}, before {spell_argument('branch_at', branch_at)}."
        )
    final = _final_accuracy(cells) if with_final and status != Status.DIVERGED else None
    counts = {name: _count_in(cells, name) for name in _OPTIONAL_COUNTS}
    given_counts: dict[str, Any] = {
        name: count for name, count in counts.items() if count is not None
    }
    if _word(cells, "skill") in (Skill.LOST, Skill.UNFINISHED):
        given_counts["skill"] = Skill(_word(cells, "skill"))
    return _Row(None if time is None else time - branch_at, status, final, given_counts)


def _stated_status(cells: _Cells) -> str:
    """Returns the row's status, as a key of `_STATUSES`."""
    status = columns.normalise(_word(cells, *columns.STATUS))
    if re.search(columns.DIVERGED, status):
        return "diverged"
    if status not in _STATUSES:
        raise UsageError(f"status is {status!r}. Write took_off, censored or diverged.")
    return status


def _is_flagged_censored(cells: _Cells) -> bool:
    """Reads the event indicator of survival analysis, under either of its conventions."""
    was_not_observed = _word(cells, Status.TOOK_OFF, "event", "observed") not in ("", *columns.TRUE)
    return was_not_observed or _word(cells, "censored") in columns.TRUE


def _final_accuracy(cells: _Cells) -> float:
    name = columns.find(cells, ["final", "final_accuracy"])
    values, has_sign = columns.measures(cells[name] if name else pd.Series())
    if len(values):
        final = values.iloc[0] / (100 if has_sign.iloc[0] else 1)
        if 0 <= final <= 1:
            return float(final)
    raise UsageError(
        f"{spell_argument('retention_floor')} needs a column `final`, with each branch's accuracy "
        "after retention, from 0 to 1 or with a percent sign."
    )


def _word(cells: _Cells, *names: str) -> str:
    """Returns the lower-case text under the first of these columns that the row has."""
    name = columns.find(cells, names)
    return str(columns.text(cells[name]).iloc[0]).casefold() if name else ""


def _count_in(cells: _Cells, column: str) -> int | None:
    name = columns.find(cells, [column])
    return _count(cells[name]) if name else None


def _count(cell: pd.Series) -> int | None:
    counts = columns.counts(cell)
    return int(counts.iloc[0]) if len(counts) else None
