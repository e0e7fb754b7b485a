"""What the engine asks of a task.

Shapes: B rows, L tokens a row, Q slots a row.
"""

import abc
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax.analysis.plateau import Levels
from plateau_jax.errors import UsageError


class Rows(NamedTuple):
    """Rows of one length. A mask marks the token to be predicted, not the one before it.

    Zero in every field is padding, so rows can be padded without knowing their task.
    """

    tokens: jax.Array  # BxL
    is_real: jax.Array  # BxL; false on padding, which comes last
    is_answer: jax.Array  # BxL; what accuracy covers
    in_loss: jax.Array  # BxL; what the loss covers
    slots: jax.Array  # BxQ; positions that cover both masks, and the only ones given logits
    is_candidate: jax.Array  # BxL; tokens that a copying model chooses among
    referent: jax.Array  # BxL; equal, and above 0, on the candidates of one key or entity
    kinds: Mapping[str, jax.Array]  # each BxL; stretches whose answers are also scored apart


Batch = tuple[Rows, ...]  # one entry for each row length
Knobs = dict[str, Any]  # traced scalars that change the rows but not their shape


class Task(abc.ABC):
    """A source of rows. Everything that it draws is a function of a key and its knobs.

    Make one with `from_sampler`, `from_rows` or `from_npz`. Nothing else here is public.
    """

    name: str
    takeoff_kind: ClassVar[str | None] = None  # the kind whose accuracy decides takeoff; else all
    prerequisites: ClassVar[Mapping[str, float]] = {}  # floors on metrics, for a plateau to count
    threshold_from_checkpoint: ClassVar[bool] = False  # stuck accuracy stands in for the copy level
    is_finite: ClassVar[bool] = False  # training deals out `training_rows`, and `draw` the others

    @staticmethod
    def from_sampler(
        sample: Callable[..., Any],
        vocab_size: int,
        *,
        knobs: Mapping[str, float] | None = None,
        most_answers: int | None = None,
        name: str = "own_task",
    ) -> "Task":
        """A task whose rows a function draws.

        Args:
            sample: `sample(key, **knobs)`, which JAX can trace, returns one row as `(tokens,
                is_answer)`. `is_answer` marks the tokens to be predicted and scored. A third
                array, `referent`, gives roles: each value shown, and each answer, carries the
                number of its key, counted from 1, and every other position 0.
            vocab_size: Tokens are from 0 to under this.
            knobs: What `--arm=knob` can turn. Default: the sampler's numeric default arguments.
            most_answers: The most that a row has. It saves computing logits at every position.
        """
        from plateau_jax.tasks.sampled import Sampled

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
        """A finite data set. Each array is what a sampler would return, with a row for each row.

        Args:
            vocab_size: Default: one more than the largest token.
            held_out: A bool for each row, true on those that are kept for evaluation. Or how
                many distinct rows to draw for that. Default: a fifth of them, and at most 2,048.
        """
        from plateau_jax.tasks.finite import split_rows

        return split_rows((tokens, is_answer, referent), vocab_size, held_out, name)

    @staticmethod
    def from_npz(
        path: str | os.PathLike[str], *, vocab_size: int | None = None, held_out: Any = None
    ) -> "Task":
        """As `from_rows`, from a file of `tokens`, `is_answer`, `referent` and `is_held_out`."""
        from plateau_jax.tasks.finite import read_npz

        return read_npz(path, vocab_size, held_out)

    @property
    def has_roles(self) -> bool:
        """Whether its rows mark candidates and referents, as the levels and the reads need."""
        return True

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int:
        """How many tokens there are."""

    @property
    def output_size(self) -> int:
        """Logits cover the tokens below this."""
        return self.vocab_size

    @property
    def ordinary_from(self) -> int:
        """The update from which training draws ordinary rows."""
        return 0

    def knobs(self) -> Knobs:
        """The knobs of ordinary rows, which evaluation uses."""
        return {}

    def knob_ranges(self) -> Mapping[str, tuple[float, float]]:
        """The least and the most that each knob may be."""
        return {}

    def knobs_at(self, update: jax.Array) -> Knobs:
        """The knobs that training uses at this update."""
        return self.knobs()

    @abc.abstractmethod
    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Batch:
        """Draws `count` rows."""

    @property
    def training_rows(self) -> Any:
        """A finite task's arrays. They are an input of the program, and so no part of its code."""
        return None

    def deal(self, key: jax.Array, update: jax.Array, count: int, stored: Any) -> Batch:
        """A finite task's batch at this update, from `training_rows` shuffled by `key`."""
        raise NotImplementedError

    def vet(self, knobs: Knobs) -> None:  # noqa: B027
        """Raises `UsageError` if a user's rows are not sound at these knobs."""

    def identity(self) -> dict[str, Any]:
        """What tells it from others of its kind, besides its settings."""
        return {}

    def code(self) -> str | None:
        """A hash of the user's function that draws the rows, if there is one."""
        return None

    def draw_subsets(self, key: jax.Array, count: int) -> dict[str, Batch]:
        """Further evaluation sets, by the suffix that their metrics get."""
        return {}

    def descriptions(self, tokens_BxL: np.ndarray) -> np.ndarray | None:
        """BxLxD: at each candidate, the D things that a question must match. None if just one."""
        return None

    def check_count(self, name: str, count: int) -> None:  # noqa: B027
        """Raises `UsageError` if the setting `name` asks for a count that `draw` cannot give."""


