"""Which kernel set a `--kernels` value means on this machine."""

import math
import pkgutil
from dataclasses import dataclass

from metal_decode.engine import memory
from metal_decode.engine.autotune import first_run
from metal_decode.errors import CheckError, InputError, SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels import NAMES, SETS, apple, cpu
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.metal import MetalKernels, launch
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.kernels.mlx_threads import claim_mlx
from metal_decode.utils.diagnostics import Notice

MAX_THREADS = 1024


@dataclass(frozen=True)
class KernelSelection:
    kernels: Kernels
    notices: tuple[Notice, ...] = ()  # Why our own kernels, or some of them, do not run.
    costs: first_run.PassTimings | None = None  # What a Mac's trial found for them.


def select_kernels(
    name: str, checkpoint: Checkpoint, threads: int | None, positions: int = 0, part: Checkpoint | None = None
) -> KernelSelection:
    """Only `part` must fit in memory, if there is one."""
    claim_mlx()
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"the thread count is {threads}; give a number from 1 to {MAX_THREADS}")
    if name not in NAMES:
        raise InputError(f"there is no kernel set {name!r}; choose one of {', '.join(NAMES)}")
    if name == MetalKernels.name:
        return _forced_metal(checkpoint, positions, part or checkpoint)
    if name != "auto":
        return KernelSelection(pkgutil.resolve_name(SETS[name]).create(threads))
    if apple.has_gpu():
        return _best_on_gpu(checkpoint, positions, part or checkpoint)
    try:
        cpu.native()
    except SetupError as error:
        return KernelSelection(
            MlxKernels(), (Notice("slow_path", f"This run is on the slow path, mlx on the CPU: {error}."),)
        )
    return KernelSelection(cpu.CpuKernels.create(threads))


def _forced_metal(checkpoint: Checkpoint, positions: int, held: Checkpoint) -> KernelSelection:
    if not apple.has_gpu():
        raise SetupError("the metal kernels need an Apple GPU, and MLX finds none; use --kernels auto")
    memory.require_memory(held, MetalKernels(), positions)
    outcome = first_run.load_or_tune(checkpoint, retry_failure=True)
    if outcome.failure:
        raise CheckError(f"cannot use --kernels metal: {outcome.failure}; use --kernels mlx")
    return _metal(outcome)


def _best_on_gpu(checkpoint: Checkpoint, positions: int, held: Checkpoint) -> KernelSelection:
    if not any(tensor.type in launch.TYPES for group in checkpoint.matrices() for tensor in group):
        return _fallback("this model has no tensor of a type that they cover")
    stock = MlxKernels()
    mlx_fits = memory.needed_bytes(held, stock, positions) <= memory.available_bytes(stock)
    if not mlx_fits:  # Before the trial, which takes a minute and memory of its own.
        memory.require_memory(held, MetalKernels(), positions)
    outcome = first_run.load_or_tune(checkpoint, retry_failure=False)
    if outcome.failure:
        return _fallback(f"{outcome.failure}. --kernels metal tries again; please report this with `doctor --json`")
    metal_ms, mlx_ms = (
        outcome.costs.get(name, first_run.PassTimings()).pass_ms.get(1, math.inf) for name in ("metal", "mlx")
    )
    if mlx_fits and mlx_ms < metal_ms:
        return _fallback(f"they lost the race, at {metal_ms:.2f} ms a step against {mlx_ms:.2f}", outcome.costs["mlx"])
    return _metal(outcome)


def _metal(outcome: first_run.TuningResult) -> KernelSelection:
    lost = (
        Notice("kernel_fallback", f"Running without the {name} kernel, which may be slower: {how}.")
        for name, how in outcome.failed_kernels.items()
    )
    return KernelSelection(MetalKernels(outcome.tuning), tuple(lost), outcome.costs["metal"])


def _fallback(reason: str, costs: first_run.PassTimings | None = None) -> KernelSelection:
    return KernelSelection(
        MlxKernels(), (Notice("kernel_fallback", f"Using the mlx kernels and not metal: {reason}."),), costs
    )
