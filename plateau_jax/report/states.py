"""Says in words where a run stands."""

from collections.abc import Sequence

import numpy as np

from plateau_jax.diagnosis.states import Finding, Standing
from plateau_jax.errors import spell_argument, spell_command
from plateau_jax.verdict.curves import LEARNING_RATE, TRAIN_ACCURACY, TRAIN_LOSS

_CHECK_CHANCE = (
    "A log cannot tell a plateau at chance from a dead run. To find out, check that the gradient "
    "norm is above 0 and that the weights change, or that the model can overfit one small batch"
)
_LOG_AN_ACCURACY = "log an accuracy too, and compare it with chance (1/N for N choices)"


def explain(standing: Standing, unit: str = "update") -> str:
    """Returns the figures behind a finding, as a sentence with no full stop at its end."""
    facts, curve, metric = standing.facts, standing.curve, standing.facts.metric
    name, show = metric.name, metric.show

    def at(step: float) -> str:
        return f"{unit} {step:,.10g}"

    if standing.finding == Finding.DIVERGED:
        return f"it diverged by {at(curve.updates[-1])}"
    if standing.finding == Finding.CURRICULUM:
        return f"its curriculum runs until {at(facts.ordinary_from)}"
    values = curve[metric.column]
    loss = curve["loss"][np.isfinite(curve["loss"])]
    now = f"{name} is {show(values[-1])}"
    if facts.copy_level is not None:
        now += f", where guessing one of the input's values gives {facts.copy_level:.3f}"
    flat = now
    if standing.flat_level is not None and metric.sign * standing.flat_level > facts.ceiling:
        flat = f"{name} is flat at {show(standing.flat_level)} since {at(standing.flat_since)}"
    was = "" if standing.level is None else f"was flat at {show(standing.level)}, and "
    crossing = f"{show(standing.threshold)}" if standing.threshold is not None else ""
    best = standing.best and f"{show(standing.best[0])} at {at(standing.best[1])}"

    match standing.finding:
        case Finding.TOO_SHORT:
            return f"{now}, and with {len(values)} evaluations the curve is too short to say"
        case Finding.PREREQUISITE_UNMET:
            return next(
                f"{other.replace('_', ' ')} is {np.nan_to_num(curve[other][-1]):.3f}, under {least}"
                for other, least in facts.prerequisites.items()
                if not curve[other][-1] >= least
            )
        case Finding.LOSS_NOT_FLAT:
            moved = f"it was {loss[0]:.3g} and is {loss[-1]:.3g}"
            return f"its loss has not yet fallen and gone flat ({moved}), and {now}"
        case Finding.LOSS_ROSE:
            first, last = (loss if len(loss) else values)[[0, -1]]
            return f"its loss rose from {first:.3g} to {last:.3g}, so training is unstable"
        case Finding.GOT_WORSE:
            return f"it has got worse, by collapse or overfitting: {now}, and it was {best}"
        case Finding.NOT_TRAINING:
            rates = curve[LEARNING_RATE][np.isfinite(curve[LEARNING_RATE])]
            why = "its weights have stopped moving, as at a learning rate of zero"
            if len(rates) and rates[-1] < rates.max() / 10:
                why = f"its learning rate has run down from {rates.max():.3g} to {rates[-1]:.3g}"
            return f"{flat}, but it is not training any more: {why}"
        case Finding.DEAD_OR_AT_CHANCE:
            return f"{now}, and its loss never fell: it is flat from the first row. {_CHECK_CHANCE}"
        case Finding.STUCK_OR_CONVERGED:
            goal = spell_argument("goal")
            ask = f"to tell which, pass {goal} with the value that a successful model reaches"
            hint = f". Or {_LOG_AN_ACCURACY}" if metric.sign < 0 and not metric.full_scale else ""
            return f"{flat}. It may be stuck, or have learned all that it can; {ask}{hint}"
        case Finding.STUCK:
            if facts.copy_level is None:
                aim = (
                    metric.perfect
                    if metric.threshold is None or facts.is_ours
                    else metric.threshold
                )
                flat += f", and has yet to reach {aim:g}"
                if not (facts.has_stated_goal or standing.never_moved):
                    flat += f". If the task allows no better, say so with {spell_argument('goal')}"
            elif values[-1] < facts.floor:
                flat += " (it is not copying yet, or has collapsed at too high a learning rate)"
            if facts.loss_falls_first and standing.loss_flat_from is not None:
                return f"its loss levelled off at {at(standing.loss_flat_from)}, and {flat}"
            is_in_doubt = standing.never_moved and not (facts.is_ours or facts.began_stuck)
            return (
                f"{flat}. It is flat from the first row. {_CHECK_CHANCE}" if is_in_doubt else flat
            )
        case Finding.MEMORISING:
            training = f"the training accuracy is {curve[TRAIN_ACCURACY][-1]:.3f}"
            if np.isnan(curve[TRAIN_ACCURACY][-1]):
                training = f"the training loss has fallen to {curve[TRAIN_LOSS][-1]:.3g}"
            return f"it is memorising its rows: {flat}, while {training}. Grokking waits like this"
        case Finding.IMPROVING:
            return f"{now}, from {show(values[0])} at {at(curve.updates[0])}, and has not gone flat"
        case Finding.LEAVING:
            return f"it {was}may be leaving the plateau: {now}"
        case Finding.TOOK_OFF if standing.takeoff is None:
            return f"{now}, past {crossing}, though no takeoff was confirmed"
        case Finding.TOOK_OFF:
            story = f"its {name} {was}passed {crossing} at {at(standing.takeoff)}"
            if standing.flat_level is not None and metric.perfect is None:
                return (
                    f"{story}; {flat}, where only {spell_argument('goal')} can say if it is stuck "
                    "again"
                )
            return f"{story}; {now}"
        case Finding.SECOND_LEVEL if standing.takeoff is None:
            return f"{flat}, which is more than guessing gives"
        case Finding.SECOND_LEVEL:
            return f"it {was}passed {crossing} at {at(standing.takeoff)}; {flat}, short of the goal"
        case Finding.FELL_BACK:
            return f"it took off at {at(standing.takeoff)} and fell back: {now}"
        case Finding.OVERFITS:
            return (
                "it learned with no plateau, and now gains only on its training rows, so it "
                f"overfits: {now}"
            )
    return f"{now}, from {show(values[0])} at {at(curve.updates[0])}, with no plateau on the way"


