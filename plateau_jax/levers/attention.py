"""Levers that change attention: its scores, its weights, or where it is taught to look."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.keys import chance
from plateau_jax.levers.arguments import (
    ADDS,
    SCALES,
    Attention,
    Check,
    Evidence,
    Moment,
    Observation,
)
from plateau_jax.levers.base import FadingLever, Lever
from plateau_jax.models.tap import HOW_TO_TAP


def require_tap(experiment: Experiment) -> None:
    """Raises `UsageError` unless the model shows its attention to levers."""
    if not experiment.tapped_layers:
        raise UsageError(f"the model's attention cannot be seen. {HOW_TO_TAP}")


def _sum_visible(seen: Observation, values_of: Callable[[Attention], jax.Array]) -> jax.Array:
    """Sums the values over every layer, row, head, query and visible position."""
    sums = [jnp.where(layer.visible, values_of(layer), 0).sum() for layer in seen.attention]
    return jnp.stack(sums).sum()


def attention_entropy(seen: Observation) -> jax.Array:
    """Returns the mean entropy of a query's attention, in nats and before any dropout."""
    entropy = _sum_visible(seen, lambda layer: jax.scipy.special.entr(layer.weights.untouched))
    queries = _sum_visible(seen, lambda layer: layer.weights.untouched)  # each query's sum to 1
    return entropy / queries


def first_entropy(seen: Observation) -> jax.Array:
    """Returns the entropy in the first update, when a branch has its control's weights and rows."""
    return jnp.where(seen.clock == 0, attention_entropy(seen), jnp.nan)


def score_gain(seen: Observation) -> jax.Array:
    """Returns the factor that the scores were multiplied by."""
    after = _sum_visible(seen, lambda layer: jnp.square(layer.scores.scaled))
    before = _sum_visible(seen, lambda layer: jnp.square(layer.scores.replaced))
    return jnp.sqrt(after / before)


@dataclasses.dataclass(frozen=True)
class Sharpen(FadingLever):
    """Multiplies attention scores by `factor`, which falls back to 1 over `fade` updates.

    With `fade=0` it stays.

    Attributes:
        factor: The multiplier at the branch point.
        fade: The updates until the multiplier is 1. By default, 3/8 of `test.usual_wait`.
    """

    name = "sharpen"
    examples = ("factor=12/24",)
    stage = SCALES
    measures = (score_gain, first_entropy, attention_entropy)
    usual_fade = 3 / 8

    factor: float = setting(4.0, above=1, at_most=1000)

    def resolve(self, experiment: Experiment) -> Self:
        require_tap(experiment)
        return super().resolve(experiment)

    def _gain(self, clock: Any) -> Any:
        return 1 + (self.factor - 1) * self.strength(clock)

    def scores(self, scores: jax.Array, visible: jax.Array, now: Moment) -> jax.Array:
        return jnp.asarray(scores * self._gain(now.clock))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        gain = evidence.follows(score_gain, self._gain, 0.01)
        return [gain, evidence.report(first_entropy), evidence.report(attention_entropy)]


def _variance(scores: jax.Array, visible: jax.Array) -> jax.Array:
    """Returns the variance of each query's visible scores. A softmax ignores their mean."""
    count = jnp.maximum(visible.sum(axis=-1, keepdims=True), 1)
    centred = scores - jnp.where(visible, scores, 0).sum(axis=-1, keepdims=True) / count
    return jnp.where(visible, jnp.square(centred), 0).sum(axis=-1, keepdims=True) / count


def score_jitter(seen: Observation) -> jax.Array:
    """Returns the RMS of what was added to the scores, over their standard deviation."""
    added = _sum_visible(seen, lambda layer: jnp.square(layer.scores.final - layer.scores.scaled))
    variance = _sum_visible(seen, lambda layer: _variance(layer.scores.scaled, layer.visible))
    return jnp.sqrt(added / variance)


