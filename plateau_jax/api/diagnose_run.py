"""Diagnoses a run of ours, whose checkpoints can be read as well as its curves."""

import contextlib
import dataclasses
import math
import os
import pathlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from plateau_jax import config
from plateau_jax.api.advice import with_advice
from plateau_jax.api.results import Diagnosis, Run, publish
from plateau_jax.diagnosis.halves import CircuitReads
from plateau_jax.diagnosis.plateau import Plateau
from plateau_jax.diagnosis.results import (
    NO_LOOKUP,
    DiagnosisResult,
    HeadScores,
    RunDiagnosis,
    diagnosis_of,
    with_reads,
)
from plateau_jax.diagnosis.rules import DiagnosisRules
from plateau_jax.diagnosis.states import Facts, classify
from plateau_jax.engine import checkpoints
from plateau_jax.engine.scoring import ORDINARY, evaluation_rows
from plateau_jax.errors import UsageError, unknown
from plateau_jax.experiments import presets
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.models.tap import HOW_TO_TAP
from plateau_jax.reads import heads
from plateau_jax.reads.jax_model import JaxModel, as_rows, draw_quiz
from plateau_jax.reads.lookup import read_quiz
from plateau_jax.reads.quiz import ALL, Quiz
from plateau_jax.report.calls import call_of
from plateau_jax.report.diagnosis import name_of
from plateau_jax.report.progress import Progress, say
from plateau_jax.report.states import explain
from plateau_jax.store.formats import to_json
from plateau_jax.store.provenance import provenance
from plateau_jax.store.run_folder import (
    ENGINE_TESTS,
    PathLike,
    RunFolder,
    default_folder,
    fingerprint,
)
from plateau_jax.training import jobs, sources
from plateau_jax.training.catalogue import split_name
from plateau_jax.training.start import IN_MEMORY, Start
from plateau_jax.training.weights import Place, load_each, places_of
from plateau_jax.verdict.branch import find_takeoff
from plateau_jax.verdict.curves import CONTROL, Curve
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import Result, RunState
from plateau_jax.verdict.settings import EarlyCheck, has_missed

_MOST_TOKENS_MAPPED = 256


class _Subject(NamedTuple):
    """One seed or branch."""

    diagnosis: RunDiagnosis  # from its curve alone
    curve: Curve
    weights: dict[int, Place]  # by update, in order, without those that diverged


def diagnose_run(
    run: Any,
    arm: str | None,
    given: Experiment | PathLike | None,
    settings: Mapping[str, Any],
    out: PathLike | None,
) -> Diagnosis:
    """Takes the arguments of `diagnose`."""
    source, named, own_experiment = _open(run)
    stored = source.require_config()
    source.require_one_test()
    if source.kind not in ("train", *ENGINE_TESTS):
        raise UsageError(
            f"{source.path} has no checkpoints. Pass a train run, a branch test or logs, such as "
            "its metrics.jsonl."
        )
    experiment = _find_experiment(source, given, own_experiment)
    curves = source.curves()
    plateau = source.parse(Plateau, stored["plateau"])
    rules = config.override(DiagnosisRules(plateau.rule), settings)
    plateau = dataclasses.replace(plateau, rule=rules.plateau)
    plateau = plateau.fitted_to(curve for curve in curves if curve.arm == CONTROL)
    subjects = _find_subjects(source, curves, plateau, named, arm)

    job = {"kind": "diagnose", "of": fingerprint(stored["job"]), "arm": arm, **named}
    job |= config.flatten(rules)
    if out is None:
        out = default_folder(f"diagnosis-{source.path.resolve().name}", job)
    folder = RunFolder(out)
    jobs.announce(stored["title"])
    with folder.claim(job):
        result, attention = _diagnose(source, experiment, subjects, plateau, rules)
        within = ",".join(f"{key}={number}" for key, number in named.items())
        file = experiment and experiment.file and experiment.file.path
        call = call_of(
            "diagnose",
            run=f"{source.path}:{within}".rstrip(":"),
            arm=arm,
            experiment=file,
            settings=settings,
        )
        described = {name: stored[name] for name in ("title", "experiment", "takeoff_kind")}
        described |= provenance(call) | jobs.platform()
        folder.begin(described | {"job": job, "plateau": to_json(plateau)})
        (folder.path / "attention.json").unlink(missing_ok=True)
        if attention:
            folder.write_json("attention.json", attention)
        folder.finish(result, [subject.curve for subject in subjects], publish)
    return Diagnosis(folder.path)


