"""Launches the matvec kernels and `dequantize`: builds their inputs, template arguments and grids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import gguf
import mlx.core as mx

from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.layers import Activation
from metal_decode.kernels import codebooks
from metal_decode.kernels.metal.source import LANES, Library, TemplateArgs, divide_up, scalar
from metal_decode.kernels.metal.tuning import Tuning
from metal_decode.kernels.ops import QKV, Attention, Mlp, Norm, Route

TYPES = (
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "IQ4_XS",
    "IQ4_NL",
    "MXFP4",
    *codebooks.TYPES,
)

_SIMDGROUPS = 2
# A simdgroup computes two rows, as in llama.cpp's K-quant kernels. A fused norm doubles the loads of floats, so then it
# computes four rows, which share those loads. With Q3_K, Q5_K or Q6_K, four rows would spill registers.
_ROWS, _FUSED_NORM_ROWS = 2, 4
_TWO_FIELD_TYPES = {gguf.GGMLQuantizationType[name].value for name in ("Q3_K", "Q5_K", "Q6_K")}
_MAX_MATVEC_TOKENS = 4  # For one simdgroup. More would not fit in a lane's registers.
_FLOAT_BLOCK = 32  # As in quants.metal.
_NO_NORM, _FUSED_NORM, _SPLIT_NORM = range(3)  # As in matvec.metal.
_NORM_READERS = 4  # The most matrices that read one normed input: Q, K, V and the attention gate.


@dataclass(frozen=True)
class QuantBlocks:
    """A matrix, or a stack of MoE experts, in the file's quantized blocks."""

    # Rows of 16-bit words, the widest unit that divides nearly every row. MLX limits a command buffer by its
    # number of elements, so rows of bytes would need twice as many command buffers.
    data: mx.array
    type_id: int
    n_rows: int
    n_cols: int
    experts: int

    @classmethod
    def of(cls, tensor: Tensor) -> "QuantBlocks":
        data = mx.array(tensor.read().view("u1" if tensor.row_bytes % 2 else "u2").reshape(tensor.row_count, -1))
        n_rows, n_cols = tensor.shape[-2:]
        return cls(data, gguf.GGMLQuantizationType[tensor.type].value, n_rows, n_cols, tensor.experts)

    @classmethod
    def of_floats(cls, weight: mx.array) -> "QuantBlocks | None":
        """View a float32 or float16 matrix as blocks, if its rows are a whole number of them."""
        kind = gguf.GGMLQuantizationType["F32" if weight.dtype == mx.float32 else "F16"]
        n_rows, n_cols = weight.shape
        return None if n_cols % _FLOAT_BLOCK else cls(weight, kind.value, n_rows, n_cols, experts=1)

    @property
    def template(self) -> TemplateArgs:
        return {"TYPE": self.type_id, "N_COLS": self.n_cols, "N_ROWS": self.n_rows}


def activation_of(mlp: Mlp) -> int:
    return get_args(Activation).index(mlp.activation)


class _SimdgroupTile(NamedTuple):
    """The rows (or pairs of rows) and tokens that one simdgroup computes."""

    rows: int
    tokens: int = 1


class _MatvecInput(NamedTuple):
    """The inputs that every matvec kernel starts with, and how it applies the RMSNorm."""

    x: mx.array
    norm: mx.array
    epsilon: mx.array
    norm_mode: int


