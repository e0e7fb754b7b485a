"""Made-up endings of branches, and the real verdict on them."""

import dataclasses

from plateau_jax.report.reasons import with_reasons
from plateau_jax.verdict.conclude import conclude
from plateau_jax.verdict.curves import BranchId
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.results import ArmInfo, BranchResult, Origin, SeedStart, Setup
from plateau_jax.verdict.rules import Rules
from plateau_jax.verdict.source import Source

DIVERGED, CAP = "diverged", 20_000


def side(arm, endings, cap=CAP):
    """Each ending is a takeoff, `(takeoff, final)`, None for censored, or DIVERGED."""

    def branch(order, ending):
        if ending == DIVERGED:
            return BranchResult(arm, order, None, None, DIVERGED)
        takeoff, final = ending if isinstance(ending, tuple) else (ending, 0.99 if ending else 0.1)
        status, waited = ("took_off", takeoff) if takeoff else ("censored", cap)
        tokens = waited * (20 if arm == "fix" else 10)
        return BranchResult(arm, order, takeoff, final, status, waited=waited, tokens=tokens)

    return [branch(order, ending) for order, ending in enumerate(endings, 1)]


def table_test(arms, control, cap, every, across_seeds=False, looks=None):
    """The source of a test with these takeoffs, by order or else by seed."""
    table = {}
    for arm, takeoffs in {"control": control, **arms}.items():
        for ending in side(arm, takeoffs, cap):
            seed = ending.order if across_seeds else None
            table[BranchId(arm, ending.order, seed=seed)] = dataclasses.replace(ending, seed=seed)
    starts = [SeedStart(seed, 0.1) for seed in range(1, len(control) + 1)] if across_seeds else None
    setup = Setup(
        copy_level=0.1,
        arms=dict.fromkeys(arms, ArmInfo()),
        starts=starts,
        looks=looks,
        rules=Rules(Metric.accuracy(0.1), every=every, cap=cap),
        origin=Origin.ENGINE,
    )
    return Source({}, setup, table=table)


def verdicts_of(source):
    return with_reasons(conclude(source)).verdicts


def judge_all(arms, control, floor=0.95, undelivered=None):
    labels = ["fix", *(f"other_{number}" for number in range(1, len(arms)))]
    endings = side("control", control)
    for label, treated in zip(labels, arms, strict=True):
        endings += side(label, treated)
    table = {BranchId(ending.arm, ending.order): ending for ending in endings}
    retention = {"retention": 0} if floor is None else {"retention_floor": floor}
    setup = Setup(
        copy_level=0.1,
        arms=dict.fromkeys(labels, ArmInfo(not_delivered=undelivered)),
        rules=Rules(Metric.accuracy(0.1), every=1, cap=max(e.waited for e in endings), **retention),
        origin=Origin.ENGINE,
    )
    return verdicts_of(Source({}, setup, table=table))


def judge(treated, control, floor=0.95, undelivered=None, arms=1):
    return judge_all([treated] * arms, control, floor, undelivered)[0]
