"""What each lever does, against figures worked out by hand and those of the post."""

import dataclasses
import types

import chex
import jax
import numpy as np
import pytest
from helpers import Driver, assert_same_path, branch, curve, flat, is_delivered, ready, tiny

import plateau_jax as pj
from plateau_jax import keys
from plateau_jax.levers.arguments import Evidence, Moment
from plateau_jax.levers.base import traced_doses, with_doses
from plateau_jax.levers.rows import tokens_per_row
from plateau_jax.models.base import attend

PAPER = pj.preset("mqar", "paper")
ARMS = [
    "fresh_adamw:lr=2.5e-4",
    "fresh_adamw:lr=1e-3,leaves=hidden",
    "sharpen",
    "score_noise",
    "score_noise:size=1",
    "shrink_perturb",
    "nudge",
    "swap_half:half=match",
    "half_rate",
    "weight_noise:leaves=match",
    "supervise_attention",
    "repeats:sightings=2,keys=3",
    "repeats:sightings=1.6,keys=7",
    "muon+half_rate+weight_noise+sharpen+score_noise+attention_dropout+shrink_perturb+nudge",
    "length_ramp+repeats+fixed_map:share=0.5+placebo",
]


class Screen:
    """Trains the control and these arms side by side, on one data order."""

    def __init__(self, experiment, arms, updates):
        self.experiment = experiment
        self.levers = {"control": ()} | {arm: ready(experiment, arm) for arm in arms}
        self.driver = Driver(experiment, [branch(1, *levers) for levers in self.levers.values()])
        self.last, curves = self.driver.record(updates)
        self.curves = dict(zip(self.levers, curves, strict=True))
        self.second, self.first_metrics = self.driver.run(1)

    def of(self, arm, stacked):
        return jax.tree.map(lambda array: array[list(self.levers).index(arm)], stacked)

    def is_delivered(self, arm):
        sides = self.curves[arm], self.curves["control"]
        return all(is_delivered(lever, *sides, self.experiment) for lever in self.levers[arm])


@pytest.fixture(scope="module")
def mqar():
    return Screen(tiny(), ARMS, 30)


@pytest.fixture(scope="module")
def graded():
    settings = {"task.verbatim_until": 15}
    arms = ["reuse_words", "more_mentions+reuse_words", "dense_restatements"]
    return Screen(tiny("graded", **settings), [*arms, "mastery_gate:floor=0.001"], 60)


def assert_only_changed(modules, params, before):
    """Asserts that these modules of the first block differ, and that no other weight does."""
    block = dict(params["block_0"])
    for name in modules:
        assert not np.array_equal(flat(block[name]), flat(before["block_0"][name]))
        block[name] = before["block_0"][name]
    chex.assert_trees_all_equal({**params, "block_0": block}, before)


@pytest.mark.parametrize(
    ("task", "arm", "doses"),
    [
        ("mqar", "length_ramp", {"tokens": 8, "every": 750}),
        ("mqar", "staged_length", {"tokens": 8, "every": 500}),
        ("mqar", "short_rows", {"share": 0.1, "tokens": 8}),
        ("mqar", "sharpen", {"factor": 4, "fade": 4500}),
        ("mqar", "score_noise", {"size": 0.5, "fade": 6000}),
        ("graded", "weight_noise", {"size": 1e-3, "fade": 6000, "leaves": "hidden"}),
        ("mqar", "swap_half", {"half": "copy", "at": 13_000}),
        ("graded", "dense_restatements", {"share": 0.77}),
    ],
)
def test_default_doses_at_the_paper_size_are_the_posts(task, arm, doses):
    assert ready(pj.preset(task, "paper"), arm)[0].doses == doses


@pytest.mark.parametrize(
    ("arm", "lengths"),
    [
        ("length_ramp", {0: 8, 749: 8, 750: 10, 8999: 30, 9000: 32, 50_000: 32}),
        ("staged_length", {0: 8, 499: 8, 500: 16, 1000: 24, 1499: 24, 1500: 32, 9000: 32}),
    ],
)
def test_length_schedules(arm, lengths):
    (lever,) = ready(PAPER, arm)
    traced = with_doses(lever, jax.tree.map(np.float32, traced_doses(lever)))
    for clock, tokens in lengths.items():
        knobs = traced.knobs({}, Moment(PAPER, np.int32(clock), None, ()))
        assert 2 * (knobs["pairs"] + 1) == tokens


