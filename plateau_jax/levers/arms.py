"""Parses arms such as `muon:lr=1e-3+repeats`, fits them to an experiment, and lists the choices."""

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
from plateau_jax.config import Settings, parse_value, setting
from plateau_jax.errors import (
    UsageError,
    blaming,
    spell_argument,
    spell_command,
    unknown,
    users_code,
)
from plateau_jax.experiments import presets
from plateau_jax.experiments.experiment import Experiment
from plateau_jax.levers.base import DEFINED, HOOKS, Lever, Timed, overrides
from plateau_jax.optimizers import state as optimizer_state
from plateau_jax.verdict.curves import CONTROL
from plateau_jax.verdict.settings import MOST_BRANCHES, MOST_UPDATES

_BUILT_IN = [getattr(levers, name) for name in levers.__all__]
LEVERS: dict[str, type[Lever]] = dict(sorted((kind.name, kind) for kind in _BUILT_IN))

ArmLike = str | Lever | Timed | Sequence[Lever | Timed]

# Not the plus in a number such as 1e+3, or in a pattern such as `.+kernel`.
_JOINING_PLUS = re.compile(r"(?<![.\])])(?<!\\\w)\+(?=\s*[A-Za-z])")
_UNTIL = "until"
_DOCSTRING_SECTION = re.compile(r"^(?:Args|Attributes|Examples?):$", re.MULTILINE)
_GRAMMAR = {
    "NAME[:KEY=VALUE,...]": "one arm; repeat the flag for a screen",
    "muon:lr=1e-4/3e-4/1e-3": "an arm for each dose",
    "muon+weight_noise": "levers joined into one arm",
    "muon:until=200": "any arm, for its first 200 updates only",
}


@dataclasses.dataclass(frozen=True)
class Arm(Settings):
    """Holds levers that are applied together. The control has none."""

    label: str
    levers: tuple[Lever, ...] = ()
    until: int | None = setting(None, at_least=1, at_most=MOST_UPDATES)  # updates that it is on for


def known_levers(experiment: Experiment | None) -> dict[str, type[Lever]]:
    """Returns the levers of the experiment's file and the built-in ones, by name."""
    from_file = experiment.file.levers if experiment and experiment.file else {}
    return {**from_file, **LEVERS, **from_file}  # a file's lever hides a built-in one of its name


def _nameable(experiment: Experiment | None) -> dict[str, type[Lever]]:
    """Adds the levers that the caller's script defines. Those hide no other."""
    known = known_levers(experiment)
    return known | DEFINED | known


def read_arms(
    arms: Sequence[ArmLike] | str | Lever, command: str, experiment: Experiment | None = None
) -> list[Arm]:
    """Parses the arms that a caller asked for.

    Args:
        arms: One arm or several. Each is text, a lever, or a sequence of levers to join.
        command: The command that will run them: `"branch_test"` or `"train"`.
        experiment: An experiment whose file may define more levers.

    Returns:
        The treated arms, with one for each combination of listed doses.

    Raises:
        UsageError: If an arm is malformed, or is not for this command.
    """
    requests = [arms] if isinstance(arms, str | Lever | Timed) else arms
    known = _nameable(experiment)
    parsed = []
    for request in requests:
        if request != CONTROL:  # which is always added
            parsed += _read_arm(request, known)
    for lever in _levers_of(parsed):
        if command not in lever.commands:
            only = spell_command(lever.commands[0])
            raise UsageError(f"The arm {lever.name} is for {only} alone.")
    return parsed


def default_task(arms: Sequence[Arm]) -> str:
    """Returns the first built-in task that every lever fits."""
    used = _levers_of(arms)
    for task in presets.TASKS:
        if all(_fits(lever, task) for lever in used):
            return task
    needs = dict.fromkeys(f"{lever.name} needs {lever.tasks[0]}" for lever in used if lever.tasks)
    raise UsageError(f"No task fits every arm: {', '.join(needs)}. Run them apart.")


def resolve_arms(arms: Sequence[Arm], experiment: Experiment) -> list[Arm]:
    """Returns the arms with their default doses filled in, and checked against the experiment."""
    found: dict[Any, Arm] = {}
    for arm in arms:
        resolved = tuple(_resolve(lever, experiment) for lever in arm.levers)
        key = frozenset(resolved), arm.until
        if key in found:
            twin = found[key]
            raise UsageError(f"The arms {twin.label} and {arm.label} are the same. Give it once.")
        if any(other.label == arm.label for other in found.values()):
            raise UsageError(
                f"Two different arms are called {arm.label}. Give each lever class its own name, "
                "and each pj.levers.Optimizer its own label=."
            )
        found[key] = dataclasses.replace(arm, levers=resolved)
    return list(found.values())


