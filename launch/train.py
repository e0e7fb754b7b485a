"""Trains seeds side by side from scratch, and keeps checkpoints to branch from.

python -m launch.train --task=mqar --seeds=1,2,3 --out=runs/mqar
python -m launch.train --arm=mastery_gate --arm=muon
"""

from absl import flags

from launch import _command, _job, _training
from plateau_jax.config import parse_value

CAP = flags.DEFINE_string(
    "cap", None, "How many updates, takeoff or not. A larger one extends the run in --out."
)
EARLY_CHECK = flags.DEFINE_string(
    "early_check",
    None,
    "METRIC,FLOOR,UPDATE, as in verbatim_accuracy,0.9,10000. A seed that has not reached the floor "
    "by that update stops there.",
)


def main() -> None:
    import plateau_jax as pj
    from plateau_jax.commands.arms import default_task, read_arms
    from plateau_jax.commands.experiments import open_experiment
    from plateau_jax.commands.train import Training
    from plateau_jax.engine.stopping import Stopper
    from plateau_jax.levers.base import FROM_SCRATCH

    pj.setup()
    stopper = Stopper(_job.TIME_LIMIT.value, started=_command.STARTED)
    settings = _command.settings(_job.SET, {"baseline.seeds": _job.SEEDS, "baseline.updates": CAP})
    if _training.EXPERIMENT.value is not None:
        experiment = open_experiment(_training.EXPERIMENT.value).override(settings)
    else:
        task = _training.TASK.value or default_task(read_arms(_training.ARM.value, FROM_SCRATCH))
        experiment = pj.preset(task, _job.PRESET.value or "small", settings)
    check = None if EARLY_CHECK.value is None else [*map(parse_value, EARLY_CHECK.value.split(","))]
    training = Training(experiment, out=_job.OUT.value, arms=_training.ARM.value, early_check=check)
    if not experiment.file:
        _job.suggest_paper_size()
    if _job.DRY_RUN.value:
        print(training.preview())
    else:
        print(training.run(stopper, tensorboard=_training.TENSORBOARD.value))


if __name__ == "__main__":
    _training.run(main)
