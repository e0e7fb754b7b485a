"""Applying a branch's levers: each only while its gate is open, and all in a fixed order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from plateau_jax.errors import UsageError
from plateau_jax.keys import stream
from plateau_jax.levers.arguments import STAGES, Trail
from plateau_jax.levers.base import Lever, fills, with_doses


class Treatment(NamedTuple):
    """The numbers that tell branches apart. A slot holds one lever's code, at any dose."""

    key: ArrayLike  # the raw key of the data order or seed
    first_update: ArrayLike  # the branch point
    doses: dict[str, dict[str, jax.Array]]  # by slot
    gates: Mapping[str, Any]  # by slot: the branch's arm has this lever, and it is still on


class Gated(NamedTuple):
    """One slot, as one branch sees it."""

    slot: str
    lever: Lever  # with this branch's doses
    key: jax.Array
    is_open: jax.Array
    is_needed: jax.Array | None  # whether any branch of the tile has it open; None to not ask

    def call(self, hook: str, *arguments: Any) -> Any:
        """A hook may edit its dictionaries in place, which must reach no other branch."""
        return getattr(self.lever, hook)(*copied(arguments))

    def select(self, changed: Any, unchanged: Any) -> Any:
        """What a hook returned if the gate is open, and else what it was given."""
        if jax.tree.map(jnp.shape, changed) != jax.tree.map(jnp.shape, unchanged):
            raise UsageError(
                f"A hook of {self.lever.name} returns another structure or shape than it is given. "
                "Keep both, and from `update` return the pair (updates, now.state)."
            )
        return choose(self.is_open, changed, unchanged)

    def when_open(self, change: Callable[[], Any], unchanged: Any) -> Any:
        """As `select`, but a tile that has no use for `change()` jumps over the work."""
        if self.is_needed is None:
            return self.select(change(), unchanged)
        return jax.lax.cond(
            self.is_needed, lambda: self.select(change(), unchanged), lambda: unchanged
        )


def gate(
    levers: Mapping[str, Lever], treatment: Treatment, key: jax.Array, needed: Mapping[str, Any]
) -> list[Gated]:
    # Sorted, so that joined levers act in one order whatever other arms the test has.
    return [
        Gated(
            slot,
            with_doses(lever, treatment.doses[slot]),
            stream(key, lever.name),
            treatment.gates[slot],
            needed.get(slot),
        )
        for slot, lever in sorted(levers.items())
    ]


def through(
    levers: Sequence[Gated], hook: str, value: Any, apply: Callable[[Gated, Any], Any]
) -> Trail:
    """Passes a value through each lever that fills this hook, stage by stage."""
    trail = [value]
    for stage in STAGES:
        for gated in levers:
            if gated.lever.stage == stage and fills(gated.lever, hook):
                value = apply(gated, value)
        trail.append(value)
    return Trail(*trail)


def copied(tree: Any) -> Any:
    """The same arrays, in new containers."""
    return jax.tree.map(lambda leaf: leaf, tree)


def choose(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    """Selects between two trees. Unlike a product with the gate, it lets no NaN through."""
    return jax.tree.map(lambda a, b: b if a is b else jnp.where(condition, a, b), if_true, if_false)
