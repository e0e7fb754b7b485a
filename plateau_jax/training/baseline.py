"""The baseline of a test that names no checkpoint: trained once, and shared through the cache."""

import contextlib
import pathlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import filelock

from plateau_jax import devices
from plateau_jax.diagnosis.seeds import TrainResult
from plateau_jax.engine import checkpoints
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import Damaged, UsageError, spell_argument, spell_command, spell_setting
from plateau_jax.experiments import presets
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.report.progress import say
from plateau_jax.store.run_folder import fingerprint
from plateau_jax.training import jobs
from plateau_jax.training.catalogue import Catalogue
from plateau_jax.training.from_scratch import checksum_of, run_training
from plateau_jax.training.spec import Spec, specify_training
from plateau_jax.training.start import Start

_T = TypeVar("_T")
# The last release that changed how a baseline trains, rounding aside. Later ones share its cache.
_RULE = {"plateau_jax": "0.1.0"}


def with_baseline(
    test: Spec,
    stopper: Stopper,
    read: Callable[[Catalogue], _T],
    seeds: Sequence[int] = (),
    meanwhile: Callable[[], None] = lambda: None,
) -> _T:
    """Trains the baseline unless the cache has it, and holds it while `read` takes its weights.

    A test across seeds names the `seeds`, and may ask for several baselines. If there is training
    to do, `meanwhile` is called first, to begin work that can overlap with it.
    """
    experiment = test.experiment.override({"baseline.seeds": seeds}) if seeds else test.experiment
    length = experiment.next_checkpoint(experiment.baseline.branch_at)
    out = test.folder.own_baseline / (f"from_seed_{seeds[0]}" if seeds else "")
    if presets.task_flag(experiment) in presets.TASKS:  # no user's code or rows, so it is shared
        key = fingerprint({**specify_training(experiment).job, **jobs.platform(), **_RULE})
        out = devices.cache_folder() / "baselines" / f"{experiment.task.name}-{key}"
    settings = {"baseline.updates": max([length, *test.borrowed])}
    baseline = specify_training(experiment, settings=settings, out=out)
    branches = (len(test.arms) + 1) * len(test.orders or seeds)
    test_updates = branches * (experiment.test.cap + experiment.test.retention)

    def train_and_read() -> _T:
        if not baseline.folder.is_finished:
            meanwhile()
        run_training(baseline, stopper, test_updates=test_updates)
        # The cache may hold a longer run. What came after the branch point must not sway a choice.
        return read(Catalogue(out, experiment, until=length, preferred=length))

    say(f"Baseline: {out}")
    with _holding(out, stopper):
        try:
            _require_whole(baseline)
            return train_and_read()
        except Damaged as error:
            say(f"Warning: the baseline will be trained again. {str(error).partition('. ')[0]}.")
            if not out.is_relative_to(devices.cache_folder()):
                shutil.copytree(out, out.with_suffix(".damaged"), dirs_exist_ok=True)
            shutil.rmtree(out)
            return train_and_read()


@contextlib.contextmanager
def _holding(entry: pathlib.Path, stopper: Stopper) -> Iterator[None]:
    """Waits for the lock on a cache entry. It lies beside the entry, to outlast a rebuild."""
    path = entry.with_name(f".{entry.name}.lock")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        if not entry.is_relative_to(devices.cache_folder()):
            raise
        raise UsageError(
            f"The cache of baselines cannot be written ({error}). Set PLATEAU_JAX_CACHE to a "
            "folder that can."
        ) from error
    lock = filelock.FileLock(path)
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
        is_cached = folder.path.is_relative_to(devices.cache_folder())  # so nobody's work
        if is_cached and (not result or result.updates < baseline.experiment.baseline.updates):
            folder.require_saves()
    except UsageError as error:  # the entry's name is its job's hash, so it can hold no other
        raise Damaged(str(error)) from None
    if result and result.metrics not in (None, checksum_of(curves)):
        raise Damaged(f"{folder.path / 'metrics.jsonl'} is damaged: its checksum does not match")
    evaluated = {update for curve in curves for update in curve.updates.tolist()}
    kept = checkpoints.Store(folder.checkpoints).updates()
    for update in evaluated.difference([0, *kept]):
        if update == baseline.experiment.next_checkpoint(update):
            raise Damaged(f"The checkpoint {folder.checkpoints / str(update)} is missing")


def choose_start(catalogue: Catalogue, experiment: Experiment) -> Start:
    """Returns a baseline's checkpoint on the plateau, or says what to do about having none."""
    length = experiment.next_checkpoint(experiment.baseline.branch_at)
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
