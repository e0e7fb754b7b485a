"""Made-up endings of branches, and the real verdict on them."""

from plateau_jax.analysis.endings import BranchResult
from plateau_jax.analysis.verdict import Judge

DIVERGED, CAP = "diverged", 20_000


def side(arm, endings):
    """Each ending is a takeoff, `(takeoff, final)`, None for censored, or DIVERGED."""

    def branch(order, ending):
        if ending == DIVERGED:
            return BranchResult(arm, order, None, None, DIVERGED)
        takeoff, final = ending if isinstance(ending, tuple) else (ending, 0.99 if ending else 0.1)
        status, waited = ("took_off", takeoff) if takeoff else ("censored", CAP)
        tokens = waited * (20 if arm == "fix" else 10)
        return BranchResult(arm, order, takeoff, final, status, waited=waited, tokens=tokens)

    return [branch(order, ending) for order, ending in enumerate(endings, 1)]


def judge(treated, control, floor=0.95, undelivered=None, arms=1):
    return Judge(0.55, floor, arms).verdict(
        side("fix", treated), side("control", control), undelivered
    )
