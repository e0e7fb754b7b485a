"""The interface of a task, and the two tasks that hold a user's rows: sampled and finite.

Shapes: B rows, L tokens a row, Q slots a row.
"""

import abc
import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax import devices, fingerprints, keys
from plateau_jax.errors import UsageError, spell_setting, users_code
from plateau_jax.keys import SHUFFLE_BITS, shuffled
from plateau_jax.tasks import user_rows
from plateau_jax.tasks.user_rows import RawRows

_PROBE_ROWS = 2048
TRACEABLE = (
    "JAX must be able to trace it: draw with jax.random, and choose with jnp.where, not with if. "
    "A knob cannot change an array's shape."
)


class Rows(NamedTuple):
    """B rows of L tokens each, as the model is trained on them.

    A mask marks the token to be predicted, not the one before it. Padding is zero in every field.

    Attributes:
        tokens: BxL token ids. Each is the target at its position.
        is_real: BxL. False on padding, which comes last in a row.
        is_answer: BxL. The tokens that accuracy is measured on.
        in_loss: BxL. The tokens that the loss is averaged over.
        slots: BxQ. The positions whose tokens get logits. They cover `is_answer` and `in_loss`.
        is_candidate: BxL. The tokens that an answer could be copied from, such as MQAR's values.
        referent: BxL. On a candidate or an answer, the number of its key or entity, from 1.
            Elsewhere 0.
        kinds: A BxL mask for each kind of question that also gets an accuracy of its own.
        inputs: BxL, or None if the model sees `tokens`. A task that hides its answers puts other
            tokens in their place here, and does not count those positions as candidates.
    """

    tokens: jax.Array
    is_real: jax.Array
    is_answer: jax.Array
    in_loss: jax.Array
    slots: jax.Array
    is_candidate: jax.Array
    referent: jax.Array
    kinds: Mapping[str, jax.Array]
    inputs: jax.Array | None = None

    @property
    def model_input(self) -> jax.Array:
        """The BxL tokens that the model sees."""
        return self.tokens if self.inputs is None else self.inputs


Batch = tuple[Rows, ...]
"""The rows of one update or evaluation, with one `Rows` for each row length."""

Knobs = dict[str, Any]
"""A task's parameters that a lever may change, by name. Each is traced, so it changes no shape."""


