"""The post's claims as data, and the rules that decide them. Nothing imported here needs JAX.

A `Study` is one experiment of the post, and makes several claims. Each `Claim` has a `Rule`, which
names the jobs that it needs and compares their evidence with the post. A test that could not tell
never counts for or against a claim: its rule raises `Undecided`.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from plateau_jax.paper.evidence import Digest, Job, Test, origin_of
from plateau_jax.report.text import Json

AGREES = "agrees"
DISAGREES = "disagrees"
UNDECIDED = "undecided"
NOT_RUN = "not run"
OUTCOMES = (AGREES, DISAGREES, UNDECIDED, NOT_RUN)
AT_PAPER_SIZE = "it is a figure of the post's size"

Finding = tuple[str, bool]  # our figures in words, and whether they meet the rule


class Skipped(enum.StrEnum):
    """Why a claim's rule was never tried."""

    OTHER_PRESET = "other_preset"
    JOB_MISSING = "job_missing"
    NO_START = "no_start"


class Undecided(Exception):
    """The evidence cannot decide the claim either way."""

    def __init__(self, reason: str, skipped: Skipped | None = None) -> None:
        super().__init__(reason)
        self.skipped = skipped


class Rule(NamedTuple):
    """How a claim is decided.

    Attributes:
        text: When the claim agrees, in words.
        jobs: The jobs whose evidence it needs.
        decide: Takes a digest for each of `jobs`.
        full_length: Whether the runs must be as long as the preset's, because the rule counts
            what had not happened by their end.
    """

    text: str
    jobs: tuple[Job, ...]
    decide: Callable[..., Finding]
    full_length: bool = False


def rule(
    text: str, *jobs: Job, full_length: bool = False
) -> Callable[[Callable[..., Finding]], Rule]:
    """Returns a decorator that turns a function of these jobs' digests into a `Rule`."""
    return lambda decide: Rule(text, jobs, decide, full_length)


@dataclasses.dataclass(frozen=True)
class Claim:
    """One statement of the post.

    Attributes:
        name: Its name within its study.
        says: The statement.
        published: The post's figures for it.
        rule: How we decide it.
        not_at_small: Why the `small` preset cannot test it, if it cannot.
    """

    name: str
    says: str
    published: str
    rule: Rule
    not_at_small: str | None = None

    def applies_to(self, preset: str) -> bool:
        return not (preset == "small" and self.not_at_small)

    def decide(self, digests: Mapping[str, Digest], preset: str) -> dict[str, Any]:
        """Returns our figures and the outcome, or the reason that there are none."""
        try:
            ours, agrees = self.rule.decide(*self._evidence(digests, preset))
        except Undecided as why:
            outcome = NOT_RUN if why.skipped else UNDECIDED
            return {"ours": None, "outcome": outcome, "reason": str(why), "skipped": why.skipped}
        outcome = AGREES if agrees else DISAGREES
        return {"ours": ours, "outcome": outcome, "reason": None, "skipped": None}

    def _evidence(self, digests: Mapping[str, Digest], preset: str) -> list[Digest]:
        """Returns the digest of each of the rule's jobs, if all are fit to decide it."""
        if not self.applies_to(preset):
            raise Undecided(str(self.not_at_small), Skipped.OTHER_PRESET)
        for job in self.rule.jobs:
            if job.name not in digests:
                raise Undecided(f"the job {job.name} has not been run", Skipped.JOB_MISSING)
            fields = digests[job.name].fields
            if fields.get("problem"):
                raise Undecided(fields["problem"], Skipped.NO_START)
            if isinstance(job, Test) and fields.get("is_cut_short"):
                raise Undecided(f"its test was cut short at update {fields['reached']:,}")
            if self.rule.full_length and fields.get("is_shortened"):
                raise Undecided("its runs were shorter than the preset's")
        return [digests[job.name] for job in self.rule.jobs]


@dataclasses.dataclass(frozen=True)
class Study:
    """One experiment of the post. `figures` names the figures that show it."""

    name: str
    title: str
    claims: Sequence[Claim]
    figures: Sequence[str] = ()

    def decide(self, digests: Mapping[str, Digest], preset: str) -> list[dict[str, Any]]:
        """Returns its lines of `claims.json`."""
        return [
            {
                "study": self.name,
                "claim": claim.name,
                "says": claim.says,
                "published": claim.published,
                "rule": claim.rule.text,
                **claim.decide(digests, preset),
            }
            for claim in self.claims
        ]


def jobs_of(
    claims: Iterable[Claim], has_own_starts: Callable[[Job], object] = lambda _: False
) -> list[Job]:
    """Returns each job that the claims need, once, and after any baseline that it starts from."""
    jobs: list[Job] = []
    for claim in claims:
        for job in claim.rule.jobs:
            jobs += [job] if has_own_starts(job) else [origin_of(job), job]
    return list(dict.fromkeys(jobs))


# Helpers of many rules.


def require_seeds(seeds: list[Json], condition: str) -> list[Json]:
    """Returns the seeds that met a condition, such as "took off", unless none did."""
    if not seeds:
        raise Undecided(f"no seed {condition}")
    return seeds


def in_seeds(seeds: Sequence[object]) -> str:
    """Writes how many seeds a figure is from, as in "in 3 seeds"."""
    return f"in {len(seeds)} seed{'s' if len(seeds) > 1 else ''}"
