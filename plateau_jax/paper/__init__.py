"""The post's claims as data, and the rules that decide them. Nothing imported here needs JAX.

A `Study` is one experiment of the post, and makes several claims. Each `Claim` has a `Rule`, which
names the jobs that it needs and compares their evidence with the post. A test that could not tell
never counts for or against a claim: its rule raises `Undecided`.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from plateau_jax.paper.evidence import Digest, Job, Test, origin_of
from plateau_jax.report.text import Json

AGREES = "agrees"
DISAGREES = "disagrees"
NOT_RUN = "not run"
OUTCOMES = (AGREES, DISAGREES, NOT_RUN)
AT_PAPER_SIZE = "it is a figure of the post's size"

Finding = tuple[str, bool]  # our figures in words, and whether they meet the rule


class Skipped(enum.StrEnum):
    """Why a claim's rule was never tried."""

    OTHER_PRESET = "other_preset"
    JOB_MISSING = "job_missing"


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
            return {"ours": None, "outcome": NOT_RUN, "reason": str(why), "skipped": why.skipped}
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
                raise Undecided(fields["problem"])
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


def jobs_of(claims: Iterable[Claim]) -> list[Job]:
    """Returns each job that the claims need, once, and after the baseline that it starts from."""
    jobs: list[Job] = []
    for claim in claims:
        for job in claim.rule.jobs:
            jobs += [origin_of(job), job]
    return list(dict.fromkeys(jobs))


# Rules that many claims share.


def passes(test: Test, *arms: str) -> Rule:
    """Returns the rule that every one of these arms passes the branch test."""

    def decide(digest: Digest) -> Finding:
        outcomes = {arm: require_verdict(digest, arm)["outcome"] for arm in arms}
        if "fail" in outcomes.values():
            return against_controls(digest, arms), False
        for arm in arms:
            if outcomes[arm] != "pass":
                raise _undecided(digest, arm)
        return against_controls(digest, arms), True

    text = "Every treated branch takes off before every control, and keeps the skill."
    return Rule(_in_each_arm(text, arms), (test,), decide)


def sooner(test: Test, arm: str) -> Rule:
    """Returns the rule that the arm takes off sooner, whether or not it keeps the skill."""

    def decide(digest: Digest) -> Finding:
        return against_controls(digest, [arm]), is_sooner(digest, arm)

    return Rule("Every treated branch takes off before every control.", (test,), decide)


def no_sooner(test: Test, *arms: str) -> Rule:
    """Returns the rule that none of these arms takes off sooner."""

    def decide(digest: Digest) -> Finding:
        ahead = [arm for arm in arms if require_verdict(digest, arm)["separated"]]
        # One arm that is ahead settles it. Otherwise `is_sooner` raises if any arm left it open.
        agrees = not ahead and not any(is_sooner(digest, arm) for arm in arms)
        if len(arms) <= 3:
            return against_controls(digest, arms), agrees
        return ", ".join([f"{len(ahead)} of {len(arms)} arms sooner", *ahead]), agrees

    text = "The treated branches do not all take off before every control."
    return Rule(_in_each_arm(text, arms), (test,), decide)


def later(test: Test, *arms: str) -> Rule:
    """Returns the rule that every one of these arms delays the median takeoff."""

    def decide(digest: Digest) -> Finding:
        return against_controls(digest, arms), all(_is_later(digest, arm) for arm in arms)

    text = "The median takeoff is later than the control's."
    return Rule(_in_each_arm(text, arms), (test,), decide)


# Reading the evidence. Each of these raises `Undecided` if the evidence lacks the answer.


def require_verdict(digest: Digest, arm: str) -> Json:
    """Returns the arm's verdict, unless the test was void or the lever did not act."""
    verdict: Json = digest["verdicts"][arm]
    if verdict["outcome"] in ("void", "not_delivered"):
        raise _undecided(digest, arm)
    return verdict


def require_seeds(seeds: list[Json], condition: str) -> list[Json]:
    """Returns the seeds that met a condition, such as "took off", unless none did."""
    if not seeds:
        raise Undecided(f"no seed {condition}")
    return seeds


def is_sooner(digest: Digest, arm: str) -> bool:
    """Returns whether every branch of the arm took off before every control."""
    verdict = require_verdict(digest, arm)
    if not verdict["separated"] and verdict["outcome"] != "fail":
        raise _undecided(digest, arm)
    return bool(verdict["separated"])


def _is_later(digest: Digest, arm: str) -> bool:
    least_saved, most_saved = require_verdict(digest, arm)["gain"]["updates"]
    if most_saved is not None and most_saved < 0:
        return True
    if least_saved is not None and least_saved >= 0:
        return False
    raise _undecided(digest, arm)


def has_speedup(digest: Digest, arm: str, least: float) -> Finding:
    """Finds whether the control's median wait is at least `least` times the arm's."""
    low, high = require_verdict(digest, arm)["gain"]["ratio"]
    known = low or 0
    if known < least <= (math.inf if high is None else high):
        raise Undecided(f"the ratio is only known to be {known:.2g} or more")
    if low == high:
        ratio = f"{low:.2g}"
    elif low:
        ratio = f"at least {low:.2g}"
    else:
        ratio = "no"
    return f"{ratio} times", known >= least


def final_accuracies(digest: Digest, arm: str) -> list[float]:
    """Returns the last accuracy of each branch of the arm, with 0 for one that diverged."""
    branches = digest.branches(arm)
    if any(branch.get("stopped_in") for branch in branches):
        raise Undecided(f"{arm} was stopped before its end")
    return [branch["final"] or 0 for branch in branches]


def retained_accuracies(digest: Digest, arm: str) -> list[float]:
    """Returns the arm's final accuracies, if they came after a retention check."""
    if require_verdict(digest, arm)["retained"] is None:
        raise Undecided(f"{arm} had no retention check to go by")
    return final_accuracies(digest, arm)


def _undecided(digest: Digest, arm: str) -> Undecided:
    verdict = digest["verdicts"][arm]
    outcome = verdict["outcome"].replace("_", " ")
    cause = verdict["reason"].partition(";")[0]
    return Undecided(f"{outcome}: {cause}")


# Putting figures into words.


def against_controls(digest: Digest, arms: Sequence[str]) -> str:
    """Lists the takeoffs of these arms, and then those of their controls."""
    parts = []
    for arm in arms:
        verdict = digest["verdicts"][arm]
        part = digest.list_takeoffs(arm)
        if verdict["separated"] and verdict["retained"] is False:
            part += " (missed retention)"
        parts.append(f"{arm}: {part}" if len(arms) > 1 else part)
    return ". ".join([*parts, f"Controls: {digest.list_takeoffs()}"])


def span(values: Iterable[float], form: str = "z.2f") -> str:
    """Writes the least and the greatest value, as in "0.10 to 0.12"."""
    ordered = sorted(values)
    low = format(ordered[0], form)
    high = format(ordered[-1], form)
    return low if low == high else f"{low} to {high}"


def in_seeds(seeds: Sequence[object]) -> str:
    """Writes how many seeds a figure is from, as in "in 3 seeds"."""
    return f"in {len(seeds)} seed{'s' if len(seeds) > 1 else ''}"


def _in_each_arm(text: str, arms: Sequence[str]) -> str:
    return f"In each arm: {text[0].lower()}{text[1:]}" if len(arms) > 1 else text