def advise(standings: Sequence[Standing], unit: str) -> list[str]:
    """Says what to do about logged runs that are, or were, on a plateau."""
    stuck = [each for each in standings if each.finding in (Finding.STUCK, Finding.MEMORISING)]
    first = next((each for each in (*stuck, *standings) if each.branch_at is not None), None)
    if first is None or first.finding in (Finding.DEAD_OR_AT_CHANCE, Finding.DIVERGED):
        return []
    whose = f" of {first.curve.arm}" if len(standings) > 1 else ""
    advice = [
        f"To test a fix, branch from the checkpoint{whose} at {unit} {first.branch_at:,.10g}. Run "
        "at least "
        "three treated and three control branches from it, on the same data orders. "
        f"{spell_command('judge')} gives the verdict on their logs, or pj.branch_loop runs the "
        "test in "
        "your own loop."
    ]
    for each in stuck[:1]:
        if each.facts.metric.sign < 0 and not each.facts.metric.full_scale:
            advice.append(f"To see what the model does on the plateau: {_LOG_AN_ACCURACY}.")
        elif not np.isfinite([each.curve[TRAIN_LOSS], each.curve[TRAIN_ACCURACY]]).any():
            advice.append(
                "A run that memorises a finite data set looks the same. To rule that out, log both "
                "a training and an evaluation loss."
            )
    return advice
