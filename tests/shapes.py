"""Seeded, made-up training curves of each shape, with the states that are right for them.

Run it to measure the classifier: `python tests/shapes.py FIRST_SEED CURVES_OF_EACH_SHAPE`.
"""

import collections
import sys
from typing import NamedTuple

import numpy as np

from plateau_jax.diagnosis.states import Facts, classify
from plateau_jax.verdict.curves import Columns, Curve
from plateau_jax.verdict.metric import LoggedMetric

RIGHT_STATE = {
    "plateau": "on_plateau",
    "staircase": "took_off",
    "power law": "improving",
    "sigmoid": "took_off",
    "solved": "learned",
    "overfitting": "learned",
    "dead": "other",
    "diverged": "other",
}


class Drawn(NamedTuple):
    curve: Curve
    metric: LoggedMetric


def skill(shape, time, random):
    """Returns the share of the task that is learned at each time, from 0 to 1."""
    stuck = random.uniform(0.08, 0.5)
    first_rise = 1 - np.exp(-time / random.uniform(0.002, 0.06))
    top = random.uniform(0.96, 1)
    if shape == "plateau":
        return stuck * first_rise
    if shape == "staircase":
        return np.where(time < random.uniform(0.5, 0.7), stuck * first_rise, top)
    if shape == "power law":
        onset, exponent = 10 ** random.uniform(-2.5, -1), random.uniform(0.1, 0.5)
        return random.uniform(0.6, 0.9) * (1 - (1 + time / onset) ** -exponent)
    if shape == "sigmoid":
        return top / (1 + np.exp((random.uniform(0.45, 0.7) - time) / random.uniform(0.01, 0.05)))
    if shape == "solved":
        return top * (1 - np.exp(-time / random.uniform(0.005, 0.15)))
    if shape == "overfitting":
        rise = random.uniform(0.75, 0.92) * (1 - np.exp(-time / random.uniform(0.02, 0.1)))
        return rise - random.uniform(0, 0.1) * time**2
    if shape == "dead":
        return 0 * time
    return random.uniform(0.4, 0.9) * (1 - np.exp(-time / 0.1))  # until it diverges


def draw(shape, seed):
    """Draws one curve: of 10 to 10,000 points, smooth or noisy, as an accuracy or as a loss."""
    random = np.random.default_rng([list(RIGHT_STATE).index(shape), seed])
    count = round(10 ** random.uniform(1, 4))
    time = np.linspace(0, 1, count)
    is_accuracy, is_noisy = seed % 2 == 0, seed % 4 >= 2
    learned = skill(shape, time, random)
    chance, untrained = random.uniform(0.001, 0.1), 10 ** random.uniform(-0.5, 1)
    noise = is_noisy * 10 ** random.uniform(-3, -1.7)  # up to 2% of the whole way

    memory = random.choice([0, 0.5])  # real noise often lingers from one evaluation to the next
    spikes = random.choice([0, 0.02])  # the share of evaluations that are far worse

    def jitter():
        draws = random.standard_normal(count + 1)
        lingering = (draws[1:] + memory * draws[:-1]) / np.hypot(1, memory)
        return noise * (lingering - 10 * (random.random(count) < spikes))

    if shape == "diverged":
        is_late = time >= random.uniform(0.4, 0.7)
        learned = np.where(is_late, -random.uniform(0.5, 20), learned)
    accuracy = np.clip(chance + (1 - chance) * np.fmax(learned, 0) + jitter(), 0, 1)
    columns = {"accuracy": accuracy} if is_accuracy else {}
    # Only a loss shows that a run is dead, and only a training loss that it overfits.
    if not is_accuracy or shape in ("dead", "overfitting") or random.random() < 0.5:
        columns["loss"] = untrained * np.abs(1 - learned - jitter())
    if shape == "overfitting":
        columns["train_loss"] = untrained * np.exp(-time / 0.15)
    columns["diverged"] = np.zeros(count, bool)
    if shape == "diverged" and random.random() < 0.5:  # to NaN
        end = is_late.argmax() + 1
        columns = {name: values[:end].copy() for name, values in columns.items()}
        columns["diverged"][-1] = True
        count = end

    columns |= {"update": 50 * np.arange(count), "seed": np.ones(count, int)}
    columns["arm"] = np.full(count, shape)
    if is_accuracy:
        return Drawn(Curve(Columns(columns)), LoggedMetric("accuracy", 1, True))
    # Only with a goal can a loss be called stuck or learned.
    needs_goal = shape in ("plateau", "solved") or random.random() < 0.5
    metric = LoggedMetric("loss", -1, False, goal=0.0 if needs_goal else None)
    return Drawn(Curve(Columns(columns)), metric)


def state_of(shape, seed):
    curve, metric = draw(shape, seed)
    return classify(curve, Facts(metric)).state


def measure(seeds):
    """Returns the count of each state, by shape."""
    return {shape: collections.Counter(state_of(shape, s) for s in seeds) for shape in RIGHT_STATE}


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for shape, states in measure(range(first, first + count)).items():
        print(f"{shape:12} {states[RIGHT_STATE[shape]] / count:6.1%} right  {dict(states)}")
