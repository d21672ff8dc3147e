"""The emulator itself: it agrees with code that runs on Macs, and catches what would go wrong on one."""

import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from tests.msl.compiler import Fault
from tests.msl.dispatch import counting_loads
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


def test_mlx_own_simdgroup_matrix_code_reproduces_matmul():
    """The fragment that all of its tiled kernels load, multiply and store through."""
    path = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels/steel/gemm/mma.h"
    fragments = re.findall(
        r"^template <[^\n]*>\nstruct BaseMMAFrag.*?^};\n", path.read_text(), re.MULTILINE | re.DOTALL
    )
    header = """
    #define STEEL_CONST static constant constexpr const
    #define STEEL_PRAGMA_UNROLL
    template <int> struct Int {};
    template <typename> using pointer_element_t = float;
    """ + "".join(fragments)
    source = """
    using Fragment = BaseMMAFrag<float, 8, 8>;
    const short2 at = Fragment::get_coord(thread_index_in_simdgroup);
    Fragment::frag_type left, right, sum = {};
    for (int k = 0; k < 24; k += 8) {
      Fragment::load(left, a + at.y * 24 + k + at.x, 24, 1);
      Fragment::load(right, b + (k + at.y) * 8 + at.x, 8, 1);
      Fragment::mma(sum, left, right, sum);
    }
    Fragment::store(sum, out + at.y * 8 + at.x, 8, 1);
    """
    a, b = (np.random.default_rng(size).standard_normal(size, np.float32) for size in ((8, 24), (24, 8)))
    got = run(source, {"a": mx.array(a), "b": mx.array(b)}, 64, 32, header=header)
    assert relative_error(got.reshape(8, 8), a @ b) < 1e-5


def test_loads_are_counted_by_input():
    source = "const uint i = thread_position_in_grid.x; out[i] = (*(const device float4*)x).y + y[i] + y[0];"
    with counting_loads() as loaded:
        run(source, {"x": mx.ones(8), "y": mx.ones(32, mx.float16)}, 32, 32)
    assert (loaded["x"], loaded["y"]) == (32 * 16, 32 * 4)


def reduce(
    before="",
    kind="float",
    total="simd_sum(x[i])",
    writer="thread_index_in_simdgroup == 0",
    value="sum",
    barrier="threadgroup_barrier(mem_flags::mem_threadgroup);",
    reader=63,
    slots=2,
):
    """A sum over two simdgroups. It is right at these defaults."""
    source = f"""
    threadgroup float partial[{slots}];
    const uint i = thread_position_in_grid.x;
    {before}
    const {kind} sum = {total};
    if ({writer}) partial[simdgroup_index_in_threadgroup] = {value};
    {barrier}
    if (i == {reader}) out[0] = partial[0] + partial[1];
    """
    return run(source, {"x": mx.arange(64.0)}, 1, 64)


def test_a_reduction_across_simdgroups_runs():
    assert reduce() == [sum(range(64))]


@pytest.mark.parametrize(
    ("parts", "fault"),
    [
        ({"barrier": ""}, "depends on the order"),
        ({"barrier": "if (i < 32) threadgroup_barrier(mem_flags::mem_threadgroup);"}, "divergent barrier"),
        ({"total": "i % 2 ? simd_sum(1.0f) : 0.0f"}, "divergent"),
        ({"writer": "i == 0"}, "uninitialised"),
        ({"reader": 64}, "never written"),
        ({"slots": 8193}, "threadgroup memory"),
        ({"before": "x[0] = 1.0f;"}, "read-only"),
        ({"before": "float a = 0.0f; float* p = &a;"}, "no address space"),
        ({"before": "const constant float* p = x;"}, "cannot initialize.*__constant.*__global"),
        ({"total": "simd_sum(x[i + 1])"}, "heap-buffer-overflow"),
        ({"before": "const float4 four = *(const device float4*)(x + 1);", "value": "four.x + four.w"}, "misaligned"),
        ({"kind": "double"}, "double"),
        ({"before": "long long n = 0;"}, "long long"),
        ({"value": "float4(sum).s0"}, "swizzle"),
        ({"value": "((float4)(sum, sum, sum, sum)).x"}, "vector literal"),
        ({"value": "[](float v) { return v; }(sum)"}, "lambda"),
        ({"before": "struct A {}; struct B : A {};"}, "derived class"),
        ({"before": "union U { float f; };"}, "keyword"),
        ({"value": "std::abs(sum)"}, "std"),
    ],
)
def test_what_would_go_wrong_on_a_mac_is_caught(parts, fault):
    with pytest.raises(Fault, match=fault):
        reduce(**parts)