class Launcher:
    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        # Stands in for an input that a template flag turns off. MLX passes shorter arrays as `constant`.
        self.absent = mx.array([0.0] * 8)
        self.library = Library()

    def project(self, x: mx.array, matrix: QuantBlocks, residual: mx.array | None = None) -> mx.array:
        return self._project(self._input(x), matrix, 0, residual)

    def norm_project(self, x: mx.array, matrices: Sequence[QuantBlocks], norm: Norm) -> mx.array:
        """Multiply the RMSNorm of `x` by up to four matrices, and concatenate the outputs."""
        normed = self._input(x, norm, matrices)
        if len(matrices) > 1 and self.tuning.uses("project_concat"):
            return self._project_concat(normed, matrices)
        is_split = normed.norm_mode == _SPLIT_NORM
        outputs = [self._project(normed, matrix, index if is_split else 0) for index, matrix in enumerate(matrices)]
        return mx.concatenate(outputs, axis=1)

    def router_logits(self, x: mx.array, matrix: QuantBlocks, norm: Norm) -> mx.array:
        """A router has so few rows that each gets a simdgroup for each token, and the norm is fused at any width."""
        normed = _MatvecInput(x, norm.weight, scalar(norm.epsilon), _FUSED_NORM)
        return self._project(normed, matrix, 0, tile=_SimdgroupTile(rows=1))

    def _project(
        self,
        x: _MatvecInput,
        matrix: QuantBlocks,
        index: int,
        residual: mx.array | None = None,
        tile: _SimdgroupTile | None = None,
    ) -> mx.array:
        count = x.x.shape[0]
        template = matrix.template | {"MATRIX": index, "ADD_RESIDUAL": residual is not None}
        inputs, tile = [matrix.data, self.optional(residual)], tile or self._tile("project", x, matrix)
        return self._matvec("project", x, inputs, template, tile, [matrix.n_rows], [(count, matrix.n_rows)])[0]

    def _project_concat(self, x: _MatvecInput, matrices: Sequence[QuantBlocks]) -> mx.array:
        padded = [*matrices, *[replace(matrices[0], n_rows=0)] * (_NORM_READERS - len(matrices))]
        template: TemplateArgs = {"N_COLS": matrices[0].n_cols}
        for name, matrix in zip("ABCD", padded, strict=True):
            template |= {f"{name}_TYPE": matrix.type_id, f"{name}_ROWS": matrix.n_rows}
        inputs, rows = [matrix.data for matrix in padded], [matrix.n_rows for matrix in matrices]
        tile, shape = self._tile("project", x, *matrices), (x.x.shape[0], sum(rows))
        return self._matvec("project_concat", x, inputs, template, tile, rows, [shape])[0]

    def swiglu(self, x: mx.array, mlp: Mlp, gate: QuantBlocks, up: QuantBlocks) -> mx.array:
        normed, template = self._input(x, mlp.norm, [gate]), gate.template | {"ACTIVATION": activation_of(mlp)}
        tile, shape = self._tile("swiglu", normed, gate), (x.shape[0], gate.n_rows)
        return self._matvec("swiglu", normed, [gate.data, up.data], template, tile, [gate.n_rows], [shape])[0]

    def expert_glu(self, x: mx.array, mlp: Mlp, experts: mx.array, gate: QuantBlocks, up: QuantBlocks) -> mx.array:
        normed, inputs = self._input(x, mlp.norm, [gate]), [gate.data, up.data, self.optional(mlp.bias), experts]
        template = gate.template | {"ACTIVATION": activation_of(mlp)}
        template |= {"EXPERTS": gate.experts, "TOP_K": experts.shape[1], "HAS_BIAS": mlp.bias is not None}
        tile, shape = self._tile("expert_glu", normed, gate), (*experts.shape, gate.n_rows)
        return self._matvec("expert_glu", normed, inputs, template, tile, [gate.n_rows], [shape], count=experts.size)[0]

    def expert_sum(
        self, x: mx.array, route: Route, matrix: QuantBlocks, bias: mx.array | None, residual: mx.array | None = None
    ) -> mx.array:
        count, top_k = route.experts.shape
        inputs = [matrix.data, self.optional(bias), *route, self.optional(residual)]
        template = matrix.template | {"EXPERTS": matrix.experts, "TOP_K": top_k}
        template |= {"HAS_BIAS": bias is not None, "ADD_RESIDUAL": residual is not None}
        tile, shape = _SimdgroupTile(_ROWS), (count, matrix.n_rows)
        return self._matvec("expert_sum", self._input(x), inputs, template, tile, [matrix.n_rows], [shape])[0]

    def qkv(
        self, x: mx.array, attn: Attention, matrices: Sequence[QuantBlocks], rotation: mx.array, dtype: mx.Dtype
    ) -> QKV:
        spec, count, normed = attn.spec, x.shape[0], self._input(x, attn.norm, matrices)
        inputs = [*(matrix.data for matrix in matrices), self.optional(attn.bias), rotation]
        template: TemplateArgs = {f"{name}_TYPE": m.type_id for name, m in zip("QKV", matrices, strict=True)}
        template |= {"N_COLS": x.shape[1], "HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD_DIM": spec.head_dim}
        template |= {"NEOX": spec.rope.neox, "HAS_BIAS": attn.bias is not None, "OUT": dtype}
        shapes = [(1, count, spec.heads, spec.head_dim), (2, spec.kv_heads, count, spec.head_dim)]
        tile, pairs = self._tile("qkv", normed, *matrices), [matrix.n_rows // 2 for matrix in matrices]
        q, kv = self._matvec("qkv", normed, inputs, template, tile, pairs, shapes, dtype)
        return QKV(q.swapaxes(1, 2), kv)

    def dequantize(self, indexes: mx.array, matrix: QuantBlocks, dtype: mx.Dtype) -> mx.array:
        block_values = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(matrix.type_id)][0]
        threads = matrix.n_cols // (32 if block_values == 256 else 8)  # At least one for each lane's part.
        template: TemplateArgs = matrix.template | {"N_ROWS": matrix.experts * matrix.n_rows, "OUT": dtype}
        inputs, grid, shape = [indexes, matrix.data], (threads, indexes.size, 1), (indexes.size, matrix.n_cols)
        return self.library.run("dequantize", inputs, template, grid, (2 * LANES, 1, 1), [shape], dtype)[0]

    def _input(self, x: mx.array, norm: Norm | None = None, readers: Sequence[QuantBlocks] = ()) -> _MatvecInput:
        """A fused norm saves a dispatch, but every simdgroup repeats it for each token. So only one token fuses it."""
        if norm is None:
            return _MatvecInput(x, self.absent, scalar(0.0), _NO_NORM)
        (count, n_cols), epsilon = x.shape, scalar(norm.epsilon)
        if count == 1 or not self.tuning.uses("rms_norm"):
            return _MatvecInput(x, norm.weight, epsilon, _FUSED_NORM)
        template: TemplateArgs = {f"TYPE_{i}": readers[i % len(readers)].type_id for i in range(_NORM_READERS)}
        template["N_COLS"] = n_cols
        grid, shapes = (_NORM_READERS * LANES + n_cols // 4, count, 1), [x.shape, (count, _NORM_READERS)]
        weighted, scales = self.library.run(
            "rms_norm", [x, norm.weight, epsilon], template, grid, (LANES, 1, 1), shapes
        )
        return _MatvecInput(weighted, scales, epsilon, _SPLIT_NORM)

    def _tile(self, kernel: str, x: _MatvecInput, *matrices: QuantBlocks) -> _SimdgroupTile:
        """If a wide kernel is off, each token runs the single-token code. `expert_glu` has no wide kernel."""
        count, rows, tokens = x.x.shape[0], _ROWS, 1
        if count > 1 and kernel != "expert_glu" and self.tuning.uses(f"wide {kernel}"):
            tokens = divide_up(count, divide_up(count, _MAX_MATVEC_TOKENS))
        elif x.norm_mode == _FUSED_NORM and not any(matrix.type_id in _TWO_FIELD_TYPES for matrix in matrices):
            rows = _FUSED_NORM_ROWS
        return _SimdgroupTile(rows if kernel == "project" else rows // 2, tokens)

    def optional(self, array: mx.array | None) -> mx.array:
        return self.absent if array is None else array

    def _matvec(
        self,
        name: str,
        x: _MatvecInput,
        inputs: list[mx.array],
        template: TemplateArgs,
        tile: _SimdgroupTile,
        row_counts: Sequence[int],
        shapes: Sequence[tuple[int, ...]],
        dtype: mx.Dtype = mx.float32,
        count: int = 0,
    ) -> list[mx.array]:
        """The token count is an input, not a template argument, so that different widths share a compiled kernel."""
        count, threads = count or x.x.shape[0], LANES * _SIMDGROUPS
        threadgroups = divide_up(sum(divide_up(n_rows, tile.rows) for n_rows in row_counts), _SIMDGROUPS)
        template = template | {"NORM": x.norm_mode, "SUBNORMAL": self.tuning.uses("subnormal")}
        template |= {"ROWS": tile.rows, "TOKENS": tile.tokens, "SIMDGROUPS": _SIMDGROUPS}
        grid = divide_up(count, tile.tokens) * threads, threadgroups, 1
        inputs = [scalar(count, integer=True), x.x, x.norm, x.epsilon, *inputs]
        return self.library.run(name, inputs, template, grid, (threads, 1, 1), shapes, dtype)
