"""A search, a test from several checkpoints, and what their results offer."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import two_layers
from helpers import launch, metrics, stop_at
from matplotlib.figure import Figure

import plateau_jax as pj

ARMS = ["rate:factor=0.5/2/4", "rate:factor=8,until=25"]
EXPERIMENT = two_layers.experiment()


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def baseline(top):
    return pj.train(EXPERIMENT, cap=900, out=top / "baseline")


def search(baseline, out, arms=ARMS, **more):
    start = baseline.checkpoint(1, 100)
    return pj.search(start, arms, settings={"test.keep_every": 100}, out=out, **more)


@pytest.fixture(scope="module")
def found(baseline, top):
    return search(baseline, top / "search")


@pytest.fixture(scope="module")
def from_two(baseline, top):
    name = f"{baseline.path}:seed=1,update=200/100"
    return pj.branch_test(name, "rate:factor=4/0.5", experiment=EXPERIMENT, out=top / "two")


def test_it_ranks_every_arm_and_tests_the_winner_on_new_orders(found):
    stored = json.loads((found.path / "result.json").read_text())
    best, *middle, worst = stored["ranking"]
    assert (stored["winner"], best, worst) == ("rate:factor=4", "rate:factor=4", "rate:factor=0.5")
    assert len(middle) == 2
    assert [(v.arm, v.outcome) for v in found.verdicts] == [("rate:factor=4", "pass")]
    assert found.verdicts[0].p_family == pytest.approx(3 / 70)  # four orders, and three looks
    race = found.to_frame("race")
    assert race.groupby("round").arm.nunique().tolist() == [5, 3]
    assert race.order.max() < found.to_frame().order.min()
    assert "multiply the learning rate by 4" in found.details.change
    assert (found.path / "figures" / "race.png").exists()
    assert pj.load(found.path).ranking == found.ranking


def test_judging_it_again_keeps_its_verdict(found, tmp_path):
    again = pj.judge(found, out=tmp_path).verdicts[0]
    assert (again.outcome, again.p_family) == ("pass", found.verdicts[0].p_family)


def test_it_resumes_to_the_same_bits(baseline, found, tmp_path, monkeypatch):
    for clock in (15, 305):  # in the race, and in the winner's test
        with monkeypatch.context() as patch, pytest.raises(pj.Stopped):
            stop_at(patch, clock)
            search(baseline, tmp_path)
        assert "Not finished" in str(pj.load(tmp_path))
    resumed = search(baseline, tmp_path)
    assert metrics(resumed) == metrics(found) and resumed.details.rounds == found.details.rounds


@pytest.mark.guarantee
def test_across_seeds_the_winner_is_tested_without_the_seed_that_chose_it(tmp_path):
    found = pj.search(
        arms=ARMS[:1], experiment=EXPERIMENT, across="seeds", seeds=range(1, 8), out=tmp_path
    )
    assert [start.seed for start in found.details.starts] == [2, 3, 4, 5, 6, 7]
    assert found.verdicts[0].outcome == "pass"


def test_a_search_needs_two_arms(baseline, tmp_path):
    with pytest.raises(pj.UsageError, match=r"two arms or more.*pj\.branch_test"):
        search(baseline, tmp_path, ["rate"])


def test_a_probe_sees_every_kept_set_of_weights(found):
    probed = found.probe(lambda params: {"norm": jax.numpy.linalg.norm(params["first"]["kernel"])})
    own = probed[(probed.arm == found.winner) & (probed.order == probed.order.min())]
    assert own["update"].is_monotonic_increasing and {0, 100, 200} <= {*own["update"]}
    final = found.params(found.winner, int(own.order.min()))
    assert own.norm.iloc[-1] == pytest.approx(np.linalg.norm(final["first"]["kernel"]))
    assert own.norm.iloc[0] < 0.01 < own.norm.iloc[-1]


def test_several_branch_points_share_one_error_rate(from_two):
    table = from_two.to_frame("verdicts")
    assert table.arm.tolist() == ["rate:factor=4"] * 2 + ["rate:factor=0.5"] * 2
    assert table.outcome.tolist() == ["pass", "pass", "fail", "fail"]
    assert sorted(table.branch_at) == [100, 100, 200, 200]
    assert table.p_family[0] == pytest.approx(4 * table.p[0])
    assert from_two.tests[200].details.branch_point.update == 200
    assert (from_two.path / "figures" / "branch_points.png").exists()
    assert {*pj.load(from_two.path).to_frame().branch_at} == {100, 200}


@pytest.mark.parametrize(
    ("updates", "message"),
    [("100/900", "on the plateau: .*update=.*100/150"), ("100/100", "different updates")],
)
def test_each_branch_point_must_be_its_own_and_on_the_plateau(baseline, updates, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.branch_test(f"{baseline.path}:update={updates}", "rate", experiment=EXPERIMENT)


def test_every_plot_takes_axes_and_arms(found, from_two, baseline):
    test = from_two.tests[100]
    plots = [found.plot, found.plot_race, from_two.plot, test.plot, test.plot_intervals]
    for plot in plots:
        figure = Figure()
        _, right = figure.subplots(1, 2)
        assert plot(ax=right, arms=["rate:factor=4"]) is figure and len(figure.axes) == 2
        texts = [*right.get_legend().get_texts(), *right.get_yticklabels()]
        shown = " ".join(text.get_text() for text in texts)
        assert right.lines and "factor=4" in shown and "factor=0.5" not in shown
    for plot in (test.plot_doses, baseline.plot):
        assert plot(ax=Figure().subplots()).axes[0].lines
    with pytest.raises(pj.UsageError, match="Unknown arm 'muon'"):
        test.plot(arms=["muon"])


def test_runs_lists_each_verdict_once(found, from_two, top, monkeypatch, capsys):
    listed = pj.runs(top)
    assert listed.path.value_counts().to_dict() == {str(from_two.path): 4, str(found.path): 1}
    assert {*listed.checkpoint} == {f"baseline:seed=1,update={at}" for at in (100, 200)}
    launch(monkeypatch, "list", [str(top)])
    assert capsys.readouterr().out.count("rate:factor=4") == 3


def test_a_run_takes_more_seeds_as_if_it_had_had_them(tmp_path):
    for cap in (70, 120):
        pj.train(EXPERIMENT, seeds=[2], cap=cap, out=tmp_path / "grown")
        whole = pj.train(EXPERIMENT, seeds=[1, 2], cap=cap, out=tmp_path / "whole")
    with pytest.raises(pj.UsageError, match="cap=120"):
        pj.train(EXPERIMENT, seeds=[1, 2], cap=100, out=tmp_path / "grown")
    grown = pj.train(EXPERIMENT, seeds=[1, 2], cap=150, out=tmp_path / "grown")
    whole = pj.train(EXPERIMENT, seeds=[1, 2], cap=150, out=whole.path)
    assert metrics(grown) == metrics(whole) and grown.runs == whole.runs
    for seed, update in [(1, 70), (1, 100), (2, 50)]:
        assert (
            grown.checkpoint(seed, update).point.checksum
            == whole.checkpoint(seed, update).point.checksum
        )


def test_a_lever_of_a_script_can_be_named_and_swept(baseline):
    @dataclasses.dataclass(frozen=True)
    class Longer(pj.Lever):
        name = "longer_in_a_script"
        factor: float = 2.0

        def update(self, updates, seen, now):
            return jax.tree.map(lambda step: self.factor * step, updates), now.state

    report = pj.check(EXPERIMENT, "longer_in_a_script:factor=2/3")
    assert str(report).count("its check holds") == 2


def test_a_pool_keeps_a_timed_arm_apart(baseline, tmp_path):
    start = baseline.checkpoint(1, 100)
    arms = {"rate:factor=4": 1, "rate:factor=4,until=5": 4}
    tests = [
        pj.branch_test(start, a, first_order=n, out=tmp_path / str(n)) for a, n in arms.items()
    ]
    assert [verdict.arm for verdict in pj.pool(tests, out=tmp_path / "pool").verdicts] == [*arms]


@pytest.mark.parametrize("command", [pj.judge, pj.diagnose])
def test_other_commands_are_sent_to_one_branch_point(from_two, command):
    with pytest.raises(pj.UsageError, match="from_100"):
        command(from_two.path)