def test_a_fade_is_linear_and_zero_keeps_it_constant():
    clocks = np.array([0, 25, 100, 300])
    assert pj.levers.Sharpen(fade=100).strength(clocks).tolist() == [1, 0.75, 0, 0]
    assert pj.levers.Sharpen(fade=0).strength(clocks).tolist() == [1] * 4


@pytest.mark.parametrize("arm", ARMS)
def test_each_lever_is_delivered_also_when_joined(mqar, arm):
    assert mqar.is_delivered(arm)


def test_sharpening_and_score_noise_lower_attention_entropy(mqar):
    arms = ["control", "score_noise", "score_noise:size=1", "sharpen"]
    for measure in ("first_entropy", "attention_entropy"):
        assert (np.diff([mqar.curves[arm][measure][1] for arm in arms]) < -0.03).all()


def test_entropy_and_source_surprise_match_numpy(mqar):
    key = keys.stream(jax.random.fold_in(keys.root("order", 1), 0), "rows")
    task = mqar.experiment.task
    params = mqar.driver.shared[0]
    found = []

    def tap(scores):
        found.append(attend(scores))
        return found[-1]

    @jax.jit
    def look():
        (rows,) = task.draw(key, 16, task.knobs())
        mqar.experiment.model.logits(params, rows.tokens, rows.slots - 1, tap)
        return rows.tokens, found[0]

    tokens, weights = jax.device_get(look())
    surprises = []
    for row, by_head in zip(tokens, weights, strict=True):
        for slot, asked in enumerate(range(2, len(row), 2)):
            sources = [p + 1 for p in range(0, asked, 2) if row[p] == row[asked]]
            if sources:
                surprises.append(-np.log(by_head[:, slot, sources].sum(axis=-1).mean()))
    entropy = -(weights * np.log(weights + 1e-30)).sum(axis=-1).mean()
    measured = mqar.of("control", mqar.first_metrics)
    assert measured["attention_entropy"] == pytest.approx(entropy, rel=1e-4)
    assert measured["source_surprise"] == pytest.approx(np.mean(surprises), rel=1e-4)


def test_shrink_and_perturb_leaves_the_posts_share_of_the_weights(mqar):
    before = mqar.driver.shared[0]
    after = mqar.of("shrink_perturb", mqar.driver.start.params)
    hidden = [
        flat([p["block_0"][k] for k in ("query", "key", "value", "output")])
        for p in (before, after)
    ]
    left = np.linalg.norm(hidden[1]) / np.linalg.norm(hidden[0])
    assert left == pytest.approx(0.0118 / 0.0194, abs=0.01)
    assert mqar.curves["shrink_perturb"]["size_left"][0] == pytest.approx(left, rel=1e-5)
    assert after["final_norm"]["scale"] == pytest.approx(0.7)  # every weight, the norms too


def test_levers_on_one_half_touch_only_that_half(mqar):
    swapped = mqar.of("swap_half:half=match", mqar.driver.start.params)
    assert_only_changed({"query", "key"}, swapped, mqar.driver.shared[0])
    control = mqar.of("control", mqar.second.params)
    for arm, modules in {
        "half_rate": {"value", "output"},
        "weight_noise:leaves=match": {"query", "key"},
        "fresh_adamw:lr=1e-3,leaves=hidden": {"query", "key", "value", "output"},
    }.items():
        assert_only_changed(modules, mqar.of(arm, mqar.second.params), control)
    start, ours, theirs = (
        params["block_0"]["value"]["kernel"]
        for params in (mqar.driver.shared[0], mqar.of("half_rate", mqar.second.params), control)
    )
    np.testing.assert_allclose(ours - start, 3 * (theirs - start), atol=1e-7)


def test_fresh_adamw_at_the_experiments_rate_is_the_fresh_control(mqar):
    ours = flat(mqar.of("fresh_adamw:lr=2.5e-4", mqar.last.params))
    theirs = flat(mqar.of("control", mqar.last.params))
    assert_same_path(ours, theirs, flat(mqar.driver.shared[0]))


