"""The `metal` kernel set: fused kernels that read GGUF blocks directly. Other tensor types use MLX's kernels."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from metal_decode.formats import layers
from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.tensor_map import TensorMap
from metal_decode.kernels import apple, repack
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.kv_cache import KVCache
from metal_decode.kernels.matrix import Matrix, concat
from metal_decode.kernels.metal import attention, routing
from metal_decode.kernels.metal.block_matrix import (
    MATVEC_TOKENS,
    SHORT_MATMUL_TOKENS,
    BlockMatrix,
    block_parts,
    expert_matvec_tokens,
    matvec_blocks,
    uses_matmul,
)
from metal_decode.kernels.metal.gated_delta import gated_delta_update
from metal_decode.kernels.metal.launch import TYPES, Launcher, QuantBlocks
from metal_decode.kernels.metal.matmul import matmul
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.kernels.ops import QKV, Attention, DeltaNet, Layer, Mlp, Norm, OutProj, Route, Router

# MLX keeps ten command buffers in flight, of up to 50 million elements each. A dequantized matrix counts in the buffer
# that writes it and in the one that reads it, so five buffers' worth may be alive beside the latest matrix.
_BUFFERS_ALIVE, _BUFFER_ELEMENTS = 5, 50 << 20


def _gate_and_up(mlp: Mlp) -> list[BlockMatrix] | None:
    pair = block_parts(mlp.gate_up, 2)
    is_fusable = pair and pair[0].blocks.type_id == pair[1].blocks.type_id and (mlp.router or mlp.bias is None)
    return pair if is_fusable else None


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
        passes = n_tokens, min(n_tokens, SHORT_MATMUL_TOKENS)  # A prompt's last chunk may be short.
        size = sum(t.size for t in blocks if not all(uses_matmul(self.tuning, n, bool(t.shape[2:])) for n in passes))
        # `gather_matmul` waits for the GPU before it dequantizes experts, so no earlier layer's are still alive.
        in_flight = 0 if tensors[0].shape[2:] else _BUFFERS_ALIVE * min(size, _BUFFER_ELEMENTS)
        return (size + in_flight) * mx.float16.size

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor for tensor in tensors if not self._has_kernel(tensor) and repack.is_requantized(tensor)]

    def _fused_qkv(self, attn: Attention) -> list[QuantBlocks] | None:
        kernel = qkv_kernel(attn)
        parts = block_parts(attn.qkv, len(attn.spec.proj_dims)) if kernel and self.tuning.uses(kernel) else None
        return [part.blocks for part in parts] if parts else None

    def checked_passes(self, tensor_map: TensorMap) -> tuple[int, ...]:
        routed = [(mlp.gate_up.experts, mlp.router.top_k) for mlp in tensor_map.mlps if mlp.router]
        passes = {*super().checked_passes(tensor_map)}
        passes |= {count for sizes in routed if (count := expert_matvec_tokens(self.tuning, *sizes) + 1) > max(passes)}
        if self.tuning.uses("short matmul") != self.tuning.uses("long matmul"):
            passes.add(SHORT_MATMUL_TOKENS + 1)
        return tuple(sorted(passes, reverse=True))

    def unfused(self, layer: Layer) -> list[str]:
        projections = [layer.attention.o_proj, *(mlp.down for mlp in layer.mlp.branches)]
        fused = {
            "attention": not isinstance(layer.attention, layers.Attention) or self._fused_qkv(layer.attention),
            "SwiGLU": all(map(_gate_and_up, layer.mlp.branches)),
            "the residual": all(block_parts(proj.matrix, 1) for proj in projections),
        }
        return [name for name, is_fused in fused.items() if not is_fused]

    def fuses_residual(self, matrix: Matrix) -> bool:
        return isinstance(matrix, BlockMatrix)

    def out_proj_add(self, x: mx.array, proj: OutProj, residual: mx.array, route: Route | None = None) -> mx.array:
        matrix = proj.matrix
        if not (route and isinstance(matrix, BlockMatrix) and matrix.uses_matvec(x, route.experts)):
            return super().out_proj_add(x, proj, residual, route)
        if proj.norm:
            return residual + self.rms_norm(self._launch.expert_sum(x, route, matrix.blocks, proj.bias), proj.norm)
        return self._launch.expert_sum(x, route, matrix.blocks, proj.bias, residual)

    def norm_linear(self, x: mx.array, matrix: Matrix, norm: Norm) -> mx.array:
        blocks = matvec_blocks(matrix) if x.shape[0] <= MATVEC_TOKENS else None
        if not blocks or isinstance(matrix, repack.Dense):  # A matrix of floats alone may be large, and is left to MLX.
            return super().norm_linear(x, matrix, norm)
        return self._launch.norm_project(x, blocks, norm)

    def linear(self, x: mx.array, matrix: Matrix) -> mx.array:
        if isinstance(matrix, BlockMatrix) and not matrix.dequantizes(x):
            return matrix(x)  # The kernels compute in float32, so the input need not be scaled down.
        return super().linear(x, matrix)

    def gather_linear(self, x: mx.array, matrix: Matrix, experts: mx.array) -> mx.array:
        if isinstance(matrix, BlockMatrix) and not matrix.dequantizes(x, experts):
            return matrix.gather_matmul(x, experts)
        return super().gather_linear(x, matrix, experts)

    def linear_add(self, x: mx.array, matrix: Matrix, residual: mx.array) -> mx.array:
        if isinstance(matrix, BlockMatrix) and matrix.uses_matvec(x):
            return self._launch.project(x, matrix.blocks, residual=residual)
        return super().linear_add(x, matrix, residual)

    def route(self, x: mx.array, router: Router) -> Route:
        if not self.tuning.uses("routing"):
            return super().route(x, router)
        if x.shape[0] <= MATVEC_TOKENS and (blocks := matvec_blocks(router.matrix)):
            logits = self._launch.router_logits(x, blocks[0], router.norm)
        else:
            logits = self.norm_linear(x, router.matrix, router.norm)
        return routing.top_k(self._launch, logits, router)

    def shared_expert_gate(self, x: mx.array, matrix: Matrix, norm: Norm, hidden: mx.array) -> mx.array:
        if self.tuning.uses("shared_expert_gate") and (blocks := matvec_blocks(matrix)):
            return routing.shared_expert_gate(self._launch, x, blocks[0], norm, hidden)
        return super().shared_expert_gate(x, matrix, norm, hidden)

    def glu(self, x: mx.array, mlp: Mlp, route: Route | None = None) -> mx.array:
        pair, experts = _gate_and_up(mlp), route.experts if route else None
        if not pair or pair[0].dequantizes(x, experts):
            return super().glu(x, mlp, route)
        gate, up = (part.blocks for part in pair)
        if not pair[0].uses_matvec(x, experts):
            return matmul(self._launch, self.rms_norm(x, mlp.norm), gate, experts, glu=(mlp, up))
        if experts is None:
            return self._launch.swiglu(x, mlp, gate, up)
        return self._launch.expert_glu(x, mlp, experts, gate, up)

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
        projected = self._launch.norm_project(x, blocks, attn.norm)
        return attention.qk_norm_rope(self._launch.library, projected, attn, rotation, self.attention_dtype)
