"""Gives a finished `train` run more seeds. They train apart, and are then joined to it.

The joined files are written beside the old ones before any is replaced. So a job that is killed
at any point loses nothing, and the same command finishes it.
"""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from plateau_jax.diagnosis.seeds import TrainResult
from plateau_jax.engine import checkpoints
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import UsageError, spell_argument
from plateau_jax.report.progress import say
from plateau_jax.store.run_folder import RunFolder, differences
from plateau_jax.training.from_scratch import run_training
from plateau_jax.training.spec import Spec
from plateau_jax.verdict.curves import Record

_SEEDS = "baseline.seeds"


def added_seeds(spec: Spec) -> list[int]:
    """Returns the seeds that the job has and its folder's finished run lacks, if that is all."""
    folder = spec.folder
    if not (folder.is_run and folder.is_finished):
        return []
    stored, asked = folder.require_config()["job"], spec.job[_SEEDS]
    if differences(stored | {_SEEDS: asked}, spec.job) or not {*stored[_SEEDS]} <= {*asked}:
        return []
    return [seed for seed in asked if seed not in stored[_SEEDS]]


def add_seeds(spec: Spec, stopper: Stopper) -> None:
    """Trains the added seeds as far as the run's own, and leaves the run ready to resume."""
    folder, seeds = spec.folder, added_seeds(spec)
    config = folder.require_config()
    apart = RunFolder(folder.path / f"seeds_{'_'.join(map(str, seeds))}"[:100])
    joined = RunFolder(apart.path / "joined")
    result = folder.result(TrainResult)
    if result and result.updates > spec.experiment.baseline.updates:
        raise UsageError(
            f"{folder.path} is at update {result.updates:,}, and its new seeds must train as far. "
            f"Pass {spell_argument('cap', result.updates)}."
        )
    with folder.claim(config["job"]):
        if not joined.is_finished:
            folder.require_saves()
            _train(spec, seeds, apart, stopper)
            shutil.rmtree(joined.path, ignore_errors=True)
            _join([folder, apart], joined, spec.names)
            joined.write_json("result.json", {})
        for name in (folder.checkpoints.name, folder.saves.name):
            if (joined.path / name).exists():
                shutil.rmtree(folder.path / name, ignore_errors=True)
                (joined.path / name).rename(folder.path / name)
        folder.begin(config | {"job": spec.job})
        shutil.rmtree(apart.path)


def _train(spec: Spec, seeds: Sequence[int], apart: RunFolder, stopper: Stopper) -> None:
    result = spec.folder.result(TrainResult)
    assert result
    say(f"Adding seeds {', '.join(map(str, seeds))} to {spec.folder.path}.")
    # A run that was extended has a checkpoint at each earlier end, which the new seeds need too.
    kept = checkpoints.Store(spec.folder.checkpoints).updates()
    ends = [at for at in kept if at != spec.experiment.next_checkpoint(at)]
    if spec.folder.pilots.exists() and not apart.path.exists():  # so that the doses are the same
        apart.begin(spec.folder.require_config() | {"job": {**spec.job, _SEEDS: seeds}})
        shutil.copytree(spec.folder.pilots, apart.pilots)
    for length in sorted({*ends, result.updates}):
        if length < max([0, *checkpoints.Store(apart.saves).updates()]):
            continue
        experiment = spec.experiment.override({_SEEDS: seeds, "baseline.updates": length})
        job = {**spec.job, _SEEDS: seeds}
        own = dataclasses.replace(spec, experiment=experiment, job=job, folder=apart)
        run_training(own, stopper)


def _join(parts: Sequence[RunFolder], joined: RunFolder, names: Sequence[Record]) -> None:
    stores = [checkpoints.Store(part.checkpoints) for part in parts]
    for update in sorted({update for store in stores for update in store.updates()}):
        # Where all of a part's seeds had stopped, its last weights fill their places.
        ats = [max((at for at in store.updates() if at <= update), default=0) for store in stores]
        found = [store.restore(at) for store, at in zip(stores, ats, strict=True) if at]
        order = [name for _, info in found for name in info["branches"]]
        present = [name for name in names if name in order]
        stacked = _stack([arrays for arrays, _ in found], order, present)
        checkpoints.Store(joined.checkpoints).save(update, stacked, {"branches": present})

    saves = [checkpoints.Store(part.saves) for part in parts]
    states, logs = zip(*(save.restore(save.updates()[-1]) for save in saves), strict=True)
    curves = [records for log in logs for records in log["records"]]
    order = [{key: records[0][key] for key in names[0]} for records in curves]
    log = {key: logs[0][key] + logs[1][key] for key in logs[0]}  # counts and seconds add up
    log["clock"] = max(each["clock"] for each in logs)
    log["records"] = [curves[order.index(name)] for name in names]
    checkpoints.Store(joined.saves).save(log["clock"], _stack(states, order, names), log)


def _stack(
    trees: Sequence[Mapping[str, Any]], order: Sequence[Record], names: Sequence[Record]
) -> Any:
    """Joins trees whose branches are `order`, and returns the branches `names`."""
    indices = [order.index(name) for name in names]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[indices], *trees)
