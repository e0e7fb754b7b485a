"""Tests arms against controls from one plateau checkpoint.

python -m launch.branch_test --arm=reuse_words
python -m launch.branch_test --checkpoint=runs/mqar --arm=repeats --arm=muon:lr=3e-4/1e-3
"""

from absl import flags

from launch import _command, _job, _training

CHECKPOINT = flags.DEFINE_string(
    "checkpoint",
    None,
    "A launch.train folder to pick a plateau checkpoint from, or RUN:seed=2,update=750, or your "
    "own Orbax checkpoint. Default: a baseline is trained once and cached.",
)
ORDERS = flags.DEFINE_string("orders", "3", "How many data orders each arm runs on. Default: 3.")
FIRST_ORDER = flags.DEFINE_string("first_order", "1", "The first order's number. Default: 1.")
CAP = flags.DEFINE_string("cap", None, "The most updates of treatment.")
RETENTION = flags.DEFINE_string(
    "retention", None, "Updates with the levers off, to check that the skill stays. 0 skips it."
)
RETENTION_FLOOR = flags.DEFINE_string(
    "retention_floor", None, "The accuracy that a treated branch must end at. Default: 0.95."
)
STOP = flags.DEFINE_string(
    "stop",
    None,
    "finished (the default) runs every branch to its end. decided stops an arm once no ending "
    "could change its outcome.",
)


def main() -> None:
    import plateau_jax as pj
    from plateau_jax.commands.branch_test import preview_test, run_test
    from plateau_jax.commands.spec import plan_test
    from plateau_jax.engine.stopping import Stopper

    pj.setup()
    stopper = Stopper(_job.TIME_LIMIT.value, started=_command.STARTED)
    shorthands = {
        "baseline.seeds": _job.SEEDS,
        "test.cap": CAP,
        "test.retention": RETENTION,
        "test.retention_floor": RETENTION_FLOOR,
        "test.stop": STOP,
    }
    plan = plan_test(
        CHECKPOINT.value,
        _training.ARM.value,
        experiment=_training.EXPERIMENT.value,
        task=_training.TASK.value,
        preset=_job.PRESET.value,
        settings=_command.settings(_job.SET, shorthands),
        orders=_command.number(ORDERS),
        first_order=_command.number(FIRST_ORDER),
        out=_job.OUT.value,
    )
    if plan.checkpoint is None and not plan.experiment.file:
        _job.suggest_paper_size()
    if _job.DRY_RUN.value:
        print(preview_test(plan))
    else:
        print(run_test(plan, stopper, tensorboard=_training.TENSORBOARD.value))


if __name__ == "__main__":
    _training.run(main)
