"""The names of logged metrics: what each one means, and which curve decides takeoff."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

from plateau_jax.errors import UsageError, spell_argument, unknown
from plateau_jax.logs import columns
from plateau_jax.verdict.metric import FALLING, RISING, falls_by_name, words_in

NAMELESS = "value"  # a metric that its file does not name

# Words in a metric's name.
_ACCURACY = {"acc", "accs", "accuracy", "accuracies", "exact", "em", "top"}
HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
TRAINING = {"train", "training"}
KNOWN_WORDS = _ACCURACY | FALLING | RISING
_DERIVED = {"best", "max", "min", "std", "ema", "running", "smoothed", "step", "iterations"}
_PLAIN = {"accuracy", "acc", "loss", "epoch"}
_TOP_K = re.compile(r"(top|acc|accuracy)[\W_]?(k|[2-9]|\d\d+)(?![a-z\d])", re.IGNORECASE)
_RATE = re.compile(r"(train_)?(lr|learning_rate)(_(adam|sgd|muon|rms|lion|pg|group|\d)\w*)?")
_FEWEST_POINTS = 3  # with fewer, a metric is a summary and no curve


def is_accuracy(name: str) -> bool:
    return bool(words_in(name) & _ACCURACY) and not words_in(name) & FALLING


def is_loss(name: str) -> bool:
    return "loss" in words_in(name) and not words_in(name) & {"scale", "weight"}


def is_learning_rate(name: str) -> bool:
    return any(_RATE.fullmatch(columns.normalise(part)) for part in name.split("/"))


def is_held_out(name: str) -> bool:
    return bool(words_in(name) & HELD_OUT)


def is_training(name: str) -> bool:
    return bool(words_in(name) & TRAINING) and not is_held_out(name)


def is_known(name: str) -> bool:
    """Says whether a name tells which way its metric improves."""
    return is_accuracy(name) or falls_by_name(name) is not None


def curves_among(lengths: Mapping[str, int]) -> list[str]:
    """Returns the metrics that were logged often enough to be curves, given how often each was."""
    fewest = min(_FEWEST_POINTS, max(lengths.values(), default=0))
    return [name for name, length in lengths.items() if length >= fewest]


def choose_metric(lengths: Mapping[str, int], asked: str | None) -> str:
    """Returns the metric that decides takeoff: the one asked for, or the plain choice.

    An accuracy comes before a loss, a loss before any other metric, and held-out rows before
    training's.
    """
    if asked is not None:
        chosen = columns.find(lengths, [asked])
        if not chosen:
            raise unknown("metric", asked, lengths)
        return chosen
    curves = [name for name in curves_among(lengths) if not is_learning_rate(name)]
    if not curves:
        raise UsageError(
            "The log has steps and no metric. Add a column such as val_acc or val_loss."
        )
    usable = [name for name in curves if not is_training(name)]
    kinds: list[Callable[[str], bool]] = [is_accuracy, is_loss, is_known]
    for is_of_kind in kinds:
        of_kind = list(filter(is_of_kind, usable))
        if of_kind:
            return _the_one_of(list(filter(is_held_out, of_kind)) or of_kind)

    training = [name for name in curves if is_training(name) and is_accuracy(name)]
    if training:
        raise UsageError(
            f"The log has only training's figures, such as {training[0]}, and those also improve "
            "in a model that just memorises. Log an evaluation on held-out rows, or to use them "
            f"anyway, pass {spell_argument('metric', training[0])}."
        )
    losses, held_out = list(filter(is_loss, curves)), list(filter(is_held_out, curves))
    return _the_one_of(losses or held_out or curves)


def _the_one_of(names: Sequence[str]) -> str:
    chosen = _plainest(names)
    if chosen is None:
        raise UsageError(
            f"Which metric decides takeoff? Pass {spell_argument('metric')}. "
            f"Choices: {', '.join(names[:20])}."
        )
    return chosen


def _plainest(names: Sequence[str]) -> str | None:
    """Returns the only name, or the only one that is not a variant such as a top-5 or a best."""
    for is_variant in (
        lambda name: _TOP_K.search(name) or words_in(name) & _DERIVED,
        lambda name: words_in(name) - _PLAIN - HELD_OUT - TRAINING,
    ):
        names = [name for name in names if not is_variant(name)] or names
    return names[0] if len(names) == 1 else None


def choose_training_accuracy(names: Collection[str], metric: str) -> str | None:
    """Returns what a held-out accuracy is called on training's rows, if that was logged."""
    if not (is_accuracy(metric) and is_held_out(metric)):
        return None
    twins = (name for name in names if words_in(name) - TRAINING == words_in(metric) - HELD_OUT)
    return next(twins, None)


def choose_losses(names: Collection[str]) -> dict[str, str]:
    """Returns the columns to read as `loss` and `train_loss`, leaving out an ambiguous one."""
    losses = list(filter(is_loss, names))
    held_out = list(filter(is_held_out, losses))
    evaluation = _plainest(held_out) or columns.find(held_out, ["val_loss"])
    training = _plainest(list(filter(is_training, losses)))
    bare = columns.find(losses, ["loss"])
    if evaluation:  # beside an evaluation loss, a bare `loss` is the training loss
        chosen = {"loss": evaluation, "train_loss": bare or training}
    elif bare:
        chosen = {"loss": bare, "train_loss": training}
    else:
        chosen = {"loss": training}
    return {role: name for role, name in chosen.items() if name}
