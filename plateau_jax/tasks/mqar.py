"""Multi-query associative recall: `A 3 B 7 C 1 A` is followed by `3`."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError
from plateau_jax.tasks.base import Batch, Knobs, Rows, Task
from plateau_jax.tasks.sampling import SHUFFLE_BITS, Bits, below, chance, draw_bits, shuffled


@dataclasses.dataclass(frozen=True)
class Mqar(Settings, Task):
    """`pairs` key-value pairs with keys drawn with replacement, then one pair shown before.

    Each row has its own map from keys to values. Every key that returns is a question.
    Keys are the tokens below `keys`, and values follow them. Two keys may share a value, which with
    few values lifts the shortcut far above the copy level. With `distinct_values` they do not, in
    a row's first `values` pairs.

    The knob `key_pool` is how many keys a row draws from, and the knob `pairs` shortens it. In
    either, a fraction mixes the two nearest sizes. `fixed_map` gives every row the same map.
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
        """The value that the fixed map gives to a key."""
        return self.keys + key % self.values

    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Batch:
        values = SHUFFLE_BITS if self.distinct_values else self.pairs
        bits = draw_bits(
            key, count, pool=1, picks=self.pairs, last=1, keys=SHUFFLE_BITS, values=values, pairs=1
        )
        return (jax.vmap(self._build_row, (0, None))(bits, knobs),)

    def _build_row(self, bits: Bits, knobs: Knobs) -> Rows:
        pair, last = jnp.arange(self.pairs + 1), _round_at_random(bits["pairs"], knobs["pairs"])
        picks = below(bits["picks"], _round_at_random(bits["pool"], knobs["key_pool"]))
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
    """One of the two nearest whole numbers, so that the mean is `size`."""
    fraction, whole = jnp.modf(size)
    return whole.astype(jnp.int32) + chance(bits, fraction)


_POWER = 0.01  # the chance of a gap g goes as g ** (_POWER - 1)


def zoology_mqar(vocab_size: int = 256, length: int = 64, pairs: int = 4) -> Task:
    """Pairs of distinct keys and values, then each key once more, mostly soon after.

    Keys are from the lower half of the vocabulary and values from the upper. Every other token is
    random; the knob `noise` is the share that is, and the rest are 0.
    """
    half, places = vocab_size // 2, length // 2 - pairs
    if length % 2 or not 1 <= pairs <= min(places, half - 1):
        raise UsageError(
            "zoology_mqar needs an even length of at least 4 tokens a pair, and a vocabulary of "
            f"more than 2 a pair, not length={length}, vocab_size={vocab_size} and pairs={pairs}."
        )
    # Whole numbers, so that a key gives the same row on every machine.
    weights = np.round(2**20 * np.arange(1, places + 1) ** (_POWER - 1)).astype(np.int32)

    def next_gap(left: jax.Array, bits: jax.Array) -> tuple[jax.Array, jax.Array]:
        gap = jnp.argmax(left.cumsum() > bits % left.sum())
        return jnp.where(jnp.arange(places) == gap, 0, left), gap

    def sample(key: jax.Array, noise: float = 1.0) -> tuple[jax.Array, ...]:
        sizes = np.cumsum([half - 1, half, pairs, 2 * places, 2 * places])
        bits = (jax.random.bits(key, (sizes[-1],), jnp.uint32) >> 8).astype(jnp.int32)
        for_keys, for_values, for_gaps, filler, coins = jnp.split(bits, sizes[:-1])
        keys, values = 1 + _distinct(for_keys, pairs), half + _distinct(for_values, pairs)
        shown = jnp.stack([keys, values, 1 + jnp.arange(pairs)], axis=1)
        _, gaps = jax.lax.scan(next_gap, jnp.asarray(weights), for_gaps)
        asked = (jnp.arange(places)[:, None] == gaps) @ shown  # zero where nothing is asked
        filler = jnp.where(coins < noise * 2**24, filler % vocab_size, 0).reshape(places, 2)
        later = jnp.where(asked[:, 2:] > 0, asked[:, :2], filler)
        number = jnp.concatenate([shown[:, 2], asked[:, 2]])
        referent = jnp.stack([0 * number, number], axis=1).reshape(-1)
        is_answer = (referent > 0) & (jnp.arange(length) >= 2 * pairs)
        return jnp.concatenate([shown[:, :2], later]).reshape(-1), is_answer, referent

    return Task.from_sampler(sample, vocab_size, most_answers=pairs, name="zoology_mqar")


def _distinct(bits: jax.Array, count: int) -> jax.Array:
    return jax.lax.top_k(bits.astype(jnp.float32), count)[1]  # 24 bits are exact in a float
