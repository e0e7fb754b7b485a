"""`load`: opens a run folder of any kind."""

from typing import Any

from plateau_jax.api.results import RUN_TYPES
from plateau_jax.errors import UsageError
from plateau_jax.paper.reproduce import Reproduction
from plateau_jax.store.run_folder import ENGINE_TESTS, PathLike, RunFolder


def load(path: PathLike, experiment: Any = None) -> Any:
    """Opens a run folder, finished or not, with or without its checkpoints. It imports no JAX.

    Args:
        path: The folder.
        experiment: The experiment that it ran, or its file, for `params()` to return weights of
            your own type. This does import JAX.

    Returns:
        What the function that wrote it returns: a `BranchTest`, `Search`, `BranchPoints`,
        `LoopTest`, `TrainRun`,
        `Judgement`, `Pooled`, `Diagnosis` or `Reproduction`.

    Raises:
        UsageError: If it is no run folder, or is damaged.
    """
    run_types = RUN_TYPES | {"reproduce": Reproduction}
    kind = RunFolder(path).kind
    if kind not in run_types:
        raise UsageError(f"{path} is a run of an unknown kind, {kind!r}. Upgrade plateau_jax.")
    if experiment is None:
        return run_types[kind](path)
    if kind not in ("train", *ENGINE_TESTS, "branch_points"):
        raise UsageError(f"{path} has no experiment. Leave that out.")
    from plateau_jax.training.sources import as_trained, open_experiment

    return RUN_TYPES[kind](path, as_trained(open_experiment(experiment), path))
