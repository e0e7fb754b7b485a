"""The result of a branch test and its parts. `result.json` has the same names.

To add a field, declare it here and fill it in `conclude.py`. Give it a default, so that results
that were stored without it still open.
"""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from plateau_jax.config import optional
from plateau_jax.verdict.curves import UPDATES
from plateau_jax.verdict.rules import Rules


class Word(enum.StrEnum):
    """An enum whose members compare, print and are stored as their text."""

    __repr__ = str.__repr__


class RunState(Word):
    """Where a run stands. `docs/method.md` explains each."""

    BEFORE_PLATEAU = enum.auto()
    ON_PLATEAU = enum.auto()
    RISING = enum.auto()
    MEMORISING = enum.auto()
    SECOND_LEVEL = enum.auto()
    TOOK_OFF = enum.auto()
    LEARNED = enum.auto()  # at the goal or near it, with no plateau seen
    IMPROVING = enum.auto()
    DIVERGED = enum.auto()
    OTHER = enum.auto()
    UNKNOWN = enum.auto()  # a checkpoint that came with no curve


class Status(Word):
    """How a branch ended. A censored one had not taken off by then."""

    TOOK_OFF = enum.auto()
    CENSORED = enum.auto()
    DIVERGED = enum.auto()


class Skill(Word):
    """What became of a treated branch's skill with the fix off."""

    KEPT = enum.auto()
    LOST = enum.auto()
    UNFINISHED = enum.auto()  # short of the floor or still falling, and not yet lost


class Origin(Word):
    """Where a test's curves came from."""

    ENGINE = enum.auto()
    LOOP = enum.auto()
    LOGS = enum.auto()
    TABLE = enum.auto()  # of takeoff times, with no curves


class Outcome(Word):
    """What a test says about one arm."""

    PASS = enum.auto()
    FAIL = enum.auto()
    INCONCLUSIVE = enum.auto()
    NOT_DELIVERED = enum.auto()
    VOID = enum.auto()


class Reading(Word):
    """What the takeoffs say about an arm's speed, whatever became of the skill."""

    HELPS = enum.auto()
    HARMS = enum.auto()
    NO_GAIN = enum.auto()
    UNCLEAR = enum.auto()


class Method(Word):
    """The test that compares the takeoffs."""

    RANK_SUM = enum.auto()
    PAIRED = enum.auto()


class Cause(Word):
    """The rule that gave a verdict its outcome. `docs/statistics.md` has the rules."""

    CONTROL_DIVERGED = enum.auto()
    ARM_DIVERGED = enum.auto()
    NOT_DELIVERED = enum.auto()
    NO_TEST = enum.auto()
    TOO_FEW_BRANCHES = enum.auto()
    TOO_MANY_COPIES = enum.auto()
    STILL_IN_WAIT = enum.auto()
    STILL_IN_RETENTION = enum.auto()
    FIX_STAYED_ON = enum.auto()
    NEEDS_DOSE = enum.auto()
    NOT_RETAINED = enum.auto()
    CONFLICT = enum.auto()
    LATER = enum.auto()
    NO_GAIN = enum.auto()
    RETAINED = enum.auto()
    MOSTLY_RETAINED = enum.auto()
    NEEDS_GOAL = enum.auto()
    NO_RETENTION_CHECK = enum.auto()
    FLOOR_OUT_OF_REACH = enum.auto()
    HIDDEN_HARM = enum.auto()
    UNCONFIRMED = enum.auto()
    UNEVEN_RUNS = enum.auto()
    SHORT_RUNS = enum.auto()
    NOT_SOONER = enum.auto()


