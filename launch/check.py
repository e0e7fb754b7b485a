"""Checks your own task, model and levers before a long run, and lists what they unlock.

python -m launch.check --experiment=my_experiment.py
python -m launch.check --task=rows.npz
"""

from launch import _command
from plateau_jax.errors import UsageError

EXPERIMENT = _command.text("experiment", None, "A file that defines experiment().")
TASK = _command.text("task", None, "Or a .npz file of rows.")
ARM = _command.repeated("arm", "Arms to try. Default: the levers of the file.")


def main() -> None:
    if (EXPERIMENT.value is None) == (TASK.value is None):
        raise UsageError("Name what to check: either --experiment=FILE.py or --task=FILE.npz.")
    import plateau_jax as pj

    pj.setup()
    print(pj.check(EXPERIMENT.value or pj.preset(str(TASK.value)), ARM.value))


if __name__ == "__main__":
    _command.run(main)
