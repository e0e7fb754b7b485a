"""A mistake in a user's loop is named at the first evaluation that shows it, and only then."""

import itertools
import math
import random

import numpy as np
import pytest
from helpers import curve
from toy_loop import branch_loop, called, evaluate, loop

import plateau_jax as pj
from plateau_jax.analysis.metric import Metric
from plateau_jax.loop import mistakes, reruns

ACCURACY = Metric.accuracy(0.1)


@pytest.mark.parametrize("with_loss", [True, False])
def test_branches_that_start_from_different_values(with_loss, tmp_path):
    run = loop(with_loss=with_loss, start=lambda branch: 2.0 * branch.order)
    with pytest.raises(pj.UsageError, match=r"not start from the same value: control \(order 2\)"):
        branch_loop(run, tmp_path)
    assert called()[-1] == ("control", 2, 0)


def test_orders_that_do_not_differ(tmp_path):
    with pytest.raises(pj.UsageError, match=r"orders do not differ.*branch\.data_seed"):
        branch_loop(loop(data_seed=7), tmp_path)
    assert called()[-1] == ("control", 2, 10)


def test_an_arm_that_equals_its_control(tmp_path):
    with pytest.raises(pj.UsageError, match=r"The arm fast equals its control.*update 10,"):
        branch_loop(loop(speeds={"fast": 1}), tmp_path)
    assert called()[1:] == [("fast", 1, 10)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"data_seed": 7}, "orders do not differ"), ({"speeds": {"fast": 1}}, "equals its control")],
)
def test_accuracies_alone_show_it_later(fault, message, tmp_path):
    with pytest.raises(pj.UsageError, match=f"{message}.*report the loss too"):
        branch_loop(loop(with_loss=False, **fault), tmp_path)
    assert called()[-1][2] > 50


@pytest.mark.parametrize("fault", [{"data_seed": 7}, {"speeds": {"fast": 1}}])
def test_once_it_is_mended_the_same_call_gives_the_result_of_a_sound_loop(fault, tmp_path):
    with pytest.raises(pj.UsageError):
        branch_loop(loop(**fault), tmp_path / "mended")
    faulty = (tmp_path / "mended" / "metrics.jsonl").read_text()
    mended = branch_loop(loop(), tmp_path / "mended")
    assert mended.result == branch_loop(loop(), tmp_path / "sound").result
    kept = "".join(path.read_text() for path in sorted(mended.path.rglob("*.jsonl")))
    assert faulty in kept


def with_rate(choose, with_loss=True):
    """Returns a loop whose rate is `choose(branch, rate)` in each turn."""

    def run(branch):
        skill, rate, data = 0.0, 1, random.Random(branch.data_seed)
        for _ in branch:
            if branch.wants_evaluation:
                branch.report(**evaluate(skill, math.sin(1000 * skill), with_loss))
            rate = choose(branch, rate)
            skill += rate * data.expovariate(1)

    return run


@pytest.mark.parametrize("with_loss", [True, False])
def test_a_fix_that_is_left_on_does_not_pass_and_its_branch_is_not_kept(with_loss, tmp_path):
    left_on = with_rate(lambda branch, rate: 3 if branch.is_on("fast") else rate, with_loss)
    with pytest.raises(pj.UsageError, match="The fix fast does not go off"):
        branch_loop(left_on, tmp_path / "mended")
    sound = with_rate(lambda branch, _: 3 if branch.is_on("fast") else 1, with_loss)
    mended = branch_loop(sound, tmp_path / "mended")
    assert mended.to_frame().equals(branch_loop(sound, tmp_path / "sound").to_frame())


@pytest.mark.parametrize(
    "choose",
    [
        lambda branch, _: 140 if branch.is_on("fast", once=True) else 1,
        lambda branch, _: 140 if branch.update == 0 and branch.is_on("fast", once=True) else 1,
        lambda branch, _: 40 if branch.is_on("fast") and branch.update % 35 == 0 else 1,
    ],
)
def test_a_fix_may_act_once_or_now_and_then(choose, tmp_path):
    (verdict,) = branch_loop(with_rate(choose), tmp_path).verdicts
    assert verdict.outcome == "pass" and verdict.gain.ratio.low < 10


def test_state_that_leaks_into_the_next_call_is_noted(tmp_path):
    steps = itertools.count()  # as in a scheduler that is not loaded anew
    run = with_rate(lambda branch, _: (3 if branch.is_on("fast") else 1) / (1 + next(steps) / 1e4))
    assert branch_loop(run, tmp_path).details.notes == [reruns.DOES_NOT_REPEAT]


def test_the_reruns_of_a_sound_loop_end_at_their_first_comparison(tmp_path):
    assert not branch_loop(loop(), tmp_path).details.notes
    assert called()[2:4] == [("control", 1, 10), ("fast", 1, 10)] and len(called()) == 8


def test_equal_accuracies_on_a_plateau_are_no_mistake(tmp_path):
    def run(branch):
        for update in branch:
            if branch.wants_evaluation:
                branch.report(accuracy=1.0 if update > 20 and branch.arm == "fast" else 0.1)
            branch.is_on("fast"), branch.data_seed

    test = branch_loop(run, tmp_path)
    assert [branch.takeoff for branch in test.branches] == [None] * 3 + [30] * 3
    assert "never differed, which may be chance" in test.details.notes[0]


def bfloat16(values):
    return (np.float32(values).view(np.uint32) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize("rounded", [None, bfloat16, np.float32, lambda losses: losses.round(3)])
def test_chance_does_not_make_two_branches_the_same(rounded):
    """On 32 questions and a very flat loss, most pairs agree at their first evaluation or so."""
    generator = np.random.default_rng(0)

    def walk():
        moves = np.append(0, generator.choice([-1, 0, 1], 11, p=[0.15, 0.7, 0.15]))
        accuracies = ((6 + moves.cumsum()) / 32).tolist()
        losses = 1.7923 + np.append(0, 1e-6 * generator.normal(size=11))
        return curve(accuracies, **({"loss": rounded(losses).tolist()} if rounded else {}))

    agreed = 0
    for one, other in itertools.combinations([walk() for _ in range(25)], 2):
        for length in range(2, len(one) + 1):
            so_far = one.until(100 * (length - 1))
            if not mistakes.agree(so_far, other, ACCURACY):
                break
            agreed += 1
            assert not mistakes.is_same_run(so_far, other, ACCURACY, is_over=length == len(one))
    assert agreed > 0


def test_a_rounded_loss_that_repeats_has_not_stood_still():
    for loss, is_still in ((1.79, False), (1.7890625, False), (float(np.float32(1.7923)), True)):
        record = {"accuracy": 0.1, "loss": loss}
        assert mistakes.stood_still(record, record, ACCURACY) == is_still


def never_trains(branch):
    for _ in branch:
        if branch.wants_evaluation:
            branch.report(**evaluate(0, branch.order, with_loss=True))


def never_reads_its_seed(branch):
    for update in branch:
        if branch.wants_evaluation:
            branch.report(**evaluate(update, np.sin(update), with_loss=True))


def never_turns_off(branch):
    speed = 3 if branch.is_on("fast") else 1
    for update in branch:
        if branch.wants_evaluation:
            branch.report(**evaluate(speed * update, np.sin(branch.order * update), with_loss=True))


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
        (never_trains, "Nothing was trained: after 10 updates"),
        (never_turns_off, r"did not ask branch\.is_on\('fast'\)"),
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
