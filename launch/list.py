"""Lists every verdict under a folder, newest first.

python -m launch.list
python -m launch.list runs/screen
"""

from launch import _command
from plateau_jax.errors import UsageError


def main(folder: str = "runs", *others: str) -> None:
    if others:
        raise UsageError("Name one folder, as in: python -m launch.list runs")
    import plateau_jax as pj
    from plateau_jax.report.summary import list_verdicts

    print(list_verdicts(pj.runs(folder).to_dict("records"), folder))


if __name__ == "__main__":
    _command.run(main, takes_arguments=True)
