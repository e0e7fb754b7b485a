"""Writes the table of `docs/reproduction.md`, and the README's figure, from `results/`.

python -m scripts.write_reproduction
python -m scripts.write_reproduction runs/reproduce-small-*    # takes that campaign in first
"""

import argparse
import pathlib
from collections.abc import Iterator, Mapping, Sequence

import plateau_jax as pj
from plateau_jax.paper import NOT_RUN, OUTCOMES, Skipped
from plateau_jax.paper.post import STUDIES, tally
from plateau_jax.report.canvas import to_png
from plateau_jax.report.text import Json
from plateau_jax.store.run_folder import RunFolder

CHECKOUT = pathlib.Path(__file__).parents[1]
RESULTS = CHECKOUT / "results"
PAGE = CHECKOUT / "docs" / "reproduction.md"
_PRESETS = ("small", "paper")
_FROM_HERE = "<!-- From here on, scripts/write_reproduction.py writes this page. -->"
_FIGURE = "screen"


def page() -> str:
    """Returns the page as it should be: its own introduction, then what the evidence says."""
    runs = {preset: pj.load(RESULTS / preset) for preset in _PRESETS}
    claims = {preset: run.claims for preset, run in runs.items()}
    counts = [
        [run.config["title"], _platform(run.config), *tally(claims[preset]).values()]
        for preset, run in runs.items()
    ]
    blocks = [
        _FROM_HERE,
        "## Results",
        _table(["Run", "On", *map(str.capitalize, OUTCOMES)], counts),
    ]
    introduction = PAGE.read_text().partition(_FROM_HERE)[0]
    return introduction + "\n\n".join([*blocks, *_studies(claims)]) + "\n"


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


def _platform(config: Json) -> str:
    return f"{config['device']}, JAX {config['versions']['jax']}"


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _take_in(campaign: RunFolder) -> None:
    """Copies a campaign's evidence into `results/`. The claims are decided from it when read."""
    config = campaign.require_config()
    if config["job"]["kind"] != "reproduce":
        raise SystemExit(f"{campaign.path} was not written by launch.reproduce.")
    kept = RESULTS / config["job"]["preset"]
    ours = {path.name for path in kept.glob("evidence/*")}
    theirs = {path.name for path in campaign.path.glob("evidence/*")}
    lost = sorted(ours - theirs)
    if lost:
        raise SystemExit(f"{campaign.path} lacks {', '.join(lost)}. To drop them, remove {kept}.")
    for name in ("config.json", *(f"evidence/{name}" for name in theirs)):
        RunFolder(kept).write(name, (campaign.path / name).read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("campaigns", nargs="*", type=RunFolder)
    for campaign in parser.parse_args().campaigns:
        _take_in(campaign)
    PAGE.write_text(page())
    figure = pj.load(RESULTS / "small").plot(_FIGURE)
    PAGE.with_name(f"{_FIGURE}.png").write_bytes(to_png(figure))


if __name__ == "__main__":
    main()
