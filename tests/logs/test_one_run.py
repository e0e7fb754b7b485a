"""One run is one run, whatever it wrote. Each log here takes off at step 800, unless it says so."""

import json

import logged
import numpy as np
import pandas as pd
import pytest
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

import plateau_jax as pj
from plateau_jax.api import results as runs

STEPS = np.arange(0, 1400, 100)
ACCURACY = np.where(STEPS < 800, 0.1, 0.98) + np.random.default_rng(0).normal(0, 0.002, len(STEPS))
LOG = pd.DataFrame({"step": STEPS, "val_acc": ACCURACY})
LOSS = 2.5 * (1 - ACCURACY)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runs.Run, "_publish", lambda _: None)  # drawing takes longest


def events(folder, rows=LOG, purge_step=None):
    writer = EventFileWriter(str(folder))
    if purge_step is not None:
        writer.add_event(Event(step=purge_step, session_log=SessionLog(status=SessionLog.START)))
    for row in rows.to_dict("records"):
        step = row.pop("step")
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in row.items()]
        writer.add_event(Event(step=step, summary=Summary(value=values)))
    writer.close()


def save(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, index=False)


def download(path, values):
    save(path, pd.DataFrame({"Wall time": 1.7e9, "Step": STEPS, "Value": values}))


def trainer_state(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    history = rows.rename(columns={"val_acc": "eval_accuracy"}).to_dict("records")
    path.write_text(json.dumps({"log_history": history}))


def add_scalars(folder):
    events(folder, LOG[:0])
    events(folder / "acc_train", pd.DataFrame({"step": STEPS, "acc": 1.0}))
    events(folder / "acc_val", LOG.rename(columns={"val_acc": "acc"}))


def add_hparams(folder):
    events(folder)
    events(folder / "1700000000.1", pd.DataFrame({"step": [0], "val_acc": 0.98}))


def a_folder_for_each_split(folder):
    events(folder / "train", pd.DataFrame({"step": STEPS, "acc": 1.0}))
    events(folder / "eval", LOG.rename(columns={"val_acc": "acc"}))


def lightning_with_two_loggers(folder):
    save(folder / "csv/version_0/metrics.csv", LOG)
    events(folder / "tb/version_0")


def lightning_resumed_and_tested(folder):
    save(folder / "version_0/metrics.csv", LOG[:7])
    save(folder / "version_1/metrics.csv", LOG[5:])
    save(folder / "version_2/metrics.csv", pd.DataFrame({"step": [0], "test_acc": 0.97}))


def a_trainer_whose_events_are_ahead(folder):
    trainer_state(folder / "checkpoint-500/trainer_state.json", LOG[:6])
    events(folder / "runs/Jan01_10-00-00_host", LOG.rename(columns={"val_acc": "eval/accuracy"}))


def a_trainer_that_rolled_back(folder):
    trainer_state(folder / "trainer_state.json", LOG)
    logged = LOG.rename(columns={"val_acc": "eval/accuracy"})
    lost = logged.assign(**{"eval/accuracy": np.where(STEPS < 500, ACCURACY, 0.9)})
    events(folder / "runs/Jan01_10-00-00_host", lost[:8])
    events(folder / "runs/Jan01_11-00-00_host", logged[5:])


def downloads_named_for_their_metrics(folder):
    download(folder / "val_acc.csv", ACCURACY)
    download(folder / "val_loss.csv", LOSS)


def downloads_named_for_run_and_metric(folder):
    download(folder / "lr1e-3_val_acc.csv", ACCURACY)
    download(folder / "lr1e-3_train_acc.csv", 1.0)


def a_download_of_a_loss(folder):
    download(folder / "val_loss.csv", LOSS)


def a_download_of_a_small_loss(folder):
    download(folder / "val_loss.csv", LOSS / 10)


def a_file_for_each_split(folder):
    save(folder / "train_log.csv", pd.DataFrame({"step": STEPS, "acc": 1.0}))
    save(folder / "val_log.csv", LOG.rename(columns={"val_acc": "acc"}))


def a_history_of_weights_and_biases(folder):
    updates = pd.DataFrame({"_step": 2 * LOG.index, "train/global_step": STEPS})
    evaluations = pd.DataFrame({"_step": 2 * LOG.index + 1, "eval/accuracy": ACCURACY})
    save(folder / "history.csv", pd.concat([updates, evaluations]).sort_values("_step"))


def a_chart_against_calls(folder):
    chart = {"Step": LOG.index, "a - train/global_step": STEPS, "a - eval/acc": ACCURACY}
    save(folder / "export.csv", pd.DataFrame(chart))


def a_long_chart_in_buckets(folder):
    values = np.repeat(ACCURACY, 20)
    chart = {"a - acc": values, "a - acc__MIN": values - 0.01, "a - acc__MAX": values + 0.01}
    save(folder / "export.csv", pd.DataFrame({"Step": np.arange(0, 1400, 5)} | chart))


def one_last_test_and_a_top_five(folder):
    last = pd.DataFrame({"step": [1301], "test_acc": 0.96})
    save(folder / "log.csv", pd.concat([LOG.assign(val_acc_top5=0.5, best_val_acc=1), last]))


def a_summary_line(folder):
    lines = LOG.to_json(orient="records", lines=True) + '{"summary": {"best_test_acc": 0.99}}\n'
    (folder / "log.txt").write_text('{"config": {"width": 8}}\n' + lines)


def json_beside_settings(folder):
    LOG.to_json(folder / "history.json", orient="records")
    (folder / "config.json").write_text('{"steps": 1300, "loss": "mse"}')
    (folder / "notes.txt").write_text("step 800: accuracy rose")


def a_list_for_each_metric(folder):
    (folder / "history.json").write_text(json.dumps(LOG.to_dict("list"), indent=2))


def printed_tensors(folder):
    save(folder / "log.csv", LOG.assign(val_acc=LOG.val_acc.map("tensor({}, device='cpu')".format)))


def a_table_and_json_lines(folder):
    save(folder / "metrics.csv", LOG[:10])
    LOG.to_json(folder / "history.jsonl", orient="records", lines=True)


def a_file_for_each_job(folder):
    save(folder / "log-48211.csv", LOG[:7])
    save(folder / "log-48390.csv", LOG[5:10])
    save(folder / "log_resumed.csv", LOG[10:])


def steps_that_begin_anew_in_each_epoch(folder):
    save(folder / "log.csv", LOG.assign(epoch=1 + STEPS // 300, step=STEPS % 300))


@pytest.mark.parametrize(
    "write",
    [
        *(add_scalars, add_hparams, a_folder_for_each_split, a_file_for_each_split),
        *(lightning_with_two_loggers, lightning_resumed_and_tested),
        *(a_trainer_whose_events_are_ahead, a_trainer_that_rolled_back),
        *(downloads_named_for_their_metrics, downloads_named_for_run_and_metric),
        *(a_download_of_a_loss, a_download_of_a_small_loss),
        *(a_history_of_weights_and_biases, a_chart_against_calls, a_long_chart_in_buckets),
        *(one_last_test_and_a_top_five, a_summary_line, printed_tensors),
        *(json_beside_settings, a_list_for_each_metric, a_table_and_json_lines),
        *(a_file_for_each_job, steps_that_begin_anew_in_each_epoch),
    ],
)
def test_whatever_one_run_wrote_gives_one_diagnosis(write, tmp_path):
    (tmp_path / "logs").mkdir()
    write(tmp_path / "logs")
    diagnosis = pj.diagnose("logs")
    assert [(d["state"], d["takeoff"]) for d in diagnosis.diagnoses] == [("took_off", 800)]
    assert len(str(diagnosis).splitlines()) <= 20
    assert diagnosis.diagnoses[0]["branch_at"] < 800


def test_what_a_restart_voided_is_gone(tmp_path):
    events(tmp_path / "logs")
    events(tmp_path / "logs", LOG[:0], purge_step=800)
    (found,) = pj.diagnose("logs").diagnoses
    assert (found["state"], found["update"]) == ("on_plateau", 700)

    lost = LOG.assign(val_loss=np.where(STEPS < 1200, LOSS, np.nan))
    again = lost[9:11].assign(val_loss=0.07)
    pd.concat([lost, again]).to_csv("log.csv", index=False, na_rep="nan")
    assert pj.diagnose("log.csv").diagnoses[0]["status"] == "took_off"


def test_runs_beside_each_other_stay_apart_and_are_judged_alone(tmp_path):
    for number, level in enumerate((0.002, 0.04, 0.12)):
        stuck = LOG[:8].assign(val_acc=level * 10 * ACCURACY[:8])
        save(tmp_path / f"logs/csv/version_{number}/metrics.csv", stuck)
        events(tmp_path / f"logs/tb/version_{number}", stuck)
    events(tmp_path / "logs/tb/version_3")
    diagnosis = pj.diagnose("logs")
    assert [d["state"] for d in diagnosis.diagnoses] == ["on_plateau"] * 3 + ["took_off"]
    levels = [d["level"] for d in diagnosis.diagnoses]
    assert levels == pytest.approx([0.002, 0.04, 0.12, 0.1], rel=0.02)
    assert "three treated and three control" in " ".join(str(diagnosis).split())


def test_a_launch_that_only_evaluates_less_often_is_another_run(tmp_path):
    save(tmp_path / "logs/version_0/metrics.csv", LOG)
    save(tmp_path / "logs/version_1/metrics.csv", LOG[1:].assign(step=5 * STEPS[1:]))
    assert [d["takeoff"] for d in pj.diagnose("logs").diagnoses] == [800, 4000]


def test_runs_that_are_named_for_their_checkpoints_stay_apart(tmp_path):
    save(tmp_path / "logs/from_10000.csv", LOG.assign(step=10_000 + 10 * STEPS))
    save(tmp_path / "logs/from_20000.csv", LOG.assign(step=20_000 + 10 * STEPS))
    assert [d["takeoff"] for d in pj.diagnose("logs").diagnoses] == [18_000, 28_000]


@pytest.mark.parametrize("has_json", [True, False])
def test_a_trainers_branches_count_once_each(has_json, tmp_path):
    table = logged.curves().rename(columns={"accuracy": "eval/accuracy"})
    for (arm, order), rows in table.groupby(["arm", "order"]):
        rows = rows[["step", "eval/accuracy"]]
        events(tmp_path / f"logs/{arm}-{order}/runs/Jan01_10-0{order}-0{len(arm)}_host", rows)
        if has_json:
            trainer_state(tmp_path / f"logs/{arm}-{order}/checkpoint-9/trainer_state.json", rows)
    takeoffs = [branch.takeoff for branch in pj.judge("logs", copy_level=0.1).branches]
    assert takeoffs == [*logged.TAKEOFFS["control"], *logged.TAKEOFFS["fix"]]


def test_a_second_attempt_in_one_file_is_a_run_of_its_own():
    both = pd.concat([LOG, LOG[:8].assign(val_acc=2 * ACCURACY[:8])])
    assert [d["state"] for d in pj.diagnose(both).diagnoses] == ["took_off", "on_plateau"]


def test_a_history_with_no_steps_is_counted_by_its_rows(tmp_path):
    history = pd.DataFrame({"loss": LOSS, "val_loss": LOSS, "time": 0.25, "note": "first try"})
    saved = history.to_csv(index=False, sep=";", decimal=",").replace("\n", "\n;;;\n \n-;-;s;\n", 3)
    (tmp_path / "log.csv").write_text(saved)
    assert [pj.diagnose(log).diagnoses[0]["takeoff"] for log in (history, "log.csv")] == [8, 8]


@pytest.mark.parametrize(
    ("form", "marks"), [("{:,.1f}", ",."), ("{:,.0f}", ",."), ("{:,.1f}", ".,")]
)
def test_a_large_metric_may_have_thousands(form, marks, tmp_path):
    cells = [form.format(1000 * loss).translate(str.maketrans(",.", marks)) for loss in LOSS]
    save(tmp_path / "log.csv", pd.DataFrame({"step": STEPS, "val_ppl": cells}))
    assert pj.diagnose("log.csv").diagnoses[0]["level"] == pytest.approx(2250, rel=0.01)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LOG.assign(test_acc=0.5).to_csv(), "Which metric.*val_acc, test_acc"),
        (LOG.rename(columns={"val_acc": "train_acc"}).to_csv(), "training's.*metric='train_acc'"),
        (LOG.rename(columns={"val_acc": "gap"}).to_csv(), "higher or lower.*goal=1"),
        ("0 val 3.0\n0 acc 0.2\n100 val 2.9\n", "no header.*step,metric,value"),
    ],
)
def test_a_log_is_asked_about_only_where_it_leaves_a_choice(text, cause, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(pj.UsageError, match=cause):
        pj.diagnose("log.csv")


@pytest.mark.parametrize("aim", [{"goal": 0}, {"goal": 0.1}, {"threshold": 1.2}])
def test_a_goal_that_may_be_meant_for_the_loss_is_asked_about(aim):
    both = LOG.assign(val_loss=LOSS)
    with pytest.raises(pj.UsageError, match="metric='val_loss' or metric='val_acc'"):
        pj.diagnose(both, **aim)
    assert pj.diagnose(both, metric="val_loss", **aim).diagnoses[0]["takeoff"] == 800


def test_a_loss_that_fell_and_then_is_empty_has_diverged():
    log = pd.DataFrame({"step": STEPS, "val_loss": [4] + [2.3] * 9 + [np.nan] * 4})
    assert pj.diagnose(log, goal=0).diagnoses[0]["status"] == "diverged"


@pytest.mark.parametrize("unit", [1, 100])
def test_two_accuracies_show_memorising(unit):
    for training, memorises in ((0.99, True), (0.12, False)):
        log = LOG[:8].assign(val_acc=unit * ACCURACY[:8], train_acc=unit * training)
        (found,) = pj.diagnose(log).diagnoses
        assert (found["memorising"], found["state"] == "on_plateau") == (memorises, not memorises)


def test_a_goal_gives_an_unknown_name_its_direction(tmp_path):
    download(tmp_path / "logs/Train.csv", 0.0)
    download(tmp_path / "logs/Val.csv", LOSS)
    assert pj.diagnose("logs", goal=0).diagnoses[0]["takeoff"] == 800
    for values, goal in ((100 * ACCURACY, 100), (-LOSS, 0), (LOSS, 0)):
        found = pj.diagnose(pd.DataFrame({"step": STEPS, "gap": values}), goal=goal)
        assert found.diagnoses[0]["takeoff"] == 800
