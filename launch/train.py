"""Trains seeds side by side from scratch, and keeps checkpoints to branch from.

python -m launch.train --task=mqar --seeds=1,2,3 --out=runs/mqar
python -m launch.train --arm=mastery_gate --arm=muon
"""

from launch import _command, _job, _training
from plateau_jax.config import parse_value

CAP = _command.text(
    "cap", None, "How many updates, takeoff or not. A larger one extends the run in --out."
)
EARLY_CHECK = _command.text(
    "early_check",
    None,
    "METRIC,FLOOR,UPDATE, as in verbatim_accuracy,0.9,10000. A seed that has not reached the floor "
    "by that update stops there.",
)


def main() -> None:
    import plateau_jax as pj

    pj.setup()
    early_check = None
    if EARLY_CHECK.value is not None:
        early_check = [parse_value(part) for part in EARLY_CHECK.value.split(",")]
    shorthands = {"baseline.seeds": _job.SEEDS, "baseline.updates": CAP}
    if _training.EXPERIMENT.value is None:
        _job.suggest_paper_size()
    run = pj.train(
        settings=_command.settings(_job.SET, shorthands),
        early_check=early_check,
        **_training.options(),
    )
    print(run)


if __name__ == "__main__":
    _training.run(main)
