"""The commands as a shell runs them, and what they say to bad input."""

import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import TINY, TINY_TASKS, launch

import plateau_jax as pj
from plateau_jax.levers.arms import LEVERS

CHECKOUT = pathlib.Path(__file__).parents[2]
SMALLER = [f"--set={path}={value}" for path, value in (TINY | TINY_TASKS["mqar"]).items()]
FIT_GRADED = [name for name, kind in LEVERS.items() if "graded" in (kind.tasks or ["graded"])]


def python(*words, cwd):
    env = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    return subprocess.run(
        [sys.executable, *words], cwd=cwd, env=env, capture_output=True, text=True
    )


def stamps(folder):
    found = (path for path in folder.rglob("*") if path.name != ".lock")
    return {p: p.is_file() and (p.stat().st_size, p.stat().st_mtime_ns) for p in found}


@pytest.fixture
def refusal(monkeypatch, tmp_path, capsys):
    def run(command, *words):
        monkeypatch.chdir(tmp_path)
        before = stamps(tmp_path)
        with pytest.raises(SystemExit) as ending:
            launch(monkeypatch, command, words)
        printed = capsys.readouterr()
        assert (ending.value.code, printed.out, stamps(tmp_path)) == (2, "", before)
        assert re.fullmatch(r"(Device: .*\n)?Error: .*\n", printed.err)
        return printed.err

    return run


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", f"pass --arm. Choices: {', '.join(LEVERS)}"),
        ("--arm=reuse_word", f"Did you mean 'reuse_words'? Choices: {', '.join(LEVERS)}"),
        ("--arm=repeats --task=graded", f"Arms that fit graded: {', '.join(FIT_GRADED)}."),
        ("--arm=repeats --arm=reuse_words", "repeats needs mqar, reuse_words needs graded"),
        ("--arm=muon:lr=-1", "lr must be a number (above 0, at most 1), not -1"),
        ("--arm=muon:lr=nan", "lr must be a number"),
        ("--arm=muon:rate=1", "Unknown dose 'rate'. Choices: lr"),
        ("--arm=muon:1e-3", "Its keys: lr"),
        ("--arm=repeats:sightings=40", "at most 11"),
        ("--arm=repeats:sightings=1", "must be above 1.16"),
        ("--arm=more_mentions:mentions=6", "above the ordinary 6"),
        ("--arm=more_mentions:mentions=99999", "at most 1,024"),
        ("--arm=fresh_adamw:leaves=some", "one of all, hidden"),
        ("--arm=muon --arm=muon:lr=7.5e-4", "are the same"),
        ("--arm=muon+fresh_adamw", "both set the optimizer"),
        ("--arm=length_ramp+short_rows", "both set pairs"),
        ("--arm=nudge+nudge", "has nudge twice"),
        ("--arm=muon:lr=1e-3/", "lr must be a number"),
        ("--arm=muon:lr=1e-3/0.001", "are the same"),
        ("--arm=sharpen:factor=2/3/4/5/6/7/8/9/10/11 --orders=100", "at most 1024 branches"),
        ("--arm=matched_adamw:lr=1e-3", "Choices: muon_lr, leaves, pilot"),
        ("--arm=short_rows:tokens=7", "even, at least 4 and under the ordinary 22"),
        ("--arm=dense_restatements:share=0.4", "above the ordinary 0.5"),
        ("--arm=repeats:sightings=1,keys=8", "Raise sightings"),
        ("--arm=knob", "Knobs of mqar: key_pool, pairs, fixed_map"),
        ("--arm=knob:keypool=3", "Did you mean 'key_pool'?"),
        ("--arm=knob:key_pool=500", "from 1 to 80"),
        ("--arm=knob:fixed_map=0.5", "true or false"),
        ("--arm=swap_half:at=500", "after the branch point, update 1000"),
        ("--arm=swap_half:at=1600", "at=1750"),
        ("--arm=mastery_gate", "for launch.train alone"),
        ("--arm=muon --stop=early", "one of finished, decided"),
        ("--arm=muon --checkpoint=nowhere", "nowhere does not exist"),
        ("--arm=muon --checkpoint=.", "not a plateau_jax run folder"),
        ("--arm=muon --task=qmar", "Choices: mqar, graded"),
        ("--arm=muon --preset=large", "Choices: small, paper"),
        ("--arm=muon --orders=0", "orders must be a whole number (at least 1, at most 100)"),
        ("--arm=muon --cap=1.5", "cap must be a whole number"),
        ("--arm=muon --cap=5 --set=test.cap=6", "disagree"),
        ("--arm=muon --retention-floor=95", "at most 1), not 95"),
        ("--arm=muon --time_limit=soon", "90s, 9m or 1h30m"),
        ("--arm=muon --set=model.widht=64", "Did you mean 'model.width'?"),
        ("--arm=muon --set=model.width=30", "model.width must be a multiple of 4"),
        ("--arm=muon --set=model.width", "--set=PATH=VALUE"),
        ("--arm=muon --set=learning_rate=0.1", "Set optimizer.learning_rate"),
        ("--arm=muon --dry_run false", "Unexpected argument 'false'"),
        ("--arm=muon --order=3", "Did you mean '--orders'?"),
        ("--arm", "Missing value"),
        ("--flagfile=nowhere", "nowhere"),
        ("--arm=muon --cap=1e9", "at most 100,000,000"),
        ("--arm=muon --set=model.width=65536 --set=model.layers=64", "This job needs at least"),
        ("--arm=muon --set=task.pairs=4096 --set=batch_size=65536", "GB of memory"),
        ("--arm=muon --set=model.learned_positions=8", "learned_positions=22"),
    ],
)
def test_a_bad_test_gets_one_line_and_writes_nothing(refusal, words, message):
    assert message in refusal("branch_test", *words.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--seeds=1,1", "each seed once"),
        ("--arm=swap_half", "for launch.branch_test alone"),
        ("--seeds=one", "each item a whole number"),
        ("--task=graded --preset=paper --set=batch_size=48", "multiple of 64"),
        ("--task=graded --set=task.names=4", "its own name and description"),
        ("--task=graded --set=task.words_per_property=4", "at least 12"),
        ("--early_check=accuracy,0.9", "a metric, a floor and an update"),
        ("--early_check=accuracy,90,250", "floor must be a number (at least 0, at most 1)"),
        ("--early_check=accuracy,0.9,260", "The next is 375"),
        ("--task=graded --early_check=verbatim,0.9,250", "Did you mean 'verbatim_accuracy'?"),
    ],
)
def test_bad_training_gets_one_line_and_writes_nothing(refusal, words, message):
    assert message in refusal("train", *words.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name the run"),
        ("nowhere", "nowhere does not exist"),
        (". .", "holds no log"),
        (". --cap=5", "Unknown flag '--cap'"),
    ],
)
def test_a_bad_diagnosis_gets_one_line_and_writes_nothing(refusal, words, message):
    assert message in refusal("diagnose", *words.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--study=noice", "Did you mean 'noise'?"),
        ("--study=repeats.soon", "Did you mean 'sooner'?"),
        ("--preset=huge", "Choices: small, paper"),
        ("--seeds=1,1", "each seed once"),
        ("--set=model.widht=8", "Did you mean 'model.width'?"),
        ("--study=lottery.takeoff", "lottery.takeoff needs --preset=paper"),
        ("--study=nearby --set=model.width=12", "The job half_rank: model.qk_rank must be even"),
    ],
)
def test_a_bad_campaign_gets_one_line_and_writes_nothing(refusal, words, message):
    assert message in refusal("reproduce", *words.split())


