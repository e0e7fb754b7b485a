"""Redraws a run's report. Given many runs, such as a job array's, pools and tabulates them.

python -m launch.report runs/reuse_words
python -m launch.report runs/screen/test_* --out=runs/screen/report
"""

import os

from launch import _command
from plateau_jax.errors import UsageError

OUT = _command.text(
    "out", None, "Where to write. Default: one run's own folder, or for many, one under runs/."
)


def main(*runs: str) -> None:
    if not runs:
        raise UsageError(
            "Name the runs to report, as in: python -m launch.report runs/screen/test_*"
        )
    import plateau_jax as pj

    if len(runs) == 1 and OUT.value is None:
        run = pj.load(runs[0])
        if os.access(run.path, os.W_OK):  # someone else's run is only printed
            run.redraw()
        print(run)
    else:
        print(pj.pool(runs, out=OUT.value))


if __name__ == "__main__":
    _command.run(main, takes_arguments=True)
