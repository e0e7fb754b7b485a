"""Each fault is caused for real, and must cost neither the run nor its verdict."""

import contextlib
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time

import filelock
import pytest
from helpers import STUCK, TINY, TINY_TASKS, contents, metrics, stop_at, tiny

import plateau_jax as pj
from plateau_jax import devices
from plateau_jax.engine import checkpoints
from plateau_jax.report.calls import setting_flags
from plateau_jax.store.run_folder import RunFolder

CHECKOUT = pathlib.Path(__file__).parents[2]
FLAGS = ["--arm=repeats", *setting_flags(TINY | TINY_TASKS["mqar"] | STUCK)]


def python(*words, cache):
    environment = os.environ | {"PLATEAU_JAX_CACHE": str(cache), "PYTHONPATH": str(CHECKOUT)}
    environment["JAX_COMPILATION_CACHE_DIR"] = str(devices.cache_folder() / "xla")
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def branch_test(out):
    return pj.branch_test(arms=["repeats"], experiment=tiny(**STUCK), out=out)


def truncate(folder):
    largest = max(folder.glob("arrays/**/d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:20])


def flip(folder):
    largest = max(folder.glob("arrays/**/d/*"), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)


def flip_a_record(folder):
    file = folder / "manifest" / "metadata"
    file.write_text(file.read_text().replace('"clock": 130', '"clock": 131'))


DAMAGE = {
    "truncated": truncate,
    "one bit of an array": flip,
    "one bit of the manifest": flip_a_record,
    "no manifest": lambda folder: (folder / "manifest" / "metadata").unlink(),
    "no index": lambda folder: (folder / "arrays" / "manifest.ocdbt").unlink(),
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLATEAU_JAX_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module")
def whole(cache, tmp_path_factory):
    return branch_test(tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def stopped(whole, tmp_path_factory):
    """A test with saves at updates 70 and 130."""
    out = tmp_path_factory.mktemp("stopped")
    for update in (70, 130):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(pj.Stopped):
            stop_at(patch, update)
            branch_test(out)
    return out


@pytest.fixture
def entry(whole, cache, tmp_path, monkeypatch):
    """A cached baseline of this test's own."""
    shutil.copytree(cache / "baselines", tmp_path / "cache" / "baselines")
    monkeypatch.setenv("PLATEAU_JAX_CACHE", str(tmp_path / "cache"))
    return next(tmp_path.glob("cache/baselines/mqar-*"))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_taken(
    stopped, tmp_path, capsys, damage
):
    store = checkpoints.Store(shutil.copytree(stopped / "resume", tmp_path / "resume"))
    DAMAGE[damage](store.folder / "130")
    with pytest.raises(pj.UsageError, match="resume/130 is damaged"):
        store.restore(130)
    assert store.newest()[1]["clock"] == 70 and "resume/130 is damaged" in capsys.readouterr().err
    assert store.updates() == [70] and (store.folder / "130.damaged").is_dir()


@pytest.mark.parametrize(
    ("damaged", "resumed_from"),
    [(["resume/130"], [70]), (["resume/130", "resume/70", "checkpoints/branch_point/400"], [])],
)
def test_a_test_goes_on_past_damage(whole, stopped, tmp_path, damaged, resumed_from):
    out = shutil.copytree(stopped, tmp_path / "moved")
    for name in damaged:
        flip(out / name)
    resumed = branch_test(out)
    assert metrics(resumed) == metrics(whole) and resumed.verdicts == whole.verdicts
    assert resumed.result["timing"]["resumed_from"] == resumed_from


def test_old_saves_are_pruned_and_a_baselines_checkpoints_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("PLATEAU_JAX_SAVE_EVERY", "0s")
    pj.train(
        tiny(**STUCK | {"baseline.checkpoint_every": 2, "evaluation.every": 2}),
        cap=6,
        out=tmp_path / "run",
    )
    assert checkpoints.Store(tmp_path / "run/resume").updates() == [5, 6]
    assert checkpoints.Store(tmp_path / "run/checkpoints").updates() == [2, 4, 6]


def test_a_run_that_was_copied_without_its_saves_is_not_started_over(tmp_path):
    run = pj.train(tiny(**STUCK), cap=50, out=tmp_path)
    shutil.rmtree(tmp_path / "resume")
    before = contents(tmp_path)
    with pytest.raises(pj.UsageError, match="saves in resume/ are missing"):
        pj.train(tiny(**STUCK), cap=100, out=tmp_path)
    assert pj.train(tiny(**STUCK), cap=50, out=tmp_path).runs == run.runs
    assert contents(tmp_path) == before


def cut_short(file):
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-10]))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoints/400", flip),
        pytest.param("checkpoints/400", shutil.rmtree, marks=pytest.mark.slow),
        pytest.param("config.json", cut_short, marks=pytest.mark.slow),
    ],
)
def test_a_damaged_cached_baseline_is_rebuilt(whole, entry, tmp_path, capsys, name, damage):
    damage(entry / name)
    assert metrics(branch_test(tmp_path / "out")) == metrics(whole)
    said = capsys.readouterr().err
    assert "trained again" in said and str(entry / name) in said


