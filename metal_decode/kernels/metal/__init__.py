"""The `metal` set: our fused kernels on the file's own blocks. Other types, and attention, stay MLX's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

from metal_decode.formats import layers
from metal_decode.formats.checkpoint import Tensor
from metal_decode.kernels import apple, repack
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.matrix import ConcatMatrix, Matrix, concat
from metal_decode.kernels.metal import attention
from metal_decode.kernels.metal.launch import TYPES, Launcher, QuantBlocks
from metal_decode.kernels.metal.tuning import Tuning, kind_of
from metal_decode.kernels.ops import QKV, Attention, DeltaNet, Layer, Mlp, Norm, OutProj, Route

MATVEC_TOKENS, TILE_TOKENS = 8, 64  # The most that each takes. Past that, MLX's matmul repays a matrix written out.


def _is_routed(places: int, experts: int) -> bool:
    """Whether to read an expert once for each token that chose it. Writing all out moves the bytes of eight reads."""
    return places <= MATVEC_TOKENS * experts


def _is_tiled(tuning: Tuning, count: int, kind: str) -> bool:
    return count <= TILE_TOKENS and tuning.of("project", kind).tiled


@dataclass(frozen=True)
class BlockMatrix:
    blocks: QuantBlocks
    launch: Launcher

    def __call__(self, x: mx.array) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS:
            return self.launch.project(x, self.blocks)
        if _is_tiled(self.launch.tuning, x.shape[0], self.blocks.kind):
            return self.launch.tile(x, self.blocks)
        return repack.Dense(self._dequantized(x))(x)

    def embed(self, ids: mx.array) -> mx.array:
        return self.launch.dequantize(ids, self.blocks, mx.float32)

    def gather_matmul(self, x: mx.array, experts: mx.array) -> mx.array:
        blocks = self.blocks
        if not _is_routed(experts.size, blocks.experts):
            mx.eval(x)  # MLX would otherwise encode several layers ahead, and hold all their stacks at once.
            return repack.Dense(self._dequantized(x).reshape(-1, blocks.n_rows, blocks.n_cols)).gather_matmul(
                x, experts
            )
        each = mx.broadcast_to(x, (*experts.shape, blocks.n_cols)).reshape(-1, 1, blocks.n_cols)
        alone = Route(experts.reshape(-1, 1), mx.ones((experts.size, 1)))
        return self.launch.expert_sum(each, alone, blocks).reshape(*experts.shape, -1)

    def _dequantized(self, x: mx.array) -> mx.array:
        # Waiting for x stops MLX from dequantizing later layers' matrices ahead of their turn.
        (every_row,) = mx.depends([mx.arange(self.blocks.experts * self.blocks.n_rows, dtype=mx.uint32)], x)
        return self.launch.dequantize(every_row, self.blocks, mx.float16)


def _blocks(matrix: Matrix, parts: int) -> list[QuantBlocks] | None:
    """If the matrix is so many tensors, each in the file's blocks."""
    each = matrix.parts if isinstance(matrix, ConcatMatrix) else (matrix,)
    found = [part.blocks for part in each if isinstance(part, BlockMatrix)]
    return found if len(found) == len(each) == parts else None


def _gate_and_up(mlp: Mlp) -> list[QuantBlocks] | None:
    both = _blocks(mlp.gate_up, 2)
    return both if both and both[0].type_id == both[1].type_id and (mlp.router or mlp.bias is None) else None


def attention_kernel(attn: layers.Attention[object, object]) -> str | None:
    """The one that fits. A head's norm needs the whole head, which no simdgroup of `qkv` has."""
    if not attn.q_norm:
        return "qkv" if attn.spec.is_plain_rope else None
    spec, epsilon = attn.spec, attn.q_norm.epsilon
    one_epsilon = (attn.k_norm or attn.q_norm).epsilon == (spec.value_epsilon or epsilon) == epsilon
    return "qk_norm_rope" if one_epsilon and attn.bias is None and spec.rope.neox and spec.head_dim >= 8 else None


