"""Estimates a model's memory (weights, KV cache and scratch) before it loads, and measures peak memory afterwards."""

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
from metal_decode.model.sequence import SNAPSHOTS, capacity_for
from metal_decode.utils import machine

# MLX's attention reads a q8_0 cache from a copy in floats, which takes two steps to make. A GPU frees each copy only
# when its command buffer ends, so this many layers' worth of float32 may be alive at once.
_CACHE_COPIES = 4


def _scratch_bytes(checkpoint: Checkpoint, layer: tensor_map.LayerMap, kernels: Kernels, positions: int) -> int:
    """A layer's temporary memory in a prefill chunk: 2 x its matmul outputs + attention scores + kernel scratch."""
    tokens, groups = min(positions, kernels.prefill_chunk), [*map(checkpoint.tensors_of, tensor_map.matrices(layer))]
    top_k = max(mlp.router.top_k if mlp.router else 1 for mlp in layer.mlp.branches)
    n_floats = 2 * tokens * sum(t.shape[-2] * min(t.experts, top_k) for group in groups for t in group)
    if kernels.materializes_scores and isinstance(spec := layer.attention.spec, AttentionSpec):
        n_keys = min(positions, kernels.swa_cache_size(spec) or positions)
        n_floats += tokens * spec.heads * n_keys
        if kernels.cache_type.is_quantized:
            n_floats += _CACHE_COPIES * 2 * spec.kv_heads * spec.head_dim * n_keys
    return 4 * n_floats + max(kernels.scratch_bytes(tokens, *group) for group in groups)


def _state_bytes(spec: Spec, kernels: Kernels, positions: int) -> int:
    """A layer's state and its snapshots. A recurrent state also keeps its value from before the latest pass."""
    if isinstance(spec, DeltaNetSpec):
        return (2 + SNAPSHOTS) * tensor_map.state_bytes(spec, positions, 0)
    ring_size = kernels.swa_cache_size(spec)
    one_copy = tensor_map.state_bytes(replace(spec, window=ring_size), positions, kernels.cache_type.bytes_per_value)
    return (1 + SNAPSHOTS) * one_copy if ring_size else one_copy


def sequence_bytes(checkpoint: Checkpoint, kernels: Kernels, positions: int) -> int:
    capacity = capacity_for(positions)
    return sum(_state_bytes(attn.spec, kernels, capacity) for attn in checkpoint.tensor_map.stateful_attention)


def needed_bytes(checkpoint: Checkpoint, kernels: Kernels, positions: int) -> int:
    resident = checkpoint.matrices() if kernels.keeps_weights_in_memory else []
    weights = sum(kernels.loaded_bytes(*group) for group in resident)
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
    """Raise a SetupError if the models do not fit. Pass `available`, in bytes, to check another machine."""
    needed = sum(needed_bytes(model, kernels, positions) for model in (checkpoint, other_model) if model)
    if needed > (available := available or available_bytes(kernels)):
        is_stage = len(checkpoint.tensor_map.layers) < checkpoint.config.layers and not checkpoint.tensor_map.nextn
        split = "add ranks" if is_stage else "split it over machines with mlx.launch and --distributed"
        split = "use --draft lookup" if checkpoint.tensor_map.nextn else split
        models = f"{checkpoint.name}, beside {other_model.name}," if other_model else checkpoint.name
        limit = f"{'that' if is_stage else 'this'} {'GPU may use' if kernels.device == 'gpu' else 'machine has'}"
        raise SetupError(
            f"{models} needs {needed / 1e9:.2f} GB on the {kernels.name} kernels, and {limit} {available / 1e9:.2f} GB;"
            f" use a smaller model or quantization{', or fewer positions' if positions else ''}, or {split}"
        )


def reset_peak() -> None:
    """Reset the peak resident memory, to leave out the bandwidth probe and model creation. Only Linux allows it."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: str) -> int:
    """Return the peak resident memory on a CPU, mapped weights included.

    On a GPU, return MLX's share plus the rest of the process's footprint. MLX records no peak for its buffer pool, so
    its share is the larger of its arrays' peak, and its present arrays and pool. macOS's resident size is no use there:
    it may leave GPU buffers out, and may count pages of the file that were only copied from.
    """
    if device == "gpu":
        held = mx.get_active_memory() + mx.get_cache_memory()
        return max(mx.get_peak_memory(), held) + max(apple.footprint_bytes() - held, 0)
    if resident := machine.proc_field("self/status", "VmHWM"):
        return int(resident.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts it in bytes.
