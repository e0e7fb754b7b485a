"""The parts of a model's weights that levers act on, each as a list of matrices.

The parts are the `hidden` matrices, and the two halves of attention's lookup: `match` (the query
and key matrices) and `copy` (the value and output matrices).
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from plateau_jax.errors import UsageError, unknown, users_code
from plateau_jax.models.usage import Layout, Usage

HALVES = ("copy", "match")
Parts = Mapping[str, Any]
"""What a user states about their weights. `Model.from_functions` describes it."""

_EMBEDDING = re.compile(r"emb|wte|wpe", re.IGNORECASE)
_ROLES = {"copy": ("value|v", "output|out|o"), "match": ("query|q", "key|k")}
_SLICED = re.compile(r"(.*)\[([-\d,. ]*:[-\d:,. ]*)\]")


@dataclasses.dataclass(frozen=True)
class Matrix:
    """One matrix inside an array of weights: all of it, one layer of a stack, or a slice."""

    path: str
    index: tuple[int | slice, ...]  # selects it from the array
    order: tuple[int, ...]  # of the selection's axes, so that those of its rows come first
    shape: tuple[int, int]

    @property
    def is_whole(self) -> bool:
        return all(each == slice(None) for each in self.index)

    @property
    def name(self) -> str:
        """Its path, with any index, as in `blocks/qkv/kernel[1, :, :64]`."""
        words = [
            str(each) if isinstance(each, int) else f"{each.start or ''}:{each.stop or ''}"
            for each in self.index
        ]
        return self.path if self.is_whole else f"{self.path}[{', '.join(words)}]"

    def read(self, array: jax.Array) -> jax.Array:
        return array[self.index].transpose(self.order).reshape(self.shape)

    def write(self, array: jax.Array, matrix: jax.Array) -> jax.Array:
        """Returns the array with this matrix replaced."""
        selected = array[self.index].transpose(self.order)
        new = matrix.reshape(selected.shape).transpose(np.argsort(self.order))
        return new if self.is_whole else jax.numpy.asarray(array).at[self.index].set(new)


@dataclasses.dataclass(frozen=True)
class Found:
    """A model's matrices by part. `doubts` says, for a part that is not settled, what to state."""

    matrices: Mapping[str, Sequence[Matrix]]
    doubts: Mapping[str, str] = dataclasses.field(default_factory=dict)


def check_parts(parts: Parts) -> None:
    """Raises `UsageError` for an unknown part, or a pattern that is no regular expression."""
    for part, patterns in parts.items():
        if part not in ("hidden", *HALVES, "stacked"):
            raise unknown("part", part, ("hidden", *HALVES, "stacked"))
        with users_code(f"The regular expression for {part}"):
            for pattern in _listed(patterns):
                re.compile(_split_slice(pattern)[0])


def find_parts(
    shapes: Mapping[str, tuple[int, ...]], usage: Usage, parts: Parts, *, has_tokens: bool
) -> Found:
    """Finds each part from what the user stated, and otherwise from how the weights are used."""
    stacked = parts.get("stacked", {})
    stacked = stacked if isinstance(stacked, Mapping) else dict.fromkeys(_listed(stacked), 0)

    def matrices_of(path: str, selection: Sequence[Any] = (...,)) -> list[Matrix]:
        shape, layout = shapes[path], usage.layouts.get(path)
        stacks = [
            axis % len(shape) for pattern, axis in stacked.items() if re.search(pattern, path)
        ]
        if stacks or not layout:
            rest = tuple(axis for axis in range(len(shape)) if axis not in stacks)
            is_known = layout and {*layout.rows, *layout.columns} == {*rest}
            layout = layout if layout and is_known else Layout(rest[:-1], rest[-1:])
        return _split_stack(path, shape, layout, selection) if layout.rows else []

    def stated(part: str) -> list[Matrix]:
        matrices = []
        for text in _listed(parts[part]):
            pattern, selection = _split_slice(text)
            own = [
                m
                for path in shapes
                if re.search(pattern, path)
                for m in matrices_of(path, selection)
            ]
            if not own:
                choices = ", ".join([path for path in shapes if len(shapes[path]) > 1][:20])
                raise UsageError(f"In parts, {text!r} matches no matrix. The paths: {choices}.")
            matrices += own
        return list({matrix.name: matrix for matrix in matrices}.values())

    found = {part: stated(part) for part in ("hidden", *HALVES) if part in parts}
    doubts = {}
    if "hidden" in found:
        paths = {matrix.path for matrix in found["hidden"]}
    else:
        embeddings = usage.looked_up | (usage.first if has_tokens else set())
        paths = {path for path in usage.inner - embeddings if not _EMBEDDING.search(path)}
        paths &= usage.layouts.keys()
        found["hidden"] = []
        unseen = [path for path in shapes if path in usage.opaque and len(shapes[path]) > 1]
        if unseen or not paths:
            guess = _pattern([*paths, *unseen] or [p for p in shapes if len(shapes[p]) > 1])
            why = f"a custom kernel takes {unseen[0]}" if unseen else "none feeds a later layer"
            doubts["hidden"] = (
                f"the hidden matrices are not known, since {why}. Name them, without embeddings "
                f"and the output layer, as in parts={{'hidden': {guess!r}}}."
            )
    more = (paths if "hidden" not in parts else set()) | {
        matrix.path for half in HALVES for matrix in found.get(half, ())
    } - {matrix.path for matrix in found["hidden"]}
    found["hidden"] += [matrix for path in shapes if path in more for matrix in matrices_of(path)]

    for half in set(HALVES) - parts.keys():
        names = [rf"(^|/)(w_?|to_)?({role})(_?proj)?(/|$)" for role in _ROLES[half]]
        sides = [[m for m in found["hidden"] if re.search(n, m.path, re.IGNORECASE)] for n in names]
        is_settled = 0 < len(sides[0]) == len(sides[1])
        found[half] = [m for m in found["hidden"] if is_settled and m in sides[0] + sides[1]]
        if not is_settled:
            doubts[half] = (
                f"the names of the weights do not say which matrices are the {half} half. "
                f"Check this against your model, and pass it: parts={_guess_halves(shapes, usage)}"
            )
    return Found(found, doubts)