@dataclasses.dataclass(frozen=True)
class ScoreNoise(FadingLever):
    """Adds Gaussian noise to each query's attention scores, at `size` times their own spread.

    It fades out over `fade` updates. With `fade=0` it stays.

    Attributes:
        size: The noise's standard deviation at the branch point, over that of the scores.
        fade: The updates until the noise is gone. By default, half of `test.usual_wait`.
    """

    name = "score_noise"
    examples = ("size=1",)
    stage = ADDS
    measures = (score_jitter, first_entropy, attention_entropy)

    size: float = setting(0.5, at_least=1e-3, at_most=100)

    def resolve(self, experiment: Experiment) -> Self:
        require_tap(experiment)
        return super().resolve(experiment)

    def _size(self, clock: Any) -> Any:
        return self.size * self.strength(clock)

    def scores(self, scores: jax.Array, visible: jax.Array, now: Moment) -> jax.Array:
        # With a gradient here, the model would learn to shrink the noise by flattening its scores.
        spread = jnp.sqrt(_variance(jax.lax.stop_gradient(scores), visible))
        noise = spread * jax.random.normal(now.key, scores.shape)
        return jnp.asarray(scores + self._size(now.clock) * noise)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        jitter = evidence.follows(score_jitter, self._size, 0.1)
        return [jitter, evidence.report(first_entropy), evidence.report(attention_entropy)]


def dropped_share(seen: Observation) -> jax.Array:
    """Returns the share of the nonzero attention weights that were set to zero."""

    def is_nonzero(layer: Attention) -> jax.Array:
        return layer.weights.untouched > 0

    dropped = _sum_visible(seen, lambda layer: is_nonzero(layer) & (layer.weights.final == 0))
    return dropped / _sum_visible(seen, is_nonzero)


@dataclasses.dataclass(frozen=True)
class AttentionDropout(Lever):
    """Drops the share `rate` of attention weights at random, and scales up the rest.

    Attributes:
        rate: The probability that an attention weight is dropped.
    """

    name = "attention_dropout"
    examples = ("rate=0.3",)
    measures = (dropped_share,)

    rate: float = setting(0.1, at_least=1e-3, at_most=0.99)

    def resolve(self, experiment: Experiment) -> Self:
        require_tap(experiment)
        return self

    def weights(self, weights: jax.Array, now: Moment) -> jax.Array:
        is_dropped = chance(jax.random.bits(now.key, weights.shape, jnp.uint32), self.rate)
        return jnp.where(is_dropped, 0, weights / (1 - self.rate))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        return [evidence.near(dropped_share, self.rate, 0.1)]


def source_surprise(seen: Observation) -> jax.Array:
    """Returns minus the log of the last layer's attention on where an answer was shown before."""
    last = max(attention.layer for attention in seen.attention)
    tally = jnp.zeros(2)
    for attention in seen.attention:
        if attention.layer == last:
            tally += _tally_surprise(attention)
    surprise, answers = tally
    return surprise / jnp.maximum(answers, 1)


def _tally_surprise(layer: Attention) -> jax.Array:
    """Returns one layer's summed surprise, and the number of answers in that sum."""
    rows = layer.rows

    def at_next_token(array_BxL: jax.Array) -> jax.Array:
        return jnp.take_along_axis(array_BxL, layer.queries + 1, axis=1, mode="clip")

    is_asked_BxQ = at_next_token(rows.is_answer) & (layer.queries + 1 < rows.tokens.shape[1])
    is_source_BxQxL = at_next_token(rows.referent)[..., None] == rows.referent[:, None]
    # Heads are averaged before the log, so that one head can do the job.
    weights_BxQxL = layer.weights.untouched.mean(axis=1)
    on_source_BxQ = (weights_BxQxL * is_source_BxQxL).sum(axis=-1)
    surprise_BxQ = jnp.where(is_asked_BxQ, -jnp.log(on_source_BxQ + 1e-12), 0)
    return jnp.array([surprise_BxQ.sum(), is_asked_BxQ.sum()])


def added_loss(seen: Observation) -> jax.Array:
    return jnp.asarray(seen.added_loss)


@dataclasses.dataclass(frozen=True)
class SuperviseAttention(Lever):
    """Teaches the last layer to attend to the places that hold the answer.

    It adds to the loss, at `weight`, minus the log of the attention on those places. Real data has
    no such labels, so it diagnoses and does not cure.

    Attributes:
        weight: The coefficient of the added term.
    """

    name = "supervise_attention"
    examples = ("weight=0.1",)
    measures = (source_surprise, added_loss)

    weight: float = setting(1.0, above=0, at_most=1000)

    def resolve(self, experiment: Experiment) -> Self:
        require_tap(experiment)
        if not experiment.task.has_roles:
            raise UsageError("the task does not say where an answer was shown. Add `referent`.")
        return self

    def loss(self, added: jax.Array, seen: Observation, now: Moment) -> jax.Array:
        return added + self.weight * source_surprise(seen)

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        surprise = evidence.report(source_surprise)
        is_lower = surprise.treated < surprise.control
        return [
            evidence.require(source_surprise, "under the control's", is_lower),
            evidence.near(added_loss, self.weight * surprise.treated, 0.01),
        ]
