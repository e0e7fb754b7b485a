"""Measure the accuracy that a model could reach on a task without learning its lookup.

Shapes: N distinct candidates before a question, D properties a description.
"""

import numpy as np

from plateau_jax.diagnosis.plateau import Levels
from plateau_jax.errors import UsageError
from plateau_jax.tasks.base import Batch, Task


def measure_levels(batch: Batch, task: Task) -> Levels:
    """Returns the accuracy of simple guesses on the questions that decide takeoff.

    The copy level picks any candidate shown so far, and the shortcut picks the most frequent,
    unless the task has a better shortcut of its own. For a task that marks no candidates, both are
    0, and only the questions are counted.
    """
    if not task.has_roles:
        questions = sum(int(rows.is_answer.sum()) for rows in batch)
        if not questions:
            raise UsageError("The evaluation rows hold no answer. Raise evaluation.rows.")
        return Levels(0.0, 0.0, questions)

    kind = task.takeoff_kind
    copy = []
    shortcut = []
    partial = []
    for rows in batch:
        tokens = np.asarray(rows.tokens)
        is_candidate = np.asarray(rows.is_candidate)
        descriptions = task.descriptions(tokens)
        is_asked = rows.is_answer if kind is None else rows.is_answer & rows.kinds[kind]
        for row, position in np.argwhere(is_asked):
            places = np.flatnonzero(is_candidate[row, :position])
            candidates_N, first_N, counts_N = np.unique(
                tokens[row, places], return_index=True, return_counts=True
            )
            most_frequent = candidates_N[counts_N == counts_N.max()]
            copy.append(1 / candidates_N.size)
            shortcut.append(np.mean(most_frequent == tokens[row, position]))
            if descriptions is not None:
                agrees_NxD = descriptions[row, places[first_N]] == descriptions[row, position]
                partial.append(_partial_matches(agrees_NxD))
    if not copy:
        raise UsageError(f"The evaluation rows hold no {kind} question. Raise evaluation.rows.")

    partial_match = one_word = None
    if partial:
        partial_match, one_word = np.mean(partial, axis=0).max(axis=1).tolist()
    shortcut_level = max(float(np.mean(shortcut)), task.own_shortcut_level())
    return Levels(float(np.mean(copy)), shortcut_level, len(copy), partial_match, one_word)


def _partial_matches(agrees_NxD: np.ndarray) -> np.ndarray:
    """Returns 2xD chances of a right guess: by matching all words but one, and by that one alone.

    More words never match worse, so the best strict subset leaves exactly one out.
    """
    differs_NxD = ~agrees_NxD
    others_agree_NxD = differs_NxD.sum(axis=1, keepdims=True) == differs_NxD
    return 1 / np.stack([others_agree_NxD, agrees_NxD]).sum(axis=1)
