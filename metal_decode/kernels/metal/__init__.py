"""The `metal` kernel set: fused kernels that read GGUF blocks directly. Other tensor types use MLX's kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

from metal_decode.formats import layers
from metal_decode.formats.checkpoint import Tensor
from metal_decode.kernels import apple, repack
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.kv_cache import KVCache
from metal_decode.kernels.matrix import ConcatMatrix, Matrix, concat
from metal_decode.kernels.metal import attention
from metal_decode.kernels.metal.gated_delta import gated_delta_update
from metal_decode.kernels.metal.launch import TYPES, Launcher, QuantBlocks
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.kernels.ops import QKV, Attention, DeltaNet, Layer, Mlp, Norm, OutProj, Route

# The most tokens for the matvec and tile kernels. With more, it is faster to dequantize the matrix for MLX's matmul.
MATVEC_TOKENS, TILE_TOKENS = 8, 64
# MLX keeps ten command buffers in flight, of up to 50 million elements each. A dequantized matrix counts in the buffer
# that writes it and in the one that reads it, so five buffers' worth may be alive beside the latest matrix.
_BUFFERS_ALIVE, _BUFFER_ELEMENTS = 5, 50 << 20


def _reads_per_token(n_assignments: int, experts: int) -> bool:
    """Whether to read an expert once for each token that chose it. Dequantizing all costs about 8 reads of each."""
    return n_assignments <= MATVEC_TOKENS * experts


def _is_tiled(tuning: Tuning, n_tokens: int) -> bool:
    return n_tokens <= TILE_TOKENS and tuning.uses("tile")


@dataclass(frozen=True)
class BlockMatrix:
    blocks: QuantBlocks
    launch: Launcher

    def __call__(self, x: mx.array) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS:
            return self.launch.project(x, self.blocks)
        if _is_tiled(self.launch.tuning, x.shape[0]):
            return self.launch.tile(x, self.blocks)
        return repack.Dense(self._dequantized(x))(x)

    def embed(self, ids: mx.array) -> mx.array:
        return self.launch.dequantize(ids, self.blocks, mx.float32)

    def gather_matmul(self, x: mx.array, experts: mx.array) -> mx.array:
        blocks = self.blocks
        if not _reads_per_token(experts.size, blocks.experts):
            mx.eval(x)  # MLX would otherwise encode several layers ahead, and hold all their experts dequantized.
            dense = repack.Dense(self._dequantized(x).reshape(-1, blocks.n_rows, blocks.n_cols))
            return dense.gather_matmul(x, experts)
        inputs = mx.broadcast_to(x, (*experts.shape, blocks.n_cols)).reshape(-1, 1, blocks.n_cols)
        top_1 = Route(experts.reshape(-1, 1), mx.ones((experts.size, 1)))
        return self.launch.expert_sum(inputs, top_1, blocks, bias=None).reshape(*experts.shape, -1)

    def _dequantized(self, x: mx.array) -> mx.array:
        # Waiting for x stops MLX from dequantizing later layers' matrices ahead of their turn.
        (every_row,) = mx.depends([mx.arange(self.blocks.experts * self.blocks.n_rows, dtype=mx.uint32)], x)
        return self.launch.dequantize(every_row, self.blocks, mx.float16)


def _blocks(matrix: Matrix, n_tensors: int) -> list[QuantBlocks] | None:
    """Return the blocks of the matrix's tensors, or None unless it is exactly `n_tensors` BlockMatrix parts."""
    parts = matrix.parts if isinstance(matrix, ConcatMatrix) else (matrix,)
    blocks = [part.blocks for part in parts if isinstance(part, BlockMatrix)]
    return blocks if len(blocks) == len(parts) == n_tensors else None


def _gate_and_up(mlp: Mlp) -> list[QuantBlocks] | None:
    pair = _blocks(mlp.gate_up, 2)
    return pair if pair and pair[0].type_id == pair[1].type_id and (mlp.router or mlp.bias is None) else None


def qkv_kernel(attn: layers.Attention[object, object]) -> str | None:
    """Name the fused kernel for this layer's Q, K and V. `qkv` cannot do QK-norm: no simdgroup has a whole head."""
    if not attn.q_norm:
        return "qkv" if attn.spec.is_plain_rope else None
    spec, epsilon = attn.spec, attn.q_norm.epsilon
    one_epsilon = (attn.k_norm or attn.q_norm).epsilon == (spec.value_epsilon or epsilon) == epsilon
    return "qk_norm_rope" if one_epsilon and attn.bias is None and spec.rope.neox and spec.head_dim >= 8 else None


