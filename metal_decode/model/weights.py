"""A checkpoint's plan, filled with what a kernel set makes of its tensors."""

from typing import TypeAlias

import mlx.core as mx
import numpy as np

from metal_decode import progress
from metal_decode.formats import plan
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.layers import Network
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.matrix import Matrix

Weights: TypeAlias = Network[Matrix, mx.array]


def load_weights(checkpoint: Checkpoint, kernels: Kernels) -> Weights:
    def vector(group: plan.Group) -> mx.array | None:
        """An optional one that the file lacks is zeros, or nothing if it lacks the whole group."""
        if not (tensors := {tensor.name: tensor for tensor in checkpoint.tensors_of(group)}):
            return None
        found = ((slot, tensors.get(slot.name)) for slot in group.slots)
        return mx.array(
            np.concatenate([t.dequantize() if t else np.zeros(s.shape, np.float32) for s, t in found], axis=-1)
        )

    with progress.task(f"Loading {checkpoint.name}", len(plan.matrices(checkpoint.plan))) as advance:

        def matrix(group: plan.Group) -> Matrix:
            loaded = kernels.load(*checkpoint.tensors_of(group))
            advance(1)
            return loaded

        weights = plan.filled(checkpoint.plan, matrix, vector)
    mx.clear_cache()  # Repacking's scratch buffers.
    return weights
