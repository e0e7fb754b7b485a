"""Says where a run stands, from nothing but the log that another loop wrote.

Most logs have no plateau, so none is assumed. A plateau is a stall of the curve's outline that
lies well short of the goal. Each run is judged alone.
"""

import numpy as np

from plateau_jax.analysis.diagnosis import RunDiagnosis
from plateau_jax.analysis.logged_run import TRAIN_ACCURACY, LoggedRun
from plateau_jax.analysis.rules import PlateauRule
from plateau_jax.analysis.states import Standing
from plateau_jax.verdict.branch import status_of
from plateau_jax.verdict.curves import TRAIN_LOSS, Curve
from plateau_jax.verdict.metric import LoggedMetric
from plateau_jax.verdict.results import RunState

_WELL_SHORT = 0.6  # with no stated goal, an accuracy that is flat under this is on a plateau
_UNSTABLE = 0.1  # of the first loss: a rise by more is a fault
_FIRST_STEP = 1  # a log that begins by this step shows untrained weights


def diagnose_log(
    curve: Curve, metric: LoggedMetric, rule: PlateauRule, hold: int, copy_level: float | None
) -> RunDiagnosis:
    """Returns what a logged curve says. The slow half is left unclear."""
    run = LoggedRun(curve, metric, rule, hold, copy_level)
    state, reason = _classify(run)
    if state == RunState.ON_PLATEAU and _may_be_dead(run):
        reason += (
            f". The log shows no fall of the loss since it began at step {run.steps[0]:,}, so a "
            "run that never learned looks the same: check that the untrained loss is higher"
        )
    stuck = run.stall if state == RunState.ON_PLATEAU else run.left_plateau
    level = stuck.level if stuck else run.stated_level
    is_on_a_second_level = state == RunState.SECOND_LEVEL
    second = run.stall if is_on_a_second_level else run.passed_level
    flat_loss = run.loss and run.loss.last_stall
    return RunDiagnosis(
        arm=curve.arm,
        seed=curve.number,
        update=int(curve.updates[-1]),
        state=RunState.OTHER if state == RunState.MEMORISING else state,
        reason=reason,
        loss_flat_from=flat_loss.first if flat_loss and state == RunState.ON_PLATEAU else None,
        plateau_start=stuck.first if stuck else None,
        takeoff=run.takeoff,
        second_level_from=second.first if second else None,
        level=copy_level if copy_level is not None else run.unsigned(level),
        threshold=run.unsigned(run.threshold_from(level)),
        memorising=state == RunState.MEMORISING,
        status=status_of(curve, run.takeoff),
        accuracy=curve.last(metric.column),
        standard_error=run.error if metric.is_accuracy and not curve.diverged else None,
    )


def _may_be_dead(run: LoggedRun) -> bool:
    """Says whether a log begins too late to tell a plateau from a run that never learned."""
    if run.loss is None or run.steps[0] <= _FIRST_STEP:
        return False
    return not (run.loss_has_fallen or run.has_come_up_to(run.outline.now))


def _classify(run: LoggedRun) -> Standing:
    if run.curve.diverged:
        return Standing(RunState.OTHER, f"it diverged by step {run.curve.updates[-1]:,}")
    if run.is_too_short:
        count = f"{len(run.values)} evaluation{'s' * (len(run.values) > 1)}"
        return Standing(RunState.OTHER, f"{run.now}, and with {count} the log is too short to say")
    for rule in (_after_takeoff, _at_the_copy_level, _gone_wrong, _on_the_move):
        standing = rule(run)
        if standing:
            return standing
    return _levelled_off(run)


def _after_takeoff(run: LoggedRun) -> Standing | None:
    if run.threshold is None:
        return None
    threshold = run.show(run.threshold)
    is_past = run.outline.now > run.threshold
    if run.takeoff is None:
        if is_past and (run.goal is not None or run.is_goal_stated):
            reason = f"{run.now}, past {threshold}, though no takeoff was confirmed"
            return Standing(RunState.TOOK_OFF, reason)
        return None
    if not is_past:
        reason = f"it took off at step {run.takeoff:,} and fell back: {run.now}"
        return Standing(RunState.OTHER, reason)

    was = f"was flat at {run.show(run.left_plateau.level)}, " if run.left_plateau else ""
    verb = "dropped past" if run.metric.sign < 0 else "passed"
    story = f"it {was}{'and ' * bool(was)}{verb} {threshold} at step {run.takeoff:,}"
    stall = run.stall
    if stall and run.goal is not None and not run.is_near_goal(stall.level):
        return Standing(RunState.SECOND_LEVEL, f"{story}; {run.flat(stall)}, short of the goal")
    return Standing(RunState.TOOK_OFF, f"{story}; {run.now}")


