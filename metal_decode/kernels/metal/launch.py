"""The .metal files as calls: their inputs, template values and grids."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Protocol

import gguf
import mlx.core as mx
import numpy as np

from metal_decode.formats.checkpoint import Tensor
from metal_decode.kernels.base import Attention, Norm

TYPES = ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0")

Template = dict[str, int | mx.Dtype]

_LANES = 32
_HEADERS = ("blocks", "matvec")
# Each kernel's inputs and outputs.
_KERNELS = {
    "project": (("x", "norm", "epsilon", "weights", "residual"), ("out",)),
    "swiglu": (("x", "norm", "epsilon", "gate", "up"), ("out",)),
    "qkv": (("x", "norm", "epsilon", "q_weights", "k_weights", "v_weights", "bias", "rotation"), ("q", "kv")),
    "dequantize": (("indexes", "weights"), ("out",)),
}


@dataclass(frozen=True)
class Shape:
    """How a matvec is spread over the GPU. The best one depends on the chip, so they are raced."""

    rows: int  # For each simdgroup; even. More rows share the loads of x, and need more registers.
    simdgroups: int  # For each threadgroup.


SHAPES = (Shape(4, 2), Shape(2, 2), Shape(8, 2), Shape(4, 4))


@dataclass(frozen=True)
class Blocks:
    """A matrix in the file's own blocks."""

    # Rows of 16-bit words, the widest unit that divides every block. MLX ends a command buffer by a count of
    # elements, so bytes would make twice as many.
    data: mx.array
    type_id: int
    height: int
    width: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Blocks":
        data = mx.array(tensor.read().view(np.uint16).reshape(tensor.shape[0], -1))
        return cls(data, gguf.GGMLQuantizationType[tensor.type].value, *tensor.shape)

    @property
    def template(self) -> Template:
        return {"TYPE": self.type_id, "WIDTH": self.width, "HEIGHT": self.height}


@cache
def source(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.metal").read_text(encoding="utf-8")


def source_digest() -> str:
    """Of the kernels, and of this file, which launches them."""
    text = "".join(source(name) for name in (*_HEADERS, *_KERNELS)) + Path(__file__).read_text(encoding="utf-8")
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def _scalar(value: float) -> mx.array:
    return mx.array(value, mx.float32)


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


class _Kernel(Protocol):
    def __call__(self, **arguments: object) -> list[mx.array]: ...


class Launcher:
    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        # Stands in for an input that a template flag turns off. MLX passes shorter arrays as `constant`.
        self._absent = mx.array([0.0] * 8)
        self._kernels: dict[str, _Kernel] = {
            name: mx.fast.metal_kernel(  # type: ignore[misc]
                name=f"md_{name}",
                input_names=list(inputs),
                output_names=list(outputs),
                source=source(name),
                header="".join(map(source, _HEADERS)),
                compile_options={"math_mode": "fast"},
            )
            for name, (inputs, outputs) in _KERNELS.items()
        }

    def project(
        self, x: mx.array, matrix: Blocks, norm: Norm | None = None, residual: mx.array | None = None
    ) -> mx.array:
        inputs = [x, *self._norm(norm), matrix.data, self._given(residual)]
        template = matrix.template | {"NORMED": norm is not None, "ADDED": residual is not None}
        simdgroups = _divide_up(matrix.height, self._shape.rows)
        return self._matvec("project", inputs, template, simdgroups, [(x.shape[0], matrix.height)])[0]

    def swiglu(self, x: mx.array, norm: Norm, gate: Blocks, up: Blocks) -> mx.array:
        inputs = [x, *self._norm(norm), gate.data, up.data]
        simdgroups = _divide_up(gate.height, self._shape.rows // 2)
        return self._matvec("swiglu", inputs, gate.template, simdgroups, [(x.shape[0], gate.height)])[0]

    def qkv(
        self,
        x: mx.array,
        mixer: Attention,
        matrices: Sequence[Blocks],
        rotation: mx.array,
        dtype: mx.Dtype,
    ) -> list[mx.array]:
        c, bias, count = mixer.spec, mixer.bias, x.shape[0]
        inputs = [x, *self._norm(mixer.norm), *(matrix.data for matrix in matrices), self._given(bias), rotation]
        template: Template = {f"{name}_TYPE": m.type_id for name, m in zip("QKV", matrices, strict=True)}
        template |= {"WIDTH": x.shape[1], "HEADS": c.heads, "KV_HEADS": c.kv_heads, "HEAD_SIZE": c.head_size}
        template |= {"HALVES": c.rope.halves, "BIASED": bias is not None, "OUT": dtype}
        simdgroups = sum(_divide_up(matrix.height, self._shape.rows) for matrix in matrices)
        shapes = [(1, c.heads, count, c.head_size), (2, c.kv_heads, count, c.head_size)]
        return self._matvec("qkv", inputs, template, simdgroups, shapes, dtype)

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

    def _norm(self, norm: Norm | None) -> tuple[mx.array, mx.array]:
        return (norm.weight, _scalar(norm.epsilon)) if norm else (self._absent, _scalar(0.0))

    def _given(self, array: mx.array | None) -> mx.array:
        return self._absent if array is None else array

    def _matvec(
        self,
        name: str,
        inputs: list[mx.array],
        template: Template,
        simdgroups: int,
        shapes: Sequence[tuple[int, ...]],
        dtype: mx.Dtype = mx.float32,
    ) -> list[mx.array]:
        threads = _LANES * self._shape.simdgroups
        threadgroups = _divide_up(simdgroups, self._shape.simdgroups)
        return self._kernels[name](
            inputs=inputs,
            template=[*template.items(), ("ROWS", self._shape.rows), ("SIMDGROUPS", self._shape.simdgroups)],
            grid=(threadgroups * threads, inputs[0].shape[0], 1),  # MLX counts it in threads.
            threadgroup=(threads, 1, 1),
            output_shapes=shapes,
            output_dtypes=[dtype] * len(shapes),
        )
