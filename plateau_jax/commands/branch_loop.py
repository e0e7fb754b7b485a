"""`branch_loop`: runs the branch test in a user's own training loop. It needs no JAX."""

from collections.abc import Callable, Sequence
from typing import Any

from plateau_jax.analysis.conclude import conclude
from plateau_jax.analysis.curves import CONTROL, BranchId, Curve, Record, join_curves
from plateau_jax.analysis.metric import Metric
from plateau_jax.analysis.rules import Branching, Evaluation, Leg, Rules
from plateau_jax.analysis.takeoff import measure_branch
from plateau_jax.commands.runs import LoopTest, write_run
from plateau_jax.errors import UsageError
from plateau_jax.loop import edits, mistakes
from plateau_jax.loop.branch import Branch, describe
from plateau_jax.loop.plan import Plan
from plateau_jax.loop.protocol import Protocol
from plateau_jax.report.progress import say
from plateau_jax.store.provenance import provenance
from plateau_jax.store.run_folder import PathLike, RunFolder, default_folder

_EDITED = (
    "The loop was edited after some branches had run. Those were kept, so the verdict holds only "
    "if the edit changed nothing later in a branch."
)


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
            stuck checkpoint, and trains for as long as the branch lasts.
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
        _Job(run, plan, folder).finish(accept_edit)
    return LoopTest(folder.path)


class _Enough(BaseException):
    """Leaves the user's function, past its `except Exception` and what it does after its loop."""


