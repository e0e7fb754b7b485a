"""The baseline of a test that names no checkpoint: trained once, shared, and rebuilt if damaged."""

import contextlib
import pathlib
import shutil
from collections.abc import Callable, Iterator
from typing import TypeVar

import filelock

from plateau_jax import devices
from plateau_jax.analysis.seeds import TrainResult
from plateau_jax.commands import jobs, presets
from plateau_jax.commands.spec import Spec, specify_training
from plateau_jax.commands.start import Catalogue, Start
from plateau_jax.commands.train import checksum_of, run_training
from plateau_jax.engine import checkpoints
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import Damaged, UsageError, spell_argument, spell_command, spell_setting
from plateau_jax.experiment import Experiment
from plateau_jax.report.progress import say
from plateau_jax.store.run_folder import fingerprint

_T = TypeVar("_T")
# The last release that changed how a baseline trains, rounding aside. Later ones share its cache.
_RULE = {"plateau_jax": "0.1.0"}


def with_baseline(test: Spec, stopper: Stopper, read: Callable[[Start], _T]) -> _T:
    """Trains the baseline unless the cache has it, and holds it while `read` takes its weights."""
    experiment = test.experiment
    length = experiment.next_checkpoint(experiment.baseline.branch_at)
    out = test.folder.own_baseline
    if presets.task_flag(experiment) in presets.TASKS:  # no user's code or rows, so it is shared
        key = fingerprint({**specify_training(experiment).job, **jobs.platform(), **_RULE})
        out = devices.cache_folder() / "baselines" / f"{experiment.task.name}-{key}"
    settings = {"baseline.updates": max([length, *test.borrowed])}
    baseline = specify_training(experiment, settings=settings, out=out)
    test_updates = len(test.branches) * (experiment.test.cap + experiment.test.retention)

    def train_and_read() -> _T:
        run_training(baseline, stopper, test_updates=test_updates)
        return read(_choose(out, experiment, length))

    say(f"Baseline: {out}")
    with _holding(out, stopper):
        try:
            _require_whole(baseline)
            return train_and_read()
        except Damaged as error:
            say(f"Warning: the baseline will be trained again. {str(error).partition('. ')[0]}.")
            shutil.rmtree(out)
            return train_and_read()


@contextlib.contextmanager
def _holding(entry: pathlib.Path, stopper: Stopper) -> Iterator[None]:
    """Waits for the lock on a cache entry. It lies beside the entry, to outlast a rebuild."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(entry.with_name(f".{entry.name}.lock"))
    has_waited = False
    while not lock.is_locked:
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            if stopper.should_stop(1):
                stopper.stop(f"while another job trained {entry}")
            if not has_waited:
                say("Baseline: another job is training it. Waiting.")
            has_waited = True
    try:
        yield
    finally:
        lock.release()


def _require_whole(baseline: Spec) -> None:
    """Finds damage that would not stop a test, but might change which checkpoint it takes."""
    folder = baseline.folder
    try:
        folder.check(baseline.job)
        curves = folder.curves()
        result = folder.result(TrainResult)
    except UsageError as error:  # the entry's name is its job's hash, so it can hold no other
        raise Damaged(str(error)) from None
    if result and result.metrics not in (None, checksum_of(curves)):
        raise Damaged(f"{folder.path / 'metrics.jsonl'} is damaged: its checksum does not match")
    evaluated = {update for curve in curves for update in curve.updates.tolist()}
    kept = checkpoints.Store(folder.checkpoints).updates()
    for update in evaluated.difference([0, *kept]):
        if update == baseline.experiment.next_checkpoint(update):
            raise Damaged(f"The checkpoint {folder.checkpoints / str(update)} is missing")


def _choose(run: pathlib.Path, experiment: Experiment, length: int) -> Start:
    # The cache may hold a longer run. What came after the branch point must not sway the choice.
    catalogue = Catalogue(run, experiment, until=length, preferred=length)
    start = catalogue.on_plateau()
    if start:
        return start
    seeds = experiment.baseline.seeds
    others = [max(seeds) + 1 + index for index in range(max(3, len(seeds)))]
    raise UsageError(
        f"{catalogue.why_none()}\nRepeat the command with other seeds, "
        f"{spell_argument('seeds', others)}, or with a longer baseline, "
        f"{spell_setting('baseline.branch_at', 2 * length)}. If it took off, or memorises, see its "
        f"curves with {spell_command('diagnose')}, and name a checkpoint."
    )
