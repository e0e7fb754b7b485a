"""Before any training, a user's code is tried, and a job that cannot fit is refused."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from plateau_jax import devices, fingerprints
from plateau_jax.analysis.curves import (
    ACTED,
    ACTED_AT_START,
    MARKS,
    STOOD_STILL,
    TRAIN_LOSS,
    TRAIN_TOKENS,
)
from plateau_jax.commands.arms import Arm, state_of
from plateau_jax.engine.program import Branch, Program
from plateau_jax.engine.scoring import ORDINARY, evaluate, evaluation_rows
from plateau_jax.errors import UsageError, blaming, users_code
from plateau_jax.experiment import Experiment
from plateau_jax.levers import is_ours
from plateau_jax.levers.arguments import Observation
from plateau_jax.levers.attention import require_tap
from plateau_jax.levers.base import Lever, fills
from plateau_jax.models import probing
from plateau_jax.models.transformer import Transformer
from plateau_jax.optimizers import state as optimizer_state

_LOGGED = (
    *("arm", "order", "seed", "update", "phase", "format", "diverged", "rate_share"),
    *(TRAIN_LOSS, TRAIN_TOKENS, ACTED, ACTED_AT_START, STOOD_STILL),
)
_TRACED = "Inside a hook, doses and arrays are traced: choose with jnp.where, not with if."


def vet_experiment(experiment: Experiment) -> None:
    """Raises `UsageError` if its task or its model is unsound."""
    experiment.task.vet(experiment.task.knobs())
    if experiment.model_probe is not None:
        probing.require_causal(experiment.model, experiment.shapes[0], *_answers(experiment))
    if isinstance(experiment.model, Transformer):
        experiment.model.require_positions(experiment.row_length)


def _answers(experiment: Experiment) -> tuple[np.ndarray, np.ndarray, int]:
    """Some of the task's longest rows, the positions that are ever scored, and the vocabulary."""
    rows = max(evaluation_rows(experiment)[ORDINARY], key=lambda rows: rows.tokens.shape[1])
    scored = np.flatnonzero((rows.in_loss | rows.is_answer).any(axis=0))
    return np.asarray(rows.tokens), scored, experiment.task.vocab_size


def require_room(experiment: Experiment, branches: int) -> None:
    """A quick floor from shapes alone. The compiled program's own figure is checked later."""
    state = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(experiment.shapes))
    batch, model = experiment.batch_shapes, experiment.model
    # The gradient keeps each head's attention, which only the last layer takes at few positions.
    maps = (model.layers - 1) * model.heads if isinstance(model, Transformer) else 0
    attention = maps * sum(rows.tokens.size * rows.tokens.shape[1] for rows in batch)
    tokens = sum(r.tokens.size for r in batch) * experiment.evaluation.rows / experiment.batch_size
    devices.require_room(branches * state + 4 * attention + 8 * tokens, jax.local_device_count())


def require_no_second_schedule(experiment: Experiment, arms: Sequence[Arm]) -> None:
    """A copy of the experiment's optimizer in a lever would begin its schedule again."""
    if not optimizer_state.find(experiment.shapes[1], optimizer_state.is_clock):
        return
    for lever in (lever for arm in arms for lever in arm.levers):
        state = state_of(lever, experiment) if not is_ours(lever) and fills(lever, "update") else ()
        if optimizer_state.find(state, optimizer_state.is_clock):
            raise UsageError(
                f"The lever {lever.name} keeps an optimizer whose schedule would begin again at "
                "the branch point, while the control's goes on. To change what the optimizer is "
                "given, use the hook `gradients`. To schedule a rate, go by seen.update."
            )


def require_restartable(experiment: Experiment) -> None:
    """Else an arm would have fresh moments beside a control that kept its own."""
    unknown = optimizer_state.unknown_leaves(experiment.shapes[1])
    if any(leaf.ndim and jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in unknown):
        raise UsageError(
            "The optimizer keeps state of a kind that cannot be restarted, so the control would "
            "keep its moments beside an arm with fresh ones. If that is the test that you want, "
            "pass --set=test.fresh_optimizer=false."
        )


def require_own_names(experiment: Experiment, arms: Sequence[Arm]) -> None:
    """A measure is logged under its function's name, so a second of that name would replace it."""
    rows = evaluation_rows(experiment)
    metrics = jax.eval_shape(lambda p: evaluate(p, experiment, rows), experiment.shapes[0])
    owners: dict[str, Any] = dict.fromkeys([*metrics, *_LOGGED, *MARKS])
    for lever in (lever for arm in arms for lever in arm.levers):
        for measure in (*lever.measures, *lever.start_measures):
            if owners.setdefault(measure.__name__, measure) != measure:
                raise UsageError(
                    f"The lever {lever.name} has a measure called {measure.__name__}, and "
                    "something else is logged under that name. Rename its function."
                )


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
