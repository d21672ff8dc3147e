"""The `mlx` set: MLX's own kernels, on the file's integers repacked for `mx.quantized_matmul`."""

from itertools import groupby
from typing import Any

import mlx.core as mx

from metal_decode.formats.checkpoint import Config, Tensor
from metal_decode.kernels import apple, repack
from metal_decode.kernels.base import Forward, Kernels, Matrices, Positions

# What goes into the residual stream can pass float16's 65,504. Dividing the input by this and
# multiplying the output by it moves that limit to 4 million.
_HEADROOM = 64.0


class MlxKernels(Kernels):
    name = "mlx"
    tolerance = 2e-2  # Requantizing to 8 bits costs about 5e-3 of each product, and float16 about 1e-3.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.device = "gpu" if apple.has_gpu() else "cpu"
        # On a CPU, MLX's float16 is several times slower than its float32, and sums in float16.
        self.dtype = self.cache_dtype = mx.float16 if self.device == "gpu" else mx.float32
        self._periods = mx.array(1 / config.rope_frequencies)
        if self.device == "gpu":
            apple.wire_memory()

    @property
    def detail(self) -> str:
        return "float16, compiled step" if self.device == "gpu" else "float32"

    def load(self, *tensors: Tensor) -> Matrices:
        runs = groupby(tensors, lambda t: (repack.bits_of(t), str(repack.dtype_of(t, self.dtype))))
        return [repack.repack(list(run), self.dtype) for _, run in runs]

    def loaded_bytes(self, *tensors: Tensor) -> int:
        return sum(repack.repacked_bytes(tensor, self.dtype) for tensor in tensors)

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor for tensor in tensors if repack.is_requantized(tensor)]

    def compile(self, forward: Forward) -> Forward:
        if self.device != "gpu":
            return forward  # On a CPU, compiling runs g++ for seconds and gains nothing.
        # A fresh function, because MLX keeps each trace for as long as the function that it traced.
        compiled = mx.compile(lambda tokens, start, caches: forward(tokens, start, caches))
        return lambda tokens, start, caches: compiled(tokens, mx.array([start]), caches)

    def positions(self, start: Any, count: int, capacity: int) -> Positions:
        return Positions(start, count, mask=None if isinstance(start, int) else mx.arange(capacity) <= start)

    def embed(self, tokens: mx.array, table: Matrices) -> mx.array:
        return table[0].rows(tokens)

    def multiply(self, x: mx.array, matrices: Matrices) -> mx.array:
        products = [self.product(x, matrix) for matrix in matrices]
        return products[0] if len(products) == 1 else mx.concatenate(products, axis=1)

    def product(self, x: mx.array, matrix: Any) -> mx.array:
        return matrix.multiply(x)

    def project_add(self, x: mx.array, matrices: Matrices, residual: mx.array) -> mx.array:
        return residual + self.multiply(x / _HEADROOM, matrices).astype(mx.float32) * _HEADROOM

    def rms_norm(self, x: mx.array, weight: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, weight, self.config.norm_epsilon)

    def rope(self, x: mx.array, at: Positions) -> mx.array:
        size, adjacent = self.config.head_size, not self.config.rope_halves
        return mx.fast.rope(x, size, traditional=adjacent, base=None, scale=1.0, offset=at.start, freqs=self._periods)

    def attend(self, q: mx.array, kv: mx.array, cache: mx.array, at: Positions) -> tuple[mx.array, mx.array]:
        mask: mx.array | str | None
        if at.mask is None:
            end, mask = at.start + at.count, "causal" if at.count > 1 else None
            cache[:, :, at.start : end] = kv
        else:  # A compiled step cannot slice by its position, so it masks the whole cache.
            end, mask = cache.shape[2], at.mask
            cache = mx.slice_update(cache, kv, at.start, axes=(2,))
        # Slices are views. An integer index would be a gather, which copies.
        keys, values = cache[:1, :, :end], cache[1:, :, :end]
        scale = self.config.head_size**-0.5
        return mx.fast.scaled_dot_product_attention(q, keys, values, scale=scale, mask=mask), cache
