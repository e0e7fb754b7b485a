"""The checkpoint that a test starts from, with its arrays. `BranchPoint` is its record."""

import dataclasses
import functools
import pathlib
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from plateau_jax.engine import checkpoints
from plateau_jax.errors import UsageError
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.keys import raw_keys
from plateau_jax.models.base import by_path
from plateau_jax.models.losses import trainable, untrained
from plateau_jax.store.run_folder import RunFolder, without_home
from plateau_jax.training import sources
from plateau_jax.verdict.curves import CONTROL
from plateau_jax.verdict.results import BranchPoint, RunState
from plateau_jax.verdict.settings import MOST_UPDATES

REPLICATED = (
    "If the state was replicated by pmap, take one copy first, with flax.jax_utils.unreplicate."
)
IN_MEMORY = pathlib.Path("<memory>")  # stands for the folder of a `Start` that has none


@dataclasses.dataclass(init=False, unsafe_hash=True)
class Start:
    """One checkpoint to branch from: weights that you have in memory, or a run's.

    The arrays are copied, so your own training can continue. Pass it to `branch_test` with an
    `experiment`. `TrainRun.plateau_checkpoint` returns one too, which is the control's.

    Args:
        params: The weights: a pytree, Linen variables, an NNX module or an Equinox module.
        opt_state: The state of the experiment's optimizer. Default: fresh moments.
        update: How many updates they have been trained for. A schedule continues from there.

    Attributes:
        run: The folder that holds it, if any does.
        seed: Its seed, or None if your own loop trained it.
        update: The update at which it was saved.
        state: `before_plateau`, `on_plateau`, `rising`, `memorising`, `took_off` or `diverged`.
            One from your own loop has no curve, and is `unknown`.
        reason: The figures that say so.
        has_optimizer: Whether it holds the optimizer's state.

    Examples:
        >>> import numpy as np
        >>> import plateau_jax as pj
        >>> pj.Start({"w": np.zeros(4)}, update=2000).update
        2000
    """

    run: pathlib.Path
    seed: int | None
    update: int
    state: RunState
    reason: str
    has_optimizer: bool = dataclasses.field(default=True, repr=False)
    # Set if the run was made in this process, since its folder may not be able to rebuild it.
    _experiment: Experiment | None = dataclasses.field(default=None, repr=False, compare=False)
    _restored: checkpoints.Arrays | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    def __init__(self, params: Any, opt_state: Any = None, update: Any = None) -> None:
        count = np.asarray(update)  # a TrainState's step is an array
        if count.ndim or count.dtype.kind not in "iu" or not 0 <= count <= MOST_UPDATES:
            raise UsageError(
                "Say how many updates the weights have been trained for, as in "
                f"pj.Start(params, opt_state, update=2000), not update={update!r}."
                + (f" {REPLICATED}" if count.ndim == 1 else "")
            )
        arrays = {
            "params": trainable(params),
            "variables": untrained(params),
            "opt_state": raw_keys(opt_state),
        }
        copied = {path: np.array(array) for path, array in by_path(arrays).items()}
        self._restored = traverse_util.unflatten_dict(copied, sep="/")
        self.run = IN_MEMORY
        self.seed = None
        self.update = int(count)
        self.state = RunState.UNKNOWN
        self.reason = "it is in memory"
        self.has_optimizer = opt_state is not None

    def __str__(self) -> str:
        seed = "" if self.seed is None else f"seed={self.seed},"
        return f"{self.run}:{seed}update={self.update}"

    def params(self) -> Any:
        """Reads the weights.

        Returns:
            For an experiment `from_loss` that is at hand, what its `init` returns. Otherwise nested
            dictionaries of NumPy arrays.
        """
        return sources.as_users(self._experiment, jax.tree.map(np.copy, self.arrays["params"]))

    # Internal: a checkpoint that we found.

    @classmethod
    def of(cls, **fields: Any) -> "Start":
        start = cls.__new__(cls)
        vars(start).update(fields)
        return start

    @classmethod
    def restored(cls, point: BranchPoint, arrays: checkpoints.Arrays) -> "Start":
        """Returns the start that a test's folder keeps a copy of."""
        fields = {name: getattr(point, name) for name in ("seed", "update", "state", "reason")}
        return cls.of(**fields, run=pathlib.Path(point.run), point=point, _restored=arrays)

    @functools.cached_property
    def point(self) -> BranchPoint:
        """What a result records of it."""
        run, checksum = without_home(str(self.run)), checkpoints.checksum(self.arrays)
        return BranchPoint(run, self.seed, self.update, self.state, self.reason, checksum)

    @functools.cached_property
    def arrays(self) -> checkpoints.Arrays:
        """Its `params`, its `optimizer` state and any `variables`. They are restored once."""
        if self._restored is not None:
            return self._restored
        stacked, info = checkpoints.Store(RunFolder(self.run).checkpoints).restore(self.update)
        index = info["branches"].index({"arm": CONTROL, "seed": self.seed})
        return dict(checkpoints.select(stacked, index))