class Task(abc.ABC):
    """A source of training and evaluation rows.

    Make one with `from_sampler`, `from_rows` or `from_npz`. The other members are internal.
    """

    name: str
    takeoff_kind: ClassVar[str | None] = None  # the questions that decide takeoff; None is all
    prerequisites: ClassVar[Mapping[str, float]] = {}  # floors on metrics, for a plateau to count
    threshold_from_checkpoint: ClassVar[bool] = False  # stuck accuracy stands in for the copy level
    is_finite: ClassVar[bool] = False  # if so, training uses `deal`, and only evaluation `draw`

    @staticmethod
    def from_sampler(
        sample: Callable[..., Any],
        vocab_size: int,
        *,
        knobs: Mapping[str, float] | None = None,
        most_answers: int | None = None,
        name: str = "own_task",
    ) -> "Task":
        """Makes a task from a function that draws one row.

        Args:
            sample: `sample(key, **knobs)` returns `(tokens, is_answer)`, two arrays of one length.
                JAX must be able to trace it. `is_answer` marks the tokens to be predicted and
                scored. An optional third array, `referent`, enables the copy level and the reads:
                each value shown, and each answer, carries the number of its key, counted from 1,
                and every other position carries 0.
            vocab_size: The number of tokens. They run from 0 to `vocab_size - 1`.
            knobs: The sampler's arguments that a lever may change, with their ordinary values.
                Default: its numeric default arguments.
            most_answers: The most answers in any row. It saves computing logits at every position.
            name: The task's name in results.

        Returns:
            The task. Its rows are first drawn and checked when a job uses it.

        Raises:
            UsageError: If an argument has the wrong type or is out of range.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> import plateau_jax as pj
            >>> def sample(key, source=2):  # the last token repeats the one at `source`
            ...     tokens = jax.random.randint(key, (8,), 0, 18)
            ...     return jnp.append(tokens, tokens[source]), jnp.arange(9) == 8
            >>> task = pj.Task.from_sampler(sample, vocab_size=18)
        """
        return Sampled(sample, vocab_size, knobs, most_answers, name)

    @staticmethod
    def from_rows(
        tokens: Any,
        is_answer: Any,
        referent: Any = None,
        *,
        vocab_size: int | None = None,
        held_out: Any = None,
        name: str = "own_rows",
    ) -> "Task":
        """Makes a task from a finite data set, which is reshuffled for each data order and epoch.

        Args:
            tokens: Integers of shape (rows, length). Pad shorter rows at the end.
            is_answer: Bools of that shape, true on the tokens to be predicted and scored.
            referent: Optional integers of that shape, as in `from_sampler`.
            vocab_size: The number of tokens. Default: one more than the largest.
            held_out: The evaluation rows: a bool for each row, or how many distinct rows to pick
                at random. Default: a fifth of the distinct rows, and at most 2,048.
            name: The task's name in results.

        Returns:
            The task.

        Raises:
            UsageError: If an array has a wrong shape, type or value, or the rows cannot be split.

        Examples:
            >>> import numpy as np
            >>> import plateau_jax as pj
            >>> a, b = np.divmod(np.arange(49), 7)
            >>> tokens = np.stack([a, b, (a + b) % 7], axis=1)
            >>> is_answer = np.broadcast_to([False, False, True], tokens.shape)
            >>> task = pj.Task.from_rows(tokens, is_answer, held_out=10)
        """
        return _split_data_set(RawRows(tokens, is_answer, referent), vocab_size, held_out, name)

    @staticmethod
    def from_npz(
        path: str | os.PathLike[str], *, vocab_size: int | None = None, held_out: Any = None
    ) -> "Task":
        """Makes a task from a finite data set in a `.npz` file. Nothing is unpickled.

        Args:
            path: A file with the arrays `tokens` and `is_answer` of `from_rows`. It may also have
                `referent`, and `is_held_out` with a bool for each row.
            vocab_size: As in `from_rows`.
            held_out: As in `from_rows`, for a file with no `is_held_out`.

        Returns:
            The task, named after the file.

        Raises:
            UsageError: If the file is missing, damaged or too large, or its rows are not valid.
        """
        file = pathlib.Path(path).expanduser()
        rows, mask = user_rows.read_npz(file)
        if mask is not None and held_out is not None:
            raise UsageError(f"{file} has an array is_held_out, so leave held_out= out.")
        task = _split_data_set(rows, vocab_size, held_out if mask is None else mask, file.name)
        is_as_saved = vocab_size is None and held_out is None
        return dataclasses.replace(task, file=file.resolve()) if is_as_saved else task

    @property
    def has_roles(self) -> bool:
        """Whether the rows mark candidates and referents, which the levels and the reads need."""
        return True

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int:
        """The number of tokens."""

    @property
    def output_size(self) -> int:
        """The number of logits. Every token to be predicted is below it."""
        return self.vocab_size

    @property
    def ordinary_from(self) -> int:
        """The update from which training uses the ordinary knobs."""
        return 0

    @property
    def training_rows(self) -> Any:
        """A finite task's training set. The program takes it as an input, and not as a constant."""
        return None

    def knobs(self) -> Knobs:
        """Returns the ordinary knobs, which evaluation always uses."""
        return {}

    def knob_ranges(self) -> Mapping[str, tuple[float, float]]:
        """Returns the lowest and the highest value of each knob that has bounds."""
        return {}

    def knobs_at(self, update: jax.Array) -> Knobs:
        """Returns the knobs that training uses at this update."""
        return self.knobs()

    @abc.abstractmethod
    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Batch:
        """Draws `count` rows. The same key and knobs give the same rows."""

    def deal(self, key: jax.Array, update: jax.Array, count: int, stored: Any) -> Batch:
        """Returns a finite task's batch at this update. `stored` is its `training_rows`."""
        raise NotImplementedError

    def draw_subsets(self, key: jax.Array, count: int) -> dict[str, Batch]:
        """Draws further evaluation sets, by the suffix that their metrics get."""
        return {}

    def descriptions(self, tokens_BxL: np.ndarray) -> np.ndarray | None:
        """Returns the D properties that describe each candidate, as BxLxD. None if D is 1."""
        return None

    def own_shortcut_level(self) -> float:
        """Returns the accuracy of a guess that this task's layout allows, or 0 if there is none."""
        return 0.0

    def vet(self, knobs: Knobs) -> None:  # noqa: B027
        """Raises `UsageError` if a user's rows are not valid at these knobs."""

    def check_count(self, name: str, count: int) -> None:  # noqa: B027
        """Raises `UsageError` if the setting `name` is a number of rows that it cannot give."""

    def identity(self) -> dict[str, Any]:
        """Returns what a job records of the task besides its settings, such as a hash of rows."""
        return {}

    def code(self) -> str | None:
        """Returns a hash of the user's sampler, if there is one."""
        return None


