"""Printed output and the other formats of one run, and which of its metrics decides."""

import json

import numpy as np
import pandas as pd
import pytest
from test_one_run import ACCURACY, LOG, LOSS, STEPS, events, in_scratch  # noqa: F401

import plateau_jax as pj

ROWS = list(zip(STEPS, LOSS, ACCURACY, strict=True))
PRINTED = {
    "nanoGPT": "step {0}: train loss 2.1, val loss {1:.4f}, val acc {2:.4f}\n"
    "iter {0}: loss 2.2, time 52.42ms, mfu 0.01%\nsaving checkpoint to out",
    "llm.c": "step {0:4}/1300 | loss 2.5 (+0.1z)| norm 0.3 | lr 6e-4\nval loss {1:.6f}",
    "Keras": "Epoch {0}/1300\n 1/9 [=>..] - loss: 9.0\b\b\r9/9 [====] - 3s 2ms/step - loss: 2.0 "
    "- accuracy: 1.0 - val_loss: {1:.4f} - val_accuracy: {2:.4f}",
    "fairseq": "2024-01-05 09:00:01 | INFO | valid | epoch 001 | valid on 'valid' subset | "
    "loss {1:.3f} | wps 5000 | num_updates {0}",
    "a dictionary": "[rank 0] {{'eval_loss': {1}, 'eval_accuracy': '{2}', 'epoch': {0}}}",
    "counts": "Train Epoch: {0} [0/600]\tLoss: 2.0\nTest set: Accuracy: {3}/1000 (10%)",
    "percent, in colour": "\x1b[32mstep={0:,}\x1b[0m Val Loss: {1:.3f} Acc: {2:.1%}",
}


def found(source, **options):
    diagnosis = pj.diagnose(source, **options)
    return [(each["state"], each["takeoff"]) for each in diagnosis.diagnoses]


@pytest.mark.parametrize("line", PRINTED.values(), ids=list(PRINTED))
def test_printed_output_is_read_and_other_lines_are_skipped(line, tmp_path):
    lines = [line.format(*row, round(1000 * row[2])) for row in ROWS]
    head = ["max_iters = 5000", "Training loss, validation loss", "best loss 0.01"]
    text = "\n".join([*head, *lines, "Killed"]).encode()
    (tmp_path / "slurm-1.out").write_bytes(text + b"\xff")
    assert found("slurm-1.out") == found(tmp_path) == [("took_off", 800)]


def test_a_pattern_reads_the_rest(tmp_path):
    (tmp_path / "main.log").write_text("".join(f"s:{s} tel:{loss}\n" for s, loss, _ in ROWS))
    with pytest.raises(pj.UsageError, match="Say how to read a line"):
        found("main.log")
    assert found("main.log", pattern=r"s:(?P<step>\d+) tel:(?P<val_loss>.+)") == [("took_off", 800)]
    for pattern, cause in (("(", "not a valid"), ("s:", "no named group"), ("(?P<x>z)", "no line")):
        with pytest.raises(pj.UsageError, match=cause):
            found("main.log", pattern=pattern)


HISTORY = LOG.to_dict("records")
NESTED = {
    "under other keys": ({"config": {"widths": [8, 8]}, "result": {"history": HISTORY}}, [800]),
    "by split": ({"train": {"acc": [1] * 500}, "val": {"acc": [*ACCURACY]}}, [8]),
    "by run": ({"adam": HISTORY, "muon": {"val_acc": [*ACCURACY[2:]]}}, [800, 6]),
    "by step": ({str(step): {"val_loss": loss} for step, loss, _ in ROWS}, [800]),
    "pairs": ({"val_acc": [[int(step), value] for step, _, value in ROWS]}, [800]),
    "beside counts": ({"loss": [*LOSS], "lengths": [5, 3] * 7}, [8]),
}


@pytest.mark.parametrize(("content", "takeoffs"), NESTED.values(), ids=list(NESTED))
def test_curves_are_found_at_any_depth_of_json(content, takeoffs, tmp_path):
    (tmp_path / "log.json").write_text(json.dumps(content))
    assert [takeoff for _, takeoff in found("log.json")] == takeoffs


def test_arrays_mlruns_and_a_table_in_columns_are_read(tmp_path):
    np.save("val_acc.npy", ACCURACY)
    np.savez("evaluations.npz", timesteps=STEPS, results=np.c_[ACCURACY, ACCURACY])
    (metrics := tmp_path / "mlruns/1/f00/metrics/val").mkdir(parents=True)
    (metrics / "acc").write_text("".join(f"1700 {value} {step}\n" for step, _, value in ROWS))
    (tmp_path / "table.txt").write_text(LOG.to_string(index=False))
    assert found("val_acc.npy") == [("took_off", 8)]
    assert found("mlruns") == found("table.txt") == found("evaluations.npz", goal=1)
    assert found("mlruns") == [("took_off", 800)]


def test_epochs_may_have_fractions(tmp_path):
    LOG.assign(step=STEPS / 128 + 1).rename(columns={"step": "epoch"}).to_csv("log.csv")
    assert found("log.csv") == [("took_off", 7.25)]
    (tmp_path / "log.csv").write_text(
        LOG.assign(epoch=STEPS / 400 + 1)[["epoch", "val_acc"]].to_csv(float_format="%.3f")
    )
    assert found("log.csv") == [("took_off", 3)]


