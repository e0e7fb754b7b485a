"""Before any training, a user's code is tried, and what it computes becomes part of the job."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from plateau_jax import fingerprints, memory, presets
from plateau_jax.arms import Arm, is_ours
from plateau_jax.engine.program import Branch, Program
from plateau_jax.errors import blaming, users_code
from plateau_jax.experiment import Experiment
from plateau_jax.levers.attention import require_tap
from plateau_jax.levers.base import Lever, code_key, fills
from plateau_jax.models.transformer import Transformer
from plateau_jax.run_folder import fingerprint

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


def code_of(experiment: Experiment, arms: Sequence[Arm], *, with_file: bool) -> dict[str, Any]:
    """The entries of a job that change with any edit that could change its result."""
    theirs = [lever for arm in arms for lever in arm.levers if not is_ours(lever)]
    is_built_in = presets.task_flag(experiment) in presets.POSTS_TASKS  # its settings say it all
    if is_built_in and not theirs:
        return {}
    for lever in theirs:
        if fills(lever, "scores") or fills(lever, "weights"):
            with blaming(f"Arm {lever.name}"):
                require_tap(experiment)
    control = Branch(np.zeros(2, np.uint32))
    traces: dict[Any, str] = {}

    def trace(levers: tuple[Lever, ...]) -> str:
        if (key := tuple(map(code_key, levers))) not in traces:
            program = Program(experiment, [control._replace(levers=levers)], stops=[1])
            with users_code("Tracing one update", "" if all(map(is_ours, levers)) else _TRACED):
                traces[key] = program.fingerprint()
        return traces[key]

    # Each arm has a hash of its own, so that jobs with different arms can be pooled.
    code: dict[str, Any] = {} if is_built_in else {"code": trace(())}
    for arm in arms:
        traced = trace(arm.levers)  # which also tries our levers on a user's experiment
        if not all(map(is_ours, arm.levers)):
            described = [(repr(v), fingerprints.of_class(type(v))) for v in arm.levers]
            own = fingerprint({"levers": described, "traced": traced})
            code.setdefault("levers", {})[arm.label] = own
    if experiment.file and (with_file or theirs):
        code["file"] = fingerprints.of_arrays(experiment.file.source)
    return code
