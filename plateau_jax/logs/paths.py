"""What names say: the run, the metric and the split in a path, and the arm and order of a run."""

import dataclasses
import pathlib
import re
from collections.abc import Collection, Mapping, Sequence

from plateau_jax.errors import UsageError, spell_argument
from plateau_jax.logs import columns, metrics
from plateau_jax.verdict.metric import falls_by_name, words_in

_SPLITS = metrics.HELD_OUT | metrics.TRAINING
_OF_A_METRIC = metrics.KNOWN_WORDS | _SPLITS
_KERAS_SPLITS = ("train", "validation")  # each has a folder of its own
_FILLERS = {"log", "logs", "metrics", "history", "results"}  # as in val_log.csv
_TENSORBOARD_DOWNLOAD = re.compile(r"run-(?P<run>.+?)-tag-(?P<tag>.+)")
_CHECKPOINT = re.compile(r"checkpoint-\d+")
_VERSION = re.compile(r"version_\d+")
_DATED = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")
_LAUNCH = re.compile(
    r"(?:^|[\W_])(?:(?:part|job|resumed?|restart|continued)[\W_]?\d*(?![a-z])"
    r"|(?<!seed.)(?<!\d\.)\d{5,}(?<!00)(?!\d)"  # a round number is a step or a dose, and no id
    r"|\d{2,4}-\d\d-\d\d)",
    re.IGNORECASE,
)
_WORD = re.compile(r"(?:[^\W_]|\.(?=\d)|(?<=\de)-)+")  # a dose such as 1e-3 is one word
_MARKED_ORDER = re.compile(
    r"(?:^|[\W_]+)(?:seed|order|rep|replicate|trial|run|version)[-_= ]?(\d{1,9})(?![^\W_]|\.\d)",
    re.IGNORECASE,
)
# The last digits of 0.001 or 1e-3 are part of a dose, and no order.
_TRAILING_ORDER = re.compile(
    r"(?:[-_/ ]+[so]?|(?<=[^\W\d_]))(?<!\de-)(?<!\de)(\d{1,9})$", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True)
class Place:
    """What a file's path says about its contents.

    Attributes:
        parts: The parts of the path that may name its run. The files of one run have the same.
        metric: The name of its one metric, if the file only calls that `value` or shares its tag.
        split: The rows that its metrics were measured on, such as `val`.
    """

    parts: tuple[str, ...]
    metric: str | None = None
    split: str | None = None

    def name_metric(self, words: Sequence[str | None]) -> str:
        """Returns the full name of a metric that the file calls by these words."""
        name = "/".join(filter(None, words))
        if self.metric and (name == metrics.NAMELESS or _is_short_for(name, self.metric)):
            name = self.metric
        return f"{self.split}/{name}" if self.split and not words_in(name) & _SPLITS else name


def _is_short_for(name: str, full_name: str) -> bool:
    """Says whether a name is part of another, as `acc` is of `val_acc` and not of `loss_acc`."""
    is_alike = falls_by_name(name) in (None, falls_by_name(full_name))
    return is_alike and words_in(name) < words_in(full_name)


def is_event_file(path: pathlib.Path) -> bool:
    return "tfevents" in path.name


def without_launch(parts: Sequence[str]) -> tuple[str, ...]:
    """Drops from a path what is new at each start of a script: a version, a date or a job's id."""
    kept = (part for part in parts if not (_VERSION.fullmatch(part) or _DATED.fullmatch(part)))
    return tuple(filter(None, (_LAUNCH.sub("", part) for part in kept)))


def find_owner(path: pathlib.Path, event_folders: Collection[pathlib.Path]) -> pathlib.Path | None:
    """Returns the folder above an event file's own in which TensorBoard wrote too, if any."""
    return next((folder for folder in path.parents[1:4] if folder in event_folders), None)


def locate(contents: Mapping[pathlib.Path, Sequence[str]]) -> dict[pathlib.Path, Place]:
    """Returns the place of each file, given its columns, or for an event file its tags."""
    event_folders = {path.parent for path in contents if is_event_file(path)}
    places = {}
    named = {}
    for path, names in contents.items():
        if is_event_file(path):
            places[path] = _place_events(path, names, find_owner(path, event_folders))
            continue
        place = places[path] = _place_table(path)
        if columns.find(names, columns.VALUE) and not columns.find(names, columns.METRIC):
            named[path] = place if place.metric else _take_metric(place)
    # If some file names no metric, a word such as `loss` in the others is part of an arm's name.
    if all(place.metric for place in named.values()):
        places |= named
    return _take_splits(places)


def _folder_parts(folder: pathlib.Path) -> tuple[str, ...]:
    return tuple(part for part in folder.parts if not _CHECKPOINT.fullmatch(part))


