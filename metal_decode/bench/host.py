"""The machine: what it is, how fast it reads memory, and how much of it we used."""

import json
import logging
import math
import platform
from importlib import metadata
from pathlib import Path

import mlx.core as mx
import numpy as np

from metal_decode.bench import macos
from metal_decode.engine import microbench
from metal_decode.errors import SetupError, first_line
from metal_decode.kernels import apple
from metal_decode.kernels.cpu import CpuKernels
from metal_decode.kernels.mlx_threads import claim_mlx
from metal_decode.results.record import Host
from metal_decode.utils import machine

_log = logging.getLogger(__name__)
_READ_BYTES = 1 << 30  # Far past any last-level cache.
_VECTOR_FLAGS = ("avx", "avx2", "fma", "f16c", "avx512f")


def vector_instructions() -> list[str]:
    """This x86 CPU's, by llama.cpp's names. Every 64-bit Arm build has NEON, so there the list is empty."""
    flags = (machine.proc("cpuinfo", "flags") or "").split()
    return [flag.upper().replace("512F", "512") for flag in _VECTOR_FLAGS if flag in flags]


def read_gb_per_s(device: str, threads: int) -> float:
    """Reading a large buffer again and again, on the device and threads that decode."""
    size = min(_READ_BYTES, machine.memory_bytes() // 8)
    if device == "gpu":
        side = math.isqrt(size // 4) // 128 * 128
        matrix, vector = mx.full((side, side), 1 / side), mx.ones((1, side))
        mx.eval(matrix, vector)
        return matrix.nbytes / microbench.chain_s([lambda x: x @ matrix.T], vector) / 1e9
    # MLX's own CPU operations are too slow to say anything about memory.
    kernels, data = CpuKernels(threads), np.ones(size, np.uint8)
    return size / microbench.seconds_each(lambda count: lambda: [kernels.read(data) for _ in range(count)]) / 1e9


def _probed(device: str, threads: int) -> float | None:
    try:
        return read_gb_per_s(device, threads)
    except (SetupError, MemoryError, RuntimeError) as error:
        _log.warning("The read bandwidth could not be measured: %s.", first_line(error))
        return None
    finally:
        mx.clear_cache()


def _commit() -> str | None:
    """Of the checkout that this code runs from, or of the git URL that it was installed from."""
    root = Path(machine.__file__).parent.parent
    if (root / ".git").exists():
        commit = macos.output_of("git", "-C", str(root), "rev-parse", "--short=12", "HEAD").decode().strip()
        changed = macos.output_of("git", "-C", str(root), "status", "--porcelain", "--", "metal_decode")
        return (commit + "-modified" * bool(changed)) or None
    origin = json.loads(metadata.distribution("metal-decode").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id", "")[:12] or None


def describe(device: str, *threads: int) -> Host:
    """Call it before loading a model: the probe takes a gigabyte."""
    claim_mlx()
    read = {count: _probed(device, count) for count in (set(threads) if device == "cpu" else [max(threads)])}
    chip = apple.chip() if apple.has_gpu() else machine.proc("cpuinfo", "model name") or platform.machine()
    release = f"macOS {version}" if (version := platform.mac_ver()[0]) else platform.system()
    versions = {name: metadata.version(name) for name in ("metal-decode", "mlx", "mlx-lm", "gguf", "numpy")}
    return Host(
        chip=chip,
        system=f"{release} {platform.machine()}",
        cores=machine.cores(),
        memory_bytes=machine.memory_bytes(),
        read_gb_per_s=read[max(threads)],
        read_by_threads=sorted((count, speed) for count, speed in read.items() if speed and len(read) > 1),
        peak_gb_per_s=macos.peak_gb_per_s(chip, machine.cores()),
        versions=versions | {"python": platform.python_version()},
        commit=_commit(),
    )
