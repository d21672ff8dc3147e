"""Makes a checkpoint ready to run: selects the kernel set, checks that the model fits in memory, and loads it."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from metal_decode.engine import memory, selftest
from metal_decode.engine.autotune.result_cache import PassTimings
from metal_decode.engine.memory import require_memory
from metal_decode.engine.select_kernels import select_kernels
from metal_decode.engine.selftest.ops import check_operations
from metal_decode.errors import CheckError, InputError
from metal_decode.formats import zeros
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.cpu import CpuKernels
from metal_decode.model import Model
from metal_decode.utils.diagnostics import Check, Notice

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    checkpoint: Checkpoint
    model: Model
    notices: tuple[Notice, ...]
    pass_timings: PassTimings | None = None
    part: Checkpoint | None = None  # With pipeline parallelism, the stage that this process loaded.

    @property
    def stage_memory(self) -> list[tuple[Checkpoint, int]]:
        """Each pipeline stage's part of the model, and its machine's memory in bytes."""
        return [(self.checkpoint, memory.available_bytes(self.kernels))]

    def require_room(self, positions: int) -> None:
        for resident, available in self.stage_memory:
            require_memory(resident, self.kernels, positions, available=available)

    @property
    def kernels(self) -> Kernels:
        return self.model.kernels

    @property
    def kl_limit(self) -> float:
        """A q8_0 KV cache rounds to 8 bits, as the cpu kernels round their activations, so it has their limit."""
        return CpuKernels.kl_limit if self.kernels.cache_type.is_quantized else self.kernels.kl_limit

    @property
    def detail(self) -> str:
        """How the kernels run, and which layers they could not fuse."""
        layers = self.model.weights.layers
        counts = Counter(name for layer in layers for name in self.kernels.unfused(layer))
        unfused = (f"; {name} unfused in {count} of {len(layers)} layers" for name, count in counts.items())
        return self.kernels.detail + "".join(unfused)

    @property
    def description(self) -> str:
        kernels, detail = self.kernels, f" ({self.detail})" if self.detail else ""
        model = f"{self.checkpoint.name}{', synthetic weights' if self.checkpoint.synthetic else ''}"
        cache = "" if kernels.cache_type.name == "f16" else f"{kernels.cache_type.name} KV cache, "
        return f"{model}: {kernels.name} kernels{detail}, {cache}{kernels.device.upper()}, threads: {kernels.threads}"

    @property
    def streamed_bytes_per_token(self) -> int:
        """`weight_bytes_per_token`, with each matrix at the size that these kernels keep it in."""
        growth = ((self.kernels.loaded_bytes(t) - t.data.size) * share for t, share in self.checkpoint.step_matrices)
        return self.checkpoint.weight_bytes_per_token + int(sum(growth))

    def self_test(self, widths: Sequence[int] = ()) -> list[Check]:
        """Check each operation on the loaded weights, and a tiny model's decode steps, against `reference`."""
        if max(widths, default=1) > (limit := self.kernels.prefill_chunk) and self.checkpoint.tensor_map.window:
            raise InputError(f"a model with a window takes at most {limit} tokens in a pass here; lower --width")
        passes = tuple(dict.fromkeys([*self.kernels.checked_passes(self.checkpoint.tensor_map), *widths]))
        checks = check_operations(self.checkpoint, self.kernels, self.model.weights, passes, self.part)
        checks.append(selftest.check_steps(self.kernels, self.checkpoint))
        try:
            selftest.require_passed(self.kernels.name, checks)
        except CheckError as error:
            remedy = "try other --kernels, or download the model again"
            raise CheckError(f"{error}, so nothing was timed; {remedy}") from None
        return checks


def load(
    checkpoint: Checkpoint,
    kernels: str = "auto",
    threads: int | None = None,
    positions: int = 0,
    part: Checkpoint | None = None,
    cache_type: str = "f16",
) -> Engine:
    """`positions` is the sequence length that must fit in memory. With `part`, load only that pipeline stage."""
    selection, resident = select_kernels(kernels, checkpoint, threads, positions, part, cache_type), part or checkpoint
    require_memory(resident, selection.kernels, positions)
    zeros.require_downloaded(checkpoint)
    notices = (*selection.notices, *_notices(resident, selection.kernels, threads))
    return Engine(checkpoint, Model.load(resident, selection.kernels), notices, selection.pass_timings, part)


def load_alongside(first: Engine, checkpoint: Checkpoint, positions: int = 0) -> Engine:
    """Load a second model, such as a draft model, with the first one's device and type of KV cache."""
    kernels = first.kernels
    kernels.cache_type.require_fit(checkpoint)
    require_memory(checkpoint, kernels, positions, other_model=first.part or first.checkpoint)
    if kernels.device == "gpu":  # The second model's shapes need their own autotuning.
        name = "mlx" if kernels.name == "mlx" else "auto"
        return load(checkpoint, name, positions=positions, cache_type=kernels.cache_type.name)
    zeros.require_downloaded(checkpoint)
    # The models share one kernel set, because two thread pools would compete for the cores.
    return Engine(checkpoint, Model.load(checkpoint, kernels), tuple(_notices(checkpoint, kernels, None)))


def log_summary(engine: Engine) -> Engine:
    """Log the engine's description and notices. Commands that write no record call this."""
    _log.info("%s", engine.description)
    for notice in engine.notices:
        _log.warning("%s", notice.message)
    return engine


def _notices(checkpoint: Checkpoint, kernels: Kernels, threads: int | None) -> Iterator[Notice]:
    if threads not in (None, kernels.threads):
        yield Notice("ignored_option", f"The thread count has no effect on the {kernels.name} kernels, which use one.")
    if blank := zeros.blank_tensors(checkpoint):
        message = f"{len(blank)} of the tensors of {checkpoint.name} hold only zeros, the first being {blank[0]}."
        yield Notice("zero_tensors", f"{message} That is usual only in a merged model.")
    if requantized := [tensor for group in checkpoint.matrices() for tensor in kernels.requantizes(*group)]:
        types = ", ".join(sorted({tensor.type for tensor in requantized}))
        before, after = sum(tensor.data.size for tensor in requantized), kernels.loaded_bytes(*requantized)
        cause = f"The {kernels.name} kernels cannot read {types}, so {len(requantized)} of the tensors are requantized"
        sizes = f"they take {after / 1e6:,.1f} MB instead of {before / 1e6:,.1f}, and are slower in proportion"
        yield Notice("requantized", f"{cause} to 8 bits: {sizes}.")
