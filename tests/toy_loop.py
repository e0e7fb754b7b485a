"""A training loop with no framework, for `branch_loop`. Its faults can be switched on."""

import collections
import math
import random
from unittest import mock

import numpy as np

import plateau_jax as pj
from plateau_jax.api.results import LoopTest

LIMITS = {"every": 10, "cap": 400, "retention": 30, "copy_level": 0.1}
SPEEDS = {"fast": 3.0, "slow": 0.5}
# These are no plain lists or sets, so that changing them is no edit of the loop.
calls = collections.deque()  # each branch that the loop was called with
crashes = collections.deque()  # the (arm, order, update) at which it raises


def evaluate(skill, wobble, with_loss):
    """Scores 64 questions. The accuracy is flat until the skill is near 200."""
    learned = 1 / (1 + math.exp(min(50, (200 - skill) / 8)))
    values = {"accuracy": round(64 * min(1, 0.1 + 0.9 * learned + 0.02 * wobble)) / 64}
    loss = np.float32(0.1 + 2.2 * (1 - learned) + 0.01 * wobble)
    return values | ({"loss": loss} if with_loss else {})


def loop(*, with_loss=True, speeds=SPEEDS, data_seed=None, start=lambda branch: 0.3):
    def run(branch):
        calls.append(branch)
        skill, wobble = 0.0, start(branch)
        data = random.Random(branch.data_seed if data_seed is None else data_seed)
        for update in branch:
            if branch.wants_evaluation:
                branch.report(**evaluate(skill, wobble, with_loss))
            if (branch.arm, branch.order, update) in crashes:
                raise ZeroDivisionError("a slip of the user's")
            speed = speeds[branch.arm] if branch.is_on(branch.arm) else 1
            skill += speed * data.expovariate(1)
            wobble = 0.9 * wobble + 0.4 * math.sin(1000 * skill)

    return run


def branch_loop(run, out, arms=("fast",), **changes):
    """Runs a test with no figures, which would take longer than all the rest."""
    calls.clear()
    with mock.patch.object(LoopTest, "_figures", dict):
        return pj.branch_loop(run, arms, out=out, **LIMITS | changes)


def called():
    """Returns each call's arm and order, and the update that it got to."""
    return [(branch.arm, branch.order, branch.update) for branch in calls]
