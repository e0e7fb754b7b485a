"""A campaign's `evidence/` folder: a file for each run of a job, and their sum.

A job has several pieces if it was extended by seeds, run on several machines, or started again
after a machine was lost. A piece gives way only to a later state of the very same run.
"""

import hashlib
import json
import math
import pathlib
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax.paper.evidence import Digest, Job, Test
from plateau_jax.report.text import Json
from plateau_jax.store.run_folder import FORMAT, RunFolder, fingerprint
from plateau_jax.verdict.curves import Record


def store(
    folder: RunFolder, job: Job, fields: Mapping[str, Any], records: Sequence[Record] = ()
) -> None:
    """Adds a piece, in place of those that hold an earlier state of the run with these records."""
    outgrown = []
    earlier = set()
    for path, piece in _pieces(folder, job).items():
        if "problem" in piece or piece.get("trace") == _trace(records, piece.get("reached", 0)):
            outgrown.append(path)
            earlier |= {*piece.get("earlier", ()), _state(piece)}
    reached = max((record["update"] for record in records), default=0)
    piece = {"format": FORMAT, **fields, "reached": reached, "trace": _trace(records, reached)}
    # With these, a campaign that joined an earlier state can tell it from another run.
    piece["earlier"] = sorted(earlier - {_state(piece)})
    text = json.dumps(piece, separators=(",", ":"), allow_nan=False) + "\n"
    _write(folder, job, text.encode(), outgrown)


def take_in(folder: RunFolder, other: RunFolder, jobs: Sequence[Job]) -> None:
    """Copies the pieces that this campaign lacks, each in place of its own earlier states."""
    for job in jobs:
        for path, piece in _pieces(other, job).items():
            ours = _pieces(folder, job)
            is_outgrown = any(_follows(each, piece) for each in ours.values())
            if piece not in ours.values() and not is_outgrown:
                outgrown = [own for own, each in ours.items() if _follows(piece, each)]
                _write(folder, job, path.read_bytes(), outgrown)


def _follows(later: Json, piece: Json) -> bool:
    return _state(piece) in later.get("earlier", ())


def _state(piece: Json) -> str:
    """Names how far a run had come. Its last save and its end have the same trace."""
    return f"{piece.get('trace')}{'+' if piece.get('is_cut_short') else ''}"


def stored(folder: RunFolder, jobs: Sequence[Job]) -> dict[str, Digest]:
    """Returns the digest of each job that has been started, by name."""
    digests = {}
    for job in jobs:
        pieces = list(_pieces(folder, job).values())
        pieces = [piece for piece in pieces if "problem" not in piece] or pieces[:1]
        if pieces and (isinstance(job, Test) or "problem" in pieces[0]):
            digests[job.name] = Digest(max(pieces, key=_thoroughness))
        elif pieces:
            digests[job.name] = _join_seeds(pieces)
    return digests


def _pieces(folder: RunFolder, job: Job) -> dict[pathlib.Path, Json]:
    paths = sorted(folder.path.glob(f"evidence/{job.name}.*json"), key=lambda path: path.stem)
    return {path: folder.read_json(f"evidence/{path.name}") for path in paths}


def _write(folder: RunFolder, job: Job, content: bytes, outgrown: Sequence[pathlib.Path]) -> None:
    """Writes a piece over the first of the `outgrown` ones, and then deletes the others."""
    path = outgrown[0] if outgrown else folder.path / "evidence" / f"{job.name}.json"
    if path.exists() and not outgrown:
        path = path.with_stem(f"{job.name}.{hashlib.sha256(content).hexdigest()[:10]}")
    folder.write(f"evidence/{path.name}", content)
    for other in outgrown[1:]:
        other.unlink()


def _trace(records: Sequence[Record], until: int) -> str:
    """Returns a hash that only the same run gives, however far it has trained since."""
    return fingerprint({"records": [record for record in records if record["update"] <= until]})


def _thoroughness(test: Json) -> tuple[bool, int, float]:
    """Ranks runs of one test by their seeds and their retention, and never by their verdicts."""
    if test.get("is_cut_short"):
        return False, 0, test["reached"]
    return True, len(test.get("starts", ())), retention_of(test)


def retention_of(test: Json) -> float:
    """Returns the length of a test's retention check. Early evidence only says if it had none."""
    return float(test.get("retention", 0 if "retention=0" in test.get("title", "") else math.inf))


def _join_seeds(pieces: Sequence[Json]) -> Digest:
    """Counts each seed once: by its longest finished run, or with none, by its longest."""
    runs: dict[int, list[Json]] = {}
    for piece in pieces:
        for seed in {branch["seed"] for branch in piece["branches"]}:
            runs.setdefault(seed, []).append(piece)

    branches, counted, finished = [], [], {}
    for seed in sorted(runs):
        ranks = [(not run.get("is_cut_short"), _length(run, seed)) for run in runs[seed]]
        piece = runs[seed][ranks.index(max(ranks))]
        own = [branch for branch in piece["branches"] if branch["seed"] == seed]
        branches += [branch | {"is_shortened": piece.get("is_shortened")} for branch in own]
        counted.append(piece)
        if not piece.get("is_cut_short"):
            finished[seed] = piece.get("updates", _length(piece, seed))
    arms = list(counted[0]["labels"])
    branches.sort(key=lambda branch: arms.index(branch["arm"]))
    joined = {
        "branches": branches,
        "finished": finished,
        "repeated_seeds": [seed for seed in sorted(runs) if len(runs[seed]) > 1],
        "is_shortened": any(piece.get("is_shortened") for piece in counted),
        "recipes": {arm: _join_recipe(arm, branches, counted) for arm in counted[0]["recipes"]},
    }
    return Digest({**counted[0], **joined})


def _length(piece: Json, seed: int) -> int:
    return int(max(branch["waited"] for branch in piece["branches"] if branch["seed"] == seed))


def _join_recipe(arm: str, branches: Sequence[Json], pieces: Sequence[Json]) -> Json:
    """Returns the figures of a recipe that claims use. `pieces` has that of each seed in turn."""
    recipes = [piece["recipes"].get(arm) for piece in pieces]
    if not all(recipes):  # a run that was cut short has not been timed
        return {}
    seeds = [branch for branch in branches if branch["arm"] == arm]
    seconds = 0.0
    for seed, recipe in zip(seeds, recipes, strict=True):
        seconds += recipe["seconds_per_update"] * (seed["learned_at"] or seed["waited"])
    learned = sum(bool(seed["learned_at"]) for seed in seeds)
    return {
        "seconds_per_learned": seconds / learned if learned else None,
        "movement": statistics.mean(recipe["movement"] or math.nan for recipe in recipes),
    }
