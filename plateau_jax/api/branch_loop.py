"""`branch_loop`: runs the branch test in a user's own training loop. It needs no JAX."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import filelock

from plateau_jax.api.results import LoopTest, publish
from plateau_jax.errors import UsageError
from plateau_jax.loop.branch import Branch
from plateau_jax.loop.kept import check_kept
from plateau_jax.loop.mistakes import Mistake
from plateau_jax.loop.plan import Plan
from plateau_jax.loop.protocol import Protocol
from plateau_jax.loop.ranks import Ranks
from plateau_jax.loop.reruns import rerun
from plateau_jax.loop.runner import Runner
from plateau_jax.loop.sharing import SharedTest
from plateau_jax.report.progress import say
from plateau_jax.report.reasons import with_reasons
from plateau_jax.store.run_folder import PathLike, RunFolder, default_folder
from plateau_jax.verdict.conclude import conclude
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.settings import Branching, Evaluation

_SECONDS_BETWEEN_LOOKS = 10  # for a free branch, while other processes have them all


def branch_loop(
    run: Callable[[Branch], Any],
    arms: Sequence[str],
    *,
    every: int,
    cap: int,
    retention: int,
    metric: Metric | None = None,
    copy_level: float | None = None,
    hold: int = Evaluation.hold,
    retention_floor: float | None = None,
    worthwhile: float = Branching.worthwhile,
    orders: int | None = None,
    first_order: int = 1,
    across: str = "orders",
    seeds: Sequence[int] | None = None,
    out: PathLike | None = None,
    accept_edit: bool = False,
) -> LoopTest:
    """Tests whether fixes end a plateau sooner, in your own training loop and any framework.

    It stops at the first evaluation that shows a mistake in the loop. Finished branches are kept,
    so the same call resumes after a crash, or returns the result if it has finished.

    Several processes may make the same call with the same `out`. Each takes the next branch that
    nobody is running, and all return the verdict. Under `torchrun`, all ranks run each branch
    together, and rank 0's evaluations count.

    Args:
        run: Your function, which is called with a `Branch` for each arm and order. It loads the
            stuck checkpoint, and trains for as long as the branch lasts. It is also called to
            repeat the start of a control, and of each arm that reports no dose.
        arms: The names of your fixes. The control is added.
        every: The updates between two evaluations.
        cap: The most updates of treatment.
        retention: Updates with the fix off afterwards. With 0, no arm can pass.
        metric: What decides takeoff. Default: the value that you report as `accuracy`.
        copy_level: The metric's stuck value. Default: its value at the checkpoint.
        hold: How many evaluations in a row make a takeoff.
        retention_floor: What a treated branch must end at. Default: an accuracy of 0.95, or for
            another metric, 0.9 of the way from the stuck level to the goal.
        worthwhile: An arm reads as `no_gain` once its speed-up is shown to be at most this.
        orders: How many data orders each arm runs on. Default: the fewest at which an arm can
            pass, which is 3 for one arm, 4 for up to 3 arms, and 5 for up to 12.
        first_order: The number of the first of them.
        across: With `"seeds"`, each start is another seed's checkpoint, which `branch.seed` names.
        seeds: Across seeds: those that you have. Default: 1, 2, 3 and so on, for as long as the
            verdict needs more.
        out: The run folder. Default: one under `runs/`, named by the arms and the settings.
        accept_edit: Whether to keep finished branches after an edit of your code, without checking
            that it still gives their values. For a loop that never repeats to the last digit.

    Returns:
        The finished test, with a verdict for each arm.

    Raises:
        UsageError: On bad input, or a mistake in the loop. Your own exceptions pass through.

    Examples:
        >>> import random
        >>> import plateau_jax as pj
        >>> def run(branch):
        ...     skill, data = 0.0, random.Random(branch.data_seed)  # the checkpoint, and the rows
        ...     rate = 1
        ...     for update in branch:
        ...         if branch.wants_evaluation:
        ...             accuracy = 0.1 if skill < 200 else 1.0
        ...             branch.report(accuracy=accuracy, loss=2 - skill / 1e4, dose={"lr": rate})
        ...         rate = 3 if branch.is_on("high_rate") else 1
        ...         skill += rate * data.expovariate(1)
        >>> test = pj.branch_loop(run, ["high_rate"], every=10, cap=400, retention=30)
        >>> [(verdict.arm, verdict.outcome) for verdict in test.verdicts]
        [('high_rate', 'pass')]
    """
    if not callable(run):
        raise UsageError(f"run must be a function that takes a branch, not {type(run).__name__}.")
    given: dict[str, Any] = {"arms": arms, "across": across, "seeds": seeds}  # `Plan` converts them
    plan = Plan(
        **given,
        metric=Metric.accuracy(None) if metric is None else metric,
        every=every,
        cap=cap,
        retention=retention,
        hold=hold,
        copy_level=copy_level,
        retention_floor=retention_floor,
        worthwhile=worthwhile,
        orders=orders,
        first_order=first_order,
    )
    job = plan.as_job()
    folder = RunFolder(default_folder("-".join(plan.arms), job) if out is None else out)
    folder = RunFolder(folder.path.absolute())  # the user's code may change directory
    ranks = Ranks()
    if not ranks.is_first:
        ranks.follow(run, plan)
        return LoopTest(folder.path)
    try:
        _finish(Runner(run, SharedTest(Protocol(plan), folder), ranks), accept_edit)
    except BaseException as error:
        ranks.send("error", str(error))
        raise
    ranks.send("done")
    return LoopTest(folder.path)


def _finish(runner: Runner, accept_edit: bool) -> None:
    """Checks any kept branches, runs those that are left, and writes the result."""
    test, protocol = runner.test, runner.test.protocol
    with contextlib.ExitStack() as held:
        with test.locked():
            has_sound_branches = protocol.curves and not protocol.history.had_mistake
            check_kept(runner, accept_edit=accept_edit)
            held.enter_context(test.presence())
        if protocol.curves and not test.folder.is_finished:
            say(f"Resuming in {test.folder.path}, with {len(protocol.curves)} finished branches.")
        try:
            while _take_a_turn(runner):
                pass
        except Mistake as mistake:
            with test.locked():
                test.set_aside([mistake.arm] if mistake.arm else [])
                if not has_sound_branches:
                    test.record(had_mistake=True)
            raise


def _take_a_turn(runner: Runner) -> bool:
    """Runs the next branch that nobody else is running. Returns False once the test is over."""
    test, protocol = runner.test, runner.test.protocol
    with contextlib.ExitStack() as held:
        with test.locked():
            if test.folder.is_finished:
                return False
            due = [*protocol.due_reruns(), *protocol.waiting()]
            if not due:
                source = protocol.source()
                result = with_reasons(conclude(source))
                test.folder.finish(result, list(source.curves.values()), publish)
                return False
            free = None
            for name in due:
                with contextlib.suppress(filelock.Timeout):
                    held.enter_context(test.lock_of(name).acquire(timeout=0))
                    free = name
                    break

        if free is None:
            with contextlib.suppress(filelock.Timeout):
                held.enter_context(test.lock_of(due[0]).acquire(timeout=_SECONDS_BETWEEN_LOOKS))
        elif free in protocol.curves:
            shown = rerun(runner, free)
            with test.locked():
                test.record(reruns={**protocol.history.reruns, free.arm: shown})
        else:
            runner.train(free)
    return True
