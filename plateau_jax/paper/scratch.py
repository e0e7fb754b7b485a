"""The graded language from scratch: Muon as a recipe, and where that stops working."""

import math
import statistics
from collections.abc import Sequence

from plateau_jax.analysis.curves import CONTROL
from plateau_jax.paper.claims import Claim, Finding, Rule, Study, Undecided, full_length_rule
from plateau_jax.paper.evidence import Digest
from plateau_jax.paper.jobs import GRADED, Seeds
from plateau_jax.paper.rules import spread
from plateau_jax.report.text import Json, count

MUON, MATCHED = "Muon", "matched AdamW"
RECIPES = Seeds(
    "adoption",
    "graded",
    3,
    arms={MATCHED: "matched_adamw", MUON: "muon"},
    curves=("accuracy", "verbatim_accuracy"),
)
WIDER = Seeds("wide_graded_seeds", "graded", 3, settings={"model.width": "{2*width}"})
_FOUR_PROPERTIES = {"task.properties": "{0.25*properties}", "task.words_per_property": "{4*words}"}


def _nearby(name: str, rank: float, language: dict[str, str]) -> Seeds:
    shorter = {"task.verbatim_until": "{0.5*verbatim}", "baseline.updates": "{0.4*updates}"}
    settings = shorter | language | {"model.qk_rank": f"{{{rank}*head}}"}
    return Seeds(name, "graded", 3, arms={MUON: "muon"}, settings=settings)


FULL_RANK, HALF_RANK = _nearby("full_rank", 1, {}), _nearby("half_rank", 0.5, {})
FEW = _nearby("few_properties", 1, _FOUR_PROPERTIES)
FEW_AT_HALF_RANK = _nearby("few_properties_half_rank", 0.5, _FOUR_PROPERTIES)


def _learned(seeds: Sequence[Json]) -> str:
    return "; ".join(count(seed["learned_at"]) for seed in seeds)


def _median(seeds: Sequence[Json]) -> float:
    return float(statistics.median(seed["learned_at"] or math.inf for seed in seeds))


def _is_quick(seed: Json, found: Digest) -> bool:
    """Whether it learned within the post's 2,000 updates of the switch."""
    scale = found["scale"]
    return bool((seed["learned_at"] or math.inf) <= scale["verbatim"] + scale["wait"] / 6)


@full_length_rule("Every Muon seed reaches 0.95, and holds it.", RECIPES)
def _muon_learns(found: Digest) -> Finding:
    return _learned(found.side(MUON)), all(seed["learned_at"] for seed in found.side(MUON))


@full_length_rule(
    "Every Muon seed learns within a sixth of a usual wait after the switch.", RECIPES
)
def _at_once(found: Digest) -> Finding:
    ours = f"{_learned(found.side(MUON))}, with the switch at {found['scale']['verbatim']:,}"
    return ours, all(_is_quick(seed, found) for seed in found.side(MUON))


@full_length_rule("Some AdamW seed does not learn.", RECIPES)
def _adamw_stalls(found: Digest) -> Finding:
    return _learned(found.side()), not all(seed["learned_at"] for seed in found.side())


@full_length_rule(
    "AdamW needs at least 4 times Muon's training time for each model that learned.", RECIPES
)
def _cheaper(found: Digest) -> Finding:
    ours, theirs = (found["recipes"][arm]["seconds_per_learned"] for arm in (MUON, CONTROL))
    if ours is None or theirs is None:
        return f"no {'Muon' if ours is None else 'AdamW'} seed learned", ours is not None
    return f"{theirs / ours:.1f} times", theirs / ours >= 4


@full_length_rule("Muon's movement is 1.6 to 3.6 times AdamW's.", RECIPES)
def _larger_steps(found: Digest) -> Finding:
    ratio = found["recipes"][MUON]["movement"] / found["recipes"][CONTROL]["movement"]
    return f"{ratio:.2f} times", 1.6 <= ratio <= 3.6


@full_length_rule(
    "Its median seed learns, and nearer in time to Muon's than to plain AdamW's.", RECIPES
)
def _matched(found: Digest) -> Finding:
    matched, muon, plain = (_median(found.side(arm)) for arm in (MATCHED, MUON, CONTROL))
    ours = f"{_learned(found.side(MATCHED))}. Muon: {_learned(found.side(MUON))}"
    return f"{ours}. AdamW: {_learned(found.side())}", matched < (muon + plain) / 2


@full_length_rule(
    "A run learns that quickly just if its verbatim accuracy was 0.99 at the switch.", RECIPES
)
def _verbatim_first(found: Digest) -> Finding:
    quick: dict[bool, list[bool]] = {True: [], False: []}
    for seed in found["branches"]:
        is_finished = (seed["at_switch"].get("verbatim_accuracy") or 0) >= 0.99
        quick[is_finished].append(_is_quick(seed, found))
    done, unfinished = quick.values()
    if not done:
        raise Undecided("no run had finished verbatim at the switch")
    ours = (
        f"{sum(done)} of {len(done)} finished runs; {sum(unfinished)} of {len(unfinished)} others"
    )
    return ours, all(done) and not any(unfinished)


@full_length_rule("Every Muon seed ends at 0.95 or more there.", RECIPES)
def _many_entities(found: Digest) -> Finding:
    finals = [seed["ends"].get("restatement_accuracy_32_64") or 0 for seed in found.side(MUON)]
    return spread(finals, ".3f"), min(finals) >= 0.95


ADOPTION = Study(
    "adoption",
    "Muon from scratch",
    [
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
    figures=["from_scratch"],
)


@full_length_rule("Every Muon seed takes off.", FULL_RANK)
def _full_rank(found: Digest) -> Finding:
    return found.takeoffs(MUON), all(seed["takeoff"] for seed in found.side(MUON))


def _returns(changed: Seeds) -> Rule:
    def decide(found: Digest, usual: Digest) -> Finding:
        ours, theirs = (sum(bool(s["takeoff"]) for s in d.side(MUON)) for d in (found, usual))
        if not theirs:
            raise Undecided("no seed took off in the unchanged setting either")
        return f"{found.takeoffs(MUON)}. Unchanged: {usual.takeoffs(MUON)}", ours < theirs

    text = "Fewer Muon seeds take off than in the unchanged setting."
    return Rule(text, (changed, FULL_RANK), decide, full_length=True)


@full_length_rule(
    "The wide model's median seed learns, and sooner than the narrow one's.", WIDER, GRADED
)
def _wider(wide: Digest, narrow: Digest) -> Finding:
    ours = f"{_learned(wide.side())}. Narrow: {_learned(narrow.side())}"
    return ours, _median(wide.side()) < _median(narrow.side())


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
            _returns(HALF_RANK),
        ),
        Claim(
            "few_properties",
            "So it does with 4 properties for 16.",
            "1 of 2 left it",
            _returns(FEW),
            _TOO_FEW,
        ),
        Claim("both", "And with both.", "0 of 2 left it", _returns(FEW_AT_HALF_RANK), _TOO_FEW),
        Claim(
            "wider",
            "At twice the width, AdamW learns the graded language more readily.",
            "one seed learned, where the narrow model did not",
            _wider,
        ),
    ],
)
