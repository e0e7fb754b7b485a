"""All of the post's studies, in its order, and choosing among them."""

from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax.errors import UsageError, unknown
from plateau_jax.paper import fixes, graded, inside, lottery, noise, scratch
from plateau_jax.paper.claims import Claim, jobs_of
from plateau_jax.paper.evidence import Digest

STUDIES = {
    study.name: study
    for study in (
        lottery.LOTTERY,
        fixes.REPEATS,
        fixes.OPTIMIZERS,
        fixes.CURRICULA,
        fixes.EASY_BATCHES,
        fixes.SHARPENING,
        noise.NOISE,
        inside.READS,
        inside.HALVES,
        graded.GRADED_RESCUE,
        graded.GRADED_HALVES,
        graded.GRADED_REPETITION,
        scratch.ADOPTION,
        scratch.NEARBY,
    )
}
JOBS = jobs_of(claim for study in STUDIES.values() for claim in study.claims)


def choose(names: Sequence[str], preset: str) -> dict[str, list[Claim]]:
    """The claims to run for each `STUDY` or `STUDY.CLAIM`. No names stand for every study."""
    chosen = {}
    for name in (part.strip() for text in names or STUDIES for part in text.split(",")):
        study, dot, claim = name.partition(".")
        if study not in STUDIES:
            raise unknown("study", study, STUDIES)
        claims = {each.name: each for each in STUDIES[study].claims}
        if dot and claim not in claims:
            raise unknown(f"claim of {study}", claim, claims)
        if dot and not claims[claim].applies_to(preset):
            raise UsageError(f"{name} needs --preset=paper: {claims[claim].not_at_small}.")
        named = [claims[claim]] if dot else claims.values()
        chosen[name] = [each for each in named if each.applies_to(preset)]
    return chosen


def decide(digests: Mapping[str, Digest], preset: str) -> list[dict[str, Any]]:
    return [line for study in STUDIES.values() for line in study.decide(digests, preset)]
