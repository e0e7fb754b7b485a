"""Marks each softmax of attention in a traced model, and replays the trace with those replaced.

A model's own `jit`, `scan`, `remat` or `vmap` hides its arrays from the caller. So `pj.tap` binds a
primitive, which on its own is a masked softmax. To reach it, `intercept` traces the model, and runs
the trace equation by equation. It steps into any wrapper that holds a marker, and unrolls a scan.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from plateau_jax.errors import UsageError

MARKER = core.Primitive("plateau_jax_tap")  # from scores and where they are visible, to weights
Handler = Callable[[jax.Array, jax.Array], jax.Array]
_TRANSPARENT = (core.primitives.jit_p, core.primitives.remat_p)


def masked_softmax(scores: jax.Array, visible: jax.Array) -> jax.Array:
    return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf), axis=-1)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    scores, visible = primals
    return jax.jvp(lambda scores: masked_softmax(scores, visible), (scores,), (tangents[0],))


def _batch(arrays: Sequence[Any], axes: Sequence[Any]) -> Any:
    """Puts the mapped axis first, so that the outermost `vmap` gives the rows."""
    size = next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)
    moved = [batching.bdim_at_front(a, axis, size) for a, axis in zip(arrays, axes, strict=True)]
    return MARKER.bind(*moved), 0


MARKER.def_impl(masked_softmax)
MARKER.def_abstract_eval(lambda scores, _: scores)
mlir.register_lowering(MARKER, mlir.lower_fun(masked_softmax, multiple_results=False))
ad.primitive_jvps[MARKER] = _differentiate
batching.primitive_batchers[MARKER] = _batch


def intercept(model: Callable[[], Any], handle: Handler) -> Any:
    """Returns what `model()` does, with `handle(scores, visible)` in place of each marker."""
    traced, shapes = jax.make_jaxpr(model, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), _run(traced, [], handle))


def _run(closed: Any, arguments: Sequence[Any], handle: Handler) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    known = dict(zip(variables, [*getattr(closed, "consts", ()), *arguments], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else known[variable]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, [*map(read, equation.invars)]
        if primitive is MARKER:
            outputs = [handle(*inputs)]
        elif not _holds_marker(equation):
            with equation.ctx.manager:
                outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            outputs = outputs if primitive.multiple_results else [outputs]
        elif primitive is core.primitives.scan_p:
            outputs = _unroll(equation, inputs, handle)
        elif primitive in _TRANSPARENT:
            outputs = _run(equation.params["jaxpr"], inputs, handle)
        else:
            raise UsageError(
                f"The model's attention is inside a {primitive.name}, where it cannot be reached. "
                "Move it out of that. It may be under jit, scan, remat and vmap."
            )
        known.update(zip(equation.outvars, outputs, strict=True))
    return [*map(read, jaxpr.outvars)]


def _unroll(scan: Any, inputs: Sequence[Any], handle: Handler) -> list[Any]:
    """Runs a scan as a Python loop. What it scans over, or stacks, has an axis more than inside."""
    body = scan.params["jaxpr"]

    def count_whole(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))

    whole, carried = count_whole(scan.invars, body.invars), count_whole(scan.outvars, body.outvars)
    constants, carry, stacks = (
        inputs[: whole - carried],
        inputs[whole - carried : whole],
        inputs[whole:],
    )
    direction = -1 if scan.params["reverse"] else 1
    results = []
    for index in range(scan.params["length"])[::direction]:
        slices = [jax.lax.index_in_dim(stack, index, keepdims=False) for stack in stacks]
        outputs = _run(body, [*constants, *carry, *slices], handle)
        carry = outputs[:carried]
        results.append(outputs[carried:])
    return [*carry, *map(jnp.stack, zip(*results[::direction], strict=True))]


def _holds_marker(equation: Any) -> bool:
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return equation.primitive is MARKER or any(map(_holds_marker, inner))
