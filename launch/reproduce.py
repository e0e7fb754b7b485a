"""Runs the post's studies, and sets our figures beside its own.

python -m launch.reproduce
python -m launch.reproduce --preset=paper --study=repeats --time_limit=9m
"""

from launch import _command, _job

STUDY = _command.repeated(
    "study",
    "A study, as in noise, or one claim, as in repeats.sooner. Repeatable, and run in that order. "
    "Default: all, which --dry_run lists.",
)
JOIN = _command.repeated(
    "join",
    "Another campaign's folder, as from another machine, whose evidence is copied in. Repeatable. "
    "With no --study, nothing is run.",
)
RETENTION = _command.text("retention", None, "Updates of each test's retention check.")
STOP = _command.text(
    "stop", None, "finished (the default), or decided, to end an arm once its outcome is known."
)


def main() -> None:
    import plateau_jax as pj

    pj.setup()
    shorthands = {"baseline.seeds": _job.SEEDS, "test.retention": RETENTION, "test.stop": STOP}
    _job.suggest_paper_size()
    campaign = pj.reproduce(
        STUDY.value,
        preset=_job.PRESET.value or "small",
        settings=_command.settings(_job.SET, shorthands),
        join=JOIN.value,
        **_job.options(),
    )
    print(campaign)


if __name__ == "__main__":
    _command.run(main)
