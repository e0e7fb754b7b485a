"""The graded language from a stuck checkpoint: which half is slow, and what moves it."""

from plateau_jax.analysis.curves import CONTROL
from plateau_jax.paper.claims import AT_PAPER_SIZE, Claim, Finding, Study, full_length_rule, rule
from plateau_jax.paper.evidence import Digest, value_at, values_between
from plateau_jax.paper.jobs import GRADED, GRADED_START, Reads, Start, Test
from plateau_jax.paper.rules import against, ends, in_seeds, later, no_sooner, some, spread, verdict
from plateau_jax.report.text import Json

_LATER_START = Start("later_graded", GRADED, at="{1.25*branch_at}")
RESCUE = Test(
    "graded_rescue",
    _LATER_START,
    arms={"more mentions": "more_mentions", "Muon": "muon"},
    settings={"test.cap": "{0.6*cap}"},
)
FAST_MUON = Test(
    "graded_fast_muon",
    _LATER_START,
    arms={f"Muon {n}x": f"muon:lr={{{n}*rate}}" for n in (10, 30)},
    settings={"test.cap": "{0.25*cap}", "test.retention": "0", "optimizer.weight_decay": "0"},
    curves=("weight_rms",),
)
GRADED_READS = Reads("graded_reads", GRADED)
AIMED = Test(
    "graded_repetition",
    GRADED_START,
    arms={"reused words": "reuse_words", "denser": "dense_restatements"},
)


def _moves_it(found: Digest, arm: str) -> Finding:
    """The post's graded arms mostly stay under their threshold, so their ends count too."""
    ours, theirs = ends(found, arm), ends(found, CONTROL)
    is_ahead = verdict(found, arm)["separated"] or min(ours) > max(theirs) + 0.05
    return f"{against(found, [arm])}. Ends at {spread(ours)} against {spread(theirs)}", is_ahead


_AHEAD = "all take off before every control, or all end 0.05 above every control"


@full_length_rule(f"The treated branches do not {_AHEAD}.", RESCUE)
def _mentions(found: Digest) -> Finding:
    ours, is_ahead = _moves_it(found, "more mentions")
    return ours, not is_ahead


@rule("Documents have 1.5 to 1.9 times the tokens.", RESCUE)
def _cost(found: Digest) -> Finding:
    treated, control = found.check("more mentions", "tokens_per_row")
    return f"{treated / control:.2f} times", 1.5 <= treated / control <= 1.9


@full_length_rule(f"The treated branches {_AHEAD}.", RESCUE)
def _muon(found: Digest) -> Finding:
    return _moves_it(found, "Muon")


def _growth(found: Digest, arm: str) -> float:
    verdict(found, arm)
    # The control's first reading is the checkpoint's size, which an arm has left by its own first.
    before = found.side()[0]["curve"]["weight_rms"][1]
    return float(
        min(b["curve"]["weight_rms"][-1] or float("inf") for b in found.side(arm)) / before
    )


@full_length_rule("The hidden matrices grow at least 1.5 and 3 times.", FAST_MUON)
def _norms(found: Digest) -> Finding:
    slower, faster = (_growth(found, arm) for arm in FAST_MUON.arms)
    return f"{slower:.1f} and {faster:.1f} times", slower >= 1.5 and faster >= 3


@full_length_rule("No treated branch takes off.", FAST_MUON)
def _still_stuck(found: Digest) -> Finding:
    arms = [arm for arm in FAST_MUON.arms if verdict(found, arm)]
    return against(found, arms), not any(b["takeoff"] for arm in arms for b in found.side(arm))


GRADED_RESCUE = Study(
    "graded_rescue",
    "Rescuing a graded run",
    [
        Claim(
            "mentions",
            "Doubled mentions do nothing.",
            "ends at 0.50 against 0.51 to 0.52",
            _mentions,
        ),
        Claim("mentions_cost", "They make an update dearer.", "1.7 times", _cost, AT_PAPER_SIZE),
        Claim(
            "muon", "Muon moves restatement.", "ends at 0.74 to 0.75 against 0.51 to 0.52", _muon
        ),
        Claim(
            "weight_norms",
            "With no decay, Muon at 10 and 30 times the rate swells the weights.",
            "2 and 4 times",
            _norms,
        ),
        Claim("fast_muon", "Those rates leave the plateau in place.", "no takeoff", _still_stuck),
    ],
)


