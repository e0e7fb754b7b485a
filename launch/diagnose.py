"""Says whether a run is on the plateau, which half of the lookup is slow, and what to try.

python -m launch.diagnose runs/mqar
python -m launch.diagnose runs/mqar:seed=2,update=1500
python -m launch.diagnose runs/a_branch_test:order=1 --arm=muon
python -m launch.diagnose curves.csv --copy_level=0.1
python -m launch.diagnose lightning_logs/ --metric=val_loss --goal=0.1
"""

from launch import _command, _logs
from plateau_jax.errors import UsageError

ARM = _command.text("arm", None, "Only the seeds or branches with this label.")
EXPERIMENT = _command.text(
    "experiment", None, "The file that the run was trained with, if any. The reads need it."
)
SET = _command.repeated(
    "set",
    "PATH=VALUE for a threshold of plateau.* or reads.*, as in reads.ready=2. Repeatable.",
)


def main(*paths: str) -> None:
    if not paths:
        raise UsageError("Name the run to diagnose, as in: python -m launch.diagnose runs/mqar")
    import plateau_jax as pj
    from plateau_jax.api.diagnose import are_logs

    run = paths if paths[1:] else paths[0]
    if not are_logs(run):
        pj.setup()
    settings = _command.settings(SET, {})
    print(
        pj.diagnose(
            run, arm=ARM.value, experiment=EXPERIMENT.value, settings=settings, **_logs.options()
        )
    )


if __name__ == "__main__":
    _command.run(main, takes_arguments=True)
