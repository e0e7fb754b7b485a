"""The contract that every lever keeps. A new lever is covered by being listed."""

import contextlib
import dataclasses
import functools
import types

import jax
import numpy as np
import optax
import pytest
from helpers import Driver, assert_same_path, branch, flat, is_delivered, ready, tiny

import plateau_jax as pj
from plateau_jax.commands.arms import LEVERS, read_arms, resolve_arms
from plateau_jax.engine import advance
from plateau_jax.levers.base import code_key

UPDATES = 30
SCHEDULE = optax.warmup_cosine_decay_schedule(0, 1e-3, 5, UPDATES)
CONTROL, CLOSED, OPEN, OTHER = range(4)
every_lever = pytest.mark.parametrize("kind", LEVERS.values(), ids=list(LEVERS))


def two_doses(kind, experiment):
    """The default and the first example; for a lever with no default, the first two."""
    doses = []
    for typed in ("", *kind.examples):
        for arm in read_arms(f"{kind.name}:{typed}", kind.commands[0]):
            with contextlib.suppress(pj.UsageError):
                doses += ready(experiment, arm.label) if len(doses) < 2 else ()
    return doses[0], doses[-1]


def scheduled(task, **settings):
    """A warm-up and a cosine, which is the harder case. Other tests train at a fixed rate."""
    optimizer = optax.adamw(SCHEDULE, weight_decay=0.01)
    return dataclasses.replace(tiny(task, **settings), optimizer=optimizer, learning_rate=SCHEDULE)


@functools.cache
def screen(task):
    """Every lever of a task, closed, open and at another dose, in two programs.

    One batches its branches, and the other runs each alone. Two programs a lever would do the
    same, at ten times the compilation.
    """
    experiment = scheduled(task, tile_width=4)
    kinds = [kind for kind in LEVERS.values() if (kind.tasks or ("mqar",))[0] == task]
    doses = {kind: two_doses(kind, experiment) for kind in kinds}
    branches = [branch(1, *v) for a, b in doses.values() for v in ((), (a,), (a,), (b,))]
    traces, step = [], advance.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            advance, "step", lambda group, *args: traces.append(group) or step(group, *args)
        )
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
            weights=[flat(state.params, 4 * index + role) for role in range(4)],
            curves=curves[4 * index : 4 * index + 4],
            after_the_end=flat(after_the_end.params, 4 * index + OPEN),
            alone=flat(alone.params, index),
            traced=[v for group in traces for v in group.levers.values() if type(v) is kind],
            is_padded=doses[kind][0].reshape(experiment.task) != experiment.task,
        )
        for index, kind in enumerate(kinds)
    }


@pytest.fixture(params=LEVERS.values(), ids=list(LEVERS))
def trial(request):
    return screen((request.param.tasks or ("mqar",))[0])[request.param]


def test_closed_it_is_the_control(trial):
    if trial.is_padded:  # which changes the rounding
        assert_same_path(trial.weights[CLOSED], trial.weights[CONTROL], trial.start)
    else:
        np.testing.assert_array_equal(trial.weights[CLOSED], trial.weights[CONTROL])


def test_open_it_differs(trial):
    assert np.isfinite(trial.weights).all()
    opened, closed = (
        np.linalg.norm(trial.weights[i] - trial.weights[CONTROL]) for i in (OPEN, CLOSED)
    )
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
        arms, fitted = read_arms(f"{kind.name}:{typed}", kind.commands[0]), 0
        assert [read_arms(arm.label, kind.commands[0])[0] for arm in arms] == arms
        for task in kind.tasks or ("mqar", "graded"):
            with contextlib.suppress(pj.UsageError):
                fitted += bool(resolve_arms(arms, pj.preset(task, size)))
        assert fitted


def test_measures_that_share_a_name_are_one_function():
    levers = [
        arm.levers[0]
        for kind in LEVERS.values()
        for typed in ("", *kind.examples)
        for arm in read_arms(f"{kind.name}:{typed}", kind.commands[0])
    ]
    measures = {m for lever in levers for m in (*lever.measures, *lever.start_measures)}
    assert len({measure.__name__ for measure in measures}) == len(measures)
