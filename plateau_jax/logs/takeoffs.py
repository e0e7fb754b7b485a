"""A table of takeoff times, which has a row for each branch in place of a curve."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from plateau_jax.errors import UsageError, spell_argument
from plateau_jax.logs import names
from plateau_jax.logs.cells import as_numbers, as_text
from plateau_jax.verdict.results import BranchResult, Skill, Status

# What a takeoff cell may say in place of a time, and in front of one.
_NEVER = ("never", "censored", "no", "no takeoff", "inf", "\u221e", "nan", "diverged")
_NOT_BY = r"^(?:>|after|not by|none by)\s*"
_TOOK_OFF = ("took_off", "takeoff", "take_off")
_CENSORED = ("censored", "stuck", "never", "no_takeoff", "timeout", "running")
_ENDED = ("", "ok", "done", "finished", "complete", "completed")  # so the time decides
_COUNTS = ("fell_at", "earliest", "copy_of")  # which the branches of our own results have too


def says_diverged(status: str) -> bool:
    return bool(re.search(r"^diverg|(^|[\W_])nan([\W_]|$)", status))


def parse(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Returns each row's `time`, its flags, and any further figures, as numbers."""

    def words(*wanted: str) -> pd.Series:
        name = names.find(table, wanted)
        cells = np.asarray(as_text(table[name])) if name else ""
        return pd.Series(cells, table.index, object, name).str.casefold()

    def numbers(*wanted: str) -> np.ndarray:
        return as_numbers(words(*wanted), are_counts=True)[0]

    takeoff, status = words(*names.TAKEOFF), words(*names.STATUS).map(names.normalise)
    time, _ = as_numbers(
        takeoff.mask(takeoff.isin(_NEVER), "").str.replace(_NOT_BY, "", regex=True), are_counts=True
    )
    has_time = np.isfinite(time) & ~takeoff.str.contains(_NOT_BY)
    time = np.where(np.isnan(time), numbers("waited"), time)
    diverged = status.map(says_diverged) | (takeoff == "diverged") | (numbers("diverged") == 1)
    for is_wrong, problem in (
        (
            ~(status.isin([*_TOOK_OFF, *_CENSORED, *_ENDED]) | diverged),
            "'s status is {!r}. Write took_off, censored or diverged.",
        ),
        (status.isin(_TOOK_OFF) & ~has_time, " took off, by its status, and has no takeoff time."),
        (
            (status == "running") & np.isnan(time),
            " is still running. Say how far it is, as in >4000.",
        ),
        (
            pd.Series((time % 1 > 0) | (time < 0), table.index),
            "'s time is not a whole number from 0 up.",
        ),
    ):
        if is_wrong.any():
            raise UsageError(f"row {is_wrong.idxmax()}" + problem.format(status[is_wrong.idxmax()]))
    # Survival analysis has two conventions for its event indicator.
    censored = (numbers("censored") == 1) | (numbers("took_off", "event", "observed") == 0)
    final, has_sign = as_numbers(words("final", "final_accuracy"))
    columns = {"time": time, "final": final / (100 if has_sign else 1), "diverged": diverged}
    columns["took_off"] = has_time & ~censored & ~status.isin(_CENSORED)
    columns |= {name: numbers(name) for name in _COUNTS}
    columns |= {str(skill): words("skill") == skill for skill in (Skill.LOST, Skill.UNFINISHED)}
    for mark in ("no_test", "not_delivered"):
        for reason in set(words(mark)) - {"", "false", "no"}:
            columns[f"marked {mark}: {reason}"] = np.where(words(mark) == reason, 1, np.nan)
    return {name: np.asarray(values, float) for name, values in columns.items()}


def endings(
    runs: Mapping[tuple[str, int], pd.DataFrame],
    branch_at: int,
    cap: int | None,
    *,
    with_finals: bool,
) -> list[BranchResult]:
    """Returns how each branch ended. With no time, it waited as long as the longest."""
    cells = {branch: dict(zip(rows.name, rows.value, strict=True)) for branch, rows in runs.items()}
    longest = max(row.get("time", branch_at) for row in cells.values())
    results = []
    for (arm, order), row in cells.items():
        waited = int(row.get("time", longest)) - branch_at
        if waited < 0:
            early = f"a branch takes off at {row['time']:.0f}"
            raise UsageError(f"{early}, before {spell_argument('branch_at', branch_at)}.")
        took_off = row["took_off"] and waited <= (cap or waited)
        status = (
            Status.DIVERGED if row["diverged"] else Status.TOOK_OFF if took_off else Status.CENSORED
        )
        final = row.get("final", -1) if with_finals and not row["diverged"] else None
        if final is not None and not 0 <= final <= 1:
            raise UsageError(
                f"{spell_argument('retention_floor')} needs a column `final`, with each branch's "
                "accuracy after retention, from 0 to 1 or with a percent sign."
            )
        more: dict[str, Any] = {name: int(row[name]) for name in _COUNTS if name in row}
        more.update(("skill", skill) for skill in Skill if row.get(skill))
        takeoff = waited if status == Status.TOOK_OFF else None
        results.append(
            BranchResult(
                arm, order, takeoff, final, status, waited=min(waited, cap or waited), **more
            )
        )
    return results