def _open(run: Any) -> tuple[RunFolder, dict[str, Any], Experiment | None]:
    """Returns the folder, what was named within it, and its experiment if this process has it."""
    if isinstance(run, Start) and run.run == IN_MEMORY:
        raise UsageError("Weights in memory have no curve to diagnose. Pass a run, or your log.")
    if isinstance(run, Start):
        return RunFolder(run.run), {"seed": run.seed, "update": run.update}, run._experiment
    if isinstance(run, Run):
        return RunFolder(run.path), {}, run._experiment
    if not isinstance(run, str | os.PathLike):
        raise UsageError(f"run must be a run, a checkpoint or a path, not {type(run).__name__}.")
    path, named = split_name(run, ("seed", "update", "order"))
    return RunFolder(path), named, None


def _find_experiment(
    run: RunFolder, given: Experiment | PathLike | None, own: Experiment | None
) -> Experiment | None:
    if given is not None:
        return sources.as_trained(sources.open_experiment(given), run.path)
    task = run.require_config()["source"]["task"]
    can_rebuild = task and (task in presets.TASKS or pathlib.Path(task).expanduser().exists())
    with contextlib.suppress(sources.OtherTask):  # as a task that a later release replaced is
        return own or (sources.rebuild(run.path) if can_rebuild else None)
    return None


def _find_subjects(
    run: RunFolder,
    curves: Sequence[Curve],
    plateau: Plateau,
    named: Mapping[str, int],
    arm: str | None,
) -> list[_Subject]:
    """Returns those that `arm` and a named seed or order pick, as they stood at a named update."""
    is_test = run.kind in ENGINE_TESTS
    allowed = ["order"] if is_test else ["seed", "update"]
    for key in named:
        if key not in allowed:
            raise UsageError(f"{run.path} has no {key} to choose. Name {' or '.join(allowed)}.")
    test = run.result(Result) if is_test else None
    if not curves or (is_test and test is None):
        raise UsageError(f"{run.path} has not got far enough. Repeat its command to resume.")

    of_arm = {index: curve for index, curve in enumerate(curves) if arm in (None, curve.arm)}
    if not of_arm:
        raise unknown("arm", str(arm), dict.fromkeys(curve.arm for curve in curves))
    number = named.get(allowed[0])
    chosen = {index: curve for index, curve in of_arm.items() if number in (None, curve.number)}
    if not chosen:
        numbers = dict.fromkeys(str(curve.number) for curve in of_arm.values())
        raise unknown(allowed[0], str(number), numbers)
    if "update" in named:
        _require_evaluation(list(chosen.values()), named["update"])
        chosen = {index: curve.until(named["update"]) for index, curve in chosen.items()}
    return _branches(run, chosen, plateau, test) if test else _seeds(run, chosen, plateau)


def _require_evaluation(curves: Sequence[Curve], update: int) -> None:
    evaluated = {int(each) for curve in curves for each in curve.updates}
    if update not in evaluated:
        nearest = min(evaluated, key=lambda each: abs(each - update))
        raise UsageError(f"The run has no evaluation at update={update}. The nearest: {nearest}.")


def _seeds(run: RunFolder, curves: Mapping[int, Curve], plateau: Plateau) -> list[_Subject]:
    stored = run.require_config()
    check = stored["job"].get("early_check") and EarlyCheck(*stored["job"]["early_check"])
    store = checkpoints.Store(run.checkpoints)
    subjects = []
    for index, curve in curves.items():
        takeoff = find_takeoff(curve, plateau.metric, plateau.hold)
        diagnosis = _from_curve(curve, plateau, plateau.facts(), takeoff=takeoff)
        if has_missed(curve, check):
            reason = f"{diagnosis.reason}; it missed the early check, and was stopped"
            diagnosis = dataclasses.replace(diagnosis, reason=reason, was_stopped=True)
        finite = curve.updates[:-1] if curve.diverged else curve.updates
        weights = {at: Place(store, at, index) for at in store.updates() if at in finite}
        subjects.append(_Subject(diagnosis, curve, weights))
    return subjects


