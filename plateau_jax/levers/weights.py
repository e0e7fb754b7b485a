"""Levers that change the weights directly, and helpers that pick out a part of the weights.

A part is `all` weights, the `hidden` matrices, or one half of attention's lookup: `match` (the
query and key matrices) or `copy` (the value and output matrices). Any other text is a regular
expression, and stands for the whole arrays in whose paths it is found.
"""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, cast

import jax
import jax.numpy as jnp
import optax

from plateau_jax import keys
from plateau_jax.config import setting
from plateau_jax.errors import UsageError
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers.arguments import (
    ADDS,
    REPLACES,
    SCALES,
    Check,
    Departure,
    Evidence,
    Measure,
    Moment,
    Observation,
    StartContext,
    StartMeasure,
    mean,
)
from plateau_jax.levers.base import FROM_CHECKPOINT, LAST_CHANGE, FadingLever, Lever, share_of_wait
from plateau_jax.models.base import Params, by_path
from plateau_jax.models.parts import HALVES, Matrix
from plateau_jax.verdict.settings import MOST_UPDATES


def _matrices(experiment: Experiment, part: str) -> list[Matrix]:
    trained = experiment.behaviour.trained
    return [matrix for matrix in experiment.parts.matrices[part] if matrix.path in trained]


def part_names(experiment: Experiment, part: str) -> list[str]:
    """Returns the paths of the arrays in a part, without those that the optimizer freezes."""
    if part not in experiment.parts.matrices:
        trained = [p for p in by_path(experiment.shapes[0]) if p in experiment.behaviour.trained]
        return [path for path in trained if part == "all" or re.search(part, path)]
    return list(dict.fromkeys(matrix.path for matrix in _matrices(experiment, part)))


def require_part(experiment: Experiment, part: str) -> None:
    """Raises `UsageError` unless this part is known, and the model trains some weights in it."""
    if not part_names(experiment, "all"):
        raise UsageError("the optimizer moves no weight. Give it a rate above 0.")
    if part in experiment.parts.doubts:
        raise UsageError(experiment.parts.doubts[part])
    if part not in experiment.parts.matrices and not part_names(experiment, part):
        paths = ", ".join(part_names(experiment, "all"))
        raise UsageError(f"leaves={part} is in the path of no trained array. The paths: {paths}.")
    if not part_names(experiment, part):
        raise UsageError(f"the optimizer freezes every {part} matrix, so the arm would do nothing.")


def take(tree: Params, experiment: Experiment, part: str) -> dict[str, jax.Array]:
    """Returns one part of a tree shaped like the weights: whole arrays by path, or 2-D matrices."""
    leaves = by_path(tree)
    if part not in experiment.parts.matrices:
        return {path: leaves[path] for path in part_names(experiment, part)}
    return {matrix.name: matrix.read(leaves[matrix.path]) for matrix in _matrices(experiment, part)}


def put(tree: Params, experiment: Experiment, part: str, new: Mapping[str, jax.Array]) -> Params:
    """Returns the tree with one part replaced. It is the inverse of `take`."""
    leaves = by_path(tree)
    if part not in experiment.parts.matrices:
        leaves |= new
    else:
        for matrix in _matrices(experiment, part):
            leaves[matrix.path] = matrix.write(leaves[matrix.path], new[matrix.name])
    return jax.tree.unflatten(jax.tree.structure(tree), leaves.values())


def path_of(name: str, experiment: Experiment) -> str:
    """Returns the path of the array that holds one of the things that `take` returns."""
    return name if name in experiment.behaviour.trained else name.rpartition("[")[0]


def hidden_or_all(tree: Params, experiment: Experiment) -> Params:
    """Returns the hidden matrices, or the whole tree if the model has none."""
    return take(tree, experiment, "hidden") or tree


def rms(tree: Any) -> jax.Array:
    """Returns the root mean square of every number in a tree, or NaN if it has none."""
    leaves = jax.tree.leaves(tree)
    squares = sum((jnp.square(leaf).sum() for leaf in leaves), jnp.zeros(()))
    return jnp.sqrt(squares / sum(leaf.size for leaf in leaves))


def normal_like(key: jax.Array, tree: Any) -> Any:
    """Returns standard normal noise for every leaf, from one call to the generator."""
    leaves, structure = jax.tree.flatten(tree)
    *cuts, size = itertools.accumulate(leaf.size for leaf in leaves)
    pieces = jnp.split(jax.random.normal(key, (size,)), cuts)
    noise = [piece.reshape(leaf.shape) for piece, leaf in zip(pieces, leaves, strict=True)]
    return jax.tree.unflatten(structure, noise)


