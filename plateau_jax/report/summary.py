"""A test in words and tables."""

import dataclasses
from collections.abc import Sequence

from plateau_jax.analysis.curves import Record, split_curves
from plateau_jax.report.text import (
    Json,
    Summary,
    Table,
    checks_table,
    count,
    fixed,
    how_read,
    status,
)
from plateau_jax.report.training import summarise_training

_TITLES = {"train": "Training", "branch_test": "Branch test", "judge": "Verdict"}


def summarise(config: Json, records: Sequence[Record], result: Json | None) -> Summary:
    kind = config["job"]["kind"]
    title = f"{_TITLES[kind]} on {config['title']}"
    if result is None:
        return _unfinished(title, records, "seed" if kind == "train" else "order")
    return summarise_training(title, result) if kind == "train" else _branch_test(title, result)


def summarise_pool(config: Json, result: Json) -> Summary:
    """Where each run went, and then a section for each test."""
    inputs, tests = result["inputs"], result["tests"]
    rows = [[line["run"], line["kind"] or "-", str(line["test"] or "-")] for line in inputs]
    findings = [f"Left out: {x['run']}. {x['problem']}" for x in inputs if "problem" in x]
    notes = [f"{x['run']}: {x['remark']}" for x in inputs if x.get("remark")]
    sections = [
        dataclasses.replace(
            _branch_test(f"Test {n}, on {test['title']}", test),
            figures=["curves" if n == 1 else f"curves_{n}"],
        )
        for n, test in enumerate(tests, 1)
    ]
    findings += (
        [f"Test {n}. {x}" for n, each in enumerate(sections, 1) for x in each.findings]
        if tests[1:]
        else []
    )
    table = Table("Runs", ["folder", "kind", "test"], rows)
    return Summary(f"Report on {config['title']}", [], [table], findings, notes, (), sections)


def _branch_test(title: str, result: Json) -> Summary:
    if start := result.get("branch_point"):
        context = [f"Branch point: {name_origin(start)}: {start['reason']}."]
    else:
        counted = f"Branch point: step {result['branch_at']:,}. The control: {result['control']}."
        context = [*how_read(result["read"]), counted]
    if threshold := result["threshold"]:
        context.append(
            f"Takeoff is a lasting accuracy above {threshold:.3f}, in updates from there."
        )
    branches = Table(
        "Branches",
        ["arm", "order", "takeoff", "final", "status"],
        [
            [b["arm"], str(b["order"]), count(b["takeoff"]), fixed(b["final"]), status(b)]
            for b in result["branches"]
        ],
    )
    named = [(b["arm"], b["order"]) for b in result["branches"]]
    if len(set(named)) < len(named):  # pooled jobs each have their own controls
        runs = [[*row, b["run"]] for row, b in zip(branches.rows, result["branches"], strict=True)]
        branches = Table(branches.title, [*branches.header, "run"], runs)
    verdicts = result["verdicts"]
    findings = [_finding(verdict, len(verdicts)) for verdict in verdicts]
    commands = [
        (f"To confirm {v['arm']} on fresh data orders:", v["confirm"])
        for v in verdicts
        if v["confirm"]
    ]
    tables = [branches, *([checks_table(result)] if start else []), _gains(verdicts)]
    return Summary(title, context, tables, findings, result["notes"], commands)


def name_origin(start: Json) -> str:
    source = start["run"] if start["seed"] is None else f"seed {start['seed']}"
    return f"{source} at update {start['update']:,}"


def _finding(verdict: Json, arms: int) -> str:
    sign = "at most" if verdict["p_is_bound"] else "="
    family = f", p_family {sign} {verdict['p_family']:.3g}" if arms > 1 else ""
    outcome = f"{verdict['outcome'].upper()} (p {sign} {verdict['p_value']:.3g}{family})"
    reason = f"{verdict['reason'][0].upper()}{verdict['reason'][1:]}."
    return " ".join([f"Verdict on {verdict['arm']}: {outcome}.", reason, *verdict["notes"]])


def _gains(verdicts: Sequence[Json]) -> Table:
    def ends(finals: Json | None) -> str:
        if finals is None:
            return "-"
        ours, theirs = (span(finals[side], "{:.3f}") for side in ("treated", "control"))
        return f"{ours} against {theirs}{', apart' if finals['separated'] else ''}"

    forms = {
        "updates": "{:+,.0f}",
        "ratio": "{:.2f}",
        "tokens": "{:+,.0f}",
        "token_ratio": "{:.2f}",
    }
    if all(verdict["gain"]["tokens"] in ([None, None], (None, None)) for verdict in verdicts):
        del forms["tokens"], forms["token_ratio"]
    rows = [
        [v["arm"], *(span(v["gain"][k], form) for k, form in forms.items()), ends(v["finals"])]
        for v in verdicts
    ]
    header = ["arm", *(name.removeprefix("token_") for name in forms), "end accuracy"]
    return Table("Gain: how much less the arm waited than the control, by medians", header, rows)


def _unfinished(title: str, records: Sequence[Record], number: str) -> Summary:
    rows = [
        [arm, str(n), count(c.records[-1]["update"]), c.records[-1]["phase"], fixed(c.final)]
        for (arm, n), c in split_curves(records).items()
    ]
    table = Table("Latest evaluations", ["arm", number, "update", "phase", "accuracy"], rows)
    return Summary(
        title, [], [table] if rows else [], ["Not finished. Repeat the command to go on."]
    )


def span(bounds: Sequence[float | None], form: str) -> str:
    low, high = (None if end is None else form.format(end) for end in bounds)
    if low and high:
        return low if low == high else f"{low} to {high}"
    if bounds[1] is None and bounds[0] == 0 and "+" not in form:
        return "unknown"  # a ratio is at least 0 anyway
    return f"{low} or more" if low else f"{high} or less" if high else "unknown"
