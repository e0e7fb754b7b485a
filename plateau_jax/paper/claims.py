"""A claim of the post, the rule that decides it, and how it came out."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from plateau_jax.paper.evidence import Digest
from plateau_jax.paper.jobs import Job, origin_of

AGREES, DISAGREES, NOT_RUN = OUTCOMES = "agrees", "disagrees", "not run"
Finding = tuple[str, bool]  # our figures, and whether they meet the rule
AT_PAPER_SIZE = "it is a figure of the post's size"
NO_JOB = "has not been run"


class Undecided(Exception):
    """The jobs ran, and their evidence cannot decide the claim either way."""


class Rule(NamedTuple):
    """`decide` takes a digest for each of `jobs`, and `text` says when it agrees.

    A rule that counts what had not happened by a run's end needs the preset's `full_length`.
    """

    text: str
    jobs: tuple[Job, ...]
    decide: Callable[..., Finding]
    full_length: bool = False


def rule(text: str, *jobs: Job) -> Callable[[Callable[..., Finding]], Rule]:
    return lambda decide: Rule(text, jobs, decide)


def full_length_rule(text: str, *jobs: Job) -> Callable[[Callable[..., Finding]], Rule]:
    return lambda decide: Rule(text, jobs, decide, full_length=True)


@dataclasses.dataclass(frozen=True)
class Claim:
    """What the post says, and its figures. `not_at_small` is why that preset cannot speak to it."""

    name: str
    says: str
    published: str
    rule: Rule
    not_at_small: str | None = None

    def applies_to(self, preset: str) -> bool:
        return not (preset == "small" and self.not_at_small)

    def decide(self, digests: Mapping[str, Digest], preset: str) -> dict[str, Any]:
        """`ours` and `outcome`, and for one that was not run, the `reason`."""
        try:
            if not self.applies_to(preset):
                raise Undecided(self.not_at_small)
            for job in self.rule.jobs:
                if job.name not in digests:
                    raise Undecided(f"the job {job.name} {NO_JOB}")
                if problem := digests[job.name].fields.get("problem"):
                    raise Undecided(problem)
                if self.rule.full_length and digests[job.name].fields.get("is_shortened"):
                    raise Undecided("its runs were shorter than the preset's")
            ours, agrees = self.rule.decide(*(digests[job.name] for job in self.rule.jobs))
        except Undecided as reason:
            return {"ours": None, "outcome": NOT_RUN, "reason": str(reason)}
        return {"ours": ours, "outcome": AGREES if agrees else DISAGREES, "reason": None}


@dataclasses.dataclass(frozen=True)
class Study:
    """One experiment of the post. `figures` names those that show it."""

    name: str
    title: str
    claims: Sequence[Claim]
    figures: Sequence[str] = ()

    def decide(self, digests: Mapping[str, Digest], preset: str) -> list[dict[str, Any]]:
        """Its lines of `claims.json`."""
        return [
            {"study": self.name, "claim": claim.name, "says": claim.says}
            | {"published": claim.published, "rule": claim.rule.text}
            | claim.decide(digests, preset)
            for claim in self.claims
        ]


def jobs_of(claims: Iterable[Claim]) -> list[Job]:
    """Each job once, after the baseline that it needs."""
    needed = (job for claim in claims for job in claim.rule.jobs)
    return list(dict.fromkeys(each for job in needed for each in (origin_of(job), job)))
