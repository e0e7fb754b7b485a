"""`branch_test`: trains treated and control branches from one stuck checkpoint."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax.api.results import BranchPoints, BranchTest, TrainRun, publish
from plateau_jax.engine.stopping import Stopper
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.report.progress import watcher
from plateau_jax.report.text import Preview
from plateau_jax.store.run_folder import PathLike
from plateau_jax.training import branch_points
from plateau_jax.training.branch_test import preview_test, run_test
from plateau_jax.training.branching import RunningTest
from plateau_jax.training.spec import Arms, Spec, specify_test, with_shorthands
from plateau_jax.training.start import Start

Checkpoint = Start | TrainRun | PathLike


def branch_test(
    checkpoint: Checkpoint | Sequence[Checkpoint] | None = None,
    arms: Arms = (),
    *,
    experiment: Experiment | PathLike | None = None,
    task: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    across: str = "orders",
    orders: int | None = None,
    first_order: int = 1,
    cap: int | None = None,
    retention: int | None = None,
    retention_floor: float | None = None,
    stop: str | None = None,
    out: PathLike | None = None,
    time_limit: float | str | None = None,
    tensorboard: bool = False,
    dry_run: bool = False,
) -> BranchTest | BranchPoints | Preview:
    """Tests whether fixes end a plateau sooner than leaving it alone.

    Every arm, and the control, trains on from the same checkpoint on the same data orders. The same
    call resumes the test, or returns its result if it has finished.

    Args:
        checkpoint: A checkpoint, a `train` run to pick one from, or either's name, as in
            `"runs/mqar:seed=2,update=750"`; the path of your own Orbax checkpoint; or a
            `pj.Start` of weights in memory. A list, or a name that ends as `update=500/1000`,
            tests from several checkpoints of one run. Across seeds, a `train` run or a list with
            one checkpoint for each seed. Default: a baseline is trained once and cached.
        arms: The fixes. Each is a name such as `"muon:lr=1e-3/3e-3"`, a lever, or a list of levers
            to apply together.
        experiment: An experiment, or a file that defines `experiment()`. Default: the
            checkpoint's, else the preset that `task` and `preset` name.
        task: A built-in task. Default: the only one that the arms fit, else `mqar`.
        preset: Its size. Default: `small`.
        settings: Changes to the experiment by dotted path, as in `{"evaluation.hold": 5}`.
        seeds: Those of the baseline, if one is trained. Default: `baseline.seeds`.
        across: `"seeds"` branches once from each stuck seed, to see whether a fix holds on others.
            With no checkpoint and no `seeds`, it trains as many as it takes to tell, up to 18.
        orders: How many data orders each arm runs on. Default: the fewest at which an arm can
            pass, which is 3 for one arm, 4 for up to 3 arms, and 5 for up to 12.
        first_order: The number of the first of them.
        cap: The most updates of treatment. Default: `test.cap`.
        retention: Updates of the retention check; 0 skips it. Default: `test.retention`.
        retention_floor: What a treated branch must end at. Default: `test.retention_floor`.
        stop: `"decided"` ends an arm once nothing can change its outcome. Default: `"finished"`.
        out: The run folder. Default: one under `runs/`, named by the arms and the settings.
        time_limit: When to save and stop: seconds, or text such as `"9m"`.
        tensorboard: Whether to write the curves under `tensorboard/` in the run folder too.
        dry_run: Whether only to time a few updates, and keep nothing.

    Returns:
        The finished test, with a verdict for each arm and branch point. For a dry run, the plan as
        text.

    Raises:
        UsageError: On bad input, before any training.
        Stopped: After saving, at the time limit or on SIGTERM.

    Examples:
        >>> import plateau_jax as pj
        >>> test = pj.branch_test(arms=["muon"])
        >>> [(verdict.arm, verdict.outcome) for verdict in test.verdicts]
        [('muon', 'pass')]
    """
    stopper = Stopper(time_limit)
    shorthands: dict[str, Any] = {
        "baseline.seeds": seeds,
        "test.cap": cap,
        "test.retention": retention,
    }
    shorthands |= {"test.retention_floor": retention_floor, "test.stop": stop}
    specify = functools.partial(
        specify_test,
        arms=arms,
        experiment=experiment,
        task=task,
        preset=preset,
        settings=with_shorthands(settings, shorthands),
        across=across,
        orders=orders,
        first_order=first_order,
    )

    def run(spec: Spec) -> None:
        run_test(spec, stopper, watcher(spec.folder, tensorboard), publish)

    named = list_named(checkpoint)
    if len(named) > 1 and across == "orders":
        specs = [specify([each], branch_points=len(named)) for each in named]
        folder, specs = branch_points.arrange(specs, out)
        if dry_run:
            plan = f"The time is for the first of {len(specs)} branch points."
            return preview_test(RunningTest(specs[0], stopper), plan)
        branch_points.run_each(folder, specs, run, publish)
        return BranchPoints(folder.path, specs[0].experiment)

    spec = specify(named, out=out)
    if dry_run:
        spec.folder.check(spec.job)
        return preview_test(RunningTest(spec, stopper))
    run(spec)
    return BranchTest(spec.folder.path, spec.experiment)


def list_named(checkpoint: Checkpoint | Sequence[Checkpoint] | None) -> list[Any]:
    """Returns each checkpoint or `train` run that the argument `checkpoint` names."""
    given: Sequence[Any] = checkpoint if isinstance(checkpoint, list | tuple) else [checkpoint]
    named = [one for each in given if each is not None for one in branch_points.expand(each)]
    return [each._catalogue() if isinstance(each, TrainRun) else each for each in named]
