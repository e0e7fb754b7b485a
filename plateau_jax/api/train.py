"""`train`: trains seeds from scratch, side by side, and keeps checkpoints to branch from."""

from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax.api.results import TrainRun, publish
from plateau_jax.engine.stopping import Stopper
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.report.progress import watcher
from plateau_jax.report.text import Preview
from plateau_jax.store.run_folder import PathLike
from plateau_jax.training.from_scratch import preview_training, run_training
from plateau_jax.training.more_seeds import add_seeds, added_seeds
from plateau_jax.training.spec import Arms, specify_training, with_shorthands


def train(
    experiment: Experiment | PathLike | None = None,
    *,
    arms: Arms = (),
    task: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    cap: int | None = None,
    early_check: Sequence[Any] | None = None,
    out: PathLike | None = None,
    time_limit: float | str | None = None,
    tensorboard: bool = False,
    dry_run: bool = False,
) -> TrainRun | Preview:
    """Trains several seeds from scratch in one program, and keeps their checkpoints.

    The same call resumes the run, or returns its result if it has finished.

    Args:
        experiment: An experiment, or a file that defines `experiment()`. Default: the preset that
            `task` and `preset` name.
        arms: Recipes to train beside the control, on the same seeds, with their levers always on.
        task: A built-in task. Default: the only one that the arms fit, else `mqar`.
        preset: Its size. Default: `small`.
        settings: Changes to the experiment by dotted path, as in `{"model.width": 64}`.
        seeds: Each sets the initial weights and the rows. Default: `baseline.seeds`. To add seeds
            to a finished run, list its own and the new ones, and name its folder as `out`.
        cap: How many updates, takeoff or not. Default: `baseline.updates`. A larger one extends
            an earlier run in the same folder.
        early_check: A metric, a floor and an update, as in `("verbatim_accuracy", 0.9, 10_000)`.
            A seed that has not reached the floor by that update stops there.
        out: The run folder. Default: one under `runs/`, named by the settings.
        time_limit: When to save and stop: seconds, or text such as `"9m"`.
        tensorboard: Whether to write the curves under `tensorboard/` in the run folder too.
        dry_run: Whether only to time a few updates, and keep nothing.

    Returns:
        The finished run. For a dry run, the plan as text.

    Raises:
        UsageError: On bad input, before any training.
        Stopped: After saving, at the time limit or on SIGTERM.

    Examples:
        >>> import plateau_jax as pj
        >>> run = pj.train(task="mqar", seeds=[1], cap=1000)
        >>> run.plateau_checkpoint().state
        'on_plateau'
    """
    stopper = Stopper(time_limit)
    spec = specify_training(
        experiment,
        arms,
        task=task,
        preset=preset,
        settings=with_shorthands(settings, {"baseline.seeds": seeds, "baseline.updates": cap}),
        early_check=early_check,
        out=out,
    )
    if dry_run:
        if not added_seeds(spec):
            spec.folder.check(spec.job)
        return preview_training(spec)
    if added_seeds(spec):
        add_seeds(spec, stopper)
    run_training(spec, stopper, watcher(spec.folder, tensorboard), publish=publish)
    return TrainRun(spec.folder.path, spec.experiment)
