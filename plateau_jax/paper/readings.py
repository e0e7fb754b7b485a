"""The rules for claims about a lever. They go by each verdict's reading.

From one checkpoint they keep the post's own rule: an arm helps if all of its takeoffs come before
all of the controls', and keeps the skill if it is at 0.95 when the stated retention ends.

An arm that reads as `unclear` supports no claim and refutes none. Each function here raises
`Undecided` if the evidence lacks its answer.
"""

from collections.abc import Collection, Sequence

from plateau_jax.paper import Finding, Rule, Undecided
from plateau_jax.paper.evidence import Digest, Test
from plateau_jax.report.text import Json, span
from plateau_jax.report.verdicts import describe_reading
from plateau_jax.verdict.results import Outcome, Reading, Speedup
from plateau_jax.verdict.rules import BRANCHES_PER_MISS

DOES_NOT_HELP = (Reading.HARMS, Reading.NO_GAIN)
_FLOOR = 0.95


def passes(test: Test, *arms: str) -> Rule:
    """Returns the rule that every one of these arms passes the branch test."""

    def decide(digest: Digest) -> Finding:
        ours = against_controls(digest, arms)
        verdicts = [require_verdict(digest, arm) for arm in arms]
        for verdict in verdicts:
            lost_it = verdict["reading"] == Reading.HELPS and verdict["retained"] is False
            if lost_it or verdict["reading"] in DOES_NOT_HELP:
                return ours, False
        if not all(
            verdict["reading"] == Reading.HELPS and verdict["retained"] for verdict in verdicts
        ):
            raise Undecided(ours)
        return ours, True

    text = "It passes. Harm, no gain or a skill that is lost disagrees."
    return Rule(_in_each_arm(text, arms), (test,), decide)


def sooner(test: Test, arm: str) -> Rule:
    """Returns the rule that the arm takes off sooner, whether or not it keeps the skill."""
    text = "It helps. Harm or no gain disagrees."
    return _by_reading(text, test, [arm], agrees=[Reading.HELPS], disagrees=DOES_NOT_HELP)


def no_sooner(test: Test, *arms: str) -> Rule:
    """Returns the rule that none of these arms helps."""
    text = "It harms, or has no gain. Helping disagrees."
    return _by_reading(text, test, arms, agrees=DOES_NOT_HELP, disagrees=[Reading.HELPS])


def later(test: Test, *arms: str) -> Rule:
    """Returns the rule that every one of these arms delays takeoff."""
    text = "It harms. Helping disagrees."
    return _by_reading(text, test, arms, agrees=[Reading.HARMS], disagrees=[Reading.HELPS])


def _by_reading(
    text: str,
    test: Test,
    arms: Sequence[str],
    agrees: Collection[Reading],
    disagrees: Collection[Reading],
) -> Rule:
    def decide(digest: Digest) -> Finding:
        ours = against_controls(digest, arms)
        readings = [require_verdict(digest, arm)["reading"] for arm in arms]
        if any(reading in disagrees for reading in readings):
            return ours, False
        if not all(reading in agrees for reading in readings):
            raise Undecided(ours)
        return ours, True

    return Rule(_in_each_arm(text, arms), (test,), decide)


def require_verdict(digest: Digest, arm: str) -> Json:
    """Returns the arm's verdict, unless the test was void or the lever did not act."""
    verdict: Json = digest["verdicts"][arm]
    if verdict["outcome"] in (Outcome.VOID, Outcome.NOT_DELIVERED):
        outcome = verdict["outcome"].replace("_", " ")
        raise Undecided(f"{outcome}: {verdict['reason'].partition(';')[0]}")
    if digest.seeds or not verdict["separated"] or verdict.get("no_test"):
        return verdict
    ends = _after_retention(digest, arm)
    return {**verdict, "reading": Reading.HELPS, "retained": min(ends) >= _FLOOR if ends else None}


def _after_retention(digest: Digest, arm: str) -> list[float]:
    """Returns the accuracy of each branch that took off when the stated retention ended."""
    had_check = digest["verdicts"][arm]["retained"] is not None
    took_off = [branch for branch in digest.branches(arm) if branch["takeoff"] is not None]
    ends = [b.get("after_retention") or (b["final"] if had_check else None) for b in took_off]
    return [] if None in ends else [end or 0.0 for end in ends]


def is_sooner(digest: Digest, arm: str) -> bool:
    """Returns whether the arm helps."""
    reading = require_verdict(digest, arm)["reading"]
    if reading == Reading.UNCLEAR:
        raise Undecided(against_controls(digest, [arm]))
    return bool(reading == Reading.HELPS)


def has_speedup(digest: Digest, arms: Sequence[str], least: float) -> Finding:
    """Finds whether each arm helps by `least` times or more, or an interval rules that out."""
    ours = against_controls(digest, arms)
    verdicts = [require_verdict(digest, arm) for arm in arms]
    if any((verdict["speedup"]["high"] or least) < least for verdict in verdicts):
        return ours, False
    for verdict in verdicts:
        # With censored controls there is no estimate, and the medians still bound the ratio.
        estimate = verdict["speedup"]["estimate"] or verdict["gain"]["ratio"][0] or 0
        if verdict["reading"] != Reading.HELPS or estimate < least:
            raise Undecided(ours)
    return ours, True


def final_accuracies(digest: Digest, arm: str) -> list[float]:
    """Returns the last accuracy of each branch of the arm, with 0 for one that diverged."""
    branches = digest.branches(arm)
    if any(branch.get("stopped_in") for branch in branches):
        raise Undecided(f"{arm} was stopped before its end")
    return [branch["final"] or 0 for branch in branches]


def keeps_the_skill(digest: Digest, arm: str) -> Finding:
    """Finds whether, of the branches that took off, at most one in five ended under 0.95."""
    require_verdict(digest, arm)
    if not digest.count_takeoffs(arm):
        raise Undecided("no branch took off, so none had the skill to lose")
    finals = _after_retention(digest, arm)
    if not finals:
        raise Undecided(f"{arm} had no retention check to go by")
    misses = sum(final < _FLOOR for final in finals)
    ours = f"the {len(finals)} that took off end at {span(finals)}, {misses} under {_FLOOR}"
    return ours, misses <= len(finals) // BRANCHES_PER_MISS


def against_controls(digest: Digest, arms: Sequence[str]) -> str:
    """Gives each arm's reading and interval. From one checkpoint, it adds the takeoffs."""
    parts = []
    for arm in arms:
        verdict = digest["verdicts"][arm]
        speedup = Speedup(**verdict["speedup"])
        part = describe_reading(Reading(verdict["reading"]), speedup, verdict["confidence"])
        if not digest.seeds:
            part += f", at {digest.list_takeoffs(arm)}"
        if verdict["reading"] == Reading.HELPS and not verdict["retained"]:
            part += (
                ", but it missed retention"
                if verdict["retained"] is False
                else ", with no retention check"
            )
        parts.append(f"{arm}: {part}" if len(arms) > 1 else part)
    beside = f"Over {digest.seeds} seeds" if digest.seeds else f"Controls: {digest.list_takeoffs()}"
    return ". ".join([*parts, beside])


def _in_each_arm(text: str, arms: Sequence[str]) -> str:
    return f"In each arm: {text[0].lower()}{text[1:]}" if len(arms) > 1 else text
