"""The post's fixes for the graded language: from a stuck checkpoint, and from scratch."""

import math
import statistics

from plateau_jax.paper import (
    AT_PAPER_SIZE,
    Claim,
    Finding,
    Rule,
    Study,
    Undecided,
    in_seeds,
    require_seeds,
    rule,
)
from plateau_jax.paper.evidence import (
    GRADED,
    GRADED_START,
    RESTART,
    Digest,
    Seeds,
    StartingPoint,
    Test,
    values_between,
)
from plateau_jax.paper.readings import (
    against_controls,
    final_accuracies,
    is_sooner,
    later,
    no_sooner,
    require_verdict,
)
from plateau_jax.report.text import Json, count, span
from plateau_jax.verdict.curves import CONTROL

MUON = "Muon"
MATCHED = "matched AdamW"

_LATER_START = StartingPoint("later_graded", GRADED, at="{1.25*branch_at}")
RESCUE = Test(
    "graded_rescue",
    _LATER_START,
    arms={"more mentions": "more_mentions", "Muon": "muon"},
    settings=RESTART | {"test.cap": "{0.6*cap}"},
)
FAST_MUON = Test(
    "graded_fast_muon",
    _LATER_START,
    arms={f"Muon {n}x": f"muon:lr={{{n}*rate}}" for n in (10, 30)},
    settings=RESTART
    | {"test.cap": "{0.25*cap}", "test.retention": "0", "optimizer.weight_decay": "0"},
    curves=("weight_rms",),
)
AIMED = Test(
    "graded_repetition",
    GRADED_START,
    arms={"reused words": "reuse_words", "denser": "dense_restatements"},
)
RECIPES = Seeds(
    "adoption",
    "graded",
    3,
    arms={MATCHED: "matched_adamw", MUON: "muon"},
    curves=("accuracy", "verbatim_accuracy"),
)
MUON_ALONE = Seeds(
    "graded_muon", "graded", 1, has_muon=True, curves=("accuracy", "verbatim_accuracy", "loss")
)
WIDER = Seeds("wide_graded_seeds", "graded", 3, settings={"model.width": "{2*width}"})
_FOUR_PROPERTIES = {"task.properties": "{0.25*properties}", "task.words_per_property": "{4*words}"}


def _nearby(name: str, rank: float, language: dict[str, str]) -> Seeds:
    """Returns a shorter run with Muon, whose query-key rank is this share of a head's size."""
    shorter = {"task.verbatim_until": "{0.5*verbatim}", "baseline.updates": "{0.4*updates}"}
    settings = shorter | language | {"model.qk_rank": f"{{{rank}*head}}"}
    return Seeds(name, "graded", 3, arms={MUON: "muon"}, settings=settings)


FULL_RANK = _nearby("full_rank", 1, {})
HALF_RANK = _nearby("half_rank", 0.5, {})
FEW = _nearby("few_properties", 1, _FOUR_PROPERTIES)
FEW_AT_HALF_RANK = _nearby("few_properties_half_rank", 0.5, _FOUR_PROPERTIES)

_AHEAD = (
    "It is ahead if it helps, and not if it harms or has no gain. Where nothing takes off, it is "
    "ahead if every branch ends 0.05 above its control, and not if none does."
)


def _is_ahead(digest: Digest, arm: str) -> Finding:
    """Finds whether an arm takes off sooner or ends higher. The post's mostly never take off."""
    treated = final_accuracies(digest, arm)
    control = final_accuracies(digest, CONTROL)
    ours = f"{against_controls(digest, [arm])}. Ends at {span(treated)} against {span(control)}"
    if digest.count_takeoffs(arm) or digest.count_takeoffs():
        return ours, is_sooner(digest, arm)
    require_verdict(digest, arm)
    is_higher = {end > beside + 0.05 for end, beside in zip(treated, control, strict=True)}
    if len(is_higher) > 1:
        raise Undecided(ours)
    return ours, is_higher.pop()


@rule(f"The arm is not ahead. {_AHEAD}", RESCUE, full_length=True)
def _mentions(digest: Digest) -> Finding:
    ours, is_ahead = _is_ahead(digest, "more mentions")
    return ours, not is_ahead