class Sampled(Task):
    """A task whose rows a user's function draws. `Task.from_sampler` describes the arguments."""

    def __init__(
        self,
        sample: Callable[..., Any],
        vocab_size: int,
        knobs: Mapping[str, float] | None,
        most_answers: int | None,
        name: str,
    ) -> None:
        self._knobs = user_rows.knobs_of(sample, knobs)
        user_rows.require_count("vocab_size", vocab_size, at_least=2)
        if most_answers is not None:
            user_rows.require_count("most_answers", most_answers, at_least=1)
        user_rows.require_name(name)
        self.name = name
        self._sample = sample
        self._vocab_size = int(vocab_size)
        self._most_answers = most_answers

    @property
    def vocab_size(self) -> int:
        return self._vocab_size

    @property
    def has_roles(self) -> bool:
        return self._probe.referent is not None

    def knobs(self) -> Knobs:
        return dict(self._knobs)

    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Batch:
        return _to_batch(user_rows.draw(self._sample, key, count, knobs), self._most_answers)

    def vet(self, knobs: Knobs) -> None:
        changed = {name: value for name, value in knobs.items() if value != self._knobs[name]}
        shape = self._probe.tokens.shape
        if changed and self._draw_and_validate(changed).tokens.shape != shape:
            raise UsageError(f"The sampler's rows have another length at {changed}. {TRACEABLE}")

    def identity(self) -> dict[str, Any]:
        rows = fingerprints.of_arrays(jax.tree.map(np.int32, self._probe))
        return {"vocab_size": self.vocab_size, "rows": rows}

    def code(self) -> str | None:
        if str(getattr(self._sample, "__module__", "")).startswith("plateau_jax."):
            return None
        key = jax.eval_shape(lambda: keys.root("rows"))
        return fingerprints.of_computation(lambda key: self._sample(key, **self._knobs), key)

    @functools.cached_property
    def _probe(self) -> RawRows:
        """A fixed, validated sample of the ordinary rows."""
        rows = self._draw_and_validate({})
        if (rows.tokens == rows.tokens[0]).all():
            raise UsageError(
                "The sampler gives the same row for every key. Draw from its key with jax.random: "
                "NumPy's and Python's generators run only once, while JAX traces it."
            )
        return rows

    def _draw_and_validate(self, changed: Knobs) -> RawRows:
        """Draws a fixed sample with the `changed` knobs traced, as they will be in training."""

        def draw(traced: Knobs) -> RawRows:
            key = keys.root("probe")
            return user_rows.draw(self._sample, key, _PROBE_ROWS, self._knobs | traced)

        source = f"The sampler at {changed}" if changed else "The sampler"
        with users_code(source, TRACEABLE):
            rows: RawRows = devices.run_once(draw, changed)
        user_rows.require_valid_values(rows, self.vocab_size, source, answer_in_every_row=False)
        most = rows.is_answer.sum(axis=1).max()
        if self._most_answers and most > self._most_answers:
            raise UsageError(
                f"{source} gives a row with {most} answers. Raise most_answers to that."
            )
        return rows


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Finite(Task):
    """A finite data set, split into training rows and held-out rows."""

    is_finite = True

    training: RawRows
    held_out: RawRows
    _vocab_size: int
    name: str
    has_own_split: bool  # whether the user marked the held-out rows
    file: pathlib.Path | None = None  # set if this file alone gives the very same task

    @property
    def vocab_size(self) -> int:
        return self._vocab_size

    @property
    def has_roles(self) -> bool:
        return self.training.referent is not None

    @property
    def training_rows(self) -> RawRows:
        return self.training

    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Batch:
        """Returns the first `count` held-out rows, or as many as there are, whatever the key."""
        return _to_batch(self.held_out.take(slice(count)), self._most_answers)

    def deal(self, key: jax.Array, update: jax.Array, count: int, stored: RawRows) -> Batch:
        index = batch_indices(key, update, count, len(stored.tokens))
        return _to_batch(stored.take(index), self._most_answers)

    def check_count(self, name: str, count: int) -> None:
        size = len(self.training.tokens)
        if name == "batch_size" and count > size:
            raise UsageError(
                f"batch_size is {count}, and {self.name} has {size} rows to train on. "
                f"Add rows, or lower it: {spell_setting('batch_size', size)}."
            )

    def identity(self) -> dict[str, Any]:
        return {"vocab_size": self.vocab_size, "rows": self._hash}

    @functools.cached_property
    def _hash(self) -> str:
        return fingerprints.of_arrays(self.training, self.held_out)

    @functools.cached_property
    def _most_answers(self) -> int:
        return int(max(rows.is_answer.sum(axis=1).max() for rows in (self.training, self.held_out)))


