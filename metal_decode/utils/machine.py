"""How many cores and how much memory this process may use."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for our cgroup and each one above it. "max" and -1 mean no limit."""
    for line in _words(_MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue  # Version 1 has a tree for each controller, and version 2 one for all.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):  # In a container, only the last of these exists.
            for tree in {controllers, controllers and controller}:
                words = [word for name in names for word in _words(_CGROUPS / tree / folder / name)]
                if words and all(word.isdigit() and int(word) for word in words):
                    yield list(map(int, words))


def proc(name: str, key: str) -> str | None:
    try:
        match = re.search(rf"^{key}\s*:\s*(.*)$", Path("/proc", name).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None


def cpus() -> list[int]:
    """The logical CPUs that this process may run on."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def cores() -> int:
    """Physical cores: a second thread on a core only competes for its memory bandwidth."""
    quotas = _limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    granted = (math.ceil(quota[0] / quota[-1]) for quota in quotas)
    return min(psutil.cpu_count(logical=False) or len(cpus()), len(cpus()), *granted)


def memory_bytes() -> int:
    limits = _limits("memory", "memory.max", "memory.limit_in_bytes")
    # Not psutil.virtual_memory(), whose system call fails on some versions of macOS.
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit[0] for limit in limits)])
