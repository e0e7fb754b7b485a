"""The flags that `branch_test` and `search` share. It imports no JAX."""

from typing import Any

from launch import _command, _job, _training

CHECKPOINT = _command.repeated(
    "checkpoint",
    "A launch.train folder to pick a plateau checkpoint from, or RUN:seed=2,update=750, or your "
    "own Orbax checkpoint. In branch_test, update=500/1000 tests from each, and the flag can be "
    "repeated with --across=seeds. Default: a baseline is trained once and cached.",
)
ACROSS = _command.text(
    "across",
    "orders",
    "orders (the default) branches from one checkpoint. seeds branches once from each stuck seed, "
    "to see whether a fix holds on others.",
)
FIRST_ORDER = _command.text("first_order", "1", "The first order's number. Default: 1.")
CAP = _command.text("cap", None, "The most updates of treatment.")
RETENTION = _command.text(
    "retention", None, "Updates with the levers off, to check that the skill stays. 0 skips it."
)
RETENTION_FLOOR = _command.text(
    "retention_floor", None, "The accuracy that a treated branch must end at. Default: 0.95."
)


def options(stop: Any, orders: Any) -> dict[str, Any]:
    """Returns the flags as keyword arguments. Each command describes `stop` and `orders` itself."""
    shorthands = {
        "baseline.seeds": _job.SEEDS,
        "test.cap": CAP,
        "test.retention": RETENTION,
        "test.retention_floor": RETENTION_FLOOR,
        "test.stop": stop,
    }
    if not CHECKPOINT.value and _training.EXPERIMENT.value is None:
        _job.suggest_paper_size()
    return _training.options() | {
        "checkpoint": CHECKPOINT.value,
        "settings": _command.settings(_job.SET, shorthands),
        "across": ACROSS.value,
        "orders": _command.number(orders),
        "first_order": _command.number(FIRST_ORDER),
    }
