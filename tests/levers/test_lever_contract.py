"""The contract that every lever keeps. A new lever is covered by being listed."""

import contextlib
import dataclasses
import functools
import inspect
import types

import chex
import jax
import numpy as np
import optax
import pytest
from helpers import Driver, assert_same_path, branch, flat, is_delivered, ready, tiny

import plateau_jax as pj
from plateau_jax.engine import advance
from plateau_jax.levers.arms import LEVERS, arm_help, read_arms, resolve_arms
from plateau_jax.levers.base import code_key

UPDATES = 30
SCHEDULE = optax.warmup_cosine_decay_schedule(0, 1e-3, 5, UPDATES)
CONTROL, CLOSED, OPEN, OTHER = range(4)
every_lever = pytest.mark.parametrize("kind", LEVERS.values(), ids=list(LEVERS))


def two_doses(kind, experiment):
    """Returns the default and the first example. For a lever with no default, the first two."""
    doses = []
    for typed in ("", *kind.examples):
        for arm in read_arms(f"{kind.name}:{typed}", kind.commands[0]):
            if len(doses) < 2:
                with contextlib.suppress(pj.UsageError):
                    doses += ready(experiment, arm.label)
    return doses[0], doses[-1]


def task_of(kind):
    return kind.tasks[0] if kind.tasks else "mqar"


def of_branch(stacked, index):
    return jax.tree.map(lambda array: array[index], stacked)


def scheduled(task, **settings):
    """Returns an experiment with a warm-up and a cosine. Other tests train at a fixed rate."""
    optimizer = optax.adamw(SCHEDULE, weight_decay=0.01)
    return dataclasses.replace(tiny(task, **settings), optimizer=optimizer, learning_rate=SCHEDULE)


@functools.cache
def screen(task):
    """Trains every lever of a task closed (off), open (on) and at another dose, in two programs.

    One batches its branches, and the other runs each alone. Two programs a lever would do the
    same, at ten times the compilation.
    """
    experiment = scheduled(task, tile_width=4)
    kinds = [kind for kind in LEVERS.values() if task_of(kind) == task]
    doses = {kind: two_doses(kind, experiment) for kind in kinds}
    branches = []
    for lever, other in doses.values():  # as CONTROL, CLOSED, OPEN and OTHER
        branches += [branch(1), branch(1, lever), branch(1, lever), branch(1, other)]
    traced_levers = []
    step = advance.step

    def recording_step(group, *args):
        traced_levers.extend(group.levers.values())
        return step(group, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(advance, "step", recording_step)
        driver = Driver(experiment, branches)
    # Closed from the start, a lever has not acted at the branch point either.
    is_closed = np.arange(len(branches)) % 4 == CLOSED
    first = jax.tree.map(lambda array: array[np.arange(len(branches)) - is_closed], driver.start)
    state, curves = driver.record(UPDATES, first, treated=~is_closed)
    alone, _ = Driver(scheduled(task, tile_width=1), branches[OPEN::4]).run(UPDATES)
    after_the_end, _ = driver.run(10, state, clock=UPDATES)
    return {
        kind: types.SimpleNamespace(
            experiment=experiment,
            lever=doses[kind][0],
            other=doses[kind][1],
            start=flat(driver.shared[0]),
            params=[of_branch(state.params, 4 * index + role) for role in range(4)],
            weights=[flat(state.params, 4 * index + role) for role in range(4)],
            curves=curves[4 * index : 4 * index + 4],
            after_the_end=flat(after_the_end.params, 4 * index + OPEN),
            alone=flat(alone.params, index),
            traced=[lever for lever in traced_levers if type(lever) is kind],
            is_padded=doses[kind][0].reshape(experiment.task) != experiment.task
            or kind is pj.levers.BatchSize,
        )
        for index, kind in enumerate(kinds)
    }


@pytest.fixture(params=LEVERS.values(), ids=list(LEVERS))
def trial(request):
    return screen(task_of(request.param))[request.param]


def test_closed_it_is_the_control(trial):
    if trial.is_padded:  # which changes the rounding
        assert_same_path(trial.weights[CLOSED], trial.weights[CONTROL], trial.start)
    else:
        chex.assert_trees_all_equal(trial.params[CLOSED], trial.params[CONTROL])


def test_open_it_differs(trial):
    assert np.isfinite(trial.weights).all()
    opened = np.linalg.norm(trial.weights[OPEN] - trial.weights[CONTROL])
    closed = np.linalg.norm(trial.weights[CLOSED] - trial.weights[CONTROL])
    assert opened > 100 * closed


def test_its_check_passes_only_when_it_acted_at_the_dose_asked_for(trial):
    def passes(lever, index):
        return is_delivered(lever, trial.curves[index], trial.curves[CONTROL], trial.experiment)

    assert passes(trial.lever, OPEN) and passes(trial.other, OTHER)
    assert not passes(trial.lever, CLOSED)
    if trial.other != trial.lever:
        assert not passes(trial.lever, OTHER) and not passes(trial.other, OPEN)


def test_it_moves_nothing_once_the_schedule_has_ended(trial):
    is_still = np.array_equal(trial.after_the_end, trial.weights[OPEN])
    assert is_still or trial.lever.name == "weight_noise"  # which is no step of an optimizer


def test_batched_it_matches_alone(trial):
    assert_same_path(trial.weights[OPEN], trial.alone, trial.start)


def test_a_dose_sweep_traces_once(trial):
    codes = {code_key(trial.lever), code_key(trial.other)}  # two only if a static field differs
    assert len(trial.traced) == len(codes)


@every_lever
@pytest.mark.parametrize("size", ["small", "paper"])
def test_its_examples_fit_the_presets_and_their_labels_parse_back(kind, size):
    for typed in kind.examples:
        arms = read_arms(f"{kind.name}:{typed}", kind.commands[0])
        assert [read_arms(arm.label, kind.commands[0])[0] for arm in arms] == arms
        fitted = 0
        for task in kind.tasks or ("mqar", "graded"):
            with contextlib.suppress(pj.UsageError):
                fitted += bool(resolve_arms(arms, pj.preset(task, size)))
        assert fitted


@every_lever
def test_its_docstring_describes_each_dose(kind):
    _, _, attributes = inspect.getdoc(kind).partition("\nAttributes:")
    for field in dataclasses.fields(kind):
        assert f"\n    {field.name}: " in attributes


def test_the_list_of_arms_stops_before_a_docstrings_sections():
    listed = arm_help([pj.preset("mqar")])
    assert "Orthogonalises each hidden matrix" in listed
    assert "Attributes:" not in listed and ">>>" not in listed


def test_measures_that_share_a_name_are_one_function():
    measures = set()
    for kind in LEVERS.values():
        for typed in ("", *kind.examples):
            for arm in read_arms(f"{kind.name}:{typed}", kind.commands[0]):
                (lever,) = arm.levers
                measures.update(lever.measures, lever.start_measures)
    assert len({measure.__name__ for measure in measures}) == len(measures)
