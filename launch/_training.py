"""The flags of the commands that train one experiment. It imports no JAX."""

from collections.abc import Callable
from typing import Any

from launch import _command, _job
from plateau_jax.errors import UsageError

TASK = _command.text(
    "task",
    None,
    "mqar, graded, zoology_mqar or a .npz file of rows. Default: the checkpoint's, else the only "
    "task that the arms fit, else mqar.",
)
EXPERIMENT = _command.text(
    "experiment", None, "A file whose experiment() gives your own task, model and optimizer."
)
ARM = _command.repeated(
    "arm",
    "NAME[:KEY=VALUE,...], as in repeats or muon:lr=1e-3. Repeatable. + joins levers into one arm, "
    "and / lists doses. The control is always added. --arm=help lists the arms.",
)
TENSORBOARD = _command.switch(
    "tensorboard", False, "Also write the curves for TensorBoard, under the run's tensorboard/."
)


def options() -> dict[str, Any]:
    """Returns the flags that `train` and `branch_test` share, as keyword arguments."""
    return _job.options() | {
        "arms": ARM.value,
        "experiment": EXPERIMENT.value,
        "task": TASK.value,
        "preset": _job.PRESET.value,
        "tensorboard": TENSORBOARD.value,
    }


def run(main: Callable[[], None]) -> None:
    """Runs `main`, unless --arm=help asks for the list of arms."""

    def main_or_help() -> None:
        if EXPERIMENT.value is not None and (TASK.value or _job.PRESET.value):
            raise UsageError("--experiment gives the task and its size. Drop --task and --preset.")
        if "help" not in ARM.value:
            return main()
        from plateau_jax.experiments import presets
        from plateau_jax.levers.arms import arm_help
        from plateau_jax.training.sources import open_experiment

        tasks = [TASK.value] if TASK.value else presets.POSTS_TASKS
        if EXPERIMENT.value:
            return print(arm_help([open_experiment(EXPERIMENT.value)]))
        print(arm_help([presets.preset(task, _job.PRESET.value or "small") for task in tasks]))

    _command.run(main_or_help)
