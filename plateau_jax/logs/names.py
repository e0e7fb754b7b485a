"""What the names in a log mean, and which metric decides takeoff."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence

from plateau_jax.errors import UsageError, spell_argument
from plateau_jax.verdict.metric import FALLING, RISING, falls_by_name, words_in

# The names that loggers give each kind of column, in order of preference.
UPDATES = ("update", "updates", "num_updates", "global_step", "trainer_global_step")
STEPS = (
    *(*UPDATES, "step", "steps", "total_timesteps", "timestep", "timesteps"),
    *("iter", "iters", "iteration", "iterations"),
)
CALLS = "_step"  # Weights & Biases counts its own calls in it
EPOCHS = ("epoch", "epochs", "episode")
CLOCKS = (*STEPS, CALLS, *EPOCHS)
LABELS = {
    "arm": ("arm", "condition", "treatment", "variant", "group"),
    "order": ("order", "data_order", "seed", "replicate", "trial", "fold"),
    "name": ("run", "run_name", "name", "branch"),
    "id": ("run_id", "run_uuid"),
}
TAKEOFF = ("takeoff", "take_off", "takeoff_step", "takeoff_update", "takeoff_time")
STATUS = ("status", "state", "outcome")
NAMELESS = "value"  # a metric that its file does not name

# Words in a metric's name.
HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "testing", "dev"}
HELD_OUT |= {"heldout", "holdout", "held"}
TRAINING = {"train", "training"}
SPLITS = HELD_OUT | TRAINING
_ACCURACY = {"acc", "accs", "accuracy", "accuracies", "exact", "em", "top1", "top5"}
_REWARD = {"reward", "rewards", "rew", "return", "returns"}
METRIC_WORDS = _ACCURACY | FALLING | RISING | SPLITS
_PLAIN = {"accuracy", "acc", "loss", "losses", "wer", "reward", "epoch", "mean", "avg", *SPLITS}
_DERIVED = {"best", "max", "min", "std", "ema", "running", "smoothed", "step", "iterations"}
_TOP_K = re.compile(r"(top|acc|accuracy)[\W_]?(k|[2-9]|\d\d+)(?![a-z\d])", re.IGNORECASE)
_RATE = re.compile(r"(train_)?(lr|learning_rate)(_(adam|sgd|muon|rms|lion|pg|group|\d)\w*)?")


@functools.lru_cache(maxsize=4096)
def normalise(name: str) -> str:
    """Returns a name in lower case and without punctuation: `Eval/Acc (%)` becomes `eval_acc`."""
    return re.sub(r"[\W_]+", "_", name.strip().casefold()).rstrip("_")


def find(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    """Returns the first `wanted` name that is among `names`, under any prefix such as `train/`."""
    listed = list(names)
    spellings = {normalise(name.rpartition("/")[2]): name for name in reversed(listed)}
    spellings |= {normalise(name): name for name in listed}
    return next((spellings[key] for key in map(normalise, wanted) if key in spellings), None)


def is_accuracy(name: str) -> bool:
    words = words_in(re.sub(r"(?i)top[\W_](?=\d)", "top", name))
    return bool(words & _ACCURACY) and not words & {*FALLING, "grad", "gradient", "steps"}


def is_error_rate(name: str) -> bool:
    words = words_in(name)
    is_qualified = bool(words & {"err", "error"} and words & {"rate", "top"})
    return is_qualified or (bool(words & {"wer", "cer"}) and not is_loss(name))


def is_loss(name: str) -> bool:
    words = words_in(name)
    return bool(words & {"loss", "losses"}) and not words & {"scale", "weight"}


def is_learning_rate(name: str) -> bool:
    return any(_RATE.fullmatch(normalise(part)) for part in name.split("/"))


def is_held_out(name: str) -> bool:
    return bool(words_in(name) & HELD_OUT)


def is_training(name: str) -> bool:
    return bool(words_in(name) & TRAINING) and not is_held_out(name)


def is_known(name: str) -> bool:
    """Says whether a name tells which way its metric improves."""
    return is_accuracy(name) or (falls_by_name(name) is not None and "grad" not in words_in(name))


def is_plain(name: str) -> bool:
    return not words_in(name) - _PLAIN


def choose_metric(curves: Sequence[str]) -> str:
    """Returns the metric that decides takeoff, or asks if several have the same claim.

    The task's own measure comes before a loss, and within each, held-out rows come first.
    """
    known = list(filter(is_known, curves))
    training = list(filter(is_training, known))
    if choose_companions(curves, "").get("train_loss") in ("loss", "Loss"):  # as Keras names them
        training += [
            name for name in known if not is_held_out(name) and any(map(is_held_out, known))
        ]
    usable = [name for name in known if name not in training or words_in(name) & _REWARD]
    measures = [name for name in usable if not falls_by_name(name) or is_error_rate(name)]
    held_out = list(filter(is_held_out, measures))
    errors = [name for name in usable if name not in measures]
    for names in (
        list(filter(is_accuracy, held_out)),
        held_out,
        list(filter(is_accuracy, measures)),
        measures,
        list(filter(is_held_out, errors)),
    ):
        if names:
            return _the_one_of(names, known)
    training = [name for name in known if is_accuracy(name)]
    if training and not errors:
        raise UsageError(
            f"The log has only training's figures, such as {training[0]}, and those also improve "
            "in a model that just memorises. Log an evaluation on held-out rows, or to use them "
            f"anyway, pass {spell_argument('metric', training[0])}."
        )
    if not curves:
        raise UsageError("The log has no metric that changes. Add one such as val_acc or val_loss.")
    return _the_one_of(
        [name for name in known if name not in training]
        or list(filter(is_held_out, curves))
        or curves,
        curves,
    )


def _the_one_of(names: Sequence[str], others: Sequence[str]) -> str:
    chosen = _plainest(names)
    if chosen is None:
        choices = ", ".join(list(dict.fromkeys([*names, *others]))[:40])
        flag = spell_argument("metric")
        raise UsageError(f"Which metric decides takeoff? Pass {flag}. Choices: {choices}.")
    return chosen


def _plainest(names: Sequence[str]) -> str | None:
    """Returns the only name, or the only one that is not a variant such as a top-5 or a best."""
    tests: list[Callable[[str], object]] = [
        lambda name: not (_TOP_K.search(name) or words_in(name) & _DERIVED),
        is_plain,
        is_loss,
        lambda name: all(words_in(name) <= words_in(other) for other in names),
    ]
    for is_better in tests:
        names = list(filter(is_better, names)) or names
    return names[0] if len(names) == 1 else None


def choose_companions(curves: Collection[str], metric: str) -> dict[str, str]:
    """Returns the curves to read as `loss`, `train_loss` and `train_accuracy`, if it is clear."""
    losses = list(filter(is_loss, curves))
    held_out = _plainest(list(filter(is_held_out, losses)))
    training = _plainest(list(filter(is_training, losses)))
    bare = _plainest([name for name in losses if is_plain(name) and not words_in(name) & SPLITS])
    if held_out:  # beside a held-out loss, a bare `loss` is the training loss
        chosen = {"loss": held_out, "train_loss": bare or training}
    else:
        chosen = {"loss": bare or training, "train_loss": bare and training}
    if is_accuracy(metric) and is_held_out(metric):
        twins = (n for n in curves if words_in(n) - TRAINING == words_in(metric) - HELD_OUT)
        chosen["train_accuracy"] = next(twins, None)
    return {role: name for role, name in chosen.items() if name}
