"""Which finished tests belong together, and the one source of curves that they then make."""

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax.errors import UsageError
from plateau_jax.report.reasons import family_notes
from plateau_jax.store.migrations import with_rules
from plateau_jax.store.run_folder import differences
from plateau_jax.verdict.comparison import OFF_PLATEAU
from plateau_jax.verdict.curves import CONTROL, BranchId, Curve
from plateau_jax.verdict.looks import least_certain
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import (
    ArmInfo,
    BranchPoint,
    CheckResult,
    Duplicate,
    Result,
    SeedStart,
    Setup,
    Timing,
)
from plateau_jax.verdict.rules import MOST_ORDERS, fewest_pairs
from plateau_jax.verdict.source import Source

# These say what a job ran, where it began or how it was laid out, and not what a branch does.
_UNSHARED = ("arms", "orders", "across", "checkpoint", "first_update", "file", "levers", "preset")
_UNSHARED_SETTINGS = ("baseline.", "plateau.", "test.usual_wait", "test.keep_every", "tile_width")


@dataclasses.dataclass(frozen=True)
class Part:
    """One finished test. Its arms may go by other labels than in its folder."""

    run: str
    config: Mapping[str, Any]
    result: Result
    curves: Mapping[BranchId, Curve]
    code: Mapping[str, str]  # the hash of each arm that has a user's lever

    @classmethod
    def of(
        cls, run: str, config: Mapping[str, Any], result: Result, curves: Sequence[Curve]
    ) -> "Part":
        seed = result.branch_point and result.branch_point.seed
        named = {BranchId(c.arm, c.number, run, c.records[0].get("seed", seed)): c for c in curves}
        return cls(run, config, with_rules(result, config), named, config["job"].get("levers", {}))

    @property
    def points(self) -> dict[Any, BranchPoint]:
        """Its checkpoints, by seed."""
        if self.result.branch_point:
            return {self.result.branch_point.seed: self.result.branch_point}
        return {start.seed: start.point for start in self.result.starts or () if start.point}

    @property
    def starts(self) -> Sequence[SeedStart]:
        stuck = Metric.of(self.result).stuck or 0.0
        return self.result.starts or [SeedStart(s, stuck, p) for s, p in self.points.items()]

    @property
    def may_join_seeds(self) -> bool:
        """Whether its seeds are known and stuck, and no result decided how much of it ran."""
        if self.result.looks or self.config["job"]["test.stop"] == "decided":
            return False
        points = self.points.values()
        return all(p.seed is not None and p.state not in OFF_PLATEAU for p in points)

    def pooling_key(self, beside: "Part", *, across_seeds: bool) -> dict[str, Any]:
        """Returns what must be equal for it to join that test."""
        job = self.config["job"]
        terms: dict[str, Any] = {}
        if across_seeds:
            for seed in self.points.keys() & beside.points.keys():
                terms[f"the checkpoint of seed {seed}"] = self.points[seed].checksum[:10]
        elif self.result.branch_point:
            terms["the checkpoint"] = self.result.branch_point.checksum[:10]
            terms["its update"] = self.result.branch_point.update
        else:
            terms["the test across seeds"] = self.run
        for name, value in job.items():
            if name not in _UNSHARED and not name.startswith(_UNSHARED_SETTINGS):
                terms[name] = value
        if self.config["source"]["task"]:  # format 1 may hold a hash of code that was all ours
            terms.pop("code", None)
        # A loss at the checkpoint rounds differently in each program.
        if self.result.goal is None and not across_seeds:
            terms["the threshold"] = self.result.threshold
        if job["test.stop"] == "decided":  # its branches were cut short by what its orders showed
            terms["under --stop=decided, the list of orders"] = job["orders"]
        for arm in self.result.arms:
            if arm in beside.result.arms:
                terms[f"the dose of {arm}"] = self.result.doses[arm]
                terms[f"the code of {arm}"] = self.code.get(arm)
        return terms

    def labelled_like(self, others: Sequence["Part"]) -> "Part":
        """Gives each arm the label that they gave the same doses, as `muon:lr=3e-4` for `muon`."""
        labels = {CONTROL: CONTROL}
        for arm, doses in self.result.doses.items():
            theirs = [pair for other in others for pair in other.result.doses.items()]
            labels[arm] = next((label for label, same in theirs if same == doses), arm)
        arms = {}
        for arm, info in self.result.arms.items():
            notes = [note.replace(arm, labels[arm]) for note in info.notes]
            arms[labels[arm]] = dataclasses.replace(info, notes=notes)
        result = dataclasses.replace(
            self.result,
            arms=arms,
            doses={labels[arm]: doses for arm, doses in self.result.doses.items()},
            checks=[dataclasses.replace(c, arm=labels[c.arm]) for c in self.result.checks],
        )
        curves = {}
        for branch, curve in self.curves.items():
            records = [record | {"arm": labels[branch.arm]} for record in curve.records]
            curves[branch._replace(arm=labels[branch.arm])] = Curve(records)
        code = {labels[arm]: hashed for arm, hashed in self.code.items()}
        return Part(self.run, self.config, result, curves, code)


