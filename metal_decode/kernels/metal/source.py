"""Builds an MLX custom kernel from each .metal file."""

import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import resources

import mlx.core as mx

LANES = 32

TemplateArgs = dict[str, int | mx.Dtype]

_HEADERS = ("quants", "matvec", "activation")
_MATVEC = ("token_count", "x", "norm", "epsilon")
_KERNELS = {  # The names of each kernel's inputs and outputs.
    "project": ((*_MATVEC, "weights", "residual"), ("out",)),
    "swiglu": ((*_MATVEC, "gate", "up"), ("out",)),
    "qkv": ((*_MATVEC, "q_weights", "k_weights", "v_weights", "bias", "rotation"), ("q", "kv")),
    "tile": (("token_count", "x", "weights"), ("out",)),
    "dequantize": (("indexes", "weights"), ("out",)),
    "expert_glu": ((*_MATVEC, "gate", "up", "bias", "experts"), ("out",)),
    "expert_sum": ((*_MATVEC, "weights", "bias", "experts", "route_weights", "residual"), ("out",)),
    "qk_norm_rope": (("token_count", "q", "k", "v", "q_norm", "k_norm", "epsilon", "rotation"), ("out",)),
    "ssm_conv": (
        ("token_count", "rows", "tail", "convolution", "ssm_a", "dt_bias", "epsilon"),
        ("conv_out", "decay_and_beta", "next_tail"),
    ),
    "gated_delta": (("token_count", "conv_out", "decay_and_beta", "before"), ("out", "after")),
}


@cache
def _text(file: str) -> str:
    return resources.files(__package__).joinpath(file).read_text(encoding="utf-8")


def digest() -> str:
    """Hash the kernels' source and the Python that launches them."""
    files = [f"{name}.metal" for name in (*_HEADERS, *_KERNELS)]
    files += [f"{name}.py" for name in ("__init__", "source", "launch", "attention", "tuning")]
    return hashlib.sha256("".join(map(_text, files)).encode()).hexdigest()


@cache
def scalar(value: float, integer: bool = False) -> mx.array:
    return mx.array(value, mx.int32 if integer else mx.float32)


class Library:
    """Each kernel is compiled on first use, for each set of template arguments."""

    def __init__(self) -> None:
        self._kernels = {
            name: mx.fast.metal_kernel(
                name=f"md_{name}",
                input_names=list(inputs),
                output_names=list(outputs),
                source=_text(f"{name}.metal"),
                header="".join(_text(f"{header}.metal") for header in _HEADERS),
                compile_options={"math_mode": "fast"},
            )
            for name, (inputs, outputs) in _KERNELS.items()
        }

    def run(
        self,
        name: str,
        inputs: list[mx.array],
        template: TemplateArgs,
        grid: tuple[int, int, int],
        threadgroup: tuple[int, int, int],
        shapes: Sequence[tuple[int, ...]],
        dtype: mx.Dtype = mx.float32,
    ) -> list[mx.array]:
        """`grid` is measured in threads, not threadgroups."""
        outputs: list[mx.array] = self._kernels[name](  # type: ignore[operator]
            inputs=inputs,
            template=list(template.items()),
            grid=grid,
            threadgroup=threadgroup,
            output_shapes=shapes,
            output_dtypes=[dtype] * len(shapes),
        )
        return outputs
