"""The `metal` set: our fused kernels on the file's own blocks. Other types, and attention, stay MLX's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

from metal_decode.formats import layers
from metal_decode.formats.checkpoint import Tensor
from metal_decode.kernels import apple, repack
from metal_decode.kernels.base import Attention, DeltaNet, End, Ffn, Heads, Kernels, Layer, Norm, Route
from metal_decode.kernels.batch import Batch
from metal_decode.kernels.matrix import Joined, Matrix, join
from metal_decode.kernels.metal import mixers
from metal_decode.kernels.metal.launch import TYPES, Blocks, Launcher
from metal_decode.kernels.metal.tuning import Tuning, kind_of

MATVEC_TOKENS, TILE_TOKENS = 8, 64  # The most that each takes. Past that, MLX's matmul repays a matrix written out.


def _is_routed(places: int, experts: int) -> bool:
    """Whether to read an expert once for each token that chose it. Writing all out moves the bytes of eight reads."""
    return places <= MATVEC_TOKENS * experts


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
        return repack.Dense(self._written_out(x))(x)

    def rows(self, ids: mx.array) -> mx.array:
        return self.launch.dequantize(ids, self.blocks, mx.float32)

    def chosen(self, x: mx.array, experts: mx.array) -> mx.array:
        blocks = self.blocks
        if not _is_routed(experts.size, blocks.experts):
            mx.eval(x)  # MLX would otherwise encode several layers ahead, and hold all their stacks at once.
            return repack.Dense(self._written_out(x).reshape(-1, blocks.height, blocks.width)).chosen(x, experts)
        each = mx.broadcast_to(x, (*experts.shape, blocks.width)).reshape(-1, 1, blocks.width)
        alone = Route(experts.reshape(-1, 1), mx.ones((experts.size, 1)))
        return self.launch.expert_sum(each, alone, blocks).reshape(*experts.shape, -1)

    def _written_out(self, x: mx.array) -> mx.array:
        # Waiting for x stops MLX from dequantizing later layers' matrices ahead of their turn.
        (every_row,) = mx.depends([mx.arange(self.blocks.experts * self.blocks.height, dtype=mx.uint32)], x)
        return self.launch.dequantize(every_row, self.blocks, mx.float16)


def _blocks(matrix: Matrix, parts: int) -> list[Blocks] | None:
    """If the matrix is so many tensors, each in the file's blocks."""
    each = matrix.parts if isinstance(matrix, Joined) else (matrix,)
    found = [part.blocks for part in each if isinstance(part, BlockMatrix)]
    return found if len(found) == len(each) == parts else None


def _gate_and_up(ffn: Ffn) -> list[Blocks] | None:
    both = _blocks(ffn.gate_up, 2)
    return both if both and both[0].type_id == both[1].type_id and (ffn.router or ffn.bias is None) else None


def attention_kernel(mixer: layers.Attention[object, object]) -> str | None:
    """The one that fits. A head's norm needs the whole head, which no simdgroup of `qkv` has."""
    if not mixer.q_norm:
        return "qkv" if mixer.spec.is_llamas else None
    spec, epsilon = mixer.spec, mixer.q_norm.epsilon
    one_epsilon = (mixer.k_norm or mixer.q_norm).epsilon == (spec.value_epsilon or epsilon) == epsilon
    return "heads" if one_epsilon and mixer.bias is None and spec.rope.halves and spec.head_size >= 8 else None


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

    def _keeps(self, tensor: Tensor) -> bool:
        """In the file's blocks."""
        return tensor.type in TYPES and not (tensor.shape[2:] and "experts" in self.tuning.off)

    def load(self, *tensors: Tensor) -> Matrix:
        if not any(map(self._keeps, tensors)):
            return repack.load(tensors, mx.float16)
        return join([self._load_one(tensor) for tensor in tensors])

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

    def _fused_qkv(self, mixer: Attention) -> list[Blocks] | None:
        kernel = attention_kernel(mixer)
        return _blocks(mixer.qkv, len(mixer.spec.heights)) if kernel and kernel not in self.tuning.off else None

    def unfused(self, layer: Layer) -> list[str]:
        ends = [layer.mixer_out, *(ffn.down for ffn in layer.ffns)]
        fused = {
            "attention": not isinstance(layer.mixer, layers.Attention) or self._fused_qkv(layer.mixer),
            "SwiGLU": all(map(_gate_and_up, layer.ffns)),
            "the residual": all(_blocks(end.matrix, 1) for end in ends),
        }
        return [name for name, is_fused in fused.items() if not is_fused]

    def adds_within(self, matrix: Matrix) -> bool:
        return isinstance(matrix, BlockMatrix)

    def join(self, x: mx.array, end: End, residual: mx.array, route: Route | None = None) -> mx.array:
        matrix = end.matrix
        if not (route and isinstance(matrix, BlockMatrix) and _is_routed(route.experts.size, matrix.blocks.experts)):
            return super().join(x, end, residual, route)
        if end.norm:
            return residual + self.norm(self._launch.expert_sum(x, route, matrix.blocks, end.bias), end.norm)
        return self._launch.expert_sum(x, route, matrix.blocks, end.bias, residual)

    def project(self, x: mx.array, matrix: Matrix, norm: Norm) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS and isinstance(matrix, BlockMatrix):
            return self._launch.project(x, matrix.blocks, norm=norm)
        return super().project(x, matrix, norm)

    def multiply(self, x: mx.array, matrix: Matrix) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS and isinstance(matrix, BlockMatrix):
            return matrix(x)  # In float32, so it needs no headroom.
        return super().multiply(x, matrix)

    def project_add(self, x: mx.array, matrix: Matrix, residual: mx.array) -> mx.array:
        if x.shape[0] <= MATVEC_TOKENS and isinstance(matrix, BlockMatrix):
            return self._launch.project(x, matrix.blocks, residual=residual)
        return super().project_add(x, matrix, residual)

    def glu(self, x: mx.array, ffn: Ffn, route: Route | None = None) -> mx.array:
        if blocks := _gate_and_up(ffn):
            if route and _is_routed(route.experts.size, blocks[0].experts):
                return self._launch.expert_glu(x, ffn, route.experts, *blocks)
            if not route and x.shape[0] <= MATVEC_TOKENS:
                return self._launch.swiglu(x, ffn, *blocks)
        return super().glu(x, ffn, route)

    def recur(self, net: DeltaNet, rows: mx.array, before: Sequence[mx.array]) -> tuple[mx.array, list[mx.array]]:
        if "delta" in self.tuning.off:
            return super().recur(net, rows, before)
        return mixers.recur(self._launch.library, net, rows, before)

    def qkv(self, x: mx.array, mixer: Attention, at: Batch) -> Heads:
        if x.shape[0] > MATVEC_TOKENS or not (blocks := self._fused_qkv(mixer)):
            return super().qkv(x, mixer, at)
        rotation = at.rotation(mixer.spec.rope)
        if not mixer.q_norm:
            return Heads(*self._launch.qkv(x, mixer, blocks, rotation, self.cache_dtype))
        parts = [self._launch.project(x, each, norm=mixer.norm) for each in blocks]
        return mixers.heads(self._launch.library, parts, mixer, rotation, self.cache_dtype)