def update_states(arms: Sequence[Arm], experiment: Experiment) -> list[tuple[Lever, Any]]:
    """Returns each user's lever that has an `update` hook, with the shapes of its state."""
    states = []
    for lever in _levers_of(arms):
        if not levers.is_ours(lever) and overrides(lever, "update"):
            states.append((lever, _state_of(lever, experiment)))
    return states


def _state_of(lever: Lever, experiment: Experiment) -> Any:
    """Returns the shapes of the state that a lever carries."""
    with users_code(f"The init of {lever.name}"):
        return jax.eval_shape(lambda params: lever.init(params, experiment), experiment.shapes[0])


def spell_arms(arms: Sequence[Arm], experiment: Experiment) -> list[Any]:
    """Returns each arm's label, or the arm itself if a label would not find its levers."""
    known = _nameable(experiment)

    def has_name(lever: Lever) -> bool:
        is_function = callable(getattr(lever, "rule", None))
        return known.get(lever.name) is type(lever) and not is_function

    return [arm.label if all(map(has_name, arm.levers)) else arm for arm in arms]


def spell_doses(doses: Mapping[str, Any]) -> str:
    """Returns doses as they are typed in an arm, such as `factor=4,fade=100`."""
    return ",".join(f"{key}={str(value).removesuffix('.0')}" for key, value in doses.items())


def _levers_of(arms: Sequence[Arm]) -> list[Lever]:
    return [lever for arm in arms for lever in arm.levers]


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
        moves_weights = overrides(lever, "update") or overrides(lever, "start")
        if moves_weights and optimizer_state.find(
            experiment.shapes[1], optimizer_state.is_schedule_free
        ):
            raise UsageError(
                "a schedule-free optimizer keeps its own copy of the weights, which this arm would "
                "leave behind. Test an arm that changes the data, the loss or the gradients."
            )
        resolved = lever.resolve(experiment)
        resolved.reshape(experiment.task)  # the reshaped task checks itself
        return resolved


# Parsing.


def _read_arm(request: ArmLike, known: Mapping[str, type[Lever]]) -> list[Arm]:
    """Returns the arms that one request stands for: several if it lists doses."""
    if isinstance(request, str):
        sweeps = [_parse_sweep(text, known) for text in _JOINING_PLUS.split(request)]
        return [_join(parts) for parts in _combinations(sweeps, request)]
    is_one = isinstance(request, Timed) or not isinstance(request, list | tuple)
    joined: list[Any] = [request] if is_one else list(cast(Any, request))
    parts = [each if isinstance(each, Timed) else (each, None) for each in joined]
    if not parts or not all(isinstance(lever, Lever) for lever, _ in parts):
        raise UsageError(
            f"An arm is a name such as 'muon', or levers such as Muon(), not {request!r}."
        )
    return [_join([_single_arm(lever, until) for lever, until in parts])]


def _parse_sweep(text: str, known: Mapping[str, type[Lever]]) -> list[Arm]:
    """Parses `NAME:KEY=VALUE/VALUE,...` into one arm for each combination of doses."""
    name, _, doses_text = (part.strip() for part in text.partition(":"))
    if name not in known:
        raise unknown("arm", name, known)
    kind = known[name]
    arms = []
    with blaming(f"Arm {name}"):
        choices = _parse_doses(doses_text, kind)
        for values in _combinations(list(choices.values()), text):
            doses = dict(zip(choices, values, strict=True))
            is_own_dose = _UNTIL in (field.name for field in dataclasses.fields(kind))
            until = None if is_own_dose else doses.pop(_UNTIL, None)
            arms.append(_single_arm(kind.from_doses(doses), until, typed=choices))
    return arms


def _parse_doses(text: str, kind: type[Lever]) -> dict[str, list[Any]]:
    """Parses `KEY=VALUE/VALUE,...` into the values listed for each key."""
    if not text:
        return {}
    choices: dict[str, list[Any]] = {}
    patterns = [f.name for f in dataclasses.fields(kind) if f.metadata.get("is_pattern")]
    for item in text.split(","):
        key, equals, values = (part.strip() for part in item.partition("="))
        if not equals or key in choices:
            doses = kind.from_doses({}).doses
            keys = f" Its keys: {', '.join(doses)}." if doses else ""
            raise UsageError(f"write each dose once, as KEY=VALUE or KEY=VALUE/VALUE.{keys}")
        choices[key] = [values] if key in patterns else [*map(parse_value, values.split("/"))]
    return choices


