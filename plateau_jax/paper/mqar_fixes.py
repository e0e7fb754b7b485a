"""The post's branch tests on a stuck MQAR model."""

from plateau_jax.paper import Claim, Finding, Study, Undecided, rule
from plateau_jax.paper.evidence import MQAR_START, RESTART, Digest, Seeds, StartingPoint, Test
from plateau_jax.paper.readings import (
    against_controls,
    final_accuracies,
    has_speedup,
    is_sooner,
    keeps_the_skill,
    later,
    no_sooner,
    passes,
    require_verdict,
    sooner,
)
from plateau_jax.report.text import span
from plateau_jax.verdict.waits import median_wait

FIRST_TEST = Test("repeats", MQAR_START, arms={"repeats": "repeats"}, curves=("accuracy",))
DOSES = Test(
    "repeat_doses",
    MQAR_START,
    arms={f"repeats {n}x": f"repeats:sightings={n}" for n in (1.5, 2, 3)},
)
_WIDE_SETTINGS = {"model.width": "{2*width}", "baseline.updates": "{1*branch_at}"}
WIDE = Test(
    "wide_repeats",
    StartingPoint("wide_mqar", Seeds("wide_mqar_seeds", "mqar", 3, settings=_WIDE_SETTINGS)),
    arms={"repeats": "repeats"},
)
# Every branch restarts its optimizer here, so the control is the post's fresh AdamW at 1e-4.
RATES = Test(
    "optimizers",
    MQAR_START,
    arms={f"Muon {n}x": f"muon:lr={{{n}*rate}}" for n in (1, 3, 10)}
    | {"AdamW 3x": "fresh_adamw:lr={3*rate}"},
    settings=RESTART,
)
LENGTHS = Test(
    "curricula",
    MQAR_START,
    arms={"ramp": "length_ramp", "slower ramp": "length_ramp:every={2*ramp}"}
    | {"staged": "staged_length"},
)
# One arm each, since at the post's size a CPU cannot afford the whole of those two tests.
MUON_TIMING = Test(
    "muon_timing", MQAR_START, arms={"Muon 3x": RATES.arms["Muon 3x"]}, settings=RESTART
)
RAMP_TIMING = Test("ramp_timing", MQAR_START, arms={"ramp": LENGTHS.arms["ramp"]})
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
SHAKEN = Test(
    "noise",
    MQAR_START,
    arms={
        "weight noise 1e-3": "weight_noise:size=1e-3",
        "weight noise 3e-3": "weight_noise:size=3e-3",
        "constant weight noise": "weight_noise:size=1e-3,fade=0",
        "score noise 0.5": "score_noise:size=0.5",
        "score noise 1": "score_noise:size=1",
        "attention dropout": "attention_dropout",
        "shrink and perturb": "shrink_perturb",
    },
    settings=RESTART,
)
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


@rule(
    "It helps, by an estimated 4.5 times or more: half the post's gain. An interval under that "
    "disagrees.",
    FIRST_TEST,
)
def _ninefold(digest: Digest) -> Finding:
    return has_speedup(digest, ["repeats"], 4.5)


@rule("Of the branches that take off, at most one in five ends under 0.95.", FIRST_TEST)
def _skill_stays(digest: Digest) -> Finding:
    return keeps_the_skill(digest, "repeats")


@rule("The wide controls' median wait is longer than the narrow ones'.", WIDE, FIRST_TEST)
def _wide_waits(wide: Digest, narrow: Digest) -> Finding:
    wide_least, wide_most = median_wait(wide.endings())
    narrow_least, narrow_most = median_wait(narrow.endings())
    if wide_least <= narrow_most and wide_most > narrow_least:
        raise Undecided("too few controls took off")
    ours = f"a median of {wide_least:,.0f}{' or more' * (wide_most > wide_least)}"
    ours += f". Narrow: {narrow_least:,.0f}{' or more' * (narrow_most > narrow_least)}"
    return ours, wide_least > narrow_most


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


@rule("It helps, and more than one in five of its takeoffs end under 0.95.", RATES)
def _fast_muon(digest: Digest) -> Finding:
    arm = "Muon 10x"
    ours = against_controls(digest, [arm])
    if not is_sooner(digest, arm):
        return ours, False
    ends, has_kept_it = keeps_the_skill(digest, arm)
    return f"{ours}; {ends}", not has_kept_it


