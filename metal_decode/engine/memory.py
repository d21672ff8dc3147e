"""Whether a model fits, told before anything large is allocated."""

from metal_decode import machine
from metal_decode.errors import SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels import apple
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.weights import all_groups, layer_groups


def _scratch_bytes(checkpoint: Checkpoint, kernels: Kernels, positions: int) -> int:
    """What one layer of the longest pass holds at once: its products twice over, its scores, and the set's own."""
    tokens, groups = min(positions, kernels.prefill_tokens), layer_groups(checkpoint, 0)
    products = 2 * tokens * sum(tensor.shape[0] for group in groups for tensor in group)
    scores = checkpoint.config.heads * tokens * positions * kernels.holds_scores
    return 4 * (products + scores) + max(kernels.scratch_bytes(tokens, *group) for group in groups)


def needed_bytes(checkpoint: Checkpoint, kernels: Kernels, positions: int) -> int:
    weights = sum(kernels.loaded_bytes(*group) for group in all_groups(checkpoint)) * kernels.holds_weights
    cache = checkpoint.config.cache_bytes(positions, kernels.cache_dtype.size)
    return weights + cache + _scratch_bytes(checkpoint, kernels, positions)


def available_bytes(kernels: Kernels) -> int:
    return apple.working_set_bytes() if kernels.device == "gpu" else machine.memory_bytes()


def require_memory(checkpoint: Checkpoint, kernels: Kernels, positions: int) -> None:
    if (needed := needed_bytes(checkpoint, kernels, positions)) > (there := available_bytes(kernels)):
        raise SetupError(
            f"{checkpoint.name} needs {needed / 1e9:.2f} GB on the {kernels.name} kernels, and this "
            f"{'GPU may use' if kernels.device == 'gpu' else 'machine has'} {there / 1e9:.2f} GB; "
            f"use a smaller model or quantization{', or fewer positions' if positions else ''}"
        )