@rule("Documents have 1.5 to 1.9 times the tokens.", RESCUE)
def _cost(digest: Digest) -> Finding:
    treated, control = digest.check("more mentions", "tokens_per_row")
    return f"{treated / control:.2f} times", 1.5 <= treated / control <= 1.9


@rule(f"The arm is ahead. {_AHEAD}", RESCUE, full_length=True)
def _muon(digest: Digest) -> Finding:
    return _is_ahead(digest, MUON)


def _growth(digest: Digest, arm: str) -> float:
    """Returns the least factor by which a branch of the arm grew its hidden matrices."""
    require_verdict(digest, arm)
    # By its first evaluation an arm has already grown, so the control's stands for the checkpoint.
    before = [control["curve"]["weight_rms"][1] for control in digest.branches()]
    after = [branch["curve"]["weight_rms"][-1] or math.inf for branch in digest.branches(arm)]
    return float(min(end / start for start, end in zip(before, after, strict=True)))


@rule("The hidden matrices grow at least 1.5 and 3 times.", FAST_MUON, full_length=True)
def _norms(digest: Digest) -> Finding:
    slower, faster = (_growth(digest, arm) for arm in FAST_MUON.arms)
    return f"{slower:.1f} and {faster:.1f} times", slower >= 1.5 and faster >= 3


@rule("No treated branch takes off, where some control does.", FAST_MUON, full_length=True)
def _still_stuck(digest: Digest) -> Finding:
    arms = list(FAST_MUON.arms)
    for arm in arms:
        require_verdict(digest, arm)
    is_stuck = not any(digest.count_takeoffs(arm) for arm in arms)
    if is_stuck and not digest.count_takeoffs():
        raise Undecided("no control took off either")
    return against_controls(digest, arms), is_stuck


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


@rule("Every control that took off ends at 0.67 to 0.87.", AIMED, full_length=True)
def _second_level(digest: Digest) -> Finding:
    final_accuracies(digest, CONTROL)  # raises if a control was stopped early
    took_off = [branch for branch in digest.branches() if branch["takeoff"]]
    finals = [branch["final"] or 0 for branch in require_seeds(took_off, "took off")]
    return span(finals), all(0.67 <= final <= 0.87 for final in finals)


@rule("Each of the three is within 20% of the post's.", AIMED)
def _words(digest: Digest) -> Finding:
    reused, ordinary = digest.check("reused words", "restatement_words")
    denser, _ = digest.check("denser", "restatement_words")
    pairs = [(ordinary, 51), (denser, 77), (reused, 14)]
    agrees = all(abs(ours / published - 1) <= 0.2 for ours, published in pairs)
    return f"{ordinary:.0f}; {denser:.0f}; {reused:.0f}", agrees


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


def _list_learned(digest: Digest, arm: str = CONTROL) -> str:
    """Lists the update at which each seed of the arm had learned the task."""
    return "; ".join(count(seed["learned_at"]) for seed in digest.branches(arm))


def _median_learned(digest: Digest, arm: str = CONTROL) -> float:
    return float(statistics.median(seed["learned_at"] or math.inf for seed in digest.branches(arm)))


def _learned_quickly(digest: Digest, seed: Json) -> bool:
    """Returns whether a seed learned within the post's 2,000 updates of restatements joining."""
    deadline = digest["scale"]["verbatim"] + digest["scale"]["wait"] / 6
    return bool((seed["learned_at"] or math.inf) <= deadline)


def verbatim_goal(digest: Digest) -> tuple[float, float]:
    """Returns the update and the verbatim accuracy that all the post's Muon seeds had reached."""
    return 0.4 * digest["scale"]["verbatim"], 0.96


@rule("Every seed's verbatim accuracy has reached 0.96 by then.", MUON_ALONE)
def _verbatim_early(digest: Digest) -> Finding:
    deadline, goal = verbatim_goal(digest)
    words = []
    has_missed = is_open = False
    for seed in digest.branches():
        curve = seed["curve"]
        points = zip(curve["update"], curve["verbatim_accuracy"], strict=True)
        in_time = [(update, value or 0) for update, value in points if update <= deadline]
        update, value = next((point for point in in_time if point[1] >= goal), in_time[-1])
        words.append(f"{value:.2f} at {update:,}")
        if value < goal and (seed["waited"] >= deadline or seed["status"] == "diverged"):
            has_missed = True
        elif value < goal:
            is_open = True
    ours = "; ".join(words)
    if is_open and not has_missed:
        raise Undecided(f"it turns on a run that was cut short: {ours}")
    return ours, not has_missed