def _combinations(lists: Sequence[Sequence[Any]], text: str) -> Iterator[tuple[Any, ...]]:
    """Returns every way to pick one item from each list, unless there are too many for a job."""
    count = math.prod(len(items) for items in lists)
    if count > MOST_BRANCHES:
        raise UsageError(f"{text[:60]} makes {count:,} arms. Split it over several jobs.")
    return itertools.product(*lists)


def _single_arm(lever: Lever, until: int | None, typed: Collection[str] = ()) -> Arm:
    """Returns the arm of one lever. Its label shows the doses that are typed or not the default."""
    _require_well_formed(lever)
    defaults = {field.name: field.default for field in dataclasses.fields(lever)}
    shown = {}
    for key, value in lever.doses.items():
        if key in typed or value != defaults.get(key):
            shown[key] = value
    if until is not None:
        shown[_UNTIL] = until
    label = f"{lever.name}:{spell_doses(shown)}" if shown else lever.name
    return Arm(label, (lever,), until)


def _require_well_formed(lever: Lever) -> None:
    """Catches the slips in a user's lever that would otherwise leave it doing nothing."""
    kind = type(lever)
    if not isinstance(getattr(kind, "name", None), str) or kind.name == CONTROL:
        raise UsageError(f'The lever {kind.__name__} needs a name, as in name = "my_fix".')
    fields = {field.name for field in dataclasses.fields(kind)}
    for name, annotation in inspect.get_annotations(kind).items():
        if name not in fields and "ClassVar" not in str(annotation):
            raise UsageError(
                f"Put @dataclasses.dataclass(frozen=True) above the lever {kind.__name__}."
            )
    if "name" in fields:
        raise UsageError(
            f'In {kind.__name__}, write name = "{kind.name}" with no type: it is no dose.'
        )
    if not any(overrides(lever, hook) for hook in HOOKS):
        raise UsageError(f"The lever {kind.name} fills no hook. Choices: {', '.join(HOOKS)}.")


def _join(parts: Sequence[Arm]) -> Arm:
    """Joins arms of one lever each into one arm, unless two of the levers clash."""
    label = "+".join(part.label for part in parts)
    joined = tuple(_levers_of(parts))
    for one, other in itertools.combinations(joined, 2):
        if one.name == other.name:
            raise UsageError(f"The arm {label} has {one.name} twice. List doses as in 1/2.")
        for target in one.sets:
            if target in other.sets:
                raise UsageError(
                    f"In the arm {label}, {one.name} and {other.name} both set {target}. "
                    "Make each an arm of its own."
                )
    if any(part.until for part in parts[:-1]):
        raise UsageError(f"In the arm {label}, until switches every lever off. Write it last.")
    if parts[-1].until and not any(overrides(each, hook) for each in joined for hook in HOOKS[1:]):
        raise UsageError(f"The arm {label} acts only once, at the branch point. Leave until out.")
    return Arm(label, joined, parts[-1].until)


# The list of arms.


def arm_help(experiments: Sequence[Experiment]) -> str:
    """Lists the arms that fit any of these experiments, with their default doses."""
    grammar = [f"{spell_argument('arms', form):<30} {use}" for form, use in _GRAMMAR.items()]
    entries = ["\n".join(grammar)]
    for kind in known_levers(experiments[0]).values():
        fitting = [experiment for experiment in experiments if _fits(kind, experiment.task.name)]
        if fitting:
            entries.append(_help_entry(kind, fitting))
    return "\n\n".join(entries)


def _help_entry(kind: type[Lever], experiments: Sequence[Experiment]) -> str:
    """Describes one lever, with its default doses on each of the experiments."""
    scope = " or ".join(kind.tasks) or "any task"
    if len(kind.commands) == 1:
        scope += f"; {spell_command(kind.commands[0])} only"
    summary = _DOCSTRING_SECTION.split(inspect.getdoc(kind) or "")[0]
    lines = [f"{kind.name}  ({scope})", *textwrap.wrap(" ".join(summary.split()), 96)]
    for experiment in experiments:
        task = experiment.task.name
        try:
            doses = kind.from_doses({}).resolve(experiment).doses
        except UsageError as error:  # it has no default, and says what to type
            lines.append(f"On {task}: {error}")
            continue
        defaults = spell_doses({key: value for key, value in doses.items() if value is not None})
        if defaults:
            lines.append(f"Default on {task} {experiment.preset or 'here'}: {defaults}")
    if kind.examples:
        lines.append(f"Also try: {'  '.join(kind.examples)}")
    return "\n    ".join(lines)
