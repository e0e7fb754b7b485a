"""An error that may pass never costs a job its work, and a wrong kind of file is named."""

import contextlib
import errno
import itertools
import logging
import os
import pathlib
import shutil
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import contents, launch, metrics, stop_at
from test_any_task import lines

import plateau_jax as pj
from plateau_jax.api.results import Run
from plateau_jax.engine import runner
from plateau_jax.report import canvas

EXPERIMENT = lines()
START = pj.Start(EXPERIMENT.init(jax.random.key(0))[0], update=20)
FILE_EVENTS = ("open", "os.scandir", "os.listdir", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
watchers = []
sys.addaudithook(lambda event, args: watchers and event in FILE_EVENTS and watchers[0](args[0]))


def branch_test(out):
    return pj.branch_test(
        START, "rate", experiment=EXPERIMENT, orders=1, cap=20, retention=0, out=out
    )


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    for clock in (6, 12):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(pj.Stopped):
            stop_at(patch, clock)
            branch_test(out)
    return out


@contextlib.contextmanager
def failing(folder, number):
    """Fails that one use of the folder's files. Orbax's own reads and writes fail as it reports."""
    uses, failed = itertools.count(), []

    def use(path, error=None):
        if str(path).startswith(str(folder)) and next(uses) == number:
            failed.append(path)
            raise error or OSError(errno.EIO, "Input/output error", str(path))

    def through(method):
        def call(self, path, *args, **kwargs):
            use(path, ValueError("UNAVAILABLE: Error reading local file"))
            return method(self, path, *args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("save", "restore"):
            patch.setattr(ocp.Checkpointer, name, through(getattr(ocp.Checkpointer, name)))
        watchers.append(use)
        try:
            yield failed
        finally:
            watchers.clear()


@pytest.mark.guarantee
def test_an_error_at_any_read_or_write_of_a_resume_loses_nothing(stopped, tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "_figures", lambda _: {})
    monkeypatch.setattr(runner, "_SECONDS_A_CALL", 0.002)
    whole = branch_test(tmp_path / "whole")
    for number in itertools.count():
        out = shutil.copytree(stopped, tmp_path / str(number))
        with failing(out, number) as failed, contextlib.suppress(OSError):
            branch_test(out)
        if not failed:
            break
        resumed = branch_test(out)
        assert metrics(resumed) == metrics(whole), failed
        np.testing.assert_equal(
            *(jax.device_get(run.params("rate", 1)) for run in (resumed, whole))
        )
        assert resumed.details.timing.resumed_from[:2] == [6, 12], failed
        assert not list(out.rglob("*.damaged")), failed
    assert number > 40


def test_saves_that_are_missing_or_cannot_be_listed_stop_the_job(stopped, tmp_path):
    out = shutil.copytree(stopped, tmp_path / "out")
    before = contents(out)

    def deny(path):
        if str(path).endswith("resume"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))

    watchers.append(deny)
    with pytest.raises(PermissionError):
        try:
            branch_test(out)
        finally:
            watchers.clear()
    (out / "resume").rename(tmp_path / "moved")
    with pytest.raises(pj.UsageError, match="saves in resume/ are missing"):
        branch_test(out)
    (tmp_path / "moved").rename(out / "resume")
    assert contents(out) == before


def test_a_finished_test_in_a_read_only_folder_is_returned(tmp_path, monkeypatch):
    first = branch_test(tmp_path)
    (tmp_path / ".lock").unlink(missing_ok=True)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert branch_test(tmp_path).result == first.result and contents(tmp_path) == before


def test_a_cache_that_cannot_be_written_names_its_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PLATEAU_JAX_CACHE", str(tmp_path / "file"))
    with pytest.raises(pj.UsageError, match="Set PLATEAU_JAX_CACHE"):
        pj.branch_test(arms="muon", out=tmp_path / "out")


@pytest.mark.parametrize(("name", "fix"), [("a.msgpack", "from_bytes"), ("a.pt", "branch_loop")])
def test_another_kind_of_checkpoint_is_named(name, fix, tmp_path):
    (tmp_path / name).write_bytes(bytes(8))
    with pytest.raises(pj.UsageError, match=fix):
        pj.branch_test(tmp_path / name, "rate", experiment=EXPERIMENT)


def test_a_replicated_state_is_named(tmp_path):
    twice = jax.tree.map(lambda array: np.stack([array] * 2), EXPERIMENT.init(jax.random.key(0))[0])
    for update in (20, np.array([20, 20])):
        with pytest.raises(pj.UsageError, match="unreplicate"):
            pj.branch_test(
                pj.Start(twice, update=update), "rate", experiment=EXPERIMENT, out=tmp_path
            )


FILE = """
import optax, plateau_jax as pj
from absl import flags
from my_parts.data import sample

flags.DEFINE_string("out", "results", "A flag of my own script.")
flags.DEFINE_float("lr", 0.1, "Another.")

def experiment():
    return pj.Experiment.from_loss(
        lambda key: {"w": 1.0}, lambda p, x, key: (p["w"] * x).var(), sample=sample,
        optimizer=optax.sgd(flags.FLAGS.lr), metric=pj.Metric("loss", goal=0.0),
    )
"""


def test_a_saved_experiment_runs_with_its_imports_and_its_own_absl_flags(tmp_path, monkeypatch):
    (tmp_path / "code" / "my_parts").mkdir(parents=True)
    (tmp_path / "code" / "mine.py").write_text(FILE)
    (tmp_path / "code" / "my_parts" / "data.py").write_text("from .draws import sample")
    (tmp_path / "code" / "my_parts" / "draws.py").write_text(
        "from jax.random import normal as sample"
    )
    monkeypatch.chdir(tmp_path)
    launch(monkeypatch, "train", ["--experiment=code/mine.py", "--cap=2", "--seeds=1", "--out=run"])
    shutil.rmtree("code")
    command = [sys.executable, "-m", "launch.check", "--experiment=run/experiment.py"]
    variables = os.environ | {"PYTHONPATH": str(pathlib.Path(pj.__file__).parents[1])}
    subprocess.run(command, check=True, env=variables)


def test_a_job_that_cannot_fit_is_refused_before_its_weights_are_made(monkeypatch):
    experiment = pj.Experiment.from_loss(
        lambda key: {"w": jax.numpy.ones((10**6, 10**6))},
        lambda params, batch, key: params["w"].mean(),
        sample=jax.random.normal,
        optimizer=EXPERIMENT.optimizer,
        metric=pj.Metric("loss", goal=0.0),
    )
    for call in (pj.check, pj.train, lambda e: pj.branch_test(arms="rate", experiment=e)):
        with pytest.raises(pj.UsageError, match="needs at least"):
            call(experiment)


def test_a_figure_takes_any_title_and_its_pdf_logs_nothing(caplog):
    caplog.set_level(logging.INFO)
    assert canvas.to_pdf(canvas.Sheet("my run_$lr_$wd.csv", 2).figure) and not caplog.records


@pytest.mark.parametrize("left", ["folders", "a stray file"])
def test_saves_whose_files_are_gone_stop_the_job_and_change_nothing(left, stopped, tmp_path):
    out = shutil.copytree(stopped, tmp_path / "out")
    for path in list((out / "resume").rglob("*"))[::-1]:
        if path.is_file():
            path.unlink()
        elif left == "a stray file":
            path.rmdir()
    (out / "resume/.DS_Store").touch()
    before = metrics(pj.load(out)), sorted((out / "resume").iterdir())
    with pytest.raises(pj.UsageError, match="Nothing was changed"):
        branch_test(out)
    assert (metrics(pj.load(out)), sorted((out / "resume").iterdir())) == before
