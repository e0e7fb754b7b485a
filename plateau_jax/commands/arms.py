"""Arms: from `muon:lr=1e-3+repeats` to levers whose doses fit an experiment, and back."""

import dataclasses
import inspect
import itertools
import math
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import jax

from plateau_jax import levers
from plateau_jax.analysis.curves import CONTROL
from plateau_jax.analysis.rules import MOST_BRANCHES
from plateau_jax.commands import presets
from plateau_jax.commands.experiments import open_experiment
from plateau_jax.config import parse_value
from plateau_jax.errors import UsageError, blaming, unknown, users_code
from plateau_jax.experiment import Experiment
from plateau_jax.levers.base import HOOKS, OPTIMIZER, Lever, fills
from plateau_jax.optimizers import state as optimizer_state

LEVERS: dict[str, type[Lever]] = {
    kind.name: kind
    for kind in sorted((vars(levers)[n] for n in levers.__all__), key=lambda k: k.name)
}

ArmLike = str | Lever | Sequence[Lever]


@dataclasses.dataclass(frozen=True)
class Arm:
    """Levers applied together. The control has none."""

    label: str
    levers: tuple[Lever, ...] = ()


def known_levers(experiment: Experiment | None) -> dict[str, type[Lever]]:
    """Ours, and those of the experiment's file."""
    return {**(experiment.file.levers if experiment and experiment.file else {}), **LEVERS}


def changes_optimizer(arms: Sequence[Arm], experiment: Experiment) -> bool:
    """Whether a lever brings fresh moments, so that the control's must restart too."""
    used = [lever for arm in arms for lever in arm.levers]
    if any(OPTIMIZER in lever.sets for lever in used):
        return True
    replacing = [lever for lever in used if not levers.is_ours(lever) and fills(lever, "update")]
    states = [state_of(lever, experiment) for lever in replacing]
    return bool(optimizer_state.find(states, optimizer_state.holds_optax_arrays))


def state_of(lever: Lever, experiment: Experiment) -> Any:
    """The shapes of the state that a lever carries."""
    with users_code(f"The init of {lever.name}"):
        return jax.eval_shape(lambda params: lever.init(params, experiment), experiment.shapes[0])


def read_arms(
    arms: Sequence[ArmLike] | str | Lever, command: str, experiment: Experiment | None = None
) -> list[Arm]:
    """The treated arms that these names or levers stand for, with each dose list spelled out."""
    given = [arms] if isinstance(arms, str | Lever) else arms
    known = known_levers(experiment)
    # The control is always added, so asking for it changes nothing.
    read = [arm for like in given if like != CONTROL for arm in _read(like, known)]
    for lever in (lever for arm in read for lever in arm.levers):
        if command not in lever.commands:
            raise UsageError(f"The arm {lever.name} is for launch.{lever.commands[0]} alone.")
    return read


def default_task(arms: Sequence[Arm]) -> str:
    """The first built-in task that every lever fits."""
    used = [lever for arm in arms for lever in arm.levers]
    for task in presets.TASKS:
        if all(_fits(lever, task) for lever in used):
            return task
    needs = dict.fromkeys(f"{lever.name} needs {lever.tasks[0]}" for lever in used if lever.tasks)
    raise UsageError(f"No task fits every arm: {', '.join(needs)}. Run them apart.")


def resolve_arms(arms: Sequence[Arm], experiment: Experiment) -> list[Arm]:
    """The same arms, with every dose a number that fits the experiment."""
    resolved: dict[frozenset[Lever], Arm] = {}
    for arm in arms:
        doses = tuple(_resolve(lever, experiment) for lever in arm.levers)
        if twin := resolved.get(frozenset(doses)):
            raise UsageError(f"The arms {twin.label} and {arm.label} are the same. Give it once.")
        resolved[frozenset(doses)] = Arm(arm.label, doses)
    return list(resolved.values())


def _read(arm: ArmLike, known: Mapping[str, type[Lever]]) -> list[Arm]:
    if isinstance(arm, str):
        # A plus before a digit belongs to a number, as in 1e+3.
        sweeps = [_parse_sweep(text, known) for text in re.split(r"\+(?=\s*[A-Za-z])", arm)]
        return [_join(parts) for parts in _combinations(sweeps, arm)]
    parts = [*arm] if isinstance(arm, list | tuple) else [cast(Lever, arm)]
    if not parts or not all(isinstance(part, Lever) for part in parts):
        raise UsageError(f"An arm is a name such as 'muon', or levers such as Muon(), not {arm!r}.")
    return [_join([_alone(part) for part in parts])]