class _Job:
    """One call of `branch_loop`, in a folder that it has claimed."""

    def __init__(self, run: Callable[[Branch], Any], plan: Plan, folder: RunFolder) -> None:
        self._run = run
        self._plan = plan
        self._folder = folder
        self._protocol = Protocol(plan, folder.curves(mend=True))
        self._stored = folder.config() if self._protocol.curves else None
        self._config = provenance("branch_loop", None) | {
            "title": "your loop",
            "takeoff_kind": None,
            "job": plan.as_job(),
            "code": edits.fingerprint(run),
            "was_edited": bool(self._stored and self._stored["was_edited"]),
            "had_mistake": False,
        }

    def finish(self, accept_edit: bool) -> None:
        """Runs the branches that are left, and writes the result."""
        folder, protocol = self._folder, self._protocol
        if self._stored:
            self._check_kept(self._stored, accept_edit)
        folder.write_json("config.json", self._config)
        if folder.is_finished:
            return
        if protocol.curves:
            say(f"Going on in {folder.path}, with {len(protocol.curves)} finished branches.")
        try:
            for name in protocol.waiting():
                self._train(name)
        except mistakes.Mistake:
            # Unless an earlier call got further, every kept branch comes from the faulty loop.
            if not self._stored or self._stored["had_mistake"]:
                folder.write_json("config.json", self._config | {"had_mistake": True})
            raise
        if not protocol.curves:
            seed, why = next(iter(protocol.passed_over.items()))
            raise UsageError(f"No seed was stuck. For seed {seed}, {why}. Use earlier checkpoints.")
        source = protocol.source([_EDITED] if self._config["was_edited"] else [])
        result = conclude(source, protocol.rules())
        write_run(LoopTest(folder.path), result, list(source.curves.values()))

    def _train(self, name: BranchId) -> None:
        """Runs one branch, and keeps it as soon as it has ended."""
        protocol = self._protocol

        def look(curve: Curve, rules: Rules, is_over: bool) -> None:
            mistakes.check(name, curve, protocol.curves, rules.metric, is_over=is_over)
            if len(curve) == 1 and name.arm == CONTROL:
                self._require_stuck(name, curve.records[0])
            if is_over:
                self._folder.write_records(join_curves([*protocol.curves.values(), curve]))
                protocol.curves[name] = curve
                say(f"{describe(name)}: {_describe_ending(name, curve, rules)}.")

        self._call(name, look)

    def _require_stuck(self, name: BranchId, first: Record) -> None:
        why = self._protocol.why_not_stuck(first)
        if why and name.seed is None:
            raise UsageError(
                f"The checkpoint is not stuck: {why}. Branch from an earlier one, or check "
                "`metric` and `copy_level`."
            )
        if why:
            say(f"Passing over seed {name.seed}: {why}.")
            self._protocol.passed_over[name.seed] = why
            raise _Enough

    def _call(self, name: BranchId, look: Callable[[Curve, Rules, bool], None]) -> None:
        """Calls the user's function. `look` gets each evaluation, and whether it is the last."""
        curve = Curve()

        def take(record: Record) -> Leg | None:
            nonlocal curve
            longer = self._protocol.extend(name, curve, record)
            rules = self._protocol.rules(name.seed, longer.records[0])
            leg = rules.next_leg(longer)
            look(longer, rules, leg is None)
            curve = longer
            return leg

        branch = Branch(name, self._plan, take)
        try:
            self._run(branch)
        except _Enough:
            return
        except BaseException as error:
            if not isinstance(error, UsageError):
                kept = f"{len(self._protocol.curves)} finished branches are in {self._folder.path}"
                error.add_note(f"This was in {branch}. {kept}, and the same call goes on.")
            raise
        if not branch.is_finished:
            raise UsageError(
                f"Your function returned at update {branch.update:,} of {branch}, before the "
                "branch had ended. Train until `for update in branch` ends, which can take "
                f"{branch.most_updates:,} updates, and start the data again if it runs out."
            )

    def _check_kept(self, stored: dict[str, Any], accept_edit: bool) -> None:
        """Makes sure that the kept branches are what the user's function gives today."""
        firsts: dict[str, BranchId] = {}
        for name in self._protocol.curves:
            firsts.setdefault(name.arm, name)
        is_finished = self._folder.is_finished
        is_edited = stored["code"] != self._config["code"] or stored["had_mistake"]
        changed = []
        if is_edited and not accept_edit:
            say(f"The loop has changed since it ran in {self._folder.path}. Checking each arm.")
            changed = [arm for arm, name in firsts.items() if not self._repeats(name, is_finished)]
        elif is_finished:  # no new branch would show that the checkpoint has been replaced
            self._require_same_start(next(iter(firsts.values())))
        if changed and not stored["had_mistake"]:
            raise UsageError(
                f"{self._folder.path} holds branches of another loop: since your code changed, "
                f"{' and '.join(changed)} no longer gives the same values. Nothing was changed. "
                "Pass another `out`. Or if the loop never repeats to the last digit, as on some "
                "GPUs, and the change left its training as it was, pass accept_edit=True."
            )
        if changed:
            self._set_aside(changed)
        if is_edited and not stored["had_mistake"] and not is_finished:
            self._config["was_edited"] = True

    def _repeats(self, name: BranchId, to_its_end: bool) -> bool:
        """Runs a kept branch again until it differs, or has agreed by more than chance."""
        kept = self._protocol.curves[name]
        agrees = True

        def look(curve: Curve, rules: Rules, is_over: bool) -> None:
            nonlocal agrees
            agrees = mistakes.agree(curve, kept, rules.metric)
            is_proven = mistakes.is_same_run(curve, kept, rules.metric, is_over=is_over)
            if is_over or not agrees or (is_proven and not to_its_end):
                raise _Enough

        self._call(name, look)
        return agrees

    def _require_same_start(self, name: BranchId) -> None:
        kept = self._protocol.curves[name].records[0]

        def look(curve: Curve, rules: Rules, _: bool) -> None:
            difference = mistakes.start_difference(kept, curve.records[0], rules.metric)
            if difference:
                raise UsageError(
                    f"{self._folder.path} holds branches of another checkpoint: they and this call "
                    f"have {difference}. Nothing was changed. Pass another `out`."
                )
            raise _Enough

        self._call(name, look)

    def _set_aside(self, arms: Sequence[str]) -> None:
        """Takes the branches of a faulty loop out of the test, so that they are run again."""
        say(f"Running {' and '.join(arms)} again. The earlier curves are in set_aside/.")
        curves = self._protocol.curves
        self._folder.set_curves_aside()
        for name in [name for name in curves if name.arm in arms]:
            del curves[name]
        self._folder.write_records(join_curves(curves.values()))


def _describe_ending(name: BranchId, curve: Curve, rules: Rules) -> str:
    ending = measure_branch(name, curve, [], rules)
    if curve.diverged:
        return f"diverged by update {curve.updates[-1]:,}"
    end = f"ended with {rules.metric.name} {rules.metric.show(ending.final)}"
    if ending.takeoff is None:
        return f"no takeoff by update {ending.waited:,}, and {end}"
    return f"took off at update {ending.takeoff:,}, and {end}"
