"""Launches the Metal kernels that read a quantized matrix: builds their inputs, template arguments and grids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import gguf
import mlx.core as mx

from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.layers import Activation
from metal_decode.kernels.metal.source import LANES, Library, TemplateArgs, scalar
from metal_decode.kernels.metal.tuning import Launch, Tuning, kind_of
from metal_decode.kernels.ops import Attention, Mlp, Norm, Route

TYPES = ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "MXFP4")

_SIMDGROUPS = 2
_MAX_MATVEC_TOKENS = 4  # For one simdgroup. More would not fit in a lane's registers.
_TILE_ROWS, _TILE_TOKENS = 16, (16, 32)


@dataclass(frozen=True)
class QuantBlocks:
    """A matrix, or a stack of MoE experts, in the file's quantized blocks."""

    # Rows of 16-bit words, the widest unit that divides nearly every row. MLX limits a command buffer by its
    # number of elements, so rows of bytes would need twice as many command buffers.
    data: mx.array
    kind: str
    type_id: int
    n_rows: int
    n_cols: int
    experts: int

    @classmethod
    def of(cls, tensor: Tensor) -> "QuantBlocks":
        data = mx.array(tensor.read().view("u1" if tensor.row_bytes % 2 else "u2").reshape(tensor.row_count, -1))
        n_rows, n_cols = tensor.shape[-2:]
        return cls(data, kind_of(tensor), gguf.GGMLQuantizationType[tensor.type].value, n_rows, n_cols, tensor.experts)

    @property
    def template(self) -> TemplateArgs:
        return {"TYPE": self.type_id, "N_COLS": self.n_cols, "N_ROWS": self.n_rows}


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


def _activation(mlp: Mlp) -> TemplateArgs:
    return {"ACTIVATION": get_args(Activation).index(mlp.activation)}


@dataclass(frozen=True)
class _SimdgroupTile:
    """The rows and tokens that one simdgroup computes."""

    rows: int
    tokens: int

    @classmethod
    def of(cls, launch: Launch, count: int) -> "_SimdgroupTile":
        if count == 1 or not launch.wide_rows:
            return cls(launch.rows, 1)
        return cls(launch.wide_rows, _divide_up(count, _divide_up(count, _MAX_MATVEC_TOKENS)))