def _branches(
    run: RunFolder, curves: Mapping[int, Curve], plateau: Plateau, test: Result
) -> list[_Subject]:
    """Classifies each branch by its own start. A test across seeds gets no reads."""
    starts = {start.seed: start for start in test.starts or ()}
    first = checkpoints.Store(run.branch_point)
    has_weights = first.updates() and not starts
    kept = places_of(run) if has_weights else {}
    subjects = []
    for index, curve in curves.items():
        branch, metric = test.branches[index], Metric.of(test)
        if starts:
            start = starts[branch.seed or 0]
            origin, metric = start.point, metric.stuck_at(start.stuck)
        else:
            origin = test.branch_point
        assert origin  # every test that we ran has one
        seed = branch.seed if starts else origin.seed
        facts = plateau.facts(metric, began_stuck=origin.state != RunState.BEFORE_PLATEAU)
        onset = {"loss_flat_from": None, "plateau_start": None}  # which lie before a branch
        diagnosis = _from_curve(
            curve, plateau, facts, takeoff=branch.takeoff, seed=seed, order=curve.number, **onset
        )
        weights = {}
        if own := kept.get((curve.arm, curve.number)):
            weights = own | {0: Place(first, first.updates()[0], None)}
            weights = dict(sorted(weights.items()))
        subjects.append(_Subject(diagnosis, curve, weights))
    return subjects


def _from_curve(curve: Curve, plateau: Plateau, facts: Facts, **more: Any) -> RunDiagnosis:
    standing = classify(curve, facts)
    if not (plateau.stated or curve.diverged):
        more["standard_error"] = plateau.standard_error(min(curve["accuracy"][-1], 1))
    return diagnosis_of(standing, explain(standing), **more)


def _diagnose(
    run: RunFolder,
    experiment: Experiment | None,
    subjects: Sequence[_Subject],
    plateau: Plateau,
    rules: DiagnosisRules,
) -> tuple[DiagnosisResult, dict[str, Any] | None]:
    """Reads the subjects' weights, if it can. Returns the result, and one's attention maps."""
    stored = run.require_config()
    kind = stored["takeoff_kind"] or ALL
    obstacle = _obstacle(run, experiment, subjects, plateau)
    readings: dict[Place, dict[str, CircuitReads]] = {}
    scores: dict[Place, tuple[np.ndarray, np.ndarray]] = {}
    quiz = guess_share = attention = None
    has_weights = any(subject.weights for subject in subjects)
    if experiment and experiment.has_rows and experiment.tapped_layers and has_weights:
        model = JaxModel.of(experiment)
        quiz = None if obstacle else draw_quiz(experiment, rules.reads.questions)
        readings, scores = _read(experiment, model, quiz, subjects)
        if quiz:
            guess_share = quiz.guess_share
            attention = _map_attention(experiment, model, quiz, kind, subjects)

    diagnoses = []
    for diagnosis, curve, weights in subjects:
        own_scores = [HeadScores.of(at, *scores[p]) for at, p in weights.items() if p in scores]
        diagnosis = dataclasses.replace(diagnosis, heads=own_scores)
        own = {update: readings[place] for update, place in weights.items() if place in readings}
        if own:
            wait = stored["experiment"]["test.usual_wait"]
            diagnosis = with_reads(
                diagnosis,
                curve,
                own,
                rules.reads,
                kind=kind,
                usual_wait=wait,
                is_induction=bool(quiz and quiz.is_induction(kind)),
            )
        else:
            reason = obstacle or "it has no checkpoint with finite weights to read"
            diagnosis = dataclasses.replace(diagnosis, slow_half_reason=reason)
        diagnoses.append(diagnosis)
    threshold = (run.read_json("result.json") or {}).get("threshold", plateau.metric.threshold)
    result = DiagnosisResult(
        run=str(run.path),
        kind=kind,
        copy_level=plateau.levels.copy,
        shortcut_level=plateau.shortcut_level,
        level_is_fitted=plateau.is_fitted,
        threshold=threshold,
        **plateau.metric.as_fields(),
        partial_match_level=plateau.levels.partial_match,
        one_word_level=plateau.levels.one_word,
        guess_share=guess_share,
        diagnoses=diagnoses,
    )
    return with_advice(result, run, experiment), attention


