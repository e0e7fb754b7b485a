"""Made-up curves, with noise, and the verdicts on them."""

import dataclasses

import numpy as np
import pandas as pd

from plateau_jax.verdict.conclude import conclude
from plateau_jax.verdict.curves import BranchId, Columns, Curve
from plateau_jax.verdict.legs import next_leg
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import ArmInfo, Origin, RunState, Setup
from plateau_jax.verdict.rules import Rules
from plateau_jax.verdict.source import Source

RULES = Rules(Metric.accuracy(0.1), every=250, cap=6000, retention=1000)
UPDATES = np.arange(0, 7501, 250)


def rise(updates, at, top=0.99, width=60):
    return 0.1 + (top - 0.1) / (1 + np.exp(np.clip((at - updates) / width, -50, 50)))


def log(control, fix, off, end, metric="val_acc", noise=0.002, orders=3, **columns):
    """Returns a log. Each shape takes the updates and the order, and each column the arm too."""
    rng, updates = np.random.default_rng(0), np.arange(0, end + 1, 100)
    frames = []
    for arm, shape in (("control", control), ("fix", fix)):
        for order in range(1, orders + 1):
            values = shape(updates, order) + noise * rng.normal(size=len(updates)) * (updates > 0)
            frame = {"arm": arm, "order": order, "step": updates}
            frame[metric] = values.clip(0, 1 if "acc" in metric else None)
            frame["phase"] = np.where(updates > off, "retention", "treatment")
            frames.append(pd.DataFrame(frame | {k: f(arm, updates) for k, f in columns.items()}))
    return pd.concat(frames, ignore_index=True)


def trained(accuracies, is_control, origin):
    """Cuts accuracies at `UPDATES` into the phases that the engine or a loop would train."""
    columns = {"update": UPDATES, "accuracy": accuracies, "phase": np.full(len(UPDATES), "", "U9")}
    if origin == Origin.LOGS:
        columns["phase"][:] = np.where(RULES.cap < UPDATES, "retention", "treatment")
        return Curve(Columns(columns))
    length = 0
    while leg := next_leg(Curve(Columns(columns)[:length]), RULES, is_control):
        columns["phase"][length] = leg.phase
        length += 1
    columns["dose/on"] = 1.0 * ((columns["phase"] == "treatment") & (not is_control))
    return Curve(Columns(columns)[:length])


def result_on(accuracies, origin):
    """`accuracies` has an array of (orders, evaluations) for each arm."""
    curves = {
        BranchId(arm, order): trained(each, arm == "control", origin)
        for arm, own in accuracies.items()
        for order, each in enumerate(own)
    }
    setup = Setup(
        copy_level=0.1,
        arms={arm: ArmInfo() for arm in accuracies if arm != "control"},
        rules=dataclasses.replace(RULES, every=None) if origin == Origin.LOGS else RULES,
        origin=origin,
        start=RunState.ON_PLATEAU,
    )
    return conclude(Source(curves, setup))


def draw(rng, orders, speedup=1.0, top=0.99, spread=0.4):
    """Log-normal takeoffs, of which one control in six is censored, scored on 2,048 questions."""
    at = 4000 * rng.lognormal(0, spread, (orders, 1)) / speedup
    return rng.binomial(2048, rise(UPDATES, at, top, width=150)) / 2048
