"""Says what to do after a diagnosis, from what the post found and what we measured."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plateau_jax.diagnosis.halves import Half
from plateau_jax.diagnosis.plateau import Plateau
from plateau_jax.diagnosis.results import DiagnosisResult, NextStep, RunDiagnosis
from plateau_jax.errors import UsageError
from plateau_jax.experiments import presets
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers.arms import read_arms, resolve_arms
from plateau_jax.levers.base import FROM_CHECKPOINT
from plateau_jax.report.calls import call_of, changed
from plateau_jax.store.run_folder import RunFolder
from plateau_jax.training import jobs, sources
from plateau_jax.training.catalogue import Catalogue
from plateau_jax.training.start import Start
from plateau_jax.verdict.curves import CONTROL
from plateau_jax.verdict.results import Result, RunState

_FEEDS = {
    Half.MATCH: {
        "repeats": "puts more repeated keys in each row",
        "muon": "rescales each step so that weak gradient directions move as far as strong ones",
        "length_ramp": "starts with shorter rows",
    },
    Half.COPY: {
        "muon": "rescales each step so that weak gradient directions move as far as strong ones",
        "half_rate:half=copy": "trains the copy path faster",
    },
    Half.UNCLEAR: {"muon": "acts on both halves"},
}
# This failed in the post, and passed on our small graded language.
_FEEDS_AT_SMALL = {"dense_restatements": "makes more of a document's mentions restatements"}
_ON_ANY_TASK = {
    "rate:factor=3": "triples the learning rate",
    "weight_decay": "sets the weight decay",
    "grokfast": "amplifies the slow part of the gradient",
}
_IN_THE_POST = {
    "mqar": "In the post, repeats, muon and length_ramp passed on this task. These failed: "
    "weight_noise, score_noise, attention_dropout, shrink_perturb, sharpen, short_rows, fixed_map, "
    "staged_length, half_rate and a higher learning rate.",
    "graded": "In the post, muon helped on this task. These failed: more_mentions, "
    "dense_restatements and reuse_words.",
}
_EVIDENCE = "A read shows which half is behind. Only a branch test shows whether a fix works."


class Measured(NamedTuple):
    """Which of the arms that advice may name took off sooner on one preset, and which did not."""

    sooner: tuple[str, ...]
    not_sooner: tuple[str, ...] = ()


# By task and preset. A test holds this table to the evidence in `results/`.
MEASURED = {
    ("mqar", "small"): Measured(("muon",), ("repeats", "length_ramp")),
    ("graded", "small"): Measured(("dense_restatements",), ("more_mentions", "muon")),
}


def with_advice(
    result: DiagnosisResult, run: RunFolder, experiment: Experiment | None
) -> DiagnosisResult:
    """Fills in the `advice`, `commands` and `notes` of a diagnosis of this run."""
    advice = _remarks(result)
    steps = []
    notes = jobs.setting_notes(experiment) if experiment else []
    if run.kind != "train":
        ends = "Each branch is read at the branch point and at its end, after any retention."
        if result.goal is None:
            notes.insert(0, ends)
        advice += _against_the_control(result)
        steps += _diagnose_baseline(run)
    elif experiment:
        tests = _tests(run, experiment, [each for each in result.diagnoses if each.arm == CONTROL])
        if tests:
            advice += [sentence for sentence, _ in tests]
            steps += [step for _, step in tests]
        if tests and result.goal is None:
            notes = [*_known_results(experiment), _EVIDENCE, *notes]
        steps += _more_training(run, experiment, result.diagnoses)
    return dataclasses.replace(result, advice=advice, commands=steps, notes=notes)


def _known_results(experiment: Experiment) -> list[str]:
    """Says what the post found, and what we did, if the experiment is on one of its tasks."""
    task = str(presets.task_flag(experiment))
    known = [_IN_THE_POST[task]] if task in _IN_THE_POST else []
    if measured := MEASURED.get((task, str(experiment.preset))):
        others = f", and {' and '.join(measured.not_sooner)} did not" * bool(measured.not_sooner)
        known.append(f"In our runs at this size, {' and '.join(measured.sooner)} helped{others}.")
    return known


def _remarks(result: DiagnosisResult) -> list[str]:
    runs = result.diagnoses
    remarks = []
    shares = [
        run.candidate_share or 0 for run in runs if run.state == RunState.ON_PLATEAU and run.reads
    ]
    if result.guess_share is not None and shares and min(shares) < (1 + result.guess_share) / 2:
        remarks.append(
            "The model often predicts values that are not in the row, so it has not learned to "
            "copy "
            "yet, or has collapsed. If that lasts, lower the learning rate."
        )
    if result.one_word_level and any(run.state == RunState.SECOND_LEVEL for run in runs):
        remarks.append(
            "A second level near the one-word or partial-match level may be a match on part of "
            "the description. The post saw one near 0.77, and has no fix for it."
        )
    if any(run.memorising for run in runs):
        remarks.append(
            "Memorising is not the plateau, and needs other fixes. Add rows, or regularise."
        )
    if any(run.trusted is False for run in runs):
        remarks.append(
            "A check on the forced lead failed, so that read does not measure copying in this "
            "model."
        )
    return remarks


def _against_the_control(result: DiagnosisResult) -> list[str]:
    """Says how fast each half moved in each arm. Branches end at different times, hence a rate."""
    rises: dict[str, list[list[float]]] = {}
    for run in result.diagnoses:
        checkpoints = run.reads[str(result.kind)].checkpoints if run.reads else ()
        if len(checkpoints) > 1:
            first, last = checkpoints[0], checkpoints[-1]
            thousands = (last.update - first.update) / 1000
            lead = (last.forced_lead - first.forced_lead) / thousands
            preference = (last.preference - first.preference) / thousands
            rises.setdefault(run.arm, []).append([lead, preference])
    medians = {arm: np.median(each, axis=0) for arm, each in rises.items()}
    control = medians.pop(CONTROL, None)
    if control is None:
        return []
    return [
        f"Under {arm}, the forced lead rose by {lead:z.2f} each 1,000 updates (control: "
        f"{control[0]:z.2f}), and the preference by {preference:z.2f} ({control[1]:z.2f})."
        for arm, (lead, preference) in medians.items()
    ]


def _tests(
    run: RunFolder, experiment: Experiment, controls: Sequence[RunDiagnosis]
) -> list[tuple[str, NextStep]]:
    """Proposes a test for each slow half, from the first seed that has it."""
    first_checkpoint = experiment.next_checkpoint(1)
    if not run.checkpoints.is_dir() or all(seed.update < first_checkpoint for seed in controls):
        return []
    were_flat = []
    for seed in controls:
        since = seed.plateau_start if experiment.metric else seed.loss_flat_from
        if since is not None and not seed.memorising:
            were_flat.append(seed)
    stuck = [seed for seed in were_flat if seed.state == RunState.ON_PLATEAU] or were_flat
    found = {seed.slow_half for seed in stuck}
    tests = []
    for half in [half for half in Half if half in found - {Half.UNCLEAR}] or [Half.UNCLEAR]:
        arms = _arms_that_feed(half, experiment)
        seeds = [seed for seed in stuck if seed.slow_half == half]
        start = _first_start(run, experiment, seeds) if arms else None
        if start is None:
            continue
        code = sources.arguments_for(experiment).get("experiment")  # the run records the rest
        command = str(
            call_of("branch_test", checkpoint=str(start), experiment=code, arms=list(arms))
        )
        reasons = "; ".join(f"{arm}, which {why}" for arm, why in arms.items())
        purpose = f"To test {' and '.join(arms)} from seed {start.seed}'s plateau:"
        tests.append((f"Worth testing: {reasons}.", NextStep(purpose, command)))
    return tests


def _first_start(
    run: RunFolder, experiment: Experiment, seeds: Sequence[RunDiagnosis]
) -> Start | None:
    for seed in seeds:
        catalogue = Catalogue(run.path, until=seed.update, preferred=experiment.baseline.branch_at)
        start = catalogue.on_plateau(seed.seed)
        if start:
            return start
    return None


def _arms_that_feed(half: Half, experiment: Experiment) -> dict[str, str]:
    """Returns those that fit the experiment and did not fail on its preset, with what each does."""
    candidates = dict(_ON_ANY_TASK if experiment.metric else _FEEDS[half])
    measured = MEASURED.get((str(presets.task_flag(experiment)), str(experiment.preset)))
    if measured and half != Half.COPY:  # every run that we measured had a slow match
        candidates |= {arm: why for arm, why in _FEEDS_AT_SMALL.items() if arm in measured.sooner}
        candidates = {arm: why for arm, why in candidates.items() if arm not in measured.not_sooner}
    arms = {}
    for arm, why in candidates.items():
        if arm == "muon" and experiment.stated_rate is None:
            arm = "muon:lr=1e-3"  # an optax transform hides the rate that Muon's default follows
        try:
            resolve_arms(read_arms(arm, FROM_CHECKPOINT), experiment)
        except UsageError:
            continue
        arms[arm] = why
    return arms


def _more_training(
    run: RunFolder, experiment: Experiment, diagnoses: Sequence[RunDiagnosis]
) -> list[NextStep]:
    """Proposes how to bring the seeds that are not yet on the plateau to it."""
    early = {(d.arm, d.seed): d for d in diagnoses if d.state == RunState.BEFORE_PLATEAU}
    if not early:
        return []
    arguments = sources.arguments_for(experiment)
    settings = arguments["settings"].items()
    arguments["settings"] = {
        p: v
        for p, v in settings
        if p == "test.usual_wait" or not p.startswith(("test.", "baseline.updates"))
    }
    train = call_of("train", **arguments)
    config = run.require_config()
    curves = run.curves()
    reached = max(int(curve.updates[-1]) for curve in curves)
    steps = []
    if any(seed.update == reached and not seed.was_stopped for seed in early.values()):
        job = config["job"]
        cap = max(experiment.baseline.branch_at, 2 * reached)
        same = {"arms": list(job["arms"]), "early_check": job.get("early_check")}
        command = str(changed(train, **same, cap=cap, out=run.path))
        steps.append(NextStep("To train further, toward the plateau:", command))
    plateau = run.parse(Plateau, config["plateau"])
    for curve in curves:
        seed = early.get((curve.arm, curve.number))
        if seed is None or seed.update <= experiment.task.ordinary_from:
            continue
        if plateau.unmet_prerequisite(curve.until(seed.update).records[-1]):
            gated = changed(train, arms=["mastery_gate"], cap=2 * reached)
            purpose = "The post's runs did best if they finished verbatim first. To try that:"
            return [*steps, NextStep(purpose, str(gated))]
    return steps


def _diagnose_baseline(test: RunFolder) -> list[NextStep]:
    result = test.result(Result)
    origin = result.branch_point if result else None
    if origin is None or not RunFolder(origin.run).is_run:
        return []
    file = test.require_config()["source"]["file"]
    command = str(call_of("diagnose", run=f"{origin.run}:seed={origin.seed}", experiment=file))
    return [NextStep("For the reads of the run that it came from:", command)]
