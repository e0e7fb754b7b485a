"""A user's experiment file: its levers, its commands, and that no edit gets an old verdict."""

import dataclasses
import functools
import shlex
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from helpers import launch

import plateau_jax as pj
from plateau_jax import fingerprints
from plateau_jax.engine import step
from plateau_jax.store import code
from plateau_jax.training.sources import open_experiment
from plateau_jax.training.spec import specify_test

FILE = """
import dataclasses, pathlib
import jax, jax.numpy as jnp, numpy as np, optax
import plateau_jax as pj

beside = {}
exec(pathlib.Path(__file__).with_name("beside.py").read_text(), beside)
TABLE = np.load(pathlib.Path(__file__).with_name("table.npy"))


def sample(key):
    tokens = jax.random.randint(key, (5,), 0, 8)
    return tokens.at[-1].set(beside["answer"](tokens)), np.arange(5) == 4


@dataclasses.dataclass(frozen=True)
class Faster(pj.Lever):
    name = "faster"
    factor: float = 300.0

    def update(self, updates, seen, now):
        gain = beside["gain"](self.factor) * jnp.asarray(TABLE)[now.clock % len(TABLE)]
        return jax.tree.map(lambda step: gain * step, updates), now.state

    check = beside["check"]


def experiment():
    task = pj.Task.from_sampler(sample, 8)
    model = pj.Transformer(layers=1, width=16, heads=1, mlp_ratio=0)
    return pj.Experiment(task, model, optax.adam(beside["RATE"]), 16).override(
        {"evaluation.every": 10, "evaluation.rows": 128, "baseline.checkpoint_every": 10}
    )
"""
BESIDE = "answer = lambda tokens: tokens[3]\ngain = lambda factor: factor\nRATE = 2e-5\n"
BESIDE += "LINES = 1\ncheck = lambda self, evidence, experiment: LINES * [evidence.changed()]\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(FILE)
    (tmp_path / "beside.py").write_text(BESIDE)
    np.save(tmp_path / "table.npy", np.ones(5000, np.float32))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def planned_folder():
    options = {"settings": {}, "orders": 3, "first_order": 1, "out": None}
    return specify_test(None, "faster", experiment="mine.py", **options).folder.path


def test_every_kind_of_edit_makes_another_job(folder):
    seen = [planned_folder()]
    assert planned_folder() == seen[0]
    for name, old, new in [
        ("mine.py", "300.0", "200.0"),
        ("beside.py", "tokens[3]", "tokens[2]"),
        ("beside.py", "factor: factor", "factor: 2 * factor"),
        ("beside.py", "2e-5", "3e-5"),
        ("beside.py", "LINES = 1", "LINES = 2"),
    ]:
        edit(folder / name, old, new)
        seen.append(planned_folder())
    np.save("table.npy", np.where(np.arange(5000) == 4000, 0, 1).astype(np.float32))
    assert len({*seen, planned_folder()}) == 7


