"""The post as a whole: its studies in order, choosing among them, and a summary of its claims."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from plateau_jax.errors import UsageError, spell_argument, unknown
from plateau_jax.paper import OUTCOMES, Claim, Skipped, graded_fixes, jobs_of, mqar_fixes, plateaus
from plateau_jax.paper.evidence import Digest
from plateau_jax.report.text import Json, Summary, Table

STUDIES = {
    study.name: study
    for study in (
        plateaus.LOTTERY,
        mqar_fixes.REPEATS,
        mqar_fixes.OPTIMIZERS,
        mqar_fixes.CURRICULA,
        mqar_fixes.EASY_BATCHES,
        mqar_fixes.SHARPENING,
        mqar_fixes.NOISE,
        plateaus.READS,
        mqar_fixes.HALVES,
        graded_fixes.GRADED_RESCUE,
        plateaus.GRADED_HALVES,
        graded_fixes.GRADED_REPETITION,
        graded_fixes.ADOPTION,
        graded_fixes.NEARBY,
    )
}
JOBS = jobs_of(claim for study in STUDIES.values() for claim in study.claims)

_MOST_PRINTED = 8  # claims; the page has them all
_NEVER_TRIED = (Skipped.OTHER_PRESET, Skipped.JOB_MISSING)
_HEADER = ("outcome", "claim", "the post", "ours", "agrees if")
_NOTES = (
    "Takeoffs are in updates, one for each data order or seed. >N had not taken off by N.",
    "A test that cannot tell leaves its claim undecided. A lever that does nothing still comes out "
    "sooner one time in twenty, so read each claim by its figures.",
)
_SMALL = "This is the small setting. A disagreement here does not refute the post at its own size."


def choose(names: Sequence[str], preset: str) -> dict[str, list[Claim]]:
    """Returns the claims to run for each `STUDY` or `STUDY.CLAIM`. No names mean every study."""
    chosen = {}
    for text in names or STUDIES:
        for name in map(str.strip, text.split(",")):
            chosen[name] = _claims_named(name, preset)
    return chosen


def _claims_named(name: str, preset: str) -> list[Claim]:
    study_name, dot, claim_name = name.partition(".")
    if study_name not in STUDIES:
        raise unknown("study", study_name, STUDIES)
    claims = {claim.name: claim for claim in STUDIES[study_name].claims}
    if not dot:
        return [claim for claim in claims.values() if claim.applies_to(preset)]
    if claim_name not in claims:
        raise unknown(f"claim of {study_name}", claim_name, claims)
    claim = claims[claim_name]
    if not claim.applies_to(preset):
        raise UsageError(f"{name} needs {spell_argument('preset', 'paper')}: {claim.not_at_small}.")
    return [claim]


def decide(digests: Mapping[str, Digest], preset: str) -> list[dict[str, Any]]:
    """Decides every claim from the evidence so far, and returns the lines of `claims.json`."""
    lines = []
    for study in STUDIES.values():
        lines += study.decide(digests, preset)
    return lines


def tally(claims: Sequence[Json]) -> dict[str, int]:
    """Counts the claims with each outcome."""
    counts = collections.Counter(claim["outcome"] for claim in claims)
    return {outcome: counts[outcome] for outcome in OUTCOMES}


def summarise_campaign(
    config: Json, claims: Sequence[Json], figures: Collection[str], digests: Mapping[str, Digest]
) -> Summary:
    """Returns a campaign's report, with a section for each study that was tried.

    Args:
        config: The campaign's `config.json`.
        claims: The lines of its `claims.json`.
        figures: The names of the figures that its evidence can show.
        digests: That evidence, by job.
    """
    sections = []
    counts = []
    for name, study in STUDIES.items():
        lines = [line for line in claims if line["study"] == name]
        counts.append([name, *map(str, tally(lines).values())])
        if all(_why_skipped(line) in _NEVER_TRIED for line in lines):
            continue
        table = Table("", _HEADER, [_row(line) for line in lines], is_prose=True)
        shown = [figure for figure in study.figures if figure in figures]
        sections.append(Summary(f"{study.title} ({name})", [], [table], figures=shown))

    agree, disagree, undecided, not_run = tally(claims).values()
    finding = (
        f"Of {len(claims)} claims, {agree} agree, {disagree} disagree, {undecided} are undecided "
        f"and {not_run} were not run."
    )
    notes = list(_NOTES)
    for name, digest in digests.items():
        repeated = ", ".join(map(str, digest.fields.get("repeated_seeds", ())))
        if repeated:
            notes.append(f"{name} ran seed {repeated} again. The longest finished run counts.")
    if config["job"]["preset"] == "small":
        notes.append(_SMALL)
    table = Table("Claims by study", ["study", *OUTCOMES], counts)
    title = f"Reproduction of the post: {config['title']}"
    tried = [line for line in claims if _why_skipped(line) not in _NEVER_TRIED]
    if len(tried) > _MOST_PRINTED:
        return Summary(title, [finding], [table], notes=notes, sections=sections)
    stated = [
        f"{c['outcome'].upper()}: {c['says']} Ours: {c['ours'] or c['reason']}" for c in tried
    ]
    return Summary(title, [finding, *stated], details=[table], notes=notes, sections=sections)


def _why_skipped(line: Json) -> Skipped | None:
    if "skipped" in line:
        return Skipped(line["skipped"]) if line["skipped"] else None
    # Releases up to 0.2.0 stored only the sentence.
    reason = line["reason"] or ""
    if any(reason == claim.not_at_small for claim in STUDIES[line["study"]].claims):
        return Skipped.OTHER_PRESET
    return Skipped.JOB_MISSING if reason.endswith("has not been run") else None


def _row(line: Json) -> list[str]:
    ours = line["ours"] or line["reason"]
    return [line["outcome"], line["says"], line["published"], ours, line["rule"]]
