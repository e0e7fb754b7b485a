"""Reports a diagnosis, in words and tables."""

from collections.abc import Mapping, Sequence

import numpy as np

from plateau_jax.diagnosis.halves import Half, Part, RunReads
from plateau_jax.diagnosis.results import (
    NO_LOGGED_READS,
    NO_LOOKUP,
    DiagnosisResult,
    HeadScores,
    HeadsResult,
    RunDiagnosis,
    shown_metric,
)
from plateau_jax.report.text import Summary, Table, count, define_takeoff, fixed, how_read
from plateau_jax.verdict.curves import CONTROL
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import RunState

_HEAD_KINDS = {"previous_token": "previous-token head", "induction": "induction head"}
_STATES = {
    RunState.BEFORE_PLATEAU: "not yet on a plateau",
    RunState.ON_PLATEAU: "stuck on a plateau",
    RunState.IMPROVING: "still improving",
    RunState.TOOK_OFF: "past its plateau",
    RunState.SECOND_LEVEL: "stuck on a second plateau",
    RunState.LEARNED: "done learning",
}
_HALVES = {
    Half.MATCH: "The slow half of the lookup is the match: the model can copy a value when it is "
    "made to look at it, but its attention does not find the right one.",
    Half.COPY: "The slow half of the lookup is the copy: attention finds the right value, but that "
    "value does not reach the output.",
}
_NO_PREVIOUS_TOKEN_HEAD = "It lacks a previous-token head, which the match is built on."
_MOST_STATED = 3  # runs; with more, the table has the others


def summarise_heads(title: str, result: HeadsResult) -> Summary:
    """Reports the best heads of each model."""
    rows = [[name, *_head_cells(scores).values()] for name, scores in result.models.items()]
    name, last = list(result.models.items())[-1]
    findings = []
    for score, kind in _HEAD_KINDS.items():
        best = sorted(last.rows(), key=lambda row: -row[score])[:5]
        listed = ", ".join(f"{row['layer']}.{row['head']} ({row[score]:.2f})" for row in best)
        findings.append(f"The best {kind}s of {name}, as layer.head: {listed}.")
    findings += [f"Left out: {problem}" for problem in result.left_out]
    tables = [Table("", ["model", *_head_cells(last)], rows)] * (len(rows) > 1)
    note = "A score is the share of a head's attention that goes where such a head would look."
    return Summary(title, findings, tables, [note])


def _head_cells(scores: HeadScores) -> dict[str, str]:
    cells = {}
    for score, kind in _HEAD_KINDS.items():
        best = max(scores.rows(), key=lambda row: row[score])
        cells[f"best {kind}"] = f"{best[score]:.2f} (layer {best['layer']}, head {best['head']})"
    return cells


def summarise_diagnosis(title: str, result: DiagnosisResult) -> Summary:
    """Reports the runs that are stuck first."""
    runs = result.diagnoses
    names = [_name_in_a_log(run, runs) if result.read else name_of(run, runs) for run in runs]
    metric = shown_metric(result)
    stated = sorted(
        zip(names, runs, strict=True), key=lambda pair: pair[1].state != RunState.ON_PLATEAU
    )
    findings = [_state_finding(name, run) for name, run in stated]
    if len(runs) > _MOST_STATED:
        stuck = sum(run.state == RunState.ON_PLATEAU for run in runs)
        findings.insert(0, f"{stuck} of {len(runs)} runs are stuck on a plateau.")
    shown = 2 if len(runs) > _MOST_STATED else len(runs)
    cells = _curve_cells(runs, metric, "step" if result.read else "update")
    rows = [[name, *own.values()] for name, own in zip(names, cells, strict=True)]
    reasons = [
        f"{name}: {run.slow_half_reason}."
        for name, run in stated
        if run.slow_half_reason != NO_LOGGED_READS and result.goal is None
    ]
    return Summary(
        title=f"Diagnosis of {title}" if result.read else f"Diagnosis of {result.run}: {title}",
        findings=[*findings[:shown], *result.advice],
        tables=[Table("", ["run", *cells[0]], rows)] * (len(runs) > 1),
        context=how_read(result.read),
        commands=[(step.purpose, step.command) for step in result.commands],
        details=_tables_of_reads(result),
        notes=[*findings[shown:], *reasons, *_describe_levels(result), *result.notes],
    )


def _tables_of_reads(result: DiagnosisResult) -> list[Table]:
    runs, kind = result.diagnoses, result.kind or ""
    read = [run for run in runs if run.reads]
    scored = [run for run in runs if run.heads]
    settled = [run for run in read if run.plateau_start]
    tables = []
    for each in read[0].reads if read else ():
        heading = "The reads" if len(read[0].reads) == 1 else f"The reads on {each} questions"
        cells = [_read_cells(run.reads[each]) for run in read]
        tables.append(_table(f"{heading}, in the best layer and head", read, cells))
    return [
        *tables,
        _table(
            "Head scores at the last checkpoint", scored, [_head_cells(r.heads[-1]) for r in scored]
        ),
        _table(
            "Each layer's reads, between bars", read, [_layer_cells(r.reads[kind]) for r in read]
        ),
        _table("Checks on the forced lead", read, [_control_cells(r.reads[kind]) for r in read]),
        _table("Over the plateau", settled, [_post_cells(r.reads[kind]) for r in settled]),
    ]


