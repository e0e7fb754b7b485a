"""Multi-query associative recall (MQAR): `A 3 B 7 C 1 A` is followed by `3`.

Shapes: L tokens a row, P pairs, G places for a question after the pairs.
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

_GAP_POWER = 0.01  # in `zoology_mqar`, the chance of a gap g goes as g ** (_GAP_POWER - 1)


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


def zoology_mqar(vocab_size: int = 256, length: int = 64, pairs: int = 4) -> Task:
    """Makes an MQAR task in the layout of the Zoology benchmark.

    A row shows pairs of distinct keys and values, then asks for each key once, mostly soon after.
    Random tokens fill the rest. The knob `noise` is the share of that filler that stays random,
    and the other filler tokens are 0.

    Args:
        vocab_size: The number of tokens. Keys are from the lower half, and values from the upper.
        length: The number of tokens in a row. It must be even.
        pairs: The number of key-value pairs in a row, and so of questions.

    Returns:
        The task, made with `Task.from_sampler`.

    Raises:
        UsageError: If the length is odd, or the row or the vocabulary is too small for the pairs.

    Example:
        >>> import plateau_jax as pj
        >>> pj.zoology_mqar(vocab_size=512, length=128, pairs=8).name
        'zoology_mqar'
    """
    half = vocab_size // 2
    places = length // 2 - pairs
    if length % 2 or not 1 <= pairs <= min(places, half - 1):
        raise UsageError(
            "zoology_mqar needs an even length of at least 4 tokens a pair, and a vocabulary of "
            f"more than 2 a pair, not length={length}, vocab_size={vocab_size} and pairs={pairs}."
        )
    # Whole numbers, so that a key gives the same row on every machine.
    weights_G = np.round(2**20 * np.arange(1, places + 1) ** (_GAP_POWER - 1)).astype(np.int32)

    def draw_gap(free_weights_G: jax.Array, bits: jax.Array) -> tuple[jax.Array, jax.Array]:
        gap = jnp.argmax(free_weights_G.cumsum() > bits % free_weights_G.sum())
        return jnp.where(jnp.arange(places) == gap, 0, free_weights_G), gap

    def sample(key: jax.Array, noise: float = 1.0) -> tuple[jax.Array, ...]:
        ends = np.cumsum([half - 1, half, pairs, 2 * places, 2 * places])
        bits = (jax.random.bits(key, (ends[-1],), jnp.uint32) >> 8).astype(jnp.int32)
        key_bits, value_bits, gap_bits, filler_bits, noise_bits = jnp.split(bits, ends[:-1])

        keys_P = 1 + _choose_distinct(key_bits, pairs)
        values_P = half + _choose_distinct(value_bits, pairs)
        # The columns are the key, the value and the pair's number, counted from 1.
        shown_Px3 = jnp.stack([keys_P, values_P, 1 + jnp.arange(pairs)], axis=1)
        _, gaps_P = jax.lax.scan(draw_gap, jnp.asarray(weights_G), gap_bits)
        asked_Gx3 = (jnp.arange(places)[:, None] == gaps_P) @ shown_Px3  # 0 where nothing is asked
        filler = jnp.where(noise_bits < noise * 2**24, filler_bits % vocab_size, 0)
        filler_Gx2 = filler.reshape(places, 2)
        later_Gx2 = jnp.where(asked_Gx3[:, 2:] > 0, asked_Gx3[:, :2], filler_Gx2)

        number = jnp.concatenate([shown_Px3[:, 2], asked_Gx3[:, 2]])
        referent_L = jnp.stack([0 * number, number], axis=1).reshape(-1)
        is_answer_L = (referent_L > 0) & (jnp.arange(length) >= 2 * pairs)
        tokens_L = jnp.concatenate([shown_Px3[:, :2], later_Gx2]).reshape(-1)
        return tokens_L, is_answer_L, referent_L

    return Task.from_sampler(sample, vocab_size, most_answers=pairs, name="zoology_mqar")


def _choose_distinct(bits: jax.Array, count: int) -> jax.Array:
    """Returns `count` different integers in `range(len(bits))`."""
    return jax.lax.top_k(bits.astype(jnp.float32), count)[1]  # 24 bits are exact in a float
