"""What a test found out that its curves do not show, as columns that travel with those curves."""

from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax.analysis.curves import COPY_OF, NO_TEST, NOT_DELIVERED, STOOD_STILL, Record
from plateau_jax.analysis.start import off_plateau


def marks_by_arm(test: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    state, by_arm = test.get("branch_point", {}).get("state", ""), dict[str, dict[str, Any]]()
    for verdict in test.get("verdicts", ()):
        marks = by_arm[verdict["arm"]] = {}
        if verdict["outcome"] == NOT_DELIVERED:
            marks[NOT_DELIVERED] = verdict["reason"]
        if reason := verdict.get(NO_TEST) or off_plateau(state):
            marks[NO_TEST] = reason
    return by_arm


def with_marks(records: Sequence[Record], result: Mapping[str, Any]) -> list[Record]:
    """Each record with the marks of its arm and its branch. A sound test has none."""
    by_arm: dict[tuple[int, str], dict[str, str]] = {}
    copies, stood_still = {}, set()
    for number, test in enumerate(result.get("tests", [result]), 1):
        by_arm |= {(number, arm): marks for arm, marks in marks_by_arm(test).items()}
        for branch in test.get("branches", ()):
            if branch.get("still_in_wait") or branch.get("still_in_retention"):
                stood_still.add((number, branch["arm"], branch["order"]))
            if branch.get(COPY_OF) is not None:
                copies[number, branch["arm"], branch["order"]] = {COPY_OF: branch[COPY_OF]}
    marked, latest = [], dict[Any, Any]()
    for record in records:
        arm = record.get("test", 1), record["arm"]
        branch, scores = (*arm, record.get("order")), (record.get("loss"), record.get("accuracy"))
        marked.append(record | by_arm.get(arm, {}) | copies.get(branch, {}))
        if branch in stood_still:
            marked[-1].setdefault(STOOD_STILL, latest.get(branch) == scores)
            latest[branch] = scores
    return marked