def name_of(run: RunDiagnosis, among: Sequence[RunDiagnosis]) -> str:
    """Names a run, as in `seed 2`, or `muon, order 1` where there are arms."""
    if run.order is not None:
        return f"{run.arm}, order {run.order}"
    has_arms = any(other.arm != CONTROL for other in among)
    return f"{run.arm}, seed {run.seed}" if has_arms else f"seed {run.seed}"


def _name_in_a_log(run: RunDiagnosis, among: Sequence[RunDiagnosis]) -> str:
    """A log's name need hold no seed, so one is shown only where it tells two runs apart."""
    if len(among) == 1:
        return "The run"
    return f"{run.arm} {run.seed}" if sum(other.arm == run.arm for other in among) > 1 else run.arm


def _describe_levels(result: DiagnosisResult) -> list[str]:
    if result.read or result.threshold is None:
        return []
    metric = Metric.of(result)
    lines = [f"Takeoff is the update from which {define_takeoff(metric, result.threshold)}."]
    levels = {
        "is stuck" if result.level_is_fitted else "guesses among a row's values": result.copy_level,
        "makes the best guess that needs no lookup": result.shortcut_level,
        "matches one word of a description": result.one_word_level,
        "matches all of a description but one word": result.partial_match_level,
    }
    for kind, level in levels.items():
        lines += [] if level is None else [f"A model that {kind} scores {metric.show(level)}."]
    for run in result.diagnoses:
        if run.candidate_share is not None and result.guess_share is not None:
            lines.append(
                f"{name_of(run, result.diagnoses)}: {run.candidate_share:.0%} of its predictions "
                "are "
                f"values from the row. By chance, {result.guess_share:.0%} would be."
            )
    return lines


def _state_finding(name: str, run: RunDiagnosis) -> str:
    if name.startswith("seed "):  # an arm's label keeps its case
        name = name.capitalize()
    finding = (
        f"{name} is {_STATES[run.state]}: {run.reason}."
        if run.state in _STATES
        else f"{name}: {run.reason}."
    )
    if run.state not in (RunState.ON_PLATEAU, RunState.SECOND_LEVEL):
        return finding
    lacks = f" {_NO_PREVIOUS_TOKEN_HEAD}" * (run.missing_part == Part.PREVIOUS_TOKEN_HEAD)
    if run.slow_half in _HALVES:
        return f"{finding} {_HALVES[run.slow_half]}{lacks}"
    is_lookup = run.slow_half_reason not in (NO_LOGGED_READS, NO_LOOKUP)
    return (
        finding
        + f" No half of the lookup is clearly slow: {run.slow_half_reason}.{lacks}" * is_lookup
    )


def _table(title: str, runs: Sequence[RunDiagnosis], cells: Sequence[Mapping[str, str]]) -> Table:
    """Makes a row for each run, from its cells by column."""
    rows = [[name_of(run, runs), *own.values()] for run, own in zip(runs, cells, strict=True)]
    return Table(title, ["run", *cells[0]] if cells else [], rows)


def _curve_cells(runs: Sequence[RunDiagnosis], metric: Metric, unit: str) -> list[dict[str, str]]:
    rows = []
    for run in runs:
        row = {"state": _STATES.get(run.state, "other"), f"last {unit}": count(run.update)}
        row |= {metric.name: metric.show(run.accuracy), "takeoff": count(run.takeoff)}
        if any(each.slow_half != Half.UNCLEAR for each in runs):
            row["slow half on the plateau"] = str(run.slow_half)
        rows.append(row)
    return rows


def _read_cells(reads: RunReads) -> dict[str, str]:
    ends = [each for each in reads.checkpoints if each.update in reads.compared]
    cells = {"updates": " to ".join(count(each.update) for each in ends), "layer": str(reads.layer)}
    for name in ("forced_lead", "ordinary_lead", "match", "preference"):
        cells[name.replace("_", " ")] = " to ".join(fixed(getattr(each, name), 2) for each in ends)
    return cells


def _layer_cells(reads: RunReads) -> dict[str, str]:
    last = next(each for each in reads.checkpoints if each.update == reads.compared[-1])

    def by_layer(name: str) -> str:
        layers = []
        for layer in last.layers:
            layers.append(" ".join(fixed(value, 2) for value in np.atleast_1d(layer[name])))
        return " | ".join(layers)

    return {"forced lead": by_layer("forced_lead"), "match, by head": by_layer("match")}


def _control_cells(reads: RunReads) -> dict[str, str]:
    words = {True: "holds", False: "FAILS", None: "no lead to doubt"}
    return {each.name: f"{each.found:z.2f}, {words[each.holds]}" for each in reads.controls}


def _post_cells(reads: RunReads) -> dict[str, str]:
    figures = {
        "forced lead at its start": reads.forced_lead_at_start,
        "midway": reads.forced_lead_at_midpoint,
        "at takeoff": reads.forced_lead_at_takeoff,
        "its rank correlation with time": reads.rank_correlation,
        "share of the match's rise in the first half": reads.early_share,
        "just before takeoff": reads.late_share,
    }
    return {title: fixed(figure, 2) for title, figure in figures.items()}
