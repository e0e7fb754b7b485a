"""Runs the first order's branches again, briefly, for two mistakes that no curve of a test shows.

State that leaks from one call into the next leaves the first evaluation as it was. A fix that is
never turned off looks like a skill that stayed.
"""

from plateau_jax.analysis.curves import CONTROL, BranchId
from plateau_jax.loop import mistakes
from plateau_jax.loop.branch import describe
from plateau_jax.loop.runner import Runner
from plateau_jax.report.progress import say

DOES_NOT_REPEAT = (
    "A control gave other values when it was run again. So nothing has checked that the branches "
    "share their optimizer's state, that orders differ in their data, or that a fix goes on and "
    "off. Load the optimizer and the scheduler anew in each call, from a file or a deep copy, and "
    "seed dropout with branch.data_seed. On a GPU, the cause may be rounding alone."
)


def is_due(runner: Runner, following: BranchId) -> bool:
    """Says whether the first order has ended, and the branch `following` starts the second."""
    orders = {name.order for name in runner.protocol.curves if name.arm == CONTROL}
    return len(orders) == 1 and following.order not in orders


def check(runner: Runner) -> bool:
    """Raises `Mistake` if a fix stays on. Returns whether the loop repeats, which that needs."""
    plan, curves = runner.protocol.plan, runner.protocol.curves
    say("Running each arm again briefly, to check the loop.")
    control = next(name for name in curves if name.arm == CONTROL)
    start = curves[control].until(2 * plan.every)
    if not mistakes.agree(runner.repeat(control, start), start, plan.metric):
        say(DOES_NOT_REPEAT)
        return False
    if plan.retention:
        for name in [name for name in curves if name != control and name.order == control.order]:
            _require_that_it_goes_off(runner, name)
    return True


def _require_that_it_goes_off(runner: Runner, name: BranchId) -> None:
    treated = runner.protocol.curves[name]
    # To its end, since a fix may act only now and then. Most differ at the first evaluation.
    brief = runner.repeat(name, treated, to_its_end=True, is_brief=True)
    if mistakes.is_same_run(brief, treated, runner.protocol.plan.metric, is_over=True):
        runner.set_aside([name.arm])  # a later call would not see the mend, which acts so late
        raise mistakes.Mistake(
            f"The fix {name.arm} does not go off: {describe(name)} gives the same values when "
            f"branch.is_on({name.arm!r}) turns false after one update. So its retention check "
            "would prove nothing. Undo the fix whenever is_on is false, as in "
            "`rate = high if branch.is_on(...) else usual`. For a fix that acts once, pass is_on "
            "once=True."
        )
