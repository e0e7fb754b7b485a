"""The graded language: name an entity from its description, in the same words or in fresh ones.

A document is a run of segments, each a description and then a name.
Shapes: B rows, L tokens a row, S segments, D words a description, T = S * D words.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax.config import Settings, setting
from plateau_jax.errors import UsageError
from plateau_jax.keys import SHUFFLE_BITS, Bits, below, chance, draw_bits, shuffled, stream
from plateau_jax.tasks.base import Batch, Knobs, Rows, Task


@dataclasses.dataclass(frozen=True)
class Graded(Settings, Task):
    """The post's graded language: entities are introduced, and later mentioned.

    A mention picks evenly among the entities shown so far, and its answer is the entity's name.
    It repeats the introduction's words (verbatim), or uses synonyms (a restatement).

    It has two knobs: `restatement_share`, and `reuse_words`, with which all of a document's
    restatements use the same word for a property.

    Attributes:
        properties: The number of properties. An entity is a sequence of them.
        words_per_property: The number of synonyms for each property.
        names: The number of names. They are the first tokens, and words follow, by property.
        description_length: The number of words in a description.
        mentions: The number of mentions, and so of questions, in a document.
        entity_mix: Buckets of documents, each as (fewest entities, most entities, share of the
            rows). Each bucket has its own row length.
        reported_buckets: Further evaluation sets, each as (fewest entities, most entities).
        introduced_first: How many introductions open a document. The others fall at random among
            the mentions.
        restatement_share: The chance that a mention is a restatement.
        verbatim_until: The update before which training has no restatements.
        loss_on: Whether the loss covers the mentions' `answers`, all `names` (the introductions'
            too), or `all` tokens.
    """

    name = "graded"
    takeoff_kind = "restatement"
    prerequisites: ClassVar[Mapping[str, float]] = {"verbatim_accuracy": 0.95}
    threshold_from_checkpoint = True

    properties: int = setting(16, at_least=2, at_most=4096)
    words_per_property: int = setting(432, at_least=2, at_most=100_000)
    names: int = setting(256, at_least=2, at_most=1_000_000)
    description_length: int = setting(9, at_least=1, at_most=64)
    mentions: int = setting(12, at_least=1, at_most=1024)
    entity_mix: tuple[tuple[int, ...], ...] = setting(
        ((2, 3, 40), (4, 7, 18), (8, 15, 3), (16, 31, 2), (32, 64, 1)), at_least=1
    )
    reported_buckets: tuple[tuple[int, ...], ...] = setting(((4, 7), (32, 64)), at_least=1)
    introduced_first: int = setting(2, at_least=1)
    restatement_share: float = setting(0.5, above=0, at_most=0.99)
    verbatim_until: int = setting(20_000, at_least=0)
    loss_on: Literal["answers", "names", "all"] = setting("answers", added=True)

    def validate(self) -> None:
        if not self.entity_mix or any(len(b) != 3 or b[0] > b[1] for b in self.entity_mix):
            raise UsageError("entity_mix must list (fewest, most, share), as in [(2,3,3),(4,7,1)].")
        if any(len(b) != 2 or b[0] > b[1] for b in self.reported_buckets):
            raise UsageError("reported_buckets must list (fewest, most), as in [(4,7),(32,64)].")
        entities = max(bucket[1] for bucket in self.entity_mix + self.reported_buckets)
        if entities > min(self.names, self.properties**self.description_length):
            raise UsageError(
                f"entity_mix or reported_buckets asks for {entities} entities, but each needs its "
                "own name and description. Raise names, properties or description_length."
            )
        words = (entities + self.mentions) * self.description_length
        # Twice a property's mean use plus 64 is overrun with a probability under 1e-20.
        needed = min(words, 2 * words // self.properties + 64)
        if self.words_per_property < needed:
            raise UsageError(
                f"words_per_property must be at least {needed} for {entities} entities and "
                f"{self.mentions} mentions, or a document could run out of fresh words."
            )

    @property
    def vocab_size(self) -> int:
        return self.names + self.properties * self.words_per_property

    @property
    def output_size(self) -> int:
        return self.vocab_size if self.loss_on == "all" else self.names

    @property
    def ordinary_from(self) -> int:
        return self.verbatim_until

    def knobs(self) -> Knobs:
        return {"restatement_share": self.restatement_share, "reuse_words": False}

    def knob_ranges(self) -> Mapping[str, tuple[float, float]]:
        return {"restatement_share": (0, 1), "reuse_words": (0, 1)}

    def knobs_at(self, update: jax.Array) -> Knobs:
        share = jnp.where(update < self.verbatim_until, 0.0, self.restatement_share)
        return self.knobs() | {"restatement_share": share}

    @property
    def _total_shares(self) -> int:
        return sum(share for _, _, share in self.entity_mix)

    def check_count(self, name: str, count: int) -> None:
        if count % self._total_shares:
            raise UsageError(
                f"{name} must be a multiple of {self._total_shares}, the sum of the shares in "
                f"task.entity_mix, not {count}."
            )

    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Batch:
        return tuple(
            self._draw_bucket(key, count * share // self._total_shares, fewest, most, knobs)
            for fewest, most, share in self.entity_mix
        )

    def draw_subsets(self, key: jax.Array, count: int) -> dict[str, Batch]:
        return {
            f"{fewest}_{most}": (self._draw_bucket(key, count, fewest, most, self.knobs()),)
            for fewest, most in self.reported_buckets
        }

    def descriptions(self, tokens_BxL: np.ndarray) -> np.ndarray | None:
        if self.description_length == 1:
            return None
        positions_L = np.arange(tokens_BxL.shape[1])
        preceding_LxD = positions_L[:, None] - np.arange(self.description_length) - 1
        return (tokens_BxL[:, preceding_LxD] - self.names) // self.words_per_property

    def _draw_bucket(
        self, key: jax.Array, count: int, fewest: int, most: int, knobs: Knobs
    ) -> Rows:
        segments = most + self.mentions
        bits = draw_bits(
            stream(key, f"graded {fewest} {most}"),
            count,
            size=1,
            picks=segments,
            forms=segments,
            properties=most * self.description_length,
            places=SHUFFLE_BITS,
            names=SHUFFLE_BITS,
            codes=SHUFFLE_BITS,
            words=SHUFFLE_BITS,
        )
        return jax.vmap(lambda row: self._build_document(row, fewest, most, knobs))(bits)

    def _build_document(self, bits: Bits, fewest: int, most: int, knobs: Knobs) -> Rows:
        # Choose which segments are mentions, of which entity, and of which kind.
        entities = fewest + below(bits["size"][0], most - fewest + 1)
        segment_S = jnp.arange(most + self.mentions)
        is_real_S = segment_S < entities + self.mentions
        opening = jnp.minimum(self.introduced_first, entities)
        place_S = shuffled(bits["places"], segment_S - opening, entities + self.mentions - opening)
        is_mention_S = is_real_S & (segment_S >= opening) & (place_S < self.mentions)
        is_introduction_S = is_real_S & ~is_mention_S
        shown_S = jnp.cumsum(is_introduction_S)
        entity_S = jnp.where(is_mention_S, below(bits["picks"], shown_S), shown_S - 1)
        is_restated_S = is_mention_S & chance(bits["forms"], knobs["restatement_share"])
        is_verbatim_S = is_mention_S & ~is_restated_S

        # Choose the words. A verbatim mention copies those of its introduction.
        property_SxD = self._describe_entities(bits, most)[entity_S]
        word_SxD = self._choose_words(
            bits, property_SxD, is_introduction_S, is_restated_S, knobs["reuse_words"]
        )
        introduction_S = jnp.argmax(entity_S[:, None] == entity_S[None, :], axis=1)
        word_SxD = jnp.where(is_verbatim_S[:, None], word_SxD[introduction_S], word_SxD)
        tokens = jnp.column_stack([word_SxD, shuffled(bits["names"], entity_S, self.names)])

        # Lay the segments end to end.
        span = self.description_length + 1
        is_real = jnp.repeat(is_real_S, span)
        position = jnp.arange(is_real.size)
        is_name = is_real & (position % span == span - 1)
        is_answer = is_name & jnp.repeat(is_mention_S, span)
        nth_mention = jnp.arange(1, self.mentions + 1)
        mention = jnp.argmax(jnp.cumsum(is_mention_S) == nth_mention[:, None], axis=1)
        in_loss, slots = {
            "answers": (is_answer, mention * span + span - 1),
            "names": (is_name, position[span - 1 :: span]),
            "all": (is_real & (position > 0), position[1:]),
        }[self.loss_on]
        return Rows(
            tokens=jnp.where(is_real, tokens.reshape(-1), 0),
            is_real=is_real,
            is_answer=is_answer,
            in_loss=in_loss,
            slots=slots,
            is_candidate=is_name,
            referent=jnp.where(is_name, jnp.repeat(entity_S + 1, span), 0),
            kinds={
                "verbatim": jnp.repeat(is_verbatim_S, span),
                "restatement": jnp.repeat(is_restated_S, span),
            },
        )

    def _describe_entities(self, bits: Bits, count: int) -> jax.Array:
        """Returns `count` different sequences of D properties.

        Each starts with the digits of a distinct number in base `properties`. The rest is random.
        """
        digits = min(self.description_length, int(29 / math.log2(self.properties)))
        codes = shuffled(bits["codes"], jnp.arange(count), self.properties**digits)
        head = codes[:, None] // self.properties ** jnp.arange(digits) % self.properties
        rest = below(bits["properties"], self.properties).reshape(count, -1)
        return jnp.hstack([head, rest[:, digits:]])

    def _choose_words(
        self,
        bits: Bits,
        property_SxD: jax.Array,
        is_introduction_S: jax.Array,
        is_restated_S: jax.Array,
        reuse: jax.Array,
    ) -> jax.Array:
        """Returns SxD word tokens.

        Each document shuffles a property's words, and its n-th fresh use takes the n-th of them.
        """
        property_T = property_SxD.reshape(-1)
        is_restated_T = jnp.repeat(is_restated_S, self.description_length)
        is_fresh_T = jnp.repeat(is_introduction_S, self.description_length) | is_restated_T
        same_TxT = property_T[:, None] == property_T[None, :]
        use_T = jnp.tril(same_TxT & is_fresh_T, k=-1).sum(axis=1)
        first_restated_T = jnp.argmax(same_TxT & is_restated_T, axis=1)
        use_T = jnp.where(is_restated_T & reuse, use_T[first_restated_T], use_T)
        word_T = shuffled(bits["words"], use_T, self.words_per_property, lane=property_T)
        token_T = self.names + property_T * self.words_per_property + word_T
        return token_T.reshape(property_SxD.shape)