def movement(seen: Observation) -> jax.Array:
    """Returns the RMS of the optimizer's step in the hidden matrices, or with none, in all."""
    return rms(hidden_or_all(seen.updates.replaced, seen.experiment))


def weight_rms(seen: Observation) -> jax.Array:
    """Returns the RMS of the hidden matrices, or with none, of all weights."""
    return rms(hidden_or_all(seen.params, seen.experiment))


def _added_noise(seen: Observation, part: str = "hidden") -> dict[str, jax.Array]:
    added = optax.tree.sub(seen.updates.final, seen.updates.scaled)
    return take(added, seen.experiment, part)


def noise_rms(seen: Observation) -> jax.Array:
    """Returns the RMS of what was added to the step, to compare with `movement`."""
    return rms(_added_noise(seen))


@functools.cache  # one function for each part, so that arms share it
def _noise_measure(part: str) -> Measure:
    """Returns a measure of the noise's RMS over each matrix's own, averaged over a part."""

    def measure(seen: Observation) -> jax.Array:
        noise = _added_noise(seen, part)
        matrices = take(seen.params, seen.experiment, part)
        ratios = [rms(noise[path]) / rms(matrix) for path, matrix in matrices.items()]
        return jnp.nanmean(jnp.stack(ratios))

    measure.__name__ = f"{part}_noise"
    return measure


@dataclasses.dataclass(frozen=True)
class WeightNoise(FadingLever):
    """Adds Gaussian noise to the weights at every update, at `size` times each matrix's RMS.

    Its `leaves` are the `hidden` matrices, the `match` half (Q, K) or the `copy` half (V, O).
    It fades out over `fade` updates. With `fade=0` it stays.

    Attributes:
        size: The noise's standard deviation at the branch point, over the matrix's RMS.
        leaves: The matrices that get noise: `"hidden"`, `"match"` or `"copy"`.
        fade: The updates until the noise is gone. By default, half of `test.usual_wait`.
    """

    name = "weight_noise"
    examples = ("size=3e-3", "fade=0", "leaves=match")
    stage = ADDS
    sets = (LAST_CHANGE,)

    size: float = setting(1e-3, at_least=1e-6, at_most=1)
    leaves: Literal["hidden", "match", "copy"] = setting("hidden", static=True)

    @property
    def part(self) -> str:
        return self.leaves

    @property
    def measures(self) -> Sequence[Measure]:
        return _noise_measure(self.leaves), noise_rms, movement

    def resolve(self, experiment: Experiment) -> Self:
        require_part(experiment, self.leaves)
        return super().resolve(experiment)

    def _size(self, clock: Any) -> Any:
        return self.size * self.strength(clock)

    def update(
        self, updates: optax.Updates, seen: Observation, now: Moment
    ) -> tuple[optax.Updates, Any]:
        steps = take(updates, now.experiment, self.leaves)
        matrices = take(seen.params, now.experiment, self.leaves)
        noise = normal_like(now.key, steps)
        size = self._size(now.clock)
        noisy_steps = {}
        for path, step in steps.items():
            noisy_steps[path] = step + size * rms(matrices[path]) * noise[path]
        return put(updates, now.experiment, self.leaves, noisy_steps), ()

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        size = evidence.follows(_noise_measure(self.leaves), self._size, 0.1)
        return [size, evidence.report(noise_rms), evidence.report(movement)]


def _hidden_vector(params: Params, experiment: Experiment) -> jax.Array:
    leaves = jax.tree.leaves(hidden_or_all(params, experiment))
    return jnp.concatenate([leaf.ravel() for leaf in leaves])


def start_rms(seen: Departure) -> jax.Array:
    """Returns the hidden matrices' RMS after shrinking. The control's is the RMS before."""
    return rms(_hidden_vector(seen.params.scaled, seen.experiment))


def size_left(seen: Departure) -> jax.Array:
    """Returns the hidden matrices' RMS after shrinking, over their RMS before."""
    return start_rms(seen) / rms(_hidden_vector(seen.params.replaced, seen.experiment))


def fresh_rms(seen: Departure) -> jax.Array:
    """Returns the RMS of newly initialised hidden matrices, from a draw of its own."""
    fresh, _ = seen.experiment.init(keys.root("fresh size"))
    return rms(_hidden_vector(fresh, seen.experiment))


