"""Checks that the branches of an earlier call are what the user's function gives today.

Its code cannot identify the job, since mending a crash edits it too. So one branch of each arm is
run again, as far as it takes to tell.
"""

import dataclasses

from plateau_jax.analysis.curves import BranchId
from plateau_jax.errors import UsageError
from plateau_jax.loop import edits, mistakes
from plateau_jax.loop.runner import Runner
from plateau_jax.report.progress import say

EDITED = (
    "The loop was edited after some branches had run. Those were kept, so the verdict holds only "
    "if the edit changed nothing later in a branch."
)


@dataclasses.dataclass(frozen=True)
class History:
    """What `config.json` records of the calls so far.

    Attributes:
        code: The hash of the latest call's function.
        was_edited: Whether some kept branches come from other code.
        had_mistake: Whether all of them come from a loop that was found faulty.
        repeats: False once a control has given other values when it was run again.
    """

    code: str
    was_edited: bool = False
    had_mistake: bool = False
    repeats: bool = True


def check_kept(runner: Runner, earlier: History | None, *, accept_edit: bool) -> History:
    """Refuses the branches of another loop, or sets them aside if that loop had a mistake.

    Returns:
        The history, with this call.
    """
    code = edits.fingerprint(runner.run)
    if earlier is None:
        return History(code)
    folder = runner.folder
    firsts: dict[str, BranchId] = {}
    for name in runner.protocol.curves:
        firsts.setdefault(name.arm, name)
    is_edited = code != earlier.code or earlier.had_mistake

    changed = []
    if folder.is_finished:  # no new branch will show that the checkpoint has been replaced
        _require_same_start(runner, next(iter(firsts.values())))
    if (is_edited or folder.is_finished) and not accept_edit:
        say(f"Checking that the loop still gives the branches in {folder.path}.")
        changed = [arm for arm, name in firsts.items() if _has_changed(runner, name, is_edited)]
    if earlier.had_mistake:
        runner.set_aside(changed)
        return History(code)
    if changed:
        raise UsageError(
            f"{folder.path} holds branches of another loop: this one gives other values for "
            f"{' and '.join(changed)}. Nothing was changed. Pass another `out`. Or if it trains as "
            "it did, and only rounds differently, as on a GPU or another machine, pass "
            "accept_edit=True."
        )
    return History(code, was_edited=earlier.was_edited or is_edited, repeats=earlier.repeats)


def _require_same_start(runner: Runner, name: BranchId) -> None:
    start = runner.protocol.curves[name].until(0)
    today = runner.repeat(name, start)
    metric = runner.protocol.plan.metric
    difference = mistakes.start_difference(start.records[0], today.records[0], metric)
    if difference:
        raise UsageError(
            f"{runner.folder.path} holds branches of another checkpoint: they and this call have "
            f"{difference}. Nothing was changed. Pass another `out`."
        )


def _has_changed(runner: Runner, name: BranchId, is_edited: bool) -> bool:
    kept = runner.protocol.curves[name]
    metric = runner.protocol.plan.metric
    # An edit may act late. An unfinished test notes that, but a finished one is not written again.
    today = runner.repeat(name, kept, to_its_end=is_edited and runner.folder.is_finished)
    if mistakes.agree(today, kept, metric):
        return False
    # With the same code, either a file that it reads has changed, or it never repeats itself.
    return is_edited or mistakes.agree(runner.repeat(name, today), today, metric)
