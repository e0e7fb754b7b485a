"""Reports a diagnosis, in words and tables."""

from collections.abc import Mapping, Sequence

import numpy as np

from plateau_jax.diagnosis.halves import Half, Part, RunReads
from plateau_jax.diagnosis.results import (
    NO_LOGGED_READS,
    DiagnosisResult,
    HeadScores,
    HeadsResult,
    RunDiagnosis,
    shown_metric,
)
from plateau_jax.report.text import Summary, Table, count, define_takeoff, fixed, how_read
from plateau_jax.verdict.curves import CONTROL
from plateau_jax.verdict.metric import Metric

_HEAD_KINDS = {"previous_token": "previous-token head", "induction": "induction head"}
_HALVES = {
    Half.MATCH: "The match is slow",
    Half.COPY: "The copy path is slow",
    Half.UNCLEAR: "No half is clearly slow",
}
_PARTS = {
    Part.PREVIOUS_TOKEN_HEAD: "The missing part is the previous-token head, which the match needs: "
    "no head carries a key to the value after it.",
    Part.MATCH: "The missing part is the match: no head looks at the right value.",
    Part.COPY: "The missing part is the copy: what a head finds does not reach the output.",
}


def summarise_heads(title: str, result: HeadsResult) -> Summary:
    """Reports the best heads of each model."""
    rows = [[name, *_head_cells(scores).values()] for name, scores in result.models.items()]
    name, last = list(result.models.items())[-1]
    findings = []
    for score, kind in _HEAD_KINDS.items():
        best = sorted(last.rows(), key=lambda row: -row[score])[:5]
        listed = ", ".join(f"{row['layer']}.{row['head']} ({row[score]:.2f})" for row in best)
        findings.append(f"The best {kind}s of {name}, as layer.head: {listed}.")
    tables = [Table("", ["model", *_head_cells(last)], rows)] * (len(rows) > 1)
    note = "A score is the share of a head's attention that goes where such a head would look."
    return Summary(title, [], tables, findings, [note])


def _head_cells(scores: HeadScores) -> dict[str, str]:
    cells = {}
    for score, kind in _HEAD_KINDS.items():
        best = max(scores.rows(), key=lambda row: row[score])
        cells[f"best {kind}"] = f"{best[score]:.2f} (layer {best['layer']}, head {best['head']})"
    return cells


def summarise_diagnosis(title: str, result: DiagnosisResult) -> Summary:
    runs = result.diagnoses
    read = [run for run in runs if run.reads]
    if result.read:
        return _summarise_logs(title, result)
    tables = [_table("Curves", runs, _curve_cells(runs, Metric.of(result)))]
    kinds = list(read[0].reads) if read else []
    for kind in kinds:
        heading = "Reads" if len(kinds) == 1 else f"Reads on {kind} questions"
        cells = [_read_cells(run.reads[kind]) for run in read]
        tables.append(_table(f"{heading}: in the chosen layer, and the best head", read, cells))

    scored = [run for run in runs if run.heads]
    cells = [_head_cells(run.heads[-1]) for run in scored]
    tables.append(_table("Head scores, at the last checkpoint", scored, cells))
    kind = result.kind or ""
    heading = "Each layer, between bars, at the last of those updates"
    tables.append(_table(heading, read, [_layer_cells(run.reads[kind]) for run in read]))
    heading = "Controls on the forced lead"
    tables.append(_table(heading, read, [_control_cells(run.reads[kind]) for run in read]))
    settled = [run for run in read if run.plateau_start]
    heading = "The post's summaries: forced lead, and the shares of the match's rise"
    tables.append(_table(heading, settled, [_post_cells(run.reads[kind]) for run in settled]))
    return Summary(
        title=f"Diagnosis of {result.run}: {title}",
        context=_describe_levels(result),
        tables=[table for table in tables if table.rows],
        findings=[*(_state_finding(run, result) for run in runs), *result.advice],
        notes=result.notes,
        commands=[(step.purpose, step.command) for step in result.commands],
    )


