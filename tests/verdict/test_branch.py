import dataclasses

import pytest
from helpers import curve
from hypothesis import given
from hypothesis import strategies as st

from plateau_jax.verdict.branch import measure_branch
from plateau_jax.verdict.curves import RETENTION, TREATMENT, BranchId, Curve
from plateau_jax.verdict.legs import next_leg
from plateau_jax.verdict.metric import Metric
from plateau_jax.verdict.rules import Rules

LOW, HIGH = 0.1, 0.99


def follow(accuracies, cap=600, retention=200, hold=3, is_control=False):
    """Runs the rules against a branch whose evaluations give these accuracies, then the last."""
    rules, records = Rules(Metric.accuracy(0.1), hold, 100, cap, retention), []
    while leg := next_leg(Curve(tuple(records)), rules, is_control):
        accuracy = accuracies[min(len(records), len(accuracies) - 1)]
        records.append({"update": leg.until, "phase": leg.phase, "accuracy": accuracy})
    return rules, Curve(tuple(records))


def ending(rules, whole):
    return measure_branch(BranchId("fix", 1), whole, rules)


CASES = {  # accuracies: takeoff, the end of treatment, the first fall
    "a plain takeoff": ([LOW, LOW, HIGH], 200, 400, None),
    "censored": ([LOW], None, 600, None),
    "at the threshold is not above it": ([LOW, 0.55], None, 600, None),
    "a spike that falls back": ([LOW, HIGH, HIGH, LOW], None, 600, None),
    "a spike, then a takeoff": ([LOW, HIGH, LOW, HIGH], 300, 500, None),
    "a brief fall moves nothing": ([LOW, HIGH, HIGH, HIGH, LOW, HIGH], 100, 300, 400),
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
    assert next_leg(curve([LOW, LOW], diverged=[False, False]), rules, False) is not None
    assert next_leg(curve([LOW, LOW], diverged=[False, True]), rules, False) is None


@given(
    above=st.lists(st.booleans(), min_size=1, max_size=15),
    cap=st.integers(1, 900),
    retention=st.integers(0, 300),
    hold=st.integers(1, 4),
)
def test_a_takeoff_is_the_first_streak_by_the_cap_with_no_fall_after_it(
    above, cap, retention, hold
):
    rules, whole = follow([HIGH if is_above else LOW for is_above in above], cap, retention, hold)
    updates = whole.updates.tolist()
    marks = "".join("+" if value == HIGH else "-" for value in whole["accuracy"])
    starts = [
        update
        for index, update in enumerate(updates)
        if update <= cap
        and marks[index:].startswith("+" * hold)
        and "-" * hold not in marks[index:]
    ]
    assert ending(rules, whole).takeoff == min(starts, default=None)
    assert updates == sorted(set(updates))
    # The same curve has the same takeoff as a log, whose evaluations we did not choose.
    assert ending(dataclasses.replace(rules, every=None), whole).takeoff == min(
        starts, default=None
    )


def test_a_control_that_falls_back_trains_on_until_it_takes_off_again():
    accuracies = [LOW, *[HIGH] * 3, *[LOW] * 6, HIGH]
    control = ending(*follow(accuracies, cap=2000, retention=300, is_control=True))
    assert (control.takeoff, control.fell_at) == (1000, 400)
    assert ending(*follow(accuracies, cap=2000, retention=300)).takeoff is None


def test_the_final_value_is_the_median_of_the_last_evaluations():
    assert ending(*follow([LOW, HIGH, HIGH, HIGH, 0.98, 0.6, 0.97], retention=300)).final == 0.97


def test_a_branch_that_is_short_of_the_floor_trains_on_with_the_fix_off():
    rules, whole = follow([LOW, *[0.8] * 9, HIGH], cap=2000, retention=300)
    assert (whole.treated_until, whole.updates[-1]) == (300, 1100)
    assert ending(rules, whole).after_retention == 0.8
    assert follow([LOW, 0.8], cap=2000, retention=300)[1].updates[-1] == 2300
