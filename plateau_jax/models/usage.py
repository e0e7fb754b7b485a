"""Finds a model's hidden matrices from how its forward pass uses each array of weights.

Names and shapes cannot tell a stack of norm gains from a matrix, or the output layer from the one
before it. The traced computation can: a matrix is an operand of a product or a convolution, and it
is hidden if its output goes on to another product with weights.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from plateau_jax.models.base import Params, shapes_by_path
from plateau_jax.models.marker import MARKER

_OPAQUE = ("pallas_call", "ffi_call", "custom_partitioning", "ragged_dot_general")
_RESHAPES = ("reshape", "squeeze")
_KEEP_AXES = ("slice", "dynamic_slice", "split", "concatenate", "pad")
_Axes = tuple[frozenset[int], ...]  # for each axis of a value, the weight's axes that it holds


class Layout(NamedTuple):
    """The axes of an array that form a matrix's rows and columns. Any others stack matrices."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]


@dataclasses.dataclass
class Usage:
    """What a forward pass does with the arrays of weights, by path."""

    layouts: dict[str, Layout] = dataclasses.field(default_factory=dict)  # in the order of use
    inner: set[str] = dataclasses.field(default_factory=set)  # their output meets later weights
    first: set[str] = dataclasses.field(default_factory=set)  # no weights come before them
    looked_up: set[str] = dataclasses.field(default_factory=set)  # embeddings
    opaque: set[str] = dataclasses.field(default_factory=set)  # used in a way that we cannot follow
    # For each softmax attention: the weights that make its queries, keys, values and output.
    attention: list[tuple[frozenset[str], ...]] = dataclasses.field(default_factory=list)


class _Value(NamedTuple):
    """What is known of one intermediate array."""

    weights: tuple[tuple[str, _Axes], ...] = ()  # the weights that it is a rearrangement of
    after: frozenset[str] = frozenset()  # the nearest weights that were applied on the way to it
    has_data: bool = False  # whether it depends on the batch
    # How far into an attention it is: the queries and keys, a mark for the softmax, the values.
    attention: tuple[frozenset[str], ...] = ()


def trace_usage(forward: Callable[[Params, Any], Any], shapes: Params, batch: Any) -> Usage:
    """Traces `forward(params, batch)` on shapes alone."""
    inputs = [
        _Value(((path, tuple(frozenset([axis]) for axis in range(len(shape)))),))
        for path, shape in shapes_by_path(shapes).items()
    ]
    inputs += [_Value(has_data=True)] * len(jax.tree.leaves(batch))
    usage = Usage()
    _walk(jax.make_jaxpr(forward)(shapes, batch), inputs, usage)
    return usage


def _walk(jaxpr: Any, inputs: Sequence[_Value], usage: Usage) -> list[_Value]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> _Value:
        return _Value() if isinstance(variable, core.Literal) else known.get(variable, _Value())

    for equation in jaxpr.eqns:
        operands = [read(variable) for variable in equation.invars]
        known.update(zip(equation.outvars, _apply(equation, operands, usage), strict=False))
    return [read(variable) for variable in jaxpr.outvars]


