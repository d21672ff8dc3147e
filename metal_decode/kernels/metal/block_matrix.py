"""A matrix in the file's blocks, and which kernel multiplies it for each number of tokens."""

from dataclasses import dataclass

import mlx.core as mx

from metal_decode.kernels import repack
from metal_decode.kernels.matrix import ConcatMatrix, Matrix
from metal_decode.kernels.metal.launch import Launcher, QuantBlocks
from metal_decode.kernels.metal.matmul import matmul
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.kernels.ops import Route

MATVEC_TOKENS = 8  # The most tokens for the matvec kernels.
# The matmul is raced against its fallback once for passes up to this length, and once for longer ones. A long pass
# repays dequantizing the matrix, if MLX's matmul is faster than ours: on an M5 it uses the neural accelerators.
SHORT_MATMUL_TOKENS = 64
# The matvec kernels read an expert again for each token that chose it. They give way to the matmul at an average of
# 2 tokens for each expert, or to its fallback at 8, because dequantizing every expert costs about 8 reads of each.
_READS_BEFORE_MATMUL, _READS_BEFORE_DEQUANTIZING = 2, 8


def uses_matmul(tuning: Tuning, n_tokens: int, has_experts: bool) -> bool:
    """Whether a pass that is too long for the matvec kernels takes the fused matmul, and not its fallback."""
    dense = "short matmul" if n_tokens <= SHORT_MATMUL_TOKENS else "long matmul"
    return tuning.uses("expert matmul" if has_experts else dense)


def expert_matvec_tokens(tuning: Tuning, n_experts: int, top_k: int) -> int:
    """The most tokens for which the matvec kernels multiply by experts."""
    reads = _READS_BEFORE_MATMUL if tuning.uses("expert matmul") else _READS_BEFORE_DEQUANTIZING
    return max(MATVEC_TOKENS, reads * n_experts // top_k)


@dataclass(frozen=True)
class BlockMatrix:
    blocks: QuantBlocks
    launch: Launcher

    def __call__(self, x: mx.array) -> mx.array:
        if self.uses_matvec(x):
            return self.launch.project(x, self.blocks)
        if uses_matmul(self.launch.tuning, x.shape[0], has_experts=False):
            return matmul(self.launch, x, self.blocks)
        return repack.Dense(self._dequantized(x))(x)

    def embed(self, ids: mx.array) -> mx.array:
        return self.launch.dequantize(ids, self.blocks, mx.float32)

    def gather_matmul(self, x: mx.array, experts: mx.array) -> mx.array:
        blocks = self.blocks
        if self.uses_matvec(x, experts):
            inputs = mx.broadcast_to(x, (*experts.shape, blocks.n_cols)).reshape(-1, 1, blocks.n_cols)
            top_1 = Route(experts.reshape(-1, 1), mx.ones((experts.size, 1)))
            return self.launch.expert_sum(inputs, top_1, blocks, bias=None).reshape(*experts.shape, -1)
        if uses_matmul(self.launch.tuning, x.shape[0], has_experts=True):
            return matmul(self.launch, x, blocks, experts)
        mx.eval(x)  # MLX would otherwise encode several layers ahead, and hold all their experts dequantized.
        return repack.Dense(self._dequantized(x).reshape(-1, blocks.n_rows, blocks.n_cols)).gather_matmul(x, experts)

    def uses_matvec(self, x: mx.array, experts: mx.array | None = None) -> bool:
        if experts is None:
            return x.shape[0] <= MATVEC_TOKENS
        return x.shape[0] <= expert_matvec_tokens(self.launch.tuning, self.blocks.experts, experts.shape[1])

    def dequantizes(self, x: mx.array, experts: mx.array | None = None) -> bool:
        """Whether this product takes the fallback, which computes in float16. Our kernels keep `x` in float32."""
        return not (self.uses_matvec(x, experts) or uses_matmul(self.launch.tuning, x.shape[0], experts is not None))

    def _dequantized(self, x: mx.array) -> mx.array:
        # Waiting for x stops MLX from dequantizing later layers' matrices ahead of their turn.
        (every_row,) = mx.depends([mx.arange(self.blocks.experts * self.blocks.n_rows, dtype=mx.uint32)], x)
        return self.launch.dequantize(every_row, self.blocks, mx.float16)


def _parts(matrix: Matrix) -> tuple[Matrix, ...]:
    return matrix.parts if isinstance(matrix, ConcatMatrix) else (matrix,)


def block_parts(matrix: Matrix, n_tensors: int) -> list[BlockMatrix] | None:
    """Return the matrix's parts, or None unless it is exactly `n_tensors` of BlockMatrix."""
    parts = [part for part in _parts(matrix) if isinstance(part, BlockMatrix)]
    return parts if len(parts) == len(_parts(matrix)) == n_tensors else None


def matvec_blocks(matrix: Matrix) -> list[QuantBlocks] | None:
    """Return each of the matrix's parts as the matvec kernels read it, floats too, or None if they cannot read one."""
    found = []
    for part in _parts(matrix):
        if isinstance(part, BlockMatrix):
            found.append(part.blocks)
        elif isinstance(part, repack.Dense) and (floats := QuantBlocks.of_floats(part.weight)):
            found.append(floats)
        else:
            return None
    return found
