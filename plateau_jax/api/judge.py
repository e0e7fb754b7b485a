"""`judge`: the branch test's verdict, on curves that any training loop logged. It needs no JAX."""

import hashlib
import pathlib
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from plateau_jax.api.results import Judgement, Run, publish
from plateau_jax.config import idle_additions
from plateau_jax.errors import UsageError, spell_argument
from plateau_jax.logs.branches import as_test
from plateau_jax.logs.options import LogOptions
from plateau_jax.logs.own_runs import stored_test, with_recorded_rules
from plateau_jax.logs.runs import LogSource, as_sources, read_logs
from plateau_jax.report.calls import call_of
from plateau_jax.report.reasons import with_reasons
from plateau_jax.store.provenance import provenance
from plateau_jax.store.run_folder import (
    PathLike,
    RunFolder,
    default_folder,
    fingerprint,
    without_home,
)
from plateau_jax.verdict.conclude import conclude
from plateau_jax.verdict.curves import Curve
from plateau_jax.verdict.results import Result


def judge(
    logs: Run[Any] | LogSource | Sequence[LogSource],
    *,
    metric: str | None = None,
    goal: float | None = None,
    threshold: float | None = None,
    step: str | None = None,
    control: str | None = None,
    name_pattern: str | None = None,
    pattern: str | None = None,
    percent: bool | None = None,
    branch_at: int | None = None,
    copy_level: float | None = None,
    hold: int | None = None,
    cap: int | None = None,
    retention: int | None = None,
    retention_from: int | None = None,
    retention_floor: float | None = None,
    out: PathLike | None = None,
) -> Judgement:
    """Judges each arm of a branch test that you ran yourself, from its logs.

    An argument that is left out is inferred, where the logs leave no doubt.

    Args:
        logs: Files, folders or pandas DataFrames, of curves or of takeoff times. Or the result
            of a test, which is judged again by its own rules, but for any that you change.
        metric: The column that decides takeoff: an accuracy, a loss or any other metric.
        goal: The metric's value once the task is learned. Default: 1 for an accuracy, and for
            any other metric the level that the runs settled at.
        threshold: The value that takeoff must pass. Default: midway from the stuck level to the
            goal.
        step: The column that counts updates.
        control: The control arm.
        name_pattern: A regular expression with the groups `arm` and `order`, for runs' names.
        pattern: For printed output that is not understood: a regular expression for a line, with a
            named group for each column.
        percent: Whether accuracies with no percent sign are in percent.
        branch_at: The logged step of the shared checkpoint.
        copy_level: The stuck level of an accuracy.
        hold: How many evaluations in a row make a takeoff. Default: 3.
        cap: Takeoffs count only for so many updates from the branch point.
        retention: The last so many updates of each log had the fix off.
        retention_from: In its place: the logged step after which every branch had the fix off.
        retention_floor: What a treated branch must end at. Default: an accuracy of 0.95, or for
            another metric 0.9 of the way to the goal.
        out: Where to write. Default: a folder under `runs/`. The same call writes it anew.

    Returns:
        The test, with a verdict for each arm.

    Raises:
        UsageError: If a file cannot be read, or leaves doubt.

    Examples:
        >>> import pandas as pd
        >>> import plateau_jax as pj
        >>> arms = ["control"] * 3 + ["fix"] * 3
        >>> takeoffs = [9000, 7500, 12_000, 1000, 2500, 1500]
        >>> table = pd.DataFrame({"arm": arms, "takeoff": takeoffs, "final": 0.99})
        >>> (verdict,) = pj.judge(table, retention_floor=0.95).verdicts
        >>> verdict.outcome, verdict.p_value
        ('pass', 0.05)
    """
    options = LogOptions(
        metric=metric,
        goal=goal,
        threshold=threshold,
        step=step,
        name_pattern=name_pattern,
        pattern=pattern,
        percent=percent,
        copy_level=copy_level,
        hold=hold,
        control=control,
        branch_at=branch_at,
        cap=cap,
        retention=retention,
        retention_from=retention_from,
        retention_floor=retention_floor,
    )
    if retention is not None and retention_from is not None:
        both = f"{spell_argument('retention')} and {spell_argument('retention_from')}"
        raise UsageError(f"Both {both} say where retention starts. Give one.")
    sources = as_sources(logs.path if isinstance(logs, Run) else logs)
    result, curves, doubtful = _conclude_logs(sources, options, drops_doubtful=False)
    if doubtful:
        without, _, _ = _conclude_logs(sources, options, drops_doubtful=True)
        if [v.outcome for v in without.verdicts] != [v.outcome for v in result.verdicts]:
            raise UsageError(
                f"The last line of {doubtful[0]} has no line break, so it may have been cut "
                "short, and it decides the verdict. Delete it, or if it is whole, end it with one."
            )
    folder, config = folder_for_logs("judge", sources, options, out)
    with folder.claim(config["job"]):
        folder.begin(config)
        folder.finish(result, curves, publish)
    return Judgement(folder.path)


def folder_for_logs(
    command: str,
    sources: Sequence[LogSource],
    options: LogOptions,
    out: PathLike | None,
    settings: Mapping[str, Any] | None = None,
    **more: Any,
) -> tuple[RunFolder, dict[str, Any]]:
    """Returns the folder for a command on logs, and its `config.json`. `more` joins the job."""
    paths = [
        pathlib.Path("DataFrame" if isinstance(s, pd.DataFrame) else s).expanduser()
        for s in sources
    ]
    # A hash, since the folder may be shared and a full path is the user's own affair.
    job: dict[str, Any] = {
        "kind": command,
        "inputs": fingerprint({"paths": [str(path.resolve()) for path in paths]}),
    }
    idle = idle_additions(options)
    job |= {name: value for name, value in vars(options).items() if name not in idle} | more
    arguments = vars(options) | {name: value for name, value in more.items() if "." not in name}
    named = {"logs" if command == "judge" else "run": sources if sources[1:] else sources[0]}
    title = f"{paths[0]} and {len(paths) - 1} more" if len(paths) > 1 else str(paths[0])
    config = provenance(call_of(command, **named, **arguments, settings=settings))
    config |= {"title": without_home(title), "job": job, "takeoff_kind": None}
    if out is None:
        prefix = "verdict" if command == "judge" else "diagnosis"
        frames = [pickle.dumps(source) for source in sources if isinstance(source, pd.DataFrame)]
        contents = [hashlib.sha256(frame).hexdigest() for frame in frames]
        out = default_folder(f"{prefix}-{paths[0].resolve().stem}", job | {"frames": contents})
    return RunFolder(out), config


def _conclude_logs(
    sources: Sequence[LogSource], options: LogOptions, *, drops_doubtful: bool
) -> tuple[Result, list[Curve], Sequence[str]]:
    """Returns the result, the curves, and the files whose last line may have been cut short."""
    source = stored_test(sources, options)
    doubtful: Sequence[str] = ()
    if source is None:
        logs = read_logs(sources, options, drops_doubtful=drops_doubtful)
        source = as_test(logs, with_recorded_rules(options, logs, is_test=True))
        doubtful = [file for file, log in logs.files.items() if log.may_be_cut]
    return with_reasons(conclude(source)), list(source.curves.values()), doubtful