def rewrite(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


def cut(path):
    path.write_bytes(path.read_bytes()[:50])


def drop_last_line(path):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))


def huge(path):
    with path.open("wb") as file:
        file.truncate(3 * 10**9)  # sparse, so it takes no room


def huge_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tokens.npy", b"")
        archive.filelist[0].file_size = 3 * 10**9


NEWER = rewrite('"format": 1', '"format": 2')
FROM_RUN = "branch_test --arm=repeats --checkpoint=train:seed=1,update=2 --out=new"
BAD_FILES = [
    ("test/config.json", NEWER, "report test", "config.json has format 2"),
    ("test/result.json", NEWER, "report test", "result.json has format 2"),
    ("test/metrics.jsonl", NEWER, "report test", "metrics.jsonl has format 2"),
    ("train/checkpoints/2/manifest/metadata", NEWER, FROM_RUN, "Upgrade plateau_jax"),
    ("test/config.json", cut, "report test", "config.json is not JSON"),
    ("test/config.json", rewrite('"job"', '"jab"'), "report test", "it has no job"),
    ("test/result.json", cut, "report test", "result.json is not JSON"),
    ("test/result.json", lambda p: p.write_text("[]"), "report test", "no format version"),
    ("test/result.json", rewrite('"verdicts"', '"verdict"'), "report test", "have no 'verdicts'"),
    ("test/metrics.jsonl", pathlib.Path.unlink, "report test", "metrics.jsonl lacks curves"),
    ("train/metrics.jsonl", drop_last_line, "report train", "metrics.jsonl lacks curves"),
    ("train/metrics.jsonl", cut, "diagnose train", "metrics.jsonl is not JSON"),
    ("train/metrics.jsonl", lambda p: p.write_text("{}"), FROM_RUN, "a line has no arm"),
    ("train/checkpoints", shutil.rmtree, FROM_RUN, "has no checkpoints"),
    ("train/checkpoints/2/arrays/_METADATA", cut, FROM_RUN, "checkpoints/2 is damaged"),
    ("train/checkpoints/2/manifest", shutil.rmtree, FROM_RUN, "checkpoints/2 is damaged"),
    ("mine/notes.txt", pathlib.Path.touch, "train --out=mine", "is not a plateau_jax run folder"),
    ("mine/notes.txt", pathlib.Path.touch, "reproduce --out=mine", "not a plateau_jax run folder"),
    ("file", pathlib.Path.touch, "train --out=file", "is not a plateau_jax run folder"),
    ("file", pathlib.Path.touch, "train --out=file/run", "Not a directory"),
    ("file", pathlib.Path.touch, "train --out=train", "holds a different job"),
    ("file", pathlib.Path.touch, "train --out=train --dry_run", "holds a different job"),
    ("file", pathlib.Path.touch, "branch_test --arm=muon --out=test --dry_run", "a different job"),
    ("file", pathlib.Path.touch, "branch_test --arm=muon --checkpoint=test", "not a launch.train"),
    ("log.csv", pathlib.Path.touch, "judge log.csv", "log.csv"),
    ("log.csv", huge, "judge log.csv", "the limit is 2,000 MB"),
    ("log.csv", lambda p: p.write_bytes(b"step,acc\n\xff,1"), "judge log.csv", "not text in UTF-8"),
    ("rows.npz", pathlib.Path.touch, "train --task=rows.npz", "not a .npz archive"),
    ("rows.npz", huge_archive, "train --task=rows.npz", "the limit is 2 GB"),
    ("own.py", lambda p: p.write_text("def experiment(:"), "train --experiment=own.py", "Syntax"),
    ("own.py", lambda p: p.write_text("x = 1"), "train --experiment=own.py", "experiment()"),
]