class MetalKernels(Kernels):
    name = "metal"
    device = "gpu"
    attention_dtype = mx.float16
    compiles = True
    max_decode_batch = MATVEC_TOKENS
    tolerance = 2e-2  # Equal to the `mlx` set's, because other tensor types run on MLX's kernels.

    def __init__(self, tuning: Tuning | None = None, upload: Callable[[Tensor], QuantBlocks] = QuantBlocks.of) -> None:
        """Sets that differ only in tuning can share their weights through `upload`."""
        self.tuning = tuning or Tuning()
        self.detail = f"compiled step; {self.tuning.summary}"
        self._upload = upload
        self._launch = Launcher(self.tuning)
        self.uses_mlx_attention = not self.tuning.uses("attention")
        apple.wire_memory()

    def _has_kernel(self, tensor: Tensor) -> bool:
        return tensor.type in TYPES and not (tensor.shape[2:] and not self.tuning.uses("experts"))

    def load(self, *tensors: Tensor) -> Matrix:
        if not any(map(self._has_kernel, tensors)):
            return repack.load(tensors, mx.float16)
        return concat([self._load_one(tensor) for tensor in tensors])

    def _load_one(self, tensor: Tensor) -> Matrix:
        if self._has_kernel(tensor):
            return BlockMatrix(self._upload(tensor), self._launch)
        return repack.repack([tensor], mx.float16)

    def cache(self, spec: layers.AttentionSpec) -> KVCache:
        if self.uses_mlx_attention:
            return super().cache(spec)
        return attention.MetalKVCache(spec, self.cache_type, self.swa_cache_size(spec), self._launch.library)

    def loaded_bytes(self, *tensors: Tensor) -> int:
        return sum(t.data.size if self._has_kernel(t) else repack.repacked_bytes(t, mx.float16) for t in tensors)

    def scratch_bytes(self, n_tokens: int, *tensors: Tensor) -> int:
        blocks = filter(self._has_kernel, tensors) if n_tokens > MATVEC_TOKENS else ()
        size = sum(t.size for t in blocks if t.shape[2:] or not _is_tiled(self.tuning, n_tokens))
        # `gather_matmul` waits for the GPU before it dequantizes experts, so no earlier layer's are still alive.
        in_flight = 0 if tensors[0].shape[2:] else _BUFFERS_ALIVE * min(size, _BUFFER_ELEMENTS)
        return (size + in_flight) * mx.float16.size

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor for tensor in tensors if not self._has_kernel(tensor) and repack.is_requantized(tensor)]

    def _fused_qkv(self, attn: Attention) -> list[QuantBlocks] | None:
        kernel = qkv_kernel(attn)
        return _blocks(attn.qkv, len(attn.spec.proj_dims)) if kernel and self.tuning.uses(kernel) else None

    def unfused(self, layer: Layer) -> list[str]:
        projections = [layer.attention.o_proj, *(mlp.down for mlp in layer.mlp.branches)]
        fused = {
            "attention": not isinstance(layer.attention, layers.Attention) or self._fused_qkv(layer.attention),
            "SwiGLU": all(map(_gate_and_up, layer.mlp.branches)),
            "the residual": all(_blocks(proj.matrix, 1) for proj in projections),
        }
        return [name for name, is_fused in fused.items() if not is_fused]

    def fuses_residual(self, matrix: Matrix) -> bool:
        return isinstance(matrix, BlockMatrix)

    def out_proj_add(self, x: mx.array, proj: OutProj, residual: mx.array, route: Route | None = None) -> mx.array:
        matrix = proj.matrix
        if not (
            route and isinstance(matrix, BlockMatrix) and _reads_per_token(route.experts.size, matrix.blocks.experts)
        ):
            return super().out_proj_add(x, proj, residual, route)
        if proj.norm:
            return residual + self.rms_norm(self._launch.expert_sum(x, route, matrix.blocks, proj.bias), proj.norm)
        return self._launch.expert_sum(x, route, matrix.blocks, proj.bias, residual)

    def norm_linear(self, x: mx.array, matrix: Matrix, norm: Norm) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS and isinstance(matrix, BlockMatrix):
            return self._launch.norm_project(x, [matrix.blocks], norm)[0]
        return super().norm_linear(x, matrix, norm)

    def linear(self, x: mx.array, matrix: Matrix) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS and isinstance(matrix, BlockMatrix):
            return matrix(x)  # The kernel computes in float32, so the input need not be scaled down.
        return super().linear(x, matrix)

    def linear_add(self, x: mx.array, matrix: Matrix, residual: mx.array) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS and isinstance(matrix, BlockMatrix):
            return self._launch.project(x, matrix.blocks, residual=residual)
        return super().linear_add(x, matrix, residual)

    def glu(self, x: mx.array, mlp: Mlp, route: Route | None = None) -> mx.array:
        if blocks := _gate_and_up(mlp):
            if route and _reads_per_token(route.experts.size, blocks[0].experts):
                return self._launch.expert_glu(x, mlp, route.experts, *blocks)
            if not route and x.shape[0] <= MATVEC_TOKENS:
                return self._launch.swiglu(x, mlp, *blocks)
        return super().glu(x, mlp, route)

    def gated_delta_update(
        self, projected: mx.array, net: DeltaNet, before: Sequence[mx.array]
    ) -> tuple[mx.array, list[mx.array]]:
        if not self.tuning.uses("gated_delta"):
            return super().gated_delta_update(projected, net, before)
        return gated_delta_update(self._launch.library, projected, net, before)

    def qkv(self, x: mx.array, attn: Attention, batch: Batch) -> QKV:
        if x.shape[0] > MATVEC_TOKENS or not (blocks := self._fused_qkv(attn)):
            return super().qkv(x, attn, batch)
        rotation = batch.rotation(attn.spec.rope)
        if not attn.q_norm:
            return self._launch.qkv(x, attn, blocks, rotation, self.attention_dtype)
        projections = self._launch.norm_project(x, blocks, attn.norm)
        return attention.qk_norm_rope(self._launch.library, projections, attn, rotation, self.attention_dtype)
