"""Every instruction set gives the bits of AVX2. The sets that this CPU may lack are emulated, by tests/kernels/isa/."""

from functools import cache

import gguf
import mlx.core as mx
import numpy as np
import pytest

from metal_decode.errors import InputError
from metal_decode.formats.checkpoint import FLOAT_TYPES
from metal_decode.formats.synthetic import TYPES, random_tensor
from metal_decode.kernels import codebooks
from metal_decode.kernels.cpu import CpuKernels
from metal_decode.utils import machine
from tests.kernels.isa import build
from tests.support import cli_json, relative_error

ROWS, TOKENS = 261, 45  # Whole groups of four strips, and a strip of five rows.
WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, TOKENS)
OTHER_SETS = [name for name in build.SETS if name not in ("avx2", "portable")]


@cache
def operands(kind):
    """The activations need no rounding. The largest integers meet in the first rows and tokens, to overflow any sum."""
    block_values = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    n_cols = 531 if kind in FLOAT_TYPES else 512 if block_values == 256 else 288
    tensor, random = random_tensor("w", kind, (ROWS, n_cols)), np.random.default_rng(0)
    if kind in FLOAT_TYPES:
        return tensor, random.standard_normal((TOKENS, n_cols), np.float32)
    blocks = tensor.data.reshape(ROWS, n_cols // block_values, -1)
    integers = {"Q2_K": slice(80), "Q3_K": slice(108), "Q6_K": slice(208), "IQ1_M": slice(54)}.get(kind, slice(4, None))
    for row, byte in enumerate((0xFF, 0x00, 0x80, 0x7F, 0x77)):
        blocks[row, :, integers] = byte
    quants = random.integers(-127, 128, (TOKENS, n_cols // 32, 32))
    quants[..., 0], quants[0], quants[1] = 127, 127, -127
    x = quants * 2.0 ** random.integers(-3, 3, (TOKENS, n_cols // 32, 1))
    return tensor, x.reshape(TOKENS, n_cols).astype(np.float32)


def products(name, kind):
    tensor, x = operands(kind)
    stdin = b"".join(part.tobytes() for part in (codebooks.ranks(kind), tensor.data, x))
    output = build.run(name, "products", kind, *tensor.shape, TOKENS, *WIDTHS, stdin=stdin)
    weights, results = np.split(np.frombuffer(output, np.float32), [tensor.size])
    return weights.reshape(tensor.shape), results.reshape(len(WIDTHS), TOKENS, ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_SETS)
@pytest.mark.parametrize("kind", sorted(TYPES))
def test_products_are_right_and_have_the_bits_of_avx2_at_every_width(name, kind):
    (tensor, x), (weights, results) = operands(kind), products(name, kind)
    assert relative_error(weights, tensor.dequantize()) < 1e-6
    values = tensor.dequantize().astype(np.float64)
    assert (np.abs(results[0] - x @ values.T) <= 1e-6 * np.abs(x) @ np.abs(values).T).all()
    avx2_weights, avx2_results = products("avx2", kind)
    assert np.array_equal(weights, avx2_weights)
    assert (results.view(np.uint32) == avx2_results[0].view(np.uint32)).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(TYPES))
def test_the_portable_kernels_have_the_same_bits_on_an_arm_without_dot_products_as_here(native, kind):
    tensor, x = operands(kind)
    here = np.array(CpuKernels(1, "portable").load(tensor)(mx.array(x)))
    assert (products("portable", kind)[1].view(np.uint32) == here.view(np.uint32)).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(TYPES))
def test_the_sets_of_this_cpu_have_those_bits_on_its_hardware(native, kind):
    (tensor, x), expected = operands(kind), products("avx2", kind)[1][0]
    for name in set(native.INSTRUCTION_SETS) - {"portable"}:
        matrix = CpuKernels(1, name).load(tensor)
        for width in (1, TOKENS):
            assert np.array_equal(matrix(mx.array(x[:width])), expected[:width]), name


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_SETS)
@pytest.mark.parametrize(
    ("cache_type", "head_dim", "queries_per_kv_head"),
    [("f16", 6, 3), ("f16", 8, 1), ("f16", 64, 1), ("f16", 88, 2), ("q8_0", 64, 1), ("q8_0", 96, 3)],
)
def test_logits_have_the_bits_of_avx2_at_any_width_and_thread_count(name, cache_type, head_dim, queries_per_kv_head):
    def logits(name, threads, *widths):
        output = build.run(name, "logits", cache_type, head_dim, queries_per_kv_head, threads, *widths)
        return np.frombuffer(output, np.float32).reshape(len(widths), -1)

    (expected,) = logits("avx2", 1, 1)
    assert len(np.unique(expected)) > 0.9 * len(expected)
    assert (logits(name, 1, 1, 7) == expected).all()
    assert (logits(name, 3, 100) == expected).all()


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "expected"), [("neoverse-n1", ["neon", "portable"]), ("cortex-a72", ["portable"])])
def test_neon_is_chosen_only_with_the_dot_product_extension(cpu, expected):
    assert build.run("neon", "detect", qemu_cpu=cpu).decode().split() == expected


def test_the_best_set_that_linux_reports_is_chosen(native):
    flags = set((machine.proc_field("cpuinfo", "flags") or machine.proc_field("cpuinfo", "Features")).split())
    needs = {"avx512_vnni": {"avx512bw", "avx512_vnni"}, "avx512": {"avx512bw"}, "avx2": {"avx2"}, "neon": {"asimddp"}}
    expected = [*(name for name in needs if needs[name] <= flags), "portable"]
    assert (native.INSTRUCTION_SETS, CpuKernels.create(1).detail) == (expected, expected[0])


@pytest.mark.slow
def test_the_environment_can_choose_a_set_that_the_cpu_has(native, monkeypatch):
    monkeypatch.setenv("METAL_DECODE_CPU_ISA", "portable")
    assert CpuKernels.create(1).detail == "portable"
    assert [report["detail"] for report in cli_json("doctor")["kernels"] if report["name"] == "cpu"] == ["portable"]
    monkeypatch.setenv("METAL_DECODE_CPU_ISA", "sve")
    with pytest.raises(InputError, match=f"'sve'.*{native.INSTRUCTION_SETS[0]}"):
        CpuKernels.create(1)
