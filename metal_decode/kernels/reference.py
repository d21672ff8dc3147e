"""The oracle: exact float32 arithmetic on weights that the `gguf` package dequantizes as they are needed.

It runs on the CPU everywhere, so that on a Mac it shares nothing with the GPU that it checks. Matrix
products go through NumPy, whose BLAS is about 50 times faster than MLX's CPU back end on Linux.
"""

import mlx.core as mx
import numpy as np

from metal_decode.formats.checkpoint import Tensor
from metal_decode.kernels.base import Kernels


class ReferenceKernels(Kernels):
    name = "reference"
    holds_weights = False

    def load(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tensors

    def embed(self, tokens: mx.array, table: tuple[Tensor, ...]) -> mx.array:
        return mx.array(table[0].take(np.array(tokens)).dequantize())

    def multiply(self, x: mx.array, matrices: tuple[Tensor, ...]) -> mx.array:
        values, products = np.array(x), []
        for tensor in matrices:
            with np.errstate(all="ignore"):  # Non-finite values are reported once, at the logits.
                products += [values @ band.dequantize().T for band in tensor.bands()]
        return mx.array(np.concatenate(products, axis=1))
