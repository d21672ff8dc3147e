"""Describes the host for a record: chip, memory, software versions and measured memory read bandwidth."""

import json
import logging
import math
import platform
from dataclasses import replace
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
from metal_decode.results import stats
from metal_decode.results.record import Host
from metal_decode.utils import machine

_log = logging.getLogger(__name__)
_READ_BYTES = 1 << 30  # Much larger than any last-level cache.
# Linux's name for each vector extension, and llama.cpp's.
_VECTOR_FLAGS = {
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimddp": "DOTPROD",
}


def vector_instructions() -> list[str]:
    """List the CPU's vector extensions that our `cpu` kernels use, by llama.cpp's names."""
    flags = (machine.proc_field("cpuinfo", "flags") or machine.proc_field("cpuinfo", "Features") or "").split()
    return [name for flag, name in _VECTOR_FLAGS.items() if flag in flags]


def read_gb_per_s(device: str, threads: int) -> float:
    """Measure memory bandwidth by reading a large buffer repeatedly, on the device and threads that decode."""
    size = min(_READ_BYTES, machine.memory_bytes() // 8)
    if device == "gpu":
        side = math.isqrt(size // 4) // 128 * 128
        matrix, vector = mx.full((side, side), 1 / side), mx.ones((1, side))
        mx.eval(matrix, vector)
        return matrix.nbytes / microbench.chain_s([lambda x: x @ matrix.T], vector) / 1e9
    # MLX's own CPU operations are too slow to say anything about memory.
    kernels, data = CpuKernels(threads), np.ones(size, np.uint8)
    return size / microbench.seconds_each(lambda count: lambda: [kernels.read(data) for _ in range(count)]) / 1e9


def _try_read_gb_per_s(device: str, threads: int) -> float | None:
    try:
        return read_gb_per_s(device, threads)
    except (SetupError, MemoryError, RuntimeError) as error:
        _log.warning("The read bandwidth could not be measured: %s.", first_line(error))
        return None
    finally:
        mx.clear_cache()


def _commit() -> str | None:
    """Return the commit of the checkout that this code runs from, or of the git URL that it was installed from."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists():
        commit = macos.output_of("git", "-C", str(root), "rev-parse", "--short=12", "HEAD").decode().strip()
        changed = macos.output_of("git", "-C", str(root), "status", "--porcelain", "--", "metal_decode")
        return f"{commit}-modified" if changed else commit or None
    origin = json.loads(metadata.distribution("metal-decode").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id", "")[:12] or None


def with_bandwidth_probe(host: Host, device: str, *threads: int) -> Host:
    """Measure the read bandwidth once more, and return the host with the mean and interval of all its probes.

    Call this only while no model is loaded: the probe allocates a gigabyte.
    """
    counts = sorted(set(threads)) if device == "cpu" else [max(threads)]
    probes = [*host.read_probes, *((n, rate) for n in counts if (rate := _try_read_gb_per_s(device, n)))]
    means = {n: stats.mean(rates) for n in counts if (rates := [rate for count, rate in probes if count == n])}
    most = means.get(max(threads))
    return replace(
        host,
        read_probes=probes,
        read_gb_per_s=most.value if most else None,
        read_interval=most.interval if most else None,
        read_by_threads=[(count, mean.value) for count, mean in means.items() if len(counts) > 1],
    )


def describe(device: str, *threads: int) -> Host:
    """Call this before loading a model, because it probes the bandwidth."""
    claim_mlx()
    chip = apple.chip() if apple.has_gpu() else machine.proc_field("cpuinfo", "model name") or platform.machine()
    release = f"macOS {version}" if (version := platform.mac_ver()[0]) else platform.system()
    versions = {name: metadata.version(name) for name in ("metal-decode", "mlx", "mlx-lm", "gguf", "numpy")}
    family = None if apple.has_gpu() else machine.proc_field("cpuinfo", "cpu family")
    host = Host(
        chip=chip,
        cpu_model=f"family {family}, model {machine.proc_field('cpuinfo', 'model')}" if family else None,
        system=f"{release} {platform.machine()}",
        cores=machine.cores(),
        memory_bytes=machine.memory_bytes(),
        peak_gb_per_s=macos.peak_gb_per_s(chip, machine.cores()),
        versions=versions | {"python": platform.python_version()},
        commit=_commit(),
    )
    return with_bandwidth_probe(host, device, *threads)
