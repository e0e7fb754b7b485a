"""Writes the reproduction's tables and figures, and the README's counts, from `results/`.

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
from plateau_jax.report.canvas import COLOURS, GREY, Sheet, to_png
from plateau_jax.report.text import Json
from plateau_jax.store.run_folder import RunFolder

CHECKOUT = pathlib.Path(__file__).parents[1]
RESULTS = CHECKOUT / "results"
PAGE = CHECKOUT / "docs" / "reproduction.md"
README = CHECKOUT / "README.md"
_PRESETS = ("small", "paper")
_FROM_HERE = "<!-- From here on, scripts/write_reproduction.py writes this page. -->"
_FIGURE = "screen"
# Figures from the curves that E. Dmitriev published in the repository egordm/egordm.github.io.
_HIS_LOSS = {
    100: 5.573,
    250: 5.549,
    350: 5.547,
    450: 5.544,
    550: 5.544,
    600: 5.470,
    650: 5.052,
    700: 4.958,
    750: 4.927,
    850: 4.899,
}
_HIS_TAKEOFFS = (11_750, 21_750)
_HIS_GRADED = {  # by update: the least and the greatest of his three seeds
    "verbatim_accuracy": {
        2000: (0.38, 0.42),
        4000: (0.84, 0.90),
        6000: (0.94, 0.96),
        8000: (0.97, 0.98),
        10000: (1.0, 1.0),
    },
    "accuracy": {
        2000: (0.37, 0.39),
        4000: (0.08, 0.10),
        6000: (0.02, 0.05),
        8000: (0.02, 0.04),
        10000: (0.01, 0.02),
    },
}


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


def _beside_his_curves() -> bytes:
    """Draws our `paper` runs over the ranges of the author's."""
    digests = pieces.stored(RunFolder(RESULTS / "paper"), JOBS)
    sheet = Sheet("Our runs at the post's size, over those of E. Dmitriev", 5.2)
    early, whole, verbatim, restated = sheet.panels(4, columns=2)
    early.plot(list(_HIS_LOSS), list(_HIS_LOSS.values()), "o", color=GREY, label="his run")
    whole.axvspan(*_HIS_TAKEOFFS, color=GREY, alpha=0.3, label="range of his takeoffs or curves")
    for axes, ranges in zip((verbatim, restated), _HIS_GRADED.values(), strict=True):
        lows, highs = zip(*ranges.values(), strict=True)
        axes.fill_between(list(ranges), lows, highs, color=GREY, alpha=0.5)
    for axes, job, metric, label in (
        (early, "mqar_early", "loss", "MQAR loss"),
        (whole, "mqar_seeds", "accuracy", "MQAR accuracy"),
        (verbatim, "graded_muon", "verbatim_accuracy", "Verbatim accuracy, Muon"),
        (restated, "graded_muon", "accuracy", "Restatement accuracy, Muon"),
    ):
        for curve in (seed["curve"] for seed in digests[job].branches()):
            axes.plot(curve["update"], curve[metric], color=COLOURS[0], lw=1.1, label="our seeds")
        axes.set(xlabel="Updates", ylabel=label)
    return to_png(sheet.finish())


def main() -> None:
    PAGE.write_text(page())
    README.write_text(readme())
    for preset in _PRESETS:
        print(preset, tally(_claims(preset)))
    figure = pj.load(RESULTS / "small").plot(_FIGURE)
    PAGE.with_name(f"{_FIGURE}.png").write_bytes(to_png(figure))
    PAGE.with_name("beside_the_post.png").write_bytes(_beside_his_curves())


if __name__ == "__main__":
    main()
