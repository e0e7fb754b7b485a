"""What the engine asks of a model.

Shapes: B rows, L tokens a row, Q queries a row, H heads, V logits, N positions of all rows.
"""

import abc
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Params = Any
Matrices = dict[str, tuple[int, int]]  # a leaf's path, and its shape as a matrix

_NOT_HIDDEN = re.compile(r"emb|head|logit|norm|bias|qkv|c_attn|wte|wpe|(^|/)pos", re.IGNORECASE)
_HALVES = {
    half: re.compile(rf"(^|/)(w_?|to_)?({names})(_?proj)?(/|$)", re.IGNORECASE)
    for half, names in {"copy": "value|v|output|out|o", "match": "query|q|key|k"}.items()
}
# These are hidden even where a side is as long as the vocabulary.
_ATTENTION = re.compile(r"att(n|ention)|(^|/)(query|key|value)/", re.IGNORECASE)
_HEADS_LAST = re.compile(r"(^|/)(query|key|value)/")


class Scores(NamedTuple):
    """One layer's attention, just before the softmax."""

    layer: int
    values: jax.Array  # BxHxQxL
    visible: jax.Array  # broadcasts to BxHxQxL
    queries: jax.Array  # BxQ, or 1xQ; the position that each row of scores belongs to


# A tap turns scores into attention weights. It may read them, or change them, on the way.
Tap = Callable[[Scores], jax.Array]


class Block(NamedTuple):
    """Rows of one length, as a model takes them."""

    tokens: jax.Array  # BxL
    at: jax.Array  # BxQ; the positions after which logits are wanted
    tap: Tap | None = None  # None if nothing reads or changes the attention


def attend(scores: Scores) -> jax.Array:
    """The tap that changes nothing."""
    return jax.nn.softmax(jnp.where(scores.visible, scores.values, -jnp.inf), axis=-1)


def path_name(path: jax.tree_util.KeyPath) -> str:
    """A leaf's path, as in `block_0/query/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_path(tree: Params) -> dict[str, Any]:
    """The leaves by their paths, in the tree's order."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def shapes_by_path(tree: Params) -> dict[str, tuple[int, ...]]:
    return {path: leaf.shape for path, leaf in by_path(tree).items()}


def as_matrices(params: Params) -> Matrices:
    """Every leaf that can be seen as a matrix."""
    matrices = {}
    for path, leaf in jax.tree.leaves_with_path(params):
        name, shape = path_name(path), leaf.shape
        if len(shape) in (2, 3):
            # Flax keeps heads as an axis: last in query, key and value, first in the output.
            split = 1 if _HEADS_LAST.search(name) else -1
            matrices[name] = (math.prod(shape[:split]), math.prod(shape[split:]))
    return matrices


class Model(abc.ABC):
    """A causal sequence model.

    Make one with `from_functions`, `from_linen` or `from_nnx`. Nothing else here is public. Each
    takes `parts`: regular expressions for the paths of the `hidden`, `copy` and `match` weights,
    where their names do not say.
    """

    @staticmethod
    def from_functions(
        init: Callable[..., Params],
        apply: Callable[..., jax.Array],
        *,
        parts: Mapping[str, str] | None = None,
    ) -> "Model":
        """`init(key)` gives the parameters, and `apply(params, tokens)` the BxLxV logits.

        If `apply` has an argument `key`, it gets a random key in training, and None otherwise.
        """
        from plateau_jax.models.adapters import from_functions

        return from_functions(init, apply, parts)

    @staticmethod
    def from_linen(module: Any, *, parts: Mapping[str, str] | None = None) -> "Model":
        """A Flax Linen module from BxL tokens to BxLxV logits.

        An argument such as `train`, `is_training` or `deterministic` is set for dropout.
        """
        from plateau_jax.models.adapters import from_linen

        return from_linen(module, parts)

    @staticmethod
    def from_nnx(build: Callable[..., Any], *, parts: Mapping[str, str] | None = None) -> "Model":
        """`build(rngs)` makes a Flax NNX module from BxL tokens to BxLxV logits."""
        from plateau_jax.models.adapters import from_nnx

        return from_nnx(build, parts)

    @abc.abstractmethod
    def init(self, key: jax.Array, vocab_size: int, output_size: int) -> Params:
        """Fresh parameters."""

    def for_rows(self, length: int) -> "Model":
        """The model, told how long the rows are."""
        return self

    def variables(self, key: jax.Array) -> dict[str, jax.Array]:
        """By path, the fresh arrays that it holds besides its parameters. Nothing trains them."""
        return {}

    def with_variables(self, variables: Mapping[str, Any]) -> "Model":
        """The model, with these in place of its own."""
        return self

    def in_training(self, key: jax.Array) -> "Model":
        """The model with its dropout on."""
        return self

    @abc.abstractmethod
    def logits(
        self, params: Params, tokens_BxL: jax.Array, at_BxQ: jax.Array, tap: Tap = attend
    ) -> jax.Array:
        """BxQxV logits for the tokens that follow the positions `at_BxQ`."""

    def prepare(self, params: Params, dtype: DTypeLike, tokens: int) -> Any:
        """The work on the parameters alone, done once for a batch of so many tokens."""
        return params

    def forward(self, prepared: Any, blocks: Sequence[Block]) -> jax.Array:
        """NxV logits: those of each block's BxQ positions, one block after another."""
        parts = []
        for block in blocks:
            logits_BxQxV = self.logits(prepared, block.tokens, block.at, block.tap or attend)
            parts.append(logits_BxQxV.reshape(block.at.size, -1))
        return jnp.concatenate(parts)

    @property
    def tokens_in_cache(self) -> int | None:
        """How many tokens a CPU should take at a time. None keeps a batch whole."""
        return None

    def hidden_matrices(self, params: Params, vocab_size: int, output_size: int) -> Matrices:
        """The weight matrices between the embedding and the unembedding.

        This default goes by Flax's names and by shape. It leaves out fused QKV kernels, which
        are three matrices in one.
        """
        return {
            path: shape
            for path, shape in as_matrices(params).items()
            if (_ATTENTION.search(path) or (shape[0] != vocab_size and shape[1] != output_size))
            and not _NOT_HIDDEN.search(re.sub("multihead", "", path, flags=re.IGNORECASE))
        }

    def half(self, name: str, matrices: Matrices) -> list[str]:
        """Among the hidden matrices, those of the `copy` half (V, O) or the `match` half (Q, K)."""
        return [path for path in matrices if _HALVES[name].search(path)]
