import dataclasses

import pytest
from helpers import curve
from hypothesis import given
from hypothesis import strategies as st

from plateau_jax.analysis.curves import RETENTION, TREATMENT, BranchId, Curve
from plateau_jax.analysis.metric import Metric
from plateau_jax.analysis.rules import Rules
from plateau_jax.analysis.takeoff import measure_branch

LOW, HIGH = 0.1, 0.9


def follow(accuracies, cap=600, retention=200, hold=3):
    """Runs the rules against a branch whose evaluations give these accuracies, then the last."""
    rules, records = Rules(Metric.accuracy(0.1), hold, 100, cap, retention), []
    while leg := rules.next_leg(Curve(tuple(records))):
        accuracy = accuracies[min(len(records), len(accuracies) - 1)]
        records.append({"update": leg.until, "phase": leg.phase, "accuracy": accuracy})
    return rules, Curve(tuple(records))


def ending(rules, whole):
    return measure_branch(BranchId("fix", 1), whole, [], rules)


CASES = {  # accuracies: takeoff, the end of treatment, the first fall
    "a plain takeoff": ([LOW, LOW, HIGH], 200, 400, None),
    "censored": ([LOW], None, 600, None),
    "at the threshold is not above it": ([LOW, 0.55], None, 600, None),
    "a spike that falls back": ([LOW, HIGH, HIGH, LOW], None, 600, None),
    "a spike, then a takeoff": ([LOW, HIGH, LOW, HIGH], 300, 500, None),
    "a later fall moves nothing": ([LOW, HIGH, HIGH, HIGH, LOW, HIGH], 100, 300, 400),
    "open at the cap, confirmed": ([LOW] * 6 + [HIGH], 600, 800, None),
    "open at the cap, broken": ([LOW] * 6 + [HIGH, LOW, HIGH], None, 700, None),
    "a rise in retention": ([LOW] * 7 + [HIGH], None, 600, None),
}


@pytest.mark.parametrize(("accuracies", "takeoff", "end", "fall"), CASES.values(), ids=list(CASES))
def test_takeoff_and_phases(accuracies, takeoff, end, fall):
    rules, whole = follow(accuracies, retention=400)
    assert (ending(rules, whole).takeoff, ending(rules, whole).fell_at) == (takeoff, fall)
    assert [(r["update"], r["phase"]) for r in whole.records] == [
        (update, TREATMENT if update <= end else RETENTION) for update in range(0, end + 401, 100)
    ]


def test_the_cap_and_the_end_are_evaluated_off_the_grid():
    assert follow([LOW], cap=250, retention=130)[1].updates.tolist() == [0, 100, 200, 250, 300, 380]


def test_a_diverged_branch_ends():
    rules, _ = follow([LOW])
    assert rules.next_leg(curve([LOW, LOW], diverged=[False, False])) is not None
    assert rules.next_leg(curve([LOW, LOW], diverged=[False, True])) is None


@given(
    above=st.lists(st.booleans(), min_size=1, max_size=15),
    cap=st.integers(1, 900),
    retention=st.integers(0, 300),
    hold=st.integers(1, 4),
)
def test_takeoff_is_the_first_full_streak_that_starts_by_the_cap(above, cap, retention, hold):
    rules, whole = follow([HIGH if is_above else LOW for is_above in above], cap, retention, hold)
    updates, flags = whole.updates.tolist(), [*above, *[above[-1]] * 30]
    starts = [u for index, u in enumerate(updates) if u <= cap and all(flags[index : index + hold])]
    assert ending(rules, whole).takeoff == min(starts, default=None)
    assert updates == sorted(set(updates))
    assert updates[-1] == rules.treatment_end(whole) + retention
    # The same curve ends the same way as a log, whose evaluations we did not choose.
    assert ending(dataclasses.replace(rules, every=None), whole) == ending(rules, whole)


def test_a_streak_that_breaks_after_the_cap_extends_the_wait():
    assert ending(*follow([LOW] * 6 + [HIGH, LOW])).waited == 700