def _parse_sweep(text: str, known: Mapping[str, type[Lever]]) -> list[Arm]:
    name, _, typed = (part.strip() for part in text.partition(":"))
    if name not in known:
        raise unknown("arm", name, known)
    kind, lists = known[name], {}
    with blaming(f"Arm {name}"):
        for item in typed.split(",") if typed else ():
            key, equals, values = (part.strip() for part in item.partition("="))
            if not equals or key in lists:
                doses = kind.from_doses({}).doses
                keys = f" Its keys: {', '.join(doses)}." if doses else ""
                raise UsageError(f"write each dose once, as KEY=VALUE or KEY=VALUE/VALUE.{keys}")
            lists[key] = [parse_value(value) for value in values.split("/")]
        return [
            _alone(kind.from_doses(dict(zip(lists, values, strict=True))), typed=lists)
            for values in _combinations(list(lists.values()), text)
        ]


def _combinations(lists: Sequence[Sequence[Any]], text: str) -> Iterator[tuple[Any, ...]]:
    if (count := math.prod(map(len, lists))) > MOST_BRANCHES:
        raise UsageError(f"{text[:60]} makes {count:,} arms. Split it over several jobs.")
    return itertools.product(*lists)


def _alone(lever: Lever, typed: Collection[str] = ()) -> Arm:
    """The label names the doses that were typed or are not the default."""
    _require_sound(lever)
    defaults = {field.name: field.default for field in dataclasses.fields(lever)}
    doses = {k: v for k, v in lever.doses.items() if k in typed or v != defaults.get(k)}
    return Arm(f"{lever.name}:{spell(doses)}" if doses else lever.name, (lever,))


def _require_sound(lever: Lever) -> None:
    """Catches the slips in a user's lever that would otherwise leave it doing nothing."""
    kind = type(lever)
    if not isinstance(getattr(kind, "name", None), str) or kind.name == CONTROL:
        raise UsageError(f'The lever {kind.__name__} needs a name, as in name = "my_fix".')
    fields = {field.name for field in dataclasses.fields(kind)}
    typed = {n for n, t in inspect.get_annotations(kind).items() if "ClassVar" not in str(t)}
    if typed - fields:
        raise UsageError(
            f"Put @dataclasses.dataclass(frozen=True) above the lever {kind.__name__}."
        )
    if "name" in fields:
        raise UsageError(
            f'In {kind.__name__}, write name = "{kind.name}" with no type: it is no dose.'
        )
    if not any(fills(lever, hook) for hook in HOOKS):
        raise UsageError(f"The lever {kind.name} fills no hook. Choices: {', '.join(HOOKS)}.")


def spell(doses: dict[str, Any]) -> str:
    return ",".join(f"{key}={str(value).removesuffix('.0')}" for key, value in doses.items())


def _join(parts: Sequence[Arm]) -> Arm:
    arm = Arm("+".join(part.label for part in parts), tuple(part.levers[0] for part in parts))
    for one, other in itertools.combinations(arm.levers, 2):
        if one.name == other.name:
            raise UsageError(f"The arm {arm.label} has {one.name} twice. List doses as in 1/2.")
        if both := [thing for thing in one.sets if thing in other.sets]:
            raise UsageError(
                f"In the arm {arm.label}, {one.name} and {other.name} both set {both[0]}. "
                "Make each an arm of its own."
            )
    return arm


def _fits(lever: Lever | type[Lever], task: str) -> bool:
    return not lever.tasks or task in lever.tasks


def _resolve(lever: Lever, experiment: Experiment) -> Lever:
    task = experiment.task.name
    if not _fits(lever, task):
        choices = ", ".join(name for name, kind in LEVERS.items() if _fits(kind, task))
        raise UsageError(
            f"The arm {lever.name} needs the task {' or '.join(lever.tasks)}, and this test is on "
            f"{task}. Arms that fit {task}: {choices}."
        )
    with blaming(f"Arm {lever.name}"), users_code("resolving its doses"):
        resolved = lever.resolve(experiment)
        resolved.reshape(experiment.task)  # the reshaped task checks itself
        return resolved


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
