"""A campaign's claims in words and tables."""

import collections
from collections.abc import Collection, Sequence

from plateau_jax.paper.claims import NO_JOB, OUTCOMES, Claim
from plateau_jax.paper.post import STUDIES
from plateau_jax.report.text import Json, Summary, Table

_HEADER = ("outcome", "claim", "the post", "ours", "agrees if")
_NOTES = (
    "Takeoffs are in updates, one for each data order or seed. >N had not taken off by N.",
    "With three branches a side, a lever that does nothing comes out sooner one time in twenty, "
    "and a modest gain is often missed. Read each claim by its figures.",
)
_SMALL = "This is the small setting. A disagreement here does not refute the post at its own size."


def tally(claims: Sequence[Json]) -> dict[str, int]:
    counts = collections.Counter(claim["outcome"] for claim in claims)
    return {outcome: counts[outcome] for outcome in OUTCOMES}


def summarise_campaign(config: Json, claims: Sequence[Json], figures: Collection[str]) -> Summary:
    """`figures` are those that the evidence can show."""
    by_study = {name: [c for c in claims if c["study"] == name] for name in STUDIES}
    sections = [
        Summary(
            f"{study.title} ({name})",
            [],
            [Table("", _HEADER, [_row(claim) for claim in by_study[name]], is_prose=True)],
            [],
            figures=[figure for figure in study.figures if figure in figures],
        )
        for name, study in STUDIES.items()
        if any(map(_was_tried, study.claims, by_study[name]))
    ]
    counts = [[name, *map(str, tally(own).values())] for name, own in by_study.items()]
    agree, disagree, left = tally(claims).values()
    finding = (
        f"Of {len(claims)} claims, {agree} agree, {disagree} disagree and {left} were not run."
    )
    notes = [*_NOTES, *([_SMALL] if config["job"]["preset"] == "small" else [])]
    table = Table("Claims by study", ["study", *OUTCOMES], counts)
    title = f"Reproduction of the post: {config['title']}"
    return Summary(title, [], [table], [finding], notes, sections=sections)


def _was_tried(claim: Claim, line: Json) -> bool:
    reason = line["reason"]
    return not reason or not (reason == claim.not_at_small or reason.endswith(NO_JOB))


def _row(claim: Json) -> list[str]:
    ours = claim["ours"] or claim["reason"]
    return [claim["outcome"], claim["says"], claim["published"], ours, claim["rule"]]
