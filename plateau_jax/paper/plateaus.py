"""The post's studies of the plateau itself: its height, its length, and what is built during it."""

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from plateau_jax.paper import (
    AT_PAPER_SIZE,
    Claim,
    Finding,
    Study,
    Undecided,
    in_seeds,
    require_seeds,
    rule,
)
from plateau_jax.paper.evidence import (
    GRADED,
    MQAR,
    MQAR_START,
    Digest,
    Reads,
    Seeds,
    Test,
    value_at,
    values_between,
)
from plateau_jax.report.text import Json, span

RERUNS = Seeds("mqar_reruns", "mqar", 3, arms={"nudge": "nudge"}, curves=("accuracy",))
BRANCH_RERUNS = Test("branch_reruns", MQAR_START, arms={"nudge": "nudge"}, is_of_a_fix=False)
EARLY = Seeds(
    "mqar_early",
    "mqar",
    3,
    settings={"evaluation.every": "50", "baseline.updates": "850"},
    curves=("loss",),
)
MQAR_READS = Reads("mqar_reads", MQAR)
GRADED_READS = Reads("graded_reads", GRADED)

_LEVEL = "Every seed settles, and over its plateau's first half scores 0.75 to 1.5 times 1/N."
_VARIES = "The longest wait is at least 1.5 times the shortest"


def _wait(branch: Json) -> int:
    """Returns the takeoff, or with none, the least that it can be."""
    return int(branch["waited"] if branch["takeoff"] is None else branch["takeoff"])


def _require_takeoffs(branches: Sequence[Json], ours: str) -> None:
    if any(branch["takeoff"] is None for branch in branches):
        raise Undecided(f"it turns on a run that had not taken off: {ours}")


def _require_count(seeds: Sequence[Json], fewest: int) -> None:
    if len(seeds) < fewest:
        raise Undecided(f"it needs {fewest} seeds")


def _of_every_seed(decide: Callable[[Digest], Finding]) -> Callable[[Digest], Finding]:
    """Keeps a seed that was cut short before its takeoff from refuting a rule on its own.

    It may have shown only the start of its plateau.
    """

    def decide_fairly(digest: Digest) -> Finding:
        ours, agrees = decide(digest)
        if agrees:
            return ours, True
        whole = [s for s in digest.branches() if s["takeoff"] or not s.get("is_shortened")]
        with contextlib.suppress(Undecided):
            _, others_agree = decide(Digest({**digest.fields, "branches": whole}))
            if not others_agree:
                return ours, False
        raise Undecided(f"it turns on a run that was cut short: {ours}")

    return decide_fairly


def _stuck_value(seed: Json, metric: str, since: str) -> float:
    """Returns a metric's median from the update `seed[since]` until halfway to takeoff."""
    halfway = (seed[since] + _wait(seed)) / 2
    return float(np.median(values_between(seed["curve"], metric, seed[since], halfway)))


@_of_every_seed
def _at_the_copy_level(digest: Digest) -> Finding:
    seeds = digest.branches()
    settled = [seed for seed in seeds if seed["plateau_start"] is not None]
    require_seeds(settled, "settled there")
    levels = [_stuck_value(seed, "accuracy", "plateau_start") for seed in settled]
    copy_level = digest["copy_level"]
    ours = f"{span(levels)} {in_seeds(settled)} of {len(seeds)}; 1/N is {copy_level:.2f}"
    is_near = all(0.75 * copy_level <= level <= 1.5 * copy_level for level in levels)
    return ours, is_near and len(settled) == len(seeds)


@rule("Every seed's flat loss is within 0.05 of 4.85.", MQAR)
@_of_every_seed
def _flat_loss(digest: Digest) -> Finding:
    seeds = [seed for seed in digest.branches() if seed["loss_flat_from"] is not None]
    require_seeds(seeds, "went flat")
    losses = [_stuck_value(seed, "loss", "loss_flat_from") for seed in seeds]
    return f"{span(losses)} {in_seeds(seeds)}", all(abs(loss - 4.85) <= 0.05 for loss in losses)


