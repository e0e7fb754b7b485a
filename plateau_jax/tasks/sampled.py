"""A task whose rows a user's function draws."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax import devices, fingerprints, keys
from plateau_jax.errors import UsageError, users_code
from plateau_jax.tasks import own
from plateau_jax.tasks.base import Batch, Knobs, Task

_PROBE_ROWS = 2048
_TRACEABLE = (
    "JAX must be able to trace it: draw with jax.random, and choose with jnp.where, not with if. "
    "A knob cannot change an array's shape."
)


class Sampled(Task):
    """`Task.from_sampler` documents the arguments. Nothing is drawn until it is used."""

    def __init__(
        self,
        sample: Callable[..., Any],
        vocab_size: int,
        knobs: Mapping[str, float] | None,
        most_answers: int | None,
        name: str,
    ) -> None:
        if not callable(sample):
            raise UsageError(f"sample must be a function of a key, not {type(sample).__name__}.")
        own.require_count("vocab_size", vocab_size, 2)
        own.require_count("most_answers", 1 if most_answers is None else most_answers, 1)
        own.require_name(name)
        if knobs is None:
            defaults = {n: p.default for n, p in inspect.signature(sample).parameters.items()}
            knobs = {n: value for n, value in defaults.items() if isinstance(value, int | float)}
        if not all(isinstance(value, numbers.Real) for value in dict(knobs).values()):
            raise UsageError(f"knobs must give each name a number, not {knobs!r}.")
        self._sample, self._vocab_size, self._knobs = sample, int(vocab_size), dict(knobs)
        self._most_answers, self.name = most_answers, name

    @property
    def vocab_size(self) -> int:
        return self._vocab_size

    @property
    def has_roles(self) -> bool:
        return self._probe.referent is not None

    def knobs(self) -> Knobs:
        return dict(self._knobs)

    def draw(self, key: jax.Array, count: int, knobs: Knobs) -> Batch:
        return (own.to_rows(self._draw_plain(key, count, knobs), self._most_answers),)

    def identity(self) -> dict[str, Any]:
        rows = fingerprints.of_arrays(jax.tree.map(np.int32, self._probe))
        return {"vocab_size": self.vocab_size, "rows": rows}

    def code(self) -> str | None:
        if getattr(self._sample, "__module__", "").startswith("plateau_jax."):
            return None
        key = jax.eval_shape(lambda: keys.root("rows"))
        return fingerprints.of_computation(lambda key: self._sample(key, **self._knobs), key)

    def vet(self, knobs: Knobs) -> None:
        turned = {name: value for name, value in knobs.items() if value != self._knobs[name]}
        shape = self._probe.tokens.shape
        if turned and self._vetted(turned).tokens.shape != shape:
            raise UsageError(f"The sampler's rows have another length at {turned}. {_TRACEABLE}")

    @functools.cached_property
    def _probe(self) -> own.Plain:
        plain = self._vetted({})
        if (plain.tokens == plain.tokens[0]).all():
            raise UsageError(
                "The sampler gives the same row for every key. Draw from its key with jax.random: "
                "NumPy's and Python's generators run only once, while JAX traces it."
            )
        return plain

    def _vetted(self, turned: Knobs) -> own.Plain:
        """The turned knobs are traced, as they will be in training."""
        source = f"The sampler{f' at {turned}' if turned else ''}"
        with users_code(source, _TRACEABLE):
            plain: own.Plain = devices.run_once(
                lambda traced: self._draw_plain(
                    keys.root("probe"), _PROBE_ROWS, self._knobs | traced
                ),
                turned,
            )
        own.require_sound(plain, self.vocab_size, source, in_every_row=False)
        most = plain.is_answer.sum(axis=1).max()
        if self._most_answers and most > self._most_answers:
            raise UsageError(
                f"{source} gives a row with {most} answers. Raise most_answers to that."
            )
        return plain

    def _draw_plain(self, key: jax.Array, count: int, knobs: Knobs) -> own.Plain:
        def one_row(key: jax.Array) -> own.Plain:
            row = self._sample(key, **knobs)
            if not isinstance(row, tuple | list) or len(row) not in (2, 3):
                raise UsageError(
                    "The sampler must return (tokens, is_answer), or (tokens, is_answer, "
                    f"referent), not {type(row).__name__} {jax.tree.map(np.shape, row)}."
                )
            arrays = [jnp.asarray(array) for array in row]
            own.require_form(arrays, 1, "The sampler")
            return own.Plain(*arrays)

        return own.Plain(*jax.vmap(one_row)(jax.random.split(key, count)))
