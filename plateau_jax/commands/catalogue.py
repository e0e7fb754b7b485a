"""The checkpoints of a `train` run: naming them, and choosing one on the plateau."""

import dataclasses
import pathlib
import re
from collections.abc import Sequence
from typing import Any

from plateau_jax.analysis.curves import CONTROL, split_curves
from plateau_jax.analysis.plateau import DIVERGED, TOOK_OFF, Plateau
from plateau_jax.engine import checkpoints
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.store.run_folder import PathLike, RunFolder

PAST_THE_PLATEAU = (TOOK_OFF, DIVERGED)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One seed of a `train` run at one update. In a run with arms, it is the control's.

    Attributes:
        state: `before_plateau`, `on_plateau`, `rising`, `memorising`, `took_off` or `diverged`.
        reason: The figures from the run's curve that say so.
    """

    run: pathlib.Path
    seed: int
    update: int
    state: str
    reason: str
    # Set when the run was made in this process, as its folder may not be able to rebuild it.
    experiment: Experiment | None = dataclasses.field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.run}:seed={self.seed},update={self.update}"

    def params(self) -> dict[str, Any]:
        """The weights, as nested dictionaries of NumPy arrays."""
        return dict(restore(self)["params"])


def restore(checkpoint: Checkpoint) -> checkpoints.Arrays:
    """The checkpoint's `params` and `optimizer`."""
    store = checkpoints.Store(RunFolder(checkpoint.run).checkpoints)
    arrays, info = store.restore(checkpoint.update)
    index = info["branches"].index({"arm": CONTROL, "seed": checkpoint.seed})
    return dict(checkpoints.select(arrays, index))


class Catalogue:
    """What a run has stored. With `until`, the run as it stood at that update."""

    def __init__(
        self,
        path: PathLike,
        experiment: Experiment | None = None,
        until: int | None = None,
        preferred: int | None = None,
    ) -> None:
        folder = RunFolder(path)
        config = folder.require_config()
        if config["job"]["kind"] != "train":
            raise UsageError(f"{path} is not a launch.train run. Pass the folder of one.")
        self._path, self._experiment = folder.path, experiment
        self._preferred = preferred or config["experiment"]["baseline.branch_at"]
        records = [record for record in folder.records() if not until or record["update"] <= until]
        self._curves = {n: c for (arm, n), c in split_curves(records).items() if arm == CONTROL}
        self._plateau = Plateau.from_json(config["plateau"]).fitted_to(self._curves.values())
        updates = set(checkpoints.Store(folder.checkpoints).updates())
        self._saved = [
            (seed, update)
            for seed, curve in sorted(self._curves.items())
            for update in curve.updates.tolist()
            if update in updates
        ]

    def on_plateau(self, seed: int | None = None, update: int | None = None) -> Checkpoint | None:
        """The best checkpoint on the plateau among those that match, if there is one."""
        chosen = self._plateau.choose(self._curves, self._matching(seed, update), self._preferred)
        return chosen and self._at(*chosen)

    def pick(self, seed: int | None = None, update: int | None = None) -> Checkpoint:
        """A checkpoint on the plateau. A named `update` is taken even if it is not."""
        if chosen := self.on_plateau(seed, update):
            return chosen
        latest = self._latest(seed, update)
        usable = [checkpoint for checkpoint in latest if checkpoint.state not in PAST_THE_PLATEAU]
        if update is not None:
            return (usable or latest)[0]
        smoke = f" For a smoke test, name one: --checkpoint={usable[0]}" if usable else ""
        raise UsageError(
            f"{self.findings(seed)}\nTrain with a larger --cap or other --seeds.{smoke}"
        )

    def findings(self, seed: int | None = None) -> str:
        """Why no checkpoint would do, seed by seed."""
        lines = [f"  seed {c.seed} at update {c.update:,}: {c.reason}" for c in self._latest(seed)]
        return "\n".join([f"No checkpoint of {self._path} is on the plateau.", *lines])

    def _latest(self, seed: int | None, update: int | None = None) -> list[Checkpoint]:
        return [self._at(*pair) for pair in dict(self._matching(seed, update)).items()]

    def _at(self, seed: int, update: int) -> Checkpoint:
        state, reason = self._plateau.standing(self._curves[seed], update)
        return Checkpoint(self._path, seed, update, state, reason, self._experiment)

    def _matching(self, seed: int | None, update: int | None) -> list[tuple[int, int]]:
        saved = self._saved
        if not saved:
            raise UsageError(f"{self._path} has no checkpoints. Finish the run, or copy them too.")
        for axis, (name, wanted) in enumerate((("seed", seed), ("update", update))):
            choices = ", ".join(map(str, sorted({pair[axis] for pair in saved})))
            saved = [pair for pair in saved if wanted in (None, pair[axis])]
            if not saved:
                raise UsageError(
                    f"{self._path} has no checkpoint with {name}={wanted}. Choices: {choices}."
                )
        return saved


def open_checkpoint(name: PathLike) -> Checkpoint:
    """Opens `RUN`, `RUN:seed=2,update=5500` or `RUN/checkpoints/5500`."""
    path, named = split_name(name, ("seed", "update"))
    return Catalogue(path).pick(**named)


def split_name(name: PathLike, keys: Sequence[str]) -> tuple[pathlib.Path, dict[str, int]]:
    """A run's folder, and the numbers that `name` gives for these keys."""
    path, named = pathlib.Path(name).expanduser(), {}
    if not path.exists() and (match := re.fullmatch(r"(.+):([^:/\\]*)", str(path))):
        path, item = pathlib.Path(match[1]), rf"\s*({'|'.join(keys)})=(\d+)\s*"
        named = {key: int(number) for key, number in re.findall(item, match[2])}
        if not re.fullmatch(f"{item}(,{item})?", match[2]) or len(named) <= match[2].count(","):
            raise UsageError(f"Name a checkpoint as in {path}:seed=2,update=5500, not {name}.")
    is_ours = path.parent.name == "checkpoints" and RunFolder(path.parent.parent).is_run
    if is_ours and path.name.isdigit():
        path, named = path.parent.parent, {"update": int(path.name)} | named
    return path, named
