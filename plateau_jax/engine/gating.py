"""Applies a branch's levers, and detects whether they changed anything.

Batched branches all run the same code, so a control runs the treated arm's levers too. Each
lever has a *gate*, a traced boolean: where it is closed, the hook's result is thrown away. Turning
a lever off therefore needs no new compilation.

A *slot* holds one lever's code. Arms that differ only in their doses share a slot.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from plateau_jax.errors import checking_shapes
from plateau_jax.keys import stream
from plateau_jax.levers.arguments import STAGES, Observation, Trail
from plateau_jax.levers.base import Lever, overrides, with_doses

_ROUNDING = 1e-4  # a change below this share of an array's norm counts as none


class Treatment(NamedTuple):
    """The traced numbers that tell one branch from another."""

    key: ArrayLike  # the raw key of the data order or seed
    first_update: ArrayLike  # the update of the branch point
    doses: dict[str, dict[str, jax.Array]]  # by slot, then by the lever's field
    gates: Mapping[str, Any]  # by slot; true if the branch has this lever and it is still on
    is_past_until: ArrayLike = False  # if so, the levers' measures take no more readings


class Gated(NamedTuple):
    """One slot's lever, with one branch's doses, random key and gate."""

    slot: str
    lever: Lever
    key: jax.Array
    is_open: jax.Array
    is_needed: jax.Array | None  # whether it is open anywhere in this `vmap`; None never skips it

    def call(self, hook: str, *arguments: Any) -> Any:
        """Calls a hook on copies, so that editing a dictionary in place has no other effect."""
        return getattr(self.lever, hook)(*copy_containers(arguments))

    def select(self, changed: Any, unchanged: Any) -> Any:
        """Returns what a hook returned if the gate is open, and else what it was given."""
        with checking_shapes(
            f"A hook of {self.lever.name} returns another structure or shape than it is given. "
            "Keep both, and from `update` return the pair (updates, now.state)."
        ):
            chex.assert_trees_all_equal_shapes(_as_shaped(changed), _as_shaped(unchanged))
        return choose(self.is_open, changed, unchanged)

    def when_open(self, change: Callable[[], Any], unchanged: Any) -> Any:
        """Like `select(change(), unchanged)`, but skips the work if no branch needs it."""

        def apply() -> Any:
            return self.select(change(), unchanged)

        if self.is_needed is None:
            return apply()
        return jax.lax.cond(self.is_needed, apply, lambda: unchanged)


def gate(
    levers: Mapping[str, Lever], treatment: Treatment, key: jax.Array, needed: Mapping[str, Any]
) -> list[Gated]:
    """Gives each slot's lever one branch's doses, its gate, and a random stream of its own."""
    gated = []
    # Sorted, so that joined levers act in one order whatever other arms the test has.
    for slot, lever in sorted(levers.items()):
        dosed = with_doses(lever, treatment.doses[slot])
        own_key = stream(key, lever.name)
        gated.append(Gated(slot, dosed, own_key, treatment.gates[slot], needed.get(slot)))
    return gated


def through(
    levers: Sequence[Gated], hook: str, value: Any, apply: Callable[[Gated, Any], Any]
) -> Trail:
    """Passes a value through each lever that defines this hook, in the order of their stages.

    Args:
        apply: Calls the hook of one lever on the value so far, and returns the new value.

    Returns:
        The value as it came in, and after each stage.
    """
    trail = [value]
    for stage in STAGES:
        for gated in levers:
            if gated.lever.stage == stage and overrides(gated.lever, hook):
                value = apply(gated, value)
        trail.append(value)
    return Trail(*trail)


def choose(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    """Selects between two trees. Unlike a product with the gate, this lets no NaN through."""
    return jax.tree.map(lambda a, b: b if a is b else jnp.where(condition, a, b), if_true, if_false)


def copy_containers(tree: Any) -> Any:
    """Returns the same arrays in new dictionaries, lists and tuples."""
    return jax.tree.map(lambda leaf: leaf, tree)


def _as_shaped(tree: Any) -> Any:
    """Gives every leaf a `.shape`, which chex needs: a hook may return a Python number."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.float32), tree)


# Training amplifies rounding, so two branches that drift apart do not prove that a lever did
# anything. These functions compare each hook's input with its output, within one update.


def has_acted(levers: Sequence[Gated], seen: Observation, trails: Sequence[Trail]) -> jax.Array:
    """Returns 1 if a lever changed a trail, the loss, the rows' shape or the attention, else 0."""
    changes = [has_changed(trails), seen.added_loss != 0]
    changes += [gated.is_open for gated in levers if any_fills([gated], "reshape", "resize")]
    if any_fills(levers, "scores", "weights"):
        for layer in seen.attention:
            untouched = jax.nn.softmax(layer.scores.untouched, where=layer.visible)
            final = jnp.where(layer.visible, layer.weights.final, 0)
            changes.append(_differs(untouched, final))
    return jnp.array(changes, jnp.float32).max()


def has_changed(trails: Sequence[Trail]) -> jax.Array:
    """Returns 1 if any trail ends further from its start than rounding explains, else 0."""
    changes = [False]
    for trail in trails:
        changes += jax.tree.leaves(jax.tree.map(_differs, trail.untouched, trail.final))
    return jnp.array(changes).any().astype(jnp.float32)


def any_fills(levers: Sequence[Gated], *hooks: str) -> bool:
    """Returns whether any of the levers defines any of these hooks."""
    return any(overrides(gated.lever, hook) for gated in levers for hook in hooks)


def _differs(old: Any, new: Any) -> Any:
    if old is new:
        return False
    if not jnp.issubdtype(jnp.asarray(old).dtype, jnp.floating):
        return jnp.any(old != new)
    old = jnp.float32(old)
    new = jnp.float32(new)
    return jnp.square(new - old).sum() > _ROUNDING**2 * jnp.square(old).sum()