@rule(
    "The median seed's loss is within 0.01 of 5.545 from update 300 to 450, and within 0.03 of "
    "4.899 at 850.",
    EARLY,
)
def _early_loss(digest: Digest) -> Finding:
    curves = [seed["curve"] for seed in digest.branches() if seed["waited"] >= 850]
    require_seeds(curves, "reached update 850")
    resting = np.array([values_between(curve, "loss", 300, 450) for curve in curves])
    later = [value_at(curve, "loss", 850) for curve in curves]
    ours = f"{span(resting.ravel().tolist(), '.3f')}, then {span(later, '.3f')}, {in_seeds(curves)}"
    rests = (abs(np.median(resting, axis=0) - 5.545) <= 0.01).all()
    return ours, bool(rests and abs(statistics.median(later) - 4.899) <= 0.03)


@rule("In every seed, their RMS at update 5,500 is within 0.0005 of 0.0194.", MQAR)
def _hidden_size(digest: Digest) -> Finding:
    seeds = [seed for seed in digest.branches() if "hidden_rms" in seed]
    sizes = [seed["hidden_rms"] for seed in require_seeds(seeds, "was weighed at update 5,500")]
    agrees = all(abs(size - 0.0194) <= 0.0005 for size in sizes)
    return f"{span(sizes, '.4f')} {in_seeds(sizes)}", agrees


@rule("In every seed that learned the task, the loss ends 0.15 to 0.35 under its flat value.", MQAR)
def _loss_drop(digest: Digest) -> Finding:
    has_learned = [seed for seed in digest.branches() if (seed["final"] or 0) >= 0.95]
    seeds = require_seeds([seed for seed in has_learned if seed["loss_flat_from"]], "learned")
    drops = []
    for seed in seeds:
        flat_loss = _stuck_value(seed, "loss", "loss_flat_from")
        drops.append(flat_loss - value_at(seed["curve"], "loss", seed["waited"]))
    return f"{span(drops)} {in_seeds(seeds)}", all(0.15 <= drop <= 0.35 for drop in drops)


@rule("The median takeoff is within the post's range.", MQAR)
def _takeoff(digest: Digest) -> Finding:
    seeds = digest.branches()
    least = statistics.median(map(_wait, seeds))
    most = statistics.median(seed["takeoff"] or math.inf for seed in seeds)
    is_inside = least >= 11_750 and most <= 21_750
    if not is_inside and least <= 21_750 and most >= 11_750:
        raise Undecided(f"it turns on a run that had not taken off: {digest.list_takeoffs()}")
    return digest.list_takeoffs(), is_inside


def _varies(digest: Digest) -> Finding:
    seeds = digest.branches()
    _require_count(seeds, 3)
    took_off = require_seeds([seed for seed in seeds if seed["takeoff"]], "took off")
    since = digest["scale"].get("verbatim", 0)
    shortest = min(map(_wait, took_off)) - since  # a run that was cut short is no short wait
    longest = max(map(_wait, seeds)) - since
    varies = longest >= 1.5 * shortest
    if not varies:
        _require_takeoffs(seeds, digest.list_takeoffs())
    return digest.list_takeoffs(), varies


def _largest_shift(digest: Digest) -> float:
    """Returns the most that a nudge is known to have moved a takeoff, as a share of the earlier."""
    shifts = []
    for nudged, control in zip(digest.branches("nudge"), digest.branches(), strict=True):
        if nudged["takeoff"] or control["takeoff"]:
            earlier, later = sorted([_wait(nudged), _wait(control)])
            shifts.append((later - earlier) / earlier)
    if not shifts:
        raise Undecided("no run took off")
    return max(shifts)


