"""The CPU cores and memory that this process may use, within any cgroup limits."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the numbers in the named files, for our cgroup and each ancestor. "max" and -1 mean no limit."""
    for line in _read_or_empty(_MEMBERSHIP).split():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue  # cgroup v1 has one tree per controller, and v2 has a single tree.
        cgroup = Path(group.lstrip("/"))
        for folder in (cgroup, *cgroup.parents):  # In a container, only the root folder exists.
            for tree in {controllers, controllers and controller}:
                words = [word for name in names for word in _read_or_empty(_CGROUPS / tree / folder / name).split()]
                if words and all(word.isdigit() and int(word) for word in words):
                    yield list(map(int, words))


def proc_field(name: str, key: str) -> str | None:
    match = re.search(rf"^{key}\s*:\s*(.*)$", _read_or_empty(Path("/proc", name)), re.MULTILINE)
    return match[1] if match else None


def cpus() -> list[int]:
    """Return the logical CPUs that this process may run on."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def cores() -> int:
    """Count usable physical cores: a second thread on a core only competes for its memory bandwidth."""
    quotas = _limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    granted = (math.ceil(quota[0] / quota[-1]) for quota in quotas)
    return min(psutil.cpu_count(logical=False) or len(cpus()), len(cpus()), *granted)


def memory_bytes() -> int:
    limits = _limits("memory", "memory.max", "memory.limit_in_bytes")
    # Not psutil.virtual_memory(), whose system call fails on some versions of macOS.
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit[0] for limit in limits)])