def _place_table(path: pathlib.Path) -> Place:
    parts = _folder_parts(path.parent)
    download = _TENSORBOARD_DOWNLOAD.fullmatch(path.stem)
    if download:
        return Place((*parts, download["run"]), download["tag"])
    if metrics.is_known(path.stem) and _own_words(path.stem) <= _OF_A_METRIC:
        return Place(parts, path.stem)  # a file for each metric
    return Place((*parts, path.stem))


def _place_events(path: pathlib.Path, tags: Sequence[str], owner: pathlib.Path | None) -> Place:
    if owner and len(tags) == 1:
        # `add_scalars` gives each line a folder, whose name is the tag and then the line's.
        folder = str(path.parent.relative_to(owner))
        line = words_in(folder) - words_in(tags[0])
        if _is_short_for(tags[0], folder) and line & _OF_A_METRIC:
            return Place(_folder_parts(owner), folder)
    parts = _folder_parts(path.parent)
    return Place(parts[:-1], split=parts[-1]) if parts[-1] in _KERAS_SPLITS else Place(parts)


def _own_words(name: str) -> set[str]:
    return set(_WORD.findall(name.casefold())) - _FILLERS


def _take_metric(place: Place) -> Place:
    """Takes the metric out of the name of a file, as in muon_1_val_loss, or of its folder."""
    for at in (-1, -2):
        words = _WORD.findall(place.parts[at])
        of_metric = [word for word in words if words_in(word) & _OF_A_METRIC]
        rest = "_".join(word for word in words if word not in of_metric)
        if metrics.is_known("_".join(of_metric)) and (at == -1 or not rest):
            parts = list(place.parts)
            parts[at] = rest
            return Place(tuple(filter(None, parts)), "_".join(of_metric))
    return place


def _take_splits(places: Mapping[pathlib.Path, Place]) -> dict[pathlib.Path, Place]:
    """Joins the files or folders of one run that are named for its splits, such as val.csv."""
    by_run: dict[tuple[str, ...], dict[pathlib.Path, str]] = {}
    for path, place in places.items():
        words = _own_words(place.parts[-1])
        if len(words) == 1 and words <= _SPLITS:
            by_run.setdefault(place.parts[:-1], {})[path] = words.pop()
    joined = dict(places)
    have_a_split = {place.parts for place in places.values() if place.split}
    for parts, splits in by_run.items():
        if len(set(splits.values())) > 1 or parts in have_a_split:  # a lone test.csv is just a name
            for path, split in splits.items():
                joined[path] = Place(parts, places[path].metric, split)
    return joined


def name_runs(places: Sequence[Place]) -> list[str]:
    """Names each file's run by the parts of its path that tell it from the others."""
    distinct = {place.parts for place in places}
    shared = set.intersection(*map(set, distinct)) if distinct else set()
    undated = {tuple(p for p in parts if not _DATED.fullmatch(p)) for parts in distinct}
    if len(undated) == len(distinct):  # no date is needed to tell the runs apart
        shared |= {part for parts in distinct for part in parts if _DATED.fullmatch(part)}
    names = []
    for place in places:
        own_parts = [part for part in place.parts if part not in shared] or place.parts[-1:]
        # Where a name has a seed already, Lightning's versions are restarts of one run.
        unversioned = "/".join(part for part in own_parts if not _VERSION.fullmatch(part))
        names.append(unversioned if _MARKED_ORDER.search(unversioned) else "/".join(own_parts))
    return names


def split_name(name: str, pattern: str | None) -> tuple[str, int | None]:
    """Returns the arm and any order in a run's name, such as `muon-seed2` or `control_3`."""
    if pattern is not None:
        return _split_by_pattern(name, pattern)
    match = _MARKED_ORDER.search(name) or _TRAILING_ORDER.search(name)
    if match is None:
        return name, None
    arm = (name[: match.start()] + name[match.end() :]).strip("-_/ ,")
    return arm or name, int(match[1])


def _split_by_pattern(name: str, pattern: str) -> tuple[str, int | None]:
    option = spell_argument("name_pattern")
    example = rf"For example: {option}='(?P<arm>\w+)-s(?P<order>\d+)'"
    try:
        match = re.search(pattern, name)
    except re.error as error:
        raise UsageError(f"{option} is not valid ({error}). {example}") from None
    groups = match.groupdict() if match else {}
    order = groups.get("order")
    if not groups.get("arm") or not (order is None or order.isdecimal()):
        raise UsageError(f"{option} finds no arm and order in the name {name!r}. {example}")
    return groups["arm"], None if order is None else int(order)
