"""The flags of the commands that train. It imports no JAX."""

import shlex
import sys
from collections.abc import Callable

from absl import flags

from launch import _command
from plateau_jax.errors import UsageError

TASK = flags.DEFINE_string(
    "task",
    None,
    "mqar, graded, zoology_mqar or a .npz file of rows. Default: the checkpoint's, else the only "
    "task that the arms fit, else mqar.",
)
EXPERIMENT = flags.DEFINE_string(
    "experiment", None, "A file whose experiment() gives your own task, model and optimizer."
)
ARM = flags.DEFINE_multi_string(
    "arm",
    [],
    "NAME[:KEY=VALUE,...], as in repeats or muon:lr=1e-3. Repeatable. + joins levers into one arm, "
    "and / lists doses. The control is always added. --arm=help lists the arms.",
)
PRESET = flags.DEFINE_string("preset", None, "small (the default) or paper, the post's size.")
SEEDS = flags.DEFINE_string("seeds", None, "The seeds to train from scratch, as in 1,2,3.")
SET = flags.DEFINE_multi_string(
    "set", [], "PATH=VALUE for any setting, as in model.width=64. Repeatable. --dry_run lists them."
)
OUT = flags.DEFINE_string(
    "out", None, "The run folder, which the same command resumes. Default: one under runs/."
)
TIME_LIMIT = flags.DEFINE_string(
    "time_limit", None, "Save and stop in this time, as in 9m, with exit status 75."
)
TENSORBOARD = flags.DEFINE_bool(
    "tensorboard", False, "Also write the curves for TensorBoard, under the run's tensorboard/."
)
DRY_RUN = flags.DEFINE_bool(
    "dry_run", False, "Print the settings, the plan, and its time and memory. Train nothing."
)


def suggest_paper_size(preset: str | None) -> None:
    """On a GPU the default preset is far below what the machine can do."""
    from plateau_jax import devices

    if preset == "small" and not (PRESET.value or EXPERIMENT.value) and not devices.is_cpu():
        module = getattr(sys.modules["__main__"].__spec__, "name", "launch")
        command = shlex.join(["python", "-m", module, *sys.argv[1:], "--preset=paper"])
        print(f"For the post's size, run: {command}", file=sys.stderr)


def run(main: Callable[[], None]) -> None:
    """Runs `main`, unless --arm=help asks for the list of arms."""

    def main_or_help() -> None:
        if EXPERIMENT.value is not None and (TASK.value or PRESET.value):
            raise UsageError("--experiment gives the task and its size. Drop --task and --preset.")
        if "help" not in ARM.value:
            return main()
        from plateau_jax.arm_help import arm_help

        print(arm_help(TASK.value, PRESET.value or "small", EXPERIMENT.value))

    _command.run(main_or_help)
