"""What `--arm=help` prints, from the levers' own docstrings and defaults."""

import inspect
import textwrap

from plateau_jax.commands import presets
from plateau_jax.commands.arms import known_levers, spell
from plateau_jax.commands.experiments import open_experiment
from plateau_jax.errors import UsageError
from plateau_jax.experiment import Experiment
from plateau_jax.levers.base import Lever

_GRAMMAR = """\
--arm=NAME[:KEY=VALUE,...]     one arm; repeat the flag for a screen
--arm=muon:lr=1e-4/3e-4/1e-3   an arm for each dose
--arm=muon+weight_noise        levers joined into one arm"""


def arm_help(task: str | None = None, preset: str = "small", file: str | None = None) -> str:
    """The arms that fit an experiment file or a task, or else all, with their default doses."""
    names = [task] if task else presets.POSTS_TASKS
    experiments = [open_experiment(file)] if file else [presets.preset(n, preset) for n in names]
    entries = (_entry(kind, experiments) for kind in known_levers(experiments[0]).values())
    return "\n\n".join([_GRAMMAR, *filter(None, entries)])


def _entry(kind: type[Lever], experiments: list[Experiment]) -> str:
    fitting = [e for e in experiments if not kind.tasks or e.task.name in kind.tasks]
    only = f"; launch.{kind.commands[0]} only" if len(kind.commands) == 1 else ""
    lines = textwrap.wrap(" ".join((inspect.getdoc(kind) or "").split()), 96)
    for experiment in fitting:
        try:
            doses = kind.from_doses({}).resolve(experiment).doses
        except UsageError as error:  # it has no default, and says what to type
            lines.append(f"On {experiment.task.name}: {error}")
        else:
            if spelled := spell({key: v for key, v in doses.items() if v is not None}):
                lines.append(
                    f"Default on {experiment.task.name} {experiment.preset or 'here'}: {spelled}"
                )
    if kind.examples:
        lines.append(f"Also try: {'  '.join(kind.examples)}")
    title = f"{kind.name}  ({' or '.join(kind.tasks) or 'any task'}{only})"
    return "\n    ".join([title, *lines]) if fitting else ""
