"""Logs that look like a win for the fix, and show none."""

import tracemalloc

import logged
import numpy as np
import pandas as pd
import pytest

import plateau_jax as pj
from plateau_jax import resources

CLEAN = logged.curves().assign(phase=lambda t: np.where(t.step > 5000, "retention", "treatment"))
IS_CONTROL = CLEAN.arm == "control"
TIMES = pd.DataFrame(
    {"arm": ["control"] * 3 + ["fix"] * 3, "takeoff": [900, 950, 990, 500, 550, 600], "final": 0.99}
)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verdict(source, **options):
    (only,) = pj.judge(source, **{"copy_level": 0.1} | options).verdicts
    return only


def saved(text, name="log.csv"):
    with open(name, "w") as file:  # noqa: PTH123
        file.write(text)
    return name


def thrice(table):
    return pd.concat([table[table.order == 1].assign(order=order) for order in (1, 2, 3)])


def with_history(table, histories):
    """Each arm's logs begin with its own history of 1,000 steps."""
    earlier = [
        pd.DataFrame({"step": [250, 500, 750, 1000], "accuracy": histories[arm]}).assign(
            arm=arm, order=order, phase="treatment"
        )
        for arm, order in table.groupby(["arm", "order"]).groups
    ]
    return pd.concat([*earlier, table[table.step > 0].assign(step=lambda t: t.step + 1000)])


HISTORY = [0.05, 0.09, 0.11, 0.1]
RAMP = 0.1 + CLEAN.step / 7000 + CLEAN.order / 1000
UNEARNED = {
    "copies": (thrice(CLEAN), "inconclusive", "count once"),
    "copies of other lengths": (
        thrice(CLEAN).query("step < 6250 - 250 * order or arm == 'fix'"),
        "inconclusive",
        "count once",
    ),
    "a fix that was not on": (
        pd.concat([CLEAN[IS_CONTROL], CLEAN[IS_CONTROL].assign(arm="fix")]),
        "not_delivered",
        "fix was not on",
    ),
    "controls on their way": (
        CLEAN.assign(accuracy=CLEAN.accuracy.mask(IS_CONTROL, RAMP)),
        "inconclusive",
        "were not stuck",
    ),
    "a start before the plateau": (
        CLEAN.assign(loss=2 + 2 * np.exp(-CLEAN.step / 200) - CLEAN.accuracy),
        "inconclusive",
        "had not reached the plateau",
    ),
    "retention at a logged rate of 0": (
        CLEAN.assign(learning_rate=1e-3 * (CLEAN.step < 5000)),
        "inconclusive",
        "stood still",
    ),
    "a flag beside a split": (
        CLEAN.assign(split="val", diverged=IS_CONTROL & (CLEAN.step > 2500)),
        "void",
        "diverged",
    ),
    "a rate under Lightning's name, beside a split": (
        CLEAN.assign(split="val", **{"lr-AdamW": 1e-3 * (CLEAN.step < 5000)}),
        "inconclusive",
        "stood still",
    ),
    "one of several losses blown up": (
        CLEAN.assign(
            val_a_loss=2.0, val_b_loss=np.where(IS_CONTROL * CLEAN.step > 2500, np.inf, 2)
        ),
        "void",
        "diverged",
    ),
    "another loss at the branch point": (
        CLEAN.assign(loss=np.where(IS_CONTROL, 2.3, 2.29)),
        "inconclusive",
        "share no checkpoint",
    ),
    "treated runs that begin solved": (
        CLEAN.assign(accuracy=CLEAN.accuracy.mask(~IS_CONTROL & (CLEAN.accuracy < 0.5), 0.97)),
        "inconclusive",
        "share no checkpoint",
    ),
    "controls cut short on their way": (
        CLEAN.assign(accuracy=CLEAN.accuracy.mask(IS_CONTROL, 0.1 + (RAMP - 0.1) / 3)),
        "inconclusive",
        "were not stuck",
    ),
    "a last row that is only logged again": (
        pd.concat([CLEAN.assign(phase="treatment"), CLEAN[CLEAN.step == 6000]]),
        "inconclusive",
        "nothing shows that the skill stays",
    ),
    "a status on every row": (
        CLEAN.assign(state=np.where(IS_CONTROL, "Diverged (NaN)", "finished")),
        "void",
        "diverged",
    ),
    "a status": (
        CLEAN.assign(status=np.where(IS_CONTROL & (CLEAN.step > 2500), "diverged", "running")),
        "void",
        "diverged",
    ),
}