@rule(
    "In every seed, restatement accuracy is under 0.15 at the first evaluation of the verbatim "
    "stage with a verbatim accuracy over 0.8.",
    MUON_ALONE,
)
def _dip(digest: Digest) -> Finding:
    dips = []
    for seed in digest.branches():
        verbatim, restatement = (
            values_between(seed["curve"], metric, 0, digest["scale"]["verbatim"])
            for metric in ("verbatim_accuracy", "accuracy")
        )
        dips += restatement[verbatim > 0.8][:1].tolist()
    if not dips:
        raise Undecided("no seed's verbatim accuracy had passed 0.8")
    return f"{span(dips)} {in_seeds(dips)}", max(dips) < 0.15


@rule("Every Muon seed reaches 0.95, and holds it.", RECIPES, full_length=True)
def _muon_learns(digest: Digest) -> Finding:
    return _list_learned(digest, MUON), all(seed["learned_at"] for seed in digest.branches(MUON))


@rule(
    "Every Muon seed learns within a sixth of a usual wait after the switch.",
    RECIPES,
    full_length=True,
)
def _at_once(digest: Digest) -> Finding:
    ours = f"{_list_learned(digest, MUON)}, with the switch at {digest['scale']['verbatim']:,}"
    return ours, all(_learned_quickly(digest, seed) for seed in digest.branches(MUON))


@rule("Some AdamW seed does not learn.", RECIPES, full_length=True)
def _adamw_stalls(digest: Digest) -> Finding:
    return _list_learned(digest), not all(seed["learned_at"] for seed in digest.branches())


@rule(
    "AdamW needs at least 4 times Muon's training time for each model that learned.",
    RECIPES,
    full_length=True,
)
def _cheaper(digest: Digest) -> Finding:
    muon = digest["recipes"][MUON]["seconds_per_learned"]
    adamw = digest["recipes"][CONTROL]["seconds_per_learned"]
    if muon is None:
        return "no Muon seed learned", False
    if adamw is None:
        return "no AdamW seed learned", True
    return f"{adamw / muon:.1f} times", adamw / muon >= 4


@rule("Muon's movement is 1.6 to 3.6 times AdamW's.", RECIPES, full_length=True)
def _larger_steps(digest: Digest) -> Finding:
    ratio = digest["recipes"][MUON]["movement"] / digest["recipes"][CONTROL]["movement"]
    return f"{ratio:.2f} times", 1.6 <= ratio <= 3.6


@rule(
    "Its median seed learns, and nearer in time to Muon's than to plain AdamW's.",
    RECIPES,
    full_length=True,
)
def _matched(digest: Digest) -> Finding:
    midpoint = (_median_learned(digest, MUON) + _median_learned(digest)) / 2
    ours = (
        f"{_list_learned(digest, MATCHED)}. Muon: {_list_learned(digest, MUON)}. "
        f"AdamW: {_list_learned(digest)}"
    )
    return ours, _median_learned(digest, MATCHED) < midpoint


@rule(
    "A run learns that quickly just if its verbatim accuracy was 0.99 at the switch.",
    RECIPES,
    full_length=True,
)
def _verbatim_first(digest: Digest) -> Finding:
    finished = []
    others = []
    for seed in digest["branches"]:
        if (seed["at_switch"].get("verbatim_accuracy") or 0) >= 0.99:
            finished.append(_learned_quickly(digest, seed))
        else:
            others.append(_learned_quickly(digest, seed))
    if not finished:
        raise Undecided("no run had finished verbatim at the switch")
    ours = (
        f"{sum(finished)} of {len(finished)} finished runs; {sum(others)} of {len(others)} others"
    )
    return ours, all(finished) and not any(others)