@dataclasses.dataclass(frozen=True)
class BranchResult:
    """How one branch ended. Updates count from the branch point.

    Attributes:
        arm: The label of its arm.
        order: The number of its data order.
        takeoff: The update of its lasting takeoff, or None.
        final: The median of the metric at its last `hold` evaluations, or None if it diverged.
        status: `took_off`, `censored` or `diverged`.
        fell_at: The first evaluation short of the threshold, after `hold` in a row past it.
        waited: The takeoff, or with none, the update that it cannot have come before.
        tokens: How many it had trained on by `waited`, if that is known.
        stopped_in: `treatment` or `retention`, if `stop="decided"` cut it short there.
        earliest: The soonest that it can have taken off, if a log leaves that in doubt.
        doubt: Why the log leaves it in doubt.
        copy_of: The order that it merely repeats. It then counts for nothing.
        still_in_wait: How many updates before `waited` trained nothing, as at a rate of 0.
        still_in_retention: The same, in the retention check.
        not_delivered: How its arm's lever failed to act. It is set only in `run.branches`, so that
            a table of those can be judged again.
        no_test: Why its arm's branches make no test. It too is set only there.
        seed: The seed of the start that it left, if that is known.
        run: In a pool, the folder that it came from.
        skill: For a treated branch: `kept`, `lost` or `unfinished`. None with nothing to check.
        after_retention: The metric when the stated retention ended. A branch may train on.
    """

    arm: str
    order: int
    takeoff: int | None
    final: float | None
    status: Status
    fell_at: int | None = None
    waited: int = 0
    tokens: int | None = None
    stopped_in: str | None = None
    earliest: int | None = None
    doubt: str | None = None
    copy_of: int | None = None
    still_in_wait: int = 0
    still_in_retention: int = 0
    not_delivered: str | None = None
    no_test: str | None = None
    seed: int | None = None
    run: str | None = optional()
    skill: Skill | None = None
    after_retention: float | None = None


Side = Sequence[BranchResult]  # the branches of one arm, or its controls


class Bounds(NamedTuple):
    """A range. Its ends are equal where the figure is known.

    Attributes:
        low: The least that the figure can be, or None for no bound.
        high: The most that it can be, or None for no bound.
    """

    low: float | None
    high: float | None


@dataclasses.dataclass(frozen=True)
class Gain:
    """The control's median wait for takeoff, compared with the arm's.

    Attributes:
        updates: Their difference, which is positive if the arm is sooner.
        ratio: The control's wait over the arm's.
        tokens: The difference, with the wait counted in tokens trained on.
        token_ratio: The ratio, counted in tokens.
    """

    updates: Bounds
    ratio: Bounds
    tokens: Bounds
    token_ratio: Bounds


@dataclasses.dataclass(frozen=True)
class Speedup:
    """How many times as fast as its control an arm takes off, with a confidence interval.

    Attributes:
        estimate: The best single figure, or None if too few takeoffs were seen.
        low: The interval's low end, or None if nothing bounds it.
        high: Its high end, or None if nothing bounds it.
    """

    estimate: float | None
    low: float | None
    high: float | None


@dataclasses.dataclass(frozen=True)
class Finals:
    """The accuracies at the end of the test.

    Attributes:
        treated: Their range over the arm's branches.
        control: Their range over the controls.
        separated: Whether the two ranges do not overlap.
    """

    treated: Bounds
    control: Bounds
    separated: bool


class Finish(NamedTuple):
    """When each side had learned the task.

    Attributes:
        level: The retention floor, or if neither side ends there, just under the better one's end.
        treated: The median update at which the arm reached it, or None for never.
        control: The same for the controls.
    """

    level: float
    treated: float | None
    control: float | None


