"""The playbook on a stored run: is this the plateau, which half is slow, and what to try."""

import dataclasses
import math
import pathlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plateau_jax import config, devices
from plateau_jax.analysis.curves import CONTROL, split_curves
from plateau_jax.analysis.halves import Reading
from plateau_jax.analysis.plateau import ON, Plateau
from plateau_jax.analysis.rules import DiagnosisRules
from plateau_jax.commands import catalogue, presets, recording
from plateau_jax.commands import experiments as origins
from plateau_jax.commands.advice import advise
from plateau_jax.commands.catalogue import Checkpoint
from plateau_jax.commands.experiments import open_experiment
from plateau_jax.commands.findings import describe_subject
from plateau_jax.commands.provenance import as_flags, as_settings, provenance
from plateau_jax.commands.runs import Diagnosis, Run, finish
from plateau_jax.commands.subjects import Saved, Subject, find_subjects, load_weights
from plateau_jax.engine import checkpoints
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.reads import ALL, Quiz, attention_maps, draw_quiz, read_each
from plateau_jax.report.diagnosis import name_of
from plateau_jax.report.progress import Progress, say
from plateau_jax.store.run_folder import PathLike, RunFolder, default_folder, fingerprint

_MOST_TOKENS_MAPPED = 256


def diagnose_run(
    run: Run | Checkpoint | PathLike,
    arm: str | None,
    given: Experiment | PathLike | None,
    settings: Mapping[str, Any],
    out: PathLike | None,
) -> Diagnosis:
    """Takes the arguments of `diagnose`."""
    source, named, own = _open(run)
    stored = source.require_config()
    if stored["job"]["kind"] not in ("train", "branch_test"):
        raise UsageError(f"{source.path} trained nothing. Pass a train run, a branch test or logs.")
    experiment = own if given is None else origins.as_trained(open_experiment(given), source.path)
    task = stored["source"]["task"]
    if (
        experiment is None
        and task
        and (task in presets.TASKS or pathlib.Path(task).expanduser().exists())
    ):
        experiment = origins.rebuild(source.path)
    plateau = Plateau.from_json(stored["plateau"])
    rules = config.override(DiagnosisRules(plateau.rule), settings)
    controls = [c for (label, _), c in split_curves(source.records()).items() if label == CONTROL]
    plateau = dataclasses.replace(plateau, rule=rules.plateau).fitted_to(controls)
    subjects = find_subjects(source, plateau, named, arm)
    job = {"kind": "diagnose", "of": fingerprint(stored["job"]), "arm": arm, **named}
    job |= config.flatten(rules)
    default = default_folder(f"diagnosis-{source.path.resolve().name}", job)
    folder = RunFolder(default if out is None else out)

    say(f"Device: {devices.describe()}. Task: {stored['title']}.")
    with folder.claim(job):
        obstacle, kind = _obstacle(source, experiment, subjects), stored["takeoff_kind"] or ALL
        quiz, readings, shown = None, {}, None
        if experiment and not obstacle:
            quiz = draw_quiz(experiment, rules.reads.questions)
            readings = _read(experiment, quiz, subjects)
            shown = _attention(experiment, quiz, kind, subjects)
        diagnoses = [
            describe_subject(subject, readings, obstacle, plateau, rules.reads, stored)
            for subject in subjects
        ]
        guess_share = quiz and quiz.guess_share
        result = {
            "run": str(source.path),
            "kind": kind,
            **plateau.to_result(),
            "partial_match_level": plateau.levels.partial_match,
            "one_word_level": plateau.levels.one_word,
            "threshold": (source.result() or {}).get("threshold", plateau.threshold),
            "guess_share": guess_share,
            "diagnoses": diagnoses,
            **advise(source, experiment, diagnoses, guess_share),
        }
        described = {name: stored[name] for name in ("title", "experiment", "takeoff_kind")}
        within = ",".join(f"{key}={number}" for key, number in named.items())
        flags = {"arm": arm, "experiment": experiment and experiment.file and experiment.file.path}
        words = [f"{source.path}:{within}".rstrip(":"), *as_flags(flags), *as_settings(settings)]
        described |= provenance("diagnose", words) | recording.platform()
        described |= {"job": job, "plateau": plateau.to_json()}
        _write(folder, described, subjects, result, shown)
    return Diagnosis(folder.path)


