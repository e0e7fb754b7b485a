"""Arms and data orders, from the names of runs and files."""

import itertools
import pathlib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from plateau_jax.analysis.curves import CONTROL
from plateau_jax.errors import UsageError, unknown

_TENSORBOARD = re.compile(r"run-(?P<run>.+?)-tag-(?P<tag>.+)")
_SPLITS = ("train", "validation")  # Keras gives each a folder of its own
_MARKED = re.compile(
    r"(?:^|[\W_]+)(?:seed|order|rep|replicate|trial|run|version)[-_= ]?(\d{1,9})(?![^\W_]|\.\d)",
    re.IGNORECASE,
)
# The end of 0.001 or 1e-3 is part of a dose.
_TRAILING = re.compile(r"(?:[-_/ ]+[so]?|(?<=[^\W\d_]))(?<!\de-)(?<!\de)(\d{1,9})$", re.IGNORECASE)
_CONTROLS = {CONTROL, "controls", "ctrl", "baseline"}


class FileName(NamedTuple):
    """What a file's path says about its contents."""

    run: str
    metric: str | None = None  # of a file whose one column is only called `value`
    split: str | None = None


def name_files(paths: Sequence[pathlib.Path]) -> list[FileName]:
    """Names each file's run by the parts of its path that tell it from the others."""
    runs, extras = [], []
    for path in paths:
        folders = [p for p in path.resolve().parent.parts if not re.fullmatch(r"checkpoint-\d+", p)]
        download = _TENSORBOARD.fullmatch(path.stem)
        is_events = "tfevents" in path.name
        split = folders.pop() if is_events and folders[-1] in _SPLITS else None
        own = [download["run"]] if download else [] if is_events else [path.stem]
        runs.append((*folders, *own))
        extras.append((download and download["tag"], split))
    if len(set(runs)) <= 1:
        runs = [parts[-1:] for parts in runs]
    else:
        shared = set.intersection(*map(set, runs))
        runs = [tuple(p for p in parts if p not in shared) or parts[-1:] for parts in runs]
    return [FileName(_join(run), *extra) for run, extra in zip(runs, extras, strict=True)]


def _join(parts: Sequence[str]) -> str:
    """Where a name has a seed already, Lightning's versions are restarts of one run."""
    rest = "/".join(part for part in parts if not re.fullmatch(r"version_\d+", part))
    return rest if _MARKED.search(rest) else "/".join(parts)


def are_runs(names: Collection[str]) -> bool:
    """Whether these are names such as `control_1` and `muon_1`, and not those of metrics."""
    split = [split_name(name, None) for name in names]
    has_control = any(arm.casefold() in _CONTROLS for arm, _ in split)
    return has_control and all(order is not None for _, order in split)


def split_name(name: str, pattern: str | None) -> tuple[str, int | None]:
    """The arm and the order in a name such as `muon-seed2` or `control_3`."""
    if pattern is not None:
        return _by_pattern(name, pattern)
    for match in itertools.chain(_MARKED.finditer(name), _TRAILING.finditer(name)):
        if arm := (name[: match.start()] + name[match.end() :]).strip("-_/ ,"):
            return arm, int(match[1])
        return name, int(match[1])
    return name, None


def choose_control(arms: Collection[str], asked: str | None) -> str:
    """The arm of this name, or else the only one with such a word in its name."""
    wanted = _CONTROLS if asked is None else {asked.strip().casefold()}
    exact = [arm for arm in arms if arm.casefold() == (asked or CONTROL).strip().casefold()]
    fitting = exact or [arm for arm in arms if wanted & set(re.split(r"[\W_]+", arm.casefold()))]
    if len(fitting) == 1:
        return fitting[0]
    if asked is not None:
        raise unknown("control arm", asked, arms)
    raise UsageError(
        f"Which arm is the control? Pass --control. The arms: {', '.join(list(arms)[:20])}. "
        "If those are not the arms, add a column `arm`, or pass --name_pattern."
    )


def _by_pattern(name: str, pattern: str) -> tuple[str, int | None]:
    example = r"--name_pattern='(?P<arm>\w+)-s(?P<order>\d+)'"
    try:
        match = re.search(pattern, name)
    except re.error as error:
        raise UsageError(f"--name_pattern is not valid ({error}). For example: {example}") from None
    groups = match.groupdict() if match else {}
    order = groups.get("order")
    if not groups.get("arm") or not (order is None or order.isdecimal()):
        raise UsageError(
            f"--name_pattern finds no arm and order in the name {name!r}. For example: {example}"
        )
    return groups["arm"], None if order is None else int(order)
