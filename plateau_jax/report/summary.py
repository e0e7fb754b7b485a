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
from plateau_jax.report.progress import duration
from plateau_jax.report.text import Summary, Table, count, define_takeoff, fixed, how_read, number
from plateau_jax.report.verdicts import describe_speedup, next_commands, state_verdict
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
    "Recipes from scratch get no verdict, since each seed draws its own wait. A model's cost "
    "counts the stalled seeds too, at the recipe's speed when timed alone."
)


def summarise_test(title: str, result: Result) -> Summary:
    """Reports a branch test, whichever source its curves came from."""
    metric = Metric.of(result)
    tables = [_branches_table(result, metric), _checks_table(result.checks)]
    tables.append(_gains_table(result.verdicts, metric))
    if result.starts:
        tables.insert(0, _starts_table(result.starts, metric))
    return Summary(
        title,
        context=_describe_start(result, metric),
        tables=[table for table in tables if table.rows],
        findings=[state_verdict(verdict) for verdict in result.verdicts],
        notes=result.notes,
        commands=[command for verdict in result.verdicts for command in next_commands(verdict)],
    )


def summarise_search(title: str, result: SearchResult) -> Summary:
    """Reports the winner's test, and the race that chose it."""
    rows = []
    for place, arm in enumerate(result.ranking, 1):
        heats = [heat for each in result.rounds for heat in each.heats if heat.arm == arm]
        rounds = sum(arm in each.ranking for each in result.rounds)
        rows.append([str(place), arm, str(rounds), _describe_heats(heats)])
    table = Table("The race", ["rank", "arm", "rounds", "median takeoff (updates)"], rows)
    test = summarise_test(title, result)
    findings = [f"The fastest of {len(rows)} arms is {result.winner}.", *test.findings]
    if result.verdicts[0].outcome == Outcome.PASS:
        findings.append(f"To do the same in your code: {result.change}")
    return dataclasses.replace(test, findings=findings, tables=[table, *test.tables])


def _describe_heats(heats: Sequence[Heat]) -> str:
    if any(heat.status == Status.DIVERGED for heat in heats):
        return "diverged"
    least = statistics.median(heat.wait for heat in heats)
    most = statistics.median(h.wait if h.status == Status.TOOK_OFF else math.inf for h in heats)
    return f"{least:,.0f}" + " or later" * (least < most)


def summarise_branch_points(title: str, result: BranchPointsResult) -> Summary:
    """Reports each arm's verdict from each checkpoint, and then each test in a section."""
    sections = []
    for test in result.tests:
        assert test.branch_point
        sections.append(summarise_test(f"From update {test.branch_point.update:,}", test))
    findings = [f"{each.title}: {finding}" for each in sections for finding in each.findings]
    return Summary(title, [], [], findings, sections=sections)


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
    """Reports where each run went, and then each test in a section of its own."""
    rows = [[each.run, each.kind or "-", str(each.test or "-")] for each in result.inputs]
    findings = [f"Left out: {each.run}. {each.problem}" for each in result.inputs if each.problem]
    notes = [f"{each.run}: {each.remark}" for each in result.inputs if each.remark]
    sections = []
    for index, test in enumerate(result.tests, 1):
        section = summarise_test(f"Test {index}, on {test.title}", test)
        figures = [figure_name(name, index) for name in ("curves", *effects.available(test))]
        sections.append(dataclasses.replace(section, figures=figures))
        if len(result.tests) > 1:
            findings += [f"Test {index}. {finding}" for finding in section.findings]
    table = Table("Runs", ["folder", "kind", "test"], rows)
    return Summary(title, [], [table], findings, notes, sections=sections)


def summarise_training(title: str, result: TrainResult) -> Summary:
    """Reports runs from scratch."""
    level = result.copy_level
    levels = f"Copy level {level:.3f}, shortcut level {fixed(result.shortcut_level)}."
    metric = Metric.of(result)
    learned = (
        f"{result.learned_level:g}" if metric.is_accuracy else metric.show(result.learned_level)
    )
    if metric.is_stated:
        levels = f"Stuck level {metric.show(level)}, goal {metric.goal:g}."
    elif result.level_is_fitted:
        levels = f"The task gives no roles, so the curves' stuck level, {level:.3f}, stands in."
    context = (
        f"{levels} {define_takeoff(metric, result.threshold)}. "
        f"A seed has learned once it holds {learned}."
    )
    tables = [
        _recipes_table(result.recipes),
        _seeds_table(result.runs, metric),
        _accuracies_table(result.runs),
        _checks_table(result.checks),
    ]
    tables = [table for table in tables if table.rows]
    notes = [*result.notes, _NO_VERDICT] if result.recipes else result.notes
    return Summary(title, [context], tables, _count_takeoffs(result), notes)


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
    tables = [table] if rows else []
    return Summary(title, [], tables, ["Not finished. Repeat the command to go on."])


