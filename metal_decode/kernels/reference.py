"""The oracle: exact float32 arithmetic on weights that the `gguf` package dequantizes as they are needed.

It runs on the CPU everywhere, so that on a Mac it shares nothing with the GPU that it checks. Matrix
products go through NumPy, whose BLAS is about 50 times faster than MLX's CPU back end on Linux.
"""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.layers import AttentionSpec, Rope
from metal_decode.kernels.base import Kernels, Norm
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.matrix import Matrix, join
from metal_decode.kernels.state import KvCache


@dataclass(frozen=True)
class ExactMatrix:
    tensor: Tensor

    def __call__(self, x: mx.array) -> mx.array:
        values = np.array(x)
        with np.errstate(all="ignore"):  # Non-finite values are reported once, at the logits.
            return mx.array(np.concatenate([values @ band.dequantize().T for band in self.tensor.bands()], axis=1))

    def rows(self, ids: mx.array) -> mx.array:
        return mx.array(self.tensor.take(np.array(ids)).dequantize())


class ExactCache(KvCache):
    def attend(self, q: mx.array, kv: mx.array, at: Batch) -> mx.array:
        assert at.starts, "reference is never compiled"
        end = at.starts[0] + at.count
        self.storage[:, :, at.starts[0] : end] = kv
        keys, values = self.storage[0, :, None, :end], self.storage[1, :, None, :end]
        grouped = q.reshape(self.spec.kv_heads, -1, at.count, self.spec.head_size)
        scores = mx.where(at.mask(end), grouped @ keys.swapaxes(-1, -2) * self.spec.scale, -mx.inf)
        weights = mx.exp(scores - scores.max(axis=-1, keepdims=True))
        return (weights / weights.sum(axis=-1, keepdims=True) @ values).reshape(q.shape)


class ReferenceKernels(Kernels):
    """It takes none of `mx.fast`."""

    name = "reference"
    holds_weights = False

    def load(self, *tensors: Tensor) -> Matrix:
        return join([ExactMatrix(tensor) for tensor in tensors])

    def state(self, spec: AttentionSpec) -> ExactCache:
        return ExactCache(spec, self.cache_dtype)

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        return x * mx.rsqrt(mx.square(x).mean(axis=-1, keepdims=True) + norm.epsilon) * norm.weight

    def rope(self, x: mx.array, rope: Rope, at: Batch) -> mx.array:
        cos, sin = at.rotation(rope)
        a, b = mx.split(x, 2, axis=-1) if rope.halves else (x[..., 0::2], x[..., 1::2])
        return mx.stack([a * cos - b * sin, a * sin + b * cos], axis=-2 if rope.halves else -1).reshape(x.shape)
