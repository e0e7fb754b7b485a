"""The protocol of a test in a user's loop: which branches are still to run, and by which rules."""

import dataclasses
from collections.abc import Mapping, Sequence

from plateau_jax.diagnosis.states import Facts, is_past_plateau
from plateau_jax.errors import UsageError
from plateau_jax.loop.branch import describe
from plateau_jax.loop.plan import Plan
from plateau_jax.report.calls import call_of, changed
from plateau_jax.verdict import looks
from plateau_jax.verdict.curves import CONTROL, BranchId, Curve, Record
from plateau_jax.verdict.metric import LoggedMetric
from plateau_jax.verdict.results import ArmInfo, Origin, SeedStart, Setup
from plateau_jax.verdict.rules import Rules
from plateau_jax.verdict.source import Source

_EDITED = (
    "The loop was edited after some branches had run. Those were kept, so the verdict holds only "
    "if the edit changed nothing later in a branch."
)
DOES_NOT_REPEAT = (
    "A control gave other values when it was run again, which is usual on a GPU. So nothing has "
    "checked that each call loads the optimizer and the scheduler anew, from a file or a deep copy."
)


@dataclasses.dataclass(frozen=True)
class History:
    """What `config.json` records of the calls so far."""

    code: str = ""  # the hash of the latest call's function
    was_edited: bool = False  # whether some kept branches come from other code
    had_mistake: bool = False  # whether all of them come from a loop that was found faulty
    # By arm, what its reruns showed: that the control repeats, or that a fix goes on and off.
    reruns: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    passed_over: Mapping[str, str] = dataclasses.field(default_factory=dict)  # why, by seed