def _at_the_copy_level(run: LoggedRun) -> Standing | None:
    """With a known copy level, a flat loss is the plateau, though accuracy may still creep up."""
    level = run.stated_level
    latest = np.median(run.values[-run.rule.window :])
    if level is None or max(latest, run.outline.now - run.margin) > run.ceiling:
        return None
    if run.overfits:
        return _memorising(run)
    beside = f"{run.now} against a copy level of {level:.3f}"
    is_at_the_level = latest >= level - run.margin
    problem = _bad_loss(run, needs_a_fall=not is_at_the_level)
    if problem:
        return problem
    if run.loss_has_fallen:
        if run.loss_has_slowed:
            return Standing(RunState.ON_PLATEAU, f"its loss has fallen and gone flat, and {beside}")
        return Standing(RunState.BEFORE_PLATEAU, f"its loss has not gone flat, and {beside}")
    if is_at_the_level:
        return Standing(RunState.ON_PLATEAU, f"{beside} (copying explains up to {run.ceiling:.3f})")
    reason = f"{beside}, and the log shows no loss that fell and went flat"
    return Standing(RunState.BEFORE_PLATEAU, reason)


def _bad_loss(run: LoggedRun, *, needs_a_fall: bool) -> Standing | None:
    """Recognises a loss that has blown up, or that never fell from that of untrained weights."""
    if run.loss is None:
        return None
    first, last = -run.loss.values[0], -run.loss.now
    # During a curriculum the evaluation loss may rise while training goes well.
    rise = np.fmin(last, run.curve[TRAIN_LOSS][-1]) - first
    if rise > _UNSTABLE * abs(first) and run.loss.is_clear(rise, 0):
        reason = f"its loss rose from {first:.4g} to {last:.4g}: training is unstable"
    elif needs_a_fall and run.steps[0] <= _FIRST_STEP and not run.loss_has_fallen:
        reason = f"its loss never fell far: it was {first:.4g} at the start, and is {last:.4g}"
    else:
        return None
    return Standing(RunState.OTHER, reason)


def _gone_wrong(run: LoggedRun) -> Standing | None:
    """Recognises a run that has got worse. One that only overfits has learned all the same."""
    if not run.has_fallen_back or (run.left_plateau and run.is_rising):
        return None
    outline = run.outline
    best = outline.values[outline.best]
    story = f"it was at {run.show(best)} at step {outline.steps[outline.best]:,}, and now {run.now}"
    keeps_most = outline.now - outline.values[0] > (best - outline.values[0]) / 2
    if keeps_most and (run.is_near_goal(best) or (run.overfits and _has_come_far(run, best))):
        return Standing(RunState.LEARNED, f"it learned with no plateau, then got worse: {story}")
    if run.overfits:
        return _memorising(run)
    return Standing(RunState.OTHER, f"it has got worse, by overfitting or instability: {story}")


def _on_the_move(run: LoggedRun) -> Standing | None:
    is_solved = run.progress(run.outline.now) >= run.rule.solved
    if run.metric.threshold is not None:
        is_solved = run.is_near_goal(run.outline.now)
    if is_solved and not run.may_still_guess(run.outline.now):
        return _learned(run)
    if not run.is_rising:
        return None
    if run.left_plateau and run.outline.has_risen_since(3 / 4):
        was = f"at {run.show(run.left_plateau.level)} from step {run.left_plateau.first:,}"
        return Standing(
            RunState.IMPROVING, f"{run.now}: it is leaving the plateau that it had {was}"
        )
    return _improving(run)