@dataclasses.dataclass(frozen=True)
class ActedOn:
    """The weights that one lever acted on.

    Attributes:
        lever: Its name.
        part: `hidden`, `copy`, `match`, `all` or a pattern.
        weights: The paths of the arrays, with an index for one layer of a stack or for a slice.
        share: The share of the model's hidden weights that is among them.
    """

    lever: str
    part: str
    weights: Sequence[str]
    share: float


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a test says about one arm.

    Attributes:
        arm: The arm's label.
        outcome: `pass`, `fail`, `inconclusive`, `not_delivered` or `void`.
        separated: Whether every treated takeoff was seen to come strictly before every control's.
        retained: Whether few enough branches missed retention. None with nothing to check.
        p_value: The one-sided permutation p of "the arm is no sooner".
        p_family: `p_value`, allowing for the other arms by Holm's method, and across seeds for
            the looks too. A pass needs 0.05 or less.
        reason: Why it has this outcome, in words.
        p_is_bound: Whether some takeoffs were not waited for, so p is the largest still possible.
        gain: How much less the arm waited than the control.
        finals: The end accuracies. None if a branch diverged or was cut short.
        notes: Reasons to read the gain with care.
        confirm: For a pass, the command that tests the arm again on fresh data orders.
        no_test: Why the branches make no test of a fix, as with a start off the plateau.
        cause: The reason, for programs to branch on. None in a result that was stored without it.
        reading: `helps`, `harms`, `no_gain` or `unclear`. It and the next two are None in a result
            that was stored without them.
        speedup: The speed-up and its interval.
        test: `rank_sum` or `paired`.
        confidence: The interval's: 0.9, or more across seeds, where it allows for arms and looks.
        seeds: In a test across seeds, how many this arm was judged on.
        next_test: For a pass from one checkpoint, or a test that could not tell, the test to run.
        unit: What the waits were compared in: `updates`, or `tokens` or `examples` if the arm's
            updates cost more than the control's.
        floor: The value that treated branches were held to, which the controls may have lowered.
        acted_on: The weights that its levers acted on.
        finish: When each side had learned the task.
        branch_at: In a test from several checkpoints, the update of this verdict's.
    """

    arm: str
    outcome: Outcome
    separated: bool
    retained: bool | None
    p_value: float
    p_family: float
    reason: str
    p_is_bound: bool
    gain: Gain
    finals: Finals | None
    notes: tuple[str, ...] = ()
    confirm: str | None = None
    no_test: str | None = None
    cause: Cause | None = None
    reading: Reading | None = None
    speedup: Speedup | None = None
    test: Method | None = None
    confidence: float = 0.9
    seeds: int | None = None
    next_test: str | None = None
    unit: str = UPDATES
    floor: float | None = None
    acted_on: Sequence[ActedOn] = ()
    finish: Finish | None = None
    branch_at: int | None = optional()


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckResult:
    """One line of a manipulation check, which asks whether a lever did what it was told to.

    Attributes:
        arm: The arm's label.
        order: In a test, the data order that the figures are from.
        seed: In training from scratch, the seed that they are from.
        lever: The lever's name.
        measure: What was measured.
        treated: Its mean in the treated branch, or None if that is not finite.
        control: Its mean in the control.
        wanted: What it should be, in words.
        delivered: Whether it was. None for a line that is only reported.
    """

    arm: str
    order: int | None = optional()
    seed: int | None = optional()
    lever: str
    measure: str
    treated: float | None
    control: float | None
    wanted: str | None
    delivered: bool | None


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of a public function, which prints as a command or as Python that can be pasted.

    Attributes:
        function: Its name.
        in_python: Whether it was called from Python.
        words: Each argument, as it is typed.
        program: What its name follows, in a shell.
    """

    function: str
    in_python: bool
    words: Mapping[str, str]
    program: str = "python -m launch."

    def __str__(self) -> str:
        if self.in_python:
            return f"pj.{self.function}({', '.join(self.words.values())})"
        return " ".join([f"{self.program}{self.function}", *self.words.values()])


@dataclasses.dataclass(frozen=True)
class ArmInfo:
    """What is known of a treated arm besides its curves.

    Attributes:
        command: The command or the Python call that runs it alone. None for logs.
        call: The same, with its arguments apart.
        is_rerun: Whether it only stands in for a rerun of the control, as `nudge` does.
        notes: Caveats that its verdict repeats.
        not_delivered: For logs: how they show that its fix was not on.
        no_test: For logs: why they make no test of it.
        across_command: Like `command`, for a test of it across seeds that it has not had.
        rerun_shows_dose: For a loop that reports no dose: whether reruns showed that its fix goes
            on and off.
        acted_on: The weights that its levers act on.
    """

    command: str | None = None
    call: Call | None = optional()
    is_rerun: bool = False
    notes: Sequence[str] = ()
    not_delivered: str | None = optional()
    no_test: str | None = optional()
    across_command: str | None = optional()
    rerun_shows_dose: bool | None = optional()
    acted_on: Sequence[ActedOn] = ()


