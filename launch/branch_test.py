"""Tests arms against controls from one plateau checkpoint.

python -m launch.branch_test --arm=reuse_words
python -m launch.branch_test --arm=muon --across=seeds
python -m launch.branch_test --checkpoint=runs/mqar --arm=repeats --arm=muon:lr=3e-4/1e-3
"""

from launch import _command, _job, _training

CHECKPOINT = _command.repeated(
    "checkpoint",
    "A launch.train folder to pick a plateau checkpoint from, or RUN:seed=2,update=750, or your "
    "own Orbax checkpoint. Repeatable with --across=seeds. Default: a baseline is trained once and "
    "cached.",
)
ACROSS = _command.text(
    "across",
    "orders",
    "orders (the default) branches from one checkpoint. seeds branches once from each stuck seed, "
    "to see whether a fix holds on others.",
)
ORDERS = _command.text(
    "orders",
    None,
    "How many data orders each arm runs on. Default: the fewest at which an arm can pass, "
    "which is 3 for one arm.",
)
FIRST_ORDER = _command.text("first_order", "1", "The first order's number. Default: 1.")
CAP = _command.text("cap", None, "The most updates of treatment.")
RETENTION = _command.text(
    "retention", None, "Updates with the levers off, to check that the skill stays. 0 skips it."
)
RETENTION_FLOOR = _command.text(
    "retention_floor", None, "The accuracy that a treated branch must end at. Default: 0.95."
)
STOP = _command.text(
    "stop",
    None,
    "finished (the default) runs every branch to its end. decided stops an arm once no ending "
    "could change its outcome.",
)


def main() -> None:
    import plateau_jax as pj

    pj.setup()
    shorthands = {
        "baseline.seeds": _job.SEEDS,
        "test.cap": CAP,
        "test.retention": RETENTION,
        "test.retention_floor": RETENTION_FLOOR,
        "test.stop": STOP,
    }
    if not CHECKPOINT.value and _training.EXPERIMENT.value is None:
        _job.suggest_paper_size()
    test = pj.branch_test(
        CHECKPOINT.value,
        settings=_command.settings(_job.SET, shorthands),
        across=ACROSS.value,
        orders=_command.number(ORDERS),
        first_order=_command.number(FIRST_ORDER),
        **_training.options(),
    )
    print(test)


if __name__ == "__main__":
    _training.run(main)