@pytest.mark.slow
def test_another_process_finds_the_same_job():
    code = (
        "from plateau_jax.training.spec import specify_test as p;"
        "print(p(None, 'faster', experiment='mine.py', settings={}, orders=3, first_order=1, "
        "out=None).folder.path)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == str(planned_folder()), done.stderr


def test_a_lever_is_an_arm_its_pass_can_be_confirmed_and_an_edit_is_refused(folder, monkeypatch):
    def run(command, *words):
        with monkeypatch.context() as patch:
            launch(patch, command, words)

    flat = [
        "--set=plateau.least_fall=1e-6",
        "--set=plateau.flatness=1",
        "--set=plateau.standard_errors=9",
        "--set=plateau.window=2",
    ]
    baseline = ["--seeds=1", "--cap=40", "--set=batch_size=8", "--out=base", *flat]
    run("train", "--experiment=mine.py", *baseline)
    words = ["--experiment=mine.py", "--checkpoint=base:seed=1,update=40", "--arm=faster"]
    run("branch_test", *words, "--cap=100", "--retention=30", "--out=test")
    (verdict,) = pj.load("test").verdicts
    assert verdict.outcome == "pass" and (folder / "test/experiment.py").read_text() == FILE
    run("branch_test", *shlex.split(verdict.confirm)[3:], "--out=again")
    jobs = [pj.load(name).config["job"] | {"orders": None} for name in ("test", "again")]
    assert jobs[0] == jobs[1] and jobs[0]["batch_size"] == 8
    assert pj.load("again").config["job"]["orders"] == [4, 5, 6]
    (pooled,) = pj.pool(["test", "again"]).verdicts
    assert pooled.p_value == 1 / 64 and pooled.confirm.endswith("--orders=6 --first_order=7")

    (judged,) = pj.judge("test/metrics.jsonl").verdicts
    assert (judged.outcome, judged.p_value, judged.gain) == ("pass", verdict.p_value, verdict.gain)

    edit(folder / "mine.py", 'adam(beside["RATE"])', "inject_hyperparams(optax.sgd)(0.1)")
    brief = {"experiment": "mine.py", "orders": 1, "cap": 1, "retention": 0}
    with pytest.raises(pj.UsageError, match="fresh_optimizer': True"):
        pj.branch_test("base:seed=1,update=40", "placebo", **brief)
    fresh = {"test.fresh_optimizer": True}
    assert pj.branch_test("base:seed=1,update=40", "placebo", settings=fresh, **brief).result
    (folder / "mine.py").write_text(FILE)

    again = {"experiment": "mine.py", "cap": 100, "retention": 30, "out": "test"}
    edit(folder / "beside.py", "factor: factor", "factor: 1")
    with pytest.raises(pj.UsageError, match="holds a different job: levers is"):
        pj.branch_test("base:seed=1,update=40", "faster", **again)
    edit(folder / "beside.py", "tokens[3]", "tokens[2]")
    with pytest.raises(pj.UsageError, match="trained with another task or model"):
        pj.branch_test("base:seed=1,update=40", "faster", **again)
    with pytest.raises(pj.UsageError, match=r"pass experiment=.*mine\.py"):
        pj.branch_test("base:seed=1,update=40", "placebo")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("def experiment", "def other", r"must define experiment\(\)"),
        ("import dataclasses", "import missing, dataclasses", "line 2: ModuleNotFoundError"),
        ("def sample(key):", "def sample(key)", "SyntaxError"),
        ('name = "faster"', "", "Faster needs a name"),
        ("def experiment", "class M(pj.levers.Muon): ...\ndef experiment", "both named muon"),
        ("return jax.tree", "if self.factor > 1: return jax.tree", r"line 23.*jnp\.where"),
        ("updates), now.state", "updates)", "faster"),
    ],
)
def test_a_bad_file_gets_one_message(old, new, cause, folder):
    edit(folder / "mine.py", old, new)
    with pytest.raises(pj.UsageError, match=cause):
        pj.check("mine.py")


def test_check_warns_of_a_lever_that_does_nothing(folder):
    edit(folder / "beside.py", "factor: factor", "factor: 1")
    assert "faster: WARNING" in str(pj.check(open_experiment("mine.py")))


def test_a_value_that_a_check_reads_is_part_of_the_lever_wherever_it_is_kept():
    @dataclasses.dataclass
    class Limits:
        most: float = 1.0

    table, spaced, limits = {"most": 1}, types.SimpleNamespace(most=1), Limits()
    array, bound = np.ones(3), functools.partial(max, 1, key=abs)

    class Checked:
        def check(self):
            return [table["most"] + spaced.most + limits.most + bound(each) for each in array]

    hashes = [code.fingerprint(Checked)]
    for change in (table, vars(spaced), vars(limits), bound.keywords):
        change["most"] = 2
        hashes.append(code.fingerprint(Checked))
    array[1] = 2
    assert len({*hashes, code.fingerprint(Checked), code.fingerprint(Checked)}) == 6


def test_an_edit_to_the_engine_leaves_the_job_the_same(monkeypatch):
    before, score = planned_folder(), step.score

    def score_otherwise(*arguments):
        scored = score(*arguments)
        return scored | {"metrics": {name: v + 1 - 1 for name, v in scored["metrics"].items()}}

    monkeypatch.setattr(step, "score", score_otherwise)
    assert planned_folder() == before


def test_a_hash_tells_inputs_of_one_shape_apart_and_sees_a_stopped_gradient():
    number = jax.ShapeDtypeStruct((), "float32")
    functions = [lambda x: x["a"] ** 2, lambda x: x["b"] ** 2]
    functions.append(lambda x: jax.lax.stop_gradient(x["a"]) ** 2)

    def hashes(*names):
        inputs = dict.fromkeys(names, number)
        return [fingerprints.of_computation(f, inputs, with_gradient=True) for f in functions]

    assert len(set(hashes("a", "b"))) == 3
    assert hashes("a", "b") == hashes("a", "b")
