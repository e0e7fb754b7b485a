"""Reports a branch test, a pool or a run from scratch, in words and tables."""

import dataclasses
import math
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from plateau_jax.diagnosis.seeds import RecipeResult, SeedResult, TrainResult
from plateau_jax.errors import printable
from plateau_jax.report import effects
from plateau_jax.report.calls import changed
from plateau_jax.report.progress import duration
from plateau_jax.report.reasons import failed_check
from plateau_jax.report.text import Summary, Table, count, define_takeoff, fixed, how_read, number
from plateau_jax.report.verdicts import (
    describe_speedup,
    describe_weights,
    name_outcome,
    next_commands,
    rank_of,
    state_verdict,
)
from plateau_jax.verdict.curves import TREATMENT, Curve
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import (
    Bounds,
    BranchPoint,
    BranchPointsResult,
    BranchResult,
    CheckResult,
    Finals,
    Heat,
    Outcome,
    PoolResult,
    Result,
    SearchResult,
    SeedStart,
    Speedup,
    Status,
    Verdict,
)

_NO_VERDICT = (
    "Runs from scratch get no verdict, since the wait varies too much from seed to seed. The cost "
    "of "
    "a model that learned includes the seeds that did not."
)
_STATUSES = {
    Status.TOOK_OFF: "took off",
    Status.CENSORED: "no takeoff",
    Status.DIVERGED: "diverged",
}
_MOST_SENTENCES = 3  # with more arms, a table has their verdicts
_MOST_LISTED = 8  # takeoffs in a cell


def summarise_test(title: str, result: Result) -> Summary:
    """Reports a branch test, whichever source its curves came from."""
    metric = Metric.of(result)
    verdicts = sorted(result.verdicts, key=rank_of)
    details = [_branches_table(result, metric), _checks_table(result.checks)]
    details.append(_gains_table(verdicts, metric))
    if result.starts:
        details.append(_starts_table(result.starts, metric))
    findings = _state_verdicts(verdicts)
    notes = [state for state in map(state_verdict, verdicts) if state not in findings]
    notes += [f"{verdict.arm}: {note}" for verdict in verdicts for note in verdict.notes]
    if result.branch_point:
        notes.append(f"At the checkpoint, {result.branch_point.reason}.")
    weights = [describe_weights(acted) for verdict in verdicts for acted in verdict.acted_on]
    return Summary(
        f"{title}{_describe_start(result)}",
        findings,
        tables=[_arms_table(result, verdicts, metric)],
        context=[*how_read(result.read), *dict.fromkeys(weights)],
        commands=[command for verdict in verdicts for command in next_commands(verdict)],
        details=details,
        notes=[*notes, *result.notes],
    )


def _state_verdicts(verdicts: Sequence[Verdict]) -> list[str]:
    """Takes them best first. Of many, it states the best and those that did not run as meant."""
    if len(verdicts) <= _MOST_SENTENCES:
        return [*map(state_verdict, verdicts)]
    passes = sum(verdict.outcome == Outcome.PASS for verdict in verdicts)
    faulty = [verdict for verdict in verdicts[1:] if verdict.outcome == Outcome.NOT_DELIVERED]
    tally = f"{passes or 'None'} of the {len(verdicts)} arms pass{'es' * (passes < 2)}."
    return [f"{tally} The best is {state_verdict(verdicts[0])}", *map(state_verdict, faulty)]


def _arms_table(result: Result, verdicts: Sequence[Verdict], metric: Metric) -> Table:
    rows = []
    for arm in (result.control, *(verdict.arm for verdict in verdicts)):
        own = [branch for branch in result.branches if branch.arm == arm]
        finals = [
            branch.final for branch in own if branch.final is not None and not branch.stopped_in
        ]
        rows.append(
            [
                arm,
                _list_takeoffs(own),
                metric.show(statistics.median(finals)) if finals else "stopped early",
            ]
        )
    header = ["arm", f"takeoff on each {'seed' if result.starts else 'data order'}"]
    header.append(f"final {metric.name}")
    if len(verdicts) > _MOST_SENTENCES:
        header += ["verdict", "speed-up (interval)"]
        cells = [["", ""], *([name_outcome(v), describe_speedup(v.speedup)] for v in verdicts)]
        rows = [[*row, *own] for row, own in zip(rows, cells, strict=True)]
    title = "Takeoff: updates from the checkpoint until the plateau ends."
    if result.threshold is not None and not result.starts:
        title = (
            "Takeoff: updates from the checkpoint until "
            f"{define_takeoff(metric, result.threshold)}."
        )
    return Table(title, header, rows)


