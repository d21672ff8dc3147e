"""The emulator itself: it agrees with code that runs on Macs, and catches what would go wrong on one."""

import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from metal_decode.formats.synthetic import random_tensor
from metal_decode.kernels.metal import MetalKernels, launch
from tests.models import TINY
from tests.msl.compiler import Fault
from tests.support import relative_error

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("emulated_gpu")]


def run(source, inputs, size, threads, group=None, header="", template=()):
    kernel = mx.fast.metal_kernel("test", list(inputs), ["out"], source, header)
    grid = threads if isinstance(threads, tuple) else (threads, 1, 1)
    shapes = {"output_shapes": [(size,)], "output_dtypes": [mx.float32]}
    options = {"grid": grid, "threadgroup": group or grid, "template": list(template)}
    return np.array(kernel(inputs=list(inputs.values()), **options, **shapes)[0])


def mlx_functions(*names):
    path = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels/quantized.h"
    templates = re.findall(r"^template <.*?^}\n", path.read_text(), re.MULTILINE | re.DOTALL)
    return "".join(next(text for text in templates if re.match(rf"[^(]* {name}\(", text)) for name in names)


@pytest.mark.parametrize("bits", [4, 5, 8])
def test_mlx_own_metal_matvec_reproduces_quantized_matmul(bits):
    mx.random.seed(0)
    rows, width = 16, 1024
    weights, scales, biases = mx.quantize(mx.random.normal((rows, width)), group_size=32, bits=bits)
    x = mx.random.normal((width,))
    header = "constexpr constant int SIMD_SIZE = 32;\n" + mlx_functions(
        "get_pack_factor", "get_bytes_per_pack", "load_vector", "qdot", "qmv_fast_impl"
    )
    source = """qmv_fast_impl<float, 32, BITS, false>(w, scales, biases, x, out, width, rows,
        threadgroup_position_in_grid, simdgroup_index_in_threadgroup, thread_index_in_simdgroup);"""
    inputs = {"w": weights, "scales": scales, "biases": biases, "x": x}
    inputs |= {"width": mx.array(width), "rows": mx.array(rows)}
    got = run(source, inputs, rows, (32, rows // 4, 1), (32, 2, 1), header, [("BITS", bits)])
    expected = mx.quantized_matmul(x[None], weights, scales, biases, group_size=32, bits=bits)[0]
    assert relative_error(got, expected) < 1e-5


REDUCTION = """
threadgroup float partial[2];
const float sum = simd_sum(x[thread_position_in_grid.x]);
if (thread_index_in_simdgroup == 0) partial[simdgroup_index_in_threadgroup] = sum;
threadgroup_barrier(mem_flags::mem_threadgroup);
if (thread_position_in_grid.x == 63) out[0] = partial[0] + partial[1];
"""


def reduce(source):
    return run(source, {"x": mx.arange(64.0)}, 1, 64)


def test_a_reduction_across_simdgroups_runs():
    assert reduce(REDUCTION) == [sum(range(64))]


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("threadgroup_barrier(mem_flags::mem_threadgroup);", "", "depends on the order"),
        ("threadgroup_barrier(", "if (thread_position_in_grid.x < 32) threadgroup_barrier(", "divergent barrier"),
        (
            "simd_sum(x[thread_position_in_grid.x])",
            "thread_position_in_grid.x % 2 ? simd_sum(1.0f) : 0.0f",
            "divergent",
        ),
        ("thread_index_in_simdgroup == 0", "thread_position_in_grid.x == 0", "uninitialised"),
        ("== 63", "== 64", "never written"),
        ("partial[2]", "partial[8193]", "threadgroup memory"),
        ("const float sum", "x[0] = 1.0f; const float sum", "read-only"),
        ("const float sum", "float a = 0.0f; float* p = &a; const float sum", "no address space"),
        ("const float sum", "const double sum", "double"),
        ("const float sum", "long long n = 0; const float sum", "long long"),
        ("= sum;", "= float4(sum).s0;", "swizzle"),
        ("= sum;", "= ((float4)(sum, sum, sum, sum)).x;", "vector literal"),
        ("= sum;", "= [](float v) { return v; }(sum);", "lambda"),
        ("const float sum", "struct A {}; struct B : A {}; const float sum", "derived class"),
        ("const float sum", "union U { float f; }; const float sum", "keyword"),
        ("= sum;", "= std::abs(sum);", "std"),
    ],
)
def test_what_would_go_wrong_on_a_mac_is_caught(old, new, fault):
    assert old in REDUCTION
    with pytest.raises(Fault, match=fault):
        reduce(REDUCTION.replace(old, new))


def error_with(monkeypatch, old, new):
    """Of our own Q4_K matvec, with a fault planted in its source."""
    real = launch.source
    assert any(old in real(name) for name in ("blocks", "matvec", "project"))
    monkeypatch.setattr(launch, "source", lambda name: real(name).replace(old, new))
    tensor, kernels = random_tensor("w", "Q4_K", (7, 512)), MetalKernels(TINY)
    x = np.random.default_rng(0).standard_normal((1, 512), np.float32)
    return relative_error(kernels.multiply(mx.array(x), kernels.load(tensor)), x @ tensor.dequantize().T)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("const device ushort* fields", "const constant ushort* fields", "cannot initialize.*__constant.*__global"),
        ("uint(HEIGHT - 1)", "uint(HEIGHT)", "heap-buffer-overflow"),
        ("(BYTES - 128) +", "(BYTES - 130) +", "misaligned"),
    ],
)
def test_a_fault_planted_in_our_kernel_is_caught(monkeypatch, old, new, fault):
    with pytest.raises(Fault, match=fault):
        error_with(monkeypatch, old, new)


@pytest.mark.parametrize(("shift", "correct"), [(4, True), (3, False)])
def test_a_wrong_shift_shows_in_the_values(monkeypatch, shift, correct):
    assert (error_with(monkeypatch, "fields[4] >> 4", f"fields[4] >> {shift}") < 1e-4) == correct