def _obstacle(
    run: RunFolder, experiment: Experiment | None, subjects: Sequence[_Subject], plateau: Plateau
) -> str | None:
    """Says why no weights can be read, so that the curves have to do."""
    if plateau.stated:
        return NO_LOOKUP
    if plateau.is_fitted:
        return "the reads need a task that gives roles, in a third array, `referent`"
    if experiment is None:
        return f"the reads need the run's own code or rows: {sources.how_to_supply(run.path)}"
    if not experiment.tapped_layers:
        return f"the reads cannot see the model's attention. {HOW_TO_TAP.rstrip('.')}"
    if any(subject.weights for subject in subjects):
        return None
    if (run.read_json("result.json") or {}).get("starts"):
        return "the reads are for a test from one checkpoint, and this one is across seeds"
    if any(subject.curve.diverged for subject in subjects):
        return "the reads need a checkpoint with finite weights, and there is none"
    return "the reads need a checkpoint, and the folder has none that early"


def _read(
    experiment: Experiment, model: JaxModel, quiz: Quiz | None, subjects: Sequence[_Subject]
) -> tuple[dict[Place, dict[str, CircuitReads]], dict[Place, tuple[np.ndarray, np.ndarray]]]:
    """Returns the reads and the head scores of every set of weights, where they are finite."""
    places = list(dict.fromkeys(place for each in subjects for place in each.weights.values()))
    places.sort(key=lambda place: (place.store.folder, place.number))
    say(f"Reading {len(places):,} sets of weights.")
    samples = [*map(heads.task_rows, as_rows(evaluation_rows(experiment)[ORDINARY]))]
    readings: dict[Place, dict[str, CircuitReads]] = {}
    scores = {}
    started = time.monotonic()
    with Progress("Reading") as progress:
        for done, (place, params) in enumerate(
            zip(places, _load(experiment, places), strict=True), 1
        ):
            held = model.holding(params)
            found = heads.score_heads(held, samples), quiz and read_quiz(held, quiz)
            if all(np.isfinite(array).all() for array in jax.tree.leaves(found)):
                scores[place] = found[0]
                readings |= {place: found[1]} if found[1] else {}
            rate = done / (time.monotonic() - started)
            progress.show(f"{done:,} read", done, len(places) - done, rate)
    return readings, scores


def _load(experiment: Experiment, places: Sequence[Place]) -> Iterator[Any]:
    return (checkpoints.fit(params, experiment.shapes[0]) for params in load_each(places))


def _map_attention(
    experiment: Experiment, model: JaxModel, quiz: Quiz, kind: str, subjects: Sequence[_Subject]
) -> dict[str, Any] | None:
    """Returns `attention.json`: one subject's last checkpoint, on one row. A stuck one is best."""
    readable = [subject for subject in subjects if subject.weights]
    subject = min(readable, key=lambda each: each.diagnosis.state != RunState.ON_PLATEAU)
    update, place = list(subject.weights.items())[-1]
    tokens, sources = quiz.example(kind)
    if len(tokens) > _MOST_TOKENS_MAPPED:
        return None
    row = np.pad(tokens, (0, experiment.row_length - len(tokens)))  # a model may take no other
    (weights,) = model.holding(next(_load(experiment, [place]))).attention(row[None])
    weights = weights[..., : len(tokens), : len(tokens)]
    if not math.isfinite(weights.sum()):
        return None
    return {
        "name": name_of(subject.diagnosis, [each.diagnosis for each in subjects]),
        "update": update,
        "tokens": tokens.tolist(),
        "sources": sources.tolist(),
        "weights": np.round(weights.astype(float), 4).tolist(),
    }