def figure_name(kind: str, test: int) -> str:
    """Names a figure of one of a pool's tests, which count from 1."""
    return kind if test == 1 else f"{kind}_{test}"


def name_origin(start: BranchPoint) -> str:
    source = start.run if start.seed is None else f"seed {start.seed}"
    return f"{source} at update {start.update:,}"


def _describe_start(result: Result, metric: Metric) -> list[str]:
    if result.starts:
        return [
            f"Across seeds: {len(result.starts)} starts, each with one control and one branch for "
            f"each arm. Takeoff is a lasting {metric.name} {metric.beyond} its start's threshold, "
            "in updates from there."
        ]
    context = how_read(result.read)
    if result.branch_point:
        start = result.branch_point
        context.append(f"Branch point: {name_origin(start)}: {start.reason}.")
    elif result.branch_at is not None:
        context.append(f"Branch point: step {result.branch_at:,}. The control: {result.control}.")
    if result.threshold is not None:
        context.append(f"{define_takeoff(metric, result.threshold)}, in updates from there.")
    return context


def _starts_table(starts: Sequence[SeedStart], metric: Metric) -> Table:
    rows = []
    for start in starts:
        row = [str(start.seed), metric.show(metric.stuck_at(start.stuck).threshold)]
        if start.point:
            row += [count(start.point.update), start.point.run]
        rows.append(row)
    return Table("Starts", ["seed", "threshold", "update", "from"][: len(rows[0])], rows)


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
    header = [*names, "takeoff", "final", "status"]
    return Table("Branches", [*header, "run"] if needs_run else header, rows)


def _describe_ending(branch: BranchResult) -> str:
    if branch.stopped_in == TREATMENT:
        return f"stopped early, with no takeoff by {branch.waited:,}"
    words = branch.status.replace("_", " ")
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
        rows.append([check.arm, check.measure, *means, delivered, check.wanted or ""])
    header = ["arm", "measure", "treated", "control", "delivered", "wanted"]
    return Table("Manipulation checks", header, rows)


def _gains_table(verdicts: Sequence[Verdict], metric: Metric) -> Table:
    has_tokens = any(verdict.gain.tokens != (None, None) for verdict in verdicts)
    rows = []
    for verdict in verdicts:
        gain = verdict.gain
        row = [verdict.arm, _span(gain.updates, "{:+,.0f}".format), _ratio(gain.ratio)]
        if has_tokens:
            row += [_span(gain.tokens, "{:+,.0f}".format), _ratio(gain.token_ratio)]
        rows.append([*row, _describe_finals(verdict.finals, metric)])
    header = ["arm", "updates", "ratio", *(["tokens", "ratio"] if has_tokens else [])]
    title = "Gain: how much less the arm waited than the control, by medians"
    return Table(title, [*header, f"end {metric.name}"], rows)


def _describe_finals(finals: Finals | None, metric: Metric) -> str:
    if finals is None:
        return "-"
    apart = ", apart" if finals.separated else ""
    ours, theirs = (_span(bounds, metric.show) for bounds in (finals.treated, finals.control))
    return f"{ours} against {theirs}{apart}"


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
    return findings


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
    header = ["arm", "learned", "first at", "ms an update", "s a model", "movement", "weight RMS"]
    return Table("Recipes", header, rows)


def _seeds_table(runs: Sequence[SeedResult], metric: Metric) -> Table:
    cells = []
    for run in runs:
        updates = [run.loss_flat_from, run.plateau_start, run.takeoff, run.learned_at]
        status = run.status.replace("_", " ")
        if run.stopped_at is not None:
            status = f"missed the early check at {run.stopped_at:,}"
        cells.append([*map(count, updates), metric.show(run.final), status])
    header = ["loss flat from", "plateau start", "takeoff", "learned at", "final", "status"]
    first = 1 if metric.is_stated else 0  # such a plateau needs no flat loss
    return _by_seed("Seeds", runs, header[first:], [own[first:] for own in cells])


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
