"""Commands for the user to paste: settings spelled back into flags."""

from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax import config
from plateau_jax.commands import experiments as origins
from plateau_jax.commands import presets
from plateau_jax.commands.arms import Arm, changes_optimizer, known_levers
from plateau_jax.commands.catalogue import Checkpoint
from plateau_jax.commands.foreign_checkpoint import ForeignCheckpoint
from plateau_jax.commands.provenance import as_settings, spell
from plateau_jax.experiment import Experiment
from plateau_jax.levers.base import FROM_CHECKPOINT

Start = Checkpoint | ForeignCheckpoint
_FLAGS = {f"test.{name}": name for name in ("cap", "retention", "retention_floor", "stop")}


def training_flags(
    experiment: Experiment, arms: Sequence[str] = (), early_check: Sequence[Any] | None = None
) -> list[str] | None:
    """The flags of `launch.train` that give it, but for its length. None if none can."""
    if not (source := _source_of(experiment)):
        return None
    unused, changes = ("test.", "baseline.updates"), config.changes_from(source[0], experiment)
    kept = {p: v for p, v in changes.items() if p == "test.usual_wait" or not p.startswith(unused)}
    check = [f"--early_check={','.join(map(str, early_check))}"] if early_check else []
    return [*source[1], *_as_flags(kept), *(f"--arm={arm}" for arm in arms), *check]


def can_name(arms: Sequence[Arm], experiment: Experiment) -> bool:
    """Whether `--arm` knows their levers. One that was defined in Python has no flag."""
    known = known_levers(experiment)
    return all(known.get(lever.name) is type(lever) for arm in arms for lever in arm.levers)


def checkpoint_flags(start: Start, experiment: Experiment) -> list[str] | None:
    """The flags of `launch.branch_test` that start there with this experiment's code."""
    if experiment.file:
        return [f"--checkpoint={start}", f"--experiment={experiment.file.path}"]
    if not (source := _source_of(experiment)):
        return None
    return [f"--checkpoint={start}", *(source[1] if start.seed is None else ())]


class Retest:
    """Spells commands that test arms again, from the same start and with the same settings."""

    def __init__(self, experiment: Experiment, start: Start | None) -> None:
        self._experiment, self._unused = experiment, ("baseline.", "plateau.") if start else ()
        self._flags: list[str] | None
        self._usual, self._flags = _source_of(experiment) or ({}, None)
        if start and self._flags:
            self._flags = checkpoint_flags(start, experiment)
            if start.seed is not None:
                self._usual = origins.settings_of(start.run, experiment)

    def flags(self, arms: Sequence[Arm]) -> list[str] | None:
        """They keep a restart of the optimizer that another arm caused, and name no orders."""
        if not (self._flags and self._usual and can_name(arms, self._experiment)):
            return None
        usual = dict(self._usual)
        if usual["test.fresh_optimizer"] is None:
            usual["test.fresh_optimizer"] = changes_optimizer(arms, self._experiment)
        changes = config.changes_from(usual, self._experiment)
        kept = {path: v for path, v in changes.items() if not path.startswith(self._unused)}
        return [*(f"--arm={arm.label}" for arm in arms), *self._flags, *_as_flags(kept)]

    def alone(self, arm: Arm) -> str:
        if flags := self.flags([arm]):
            return spell(FROM_CHECKPOINT, flags)
        fresh = {"test.fresh_optimizer": self._experiment.test.fresh_optimizer}
        return (
            f"the same pj.branch_test call, with only the arm {arm.label}, "
            f"settings that include {fresh} and another out"
        )


def _source_of(experiment: Experiment) -> tuple[dict[str, Any], list[str]] | None:
    """The flags that name the experiment's file or preset, and the settings that they give."""
    if file := experiment.file:
        return dict(file.settings), [f"--experiment={file.path}"]
    if not (task := presets.task_flag(experiment)):
        return None
    base = presets.preset(task, experiment.preset or "small")
    return config.flatten(base), [f"--task={task}", f"--preset={base.preset}"]


def _as_flags(changes: Mapping[str, Any]) -> list[str]:
    flags = []
    for path, value in changes.items():
        if path == "baseline.seeds":
            flags.append(f"--seeds={','.join(map(str, value))}")
        elif path in _FLAGS:
            flags.append(f"--{_FLAGS[path]}={value}")
        else:
            flags += as_settings({path: value})
    return flags
