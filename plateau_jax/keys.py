"""Makes every random key.

A root key comes from a name and a number, such as "order" and 2. Keys under it are derived by
name, not by splitting, so adding a stream cannot change what another one draws.
"""

import zlib
from collections.abc import Sequence

import jax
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
