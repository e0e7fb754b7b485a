"""The rules that many claims share. None turns a test that could not tell into an outcome."""

import math
from collections.abc import Iterable, Sequence

from plateau_jax.paper.claims import Finding, Rule, Undecided
from plateau_jax.paper.evidence import Digest
from plateau_jax.paper.jobs import Test
from plateau_jax.report.text import Json


def passes(test: Test, *arms: str) -> Rule:
    def decide(found: Digest) -> Finding:
        outcomes = {arm: verdict(found, arm)["outcome"] for arm in arms}
        if "fail" not in outcomes.values():
            for arm in (arm for arm in arms if outcomes[arm] != "pass"):
                raise undecided(found, arm)
        return against(found, arms), "fail" not in outcomes.values()

    text = "Every treated branch takes off before every control, and keeps the skill."
    return Rule(_for_each(text, arms), (test,), decide)


def sooner(test: Test, arm: str) -> Rule:
    text = "Every treated branch takes off before every control."
    return Rule(text, (test,), lambda found: (against(found, [arm]), is_sooner(found, arm)))


def no_sooner(test: Test, *arms: str) -> Rule:
    def decide(found: Digest) -> Finding:
        ahead = [arm for arm in arms if verdict(found, arm)["separated"]]
        agrees = not ahead and not any(is_sooner(found, arm) for arm in arms)
        if len(arms) <= 3:
            return against(found, arms), agrees
        return f"{len(ahead)} of {len(arms)} arms sooner" + "".join(f", {a}" for a in ahead), agrees

    text = "The treated branches do not all take off before every control."
    return Rule(_for_each(text, arms), (test,), decide)


def later(test: Test, *arms: str) -> Rule:
    def decide(found: Digest) -> Finding:
        def is_later(arm: str) -> bool:
            low, high = verdict(found, arm)["gain"]["updates"]
            if (low is None or low < 0) and (high is None or high >= 0):
                raise undecided(found, arm)
            return high is not None and high < 0

        return against(found, arms), all(map(is_later, arms))

    return Rule(_for_each("The median takeoff is later than the control's.", arms), (test,), decide)


def verdict(found: Digest, arm: str) -> Json:
    """The arm's verdict, unless the test was void or the lever did not act."""
    if found["verdicts"][arm]["outcome"] in ("void", "not_delivered"):
        raise undecided(found, arm)
    return dict(found["verdicts"][arm])


def is_sooner(found: Digest, arm: str) -> bool:
    own = verdict(found, arm)
    if not own["separated"] and own["outcome"] != "fail":
        raise undecided(found, arm)
    return bool(own["separated"])


def has_ratio(found: Digest, arm: str, least: float) -> Finding:
    """Whether the control's median wait is at least so many times the arm's."""
    low, high = verdict(found, arm)["gain"]["ratio"]
    if (low or 0) < least <= (math.inf if high is None else high):
        raise Undecided(f"the ratio is only known to be {low or 0:.2g} or more")
    bound = f"{low:.2g}" if low == high else f"at least {low:.2g}" if low else "no"
    return f"{bound} times", (low or 0) >= least


def retained_ends(found: Digest, arm: str) -> list[float]:
    """The end accuracies after a whole retention check."""
    if verdict(found, arm)["retained"] is None:
        raise Undecided(f"{arm} had no retention check to go by")
    return ends(found, arm)


def ends(found: Digest, arm: str) -> list[float]:
    if any(branch.get("stopped_in") for branch in found.side(arm)):
        raise Undecided(f"{arm} was stopped before its end")
    return [branch["final"] or 0 for branch in found.side(arm)]


def undecided(found: Digest, arm: str) -> Undecided:
    own = found["verdicts"][arm]
    return Undecided(f"{own['outcome'].replace('_', ' ')}: {own['reason'].partition(';')[0]}")


def against(found: Digest, arms: Sequence[str]) -> str:
    """The takeoffs of these arms, and of their controls."""

    def one(arm: str) -> str:
        own = found["verdicts"][arm]
        lost = " (missed retention)" if own["separated"] and own["retained"] is False else ""
        return f"{f'{arm}: ' if arms[1:] else ''}{found.takeoffs(arm)}{lost}"

    return f"{'. '.join(map(one, arms))}. Controls: {found.takeoffs()}"


def spread(values: Iterable[float], form: str = "z.2f") -> str:
    """The least to the most."""
    low, *_, high = (format(value, form) for value in sorted([*values] * 2))
    return low if low == high else f"{low} to {high}"


def in_seeds(seeds: Sequence[object]) -> str:
    return f"in {len(seeds)} seed{'s' if seeds[1:] else ''}"


def some(seeds: Iterable[Json], lacking: str, fewest: int = 1) -> list[Json]:
    """The seeds that a rule can use, if there are enough."""
    if len(usable := list(seeds)) < fewest:
        raise Undecided(f"no seed {lacking}" if fewest == 1 else f"it needs {fewest} seeds")
    return usable


def _for_each(text: str, arms: Sequence[str]) -> str:
    return f"In each arm: {text[0].lower()}{text[1:]}" if arms[1:] else text
