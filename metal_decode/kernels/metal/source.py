"""Builds an MLX custom kernel from each .metal file."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

import gguf
import mlx.core as mx

from metal_decode.kernels import codebooks

LANES = 32

TemplateArgs = dict[str, int | mx.Dtype]
_Compiled = Callable[..., list[mx.array]]

_CODEBOOK_IDS = {kind: gguf.GGMLQuantizationType[kind].value for kind in codebooks.TYPES}
_MATVEC = ("token_count", "x", "norm", "epsilon")
_QUANT_HEADERS = ("quants", "codebooks", "matvec", "activation")


class Kernel(NamedTuple):
    """A kernel's inputs and outputs, and the files that its body needs besides halves.metal."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ("out",)
    headers: tuple[str, ...] = _QUANT_HEADERS


KERNELS = {
    "rms_norm": Kernel(("x", "norm", "epsilon"), ("weighted", "scales")),
    "project": Kernel((*_MATVEC, "weights", "residual")),
    "swiglu": Kernel((*_MATVEC, "gate", "up")),
    "qkv": Kernel((*_MATVEC, "q_weights", "k_weights", "v_weights", "bias", "rotation"), ("q", "kv")),
    "project_concat": Kernel((*_MATVEC, "a_weights", "b_weights", "c_weights", "d_weights")),
    "matmul": Kernel(
        ("token_count", "x", "weights", "up", "bias", "order", "tiles"), headers=(*_QUANT_HEADERS, "fragments")
    ),
    "group_by_expert": Kernel(("assignment_count", "expert_count", "experts"), ("order", "tiles"), headers=()),
    "top_k": Kernel(("logits", "logit_scale", "bias", "scales"), ("experts", "route_weights"), headers=()),
    "shared_expert_gate": Kernel(("x", "norm", "epsilon", "weights", "hidden", "hidden_size")),
    "dequantize": Kernel(("indexes", "weights")),
    "expert_glu": Kernel((*_MATVEC, "gate", "up", "bias", "experts")),
    "expert_sum": Kernel((*_MATVEC, "weights", "bias", "experts", "route_weights", "residual")),
    "qk_norm_rope": Kernel(("token_count", "rows", "q_norm", "k_norm", "epsilon", "rotation"), headers=()),
    "attention": Kernel(
        ("q", "cache", "start", "capacity", "scale"), ("scratch_values", "scratch_softmax"), headers=("masking",)
    ),
    "attention_merge": Kernel(("scratch_values", "scratch_softmax", "start", "sinks"), headers=("masking", "hadamard")),
    "kv_quantize": Kernel(("query_groups", "q", "kv"), ("rotated_q", "rows"), headers=("hadamard",)),
    "ssm_conv": Kernel(
        ("token_count", "rows", "tail", "convolution", "ssm_a", "dt_bias", "epsilon"),
        ("conv_out", "decay_and_beta", "next_tail"),
        headers=("activation",),
    ),
    "gated_delta": Kernel(("token_count", "conv_out", "decay_and_beta", "before"), ("out", "after"), headers=()),
    "gated_norm": Kernel(("heads", "rows", "norm", "epsilon"), headers=("activation",)),
}


@cache
def _text(file: str) -> str:
    return Path(__file__).with_name(file).read_text(encoding="utf-8")


def digest() -> str:
    """Hash the kernels' source, and the Python of this package and its parent, which launches them."""
    here = Path(__file__).parent
    texts = [_text(path.name) for path in sorted(here.glob("*.metal"))]
    texts += [path.read_text("utf-8") for folder in (here, here.parent) for path in sorted(folder.glob("*.py"))]
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


@cache
def scalar(value: float, integer: bool = False) -> mx.array:
    return mx.array(value, mx.int32 if integer else mx.float32)


def _codebook_source(kind: str) -> str:
    """Define the MdCodebook that codebooks.metal declares for this type."""
    type_id, entries = _CODEBOOK_IDS[kind], codebooks.for_metal(kind)
    table = f"md_codebook_{type_id}"
    return (
        f"static constant {'ulong' if entries.itemsize == 8 else 'uint'} {table}[{entries.size}] = {{"
        + ",".join(map(hex, entries.tolist()))
        + f"}};\ntemplate <>\nstruct MdCodebook<{type_id}> {{\n"
        + f"  static ulong entry(uint index) {{ return {table}[index]; }}\n}};\n"
    )


class Library:
    """Each kernel is compiled on first use, for each set of template arguments."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[str, tuple[str, ...]], _Compiled] = {}

    def _kernel(self, name: str, template: TemplateArgs) -> _Compiled:
        """MLX hashes a kernel's whole source on every dispatch, so a kernel gets only the codebooks it reads."""
        type_ids = [value for key, value in template.items() if key.endswith("TYPE")]
        kinds = tuple(kind for kind, type_id in _CODEBOOK_IDS.items() if type_id in type_ids)
        if (name, kinds) not in self._kernels:
            kernel = KERNELS[name]
            headers = [_text(f"{header}.metal") for header in ("halves", *kernel.headers)]
            compiled = mx.fast.metal_kernel(
                name=f"md_{name}",
                input_names=list(kernel.inputs),
                output_names=list(kernel.outputs),
                source=_text(f"{name}.metal"),
                header="".join([*headers, *map(_codebook_source, kinds)]),
                # Fast math could reorder a sum differently at each width, or undo the exact steps of quants.metal.
                compile_options={"math_mode": "safe"},
            )
            self._kernels[name, kinds] = cast(_Compiled, compiled)
        return self._kernels[name, kinds]

    def run(
        self,
        name: str,
        inputs: list[mx.array],
        template: TemplateArgs,
        grid: tuple[int, int, int],
        threadgroup: tuple[int, int, int],
        shapes: Sequence[tuple[int, ...]],
        dtype: mx.Dtype | list[mx.Dtype] = mx.float32,
    ) -> list[mx.array]:
        """`grid` is measured in threads, not threadgroups."""
        return self._kernel(name, template)(
            inputs=inputs,
            template=list(template.items()),
            grid=grid,
            threadgroup=threadgroup,
            output_shapes=shapes,
            output_dtypes=dtype if isinstance(dtype, list) else [dtype] * len(shapes),
        )
