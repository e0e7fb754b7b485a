"""Writes an experiment back as flags, for the commands that results tell the user to paste."""

from collections.abc import Mapping, Sequence
from typing import Any

from plateau_jax import config
from plateau_jax.commands import experiments, presets
from plateau_jax.commands.arms import Arm, known_levers
from plateau_jax.commands.start import IN_MEMORY, Start
from plateau_jax.experiment import Experiment
from plateau_jax.store.provenance import as_settings, shell_command

_SHORTHANDS = {f"test.{name}": name for name in ("cap", "retention", "retention_floor", "stop")}


def for_training(
    experiment: Experiment, arms: Sequence[str] = (), early_check: Sequence[Any] | None = None
) -> list[str] | None:
    """Returns the flags of `launch.train`, but for its length. None if no flags can say it."""
    source = _source_of(experiment)
    if source is None:
        return None
    usual, flags = source
    changes = {}
    for path, value in config.changes_from(usual, experiment).items():
        if path == "test.usual_wait" or not path.startswith(("test.", "baseline.updates")):
            changes[path] = value
    flags += _as_flags(changes)
    flags += [f"--arm={arm}" for arm in arms]
    if early_check:
        flags.append(f"--early_check={','.join(map(str, early_check))}")
    return flags


def for_test(
    experiment: Experiment, starts: Sequence[Start], arms: Sequence[Arm]
) -> list[str] | None:
    """Returns the flags of `launch.branch_test`, but for its orders. None if no flags say it."""
    source = _source_of(experiment)
    is_in_memory = any(start.run == IN_MEMORY for start in starts)
    if source is None or not can_name(arms, experiment) or is_in_memory:
        return None
    usual, flags = source
    if starts:
        flags = for_checkpoint(starts[0], experiment) or []
        flags[1:1] = [f"--checkpoint={start}" for start in starts[1:]]
    if starts and starts[0].seed is not None:  # the test takes its settings from that run
        usual = experiments.settings_of(starts[0].run, experiment)
    if not usual:
        return None
    usual["test.fresh_optimizer"] = bool(usual["test.fresh_optimizer"])
    unused = ("baseline.", "plateau.") if starts else ()
    changes = config.changes_from(usual, experiment)
    kept = {path: value for path, value in changes.items() if not path.startswith(unused)}
    return [*(f"--arm={arm.label}" for arm in arms), *flags, *_as_flags(kept)]


def across_seeds(
    experiment: Experiment, starts: Sequence[Start], arms: Sequence[Arm], seeds: Sequence[int]
) -> list[str] | None:
    """Like `for_test`, across seeds. With no starts and no seeds, it trains those that it needs."""
    flags = for_test(experiment, starts, arms)
    if flags is None:
        return None
    flags = [flag for flag in flags if not flag.startswith("--seeds=")]
    return [*flags, "--across=seeds", *_as_flags({"baseline.seeds": seeds} if seeds else {})]


def for_checkpoint(start: Start, experiment: Experiment) -> list[str] | None:
    """Returns the flags of `launch.branch_test` that start there with this experiment's code."""
    source = _source_of(experiment)
    if source is None:
        return None
    is_implied = start.seed is not None and not experiment.file  # by the run's `config.json`
    return [f"--checkpoint={start}", *([] if is_implied else source[1])]


def command_for_arm(experiment: Experiment, start: Start | None, arm: Arm) -> str:
    """Returns the command that tests one arm again, or else words for the Python call."""
    flags = for_test(experiment, [start] if start else [], [arm])
    if flags:
        return shell_command("branch_test", flags)
    return _same_call(arm)


def command_across_seeds(
    experiment: Experiment, start: Start | None, arm: Arm, seeds: Sequence[int]
) -> str:
    """Returns the command that tests one arm across these seeds, or with none, across any."""
    if start and start.seed is None:
        return (
            f"the same test of {arm.label} across seeds, with a checkpoint from each of six or "
            "more fresh runs of your loop: repeat --checkpoint, and add --across=seeds"
        )
    experiment = experiment.override({"test.stop": "finished"})  # its looks need whole branches
    if start:
        experiment = experiment.override({"baseline.branch_at": start.update})
    flags = across_seeds(experiment, (), [arm], seeds)
    if flags:
        return shell_command("branch_test", flags)
    which = f", seeds={list(seeds)}" if seeds else ""
    return f"{_same_call(arm)}, and with across='seeds'{which} and no checkpoint"


def _same_call(arm: Arm) -> str:
    return f"the same pj.branch_test call, with only the arm {arm.label} and another out"


def can_name(arms: Sequence[Arm], experiment: Experiment) -> bool:
    """Says whether `--arm` knows their levers. One that was defined in Python has no flag."""
    known = known_levers(experiment)
    return all(known.get(lever.name) is type(lever) for arm in arms for lever in arm.levers)


def _source_of(experiment: Experiment) -> tuple[dict[str, Any], list[str]] | None:
    """Returns the settings of the experiment's file or preset, and the flags that name that."""
    if experiment.file:
        return dict(experiment.file.settings), [f"--experiment={experiment.file.path}"]
    task = presets.task_flag(experiment)
    if not task:
        return None
    base = presets.preset(task, experiment.preset or "small")
    return config.flatten(base), [f"--task={task}", f"--preset={base.preset}"]


def _as_flags(changes: Mapping[str, Any]) -> list[str]:
    flags = []
    for path, value in changes.items():
        if path == "baseline.seeds":
            flags.append(f"--seeds={','.join(map(str, value))}")
        elif path in _SHORTHANDS:
            flags.append(f"--{_SHORTHANDS[path]}={value}")
        else:
            flags += as_settings({path: value})
    return flags
