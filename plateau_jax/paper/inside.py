"""What a stuck MQAR model builds while its loss is flat, and acting on each half of it."""

import statistics

from plateau_jax.paper.claims import Claim, Finding, Study, Undecided, full_length_rule, rule
from plateau_jax.paper.evidence import Digest, value_at
from plateau_jax.paper.jobs import MQAR, MQAR_START, Reads, Test
from plateau_jax.paper.rules import (
    against,
    ends,
    has_ratio,
    in_seeds,
    no_sooner,
    some,
    spread,
    verdict,
)
from plateau_jax.report.text import Json

MQAR_READS = Reads("mqar_reads", MQAR)
HALF_RATES = Test(
    "half_rates",
    MQAR_START,
    arms={
        f"{half} rate {n}x": f"half_rate:half={half},factor={n}"
        for half in ("copy", "match")
        for n in (3, 10)
    },
)
SWAPS = Test(
    "swaps",
    MQAR_START,
    arms={f"later {half}": f"swap_half:half={half}" for half in ("copy", "match", "all")},
)


def _with(found: Digest, summary: str, needs: str = "left a long plateau") -> list[float]:
    """One of the post's summaries, in each seed that has it."""
    reads = (seed["reads"].get("all", {}) for seed in found.side())
    usable = some((each for each in reads if each.get(summary) is not None), needs)
    return [each[summary] for each in usable]


def _plateaus(found: Digest) -> list[Json]:
    """The reads of each seed whose plateau's first half spans two checkpoints."""
    reads = (seed["reads"].get("all") for seed in found.side() if seed["plateau_start"])
    return some((r for r in reads if r and len(set(r["compared"])) > 1), "has a long plateau")


def _halfway(found: Digest, name: str) -> list[float]:
    return [value_at(r["checkpoints"], name, r["compared"][1]) for r in _plateaus(found)]


@rule("In every seed, the plateau's first half holds at most 15% of the rise.", MQAR_READS)
def _attention_flat(found: Digest) -> Finding:
    shares = _with(found, "early_share")
    return f"{spread(shares, '+z.0%')} {in_seeds(shares)}", max(map(abs, shares)) <= 0.15


@rule("The last sixth of a usual wait holds a median of 0.7 of it or more.", MQAR_READS)
def _attention_late(found: Digest) -> Finding:
    median = statistics.median(shares := _with(found, "late_share"))
    return f"{median:.2f} {in_seeds(shares)}", median >= 0.7


@rule("In every seed its rank correlation with time is 0.9 or more there.", MQAR_READS)
def _lead_rises(found: Digest) -> Finding:
    ranks = _with(found, "rank_correlation", "has a long plateau")
    return f"{spread(ranks)} {in_seeds(ranks)}", min(ranks) >= 0.9


@rule("In every seed it is 1.5 logits or more by the plateau's middle.", MQAR_READS)
def _lead_is_large(found: Digest) -> Finding:
    leads = _halfway(found, "forced_lead")
    return f"{spread(leads, '.1f')} {in_seeds(leads)}", min(leads) >= 1.5


@rule("In every seed it is within 0.25 of zero at the plateau's middle.", MQAR_READS)
def _ordinary_lead(found: Digest) -> Finding:
    leads = _halfway(found, "ordinary_lead")
    return f"{spread(leads)} {in_seeds(leads)}", max(map(abs, leads)) <= 0.25


@rule("In every seed it gains 0.75 to 1.25 of the forced lead.", MQAR_READS)
def _wrong_value(found: Digest) -> Finding:
    pairs = zip(_halfway(found, "wrong_lead"), _halfway(found, "forced_lead"), strict=True)
    shares = [wrong / forced for wrong, forced in pairs]
    return f"{spread(shares)} {in_seeds(shares)}", all(0.75 <= share <= 1.25 for share in shares)


@rule("In every seed the answer gains under a tenth of the forced lead.", MQAR_READS)
def _keys(found: Digest) -> Finding:
    gains, forced = _halfway(found, "keys_lead"), _halfway(found, "forced_lead")
    agrees = all(gain < 0.1 * lead for gain, lead in zip(gains, forced, strict=True))
    return f"at most {max(gains):z.3f} {in_seeds(gains)}", agrees


@rule("In every seed it is higher at the plateau's middle than at its start.", MQAR_READS)
def _scaled_lead(found: Digest) -> Finding:
    pairs = [
        [value_at(reads["checkpoints"], "scaled_lead", update) for update in reads["compared"]]
        for reads in _plateaus(found)
    ]
    rose = sum(last > first for first, last in pairs)
    return f"rose in {rose} of {len(pairs)}", rose == len(pairs)


READS = Study(
    "reads",
    "Inside the MQAR plateau",
    [
        Claim(
            "attention_flat",
            "Attention to the right value stays flat at first.",
            "-4% to +11% of its rise",
            _attention_flat,
        ),
        Claim("attention_late", "It rises just before takeoff.", "about 0.87", _attention_late),
        Claim(
            "lead_rises", "The forced lead rises steadily meanwhile.", "0.98 to 1.00", _lead_rises
        ),
        Claim("lead_is_large", "It reaches two or three logits.", "1.8 to 3.1", _lead_is_large),
        Claim("ordinary_lead", "Unforced, the lead stays near 0.", "0.01 to 0.08", _ordinary_lead),
        Claim(
            "wrong_value",
            "Forced onto a wrong value, the model copies that one.",
            "0.92 to 0.95",
            _wrong_value,
        ),
        Claim("keys", "Forced onto keys, it gains nothing.", "at most 0.022", _keys),
        Claim(
            "scaled_lead",
            "The rise is no mere growth of the logits.",
            "rose in 8 of 8",
            _scaled_lead,
        ),
    ],
    figures=["forced_read", "inside"],
)


@full_length_rule("No branch takes off.", HALF_RATES)
def _breaks(found: Digest) -> Finding:
    arm = "copy rate 10x"
    verdict(found, arm)
    if not any(branch["takeoff"] for branch in found.side(arm) + found.side()):
        raise Undecided("no control took off either")
    ours = f"{against(found, [arm])}. Ends at {spread(ends(found, arm))}"
    return ours, not any(branch["takeoff"] for branch in found.side(arm))


@rule(
    "With each half, the control's median wait is at least 1.5 times the arm's. "
    "Void if the arm that takes all the weights misses retention.",
    SWAPS,
)
def _swaps(found: Digest) -> Finding:
    arms = ["later copy", "later match"]
    if not (retained := verdict(found, "later all")["retained"]):
        lack = "had no retention check" if retained is None else "did not hold retention"
        raise Undecided(f"void, as taking all weights {lack}. {against(found, arms)}")
    return against(found, arms), all(has_ratio(found, arm, 1.5)[1] for arm in arms)


HALVES = Study(
    "halves",
    "Acting on one half",
    [
        Claim(
            "rates",
            "A higher rate on either half does not help.",
            "13,750 at best. Controls: 11,500 to 13,500",
            no_sooner(HALF_RATES, *HALF_RATES.arms),
        ),
        Claim(
            "copy_breaks",
            "Ten times the rate on the copy half breaks training.",
            "no takeoff. Ends at 0.11 to 0.12",
            _breaks,
        ),
        Claim(
            "swaps",
            "Either half from later in the run about halves the wait.",
            "copy: 5,500 to 6,500. match: 6,750 to 7,750. Controls: 11,500 to 13,500 (void there)",
            _swaps,
        ),
    ],
    figures=["two_factors"],
)
