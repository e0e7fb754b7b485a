"""Before any training, a user's code is tried, and a job that cannot fit is refused."""

from collections.abc import Sequence

import jax
import numpy as np

from plateau_jax import fingerprints, memory
from plateau_jax.arms import is_ours
from plateau_jax.engine.program import Branch, Program
from plateau_jax.errors import blaming, users_code
from plateau_jax.experiment import Experiment
from plateau_jax.levers.attention import require_tap
from plateau_jax.levers.base import Lever, fills
from plateau_jax.levers.seen import Observation
from plateau_jax.models.transformer import Transformer

_TRACED = "Inside a hook, doses and arrays are traced: choose with jnp.where, not with if."


def vet_experiment(experiment: Experiment) -> None:
    """Raises `UsageError` if its task or its model is unsound. Each is only tried once."""
    experiment.task.vet(experiment.task.knobs())
    _ = experiment.model_probe
    if isinstance(experiment.model, Transformer):
        experiment.model.require_positions(experiment.row_length)


def require_room(experiment: Experiment, branches: int) -> None:
    """A quick floor from shapes alone. The compiled program's own figure is checked later."""
    state = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(experiment.shapes))
    batch, model = experiment.batch_shapes, experiment.model
    # The gradient keeps each head's attention, which only the last layer takes at few positions.
    maps = (model.layers - 1) * model.heads if isinstance(model, Transformer) else 0
    attention = maps * sum(rows.tokens.size * rows.tokens.shape[1] for rows in batch)
    tokens = sum(r.tokens.size for r in batch) * experiment.evaluation.rows / experiment.batch_size
    memory.require_room(branches * state + 4 * attention + 8 * tokens, jax.local_device_count())


def vet_update(experiment: Experiment, levers: Sequence[Lever]) -> Observation:
    """Traces one update with these levers. Raises `UsageError` if a user's code fails in it.

    Returns:
        What the update shows to hooks and measures, with shapes in place of arrays.
    """
    for lever in levers:
        if not is_ours(lever) and (fills(lever, "scores") or fills(lever, "weights")):
            with blaming(f"Arm {lever.name}"):
                require_tap(experiment)
    shown = []

    def look(seen: Observation) -> jax.Array:
        shown.append(fingerprints.as_shapes(seen))
        return seen.clock

    measures = [look, *(measure for lever in levers for measure in lever.measures)]
    branch = Branch(np.zeros(2, np.uint32), tuple(levers))
    program = Program(experiment, [branch], stops=[1], measures=measures)
    with users_code("Tracing one update", "" if all(map(is_ours, levers)) else _TRACED):
        program.rehearse()
    return Observation(*shown[0])
