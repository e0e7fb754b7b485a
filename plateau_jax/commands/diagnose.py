"""The way in to a diagnosis. Logs need no JAX, so neither kind is imported before it is wanted."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from plateau_jax.commands.runs import Diagnosis, Run
from plateau_jax.errors import UsageError
from plateau_jax.logs.reader import LogOptions
from plateau_jax.store.run_folder import PathLike, RunFolder

if TYPE_CHECKING:
    from plateau_jax.commands.catalogue import Checkpoint
    from plateau_jax.experiment import Experiment
    from plateau_jax.logs.reader import Source


def diagnose(
    run: Run | Checkpoint | Source | Sequence[Source],
    *,
    arm: str | None = None,
    experiment: Experiment | PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    metric: str | None = None,
    step: str | None = None,
    name_pattern: str | None = None,
    percent: bool | None = None,
    copy_level: float | None = None,
    hold: int | None = None,
) -> Diagnosis:
    """Reads a run's curves and checkpoints. It trains nothing, and leaves the run as it is.

    Args:
        run: A `train` run, finished or not, or a finished test, or either's folder. A checkpoint,
            or a name such as `"runs/mqar:seed=2,update=1500"`, stands for that seed as it stood
            then. `"runs/test:order=1"` picks among a test's branches. Or logs, as for `judge`.
        arm: Only the seeds or branches with this label.
        experiment: The run's experiment or its file. The reads need it if it has code of yours.
        settings: Changes to the thresholds `plateau.*` and `reads.*`, as in `{"reads.ready": 2}`.
        out: Where to write. Default: a folder under `runs/`. The same call writes it anew.
        metric, step, name_pattern, percent, copy_level, hold: For logs, as for `judge`.

    Raises:
        UsageError: On bad input.
    """
    options = LogOptions(metric, step, name_pattern, percent, copy_level, hold)
    if are_logs(run):
        from plateau_jax.commands.diagnose_logs import diagnose_logs

        if experiment is not None:
            raise UsageError(
                f"{run} is no run folder, so an experiment has nothing to read. For logs, leave it "
                "out. For your own checkpoint, run launch.branch_test from it, with --arm=placebo "
                "--cap=1 --retention=0, and diagnose that test."
            )
        return diagnose_logs(run, arm, options, settings or {}, out)
    if given := [name for name, value in vars(options).items() if value is not None]:
        raise UsageError(f"--{given[0]} is for logs, and a run folder needs none. Leave it out.")
    from plateau_jax.commands.diagnose_run import diagnose_run

    chosen: Any = run
    return diagnose_run(chosen, arm, experiment, settings or {}, out)


def are_logs(given: Any) -> bool:
    """Whether this is anything but a run of ours, or a name within one."""
    if not isinstance(given, str | os.PathLike):
        return isinstance(given, list | tuple) or hasattr(given, "columns")
    path = pathlib.Path(given).expanduser()
    if not path.exists():
        return path.suffix[1:].isalpha()  # a missing file
    run = path.parent.parent if path.parent.name == "checkpoints" else path
    return not RunFolder(run).is_run
