"""Puts a verdict into words: how much the arm helps, whether that is real, and what to run next."""

import math
import re

from plateau_jax.verdict.curves import UPDATES
from plateau_jax.verdict.results import ActedOn, Cause, Outcome, Reading, Speedup, Verdict


def state_verdict(verdict: Verdict) -> str:
    """Returns the verdict in a sentence or two, which open as "muon: PASS."."""
    opening = f"{verdict.arm}: {name_outcome(verdict)}."
    reason = f"{verdict.reason[0].upper()}{verdict.reason[1:]}."
    speedup = verdict.speedup
    # The takeoffs of an arm that diverged would read as a recommendation.
    if not (speedup and (speedup.low or speedup.high)) or verdict.cause == Cause.ARM_DIVERGED:
        return f"{opening} {reason}"
    if _cap_hides_delay(verdict.reading, speedup):
        return f"{opening} {reason}"
    speed = _state_speed(verdict, speedup)
    if verdict.cause == Cause.RETAINED:
        return f"{opening} {speed}, and the model keeps the skill with the fix off."
    if verdict.cause in (Cause.LATER, Cause.NO_GAIN):
        too_little = ", and that is too little to matter" * (verdict.cause == Cause.NO_GAIN)
        return f"{opening} {speed}{too_little}."
    return (
        f"{opening} {reason}"
        if verdict.reading == Reading.UNCLEAR
        else f"{opening} {reason} {speed}."
    )


def name_outcome(verdict: Verdict) -> str:
    return verdict.outcome.upper().replace("_", " ")


def _state_speed(verdict: Verdict, speedup: Speedup) -> str:
    """Returns "It ends the plateau 1.8 times as fast as the control (90% interval: ...)"."""
    is_slower = verdict.reading == Reading.HARMS
    estimate, low, high = speedup.estimate, speedup.low, speedup.high
    if is_slower:
        estimate, low, high = (end and 1 / end for end in (estimate, high, low))
    confidence = f"{100 * verdict.confidence:.3g}%"
    if verdict.reading == Reading.NO_GAIN and high:
        times, figures = f"at most {_rounded_up(high)}", [f"{confidence} interval"]
    elif estimate:
        times, figures = _times(estimate), [f"{confidence} interval: {_between(low, high)}"]
    else:
        times, figures = _between(low, high), [f"{confidence} interval"]
    if verdict.reading == Reading.HELPS:
        corrected = "corrected " * (verdict.p_family != verdict.p_value)
        figures.append(
            f"{corrected}p {'at most' if verdict.p_is_bound else '='} {verdict.p_family:.2g}"
        )
    claim = f"It ends the plateau {times} times as fast as the control"
    if is_slower:
        claim = f"It is {times} times as slow as the control to end the plateau"
    unit = "" if verdict.unit == UPDATES else f", counted in {verdict.unit}"
    seeds = f", over {verdict.seeds} seeds" if verdict.seeds else ""
    return f"{claim}{unit}{seeds} ({'; '.join(figures)})"


def describe_weights(acted: ActedOn) -> str:
    """Says which weights a lever acted on. Those that differ only in their layer are named once."""
    share = f"{acted.share:.0%} of the hidden weights"
    if acted.part == "all":
        return (
            f"{acted.lever} acted on every trained array"
            + f", and so on {share}" * (0 < acted.share < 1)
            + "."
        )
    names = dict.fromkeys(re.sub(r"(?<=[_/\[])\d+(?=[/,])", "*", name) for name in acted.weights)
    return f"{acted.lever} acted on {f'{share}: ' * bool(acted.share)}{', '.join(names)}."


def describe_reading(reading: Reading, speedup: Speedup, confidence: float) -> str:
    """Returns a reading with its interval, such as "1.2 to 1.4 times as slow (90%)"."""
    low, high = speedup.low, speedup.high
    if low is None and high is None:
        return {Reading.HELPS: "sooner", Reading.HARMS: "later"}.get(reading, "cannot tell")
    if _cap_hides_delay(reading, speedup):
        words = "later, by an amount that the cap hides"
    elif reading == Reading.HARMS:
        words = f"{_between(high and 1 / high, low and 1 / low)} times as slow"
    elif reading == Reading.NO_GAIN and high:
        words = f"at most {_rounded_up(high)} times as fast"
    else:
        words = f"{_between(low, high)} times as fast"
    if reading == Reading.UNCLEAR:
        words = f"cannot tell, {words}"
    return f"{words} ({100 * confidence:.3g}% interval)"


def rank_of(verdict: Verdict) -> tuple[int, float]:
    """Returns a key by which the best arm comes first: by its outcome, and then by its speed-up."""
    speedup = verdict.speedup or Speedup(None, None, None)
    order = [Outcome.PASS, Outcome.INCONCLUSIVE, Outcome.FAIL, Outcome.NOT_DELIVERED, Outcome.VOID]
    return order.index(verdict.outcome), -(speedup.estimate or speedup.low or speedup.high or 0)


def describe_speedup(speedup: Speedup | None) -> str:
    """Returns a cell of a table, such as "1.8 (1.3 to 4.2)"."""
    if not speedup or not (speedup.low or speedup.high):
        return _times(speedup.estimate) if speedup and speedup.estimate else "unknown"
    interval = _between(speedup.low, speedup.high)
    return f"{_times(speedup.estimate)} ({interval})" if speedup.estimate else interval


def next_commands(verdict: Verdict) -> list[tuple[str, str]]:
    """Returns the tests that a verdict suggests, each after its purpose."""
    commands = []
    if verdict.next_test and verdict.outcome == Outcome.PASS:
        commands.append((f"To see whether {verdict.arm} helps other seeds too:", verdict.next_test))
    elif verdict.next_test:
        commands.append((f"To tell whether {verdict.arm} helps:", verdict.next_test))
    if verdict.confirm:
        commands.append((f"To confirm {verdict.arm} on new data orders:", verdict.confirm))
    return commands


def _cap_hides_delay(reading: Reading | None, speedup: Speedup) -> bool:
    return reading == Reading.HARMS and speedup.low is None and (speedup.high or 0) >= 1


def _rounded_up(ratio: float) -> str:
    return f"{math.ceil(round(100 * ratio, 2)) / 100:g}"


def _between(low: float | None, high: float | None) -> str:
    if low and high:
        return f"{_times(low)} to {_times(high)}"
    return f"at least {_times(low)}" if low else f"at most {_times(high or 0)}"


def _times(ratio: float) -> str:
    """Writes a ratio with a second decimal where one would hide which side of 1 it is on."""
    return f"{ratio:.2g}" if ratio < 0.1 else f"{ratio:.{2 if ratio < 1.1 else 1}f}"
