"""A mistake in a user's loop is named at the first evaluation that shows it, and only then."""

import itertools
import math
import random

import numpy as np
import pytest
from toy_loop import branch_loop, called, evaluate, loop

import plateau_jax as pj
from plateau_jax.loop.protocol import DOES_NOT_REPEAT


@pytest.mark.parametrize("with_loss", [True, False])
def test_branches_that_start_from_different_values(with_loss, tmp_path):
    run = loop(with_loss=with_loss, start=lambda branch: 2.0 * branch.order)
    with pytest.raises(pj.UsageError, match=r"not start from the same value: control \(order 2\)"):
        branch_loop(run, tmp_path)
    assert called()[-1] == ("control", 2, 0)


def test_orders_that_do_not_differ(tmp_path):
    with pytest.raises(pj.UsageError, match=r"orders do not differ.*branch\.data_seed"):
        branch_loop(loop(data_seed=7), tmp_path)
    assert called()[-1][:2] == ("control", 2)


def test_an_arm_that_equals_its_control(tmp_path):
    with pytest.raises(pj.UsageError, match=r"The arm fast equals its control"):
        branch_loop(loop(speeds={"fast": 1}), tmp_path)
    assert len(called()) == 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"data_seed": 7}, "too_many_copies"), ({"speeds": {"fast": 1}}, "not_delivered")],
)
def test_with_accuracies_alone_the_verdict_shows_it(fault, cause, tmp_path):
    assert branch_loop(loop(with_loss=False, **fault), tmp_path).verdicts[0].cause == cause


@pytest.mark.parametrize("fault", [{"data_seed": 7}, {"speeds": {"fast": 1}}])
def test_once_it_is_mended_the_same_call_gives_the_result_of_a_sound_loop(fault, tmp_path):
    with pytest.raises(pj.UsageError):
        branch_loop(loop(**fault), tmp_path / "mended")
    faulty = (tmp_path / "mended" / "metrics.jsonl").read_text()
    mended = branch_loop(loop(), tmp_path / "mended")
    assert mended.result == branch_loop(loop(), tmp_path / "sound").result
    kept = "".join(path.read_text() for path in sorted(mended.path.rglob("*.jsonl")))
    assert faulty in kept


def with_rate(choose, *, dose=False, repeats=True):
    """Returns a loop whose rate is `choose(branch, rate)` in each turn."""
    rounding = random.Random(0)  # never seeded again, like the order of a GPU's sums

    def run(branch):
        skill, rate, highest, data = 0.0, 1, 1, random.Random(branch.data_seed)
        for _ in branch:
            if branch.wants_evaluation:
                values = evaluate(skill, math.sin(1000 * skill), with_loss=True)
                branch.report(values, dose={"lr": highest} if dose else None)
                highest = 0
            rate = choose(branch, rate)
            highest = max(highest, rate)
            skill += rate * data.expovariate(1) + (0 if repeats else rounding.gauss(0, 1e-3))

    return run


def sound(branch, _):
    return 3 if branch.is_on("fast") else 1


def left_on(branch, rate):
    return 3 if branch.is_on("fast") else rate


def set_once(branch, rate):
    return 3 if branch.is_on("fast", once=True) else rate


def acts_once(branch, _):
    return 140 if branch.is_on("fast", once=True) else 1


def periodic(branch, _):
    return 60 if branch.is_on("fast") and branch.update % 35 == 34 else 1


def ramped_and_left_on(branch, rate):
    return min(3, 1 + branch.update / 10) if branch.is_on("fast") else rate


def overridden(branch, _):
    return branch.is_on("fast") or 1


@pytest.mark.parametrize("dose", [True, False])
def test_a_fix_that_is_left_on_is_stopped_and_its_branch_is_not_kept(dose, tmp_path):
    with pytest.raises(pj.UsageError, match="stayed on" if dose else "does not go off"):
        branch_loop(with_rate(left_on, dose=dose), tmp_path / "fixed")
    run = with_rate(sound, dose=dose)
    fixed = branch_loop(run, tmp_path / "fixed")
    assert fixed.to_frame().equals(branch_loop(run, tmp_path / "sound").to_frame())


@pytest.mark.parametrize("repeats", [True, False])
@pytest.mark.parametrize("choose", [sound, acts_once, periodic])
def test_a_fix_that_reports_its_dose_passes(choose, repeats, tmp_path):
    test = branch_loop(with_rate(choose, dose=True, repeats=repeats), tmp_path / "test")
    assert test.verdicts[0].outcome == "pass"
    assert test.details.notes == ([] if repeats else [DOES_NOT_REPEAT])


@pytest.mark.parametrize(
    ("choose", "message"),
    [(left_on, "stayed on"), (set_once, "stayed on"), (overridden, "never acted")],
)
def test_a_dose_exposes_a_mistake_in_a_loop_that_does_not_repeat(choose, message, tmp_path):
    with pytest.raises(pj.UsageError, match=message):
        branch_loop(with_rate(choose, dose=True, repeats=False), tmp_path)


