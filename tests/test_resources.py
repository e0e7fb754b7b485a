import os

import pytest

import plateau_jax as pj
from plateau_jax import devices, resources


@pytest.fixture(autouse=True)
def cgroups(tmp_path, monkeypatch):
    """A machine with 64 cores, and a process in the cgroup `jobs/ours`."""
    (tmp_path / "jobs" / "ours").mkdir(parents=True)
    (tmp_path / "own").write_text("1:cpu:/\n0::/jobs/ours\n")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    return tmp_path


def test_the_lowest_grant_of_cores_counts(cgroups, monkeypatch):
    (cgroups / "jobs/ours/cpu.max").write_text("max 100000\n")
    assert resources.cores() == 64
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    assert resources.cores() == 8
    (cgroups / "jobs/cpu.max").write_text("250000 100000\n")
    assert resources.cores() == 3


def test_the_lowest_grant_of_memory_counts(cgroups, monkeypatch):
    (cgroups / "jobs/ours/memory.max").write_text("max\n")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")  # which means all of it
    assert resources.memory()[1] == "this machine has"
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert resources.memory() == (400 * 2**20, "Slurm has granted it")
    (cgroups / "memory.max").write_text("300000000\n")
    assert resources.memory() == (300_000_000, "its container allows")


def test_a_job_over_its_grant_is_refused(cgroups):
    if not devices.is_cpu():
        pytest.skip("a GPU has its own limit")
    (cgroups / "memory.max").write_text("300000000\n")
    devices.require_room(2.9e8)
    with pytest.raises(pj.UsageError, match=r"0\.31 GB of memory, and its container allows 0\.30"):
        devices.require_room(3.1e8)


def test_version_1_of_cgroups_is_read_too(cgroups):
    (cgroups / "own").write_text("4:memory:/job\n3:cpu,cpuacct:/job\n")
    for name, text in {
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/job/cpu.cfs_quota_us": "150000",
        "cpu/job/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "9223372036854771712",
        "memory/job/memory.limit_in_bytes": "300000000",
    }.items():
        (cgroups / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroups / name).write_text(text)
    assert (resources.cores(), resources.memory()) == (2, (300_000_000, "its container allows"))