def fresh_share(seen: Departure) -> jax.Array:
    """Returns the RMS of the new weights' component orthogonal to the old, over `fresh_rms`."""
    old = _hidden_vector(seen.params.replaced, seen.experiment)
    new = _hidden_vector(seen.params.scaled, seen.experiment)
    along_old = old * (new @ old) / (old @ old)
    return rms(new - along_old) / fresh_rms(seen)


@dataclasses.dataclass(frozen=True)
class ShrinkPerturb(Lever):
    """Sets every weight, once, to `keep` times itself plus `fresh` times a newly initialised one.

    This is shrink and perturb (Ash and Adams 2020).

    Attributes:
        keep: The multiplier of the trained weights.
        fresh: The multiplier of the newly initialised weights.
    """

    name = "shrink_perturb"
    examples = ("keep=0.8,fresh=0.2",)
    stage = SCALES
    start_measures = (start_rms, size_left, fresh_rms, fresh_share)

    keep: float = setting(0.6, at_least=0, at_most=1)
    fresh: float = setting(0.1, at_least=0, at_most=1)

    @property
    def part(self) -> str:
        return "all"

    def validate(self) -> None:
        if self.fresh == 0 and self.keep in (0, 1):
            raise UsageError("with fresh=0, keep must be above 0 and under 1.")

    def start(self, params: Params, at: StartContext) -> Params:
        fresh, _ = at.experiment.init(at.key)
        mixed = jax.tree.map(lambda old, new: self.keep * old + self.fresh * new, params, fresh)
        return put(params, at.experiment, "all", take(mixed, at.experiment, "all"))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        curve = evidence.treated
        rms_before = mean(start_rms, curve) / mean(size_left, curve)
        # The old and the fresh weights are nearly orthogonal, so their squared sizes add.
        expected_left = math.hypot(self.keep, self.fresh * mean(fresh_rms, curve) / rms_before)
        is_fresh = abs(mean(fresh_share, curve) - self.fresh) <= 0.1 * self.fresh + 1e-4
        return [
            evidence.near(size_left, expected_left, 0.05),
            evidence.require(fresh_share, f"about {self.fresh:.3g}", is_fresh),
            evidence.report(start_rms),
        ]


def _distance_measure(part: str) -> StartMeasure:
    """Returns a measure of how far a swap moved a part, over the part's own RMS."""

    def measure(seen: Departure) -> jax.Array:
        old = take(seen.params.untouched, seen.experiment, part)
        new = take(seen.params.replaced, seen.experiment, part)
        return rms(optax.tree.sub(new, old)) / rms(old)

    measure.__name__ = f"{part}_distance"
    return measure


_DISTANCES = {part: _distance_measure(part) for part in (*HALVES, "all")}


@dataclasses.dataclass(frozen=True)
class SwapHalf(Lever):
    """Swaps in weights, once, from the same seed's later checkpoint at the update `at`.

    It takes the `copy` half (V, O), the `match` half (Q, K) or `all` weights. The optimizer's
    state stays.

    Attributes:
        half: The weights to take: `"copy"`, `"match"` or `"all"`.
        at: The later checkpoint's update. By default, the next checkpoint from 5/8 of
            `test.usual_wait` after the branch point.
    """

    name = "swap_half"
    commands = (FROM_CHECKPOINT,)
    examples = ("half=match/all",)
    stage = REPLACES
    start_measures = tuple(_DISTANCES.values())

    half: Literal["copy", "match", "all"] = setting("copy", static=True)
    at: int | None = setting(None, at_least=1, at_most=MOST_UPDATES, static=True)

    @property
    def part(self) -> str:
        return self.half

    @property
    def borrows(self) -> int | None:
        return self.at

    def resolve(self, experiment: Experiment) -> Self:
        require_part(experiment, self.half)
        branch_at = experiment.baseline.branch_at
        at = self.at or experiment.next_checkpoint(branch_at + share_of_wait(experiment, 5 / 8))
        if at <= branch_at:
            raise UsageError(f"at must be after the branch point, update {branch_at}, not {at}.")
        return dataclasses.replace(self, at=at)

    def start(self, params: Params, at: StartContext) -> Params:
        later_params = at.later[cast(int, self.at)]
        return put(params, at.experiment, self.half, take(later_params, at.experiment, self.half))

    def check(self, evidence: Evidence, experiment: Experiment) -> list[Check]:
        checks = []
        for part, measure in _DISTANCES.items():
            if not part_names(experiment, part):
                continue
            distance = mean(measure, evidence.treated)
            should_move = self.half in (part, "all") or part == "all"
            if should_move:
                checks.append(evidence.require(measure, "above 0", distance > 0))
            else:
                checks.append(evidence.require(measure, "0", distance == 0))
        return checks
