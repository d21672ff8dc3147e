"""Resolves a `--kernels` value to a kernel set for this machine and model."""

import math
import pkgutil
from dataclasses import dataclass, replace

from metal_decode.engine import memory
from metal_decode.engine.autotune import first_run
from metal_decode.engine.autotune.result_cache import PassTimings, TuningResult
from metal_decode.errors import CheckError, InputError, SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels import CACHE_TYPES, NAMES, SETS, apple, cpu
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.cache_type import Q8_0
from metal_decode.kernels.metal import MetalKernels, launch
from metal_decode.kernels.metal.tuning import MATMULS
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.kernels.mlx_threads import claim_mlx
from metal_decode.utils.diagnostics import Notice

MAX_THREADS = 1024
_ANSWER_TOKENS = 128  # The sets are compared on llama-bench's default workload: a prompt of 512, and this many tokens.


@dataclass(frozen=True)
class KernelSelection:
    kernels: Kernels
    notices: tuple[Notice, ...] = ()  # Why the set is a fallback, or runs without some of its kernels.
    pass_timings: PassTimings | None = None  # Measured by autotuning, on a Mac.


def select_kernels(
    name: str,
    checkpoint: Checkpoint,
    threads: int | None,
    positions: int = 0,
    part: Checkpoint | None = None,
    cache_type: str = "f16",
) -> KernelSelection:
    """If a pipeline stage is given as `part`, only that stage must fit in memory."""
    claim_mlx()
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"the thread count is {threads}; give a number from 1 to {MAX_THREADS}")
    if name not in NAMES:
        raise InputError(f"there is no kernel set {name!r}; choose one of {', '.join(NAMES)}")
    if cache_type not in CACHE_TYPES:
        raise InputError(f"there is no KV cache type {cache_type!r}; choose one of {', '.join(CACHE_TYPES)}")
    if cache_type == Q8_0.name:
        Q8_0.require_fit(checkpoint)
    selection = _select(name, checkpoint, threads, positions, part or checkpoint, cache_type)
    return replace(selection, kernels=selection.kernels.with_cache_type(cache_type))


def _select(
    name: str, checkpoint: Checkpoint, threads: int | None, positions: int, part: Checkpoint, cache_type: str
) -> KernelSelection:
    if name == MetalKernels.name:
        return _forced_metal(checkpoint, positions, part, cache_type)
    if name != "auto":
        return KernelSelection(pkgutil.resolve_name(SETS[name]).create(threads))
    if apple.has_gpu():
        return _best_on_gpu(checkpoint, positions, part, cache_type)
    try:
        cpu.native()
    except SetupError as error:
        notice = Notice("slow_path", f"This run is on the slow path, mlx on the CPU: {error}.")
        return KernelSelection(MlxKernels(), (notice,))
    return KernelSelection(cpu.CpuKernels.create(threads))


def _forced_metal(checkpoint: Checkpoint, positions: int, part: Checkpoint, cache_type: str) -> KernelSelection:
    if not apple.has_gpu():
        raise SetupError("the metal kernels need an Apple GPU, and MLX finds none; use --kernels auto")
    memory.require_memory(part, MetalKernels().with_cache_type(cache_type), positions)
    result = first_run.load_or_tune(checkpoint, retry_failure=True, cache_type=cache_type)
    if result.failure:
        raise CheckError(f"cannot use --kernels metal: {result.failure}; use --kernels mlx")
    return _metal(result, part, positions, cache_type)


def _best_on_gpu(checkpoint: Checkpoint, positions: int, part: Checkpoint, cache_type: str) -> KernelSelection:
    if not any(tensor.type in launch.TYPES for group in checkpoint.matrices() for tensor in group):
        return _fallback("this model has no tensor of a type that the metal kernels read")
    mlx_kernels = MlxKernels().with_cache_type(cache_type)
    mlx_fits = memory.needed_bytes(part, mlx_kernels, positions) <= memory.available_bytes(mlx_kernels)
    if not mlx_fits:  # Refuse before autotuning, which takes a minute and memory of its own.
        memory.require_memory(part, MetalKernels().with_cache_type(cache_type), positions)
    result = first_run.load_or_tune(checkpoint, retry_failure=False, cache_type=cache_type)
    if result.failure:
        return _fallback(f"{result.failure}. --kernels metal tries again; please report this with `doctor --json`")
    ours, theirs = result.costs["metal"], result.costs.get("mlx", PassTimings())
    # The timings are of an empty KV cache. They miss that `mlx` writes a whole q8_0 cache out as floats in every step.
    reads_cache_in_place = cache_type == Q8_0.name and result.tuning.uses("attention")
    if mlx_fits and not reads_cache_in_place and _request_ms(theirs) < _request_ms(ours):
        steps = f"{ours.pass_ms[1]:.2f} ms a step against {theirs.pass_ms[1]:.2f}"
        prompts = f"{ours.prefill_ms:.0f} ms a prefill chunk against {theirs.prefill_ms:.0f}"
        return _fallback(f"metal is slower, at {steps}, and {prompts}", theirs)
    return _metal(result, part, positions, cache_type)


def _request_ms(timings: PassTimings) -> float:
    return (timings.prefill_ms or math.inf) + _ANSWER_TOKENS * timings.pass_ms.get(1, math.inf)


def _metal(result: TuningResult, part: Checkpoint, positions: int, cache_type: str) -> KernelSelection:
    kernels = MetalKernels(result.tuning).with_cache_type(cache_type)
    if memory.needed_bytes(part, kernels, positions) > memory.available_bytes(kernels):
        # A matmul that only lost its race is correct, and its fallback has no room to dequantize a matrix.
        kernels = MetalKernels(result.tuning.enabling(*(name for name in MATMULS if name not in result.failures)))
    notices = tuple(
        Notice("kernel_fallback", f"Running without the {name} kernel, which may be slower: {failure}.")
        for name, failure in result.failed_kernels.items()
    )
    return KernelSelection(kernels, notices, result.costs["metal"])


def _fallback(reason: str, timings: PassTimings | None = None) -> KernelSelection:
    notice = Notice("kernel_fallback", f"Using the mlx kernels and not metal: {reason}.")
    return KernelSelection(MlxKernels(), (notice,), timings)