def _split_stack(
    path: str, shape: tuple[int, ...], layout: Layout, selection: Sequence[Any]
) -> list[Matrix]:
    """Returns the matrix of each stacked layer. `selection` cuts the array's last axes."""
    cuts = [each for each in selection if each is not ...]
    slices = [*[slice(None)] * (len(shape) - len(cuts)), *cuts]
    sizes = [len(range(size)[cut]) for size, cut in zip(shape, slices, strict=True)]
    kept = sorted([*layout.rows, *layout.columns])
    stacks = [axis for axis in range(len(shape)) if axis not in kept]
    order = tuple(kept.index(axis) for axis in (*layout.rows, *layout.columns))
    rows, columns = (math.prod(sizes[axis] for axis in side) for side in layout)
    matrices = []
    for layer in np.ndindex(*(sizes[axis] for axis in stacks)):
        index: list[Any] = list(slices)
        for axis, place in zip(stacks, layer, strict=True):
            index[axis] = range(shape[axis])[slices[axis]][place]
        matrices.append(Matrix(path, tuple(index), order, (rows, columns)))
    return matrices if rows * columns else []


def _guess_halves(shapes: Mapping[str, tuple[int, ...]], usage: Usage) -> dict[str, Any]:
    """Returns `parts` for a fused kernel in the order Q, K, V, or else an example."""
    used = list(usage.layouts)
    for fused, output in itertools.pairwise(used):
        *_, rows, columns = shapes[fused]
        if 3 * min(rows, columns) == max(rows, columns):
            cut, last = 2 * min(rows, columns), ", :" * (rows > columns)
            qkv = _pattern([fused])
            copy = [f"{qkv}[..., {cut}:{last}]", _pattern([output])]
            return {"match": f"{qkv}[..., :{cut}{last}]", "copy": copy}
    return {"match": "wq|wk", "copy": "wv|wo"}


def _pattern(paths: Sequence[str]) -> str:
    """Returns a regular expression for these paths, in any layer."""
    endings = ("/".join(path.split("/")[-2:]) for path in sorted(paths))
    return f"(^|/)({'|'.join(dict.fromkeys(endings))})$"


def _listed(patterns: Any) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def _split_slice(text: str) -> tuple[str, list[Any]]:
    """Splits `qkv/kernel[..., :64]` into the pattern and the slices."""
    sliced = _SLICED.fullmatch(text)
    if not sliced:
        return text, [...]
    slices: list[Any] = []
    for word in sliced[2].replace(" ", "").split(","):
        ends = [int(end) if end else None for end in word.split(":")] if word != "..." else []
        if word != "..." and len(ends) != 2:
            raise UsageError(f"In parts, write a slice as in 'qkv/kernel[..., :64]', not {text!r}.")
        slices.append(slice(*ends) if ends else ...)
    return sliced[1], slices
