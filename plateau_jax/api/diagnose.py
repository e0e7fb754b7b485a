"""`diagnose`: says whether a run is on the plateau. Only a run of ours needs JAX."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from plateau_jax.api.results import Diagnosis, LoopTest, Run
from plateau_jax.errors import UsageError, spell_argument, spell_command
from plateau_jax.store.run_folder import PathLike, RunFolder

if TYPE_CHECKING:
    from plateau_jax.experiments.experiment import Experiment
    from plateau_jax.logs.runs import LogSource
    from plateau_jax.training.start import Start


def diagnose(
    run: Run[Any] | Start | LogSource | Sequence[LogSource],
    *,
    arm: str | None = None,
    experiment: Experiment | PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    metric: str | None = None,
    goal: float | None = None,
    threshold: float | None = None,
    step: str | None = None,
    name_pattern: str | None = None,
    pattern: str | None = None,
    percent: bool | None = None,
    copy_level: float | None = None,
    hold: int | None = None,
) -> Diagnosis:
    """Says whether a run is on the plateau, which half of the lookup is slow, and what to try.

    It trains nothing, and leaves the run as it is.

    Args:
        run: A `train` run, finished or not, or a finished test, or either's folder. A checkpoint,
            or a name such as `"runs/mqar:seed=2,update=1500"`, stands for that seed as it stood
            then. `"runs/test:order=1"` picks among a test's branches. Or logs, as for `judge`.
        arm: Only the seeds or branches with this label.
        experiment: The run's experiment or its file. The reads need it if it has code of yours.
        settings: Changes to the thresholds `plateau.*` and `reads.*`, as in `{"reads.ready": 2}`.
        out: Where to write. Default: a folder under `runs/`. The same call writes it anew.
        metric: For logs: the column that decides takeoff: an accuracy, a loss or any other.
        goal: For logs: its value once the task is learned. Default: 1 for an accuracy. Without
            one, a flat loss may be stuck or converged.
        threshold: For logs: the value that takeoff must pass. Default: midway to the goal.
        step: For logs: the column that counts updates.
        name_pattern: For logs: a regular expression with the groups `arm` and `order`.
        pattern: For printed output that is not understood: a regular expression for a line, with a
            named group for each column.
        percent: For logs: whether accuracies with no percent sign are in percent.
        copy_level: For logs: the stuck accuracy. Default: that at which each curve stalls.
        hold: For logs: how many evaluations in a row make a takeoff. Default: 3.

    Returns:
        The diagnosis, with a state for each seed, branch or logged run.

    Raises:
        UsageError: On bad input.

    Examples:
        >>> import pandas as pd
        >>> import plateau_jax as pj
        >>> loss = [5.5, 5.1, 4.86, 4.85, 4.86, 4.84]
        >>> log = pd.DataFrame({"step": range(0, 600, 100), "loss": loss, "accuracy": 0.1})
        >>> pj.diagnose(log, copy_level=0.1).details.diagnoses[0].state
        'on_plateau'
    """
    for_logs = {
        "metric": metric,
        "goal": goal,
        "threshold": threshold,
        "step": step,
        "name_pattern": name_pattern,
        "pattern": pattern,
        "percent": percent,
        "copy_level": copy_level,
        "hold": hold,
    }
    if isinstance(run, LoopTest):
        run = run.path
    if are_logs(run):
        if experiment is not None:
            smoke = [spell_argument(*pair) for pair in (("arms", "placebo"), ("cap", 1))]
            raise UsageError(
                f"{run} is no run folder, so an experiment has nothing to read. For logs, leave it "
                f"out. For your own checkpoint, run {spell_command('branch_test')} from it, with "
                f"{' '.join(smoke)} {spell_argument('retention', 0)}, and diagnose that test."
            )
        from plateau_jax.api.diagnose_logs import diagnose_logs

        return diagnose_logs(run, arm, for_logs, settings or {}, out)
    for name, value in for_logs.items():
        if value is not None:
            option = spell_argument(name)
            raise UsageError(f"{option} is for logs, and a run folder needs none. Leave it out.")
    from plateau_jax.api.diagnose_run import diagnose_run

    return diagnose_run(run, arm, experiment, settings or {}, out)


def are_logs(given: Any) -> bool:
    """Says whether this is anything but a run of our engine or commands, or a name in one."""
    if not isinstance(given, str | os.PathLike):
        return isinstance(given, list | tuple) or hasattr(given, "columns")
    path = pathlib.Path(given).expanduser()
    if not path.exists():
        return path.suffix[1:].isalpha()  # a missing file
    run = path.parent.parent if path.parent.name == "checkpoints" else path
    return not RunFolder(run).is_run or RunFolder(run).kind == "branch_loop"