@dataclasses.dataclass(frozen=True)
class Borrowed:
    """A later checkpoint of the same run that a lever took weights from.

    Attributes:
        update: Its update.
        state: Where the run stood there.
        reason: The figures that say so.
    """

    update: int
    state: RunState
    reason: str


@dataclasses.dataclass(frozen=True)
class BranchPoint:
    """The checkpoint that a test began from.

    Attributes:
        run: The folder that it came from.
        seed: Its seed, or None for a checkpoint that your own loop saved.
        update: The update at which it was saved.
        state: Where its run stood there.
        reason: The figures that say so.
        checksum: SHA-256 of its arrays.
        borrowed: The later checkpoints that levers took weights from.
    """

    run: str
    seed: int | None
    update: int
    state: RunState
    reason: str
    checksum: str
    borrowed: Sequence[Borrowed] = ()


@dataclasses.dataclass(frozen=True)
class SeedStart:
    """One start of a test across seeds.

    Attributes:
        seed: Its seed. Checkpoints of your own loop are numbered from 1, in the order given.
        stuck: The stuck level from which its branches' threshold follows.
        point: Its checkpoint, if we restored it.
    """

    seed: int
    stuck: float
    point: BranchPoint | None = optional()


@dataclasses.dataclass(frozen=True)
class Timing:
    """What a job cost.

    Attributes:
        branch_updates: The updates trained, summed over branches.
        train_seconds: The time spent training.
        compile_seconds: The time spent compiling.
        resumed_from: The updates at which it resumed from a save.
    """

    branch_updates: int
    train_seconds: float
    compile_seconds: float
    resumed_from: Sequence[int]

    # Internal: several programs as one.

    @classmethod
    def total(cls, timings: Sequence["Timing"]) -> "Timing":
        return cls(
            branch_updates=sum(timing.branch_updates for timing in timings),
            train_seconds=sum(timing.train_seconds for timing in timings),
            compile_seconds=sum(timing.compile_seconds for timing in timings),
            resumed_from=[update for timing in timings for update in timing.resumed_from],
        )


