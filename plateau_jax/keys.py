"""Makes every random key, and samples from their raw bits.

A root key comes from a name and a number, such as "order" and 2. Keys under it are derived by
name, not by splitting, so adding a stream cannot change what another one draws.

The built-in tasks sample by integer arithmetic, which gives the same rows on every device and JAX
version. They take all of a batch's bits in one call, since each call to the generator costs about
a second of CPU compilation.
"""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_GENERATOR = "threefry2x32"


def raw_roots(space: str, numbers: Sequence[int]) -> np.ndarray:
    """Returns the raw root keys of some seeds or data orders, a row each. Spaces never overlap."""
    return np.array([(zlib.crc32(space.encode()), number) for number in numbers], np.uint32)


def wrap(raw: jax.typing.ArrayLike) -> jax.Array:
    """Turns a raw key, which is two uint32, into a JAX key."""
    return jax.random.wrap_key_data(jax.numpy.asarray(raw), impl=_GENERATOR)


def root(space: str, number: int = 0) -> jax.Array:
    """Returns the root key of one seed or data order."""
    return wrap(raw_roots(space, [number])[0])


def stream(key: jax.Array, name: str) -> jax.Array:
    """Returns the key of the stream `name` under `key`."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


_ROUNDS = 16
SHUFFLE_BITS = 2 * (_ROUNDS + 1)  # how many 32-bit words `shuffled` takes

Bits = dict[str, jax.Array]


def draw_bits(key: jax.Array, rows: int, **sizes: int) -> Bits:
    """Draws `rows` x `size` random 32-bit words for each name. A new last name changes no other."""
    words = jax.random.bits(key, (sum(sizes.values()), rows), jnp.uint32).T
    ends = list(itertools.accumulate(sizes.values()))
    parts = jnp.split(words, ends[:-1], axis=1)
    return dict(zip(sizes, parts, strict=True))


def below(bits: jax.Array, size: int | jax.Array) -> jax.Array:
    """Returns integers in `range(size)`, uniform to within size / 2**32."""
    return (bits % jnp.asarray(size, jnp.uint32)).astype(jnp.int32)


def chance(bits: jax.Array, probability: float | jax.Array) -> jax.Array:
    """Returns bools that are true with this probability."""
    return (bits >> 8) < probability * 2.0**24


def shuffled(
    bits: jax.Array, index: jax.Array, size: int | jax.Array, lane: int | jax.Array = 0
) -> jax.Array:
    """Returns the entries `index` of a random permutation of `range(size)`, for size < 2**30.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Each round pairs x with
    pivot - x and swaps each pair on a coin flip, so it is a bijection. It needs no sort, and its
    cost grows with `index`, not with `size`. Each `lane` is another permutation from the same bits.
    """
    salts = bits[: _ROUNDS + 1]
    pivots = below(bits[_ROUNDS + 1 :], size)
    lane_salt = _mix(jnp.asarray(lane, jnp.uint32))

    def swap_or_not(x: jax.Array, round_: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        pivot, salt = round_
        partner = jnp.where(x > pivot, pivot - x + size, pivot - x)
        coin = _mix(jnp.maximum(x, partner).astype(jnp.uint32) ^ salt ^ lane_salt) >> 31
        return jnp.where(coin == 1, partner, x), None

    def rounds(unroll: bool) -> jax.Array:
        start = (index + pivots[0]) % size
        return jax.lax.scan(swap_or_not, start, (pivots[1:], salts[1:]), unroll=unroll)[0]

    # A GPU launches two kernels for each turn of a loop. A CPU takes long to compile it unrolled.
    return jax.lax.platform_dependent(cpu=lambda: rounds(False), default=lambda: rounds(True))


def _mix(x: jax.Array) -> jax.Array:
    """Applies MurmurHash3's finaliser, up to the step that settles the top bit."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    return (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def raw_keys(tree: Any) -> Any:
    """Returns a tree with each random key in it as integers."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)
