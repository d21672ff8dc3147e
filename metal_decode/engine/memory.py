"""Whether a model fits, told before anything large is allocated; and how much it took."""

import resource
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from metal_decode.errors import SetupError
from metal_decode.formats import tensor_map
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.layers import AttentionSpec, DeltaNetSpec, Spec
from metal_decode.kernels import apple
from metal_decode.kernels.base import Kernels
from metal_decode.model.sequence import SNAPSHOTS
from metal_decode.utils import machine


def _scratch_bytes(checkpoint: Checkpoint, layer: tensor_map.LayerMap, kernels: Kernels, positions: int) -> int:
    """What a layer of the longest pass holds at once: its products twice over, its scores, and the set's own."""
    tokens, groups = min(positions, kernels.prefill_chunk), [*map(checkpoint.tensors_of, tensor_map.matrices(layer))]
    used, spec = max(mlp.router.top_k if mlp.router else 1 for mlp in layer.mlp.branches), layer.attention.spec
    products = 2 * tokens * sum(t.shape[-2] * min(t.experts, used) for group in groups for t in group)
    scores = (
        spec.heads * min(positions, kernels.swa_cache_size(spec) or positions) if isinstance(spec, AttentionSpec) else 0
    )
    own = max(kernels.scratch_bytes(tokens, *group) for group in groups)
    return 4 * (products + tokens * scores * kernels.materializes_scores) + own


def _state_bytes(spec: Spec, kernels: Kernels, positions: int) -> int:
    """With its snapshots, and for a delta net what it was before the pass."""
    if isinstance(spec, DeltaNetSpec):
        return (2 + SNAPSHOTS) * tensor_map.state_bytes(spec, positions, 0)
    ring = kernels.swa_cache_size(spec)
    return (1 + SNAPSHOTS * bool(ring)) * tensor_map.state_bytes(
        replace(spec, window=ring), positions, kernels.cache_dtype.size
    )


def sequence_bytes(checkpoint: Checkpoint, kernels: Kernels, positions: int) -> int:
    return sum(_state_bytes(attn.spec, kernels, positions) for attn in checkpoint.tensor_map.stateful_attention)


def needed_bytes(checkpoint: Checkpoint, kernels: Kernels, positions: int) -> int:
    weights = sum(kernels.loaded_bytes(*group) for group in checkpoint.matrices()) * kernels.keeps_weights_in_memory
    scratch = max(_scratch_bytes(checkpoint, layer, kernels, positions) for layer in checkpoint.tensor_map.layers)
    return weights + scratch + sequence_bytes(checkpoint, kernels, positions)


def available_bytes(kernels: Kernels) -> int:
    return apple.working_set_bytes() if kernels.device == "gpu" else machine.memory_bytes()


def require_memory(
    checkpoint: Checkpoint,
    kernels: Kernels,
    positions: int,
    other_model: Checkpoint | None = None,
    available: int | None = None,
) -> None:
    """`available` is another machine's memory."""
    needed = sum(needed_bytes(each, kernels, positions) for each in (checkpoint, other_model) if each)
    if needed > (available := available or available_bytes(kernels)):
        is_stage = len(checkpoint.tensor_map.layers) < checkpoint.config.layers
        more = "add ranks" if is_stage else "split it over machines with mlx.launch and --distributed"
        raise SetupError(
            f"{checkpoint.name}{f', beside {other_model.name},' if other_model else ''} "
            f"needs {needed / 1e9:.2f} GB on the {kernels.name} kernels, and "
            f"{'that' if is_stage else 'this'} "
            f"{'GPU may use' if kernels.device == 'gpu' else 'machine has'} {available / 1e9:.2f} GB; "
            f"use a smaller model or quantization{', or fewer positions' if positions else ''}, or {more}"
        )


def reset_peak() -> None:
    """Forget the resident peak of the probe, and of making the model. Only Linux can."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: str) -> int:
    """On a CPU, resident memory, mapped weights included. On a GPU, what MLX allocated.

    macOS's resident size may leave GPU buffers out, and may count pages of the file that were only copied from.
    """
    if device == "gpu":
        return mx.get_peak_memory()
    if resident := machine.proc("self/status", "VmHWM"):
        return int(resident.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts it in bytes.