@dataclasses.dataclass(frozen=True)
class FileAccount:
    """How one log file was read.

    Attributes:
        file: Its name.
        how: Its layout, in words.
        branches: The orders that it gave, by arm.
    """

    file: str
    how: str
    branches: Mapping[str, Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Account:
    """How logs were read.

    Attributes:
        files: One entry for each.
        remarks: What was inferred.
    """

    files: Sequence[FileAccount]
    remarks: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Duplicate:
    """Branches that a pool left out, since an earlier run has the same arm and orders.

    Attributes:
        run: Their folder.
        arm: Their arm.
        orders: Their orders.
    """

    run: str
    arm: str
    orders: Sequence[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """The fields of a test's result that its source of curves supplies.

    Attributes:
        copy_level: The accuracy of a model that is stuck. None for a table that does not say.
        shortcut_level: The accuracy of the best guess that needs no lookup.
        level_is_fitted: Whether the curves' stuck accuracy stands in for the copy level.
        control: The label of the control arm.
        arms: What is known of each treated arm, by label.
        doses: What each arm's levers were asked to do.
        branch_point: The shared checkpoint. Logs have `branch_at` in its place.
        fresh_optimizer: Whether every branch restarted its optimizer's moments.
        has_one_order: Whether all data orders trained alike.
        accumulates: How many updates made one step of the optimizer.
        timing: What the test cost, if we ran it.
        branch_at: For logs: the step of the shared checkpoint.
        metric: The name of a stated `Metric`. For logs: the column that was read as the accuracy.
        goal: The goal of a stated `Metric`. Levels and final values are then in its units.
        read: For logs: how they were read.
        title: In a pool: the title of the test's first run.
        takeoff_kind: The kind of question that decides takeoff, if the task has several.
        duplicates: In a pool: the branches that were left out.
        starts: Across seeds: the starts, in the order in which they were taken.
        looks: The numbers of seeds or data orders at which it may look. None if that was fixed.
        branch_points: How many checkpoints were tested together. `p_family` allows for them all.
        rules: The rules and the metric that it was judged by. Release 0.2.0 stored none.
        origin: Where its curves came from: `engine`, `loop`, `logs` or `table`.
        start: The state of its checkpoint. If that is `unknown`, the controls must show a plateau.
        has_orders: Whether branches with the same order number saw the same data.
    """

    copy_level: float | None
    shortcut_level: float | None = None
    level_is_fitted: bool = False
    control: str = "control"
    arms: Mapping[str, ArmInfo] = dataclasses.field(default_factory=dict)
    doses: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    branch_point: BranchPoint | None = optional()
    fresh_optimizer: bool | None = None
    has_one_order: bool = False
    accumulates: int = 1
    timing: Timing | None = optional()
    branch_at: int | None = optional()
    metric: str | None = optional()
    goal: float | None = optional()
    read: Account | None = optional()
    title: str | None = optional()
    takeoff_kind: str | None = None
    duplicates: Sequence[Duplicate] | None = optional()
    starts: Sequence[SeedStart] | None = optional()
    looks: Sequence[int] | None = optional()
    branch_points: int | None = optional()
    rules: Rules | None = optional()
    origin: Origin | None = optional()
    start: RunState = RunState.UNKNOWN
    has_orders: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result(Setup):
    """The result of a branch test, from the engine, from logs or from a pool.

    It has the fields of `Setup` too.

    Attributes:
        threshold: The accuracy that takeoff must pass. None for a table that does not say.
        branches: How each branch ended, the controls first.
        checks: What the levers did.
        verdicts: One for each treated arm.
        notes: Caveats on the whole test.
    """

    threshold: float | None
    branches: Sequence[BranchResult]
    checks: Sequence[CheckResult] = ()
    verdicts: Sequence[Verdict]
    notes: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Heat:
    """How one branch did in a round of a search.

    Attributes:
        arm: The label of its arm.
        order: The number of its data order.
        status: `took_off`, `censored` if it was stopped first, or `diverged`.
        wait: The updates until it crossed the threshold, or until it was stopped. If its updates
            use more tokens or examples than the control's, they count as that many more.
        margin: How far past the threshold its metric ended. It is negative if it was short of it.
    """

    arm: str
    order: int
    status: Status
    wait: float
    margin: float


@dataclasses.dataclass(frozen=True)
class Round:
    """One round of a search.

    Attributes:
        ranking: The arms that ran, best first, by this round and the earlier ones together.
        heats: How each branch did, the controls first.
    """

    ranking: Sequence[str]
    heats: Sequence[Heat]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchResult(Result):
    """The result of a search. Its fields of `Result` are those of the winner's confirmation.

    Attributes:
        winner: The label of the arm that won the race, and was then tested.
        ranking: Every arm's label, best first.
        rounds: The rounds of the race.
        change: What to change in your own training code, to do what the winner does.
    """

    winner: str
    ranking: Sequence[str]
    rounds: Sequence[Round]
    change: str


@dataclasses.dataclass(frozen=True)
class BranchPointsResult:
    """The result of a test from several checkpoints of one run.

    Attributes:
        tests: The test from each checkpoint, earliest first.
        verdicts: Those of each test in turn. Each has its `branch_at`.
    """

    tests: Sequence[Result]
    verdicts: Sequence[Verdict]


@dataclasses.dataclass(frozen=True)
class PoolInput:
    """What became of one run that was named for a pool.

    Attributes:
        run: Its folder.
        kind: The command that wrote it, or None if it cannot be read.
        test: The number of the test that it joined, from 1, or None.
        problem: Why it was left out.
        remark: Why it stands apart from the first test, or what it found if it is no test.
    """

    run: str
    kind: str | None
    test: int | None = None
    problem: str | None = optional()
    remark: str | None = optional()


@dataclasses.dataclass(frozen=True)
class PoolResult:
    """The result of `pool`. With just one test, `result.json` has its fields at the top too.

    Attributes:
        tests: One for each group of runs that could be joined.
        inputs: What became of each run.
    """

    tests: Sequence[Result]
    inputs: Sequence[PoolInput]