def pad_like(batch: Batch, wider: Batch) -> Batch:
    """`batch`, padded to the shapes of `wider`."""

    def pad(array: jax.Array, like: jax.Array) -> jax.Array:
        return jnp.pad(array, [(0, b - a) for a, b in zip(array.shape, like.shape, strict=True)])

    return jax.tree.map(pad, batch, wider)


def is_first_sighting(tokens: jax.Array, among: jax.Array) -> jax.Array:
    """Marks each token of `among` that no earlier token of `among` equals, along the last axis."""
    same = (tokens[..., :, None] == tokens[..., None, :]) & among[..., None, :]
    return among & ~jnp.tril(same, k=-1).any(-1)


def measure_levels(batch: Batch, task: Task) -> Levels:
    """The levels on the questions that decide takeoff. With no roles, only their number."""
    if not task.has_roles:
        if not (questions := sum(int(rows.is_answer.sum()) for rows in batch)):
            raise UsageError("The evaluation rows hold no answer. Raise evaluation.rows.")
        return Levels(0.0, 0.0, questions)
    copy, shortcut, partial, kind = [], [], [], task.takeoff_kind
    for rows in batch:
        tokens, is_candidate = np.asarray(rows.tokens), np.asarray(rows.is_candidate)
        descriptions = task.descriptions(tokens)
        asked = rows.is_answer if kind is None else rows.is_answer & rows.kinds[kind]
        for row, position in np.argwhere(asked):
            places = np.flatnonzero(is_candidate[row, :position])
            candidates, first, counts = np.unique(
                tokens[row, places], return_index=True, return_counts=True
            )
            favourites = candidates[counts == counts.max()]
            copy.append(1 / candidates.size)
            shortcut.append(np.mean(favourites == tokens[row, position]))
            if descriptions is not None:
                agrees_NxD = descriptions[row, places[first]] == descriptions[row, position]
                partial.append(_partial_matches(agrees_NxD))
    if not copy:
        raise UsageError(f"The evaluation rows hold no {kind} question. Raise evaluation.rows.")
    best = np.mean(partial, axis=0).max(axis=1).tolist() if partial else [None, None]
    return Levels(float(np.mean(copy)), float(np.mean(shortcut)), len(copy), *best)


def _partial_matches(agrees_NxD: np.ndarray) -> np.ndarray:
    """For each word, the chance of a right guess by all the other words, and by it alone.

    More words never match worse, so the best strict subset leaves exactly one out.
    """
    others_agree_NxD = (~agrees_NxD).sum(axis=1, keepdims=True) == ~agrees_NxD
    return 1 / np.stack([others_agree_NxD, agrees_NxD]).sum(axis=1)
