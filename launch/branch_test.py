"""Tests arms against controls from one plateau checkpoint.

python -m launch.branch_test --arm=reuse_words
python -m launch.branch_test --arm=muon --across=seeds
python -m launch.branch_test --checkpoint=runs/mqar --arm=repeats --arm=muon:lr=3e-4/1e-3
"""

from launch import _command, _test, _training

ORDERS = _command.text(
    "orders",
    None,
    "How many data orders each arm runs on. Default: the fewest at which an arm can pass, "
    "which is 3 for one arm.",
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
    print(pj.branch_test(**_test.options(STOP, ORDERS)))


if __name__ == "__main__":
    _training.run(main)
