"""Finds the cores and memory that the machine, Slurm or a container grants to this process."""

import math
import os
import pathlib

import psutil

_CGROUPS = pathlib.Path("/sys/fs/cgroup")
_OWN_CGROUP = pathlib.Path("/proc/self/cgroup")


def cores() -> int:
    """Returns the fewest cores that the affinity mask, Slurm or a container's quota allows."""
    has_mask = hasattr(os, "sched_getaffinity")  # only on Linux
    limits = [len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1]
    from_slurm = _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE")
    if from_slurm:
        limits.append(from_slurm)
    for quota, period in _cgroup_limits("cpu.max"):
        limits.append(math.ceil(quota / period))
    version_1 = (_cgroup_limits(f"cpu.cfs_{name}_us", "cpu") for name in ("quota", "period"))
    for (quota,), (period,) in zip(*version_1, strict=True):
        limits += [math.ceil(quota / period)] if quota > 0 else []
    return min(limits)


def memory() -> tuple[int, str]:
    """Returns the lowest limit on memory in bytes, and words for a message that say who set it."""
    limits = [(psutil.virtual_memory().total, "this machine has")]
    cpus = _slurm("CPUS_ON_NODE") or _slurm("CPUS_PER_TASK") or 1
    megabytes = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cpus
    if megabytes:
        limits.append((megabytes * 2**20, "Slurm has granted it"))
    for (most,) in _cgroup_limits("memory.max") + _cgroup_limits("memory.limit_in_bytes", "memory"):
        limits.append((most, "its container allows"))
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space > 0:
            limits.append((address_space - process.memory_info().vms, "`ulimit -v` leaves"))
    return min(limits)


def memory_left() -> tuple[int, str]:
    """Like `memory`, but returns the bytes that this process can still allocate."""
    most, whose = memory()
    left = most - psutil.Process().memory_info().rss
    return min((left, whose), (psutil.virtual_memory().available, "this machine has"))


def _slurm(name: str) -> int:
    """Returns one of Slurm's limits, or zero if it is not set."""
    return int(os.environ.get(f"SLURM_{name}") or 0)


def _cgroup_limits(name: str, controller: str = "") -> list[list[int]]:
    """Reads the file `name` of our cgroup and of each above it. Returns the limits that are set.

    Version 1 of cgroups has a tree for each controller. Version 2 has one, with no name.
    """
    lines = _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.exists() else []
    entries = [line.split(":", 2) for line in lines]
    own = next((path[1:] for _, names, path in entries if controller in names.split(",")), "")
    limits = []
    for folder in (pathlib.Path(own), *pathlib.Path(own).parents):
        file = _CGROUPS / controller / folder / name
        words = file.read_text().split() if file.exists() else ["max"]
        if words[0] != "max":
            limits.append([int(word) for word in words])
    return limits
