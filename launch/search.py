"""Races many arms from one plateau checkpoint, and tests the winner on new data.

python -m launch.search --arm=muon --arm=rate:factor=2/4/8 --arm=optax:rule=lion/adamw
python -m launch.search --experiment=mine.py --arm=rate:factor=2/4 --arm=grokfast --across=seeds
"""

from launch import _command, _test, _training

ORDERS = _command.text(
    "orders",
    None,
    "How many data orders each round of the race has. Default: 1 for eight arms or more, and up to "
    "4 as arms drop out.",
)
STOP = _command.text(
    "stop", None, "finished trains the winner's controls to their end. Default: decided."
)


def main() -> None:
    import plateau_jax as pj

    pj.setup()
    print(pj.search(**_test.options(STOP, ORDERS)))


if __name__ == "__main__":
    _training.run(main)
