"""The launches of the kernels that read a matrix: their inputs, template values and grids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import gguf
import mlx.core as mx

from metal_decode.formats.checkpoint import Tensor
from metal_decode.formats.layers import Activation
from metal_decode.kernels.base import Attention, Ffn, Norm, Route
from metal_decode.kernels.metal.source import LANES, Library, Template, scalar
from metal_decode.kernels.metal.tuning import Launch, Tuning, kind_of

TYPES = ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "MXFP4")

_SIMDGROUPS = 2
_TOKENS_AT_ONCE = 4  # More would not fit in a lane's registers.
_TILE_ROWS, _TILE_TOKENS = 16, (16, 32)


@dataclass(frozen=True)
class Blocks:
    """A matrix, or a stack of them, in the file's own blocks."""

    # Rows of 16-bit words, the widest unit that divides nearly every row. MLX ends a command buffer by a count of
    # elements, so bytes would make twice as many.
    data: mx.array
    kind: str
    type_id: int
    height: int
    width: int
    experts: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Blocks":
        data = mx.array(tensor.read().view("u1" if tensor.row_bytes % 2 else "u2").reshape(tensor.row_count, -1))
        height, width = tensor.shape[-2:]
        return cls(data, kind_of(tensor), gguf.GGMLQuantizationType[tensor.type].value, height, width, tensor.experts)

    @property
    def template(self) -> Template:
        return {"TYPE": self.type_id, "WIDTH": self.width, "HEIGHT": self.height}


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


def _activation(ffn: Ffn) -> Template:
    return {"ACTIVATION": get_args(Activation).index(ffn.activation)}


@dataclass(frozen=True)
class _Share:
    """What one simdgroup takes."""

    rows: int
    tokens: int

    @classmethod
    def of(cls, launch: Launch, count: int) -> "_Share":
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
        self, x: mx.array, matrix: Blocks, norm: Norm | None = None, residual: mx.array | None = None
    ) -> mx.array:
        share, inputs, template = self._start(self.tuning.of("project", matrix.kind), x, norm)
        inputs += [matrix.data, self._given(residual)]
        template |= matrix.template | {"ADDED": residual is not None}
        return self._run("project", inputs, template, share, [matrix.height], [(x.shape[0], matrix.height)])[0]

    def swiglu(self, x: mx.array, ffn: Ffn, gate: Blocks, up: Blocks) -> mx.array:
        share, inputs, template = self._start(self.tuning.of("swiglu", gate.kind, up.kind), x, ffn.norm)
        template |= gate.template | _activation(ffn)
        return self._run(
            "swiglu", [*inputs, gate.data, up.data], template, share, [gate.height], [(x.shape[0], gate.height)]
        )[0]

    def expert_glu(self, x: mx.array, ffn: Ffn, experts: mx.array, gate: Blocks, up: Blocks) -> mx.array:
        launch = self.tuning.of("swiglu", gate.kind, up.kind)
        _, inputs, template = self._start(launch, x, ffn.norm)
        inputs += [gate.data, up.data, self._given(ffn.bias), experts]
        template |= gate.template | _activation(ffn)
        template |= {"EXPERTS": gate.experts, "USED": experts.shape[1], "BIASED": ffn.bias is not None}
        share, shape = _Share(launch.rows, 1), (*experts.shape, gate.height)
        return self._run("expert_glu", inputs, template, share, [gate.height], [shape], count=experts.size)[0]

    def expert_sum(
        self, x: mx.array, route: Route, matrix: Blocks, bias: mx.array | None = None, residual: mx.array | None = None
    ) -> mx.array:
        launch, (count, used) = self.tuning.of("project", matrix.kind), route.experts.shape
        _, inputs, template = self._start(launch, x, None)
        inputs += [matrix.data, self._given(bias), *route, self._given(residual)]
        template |= matrix.template | {"EXPERTS": matrix.experts, "USED": used}
        template |= {"BIASED": bias is not None, "ADDED": residual is not None}
        share = _Share(launch.rows, 1)
        return self._run("expert_sum", inputs, template, share, [matrix.height], [(count, matrix.height)])[0]

    def qkv(
        self, x: mx.array, mixer: Attention, matrices: Sequence[Blocks], rotation: mx.array, dtype: mx.Dtype
    ) -> list[mx.array]:
        spec, count = mixer.spec, x.shape[0]
        share, inputs, template = self._start(self.tuning.of("qkv", *(m.kind for m in matrices)), x, mixer.norm)
        inputs += [*(matrix.data for matrix in matrices), self._given(mixer.bias), rotation]
        template |= {f"{name}_TYPE": m.type_id for name, m in zip("QKV", matrices, strict=True)}
        template |= {"WIDTH": x.shape[1], "HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD_SIZE": spec.head_size}
        template |= {"HALVES": spec.rope.halves, "BIASED": mixer.bias is not None, "OUT": dtype}
        shapes = [(1, spec.heads, count, spec.head_size), (2, spec.kv_heads, count, spec.head_size)]
        return self._run("qkv", inputs, template, share, [m.height // 2 for m in matrices], shapes, dtype)

    def tile(self, x: mx.array, matrix: Blocks) -> mx.array:
        share = _Share(_TILE_ROWS, _TILE_TOKENS[x.shape[0] > _TILE_TOKENS[0]])
        return self._run(
            "tile", [x, matrix.data], matrix.template, share, [matrix.height], [(x.shape[0], matrix.height)]
        )[0]

    def dequantize(self, indexes: mx.array, matrix: Blocks, dtype: mx.Dtype) -> mx.array:
        block_values = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(matrix.type_id)][0]
        threads = matrix.width // (32 if block_values == 256 else 8)  # At least one for each lane's part.
        template: Template = matrix.template | {"HEIGHT": matrix.experts * matrix.height, "OUT": dtype}
        grid, shape = (threads, indexes.size, 1), (indexes.size, matrix.width)
        return self.library.run(
            "dequantize", [indexes, matrix.data], template, grid, (2 * LANES, 1, 1), [shape], dtype
        )[0]

    def _start(self, launch: Launch, x: mx.array, norm: Norm | None) -> tuple[_Share, list[mx.array], Template]:
        """What every matvec begins with."""
        share = _Share.of(launch, x.shape[0])
        if norm and launch.fused_norm:
            return share, [x, norm.weight, scalar(norm.epsilon)], {"NORMED": True}
        if norm:
            x = mx.fast.rms_norm(x, norm.weight, norm.epsilon)
        return share, [x, self._absent, scalar(0.0)], {"NORMED": False}

    def _given(self, array: mx.array | None) -> mx.array:
        return self._absent if array is None else array

    def _run(
        self,
        name: str,
        inputs: list[mx.array],
        template: Template,
        share: _Share,
        heights: Sequence[int],
        shapes: Sequence[tuple[int, ...]],
        dtype: mx.Dtype = mx.float32,
        count: int = 0,
    ) -> list[mx.array]:
        """The count of tokens is an input and no template value, so that widths share their compiled kernels."""
        count, threads = count or inputs[0].shape[0], LANES * _SIMDGROUPS
        threadgroups = _divide_up(sum(_divide_up(height, share.rows) for height in heights), _SIMDGROUPS)
        template = template | {"ROWS": share.rows, "TOKENS": share.tokens, "SIMDGROUPS": _SIMDGROUPS}
        grid = _divide_up(count, share.tokens) * threads, threadgroups, 1
        return self.library.run(
            name, [scalar(count, whole=True), *inputs], template, grid, (threads, 1, 1), shapes, dtype
        )
