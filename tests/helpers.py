"""Tiny experiments, and a way to drive the engine with no run folder."""

import os
import re
import runpy
import signal
import sys

import jax
import numpy as np
import pytest

import plateau_jax as pj
from plateau_jax import devices, keys
from plateau_jax.engine import runner
from plateau_jax.engine.program import BranchSetup, Program
from plateau_jax.levers.arguments import Evidence
from plateau_jax.levers.arms import LEVERS, read_arms, resolve_arms
from plateau_jax.verdict.curves import Curve

TINY = {
    "model.layers": 1,
    "model.width": 16,
    "batch_size": 16,
    "evaluation.rows": 32,
    "evaluation.every": 10,
    "baseline.checkpoint_every": 10,
    "test.usual_wait": 48,
}
TINY_TASKS = {
    "mqar": {"task.keys": 16, "task.pairs": 7, "task.distinct_values": False},
    "graded": {"task.words_per_property": 32, "task.properties": 8, "task.verbatim_until": 0},
}
# One layer cannot learn the lookup, so this model stays on the plateau.
STUCK = {
    "optimizer.learning_rate": 0.01,
    "evaluation.every": 50,
    "evaluation.rows": 256,
    "plateau.flatness": 0.2,
    "baseline.checkpoint_every": 50,
    "baseline.branch_at": 400,
    "baseline.seeds": (1, 2),
    "test.cap": 120,
    "test.retention": 60,
}


def tiny(task="mqar", **settings):
    return pj.preset(task, "small", TINY | TINY_TASKS[task] | settings)


def launch(monkeypatch, command, words):
    """Runs a command in this process, which spares it the imports."""
    monkeypatch.setattr(sys, "argv", [command, *words])
    for module in [name for name in sys.modules if name.partition(".")[0] == "launch"]:
        monkeypatch.delitem(sys.modules, module, raising=False)
    runpy.run_module(f"launch.{command}", run_name="__main__", alter_sys=True)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def metrics(run):
    return (run.path / "metrics.jsonl").read_bytes()


def stop_at(monkeypatch, clock, number=signal.SIGTERM):
    """Sends a real signal when a job passes this update, which is between two evaluations."""
    call = runner._call

    def interrupted(job, placed, legs, updates, log):
        if log.clock < clock <= log.clock + updates:
            os.kill(os.getpid(), number)
            updates = clock - log.clock
        return call(job, placed, legs, updates, log)

    monkeypatch.setattr(runner, "_call", interrupted)


def branch(order, *levers):
    return BranchSetup(keys.raw_roots("order", [order])[0], levers)


def curve(accuracies, every=100, **metrics):
    columns = {"accuracy": accuracies, **metrics}
    return Curve(
        tuple(
            {"update": index * every} | {name: values[index] for name, values in columns.items()}
            for index in range(len(accuracies))
        )
    )


class Driver:
    """Branches from one set of fresh weights."""

    def __init__(self, experiment, branches, first_update=0, block=None):
        self.program, self.count = Program(experiment, branches), len(branches)
        self.program.block = block or self.program.block
        self.shared = devices.run_once(lambda: experiment.init(keys.root("weights")))
        borrowed = {lever.borrows for b in branches for lever in b.levers if lever.borrows}
        later = {
            update: jax.tree.map(lambda w: w[::-1] * 1.5, self.shared[0]) for update in borrowed
        }
        self.start = self.program.shared_state(*self.shared, later)
        self.program.compile(self.start, first_update)

    def run(self, updates, state=None, clock=0, live=True, treated=True, due=True):
        live, treated, due = (np.broadcast_to(flag, self.count) for flag in (live, treated, due))
        placed, metrics = self.program.advance(
            self.program.place(self.start if state is None else state),
            clock,
            updates,
            is_live=live,
            is_treated=treated,
            is_due=due,
        )
        return self.program.fetch(placed), metrics

    def record(self, updates, state=None, treated=True):
        """The last state and each branch's curve, evaluated as a job would."""
        every, history = self.program.experiment.evaluation.every, []
        for end in range(0, updates + 1, every):
            state, metrics = self.run(min(end, every), state, max(0, end - every), treated=treated)
            history.append({"update": np.full(self.count, end)} | metrics)
        lines = (
            [{k: v[i].item() for k, v in h.items()} for h in history] for i in range(self.count)
        )
        return state, [Curve(tuple(records)) for records in lines]


def ready(experiment, text):
    """The levers of one arm, with their doses resolved and calibrated."""

    def pilot(levers, updates):
        return Driver(experiment, [branch(0, lever) for lever in levers]).record(updates)[1]

    command = LEVERS[re.match(r"\w+", text)[0]].commands[0]
    arm = resolve_arms(read_arms(text, command), experiment)[0]
    return tuple(lever.calibrate(pilot, experiment) for lever in arm.levers)


def is_delivered(lever, treated, control, experiment):
    marks = [check.delivered for check in lever.check(Evidence(treated, control), experiment)]
    return True in marks and False not in marks


def flat(tree, index=None):
    """A tree's numbers as one vector; with `index`, those of one branch of a stacked tree."""
    leaves = (leaf if index is None else leaf[index] for leaf in jax.tree.leaves(tree))
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


def assert_same_path(ours, theirs, start):
    """The two runs' weights differ by rounding: far less than the distance that they moved."""
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs - start)


def slow_but(kept, names):
    return [pytest.param(name, marks=[] if name in kept else [pytest.mark.slow]) for name in names]
