"""`search`: races many fixes from one stuck checkpoint, and then tests the winner."""

from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax.api.branch_test import Checkpoint, list_named
from plateau_jax.api.results import Search, publish
from plateau_jax.engine.stopping import Stopper
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.report.progress import watcher
from plateau_jax.report.text import Preview
from plateau_jax.store.run_folder import PathLike
from plateau_jax.training.branch_test import run_test
from plateau_jax.training.search import preview_search, run_search
from plateau_jax.training.spec import Arms, specify_test, with_shorthands


def search(
    checkpoint: Checkpoint | Sequence[Checkpoint] | None = None,
    arms: Arms = (),
    *,
    experiment: Experiment | PathLike | None = None,
    task: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    across: str = "orders",
    orders: int | None = None,
    first_order: int = 1,
    cap: int | None = None,
    retention: int | None = None,
    retention_floor: float | None = None,
    stop: str | None = None,
    out: PathLike | None = None,
    time_limit: float | str | None = None,
    tensorboard: bool = False,
    dry_run: bool = False,
) -> Search | Preview:
    """Finds the fix that ends a plateau soonest, and tests whether it holds up.

    The arms race by successive halving: each round runs them on new data orders, and drops the
    slower half. The winner is then tested against controls on 4 data orders that the race never
    saw, and on 8 or 12 if that cannot tell. Only this last test gives a p-value, so the number of
    arms needs no correction. The same call resumes the search.

    Args:
        checkpoint: The checkpoint to branch from, as in `branch_test`.
        arms: Two or more fixes, as in `branch_test`.
        experiment: As in `branch_test`.
        task: As in `branch_test`.
        preset: As in `branch_test`.
        settings: As in `branch_test`.
        seeds: As in `branch_test`.
        across: `"seeds"` races on the first stuck seed, and tests the winner on the others.
        orders: How many data orders each round has. Default: 1 for eight arms or more, and up to 4
            as arms drop out.
        first_order: The number of the race's first data order.
        cap: As in `branch_test`.
        retention: As in `branch_test`. Only the winner has a retention check.
        retention_floor: As in `branch_test`.
        stop: `"finished"` trains the winner's controls to their end. Default: `"decided"`.
        out: As in `branch_test`.
        time_limit: As in `branch_test`.
        tensorboard: Whether to write the curves of the winner's test for TensorBoard too.
        dry_run: Whether only to time a few updates, and keep nothing.

    Returns:
        The ranking, the winner's verdict, and the change to make. For a dry run, the plan as text.

    Raises:
        UsageError: On bad input, before any training.
        Stopped: After saving, at the time limit or on SIGTERM.

    Examples:
        >>> import plateau_jax as pj
        >>> found = pj.search(arms=["muon", "rate:factor=2/4", "optax:rule=lion"])  # doctest: +SKIP
        >>> found.winner, found.verdicts[0].outcome  # doctest: +SKIP
    """
    stopper = Stopper(time_limit)
    shorthands: dict[str, Any] = {"baseline.seeds": seeds, "test.cap": cap, "test.stop": stop}
    shorthands |= {"test.retention": retention, "test.retention_floor": retention_floor}
    spec = specify_test(
        list_named(checkpoint),
        arms,
        experiment=experiment,
        task=task,
        preset=preset,
        settings=with_shorthands(settings, shorthands),
        across=across,
        orders=orders,
        first_order=first_order,
        out=out,
        kind="search",
    )
    if dry_run:
        spec.folder.check(spec.job)
        return preview_search(spec, stopper)
    run_test(spec, stopper, watcher(spec.folder, tensorboard), publish, run_search)
    return Search(spec.folder.path, spec.experiment)