def test_sightings_and_distinct_keys_vary_apart_in_rows_of_the_length_that_it_takes(mqar):
    assert [group.task.row_tokens for group in mqar.driver.program.groups] == [16, 24]
    for arm, tokens in (("repeats:sightings=2,keys=3", 12), ("repeats:sightings=1.6,keys=7", 22.4)):
        assert mqar.curves[arm]["tokens_per_row"][1:].mean() == pytest.approx(tokens, rel=0.01)
        assert mqar.curves[arm].until(30).spent("tokens")[-1] == pytest.approx(
            30 * 16 * tokens, rel=0.01
        )


def test_reused_words_are_fewer_in_documents_of_the_same_length(graded):
    reuse, control = graded.curves["reuse_words"], graded.curves["control"]
    for unchanged in ("tokens_per_row", "answers_per_row", "restated_properties"):
        np.testing.assert_array_equal(reuse[unchanged], control[unchanged])
    assert (reuse["restatement_words"][2:] < 0.85 * control["restatement_words"][2:]).all()


def test_longer_rows_pad_no_other_arm_and_join_with_other_levers(graded):
    assert [group.task.mentions for group in graded.driver.program.groups] == [6, 12]
    assert graded.first_metrics["tokens_per_row"].tolist() == [24, 24, 36, 24, 24]
    assert graded.is_delivered("more_mentions+reuse_words")


def test_denser_restatements_wait_for_the_verbatim_stage(graded):
    shares = graded.curves["dense_restatements"]["restatement_share"]
    assert shares[1] == 0 and shares[3:].mean() == pytest.approx(0.77, abs=0.02)
    assert graded.is_delivered("dense_restatements")


def test_restatements_join_at_the_gate_and_not_at_the_tasks_own_update(graded):
    arm = "mastery_gate:floor=0.001"  # which the first interval reaches by luck
    assert graded.curves[arm]["restatement_share"][1:3] == pytest.approx([0, 0.5], abs=0.06)
    assert graded.curves["control"]["restatement_share"][2] == pytest.approx(0.25, abs=0.06)
    assert graded.is_delivered(arm)


def test_the_mastery_gate_opens_after_a_whole_interval_at_the_floor_and_stays_open():
    experiment = tiny("graded", **{"evaluation.every": 2})
    gate = pj.levers.MasteryGate(0.9)
    state = gate.init(None, experiment)
    shares = []
    for clock, accuracy in enumerate([0.5, 1.0, 1.0, 0.5, 0.85, 1.0, 0.1, 0.1, 0.1]):
        now = Moment(experiment, clock, None, state)
        shares.append(float(gate.knobs({}, now)["restatement_share"]))
        seen = types.SimpleNamespace(metrics={"verbatim_accuracy": accuracy})
        _, state = gate.update(None, seen, now)
    assert shares == [0] * 6 + [0.5] * 3


def test_a_schedule_is_checked_in_every_interval_and_not_just_on_average():
    def follows(lengths):
        measured = curve([0] * 3, every=2, tokens_per_row=[None, *lengths])
        return (
            Evidence(measured, measured).follows(tokens_per_row, lambda t: 10 + t, 0.01).delivered
        )

    assert follows([10.5, 12.5]) and not follows([11.5, 11.5])


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ("sharpen", "attention cannot be seen"),
        ("attention_dropout", "attention cannot be seen"),
        ("half_rate", "copy matrices were not found"),
        ("weight_noise", "hidden matrices are not known"),
        ("muon", "hidden matrices are not known"),
    ],
)
def test_a_lever_says_what_a_model_must_add(arm, message):
    class Bigram(pj.Transformer):
        def init(self, key, vocab_size, output_size):
            return {"table": np.zeros((vocab_size, output_size), np.float32)}

        def logits(self, params, tokens, at, tap):
            return params["table"][jax.numpy.take_along_axis(tokens, at, axis=1)]

    with pytest.raises(pj.UsageError, match=message):
        ready(dataclasses.replace(tiny(), model=Bigram()), arm)