@dataclasses.dataclass(frozen=True)
class Group:
    """Tests that give one result. `why_apart` says why they did not join the first group."""

    parts: list[Part]
    is_across_seeds: bool
    why_apart: str = ""


def join(parts: Sequence[Part]) -> list[Group]:
    """Groups tests across seeds where their arms have enough, and the rest by checkpoint."""
    alike: list[Group] = []
    for part in parts:
        if part.may_join_seeds:
            _place(part, alike, across_seeds=True)
    groups = [Group(_with_enough_seeds(group.parts), True, group.why_apart) for group in alike]
    groups = [group for group in groups if group.parts]
    if groups:
        groups[0] = dataclasses.replace(groups[0], why_apart="")
    taken = {part.run for group in groups for part in group.parts}
    for part in parts:
        if part.run not in taken:
            _place(part, groups, across_seeds=False)
    return groups


def _place(part: Part, groups: list[Group], *, across_seeds: bool) -> None:
    """Adds a test to the first group that it fits, or to a new one."""
    for group in groups:
        if group.is_across_seeds == across_seeds and not _misfit(part, group.parts, across_seeds):
            group.parts.append(part.labelled_like(group.parts))
            return
    why = _why_apart(part, groups[0]) if groups else ""
    groups.append(Group([part], across_seeds or bool(part.result.starts), why))


def _misfit(part: Part, others: Sequence[Part], across_seeds: bool) -> str:
    """Describes how a test differs from the first of the others that it cannot join, if any."""
    relabelled = part.labelled_like(others)
    for other in others:
        theirs = other.pooling_key(relabelled, across_seeds=across_seeds)
        found = differences(theirs, relabelled.pooling_key(other, across_seeds=across_seeds))
        if found:
            return found
    return ""


def _why_apart(part: Part, first: Group) -> str:
    tests = (part, first.parts[0])
    if any(test.result.looks for test in tests):
        return "Apart from test 1, since a test that chose its number of seeds stands alone."
    may_join = all(test.may_join_seeds for test in tests)
    if may_join and not _misfit(part, first.parts, across_seeds=True):
        return (
            "Apart from test 1, since it has another checkpoint or other arms. Tests join across "
            f"seeds once each of their arms has run on {fewest_pairs()} seeds."
        )
    misfit = _misfit(part, first.parts, across_seeds=may_join and first.is_across_seeds)
    return f"Apart from test 1, since {misfit}."


def _with_enough_seeds(parts: list[Part]) -> list[Part]:
    """Leaves out each test with an arm that too few seeds have run."""
    seeds = collections.defaultdict(set)
    for part in parts:
        for branch in part.curves:
            seeds[branch.arm].add(branch.seed)
    rare = {arm for arm, own in seeds.items() if len(own) < fewest_pairs()}
    kept = [part for part in parts if not rare & part.result.arms.keys()]
    return parts if len(kept) == len(parts) else _with_enough_seeds(kept)


