"""The parts of a model's weights that levers act on, each as a list of matrices.

The parts are the `hidden` matrices, and the two halves of attention's lookup: `match` (the query
and key matrices) and `copy` (the value and output matrices).
"""

import dataclasses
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

# A table of positions, or an output layer that is applied twice, is used like a hidden matrix.
_NOT_HIDDEN = re.compile(
    r"(^|[/_])((un)?embed(ding)?s?|emb|wte|wpe|w_[eu]|pos|latents|(lm_)?head|readout)(_\d+)?"
    r"(/kernel|/weight|/w)?$",
    re.IGNORECASE,
)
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
    doubts: Mapping[str, str]
    hidden_weights: int  # how many numbers they hold, with any that the user's `hidden` leaves out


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
            paths = [path for path in shapes if re.search(pattern, path)]
            used = [path for path in paths if path in usage.layouts or path in usage.opaque]
            own = [m for path in used or paths for m in matrices_of(path, selection)]
            if not own:
                choices = ", ".join([path for path in shapes if len(shapes[path]) > 1][:20])
                raise UsageError(f"In parts, {text!r} matches no matrix. The paths: {choices}.")
            matrices += own
        whole = {matrix.path for matrix in matrices if matrix.is_whole}
        return list({m.name: m for m in matrices if m.is_whole or m.path not in whole}.values())

    found = {part: stated(part) for part in ("hidden", *HALVES) if part in parts}
    doubts = {}
    embeddings = usage.looked_up | (usage.first if has_tokens else set())
    traced = {path for path in usage.inner - embeddings if not _NOT_HIDDEN.search(path)}
    traced &= usage.layouts.keys()
    paths = {matrix.path for half in HALVES for matrix in found.get(half, ())}
    if "hidden" not in found:
        paths |= traced
        unseen = [
            p for p in shapes if p in usage.opaque - usage.layouts.keys() and len(shapes[p]) > 1
        ]
        if unseen or not traced:
            guess = _pattern([*traced, *unseen] or [p for p in shapes if len(shapes[p]) > 1])
            why = (
                f"the use of {unseen[0]} cannot be followed"
                if unseen
                else "none feeds a later layer"
            )
            doubts["hidden"] = (
                f"the hidden matrices are not known, since {why}. Name them, without embeddings "
                f"and the output layer, as in parts={{'hidden': {guess!r}}}. If an array stacks "
                "layers or experts, name it under 'stacked' too."
            )
    hidden = found.setdefault("hidden", [])
    paths -= {matrix.path for matrix in hidden}
    hidden += [matrix for path in shapes if path in paths for matrix in matrices_of(path)]

    for half in set(HALVES) - parts.keys():
        paths = _find_half(half, usage)
        found[half] = [matrix for matrix in hidden if matrix.path in paths]
        if not found[half]:
            doubts[half] = (
                f"the {half} matrices were not found in the model's attention. "
                f"{_ask_for_halves(shapes, usage)}"
            )
    every = traced | {matrix.path for matrix in hidden}
    return Found(found, doubts, sum(math.prod(shapes[path]) for path in every))


def _find_half(half: str, usage: Usage) -> set[str]:
    """Returns a half's paths, if each attention has a matrix of its own for each of its roles."""
    if usage.attention:
        are_separate = all(
            len(frozenset().union(*each)) == sum(map(len, each)) == 4 for each in usage.attention
        )
        roles = [
            role for each in usage.attention for role in (each[:2] if half == "match" else each[2:])
        ]
        return set().union(*roles) if are_separate else set()
    # An attention with no softmax, or inside a custom kernel, shows only by its names.
    names = [rf"(?i)(^|/)(w_?|to_)?({role})(_?proj)?(/|$)" for role in _ROLES[half]]
    first, second = ({path for path in usage.layouts if re.search(name, path)} for name in names)
    return first | second if len(first) == len(second) else set()


def _split_stack(
    path: str, shape: tuple[int, ...], layout: Layout, selection: Sequence[Any]
) -> list[Matrix]:
    """Returns the matrix of each stacked layer."""
    selection = list(selection) if ... in selection else [*selection, ...]  # as in NumPy
    at, missing = selection.index(...), len(shape) + 1 - len(selection)
    if missing < 0 or selection.count(...) > 1:
        raise UsageError(f"In parts, a slice does not fit {path}, whose shape is {shape}.")
    slices = [*selection[:at], *[slice(None)] * missing, *selection[at + 1 :]]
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


def _ask_for_halves(shapes: Mapping[str, tuple[int, ...]], usage: Usage) -> str:
    fused = [path for each in usage.attention if each[0] == each[1] == each[2] for path in each[0]]
    axes = [a for path in fused[:1] for a, size in enumerate(shapes[path]) if size % 3 == 0]
    if not axes:
        paths = ", ".join(list(usage.layouts)[:12])
        return (
            "Name the query and key matrices, and the value and output ones, as in "
            f"parts={{'match': 'wq|wk', 'copy': 'wv|wo'}}. Your hidden matrices are: {paths}."
        )
    shape = shapes[fused[0]]
    axis = max(axes, key=lambda axis: (shape[axis] == 3 and len(shape) > 3, shape[axis]))
    qkv, cut, rest = _pattern(fused), 2 * shape[axis] // 3, ", :" * (len(shape) - 1 - axis)
    output = _pattern([path for each in usage.attention for path in each[3]])
    parts = {"match": f"{qkv}[..., :{cut}{rest}]", "copy": [f"{qkv}[..., {cut}:{rest}]", output]}
    return (
        f"If {fused[0]} holds all of Q, then K, then V, and not one head after another, pass "
        f"parts={parts}"
    )


def _pattern(paths: Sequence[str]) -> str:
    """Returns a regular expression for exactly these paths."""
    return f"^({'|'.join(sorted(set(paths)))})$"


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