@pytest.mark.parametrize("kept", [0, 2, 2.5, -1])
def test_cut_curves_are_rebuilt_from_the_save_and_else_refused_by_all(entry, tmp_path, kept):
    run, file = pj.load(entry), entry / "metrics.jsonl"
    whole, lines = run.to_frame(), file.read_text().splitlines(keepends=True)
    file.write_text("".join(lines[: int(kept)]) + (lines[2][:20] if kept % 1 else ""))
    assert pj.load(entry).to_frame().equals(whole)
    shutil.rmtree(entry / "resume")
    for command in (
        lambda: pj.load(entry).redraw(),
        lambda: pj.diagnose(entry, out=tmp_path / "out"),
        lambda: pj.diagnose(file, out=tmp_path / "out"),
        lambda: pj.judge(entry, out=tmp_path / "out"),
        lambda: pj.pool([entry], out=tmp_path / "out"),
        lambda: pj.branch_test(entry, "repeats", out=tmp_path / "out"),
    ):
        with pytest.raises(pj.UsageError, match=r"metrics\.jsonl (lacks curves|is not JSON)"):
            command()


def test_a_damaged_compiled_program_is_replaced(tmp_path):
    script = (
        "import jax, plateau_jax as pj, plateau_jax.devices as d; pj.setup()\n"
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)\n"
        "def double(x): return 2 * x\n"
        "for turn in range(3):\n"
        "    assert d.run_once(double, 21.0) == 42\n"
        "    jax.clear_caches()\n"
        "    if not turn: next(d.cache_folder().glob('xla/jit_double-*')).write_bytes(b'cut')"
    )
    environment = os.environ | {"PLATEAU_JAX_CACHE": str(tmp_path), "PYTHONPATH": str(CHECKOUT)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert next(tmp_path.glob("xla/jit_double-*")).stat().st_size > 100


def test_a_wait_for_another_jobs_baseline_keeps_to_the_time_limit(entry, tmp_path):
    is_stopped = pytest.raises(pj.Stopped, match="while another job trained")
    with filelock.FileLock(entry.with_name(f".{entry.name}.lock")), is_stopped:
        pj.branch_test(arms="repeats", experiment=tiny(**STUCK), out=tmp_path / "o", time_limit=0)


@pytest.fixture(scope="module")
def array(tmp_path_factory):
    """Three commands at once, with one empty cache. The last has the first one's folder."""
    root = tmp_path_factory.mktemp("array")

    def start(name):
        return python("-m", "launch.branch_test", *FLAGS, f"--out={root / name}", cache=root)

    jobs = [start("a"), start("b")]
    while not (root / "a" / "config.json").exists() and jobs[0].poll() is None:
        time.sleep(0.01)
    jobs[0].send_signal(signal.SIGSTOP)  # so that it still holds its folder when the last comes
    jobs.append(start("a"))
    jobs[2].wait()
    jobs[0].send_signal(signal.SIGCONT)
    return root, [(*job.communicate(), job.returncode) for job in jobs]


@pytest.mark.slow
def test_jobs_that_need_one_baseline_train_it_once(array):
    root, (first, second, _) = array
    assert (first[2], second[2]) == (0, 0)
    assert (first[1] + second[1]).count("Baseline: compiling") == 1
    assert metrics(pj.load(root / "a")) == metrics(pj.load(root / "b"))


@pytest.mark.slow
def test_a_second_job_on_one_folder_is_refused(array):
    _, said, status = array[1][2]
    assert status == 2 and "Another job is running" in said


@pytest.mark.guarantee
def test_killed_runs_match_a_whole_one(array):
    flags = ["--kills=2", "--save_every=0.1s", "--", *FLAGS[:-2], "--cap=420", "--retention=0"]
    job = python("-m", "scripts.kill_and_resume", *flags, cache=array[0])
    printed, said = job.communicate()
    assert job.returncode == 0 and "Every resumed run matched" in printed, said


@contextlib.contextmanager
def small_disk(folder):
    """A real file system of 4 MB, in a namespace of its own. Yields a path that leads into it."""
    script = 'mount -t tmpfs -o size=4m none "$0" && echo mounted && exec sleep 600'
    folder.mkdir()
    if not shutil.which("unshare"):
        pytest.skip("needs Linux")
    with subprocess.Popen(
        ["unshare", "-rm", "sh", "-c", script, folder], stdout=subprocess.PIPE
    ) as holder:
        try:
            if not holder.stdout.readline():
                pytest.skip("may not mount a file system here")
            yield pathlib.Path(f"/proc/{holder.pid}/root{folder}")
        finally:
            holder.kill()


def fill(disk, spare):
    total, _, free = shutil.disk_usage(disk)
    assert total == 4 * 2**20  # and never the machine's own disk
    (disk / "filler").write_bytes(bytes(free - spare))


@pytest.mark.parametrize(("spare", "named"), [(0, "config.json"), (40_000, "resume/180")])
def test_a_full_disk_stops_a_test_and_loses_no_save(whole, stopped, tmp_path, spare, named):
    with small_disk(tmp_path / "disk") as disk:
        out = shutil.copytree(stopped, disk / "run")
        saves = contents(out / "resume")
        fill(disk, spare)
        with pytest.raises(OSError, match=f"Could not write .*{named}.*No space left"):
            branch_test(out)
        assert contents(out / "resume") == saves
        (disk / "filler").unlink()
        resumed = branch_test(out)
        assert metrics(resumed) == metrics(whole) and resumed.verdicts == whole.verdicts


@pytest.mark.slow
def test_a_failed_save_prints_one_message(tmp_path):
    code = (
        "import resource, runpy, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN);"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000));"
        "runpy.run_module('launch.train', run_name='__main__', alter_sys=True)"
    )
    job = python("-c", code, *FLAGS[1:], "--cap=50", f"--out={tmp_path}/out", cache=tmp_path)
    said = job.communicate()[1]
    assert job.returncode == 2 and "Error: Could not write the checkpoint" in said
    assert "Traceback" not in said and said.count("Error") <= 2, said


def test_a_job_that_only_the_compiler_finds_too_large_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2")  # in MB
    with pytest.raises(pj.UsageError, match=r"needs at least [\d.]+ GB.*Slurm has granted"):
        pj.train(tiny(batch_size=2048), seeds=[1], out=tmp_path)
    assert "Training: compiling" in capsys.readouterr().err
    assert not RunFolder(tmp_path).has_work()  # so a smaller job may take the folder