@rule("No branch takes off, and each ends under the copy level.", RATES, full_length=True)
def _adamw_collapses(digest: Digest) -> Finding:
    arm = "AdamW 3x"
    require_verdict(digest, arm)
    finals = final_accuracies(digest, arm)
    agrees = not digest.count_takeoffs(arm) and max(finals) < digest["copy_level"]
    return f"{digest.list_takeoffs(arm)}. Ends at {span(finals)}", agrees


OPTIMIZERS = Study(
    "optimizers",
    "Muon against a larger step",
    [
        Claim(
            "muon_sooner",
            "Muon at three times the baseline's rate brings takeoff sooner.",
            "all by 5,000. Controls: from 8,500",
            sooner(MUON_TIMING, "Muon 3x"),
            "at small, optimizers.muon covers it",
        ),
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
            "ramp_sooner",
            "A gradual length ramp brings takeoff sooner.",
            "all by 7,250. Controls: from 10,250",
            sooner(RAMP_TIMING, "ramp"),
            "at small, curricula.ramp covers it",
        ),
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
def _entropy_falls(digest: Digest) -> Finding:
    checks = [digest.check(arm, "first_entropy") for arm in SHARPER.arms]
    treated, control = zip(*checks, strict=True)
    return f"{control[0]:.2f} falls to {span(treated)}", max(treated) < min(control)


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


@rule("Entropy in the first update falls with each dose.", SHAKEN)
def _noise_lowers_entropy(digest: Digest) -> Finding:
    half_dose, control = digest.check("score noise 0.5", "first_entropy")
    full_dose, _ = digest.check("score noise 1", "first_entropy")
    return f"{control:.2f}; {half_dose:.2f}; {full_dose:.2f}", control > half_dose > full_dose


@rule("The hidden matrices keep 0.55 to 0.65 of their size.", SHAKEN)
def _shrinks(digest: Digest) -> Finding:
    after, before = digest.check("shrink and perturb", "start_rms")
    return f"{before:.4f} to {after:.4f}", 0.55 <= after / before <= 0.65


@rule("Of the branches that take off, more than one in five end under 0.95.", SHAKEN)
def _strong_noise(digest: Digest) -> Finding:
    ours, has_kept_it = keeps_the_skill(digest, "score noise 1")
    return ours, not has_kept_it


NOISE = Study(
    "noise",
    "Noise and dropout",
    [
        Claim(
            "no_help",
            "None of seven kinds of noise brings takeoff sooner.",
            "0 of 7 arms sooner",
            no_sooner(SHAKEN, *SHAKEN.arms),
        ),
        Claim(
            "entropy",
            "Score noise makes attention less even.",
            "1.90; 1.58; 1.12",
            _noise_lowers_entropy,
        ),
        Claim("shrunk", "Shrinking leaves about 60% of the size.", "0.0194 to 0.0118", _shrinks),
        Claim(
            "shrinking_delays",
            "Shrinking delays takeoff, so the plateau is not idle.",
            "18,250; 13,500; 22,250. Controls: 11,250; 11,750; 16,000",
            later(SHAKEN, "shrink and perturb"),
        ),
        Claim(
            "strong_noise",
            "Strong score noise costs the skill.",
            "two of three end under 0.95",
            _strong_noise,
        ),
    ],
)


@rule("No branch takes off.", HALF_RATES, full_length=True)
def _breaks(digest: Digest) -> Finding:
    arm = "copy rate 10x"
    require_verdict(digest, arm)
    if not digest.count_takeoffs(arm) and not digest.count_takeoffs():
        raise Undecided("no control took off either")
    ours = f"{against_controls(digest, [arm])}. Ends at {span(final_accuracies(digest, arm))}"
    return ours, not digest.count_takeoffs(arm)


@rule(
    "Each half helps, by an estimated 1.5 times or more. An interval under that disagrees. "
    "Void if the arm that takes all the weights misses retention.",
    SWAPS,
)
def _swaps(digest: Digest) -> Finding:
    arms = ["later copy", "later match"]
    retained = require_verdict(digest, "later all")["retained"]
    ours = against_controls(digest, arms)
    if not retained:
        fault = "had no retention check" if retained is None else "did not hold retention"
        raise Undecided(f"void, as taking all weights {fault}. {ours}")
    return has_speedup(digest, arms, 1.5)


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