def _apply(equation: Any, operands: Sequence[_Value], usage: Usage) -> list[_Value]:
    """Returns what is known of an equation's outputs, and records any use of weights."""
    name, params = equation.primitive.name, equation.params
    shapes = [variable.aval.shape for variable in equation.invars]
    paths = frozenset(path for operand in operands for path, _ in operand.weights)
    after = frozenset().union(*(operand.after for operand in operands))
    attention = max((operand.attention for operand in operands), key=len, default=())
    merged = _Value((), after, any(operand.has_data for operand in operands), attention)

    if name in _OPAQUE:
        usage.opaque |= paths
    elif name == "while":
        body = operands[params["cond_nconsts"] :]
        return _walk(params["body_jaxpr"], body, usage)
    elif name == "cond":
        branches = [_walk(branch, operands[1:], usage) for branch in params["branches"]]
        return [
            max(each, key=lambda value: len(value.after)) for each in zip(*branches, strict=True)
        ]
    elif inner := next(iter(core.jaxprs_in_params(params)), None):
        # A scan gives its body one slice of each stacked array, which has one axis less.
        sliced = []
        for operand, variable in zip(operands, inner.invars, strict=False):
            rank = len(getattr(variable.aval, "shape", ()))
            weights = tuple((path, axes[len(axes) - rank :]) for path, axes in operand.weights)
            sliced.append(operand._replace(weights=weights))
        if len(inner.invars) == len(operands):  # jit, remat, scan, or a custom derivative
            outputs = _walk(inner, sliced, usage)
            return [o._replace(weights=()) for o in outputs] if name == "scan" else outputs

    if name in ("dot_general", "conv_general_dilated") and paths:
        for side, operand in enumerate(operands):
            for path, axes in operand.weights:
                _record_product(path, axes, equation, side, usage)
                if merged.has_data and not after:
                    usage.first.add(path)
        usage.inner |= after
        if len(attention) == 4:
            usage.attention.append((*attention[:2], attention[3], paths))
        return [merged._replace(after=paths, attention=())]
    if name == "dot_general" and all(operand.has_data for operand in operands):
        if len(attention) == 3:
            values = min(operands, key=lambda operand: len(operand.attention)).after
            return [merged._replace(attention=(*attention, values))]
        return [merged._replace(attention=tuple(operand.after for operand in operands))]
    if name in ("exp", MARKER.name) and len(attention) == 2:
        return [merged._replace(attention=(*attention, frozenset()))]
    if name == "gather" and operands[0].weights and operands[1].has_data:
        numbers = params["dimension_numbers"]
        if sum(size > 1 for size in params["slice_sizes"]) < 2:
            usage.looked_up |= paths
            return [merged._replace(after=paths)]
        # It picks whole matrices, such as experts.
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = [axis for axis in range(len(shapes[0])) if axis not in dropped]
        moved = dict(zip(numbers.offset_dims, kept, strict=True))
        rank = equation.outvars[0].aval.ndim
        picked = tuple(
            (
                path,
                tuple(axes[moved[axis]] if axis in moved else frozenset() for axis in range(rank)),
            )
            for path, axes in operands[0].weights
        )
        return [_Value(picked, after)]
    if name == "mul" and merged.has_data:  # a product that is written out, or a gain of two axes
        for operand, shape in zip(operands, shapes, strict=True):
            for path, axes in operand.weights:
                if sum(bool(held) and size > 1 for held, size in zip(axes, shape, strict=True)) > 1:
                    usage.opaque.add(path)
    if name == "select_n":  # which fills a gather's rows that are out of range
        return [merged._replace(weights=max((operand.weights for operand in operands), key=len))]
    if merged.has_data:
        return [merged] * len(equation.outvars)
    return [
        merged._replace(weights=tuple(_rearranged(equation, operands, shapes, output.aval.shape)))
        for output in equation.outvars
    ]


def _rearranged(
    equation: Any, operands: Sequence[_Value], shapes: Sequence[Any], new: Sequence[int]
) -> Iterator[tuple[str, _Axes]]:
    """Follows the axes of weights through an operation that involves no data."""
    name = equation.primitive.name
    for operand, old in zip(operands, shapes, strict=True):
        for path, axes in operand.weights:
            if name == "transpose":
                yield path, tuple(axes[axis] for axis in equation.params["permutation"])
            elif name == "broadcast_in_dim":
                moved = dict(zip(equation.params["broadcast_dimensions"], axes, strict=True))
                yield path, tuple(moved.get(axis, frozenset()) for axis in range(len(new)))
            elif name in _RESHAPES:
                # A new axis holds the old ones whose range of strides it overlaps.
                was, now = np.cumprod([1, *old]), np.cumprod([1, *new])
                overlaps = np.maximum.outer(now[:-1], was[:-1]) < np.minimum.outer(now[1:], was[1:])
                yield path, tuple(_union(axes, np.flatnonzero(row)) for row in overlaps)
            elif len(old) == len(new) and (name in _KEEP_AXES or tuple(old) == tuple(new)):
                yield path, axes


def _record_product(path: str, axes: _Axes, equation: Any, side: int, usage: Usage) -> None:
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        contracted, batched = numbers[0][side], numbers[1][side]
        free = [axis for axis in range(len(axes)) if axis not in (*contracted, *batched)]
    else:
        output, *contracted = (numbers.lhs_spec, numbers.rhs_spec)[side]
        free = [output]
    inputs, outputs = _union(axes, contracted), _union(axes, free)
    if inputs and outputs - inputs:
        sides = sorted([tuple(sorted(inputs)), tuple(sorted(outputs - inputs))])
        usage.layouts.setdefault(path, Layout(*sides))


def _union(axes: _Axes, chosen: Any) -> frozenset[int]:
    return frozenset().union(*(axes[index] for index in chosen))
