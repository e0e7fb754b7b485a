"""The baseline of a test that names no checkpoint: trained once, shared, and rebuilt if damaged."""

import contextlib
import pathlib
import shutil
from collections.abc import Callable, Iterator
from typing import TypeVar

import filelock

from plateau_jax import devices
from plateau_jax.commands import presets, recording
from plateau_jax.commands.catalogue import Catalogue, Checkpoint
from plateau_jax.commands.spec import Plan
from plateau_jax.commands.train import Training
from plateau_jax.engine import checkpoints
from plateau_jax.engine.stopping import Stopper
from plateau_jax.errors import Damaged, UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.report.progress import say
from plateau_jax.store.run_folder import fingerprint

_T = TypeVar("_T")
# The last release that changed how a baseline trains, rounding aside. Later ones share its cache.
_RULE = {"plateau_jax": "0.1.0"}


def with_baseline(plan: Plan, stopper: Stopper, read: Callable[[Checkpoint], _T]) -> _T:
    """Trains the baseline unless the cache has it, and holds it while `read` takes its weights."""
    experiment, test = plan.experiment, plan.experiment.test
    length, out = (
        experiment.next_checkpoint(experiment.baseline.branch_at),
        plan.folder.own_baseline,
    )
    if presets.task_flag(experiment) in presets.TASKS:
        key = fingerprint(Training(experiment).job | recording.platform() | _RULE)
        out = devices.cache_folder() / "baselines" / f"{experiment.task.name}-{key}"
    training = Training(experiment, cap=max([length, *plan.borrowed]), out=out)

    def train_and_read() -> _T:
        training.run(stopper, test_updates=len(plan.branches) * (test.cap + test.retention))
        return read(_choose(out, experiment, length))

    say(f"Baseline: {out}")
    with _holding(out, stopper):
        try:
            _require_whole(training)
            return train_and_read()
        except Damaged as error:
            say(f"Warning: the baseline will be trained again. {str(error).partition('. ')[0]}.")
            shutil.rmtree(out)
            return train_and_read()


@contextlib.contextmanager
def _holding(entry: pathlib.Path, stopper: Stopper) -> Iterator[None]:
    """The lock lies beside the entry, so that it outlasts a rebuild."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock, has_waited = filelock.FileLock(entry.with_name(f".{entry.name}.lock")), False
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


def _require_whole(training: Training) -> None:
    """Damage that would not stop a test, and might change which checkpoint it takes."""
    folder = training.folder
    try:
        folder.check(training.job)
        records, result = folder.records(), folder.result()
    except UsageError as error:  # the entry's name is its job's hash, so it can hold no other
        raise Damaged(str(error)) from None
    digest = fingerprint({"records": records})
    if result and result.get("metrics", digest) != digest:
        raise Damaged(f"{folder.path / 'metrics.jsonl'} is damaged: its checksum does not match")
    updates = {record["update"] for record in records} - {0}
    kept = checkpoints.Store(folder.checkpoints).updates()
    for update in updates.difference(kept):
        if update == training.experiment.next_checkpoint(update):
            raise Damaged(f"The checkpoint {folder.checkpoints / str(update)} is missing")


def _choose(run: pathlib.Path, experiment: Experiment, length: int) -> Checkpoint:
    # The cache may hold a longer run. What came after the branch point must not sway the choice.
    catalogue = Catalogue(run, experiment, until=length, preferred=length)
    if checkpoint := catalogue.on_plateau():
        return checkpoint
    seeds = experiment.baseline.seeds
    others = ",".join(str(max(seeds) + 1 + index) for index in range(max(3, len(seeds))))
    raise UsageError(
        f"{catalogue.findings()}\nRepeat the command with other seeds, --seeds={others}, "
        f"or with a longer baseline, --set=baseline.branch_at={2 * length}. If it took off, or "
        "memorises, see its curves with launch.diagnose, and name a checkpoint."
    )