class MetalKernels(Kernels):
    name = "metal"
    device = "gpu"
    cache_dtype = mx.float16
    compiles = True
    tolerance = 2e-2  # That of `mlx`, whose kernels it uses for other types.

    def __init__(self, tuning: Tuning | None = None, upload: Callable[[Tensor], QuantBlocks] = QuantBlocks.of) -> None:
        """Sets that differ only in tuning can share their weights through `upload`."""
        self.tuning = tuning or Tuning()
        self.detail = f"compiled step; {self.tuning.summary}"
        self._upload = upload
        self._launch = Launcher(self.tuning)
        apple.wire_memory()

    def _keeps(self, tensor: Tensor) -> bool:
        """In the file's blocks."""
        return tensor.type in TYPES and not (tensor.shape[2:] and "experts" in self.tuning.disabled)

    def load(self, *tensors: Tensor) -> Matrix:
        if not any(map(self._keeps, tensors)):
            return repack.load(tensors, mx.float16)
        return concat([self._load_one(tensor) for tensor in tensors])

    def _load_one(self, tensor: Tensor) -> Matrix:
        if self._keeps(tensor):
            return BlockMatrix(self._upload(tensor), self._launch)
        return repack.repack([tensor], mx.float16)

    def loaded_bytes(self, *tensors: Tensor) -> int:
        return sum(t.data.size if self._keeps(t) else repack.repacked_bytes(t, mx.float16) for t in tensors)

    def scratch_bytes(self, count: int, *tensors: Tensor) -> int:
        written = (
            t for t in tensors if self._keeps(t) and (t.shape[2:] or not _is_tiled(self.tuning, count, kind_of(t)))
        )
        return sum(tensor.size * mx.float16.size for tensor in written) * (count > MATVEC_TOKENS)

    def requantizes(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor for tensor in tensors if not self._keeps(tensor) and repack.is_requantized(tensor)]

    def _fused_qkv(self, attn: Attention) -> list[QuantBlocks] | None:
        kernel = attention_kernel(attn)
        return _blocks(attn.qkv, len(attn.spec.proj_dims)) if kernel and kernel not in self.tuning.disabled else None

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
        if not (route and isinstance(matrix, BlockMatrix) and _is_routed(route.experts.size, matrix.blocks.experts)):
            return super().out_proj_add(x, proj, residual, route)
        if proj.norm:
            return residual + self.rms_norm(self._launch.expert_sum(x, route, matrix.blocks, proj.bias), proj.norm)
        return self._launch.expert_sum(x, route, matrix.blocks, proj.bias, residual)

    def norm_linear(self, x: mx.array, matrix: Matrix, norm: Norm) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS and isinstance(matrix, BlockMatrix):
            return self._launch.project(x, matrix.blocks, norm=norm)
        return super().norm_linear(x, matrix, norm)

    def linear(self, x: mx.array, matrix: Matrix) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS and isinstance(matrix, BlockMatrix):
            return matrix(x)  # In float32, so it needs no headroom.
        return super().linear(x, matrix)

    def linear_add(self, x: mx.array, matrix: Matrix, residual: mx.array) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS and isinstance(matrix, BlockMatrix):
            return self._launch.project(x, matrix.blocks, residual=residual)
        return super().linear_add(x, matrix, residual)

    def glu(self, x: mx.array, mlp: Mlp, route: Route | None = None) -> mx.array:
        if blocks := _gate_and_up(mlp):
            if route and _is_routed(route.experts.size, blocks[0].experts):
                return self._launch.expert_glu(x, mlp, route.experts, *blocks)
            if not route and x.shape[0] <= MATVEC_TOKENS:
                return self._launch.swiglu(x, mlp, *blocks)
        return super().glu(x, mlp, route)

    def gated_delta_update(
        self, projected: mx.array, net: DeltaNet, before: Sequence[mx.array]
    ) -> tuple[mx.array, list[mx.array]]:
        if "gated_delta" in self.tuning.disabled:
            return super().gated_delta_update(projected, net, before)
        return attention.gated_delta_update(self._launch.library, projected, net, before)

    def qkv(self, x: mx.array, attn: Attention, batch: Batch) -> QKV:
        if x.shape[0] > MATVEC_TOKENS or not (blocks := self._fused_qkv(attn)):
            return super().qkv(x, attn, batch)
        rotation = batch.rotation(attn.spec.rope)
        if not attn.q_norm:
            return QKV(*self._launch.qkv(x, attn, blocks, rotation, self.cache_dtype))
        parts = [self._launch.project(x, each, norm=attn.norm) for each in blocks]
        return attention.qk_norm_rope(self._launch.library, parts, attn, rotation, self.cache_dtype)
