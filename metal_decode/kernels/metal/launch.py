"""The launches of the kernels that read a matrix: their inputs, template values and grids."""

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
_TOKENS_AT_ONCE = 4  # More would not fit in a lane's registers.
_TILE_ROWS, _TILE_TOKENS = 16, (16, 32)


@dataclass(frozen=True)
class QuantBlocks:
    """A matrix, or a stack of them, in the file's own blocks."""

    # Rows of 16-bit words, the widest unit that divides nearly every row. MLX ends a command buffer by a count of
    # elements, so bytes would make twice as many.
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
    """What one simdgroup takes."""

    rows: int
    tokens: int

    @classmethod
    def of(cls, launch: Launch, count: int) -> "_SimdgroupTile":
        if count == 1 or not launch.wide_rows:
            return cls(launch.rows, 1)
        return cls(launch.wide_rows, _divide_up(count, _divide_up(count, _TOKENS_AT_ONCE)))


class Launcher:
    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        # Stands in for an input that a template flag turns off. MLX passes shorter arrays as `constant`.
        self._absent = mx.array([0.0] * 8)
        self.library = Library()

    def project(
        self, x: mx.array, matrix: QuantBlocks, norm: Norm | None = None, residual: mx.array | None = None
    ) -> mx.array:
        share, inputs, template = self._start(self.tuning.of("project", matrix.kind), x, norm)
        inputs += [matrix.data, self._given(residual)]
        template |= matrix.template | {"ADD_RESIDUAL": residual is not None}
        return self._run("project", inputs, template, share, [matrix.n_rows], [(x.shape[0], matrix.n_rows)])[0]

    def swiglu(self, x: mx.array, mlp: Mlp, gate: QuantBlocks, up: QuantBlocks) -> mx.array:
        share, inputs, template = self._start(self.tuning.of("swiglu", gate.kind, up.kind), x, mlp.norm)
        template |= gate.template | _activation(mlp)
        return self._run(
            "swiglu", [*inputs, gate.data, up.data], template, share, [gate.n_rows], [(x.shape[0], gate.n_rows)]
        )[0]

    def expert_glu(self, x: mx.array, mlp: Mlp, experts: mx.array, gate: QuantBlocks, up: QuantBlocks) -> mx.array:
        launch = self.tuning.of("swiglu", gate.kind, up.kind)
        _, inputs, template = self._start(launch, x, mlp.norm)
        inputs += [gate.data, up.data, self._given(mlp.bias), experts]
        template |= gate.template | _activation(mlp)
        template |= {"EXPERTS": gate.experts, "TOP_K": experts.shape[1], "HAS_BIAS": mlp.bias is not None}
        share, shape = _SimdgroupTile(launch.rows, 1), (*experts.shape, gate.n_rows)
        return self._run("expert_glu", inputs, template, share, [gate.n_rows], [shape], count=experts.size)[0]

    def expert_sum(
        self,
        x: mx.array,
        route: Route,
        matrix: QuantBlocks,
        bias: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> mx.array:
        launch, (count, top_k) = self.tuning.of("project", matrix.kind), route.experts.shape
        _, inputs, template = self._start(launch, x, None)
        inputs += [matrix.data, self._given(bias), *route, self._given(residual)]
        template |= matrix.template | {"EXPERTS": matrix.experts, "TOP_K": top_k}
        template |= {"HAS_BIAS": bias is not None, "ADD_RESIDUAL": residual is not None}
        share = _SimdgroupTile(launch.rows, 1)
        return self._run("expert_sum", inputs, template, share, [matrix.n_rows], [(count, matrix.n_rows)])[0]

    def qkv(
        self, x: mx.array, attn: Attention, matrices: Sequence[QuantBlocks], rotation: mx.array, dtype: mx.Dtype
    ) -> list[mx.array]:
        spec, count = attn.spec, x.shape[0]
        share, inputs, template = self._start(self.tuning.of("qkv", *(m.kind for m in matrices)), x, attn.norm)
        inputs += [*(matrix.data for matrix in matrices), self._given(attn.bias), rotation]
        template |= {f"{name}_TYPE": m.type_id for name, m in zip("QKV", matrices, strict=True)}
        template |= {"N_COLS": x.shape[1], "HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD_DIM": spec.head_dim}
        template |= {"NEOX": spec.rope.neox, "HAS_BIAS": attn.bias is not None, "OUT": dtype}
        shapes = [(1, spec.heads, count, spec.head_dim), (2, spec.kv_heads, count, spec.head_dim)]
        return self._run("qkv", inputs, template, share, [m.n_rows // 2 for m in matrices], shapes, dtype)

    def tile(self, x: mx.array, matrix: QuantBlocks) -> mx.array:
        share = _SimdgroupTile(_TILE_ROWS, _TILE_TOKENS[x.shape[0] > _TILE_TOKENS[0]])
        return self._run(
            "tile", [x, matrix.data], matrix.template, share, [matrix.n_rows], [(x.shape[0], matrix.n_rows)]
        )[0]

    def dequantize(self, indexes: mx.array, matrix: QuantBlocks, dtype: mx.Dtype) -> mx.array:
        block_values = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(matrix.type_id)][0]
        threads = matrix.n_cols // (32 if block_values == 256 else 8)  # At least one for each lane's part.
        template: TemplateArgs = matrix.template | {"N_ROWS": matrix.experts * matrix.n_rows, "OUT": dtype}
        grid, shape = (threads, indexes.size, 1), (indexes.size, matrix.n_cols)
        return self.library.run(
            "dequantize", [indexes, matrix.data], template, grid, (2 * LANES, 1, 1), [shape], dtype
        )[0]

    def _start(
        self, launch: Launch, x: mx.array, norm: Norm | None
    ) -> tuple[_SimdgroupTile, list[mx.array], TemplateArgs]:
        """What every matvec begins with."""
        share = _SimdgroupTile.of(launch, x.shape[0])
        if norm and launch.fused_norm:
            return share, [x, norm.weight, scalar(norm.epsilon)], {"FUSE_NORM": True}
        if norm:
            x = mx.fast.rms_norm(x, norm.weight, norm.epsilon)
        return share, [x, self._absent, scalar(0.0)], {"FUSE_NORM": False}

    def _given(self, array: mx.array | None) -> mx.array:
        return self._absent if array is None else array

    def _run(
        self,
        name: str,
        inputs: list[mx.array],
        template: TemplateArgs,
        share: _SimdgroupTile,
        row_counts: Sequence[int],
        shapes: Sequence[tuple[int, ...]],
        dtype: mx.Dtype = mx.float32,
        count: int = 0,
    ) -> list[mx.array]:
        """The count of tokens is an input and no template value, so that widths share their compiled kernels."""
        count, threads = count or inputs[0].shape[0], LANES * _SIMDGROUPS
        threadgroups = _divide_up(sum(_divide_up(n_rows, share.rows) for n_rows in row_counts), _SIMDGROUPS)
        template = template | {"ROWS": share.rows, "TOKENS": share.tokens, "SIMDGROUPS": _SIMDGROUPS}
        grid = _divide_up(count, share.tokens) * threads, threadgroups, 1
        return self.library.run(
            name, [scalar(count, whole=True), *inputs], template, grid, (threads, 1, 1), shapes, dtype
        )
