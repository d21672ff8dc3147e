"""Loads a model's weights: each tensor of the tensor map becomes a kernel set's matrix, or a float32 vector."""

from collections.abc import Mapping
from functools import partial
from typing import TypeAlias

import mlx.core as mx
import numpy as np

from metal_decode.formats import tensor_map
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.layers import Network
from metal_decode.formats.tensor_map import TensorGroup
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.matrix import Matrix
from metal_decode.utils import progress

Weights: TypeAlias = Network[Matrix, mx.array]


def load_vector(checkpoint: Checkpoint, group: TensorGroup) -> mx.array | None:
    """Concatenate a group's vectors. A missing optional vector is zeros. Return None if all of them are missing."""
    if not (tensors := {tensor.name: tensor for tensor in checkpoint.tensors_of(group)}):
        return None
    vectors = [tensors[r.name].dequantize() if r.name in tensors else np.zeros(r.shape, np.float32) for r in group.refs]
    return mx.array(np.concatenate(vectors, axis=-1))


def load_weights(
    checkpoint: Checkpoint, kernels: Kernels, loaded: Mapping[TensorGroup, Matrix] | None = None
) -> Weights:
    """`loaded` has the matrices whose tensors the checkpoint lacks, because it shares them with another model."""
    load = kernels.loader(checkpoint)
    with progress.task(f"Loading {checkpoint.name}", len(tensor_map.matrices(checkpoint.tensor_map))) as advance:

        def load_matrix(group: TensorGroup) -> Matrix:
            tensors = checkpoint.tensors_of(group)
            matrix = loaded[group] if loaded and not tensors else load(*tensors)
            advance(1)
            return matrix

        weights = tensor_map.filled(checkpoint.tensor_map, load_matrix, partial(load_vector, checkpoint))
    mx.clear_cache()  # Free the scratch buffers of repacking.
    return weights