@pytest.mark.parametrize(
    ("choose", "repeats", "cause"),
    [
        *((choose, False, "needs_dose") for choose in (sound, left_on, overridden)),
        *((choose, True, "needs_dose") for choose in (acts_once, set_once, ramped_and_left_on)),
        *((choose, True, "retained") for choose in (sound, periodic)),
    ],
)
def test_with_no_dose_only_an_exact_rerun_is_evidence(choose, repeats, cause, tmp_path):
    test = branch_loop(with_rate(choose, repeats=repeats), tmp_path / "test", retention=50)
    assert test.verdicts[0].cause == cause
    as_a_log = pj.judge(test, branch_at=0, out=tmp_path / "judged")
    assert as_a_log.verdicts[0].outcome == test.verdicts[0].outcome


def test_a_dose_of_batch_size_is_charged_for(tmp_path):
    def run(branch):
        skill, size, data = 0.0, 32, random.Random(branch.data_seed)
        for _ in branch:
            if branch.wants_evaluation:
                branch.report(evaluate(skill, skill / 1e3, True), dose={"batch_size": size})
            size = 128 if branch.is_on("fast") else 32
            skill += (size / 32) ** 0.5 * data.expovariate(1)

    (verdict,) = branch_loop(run, tmp_path).verdicts
    assert (verdict.unit, verdict.cause) == ("examples", "later")


def test_state_that_leaks_into_the_next_call_is_noted(tmp_path):
    steps = itertools.count()  # as in a scheduler that is not loaded anew
    run = with_rate(lambda branch, _: (3 if branch.is_on("fast") else 1) / (1 + next(steps) / 1e4))
    assert branch_loop(run, tmp_path).details.notes == [DOES_NOT_REPEAT]


def test_a_fix_that_only_leaks_into_the_evaluation_fails(tmp_path):
    def run(branch):
        skill, is_easy, data = 0.0, False, random.Random(branch.data_seed)
        for _ in branch:
            if branch.wants_evaluation:
                accuracy = 1.0 if is_easy or skill > 200 else 0.1
                branch.report(accuracy=accuracy, loss=2 - skill / 1e4, dose={"easy": is_easy})
            is_easy = branch.is_on("fast")
            skill += data.expovariate(1)

    (verdict,) = branch_loop(run, tmp_path, retention=300).verdicts
    assert (verdict.outcome, verdict.cause) == ("fail", "not_retained")


def never_reads_its_seed(branch):
    for update in branch:
        if branch.wants_evaluation:
            branch.report(**evaluate(update, np.sin(update), with_loss=True))


def never_reports(branch):
    for _ in branch:
        pass


def reporting(**values):
    def run(branch):
        for _ in branch:
            branch.report(**values)

    return run


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (never_reads_its_seed, r"orders do not differ.*never read branch\.data_seed.*Full-batch"),
        (never_reports, "wanted an evaluation at update 0"),
        (lambda branch: branch.report(accuracy=0.1), "returned at update 0 .* 450 updates"),
        (lambda branch: branch.report(0.1), r"by name, as in report\(accuracy="),
        (lambda branch: branch.report({"a/b": 0.1}, c=1), "got no accuracy, only: a/b, c"),
        (reporting(accuracy=0.1), "wants no evaluation at update 1"),
        (reporting(acc=0.1), "got no accuracy, only: acc"),
        (reporting(accuracy=10.0), "from 0 to 1"),
        (reporting(accuracy=0.7), "not stuck: its accuracy is already 0.700, above the threshold"),
        (reporting(accuracy=np.zeros(3)), "one number for accuracy"),
        (reporting(accuracy="0.1"), "one number for accuracy"),
        (reporting(accuracy=0.1, loss=np.nan), "not finite"),
        (reporting(accuracy=0.1, update=5), "a column of ours"),
    ],
)
def test_other_slips_are_named(run, message, tmp_path):
    with pytest.raises(pj.UsageError, match=message):
        branch_loop(run, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"arms": []}, "arms must name each fix once"),
        ({"arms": ["control"]}, "The control is added"),
        ({"arms": ["fast", "fast"]}, "each fix once"),
        ({"every": 0}, "every must be a whole number"),
        ({"cap": 2.5}, "cap must be a whole number"),
        ({"copy_level": 16.7}, "from 0 to under 1"),
        ({"metric": "loss"}, "must be a pj.Metric"),
        ({"metric": pj.Metric("loss", goal=0.5)}, "0.1 is not short of the goal"),
        ({"seeds": range(6)}, "Pass across='seeds'"),
        ({"across": "seeds", "seeds": [1, 2, 3]}, "5 or more different seeds"),
        ({"across": "seeds", "orders": 2}, "Leave orders"),
    ],
)
def test_bad_arguments_are_refused_before_any_call(arguments, message, tmp_path):
    with pytest.raises(pj.UsageError, match=message):
        branch_loop(loop(), tmp_path / "out", **arguments)
    assert not called() and not (tmp_path / "out").exists()
