"""The .metal files as calls: their inputs, template values and grids."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Protocol, cast

import gguf
import mlx.core as mx
import numpy as np

from metal_decode.formats.checkpoint import Tensor
from metal_decode.kernels.base import Attention, Norm
from metal_decode.kernels.metal.tuning import Launch, Tuning, kind_of

TYPES = ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0")

Template = dict[str, int | mx.Dtype]

_LANES, _SIMDGROUPS = 32, 2
_TOKENS_AT_ONCE = 4  # More would not fit in a lane's registers.
_TILE_ROWS, _TILE_TOKENS = 16, (16, 32)
_HEADERS = ("blocks", "matvec")
# Each kernel's inputs and outputs.
_NORMED = ("token_count", "x", "norm", "epsilon")
_KERNELS = {
    "project": ((*_NORMED, "weights", "residual"), ("out",)),
    "swiglu": ((*_NORMED, "gate", "up"), ("out",)),
    "qkv": ((*_NORMED, "q_weights", "k_weights", "v_weights", "bias", "rotation"), ("q", "kv")),
    "tile": (("token_count", "x", "weights"), ("out",)),
    "dequantize": (("indexes", "weights"), ("out",)),
}


@dataclass(frozen=True)
class Blocks:
    """A matrix in the file's own blocks."""

    # Rows of 16-bit words, the widest unit that divides every block. MLX ends a command buffer by a count of
    # elements, so bytes would make twice as many.
    data: mx.array
    kind: str
    type_id: int
    height: int
    width: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Blocks":
        data = mx.array(tensor.read().view(np.uint16).reshape(tensor.shape[0], -1))
        return cls(data, kind_of(tensor), gguf.GGMLQuantizationType[tensor.type].value, *tensor.shape)

    @property
    def template(self) -> Template:
        return {"TYPE": self.type_id, "WIDTH": self.width, "HEIGHT": self.height}


@cache
def source(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.metal").read_text(encoding="utf-8")


def source_digest() -> str:
    """Of the kernels, and of the code that launches them."""
    texts = [source(name) for name in (*_HEADERS, *_KERNELS)]
    texts += [resources.files(__package__).joinpath(f"{name}.py").read_text("utf-8") for name in ("launch", "tuning")]
    return hashlib.sha256("".join(texts).encode()).hexdigest()


@cache
def _scalar(value: float, whole: bool = False) -> mx.array:
    return mx.array(value, mx.int32 if whole else mx.float32)


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


class _Kernel(Protocol):
    def __call__(self, **arguments: object) -> list[mx.array]: ...


def _kernel(name: str) -> _Kernel:
    inputs, outputs = _KERNELS[name]
    kernel = mx.fast.metal_kernel(
        name=f"md_{name}",
        input_names=list(inputs),
        output_names=list(outputs),
        source=source(name),
        header="".join(map(source, _HEADERS)),
        compile_options={"math_mode": "fast"},
    )
    return cast(_Kernel, kernel)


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
        self._kernels = {name: _kernel(name) for name in _KERNELS}

    def project(
        self, x: mx.array, matrix: Blocks, norm: Norm | None = None, residual: mx.array | None = None
    ) -> mx.array:
        share, inputs, template = self._start(self.tuning.of("project", matrix.kind), x, norm)
        inputs += [matrix.data, self._given(residual)]
        template |= matrix.template | {"ADDED": residual is not None}
        return self._run("project", inputs, template, share, [matrix.height], [(x.shape[0], matrix.height)])[0]

    def swiglu(self, x: mx.array, norm: Norm, gate: Blocks, up: Blocks) -> mx.array:
        share, inputs, template = self._start(self.tuning.of("swiglu", gate.kind, up.kind), x, norm)
        inputs += [gate.data, up.data]
        return self._run("swiglu", inputs, template | gate.template, share, [gate.height], [(x.shape[0], gate.height)])[
            0
        ]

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
        return self._kernels["dequantize"](
            inputs=[indexes, matrix.data],
            template=[*matrix.template.items(), ("OUT", dtype)],
            grid=(threads, indexes.size, 1),
            threadgroup=(2 * _LANES, 1, 1),
            output_shapes=[(indexes.size, matrix.width)],
            output_dtypes=[dtype],
        )[0]

    def _start(self, launch: Launch, x: mx.array, norm: Norm | None) -> tuple[_Share, list[mx.array], Template]:
        """What every matvec begins with."""
        share = _Share.of(launch, x.shape[0])
        if norm and launch.fused_norm:
            return share, [x, norm.weight, _scalar(norm.epsilon)], {"NORMED": True}
        if norm:
            x = mx.fast.rms_norm(x, norm.weight, norm.epsilon)
        return share, [x, self._absent, _scalar(0.0)], {"NORMED": False}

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
    ) -> list[mx.array]:
        """The count of tokens is an input and no template value, so that widths share their compiled kernels."""
        count, threads = inputs[0].shape[0], _LANES * _SIMDGROUPS
        threadgroups = _divide_up(sum(_divide_up(height, share.rows) for height in heights), _SIMDGROUPS)
        return self._kernels[name](
            inputs=[_scalar(count, whole=True), *inputs],
            template=[*template.items(), ("ROWS", share.rows), ("TOKENS", share.tokens), ("SIMDGROUPS", _SIMDGROUPS)],
            grid=(_divide_up(count, share.tokens) * threads, threadgroups, 1),  # MLX counts it in threads.
            threadgroup=(threads, 1, 1),
            output_shapes=shapes,
            output_dtypes=[dtype] * len(shapes),
        )