@rule("Every Muon seed ends at 0.95 or more there.", RECIPES, full_length=True)
def _many_entities(digest: Digest) -> Finding:
    finals = [seed["ends"].get("restatement_accuracy_32_64") or 0 for seed in digest.branches(MUON)]
    return span(finals, ".3f"), min(finals) >= 0.95


ADOPTION = Study(
    "adoption",
    "Muon from scratch",
    [
        Claim(
            "verbatim_early",
            "With Muon, verbatim is learned by update 8,000.",
            "0.96 or more in 3 seeds",
            _verbatim_early,
            AT_PAPER_SIZE,
        ),
        Claim(
            "dip",
            "Meanwhile, restatement accuracy falls far under the copy level.",
            "0.08 to 0.10 in 3 seeds",
            _dip,
            AT_PAPER_SIZE,
        ),
        Claim("muon_learns", "Muon learns restatement in every seed.", "3 of 3", _muon_learns),
        Claim(
            "at_once",
            "It does so almost as soon as restatements join.",
            "22,000, with the switch at 20,000",
            _at_once,
        ),
        Claim("adamw_stalls", "AdamW does not in every seed.", "48,000; none; none", _adamw_stalls),
        Claim("cheaper", "A learned model costs Muon far less time.", "about 8 times", _cheaper),
        Claim("larger_steps", "Muon moves the weights further.", "2.4 times", _larger_steps),
        Claim(
            "matched_adamw",
            "AdamW with steps of that size nearly does the same.",
            "22,000; 22,000; none",
            _matched,
        ),
        Claim(
            "verbatim_first",
            "Finishing verbatim first foretells a quick meaning match.",
            "5 of 5 finished runs; 0 of 4 others",
            _verbatim_first,
        ),
        Claim(
            "many_entities",
            "Muon's models also cope with 32 to 64 entities.",
            "0.996 to 0.999",
            _many_entities,
            "its documents have 6 entities",
        ),
    ],
    figures=["verbatim", "from_scratch"],
)


@rule("Every Muon seed takes off.", FULL_RANK, full_length=True)
def _full_rank(digest: Digest) -> Finding:
    return digest.list_takeoffs(MUON), all(seed["takeoff"] for seed in digest.branches(MUON))


def _plateau_returns(job: Seeds) -> Rule:
    """Returns the rule that this job's setting keeps Muon on the plateau."""

    def decide(changed: Digest, usual: Digest) -> Finding:
        if not usual.count_takeoffs(MUON):
            raise Undecided("no seed took off in the unchanged setting either")
        ours = f"{changed.list_takeoffs(MUON)}. Unchanged: {usual.list_takeoffs(MUON)}"
        return ours, changed.count_takeoffs(MUON) < usual.count_takeoffs(MUON)

    text = "Fewer Muon seeds take off than in the unchanged setting."
    return Rule(text, (job, FULL_RANK), decide, full_length=True)


@rule(
    "The wide model's median seed learns, and sooner than the narrow one's.",
    WIDER,
    GRADED,
    full_length=True,
)
def _wider(wide: Digest, narrow: Digest) -> Finding:
    ours = f"{_list_learned(wide)}. Narrow: {_list_learned(narrow)}"
    return ours, _median_learned(wide) < _median_learned(narrow)


_TOO_FEW = "4 properties cannot tell 6 entities apart in one word"
NEARBY = Study(
    "nearby",
    "Nearby settings",
    [
        Claim(
            "full_rank",
            "Muon also leaves the plateau after a shorter verbatim stage.",
            "3 of 3",
            _full_rank,
        ),
        Claim(
            "half_rank",
            "At half the query-key rank the plateau returns.",
            "1 of 3 left it",
            _plateau_returns(HALF_RANK),
        ),
        Claim(
            "few_properties",
            "So it does with 4 properties for 16.",
            "1 of 2 left it",
            _plateau_returns(FEW),
            _TOO_FEW,
        ),
        Claim(
            "both", "And with both.", "0 of 2 left it", _plateau_returns(FEW_AT_HALF_RANK), _TOO_FEW
        ),
        Claim(
            "wider",
            "At twice the width, AdamW learns the graded language more readily.",
            "one seed learned, where the narrow model did not",
            _wider,
        ),
    ],
)