@rule("A change of 1e-6 to the first weights moves some seed's takeoff by a quarter.", RERUNS)
def _reruns(digest: Digest) -> Finding:
    ours = f"{digest.list_takeoffs('nudge')}. Unchanged: {digest.list_takeoffs()}"
    is_far = _largest_shift(digest) >= 0.25
    if not is_far:
        _require_takeoffs(digest["branches"], ours)
    return ours, is_far


@rule("The same change moves some branch's takeoff, and none by more than half.", BRANCH_RERUNS)
def _branch_reruns(digest: Digest) -> Finding:
    ours = f"{digest.list_takeoffs('nudge')}. Controls: {digest.list_takeoffs()}"
    shift = _largest_shift(digest)
    if shift <= 0.5:
        _require_takeoffs(digest["branches"], ours)
    return ours, 0 < shift <= 0.5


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
        Claim(
            "early_loss",
            "Its loss first rests at that of a uniform guess, ln 256, and then drops.",
            "5.545 from update 300 to 550; 4.899 at 850",
            _early_loss,
            AT_PAPER_SIZE,
        ),
        Claim(
            "hidden_size",
            "On the plateau, its hidden matrices are smaller than at initialisation.",
            "0.0194",
            _hidden_size,
            AT_PAPER_SIZE,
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


def _read_summary(digest: Digest, name: str, condition: str = "left a long plateau") -> list[float]:
    """Returns a summary of the reads, for each seed that has it. Those met the `condition`."""
    all_reads = [seed["reads"].get("all", {}) for seed in digest.branches()]
    usable = [reads for reads in all_reads if reads.get(name) is not None]
    return [reads[name] for reads in require_seeds(usable, condition)]


def _long_plateau_reads(digest: Digest) -> list[Json]:
    """Returns the reads of each seed whose plateau's first half spans two checkpoints."""
    usable = []
    for seed in digest.branches():
        reads = seed["reads"].get("all")
        if seed["plateau_start"] and reads and len(set(reads["compared"])) > 1:
            usable.append(reads)
    return require_seeds(usable, "has a long plateau")


def _read_halfway(digest: Digest, name: str) -> list[float]:
    """Returns a read at the middle of each long plateau."""
    return [
        value_at(reads["checkpoints"], name, reads["compared"][1])
        for reads in _long_plateau_reads(digest)
    ]


@rule("In every seed, the plateau's first half holds at most 15% of the rise.", MQAR_READS)
def _attention_flat(digest: Digest) -> Finding:
    shares = _read_summary(digest, "early_share")
    return f"{span(shares, '+z.0%')} {in_seeds(shares)}", max(map(abs, shares)) <= 0.15


@rule("The last sixth of a usual wait holds a median of 0.7 of it or more.", MQAR_READS)
def _attention_late(digest: Digest) -> Finding:
    shares = _read_summary(digest, "late_share")
    median = statistics.median(shares)
    return f"{median:.2f} {in_seeds(shares)}", median >= 0.7


@rule("In every seed its rank correlation with time is 0.9 or more there.", MQAR_READS)
@_of_every_seed
def _lead_rises(digest: Digest) -> Finding:
    correlations = _read_summary(digest, "rank_correlation", "has a long plateau")
    return f"{span(correlations)} {in_seeds(correlations)}", min(correlations) >= 0.9


@rule("In every seed it is 1.5 logits or more by the plateau's middle.", MQAR_READS)
@_of_every_seed
def _lead_is_large(digest: Digest) -> Finding:
    leads = _read_halfway(digest, "forced_lead")
    return f"{span(leads, '.1f')} {in_seeds(leads)}", min(leads) >= 1.5


@rule("In every seed it is within 0.25 of zero at the plateau's middle.", MQAR_READS)
@_of_every_seed
def _ordinary_lead(digest: Digest) -> Finding:
    leads = _read_halfway(digest, "ordinary_lead")
    return f"{span(leads)} {in_seeds(leads)}", max(map(abs, leads)) <= 0.25


@rule("In every seed it gains 0.75 to 1.25 of the forced lead.", MQAR_READS)
@_of_every_seed
def _wrong_value(digest: Digest) -> Finding:
    wrong_leads = _read_halfway(digest, "wrong_lead")
    forced_leads = _read_halfway(digest, "forced_lead")
    shares = [wrong / forced for wrong, forced in zip(wrong_leads, forced_leads, strict=True)]
    return f"{span(shares)} {in_seeds(shares)}", all(0.75 <= share <= 1.25 for share in shares)


@rule("In every seed the answer gains under a tenth of the forced lead.", MQAR_READS)
@_of_every_seed
def _keys(digest: Digest) -> Finding:
    gains = _read_halfway(digest, "keys_lead")
    forced_leads = _read_halfway(digest, "forced_lead")
    agrees = all(gain < 0.1 * lead for gain, lead in zip(gains, forced_leads, strict=True))
    return f"at most {max(gains):z.3f} {in_seeds(gains)}", agrees


@rule("In every seed it is higher at the plateau's middle than at its start.", MQAR_READS)
@_of_every_seed
def _scaled_lead(digest: Digest) -> Finding:
    rose = []
    for reads in _long_plateau_reads(digest):
        first, last = (
            value_at(reads["checkpoints"], "scaled_lead", at) for at in reads["compared"]
        )
        rose.append(last > first)
    return f"rose in {sum(rose)} of {len(rose)}", all(rose)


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


def seeds_read_on_plateau(digest: Digest) -> list[Json]:
    """Returns the seeds that reached the plateau and have reads."""
    return [seed for seed in digest.branches() if seed["plateau_start"] and seed["reads"]]


def _leads_while_stuck(seeds: Sequence[Json], name: str) -> list[float]:
    """Returns a lead on restatements, at every checkpoint in the first half of each plateau."""
    leads: list[float] = []
    for seed in seeds:
        reads = seed["reads"]["restatement"]
        leads.extend(values_between(reads["checkpoints"], name, *reads["compared"]))
    return leads


@rule("It is 2 logits or more throughout the first half of every seed's plateau.", GRADED_READS)
@_of_every_seed
def _ready(digest: Digest) -> Finding:
    seeds = require_seeds(seeds_read_on_plateau(digest), "had a plateau")
    leads = _leads_while_stuck(seeds, "forced_lead")
    return f"{span(leads, '.1f')} {in_seeds(seeds)}", min(leads) >= 2


@rule("There, the ordinary lead is under half the forced one.", GRADED_READS)
@_of_every_seed
def _match_lags(digest: Digest) -> Finding:
    seeds = require_seeds(seeds_read_on_plateau(digest), "had a plateau")
    ordinary_leads = _leads_while_stuck(seeds, "ordinary_lead")
    forced_leads = _leads_while_stuck(seeds, "forced_lead")
    pairs = zip(ordinary_leads, forced_leads, strict=True)
    agrees = all(ordinary < forced / 2 for ordinary, forced in pairs)
    return f"ordinary lead {span(ordinary_leads)} {in_seeds(seeds)}", agrees


@rule(
    "At three quarters of the branch point, some stuck seeds have a forced lead on restatements of "
    "half their verbatim one or more, and some do not.",
    GRADED_READS,
)
def _registered(digest: Digest) -> Finding:
    update = 0.75 * digest["scale"]["branch_at"]
    stuck = []
    for seed in digest.branches():
        if seed["reads"] and (not seed["takeoff"] or seed["takeoff"] > update):
            stuck.append(seed)
    _require_count(stuck, 2)
    shares = []
    for seed in stuck:
        restatement = value_at(seed["reads"]["restatement"]["checkpoints"], "forced_lead", update)
        verbatim = value_at(seed["reads"]["verbatim"]["checkpoints"], "forced_lead", update)
        shares.append(restatement / verbatim)
    ready = sum(share >= 0.5 for share in shares)
    return f"{ready} of {len(shares)} seeds, at {span(shares)}", 0 < ready < len(shares)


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
