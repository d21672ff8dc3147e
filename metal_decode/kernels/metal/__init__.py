"""The `metal` set: our fused kernels on the file's own blocks. Other types, and attention, stay MLX's."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from metal_decode.formats.checkpoint import Tensor
from metal_decode.kernels import apple, repack
from metal_decode.kernels.base import Attention, Ffn, Kernels, Layer, Norm
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.matrix import Joined, Matrix, join
from metal_decode.kernels.metal.launch import TYPES, Blocks, Launcher
from metal_decode.kernels.metal.tuning import Tuning, kind_of

MATVEC_TOKENS, TILE_TOKENS = 8, 64  # The most that each takes. Past that, MLX's matmul repays a matrix written out.


def _is_tiled(tuning: Tuning, count: int, kind: str) -> bool:
    return count <= TILE_TOKENS and tuning.of("project", kind).tiled


@dataclass(frozen=True)
class BlockMatrix:
    blocks: Blocks
    launch: Launcher

    def __call__(self, x: mx.array) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS:
            return self.launch.project(x, self.blocks)
        if _is_tiled(self.launch.tuning, x.shape[0], self.blocks.kind):
            return self.launch.tile(x, self.blocks)
        # Waiting for x stops MLX from dequantizing later layers' matrices ahead of their turn.
        (every_row,) = mx.depends([mx.arange(self.blocks.height, dtype=mx.uint32)], x)
        return repack.Dense(self.launch.dequantize(every_row, self.blocks, mx.float16))(x)

    def rows(self, ids: mx.array) -> mx.array:
        return self.launch.dequantize(ids, self.blocks, mx.float32)


def _blocks(matrix: Matrix, parts: int) -> list[Blocks] | None:
    """If the matrix is so many tensors, each in the file's blocks."""
    each = matrix.parts if isinstance(matrix, Joined) else (matrix,)
    found = [part.blocks for part in each if isinstance(part, BlockMatrix)]
    return found if len(found) == len(each) == parts else None


def _gate_and_up(ffn: Ffn) -> list[Blocks] | None:
    both = _blocks(ffn.gate_up, 2)
    return both if both and both[0].type_id == both[1].type_id else None


def _q_k_and_v(mixer: Attention) -> list[Blocks] | None:
    """A head's norm needs the whole head, which no one simdgroup has."""
    return None if mixer.head_norms else _blocks(mixer.qkv, 3)


class MetalKernels(Kernels):
    name = "metal"
    device = "gpu"
    cache_dtype = mx.float16
    compiles = True
    tolerance = 2e-2  # That of `mlx`, whose kernels it uses for other types.

    def __init__(self, tuning: Tuning | None = None, upload: Callable[[Tensor], Blocks] = Blocks.of) -> None:
        """Sets that differ only in tuning can share their weights through `upload`."""
        self.tuning = tuning or Tuning()
        self.detail = f"compiled step; {self.tuning.summary}"
        self._upload = upload
        self._launch = Launcher(self.tuning)
        apple.wire_memory()

    def load(self, *tensors: Tensor) -> Matrix:
        if not any(tensor.type in TYPES for tensor in tensors):
            return repack.load(tensors, mx.float16)
        return join([self._load_one(tensor) for tensor in tensors])

    def _load_one(self, tensor: Tensor) -> Matrix:
        if tensor.type in TYPES:
            return BlockMatrix(self._upload(tensor), self._launch)
        return repack.repack([tensor], mx.float16)

    def loaded_bytes(self, *tensors: Tensor) -> int:
        return sum(t.data.size if t.type in TYPES else repack.repacked_bytes(t, mx.float16) for t in tensors)

    def scratch_bytes(self, count: int, *tensors: Tensor) -> int:
        written = (t for t in tensors if t.type in TYPES and not _is_tiled(self.tuning, count, kind_of(t)))
        return sum(tensor.size * mx.float16.size for tensor in written) * (count > MATVEC_TOKENS)

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor for tensor in tensors if tensor.type not in TYPES and repack.is_requantized(tensor)]

    def unfused(self, layer: Layer) -> list[str]:
        fused = {"attention": _q_k_and_v(layer.mixer), "SwiGLU": _gate_and_up(layer.ffn)}
        fused["the residual"] = _blocks(layer.mixer_out, 1) and _blocks(layer.ffn.down, 1)
        return [name for name, blocks in fused.items() if not blocks]

    def adds_within(self, matrix: Matrix) -> bool:
        return isinstance(matrix, BlockMatrix)

    def project(self, x: mx.array, matrix: Matrix, norm: Norm) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS and isinstance(matrix, BlockMatrix):
            return self._launch.project(x, matrix.blocks, norm=norm)
        return super().project(x, matrix, norm)

    def project_add(self, x: mx.array, matrix: Matrix, residual: mx.array) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS and isinstance(matrix, BlockMatrix):
            return self._launch.project(x, matrix.blocks, residual=residual)
        return super().project_add(x, matrix, residual)

    def glu(self, x: mx.array, ffn: Ffn) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS and (blocks := _gate_and_up(ffn)):
            return self._launch.swiglu(x, ffn.norm, *blocks)
        return super().glu(x, ffn)

    def qkv(self, x: mx.array, mixer: Attention, at: Batch) -> tuple[mx.array, mx.array]:
        if x.shape[0] <= MATVEC_TOKENS and (blocks := _q_k_and_v(mixer)):
            q, kv = self._launch.qkv(x, mixer, blocks, at.rotation(mixer.spec.rope), self.cache_dtype)
            return q, kv
        return super().qkv(x, mixer, at)