def test_a_damaged_event_file_is_reported_and_one_that_is_cut_says_so(tmp_path):
    events(tmp_path / "logs")
    (file,) = (tmp_path / "logs").iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:-5])
    assert "middle of a record" in pj.diagnose("logs").details.read.files[0].how
    for at in (len(whole) // 2, len(whole) // 2 + 11, len(whole) // 2 + 22):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(pj.UsageError, match="damaged after"):
            found("logs")


@pytest.mark.parametrize(
    ("columns", "chosen"),
    [
        ({"val_loss": LOSS, "grad_acc": 4, "top_p": 0.9, "target_acc": 0.9}, "val_loss"),
        ({"train/loss": LOSS, "rollout/ep_rew_mean": ACCURACY}, "rollout/ep_rew_mean"),
        ({"eval_loss": LOSS, "eval_wer": 1.0}, "eval_wer"),
        ({"accuracy": ACCURACY, "loss": LOSS, "val_accuracy": np.nan}, "accuracy"),
        ({"train_acc": ACCURACY, "val_loss": LOSS}, "val_loss"),
        ({"val_f1": ACCURACY, "val_acc": ACCURACY, "best_val_acc": ACCURACY}, "val_acc"),
    ],
)
def test_the_tasks_own_measure_comes_before_a_loss_and_a_setting_never(columns, chosen):
    assert pj.diagnose(pd.DataFrame({"step": STEPS} | columns)).details.metric == chosen


@pytest.mark.parametrize("norm", [{}, {"grad_norm": np.nan}])
def test_a_trainer_that_logs_zeros_for_nan_has_diverged(norm, tmp_path):
    history = [{"step": step, "loss": 2 + step % 3 / 99, "grad_norm": 1.0} for step in range(20)]
    history += [{"step": step, "loss": 0.0} | norm for step in range(20, 30)]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    assert pj.diagnose(tmp_path).diagnoses[0]["status"] == "diverged"


def test_rows_that_go_on_with_no_figures_have_diverged_and_one_empty_cell_has_not():
    log = LOG.assign(train_loss=LOSS)
    lost = log.assign(val_acc=log.val_acc[:12], train_loss=log.train_loss[:12])
    assert pj.diagnose(lost).diagnoses[0]["status"] == "diverged"
    stuck = log[:8].assign(train_loss=log.train_loss[:7])
    assert pj.diagnose(stuck).diagnoses[0]["status"] == "censored"


def test_a_learning_rate_that_ran_down_is_no_plateau():
    log = pd.DataFrame({"step": STEPS, "val_acc": np.minimum(0.4, STEPS / 500)})
    assert found(log.assign(lr=1e-3)) == [("on_plateau", None)]
    assert found(log.assign(lr=1e-3 * (STEPS < 300))) == [("other", None)]


def test_two_frames_get_two_folders_and_no_folder_names_a_path_that_was_not_typed(tmp_path):
    first, second = pj.diagnose(LOG), pj.diagnose(LOG[:8])
    assert first.path != second.path and len(first.to_frame()) == len(LOG)
    LOG.to_csv("run_$lr_$wd.csv")
    diagnosis = pj.diagnose("run_$lr_$wd.csv")
    assert str(tmp_path) not in json.dumps([diagnosis.config, diagnosis.result])


def test_prose_with_commas_is_no_header_and_a_loss_that_was_never_finite_is_said_to_be(tmp_path):
    lines = ["epochs, loss", "10, 3", *(f"step {s}, loss nan, mfu {s}, a, b" for s in range(9))]
    (tmp_path / "train.log").write_text("\n".join(lines))
    with pytest.raises(pj.UsageError, match="diverged at once"):
        found("train.log")


def test_a_printed_seed_names_a_run_and_a_figure_that_is_printed_twice_is_refused(tmp_path):
    lines = [
        f"seed={k} steps: {s / 1000}k | batch 64 | val_acc={a if k else 0.1} (best at step 5)"
        for s, _, a in ROWS
        for k in (0, 1)
    ]
    (log := tmp_path / "train.log").write_text("\n".join([*lines, "Restoring from step 100"]))
    assert found(log) == [("on_plateau", None), ("took_off", 800)]
    log.write_text("".join(f"step {s}\n[a] val_acc: 0.1\n[b] val_acc: {a}\n" for s, _, a in ROWS))
    with pytest.raises(pj.UsageError, match="logged twice"):
        found(log)


def test_no_run_of_a_folder_is_dropped_whatever_its_format_or_length(tmp_path):
    for name in ("version_0", "version_1", "version_2", "crash"):
        (tmp_path / "logs" / name).mkdir(parents=True)
    LOG.to_csv("logs/version_0/metrics.csv")
    LOG[:8].to_json("logs/version_1/metrics.jsonl", orient="records", lines=True)
    (tmp_path / "logs/version_2/train.log").write_text(
        "".join(f"step {s} val_acc {a}\n" for s, _, a in ROWS)
    )
    events(tmp_path / "logs/crash", LOG[:1])
    (tmp_path / "logs/config.json").write_text(json.dumps({"id2label": dict.fromkeys("0123", "a")}))
    (tmp_path / "logs/job.err").touch()
    diagnosis = pj.diagnose("logs")
    assert len(diagnosis.diagnoses) == 4 and "job.err" in diagnosis.details.read.remarks[-1]


def test_steps_may_be_an_index_or_a_parents_list(tmp_path):
    (tmp_path / "log.json").write_text(
        json.dumps({"step": STEPS.tolist(), "val": {"acc": [*ACCURACY]}})
    )
    LOG.to_json("frame.json")
    assert (
        found(LOG.set_index("step"))
        == found("log.json")
        == found("frame.json")
        == [("took_off", 800)]
    )
