"""The result of a diagnosis: for each run, where it has got to and which half is slow."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plateau_jax.config import optional
from plateau_jax.diagnosis import halves
from plateau_jax.diagnosis.halves import CircuitReads, Half, Part, RunReads, Trace
from plateau_jax.diagnosis.rules import ReadRule
from plateau_jax.diagnosis.states import Finding, Standing
from plateau_jax.verdict.branch import status_of
from plateau_jax.verdict.curves import Curve
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import Account, RunState, Status

_LAST_STRETCH = 1 / 6  # of the usual wait: the post's 2,000 updates before takeoff
NO_LOGGED_READS = "the log has no columns forced_lead and preference"
_LEAST_PREVIOUS_TOKEN = 0.4  # the score from which a head counts as a previous-token head
NO_LOOKUP = "the reads are for a lookup in rows of tokens, judged by its accuracy"
_TOO_EARLY = "it is too early to tell"


@dataclasses.dataclass(frozen=True)
class HeadScores:
    """Each head's scores at one checkpoint.

    Attributes:
        update: The checkpoint's update. None for a model that does not say.
        previous_token: By layer and head: the mean attention on the position before.
        induction: Likewise, on the token that followed an earlier occurrence of the current one.
    """

    update: int | None
    previous_token: Sequence[Sequence[float]]
    induction: Sequence[Sequence[float]]

    # Internal: to and from arrays and rows.

    @classmethod
    def of(cls, update: int | None, *scores: np.ndarray) -> "HeadScores":
        return cls(update, *(each.round(5).tolist() for each in scores))

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"update": self.update, "layer": layer, "head": head}
            | {"previous_token": score, "induction": self.induction[layer][head]}
            for layer, scores in enumerate(self.previous_token)
            for head, score in enumerate(scores)
        ]


@dataclasses.dataclass(frozen=True)
class HeadsResult:
    """The result of `heads`.

    Attributes:
        models: The scores of each model, by its name or folder, in the order given.
        left_out: Each model that could not be scored, and why.
    """

    models: Mapping[str, HeadScores]
    left_out: Sequence[str] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunDiagnosis:
    """The diagnosis of one seed, branch or logged run. An update that it never came to is None.

    Attributes:
        arm: The label of its arm.
        seed: Its seed, or that of its test's checkpoint.
        order: In a test, its data order.
        update: The update that it has got to.
        state: `before_plateau`, `on_plateau`, `improving`, `took_off`, `second_level`,
            `learned` or `other`.
        reason: The figures that say so.
        loss_flat_from: The update at which its loss went flat.
        plateau_start: The update at which its accuracy settled at the copy level.
        takeoff: The update at which it took off.
        second_level_from: The update at which it stalled again, short of a solved task.
        level: For a log: the value at which it is or was stuck, if it was.
        threshold: For a log: the value that its takeoff must pass, if that is known.
        branch_at: For a log: a step on its plateau, from which to test a fix.
        was_stopped: Whether an early check stopped it.
        memorising: Whether its training loss falls while evaluation does not follow.
        status: `took_off`, `censored` or `diverged`. None in a result that was stored without it.
        accuracy: The last value of its metric, or None if it diverged.
        standard_error: That accuracy's.
        slow_half: `match`, `copy` or `unclear`.
        slow_half_reason: The figures that say so.
        candidate_share: The share of its predictions that are some value of the row.
        trusted: Whether the controls on the forced lead hold. None with no reads.
        reads: By kind of question.
        missing_part: For a stuck run, the first part of the circuit that it lacks:
            `previous_token_head`, `match` or `copy`. None if the reads do not say.
        heads: Each head's scores, at each checkpoint.
    """

    arm: str
    seed: int | None
    order: int | None = optional()
    update: int
    state: RunState
    reason: str
    loss_flat_from: int | None
    plateau_start: int | None
    takeoff: int | None
    second_level_from: int | None
    level: float | None = optional()
    threshold: float | None = optional()
    branch_at: int | None = optional()
    was_stopped: bool = False
    memorising: bool
    status: Status | None = optional()
    accuracy: float | None
    standard_error: float | None
    slow_half: Half = Half.UNCLEAR
    slow_half_reason: str = ""
    candidate_share: float | None = None
    trusted: bool | None = None
    reads: Mapping[str, RunReads] = dataclasses.field(default_factory=dict)
    missing_part: Part | None = optional()
    heads: Sequence[HeadScores] = ()


@dataclasses.dataclass(frozen=True)
class NextStep:
    """A command that a diagnosis recommends.

    Attributes:
        purpose: What it is for.
        command: The command.
    """

    purpose: str
    command: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiagnosisResult:
    """The result of `diagnose`.

    Attributes:
        run: The folder that was diagnosed. None for logs.
        kind: The kind of question that the slow half is judged on. None for logs.
        metric: The name of a stated `Metric`. For logs: the column that was read.
        goal: A stated goal. Levels and each `accuracy` are then in its units.
        better: For logs of a metric that is no accuracy: `lower` or `higher`.
        read: For logs: how they were read.
        copy_level: The accuracy of a model that is stuck. For logs it is the median of the runs'
            own, and None if none was stuck.
        shortcut_level: The accuracy of the best guess that needs no lookup.
        level_is_fitted: Whether the curves' stuck accuracy stands in for the copy level.
        threshold: The value that takeoff must pass. For logs it too is a median, or None.
        partial_match_level: The accuracy of matching all but one word of a description.
        one_word_level: The accuracy of matching just one.
        guess_share: How often a model that only guesses predicts some value of the row.
        diagnoses: One for each seed, branch or logged run.
        advice: What to try.
        commands: How to try it.
        notes: Caveats.
    """

    run: str | None = optional()
    kind: str | None = optional()
    metric: str | None = optional()
    goal: float | None = optional()
    better: str | None = optional()
    read: Account | None = optional()
    copy_level: float | None
    shortcut_level: float | None
    level_is_fitted: bool
    threshold: float | None
    partial_match_level: float | None = None
    one_word_level: float | None = None
    guess_share: float | None = None
    diagnoses: Sequence[RunDiagnosis]
    advice: Sequence[str] = ()
    commands: Sequence[NextStep] = ()
    notes: Sequence[str] = ()


def shown_metric(result: DiagnosisResult) -> Metric:
    """Returns the metric to draw and print. A logged one with no goal counts as not stated."""
    if result.better and result.goal is None:
        return Metric(str(result.metric), 0.0, is_stated=False)
    return Metric.of(result)


def diagnosis_of(standing: Standing, reason: str, **more: Any) -> RunDiagnosis:
    """Returns what a run's curve alone says. The slow half is left unclear."""
    curve = standing.curve
    fields = {
        "arm": curve.arm,
        "seed": curve.number,
        "update": curve.updates[-1].item(),
        "state": standing.state,
        "reason": reason,
        "loss_flat_from": standing.loss_flat_from,
        "plateau_start": standing.plateau_start,
        "takeoff": standing.takeoff,
        "second_level_from": standing.second_level_from,
        "memorising": standing.finding == Finding.MEMORISING,
        "accuracy": curve.last(standing.facts.metric.column),
        "standard_error": None,
    } | more
    return RunDiagnosis(**fields, status=status_of(curve, fields["takeoff"]))


