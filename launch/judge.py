"""Gives the branch test's verdict for curves that any training loop logged.

python -m launch.judge curves.csv --copy_level=0.1
python -m launch.judge wandb_export.csv --control=adamw --branch_at=5500
python -m launch.judge lightning_logs/ --metric=val_acc --retention_from=9000
python -m launch.judge losses.csv --goal=0.1

A flag that is left out is inferred, where the files leave no doubt.
"""

from launch import _command, _logs
from plateau_jax.errors import UsageError

CONTROL = _command.text("control", None, "The control arm. Default: control or baseline.")
_NUMBERS = [
    _command.text(name, None, text)
    for name, text in {
        "branch_at": "The logged step of the shared checkpoint.",
        "cap": "Takeoffs count only for so many updates from the branch point.",
        "retention": "The last so many updates of each log had the fix off.",
        "retention_from": "The logged step after which every branch had the fix off.",
        "retention_floor": "What a treated branch must end at. Default: an accuracy of 0.95, or "
        "for another metric 0.9 of the way to the goal.",
    }.items()
]


def main(*logs: str) -> None:
    if not logs:
        raise UsageError("Name the logs to judge, as in: python -m launch.judge curves.csv")
    import plateau_jax as pj

    numbers = {flag.name: _command.number(flag) for flag in _NUMBERS}
    print(pj.judge(logs, control=CONTROL.value, **numbers, **_logs.options()))


if __name__ == "__main__":
    _command.run(main, takes_arguments=True)
