"""Runs one branch of each arm again, for two mistakes that the curves of a test do not show.

State that leaks from one call into the next leaves the first evaluation as it was. And with no
reported dose, a fix that is never turned off looks like a skill that stayed.
"""

import math

from plateau_jax.loop import mistakes
from plateau_jax.loop.branch import describe
from plateau_jax.loop.runner import Runner
from plateau_jax.report.progress import say
from plateau_jax.verdict.curves import CONTROL, BranchId
from plateau_jax.verdict.validity import Dose, compare_doses, varies


def rerun(runner: Runner, name: BranchId) -> bool:
    """Returns whether a control repeats exactly, or whether a fix is seen to go on and off."""
    plan, curves = runner.test.protocol.plan, runner.test.protocol.curves
    curve, control = curves[name], curves[name._replace(arm=CONTROL)]
    if name.arm != CONTROL and compare_doses(curve, control) != Dose.NOT_REPORTED:
        return False  # its dose says more than a rerun could
    say(f"Running {describe(name)} again, to check the loop.")
    if name.arm == CONTROL:
        start = curve.until(2 * plan.every)
        return mistakes.agree(runner.repeat(name, start, to_its_end=True), start, plan.metric)

    # Kept on in retention, it must repeat its treatment exactly, and differ afterwards.
    start = curve.until(curve.treated_until)
    prolonged = runner.repeat(name, curve, to_its_end=True, off_at=math.inf)
    if len(prolonged) <= len(start):
        return False
    if runner.acts_once:
        return False  # no rerun can tell a single act from a change that stays

    brief = runner.repeat(name, start, to_its_end=True, off_at=1)
    if mistakes.agree(brief, start, plan.metric) and varies(start, ["loss"]):
        raise mistakes.Mistake(
            f"The fix {name.arm} does not go off: {describe(name)} gives the same values when "
            f"branch.is_on({name.arm!r}) turns false after one update. So its retention check "
            "would prove nothing. Undo the fix whenever is_on is false, as in "
            "`rate = high if branch.is_on(...) else usual`. For a fix that acts once, pass is_on "
            "once=True, and report a dose.",
            name.arm,
        )
    return not mistakes.agree(prolonged, curve, plan.metric)
