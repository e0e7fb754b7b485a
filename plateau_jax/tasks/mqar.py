"""Multi-query associative recall (MQAR): `A 3 B 7 C 1 A` is followed by `3`.

Shapes: L tokens a row, P pairs, G places for a question after the pairs, S simulated rows.
"""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError
from plateau_jax.keys import SHUFFLE_BITS, Bits, below, chance, draw_bits, shuffled
from plateau_jax.tasks.base import Batch, Knobs, Rows, Task

_GAP_POWER = 0.01  # in `zoology_mqar`, gap g has the weight (g + 1) ** (_GAP_POWER - 1)
_PLACES_SIMULATED = 2**21  # over all the rows from which its shortcut level is estimated


@dataclasses.dataclass(frozen=True)
class Mqar(Settings, Task):
    """The post's MQAR: key-value pairs with keys drawn with replacement, then one pair again.

    Each row has its own map from keys to values. Every key that returns is a question.

    It has three knobs. `key_pool` is how many keys a row draws from, and `pairs` shortens the row.
    For either, a fraction mixes the two nearest sizes. `fixed_map` gives every row the same map.

    Attributes:
        keys: The number of keys. They are the first tokens.
        values: The number of values. Their tokens follow the keys'.
        pairs: The number of pairs before the last, repeated one.
        loss_on: Whether the loss covers `all` tokens, or only the `answers`.
        distinct_values: Whether the keys in a row's first `values` pairs all get different values.
            If they do not and there are few values, the shortcut lies far above the copy level.
    """

    name = "mqar"

    keys: int = setting(128, at_least=2, at_most=1_000_000)
    values: int = setting(128, at_least=2, at_most=1_000_000)
    pairs: int = setting(15, at_least=2, at_most=4096)
    loss_on: Literal["all", "answers"] = "all"
    distinct_values: bool = False

    @property
    def vocab_size(self) -> int:
        return self.keys + self.values

    @property
    def row_tokens(self) -> int:
        return 2 * (self.pairs + 1)

    def knobs(self) -> Knobs:
        return {"key_pool": float(self.keys), "pairs": float(self.pairs), "fixed_map": False}

    def knob_ranges(self) -> Mapping[str, tuple[float, float]]:
        return {"key_pool": (1, self.keys), "pairs": (1, self.pairs), "fixed_map": (0, 1)}

    def fixed_value(self, key: jax.Array) -> jax.Array:
        """Returns the value that the fixed map gives to a key."""
        return self.keys + key % self.values

    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Batch:
        bits = draw_bits(
            key,
            count,
            pool=1,
            picks=self.pairs,
            last=1,
            keys=SHUFFLE_BITS,
            values=SHUFFLE_BITS if self.distinct_values else self.pairs,
            pairs=1,
        )
        return (jax.vmap(self._build_row, (0, None))(bits, knobs),)

    def _build_row(self, bits: Bits, knobs: Knobs) -> Rows:
        pair = jnp.arange(self.pairs + 1)
        last = _round_at_random(bits["pairs"], knobs["pairs"])
        pool_size = _round_at_random(bits["pool"], knobs["key_pool"])
        picks = below(bits["picks"], pool_size)
        # The last pair repeats an earlier key, so that every row has a question.
        picks = jnp.where(pair == last, picks[below(bits["last"], last)], jnp.append(picks, 0))
        keys = shuffled(bits["keys"], picks, self.keys)
        first_pair = jnp.argmax(keys[:, None] == keys[None, :], axis=1)
        if self.distinct_values:
            values = self.keys + shuffled(bits["values"], first_pair % self.values, self.values)
        else:
            values = self.keys + below(bits["values"], self.values)[first_pair]
        values = jnp.where(knobs["fixed_map"], self.fixed_value(keys), values)

        position = jnp.arange(self.row_tokens)
        is_real = position // 2 <= last
        is_value = is_real & (position % 2 == 1)
        is_answer = is_value & jnp.repeat(first_pair < pair, 2)
        on_all = self.loss_on == "all"
        return Rows(
            tokens=jnp.where(is_real, jnp.stack([keys, values], axis=1).reshape(-1), 0),
            is_real=is_real,
            is_answer=is_answer,
            in_loss=is_real & (position > 0) if on_all else is_answer,
            slots=position[1:] if on_all else position[3::2],
            is_candidate=is_value,
            referent=jnp.where(is_value, jnp.repeat(first_pair + 1, 2), 0),
            kinds={},
        )


def _round_at_random(bits: jax.Array, size: float | jax.Array) -> jax.Array:
    """Rounds up or down at random, so that the mean is `size`."""
    fraction, whole = jnp.modf(size)
    return whole.astype(jnp.int32) + chance(bits, fraction)


