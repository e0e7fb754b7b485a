"""What to do after a diagnosis. All that is said here of fixes is the post's experience."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from plateau_jax.analysis.curves import CONTROL
from plateau_jax.analysis.halves import COPY, MATCH, UNCLEAR
from plateau_jax.analysis.plateau import BEFORE, ON, Plateau
from plateau_jax.analysis.states import SECOND_LEVEL
from plateau_jax.commands import flags as commands
from plateau_jax.commands import recording
from plateau_jax.commands.arms import read_arms, resolve_arms
from plateau_jax.commands.catalogue import Catalogue
from plateau_jax.commands.provenance import spell
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.base import FROM_CHECKPOINT, FROM_SCRATCH
from plateau_jax.reads import ALL
from plateau_jax.store.run_folder import RunFolder

_Json = Mapping[str, Any]
_Command = tuple[str, str]  # what it is for, and the command

_FEEDS = {
    MATCH: {
        "repeats": "gives the match more events in a row",
        "muon": "gives small directions more of each step",
        "length_ramp": "starts with an easier match",
    },
    COPY: {
        "muon": "gives small directions more of each step",
        "half_rate:half=copy": "trains the copy path faster",
    },
    UNCLEAR: {"muon": "acts on both halves"},
}
_AIMS = {MATCH: "To feed the match", COPY: "To feed the copy path", UNCLEAR: "With no clear half"}
_FAILED = (
    "The post saw these fail: weight_noise, score_noise, attention_dropout, shrink_perturb, "
    "sharpen, short_rows, fixed_map, staged_length, half_rate and a higher AdamW rate on MQAR; "
    "more_mentions, dense_restatements and reuse_words on the graded language."
)
_EVIDENCE = (
    "This advice rests on the post's two synthetic tasks alone, at three data orders a test. It "
    "never saw a slow copy path, Muon's gain did not hold on nearby settings, and a read does not "
    "show which half sets the clock. Only a branch test says whether a fix works here."
)


def advise(
    run: RunFolder,
    experiment: Experiment | None,
    diagnoses: Sequence[_Json],
    guess_share: float | None,
) -> dict[str, Any]:
    """The `advice`, `commands` and `notes` of a diagnosis."""
    advice, next_steps = list(_remarks(diagnoses, guess_share)), list[_Command]()
    config, controls = run.require_config(), [d for d in diagnoses if d["arm"] == CONTROL]
    notes = recording.setting_notes(experiment) if experiment else []
    if config["job"]["kind"] == "branch_test":
        notes.insert(
            0, "Each branch is read at the branch point and at its end, after any retention."
        )
        advice += _against_the_control(diagnoses, config["takeoff_kind"] or ALL)
        next_steps += _diagnose_baseline(run)
    elif experiment:
        has_checkpoints = run.checkpoints.is_dir() and any(
            d["update"] >= experiment.next_checkpoint(1) for d in controls
        )
        if tests := has_checkpoints and list(_tests(run, experiment, controls)):
            advice += [sentence for sentence, _ in tests]
            next_steps += [command for _, command in tests]
            notes = [_FAILED, _EVIDENCE, *notes]
        next_steps += _more_training(run, experiment, diagnoses)
    shown = [{"purpose": purpose, "command": command} for purpose, command in next_steps]
    return {"advice": advice, "commands": shown, "notes": notes}


def _remarks(diagnoses: Sequence[_Json], guess_share: float | None) -> Iterator[str]:
    shares = [d["candidate_share"] for d in diagnoses if d["state"] == ON and d["reads"]]
    if guess_share is not None and shares and min(shares) < (1 + guess_share) / 2:
        yield (
            "Where few predictions come from the row, the model guesses and does not yet copy. "
            "That is the plateau's early stretch, or a collapse. If it lasts, lower the rate."
        )
    if any(d["state"] == SECOND_LEVEL for d in diagnoses):
        yield (
            "A second level near the one-word or partial-match level may be a match on part of "
            "the description. The post saw one near 0.77, and has no fix for it."
        )
    if any(d["memorising"] for d in diagnoses):
        yield "Memorising is not the plateau, and needs other fixes. Add rows, or regularise."
    if any(d["trusted"] is False for d in diagnoses):
        yield "Where a control fails, forcing does not isolate the copy path: ignore that lead."


def _against_the_control(diagnoses: Sequence[_Json], kind: str) -> Iterator[str]:
    """How fast each half moved in each arm. Branches end at different updates, hence a rate."""
    rises: dict[str, list[list[float]]] = {}
    for reads, arm in ((d["reads"][kind], d["arm"]) for d in diagnoses if d["reads"]):
        first, last = reads["checkpoints"][0], reads["checkpoints"][-1]
        if thousands := (last["update"] - first["update"]) / 1000:
            rise = [
                (last[name] - first[name]) / thousands for name in ("forced_lead", "preference")
            ]
            rises.setdefault(arm, []).append(rise)
    medians = {arm: np.median(each, axis=0) for arm, each in rises.items()}
    if (control := medians.pop(CONTROL, None)) is not None:
        for arm, (lead, preference) in medians.items():
            yield (
                f"Under {arm}, the forced lead rose by {lead:z.2f} each 1,000 updates (control: "
                f"{control[0]:z.2f}), and the preference by {preference:z.2f} ({control[1]:z.2f})."
            )


def _tests(
    run: RunFolder, experiment: Experiment, controls: Sequence[_Json]
) -> Iterator[tuple[str, _Command]]:
    """For each slow half, a test from the first seed that has it, and one still stuck if any is."""
    found = [d for d in controls if d["loss_flat_from"] is not None and not d["memorising"]]
    stuck = [d for d in found if d["state"] == ON] or found
    for half in [h for h in (MATCH, COPY) if any(d["slow_half"] == h for d in stuck)] or [UNCLEAR]:
        starts = (
            Catalogue(
                run.path, until=d["update"], preferred=experiment.baseline.branch_at
            ).on_plateau(d["seed"])
            for d in stuck
            if d["slow_half"] == half
        )
        # An optax transform hides the rate that Muon's default follows.
        dose = "" if experiment.stated_rate is not None else ":lr=1e-3"
        feeds = {arm + dose * (arm == "muon"): why for arm, why in _FEEDS[half].items()}
        arms = {arm: why for arm, why in feeds.items() if _fits(arm, experiment)}
        if arms and (start := next(filter(None, starts), None)):
            if flags := commands.checkpoint_flags(start, experiment):
                command = spell(FROM_CHECKPOINT, [*flags, *(f"--arm={a}" for a in arms)])
            else:
                command = f"pj.branch_test({str(start)!r}, {list(arms)}, experiment=experiment)"
            reasons = "; ".join(f"{arm} {why}" for arm, why in arms.items())
            purpose = f"To test that from seed {start.seed}'s plateau:"
            yield f"{_AIMS[half]}: {reasons}.", (purpose, command)


def _fits(arm: str, experiment: Experiment) -> bool:
    try:
        resolve_arms(read_arms(arm, FROM_CHECKPOINT), experiment)
    except UsageError:
        return False
    return True


def _more_training(
    run: RunFolder, experiment: Experiment, diagnoses: Sequence[_Json]
) -> Iterator[_Command]:
    early = [d for d in diagnoses if d["state"] == BEFORE]
    flags, task = commands.training_flags(experiment), experiment.task
    if not (early and flags):
        return
    job, records = run.require_config()["job"], run.records()
    reached = max(record["update"] for record in records)
    if any(d["update"] == reached and not d["was_stopped"] for d in early):
        cap = max(experiment.baseline.branch_at, 2 * reached)
        same = commands.training_flags(experiment, job["arms"], job.get("early_check")) or []
        command = spell(FROM_SCRATCH, [*same, f"--cap={cap}", f"--out={run.path}"])
        yield "To train on, toward the plateau:", command
    ends = {(d["arm"], d["seed"], d["update"]) for d in early if d["update"] > task.ordinary_from}
    plateau = Plateau.from_json(run.require_config()["plateau"])
    if any(plateau.unmet(r) for r in records if (r["arm"], r["seed"], r["update"]) in ends):
        yield (
            "The post's runs did best if they finished verbatim first. To try that:",
            spell(FROM_SCRATCH, [*flags, "--arm=mastery_gate", f"--cap={2 * reached}"]),
        )


def _diagnose_baseline(test: RunFolder) -> Iterator[_Command]:
    origin = (test.result() or {})["branch_point"]
    if RunFolder(origin["run"]).is_run:
        name = f"{origin['run']}:seed={origin['seed']}"
        file = test.require_config()["source"]["file"]
        words = [name, *([f"--experiment={file}"] if file else [])]
        yield "For the reads of the run that it came from:", spell("diagnose", words)
