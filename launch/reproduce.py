"""Runs the post's studies, and sets our figures beside its own.

python -m launch.reproduce
python -m launch.reproduce --preset=paper --study=repeats --time_limit=9m
"""

from absl import flags

from launch import _command, _job

STUDY = flags.DEFINE_multi_string(
    "study",
    [],
    "A study, as in noise, or one claim, as in repeats.sooner. Repeatable, and run in that order. "
    "Default: all, which --dry_run lists.",
)
RETENTION = flags.DEFINE_string("retention", None, "Updates of each test's retention check.")
STOP = flags.DEFINE_string(
    "stop", None, "finished (the default), or decided, to end an arm once its outcome is known."
)


def main() -> None:
    import plateau_jax as pj
    from plateau_jax.engine.stopping import Stopper
    from plateau_jax.paper.reproduce import Reproducing

    pj.setup()
    stopper = Stopper(_job.TIME_LIMIT.value, started=_command.STARTED)
    shorthands = {"baseline.seeds": _job.SEEDS, "test.retention": RETENTION, "test.stop": STOP}
    settings = _command.settings(_job.SET, shorthands)
    campaign = Reproducing(STUDY.value, _job.PRESET.value or "small", settings, _job.OUT.value)
    _job.suggest_paper_size()
    print(campaign.preview() if _job.DRY_RUN.value else campaign.run(stopper))


if __name__ == "__main__":
    _command.run(main)