@dataclasses.dataclass(frozen=True)
class ZoologyMqar(Settings, Task):
    """MQAR as HazyResearch/zoology lays it out. `zoology_mqar` describes it and its settings.

    After the pairs, a row is cut into places of two tokens. A question takes one place: its key,
    and then its answer, which the model sees as filler. Its gap is the number of places before it.
    """

    name = "zoology_mqar"

    vocab_size: int = setting(256, at_least=4, at_most=1_000_000)
    length: int = setting(64, at_least=4, at_most=65_536)
    pairs: int = setting(4, at_least=1)

    @property
    def places(self) -> int:
        return self.length // 2 - self.pairs

    def validate(self) -> None:
        key_count = self.vocab_size // 2 - 1
        if self.length % 2 or self.pairs > min(self.places, key_count):
            raise UsageError(
                "zoology_mqar needs an even length of at least 4 tokens a pair, and a vocabulary "
                f"of more than 2 a pair, not length={self.length}, vocab_size={self.vocab_size} "
                f"and pairs={self.pairs}."
            )

    def knobs(self) -> Knobs:
        return {"noise": 1.0}

    def knob_ranges(self) -> Mapping[str, tuple[float, float]]:
        return {"noise": (0, 1)}

    def own_shortcut_level(self) -> float:
        """Returns the accuracy of answering with the pair that is most often asked at each gap.

        The first pairs draw their gaps first, and so tend to get the short ones. A stuck model
        learns that, and rises above the copy level with no lookup.
        """
        random = np.random.RandomState(0)  # its stream is frozen
        waits_SxG = random.exponential(size=(_PLACES_SIMULATED // self.places, self.places))
        # The order in which such waits end is a draw without replacement.
        gaps_SxP = np.argsort(waits_SxG / self._gap_weights(), axis=1)[:, : self.pairs]
        # The guesses are chosen on some rows and scored on others, so that luck earns nothing.
        choosing_SxP, scoring_SxP = np.array_split(gaps_SxP, 2)
        counts_PxG = np.stack([np.bincount(gaps, minlength=self.places) for gaps in choosing_SxP.T])
        guess_G = counts_PxG.argmax(axis=0)
        return float(np.mean(guess_G[scoring_SxP] == np.arange(self.pairs)))

    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Batch:
        bits = draw_bits(
            key,
            count,
            keys=SHUFFLE_BITS,
            values=SHUFFLE_BITS,
            gaps=self.pairs,
            filler=self.length,
            noise=self.length,
        )
        return (jax.vmap(self._build_row, (0, None))(bits, knobs),)

    def _build_row(self, bits: Bits, knobs: Knobs) -> Rows:
        pair_P = jnp.arange(self.pairs)
        first_value = self.vocab_size // 2
        keys_P = 1 + shuffled(bits["keys"], pair_P, first_value - 1)  # token 0 is the blank filler
        values_P = first_value + shuffled(bits["values"], pair_P, self.vocab_size - first_value)
        shown_at_P = 2 * pair_P + 1
        answer_at_P = 2 * (self.pairs + self._draw_gaps(bits["gaps"])) + 1

        is_random_L = chance(bits["noise"], knobs["noise"])
        inputs_L = jnp.where(is_random_L, below(bits["filler"], self.vocab_size), 0)
        inputs_L = inputs_L.at[shown_at_P - 1].set(keys_P)
        inputs_L = inputs_L.at[shown_at_P].set(values_P)
        inputs_L = inputs_L.at[answer_at_P - 1].set(keys_P)

        referent_L = jnp.zeros(self.length, jnp.int32)
        referent_L = referent_L.at[shown_at_P].set(pair_P + 1)
        referent_L = referent_L.at[answer_at_P].set(pair_P + 1)
        is_in_pairs_L = jnp.arange(self.length) < 2 * self.pairs
        is_answer_L = (referent_L > 0) & ~is_in_pairs_L
        return Rows(
            tokens=inputs_L.at[answer_at_P].set(values_P),
            is_real=jnp.ones(self.length, bool),
            is_answer=is_answer_L,
            in_loss=is_answer_L,
            slots=answer_at_P,
            is_candidate=(referent_L > 0) & is_in_pairs_L,
            referent=referent_L,
            kinds={},
            inputs=inputs_L,
        )

    def _gap_weights(self) -> np.ndarray:
        return np.arange(1, self.places + 1) ** (_GAP_POWER - 1)

    def _draw_gaps(self, bits_P: jax.Array) -> jax.Array:
        """Draws a gap for each pair in turn, from the power law over the places still free."""
        # Whole numbers give the same row on every machine. Their sum is far under 2**32, which
        # keeps `below` uniform.
        weights_G = np.round(2**20 * self._gap_weights()).astype(np.int32)

        def draw_one(free_G: jax.Array, bits: jax.Array) -> tuple[jax.Array, jax.Array]:
            ends_G = free_G.cumsum()
            gap = jnp.argmax(ends_G > below(bits, ends_G[-1]))
            return free_G.at[gap].set(0), gap

        _, gaps_P = jax.lax.scan(draw_one, jnp.asarray(weights_G), bits_P)
        return gaps_P


def zoology_mqar(vocab_size: int = 256, length: int = 64, pairs: int = 4) -> Task:
    """Makes an MQAR task in the layout of the Zoology benchmark.

    A row shows pairs of distinct keys and values, then asks for each key once, mostly soon after.
    The answers are labels, which the model never sees: random tokens fill the rest of its input.
    The knob `noise` is the share of that filler that stays random, and the other tokens are 0.

    Args:
        vocab_size: The number of tokens. Keys are from the lower half, and values from the upper.
        length: The number of tokens in a row. It must be even.
        pairs: The number of key-value pairs in a row, and so of questions.

    Returns:
        The task.

    Raises:
        UsageError: If the length is odd, or the row or the vocabulary is too small for the pairs.

    Examples:
        >>> import plateau_jax as pj
        >>> pj.zoology_mqar(vocab_size=512, length=128, pairs=8).name
        'zoology_mqar'
    """
    return ZoologyMqar(vocab_size, length, pairs)