def test_the_clean_logs_pass():
    assert verdict(CLEAN).outcome == verdict(TIMES, retention_floor=0.95).outcome == "pass"


@pytest.mark.parametrize(("table", "outcome", "words"), UNEARNED.values(), ids=list(UNEARNED))
def test_logs_that_show_nothing_do_not_pass(table, outcome, words):
    judged = pj.judge(table, copy_level=0.1)
    assert judged.verdicts[0].outcome == outcome and words in judged.verdicts[0].reason
    assert verdict(pd.read_json(judged.path / "metrics.jsonl", lines=True)).outcome == outcome
    if "skill stays" not in words:  # the flag below would state that retention was checked
        assert verdict(pd.DataFrame(judged.branches), retention_floor=0.95).outcome == outcome


@pytest.mark.parametrize("lost", [["loss"], ["loss", "accuracy"]])
def test_controls_that_diverged_void_the_test_however_their_nan_was_saved(lost):
    table = CLEAN.assign(loss=2.3)
    table.loc[IS_CONTROL & (table.step > 2000), lost] = np.nan
    table.to_json("log.jsonl", orient="records", lines=True)
    for source in (table, "log.jsonl"):
        assert verdict(source).outcome == "void"
    for written in ("nan", ""):
        assert verdict(saved(table.to_csv(na_rep=written))).outcome == "void"


def test_a_loss_that_is_logged_less_often_or_only_in_treatment_is_no_divergence():
    for is_logged in (CLEAN.step % 1750 == 0, CLEAN.phase == "treatment"):
        assert verdict(CLEAN.assign(loss=np.where(is_logged, 2.3, np.nan))).outcome == "pass"


def test_a_shared_history_gives_the_branch_point_and_another_history_is_no_test():
    shared = with_history(CLEAN, {"control": HISTORY, "fix": HISTORY})
    judged = pj.judge(shared, copy_level=0.1)
    assert judged.result["branch_at"] == 1000 and judged.verdicts[0].gain == verdict(CLEAN).gain
    with pytest.raises(pj.UsageError, match="Pass branch_at=1000"):
        pj.judge(shared, branch_at=0)
    apart = verdict(with_history(CLEAN, {"control": HISTORY, "fix": HISTORY[::-1]}), branch_at=1000)
    assert apart.outcome == "inconclusive" and "share no checkpoint" in apart.reason


