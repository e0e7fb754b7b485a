"""Finds the checkpoint that a test starts from, among a run's or by its name."""

import copy
import dataclasses
import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from plateau_jax.diagnosis.plateau import Plateau
from plateau_jax.diagnosis.states import classify, is_past_plateau
from plateau_jax.engine import checkpoints
from plateau_jax.engine.scoring import evaluate_once
from plateau_jax.errors import UsageError, describe_weights_file, spell_argument, spell_command
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.models.base import by_path
from plateau_jax.report.states import explain
from plateau_jax.store.run_folder import PathLike, RunFolder
from plateau_jax.tasks.base import Finite
from plateau_jax.training import sources
from plateau_jax.training.foreign_checkpoint import match, read_foreign
from plateau_jax.training.start import IN_MEMORY, Start
from plateau_jax.verdict.curves import CONTROL
from plateau_jax.verdict.results import Borrowed, RunState

_PAST_THE_PLATEAU = (RunState.TOOK_OFF, RunState.DIVERGED)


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
        chosen = self._plateau.choose_checkpoint(self._curves, matching, self._preferred)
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

    def each_seed(self, seed: int | None = None, update: int | None = None) -> list[Start]:
        """Returns each matching seed's best checkpoint on the plateau, or with none, its last."""
        return [self.on_plateau(last.seed, update) or last for last in self._latest(seed, update)]

    def offer(self, seed: int | None) -> str:
        """Names the checkpoints that a test can branch from: a seed's, or else another's."""
        for each in dict.fromkeys([seed, *self._curves]):
            updates = [at for own, at in self._saved if own == each and self.on_plateau(own, at)]
            if updates:
                name = f"{self._path}:seed={each},update={'/'.join(map(str, updates))}"
                return f"Choose among those on the plateau: {spell_argument('checkpoint', name)}"
        return "No checkpoint of that run is on the plateau."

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
        standing = classify(self._curves[seed].until(update), self._plateau.facts())
        return Start.of(
            run=self._path,
            seed=seed,
            update=update,
            state=standing.checkpoint_state,
            reason=explain(standing),
            _experiment=self._experiment,
        )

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
    if path.is_file():
        raise UsageError(
            describe_weights_file(path)
            or f"{path} is a file. Name a run's folder, or the folder of an Orbax checkpoint."
        )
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
    """Says whether this is the work of a user's own loop, in memory or saved with Orbax."""
    if isinstance(given, Start):
        return given.run == IN_MEMORY
    if not isinstance(given, str | os.PathLike):
        return False
    path, _ = split_name(given, ("seed", "update"))
    return checkpoints.is_orbax(path) and not RunFolder(path).is_run


def open_start(given: Any) -> Start:
    """Returns the checkpoint of ours that `given` names. One past the plateau is refused."""
    if isinstance(given, Start):
        start = copy.copy(given)
        for read in ("arrays", "point"):  # the folder may have changed since
            vars(start).pop(read, None)
    elif isinstance(given, str | os.PathLike):
        path, named = split_name(given, ("seed", "update"))
        start = Catalogue(path).pick(**named)
    else:
        raise UsageError(
            f"checkpoint must be a checkpoint, a train run or a path, not {type(given).__name__}. "
            "For weights in memory, pass pj.Start(params, opt_state, update=N). "
            "To train a baseline, leave it out and pass experiment=."
        )
    if start.state in _PAST_THE_PLATEAU:
        fix = Catalogue(start.run).offer(start.seed)
        raise UsageError(f"Cannot branch from {start}: {start.reason}. {fix}")
    return start


def open_foreign_start(given: Any, experiment: Experiment) -> tuple[Start, Experiment]:
    """Reads a checkpoint of the user's own loop. One evaluation says whether it has taken off.

    Returns:
        The checkpoint, and the experiment with the checkpoint's variables in its model.
    """
    if isinstance(experiment.task, Finite) and not experiment.task.has_own_split:
        raise UsageError(
            "The checkpoint was trained on your split of the rows, and the task draws another, "
            "so it would be scored on rows that it has seen. Mark the held-out rows: "
            "pj.Task.from_rows(..., held_out=MASK), or an array is_held_out in the .npz."
        )
    if isinstance(given, Start):
        start = match(by_path(given.arrays), given.run, given.update, experiment)
    else:
        path, named = split_name(given, ("update",))
        start = read_foreign(path, named.get("update"), experiment)
    experiment = sources.with_variables(experiment, start.arrays)
    plateau = sources.plateau_of(experiment)
    metric = plateau.metric
    metrics = evaluate_once(start.arrays["params"], experiment, start.arrays["optimizer"])
    value = metrics[metric.name]
    reading = f"{metric.name} is {metric.show(value)}"
    level = "" if plateau.is_fitted else f", where guessing gives {plateau.levels.copy:.3f}"
    start.reason = reading + level
    if not np.isfinite([metrics["loss"], value]).all():
        problem = f"its {metric.name if np.isfinite(metrics['loss']) else 'loss'} is not finite"
    elif is_past_plateau(value, plateau.levels.copy, plateau.facts()):
        problem = f"its {reading}, so it has taken off"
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


def with_borrowed(start: Start, updates: Sequence[int]) -> Start:
    """Returns the start with the same run's weights at these updates, for levers to borrow."""
    later = [later_start(start, update) for update in updates]
    point = dataclasses.replace(
        start.point, borrowed=[Borrowed(s.update, s.state, s.reason) for s in later]
    )
    return Start.restored(
        point, start.arrays | {"later": {str(s.update): s.arrays["params"] for s in later}}
    )
