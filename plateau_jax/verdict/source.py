"""A test's curves, with the facts that curves do not show. Every source of curves builds one."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from plateau_jax.verdict.curves import BranchId, Curve
from plateau_jax.verdict.results import BranchResult, CheckResult, Result, Setup
from plateau_jax.verdict.rules import Rules

Curves = Mapping[BranchId, Curve]
# Takes an arm's label, its curves and its controls', and returns its manipulation check.
Checker = Callable[[str, Sequence[Curve], Sequence[Curve]], Sequence[CheckResult]]


@dataclasses.dataclass(frozen=True)
class Source:
    """All that a verdict depends on."""

    curves: Curves  # the controls first
    setup: Setup  # the rules, the arms and the start; the result repeats these fields
    check: Checker = lambda *_: ()
    notes: Sequence[str] = ()
    table: Mapping[BranchId, BranchResult] = dataclasses.field(default_factory=dict)  # no curves

    @classmethod
    def of(cls, result: Result, curves: Curves) -> "Source":
        """Returns the source that a result came from."""
        setup = Setup(
            **{field.name: vars(result)[field.name] for field in dataclasses.fields(Setup)}
        )
        table = {} if curves else {name_of(branch): branch for branch in result.branches}

        def check(arm: str, *_: Sequence[Curve]) -> list[CheckResult]:
            return [line for line in result.checks if line.arm == arm]

        return cls(curves, setup, check, result.notes, table)

    @property
    def rules(self) -> Rules:
        assert self.setup.rules
        return self.setup.rules

    def rules_of(self, branch: BranchId) -> Rules:
        """Returns the rules of one branch. Across seeds, each start has its own stuck level."""
        return self._rules_by_seed.get(branch.seed, self.rules)

    def branches_of(self, arm: str) -> list[BranchId]:
        return [branch for branch in self.curves or self.table if branch.arm == arm]

    def controls_of(self, arm: str) -> list[BranchId]:
        """Returns the controls that an arm is judged against: those of its own seeds and jobs."""
        treated, controls = self.branches_of(arm), self.branches_of(self.setup.control)
        if treated[0].run is None and not self.setup.starts:
            return controls
        # A pool lists a control once if it ended alike in several jobs.
        listed = {(control.seed, control.order): control for control in reversed(controls)}
        own = [branch._replace(arm=self.setup.control) for branch in treated]
        return [each if each in controls else listed[each.seed, each.order] for each in own]

    def curves_of(self, branches: Sequence[BranchId]) -> list[Curve]:
        return [self.curves[branch] for branch in branches if branch in self.curves]

    @property
    def draws(self) -> list[int]:
        """The seeds of a test across seeds, or else the data orders, as they were taken."""
        if self.setup.starts is not None:
            return [start.seed for start in self.setup.starts]
        return sorted({branch.order for branch in self.curves or self.table})

    def first_draws(self, count: int) -> "Source":
        """Returns the test as it stood when it had so many seeds or data orders."""
        starts, draws = self.setup.starts, self.draws[:count]
        kept = [b for b in self.curves or self.table if (b.seed if starts else b.order) in draws]
        return dataclasses.replace(
            self,
            curves={branch: curve for branch, curve in self.curves.items() if branch in kept},
            table={branch: ending for branch, ending in self.table.items() if branch in kept},
            setup=dataclasses.replace(self.setup, starts=starts and starts[:count]),
        )

    @functools.cached_property
    def _rules_by_seed(self) -> dict[int | None, Rules]:
        metric = self.rules.metric
        return {
            start.seed: dataclasses.replace(self.rules, metric=metric.stuck_at(start.stuck))
            for start in self.setup.starts or ()
        }


def name_of(branch: BranchResult) -> BranchId:
    return BranchId(branch.arm, branch.order, branch.run, branch.seed)