def _open(run: Run | Checkpoint | PathLike) -> tuple[RunFolder, dict[str, int], Experiment | None]:
    """The folder, what was named within it, and its experiment if this process trained it."""
    if isinstance(run, Checkpoint):
        return RunFolder(run.run), {"seed": run.seed, "update": run.update}, run.experiment
    if isinstance(run, Run):
        return RunFolder(run.path), {}, run._experiment
    if not isinstance(run, str) and not hasattr(run, "__fspath__"):
        raise UsageError(f"run must be a run, a checkpoint or a path, not {type(run).__name__}.")
    path, named = catalogue.split_name(run, ("seed", "update", "order"))
    return RunFolder(path), named, None


def _obstacle(
    run: RunFolder, experiment: Experiment | None, subjects: Sequence[Subject]
) -> str | None:
    """Why nothing can be read, so that the curves have to do."""
    if run.require_config()["plateau"]["is_fitted"]:
        return "the reads need a task that gives roles, in a third array, `referent`"
    if experiment is None:
        return f"the reads need the run's own code or rows: {origins.how_to_supply(run.path)}"
    if not experiment.tapped_layers:
        return "the reads need a model that gets its attention weights from pj.tap(scores)"
    if not any(subject.saved for subject in subjects):
        if any(subject.curve.diverged for subject in subjects):
            return "the reads need a checkpoint with finite weights, and there is none"
        return "the reads need a checkpoint, and the folder has none that early"
    return None


def _read(
    experiment: Experiment, quiz: Quiz, subjects: Sequence[Subject]
) -> dict[Saved, dict[str, Reading]]:
    places = sorted(
        dict.fromkeys(place for subject in subjects for place in subject.saved.values()),
        key=lambda place: (place.store.folder, place.number),
    )
    weights = (checkpoints.fit(arrays, experiment.shapes[0]) for arrays in load_weights(places))
    say(f"Reading {len(places):,} sets of weights.")
    readings, started = {}, time.monotonic()
    with Progress("Reading") as progress:
        for place, reading in zip(places, read_each(experiment, quiz, weights), strict=True):
            readings[place] = reading
            done, seconds = len(readings), time.monotonic() - started
            progress.show(f"{done:,} read", done, len(places) - done, done / seconds)
    return readings


def _attention(
    experiment: Experiment, quiz: Quiz, kind: str, subjects: Sequence[Subject]
) -> dict[str, Any] | None:
    """The maps of one subject's last checkpoint, on one question's row. A stuck one is best."""
    subject = min((s for s in subjects if s.saved), key=lambda s: s.stage.state != ON)
    update, place = list(subject.saved.items())[-1]
    tokens, sources = quiz.example(kind)
    if len(tokens) > _MOST_TOKENS_MAPPED:
        return None
    params = checkpoints.fit(next(load_weights([place])), experiment.shapes[0])
    weights = devices.run_once(lambda p: attention_maps(p, experiment.model, tokens), params)
    if not math.isfinite(weights.sum()):
        return None
    return {
        "name": name_of(subject.name, [each.name for each in subjects]),
        "update": update,
        "tokens": tokens.tolist(),
        "sources": sources.tolist(),
        "weights": np.round(weights.astype(float), 4).tolist(),
    }


def _write(
    folder: RunFolder,
    described: Mapping[str, Any],
    subjects: Sequence[Subject],
    result: dict[str, Any],
    shown: Mapping[str, Any] | None,
) -> None:
    for outdated in ("result.json", "attention.json"):
        (folder.path / outdated).unlink(missing_ok=True)
    folder.write_json("config.json", described)
    folder.write_records(record for subject in subjects for record in subject.curve.records)
    if shown:
        folder.write_json("attention.json", shown)
    finish(folder, result)