def as_source(group: Group) -> Source:
    """Joins tests as if one job had run them. Where they repeat a branch, the first counts."""
    parts = group.parts
    arms = dict.fromkeys(arm for part in parts for arm in part.result.arms)
    owners = {arm: _owners(arm, parts) for arm in arms}
    controls, treated = {}, {}
    for arm in arms:
        for branch, part in owners[arm].items():
            control = branch._replace(arm=CONTROL)
            controls[control] = part.curves[control]
            treated[branch] = part.curves[branch]

    def check(arm: str, *_: Sequence[Curve]) -> list[CheckResult]:
        """Returns the lines of the first job in which the arm failed, or else of the first job."""
        each = [[c for c in p.result.checks if c.arm == arm] for p in owners[arm].values()]
        return next((own for own in each if any(c.delivered is False for c in own)), each[0])

    first = parts[0]
    rules = first.result.rules
    assert rules
    starts = _starts(parts) if group.is_across_seeds else None
    if starts:
        usual = statistics.median(start.stuck for start in starts)
        rules = dataclasses.replace(rules, metric=rules.metric.stuck_at(usual))
    duplicates = _duplicates(parts, owners)
    is_fitted = first.result.level_is_fitted
    setup = Setup(
        copy_level=rules.metric.stuck if starts and is_fitted else first.result.copy_level,
        shortcut_level=first.result.shortcut_level,
        level_is_fitted=is_fitted,
        metric=first.result.metric,
        goal=first.result.goal,
        arms={arm: _shared_info(arm, list(owners[arm].values())) for arm in arms},
        doses={arm: doses for part in parts for arm, doses in part.result.doses.items()},
        branch_point=None if starts else first.result.branch_point,
        fresh_optimizer=first.result.fresh_optimizer,
        has_one_order=any(part.result.has_one_order for part in parts),
        accumulates=first.result.accumulates,
        timing=Timing.total([part.result.timing for part in parts if part.result.timing]),
        title=first.config["title"],
        takeoff_kind=first.config["takeoff_kind"],
        duplicates=duplicates,
        starts=starts,
        looks=first.result.looks,
        rules=rules,
        origin=first.result.origin,
        # Runs of different lengths may have read one checkpoint differently.
        start=least_certain([part.result.start for part in parts]),
    )
    if starts and len(parts) > 1:  # no job knows which seeds the others have used
        fresh = "the same jobs on twice as many fresh seeds, pooled apart from these"
        infos = {a: dataclasses.replace(i, across_command=fresh) for a, i in setup.arms.items()}
        setup = dataclasses.replace(setup, arms=infos)
    # Each job's note on its number of arms gives way to the pool's.
    outdated = {note for part in parts for note in family_notes(part.result)}
    notes = [note for part in parts for note in part.result.notes if note not in outdated]
    curves = dict(sorted(controls.items(), key=lambda pair: _place_of(pair[0]))) | treated
    return Source(curves, setup, check, [*_remarks(parts, duplicates), *notes])


def _starts(parts: Sequence[Part]) -> list[SeedStart]:
    by_seed: dict[int, SeedStart] = {}
    for part in parts:
        for start in part.starts:
            by_seed.setdefault(start.seed, start)
    return [by_seed[seed] for seed in sorted(by_seed)]


def _place_of(branch: BranchId) -> tuple[int, int]:
    return branch.seed or 0, branch.order


def _owners(arm: str, parts: Sequence[Part]) -> dict[BranchId, Part]:
    """Returns the arm's branches, each with the test that it is taken from."""
    first_at: dict[tuple[int, int], tuple[BranchId, Part]] = {}
    for part in parts:
        for branch in part.curves:
            if branch.arm == arm:
                first_at.setdefault(_place_of(branch), (branch, part))
    orders = max(collections.Counter(seed for seed, _ in first_at).values())
    if orders > MOST_ORDERS:
        raise UsageError(
            f"{arm} has {orders} orders, and p is computed for at most {MOST_ORDERS}. "
            "Name fewer runs."
        )
    return dict(first_at[place] for place in sorted(first_at))


def _duplicates(
    parts: Sequence[Part], owners: Mapping[str, Mapping[BranchId, Part]]
) -> list[Duplicate]:
    duplicates = []
    for arm, owned in owners.items():
        for part in parts:
            repeated = [b.order for b in part.curves if b.arm == arm and b not in owned]
            if repeated:
                duplicates.append(Duplicate(part.run, arm, repeated))
    return duplicates


def _shared_info(arm: str, parts: Sequence[Part]) -> ArmInfo:
    """Returns what the first test says of an arm, with the notes that hold in every test."""
    first, *rest = [part.result.arms[arm] for part in parts]
    notes = [note for note in first.notes if all(note in other.notes for other in rest)]
    return dataclasses.replace(first, notes=notes)


def _remarks(parts: Sequence[Part], duplicates: Sequence[Duplicate]) -> list[str]:
    remarks = []
    for duplicate in duplicates:
        orders = ", ".join(map(str, duplicate.orders))
        remarks.append(
            f"Duplicate: {duplicate.run} repeats {duplicate.arm} on order {orders}. "
            "Only the run named first counts."
        )
    platforms = []
    for part in parts:
        where = {name: part.config[name] for name in ("plateau_jax", "git_commit", "device")}
        platforms.append(where | part.config["versions"])
    changes = next(filter(None, (differences(platforms[0], each) for each in platforms)), "")
    if changes:
        remarks.append(f"The jobs did not all run on the same software and device: {changes}.")
    return remarks