MSE = CLEAN.assign(accuracy=1 - CLEAN.accuracy)
REFUSED = {
    "already differ there.*`branch_at`": (CLEAN.assign(step=CLEAN.step + 2500), {}),
    "another origin": (CLEAN.assign(step=CLEAN.step + 5500 * IS_CONTROL), {"branch_at": 0}),
    "mse is not one": (MSE.rename(columns={"accuracy": "mse"}), {"copy_level": 0.1}),
    "says that it was on": (CLEAN, {"retention": 3000}),
    "`retention_floor` is for": (CLEAN.drop(columns="phase"), {"retention_floor": 0.5}),
    "Leave `name_pattern` out": (CLEAN, {"name_pattern": "(?P<arm>.*)"}),
    "`hold` is for curves": (TIMES, {"hold": 2}),
    "`retention` is for curves": (TIMES, {"retention": 2}),
    "status says that it failed": (CLEAN.assign(status="crashed"), {}),
    "still running": (TIMES.assign(status="running", takeoff=None), {}),
    "status is 'crashed'": (TIMES.assign(status="crashed"), {}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_used_is_refused_and_never_ignored(cause):
    table, options = REFUSED[cause]
    with pytest.raises(pj.UsageError, match=cause):
        pj.judge(table, **options)


def test_a_table_of_takeoffs_keeps_to_the_cap_and_to_each_status():
    assert verdict(TIMES, cap=300, retention_floor=0.95).outcome == "inconclusive"
    for columns in (
        {"status": ["took off"] * 3 + ["Censored"] * 3},
        {"censored": [0] * 3 + [1] * 3},
    ):
        judged = pj.judge(TIMES.assign(**columns), retention_floor=0.95)
        assert [b.takeoff for b in judged.branches] == [900, 950, 990, None, None, None]


def test_a_last_line_that_was_cut_never_decides_the_verdict():
    table = CLEAN[["arm", "order", "step", "phase", "accuracy"]].copy()
    table.loc[table.index[-1], "accuracy"] = 0.9933
    for name, text in {
        "log.csv": table.to_csv(index=False),
        "log.jsonl": table.to_json(orient="records", lines=True),
    }.items():
        for lost in (1, 2, 6, 7, 12):
            assert verdict(saved(text[:-lost], name)).outcome == "pass"
    assert verdict(saved(table.to_csv(index=False)[:-4])).outcome == "pass"  # by the median
    with pytest.raises(pj.UsageError, match="may have been cut short, and it decides"):
        verdict(saved(table.to_csv(index=False)[:-4]), hold=1)


def test_control_characters_in_a_name_do_not_reach_the_terminal():
    hostile = CLEAN.replace({"fix": "\x1b]0;x\x07f\rix\x9b"})
    with pytest.raises(pj.UsageError) as refusal:
        pj.judge(hostile, control="none")
    for text in (str(pj.judge(hostile)), str(pj.diagnose(hostile)), str(refusal.value)):
        assert text.replace("\n", "").isprintable() and r"\x1b]0;x\x07f" in text


def test_a_large_log_is_read_in_chunks_and_one_that_cannot_fit_is_refused(monkeypatch):
    table = logged.curves(end=30_000, every=1).assign(loss=lambda t: 2.3 - t.step % 97 / 1e4)
    size = len(text := table.to_csv(index=False))
    verdict(CLEAN)  # which imports what drawing needs
    tracemalloc.start()
    found = verdict(saved(text), retention=1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.gain.updates == (2000, 2000) and peak < 8 * size
    monkeypatch.setattr(resources, "memory_left", lambda: (260e6, "its container allows"))
    with pytest.raises(pj.UsageError, match="the limit is 1 MB, as its container allows"):
        verdict("log.csv")


def test_a_long_log_is_kept_whole_in_less_room_than_it_took(tmp_path):
    table = logged.curves(end=30_000, every=1)
    judged = pj.judge(saved(text := table.to_csv(index=False)), copy_level=0.1, retention=1000)
    assert sum(file.stat().st_size for file in judged.path.rglob("*")) < len(text)
    assert pj.load(judged.path).to_frame().accuracy.tolist() == table.accuracy.tolist()
    assert pj.judge(judged).verdicts == judged.verdicts
    sample = pd.read_json(judged.path / "metrics.jsonl", lines=True)
    assert (judged.verdicts[0].outcome, verdict(sample).cause) == ("pass", "no_test")


def test_the_run_that_the_branches_left_is_no_arm_and_a_word_in_a_name_is_no_control():
    later = CLEAN[CLEAN.step > 0].assign(step=lambda t: t.step + 2000)
    parent = logged.curves({"baseline": [None]}, end=3000).assign(phase="treatment")
    assert verdict(pd.concat([parent, later]), branch_at=2000).outcome == "pass"
    with pytest.raises(pj.UsageError, match="Which arm is the control"):
        verdict(CLEAN.replace({"control": "adamw", "fix": "baseline+noise"}))


def test_a_reward_that_fell_is_not_better_when_lower():
    reward = np.where(CLEAN.step < 750, 5, np.where(IS_CONTROL, -25, 26 * CLEAN.accuracy - 25))
    table = CLEAN.drop(columns="accuracy").assign(ep_rew_mean=reward + CLEAN.accuracy / 9)
    judged = pj.judge(table, threshold=-12)
    assert [branch.takeoff is not None for branch in judged.branches] == [False] * 3 + [True] * 3
    assert judged.verdicts[0].cause == "no_test"
