"""What one of our own runs recorded beside its curves. It holds when they are judged again."""

import dataclasses
from collections.abc import Mapping, Sequence

from plateau_jax.analysis.curves import COPY_OF, NO_TEST, NOT_DELIVERED
from plateau_jax.errors import UsageError
from plateau_jax.logs import columns
from plateau_jax.logs.reader import Logs


@dataclasses.dataclass(frozen=True)
class Recorded:
    """The mappings are by arm, but for `copies`, which is by branch."""

    undelivered: Mapping[str, str]
    no_test: Mapping[str, str]
    copies: Mapping[tuple[str, int], int]
    arm_notes: Mapping[str, Sequence[str]]
    notes: Sequence[str]
    is_a_test: bool  # so its checkpoint was shared, and its levers were checked


def read_recorded(logs: Logs) -> Recorded:
    if logs.own_runs > 1 and logs.own_run is None:
        raise UsageError(
            "These are several of our own runs, which may not share a checkpoint or their "
            "settings. Join them with launch.report, or pj.pool."
        )
    kind, result = None, {}
    if logs.own_run:
        kind, result = logs.own_run.require_config()["job"]["kind"], logs.own_run.result() or {}
    if kind == "report":
        raise UsageError(
            f"{logs.own_run.path if logs.own_run else ''} is a pool, whose arms each have the "
            "controls of their own jobs. It has its verdicts: judge one of its runs instead."
        )
    no_test = {arm: why for (arm, _), why in _marks(logs, NO_TEST).items()}
    arms = [arm for arm, _ in logs.branches]
    if kind in ("train", "diagnose"):
        no_test = dict.fromkeys(arms, "its seeds share no checkpoint; use launch.branch_test")
    elif kind and not result:
        no_test = dict.fromkeys(arms, "it has not finished, so its levers were not checked")
    return Recorded(
        undelivered={arm: why for (arm, _), why in _marks(logs, NOT_DELIVERED).items()},
        no_test=no_test,
        copies={branch: int(order) for branch, order in _marks(logs, COPY_OF).items()},
        arm_notes={verdict["arm"]: verdict["notes"] for verdict in result.get("verdicts", ())},
        notes=result.get("notes", ()),
        is_a_test=kind == "branch_test",
    )


def _marks(logs: Logs, column: str) -> dict[tuple[str, int], str]:
    """For each branch, the first thing that this column says."""
    marks = {}
    for branch, pieces in logs.branches.items():
        for _, run in pieces:
            for name in columns.find_all(run.metrics, [column]):
                said = [text for text in columns.labels(run.metrics[name]).unique() if text]
                if said and said[0].casefold() not in ("false", "no"):
                    marks[branch] = said[0]
    return marks