class Launcher:
    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        # Stands in for an input that a template flag turns off. MLX passes shorter arrays as `constant`.
        self._absent = mx.array([0.0] * 8)
        self.library = Library()

    def project(
        self, x: mx.array, matrix: QuantBlocks, norm: Norm | None = None, residual: mx.array | None = None
    ) -> mx.array:
        tile, inputs, template = self._matvec_args(self.tuning.of("project", matrix.kind), x, norm)
        inputs += [matrix.data, self._optional(residual)]
        template |= matrix.template | {"ADD_RESIDUAL": residual is not None}
        return self._run("project", inputs, template, tile, [matrix.n_rows], [(x.shape[0], matrix.n_rows)])[0]

    def swiglu(self, x: mx.array, mlp: Mlp, gate: QuantBlocks, up: QuantBlocks) -> mx.array:
        tile, inputs, template = self._matvec_args(self.tuning.of("swiglu", gate.kind, up.kind), x, mlp.norm)
        template |= gate.template | _activation(mlp)
        inputs += [gate.data, up.data]
        return self._run("swiglu", inputs, template, tile, [gate.n_rows], [(x.shape[0], gate.n_rows)])[0]

    def expert_glu(self, x: mx.array, mlp: Mlp, experts: mx.array, gate: QuantBlocks, up: QuantBlocks) -> mx.array:
        launch = self.tuning.of("swiglu", gate.kind, up.kind)
        _, inputs, template = self._matvec_args(launch, x, mlp.norm)
        inputs += [gate.data, up.data, self._optional(mlp.bias), experts]
        template |= gate.template | _activation(mlp)
        template |= {"EXPERTS": gate.experts, "TOP_K": experts.shape[1], "HAS_BIAS": mlp.bias is not None}
        tile, shape = _SimdgroupTile(launch.rows, 1), (*experts.shape, gate.n_rows)
        return self._run("expert_glu", inputs, template, tile, [gate.n_rows], [shape], count=experts.size)[0]

    def expert_sum(
        self, x: mx.array, route: Route, matrix: QuantBlocks, bias: mx.array | None, residual: mx.array | None = None
    ) -> mx.array:
        launch, (count, top_k) = self.tuning.of("project", matrix.kind), route.experts.shape
        _, inputs, template = self._matvec_args(launch, x, None)
        inputs += [matrix.data, self._optional(bias), *route, self._optional(residual)]
        template |= matrix.template | {"EXPERTS": matrix.experts, "TOP_K": top_k}
        template |= {"HAS_BIAS": bias is not None, "ADD_RESIDUAL": residual is not None}
        tile = _SimdgroupTile(launch.rows, 1)
        return self._run("expert_sum", inputs, template, tile, [matrix.n_rows], [(count, matrix.n_rows)])[0]

    def qkv(
        self, x: mx.array, attn: Attention, matrices: Sequence[QuantBlocks], rotation: mx.array, dtype: mx.Dtype
    ) -> list[mx.array]:
        spec, count = attn.spec, x.shape[0]
        tile, inputs, template = self._matvec_args(self.tuning.of("qkv", *(m.kind for m in matrices)), x, attn.norm)
        inputs += [*(matrix.data for matrix in matrices), self._optional(attn.bias), rotation]
        template |= {f"{name}_TYPE": m.type_id for name, m in zip("QKV", matrices, strict=True)}
        template |= {"N_COLS": x.shape[1], "HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD_DIM": spec.head_dim}
        template |= {"NEOX": spec.rope.neox, "HAS_BIAS": attn.bias is not None, "OUT": dtype}
        shapes = [(1, spec.heads, count, spec.head_dim), (2, spec.kv_heads, count, spec.head_dim)]
        return self._run("qkv", inputs, template, tile, [m.n_rows // 2 for m in matrices], shapes, dtype)

    def tile(self, x: mx.array, matrix: QuantBlocks) -> mx.array:
        tile = _SimdgroupTile(_TILE_ROWS, _TILE_TOKENS[x.shape[0] > _TILE_TOKENS[0]])
        shape = x.shape[0], matrix.n_rows
        return self._run("tile", [x, matrix.data], matrix.template, tile, [matrix.n_rows], [shape])[0]

    def dequantize(self, indexes: mx.array, matrix: QuantBlocks, dtype: mx.Dtype) -> mx.array:
        block_values = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(matrix.type_id)][0]
        threads = matrix.n_cols // (32 if block_values == 256 else 8)  # At least one for each lane's part.
        template: TemplateArgs = matrix.template | {"N_ROWS": matrix.experts * matrix.n_rows, "OUT": dtype}
        inputs, grid, shape = [indexes, matrix.data], (threads, indexes.size, 1), (indexes.size, matrix.n_cols)
        return self.library.run("dequantize", inputs, template, grid, (2 * LANES, 1, 1), [shape], dtype)[0]

    def _matvec_args(
        self, launch: Launch, x: mx.array, norm: Norm | None
    ) -> tuple[_SimdgroupTile, list[mx.array], TemplateArgs]:
        """Return the tile, and the inputs and template arguments that every matvec kernel starts with."""
        tile = _SimdgroupTile.of(launch, x.shape[0])
        if norm and launch.fused_norm:
            return tile, [x, norm.weight, scalar(norm.epsilon)], {"FUSE_NORM": True}
        if norm:
            x = mx.fast.rms_norm(x, norm.weight, norm.epsilon)
        return tile, [x, self._absent, scalar(0.0)], {"FUSE_NORM": False}

    def _optional(self, array: mx.array | None) -> mx.array:
        return self._absent if array is None else array

    def _run(
        self,
        name: str,
        inputs: list[mx.array],
        template: TemplateArgs,
        tile: _SimdgroupTile,
        row_counts: Sequence[int],
        shapes: Sequence[tuple[int, ...]],
        dtype: mx.Dtype = mx.float32,
        count: int = 0,
    ) -> list[mx.array]:
        """The token count is an input, not a template argument, so that different widths share a compiled kernel."""
        count, threads = count or inputs[0].shape[0], LANES * _SIMDGROUPS
        threadgroups = _divide_up(sum(_divide_up(n_rows, tile.rows) for n_rows in row_counts), _SIMDGROUPS)
        template = template | {"ROWS": tile.rows, "TOKENS": tile.tokens, "SIMDGROUPS": _SIMDGROUPS}
        grid = _divide_up(count, tile.tokens) * threads, threadgroups, 1
        inputs = [scalar(count, integer=True), *inputs]
        return self.library.run(name, inputs, template, grid, (threads, 1, 1), shapes, dtype)
