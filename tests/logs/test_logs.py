"""Reading logs: every layout and every way of saving one gives the same curves, or a message."""

import logged
import numpy as np
import pandas as pd
import pytest

import plateau_jax as pj
from plateau_jax.errors import UsageError
from plateau_jax.logs.curves import read_curves
from plateau_jax.logs.options import LogOptions
from plateau_jax.logs.runs import read_logs, split_names

CLEAN = logged.curves()


def read(source, metric=None, **options):
    options = LogOptions(metric=metric, **options)
    tables = read_curves(read_logs([source], options), options, is_test=True).tables
    return {(arm.lower(), order): table for (arm, order), table in tables.items()}


def assert_clean(tables):
    assert sorted(tables) == sorted(CLEAN.groupby(["arm", "order"]).groups)
    for branch, rows in CLEAN.groupby(["arm", "order"]):
        assert tables[branch].step.tolist() == rows.step.tolist()
        np.testing.assert_allclose(tables[branch].value, rows.accuracy, atol=1e-6)


def as_text(table=CLEAN, **options):
    return table.to_csv(index=False, **options)


def restarted(table):
    """The first run got to step 1,000, took off by chance, and went on again from 500."""
    lost = table.iloc[2:5].assign(accuracy=0.9)
    return pd.concat([table.iloc[:2], lost, table.iloc[2:]])


@pytest.mark.parametrize("write", logged.LAYOUTS)
def test_every_layout_gives_the_same_curves(write, tmp_path):
    write(CLEAN, tmp_path)
    assert_clean(read(tmp_path))


def test_a_data_frame_is_read_like_a_file():
    assert_clean(read(CLEAN.set_axis([7] * len(CLEAN))))


SAVED = {
    "semicolons and decimal commas": as_text(sep=";", decimal=","),
    "quoted decimal commas": as_text(decimal=","),
    "byte-order mark and CRLF": "\ufeff" + as_text(lineterminator="\r\n"),
    "upper case": as_text().upper(),
    "mixed case": as_text().replace("control", "Control", 5),
    "percent": as_text(CLEAN.assign(accuracy=100 * CLEAN.accuracy)),
    "percent signs": as_text(CLEAN.assign(accuracy=CLEAN.accuracy.map("{:.1%}".format))),
    "thousands commas": as_text(CLEAN.assign(step=CLEAN.step.map("{:,}".format))),
    "thousands points": as_text(
        CLEAN.assign(step=CLEAN.step.map("{:,}".format).str.replace(",", ".")), sep=";", decimal=","
    ),
    "steps as floats": as_text(CLEAN.assign(step=CLEAN.step.map("{:.3f}".format))),
    "blank rows": as_text().replace("\n", "\n\n,,,\n"),
    "title": "Branch test, run 2\n\n" + as_text(),
    "unsorted": as_text(CLEAN.sample(frac=1, random_state=0)),
    "restart": as_text(restarted(CLEAN)),
    "joined files": as_text(CLEAN.iloc[:40]) + as_text(CLEAN.iloc[40:]),
    "a run in each column": CLEAN.assign(run=CLEAN.arm + "_" + CLEAN.order.astype(str))
    .pivot(index="step", columns="run", values="accuracy")
    .to_csv(),
    "camel case": as_text(CLEAN.assign(trainAcc=1.0)).replace("accuracy", "valAccuracy"),
    "spaces": as_text().replace(",", ", "),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=list(SAVED))
def test_files_as_people_save_them_give_the_same_curves(text, tmp_path):
    (tmp_path / "log.csv").write_bytes(text.encode())
    assert_clean(read(tmp_path / "log.csv"))


REFUSED = {
    "is empty": "",
    "no column of steps.*`step`": as_text().replace("step", "when"),
    "Which metric.*`metric`": as_text(
        CLEAN.rename(columns={"accuracy": "a"}).assign(b=CLEAN.accuracy)
    ),
    "'score' does not say.*goal=1": as_text().replace("accuracy", "score"),
    "row 3, accuracy is 'oops'": as_text(CLEAN.assign(accuracy=[0.1, "oops", *CLEAN.accuracy[2:]])),
    "two columns called accuracy": as_text(CLEAN.assign(Accuracy=0.5)),
    "first step, 0, is logged twice": as_text() + "fix,1,0,0.12\n",
    "most steps are logged twice": as_text(
        pd.concat([CLEAN.assign(lr=1), CLEAN[CLEAN.step > 0].assign(lr=2, accuracy=0.1)])
    ),
    "only training's figures.*metric='train_acc'": as_text().replace("accuracy", "train_acc"),
    "not treatment, retain": as_text(
        CLEAN.assign(phase=np.where(CLEAN.step < 5000, "treatment", "retain"))
    ),
    "later is unknown": as_text(restarted(CLEAN).sample(frac=1, random_state=0)),
    "row 2 has no arm": as_text().replace("control", "", 1),
    "an accuracy is from 0 to 1": as_text(CLEAN.assign(accuracy=1000 * CLEAN.accuracy)),
    "one row alone has an accuracy above 1": as_text() + "fix,3,6250,9.9\n",
    "Mean is a summary": as_text() + "Mean,2,3000,0.5\n",
    "not the table of runs": as_text(CLEAN[CLEAN.step == 6000]),
    "averages and not branches": "Step,a - acc,a - acc__MIN,a - acc__MAX\n0,0.2,0.1,0.3\n",
}


