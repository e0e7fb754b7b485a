"""`branch_loop`: runs the branch test in a user's own training loop. It needs no JAX."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from plateau_jax.analysis.conclude import conclude
from plateau_jax.analysis.metric import Metric
from plateau_jax.analysis.rules import Branching, Evaluation
from plateau_jax.commands.runs import LoopTest, write_run
from plateau_jax.errors import UsageError
from plateau_jax.loop import reruns
from plateau_jax.loop.branch import Branch
from plateau_jax.loop.kept import EDITED, History, check_kept
from plateau_jax.loop.mistakes import Mistake
from plateau_jax.loop.plan import Plan
from plateau_jax.loop.protocol import Protocol
from plateau_jax.loop.runner import Runner
from plateau_jax.report.progress import say
from plateau_jax.store.formats import to_json
from plateau_jax.store.provenance import provenance
from plateau_jax.store.run_folder import PathLike, RunFolder, default_folder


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
    so the same call goes on after a crash, or returns the result if it has finished.

    Args:
        run: Your function, which is called with a `Branch` for each arm and order. It loads the
            stuck checkpoint, and trains for as long as the branch lasts. After the first order it
            is called again briefly for each arm, to check it.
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
        orders: How many data orders each arm runs on. Default: 3.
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

    Example:
        >>> import random
        >>> import plateau_jax as pj
        >>> def run(branch):
        ...     skill, data = 0.0, random.Random(branch.data_seed)  # the checkpoint, and the rows
        ...     for update in branch:
        ...         if branch.wants_evaluation:
        ...             branch.report(accuracy=0.1 if skill < 200 else 1.0)
        ...         skill += data.expovariate(1) * (3 if branch.is_on("high_rate") else 1)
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
    with folder.claim(job):
        _finish(Runner(run, Protocol(plan, folder.curves(mend=True)), folder), accept_edit)
    return LoopTest(folder.path)


def _finish(runner: Runner, accept_edit: bool) -> None:
    """Checks any kept branches, runs those that are left, and writes the result."""
    folder, protocol = runner.folder, runner.protocol
    earlier = None
    if protocol.curves:
        earlier = folder.parse(History, folder.require_config().get("history", {}))
    history = check_kept(runner, earlier, accept_edit=accept_edit)
    config = provenance("branch_loop", None)
    config |= {"title": "your loop", "takeoff_kind": None, "job": protocol.plan.as_job()}

    def record(history: History) -> History:
        folder.write_json("config.json", config | {"history": to_json(history)})
        return history

    record(history)
    if folder.is_finished:
        return
    if protocol.curves:
        say(f"Going on in {folder.path}, with {len(protocol.curves)} finished branches.")
    try:
        for name in protocol.waiting():
            if reruns.is_due(runner, name) and not reruns.check(runner):
                history = record(dataclasses.replace(history, repeats=False))
            runner.train(name)
    except Mistake:
        if earlier is None or earlier.had_mistake:  # no kept branch is from a sound loop
            record(dataclasses.replace(history, had_mistake=True))
        raise
    notes = [EDITED] if history.was_edited else []
    source = protocol.source(notes if history.repeats else [*notes, reruns.DOES_NOT_REPEAT])
    result = conclude(source, protocol.rules())
    write_run(LoopTest(folder.path), result, list(source.curves.values()))
