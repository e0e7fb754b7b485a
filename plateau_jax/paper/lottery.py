"""The plateau's height, and how much the wait for takeoff varies."""

import statistics
from collections.abc import Sequence

import numpy as np

from plateau_jax.paper.claims import (
    AT_PAPER_SIZE,
    Claim,
    Finding,
    Study,
    Undecided,
    full_length_rule,
    rule,
)
from plateau_jax.paper.evidence import Digest, value_at, values_between
from plateau_jax.paper.jobs import GRADED, MQAR, MQAR_START, Seeds, Test
from plateau_jax.paper.rules import against, in_seeds, some, spread
from plateau_jax.report.text import Json

RERUNS = Seeds("mqar_reruns", "mqar", 3, arms={"nudge": "nudge"}, curves=("accuracy",))
BRANCH_RERUNS = Test("branch_reruns", MQAR_START, arms={"nudge": "nudge"})


def _wait(branch: Json) -> int:
    """The takeoff, or the least that it can be."""
    return int(branch["waited"] if branch["takeoff"] is None else branch["takeoff"])


def _require_exact(branches: Sequence[Json], ours: str) -> None:
    if any(branch["takeoff"] is None for branch in branches):
        raise Undecided(f"it turns on a run that had not taken off: {ours}")


def _stuck(seed: Json, metric: str, since: str) -> float:
    """The median over the first half of the stretch from the mark `since` to takeoff."""
    middle = (seed[since] + _wait(seed)) / 2
    return float(np.median(values_between(seed["curve"], metric, seed[since], middle)))


def _at_the_copy_level(found: Digest) -> Finding:
    seeds = some((s for s in found.side() if s["plateau_start"] is not None), "settled there")
    levels, copy = (
        [_stuck(seed, "accuracy", "plateau_start") for seed in seeds],
        found["copy_level"],
    )
    ours = f"{spread(levels)} {in_seeds(seeds)} of {len(found.side())}; 1/N is {copy:.2f}"
    is_near = all(0.75 * copy <= level <= 1.5 * copy for level in levels)
    return ours, is_near and len(seeds) == len(found.side())


_LEVEL = "Every seed settles, and over its plateau's first half scores 0.75 to 1.5 times 1/N."


@rule("Every seed's flat loss is within 0.05 of 4.85.", MQAR)
def _flat_loss(found: Digest) -> Finding:
    seeds = some((s for s in found.side() if s["loss_flat_from"] is not None), "went flat")
    losses = [_stuck(seed, "loss", "loss_flat_from") for seed in seeds]
    return f"{spread(losses)} {in_seeds(seeds)}", all(abs(loss - 4.85) <= 0.05 for loss in losses)


@full_length_rule(
    "In every seed that took off, the loss ends 0.15 to 0.35 under its flat value.", MQAR
)
def _loss_drop(found: Digest) -> Finding:
    seeds = some((s for s in found.side() if s["takeoff"] and s["loss_flat_from"]), "took off")
    drops = [
        _stuck(seed, "loss", "loss_flat_from") - value_at(seed["curve"], "loss", seed["waited"])
        for seed in seeds
    ]
    return f"{spread(drops)} {in_seeds(seeds)}", all(0.15 <= drop <= 0.35 for drop in drops)


@rule("The median takeoff is within the post's range.", MQAR)
def _takeoff(found: Digest) -> Finding:
    median = statistics.median(map(_wait, found.side()))
    if median <= 21_750 and 2 * sum(s["takeoff"] is None for s in found.side()) >= len(
        found.side()
    ):
        raise Undecided("the seeds were not trained for long enough")
    return found.takeoffs(), 11_750 <= median <= 21_750


def _varies(found: Digest) -> Finding:
    seeds = some(found.side(), "", fewest=3)
    some((seed for seed in seeds if seed["takeoff"]), "took off")
    waits = [_wait(seed) - found["scale"].get("verbatim", 0) for seed in seeds]
    if not (varies := max(waits) >= 1.5 * min(waits)):
        _require_exact(seeds, found.takeoffs())
    return found.takeoffs(), varies


_VARIES = "The longest wait is at least 1.5 times the shortest"


def _moves(found: Digest) -> list[float]:
    """How far a nudge is known to have moved each takeoff, as a share of the earlier one."""
    pairs = zip(found.side("nudge"), found.side(), strict=True)
    seen = [(_wait(a), _wait(b)) for a, b in pairs if a["takeoff"] or b["takeoff"]]
    if not seen:
        raise Undecided("no run took off")
    return [abs(a - b) / min(a, b) for a, b in seen]


@rule("A change of 1e-6 to the first weights moves some seed's takeoff by a quarter.", RERUNS)
def _reruns(found: Digest) -> Finding:
    ours = f"{found.takeoffs('nudge')}. Unchanged: {found.takeoffs()}"
    if not (is_far := max(_moves(found)) >= 0.25):
        _require_exact(found["branches"], ours)
    return ours, is_far


@rule("The same change moves some branch's takeoff, and none by more than half.", BRANCH_RERUNS)
def _branch_reruns(found: Digest) -> Finding:
    ours, most = against(found, ["nudge"]), max(_moves(found))
    if most <= 0.5:
        _require_exact(found["branches"], ours)
    return ours, 0 < most <= 0.5


LOTTERY = Study(
    "lottery",
    "The plateau and its lottery",
    [
        Claim(
            "copy_level",
            "A stuck MQAR model is right one time in N.",
            "about 0.1",
            rule(_LEVEL, MQAR)(_at_the_copy_level),
        ),
        Claim("flat_loss", "Its loss sits flat.", "near 4.85", _flat_loss, AT_PAPER_SIZE),
        Claim(
            "loss_drop",
            "Takeoff lowers the loss only a little.",
            "about 0.25 nat",
            _loss_drop,
            AT_PAPER_SIZE,
        ),
        Claim(
            "takeoff",
            "Takeoff comes after thousands of updates.",
            "11,750 to 21,750",
            _takeoff,
            AT_PAPER_SIZE,
        ),
        Claim(
            "spread",
            "The wait differs widely between MQAR seeds.",
            "11,750 to 21,750 in 8 seeds",
            rule(f"{_VARIES}.", MQAR)(_varies),
        ),
        Claim(
            "graded_copy_level",
            "A stuck graded model also sits at the copy level.",
            "0.38 to 0.39",
            rule(_LEVEL, GRADED)(_at_the_copy_level),
        ),
        Claim(
            "graded_spread",
            "The wait differs widely between graded seeds.",
            "40,000; 52,000; >60,000",
            rule(f"{_VARIES}, counted from the end of the verbatim stage.", GRADED)(_varies),
        ),
        Claim("reruns", "A mere rerun moves takeoff far.", "14,000 against 21,750", _reruns),
        Claim(
            "branch_reruns",
            "A rerun moves a branch's takeoff too, by less.",
            "up to 1,500, of about 9,250",
            _branch_reruns,
        ),
    ],
    figures=["lottery"],
)
