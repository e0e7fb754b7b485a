"""From reads to a slow half, on made-up reads."""

import numpy as np
import pytest
import scipy.stats

from plateau_jax.diagnosis.halves import CircuitReads, Reads, Trace, slow_half, summarise_reads
from plateau_jax.diagnosis.rules import ReadRule


def reads(forced, preference=0.0, **changes):
    """Two layers of two heads. Only the second layer, and its second head, do anything."""
    one = {"forced_lead": forced, "wrong_lead": forced, "keys_lead": 0, "scaled_lead": forced}
    heads = np.array([[0, 0], [0, preference]], float)
    leads = {name: np.array([0, lead], float) for name, lead in (one | changes).items()}
    return Reads(np.array(1.0), np.array(0.0), **leads, match=heads + 0.7, preference=heads)


def trace(*each, stuck=(0, 10_000)):
    return Trace.of({100 * (i + 1): CircuitReads(r, r) for i, r in enumerate(each)}, stuck)


@pytest.mark.parametrize(
    ("forced", "preference", "half"),
    [
        ((0.9, 2.4), (0, 0.1), "match"),  # the post's MQAR
        ((3.0, 3.0), (0.2, 0.2), "match"),  # its graded language
        ((0.1, 0.7), (0, 0), "match"),
        ((0.1, 0.2), (2, 2), "copy"),
        ((0.1, 0.2), (0, 0.6), "copy"),
        ((0.1, 0.4), (0, 0.3), "unclear"),
        ((0.1, 0.7), (0, 0.6), "unclear"),
        ((5.0, 5.0), (3, 3), "unclear"),
    ],
)
def test_the_slow_half_is_the_one_that_is_neither_ready_nor_moving(forced, preference, half):
    found, reason = slow_half(trace(*map(reads, forced, preference)), ReadRule())
    assert found == half and f"{forced[1]:.2f} logits" in reason


@pytest.mark.parametrize(
    ("first", "last", "named"),
    [
        (reads(0.5), reads(3, wrong_lead=1), "wrong value's lead is 1.00"),
        (reads(0.5), reads(3, keys_lead=2), "gain from keys is 2.00"),
        (reads(0.5, scaled_lead=2), reads(3, scaled_lead=2), "scaled lead is 2.00"),
        (reads(3), reads(3, scaled_lead=0.4), "scaled lead is 0.40"),
    ],
)
def test_a_control_that_fails_withdraws_the_answer(first, last, named):
    half, reason = slow_half(trace(first, last), ReadRule())
    assert half == "unclear" and "cannot be trusted" in reason and named in reason


def test_the_layer_and_the_head_come_from_the_choosing_rows_alone():
    reported = reads(1)._replace(forced_lead=np.array([9.0, 1]), match=np.array([[9.0, 0], [0, 2]]))
    chosen = Trace.of({100: CircuitReads(reported, reads(2, preference=3))}, (0, 100)).chosen
    assert (chosen.forced_lead.tolist(), chosen.match.tolist()) == ([1], [2])


def test_only_the_stuck_stretch_is_compared_or_else_the_nearest_checkpoint():
    run = [reads(0.2), reads(1), reads(2), reads(8, 4)]
    assert slow_half(trace(*run, stuck=(150, 350)), ReadRule())[0] == "match"
    assert slow_half(trace(*run), ReadRule())[0] == "unclear"
    assert trace(*run, stuck=(310, 330)).ends("forced_lead") == (2, 2)


def post_summaries(run, start, takeoff, last_stretch):
    found = vars(summarise_reads(run, ReadRule(), start, takeoff, last_stretch))
    others = ("layer", "compared", "controls", "checkpoints")
    return {name: value for name, value in found.items() if name not in others}


def test_the_posts_summaries():
    forced, preference = [1, 2, 2, 1.5, 3, 4, 8], [0, 0, 0.1, 0.2, 0.5, 1, 4]
    run = trace(*map(reads, forced, preference), stuck=(100, 500))
    assert post_summaries(run, 100, 700, last_stretch=150) == pytest.approx(
        {
            "forced_lead_at_start": 1,
            "forced_lead_at_midpoint": 1.5,
            "forced_lead_at_takeoff": 8,
            "rank_correlation": scipy.stats.spearmanr(forced[:5], range(5)).statistic,
            "early_share": 0.2 / 4,
            "late_share": (4 - 0.75) / 4,
        }
    )
    still_stuck = post_summaries(run, 50, None, last_stretch=150)
    assert [name for name, value in still_stuck.items() if value] == ["rank_correlation"]
