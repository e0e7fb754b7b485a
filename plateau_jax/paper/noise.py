"""Whether shaking a stuck MQAR model frees it."""

from plateau_jax.paper.claims import Claim, Finding, Study, Undecided, full_length_rule, rule
from plateau_jax.paper.evidence import Digest
from plateau_jax.paper.jobs import MQAR_START, Test
from plateau_jax.paper.rules import against, no_sooner, retained_ends, spread, verdict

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
    settings={"test.fresh_optimizer": "true"},
)


@rule("Entropy in the first update falls with each dose.", SHAKEN)
def _entropy_falls(found: Digest) -> Finding:
    (half, control), (full, _) = (
        found.check(f"score noise {n}", "first_entropy") for n in (0.5, 1)
    )
    return f"{control:.2f}; {half:.2f}; {full:.2f}", control > half > full


@rule("The hidden matrices keep 0.55 to 0.65 of their size.", SHAKEN)
def _shrinks(found: Digest) -> Finding:
    after, before = found.check("shrink and perturb", "start_rms")
    return f"{before:.4f} to {after:.4f}", 0.55 <= after / before <= 0.65


@rule("On every data order it takes off after that order's control.", SHAKEN)
def _shrinking_delays(found: Digest) -> Finding:
    arm = "shrink and perturb"
    verdict(found, arm)
    pairs = list(zip(found.side(arm), found.side(), strict=True))
    is_refuted = any(
        ours["takeoff"] and ours["waited"] <= theirs["waited"] for ours, theirs in pairs
    )
    if not is_refuted and not all(
        theirs["takeoff"] and ours["waited"] >= theirs["waited"] for ours, theirs in pairs
    ):
        raise Undecided("on some order, neither branch took off")
    return against(found, [arm]), not is_refuted


@full_length_rule("It misses retention.", SHAKEN)
def _strong_noise(found: Digest) -> Finding:
    finals = retained_ends(found, "score noise 1")
    return f"ends at {spread(finals)}", not verdict(found, "score noise 1")["retained"]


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
            _entropy_falls,
        ),
        Claim("shrunk", "Shrinking leaves about 60% of the size.", "0.0194 to 0.0118", _shrinks),
        Claim(
            "shrinking_delays",
            "Shrinking delays takeoff, so the plateau is not idle.",
            "18,250; 13,500; 22,250. Controls: 11,250; 11,750; 16,000",
            _shrinking_delays,
        ),
        Claim(
            "strong_noise",
            "Strong score noise costs the skill.",
            "two of three end under 0.95",
            _strong_noise,
        ),
    ],
)
