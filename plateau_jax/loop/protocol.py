"""The protocol of a test in a user's loop: which branch runs next, and by which rules."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from plateau_jax.analysis import across
from plateau_jax.analysis.curves import CONTROL, STOOD_STILL, BranchId, Curve, Record
from plateau_jax.analysis.reasons import Remedies
from plateau_jax.analysis.results import ArmInfo, SeedStart, Setup
from plateau_jax.analysis.rules import PlateauRule, Rules
from plateau_jax.analysis.source import Source
from plateau_jax.errors import UsageError
from plateau_jax.loop import mistakes
from plateau_jax.loop.branch import describe
from plateau_jax.loop.plan import Plan, has_reached

_REMEDIES = Remedies(
    more_branches="raise `orders`",
    longer_runs="raise `cap`",
    retention="set `retention` above 0",
    longer_retention="lengthen `retention`",
    other_floor="choose another `retention_floor`",
)


class Protocol:
    """A test in a user's loop, as far as it has got.

    Attributes:
        curves: Those of the finished branches.
        passed_over: Across seeds: why a seed was not stuck.
    """

    def __init__(self, plan: Plan, kept: Iterable[Curve]) -> None:
        self.plan = plan
        self.curves: dict[BranchId, Curve] = {}
        self.passed_over: dict[int | None, str] = {}
        for curve in kept:
            name = BranchId(curve.arm, curve.number, seed=curve.records[0].get("seed"))
            self.curves[name] = curve

    def waiting(self) -> Iterator[BranchId]:
        """Yields the branches still to run. Each must have ended before the next is asked for.

        An order's arms come before the next order, so that a mistake in any shows early.
        """
        if self.plan.across == "seeds":
            names = self._across_seeds()
        else:
            pairs = itertools.product(self.plan.order_numbers, (CONTROL, *self.plan.arms))
            names = (BranchId(arm, order) for order, arm in pairs)
        return (name for name in names if name not in self.curves)

    def _across_seeds(self) -> Iterator[BranchId]:
        taken: list[int] = []
        look = across.NextLook(0, self.plan.arms)
        for seed in self.plan.seeds_to_try:
            if self.plan.seeds is None and len(taken) == look.seeds:
                following = across.next_look(self._source_of(taken), self.rules())
                if following is None:
                    return
                look = following
            order = across.order_of(seed)
            yield BranchId(CONTROL, order, seed=seed)
            if seed not in self.passed_over:
                yield from (BranchId(arm, order, seed=seed) for arm in look.arms)
                taken.append(seed)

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
        if "loss" in record and STOOD_STILL not in record:
            is_still = bool(curve) and mistakes.stood_still(curve.records[-1], record, metric)
            record = record | {STOOD_STILL: is_still}
        return Curve((*curve.records, record))

    def why_not_stuck(self, first: Record) -> str | None:
        """Says how a start's first evaluation shows that it is past its plateau, if it does."""
        value = first[self.plan.metric.name]
        metric = self.rules(first.get("seed"), first).metric
        begins = f"its {metric.name} is already {metric.show(value)}"
        if has_reached(metric, value) or (metric.is_accuracy and value >= PlateauRule.solved):
            return f"{begins}, and the goal is {metric.goal:g}"
        if metric.is_past(Curve([first]))[0]:
            return f"{begins}, {metric.beyond} the threshold of {metric.show(metric.threshold)}"
        return None

    def source(self, notes: Sequence[str] = ()) -> Source:
        """Returns the finished test, for `conclude`."""
        if not self.curves:
            seed, why = next(iter(self.passed_over.items()))
            raise UsageError(f"No seed was stuck. For seed {seed}, {why}. Use earlier checkpoints.")
        seeds = [name.seed for name, _ in self._ordered() if name.arm == CONTROL]
        passed = [f"Seed {seed} was passed over: {why}." for seed, why in self.passed_over.items()]
        taken = [seed for seed in seeds if seed is not None]
        return self._source_of(taken, [*passed, *self._doubts(), *notes])

    def _source_of(self, seeds: Sequence[int], notes: Sequence[str] = ()) -> Source:
        plan = self.plan
        is_across = plan.across == "seeds"
        starts = [SeedStart(seed, self.rules(seed).metric.stuck or 0.0) for seed in seeds]
        setup = Setup(
            copy_level=self.rules().metric.stuck,
            level_is_fitted=plan.copy_level is None,
            arms={arm: self._describe_arm(arm) for arm in plan.arms},
            starts=starts if is_across else None,
            looks=across.LOOKS if is_across and plan.seeds is None else None,
            **plan.metric.as_fields(),
        )
        curves = {name: curve for name, curve in self._ordered() if name.seed in (None, *seeds)}
        # Copies have been refused, on better evidence than one equal loss.
        return Source(curves, setup, notes=notes, remedies=_REMEDIES, copies={})

    def _describe_arm(self, arm: str) -> ArmInfo:
        call = f"the same pj.branch_loop call, with only the arm {arm} and another out"
        if self.plan.across == "seeds":
            return ArmInfo(command=call)
        each_seed = "across='seeds', and the stuck checkpoint of each branch.seed"
        return ArmInfo(command=call, across_command=f"{call}, with {each_seed}")

    def _ordered(self) -> list[tuple[BranchId, Curve]]:
        """Returns the curves by arm, the control first, and then as orders or seeds are taken."""
        arms = (CONTROL, *self.plan.arms)

        def place(name: BranchId) -> tuple[int, int]:
            turn = name.order if name.seed is None else self.plan.seeds_to_try.index(name.seed)
            return arms.index(name.arm), turn

        return [(name, self.curves[name]) for name in sorted(self.curves, key=place)]

    def _doubts(self) -> list[str]:
        """Returns a note if two branches were equal throughout, though chance could explain it."""
        for (one, ours), (other, theirs) in itertools.combinations(self._ordered(), 2):
            should_differ = one.arm in (other.arm, CONTROL) and not ours.diverged
            if should_differ and mistakes.agree(ours, theirs, self.plan.metric):
                return [
                    f"{describe(one)} and {describe(other)} never differed, which may be chance. "
                    "To rule out that they are one run, report an unrounded loss."
                ]
        return []