def batch_indices(key: jax.Array, update: jax.Array, count: int, size: int) -> jax.Array:
    """Returns which of `size` stored rows make this update's batch. Each epoch is a new shuffle."""
    epoch, batch = jnp.divmod(update, size // count)  # each epoch leaves out other spare rows
    bits = jax.random.bits(jax.random.fold_in(key, epoch), (SHUFFLE_BITS,), jnp.uint32)
    return shuffled(bits, batch * count + jnp.arange(count), size)


def _split_data_set(given: RawRows, vocab_size: int | None, held_out: Any, name: str) -> Finite:
    user_rows.require_name(name)
    rows, vocab_size = user_rows.validate_data_set(given, vocab_size, name)
    has_own_split = np.ndim(held_out) > 0
    if has_own_split:
        training, evaluation = user_rows.split_by_mask(rows, held_out, name)
    else:
        training, evaluation = user_rows.split_at_random(rows, held_out, name)
    return Finite(training, evaluation, vocab_size, name, has_own_split)


def _to_batch(raw: RawRows, most_answers: int | None) -> Batch:
    """Adds the masks and the slots that the engine needs to a user's rows."""
    tokens = jnp.asarray(raw.tokens, jnp.int32)
    is_answer = jnp.asarray(raw.is_answer, bool)
    has_roles = raw.referent is not None
    referent = jnp.asarray(raw.referent, jnp.int32) if has_roles else jnp.zeros_like(tokens)
    count, length = tokens.shape
    if most_answers is None or most_answers >= length - 1:
        slots = jnp.broadcast_to(jnp.arange(1, length), (count, length - 1))
    else:  # a spare slot falls on position 0, which is never an answer
        is_nth = is_answer.cumsum(axis=1)[:, None] == jnp.arange(1, most_answers + 1)[:, None]
        slots = is_nth.argmax(axis=-1)
    is_real = jnp.ones_like(is_answer)
    return (Rows(tokens, is_real, is_answer, is_answer, slots, referent > 0, referent, {}),)


def pad_like(batch: Batch, wider: Batch) -> Batch:
    """Pads `batch` with zeros to the shapes of `wider`."""

    def pad(array: jax.Array, like: jax.Array) -> jax.Array:
        sizes = zip(array.shape, like.shape, strict=True)
        return jnp.pad(array, [(0, wanted - size) for size, wanted in sizes])

    return jax.tree.map(pad, batch, wider)


def is_first_sighting(tokens: jax.Array, among: jax.Array) -> jax.Array:
    """Marks the first occurrence of each token among the masked ones, along the last axis."""
    same = (tokens[..., :, None] == tokens[..., None, :]) & among[..., None, :]
    return among & ~jnp.tril(same, k=-1).any(-1)
