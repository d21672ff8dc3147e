"""Which kernel set a `--kernels` value means on this machine."""

from dataclasses import dataclass
from functools import partial

from metal_decode import machine
from metal_decode.engine import memory, trial
from metal_decode.engine.selfcheck import Factory
from metal_decode.errors import CheckError, InputError, SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels import apple, cpu
from metal_decode.kernels.metal import MetalKernels, launch
from metal_decode.kernels.reference import ReferenceKernels
from metal_decode.kernels.stock import MlxKernels
from metal_decode.kernels.weights import all_groups
from metal_decode.results.record import Notice

NAMES = ("auto", "metal", "cpu", "mlx", "reference")
MAX_THREADS = 1024


@dataclass(frozen=True)
class Choice:
    factory: Factory
    fallback: Notice | None = None  # Why `auto` did not take our own kernels.


def choose(name: str, checkpoint: Checkpoint, threads: int | None, positions: int = 0) -> Choice:
    machine.claim_mlx()
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"the thread count is {threads}; give a number from 1 to {MAX_THREADS}")
    if name not in NAMES:
        raise InputError(f"there is no kernel set {name!r}; choose one of {', '.join(NAMES)}")
    if name == "reference":
        return Choice(ReferenceKernels)
    if name == "mlx":
        return Choice(MlxKernels)
    if name == "metal":
        return _forced_metal(checkpoint, positions)
    if name == "auto" and apple.has_gpu():
        return _best_on_gpu(checkpoint, positions)
    try:
        cpu.native()
    except SetupError as error:
        if name == "cpu":
            raise
        return Choice(MlxKernels, Notice("slow_path", f"This run is on the slow path, mlx on the CPU: {error}."))
    return Choice(partial(cpu.CpuKernels, threads=threads or machine.cores()))


def _forced_metal(checkpoint: Checkpoint, positions: int) -> Choice:
    if not apple.has_gpu():
        raise SetupError("the metal kernels need an Apple GPU, and MLX finds none; use --kernels auto")
    memory.require_memory(checkpoint, MetalKernels(checkpoint.config), positions)
    outcome = trial.outcome(checkpoint, retry_failure=True)
    if outcome.failure:
        raise CheckError(f"cannot use --kernels metal: {outcome.failure}; use --kernels mlx")
    return Choice(partial(MetalKernels, shape=outcome.shape))


def _best_on_gpu(checkpoint: Checkpoint, positions: int) -> Choice:
    if not any(tensor.type in launch.TYPES for group in all_groups(checkpoint) for tensor in group):
        return _fallback("this model has no tensor of a type that they cover")
    stock = MlxKernels(checkpoint.config)
    mlx_fits = memory.needed_bytes(checkpoint, stock, positions) <= memory.available_bytes(stock)
    if not mlx_fits:  # Before the trial, which takes a minute and memory of its own.
        memory.require_memory(checkpoint, MetalKernels(checkpoint.config), positions)
    outcome = trial.outcome(checkpoint, retry_failure=False)
    if outcome.failure:
        return _fallback(f"{outcome.failure}. --kernels metal tries again; please report this with `doctor --json`")
    if mlx_fits and outcome.mlx_ms < outcome.metal_ms:
        return _fallback(f"they lost the race, at {outcome.metal_ms:.2f} ms a step against {outcome.mlx_ms:.2f}")
    return Choice(partial(MetalKernels, shape=outcome.shape))


def _fallback(reason: str) -> Choice:
    return Choice(MlxKernels, Notice("kernel_fallback", f"Using the mlx kernels and not metal: {reason}."))