class Protocol:
    """A test in a user's loop, as far as it has got."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.curves: dict[BranchId, Curve] = {}  # of the finished branches
        self.history = History()

    def waiting(self) -> list[BranchId]:
        """Returns the branches that are known to be needed, and have not finished.

        An order's arms come before the next order, so that a mistake in any shows early.
        """
        plan = self.plan
        if plan.across == "orders":
            names = [
                BranchId(a, order) for order in plan.order_numbers for a in (CONTROL, *plan.arms)
            ]
            return [name for name in names if name not in self.curves]

        stuck = [seed for seed in plan.seeds_to_try if str(seed) not in self.history.passed_over]
        taken = 0
        while taken < len(stuck):
            look: looks.NextLook | None = looks.NextLook(len(stuck), plan.arms)
            if plan.seeds is None:
                look = looks.next_look(self._source_of(stuck[:taken]))
            if look is None:
                break
            names = [
                BranchId(arm, looks.order_of(seed), seed=seed)
                for seed in stuck[taken : look.draws]
                for arm in (CONTROL, *look.arms)
            ]
            if not self.curves.keys() >= set(names):
                return [name for name in names if name not in self.curves]
            taken = look.draws
        return []

    def due_reruns(self) -> list[BranchId]:
        """Returns the first branch of each arm that has not yet been run again."""
        ordered = [name for name, _ in self._ordered() if name._replace(arm=CONTROL) in self.curves]
        if len({name.arm for name in ordered}) <= len(self.plan.arms):
            return []  # any state that leaks from a call should have had the chance to
        firsts = {name.arm: name for name in reversed(ordered)}
        return [name for arm, name in firsts.items() if arm not in self.history.reruns]

    def rules(self, seed: int | None = None, first: Record | None = None) -> Rules:
        """Returns a seed's rules, or else the first start's.

        Until one of its branches has finished, the stuck level comes from the evaluation `first`.
        """
        if self.plan.copy_level is not None:
            return self.plan.rules(self.plan.copy_level)
        starts = (curve.records[0] for name, curve in self._ordered() if seed in (None, name.seed))
        start = next(starts, first)
        return self.plan.rules(start[self.plan.metric.name] if start else None)

    def extend(self, name: BranchId, curve: Curve, record: Record) -> Curve:
        """Returns a curve with one more evaluation, whose values must make sense."""
        metric = self.plan.metric
        value = record[metric.name]
        if record["diverged"] and not curve:
            raise UsageError(
                f"{describe(name)} starts with its {metric.name} or its loss None or not finite. "
                "Report the evaluation's own values, from a checkpoint that has not diverged."
            )
        if metric.is_accuracy and not 0 <= (value or 0) <= 1 + 1e-6:
            raise UsageError(
                f"{describe(name)} reports an {metric.name} of {value:g}. Report it from 0 to 1, "
                f"or for percent pass metric=pj.Metric({metric.name!r}, goal=100)."
            )
        return curve.extended(record)

    def why_not_stuck(self, first: Record) -> str | None:
        """Says how a start's first evaluation shows that it is past its plateau, if it does."""
        value = first[self.plan.metric.name]
        metric = self.rules(first.get("seed"), first).metric
        sign = {True: -1, False: 1, None: metric.sign}[metric.falls_by_name]
        known = LoggedMetric(metric.name, sign, metric.is_accuracy, metric.goal, metric.threshold)
        if not is_past_plateau(value, value, Facts(known, copy_level=self.plan.copy_level)):
            return None
        begins = f"its {metric.name} is already {metric.show(value)}"
        if self.plan.copy_level is None:
            return f"{begins}, and the goal is {metric.goal:g}"
        return f"{begins}, {metric.beyond} the threshold of {metric.show(metric.threshold)}"

    def source(self) -> Source:
        """Returns the finished test, for `conclude`."""
        history = self.history
        if not self.curves:
            seed, why = next(iter(history.passed_over.items()))
            raise UsageError(f"No seed was stuck. For seed {seed}, {why}. Use earlier checkpoints.")
        notes = [
            f"Seed {seed} was passed over: {why}." for seed, why in history.passed_over.items()
        ]
        notes += [_EDITED] * history.was_edited
        notes += [] if history.reruns.get(CONTROL) else [DOES_NOT_REPEAT]
        seeds = [name.seed for name, _ in self._ordered() if name.arm == CONTROL]
        return self._source_of([seed for seed in seeds if seed is not None], notes)

    def _source_of(self, seeds: Sequence[int], notes: Sequence[str] = ()) -> Source:
        plan = self.plan
        is_across = plan.across == "seeds"
        starts = [SeedStart(seed, self.rules(seed).metric.stuck or 0.0) for seed in seeds]
        setup = Setup(
            copy_level=self.rules().metric.stuck,
            level_is_fitted=plan.copy_level is None,
            arms={arm: self._describe_arm(arm) for arm in plan.arms},
            starts=starts if is_across else None,
            looks=looks.LOOKS if is_across and plan.seeds is None else None,
            rules=self.rules(),
            origin=Origin.LOOP,
            **plan.metric.as_fields(),
        )
        curves = {name: curve for name, curve in self._ordered() if name.seed in (None, *seeds)}
        return Source(curves, setup, notes=notes)

    def _describe_arm(self, arm: str) -> ArmInfo:
        plan = self.plan
        call = call_of(
            "branch_loop",
            run=self,  # like `metric`, it is printed as a variable
            arms=[arm],
            **{
                name: getattr(plan, name)
                for name in ("every", "cap", "retention", "copy_level", "retention_floor")
            },
            hold=None if plan.hold == Rules.hold else plan.hold,
            metric=plan.metric if plan.metric.is_stated else None,
        )
        return ArmInfo(
            command=str(call),
            call=call,
            across_command=None if plan.across == "seeds" else str(changed(call, across="seeds")),
            rerun_shows_dose=self.history.reruns.get(arm),
        )

    def _ordered(self) -> list[tuple[BranchId, Curve]]:
        """Returns the curves by arm, the control first, and then as orders or seeds are taken."""
        arms = (CONTROL, *self.plan.arms)

        def place(name: BranchId) -> tuple[int, int]:
            turn = name.order if name.seed is None else self.plan.seeds_to_try.index(name.seed)
            return arms.index(name.arm), turn

        return [(name, self.curves[name]) for name in sorted(self.curves, key=place)]
