"""Sorting out the runs of a diagnosis, whose logs were written with no test in mind."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from plateau_jax.errors import blaming
from plateau_jax.logs import columns, metrics
from plateau_jax.logs.reader import Branch, Logs, Piece
from plateau_jax.logs.series import count_values

_FEWEST_POINTS = 3  # of a run that was begun again, on average


def separate_runs(logs: Logs, asked: str | None) -> tuple[Logs, list[str]]:
    """Leaves out the runs that lack the metric, and parts those that were logged under one name.

    Returns:
        The runs, and what was done, in words.
    """
    name = metrics.choose_metric(count_values(logs), asked)
    branches: dict[Branch, list[Piece]] = {}
    lacking = []
    remarks = []
    for (arm, order), pieces in logs.branches.items():
        rows = [_rows_of(piece, name) for piece in pieces]
        if not any(map(len, rows)):
            lacking.append(pieces[0].file)
            continue
        first, *later = _attempts(pieces, rows)
        branches[arm, order] = first
        for number, attempt in enumerate(later, 2):
            branches[f"{arm}, attempt {number}", order] = attempt
        if later:
            remarks.append(f"The steps of {arm} begin again, so each attempt is judged alone.")
    if lacking:
        more = f" and {len(lacking) - 1} more" if lacking[1:] else ""
        remarks.append(f"Left out, with no {name}: a run in {lacking[0]}{more}.")
    if not branches:  # reading them says what is wrong
        return logs, []
    return dataclasses.replace(logs, branches=branches), list(dict.fromkeys(remarks))


def _rows_of(piece: Piece, metric: str) -> pd.DataFrame:
    """Returns a metric's `step` and `value`, by the row of the file."""
    name = columns.find(piece.run.metrics, [metric])
    if not name:
        return pd.DataFrame({"step": [], "value": []})
    with blaming(piece.file):
        values, _ = columns.measures(piece.run.metrics[name].rename(name))
    return pd.DataFrame({"step": piece.run.steps, "value": values}).dropna()


def _attempts(pieces: Sequence[Piece], rows: Sequence[pd.DataFrame]) -> list[list[Piece]]:
    """Cuts a run's pieces wherever its metric goes back to its first step, with other values."""
    joined = pd.concat(rows, keys=range(len(rows)))
    steps = joined.step.to_numpy()
    starts = np.flatnonzero(np.diff(steps) < 0) + 1
    is_copy = len(joined.drop_duplicates()) == joined.step.nunique()
    is_orderly = _FEWEST_POINTS * (len(starts) + 1) <= len(steps)
    starts = starts[steps[starts] <= steps[0]]
    if is_copy or not is_orderly:
        return [list(pieces)]

    attempts: list[list[Piece]] = [[]]
    for number, piece in enumerate(pieces):
        own = piece.run.steps
        assert own is not None
        # Other metrics may be logged before ours, so an attempt begins where any step goes back.
        turns = own.index[own.diff().fillna(-1) < 0]
        cuts = [turns[turns <= row][-1] for at, row in joined.index[starts] if at == number]
        for first, stop in itertools.pairwise([-np.inf, *cuts, np.inf]):
            if first > -np.inf:
                attempts.append([])
            kept = own[(first <= own.index) & (own.index < stop)]
            if len(kept):
                attempts[-1].append(piece._replace(run=piece.run.only(kept.index)))
    return attempts