def stuck_stretch(run: RunDiagnosis, curve: Curve) -> tuple[int, int]:
    """Returns the first and last update of the stretch on which the two halves are compared."""
    end = run.update
    if run.order is not None:  # a branch is read only at its two ends
        return 0, end
    if run.state == RunState.SECOND_LEVEL:
        return run.second_level_from or 0, end
    if run.loss_flat_from is None and run.level is None and np.isfinite(curve["loss"]).any():
        return end, end
    start = max(run.loss_flat_from or 0, run.plateau_start or 0)
    if run.state == RunState.ON_PLATEAU:
        return start, end
    # Both halves rise as a run leaves the plateau, so only its first half tells them apart.
    return start, (start + (run.takeoff or end)) // 2


def with_reads(
    run: RunDiagnosis,
    curve: Curve,
    readings: Mapping[int, Mapping[str, CircuitReads]],
    rule: ReadRule,
    *,
    kind: str,
    usual_wait: int,
    is_induction: bool,
) -> RunDiagnosis:
    """Adds the reads of a run's checkpoints, which are given by update and by kind of question.

    The slow half is judged on the questions of this `kind`. `is_induction` says whether their
    answers were shown right after their keys, so that the match needs a previous-token head.
    """
    traces = {}
    reads = {}
    for each in next(iter(readings.values())):
        by_update = {update: reading[each] for update, reading in readings.items()}
        traces[each] = Trace.of(by_update, stuck_stretch(run, curve))
        reads[each] = halves.summarise_reads(
            traces[each], rule, run.plateau_start, run.takeoff, _LAST_STRETCH * usual_wait
        )
    half, reason = halves.slow_half(traces[kind], rule)
    if run.state == RunState.BEFORE_PLATEAU:
        half, reason = Half.UNCLEAR, _TOO_EARLY
    by_layer = run.heads[-1].previous_token
    previous_token = np.max(by_layer[:-1] or 0.0)  # a head of the last layer can feed no match
    return dataclasses.replace(
        run,
        slow_half=half,
        slow_half_reason=reason,
        missing_part=_missing_part(run, half, previous_token if is_induction else math.inf),
        candidate_share=reads[kind].checkpoints[-1].candidate_share,
        trusted=all(control.holds is not False for control in reads[kind].controls),
        reads=reads,
    )


def with_logged_reads(run: RunDiagnosis, curve: Curve, rule: ReadRule) -> RunDiagnosis:
    """Adds the slow half of a log, which may have the two reads as columns."""
    is_read = np.isfinite(curve["forced_lead"]) & np.isfinite(curve["preference"])
    if not is_read.any():
        return dataclasses.replace(run, slow_half_reason=NO_LOGGED_READS)
    if run.state == RunState.BEFORE_PLATEAU:
        return dataclasses.replace(run, slow_half_reason=_TOO_EARLY)
    ends = stuck_stretch(run, curve)
    copy = np.interp(ends, curve.updates[is_read], curve["forced_lead"][is_read])
    match = np.interp(ends, curve.updates[is_read], curve["preference"][is_read])
    half, figures = halves.compare_halves(tuple(copy), tuple(match), rule)
    reason = f"by the logged reads, which had no controls, {figures}"
    logged = curve["previous_token"][np.isfinite(curve["previous_token"])]
    part = _missing_part(run, half, logged[-1] if logged.size else None)
    return dataclasses.replace(run, slow_half=half, slow_half_reason=reason, missing_part=part)


def _missing_part(run: RunDiagnosis, half: Half, previous_token: float | None) -> Part | None:
    """Returns the first part that a stuck run lacks. `previous_token` is None if it is unknown."""
    if run.state not in (RunState.ON_PLATEAU, RunState.SECOND_LEVEL):
        return None
    if half == Half.COPY:
        return Part.COPY
    if previous_token is not None and previous_token < _LEAST_PREVIOUS_TOKEN:
        return Part.PREVIOUS_TOKEN_HEAD
    return Part.MATCH if half == Half.MATCH and previous_token is not None else None
