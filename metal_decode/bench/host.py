"""The machine: what it is, how fast it reads memory, and whether it was quiet."""

import json
import platform
import re
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import mlx.core as mx
import numpy as np
import psutil

from metal_decode import machine
from metal_decode.bench import macos
from metal_decode.catalog.openchat import CONFIG
from metal_decode.errors import SetupError
from metal_decode.kernels import apple
from metal_decode.kernels.cpu import CpuKernels
from metal_decode.results.record import Host, Notice

_READ_BYTES, _READS = 1 << 30, 8  # Far past any last-level cache.
_BUSY_CORES = 0.5
_SWAP_BYTES = 64 << 20
_VECTOR_FLAGS = ("avx", "avx2", "fma", "f16c", "avx512f")


def _proc(name: str, key: str) -> str | None:
    try:
        match = re.search(rf"^{key}\s*:\s*(.*)$", Path("/proc", name).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None


def vector_instructions() -> list[str]:
    """This x86 CPU's, by llama.cpp's names. Every 64-bit Arm build has NEON, so there the list is empty."""
    flags = (_proc("cpuinfo", "flags") or "").split()
    return [flag.upper().replace("512F", "512") for flag in _VECTOR_FLAGS if flag in flags]


def reset_peak_memory() -> None:
    """Forget what making or converting the model took. Only Linux can do so for the process as a whole."""
    mx.reset_peak_memory()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory_bytes(device: str) -> int:
    """On a CPU, resident memory, mapped weights included. On a GPU, what MLX allocated.

    macOS's resident size may leave GPU buffers out, and may count pages of the file that were only copied from.
    """
    if device == "gpu":
        return mx.get_peak_memory()
    if resident := _proc("self/status", "VmHWM"):
        return int(resident.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts it in bytes.


def fastest_s(run: Callable[[], object], times: int) -> float:
    durations = []
    for _ in range(times):
        start = time.perf_counter()
        run()
        durations.append(time.perf_counter() - start)
    return min(durations)


def read_gb_per_s(device: str, threads: int) -> float | None:
    """The best of several plain sums over a large buffer, on the device and threads that decode."""
    size = min(_READ_BYTES, machine.memory_bytes() // 8)
    read: Callable[[], object]
    if device == "gpu":
        values = mx.ones((size // 4,))
        mx.eval(values)
        read = lambda: mx.eval(values.sum())  # noqa: E731
    else:
        try:
            read = partial(CpuKernels(CONFIG, threads).read, np.ones(size, np.uint8))
        except SetupError:
            return None  # MLX's own CPU sum is too slow to say anything about memory.
    return size / fastest_s(read, _READS) / 1e9


def _commit() -> str | None:
    """Of the checkout that this code runs from, or of the git URL that it was installed from."""
    root = Path(machine.__file__).parent.parent
    if (root / ".git").exists():
        commit = macos.output_of("git", "-C", str(root), "rev-parse", "--short=12", "HEAD").decode().strip()
        changed = macos.output_of("git", "-C", str(root), "status", "--porcelain", "--", "metal_decode")
        return (commit + "-modified" * bool(changed)) or None
    origin = json.loads(metadata.distribution("metal-decode").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id", "")[:12] or None


def describe(device: str, threads: int) -> Host:
    chip = apple.chip() if apple.has_gpu() else _proc("cpuinfo", "model name") or platform.machine()
    release = f"macOS {version}" if (version := platform.mac_ver()[0]) else platform.system()
    versions = {name: metadata.version(name) for name in ("metal-decode", "mlx", "mlx-lm", "gguf", "numpy")}
    bandwidth = read_gb_per_s(device, threads)
    mx.clear_cache()
    return Host(
        chip=chip,
        system=f"{release} {platform.machine()}",
        cores=machine.cores(),
        memory_bytes=machine.memory_bytes(),
        read_gb_per_s=bandwidth,
        peak_gb_per_s=macos.peak_gb_per_s(chip, machine.cores()),
        versions=versions | {"python": platform.python_version()},
        commit=_commit(),
    )


def _swapped_bytes() -> int:
    swap = psutil.swap_memory()
    return swap.sin + swap.sout if psutil.LINUX else swap.used  # On macOS, sin counts plain file reads too.


class Watch:
    """Looks at the machine between measurements, while nothing of ours runs."""

    def __init__(self) -> None:
        self._swapped_bytes = _swapped_bytes()
        self._seen: dict[str, Notice] = {}

    @property
    def notices(self) -> list[Notice]:
        return list(self._seen.values())

    def look(self) -> None:
        self._seen |= {notice.code: notice for notice in self._conditions()}

    def _conditions(self) -> Iterator[Notice]:
        busy_cores = sum(psutil.cpu_percent(interval=0.3, percpu=True)) / 100
        # A desktop with many cores is never quite idle.
        if busy_cores > max(_BUSY_CORES, 0.12 * machine.cores()):
            yield Notice(
                "loaded_host",
                f"Other programs kept {busy_cores:.1f} cores busy, which can skew any verdict. Close them.",
            )
        if (swapped := _swapped_bytes() - self._swapped_bytes) > _SWAP_BYTES:
            yield Notice("swapping", f"The system swapped {swapped / 1e6:.0f} MB. Free some memory, and run again.")
        if apple.has_gpu():
            yield from macos.power_notices()