def _stuck_seeds(found: Digest) -> list[Json]:
    return some((s for s in found.side() if s["plateau_start"] and s["reads"]), "had a plateau")


def _while_stuck(seed: Json, name: str) -> list[float]:
    reads = seed["reads"]["restatement"]
    return list(values_between(reads["checkpoints"], name, *reads["compared"]))


@rule("It is 2 logits or more throughout the first half of every seed's plateau.", GRADED_READS)
def _ready(found: Digest) -> Finding:
    seeds = _stuck_seeds(found)
    leads = [lead for seed in seeds for lead in _while_stuck(seed, "forced_lead")]
    return f"{spread(leads, '.1f')} {in_seeds(seeds)}", min(leads) >= 2


@rule("There, the ordinary lead is under half the forced one.", GRADED_READS)
def _match_lags(found: Digest) -> Finding:
    seeds = _stuck_seeds(found)
    ordinary, forced = (
        [lead for seed in seeds for lead in _while_stuck(seed, name)]
        for name in ("ordinary_lead", "forced_lead")
    )
    agrees = all(own < lead / 2 for own, lead in zip(ordinary, forced, strict=True))
    return f"ordinary lead {spread(ordinary)} {in_seeds(seeds)}", agrees


@rule(
    "At three quarters of the branch point, some stuck seeds have a forced lead on restatements of "
    "half their verbatim one or more, and some do not.",
    GRADED_READS,
)
def _registered(found: Digest) -> Finding:
    update = 0.75 * found["scale"]["branch_at"]
    stuck = (s for s in found.side() if s["reads"] and (s["takeoff"] or update + 1) > update)
    shares = [
        value_at(seed["reads"]["restatement"]["checkpoints"], "forced_lead", update)
        / value_at(seed["reads"]["verbatim"]["checkpoints"], "forced_lead", update)
        for seed in some(stuck, "", fewest=2)
    ]
    lagging = sum(share >= 0.5 for share in shares)
    return f"{lagging} of {len(shares)} seeds, at {spread(shares)}", 0 < lagging < len(shares)


GRADED_HALVES = Study(
    "graded_reads",
    "Inside the graded plateau",
    [
        Claim("copy_ready", "The copy path is ready all along.", "2.4 to 6.7", _ready),
        Claim("match_lags", "The meaning match is what lags.", "0.77 to 0.92", _match_lags),
        Claim(
            "registered_rule",
            "The rule that was registered for this comes out mixed.",
            "1 of 2 seeds",
            _registered,
        ),
    ],
    figures=["graded_halves"],
)


@full_length_rule("Every control that took off ends at 0.67 to 0.87.", AIMED)
def _second_level(found: Digest) -> Finding:
    ends(found, CONTROL)
    finals = [b["final"] or 0 for b in some((b for b in found.side() if b["takeoff"]), "took off")]
    return spread(finals), all(0.67 <= final <= 0.87 for final in finals)


@rule("Each of the three is within 20% of the post's.", AIMED)
def _words(found: Digest) -> Finding:
    reused, ordinary = found.check("reused words", "restatement_words")
    counts = ordinary, found.check("denser", "restatement_words")[0], reused
    agrees = all(abs(n / theirs - 1) <= 0.2 for n, theirs in zip(counts, (51, 77, 14), strict=True))
    return "; ".join(f"{count:.0f}" for count in counts), agrees


GRADED_REPETITION = Study(
    "graded_repetition",
    "Repeating the meaning link",
    [
        Claim(
            "reuse_harms",
            "Reusing words within a document makes things worse.",
            "none by 20,000. Controls: 15,000; 14,000; 14,000",
            later(AIMED, "reused words"),
        ),
        Claim(
            "denser",
            "Denser restatements do no better than the control.",
            "13,000; 13,000; 15,000",
            no_sooner(AIMED, "denser"),
        ),
        Claim(
            "second_level",
            "Branches that take off stall at a second level.",
            "0.77 to 0.78",
            _second_level,
            "a description of one word has no partial match to stall at",
        ),
        Claim(
            "distinct_words",
            "Distinct restatement words a document: ordinary, denser, reused.",
            "51; 77; 14",
            _words,
            AT_PAPER_SIZE,
        ),
    ],
)
