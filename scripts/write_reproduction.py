"""Writes the tables of `docs/reproduction.md`, and the README's counts and figure, from `results/`.

python -m scripts.write_reproduction

To add a campaign's evidence first: python -m launch.reproduce --join=CAMPAIGN --out=results/small
"""

import pathlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import plateau_jax as pj
from plateau_jax.paper import NOT_RUN, Skipped, pieces
from plateau_jax.paper.post import JOBS, STUDIES, decide, tally
from plateau_jax.report.canvas import to_png
from plateau_jax.report.text import Json
from plateau_jax.store.run_folder import RunFolder

CHECKOUT = pathlib.Path(__file__).parents[1]
RESULTS = CHECKOUT / "results"
PAGE = CHECKOUT / "docs" / "reproduction.md"
README = CHECKOUT / "README.md"
_PRESETS = ("small", "paper")
_FROM_HERE = "<!-- From here on, scripts/write_reproduction.py writes this page. -->"
_FIGURE = "screen"


def page() -> str:
    """Returns the page as it should be: its own introduction, then what the evidence says."""
    claims = {preset: _claims(preset) for preset in _PRESETS}
    introduction = _with_counts(PAGE.read_text().partition(_FROM_HERE)[0])
    blocks = [_FROM_HERE, "## Claim by claim", *_studies(claims)]
    return introduction + "\n\n".join(blocks) + "\n"


def readme() -> str:
    """Returns the README as it should be."""
    return _with_counts(README.read_text())


def _with_counts(text: str) -> str:
    """Fills in each preset's row of a table of counts, as the evidence has it."""
    for preset in _PRESETS:
        counts = " | ".join(map(str, tally(_claims(preset)).values()))
        text = re.sub(rf"(?m)^\| `{preset}`( \| \d+){{4}} \|$", f"| `{preset}` | {counts} |", text)
    return text


def _claims(preset: str) -> list[dict[str, Any]]:
    return decide(pieces.stored(RunFolder(RESULTS / preset), JOBS), preset)


def _studies(claims: Mapping[str, Sequence[Json]]) -> Iterator[str]:
    header = ["Claim", "The post", *(f"Ours at `{preset}`" for preset in claims)]
    for name, study in STUDIES.items():
        rows = [
            [_statement(at_each[0]), at_each[0]["published"], *map(_finding, at_each)]
            for at_each in zip(*claims.values(), strict=True)
            if at_each[0]["study"] == name
        ]
        yield f"### `{name}`: {study.title}\n\n{_table(header, rows)}"


def _statement(claim: Json) -> str:
    return f"`{claim['claim']}` {claim['says']}<br><sub>Rule: {claim['rule']}</sub>"


def _finding(claim: Json) -> str:
    if claim["outcome"] != NOT_RUN:
        return f"**{claim['outcome']}**: {claim['ours'] or claim['reason']}"
    is_plain = claim["skipped"] == Skipped.JOB_MISSING
    return NOT_RUN if is_plain else f"{NOT_RUN}: {claim['reason']}"


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def main() -> None:
    PAGE.write_text(page())
    README.write_text(readme())
    for preset in _PRESETS:
        print(preset, tally(_claims(preset)))
    figure = pj.load(RESULTS / "small").plot(_FIGURE)
    PAGE.with_name(f"{_FIGURE}.png").write_bytes(to_png(figure))


if __name__ == "__main__":
    main()
