"""The cores and the memory that this process may use: the machine's, Slurm's or a container's."""

import math
import os
import pathlib

import psutil

_CGROUPS = pathlib.Path("/sys/fs/cgroup")
_OWN_CGROUP = pathlib.Path("/proc/self/cgroup")


def cores() -> int:
    """The fewest that the affinity mask, Slurm or a container's quota allows."""
    has_mask = hasattr(os, "sched_getaffinity")  # only Linux has
    limits = [len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1]
    if granted := _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE"):
        limits.append(granted)
    for quota, period in _cgroup_limits("cpu.max"):
        limits.append(math.ceil(quota / period))
    return min(limits)


def memory() -> tuple[int, str]:
    """The lowest limit in bytes, and the words that say whose it is."""
    limits = [(psutil.virtual_memory().total, "this machine has")]
    cpus = _slurm("CPUS_ON_NODE") or _slurm("CPUS_PER_TASK") or 1
    if megabytes := _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cpus:
        limits.append((megabytes * 2**20, "Slurm has granted it"))
    for (most,) in _cgroup_limits("memory.max"):
        limits.append((most, "its container allows"))
    return min(limits)


def memory_left() -> tuple[int, str]:
    """As `memory`, less what this process holds, and within any limit on its address space."""
    process, (most, holder) = psutil.Process(), memory()
    limits = [(most - process.memory_info().rss, holder)]
    limits.append((psutil.virtual_memory().available, "this machine has"))
    if hasattr(psutil, "RLIMIT_AS") and (space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append((space - process.memory_info().vms, "`ulimit -v` leaves"))
    return min(limits)


def _slurm(name: str) -> int:
    """Zero if Slurm sets no such limit."""
    return int(os.environ.get(f"SLURM_{name}") or 0)


def _cgroup_limits(name: str) -> list[list[int]]:
    """The numbers in this file of our cgroup and of each above it, where it sets a limit."""
    lines = _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.exists() else []
    own = next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), "")
    limits = []
    for folder in (pathlib.Path(own), *pathlib.Path(own).parents):
        file = _CGROUPS / folder / name
        words = file.read_text().split() if file.exists() else ["max"]
        if words[0] != "max":
            limits.append([int(word) for word in words])
    return limits
