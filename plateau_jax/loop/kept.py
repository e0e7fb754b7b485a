"""Checks that the branches of an earlier call are what the user's function gives today.

Its code cannot identify the job, since fixing a crash edits it too. So one branch of each arm is
run again, as far as it takes to tell.
"""

from plateau_jax.errors import UsageError
from plateau_jax.loop import mistakes
from plateau_jax.loop.runner import Runner
from plateau_jax.report.progress import say
from plateau_jax.store.code import fingerprint
from plateau_jax.store.run_folder import differences
from plateau_jax.verdict.curves import BranchId


def check_kept(runner: Runner, *, accept_edit: bool) -> None:
    """Refuses the branches of another loop, or sets them aside if that loop had a mistake."""
    test, code = runner.test, fingerprint(runner.run, is_loop=True)
    folder, earlier = test.folder, test.protocol.history
    if test.has_company():
        other_job = differences(folder.require_config()["job"], test.protocol.plan.as_job())
        if other_job or not (code == earlier.code or accept_edit):
            raise UsageError(
                f"Another process is running a different loop in {folder.path}: "
                f"{other_job or 'its code or its variables differ'}. Pass another `out`. Or if "
                "only the device differs, pass accept_edit=True."
            )
        return
    if not test.protocol.curves:
        test.record(code=code, was_edited=False, had_mistake=False, reruns={}, passed_over={})
        return

    firsts: dict[str, BranchId] = {}
    for name in test.protocol.curves:
        firsts.setdefault(name.arm, name)
    is_edited = code != earlier.code or earlier.had_mistake
    changed = []
    if folder.is_finished:  # no new branch will show that the checkpoint has been replaced
        _require_same_start(runner, next(iter(test.protocol.curves)))
    if (is_edited or folder.is_finished) and not accept_edit:
        say(f"Checking that the loop still gives the branches in {folder.path}.")
        changed = [a for a, name in firsts.items() if _has_changed(runner, name, is_edited)]
    if earlier.had_mistake:
        test.set_aside(changed)
        test.record(code=code, was_edited=False, had_mistake=False, reruns={})
    elif changed:
        raise UsageError(
            f"{folder.path} holds branches of another loop: this one gives other values for "
            f"{' and '.join(changed)}. Nothing was changed. Pass another `out`. Or if it trains as "
            "it did, and only rounds differently, as on a GPU or another machine, pass "
            "accept_edit=True."
        )
    elif not folder.is_finished:
        test.record(code=code, was_edited=earlier.was_edited or is_edited)
    else:
        test.record(code=code)


def _require_same_start(runner: Runner, name: BranchId) -> None:
    start = runner.test.protocol.curves[name].until(0)
    today = runner.repeat(name, start)
    metric = runner.test.protocol.plan.metric
    difference = mistakes.start_difference(start.records[0], today.records[0], metric)
    if difference:
        raise UsageError(
            f"{runner.test.folder.path} holds branches of another checkpoint: they and this call "
            f"have {difference}. Nothing was changed. Pass another `out`."
        )


def _has_changed(runner: Runner, name: BranchId, is_edited: bool) -> bool:
    kept = runner.test.protocol.curves[name]
    metric = runner.test.protocol.plan.metric
    # An edit may act late. An unfinished test notes that, but a finished one is not written again.
    today = runner.repeat(name, kept, to_its_end=is_edited and runner.test.folder.is_finished)
    if mistakes.agree(today, kept, metric):
        return False
    # With the same code, either a file that it reads has changed, or it never repeats itself.
    return is_edited or mistakes.agree(runner.repeat(name, today), today, metric)