def _summarise_logs(title: str, result: DiagnosisResult) -> Summary:
    runs = result.diagnoses
    metric = shown_metric(result)
    rows = []
    findings = []
    for run, cells in zip(runs, _curve_cells(runs, metric), strict=True):
        # A log's name need hold no seed, so one is shown only where it tells two runs apart.
        has_twin = sum(other.arm == run.arm for other in runs) > 1
        name = f"{run.arm} {run.seed}" if has_twin else run.arm
        rows.append([name] * (len(runs) > 1) + list(cells.values()))
        finding = f"{run.state.upper()}: {run.reason}."
        if len(runs) > 1:
            finding = f"{name}: {finding}"
        if run.slow_half_reason != NO_LOGGED_READS:
            finding += f" {_describe_reads(run)}"
        findings.append(finding)
    table = Table("Curves", [""] * (len(runs) > 1) + ["step", *list(cells)[1:]], rows)
    findings += result.advice
    return Summary(f"Diagnosis of {title}", how_read(result.read), [table], findings, result.notes)


def name_of(run: RunDiagnosis, among: Sequence[RunDiagnosis]) -> str:
    """Names a run, as in `seed 2`, or `muon, order 1` where there are arms."""
    if run.order is not None:
        return f"{run.arm}, order {run.order}"
    has_arms = any(other.arm != CONTROL for other in among)
    return f"{run.arm}, seed {run.seed}" if has_arms else f"seed {run.seed}"


def _describe_levels(result: DiagnosisResult) -> list[str]:
    metric = Metric.of(result)
    assert result.threshold is not None  # only logs may have none
    if metric.is_stated:
        return [f"The goal is {metric.goal:g}. {define_takeoff(metric, result.threshold)}."]
    levels = {
        "stuck" if result.level_is_fitted else "copy": result.copy_level,
        "shortcut": result.shortcut_level,
        "one-word": result.one_word_level,
        "partial-match": result.partial_match_level,
    }
    known = ", ".join(f"{name} {level:.3f}" for name, level in levels.items() if level is not None)
    lines = [f"Levels: {known}. Takeoff is above {result.threshold:.3f}. ± is a standard error."]
    if result.guess_share is not None:
        lines.append(
            "A model that copies takes its predictions from the row. One that guesses does so "
            f"{result.guess_share:.2f} of the time."
        )
    return lines


def _state_finding(run: RunDiagnosis, result: DiagnosisResult) -> str:
    name = name_of(run, result.diagnoses)
    if "," not in name:  # an arm's label keeps its case
        name = name.capitalize()
    finding = f"{name}: {run.state.upper()}: {run.reason}."
    if result.goal is not None:  # the task need be no lookup, so it has no halves
        return finding
    return f"{finding} {_describe_reads(run)}"


def _describe_reads(run: RunDiagnosis) -> str:
    part = f" {_PARTS[run.missing_part]}" if run.missing_part else ""
    return f"{_HALVES[run.slow_half]}: {run.slow_half_reason}.{part}"


def _table(title: str, runs: Sequence[RunDiagnosis], cells: Sequence[Mapping[str, str]]) -> Table:
    """Makes a row for each run, from its cells by column."""
    rows = [[name_of(run, runs), *own.values()] for run, own in zip(runs, cells, strict=True)]
    return Table(title, ["", *cells[0]] if cells else [], rows)


def _curve_cells(runs: Sequence[RunDiagnosis], metric: Metric) -> list[dict[str, str]]:
    rows = []
    for run in runs:
        value = metric.show(run.accuracy)
        if run.standard_error is not None:
            value += f" ± {run.standard_error:.3f}"
        row = {"update": count(run.update), "state": str(run.state), metric.name: value}
        if any(each.candidate_share is not None for each in runs):
            row["from the row"] = fixed(run.candidate_share, 2)
        if any(each.loss_flat_from is not None for each in runs):
            row["loss flat"] = count(run.loss_flat_from)
        if any(each.plateau_start is not None for each in runs):
            row["plateau start"] = count(run.plateau_start)
        if any(each.threshold is not None for each in runs):
            row["stuck at"] = metric.show(run.level)
            row["threshold"] = metric.show(run.threshold)
        row["takeoff"] = count(run.takeoff)
        if any(each.second_level_from is not None for each in runs):
            row["second level"] = count(run.second_level_from)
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
        "at the start": reads.forced_lead_at_start,
        "midpoint": reads.forced_lead_at_midpoint,
        "takeoff": reads.forced_lead_at_takeoff,
        "rank correlation": reads.rank_correlation,
        "first half": reads.early_share,
        "just before takeoff": reads.late_share,
    }
    return {title: fixed(figure, 2) for title, figure in figures.items()}