@pytest.mark.parametrize(("cause", "text"), REFUSED.items(), ids=list(REFUSED))
def test_a_file_that_leaves_doubt_is_refused_with_the_cause(cause, text, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read(tmp_path / "log.csv")


@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"step": "when"}, "`step`"),
        ({"name_pattern": "(?P<arm>.*)"}, "`name_pattern`"),
        ({"branch_at": 9000}, "`branch_at`"),
        ({"branch_at": 2500}, "copy_level=0.1"),
    ],
)
def test_an_error_names_a_python_callers_argument_and_no_flag(options, argument):
    with pytest.raises(UsageError, match=argument) as error:
        pj.judge(CLEAN, **options)
    assert "--" not in str(error.value)


def test_text_that_is_not_utf8_is_refused(tmp_path):
    (tmp_path / "log.csv").write_text(as_text(), "utf-16")
    with pytest.raises(UsageError, match=r"log\.csv: it is not text in UTF-8"):
        read(tmp_path / "log.csv")


def test_percent_is_decided_for_a_whole_file_and_never_guessed_across_files(tmp_path):
    table = CLEAN.assign(accuracy=np.where(CLEAN.arm == "fix", 100 * CLEAN.accuracy, 0.9))
    assert read(table)["control", 1].value.max() == pytest.approx(0.009)
    logged.tensorboard_csv(table, tmp_path)
    with pytest.raises(UsageError, match=r"either unit.*percent=True"):
        read(tmp_path)
    assert read(tmp_path, percent=True)["control", 1].value.max() == pytest.approx(0.009)


@pytest.mark.parametrize("name", ["loss", "accuracy"])
def test_a_metric_that_turns_nan_for_good_ends_the_curve_as_diverged(name):
    blown = np.where((CLEAN.order == 2) & (CLEAN.step >= 500), "nan", "0.1")
    tables = read(CLEAN.assign(**{name: blown}))
    assert tables["fix", 2][["step", "diverged"]].iloc[-1].tolist() == [500, True]
    assert not tables["fix", 1].diverged.any()


def test_what_a_rollback_abandoned_is_dropped_also_across_lightnings_versions(tmp_path):
    first = CLEAN.query("arm == 'fix' and order == 1")[["step", "accuracy"]]
    attempts = {"fix_seed1/version_9": first, "control_seed1/version_0": first}
    for name, rows in (
        attempts | {"fix_seed1/version_10": first[2:6].assign(accuracy=0.1)}
    ).items():
        (tmp_path / name).mkdir(parents=True)
        rows.to_csv(tmp_path / name / "metrics.csv", index=False)
    curve = read(tmp_path)["fix", 1]
    assert curve.step.max() == 1250 and curve.value.max() < 0.11


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("muon-seed2", ("muon", 2)),
        ("control_3", ("control", 3)),
        ("seed=4, lr 1e-3", ("lr 1e-3", 4)),
        ("muon_lr1e-3", ("muon_lr1e-3", None)),
        ("muon_lr0.001_s2", ("muon_lr0.001", 2)),
    ],
)
def test_a_dose_in_a_name_is_not_taken_for_the_order(name, parts):
    assert split_names([name, "other_2", "other_3"], None)[0] == parts


def test_options_name_what_cannot_be_inferred():
    names = "x" + CLEAN.order.astype(str) + "y" + CLEAN.arm
    odd = pd.DataFrame({"run": names, "t": CLEAN.step, "score": CLEAN.accuracy, "other": 0.5})
    assert_clean(read(odd, "score", goal=1, step="t", name_pattern=r"x(?P<order>\d)y(?P<arm>\w+)"))


@pytest.mark.parametrize(
    ("runs", "arms"),
    [
        ("control_1 control_2 control_3 warmup100 warmup500 warmup2000", 4),
        ("control_1 control_2 control_3 depth_2 depth_4 depth_8", 4),
        ("control_7 control_42 control_99 muon_7 muon_42 muon_99", 2),
        ("control1 control2 control3 muon4 muon5 muon6", 2),
    ],
)
def test_a_last_number_is_an_order_only_if_it_counts_or_is_shared(runs, arms):
    assert len({arm for arm, _ in split_names(runs.split(), None)}) == arms