def _list_takeoffs(branches: Sequence[BranchResult]) -> str:
    def show(branch: BranchResult) -> str:
        if branch.status == Status.DIVERGED:
            return "diverged"
        return f">{branch.waited:,}" if branch.takeoff is None else f"{branch.takeoff:,}"

    if len(branches) <= _MOST_LISTED:
        return "  ".join(map(show, branches))
    ordered = sorted(branches, key=lambda branch: (branch.takeoff is None, branch.waited))
    first, middle, last = (show(ordered[index]) for index in (0, len(ordered) // 2, -1))
    return f"{first} to {last} (median {middle})" if first != last else first


def summarise_search(title: str, result: SearchResult) -> Summary:
    """Reports the winner's test, and the race that chose it."""
    rows = []
    for place, arm in enumerate(result.ranking, 1):
        heats = [heat for each in result.rounds for heat in each.heats if heat.arm == arm]
        rounds = sum(arm in each.ranking for each in result.rounds)
        rows.append([str(place), arm, str(rounds), *_describe_heats(heats)])
    race = Table(
        "The race, in which each round stops its slower half early:",
        ["rank", "arm", "rounds run", "took off in time", "their median takeoff"],
        rows,
    )
    test = summarise_test(title, result)
    winner = f"The fastest of {len(rows)} arms"
    if not any(
        h.status == Status.TOOK_OFF for h in result.rounds[0].heats if h.arm != result.control
    ):
        winner = f"None of the {len(rows)} arms took off by the cap. The one that came nearest"
    findings = [f"{winner} was tested again, on new data. {test.findings[0]}"]
    commands = list(test.commands)
    if result.verdicts[0].outcome == Outcome.PASS:
        findings.append(f"In your own code: {result.change[0].lower()}{result.change[1:]}")
    elif call := result.arms[result.winner].call:
        unused = 1 + max(branch.order for branch in result.branches)
        second = changed(call, arms=result.ranking[1:2], orders=6, first_order=unused)
        commands.append(("To test the runner-up:", str(second)))
    return dataclasses.replace(
        test, findings=findings, tables=[*test.tables, race], commands=commands
    )


def _describe_heats(heats: Sequence[Heat]) -> list[str]:
    waits = [heat.wait for heat in heats if heat.status == Status.TOOK_OFF]
    diverged = ", and diverged" * any(heat.status == Status.DIVERGED for heat in heats)
    median = f"{statistics.median(waits):,.0f}" if waits else "-"
    return [f"{len(waits)} of {len(heats)}{diverged}", median]


def summarise_branch_points(title: str, result: BranchPointsResult) -> Summary:
    """Reports each arm's verdict from each checkpoint, and then each test in a section."""
    sections = [summarise_test("Branch test", test) for test in result.tests]
    best = min(result.verdicts, key=rank_of)
    rows = [
        [
            verdict.arm,
            count(verdict.branch_at),
            name_outcome(verdict),
            describe_speedup(verdict.speedup),
        ]
        for verdict in sorted(result.verdicts, key=lambda verdict: verdict.arm)
    ]
    table = Table(
        "The speed-up compares the updates from each checkpoint until the plateau ends.",
        ["arm", "from update", "verdict", "speed-up (90% interval)"],
        rows,
    )
    finding = f"The best result is from update {count(best.branch_at)}, for {state_verdict(best)}"
    context = list(dict.fromkeys(line for section in sections for line in section.context))
    return Summary(title, [finding], [table], context, next_commands(best), sections=sections)


def list_verdicts(rows: Sequence[Mapping[str, Any]], folder: str) -> str:
    """Lays out the rows of `pj.runs`."""
    cells = []
    for row in rows:
        speedup = Speedup(
            *(None if math.isnan(row[k]) else row[k] for k in ("speedup", "low", "high"))
        )
        where = [f"{row['date']:%Y-%m-%d %H:%M}", row["checkpoint"], row["arm"]]
        cells.append([*where, describe_speedup(speedup), row["outcome"], row["path"]])
    table = Table("", ["date", "checkpoint", "arm", "speed-up", "outcome", "path"], cells)
    return table.to_text() if rows else f"There is no finished test under {printable(folder)}."


def summarise_pool(title: str, result: PoolResult) -> Summary:
    """Reports each test's verdicts, and where each run went."""
    sections = []
    for index, test in enumerate(result.tests, 1):
        section = summarise_test(f"Test {index}, on {test.title}", test)
        figures = [figure_name(name, index) for name in ("curves", *effects.available(test))]
        sections.append(dataclasses.replace(section, figures=figures))
    findings = [
        f"Test {index}. " * (len(sections) > 1) + finding
        for index, section in enumerate(sections, 1)
        for finding in section.findings
    ]
    findings += [f"Left out: {each.run}. {each.problem}" for each in result.inputs if each.problem]
    rows = [[each.run, each.kind or "-", str(each.test or "-")] for each in result.inputs]
    runs = Table("Runs", ["folder", "command", "pooled into test"], rows)
    remarks = [f"{each.run}: {each.remark}" for each in result.inputs if each.remark]
    if len(sections) != 1:
        return Summary(title, findings, [runs], remarks, sections=sections)
    (only,) = sections
    return dataclasses.replace(
        only,
        title=f"{title}: {result.tests[0].title}",
        findings=findings,
        context=[*only.context, *remarks],
        details=[*only.details, runs],
    )


def summarise_training(title: str, result: TrainResult, diagnose: str) -> Summary:
    """Reports runs from scratch. `diagnose` is the command that diagnoses them."""
    metric, level = Metric.of(result), result.copy_level
    learned = (
        f"{result.learned_level:g}" if metric.is_accuracy else metric.show(result.learned_level)
    )
    levels = (
        f"Guessing among a row's values scores {level:.3f}, and the best guess that needs no "
        "lookup "
        f"scores {fixed(result.shortcut_level)}."
    )
    if result.level_is_fitted:
        levels = f"The stuck level of {metric.name} is {metric.show(level)}."
    columns = (
        f"Takeoff: the update from which {define_takeoff(metric, result.threshold)}. "
        f"Learned: the update from which it stays {metric.beyond} {learned}."
    )
    return Summary(
        title,
        _count_takeoffs(result),
        tables=[_seeds_table(columns, result.runs, metric)],
        commands=[("To see whether a seed is stuck, and what to try:", diagnose)],
        details=[
            _recipes_table(result.recipes),
            _accuracies_table(result.runs),
            _checks_table(result.checks),
        ],
        notes=[levels, *result.notes, *[_NO_VERDICT] * bool(result.recipes)],
    )


def summarise_unfinished(
    title: str, curves: Sequence[Curve], counted_by: str, metric: Metric
) -> Summary:
    """Reports the latest evaluation of each `seed` or `order`."""
    rows = []
    for curve in curves:
        last = curve.records[-1]
        when = [count(last["update"]), last["phase"]]
        rows.append([curve.arm, str(curve.number), *when, metric.show(curve.last(metric.name))])
    table = Table("Latest evaluations", ["arm", counted_by, "update", "phase", metric.name], rows)
    return Summary(title, ["Not finished. Repeat the command to resume."], [table])


def figure_name(kind: str, test: int) -> str:
    """Names a figure of one of a pool's tests, which count from 1."""
    return kind if test == 1 else f"{kind}_{test}"


def name_origin(start: BranchPoint) -> str:
    source = start.run if start.seed is None else f"seed {start.seed}"
    return f"{source} at update {start.update:,}"


def _describe_start(result: Result) -> str:
    if result.starts:
        return f", from {len(result.starts)} stuck seeds"
    if result.branch_point:
        return f", from {name_origin(result.branch_point)}"
    return "" if result.branch_at is None else f", from step {result.branch_at:,}"


def _starts_table(starts: Sequence[SeedStart], metric: Metric) -> Table:
    rows = []
    for start in starts:
        row = [str(start.seed), metric.show(metric.stuck_at(start.stuck).threshold)]
        if start.point:
            row += [count(start.point.update), start.point.run]
        rows.append(row)
    return Table(
        "Checkpoints", ["seed", "takeoff threshold", "update", "run"][: len(rows[0])], rows
    )


def _branches_table(result: Result, metric: Metric) -> Table:
    branches = result.branches
    names = ["arm", "order"]
    if result.starts:
        has_orders = len({(b.seed, b.order) for b in branches}) > len(result.starts)
        names = ["arm", "seed", "order"] if has_orders else ["arm", "seed"]
    # Pooled jobs each have their own controls, and only the folder tells those apart.
    needs_run = len({(b.arm, b.seed, b.order) for b in branches}) < len(branches)
    rows = []
    for branch in branches:
        row = [str(getattr(branch, name)) for name in names]
        row += [count(branch.takeoff), metric.show(branch.final), _describe_ending(branch)]
        rows.append([*row, str(branch.run)] if needs_run else row)
    header = [*names, "takeoff", f"final {metric.name}", "how it ended"]
    return Table("Each branch", [*header, "run"] if needs_run else header, rows)


def _describe_ending(branch: BranchResult) -> str:
    if branch.stopped_in == TREATMENT:
        return f"stopped early, with no takeoff by {branch.waited:,}"
    words = _STATUSES[branch.status]
    if branch.fell_at is not None:
        words += f", fell back at {branch.fell_at:,}"
    if branch.stopped_in:
        words += ", stopped early"
    if branch.doubt:
        words += f"; the log {branch.doubt}"
    if branch.still_in_wait or branch.still_in_retention:
        words += f"; stood still for {branch.still_in_wait + branch.still_in_retention:,} updates"
    if branch.copy_of is not None:
        words += f"; a copy of order {branch.copy_of}"
    return words


def _checks_table(checks: Sequence[CheckResult]) -> Table:
    rows = []
    for check in checks:
        delivered = {True: "yes", False: "NO", None: ""}[check.delivered]
        means = [number(check.treated), number(check.control)]
        rows.append([check.arm, check.measure, *means, check.wanted or "", delivered])
    header = ["arm", "measure", "with the fix", "in the control", "should be", "as it should be"]
    return Table("Checks that the fix really acted", header, rows)


def _gains_table(verdicts: Sequence[Verdict], metric: Metric) -> Table:
    has_tokens = any(verdict.gain.tokens != (None, None) for verdict in verdicts)
    rows = []
    for verdict in verdicts:
        gain = verdict.gain
        row = [verdict.arm, _span(gain.updates, "{:+,.0f}".format), _ratio(gain.ratio)]
        if has_tokens:
            row += [_span(gain.tokens, "{:+,.0f}".format), _ratio(gain.token_ratio)]
        rows.append([*row, _describe_finals(verdict.finals, metric)])
    header = [
        "arm",
        "updates saved",
        "speed-up",
        *["tokens saved", "speed-up in tokens"] * has_tokens,
    ]
    title = "The arm's median takeoff, compared with the control's"
    return Table(title, [*header, f"final {metric.name}"], rows)


def _describe_finals(finals: Finals | None, metric: Metric) -> str:
    if finals is None:
        return "-"
    apart = ", with no overlap" if finals.separated else ""
    ours, theirs = (_span(bounds, metric.show) for bounds in (finals.treated, finals.control))
    return f"{ours}, against the control's {theirs}{apart}"


def _ratio(bounds: Bounds) -> str:
    return "unknown" if bounds == (0, None) else _span(bounds, "{:.2f}".format)


def _span(bounds: Bounds, form: Callable[[float], str]) -> str:
    low, high = (None if end is None else form(end) for end in bounds)
    if low and high:
        return low if low == high else f"{low} to {high}"
    if low:
        return f"{low} or more"
    return f"{high} or less" if high else "unknown"


def _count_takeoffs(result: TrainResult) -> list[str]:
    """Returns a finding for each arm."""
    up_to = "up to " if any(run.stopped_at for run in result.runs) else ""
    recipes = {recipe.arm: recipe for recipe in result.recipes}
    arms = list(dict.fromkeys(run.arm for run in result.runs))
    findings = []
    for arm in arms:
        took_off = [run.status == Status.TOOK_OFF for run in result.runs if run.arm == arm]
        finding = f"{sum(took_off)} of {len(took_off)} seeds took off"
        finding += f" in {up_to}{result.updates:,} updates."
        if arm in recipes:
            finding += _describe_cost(recipes[arm])
        findings.append(f"{arm}: {finding}" if len(arms) > 1 else finding)
    problems = (failed_check([c for c in result.checks if c.arm == arm]) for arm in arms)
    return findings + [f"Warning: {problem}." for problem in problems if problem]


def _describe_cost(recipe: RecipeResult) -> str:
    if recipe.seconds_per_learned is None:
        return " None learned."
    cost = duration(recipe.seconds_per_learned)
    return f" {recipe.learned} learned, at {cost} of training for each."


def _recipes_table(recipes: Sequence[RecipeResult]) -> Table:
    rows = [
        [
            recipe.arm,
            f"{recipe.learned} of {recipe.seeds}",
            count(recipe.first_learned),
            number(1000 * recipe.seconds_per_update),
            fixed(recipe.seconds_per_learned, 1),
            number(recipe.movement),
            f"{number(recipe.first_weight_rms)} to {number(recipe.last_weight_rms)}",
        ]
        for recipe in recipes
    ]
    header = ["arm", "seeds that learned", "first learned at", "ms per update"]
    header += ["seconds per learned model", "RMS of a step", "RMS of the weights"]
    return Table("Cost of each arm", header, rows)


def _seeds_table(title: str, runs: Sequence[SeedResult], metric: Metric) -> Table:
    cells = []
    for run in runs:
        updates = [run.takeoff, run.learned_at]
        final = "diverged" if run.status == Status.DIVERGED else metric.show(run.final)
        if run.stopped_at is not None:
            final += f" (missed the early check at {run.stopped_at:,})"
        cells.append([*map(count, updates), final])
    return _by_seed(title, runs, ["takeoff", "learned", f"final {metric.name}"], cells)


def _accuracies_table(runs: Sequence[SeedResult]) -> Table:
    """Tabulates accuracy by kind of question and by entity bucket, and at a curriculum's switch."""

    def title(metric: str) -> str:
        with_range = re.sub(r"(\d+)_(\d+)", r"\1-\2", metric.replace("_accuracy", ""))
        return with_range.replace("_", " ")

    first = runs[0]
    header = [f"{title(metric)} at the switch" for metric in first.at_switch]
    header += map(title, first.ends)
    cells = []
    for run in runs:
        at_switch = [fixed(run.at_switch.get(metric)) for metric in first.at_switch]
        cells.append(at_switch + [fixed(run.ends.get(metric)) for metric in first.ends])
    return _by_seed("Accuracy at the end, by kind", runs if header else [], header, cells)


def _by_seed(
    title: str, runs: Sequence[SeedResult], header: Sequence[str], cells: Sequence[Sequence[str]]
) -> Table:
    rows = [[run.arm, str(run.seed), *own] for run, own in zip(runs, cells, strict=False)]
    if len({run.arm for run in runs}) > 1:
        return Table(title, ["arm", "seed", *header], rows)
    return Table(title, ["seed", *header], [row[1:] for row in rows])
