"""How many cores and how much memory this process may use."""

import math
import os
from pathlib import Path

import psutil


def _cgroup_numbers(name: str) -> list[int]:
    """A container's limit. There is none where the file is missing or says "max"."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []


def cores() -> int:
    """Physical cores: a second thread on a core only competes for its memory bandwidth."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := _cgroup_numbers("cpu.max"):
        limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *_cgroup_numbers("memory.max")])