def _levelled_off(run: LoggedRun) -> Standing:
    """Classifies a run that is not clearly moving."""
    outline, stall = run.outline, run.stall
    level = stall.level if stall else outline.now
    if run.is_near_goal(level) and not run.may_still_guess(level):
        return _learned(run)
    if run.has_a_loss_gap and _has_come_far(run, level):
        gap = f"though its training loss is {run.curve[TRAIN_LOSS][-1]:.3g}: it overfits"
        reason = f"it learned with no plateau, and levelled off at {run.show(level)}, {gap}"
        return Standing(RunState.LEARNED, reason)
    if run.overfits:
        return _memorising(run)
    if stall is None:
        is_at_its_best = not outline.is_clear(outline.values.max() - outline.now, outline.best)
        if is_at_its_best and (outline.has_risen_since(1 / 4) or outline.has_risen_since(0)):
            return _improving(run)
        return Standing(
            RunState.OTHER, f"{run.now}, and has no clear trend and no long flat stretch"
        )

    problem = _bad_loss(run, needs_a_fall=not run.has_come_up_to(level))
    if problem:
        return Standing(problem.state, f"{run.flat(stall)}, and {problem.reason}")
    if np.ptp(run.values) == 0 and not run.loss_has_fallen:
        reason = f"{run.now}, and has never moved. Only a loss that fell would show a plateau"
        return Standing(RunState.OTHER, reason)
    if run.metric.is_accuracy and run.loss and run.loss_is_falling:
        reason = f"{run.flat(stall)}, but its loss is still falling, and is {-run.loss.now:.4g}"
        return Standing(RunState.IMPROVING, reason)
    if run.stated_level is not None:
        return Standing(RunState.SECOND_LEVEL, f"{run.flat(stall)}, above the copy level")
    if run.is_near_goal(level):
        doubt = "That is most of the way to 0, and it may be stuck or converged"
        ask = "pass as --goal the value above 0 that a model which has learned the task reaches"
        return Standing(RunState.OTHER, f"{run.flat(stall)}. {doubt}: {ask}")
    if run.is_goal_stated or (run.metric.is_accuracy and level < _WELL_SHORT):
        target = "goal" if run.metric.threshold is None else "threshold"
        aim = run.metric.known_goal if run.metric.threshold is None else run.metric.threshold
        return Standing(RunState.ON_PLATEAU, f"{run.flat(stall)}, against a {target} of {aim:g}")
    ask = "pass --goal, its value once the task is learned"
    return Standing(RunState.OTHER, f"{run.flat(stall)}. It may be stuck or converged: {ask}")


def _has_come_far(run: LoggedRun, level: float) -> bool:
    """Says whether a run got far enough to have learned something that it then overfits."""
    if run.metric.is_accuracy:
        return level >= _WELL_SHORT and run.has_come_up_to(level)
    goal = run.goal if run.goal is not None else max(0, 2 * level)
    return bool(level - run.values[0] > (goal - run.values[0]) / 3)


def _learned(run: LoggedRun) -> Standing:
    start = f"from {run.show(run.values[0])} at step {run.steps[0]:,}"
    reason = f"{run.now}, {start}, with no plateau on the way"
    is_by_share = run.metric.sign < 0 and run.metric.threshold is None
    if is_by_share and run.progress(run.outline.now) < 1:
        reason += ". If that is not near enough to the goal, pass a lower value as --threshold"
    return Standing(RunState.LEARNED, reason)


def _improving(run: LoggedRun) -> Standing:
    outline = run.outline
    index = min(int(np.searchsorted(outline.steps, run.steps[-1] / 4)), len(outline.steps) - 3)
    then = f"{run.show(outline.values[index])} at step {outline.steps[index]:,}"
    return Standing(RunState.IMPROVING, f"{run.now}, from {then}, and has not been flat for long")


def _memorising(run: LoggedRun) -> Standing:
    gap = f"training's accuracy is {run.curve[TRAIN_ACCURACY][-1]:.3f}, while"
    if run.has_a_loss_gap:
        gap = (
            f"the training loss has fallen to {run.curve[TRAIN_LOSS][-1]:.2f}, while the "
            f"evaluation loss is {run.curve['loss'][-1]:.2f} and"
        )
    reason = f"it is memorising its rows: {gap} {run.now}. If it should grok, this is its wait"
    return Standing(RunState.MEMORISING, reason)
