"""The weights that a branch test keeps: at each branch's end, and on request along the way."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from plateau_jax.engine import checkpoints
from plateau_jax.engine.runner import Log
from plateau_jax.errors import UsageError, spell_setting, unknown
from plateau_jax.store.run_folder import RunFolder, names_in
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import BranchResult


def keep(
    folder: RunFolder, every: int, metrics: Sequence[Metric], log: Log, fetch: Callable[[], Any]
) -> None:
    """Stores the weights of the branches that are due at this evaluation.

    A takeoff is confirmed only later, so each crossing of the threshold is kept.
    """
    due = []
    for index, (curve, metric) in enumerate(zip(log.curves, metrics, strict=True)):
        if curve.updates[-1] != log.clock or curve.diverged:
            continue
        is_past = metric.is_past(curve)
        has_crossed = is_past[-1] and not is_past[-2:-1].any()
        if has_crossed or log.clock % every == 0:
            due.append(index)
    if due:
        params = jax.tree.map(lambda stacked: np.asarray(stacked)[due], fetch())
        checkpoints.Store(folder.kept_weights).save(log.clock, {"params": params}, {"indices": due})


def read(test: RunFolder, branch: BranchResult, update: int | str | None) -> Any:
    """Returns the weights of one of the test's branches, as nested dictionaries."""
    name = f"{branch.arm}, order {branch.order},"
    job = test.require_config()["job"]
    folder, index = _find(test, branch)
    store = checkpoints.Store(folder.final_weights if update is None else folder.kept_weights)
    if update is not None and not job.get("test.keep_every"):
        setting = spell_setting("test.keep_every", 1000)
        raise UsageError(f"This test kept only its final weights. Run it with {setting}.")
    if not store.updates():
        raise UsageError(f"{store.folder} is missing. Copy the run with its checkpoints.")
    if update is None:
        arrays, _ = store.restore(store.updates()[-1])
        return checkpoints.select(arrays["params"], index)

    if update == "takeoff":
        if branch.takeoff is None:
            raise UsageError(f"The branch {name} never took off. Name an update instead.")
        update = branch.takeoff
    if update not in store.updates():
        raise unknown("update", str(update), ["takeoff", *map(str, store.updates())])
    arrays, info = store.restore(int(update))
    if index not in info["indices"]:
        raise UsageError(
            f"The branch {name} has no weights at update {update}. Name 'takeoff', or a multiple "
            "of test.keep_every up to its end."
        )
    return checkpoints.select(arrays["params"], info["indices"].index(index))


class Place(NamedTuple):
    """Where one set of weights is stored."""

    store: checkpoints.Store
    number: int
    branch: int | None  # its index in a checkpoint that stacks several branches


def places_of(test: RunFolder) -> dict[tuple[str, int], dict[int, Place]]:
    """Returns where a test kept weights: by arm and order, and then by update."""
    places: dict[tuple[str, int], dict[int, Place]] = collections.defaultdict(dict)
    for folder in _parts(test):
        curves = folder.curves()
        kept, final = (checkpoints.Store(at) for at in (folder.kept_weights, folder.final_weights))
        for update in kept.updates():
            for place, index in enumerate(kept.restore(update)[1]["indices"]):
                places[curves[index].arm, curves[index].number][update] = Place(kept, update, place)
        for index, curve in enumerate(curves):
            if final.updates() and not curve.diverged:
                end = Place(final, final.updates()[-1], index)
                places[curve.arm, curve.number][int(curve.updates[-1])] = end
    return dict(places)


def load_each(places: Iterable[Place]) -> Iterator[Any]:
    """Yields weights. A checkpoint is restored once for the places in it that stand together."""
    restore = functools.lru_cache(1)(lambda store, number: store.restore(number)[0]["params"])
    for store, number, branch in places:
        params = restore(store, number)
        yield params if branch is None else checkpoints.select(params, branch)


def _parts(test: RunFolder) -> list[RunFolder]:
    """Returns the folder of each program that a test ran: its own, or one for each look."""
    job = test.require_config()["job"]
    if not (job.get("across") == "seeds" or job.get("looks")):
        return [test]
    looks = [test.look(int(name)) for name in sorted(names_in(test.path / "looks"))]
    if not looks:
        raise UsageError(f"{test.path / 'looks'} is missing. Copy the run with its checkpoints.")
    return looks


def _find(test: RunFolder, branch: BranchResult) -> tuple[RunFolder, int]:
    """Returns the folder of the program that trained a branch, and its index there."""
    for folder in _parts(test):
        names = [(curve.arm, curve.number) for curve in folder.curves()]
        if (branch.arm, branch.order) in names:
            return folder, names.index((branch.arm, branch.order))
    raise UsageError(f"{test.path / 'looks'} is not whole. Copy the run with its checkpoints.")
