"""The .metal files as MLX kernels."""

import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import resources

import mlx.core as mx

LANES = 32

TemplateArgs = dict[str, int | mx.Dtype]

_HEADERS = ("quants", "matvec", "activation")
# Each kernel's inputs and outputs.
_NORMED = ("token_count", "x", "norm", "epsilon")
_KERNELS = {
    "project": ((*_NORMED, "weights", "residual"), ("out",)),
    "swiglu": ((*_NORMED, "gate", "up"), ("out",)),
    "qkv": ((*_NORMED, "q_weights", "k_weights", "v_weights", "bias", "rotation"), ("q", "kv")),
    "tile": (("token_count", "x", "weights"), ("out",)),
    "dequantize": (("indexes", "weights"), ("out",)),
    "expert_glu": ((*_NORMED, "gate", "up", "bias", "experts"), ("out",)),
    "expert_sum": ((*_NORMED, "weights", "bias", "experts", "route_weights", "residual"), ("out",)),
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
    """Of the kernels, and of the code that launches them."""
    files = [f"{name}.metal" for name in (*_HEADERS, *_KERNELS)]
    files += [f"{name}.py" for name in ("__init__", "source", "launch", "attention", "tuning")]
    return hashlib.sha256("".join(map(_text, files)).encode()).hexdigest()


@cache
def scalar(value: float, whole: bool = False) -> mx.array:
    return mx.array(value, mx.int32 if whole else mx.float32)


class Library:
    """Each kernel is compiled on first use, for each set of template values."""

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
        """MLX counts the grid in threads."""
        outputs: list[mx.array] = self._kernels[name](  # type: ignore[operator]
            inputs=inputs,
            template=list(template.items()),
            grid=grid,
            threadgroup=threadgroup,
            output_shapes=shapes,
            output_dtypes=[dtype] * len(shapes),
        )
        return outputs
