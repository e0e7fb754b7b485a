"""The five changes that the post tries on a stuck MQAR model."""

from plateau_jax.analysis.endings import BranchResult, median_wait
from plateau_jax.paper.claims import Claim, Finding, Study, Undecided, full_length_rule, rule
from plateau_jax.paper.evidence import Digest
from plateau_jax.paper.jobs import MQAR_START, Seeds, Start, Test
from plateau_jax.paper.rules import (
    against,
    ends,
    has_ratio,
    is_sooner,
    later,
    no_sooner,
    passes,
    retained_ends,
    sooner,
    spread,
    verdict,
)

FIRST_TEST = Test("repeats", MQAR_START, arms={"repeats": "repeats"}, curves=("accuracy",))
DOSES = Test(
    "repeat_doses",
    MQAR_START,
    arms={f"repeats {n}x": f"repeats:sightings={n}" for n in (1.5, 2, 3)},
)
_WIDE_SETTINGS = {"model.width": "{2*width}", "baseline.updates": "{1*branch_at}"}
WIDE = Test(
    "wide_repeats",
    Start("wide_mqar", Seeds("wide_mqar_seeds", "mqar", 3, settings=_WIDE_SETTINGS)),
    arms={"repeats": "repeats"},
)
# Every branch restarts its optimizer here, so the control is the post's fresh AdamW at 1e-4.
RATES = Test(
    "optimizers",
    MQAR_START,
    arms={f"Muon {n}x": f"muon:lr={{{n}*rate}}" for n in (1, 3, 10)}
    | {"AdamW 3x": "fresh_adamw:lr={3*rate}"},
)
LENGTHS = Test(
    "curricula",
    MQAR_START,
    arms={"ramp": "length_ramp", "slower ramp": "length_ramp:every={2*ramp}"}
    | {"staged": "staged_length"},
)
EASY = Test(
    "easy_batches",
    MQAR_START,
    arms={
        f"{lever.replace('_', ' ')} {share:.0%}": f"{lever}:share={share}"
        for lever in ("short_rows", "fixed_map")
        for share in (0.1, 0.9)
    },
)
SHARPER = Test(
    "sharpening", MQAR_START, arms={f"sharpen {n}x": f"sharpen:factor={n}" for n in (4, 12, 24)}
)


@rule(
    "The control's median wait is at least 4.5 times the arm's: half the post's gain.", FIRST_TEST
)
def _ninefold(found: Digest) -> Finding:
    return has_ratio(found, "repeats", 4.5)


@rule("Every treated branch ends at 0.95 or more.", FIRST_TEST)
def _skill_stays(found: Digest) -> Finding:
    finals = retained_ends(found, "repeats")
    return spread(finals), min(finals) >= 0.95


@rule("The wide controls' median wait is longer than the narrow ones'.", WIDE, FIRST_TEST)
def _wide_waits(wide: Digest, narrow: Digest) -> Finding:
    (least, most), (narrow_least, narrow_most) = (
        median_wait([BranchResult(**{k: v for k, v in b.items() if k != "curve"}) for b in side])
        for side in (wide.side(), narrow.side())
    )
    if least <= narrow_most and most > narrow_least:
        raise Undecided("too few controls took off")
    return f"{wide.takeoffs()}. Narrow: {narrow.takeoffs()}", least > narrow_most


REPEATS = Study(
    "repeats",
    "Repeated keys",
    [
        Claim(
            "sooner",
            "Seeing each key twice a row brings takeoff sooner.",
            "all by 2,500. Controls: from 9,000",
            sooner(FIRST_TEST, "repeats"),
        ),
        Claim("gain", "It cuts the wait about ninefold.", "1,000 against 9,250", _ninefold),
        Claim("retention", "The skill stays with repeats off.", "0.99 or more", _skill_stays),
        Claim(
            "doses",
            "It passes at 1.5, 2 and 3 sightings.",
            "medians of 2,500; 750 to 1,000; 2,500. Controls: 9,250",
            passes(DOSES, *DOSES.arms),
        ),
        Claim(
            "wide",
            "It passes at twice the width.",
            "2,750 on every order",
            passes(WIDE, "repeats"),
        ),
        Claim(
            "wide_waits_longer",
            "Untreated, the wider model waits longer.",
            "24,750; 28,500; >60,000. Narrow: 9,000 to 17,500",
            _wide_waits,
        ),
    ],
    figures=["branches"],
)


