"""The `metal` set: our fused kernels on the file's own blocks. Other types, and attention, stay MLX's."""

from dataclasses import replace
from typing import Any

import mlx.core as mx

from metal_decode.formats.checkpoint import Config, Tensor
from metal_decode.kernels import repack
from metal_decode.kernels.base import AttentionWeights, Matrices, Positions
from metal_decode.kernels.metal.launch import SHAPES, TYPES, Blocks, Launcher, Shape
from metal_decode.kernels.stock import MlxKernels

# A matvec reads the blocks once for each token. Writing a matrix out in float16 and reading it back
# moves as many bytes as eight such reads of Q4_K.
MATVEC_TOKENS = 8


def _fusable(x: mx.array, matrices: Matrices) -> bool:
    return x.shape[0] <= MATVEC_TOKENS and all(isinstance(matrix, Blocks) for matrix in matrices)


class MetalKernels(MlxKernels):
    name = "metal"

    def __init__(self, config: Config, shape: Shape = SHAPES[0]) -> None:
        super().__init__(config)
        self.shape = shape
        self._launch = Launcher(config, shape)

    @property
    def detail(self) -> str:
        return f"{self.shape.rows} rows x {self.shape.simdgroups} simdgroups, compiled step"

    def load(self, *tensors: Tensor) -> Matrices:
        if not any(tensor.type in TYPES for tensor in tensors):
            return super().load(*tensors)
        return [Blocks.of(t) if t.type in TYPES else repack.repack([t], self.dtype) for t in tensors]

    def loaded_bytes(self, *tensors: Tensor) -> int:
        repacked = super().loaded_bytes(*(tensor for tensor in tensors if tensor.type not in TYPES))
        return repacked + sum(tensor.data.size for tensor in tensors if tensor.type in TYPES)

    def scratch_bytes(self, count: int, *tensors: Tensor) -> int:
        return sum(t.size * self.dtype.size for t in tensors if t.type in TYPES) * (count > MATVEC_TOKENS)

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        return super().requantizes(*(tensor for tensor in tensors if tensor.type not in TYPES))

    def positions(self, start: Any, count: int, capacity: int) -> Positions:
        return replace(super().positions(start, count, capacity), rotation=self.rotation(start, count))

    def embed(self, tokens: mx.array, table: Matrices) -> mx.array:
        if isinstance(table[0], Blocks):
            return self._launch.dequantize(tokens, table[0], mx.float32)
        return super().embed(tokens, table)

    def product(self, x: mx.array, matrix: Any) -> mx.array:
        if not isinstance(matrix, Blocks):
            return super().product(x, matrix)
        if x.shape[0] <= MATVEC_TOKENS:
            return self._launch.project(x, matrix)
        # Waiting for x stops MLX from dequantizing later layers' matrices ahead of their turn.
        every_row: Any = mx.depends(mx.arange(matrix.height, dtype=mx.uint32), x)
        return super().product(x, repack.Matrix(self._launch.dequantize(every_row, matrix, self.dtype)))

    def project(self, x: mx.array, norm: mx.array, matrices: Matrices) -> mx.array:
        if _fusable(x, matrices):
            return self._launch.project(x, matrices[0], norm=norm)
        return super().project(x, norm, matrices)

    def project_add(self, x: mx.array, matrices: Matrices, residual: mx.array) -> mx.array:
        if _fusable(x, matrices):
            return self._launch.project(x, matrices[0], residual=residual)
        return super().project_add(x, matrices, residual)

    def swiglu(self, x: mx.array, norm: mx.array, gate_up: Matrices) -> mx.array:
        if _fusable(x, gate_up) and gate_up[0].type_id == gate_up[1].type_id:
            return self._launch.swiglu(x, norm, *gate_up)
        return super().swiglu(x, norm, gate_up)

    def qkv(self, x: mx.array, weights: AttentionWeights, at: Positions) -> tuple[mx.array, mx.array]:
        # A head's norm needs the whole head, which no one simdgroup has.
        if _fusable(x, weights.qkv) and weights.q_norm is None and at.rotation is not None:
            q, kv = self._launch.qkv(x, weights.norm, weights.qkv, weights.bias, at.rotation, self.cache_dtype)
            return q, kv
        return super().qkv(x, weights, at)
