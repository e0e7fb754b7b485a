"""The checkpoint that a test starts from: finding it, choosing it and restoring it."""

import dataclasses
import functools
import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from plateau_jax import devices
from plateau_jax.analysis.curves import CONTROL
from plateau_jax.analysis.plateau import Plateau
from plateau_jax.analysis.results import RunState
from plateau_jax.analysis.states import choose_checkpoint, classify_checkpoint
from plateau_jax.commands import experiments, presets
from plateau_jax.commands.foreign_checkpoint import read_foreign
from plateau_jax.engine import checkpoints
from plateau_jax.engine.scoring import evaluate, evaluation_rows
from plateau_jax.errors import UsageError, spell_argument, spell_command
from plateau_jax.experiment import Experiment
from plateau_jax.store.run_folder import PathLike, RunFolder
from plateau_jax.tasks.base import Finite

_PAST_THE_PLATEAU = (RunState.TOOK_OFF, RunState.DIVERGED)


@dataclasses.dataclass(frozen=True)
class Start:
    """One checkpoint to branch from, whoever saved it. In a run with arms, it is the control's.

    Attributes:
        run: The folder that holds it.
        seed: Its seed, or None if your own loop saved it.
        update: The update at which it was saved.
        state: `before_plateau`, `on_plateau`, `rising`, `memorising`, `took_off` or `diverged`.
            One from your own loop has no curve, and is `unknown`.
        reason: The figures that say so.
        has_optimizer: Whether it holds the optimizer's state.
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

    def __str__(self) -> str:
        seed = "" if self.seed is None else f"seed={self.seed},"
        return f"{self.run}:{seed}update={self.update}"

    def params(self) -> dict[str, Any]:
        """Reads the weights.

        Returns:
            Nested dictionaries of NumPy arrays.
        """
        return dict(jax.tree.map(np.copy, self.arrays["params"]))

    @functools.cached_property
    def arrays(self) -> checkpoints.Arrays:
        """Its `params`, its `optimizer` state and any `variables`. They are restored once."""
        if self._restored is not None:
            return self._restored
        stacked, info = checkpoints.Store(RunFolder(self.run).checkpoints).restore(self.update)
        index = info["branches"].index({"arm": CONTROL, "seed": self.seed})
        return dict(checkpoints.select(stacked, index))


class Catalogue:
    """The checkpoints of a `train` run.

    Args:
        path: The run's folder.
        experiment: Its experiment, if this process has it.
        until: To see the run as it stood at this update.
        preferred: The update to choose if it is on the plateau. Default: `baseline.branch_at`.
    """

    def __init__(
        self,
        path: PathLike,
        experiment: Experiment | None = None,
        until: int | None = None,
        preferred: int | None = None,
    ) -> None:
        folder = RunFolder(path)
        config = folder.require_config()
        if folder.kind != "train":
            train = spell_command("train")
            raise UsageError(f"{path} is not a {train} run. Pass the folder of one.")
        self._path = folder.path
        self._experiment = experiment
        self._preferred = preferred or config["experiment"]["baseline.branch_at"]
        controls = [curve for curve in folder.curves() if curve.arm == CONTROL]
        self._curves = {c.number: c.until(until) if until else c for c in controls}
        self._plateau = folder.parse(Plateau, config["plateau"]).fitted_to(self._curves.values())
        stored = set(checkpoints.Store(folder.checkpoints).updates())
        self._saved: list[tuple[int, int]] = []  # seeds and updates
        for seed, curve in sorted(self._curves.items()):
            self._saved += [(seed, update) for update in curve.updates.tolist() if update in stored]

    def on_plateau(self, seed: int | None = None, update: int | None = None) -> Start | None:
        """Returns the best checkpoint on the plateau among those that match, if there is one."""
        matching = self._matching(seed, update)
        chosen = choose_checkpoint(self._curves, self._plateau, matching, self._preferred)
        return chosen and self._at(*chosen)

    def pick(self, seed: int | None = None, update: int | None = None) -> Start:
        """Returns a checkpoint on the plateau. A named `update` is taken even if it is not."""
        chosen = self.on_plateau(seed, update)
        if chosen:
            return chosen
        latest = self._latest(seed, update)
        usable = [start for start in latest if start.state not in _PAST_THE_PLATEAU]
        if update is not None:
            return (usable or latest)[0]
        fix = f"Train with a larger {spell_argument('cap')} or other {spell_argument('seeds')}."
        if usable:
            fix += f" For a smoke test, name one: {spell_argument('checkpoint', str(usable[0]))}"
        raise UsageError(f"{self.why_none(seed)}\n{fix}")

    def why_none(self, seed: int | None = None) -> str:
        """Explains, seed by seed, why no checkpoint is on the plateau."""
        lines = [f"No checkpoint of {self._path} is on the plateau."]
        for start in self._latest(seed):
            lines.append(f"  seed {start.seed} at update {start.update:,}: {start.reason}")
        return "\n".join(lines)

    def _latest(self, seed: int | None, update: int | None = None) -> list[Start]:
        last_by_seed = dict(self._matching(seed, update))
        return [self._at(*pair) for pair in last_by_seed.items()]

    def _at(self, seed: int, update: int) -> Start:
        state, reason = classify_checkpoint(self._curves[seed], self._plateau, update)
        return Start(self._path, seed, update, state, reason, _experiment=self._experiment)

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


def split_name(name: PathLike, keys: Sequence[str]) -> tuple[pathlib.Path, dict[str, int]]:
    """Splits `RUN:seed=2,update=5500` or `RUN/checkpoints/5500` into the folder and the numbers."""
    path = pathlib.Path(name).expanduser()
    named = {}
    parts = re.fullmatch(r"(.+):([^:/\\]*)", str(path))
    if parts and not path.exists():
        path, suffix = pathlib.Path(parts[1]), parts[2]
        item = rf"\s*({'|'.join(keys)})=(\d+)\s*"
        named = {key: int(number) for key, number in re.findall(item, suffix)}
        if not re.fullmatch(f"{item}(,{item})?", suffix) or len(named) <= suffix.count(","):
            raise UsageError(f"Name a checkpoint as in {path}:seed=2,update=5500, not {name}.")
    is_ours = path.parent.name == "checkpoints" and RunFolder(path.parent.parent).is_run
    if is_ours and path.name.isdigit():
        return path.parent.parent, {"update": int(path.name)} | named
    return path, named


def is_foreign(given: Any) -> bool:
    """Says whether this names an Orbax checkpoint that is no part of a run of ours."""
    if not isinstance(given, str | os.PathLike):
        return False
    path, _ = split_name(given, ("seed", "update"))
    return checkpoints.is_orbax(path) and not RunFolder(path).is_run


def open_start(given: Any) -> Start:
    """Returns the checkpoint of ours that `given` names. One past the plateau is refused."""
    if isinstance(given, Start):
        start = dataclasses.replace(given)  # which forgets arrays that were read earlier
    elif isinstance(given, str | os.PathLike):
        path, named = split_name(given, ("seed", "update"))
        presets.refuse_retired_task(path)
        start = Catalogue(path).pick(**named)
    else:
        raise UsageError(
            f"checkpoint must be a checkpoint, a train run or a path, not {type(given).__name__}. "
            "To train a baseline, leave it out and pass experiment=."
        )
    if start.state in _PAST_THE_PLATEAU:
        fix = "Name an earlier one."
        better = Catalogue(start.run).on_plateau()
        if better:
            fix = f"This one is on the plateau: {spell_argument('checkpoint', str(better))}"
        raise UsageError(f"Cannot branch from {start}: {start.reason}. {fix}")
    return start


def open_foreign_start(given: Any, experiment: Experiment) -> tuple[Start, Experiment]:
    """Reads a checkpoint of the user's own loop. One evaluation says whether it has taken off.

    Returns:
        The checkpoint, and the experiment with the checkpoint's variables in its model.
    """
    path, named = split_name(given, ("update",))
    if isinstance(experiment.task, Finite) and not experiment.task.has_own_split:
        raise UsageError(
            f"{path} was trained on your split of the rows, and the task draws another, so it "
            "would be scored on rows that it has seen. Mark the held-out rows: "
            "pj.Task.from_rows(..., held_out=MASK), or an array is_held_out in the .npz."
        )
    found = read_foreign(path, named.get("update"), experiment)
    experiment = experiments.with_variables(experiment, found.arrays)
    plateau = experiments.plateau_of(experiment)
    metrics = devices.run_once(
        lambda params, rows: evaluate(params, experiment, rows),
        found.arrays["params"],
        evaluation_rows(experiment),
    )
    accuracy = float(metrics["accuracy"])
    if plateau.is_fitted:  # so there is no level to compare with yet
        reason, most = f"accuracy is {accuracy:.3f}", plateau.rule.solved
    else:
        reason, most = plateau.describe_accuracy(accuracy), plateau.metric.threshold
    start = Start(
        run=found.run,
        seed=None,
        update=found.update,
        state=RunState.UNKNOWN,
        reason=reason,
        has_optimizer=found.has_optimizer,
        _restored=found.arrays,
    )
    if not np.isfinite(metrics["loss"]):
        problem = "its loss is not finite"
    elif accuracy > most:
        problem = f"its accuracy is {accuracy:.3f}, so it has taken off"
    else:
        return start, experiment
    raise UsageError(f"Cannot branch from {start}: {problem}. Name an earlier one.")


def later_start(start: Start, update: int) -> Start:
    """Returns the same seed at a later update, for a lever that borrows its weights."""
    if start.seed is None:
        train = spell_command("train")
        raise UsageError(f"An arm borrows later weights, so it needs a run of {train}.")
    try:
        later = Catalogue(start.run).pick(start.seed, update)
    except UsageError as error:
        cap = spell_argument("cap", update)
        raise UsageError(
            f"{error} An arm borrows that one: give it another at=, or train with {cap}."
        ) from None
    if later.state == RunState.DIVERGED:
        raise UsageError(f"Cannot borrow weights from {later}: {later.reason}.")
    return later