@rule("It takes off before every control, and misses retention.", RATES)
def _fast_muon(found: Digest) -> Finding:
    finals = retained_ends(found, "Muon 10x")
    agrees = is_sooner(found, "Muon 10x") and not verdict(found, "Muon 10x")["retained"]
    return f"{against(found, ['Muon 10x'])}. Ends at {spread(finals)}", agrees


@full_length_rule("No branch takes off, and each ends under the copy level.", RATES)
def _adamw_collapses(found: Digest) -> Finding:
    verdict(found, "AdamW 3x")
    finals, is_stuck = (
        ends(found, "AdamW 3x"),
        not any(b["takeoff"] for b in found.side("AdamW 3x")),
    )
    ours = f"{found.takeoffs('AdamW 3x')}. Ends at {spread(finals)}"
    return ours, is_stuck and max(finals) < found["copy_level"]


OPTIMIZERS = Study(
    "optimizers",
    "Muon against a larger step",
    [
        Claim(
            "muon",
            "Muon passes at three times the baseline's rate.",
            "3,750; 5,000; 4,250. Controls: 11,000; 8,500; 15,250",
            passes(RATES, "Muon 3x"),
        ),
        Claim(
            "slow_muon",
            "It passes narrowly at the baseline's own rate.",
            "7,500 to 10,250",
            passes(RATES, "Muon 1x"),
        ),
        Claim(
            "fast_muon",
            "At ten times the rate it is sooner, and fails retention.",
            "ends at 0.944 to 0.965",
            _fast_muon,
        ),
        Claim(
            "adamw_collapses",
            "AdamW at Muon's rate collapses, so step size is not why Muon helps.",
            "no takeoff. Ends at 0.03 to 0.06",
            _adamw_collapses,
        ),
    ],
    figures=["screen"],
)

CURRICULA = Study(
    "curricula",
    "Growing the row",
    [
        Claim(
            "ramp",
            "A gradual length ramp passes.",
            "6,500; 7,000; 7,250. Controls: 10,250; 10,500; 18,000",
            passes(LENGTHS, "ramp"),
        ),
        Claim(
            "slower_ramp",
            "A ramp at half that pace does not help.",
            "10,750 to 12,500",
            no_sooner(LENGTHS, "slower ramp"),
        ),
        Claim("staged", "Nor do a few brief stages.", "failed", no_sooner(LENGTHS, "staged")),
    ],
)

EASY_BATCHES = Study(
    "easy_batches",
    "Easy batches",
    [
        Claim(
            "few_short_rows",
            "Short rows in a tenth of the batches do not help.",
            "6,000 to 9,500. Controls: 9,000 to 13,500",
            no_sooner(EASY, "short rows 10%"),
        ),
        Claim(
            "many_short_rows",
            "In nine tenths they do harm.",
            "two of three never took off",
            later(EASY, "short rows 90%"),
        ),
        Claim(
            "fixed_map",
            "A fixed map does harm at both shares.",
            "harm at 10%; accuracy of 0.01 at 90%",
            later(EASY, "fixed map 10%", "fixed map 90%"),
        ),
    ],
)


@rule("In each arm, entropy in the first update is under the control's.", SHARPER)
def _entropy_falls(found: Digest) -> Finding:
    treated, control = zip(*(found.check(a, "first_entropy") for a in SHARPER.arms), strict=True)
    return f"{control[0]:.2f} falls to {spread(treated)}", max(treated) < min(control)


SHARPENING = Study(
    "sharpening",
    "Sharper attention",
    [
        Claim("delivered", "Sharpening makes attention less even.", "at once", _entropy_falls),
        Claim(
            "no_help",
            "No factor brings takeoff sooner.",
            "11,000 to 22,000. Controls: 9,000 to 13,500",
            no_sooner(SHARPER, *SHARPER.arms),
        ),
    ],
)
