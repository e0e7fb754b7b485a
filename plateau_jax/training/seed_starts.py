"""The checkpoints of a test across seeds: one for each stuck seed, and no two alike."""

import re
from collections.abc import Sequence
from typing import Any

from plateau_jax.engine import checkpoints
from plateau_jax.errors import UsageError, blaming, spell_argument
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.store.run_folder import PathLike
from plateau_jax.training.catalogue import (
    Catalogue,
    is_foreign,
    open_foreign_start,
    open_start,
    split_name,
)
from plateau_jax.training.start import Start
from plateau_jax.verdict.looks import fewest_seeds
from plateau_jax.verdict.results import RunState

Checkpoint = Start | Catalogue | PathLike
Checkpoints = Checkpoint | Sequence[Checkpoint] | None
_MOST_NAMED = 8


class TooFewSeeds(UsageError):
    """Raised when so few seeds are stuck that no arm could pass."""


def list_checkpoints(given: Checkpoints, *, is_across_seeds: bool) -> list[Any]:
    """Returns what the caller named, as a list. Only a test across seeds takes several."""
    if given is None:
        return []
    named = list(given) if isinstance(given, list | tuple) else [given]
    if len(named) > 1 and not is_across_seeds:
        across = spell_argument("across", "seeds")
        raise UsageError(
            "A search takes one checkpoint, so name one update. For one from each seed, pass "
            f"{across}."
        )
    if len(set(map(is_foreign, named))) > 1:
        raise UsageError(
            "Some of these checkpoints are from your own loop, and some are not. "
            "Check their paths, and pass one kind."
        )
    if is_across_seeds:
        return named
    return [each.pick() if isinstance(each, Catalogue) else each for each in named]


def open_seeds(named: Sequence[Any]) -> tuple[list[Start], list[Start]]:
    """Opens checkpoints of ours. A `train` run gives one for each of its seeds.

    Returns:
        Those that are stuck, and those that are not.
    """
    starts = []
    for given in named:
        if isinstance(given, Catalogue):
            starts += given.each_seed()
        elif isinstance(given, Start):
            starts.append(given)
        else:
            path, numbers = split_name(given, ("seed", "update"))
            starts += Catalogue(path).each_seed(**numbers)
    stuck = [open_start(start) for start in starts if is_stuck(start)]
    return stuck, [start for start in starts if not is_stuck(start)]


def is_stuck(start: Start) -> bool:
    return start.state in (RunState.ON_PLATEAU, RunState.MEMORISING)


def open_foreign_starts(
    named: Sequence[Any], experiment: Experiment
) -> tuple[list[Start], Experiment]:
    """Reads checkpoints of the user's own loop, as `open_foreign_start` does one."""
    if len(named) == 1:
        start, experiment = open_foreign_start(named[0], experiment)
        return [start], experiment
    opened = []
    for number, given in enumerate(named, 1):
        with blaming(f"Checkpoint {number}"):
            opened.append(open_foreign_start(given, experiment))
    starts = [start for start, _ in opened]
    if len({checkpoints.checksum(start.arrays.get("variables", {})) for start in starts}) > 1:
        raise UsageError(
            "These checkpoints differ in variables that are not trained, and one program holds "
            "one set of those. Build each model with the same such variables."
        )
    return starts, opened[0][1]


def require_distinct(starts: Sequence[Start]) -> None:
    """Refuses two checkpoints that are one draw, since the test would count them as two."""
    first_with: dict[Any, int] = {}
    for number, start in enumerate(starts, 1):
        weights = checkpoints.checksum(start.arrays["params"])
        marks: dict[Any, str] = {
            weights: "the same weights",
            start.seed: f"the same seed, {start.seed}",
        }
        if start.seed is None and _is_named_by_step(start):
            marks[start.run.resolve().parent] = "the same run, at two of its steps"
        for mark, words in marks.items():
            first = first_with.setdefault(mark, number)
            if mark is not None and first != number:
                raise UsageError(
                    f"Checkpoints {first} and {number} have {words}: {starts[first - 1]} and "
                    f"{start}. Each start must come from a seed of its own. Leave one out."
                )


def _is_named_by_step(start: Start) -> bool:
    """Says whether its folder is named as the steps of one run are, as in `ckpt_500`."""
    number = re.fullmatch(r"\D*(\d+)", start.run.name)
    return bool(number and int(number[1]) == start.update)


def require_enough(
    count: int, passed_over: Sequence[str], arms: int, looks: Sequence[int] | None
) -> None:
    """Refuses a test with so few stuck seeds that no arm could pass."""
    fewest = fewest_seeds(arms, len(looks or [count]))
    if count >= fewest:
        return
    what = "A test across seeds" + (f" of {arms} arms" if arms > 1 else "")
    lines = [f"{what} needs {fewest} stuck seeds or more to be able to pass, and it has {count}."]
    lines += [f"  {reason}" for reason in passed_over[:_MOST_NAMED]]
    fix = f"Give it more {spell_argument('seeds')} or checkpoints"
    if passed_over:
        fix += ", or branch at an update where more of them are on the plateau"
    raise TooFewSeeds("\n".join([*lines, f"{fix}."]))


def name_passed_over(start: Start) -> str:
    return f"Seed {start.seed} is passed over, as at update {start.update:,} {start.reason}."
