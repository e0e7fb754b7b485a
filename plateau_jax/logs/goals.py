"""Which way a logged metric improves, and the two ends of its way: the stuck level and the goal.

A test's ends are found from all of its branches alike. Nothing that sets the threshold may know
which arm is which, or p would no longer be exact.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from plateau_jax.diagnosis.trend import noise_of
from plateau_jax.errors import UsageError, spell_argument
from plateau_jax.logs import names
from plateau_jax.logs.options import LogOptions
from plateau_jax.logs.runs import HIGHEST_FRACTION, RunKey
from plateau_jax.verdict.metric import SHARE_RETAINED, LoggedMetric, Metric, falls_by_name

_CLEAR_RISE = 0.2  # of an accuracy
_LOW_ACCURACY = 0.5  # for a goal or a threshold
_FIRST_EVALUATIONS = 3  # of a control, which show the stuck level
_STUCK_SPREAD = 0.05  # of an accuracy, or of another metric's stuck level
_LEAST_DROP = 0.03  # of the stuck level: the post's loss drops by 0.05 of it
_JITTERS = 6  # in a drop that is no chance


def describe_metric(name: str, curves: Sequence[np.ndarray], options: LogOptions) -> LoggedMetric:
    """Returns what a metric is, by its name and the options. `curves` are its logged values."""
    falls = falls_by_name(name)
    for option in ("copy_level", "percent"):
        if falls and getattr(options, option) is not None:
            raise UsageError(
                f"{spell_argument(option)} is for an accuracy, and {name} is not one. Leave it "
                f"out. {spell_argument('goal')} and {spell_argument('threshold')} set the levels."
            )
    if options.stuck is None and not falls and _is_accuracy(name, curves, options):
        goal, threshold = (_as_fraction(options, each) for each in ("goal", "threshold"))
        metric = LoggedMetric(name, 1, True, goal, threshold)
    else:
        falls = _falls_toward_its_aim(name, curves, options) if falls is None else falls
        in_percent = np.median(np.concatenate(curves)) > 1.5  # a word error rate can pass 1
        worst = (100 if in_percent else 1) if names.is_error_rate(name) else None
        metric = LoggedMetric(
            name, -1 if falls else 1, False, options.goal, options.threshold, worst
        )
    goal, threshold = metric.known_goal, metric.threshold
    if goal is not None and threshold is not None and metric.sign * (goal - threshold) <= 0:
        raise UsageError(
            f"{spell_argument('threshold', options.threshold)} must lie short of the goal of "
            f"{name}, which is {goal:g}."
        )
    return metric


def require_aim_for(name: str, loss: str | None, options: LogOptions) -> None:
    """Refuses a goal or a threshold that may be meant for the loss beside a chosen accuracy."""
    is_settled = options.metric or options.copy_level is not None or options.percent is not None
    if is_settled or not loss or not names.is_accuracy(name):
        return
    for option in ("goal", "threshold"):
        value = getattr(options, option)
        if value is not None and (value / 100 if value > 1 else value) < _LOW_ACCURACY:
            raise UsageError(
                f"{spell_argument(option, value)} is low for the accuracy {name}, so it may be "
                f"meant for the loss. Pass {spell_argument('metric', loss)} or "
                f"{spell_argument('metric', name)}."
            )


def _is_accuracy(name: str, curves: Sequence[np.ndarray], options: LogOptions) -> bool:
    if names.is_accuracy(name) or options.copy_level is not None or options.percent is not None:
        return True
    if not all(curve.min() >= 0 and curve.max() <= HIGHEST_FRACTION for curve in curves):
        return False
    if options.goal is not None:
        return options.goal == 1
    has_risen = any(curve[-1] > curve[0] + _CLEAR_RISE for curve in curves)
    return name.casefold() == names.NAMELESS and has_risen


def _as_fraction(options: LogOptions, option: str) -> float | None:
    value: float | None = getattr(options, option)
    if value is not None and not 0 < value <= 100:
        raise UsageError(
            f"{spell_argument(option)} is an accuracy here, so it must be above 0, and at most 1, "
            f"or 100 in percent. It is {value:g}."
        )
    return value / 100 if value is not None and value > 1 else value


def _falls_toward_its_aim(name: str, curves: Sequence[np.ndarray], options: LogOptions) -> bool:
    aim = options.goal if options.goal is not None else options.threshold
    if aim is None:
        raise UsageError(
            f"The name {name!r} does not say whether higher or lower is better. Pass its value "
            f"once the task is learned: {spell_argument('goal', 1)} for an accuracy, or for a "
            f"loss one such as {spell_argument('goal', 0)}."
        )
    start = np.median([curve[0] for curve in curves]) if options.stuck is None else options.stuck
    return bool(aim < start)


def metric_of_test(
    tables: Mapping[RunKey, pd.DataFrame], control: str, logged: LoggedMetric, stuck: float | None
) -> tuple[Metric, list[str]]:
    """Returns what decides takeoff in these branches, and what was inferred for that, in words.

    Args:
        tables: The rows from the branch point on.
        control: The control arm. It only serves to refuse a stuck level that is in doubt.
        logged: What is known of the metric.
        stuck: The stuck level, if it is known.
    """
    curves = [logged.sign * table.value.dropna().to_numpy() for table in tables.values()]
    curves = [curve for curve in curves if len(curve)]
    remarks = []
    if stuck is None:
        stuck = logged.sign * _first_level(curves, logged)
        worst = [curve.min() for curve in curves]
        if logged.threshold is None:
            _require_one_level(tables, control, logged, _jitter(curves))
        elif max(worst) < logged.sign * logged.threshold < logged.sign * stuck:
            stuck = logged.sign * float(np.median(worst))  # every run got worse before it stuck
        remarks.append(f"The curves give the stuck level: {logged.show(stuck)}.")

    goal = logged.known_goal
    if goal is None:
        goal, remark = _infer_goal(curves, logged, stuck)
        remarks.append(remark)
    for option, value in (("threshold", logged.threshold), ("goal", goal)):
        if value is not None and logged.sign * (value - stuck) <= 0:
            raise UsageError(
                f"The branches begin at a {logged.name} of {logged.show(stuck)}, which is no worse "
                f"than the {option} of {value:g}, so they were not stuck. Check "
                f"{spell_argument(option)}."
            )
    return logged.between(stuck, goal), remarks


def _spread(logged: LoggedMetric, level: float, jitter: float) -> float:
    """Returns how far the evaluations of a stuck model may lie from their level."""
    return _STUCK_SPREAD if logged.is_accuracy else max(_STUCK_SPREAD * abs(level), 4 * jitter)


def _first_level(curves: Sequence[np.ndarray], logged: LoggedMetric) -> float:
    """Returns the median first value, without those in which a fix has already acted."""
    firsts = np.array([curve[0] for curve in curves])
    is_stuck = firsts <= firsts.min() + 2 * _spread(logged, firsts.min(), _jitter(curves))
    return float(np.median(firsts[is_stuck]))


def _require_one_level(
    tables: Mapping[RunKey, pd.DataFrame], control: str, logged: LoggedMetric, jitter: float
) -> None:
    starts = []
    for (arm, _), table in tables.items():
        # A fix may act at once, so a treated branch only counts its evaluation at update 0.
        rows = _FIRST_EVALUATIONS if arm == control else int(table["update"].iloc[0] == 0)
        starts.append(table.value.iloc[:rows])
    values = pd.concat(starts).dropna()
    if not (values - values.median()).abs().max() <= _spread(logged, values.median(), jitter):
        fix = f"it as {spell_argument('copy_level')}, as in {spell_argument('copy_level', 0.1)}"
        if not logged.is_accuracy:
            fix = f"the value that takeoff must pass as {spell_argument('threshold')}"
        raise UsageError(
            f"The branches begin with {logged.name} from {logged.show(values.min())} to "
            f"{logged.show(values.max())}, so the stuck level is in doubt. Pass {fix}."
        )


def _jitter(curves: Sequence[np.ndarray]) -> float:
    """Estimates the standard deviation of the first evaluations. A drop does not move it."""
    return noise_of(*(curve[:50] for curve in curves))


def _infer_goal(
    curves: Sequence[np.ndarray], logged: LoggedMetric, stuck: float
) -> tuple[float, str]:
    """Returns the level at which the runs settled after their drop, and a remark that says so."""
    start = logged.sign * stuck
    drops = np.array([_settled_level(curve, start) - start for curve in curves])
    least = max(_LEAST_DROP * abs(stuck), _JITTERS * _jitter(curves), drops.max() / 2)
    goal = start + np.median(drops[drops > least]) if (drops > least).any() else -np.inf
    threshold = start if logged.threshold is None else logged.sign * logged.threshold
    if goal > threshold:
        goal *= logged.sign
        shown = logged.show(goal)
        return float(
            goal
        ), f"With no --goal, the level that the runs settled at stands in: {shown}."
    if logged.threshold is not None:
        goal = 2 * logged.threshold - stuck
        return goal, f"With no --goal, the threshold is taken as midway to {logged.show(goal)}."
    # Put the threshold where no run has been.
    way = max(abs(stuck), 2 * max(curve.max() - start for curve in curves)) or 1.0
    remark = "With no --goal, and no run that left the stuck level, there is no takeoff."
    return float(stuck + logged.sign * way), remark


def _settled_level(curve: np.ndarray, start: float) -> float:
    """Returns where a curve stayed once it had dropped, though it may have fallen back since."""
    held = pd.Series(curve).rolling(3, center=True).median().dropna().to_numpy()
    if not len(held) or held.max() <= start:
        return start
    # What it lost afterwards is no part of the goal, or retention would be measured against it.
    is_near_its_best = held >= start + SHARE_RETAINED * (held.max() - start)
    held = held[: np.flatnonzero(is_near_its_best)[-1] + 1]
    after = held[held > (start + held.max()) / 2]
    return float(np.median(after[len(after) // 2 :]))