@pytest.mark.parametrize(("name", "spoil", "words", "message"), BAD_FILES)
def test_a_bad_file_is_named_and_nothing_changes(refusal, tmp_path, name, spoil, words, message):
    shutil.copytree(CHECKOUT / "tests/format_1", tmp_path, dirs_exist_ok=True)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    shutil.rmtree(tmp_path / "train/resume")  # from which cut curves would be rebuilt
    spoil(tmp_path / name)
    assert message in refusal(*words.split())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("launch", "branch_test"),
        ("launch.train --help", "--seeds"),
        ("launch.branch_test -h", "--arm"),
        ("launch.reproduce --help", "--study"),
        ("launch.diagnose --help", "runs/mqar"),
    ],
)
def test_help_imports_no_jax(tmp_path, words, expected):
    done = python("-X", "importtime", "-m", *words.split(), cwd=tmp_path)
    assert done.returncode == 0 and expected in done.stdout
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"jax", "numpy"}


def test_arm_help_lists_the_arms_with_their_tasks_and_doses(tmp_path):
    done = python("-m", "launch.branch_test", "--arm=help", "--preset=paper", cwd=tmp_path)
    assert done.returncode == 0 and all(f"\n{name}  (" in done.stdout for name in LEVERS)
    assert "length_ramp  (mqar)" in done.stdout and "tokens=8,every=750" in done.stdout


def test_importing_everything_starts_no_backend_and_changes_no_setting(tmp_path):
    script = (
        "import jax, orbax.checkpoint, flax; before = dict(jax.config.values)\n"
        "from plateau_jax import *\n"
        "assert before.items() <= jax.config.values.items()\n"
        "jax.config.update('jax_num_cpu_devices', 3)"  # refused once a backend has started
    )
    assert python("-c", script, cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_train_then_branch_stop_and_go_on(tmp_path):
    (tmp_path / "flags").write_text(
        "\n".join([*SMALLER, '--seeds="1,2"', "--cap=2e1", "--out=run"])
    )
    trained = python("-m", "launch.train", "--flagfile=flags", cwd=tmp_path)
    assert trained.returncode == 0 and "0 of 2 seeds took off in 20 updates" in trained.stdout
    assert trained.stderr.startswith("Device: ") and "mqar, preset small" in trained.stderr

    command = ["-m", "launch.branch_test", "--arm=repeats", "--checkpoint=run:seed=2,update=20"]
    command += ["--cap=30", "--retention=0"]
    preview = python(*command, "--dry-run", cwd=tmp_path)
    assert "model.width = 16" in preview.stdout and "Time: at most 180 updates" in preview.stdout
    assert not (tmp_path / "runs").exists()

    stopped = python(*command, "--time_limit=1s", cwd=tmp_path)
    assert (stopped.returncode, stopped.stdout) == (75, "")
    finished = python(*command, cwd=tmp_path)
    assert finished.returncode == 0 and "\nrepeats: " in finished.stdout
    assert all(re.match("Device|Branching|Test| ", line) for line in finished.stderr.splitlines())

    (folder,) = (tmp_path / "runs").iterdir()
    assert json.loads((folder / "config.json").read_text())["command"].startswith(
        "python -m launch"
    )
    assert pj.load(folder).result["timing"]["resumed_from"]
    script = "import sys, plateau_jax as pj; str(pj.load(sys.argv[1])); exit('jax' in sys.modules)"
    assert python("-c", script, folder, cwd=tmp_path).returncode == 0
